"""What reading changes in a data set: a counter of epochs, a cursor, an order. The next pass goes on from it.

Each pass has a fresh copy, so that it starts alike in any process. Checkpoints hold the changes, as plain values.
"""

import random
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from samestep.system.devices.seeding import derive_seed, seed_generator
from samestep.system.digests import GENERATORS, digest, holds_state

Changes = dict[str, Any]  # by path, such as "stages.0.epoch"

_MOST_PARTS, _MOST_HOLDERS = 64, 1000  # a longer container holds samples, and is not searched
_MOST_ENTRIES = 4096  # of a list or an array that is carried. Each batch's cursor holds it
_ABSENT, _NOT_PLAIN = object(), object()


class Attributes:
    """Those of a copy, and of all that was copied with it. `original` shares the rest, and must stay as it is."""

    def __init__(self, own: object, original: object) -> None:
        self.holders = dict(islice(_holders(own, original), _MOST_HOLDERS))
        self.first = {path: dict(_entries(holder)) for path, holder in self.holders.items()}
        self.plain = {path: _plain(value) for path, value in self._values()}
        self.lengths = {path: _length(value) for path, value in self._values()}

    def _values(self) -> Iterator[tuple[str, Any]]:
        for path, holder in self.holders.items():
            yield from ((f"{path}{name}", value) for name, value in _entries(holder).items())

    def iterators(self) -> dict[str, object]:
        return {path: value for path, value in self._values() if hasattr(type(value), "__next__")}

    def seed_generators(self, turn: int) -> None:
        """Alike in all lanes, which may shuffle a list of files before they split it."""
        found = {id(value): value for _, value in self._values()}
        seed_anew(found.values(), turn)

    def changes(self) -> Changes:
        """Beside a new object, such as an open file, only counters count. A flag could tell that the file is open."""
        found: Changes = {}
        for path, holder in self.holders.items():
            own, has_new_object = {}, False
            for name, value in _entries(holder).items():
                plain, before = _plain(value), self.plain.get(f"{path}{name}", _ABSENT)
                if plain is _NOT_PLAIN:
                    has_new_object |= value is not self.first[path].get(name) or before is not _NOT_PLAIN
                    has_new_object |= _length(value) != self.lengths.get(f"{path}{name}")
                elif isinstance(name, str) and not is_same(plain, before):
                    own[name] = plain
            for name, value in own.items():
                first = self.first[path].get(name, getattr(type(holder), str(name), None))
                if not has_new_object or type(value) is type(first) is int:
                    found[f"{path}{name}"] = value
        return found

    def take(self, changes: Changes) -> None:
        for path, value in changes.items():
            holder, dot, name = path.rpartition(".")
            if holder + dot in self.holders:  # unless the code has changed
                _entries(self.holders[holder + dot])[name] = _plain(value)


def seed_anew(values: Iterable[Any], turn: int) -> None:
    for value in values:
        if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
            seed_generator(value, derive_seed(digest(value), turn))


def is_same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    return np.array_equal(one, other) if isinstance(one, np.ndarray | torch.Tensor) else one == other


def _length(value: object) -> int:
    return len(value) if isinstance(value, dict | set | list) else 0


def _entries(holder: Any) -> dict[str, Any]:
    if isinstance(holder, list | tuple):
        return {str(number): part for number, part in enumerate(holder) if _is_worth_a_look(part)}
    return holder if isinstance(holder, dict) else vars(holder)


def _is_worth_a_look(part: object) -> bool:
    return isinstance(part, (dict, *GENERATORS)) or hasattr(part, "__dict__")


def _holders(own: object, original: object) -> Iterator[tuple[str, Any]]:
    """A data set with a `set_epoch` says itself how its epochs differ."""
    pending, seen = deque([] if hasattr(own, "set_epoch") else [("", own, original)]), set[int]()
    while pending:
        path, value, twin = pending.popleft()
        if value is twin or id(value) in seen or not _is_holder(value):
            continue
        seen.add(id(value))
        yield path, value
        twins = _entries(twin) if _is_holder(twin) else {}
        pending += [(f"{path}{name}.", part, twins.get(name)) for name, part in _entries(value).items()]


def _is_holder(value: Any) -> bool:
    if type(value) in (dict, list, tuple):
        names = value if type(value) is dict else ()
        return len(value) <= _MOST_PARTS and all(isinstance(name, str) and "." not in name for name in names)
    joins_data = type(value).__module__.startswith(("torch.utils.data", "functools", "types"))
    return (joins_data or holds_state(type(value))) and isinstance(getattr(value, "__dict__", None), dict)


def _plain(value: Any) -> Any:
    """A copy of a number, a short text, or a short list, array or table of them."""
    if type(value) in (type(None), bool, int, float) or isinstance(value, np.number):
        return value
    if type(value) is str and len(value) <= _MOST_ENTRIES:
        return value
    if type(value) in (list, tuple, deque) and len(value) <= _MOST_ENTRIES:
        kinds = set(map(type, value))
        if kinds <= {int, float} or (kinds == {str} and sum(map(len, value)) <= 64 * _MOST_ENTRIES):
            return value[:] if type(value) is tuple else value.copy()
    if type(value) is dict and len(value) <= _MOST_ENTRIES and {*map(type, chain(*value.items()))} == {int}:
        return value.copy()
    if type(value) is np.ndarray and value.size <= _MOST_ENTRIES and value.dtype.kind in "iu":
        return value.copy()
    if type(value) is torch.Tensor and value.numel() <= _MOST_ENTRIES and value.dtype == torch.int64:
        return value.clone()
    return _NOT_PLAIN
