"""The sum of the virtual devices' gradients, in an order that no number of ranks changes.

Floating-point addition is not associative, so an all-reduce rounds differently on each number of ranks. Here the
gradients are added in one fixed binary tree, such as ((0 + 1) + (2 + 3)) + 4:

1. Each rank adds the complete subtrees among its own virtual devices.
2. An all-to-all, which does no arithmetic, gives each rank one slice of every subtree.
3. Each rank finishes the tree for its slice, and an all-gather joins the slices.

That moves as much data as an all-reduce. As in DDP, a bucket of gradients sets out while backward is still at
work on the earlier layers. DDP's own reducer cannot do this: it fails on a parameter that one turn uses and the
last does not, and leaves out those that were frozen when it was built.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from samestep.elastic.virtual import VirtualDevices

BUCKET_BYTES = 25 * 2**20
_ALIGNMENT = 128  # elements. A GPU's kernels, as for a gradient's norm, round by a tensor's alignment.

Gradients = list[Tensor | None]  # None where a parameter was not used
Spare = dict[tuple[int, str], Tensor]  # memory that an earlier sum has used


@dataclass
class Subtree:
    """The sum over `size` virtual devices, from `first` on."""

    first: int
    size: int
    values: Gradients
    is_ours: bool = False  # not autograd's, which may give two parameters one and the same gradient


def push(stack: list[Subtree], subtree: Subtree) -> None:
    """Append the subtree, and add up those that are now siblings."""
    stack.append(subtree)
    while len(stack) > 1 and stack[-2].size == stack[-1].size and stack[-2].first % (2 * stack[-2].size) == 0:
        _join_last_two(stack)


def push_rows(stack: list[Subtree], first: int, size: int, rows: Tensor) -> None:
    """As `push` would, for neighbouring subtrees of one size, but with one addition for each level of the tree."""
    while len(rows):
        count = 1
        while 2 * count <= len(rows) and first % (2 * count * size) == 0:
            count *= 2
        level, rows = rows[:count], rows[count:]
        while len(level) > 1:
            level = level[0::2].add_(level[1::2])
        push(stack, Subtree(first, count * size, [level[0]], is_ours=True))
        first += count * size


def _join_last_two(stack: list[Subtree]) -> None:
    right, left = stack.pop(), stack[-1]
    add = Tensor.add_ if left.is_ours else Tensor.add
    pairs = zip(left.values, right.values, strict=True)
    left.values = [b if a is None else a if b is None else add(a, b) for a, b in pairs]
    left.size += right.size


def total_of(stack: list[Subtree]) -> Gradients:
    while len(stack) > 1:  # unless the count is a power of two, the last subtrees have no sibling
        _join_last_two(stack)
    return stack.pop().values


class _Bucket:
    """Parameters of one dtype whose gradients travel together."""

    def __init__(self, parameters: list[Tensor], devices: VirtualDevices, spare: Spare) -> None:
        self.parameters, self.devices, self.spare = parameters, devices, spare
        self.stack: list[Subtree] = []
        self.sizes = [math.ceil(each.numel() / _ALIGNMENT) * _ALIGNMENT for each in parameters]
        self.slice = math.ceil(sum(self.sizes) / devices.ranks.world_size)
        self._pending: list[Any] = []

    def skip_to(self, device: int) -> None:
        """Fill in for the virtual devices before this one that have given nothing, as they had no row."""
        for skipped in range(self.devices.own.start + sum(subtree.size for subtree in self.stack), device):
            push(self.stack, Subtree(skipped, 1, [None] * len(self.parameters)))

    def _views(self, flat: Tensor) -> list[Tensor]:
        slots = zip(flat[: sum(self.sizes)].split(self.sizes), self.parameters, strict=True)
        return [slot[: parameter.numel()].view(parameter.shape) for slot, parameter in slots]

    def _buffer(self, purpose: str, slices: int) -> Tensor:
        """On a CPU, new memory takes longer to touch than to copy, so it is kept from step to step."""
        first, size = self.parameters[0], slices * self.slice
        if not first.is_cpu:
            return first.new_empty(size)
        key = id(first), purpose
        if key not in self.spare or (len(self.spare[key]), self.spare[key].dtype) != (size, first.dtype):
            self.spare[key] = first.new_empty(size)
        return self.spare[key]

    def _flattened(self, gradients: Gradients, number: int) -> Tensor:
        flat = self._buffer(f"whole {number}", self.devices.ranks.world_size)
        for view, gradient in zip(self._views(flat), gradients, strict=True):
            if gradient is None:
                view.fill_(-0.0)  # unlike 0.0, adding it changes no bit
            else:
                view.copy_(gradient)
        return flat

    def scatter(self, shapes: list[list[Subtree]]) -> None:
        """Step 2. `shapes` has each rank's subtrees. One all-to-all carries the first of each, and so on."""
        self._received = shapes
        for number in range(max(map(len, shapes))):
            sent = (
                self._flattened(self.stack.pop(0).values, number) if self.stack else self._buffer("none", 0)
            )
            sizes = [self.slice if number < len(theirs) else 0 for theirs in shapes]
            received = self._latest = self._buffer(f"received {number}", sum(map(bool, sizes)))
            own_sizes = [len(sent) // len(shapes)] * len(shapes)
            self._pending.append(dist.all_to_all_single(received, sent, sizes, own_sizes, async_op=True))
            for theirs, piece in zip(shapes, received.split(sizes), strict=True):
                if number < len(theirs):
                    theirs[number].values, theirs[number].is_ours = [piece], True

    def gather(self) -> None:
        """Step 3."""
        self._wait()
        stack: list[Subtree] = []
        subtrees = [subtree for theirs in self._received for subtree in theirs]
        if all(len(theirs) == 1 and theirs[0].size == subtrees[0].size for theirs in self._received):
            push_rows(stack, 0, subtrees[0].size, self._latest.view(len(subtrees), self.slice))
        else:
            for subtree in subtrees:
                push(stack, subtree)
        (own_slice,), self._received = total_of(stack), []
        assert own_slice is not None
        self._whole = self._buffer("whole 0", self.devices.ranks.world_size)
        if self._whole.is_cpu:  # gloo's all-gather would copy everything once more
            slices = self._whole.split(self.slice)
            slices[self.devices.ranks.rank].copy_(own_slice)
            self._pending += [dist.broadcast(each, rank, async_op=True) for rank, each in enumerate(slices)]
        else:
            self._pending.append(
                dist.all_gather(list(self._whole.split(self.slice)), own_slice, async_op=True)
            )

    def result(self) -> Sequence[Tensor | None]:
        if self.devices.ranks.world_size == 1:
            self.skip_to(self.devices.count)
            return total_of(self.stack)
        self._wait()
        return self._views(self._whole)

    def _wait(self) -> None:
        while self._pending:
            self._pending.pop(0).wait()


class OrderedSum:
    """Call `add` for each of this rank's turns, in the virtual devices' order, and then `result`.

    This overwrites the result of an earlier sum that had the same `spare`.
    """

    def __init__(self, parameters: Sequence[Tensor], devices: VirtualDevices, spare: Spare) -> None:
        self.parameters, self.devices = parameters, devices
        self.is_sparse: dict[int, bool] = {}  # by their numbers, for the parameters that were used
        self.late = False  # whether a gradient grew after it had been sent
        self._numbers = {id(parameter): number for number, parameter in enumerate(parameters)}
        self._buckets = [_Bucket(group, devices, spare) for group in _groups(parameters)]
        self._sent = 0  # buckets

    def goes_back(self, is_needed: bool, has_loss: bool) -> bool:
        """Whether to call `add` in this turn. Each rank decides alone."""
        return is_needed

    def add(
        self,
        backward: Callable[[Tensor], None],
        loss: Tensor,
        device: int,
        weight: float,
        is_last: bool,
        may_send: Callable[[], bool],
    ) -> None:
        """Run backward, and move the parameters' gradients into the sum as those of this virtual device."""
        sends = is_last and weight and self.devices.ranks.world_size > 1
        with self._sending(device, weight, may_send) if sends else nullcontext():
            backward(loss)
        for bucket in self._buckets[self._sent :]:
            self._take(bucket, device, weight)
        for bucket in self._buckets[: self._sent]:
            self.late |= any(parameter.grad is not None for parameter in bucket.parameters)

    @contextmanager
    def _sending(self, device: int, weight: float, may_send: Callable[[], bool]) -> Iterator[None]:
        """Around the rank's last backward pass: take and send each bucket as soon as its gradients are there.

        `may_send` is false while another collective is still to come, as all ranks must keep one order.
        Reentrant checkpointing may add to a gradient twice. Then `late` is set, and the sum is void.
        """
        ready: set[int] = set()

        def on_gradient(parameter: Tensor) -> None:
            ready.add(id(parameter))
            for bucket in self._buckets[self._sent :]:
                if not (may_send() and all(id(each) in ready for each in reversed(bucket.parameters))):
                    break
                self._take(bucket, device, weight)
                self._send_next()

        with ExitStack() as hooks:
            for parameter in self.parameters:
                hooks.callback(parameter.register_post_accumulate_grad_hook(on_gradient).remove)
            yield

    def send_the_rest(self) -> None:
        while self.devices.ranks.world_size > 1 and self._sent < len(self._buckets):
            self._send_next()

    def result(self, is_sparse: dict[int, bool]) -> list[tuple[Tensor, Tensor]]:
        """Each parameter that was used, with its sum. `is_sparse` is that of all ranks together."""
        self.send_the_rest()
        for bucket in self._buckets[: self._sent]:
            bucket.gather()
        sums, addresses = [], set()
        for bucket in self._buckets:
            for parameter, total in zip(bucket.parameters, bucket.result(), strict=True):
                if (number := self._numbers[id(parameter)]) not in is_sparse or total is None:
                    continue
                # On one rank, a sum of one term is still autograd's tensor, which may be part of another.
                is_own = self._sent or (total.storage_offset() == 0 and total.data_ptr() not in addresses)
                addresses.add(total.data_ptr())
                # Fused optimisers need the parameter's layout.
                if not is_own or total.stride() != parameter.stride():
                    total = torch.empty_like(parameter).copy_(total)
                sums.append((parameter, total.to_sparse(1) if is_sparse[number] else total))
        return sums

    def _take(self, bucket: _Bucket, device: int, weight: float) -> None:
        gradients: Gradients = []
        for parameter in bucket.parameters:
            gradient, parameter.grad = parameter.grad if weight else None, None
            if gradient is not None:
                self.is_sparse[self._numbers[id(parameter)]] = gradient.is_sparse
                gradient = gradient.to_dense() if weight == 1 else gradient.to_dense() * weight
            gradients.append(gradient)
        if device in self.devices.own:
            bucket.skip_to(device)
            push(bucket.stack, Subtree(device, 1, gradients))

    def _send_next(self) -> None:
        """This waits for no other rank, which may get here only after its backward pass."""
        bucket = self._buckets[self._sent]
        bucket.skip_to(self.devices.own.stop)
        shapes: list[list[Subtree]] = [[] for _ in range(self.devices.ranks.world_size)]
        for rank, stack in enumerate(shapes):
            for device in self.devices.of_rank(rank):
                push(stack, Subtree(device, 1, []))
        bucket.scatter(shapes)
        self._sent += 1


def _groups(parameters: Sequence[Tensor]) -> list[list[Tensor]]:
    """Buckets in about the order in which backward reaches them, which is from the last layer to the first."""
    groups: list[list[Tensor]] = []
    filling: dict[torch.dtype, tuple[list[Tensor], int]] = {}
    for parameter in reversed(parameters):
        group, size = filling.get(parameter.dtype, ([], BUCKET_BYTES))
        if size >= BUCKET_BYTES:
            groups.append(group := [])
            size = 0
        group.append(parameter)
        filling[parameter.dtype] = group, size + parameter.nbytes
    return groups
