"""Collectives on nested dicts and lists that hold tensors of any shape. They do no arithmetic.

The nesting travels between the CPUs, and the tensors' bytes between the devices, so nothing waits for a GPU.
"""

import math
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from samestep.elastic.ranks import Ranks
from samestep.errors import UserError

T = TypeVar("T")

_ALIGNMENT = 16  # bytes, the size of the largest dtype


@dataclass
class _Slot:
    """Where a tensor lies among a message's bytes."""

    start: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def read(self, data: Tensor) -> Tensor:
        size = math.prod(self.shape) * self.dtype.itemsize
        return data[self.start : self.start + size].view(self.dtype).view(self.shape)


def _pack(message: Any, device: torch.device) -> tuple[Any, Tensor]:
    """The message with a `_Slot` for each tensor, and all their bytes."""
    chunks, size = [torch.empty(0, dtype=torch.uint8, device=device)], 0
    padding = torch.empty(_ALIGNMENT, dtype=torch.uint8, device=device)

    def slot(tensor: Tensor) -> _Slot:
        nonlocal size
        start, gap = size, -tensor.nbytes % _ALIGNMENT
        dense = tensor.detach().to(device).clone(memory_format=torch.contiguous_format)
        chunks.extend([dense.view(-1).view(torch.uint8), padding[:gap]])
        size += tensor.nbytes + gap
        return _Slot(start, tensor.dtype, tuple(tensor.shape))

    return apply_to_collection(message, Tensor, slot), torch.cat(chunks)


def all_to_all(ranks: Ranks, messages: list[T], device: torch.device, topic: str) -> list[T]:
    """Send `messages[r]` to rank r, and return what each rank has sent to this one.

    `topic` says what the ranks are doing. It shows if they have gone different ways, which would else hang.
    """
    if ranks.world_size == 1:
        return messages
    packed = {id(message): message for message in messages}
    packed_once = {key: _pack(message, device) for key, message in packed.items()}
    outlines, data = zip(*(packed_once[id(message)] for message in messages), strict=True)
    sent = [len(each) for each in data]
    has_tensors = any(agree_on(ranks, topic, any(sent)))
    theirs, sizes = zip(*ranks.all_to_all(list(zip(outlines, sent, strict=True))), strict=True)
    received = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
    if has_tensors:
        dist.all_to_all_single(received, torch.cat(data), list(sizes), sent)
    return [
        apply_to_collection(outline, _Slot, _Slot.read, their_data)
        for outline, their_data in zip(theirs, received.split(sizes), strict=True)
    ]


def all_gather(ranks: Ranks, entries: dict[Any, T], device: torch.device, topic: str) -> dict[Any, T]:
    """The entries of all ranks, in the order of their keys, which are virtual devices or ranks."""
    if ranks.world_size == 1:
        return dict(entries)
    outline, data = _pack(entries, device)
    outlines, sizes = zip(*agree_on(ranks, topic, (outline, len(data))), strict=True)
    received = data.new_empty(sum(sizes))
    if any(sizes):  # an all-gather would need one size on all ranks
        dist.all_to_all_single(received, data.repeat(len(sizes)), list(sizes), [len(data)] * len(sizes))
    everyones: dict[Any, T] = {}
    for theirs, their_data in zip(outlines, received.split(sizes), strict=True):
        everyones |= apply_to_collection(theirs, _Slot, _Slot.read, their_data)
    return {key: everyones[key] for key in sorted(everyones)}


def broadcast(ranks: Ranks, message: T, device: torch.device) -> T:
    """Rank zero's message."""
    outline, data = _pack(message if ranks.rank == 0 else None, device)
    outline, size = ranks.broadcast((outline, len(data)))
    data = data if ranks.rank == 0 else data.new_empty(size)
    if size:
        dist.broadcast(data, 0)
    return apply_to_collection(outline, _Slot, _Slot.read, data)


def agree_on(ranks: Ranks, topic: str, value: T) -> list[T]:
    """Every rank's plain value, once it is clear that all have reached the same point."""
    topics, values = zip(*ranks.all_gather((topic, value)), strict=True)
    if len(set(topics)) > 1:
        raise UserError(
            f"The devices have gone different ways: one is at {topics[0]}, and another at "
            f"{next(other for other in topics if other != topics[0])}. Call samestep.mean and samestep.gather "
            "equally often and in the same order, whatever the rows hold."
        )
    return list(values)
