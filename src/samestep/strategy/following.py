"""After a step, buffers follow device 0, as they follow rank zero under DDP. So do parameters that the step changes."""

import logging

import numpy as np
import torch
from torch import Tensor, nn

from samestep.strategy import internals
from samestep.strategy.model_state import MISSING, Changes, ModelState, assign
from samestep.strategy.own_attributes import is_own
from samestep.strategy.parts import Parts, is_writable, name_of
from samestep.system.devices import messages
from samestep.system.devices.ranks import Ranks
from samestep.system.devices.virtual import VirtualDevices

log = logging.getLogger(__name__)

_SENDABLE = (type(None), type(MISSING), bool, int, float, str, np.generic, Tensor)


def take_first_ranks_shapes(layers: list[nn.Module], ranks: Ranks, device: torch.device) -> None:
    """In an evaluation, each rank may have grown a cache in a buffer. A broadcast needs one shape."""
    holders = [internals.buffers_of(layer) for layer in layers]
    own = {
        (number, name, each.shape)
        for number, buffers in enumerate(holders)
        for name, each in buffers.items()
        if each is not None and not nn.parameter.is_lazy(each)
    }
    by_rank = ranks.all_gather(own)
    if differing := set.union(*by_rank) - set.intersection(*by_rank):
        values = {(number, name): holders[number].get(name, MISSING) for number, name, _ in differing}
        (of_first,) = messages.all_gather(ranks, {0: values} if ranks.rank == 0 else {}, device).values()
        if ranks.rank != 0:
            for (number, name), value in of_first.items():
                assign(holders[number], name, value)


def broadcast_buffers(model: nn.Module, device: torch.device) -> None:
    """A hook may have changed them on one rank alone."""
    buffers = [each for each in model.buffers() if is_writable(each) and internals.is_plain(each)]
    if buffers := [each.detach() for each in buffers if each.device == device]:
        internals.broadcast_all(buffers)


def part_to_follow(changes: Changes, parts: Parts) -> Changes:
    """Of device 0's changes, all but its own attributes."""
    part = changes.of_tensors(lambda path: path not in parts.attribute_of)
    part.trainable = changes.trainable
    for key, value in changes.assigned.items():
        if not is_own(key, parts) and isinstance(value, _SENDABLE):
            part.assigned[key] = value
    return part


def merged(of_first: Changes, of_device_zero: Changes, start: ModelState) -> Changes:
    """The attributes of the rank's first device, and the rest from device 0."""
    parts, tensors = start.parts, of_first.of_tensors(start.parts.attribute_of.__contains__)
    result = in_place(of_device_zero, start)
    result.arrays = of_first.arrays
    result.written, result.rebound = result.written | tensors.written, result.rebound | tensors.rebound
    result.assigned = {
        key: value
        for key, value in of_first.assigned.items()
        if is_own(key, parts) or not isinstance(value, _SENDABLE)
    } | result.assigned
    for key, value in result.assigned.items():  # a new parameter travels as a tensor
        if isinstance(own := of_first.assigned.get(key), nn.Parameter) and type(value) is Tensor:
            result.assigned[key] = nn.Parameter(value, own.requires_grad)
    return result


def in_place(changes: Changes, start: ModelState) -> Changes:
    """Where it can, a tensor keeps its memory. A layout, which kernels round by, does not travel between ranks."""
    result = Changes(dict(changes.assigned), dict(changes.written), trainable=changes.trainable)
    for path, values in changes.rebound.items():
        old = start.old_values(path)
        fits = (values.shape, values.dtype, values.device) == (old.shape, old.dtype, old.device)
        (result.written if fits else result.rebound)[path] = values
    return result


def warn_of_dropped(
    of_device_zero: Changes,
    by_turn: dict[int, Changes],
    start: ModelState,
    devices: VirtualDevices,
    compared: set[str],
) -> None:
    """On all ranks. Each buffer is compared in the first step that changes it, and its path is added to `compared`."""
    followed = {path: each for path, each in _values(of_device_zero).items() if path not in compared}
    compared.update(followed)
    owners = start.parts.owners
    followed = {
        path: each
        for path, each in followed.items()
        if not isinstance(owners.get(path.rpartition(".")[0]), internals.NORM)
    }
    if not followed:
        return
    counting = [_values(changes) for turn, changes in by_turn.items() if turn < devices.count]
    old = {path: start.old_values(path) for path in followed.keys() & of_device_zero.written}
    own = [
        path
        for path, first in followed.items()
        if not all(_equal(each.get(path, old.get(path)), first) for each in counting)
    ]
    if (paths := sorted(set().union(*devices.ranks.all_gather(own)))) and devices.ranks.rank == 0:
        log.warning(
            f"Each of the {devices.count} virtual devices changes {', '.join(paths[:3])} in its own way, and only "
            "the first device's change is kept. If it is to cover the whole batch, as a queue of keys is, compute "
            "it from samestep.gather(...)."
        )


def _values(changes: Changes) -> dict[str, Tensor]:
    assigned = {name_of(key): value for key, value in changes.assigned.items() if isinstance(value, Tensor)}
    return changes.written | changes.rebound | assigned


def _equal(one: Tensor | None, other: Tensor) -> bool:
    return one is not None and one.shape == other.shape and torch.equal(one.nan_to_num(), other.nan_to_num())
