"""Train, or continue training: python src/train.py dataset=roads trainer.devices=2"""

from samestep.commands.main import main
from samestep.config.job import Job, Result


def run(job: Job) -> Result:
    from samestep.commands.train import train  # not at the top: --help should not wait for torch

    return train(job)


if __name__ == "__main__":
    main(run, config_name="train")
