"""A step, and how its global batch is cut into the rows of the virtual devices."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from samestep.data.combine import Pick
from samestep.data.fetch import BadSample
from samestep.system.devices.rows import Rows
from samestep.system.devices.seeding import Key
from samestep.system.devices.virtual import VirtualDevices


@dataclass
class Step:
    """One global batch as one virtual device sees it. The dicts of rows and indices are by source name."""

    epoch: int
    batch: int
    entry: int  # the top-level entry of the sources that it comes from
    checksum: int  # of the plans that it is part of
    device: int  # the virtual device
    weight: float  # its share of the rows, over an even share
    rows_by_device: dict[int, int]  # how many each has, from all sources. Those that have none are left out
    rows: dict[str, Rows] = field(default_factory=dict)
    indices: dict[str, np.ndarray] = field(default_factory=dict)  # once loaded, with any substitutes
    keys: dict[str, np.ndarray] = field(default_factory=dict)  # where a data set's keys are no numbers
    emptied: set[str] = field(default_factory=set)  # the sources of which `collate` has left no sample
    bad: list[BadSample] = field(default_factory=list)  # of all the rank's turns
    error: Exception | None = None  # if loading has failed or was given up
    later: list["Step"] = field(default_factory=list)  # in a rank's first step: its other virtual devices
    # Only where a source is a stream, and in a rank's first step:
    cursors: dict[str, Any] = field(default_factory=dict)  # from which the loader goes on after this batch
    is_last: bool = False  # of its epoch
    traced: dict[str, Any] = field(default_factory=dict)  # what stands in the trace for each source

    @property
    def turns(self) -> list["Step"]:
        return [self, *self.later]

    def weight_of(self, source: str) -> float:
        """A factor for one source's mean loss, where this device's share of that source is not its share of all."""
        rows, own = self.rows[source], self.rows_by_device.get(self.device, 0)
        if own == 0 or not rows.split:
            return 1
        return 0 if rows.padding else len(rows) * sum(self.rows_by_device.values()) / (rows.total * own)


def steps_of_rank(
    devices: VirtualDevices, edges: list[list[int]], epoch: int, batch: int, entry: int, checksum: int = 0
) -> Step:
    """The first of this rank's turns, with the others in it. `edges` has those of each source."""
    sizes = [sum(each[index + 1] - each[index] for each in edges) for index in range(devices.sharing.count)]
    sizes = sizes if devices.split else sizes * devices.count
    rows_by_device = {index: size for index, size in enumerate(sizes) if size}
    # A device for which no row is left still takes its turn, since the others may wait for it.
    weights = {index: rows_by_device.get(index, 0) * len(sizes) / sum(sizes) for index in devices.turns}
    first, *later = (Step(epoch, batch, entry, checksum, *each, rows_by_device) for each in weights.items())
    first.later = later
    return first


def even_edges(size: int, count: int) -> list[int]:
    return [math.ceil(size * index / count) for index in range(count + 1)]


def edges_of(pick: Pick, count: int, needs_pairs: bool = False) -> list[int]:
    """Of `count` virtual devices, number v takes the plan's indices from edges[v] to edges[v + 1].

    `needs_pairs` leaves some of them out of a short batch, so that none has a single row.
    """
    batches = pick.source.batches_per_step
    edges = pick.plan.bounds[pick.batch * batches : (pick.batch + 1) * batches + 1].tolist()
    if batches == 1:
        size, sharing = edges[1] - edges[0], count
        if needs_pairs and size < 2 * count <= len(pick.plan[0]):
            sharing = max(1, size // 2)
        edges = [edges[0] + edge for edge in even_edges(size, sharing)]
    if count == 1:
        return [edges[0], edges[-1]]
    return edges + [edges[-1]] * (count + 1 - len(edges))


def rows_of(device: int, edges: list[int], key: Key, even: bool = False) -> Rows:
    """With `even`, each device has as many rows as the one with the most, and so repeats some of its neighbour's."""
    first, count = edges[0], len(edges) - 1
    if even:
        most = int(np.diff(edges).max())
        start = min(edges[device if device < count else 0], edges[-1] - most) - first
        return Rows(key, start, start + most, most * count, split=True, padding=device >= count)
    device = device if count > 1 else 0
    padding = device >= count or edges[device] == edges[device + 1]
    start, stop = edges[:2] if padding else edges[device : device + 2]
    return Rows(key, start - first, stop - first, edges[-1] - first, count > 1, padding)
