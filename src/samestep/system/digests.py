"""Short numbers that tell whether a value has changed, and the rule for which objects hold a run's state.

Every object does, wherever its code lies, unless it is from one of `LIBRARIES`, or its class declares `is_machinery`.
"""

import math
import pickle
import random
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from datetime import datetime, timedelta
from enum import Enum
from functools import cache
from itertools import islice
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from samestep.system import dtensors

SCALARS = (type(None), bool, int, float, complex, str, bytes)
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)

# Packages, or modules of them, whose objects are left alone. So are those of Python's own library.
LIBRARIES = {
    # They save their state themselves, or describe the process.
    *("torch", "torchmetrics", "pytorch_lightning", "lightning", "lightning_fabric", "accelerate"),
    # Tables, pictures, tokenizers and configs are large, and what changes in them is a cache.
    *("numpy", "scipy", "pandas", "polars", "pyarrow", "h5py", "datasets.arrow_dataset", "PIL", "matplotlib"),
    *("transformers", "tokenizers", "tiktoken", "sentencepiece", "open_clip", "omegaconf", "hydra"),
    # Loggers, displays and connections belong to one process.
    *("wandb", "mlflow", "comet_ml", "neptune", "clearml", "aim", "tensorboard", "tensorboardX", "optuna"),
    *("loguru", "tqdm", "rich", "fsspec", "boto3", "botocore", "requests", "httpx", "huggingface_hub"),
}

_MOST_ENTRIES, _MOST_ELEMENTS, _DEEPEST = 10_000, 2**24, 12
_MOST_BYTES, _BYTES_PER_OBJECT = 2**26, 2**12  # an object takes about as long as so many bytes


def digest(value: Any, whole: bool = False, other: Callable[[Any], Any] = id) -> int:
    """A checksum of numbers, text, tensors, arrays, generators and containers of them.

    Unless `whole`, a container counts with 10,000 of its entries and an array with 16 million, evenly spaced.
    Any other object counts as `other(object)`. Checkpoints and run identities hold such numbers.
    """
    checksum = 0
    for piece in _pieces(value, whole, other, 0, set()):
        checksum = zlib.crc32(piece, checksum)
    return checksum


def mark(value: Any, of_data: bool = False) -> int:
    """Like the `digest` of the whole value, but quick for a million numbers or texts. It holds only in this process.

    With `of_data`, a value of more than 64 MB or 16,000 objects counts by a sample. It may be a whole data set.
    """
    marker = _Marker(_MOST_BYTES if of_data else math.inf)
    try:
        marker.dump(value)
    except (OverflowError, ValueError, RecursionError):  # it is too large, or it holds itself
        return digest(value)
    return marker.checksum


class _Marker(pickle.Pickler):
    """Python's own containers and scalars are pickled in C. Only the checksum is kept, and nothing is ever loaded."""

    def __init__(self, most_bytes: float) -> None:
        self.checksum, self.bytes_left, self._seen = 0, most_bytes, set[int]()
        super().__init__(SimpleNamespace(write=self._add), protocol=4)
        self.fast = True  # or it would note each object's id, and equal values could differ

    def _add(self, data: bytes) -> None:
        self._spend(len(data))
        self.checksum = zlib.crc32(data, self.checksum)

    def _spend(self, size: int) -> None:
        self.bytes_left -= size
        if self.bytes_left < 0:
            raise OverflowError

    def reducer_override(self, value: Any) -> Any:
        """Any other object stands as a list. None of its own code for pickling runs."""
        if value is list:
            return NotImplemented
        self._spend(_BYTES_PER_OBJECT)
        if isinstance(value, Tensor) or (isinstance(value, np.ndarray) and not value.dtype.hasobject):
            self._spend(_size_of(value))
        elif id(value) not in self._seen and (entries := _entries_of(value)) is not None:
            if makes_records(cast(Any, type(value))):  # they may refer to each other
                self._seen.add(id(value))
            return list, (), None, iter(entries)
        return list, (id(value) if id(value) in self._seen else digest(value, whole=True),)


