"""What a run remembers of its virtual devices, and how the next start chooses them."""

import logging
from dataclasses import dataclass, field
from typing import Any

from samestep.elastic.ranks import Ranks
from samestep.elastic.virtual import VirtualDevices
from samestep.turns.obstacles import refusal

log = logging.getLogger(__name__)


@dataclass
class DeviceRecord:
    """Part of the training state, so its field names are part of the checkpoint format."""

    count: int = 0
    """Of virtual devices, or 0 before the first start. It and the next are as in `VirtualDevices`."""
    fixed: bool = False
    batch_sizes: list[int | None] = field(default_factory=list)
    """Under `samestep.fit`, those of the training loaders. They count per virtual device."""
    watched: bool = False
    """Whether a step has been watched since `count` last changed."""
    dependence: dict[str, str] = field(default_factory=dict)
    """How the model has been seen to depend on `count`: see `Watch.findings`."""
    unbatched: list[str] = field(default_factory=list)
    """This and the next are learnt in the run's first step: see `Learnt`."""
    time_first: list[str] = field(default_factory=list)
    obstacle: str = ""
    """What has been seen to keep the model from taking turns."""
    changes: list[dict[str, Any]] = field(default_factory=list)
    """Each change of `count`, with its `causes` if it changed the mathematics. result.json shows them."""

    @property
    def can_move(self) -> bool:
        """Whether other real devices can stand in for these."""
        return bool(self.count) and not self.obstacle


def choose(
    asked: int | None,
    ranks: Ranks,
    earlier: DeviceRecord,
    obstacle: str = "",
    keeps_count: bool = False,
) -> VirtualDevices:
    """The virtual devices for `virtual_devices=asked`. `keeps_count` if the batches depend on their number."""
    if asked:
        if obstacle:
            raise refusal(f"virtual_devices={asked}", obstacle)
        return VirtualDevices(ranks, asked, fixed=True)
    count = earlier.count if keeps_count and earlier.count else max(earlier.count, ranks.world_size)
    if count != ranks.world_size and (obstacle := obstacle or earlier.obstacle):
        if ranks.rank == 0:
            log.warning(
                f"This run has had {count} devices, but {ranks.world_size} cannot stand in for them in turns, "
                f"because {obstacle}. It goes on with plain DDP."
            )
        count = ranks.world_size
    return VirtualDevices(ranks, count)
