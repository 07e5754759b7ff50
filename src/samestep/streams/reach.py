"""What an object can reach: its attributes, their entries, and the variables that its functions read."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from types import FunctionType, GeneratorType, MethodType, ModuleType

import numpy as np
from torch import Tensor, nn

from samestep.system.digests import GENERATORS, SCALARS, digest, is_library
from samestep.system.lightnings import is_a

_ENTRIES, _MOST = 50, 20_000  # from each end of a container, and objects in all
_VALUES = (*SCALARS, *GENERATORS, Tensor, np.ndarray, np.generic)


def reached(root: object, name: str = "", ends: tuple[type, ...] = ()) -> Iterator[tuple[str, object]]:
    """Each with its path, the nearest first. It does not go into a layer, a Trainer, or one of the types `ends`."""
    seen, pending = set[int](), deque([(name, root)])
    while pending and len(seen) < _MOST:
        path, value = pending.popleft()
        if isinstance(value, SCALARS):
            yield path, value
        elif id(value) not in seen and not isinstance(value, ends):
            seen.add(id(value))
            yield path, value
            pending += [(f"{path}.{key}", part) for key, part in _parts(value)]


def _parts(value: object) -> list[tuple[object, object]]:
    if isinstance(value, (*_VALUES, nn.Module, type, ModuleType)) or is_a(value, "Trainer"):
        return []
    if type(value).__module__ in ("logging", "threading"):
        return []
    if isinstance(value, Mapping):
        return list(islice(value.items(), _ENTRIES))
    if isinstance(value, list | tuple | deque):
        last = zip(range(-1, -_ENTRIES, -1), reversed(value), strict=False)
        return [*enumerate(islice(value, _ENTRIES)), *last]
    if isinstance(value, MethodType):
        return [("self", value.__self__)]
    if isinstance(value, partial):
        return list(enumerate([value.func, value.args, value.keywords]))
    if isinstance(value, GeneratorType):
        return list(value.gi_frame.f_locals.items()) if value.gi_frame else []
    if isinstance(value, FunctionType):
        parts: list[tuple[object, object]] = [("defaults", value.__defaults__)]
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has no value yet
                parts.append((name, cell.cell_contents))
        if not is_library(value.__module__):
            names = [name for name in value.__code__.co_names if name in value.__globals__]
            parts += [(name, value.__globals__[name]) for name in names]
        return parts
    method = getattr(type(value), "__iter__", None)
    reads = [("__iter__", method)] if isinstance(method, FunctionType) else []
    return [*getattr(value, "__dict__", {}).items(), *reads]


def marks(root: object, name: str = "") -> dict[str, int]:
    """By path, a number that changes when that object does. A dict that gains entries counts as a cache."""

    def mark(value: object) -> int:
        if isinstance(value, nn.Module) and not is_a(value, "LightningModule"):
            return digest(value.state_dict())
        if isinstance(value, list | deque | set):
            return len(value)
        return digest(value) if isinstance(value, _VALUES) else 0

    return {path: mark(value) for path, value in reached(root, name)}


def first_change(before: dict[str, int], now: dict[str, int]) -> str:
    """Its path, or nothing."""
    return next((path for path, mark in now.items() if before.get(path, mark) != mark), "")
