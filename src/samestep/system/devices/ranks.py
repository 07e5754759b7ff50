"""Collectives on Python objects. They run on the CPU, over gloo, so that they never wait for a GPU."""

import io
import os
import pickle
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, wraps
from typing import Any, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist

from samestep.errors import PeerFailed, RunError, Stopped
from samestep.system.devices import doubling, world

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])

# Of the collectives on the CPU: one rank may prepare data for hours. A dead peer is noticed at once regardless.
TIMEOUT = timedelta(days=1)
MOST_IN_A_RING = 8  # gloo's collectives pass from each rank to the next. More ranks use `doubling`


@cache
def _cpu_group(of: object) -> Any:
    return dist.new_group(backend="gloo", timeout=TIMEOUT)


def _among_the_ranks(method: Method) -> Method:
    """Within a step, torch would take a virtual device's number for the rank."""

    @wraps(method)
    def really(ranks: "Ranks", *args: object) -> object:
        with nullcontext() if ranks.world_size == 1 or world.is_real() else world.showing_the_real():
            return method(ranks, *args)

    return cast(Method, really)


class _Packer(pickle.Pickler):
    """It leaves large tensors out, and appends them to `tensors`."""

    def __init__(self, file: io.BytesIO, tensors: list[torch.Tensor]) -> None:
        super().__init__(file)
        self.tensors = tensors

    def persistent_id(self, value: Any) -> tuple[torch.Size, torch.dtype] | None:
        is_dense = type(value) is torch.Tensor and value.layout == torch.strided and not value.is_quantized
        if not (is_dense and value.is_cpu and value.is_contiguous() and value.nbytes >= 2**16):
            return None
        self.tensors.append(value.detach())
        return value.shape, value.dtype


class _Unpacker(pickle.Unpickler):
    """It makes those tensors anew, and appends them to `tensors`, to be filled."""

    def __init__(self, file: io.BytesIO, tensors: list[torch.Tensor]) -> None:
        super().__init__(file)
        self.tensors = tensors

    def persistent_load(self, about: tuple[torch.Size, torch.dtype]) -> torch.Tensor:
        self.tensors.append(torch.empty(about[0], dtype=about[1]))
        return self.tensors[-1]


@dataclass(frozen=True)
class Ranks:
    """This process's rank and the world size. Every rank must call the same methods in the same order."""

    rank: int = 0
    world_size: int = 1

    @classmethod
    def world(cls) -> "Ranks":
        group = world.real_group()
        return cls(group.rank(), group.size()) if group else cls()

    @_among_the_ranks
    def all_reduce_max(self, values: np.ndarray) -> np.ndarray:
        """The element-wise maximum over the ranks, in place."""
        if self.world_size > MOST_IN_A_RING:
            doubling.all_reduce_max(values, _cpu_group(dist.group.WORLD))
        elif self.world_size > 1:
            dist.all_reduce(torch.from_numpy(values), dist.ReduceOp.MAX, _cpu_group(dist.group.WORLD))
        return values

    @_among_the_ranks
    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.world_size > MOST_IN_A_RING:
            return doubling.all_gather(value, _cpu_group(dist.group.WORLD))
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, _cpu_group(dist.group.WORLD))
        return values

    @_among_the_ranks
    def all_to_all(self, values: list[T]) -> list[T]:
        """Send `values[r]` to rank r, and return what each rank has sent to this one."""
        group, packed = _cpu_group(dist.group.WORLD), [doubling.packed(value) for value in values]
        sent = torch.tensor([len(each) for each in packed])
        dist.all_to_all_single(sizes := torch.empty_like(sent), sent, group=group)
        received = torch.empty(int(sizes.sum()), dtype=torch.uint8)
        dist.all_to_all_single(received, torch.cat(packed), sizes.tolist(), sent.tolist(), group=group)
        return [doubling.unpacked(each) for each in received.split(sizes.tolist())]

    @_among_the_ranks
    def gather(self, value: T) -> list[T]:
        """Every rank's value on rank zero, and an empty list on the others."""
        values = [value] * self.world_size if self.rank == 0 else []
        if self.world_size > 1:
            dist.gather_object(value, values or None, group=_cpu_group(dist.group.WORLD))
        return values

    @_among_the_ranks
    def broadcast(self, value: T) -> T:
        """Rank zero's value. Large tensors travel beside its pickle, so that no rank holds them twice."""
        if self.world_size == 1:
            return value
        group, outline, tensors = _cpu_group(dist.group.WORLD), io.BytesIO(), list[torch.Tensor]()
        if self.rank == 0:
            _Packer(outline, tensors).dump(value)
        message = [outline.getvalue()]
        dist.broadcast_object_list(message, 0, group)
        if self.rank != 0:
            value = _Unpacker(io.BytesIO(message[0]), tensors).load()
        for tensor in tensors:
            dist.broadcast(tensor.view(-1).view(torch.uint8), 0, group)
        return value

    def on_all(self, work: Callable[[], T]) -> T:
        """Run `work` on every rank and wait for the others. If it fails on one, it raises on all."""
        try:
            result = work()
        except (Exception, Stopped) as error:
            explained = isinstance(error, RunError | Stopped)
            self.all_gather(error if explained else PeerFailed(f"Rank {self.rank} failed with {error!r}."))
            raise
        for failure in self.all_gather(None):
            if failure is not None:
                raise failure
        return result

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Run `work` on rank zero alone, and broadcast its result or its failure."""
        result: Any = self.on_all(work if self.rank == 0 else lambda: None)
        return self.broadcast(result)

    def local_rank_zero_first(self, work: Callable[[], T]) -> T:
        """Run `work` on one rank per node and then on the rest, which find what the first has downloaded."""
        first = self.on_all(lambda: [work()] if is_local_rank_zero() else [])
        return self.on_all(lambda: first[0] if first else work())


def is_local_rank_zero() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


def cores_per_rank(local_ranks: int = 0) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) == Ranks.world().world_size > 1:
        share = int(os.environ.get("SLURM_CPUS_ON_NODE", 1)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        # srun may have bound this process to its cores already.
        return min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK", max(1, share))))
    return max(1, cores // max(local_ranks, int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def set_threads(named: bool, devices: int = 0) -> None:
    """For a new run. Rounding depends on their number, so `named` virtual devices have one on any machine.

    The jobs of a sweep all take as many as the one with the most `devices` does.
    """
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1 if named else cores_per_rank(devices))
