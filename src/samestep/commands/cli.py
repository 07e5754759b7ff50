"""The installed commands. `samestep-train` is the same as src/train.py, and so on."""

from functools import partial
from pkgutil import resolve_name

from samestep.commands.main import main
from samestep.config.job import Job, Result


def _run(name: str, job: Job) -> Result:
    return resolve_name(f"samestep.commands.{name}:{name}")(job)  # only now: --help should not wait for torch


def train() -> None:
    main(partial(_run, "train"), config_name="train")


def evaluate() -> None:
    main(partial(_run, "evaluate"), config_name="eval")


def predict() -> None:
    main(partial(_run, "predict"), config_name="predict")


def replay() -> None:
    main(partial(_run, "replay"), config_name="replay")


def export() -> None:
    main(partial(_run, "export"), config_name="export")
