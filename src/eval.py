"""Score a checkpoint: python src/eval.py checkpoint=outputs/<run>/checkpoints/best.ckpt

All runs of a sweep: python src/eval.py checkpoint=outputs/<sweep>
"""

from samestep.commands.main import main
from samestep.config.job import Job, Result


def run(job: Job) -> Result:
    from samestep.commands.evaluate import evaluate  # not at the top: --help should not wait for torch

    return evaluate(job)


if __name__ == "__main__":
    main(run, config_name="eval")
