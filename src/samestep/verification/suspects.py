"""Where a difference may come from: any state within reach of a fit, and code that loads differently each time."""

import inspect
import pickle
import sys
import warnings
from contextlib import suppress
from types import FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

from pytorch_lightning import Trainer

from samestep.data.fetch import fetch
from samestep.data.source import leaves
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
            return [
                cell.cell_contents for cell in value.__closure__ or () if not callable(cell.cell_contents)
            ]
    if type(value).__module__ in ("itertools", "builtins") and not isinstance(value, type | ModuleType):
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            return pickle.dumps(value) if hasattr(value, "__next__") else None
        return repr(value) if type(value).__name__ == "count" else None
    return None


def unrepeatable_loading(trainer: Any) -> str:
    """The innermost function that returns something else when a batch is loaded a second time, or nothing."""
    for _, loader in leaves([trainer.loaders.train, trainer.loaders.val or []]):
        if loader.combination.is_streamed:
            continue
        step = next(loader.steps(0))
        for source in [each for each in loader.combination.sources if each.name in step.rows]:
            indices = step.keys.get(source.name, step.indices[source.name])
            # The first load may fill a cache. A transform that acts by chance needs a few tries to show.
            _, first, *others = (_returns(source, indices, step.rows[source.name]) for _ in range(6))
            for other in others:
                for (name, one), (_, two) in zip(first, other, strict=False):
                    if one != two:
                        return name
    return ""


def _returns(*arguments: Any) -> list[tuple[str, int]]:
    """Each transform, data set method and function of the user's that returns during a load, with a checksum."""
    found = []

    def note(frame: FrameType, event: str, value: object) -> None:
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        if event != "return" or value is None or (module.startswith("samestep.") and ".tasks." not in module):
            return
        is_users = not is_library(module) and "<" not in code.co_filename
        if is_users or code.co_name in ("__call__", "forward", "__getitem__"):
            owner = frame.f_locals.get("self")
            name = code.co_qualname if owner is None else f"{type(owner).__name__}.{code.co_name}"
            found.append(
                (
                    name,
                    digest(value, other=lambda each: each.tobytes() if hasattr(each, "getpixel") else None),
                )
            )

    sys.setprofile(note)
    try:
        fetch(*arguments, replace=False)  # type: ignore[misc]
    finally:
        sys.setprofile(None)
    return found
