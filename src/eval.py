"""Score a checkpoint: python src/eval.py checkpoint=outputs/<run>/checkpoints/best.ckpt"""

from samestep.run.cli import evaluate

if __name__ == "__main__":
    evaluate()
