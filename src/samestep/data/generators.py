"""The random generators that a data set or a collate function holds. They are seeded like the global ones."""

import heapq
import os
import random
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import count, islice
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, TypeVar

import numpy as np
import torch

from samestep.system.devices.seeding import Key, derive_seed, seed_generator
from samestep.system.digests import (
    GENERATORS,
    SCALARS,
    generator_state,
    is_library,
    is_machinery,
    mark,
    set_generator_state,
)
from samestep.system.lightnings import is_a

T = TypeVar("T")
Link = tuple[object, object, object]  # a holder, a key, and what it has there
Way = tuple[Link, ...]

_MOST_PARTS = 50_000  # that a search looks at
_LONG, _FIRST = 1000, 20  # a longer container holds samples, and only its first entries are searched
_CONTAINERS = (dict, list, tuple, deque)
_HOLD_NONE = (*SCALARS, torch.Tensor, np.ndarray, np.generic, os.PathLike, ModuleType, random.SystemRandom)


class _Found:
    """`generators` has each with the name of its stream, and the links that lead to it from `owner`."""

    def __init__(self, owner: object, generators: list[tuple[Any, str, Way]]) -> None:
        self.owner, self.generators = owner, generators
        self.links = {id(link[2]): link for *_, way in generators for link in way}

    def without_replaced(self) -> "_Found":
        return _Found(self.owner, [each for each in self.generators if _are_intact(each[2])])


def _are_intact(links: Iterable[Link]) -> bool:
    return all(_parts(holder).get(key) is part for holder, key, part in links)


class OwnGenerators:
    """Those of one source. Each process searches anew in each pass, and when one of them has been replaced."""

    def __init__(self) -> None:
        self._pass: tuple[int, int] | None = None
        self._found: dict[int, _Found] = {}  # by the owner's id
        self._known: set[int] = set()  # the owners that have been loaded from
        # Of the batch that is being loaded: the owners that it has used or searched, and their generators' states.
        self._used: set[int] = set()
        self._searched: list[_Found] = []
        self._states: dict[int, tuple[Any, Any]] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return OwnGenerators, ()

    def begin_batch(self, epoch: int, is_first: bool) -> None:
        if is_first or self._pass != (os.getpid(), epoch):
            self._pass, self._found = (os.getpid(), epoch), {}

    def loading(self, load: Callable[[], T]) -> T:
        """Call `load`, which calls `seed`. If it makes a generator on first use, load again with that one seeded.

        What a data set draws on first use, such as a fixed table, must not depend on the sample that comes first.
        So an owner's first load in a process leaves its generators as they are, and is thrown away.
        """
        self._has_left_unseeded = False
        loaded = self._leaving_no_trace(load)
        self._known |= self._used
        if self._has_left_unseeded:
            return self.loading(load)
        again = [_search(each.owner) for each in self._searched]
        if all(old.links.keys() == new.links.keys() for old, new in zip(self._searched, again, strict=True)):
            return loaded
        self._found |= {id(each.owner): each for each in again}
        loaded = self._leaving_no_trace(load)
        # One that is made anew for each sample is the data set's to seed.
        self._found |= {id(each.owner): each.without_replaced() for each in again}
        return loaded

    def _leaving_no_trace(self, load: Callable[[], T]) -> T:
        """As in a worker. A sampler or the model may draw from the same generator."""
        self._used, self._searched, self._states = set(), [], {}
        try:
            return load()
        finally:
            for generator, state in self._states.values():
                set_generator_state(generator, state)

    def are_in(self, owner: object) -> bool:
        """Whether it holds any. Ask in each batch."""
        found = self._found.get(id(owner))
        if found is None or id(owner) not in self._used:
            self._used.add(id(owner))
            if found is None or not _are_intact(found.links.values()):
                found = self._found[id(owner)] = _search(owner)
                self._searched.append(found)
            for generator, *_ in found.generators:
                self._states.setdefault(id(generator), (generator, generator_state(generator)))
        return bool(found.generators)

    def seed(self, owner: object, key: Key) -> None:
        """Seed all that it holds."""
        if self.are_in(owner) and id(owner) not in self._known:
            self._has_left_unseeded = True
            return
        for generator, stream, _ in self._found[id(owner)].generators:
            seed_generator(generator, derive_seed(*key, stream))


