"""Tensors whose rows are dealt among the ranks, as FSDP keeps them. A plain tensor passes through unchanged."""

import math
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def is_sharded(value: object) -> bool:
    return type(value).__name__ == "DTensor"  # by name, so that other runs need not import it


def local(value: Any) -> Any:
    """This rank's part of it."""
    return value.detach().to_local() if is_sharded(value) else value


def whole(value: Any) -> Any:
    """All of it. Every rank must ask."""
    if not is_sharded(value):
        return value
    return (
        value.detach().to(value.device_mesh.device_type).full_tensor()
    )  # NCCL cannot gather a checkpoint's CPU rows


def rows_of(count: int, rank: int, world_size: int) -> range:
    """Those that a rank holds of so many. The last ranks may hold none."""
    each = math.ceil(count / world_size)
    return range(min(count, rank * each), min(count, (rank + 1) * each))


def mesh(device_type: str) -> "DeviceMesh":
    return _mesh(device_type, dist.group.WORLD)


@cache
def _mesh(device_type: str, world: dist.ProcessGroup) -> "DeviceMesh":
    from torch.distributed.device_mesh import DeviceMesh

    return DeviceMesh.from_group(world, device_type)


def of_rows(own: Tensor, shape: Sequence[int], mesh: "DeviceMesh") -> Tensor:
    """The tensor of this shape, of which this rank holds `own`."""
    from torch.distributed.tensor import DTensor, Shard

    layout = torch.empty(shape, device="meta")
    return DTensor.from_local(own, mesh, [Shard(0)], shape=layout.shape, stride=layout.stride())


def like(parameter: Any, value: Any) -> Any:
    """A whole value that belongs to a parameter, such as its gradient, in the form that the parameter has."""
    if (
        not is_sharded(parameter)
        or is_sharded(value)
        or not torch.is_tensor(value)
        or value.shape != parameter.shape
    ):
        return value
    own = rows_of(len(value), dist.get_rank(), dist.get_world_size())
    rows = value.detach()[own.start : own.stop].clone(memory_format=torch.contiguous_format)
    return of_rows(rows, value.shape, parameter.device_mesh)
