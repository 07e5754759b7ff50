"""What a run remembers of its virtual devices. They are chosen at its first start, and only a fork changes them."""

import logging
import math
from dataclasses import dataclass, field
from typing import Any

import torch

from samestep.system.devices.ranks import Ranks
from samestep.system.devices.virtual import VirtualDevices

log = logging.getLogger(__name__)


@dataclass
class DeviceRecord:
    """Part of the training state, so its field names are part of the checkpoint format."""

    count: int = 0
    """Of virtual devices, or 0 before the first start."""
    fixed: bool = False
    """Whether the user has named that count."""
    split: bool = True
    """As in `VirtualDevices`."""
    threads: int = 0
    """Of each rank. A CPU's rounding depends on them."""
    batch_sizes: list[int | None] = field(default_factory=list)
    """Under `samestep.fit`, those of the latest training loaders. They count per virtual device."""
    ranks: int = 0
    """How many there were at the first start."""
    changes: list[dict[str, Any]] = field(default_factory=list)
    """The steps at which the mathematics have changed, as by a fork. result.json shows them."""

    def choose(self, asked: int | None, otherwise: int, step: int = 0) -> None:
        """For `virtual_devices=asked`, at a start from this step. A new run that names none has `otherwise`."""
        count = asked or self.count or otherwise
        if self.count and count != self.count:
            self.changes.append({"step": step, "virtual_devices": [self.count, count], "causes": []})
            self.threads = 0
        self.count, self.fixed, self.threads = count, bool(asked), self.threads or torch.get_num_threads()

    def devices(self, ranks: Ranks, deterministic: bool, sharded: bool = False) -> VirtualDevices:
        """On these ranks, which get the run's threads."""
        if deterministic and self.threads != torch.get_num_threads():
            torch.set_num_threads(self.threads)
        if (
            self.count == 1 and not sharded
        ):  # any other ranks repeat the first one's work, and exchange nothing
            return VirtualDevices()
        return VirtualDevices(ranks, self.count, sharded, self.split, ordered=deterministic)


def deal(devices: VirtualDevices, real: int, rows: int) -> str:
    """The line that says how the work is dealt among so many `real` devices."""
    count, turns = devices.count, math.ceil(devices.count / real)
    line = f"{_some(count, 'virtual device')} of up to {_some(rows, 'row')} on {_some(real, 'device')}"
    line += f", in {turns} turns" if turns > 1 else ""
    line += ", with FSDP." if devices.sharded else "."
    if count > real and count % real:
        even = max(number for number in range(1, real) if count % number == 0)
        line += f" The deal is uneven, which wastes {1 - count / (turns * real):.0%} of the devices' time."
        line += f" On {even} or {count} it is even."
    return line


def warn_of_idle(count: int, ranks: Ranks, way_out: str) -> None:
    if ranks.world_size > count and ranks.rank == 0:
        idle = f"{ranks.world_size - count} of the {ranks.world_size} devices idle"
        log.warning(f"{idle}, as the run has {_some(count, 'virtual device')}. {way_out}")


def _some(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
