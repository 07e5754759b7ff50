"""Stop a run at any moment, rerun the same command on any number of devices, and get the same model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samestep.data.plain import ConcatLoader
    from samestep.data.rows import gather, mean, rand_like, randn_like
    from samestep.data.splits import Data
    from samestep.errors import UserError
    from samestep.resume.plain import fit
    from samestep.task import Task

__all__ = ["ConcatLoader", "Data", "Task", "UserError", "fit", "gather", "mean", "rand_like", "randn_like"]

_HOMES = {
    "ConcatLoader": "data.plain",
    "Data": "data.splits",
    "Task": "task",
    "UserError": "errors",
    "fit": "resume.plain",
}


def __getattr__(name: str) -> Any:
    # Importing Lightning takes seconds, which `--help` and a sweep's parent should not pay.
    if name not in __all__:
        raise AttributeError(f"module 'samestep' has no attribute {name!r}")
    return getattr(import_module(f"samestep.{_HOMES.get(name, 'data.rows')}"), name)
