"""How the processes of one run talk: always on the CPU, so that agreeing never waits for a device."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from samestep.errors import PeerFailed, RunError, Stopped

T = TypeVar("T")

# One rank may prepare data for hours while the others wait. A dead peer is noticed at once regardless.
PATIENCE = timedelta(days=1)


@cache
def _group(world: object) -> Any:
    return dist.new_group(backend="gloo", timeout=PATIENCE)


@dataclass(frozen=True)
class Ranks:
    """This process's place among those of a run. Every rank must call the same methods in the same order."""

    rank: int = 0
    count: int = 1

    @classmethod
    def world(cls) -> "Ranks":
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else cls()

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def maximum(self, values: np.ndarray) -> np.ndarray:
        """The element-wise maximum over the ranks, in place."""
        if self.count > 1:
            dist.all_reduce(torch.from_numpy(values), dist.ReduceOp.MAX, _group(dist.group.WORLD))
        return values

    def share(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, _group(dist.group.WORLD))
        return values

    def collect(self, value: T) -> list[T]:
        """Every rank's value on the leader, and nothing on the others."""
        values = [value] * self.count if self.leads else []
        if self.count > 1:
            dist.gather_object(value, values or None, group=_group(dist.group.WORLD))
        return values

    def together(self, work: Callable[[], T]) -> T:
        """Run `work` and wait for the others. If it fails on one rank it fails on all, so none hangs."""
        try:
            result = work()
        except (Exception, Stopped) as error:
            told = isinstance(error, RunError | Stopped)
            self.share(error if told else PeerFailed(f"Rank {self.rank} failed with {error!r}."))
            raise
        for failure in self.share(None):
            if failure is not None:
                raise failure
        return result

    def on_leader(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone, and give every rank its result or its failure."""
        result: Any = self.together(work if self.leads else lambda: None)
        return self.share(result)[0]

    def node_leaders_first(self, work: Callable[[], T]) -> T:
        """Run `work` on one rank per node, then on the rest, which find what the first has written."""
        first = self.together(lambda: [work()] if leads_node() else [])
        return self.together(lambda: first[0] if first else work())


def leads_node() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


def cores_per_rank() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) == Ranks.world().count > 1:
        return min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK", 1)))  # srun has shared the cores out
    return max(1, cores // ranks)
