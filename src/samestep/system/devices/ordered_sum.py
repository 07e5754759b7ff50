"""The sum of the virtual devices' gradients, in an order that no number of ranks changes.

Floating-point addition is not associative, so an all-reduce rounds differently on each number of ranks. Here the
gradients are added in one fixed binary tree, such as ((0 + 1) + (2 + 3)) + 4:

1. Each rank adds the complete subtrees among its own virtual devices.
2. An all-to-all, which does no arithmetic, gives each rank one slice of every subtree.
3. Each rank finishes the tree for its slice, and an all-gather joins the slices.

That moves as much data as an all-reduce. Two terms have the same sum in any order, so two ranks with one subtree each
use that. As in DDP, a bucket of gradients sets out while backward is still at work on the earlier layers. DDP's own
reducer cannot do this: it fails on a parameter that one turn uses and the last does not, and leaves out those that were
frozen when it was built.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from samestep.system.devices.virtual import VirtualDevices
from samestep.system.devices.world import real_group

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
    is_ours: bool = False  # whether its values may be added to in place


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


def in_order(values: Sequence[Tensor], add: Callable[[Tensor, Tensor], Tensor] = torch.add) -> Tensor:
    """The same tree, over a value from each virtual device."""
    if len(values) == 1:
        return values[0]
    half = 2 ** ((len(values) - 1).bit_length() - 1)
    return add(in_order(values[:half], add), in_order(values[half:], add))


class _Bucket:
    """Parameters of one dtype whose gradients travel together. `numbers` are their places among all."""

    def __init__(
        self, numbers: list[int], parameters: list[Tensor], devices: VirtualDevices, spare: Spare
    ) -> None:
        self.numbers, self.parameters, self.devices, self.spare = numbers, parameters, devices, spare
        self.sizes = [math.ceil(each.numel() / _ALIGNMENT) * _ALIGNMENT for each in parameters]
        self.slice = math.ceil(sum(self.sizes) / devices.ranks.world_size)
        self._pending: list[Any] = []
        self._received: list[list[Subtree]] = []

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
            self.spare[key] = first.new_zeros(size)
        return self.spare[key]

    def _flattened(self, gradients: Gradients, number: int) -> Tensor:
        flat = self._buffer(f"whole {number}", self.devices.ranks.world_size)
        for view, gradient in zip(self._views(flat), gradients, strict=True):
            if gradient is None:
                view.fill_(-0.0)  # unlike 0.0, adding it changes no bit
            else:
                view.copy_(gradient)
        return flat

    def scatter(self, own: list[Subtree]) -> None:
        """Step 2. One all-to-all carries the first subtree of each rank, and so on. It waits for no other rank."""
        shapes: list[list[Subtree]] = [[] for _ in range(self.devices.ranks.world_size)]
        for rank, stack in enumerate(shapes):
            for device in self.devices.of_rank(rank):
                push(stack, Subtree(device, 1, []))
        if not self.devices.ordered or list(map(len, shapes)) == [1, 1]:
            self._whole = self._flattened(total_of(own) if own else [None] * len(self.parameters), 0)
            self._pending.append(dist.all_reduce(self._whole, group=real_group(), async_op=True))
            return
        self._received = shapes
        for number in range(max(map(len, shapes))):
            sent = self._buffer("none", 0)
            if number < len(shapes[self.devices.ranks.rank]):  # `own` lacks some if it is sent too early
                sent = self._flattened(own.pop(0).values if own else [None] * len(self.parameters), number)
            sizes = [self.slice if number < len(theirs) else 0 for theirs in shapes]
            received = self._latest = self._buffer(f"received {number}", sum(map(bool, sizes)))
            own_sizes = [len(sent) // len(shapes)] * len(shapes)
            self._pending.append(dist.all_to_all_single(received, sent, sizes, own_sizes, real_group(), True))
            for theirs, piece in zip(shapes, received.split(sizes), strict=True):
                if number < len(theirs):
                    theirs[number].values, theirs[number].is_ours = [piece], True

    def gather(self) -> None:
        """Step 3."""
        if not self._received:
            return
        self.wait()
        stack: list[Subtree] = []
        subtrees = [subtree for theirs in self._received for subtree in theirs]
        if all(len(theirs) == 1 and theirs[0].size == subtrees[0].size for theirs in self._received):
            push_rows(stack, 0, subtrees[0].size, self._latest.view(len(subtrees), self.slice))
        else:
            for subtree in subtrees:
                push(stack, subtree)
        (own_slice,), self._received = total_of(stack), []
        assert own_slice is not None
        self._whole, group = self._buffer("whole 0", self.devices.ranks.world_size), real_group()
        slices = list(self._whole.split(self.slice))
        if self._whole.is_cpu:  # gloo's all-gather would copy everything once more
            slices[self.devices.ranks.rank].copy_(own_slice)
            self._pending += [dist.broadcast(each, rank, group, True) for rank, each in enumerate(slices)]
        else:
            self._pending.append(dist.all_gather(slices, own_slice, group, async_op=True))

    def result(self) -> dict[int, Tensor | None]:
        self.wait()
        return dict(zip(self.numbers, self._views(self._whole), strict=True))

    def wait(self) -> None:
        while self._pending:
            self._pending.pop(0).wait()


class OrderedSum:
    """Call `add` after the backward pass of each of this rank's turns, in their order, and then `result`.

    The gradients of the `expected` parameters, by their numbers, may be sent early: see `overlapping`. This
    overwrites the result of an earlier sum that had the same `spare`.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        devices: VirtualDevices,
        spare: Spare,
        expected: Collection[int] = (),
    ) -> None:
        self.parameters, self.devices, self.spare = parameters, devices, spare
        self.is_sparse: dict[int, bool] = {}  # by their numbers, for the parameters that were used
        self.late = False  # whether a gradient grew after it had been sent
        self._stack: list[Subtree] = []
        # Where ranks exchange, the last turn's gradients stay apart. So what was sent too early can be sent again.
        self._last: Gradients = [None] * len(parameters)
        self._expected = set(expected) if devices.ranks.world_size > 1 else set()
        self._buckets, self._sent = self._buckets_of(self._expected), 0

    def add(self, device: int) -> None:
        """Move the parameters' gradients into the sum, as those of this virtual device."""
        gradients = [self._gradient(number) for number in range(len(self.parameters))]
        for parameter in self.parameters:
            parameter.grad = None
        if device not in self.devices.own:
            return
        if device == self.devices.own[-1] and self.devices.ranks.world_size > 1:
            self._last = gradients
        else:
            push(self._stack, Subtree(device, 1, _owned(gradients), is_ours=True))

    def _gradient(self, number: int) -> Tensor | None:
        if (gradient := self.parameters[number].grad) is None or not self.devices.own:
            return None
        self.is_sparse[number] = gradient.is_sparse
        is_ready = gradient.layout == torch.strided and not gradient.requires_grad
        return gradient if is_ready else gradient.detach().to_dense()

    @contextmanager
    def overlapping(self, may_send: Callable[[], bool]) -> Iterator[None]:
        """Around the rank's last backward pass: send each bucket as soon as its gradients are there.

        `may_send` is false while another collective is still to come, as all ranks must keep one order.
        """
        ready: set[int] = set()

        def on_gradient(number: int, _: Tensor) -> None:
            # Reentrant checkpointing may add to a gradient twice.
            self.late |= number in ready and any(
                number in each.numbers for each in self._buckets[: self._sent]
            )
            ready.add(number)
            for bucket in self._buckets[self._sent :]:
                if not (all(each in ready for each in reversed(bucket.numbers)) and may_send()):
                    break
                self._send_next([self._gradient(each) for each in bucket.numbers])

        with ExitStack() as hooks:
            for number in self._expected:
                if (parameter := self.parameters[number]).requires_grad:
                    hook = parameter.register_post_accumulate_grad_hook(partial(on_gradient, number))
                    hooks.callback(hook.remove)
            yield

    def send_the_rest(self) -> None:
        """Other ranks may have begun to send, and a GPU could wait for this one to join them."""
        for bucket in self._buckets[self._sent :]:
            self._send_next([self._last[number] for number in bucket.numbers])

    def result(self, is_sparse: dict[int, bool], late: bool = False) -> list[tuple[Tensor, Tensor]]:
        """Each parameter that was used, with its sum. The arguments are those of all ranks together."""
        if self.devices.ranks.world_size == 1:
            totals = dict(enumerate(total_of(self._stack)))
        else:
            totals = self._exchanged(set(is_sparse), late)
        sums = []
        for number in sorted(is_sparse):
            parameter, total = self.parameters[number], totals[number]
            assert total is not None
            if total.stride() != parameter.stride():  # fused optimisers need the parameter's layout
                total = torch.empty_like(parameter).copy_(total)
            sums.append((parameter, total.to_sparse(1) if is_sparse[number] else total))
        return sums

    def _exchanged(self, used: set[int], late: bool) -> dict[int, Tensor | None]:
        self.send_the_rest()
        if late or not used <= self._expected:
            for bucket in self._buckets:
                bucket.wait()
            self._buckets, self._sent = self._buckets_of(used), 0
            self.send_the_rest()
        self._stack, self._last = [], []
        for bucket in self._buckets:
            bucket.gather()
        return {number: total for bucket in self._buckets for number, total in bucket.result().items()}

    def _send_next(self, of_the_last_turn: Gradients) -> None:
        bucket = self._buckets[self._sent]
        own = [
            Subtree(each.first, each.size, [each.values[n] for n in bucket.numbers]) for each in self._stack
        ]
        if self.devices.own:
            push(own, Subtree(self.devices.own[-1], 1, of_the_last_turn))
        bucket.scatter(own)
        self._sent += 1

    def _buckets_of(self, numbers: set[int]) -> list[_Bucket]:
        """In about the order in which backward reaches them, which is from the last layer to the first."""
        groups: list[list[int]] = []
        filling: dict[torch.dtype, tuple[list[int], int]] = {}
        for number in sorted(numbers, reverse=True):
            parameter = self.parameters[number]
            group, size = filling.get(parameter.dtype, ([], BUCKET_BYTES))
            if size >= BUCKET_BYTES:
                groups.append(group := [])
                size = 0
            group.append(number)
            filling[parameter.dtype] = group, size + parameter.nbytes
        return [
            _Bucket(each, [self.parameters[n] for n in each], self.devices, self.spare) for each in groups
        ]


def _owned(gradients: Gradients) -> Gradients:
    """Tensors that nothing else will write to, so that the sum can be taken in place.

    Autograd may give two parameters parts of one tensor. And on a GPU, the next replay of a CUDA graph overwrites
    the gradients that it has returned.
    """
    owned, addresses = list[Tensor | None](), set()
    for each in gradients:
        if each is not None:
            if not each.is_cpu or each.storage_offset() or each.data_ptr() in addresses:
                each = each.clone()
            addresses.add(each.data_ptr())
        owned.append(each)
    return owned
