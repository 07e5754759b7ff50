"""Plans from a user's own torch `Sampler` or batch sampler."""

import logging
import math
from collections.abc import Callable, Sized
from itertools import cycle, islice, zip_longest
from typing import Any

import numpy as np
import torch

from samestep.data.plan import Plan, Sampler, require_room
from samestep.data.samplers import SequentialSampler
from samestep.errors import UserError
from samestep.system.devices.seeding import reseed
from samestep.system.devices.virtual import VirtualDevices

log = logging.getLogger(__name__)

MOST_WITHOUT_LENGTH = 5_000_000  # items in a pass, beyond which a sampler without `__len__` counts as endless


class TorchSampler(Sampler):
    """Runs the sampler that `make` builds, with the global generators seeded, and records what it yields.

    A sampler may carry state from one pass to the next, such as a generator of its own. Reaching a later turn
    therefore replays the passes before it, which reads no sample. A pass may have any length.

    `batched` says whether it yields batches. By default, its first item tells.
    """

    def __init__(
        self,
        make: Callable[[], Any],
        batch_size: int,
        seed: int = 0,
        batched: bool | None = None,
        drop_last: bool = False,
    ) -> None:
        self.make, self.batch_size, self.seed, self.drop_last = make, batch_size, seed, drop_last
        self._restart()
        self.name, self._has_warned = type(self.foreign).__name__, False
        self._first: list[Any] | None = None
        if batched is None:
            first = self._next_pass()
            batched = bool(first) and np.ndim(first[0]) > 0
            self._restart()
        if not isinstance(self.foreign, Sized):
            self._first = self._next_pass()
        self.batched = batched
        self.about = f" of {batch_size} from {self.name}" if not batched else f" from {self.name}"

    def __len__(self) -> int:
        """As the sampler declares it. A plan may have fewer batches."""
        return self._batches_of(len(self.foreign if self._first is None else self._first))

    def _batches_of(self, items: int) -> int:
        if self.batched:
            return items
        return items // self.batch_size if self.drop_last else math.ceil(items / self.batch_size)

    def plan(self, turn: int) -> Plan:
        items = self._items(turn)
        if self.batched:
            if not all(map(len, items)):
                raise UserError(
                    f"The batch sampler {self.name} yielded an empty batch. Leave such batches out."
                )
            return plan_of([key for batch in items for key in batch], np.cumsum([0, *map(len, items)]))
        bounds = np.arange(self._batches_of(len(items)) + 1) * self.batch_size
        items = list(islice(cycle(items), bounds[-1])) if self.drop_last else items
        return plan_of(items, np.minimum(bounds, len(items)))

    def _items(self, turn: int) -> list[Any]:
        if self._first is not None and turn == 0:
            return self._first
        if turn < self.turn:
            self._restart()
        while self.turn <= turn:
            items = self._next_pass()
        return items

    def _restart(self) -> None:
        reseed(self.seed, "sampler")
        self.foreign, self.turn = self.make(), 0

    def _next_pass(self) -> list[Any]:
        reseed(self.seed, "order", self.turn)
        for sampler in (self.foreign, getattr(self.foreign, "sampler", None)):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(self.turn)  # type: ignore[union-attr]
        self.turn += 1
        has_length = isinstance(self.foreign, Sized)
        most = len(self.foreign) if has_length else MOST_WITHOUT_LENGTH
        require_room(most * has_length, 48, f"The length {most:,} of the sampler {self.name}")
        yielded = iter(self.foreign)
        # A batch sampler may yield one list again and again, refilled.
        items = [list(item) if isinstance(item, list) else item for item in islice(yielded, most + 1)]
        if len(items) <= most:
            return items
        if not has_length:
            raise UserError(
                f"The sampler {self.name} has no __len__, and yields more than {most:,} items. Give it a __len__, "
                "which is then the length of an epoch."
            )
        most = max(most, len(self.foreign))  # it may know its length only once it has begun
        items += islice(yielded, max(0, most + 1 - len(items)))
        if len(items) > most and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"The sampler {self.name} yields more than its __len__ of {most}. The rest is left out."
            )
        return items[:most]


