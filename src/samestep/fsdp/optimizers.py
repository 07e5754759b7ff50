"""Lets any optimiser compute what it does on one device: within its step, it sees only plain, whole tensors.

On a rank's rows, a norm or a matrix product would round by the number of ranks, and an optimiser may take another way
for a DTensor. Between steps, the state that has its weight's shape is sharded like the weight.
"""

import logging
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, UntypedStorage, optim
from torch.optim import Optimizer

from samestep.errors import UserError
from samestep.fsdp.internals import Swappable
from samestep.state.optimizers import with_wrapped
from samestep.system import dtensors

log = logging.getLogger(__name__)

Closure = Callable[[], Any]
_ELEMENT_WISE = (optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad, optim.NAdam, optim.RAdam)
_WEIGHT_BY_WEIGHT = (optim.Muon, optim.Adafactor, optim.Adadelta, optim.Adamax, optim.ASGD, optim.Rprop)


def adapt_to_shards(optimizer: Optimizer, cleanup: ExitStack) -> None:
    """Its step is changed until `cleanup` closes. An element-wise optimiser keeps its own, and works on the shards."""
    members = optimizer.optimizers if getattr(optimizer, "is_machinery", False) else [optimizer]  # type: ignore[attr-defined]
    gathering = [each for each in members if not _is_element_wise(each)]
    gathered = {parameter for each in gathering for parameter in _parameters_of(each)}
    optimizer.register_load_state_dict_pre_hook(partial(_take_own_rows, gathered))
    for each in gathering:
        _WholeSteps(each).install(cleanup)


def _is_element_wise(optimizer: Optimizer) -> bool:
    return type(optimizer) in _ELEMENT_WISE or getattr(optimizer, "is_element_wise", False)


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _take_own_rows(gathered: set[Tensor], optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """So `load_state_dict` takes a whole state too."""
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    saved["state"] = states = dict(saved["state"])
    for number, parameter in zip(numbers, _parameters_of(optimizer), strict=False):
        if state := states.get(number):
            keys = _keys_to_shard(parameter, state) if parameter in gathered else state
            states[number] = state | {key: dtensors.like(parameter, state[key]) for key in keys}


def _keys_to_shard(parameter: Tensor, state: dict[str, Any]) -> list[str]:
    """Of the entries that would come back from the shards as they are: with their strides, and sharing no memory."""
    dense = {
        key: each for key, each in state.items() if type(each) is Tensor and each.layout == torch.strided
    }
    users = Counter(each.untyped_storage() for each in (dtensors.local(parameter), *dense.values()))
    return [
        key
        for key, each in dense.items()
        if (each.shape, each.stride()) == (parameter.shape, parameter.stride())
        and each.untyped_storage().nbytes() == each.nbytes
        and users[each.untyped_storage()] == 1
    ]


class _WholeSteps:
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.own_step, self.name = optimizer, optimizer.step, type(optimizer).__name__
        # The memory of each whole tensor, while the optimiser keeps a view of it, as it may across its closure.
        self._memory: weakref.WeakValueDictionary[object, UntypedStorage] = weakref.WeakValueDictionary()

    def install(self, cleanup: ExitStack) -> None:
        is_by_weight = type(self.optimizer) in _WEIGHT_BY_WEIGHT
        if not is_by_weight:
            size = sum(each.nbytes for each in _parameters_of(self.optimizer))
            log.warning(
                f"While {self.name} steps, trainer.fsdp saves no memory: each rank then holds all of its weights "
                f"({size / 1e9:.2g} GB), their gradients and their state. If it treats each element on its own, "
                "give its class is_element_wise = True."
            )
        step = self._step_each_weight if is_by_weight else self._step_all_weights
        attributes = vars(self.optimizer)
        cleanup.callback(attributes.update, step=self.own_step)
        attributes["step"] = wraps(self.own_step)(partial(step))  # with the mark that a scheduler has left

    def _step_each_weight(self, closure: Closure | None = None) -> object:
        with torch.enable_grad():
            loss = closure() if closure else None
        groups = self.optimizer.param_groups
        try:
            for group in groups:
                for parameter in [each for each in group["params"] if each.grad is not None]:
                    self.optimizer.param_groups = [group | {"params": [parameter]}]
                    with self._whole(parameter):
                        self.own_step()
        finally:
            self.optimizer.param_groups = groups
        return loss

    def _step_all_weights(self, closure: Closure | None = None, **options: Any) -> object:
        whole, in_closure = ExitStack(), False

        def gather() -> None:
            for parameter in dict.fromkeys(_parameters_of(self.optimizer)):
                whole.enter_context(self._whole(parameter))

        def on_shards() -> Any:
            nonlocal in_closure
            assert closure
            whole.close()
            in_closure = True
            loss = closure()
            in_closure = False
            gather()
            return loss

        try:
            with whole:
                gather()
                return self.own_step(closure=on_shards, **options) if closure else self.own_step(**options)
        except RuntimeError as error:
            if in_closure or "DTensor" not in str(error):
                raise
            raise self._refusal("keeps a sharded tensor outside its state") from error

    @contextmanager
    def _whole(self, parameter: Tensor) -> Iterator[None]:
        """Within it, this very object is a plain parameter, with a plain gradient and state."""
        if not dtensors.is_sharded(parameter):
            yield
            return
        for place, state in self._states_of(parameter):
            for key, value in state.items():
                if dtensors.is_sharded(value):
                    if value.shape != parameter.shape or value.placements != parameter.placements:  # type: ignore[attr-defined]
                        raise self._refusal(f"has computed its {key!r} from a sharded weight")
                    state[key] = self._gathered((place, key), value)
        other = Swappable(self._gathered(id(parameter), parameter), parameter.requires_grad)
        other.grad, other.__dict__ = dtensors.whole(parameter.grad), vars(parameter)
        torch.utils.swap_tensors(parameter, other)
        try:
            yield
        finally:
            for place, state in self._states_of(parameter):
                for key in _keys_to_shard(parameter, state):
                    self._memory[place, key] = state[key].untyped_storage()
                    state[key] = dtensors.like(other, state[key])
            torch.utils.swap_tensors(parameter, other)
        if not other.is_contiguous() or other.shape != parameter.shape:
            raise self._refusal("changes the layout of a weight")
        self._memory[id(parameter)] = other.untyped_storage()
        dtensors.local(parameter).copy_(dtensors.local(dtensors.like(parameter, other)))
        parameter.grad = dtensors.like(parameter, other.grad)

    def _states_of(self, parameter: Tensor) -> list[tuple[object, dict[str, Any]]]:
        """Each with a name for its place. An optimiser that wraps another may have a state of its own."""
        holders = [getattr(each, "state", {}) for each in with_wrapped([self.optimizer])]
        return [
            ((id(parameter), number), holder[parameter])
            for number, holder in enumerate(holders)
            if isinstance(holder.get(parameter), dict)
        ]

    def _gathered(self, place: object, sharded: Tensor) -> Tensor:
        values = dtensors.whole(sharded)
        memory = self._memory.pop(place, None)
        if memory is None or memory.nbytes() != values.nbytes:
            return values.clone()  # without the padding of uneven shards
        return values.new_empty(0).set_(memory, 0, values.shape, values.stride()).copy_(values)

    def _refusal(self, problem: str) -> UserError:
        return UserError(
            f"The optimiser {self.name} {problem}, so under trainer.fsdp it would not compute what it does on one "
            "device. Choose another optimiser, or leave trainer.fsdp out."
        )
