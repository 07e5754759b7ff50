"""Shards a task as it is written.

FSDP gathers a layer's weights around its `forward`. A task is entered through `loss` or `evaluate`, and may use a
weight anywhere. So a root of our own lies around the whole step, and holds all that is in no block.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

from samestep.errors import UserError
from samestep.fsdp.guards import guard_sharded_tensors
from samestep.fsdp.internals import is_view
from samestep.fsdp.sums import Reducer, ShardedSum
from samestep.system import dtensors
from samestep.system.devices.ranks import Ranks
from samestep.system.devices.virtual import VirtualDevices

T = TypeVar("T")
CAREFUL_STEPS = 10  # of each kind, after each start. In these, the ranks compare their ways before each block


class _Root(nn.Module):
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.model, self.device = model, device

    def forward(self, work: Callable[[], None]) -> Tensor:
        """It returns a zero to add to the loss, by which FSDP learns that the backward pass begins."""
        work()
        return torch.zeros((), device=self.device, requires_grad=True).clone()


class Sharded:
    """Making it shards `model`. From then on, all ranks must use the model together, through `run`."""

    is_machinery = True

    def __init__(self, model: nn.Module, blocks: list[nn.Module], device: torch.device) -> None:
        self.model, self.ranks = model, Ranks.world()
        self.anchor: Tensor  # of the latest turn
        self.sum: ShardedSum | None = None
        self._way = 0  # a checksum of the blocks that this rank has gone through
        self._kind: str | None = None  # of the step that is under way
        self._steps: Counter[str | None] = Counter()  # by kind
        self._root: Any = _Root(model, device)
        self._noted: set[Tensor] = set()
        # FSDP cannot cut a single number, such as a temperature. Every rank keeps those.
        scalars = {each for each in model.parameters() if each.ndim == 0}
        for number, layer in enumerate([*blocks, self._root]):
            unit: Any = fully_shard(layer, mesh=dtensors.mesh(device.type), ignored_params=scalars)
            unit.set_custom_reduce_scatter(Reducer(partial(self._reduce, number)))
            # So that all ranks send the same layout.
            unit.set_reduce_scatter_unused_params(True, recurse=False)
            unit.set_force_sum_reduction_for_comms(True)
            unit.set_gradient_divide_factor(1)
        model.to(device)
        guard_sharded_tensors()
        for number, layer in enumerate([*blocks, self._root]):
            # Where each weight stands. While the block runs, FSDP puts its gathered form there.
            places = [
                (part, *named) for part in layer.modules() for named in part.named_parameters(recurse=False)
            ]
            layer.register_forward_pre_hook(partial(self._note_gathered, places))
            layer.register_forward_pre_hook(partial(self._enter, number), prepend=True)
            layer.register_forward_hook(_without_views, prepend=True)
        for layer in model.modules():
            layer.register_load_state_dict_pre_hook(_take_own_rows)

    def run(self, work: Callable[[], T]) -> T:
        """What `work()` returns, with the weights in place as it needs them. It has no gradients."""
        with torch.no_grad():
            if self._kind:
                return work()
            try:
                return self.take_turn("other", work)
            finally:
                self.end_step()

    def take_turn(self, kind: str, work: Callable[[], T]) -> T:
        """Likewise, for one turn of a step of this kind, up to its backward pass."""
        self._kind, results = kind, []

        def within_root() -> None:
            with self._refusing_changes() if self._is_careful else nullcontext(), _casting_again():
                results.append(work())

        try:
            self.anchor = self._root(within_root)
        except RuntimeError as error:
            if "DTensor" in str(error):
                error.add_note(
                    "Under trainer.fsdp, a block's weights are whole only within its forward(). Name the layers that "
                    "are called as a whole in the task's block_types."
                )
            raise
        self.require_one_way()
        return results.pop()

    def give_up_turn(self) -> None:
        """After an exception has left its forward or backward pass."""
        self._root.reset_iter_state()
        for gathered in self._noted:
            gathered.grad = None

    def end_step(self) -> None:
        """Without a backward pass, the root's weights would stay gathered."""
        self._root.reshard()
        self._steps[self._kind] += 1
        self._kind = self.sum = None

    @property
    def _is_careful(self) -> bool:
        return self._steps[self._kind] < CAREFUL_STEPS

    def new_sum(self, parameters: list[Tensor], devices: VirtualDevices) -> ShardedSum:
        for each in parameters:
            if each.requires_grad and each.ndim and not dtensors.is_sharded(each) and each not in self._noted:
                names = [name for name, other in self.model.named_parameters() if other is each]
                raise UserError(
                    f"{names[0] if names else 'A parameter of the optimiser'} was not in the model when trainer.fsdp "
                    "sharded it, and would not be trained. Make it in the task's constructor."
                )
        self.sum = ShardedSum(parameters, devices, lambda: self.anchor, self.require_one_way)
        return self.sum

    def require_one_way(self) -> None:
        """Blocks of one size would otherwise mix their shards without any error."""
        highest, lowest = self.ranks.all_reduce_max(np.array([self._way, -self._way]))
        if highest != -lowest:
            raise UserError(
                "The ranks have gone through different blocks of the model, as with LayerDrop or experts that some "
                "batches skip. Under trainer.fsdp, block_types must name layers that every batch passes."
            )

    def _enter(self, number: int, *_: object) -> None:
        if not self._kind:
            raise UserError(
                "Under trainer.fsdp, the model's blocks need all ranks, so score() cannot call them. In a hook, "
                "let every rank call self.sharded.run(work)."
            )
        self._way = zlib.crc32(str(number).encode(), self._way)
        if self._is_careful:
            self.require_one_way()

    def _reduce(self, number: int, output: Tensor, gradients: Tensor) -> None:
        if self.sum is None:
            raise UserError(
                "Under trainer.fsdp, only Lightning may run the backward pass of the model's blocks."
            )
        self._way = zlib.crc32(str(-number).encode(), self._way)
        self.sum.reduce(number, output, gradients)

    def _note_gathered(self, places: list[tuple[nn.Module, str, nn.Parameter]], *_: object) -> None:
        """FSDP sends zeros for a weight that was not used, and an optimiser must leave such a weight alone."""
        for layer, name, sharded in places:
            gathered = getattr(layer, name)
            if gathered is not sharded and gathered.requires_grad and gathered not in self._noted:
                self._noted.add(gathered)
                gathered.register_post_accumulate_grad_hook(partial(self._note_use, sharded))

    def _note_use(self, sharded: Tensor, _: Tensor) -> None:
        if self.sum:
            self.sum.note_use(sharded)

    @contextmanager
    def _refusing_changes(self) -> Iterator[None]:
        """A change to a gathered weight would be lost."""
        gathered = {
            name: each for name, each in self.model.named_parameters() if not dtensors.is_sharded(each)
        }
        before = {name: each.detach().sum().nan_to_num() for name, each in gathered.items()}
        yield
        for name, each in gathered.items():
            if each.detach().sum().nan_to_num() != before[name]:
                raise UserError(
                    f"The step itself changes {name}, of which trainer.fsdp gives it only a copy. Move that code to "
                    "a hook such as on_train_batch_end."
                )


