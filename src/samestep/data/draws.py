"""Each sample has the global generators seeded for it. Python's and NumPy's take longer than many a sample does."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np

from samestep.system.devices.seeding import Key, derive_seed, reseed, seed_python_and_numpy, seed_torch

_WATCHED = 16  # samples, before a data set is taken to draw from neither
_FEWEST_ROWS = 4  # for which that pays


class GlobalDraws:
    """Whether one source draws from those two. If it does so only later, that batch is loaded again."""

    def __init__(self) -> None:
        self._draws, self._watched = False, 0

    def seeded(self, load: Callable[[int], Any], key: Key, rows: range) -> list[Any]:
        """`load(row)` for each, as after `reseed(*key, row)`."""
        if not self._draws and self._watched >= _WATCHED and len(rows) >= _FEWEST_ROWS:
            samples = self._with_torch_alone(load, "/".join(map(str, key)), rows)
            if not self._draws:
                return samples
        samples = []
        for row in rows:
            reseed(*key, row)
            samples.append(load(row))
            # A collate function goes on from the last row's numbers.
            if not self._draws and self._watched < _WATCHED and row != rows[-1]:
                self._draws, self._watched = _have_moved_since(derive_seed(*key, row)), self._watched + 1
        return samples

    def _with_torch_alone(self, load: Callable[[int], Any], key: str, rows: range) -> list[Any]:
        """A sample may read `torch.initial_seed()`, which no draw would show."""
        samples, last_seed = [], derive_seed(key, rows[-1])
        seed_python_and_numpy(last_seed)
        try:
            for row in rows:
                seed_torch(derive_seed(key, row))
                samples.append(load(row))
        finally:
            self._draws = _have_moved_since(last_seed)
        return samples


def _have_moved_since(seed: int) -> bool:
    """Afterwards they have that seed again. Reading their states would take ten times as long."""
    found = random.random(), np.random.random()
    seed_python_and_numpy(seed)
    expected = random.random(), np.random.random()
    seed_python_and_numpy(seed)
    return found != expected
