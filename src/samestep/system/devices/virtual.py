"""Virtual devices. A run has the mathematics of DDP on so many devices, and the real ones take turns."""

import math
from dataclasses import dataclass
from functools import cached_property

from samestep.system.devices.ranks import Ranks


@dataclass(frozen=True)
class VirtualDevices:
    """`count` virtual devices on the real `ranks`."""

    ranks: Ranks = Ranks()
    count: int = 1
    sharded: bool = False  # whether the model is. Then all ranks take each turn together
    split: bool = True  # whether they share a batch's rows. If not, each sees them all
    ordered: bool = True  # whether gradients are added in the fixed order, or by the back end's all-reduce

    @property
    def is_single(self) -> bool:
        """Then a step is Lightning's own."""
        return self.count == 1 and not self.sharded

    @property
    def are_the_ranks(self) -> bool:
        """Whether each rank is one virtual device."""
        return self.count == self.ranks.world_size

    @property
    def sharing(self) -> "VirtualDevices":
        """Those among which a batch is cut."""
        return self if self.split else VirtualDevices()

    def of_rank(self, rank: int) -> range:
        """The virtual devices that a rank runs. Rank zero has the first, and ranks beyond `count` have none."""
        if self.sharded:  # a turn's gradients are then neighbours in the ordered sum
            return range(rank, self.count, self.ranks.world_size)
        busy = min(self.count, self.ranks.world_size)
        start, stop = (min(self.count, math.ceil(self.count * each / busy)) for each in (rank, rank + 1))
        return range(start, stop)

    @cached_property
    def own(self) -> range:
        return self.of_rank(self.ranks.rank)

    @cached_property
    def turns(self) -> list[int]:
        """This rank's virtual devices. A number from `count` on is a filler, which repeats device 0 and counts for
        nothing: every rank must take a step, and under FSDP every turn.
        """
        if self.sharded:
            return [first + self.ranks.rank for first in range(0, self.count, self.ranks.world_size)]
        return list(self.own) or [self.count]

    def shown_as(self, turn: int) -> int:
        """The rank that the user's code sees in this turn."""
        return turn if turn < self.count else 0

    @property
    def deals_evenly(self) -> bool:
        """Whether no rank has a filler."""
        return (
            self.count % self.ranks.world_size == 0 if self.sharded else self.count >= self.ranks.world_size
        )
