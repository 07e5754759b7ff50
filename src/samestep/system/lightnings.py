"""Lightning is installed under two names, `pytorch_lightning` and `lightning.pytorch`, with separate classes.

samestep imports the first, and a script may use either. So what comes from a script is recognised here.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from inspect import getmembers, isfunction
from operator import attrgetter
from types import ModuleType
from typing import Any

from samestep.system.hooks import wrapped

PACKAGES = ("pytorch_lightning", "lightning.pytorch")

_DISPLAYS = ("ProgressBar", "ModelSummary", "DeviceStatsMonitor", "ThroughputMonitor", "LearningRateMonitor")
_BASES = ("callbacks.callback", "core.hooks", "core.module", "core.datamodule")
_DEFAULTS = {f"{package}.{base}" for package in PACKAGES for base in _BASES} | {"samestep.task"}


def is_a(value: object, *names: str) -> bool:
    """`isinstance` for classes of either package, as in `is_a(callback, "callbacks.Timer")`."""
    return isinstance(value, _classes(names, *map(sys.modules.get, PACKAGES)))


@cache
def _classes(names: tuple[str, ...], *packages: ModuleType | None) -> tuple[type, ...]:
    return tuple(attrgetter(name)(package) for package in packages if package for name in names)


def package_of(value: object) -> str | None:
    """The one from which its class descends, if any."""
    modules = [each.__module__ for each in type(value).__mro__]
    return next((name for name in PACKAGES for each in modules if each.startswith(f"{name}.")), None)


def suit(datamodule: Any, model: object) -> None:
    """Make it a `LightningDataModule` of the model's package too, with that one's default hooks."""
    own, wanted = type(datamodule), sys.modules[str(package_of(model))].LightningDataModule
    if not isinstance(datamodule, wanted):
        methods = [name for name, _ in getmembers(wanted, isfunction) if not name.startswith("_")]
        defaults = {name: getattr(wanted, name) for name in methods if not has_hook(datamodule, name)}
        datamodule.__class__ = type(own.__name__, (own, wanted), defaults | {"__module__": own.__module__})


def has_hook(owner: object, name: str) -> bool:
    """Whether this model, datamodule or callback has a hook other than the default of its base class."""
    hook = getattr(owner, name, None)
    return hook is not None and getattr(hook, "__module__", "") not in _DEFAULTS


def acting_callbacks(trainer: Any) -> list[Any]:
    """Those that may touch the result: all but Lightning's displays, and any that declare `only_observes`."""
    displays = [f"callbacks.{name}" for name in (*_DISPLAYS, "Timer")]
    return [
        each
        for each in trainer.callbacks
        if not (getattr(each, "only_observes", False) or is_a(each, *displays))
    ]


@contextmanager
def around_hooks(
    owners: Iterable[object], names: Sequence[str], around: Callable[..., Any]
) -> Iterator[None]:
    """Within the block, these hooks of the user's objects are called as `around(owner, name, hook, *args)`."""
    with ExitStack() as stack:
        for owner in owners:
            for name in names:
                if has_hook(owner, name):
                    stack.enter_context(wrapped(owner, name, partial(around, owner, name)))
        yield
