"""A lane's copy of anybody's `IterableDataset`. It takes its lane for a DataLoader's worker, on the only rank."""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from random import SystemRandom
from types import FunctionType
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import nn

from samestep.errors import UserError
from samestep.streams import internals
from samestep.streams.carried import Attributes, seed_anew
from samestep.streams.lanes import Lane
from samestep.streams.reach import reached
from samestep.system.devices.seeding import derive_seed
from samestep.system.digests import GENERATORS, SCALARS, generator_state, set_generator_state
from samestep.system.hooks import replaced

_RANKS, _WORLD_SIZES = {"rank", "global_rank"}, {"world_size", "num_replicas"}


class Worker:
    """What `get_worker_info()` gives. It notes which packages have asked for the number of workers."""

    def __init__(self, dataset: Any, lane: Lane) -> None:
        self.dataset, self.lane, self.askers = dataset, lane, set[str]()
        self.id, self._count = (lane.number, len(lane.sizes)) if lane.splits else (0, 1)
        self.seed = derive_seed(lane.seed, lane.turn) % 2**31 + self.id

    @property
    def num_workers(self) -> int:
        self.askers.add(internals.calling_package())
        return self._count


@contextmanager
def as_only_rank(worker: Worker | None) -> Iterator[None]:
    """The lanes are the whole split. A data set that also split itself by rank would lose samples."""
    with ExitStack() as stack:
        stack.enter_context(internals.as_worker(worker))
        if dist.is_initialized():
            stack.enter_context(replaced(dist, "get_rank", lambda *_, **__: 0))
            stack.enter_context(replaced(dist, "get_world_size", lambda *_, **__: 1))
        for name, value in (("RANK", "0"), ("WORLD_SIZE", "1")):
            if name in os.environ:
                stack.callback(os.environ.__setitem__, name, os.environ[name])
                os.environ[name] = value
        yield


def whole_length(dataset: Any) -> int:
    """Its `len` on a single device."""
    if not hasattr(dataset, "__len__"):
        raise TypeError("It has no length.")
    with as_only_rank(None):
        return len(_for_one_rank(copy.copy(dataset)))


def copied(dataset: Any, must_be_own: bool) -> Any:
    """As a worker process would have it, but with the rank of a single device."""
    attributes = getattr(dataset, "__dict__", {})
    shared = {id(value): value for value in attributes.values() if isinstance(value, np.memmap | nn.Module)}
    if (own := _deep_copy(dataset, shared)) is None:  # it holds a lock or a connection, which lanes can share
        for name, value in attributes.items():
            if value is not None and _deep_copy(value, shared) is None:
                shared[id(value)] = value
                if must_be_own and hasattr(value, "__next__"):
                    raise UserError(
                        f"{type(dataset).__name__}.{name} is a {type(value).__name__}, which the lanes would take "
                        "from each other. Make it in __iter__."
                    )
        own = copy.deepcopy(dataset, shared)
    kept = {id(value) for value in _held(dataset).values()}
    for value in _held(own).values():
        if id(value) not in kept:
            _for_one_rank(value)
    return own


def _held(dataset: Any) -> dict[str, Any]:
    """By path: itself and the objects within, without those that only its code reads."""
    found = reached(dataset, ends=(FunctionType, nn.Module))
    return {path: value for path, value in found if not isinstance(value, SCALARS)}


def states_of_generators(dataset: Any) -> dict[str, Any]:
    return {path: generator_state(each) for path, each in _generators(dataset).items()}


def set_generator_states(own: Any, states: dict[str, Any]) -> None:
    if not states:
        return
    for path, each in _generators(own).items():
        with suppress(KeyError, TypeError, ValueError):  # its code has changed
            set_generator_state(each, states[path])


def has_an_unseeded_generator(dataset: Any) -> bool:
    """Of NumPy's, which then takes 128 bits from the system."""
    own = [each for each in _generators(dataset).values() if isinstance(each, np.random.Generator)]
    seeds = [getattr(each.bit_generator.seed_seq, "entropy", None) for each in own]
    return any(isinstance(seed, int) and seed >= 2**64 for seed in seeds)


def _generators(dataset: Any) -> dict[str, Any]:
    held = _held(dataset).items()
    return {
        path: each for path, each in held if isinstance(each, GENERATORS) and type(each) is not SystemRandom
    }


def join_nodes(stream: Any) -> None:
    """Of one that is read in place: undo how a library has split it."""
    for value in _held(stream).values():
        internals.undo_split_by_node(value)


def keeps_its_rank(dataset: Any) -> bool:
    """Whether it does so where a lane's copy can be given another."""
    return _has_rank_and_world_size(dataset) or any(map(internals.is_split_by_node, _held(dataset).values()))


def _has_rank_and_world_size(dataset: Any) -> bool:
    names = getattr(dataset, "__dict__", {}).keys()
    return bool(names & _RANKS and names & _WORLD_SIZES)


def _for_one_rank(dataset: Any) -> Any:
    if _has_rank_and_world_size(dataset):
        attributes = vars(dataset)
        attributes |= dict.fromkeys(attributes.keys() & _RANKS, 0)
        attributes |= dict.fromkeys(attributes.keys() & _WORLD_SIZES, 1)
    internals.undo_split_by_node(dataset)
    return dataset


def _deep_copy(value: Any, shared: dict[int, Any]) -> Any:
    try:
        return copy.deepcopy(value, dict(shared))
    except (TypeError, RuntimeError, ValueError):
        return None


def move_to_epoch(own: Any, original: Any, lane: Lane) -> None:
    """Each pass has a fresh copy, whose own generators would else draw the numbers of the first again."""
    for value in _held(own).values():
        if isinstance(getattr(type(value), "next_epoch", None), property):  # Mosaic's, which all copies share
            value.next_epoch = lane.epoch
    if hasattr(own, "set_epoch"):
        # Hugging Face would shuffle anew before it cuts, and so move records between `take` and `skip`.
        if not internals.takes_or_skips(own):
            own.set_epoch(lane.epoch)
    elif lane.turn and lane.as_earlier:
        seed_anew(getattr(own, "__dict__", {}).values(), lane.turn)
    elif lane.turn:
        Attributes(own, original).seed_generators(lane.turn)


def initialize(own: Any, original: Any, init_worker: Callable[[], None]) -> None:
    """A `worker_init_fn` may be a method of the original, which in a worker process is the copy."""
    attributes = getattr(original, "__dict__", {})
    before = dict(attributes)
    init_worker()
    for name in [
        name for name, value in attributes.items() if name not in before or value is not before[name]
    ]:
        vars(own)[name] = attributes.pop(name)
    attributes.update(before)
