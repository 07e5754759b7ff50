"""samestep-train, samestep-eval and samestep-predict: the same as the three scripts in src/."""

from samestep.commands.main import main
from samestep.config.job import Job, Result


def train() -> None:
    def run(job: Job) -> Result:
        from samestep.commands.train import train

        return train(job)

    main(run, config_name="train")


def evaluate() -> None:
    def run(job: Job) -> Result:
        from samestep.commands.evaluate import evaluate

        return evaluate(job)

    main(run, config_name="eval")


def predict() -> None:
    def run(job: Job) -> Result:
        from samestep.commands.predict import predict

        return predict(job)

    main(run, config_name="predict")