def _search(owner: object) -> _Found:
    """Long containers and far code come last, since they seldom hold a transform."""
    found, streams, order = [], dict[object, str](), count(1)
    of_numpy, of_python = _parts(np.random.random)["self"], _parts(random.random)["self"]
    seen = set(map(id, [owner, of_numpy, of_python, torch.default_generator, *torch.cuda.default_generators]))
    pending: list[tuple[int, int, Any, Way]] = [(1, 0, owner, ())]
    looked_at = 0
    while pending and looked_at < _MOST_PARTS:
        breadth, _, holder, way = heapq.heappop(pending)
        for key, part in _parts(holder).items():
            looked_at += 1
            if issubclass(type(part), _HOLD_NONE) or id(part) in seen:
                continue
            if issubclass(type(part), type) and part is not type(
                holder
            ):  # it would lead through a whole package
                continue
            seen.add(id(part))
            further = (*way, (holder, key, part))
            if issubclass(type(part), GENERATORS):
                found.append((part, _stream(further, streams), further))
            else:
                heapq.heappush(pending, (breadth * _breadth(part), next(order), part, further))
    return _Found(owner, found)


def _breadth(value: Any) -> int:
    if issubclass(type(value), _CONTAINERS):
        return len(value)
    return 10 if issubclass(type(value), type | FunctionType) else 1


def _stream(way: Way, streams: dict[object, str]) -> str:
    """Its name. Two generators that are seeded alike, as for an image and its mask, share one.

    Those of a list's entries do not. albumentations gives all its transforms one seed, and they would act together.
    """
    name = ".".join(str(key) for _, key, _ in way if isinstance(key, str | int))
    if any(is_a(holder, "LightningModule", "LightningDataModule") for holder, _, _ in way):
        return name  # training may draw from it, so its state says nothing of its seed
    places = tuple(key if isinstance(key, int) else None for _, key, _ in way)
    return streams.setdefault((mark(way[-1][2]), places), name)


def _parts(value: Any) -> dict[Any, Any]:
    """What it holds, and for a function the variables that it reads. Nothing is loaded or computed for them."""
    kind = type(value)
    if issubclass(kind, _CONTAINERS):
        base: Any = next(each for each in _CONTAINERS if issubclass(kind, each))
        entries = dict.items(value) if base is dict else enumerate(base.__iter__(value))
        first = dict(islice(entries, _LONG if base.__len__(value) <= _LONG else _FIRST))
        return first if kind is base else first | _attributes(value)
    if kind in (MethodType, BuiltinMethodType):
        return {"self": value.__self__, "function": getattr(value, "__func__", None)}
    if kind in (staticmethod, classmethod):
        return {"function": value.__func__}
    if kind is FunctionType:
        return _variables(value)
    if issubclass(kind, type):
        bases = [each for each in reversed(value.__mro__) if not is_library(str(each.__module__))]
        return {
            f"{number} {name}": part for number, base in enumerate(bases) for name, part in vars(base).items()
        }
    if is_machinery(kind) or kind.__module__ in ("logging", "threading") or is_a(value, "Trainer"):
        return {}
    if issubclass(kind, partial):
        return {"function": value.func, "arguments": value.args, "keywords": value.keywords}
    return _attributes(value)


def _attributes(value: object) -> dict[Any, Any]:
    kind, found = type(value), dict[Any, Any]()
    with suppress(AttributeError):
        found |= object.__getattribute__(value, "__dict__")
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            for name, slot in vars(base).items():
                with suppress(AttributeError):  # it has no value yet
                    found |= {name: slot.__get__(value)} if isinstance(slot, MemberDescriptorType) else {}
    return found | {"class": kind}


def _variables(function: FunctionType) -> dict[str, Any]:
    found = {"defaults": function.__defaults__, "keyword defaults": function.__kwdefaults__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            found[name] = cell.cell_contents
    codes = [] if is_library(function.__module__) else [function.__code__]
    for code in codes:  # which gains those of the comprehensions and functions within
        codes += [each for each in code.co_consts if isinstance(each, type(code))]
        found |= {name: function.__globals__[name] for name in code.co_names if name in function.__globals__}
    return found
