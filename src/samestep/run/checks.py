"""Checks of the core's settings that need neither torch nor the data."""

import logging
import re
from collections.abc import Callable
from typing import Any

from samestep.errors import UserError
from samestep.run.job import Job, flattened

log = logging.getLogger(__name__)

Rule = tuple[Callable[[Any], bool], str]


def _whole(least: int) -> Rule:
    return lambda value: type(value) is int and value >= least, f"a whole number from {least}"


def _among(*options: Any) -> Rule:
    names = ", ".join("null" if option is None else str(option).lower() for option in options)
    return lambda value: any(value == o and type(value) is type(o) for o in options), f"one of {names}"


def _or_null(rule: Rule) -> Rule:
    return lambda value: value is None or rule[0](value), f"{rule[1]}, or null"


def _devices(value: Any) -> bool:
    if isinstance(value, list):
        return all(type(index) is int and index >= 0 for index in value) and 0 < len(value) == len(set(value))
    return value in ("auto", -1) or (type(value) is int and value >= 1)


def seconds(duration: Any) -> float | None:
    """Lightning's "DD:HH:MM:SS", or a number of seconds. None if it is neither."""
    if isinstance(duration, str) and re.fullmatch(r"\d+(:\d+){3}", duration):
        return sum(
            int(part) * unit for part, unit in zip(duration.split(":"), (86400, 3600, 60, 1), strict=True)
        )
    return float(duration) if type(duration) in (int, float) else None


_POSITIVE: Rule = (lambda value: type(value) in (int, float) and value > 0, "a number above 0")
_SHARE: Rule = (lambda value: type(value) in (int, float) and 0 <= value <= 1, "a number from 0 to 1")
_TEXT: Rule = (lambda value: isinstance(value, str), "a path")
_SWITCH = _among(True, False)

# In these groups a key added with + would be ignored, so it can only be a slip.
CLOSED = {
    "loader": "batch_size per_device num_workers on_bad_sample max_bad_share",
    "resume": "policy path every_n_steps every_n_seconds",
    "best": "metric mode split patience",
    "run": "dir name trace report",
    "combine": "mode inner",
}

RULES: dict[str, Rule] = {
    "seed": _whole(0),
    "compile": _SWITCH,
    "tags": (lambda value: isinstance(value, list), "a list, such as [a,b]"),
    "init_from": _or_null(_TEXT),
    **dict.fromkeys(("paths.data", "paths.outputs", "paths.cache"), _TEXT),
    **dict.fromkeys((*CLOSED, "trainer", "paths", "optimizer"), (lambda _: False, "a group of settings")),
    "trainer.gradient_clip_val": _or_null((lambda v: type(v) in (int, float) and v >= 0, "a number from 0")),
    "run.trace": _SWITCH,
    "run.report": _SWITCH,
    "loader.batch_size": _whole(1),
    "loader.per_device": _SWITCH,
    "loader.num_workers": _or_null(_whole(0)),
    "loader.on_bad_sample": _among("error", "replace"),
    "loader.max_bad_share": _SHARE,
    "optimizer.lr": (lambda value: type(value) in (int, float), "a number"),
    "best.mode": _among("min", "max"),
    "best.split": _among("val", "test", None),
    "best.patience": _or_null(_whole(1)),
    "resume.policy": _among("auto", "epoch", "must", "never"),
    "resume.every_n_steps": _or_null(_whole(1)),
    "resume.every_n_seconds": _or_null(_POSITIVE),
    "split": _among("val", "test"),
    "trainer.accelerator": _among("auto", "cpu", "gpu", "cuda", "mps"),
    "trainer.devices": (_devices, "a whole number from 1, a list of GPUs such as [0,2], or auto"),
    "trainer.num_nodes": _whole(1),
    "trainer.max_epochs": _or_null(_whole(-1)),
    "trainer.max_steps": _whole(-1),
    "trainer.max_time": _or_null(
        (lambda value: (seconds(value) or 0) > 0, "DD:HH:MM:SS or a number of seconds")
    ),
    "trainer.accumulate_grad_batches": _whole(1),
    "trainer.log_every_n_steps": _whole(1),
    "trainer.check_val_every_n_epoch": _or_null(_whole(1)),
    "trainer.val_check_interval": (_POSITIVE[0], "a number of batches or a share of an epoch, never a time"),
    "trainer.limit_train_batches": _or_null(_POSITIVE),
    "trainer.use_distributed_sampler": _SWITCH,
}

# Lightning's arguments that the run sets itself, or that would break its promise, with what to use instead.
TAKEN = {
    "strategy": "Several devices always use DDP: set trainer.devices.",
    "logger": "Use logger=.",
    "callbacks": "Use callbacks=.",
    "plugins": "Add them in samestep/run/build.py.",
    "enable_checkpointing": "Use resume=.",
    "default_root_dir": "Use run.dir.",
    "fast_dev_run": "Use debug=batch.",
    "reload_dataloaders_every_n_epochs": "A sampler plans each epoch anew as it is.",
}


def check(job: Job) -> None:
    cfg, trainer = job.cfg, job.cfg["trainer"]
    for key, value in flattened(cfg):
        from_checkpoint = job.action != "train" and value is None
        if key in RULES and not from_checkpoint and not RULES[key][0](value):
            raise UserError(f"{key}={value!r} must be {RULES[key][1]}.")
    for group, known in CLOSED.items():
        for key in cfg[group].keys() - known.split():
            raise UserError(f"{group}.{key} is not a setting. {group} has: {known.replace(' ', ', ')}.")
    for key in TAKEN.keys() & trainer.keys():
        raise UserError(f"trainer.{key} cannot be set. {TAKEN[key]}")
    if job.action != "train":
        return
    for group in ("dataset", "model"):
        if not cfg.get(group):
            raise UserError(f"No {group} is chosen. Add {group}=NAME; --help lists the names.")
    changed = {override.partition("=")[0] for override in job.overrides}
    if "best.metric" in changed and "best.mode" not in changed:
        extreme = "lowest" if cfg["best"]["mode"] == "min" else "highest"
        log.warning(
            "The %s %s will count as the best. best.mode changes that.", extreme, cfg["best"]["metric"]
        )
    if trainer["max_epochs"] in (None, -1) and trainer["max_steps"] == -1:
        raise UserError("The run has no end. Set trainer.max_epochs or trainer.max_steps.")
    if cfg["resume"]["path"] and cfg["resume"]["policy"] == "never":
        raise UserError(
            "resume=never and resume.path contradict each other. For weights alone, use init_from."
        )