def _size_of(array: Any) -> int:
    with suppress(RuntimeError, ValueError):  # a sparse or lazy tensor does not say
        return 0 if isinstance(array, np.memmap) else array.nbytes
    return 0


def is_library(module: str | None) -> bool:
    """Whether the module of this name is Python's own, or one of `LIBRARIES`."""
    package = (module or "").partition(".")[0]
    return package in sys.stdlib_module_names or package in LIBRARIES or module in LIBRARIES


def is_machinery(kind: type) -> bool:
    """Some classes of samestep declare it. Your objects may refer to theirs, which follow from a run's position."""
    return getattr(kind, "is_machinery", False)


def holds_state(kind: type) -> bool:
    """Whether the attributes of its objects count as state of the run."""
    return not (is_library(kind.__module__) or is_machinery(kind))


class _Bare:
    """An object that is larger than one of these holds more than its attributes: slots, or the fields of C code."""


@cache
def makes_records(kind: type) -> bool:
    """Whether its objects are just their attributes: a dataclass, or a plain class such as a meter.

    A checkpoint may name any such class. So one with `__del__` does not count, as loading it would run that code.
    """
    if is_dataclass(kind):
        return True
    if kind is object or kind.__basicsize__ > _Bare.__basicsize__:
        return False
    behaviours = {"state_dict", "__getitem__", "__iter__", "__call__", "__del__"}
    return all(holds_state(base) and behaviours.isdisjoint(vars(base)) for base in kind.__mro__[:-1])


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _pieces(
    value: Any, whole: bool, other: Callable[[Any], Any], depth: int, seen: set[int]
) -> Iterator[Any]:
    if isinstance(value, (*SCALARS, np.generic, PurePath, Enum, datetime, timedelta, range, torch.dtype)):
        yield f"{value!r};".encode()
    elif depth > _DEEPEST or id(value) in seen:
        yield b"..."
    elif isinstance(value, Tensor | np.ndarray) and (data := _bytes_of(value, whole)) is not None:
        yield f"{value.dtype}{tuple(value.shape)}".encode()
        yield from data
    elif (entries := _entries_of(value)) is not None:
        if makes_records(cast(Any, type(value))):  # they may refer to each other
            seen.add(id(value))
        yield f"[{len(entries)}".encode()
        step = 1 if whole else 1 + len(entries) // _MOST_ENTRIES
        for entry in islice(entries, 0, None, step):
            yield from _pieces(entry, whole, other, depth + 1, seen)
    else:
        yield from _pieces(other(value), whole, other, depth + 1, seen)


def _entries_of(value: Any) -> Any:
    if isinstance(value, GENERATORS):
        return [generator_state(value)]
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, np.ndarray):
        return value.ravel()
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr) if len(value) <= _MOST_ENTRIES else [len(value)]
    if makes_records(cast(Any, type(value))) and hasattr(value, "__dict__"):
        return vars(value).items()
    return value if isinstance(value, list | tuple | deque) else None


def _bytes_of(values: Any, whole: bool) -> Iterable[Any] | None:
    """In pieces, so that a large tensor is never copied at once."""
    if isinstance(values, np.memmap):  # reading it could take long
        return []
    if isinstance(values, np.ndarray):
        if values.dtype.hasobject:
            return None
        step = 1 if whole else 1 + values.size // _MOST_ELEMENTS
        return [np.ascontiguousarray(values.reshape(-1)[::step]).view(np.uint8).data]
    if torch.nn.parameter.is_lazy(values) or values.is_meta or values.is_nested or values.is_quantized:
        return None
    values = dtensors.local(values).detach()
    values = values if values.layout == torch.strided else values.to_sparse().coalesce().values()
    step = 1 if whole else 1 + values.numel() // _MOST_ELEMENTS
    pieces = (each.resolve_conj().cpu() for each in values.reshape(-1)[::step].split(_MOST_ELEMENTS))
    return (
        each.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data for each in pieces
    )
