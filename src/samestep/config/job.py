"""A job: one command with its composed config. A sweep has one for each combination of values."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from samestep.config.fields import parse
from samestep.config.settings import Settings
from samestep.system import earlier_defaults
from samestep.system.credentials import hidden
from samestep.system.nodes import Config, merged

Result = dict[str, Any]  # the content of result.json

# The commands that take a checkpoint leave these null until they have read it.
_FROM_CHECKPOINT = ("seed", "loader.batch_size", "loader.lanes_per_device")


@dataclass(frozen=True)
class Job:
    work: Callable[["Job"], Result]  # what every rank runs, such as `train`
    cfg: Config  # the whole config as plain values; `settings` is its checked and typed form
    trains: bool = True  # false for the commands that take a checkpoint
    scores: bool = False  # true for eval.py
    choices: dict[str, Any] = field(default_factory=dict)  # the option chosen from each config group
    overrides: Sequence[str] = ()
    command: Sequence[str] = ()
    config_dirs: Sequence[str] = ()
    sweep_folder: Path | None = None
    number: int = 0  # within its sweep
    earlier_trials: int | None = None  # in a search, how many jobs had ended before this one was drawn
    most_devices: int = 0  # in a sweep over the number of devices, the largest
    swept: Sequence[str] = ()  # the keys and groups whose values its sweep has chosen for it
    tests_on_its_fold: bool = False  # as its reader gives no test split
    as_asked: Config | None = None  # under --dry-run, which looks for the run on one CPU: the real config
    quiet: bool = False
    probes: Sequence[Any] = ()  # callbacks that only watch the run, and so are no part of its identity
    only_continues: bool = False  # for a guess at a stored run's defaults: see runs/earlier.py

    @cached_property
    def settings(self) -> Settings:
        return parse(Settings, self.cfg, may_be_null=() if self.trains else _FROM_CHECKPOINT)

    @property
    def has_earlier_defaults(self) -> bool:
        return self.settings.earlier_defaults or self.settings.defaults_version < earlier_defaults.VERSION

    def under_its_defaults(self) -> AbstractContextManager[None]:
        """Around code that reads its data or builds its model."""
        return earlier_defaults.applied(self.settings.earlier_defaults, self.settings.defaults_version)

    def sets(self, key: str) -> bool:
        """Whether the command line gives this setting a value."""
        return any(override.lstrip("+").startswith(f"{key}=") for override in self.overrides)

    @property
    def shareable_cfg(self) -> Config:
        """Without secrets. No other may be stored or sent."""
        return hidden(self.cfg)

    @property
    def name(self) -> str:
        chosen = [str(self.choices[group]) for group in ("dataset", "model") if self.choices.get(group)]
        return str(self.settings.run.name or self.choices.get("experiment") or "-".join(chosen) or "run")

    def chosen(self, group: str) -> str:
        """A group's option for a message, such as `dataset=roads`."""
        return f"{group}={self.choices[group]}" if self.choices.get(group) else group

    def changed(self, **changes: Any) -> "Job":
        """A copy with `changes` merged into its config, as in `job.changed(trainer={"devices": 2})`."""
        return replace(self, cfg=merged(self.cfg, changes))
