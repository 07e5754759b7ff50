"""Rebuild the batch of one step: python src/replay.py checkpoint=outputs/<run> step=700

With train=true it trains that step again, checks it against the run, and reports each layer.
"""

from samestep.commands.main import main
from samestep.config.job import Job, Result


def run(job: Job) -> Result:
    from samestep.commands.replay import replay  # not at the top: --help should not wait for torch

    return replay(job)


if __name__ == "__main__":
    main(run, config_name="replay")
