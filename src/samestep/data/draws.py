"""Each sample finds the global generators seeded for it. Python's and NumPy's take longer to seed than many a sample
takes to load, so that is left out until a source's samples use them.
"""

import logging
import random
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from samestep.system.devices.seeding import Key, derive_seed, reseed, seed_python_and_numpy, seed_torch
from samestep.system.hooks import wrapped

log = logging.getLogger(__name__)

_WATCHED = 16  # samples, before a source is taken to use neither
_FEWEST_ROWS = 4  # for which that pays
_ANY_SEED = derive_seed("no sample's")


class GlobalDraws:
    """Whether one source uses those two. If it does so only later, that one sample is loaded again."""

    def __init__(self) -> None:
        self._draws, self._watched = False, 0

    def seeded(self, load: Callable[[int], Any], key: Key, rows: range) -> list[Any]:
        """`load(row)` for each, as after `reseed(*key, row)`."""
        samples: list[Any] = []
        # The last row is always seeded, as a collate function goes on from its numbers.
        if not self._draws and len(rows) >= _FEWEST_ROWS:
            # A sample may also put the states back after its draws, and so leave no trace in them.
            with (
                wrapped(random, "getstate", self._noted),
                wrapped(np.random, "get_state", self._noted),
                wrapped(np.random, "get_bit_generator", self._noted),
            ):
                samples = self._watching(load, key, rows[:-1][: _WATCHED - self._watched])
                if not self._draws:
                    samples += self._with_torch_alone(load, key, rows[len(samples) : -1])
        for row in rows[len(samples) :]:
            reseed(*key, row)
            samples.append(load(row))
        return samples

    def _noted(self, read_state: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._draws = True
        return read_state(*args, **kwargs)

    def _watching(self, load: Callable[[int], Any], key: Key, rows: range) -> list[Any]:
        """With all generators seeded."""
        samples = []
        for row in rows:
            sample, has_drawn = self._load_and_look(load, key, row)
            samples.append(sample)
            self._draws, self._watched = self._draws or has_drawn, self._watched + 1
        return samples

    def _load_and_look(self, load: Callable[[int], Any], key: Key, row: int) -> tuple[Any, bool]:
        reseed(*key, row)
        sample, found = load(row), _next_numbers()
        seed_python_and_numpy(derive_seed(*key, row))
        return sample, found != _next_numbers()

    def _with_torch_alone(self, load: Callable[[int], Any], key: Key, rows: range) -> list[Any]:
        """Up to the first sample that draws from the others. That shows in the numbers that they give next."""
        samples, prefix, expected = [], "/".join(map(str, key)), _numbers_of_any_seed(len(rows))
        seed_python_and_numpy(_ANY_SEED)
        for row, numbers in zip(rows, expected, strict=True):
            seed_torch(derive_seed(prefix, row))
            try:
                samples.append(load(row))
            finally:  # it may have failed for what it drew
                has_drawn = _next_numbers() != numbers
                self._draws |= has_drawn
            if self._draws:
                samples[-1], draws_again = self._load_and_look(load, key, row)
                if has_drawn and not draws_again:
                    log.warning(
                        "A sample has drawn from Python's or NumPy's generator where earlier ones did not, and its "
                        "data set keeps the result. A resume cannot repeat that. Cache samples before their draws."
                    )
                break
        return samples


def _next_numbers() -> tuple[float, float]:
    """Reading the generators' states would take far longer."""
    return random.random(), np.random.random()


@lru_cache(maxsize=16)
def _numbers_of_any_seed(count: int) -> list[tuple[float, float]]:
    seed_python_and_numpy(_ANY_SEED)
    return [_next_numbers() for _ in range(count)]
