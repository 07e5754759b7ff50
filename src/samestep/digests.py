"""Short numbers that tell whether a value has changed."""

import random
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass
from enum import Enum
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

SCALARS = (type(None), bool, int, float, complex, str, bytes)
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)

_MOST_ENTRIES, _MOST_ELEMENTS, _DEEPEST = 10_000, 2**24, 12


def digest(value: Any, whole: bool = False, other: Callable[[Any], Any] = id) -> int:
    """A checksum of numbers, text, tensors, arrays, generators and containers of them.

    Unless `whole`, a container counts with 10,000 of its entries and an array with 16 million, evenly spaced.
    Any other object counts as `other(object)`.
    """
    checksum = 0
    for piece in _pieces(value, whole, other, 0):
        checksum = zlib.crc32(piece, checksum)
    return checksum


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _pieces(value: Any, whole: bool, other: Callable[[Any], Any], depth: int) -> Iterator[Any]:
    if isinstance(value, (*SCALARS, np.generic, PurePath, Enum, range, torch.dtype)):
        yield f"{value!r};".encode()
    elif depth > _DEEPEST:
        yield b"..."
    elif isinstance(value, Tensor | np.ndarray) and (data := _bytes_of(value, whole)) is not None:
        yield f"{value.dtype}{tuple(value.shape)}".encode()
        yield data
    elif (entries := _entries_of(value)) is not None:
        yield f"[{len(entries)}".encode()
        step = 1 if whole else 1 + len(entries) // _MOST_ENTRIES
        for entry in islice(entries, 0, None, step):
            yield from _pieces(entry, whole, other, depth + 1)
    else:
        yield from _pieces(other(value), whole, other, depth + 1)


def _entries_of(value: Any) -> Any:
    if isinstance(value, GENERATORS):
        return [generator_state(value)]
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, np.ndarray):
        return value.ravel()
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr) if len(value) <= _MOST_ENTRIES else [len(value)]
    if is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name, None) for field in fields(value)]
    return value if isinstance(value, list | tuple | deque) else None


def _bytes_of(values: Any, whole: bool) -> Any:
    if isinstance(values, np.memmap):  # reading it could take long
        return b""
    if isinstance(values, np.ndarray):
        if values.dtype.hasobject:
            return None
        step = 1 if whole else 1 + values.size // _MOST_ELEMENTS
        return np.ascontiguousarray(values.reshape(-1)[::step]).view(np.uint8).data
    if torch.nn.parameter.is_lazy(values) or values.is_meta or values.is_nested or values.is_quantized:
        return None
    values = values.detach()
    values = values if values.layout == torch.strided else values.to_sparse().coalesce().values()
    step = 1 if whole else 1 + values.numel() // _MOST_ELEMENTS
    flat = values.reshape(-1)[::step].resolve_conj().cpu()
    return flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data
