"""Virtual devices. A run has the mathematics of DDP on so many devices, and the real ones take turns."""

import math
from dataclasses import dataclass

from samestep.elastic.ranks import Ranks


@dataclass(frozen=True)
class VirtualDevices:
    """`count` virtual devices on the real `ranks`."""

    ranks: Ranks = Ranks()
    count: int = 1
    fixed: bool = False  # whether the user named the count, and so expects the same bits on any ranks
    sharded: bool = False  # whether the model is. Then all ranks take each turn together

    @property
    def takes_turns(self) -> bool:
        """If not, each rank is one virtual device, and plain DDP does the work."""
        return self.fixed or self.sharded or self.count != self.ranks.world_size

    def of_rank(self, rank: int) -> range:
        """The virtual devices that a rank runs. Rank zero has the first, and ranks beyond `count` have none."""
        if self.sharded:  # a turn's gradients are then neighbours in the ordered sum
            return range(rank, self.count, self.ranks.world_size)
        busy = min(self.count, self.ranks.world_size)
        start, stop = (min(self.count, math.ceil(self.count * each / busy)) for each in (rank, rank + 1))
        return range(start, stop)

    @property
    def own(self) -> range:
        return self.of_rank(self.ranks.rank)

    @property
    def deals_evenly(self) -> bool:
        """Whether no rank needs a placeholder while every virtual device has rows."""
        return (
            self.count % self.ranks.world_size == 0 if self.sharded else self.count >= self.ranks.world_size
        )
