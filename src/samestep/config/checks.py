"""Mistakes that no single setting's type rules out, and that can be found without torch or the data."""

import re
from typing import Any

from samestep.config.direction import mode_of
from samestep.config.job import Job
from samestep.errors import UserError
from samestep.system import urls
from samestep.system.nodes import flattened

# Lightning's arguments that a run sets itself, or that would break its promise, with what to use instead.
RESERVED = {
    "strategy": "Several devices always use DDP: set trainer.devices.",
    "logger": "Use logger=.",
    "callbacks": "Use callbacks=.",
    "enable_checkpointing": "A run saves as resume= says. For more files, add a ModelCheckpoint to callbacks.",
    "default_root_dir": "Use run.dir.",
    "fast_dev_run": "Use debug=batch.",
}

_MAY_BE_URLS = ("paths.outputs", "run.dir", "resume.path", "resume.fork", "init_from", "checkpoint")


def check_arguments(arguments: list[str]) -> None:
    """Ahead of Hydra, which logs a sweep's overrides before any job could refuse a secret in them."""
    for key, _, value in (argument.lstrip("+").partition("=") for argument in arguments):
        for each in re.split(r"""[,'"]""", value) if key in _MAY_BE_URLS else ():
            urls.check(key, each)


def check(job: Job) -> None:
    for key, value in flattened(job.cfg):
        if key in _MAY_BE_URLS:
            urls.check(key, value)
    if urls.is_url(job.cfg.get("paths", {}).get("cache")):
        raise UserError(
            "paths.cache is a URL, and must be a folder on this machine. Set it, or SAMESTEP_CACHE."
        )
    settings = job.settings  # this checks each value against its field's type
    for key in RESERVED.keys() & job.cfg["trainer"].keys():
        raise UserError(f"trainer.{key} cannot be set. {RESERVED[key]}")
    if not job.trains:
        return
    for group in ("dataset", "model"):
        if not job.cfg.get(group):
            raise UserError(f"No {group} is chosen. Add {group}=NAME; --help lists the names.")
    if settings.best.split and settings.best.metric is None:
        raise UserError(
            f"best.split={settings.best.split} needs a best.metric. Name one, or set best.split=null."
        )
    if (metric := settings.best.metric or "").startswith("val/"):
        raise UserError(
            f"best.metric={metric} needs no val/. Write best.metric={metric.removeprefix('val/')}."
        )
    if settings.best.keep > 1 and not settings.best.split:
        raise UserError(
            f"best.keep={settings.best.keep} needs validations, and best.split is null. Use resume.keep_every_n_steps."
        )
    if settings.run.validation_pictures and (settings.federation or not settings.best.split):
        raise UserError(
            "run.validation_pictures=true needs the validations of a run that is not federated. Set best.split=val, "
            "or leave it out."
        )
    if settings.best.pruner and job.earlier_trials is None:
        raise UserError("best.pruner needs other trials to compare with. Add sweep=optuna, or leave it out.")
    usual = mode_of(settings.best.metric) or settings.best.mode
    if settings.best.split and usual != settings.best.mode and not job.sets("best.mode"):
        raise UserError(
            f"best.metric={settings.best.metric} is usually best at its {usual}, and a config sets "
            f"best.mode={settings.best.mode}. Say on the command line which you mean, as in best.mode={usual}."
        )
    if settings.trainer.max_epochs in (None, -1) and settings.trainer.max_steps == -1:
        raise UserError("The run has no end. Set trainer.max_epochs or trainer.max_steps.")
    if settings.resume.path and settings.resume.policy == "never":
        raise UserError("resume=never contradicts resume.path. For the weights alone, use init_from.")


def refuse_a_data_group(unresolved: Any) -> None:
    """Other templates have these names for `dataset`. Here they are keys of your own, for interpolations to read."""
    for name in ("data", "datamodule"):
        is_read = re.search(rf"\$\{{\W*(oc\.select:\W*)?{name}\b", str(unresolved))
        if isinstance(group := unresolved.get(name), dict) and group and not is_read:
            raise UserError(
                f"{name}.{next(iter(group))} would not reach the data set, or anything else. Here that group is "
                "called dataset: rename it in your YAML. If it is meant for something else, give it another name."
            )
