"""The sum of `system/devices/ordered_sum.py`, where each rank keeps only its own rows of it.

In turn t, the W ranks run the virtual devices tW to tW + W - 1. As backward leaves a block, an all-to-all gives each
rank its rows of all W gradients, and it adds them to that block's tree. This takes the place of FSDP's
reduce-scatter, and moves as much data.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from samestep.errors import UserError
from samestep.system.devices.ordered_sum import Subtree, push, push_rows, total_of
from samestep.system.devices.virtual import VirtualDevices
from samestep.system.devices.world import real_group

_SCALARS = -1  # they go as one more block


class Reducer:
    """What FSDP's `set_custom_reduce_scatter` takes."""

    def __init__(self, reduce: Callable[[Tensor, Tensor], None]) -> None:
        self.reduce = reduce

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: object) -> None:
        self.reduce(output_tensor, input_tensor)


class ShardedSum:
    """All ranks call `add` together in each turn, and then `result`."""

    def __init__(
        self,
        parameters: list[Tensor],
        devices: VirtualDevices,
        anchor: Callable[[], Tensor],
        require_one_way: Callable[[], None],
    ) -> None:
        self.parameters, self.devices, self.ranks = parameters, devices, devices.ranks
        self.anchor, self.require_one_way = anchor, require_one_way
        # By their numbers, for the parameters that were used. None of them is sparse.
        self.is_sparse: dict[int, bool] = {}
        self._numbers = {id(parameter): number for number, parameter in enumerate(parameters)}
        # By block and visit, since backward passes twice through a block that is called twice.
        self._trees: dict[tuple[int, int], list[Subtree]] = defaultdict(list)
        self._visits: Counter[int] = Counter()
        self._turn = 0

    def add(self, backward: Callable[[Tensor], None], loss: Tensor | None, turn: int) -> None:
        losses = self.ranks.all_gather(loss is not None)
        if any(losses) and not all(losses):
            raise UserError(
                "Some devices have skipped their batch, and others have not. Under trainer.fsdp, return a loss "
                "of zero instead, as in `0 * loss`."
            )
        if loss is None:
            return
        self._turn, self._visits = turn, Counter()
        backward(loss + self.anchor())
        self.require_one_way()
        if scalars := [each for each in self.parameters if each.ndim == 0 and each.requires_grad]:
            self._reduce_scalars(scalars)
        if turn != self.devices.turns[-1]:
            for parameter in self.parameters:
                parameter.grad = None

    def note_use(self, parameter: Tensor) -> None:
        if self._turn < self.devices.count and id(parameter) in self._numbers:
            self.is_sparse[self._numbers[id(parameter)]] = False

    def reduce(self, block: int, output: Tensor, gradients: Tensor) -> None:
        """`gradients` has a slice for each rank. In the last turn, `output` gets the sum of this rank's."""
        self._visits[block] += 1
        tree, received = self._trees[block, self._visits[block]], torch.empty_like(gradients)
        dist.all_to_all_single(received, gradients, group=real_group())
        first = self._turn - self.ranks.rank
        for device in range(sum(subtree.size for subtree in tree), first):  # turns without a backward pass
            push(tree, Subtree(device, 1, [None], is_ours=True))
        push_rows(tree, first, 1, received.view(self.ranks.world_size, -1)[: self.devices.count - first])
        if self._turn == self.devices.turns[-1]:
            (total,) = total_of(self._trees.pop((block, self._visits[block])))
            output.zero_() if total is None else output.copy_(total)
            return
        for subtree in tree:
            if (value := subtree.values[0]) is not None and value.untyped_storage().nbytes() > value.nbytes:
                subtree.values = [value.clone()]  # or it would keep all the slices alive

    def _reduce_scalars(self, scalars: list[Tensor]) -> None:
        for each in scalars:
            if each.grad is not None:
                self.note_use(each)
        own = torch.stack([torch.zeros_like(each) if each.grad is None else each.grad for each in scalars])
        self.reduce(_SCALARS, totals := torch.empty_like(own), own.repeat(self.ranks.world_size))
        for each, total in zip(scalars, totals, strict=True):
            each.grad = total.to(each.dtype, copy=True)

    def result(self, is_sparse: dict[int, bool]) -> list[tuple[Tensor, Tensor]]:
        """Each parameter that any rank has used, with its sum."""
        if self._trees:
            raise UserError(
                "The turns of one step have called the model's blocks unequally often. Under trainer.fsdp, call them "
                "alike for every batch, or use a device for each virtual one."
            )
        used = [self.parameters[number] for number in sorted(is_sparse)]
        return [(each, each.grad) for each in used if each.grad is not None]
