"""Where a difference may come from: any state within reach of a fit, also what no checkpoint holds."""

import inspect
import pickle
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from io import IOBase
from types import FunctionType, GeneratorType, ModuleType

from pytorch_lightning import Trainer

from samestep.state.slots import Slots
from samestep.system.digests import digest, holds_state, is_library


def all_state(trainer: Trainer) -> dict[str, int]:
    """A checksum of each attribute, also of those that no checkpoint holds, and of the user's global variables."""
    slots = Slots(trainer, everything=True)
    found = {path: slot.value for path, slot in slots.by_path.items() if path not in slots.owners}
    for kind in dict.fromkeys(type(owner) for owner in slots.owners.values()):
        for base in kind.__mro__:
            if holds_state(base) and base.__module__ in sys.modules:
                for holder in (base, sys.modules[base.__module__]):
                    variables = {
                        name: value for name, value in vars(holder).items() if not name.startswith("__")
                    }
                    found |= {f"{holder.__name__}.{name}": value for name, value in variables.items()}
    return {path: digest(value, other=_hidden_state) for path, value in found.items()}


def _hidden_state(value: object) -> object:
    if isinstance(value, GeneratorType):
        return list(inspect.getgeneratorlocals(value).values())
    if isinstance(value, FunctionType) and not is_library(value.__module__):
        with suppress(ValueError):  # a variable that is not set yet
            kept = [cell.cell_contents for cell in value.__closure__ or ()]
            return [each for each in (*kept, *(value.__defaults__ or ())) if not callable(each)]
    if isinstance(value, IOBase):
        with suppress(OSError, ValueError):
            return None if value.writable() else value.tell()
    if isinstance(value, Iterator) and hasattr(value, "__dict__"):  # such as a DataLoader's
        return [each for each in vars(value).values() if isinstance(each, int)]
    if type(value).__module__ in ("itertools", "builtins") and not isinstance(value, type | ModuleType):
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            return pickle.dumps(value) if hasattr(value, "__next__") else None
        return repr(value) if type(value).__name__ == "count" else None
    return None
