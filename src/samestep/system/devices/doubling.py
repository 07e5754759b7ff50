"""Collectives of small messages in log2(W) hops, for many ranks. A ring of 1,024 would take a hundred times as many.

In hop k, each rank sends all that it knows to the rank that is 2**k before it.
"""

import pickle
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def all_reduce_max(values: np.ndarray, group: dist.ProcessGroup) -> None:
    """In place. A rank's values may arrive by two ways, which does not change a maximum."""
    own = torch.from_numpy(values)
    for distance in _distances():
        np.maximum(values, _passed_on(own, torch.empty_like(own), distance, group).numpy(), out=values)


def all_gather(value: T, group: dist.ProcessGroup) -> list[T]:
    known = [pickle.dumps(value)]  # from this rank on, in a circle
    for distance in _distances():
        data = packed(known[: dist.get_world_size() - distance])
        size = _passed_on(torch.tensor([len(data)]), torch.tensor([0]), distance, group)
        known += unpacked(_passed_on(data, data.new_empty(int(size)), distance, group))
    first = -dist.get_rank()
    return [pickle.loads(each) for each in known[first:] + known[:first]]


def packed(value: object) -> Tensor:
    return torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)


def unpacked(data: Tensor) -> Any:
    return pickle.loads(data.numpy().data)


def _distances() -> list[int]:
    return [2**hop for hop in range((dist.get_world_size() - 1).bit_length())]


def _passed_on(sent: Tensor, received: Tensor, distance: int, group: dist.ProcessGroup) -> Tensor:
    rank, count = dist.get_rank(), dist.get_world_size()
    sending: Any = dist.isend(sent, (rank - distance) % count, group)
    dist.recv(received, (rank + distance) % count, group)
    sending.wait()
    return received
