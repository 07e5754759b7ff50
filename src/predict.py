"""Use a checkpoint: python src/predict.py checkpoint=... query='a woman in a red coat'"""

from samestep.run.cli import predict

if __name__ == "__main__":
    predict()
