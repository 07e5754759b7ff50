"""Plans from a user's own torch `Sampler` or batch sampler."""

import math
from collections.abc import Callable, Sized
from itertools import islice
from typing import Any

import numpy as np

from samestep.data.plan import Plan, Sampler
from samestep.elastic.seeding import reseed
from samestep.errors import UserError


class TorchSampler(Sampler):
    """Runs the sampler that `make` builds, with the global generators seeded, and records what it yields.

    A sampler may carry state from one pass to the next, such as a generator of its own. Reaching a later turn
    therefore replays the passes before it, which reads no sample.
    """

    def __init__(self, make: Callable[[], Any], batch_size: int, seed: int = 0) -> None:
        self.make, self.batch_size, self.seed = make, batch_size, seed
        self._restart()
        self.name = type(self.sampler).__name__
        if not isinstance(self.sampler, Sized):
            raise UserError(f"The sampler {self.name} has no __len__. Give it one that is exact.")
        self.declared = len(self.sampler)
        first = self._next_pass()
        self.batched = bool(first) and np.ndim(first[0]) > 0
        self._restart()

    def __len__(self) -> int:
        return self.declared if self.batched else math.ceil(self.declared / self.batch_size)

    def plan(self, turn: int) -> Plan:
        if turn < self.turn:
            self._restart()
        while self.turn <= turn:
            items = self._next_pass()
        if not self.batched:
            return Plan.cut(np.array(items, np.int64), self.batch_size, len(self))
        if not all(map(len, items)):
            raise UserError(f"The batch sampler {self.name} yielded an empty batch. Leave such batches out.")
        return Plan.of(items)

    def _restart(self) -> None:
        reseed(self.seed, "sampler")
        self.sampler, self.turn = self.make(), 0

    def _next_pass(self) -> list[Any]:
        reseed(self.seed, "order", self.turn)
        for sampler in (self.sampler, getattr(self.sampler, "sampler", None)):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(self.turn)  # type: ignore[union-attr]
        # A batch sampler may yield one list again and again, refilled.
        yielded = islice(self.sampler, self.declared + 1)
        items = [list(item) if isinstance(item, list) else item for item in yielded]
        if len(items) != self.declared:
            raise UserError(
                f"The sampler {self.name} declares a length of {self.declared} but yielded "
                f"{'more' if len(items) > self.declared else len(items)} in pass {self.turn}. Lightning would "
                "skip validations or samples without a word: make __len__ exact, and the same in every epoch."
            )
        self.turn += 1
        return items
