"""Use a checkpoint: python src/predict.py checkpoint=... query='a woman in a red coat'"""

from samestep.commands.main import main
from samestep.config.job import Job, Result


def run(job: Job) -> Result:
    from samestep.commands.predict import predict  # not at the top: --help should not wait for torch

    return predict(job)


if __name__ == "__main__":
    main(run, config_name="predict")