class LiveSampler(TorchSampler):
    """A script's own object, which its hooks may change between epochs. It begins at the turn that it is asked for.

    Lightning would repeat a few keys to give each of `shares` devices as many. That is done where it adds a step.
    """

    def __init__(
        self,
        sampler: Any,
        batch_size: int,
        seed: int,
        batched: bool,
        drop_last: bool = False,
        shares: int = 1,
    ) -> None:
        super().__init__(lambda: sampler, batch_size, seed, batched, drop_last)
        self.shares, self._has_begun = shares, False

    def _batches_of(self, items: int) -> int:
        return super()._batches_of(items + -items % self.shares)

    def _items(self, turn: int) -> list[Any]:
        has_begun, self._has_begun = self._has_begun, True
        if self._first is not None and not has_begun:
            self.turn = turn + 1
            return self._first
        if turn < self.turn or not has_begun:
            self.turn = turn
        while self.turn <= turn:
            items = self._next_pass()
        return items


class ShardedSampler(LiveSampler):
    """One that gives each rank its own part, as `DistributedSampler` does.

    The parts are zipped into one order, and dealt to the virtual devices in the same way. So with a rank for
    each, every rank gets what its own sampler has yielded.
    """

    def __init__(self, sampler: Any, devices: VirtualDevices, shards_again: bool, **options: Any) -> None:
        self.devices, self.shards_again = devices, shards_again
        super().__init__(sampler, **options)
        self.about = f" from {self.name}"

    def __len__(self) -> int:
        ranks, count = self.devices.ranks, self.devices.count
        own = len(self.foreign if self._first is None else self._first)
        own = math.ceil(own / ranks.world_size) if self.shards_again else own
        return count * self._batches_of(math.ceil(sum(ranks.all_gather(own)) / count))

    def plan(self, turn: int) -> Plan:
        """It has a batch for each virtual device in each step."""
        ranks, count, own = self.devices.ranks, self.devices.count, self._items(turn)
        if self.shards_again:
            own = [*own, *own[: -len(own) % ranks.world_size]][ranks.rank :: ranks.world_size]
        missing = object()
        parts = zip_longest(*ranks.all_gather(own), fillvalue=missing)
        order = [item for items in parts for item in items if item is not missing]
        if not self.batched:
            size = self.batch_size * count
            steps = [order[start : start + size] for start in range(0, len(order), size)]
            steps = steps[: self._batches_of(math.ceil(len(order) / count))]
            order = [step[device::count] for step in steps for device in range(min(count, len(step)))]
        return plan_of([key for batch in order for key in batch], np.cumsum([0, *map(len, order)]))


class Resized(Sampler):
    """The order of one of our samplers, cut or repeated to `size` samples as `DistributedSampler` would."""

    def __init__(self, base: SequentialSampler, size: int) -> None:
        self.base, self.cut = base, SequentialSampler(size, base.batch_size)

    def __len__(self) -> int:
        return len(self.cut)

    def plan(self, turn: int) -> Plan:
        return Plan.cut(np.resize(self.base.order(turn), self.cut.size), self.cut.batch_size, len(self))


def plan_of(keys: list[Any], bounds: np.ndarray) -> Plan:
    """A data set's keys are usually its indices, but may be anything."""

    def is_index(key: Any) -> bool:
        is_scalar_tensor = torch.is_tensor(key) and key.ndim == 0 and not key.is_floating_point()
        return isinstance(key, int | np.integer) or is_scalar_tensor

    if set(map(type, keys)) <= {int} or all(map(is_index, keys)):
        return Plan(np.fromiter(keys, np.int64, len(keys)), bounds)
    return Plan(np.arange(len(keys)), bounds, keys)
