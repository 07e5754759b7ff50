"""Collectives on nested values that hold tensors of any shape. They do no arithmetic.

The nesting travels between the CPUs, and a GPU's tensors between the GPUs, so nothing waits for a device.
"""

import io
import math
import pickle
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from samestep.system.devices.ranks import Ranks
from samestep.system.devices.world import real_group

T = TypeVar("T")
_ALIGNMENT = 16  # bytes, the size of the largest dtype


class _Packer(pickle.Pickler):
    """It leaves out the dense tensors on `device`, and notes where each lies among their bytes."""

    def __init__(self, file: io.BytesIO, device: torch.device) -> None:
        super().__init__(file)
        self.padding = torch.empty(_ALIGNMENT, dtype=torch.uint8, device=device)
        self.chunks, self.size = [self.padding[:0]], 0

    def persistent_id(self, value: object) -> tuple[int, torch.dtype, tuple[int, ...]] | None:
        if (
            not isinstance(value, Tensor)
            or value.layout != torch.strided
            or value.device != self.padding.device
        ):
            return None
        start, gap = self.size, -value.nbytes % _ALIGNMENT
        dense = value.detach().clone(memory_format=torch.contiguous_format)
        self.chunks += [dense.view(-1).view(torch.uint8), self.padding[:gap]]
        self.size += value.nbytes + gap
        return start, value.dtype, tuple(value.shape)


class _Unpacker(pickle.Unpickler):
    def __init__(self, outline: bytes, data: Tensor) -> None:
        super().__init__(io.BytesIO(outline))
        self.data = data

    def persistent_load(self, about: tuple[int, torch.dtype, tuple[int, ...]]) -> Tensor:
        start, dtype, shape = about
        # A copy, since kernels round by a tensor's alignment.
        return self.data[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape).clone()


def _pack(message: object, device: torch.device) -> tuple[bytes, Tensor]:
    (packer := _Packer(outline := io.BytesIO(), device)).dump(message)
    return outline.getvalue(), torch.cat(packer.chunks)


def _delivered(sent: Sequence[Tensor], announced: list[tuple[bytes, int]]) -> list[Any]:
    """Send each rank its bytes. `announced` has the outline and the size of what each rank sends to this one."""
    outlines, sizes = zip(*announced, strict=True)
    received = sent[0].new_empty(sum(sizes))
    dist.all_to_all_single(received, torch.cat(list(sent)), list(sizes), list(map(len, sent)), real_group())
    return [_Unpacker(*each).load() for each in zip(outlines, received.split(sizes), strict=True)]


def all_to_all(ranks: Ranks, messages: list[T], device: torch.device) -> list[T]:
    """Send `messages[r]` to rank r, and return what each rank has sent to this one."""
    if ranks.world_size == 1:
        return messages
    packed = [_pack(message, device) for message in messages]
    announced = ranks.all_to_all([(outline, len(data)) for outline, data in packed])
    return _delivered([data for _, data in packed], announced)


def all_gather(ranks: Ranks, entries: dict[int, T], device: torch.device) -> dict[int, T]:
    """The entries of all ranks, in the order of their keys, which are virtual devices or ranks."""
    if ranks.world_size == 1:
        return dict(entries)
    outline, data = _pack(entries, device)
    announced = ranks.all_gather((outline, len(data)))
    if any(size for _, size in announced):  # an all-gather would need one size on all ranks
        by_rank = _delivered([data] * ranks.world_size, announced)
    else:
        by_rank = [_Unpacker(theirs, data).load() for theirs, _ in announced]
    return dict(sorted(entry for theirs in by_rank for entry in theirs.items()))
