"""`--dry-run`: say how each job's run stands. A job reads its data and builds its model as ever, and then stops."""

import atexit
import shutil
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, read_write

from samestep.commands.sweep import exiting_on_errors, in_one_line
from samestep.config.job import Job, Result
from samestep.errors import RunError, UserError
from samestep.reporting import console
from samestep.reporting.summary import swept_settings

_answers: list[Result] = []


def for_hydra() -> list[str]:
    """Hydra makes a folder for each job, which goes among the temporary files. Nor is the sweep locked."""
    atexit.register(shutil.rmtree, scratch := tempfile.mkdtemp(), ignore_errors=True)
    folder = QuotedString(scratch, Quote.single).with_quotes()
    return [f"hydra.sweep.subdir={folder}", f"hydra.callbacks.summary._target_={__name__}.Report"]


def ask(job: Job, start: Callable[[Job], Result]) -> None:
    try:
        answer = start(_as_a_question(job))
    except RunError as error:
        if not job.sweep_folder:
            raise
        answer = {"status": "refused", "why": in_one_line(error)}
    _answers.append(answer | {"job": job.number, "overrides": job.overrides})
    if not job.sweep_folder:
        _show()


def _as_a_question(job: Job) -> Job:
    """On one CPU, as a login node has, unless the devices set the batch size and with it the identity."""
    settings, job = job.settings, replace(job, as_asked=job.shareable_cfg, quiet=True)
    if settings.verify or ((settings.federation or {}).get("flower") or {}).get("address"):
        raise UserError(
            "--dry-run does not go with debug=verify, or with a study whose data is at its sites."
        )
    if settings.loader.per_device and not settings.virtual_devices:
        return job
    warnings.filterwarnings("ignore", r"You passed `Trainer\(accelerator='cpu'")
    return job.changed(trainer={"accelerator": "cpu", "devices": 1, "num_nodes": 1})


class Report(Callback):
    """It takes the place of a sweep's `Summary`."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        with exiting_on_errors():
            if "optuna" in config.hydra.sweeper["_target_"]:
                raise UserError(
                    "--dry-run cannot foresee a search's trials. samestep-runs lists those so far."
                )
        with read_write(config):  # the jobs compose their own
            config.hydra.sweep.dir = config.hydra.sweep.subdir
            config.hydra.launcher = {"_target_": "hydra._internal.core_plugins.basic_launcher.BasicLauncher"}

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        _show()
        if any(answer["status"] == "refused" for answer in _answers):
            raise SystemExit(UserError.exit_code)


def _show() -> None:
    swept = swept_settings([answer["overrides"] for answer in _answers])
    columns = ["job", *swept[0], "status", "step", "folder", "why"]
    counts = Counter(answer["status"] for answer in _answers)
    rows = ([(own | answer).get(key) for key in columns] for own, answer in zip(swept, _answers, strict=True))
    console.table(", ".join(f"{count} {status}" for status, count in counts.items()), columns, rows)