def _without_views(layer: nn.Module, args: object, output: Any) -> object:
    """FSDP hangs a hook on a block's output, which a view loses if it is changed in place, as by a ReLU."""
    if type(output) in (tuple, list):
        return type(output)(_without_views(layer, args, each) for each in output)
    return output.clone() if torch.is_tensor(output) and output.requires_grad and is_view(output) else output


def _take_own_rows(layer: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """So `load_state_dict` takes whole tensors too."""
    for name, parameter in layer.named_parameters(recurse=False, remove_duplicate=False):
        if torch.is_tensor(value := state.get(prefix + name)) and value.shape == parameter.shape:
            state[prefix + name] = dtensors.like(parameter, value)


def _casting_again() -> AbstractContextManager[None]:
    """Under autocast, autograd would keep a 16-bit copy of every weight until backward: half the model on each rank."""
    if not (torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")):
        return nullcontext()

    def pack(tensor: Tensor) -> Tensor | tuple[Tensor, torch.dtype, bool]:
        node: Any = tensor.grad_fn
        if is_transposed := node is not None and node.name() == "TBackward0":
            node = node.next_functions[0][0]
        is_cast = node is not None and node.name() == "ToCopyBackward0"
        weight = getattr(node.next_functions[0][0], "variable", None) if is_cast else None
        if isinstance(weight, nn.Parameter) and weight.device == tensor.device:
            return weight, tensor.dtype, is_transposed
        return tensor.detach()

    def unpack(packed: Tensor | tuple[Tensor, torch.dtype, bool]) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        weight, dtype, is_transposed = packed
        return weight.detach().to(dtype).t() if is_transposed else weight.detach().to(dtype)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
