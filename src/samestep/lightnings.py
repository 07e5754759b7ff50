"""Lightning is installed under two names, `pytorch_lightning` and `lightning.pytorch`, with separate classes.

samestep imports the first, and a script may use either. So what comes from a script is recognised here.
"""

import sys
from operator import attrgetter
from typing import Any

PACKAGES = ("pytorch_lightning", "lightning.pytorch")

_DISPLAYS = ("ProgressBar", "ModelSummary", "DeviceStatsMonitor", "ThroughputMonitor", "LearningRateMonitor")
_BASES = ("callbacks.callback", "core.hooks", "core.module", "core.datamodule")


def is_a(value: object, *names: str) -> bool:
    """`isinstance` for classes of either package, as in `is_a(callback, "callbacks.Timer")`."""
    imported = [sys.modules[package] for package in PACKAGES if package in sys.modules]
    return any(isinstance(value, attrgetter(name)(package)) for package in imported for name in names)


def is_ours(value: Any) -> bool:
    """Whether this function, class or instance comes from samestep's core."""
    module = getattr(value, "__module__", None) or ""
    return module.startswith("samestep.") and not module.startswith("samestep.tasks.")


def has_hook(owner: object, name: str) -> bool:
    """Whether this model, datamodule or callback has a hook that is neither Lightning's default nor ours."""
    hook = getattr(owner, name, None)
    defaults = [f"{package}.{base}" for package in PACKAGES for base in _BASES]
    return hook is not None and not is_ours(hook) and getattr(hook, "__module__", "") not in defaults


def acting_callbacks(trainer: Any) -> list[Any]:
    """Those that may touch the result: all but ours, and Lightning's displays."""
    displays = [f"callbacks.{name}" for name in (*_DISPLAYS, "Timer")]
    return [each for each in trainer.callbacks if not (is_ours(each) or is_a(each, *displays))]
