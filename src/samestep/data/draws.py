"""Each sample finds the global generators seeded for it. That takes longer than many a sample does, so it is done
only for the generators that a source's samples use.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from samestep.system.devices.seeding import (
    Key,
    derive_seed,
    reseed,
    seed_python_and_numpy,
    seed_torch,
    torch_states,
)
from samestep.system.hooks import replaced, wrapped

Seeder = Callable[[int], None]

_WATCHED = 16  # samples that are loaded one by one, so that few sources ever load a batch twice
_FEWEST_ROWS = 4  # for which watching is quicker than seeding


class GlobalDraws:
    """Which generators one source uses. If a later sample uses a further one, its batch is loaded again."""

    def __init__(self) -> None:
        self._used: set[Seeder] = set()
        if torch.backends.mps.is_built():  # whose generator `torch_states` lacks
            self._used.add(seed_torch)
        self._watched = 0

    def seeded(self, load: Callable[[int], Any], key: Key, rows: range) -> list[Any]:
        """`load(row)` for each, as after `reseed(*key, row)`. A collate function goes on where the last has left."""
        samples = []
        while self._watched < _WATCHED and len(rows) > 1 and not self._uses_all:
            samples += self._watching(load, key, rows[:1])
            rows, self._watched = rows[1:], self._watched + 1
        if len(rows) >= _FEWEST_ROWS and not self._uses_all:
            known = set(self._used)
            others = self._watching(load, key, rows)
            if self._used == known:
                return samples + others
        for row in rows:
            reseed(*key, row)
            samples.append(load(row))
        return samples

    @property
    def _uses_all(self) -> bool:
        return self._used == _WATCHES.keys()

    def _watching(self, load: Callable[[int], Any], key: Key, rows: range) -> list[Any]:
        """The generators that are not known to be used have the last row's seed throughout."""
        samples, known, prefix = [], list(self._used), "/".join(map(str, key))
        with ExitStack() as watches:
            for seeder in _WATCHES.keys() - known:
                note = partial(self._used.add, seeder)
                watches.enter_context(_WATCHES[seeder](derive_seed(prefix, rows[-1]), note))
            for row in rows:
                for seeder in known:
                    seeder(derive_seed(prefix, row))
                samples.append(load(row))
        return samples


# A watch seeds its generators, and calls `note` if the block uses them. A draw moves a generator. But a sample may
# also read the seed, or put the state back after its draws, and so leave no trace.


@contextmanager
def _watch_torch(seed: int, note: Callable[[], None]) -> Iterator[None]:
    class Noting:
        def __getattr__(self, name: str) -> Any:
            note()
            return getattr(torch.default_generator, name)

    seed_torch(seed)
    before = torch_states()
    try:
        with replaced(torch.random, "default_generator", Noting()):
            yield
    finally:
        if len(after := torch_states()) != len(before) or not all(map(torch.equal, before, after)):
            note()


@contextmanager
def _watch_python_and_numpy(seed: int, note: Callable[[], None]) -> Iterator[None]:
    """Comparing their states would take ten times as long as comparing their next numbers."""

    def noting(read: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        note()
        return read(*args, **kwargs)

    def next_numbers() -> tuple[float, float]:
        numbers = random.random(), np.random.random()
        seed_python_and_numpy(seed)
        return numbers

    seed_python_and_numpy(seed)
    try:
        with wrapped(random, "getstate", noting), wrapped(np.random, "get_state", noting):
            yield
    finally:
        if next_numbers() != next_numbers():
            note()


_WATCHES: dict[Seeder, Any] = {seed_torch: _watch_torch, seed_python_and_numpy: _watch_python_and_numpy}
