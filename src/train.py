"""Train, or continue training: python src/train.py dataset=roads trainer.devices=2

Your data set, model and callbacks go in `project/`, beside this file.
"""

from samestep.commands.main import main
from samestep.config.job import Job, Result


def train(job: Job) -> Result:
    """Every rank runs this. A mistake shows in the first two steps, before anything is written."""
    from samestep.commands.train import Training  # not at the top: --help should not wait for torch

    training = Training(job)
    training.read_data()
    training.build_model()
    with (
        training.claim_folder() as run
    ):  # the settings and the data name it, so the same command finds it again
        if run.folder.finished:
            return run.earlier_result()
        training.fit()  # from its checkpoint, if it has one. A stop signal saves one, and ends the command here
        return training.test()


if __name__ == "__main__":
    main(train, config_name="train")
