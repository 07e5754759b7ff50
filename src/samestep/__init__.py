"""Stop a run at any moment, rerun the same command on any number of devices, and get the same model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from samestep.errors import UserError

if TYPE_CHECKING:
    from samestep.commands.load import load
    from samestep.commands.verify_script import verify
    from samestep.data.dataloaders import ConcatLoader
    from samestep.data.folds import fold
    from samestep.data.splits import Data, Split
    from samestep.streams.stream import Stream
    from samestep.system.devices.rows import gather, mean, rand_like, randn_like
    from samestep.task import Task
    from samestep.trainer.script import Trainer, fit, resumable

__all__ = ["Data", "Split", "Stream", "Task", "UserError", "fold"]  # for a task
__all__ += ["gather", "mean", "rand_like", "randn_like"]  # within its loss
__all__ += ["load"]  # for a trained model
__all__ += ["ConcatLoader", "Trainer", "fit", "resumable", "verify"]  # for a plain Lightning script

_MODULES = {
    "ConcatLoader": "data.dataloaders",
    "fit": "trainer.script",
    "resumable": "trainer.script",
    "fold": "data.folds",
    "load": "commands.load",
    "Stream": "streams.stream",
    "Task": "task",
    "verify": "commands.verify_script",
}
_MODULES |= dict.fromkeys(("Data", "Split"), "data.splits")
_MODULES |= dict.fromkeys(("gather", "mean", "rand_like", "randn_like"), "system.devices.rows")


def __getattr__(name: str) -> Any:
    # A name is imported at its first use, because torch takes seconds to import and `--help` does not need it.
    if name == "Trainer":  # a subclass of that in the package of Lightning's that the script uses
        return import_module("samestep.trainer.script").trainer_class()
    if name not in _MODULES:
        raise AttributeError(f"module 'samestep' has no attribute {name!r}")
    return getattr(import_module(f"samestep.{_MODULES[name]}"), name)
