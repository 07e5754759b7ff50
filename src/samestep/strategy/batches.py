"""Each virtual device's batch, and the user's hooks that change it or read a step's outputs."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from pytorch_lightning import Trainer
from torch import Tensor

from samestep.data.loader import Loader, Step
from samestep.strategy import internals
from samestep.strategy.collected import Collected
from samestep.strategy.logs import Call, Logs
from samestep.strategy.model_state import as_it_is
from samestep.system.devices import messages
from samestep.system.hooks import replaced
from samestep.system.lightnings import PACKAGES, acting_callbacks, around_hooks, has_hook

_TRANSFER = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_START_HOOKS = ("on_train_batch_start", "on_validation_batch_start", "on_test_batch_start")
_END_HOOKS = ("on_validation_batch_end", "on_test_batch_end")


class Batches:
    """Lightning prepares the batch of a rank's first turn, and calls the hooks once with that. Three kinds of
    hook would then miss rows, so they are called for every turn:

    - those that move the batch to the device, such as `on_after_batch_transfer`;
    - an `on_*_batch_start` that changes the batch, as a mixup callback does;
    - an evaluation's `on_*_batch_end`, if the step returns more than one number.
    """

    def __init__(self, trainer: Trainer, cleanup: ExitStack) -> None:
        self.trainer, self.model = trainer, trainer.lightning_module
        movers = (self.model, trainer.datamodule)  # type: ignore[attr-defined]
        self._own_transfer = any(has_hook(owner, name) for owner in movers for name in _TRANSFER)
        self._changers: list[Callable[[Any], Any]] = []
        self._before_transfer: list[Callable[[], Any]] = []
        self._has_readers = False
        self.evaluated: list[tuple[Step, Any, Any]] = []  # each turn with its batch and its output
        self.loader: Loader

        owners = (*acting_callbacks(trainer), self.model)
        for owner in owners:  # Lightning's own hooks neither change a batch nor read an output
            names = [name for name in (*_START_HOOKS, *_END_HOOKS) if _is_users(owner, name)]
            self._has_readers |= any(name in _END_HOOKS for name in names)
            cleanup.enter_context(around_hooks([owner], names, self._around))

    def _around(self, owner: Any, name: str, hook: Callable[..., Any], *args: Any) -> Any:
        leading = 0 if owner is self.model else 2  # a callback's hooks begin with the trainer and the model
        if (
            name == "on_train_batch_start" and args[leading] is None
        ):  # `Replay` calls it again, without a batch
            return hook(*args)
        around = self._start_hook if name in _START_HOOKS else self._end_hook
        return around(owner, partial(hook, *args[:leading]), *args[leading:])

    def first(self, loader: Loader) -> Any:
        """What the hooks do to this batch, or to the model on its way, must not reach the turns."""
        if loader.devices.is_single:
            return loader.batches[0]
        if self._own_transfer:
            self._before_transfer = [as_it_is(self.model), Collected(list(self.model.modules())).restore]
        return self._copied(loader.batches[0])

    def begin(self, loader: Loader, dataloader_idx: int) -> None:
        """Before the hooks that start a batch."""
        self.loader, self.dataloader_idx, self._changers = loader, dataloader_idx, []
        self.evaluated.clear()
        while self._before_transfer:
            self._before_transfer.pop()()

    def prepared(self, loaded: Any, lightnings: Any = None) -> Any:
        """A turn's batch on the device, which its step may change. Call this after `loader.begin_turn`."""
        if lightnings is not None and not (self._own_transfer or self._changers):
            return _copy(lightnings, Tensor.clone)
        batch = internals.transfer(self.trainer, self._copied(loaded), self.dataloader_idx)
        for change in self._changers:
            change(batch)
        return batch

    def _copied(self, loaded: Any) -> Any:
        """Moving a tensor to a GPU copies it in any case, and is faster from the loader's pinned memory."""
        stays = self._own_transfer or self.trainer.strategy.root_device.type == "cpu"
        return _copy(loaded, Tensor.clone if stays else lambda tensor: tensor)

    def _start_hook(self, owner: Any, hook: Callable[..., Any], batch: Any, *args: Any) -> Any:
        def call(batch: Any, again: bool = False) -> Any:
            device = [self.loader.step.device] if again else []
            self.loader.reseed("hook", type(owner).__name__, *device)
            return hook(batch, *args)

        def versions() -> dict[Any, Tensor]:
            """A hook may also leave its version of the batch in an attribute."""
            attributes = [each for each in vars(self.model).values() if torch.is_tensor(each) and each.ndim]
            return _versions([batch, attributes])

        if self.loader.devices.is_single:
            return call(batch)
        before = versions()
        result = call(batch)
        if list(versions()) != list(before):
            self._changers.append(partial(call, again=True))
        return result

    def keep_for_hooks(self, step: Step, batch: Any, output: Any) -> None:
        if self._has_readers:
            self.evaluated.append((step, batch, output))

    def _end_hook(self, owner: Any, hook: Callable[..., Any], output: Any, batch: Any, *args: Any) -> Any:
        if not self.evaluated:
            return hook(output, batch, *args)
        logs = Logs(list(self.model.modules()), self.trainer.strategy.root_device)
        calls: dict[int, list[Call]] = {}
        rows, ranks = self.loader.step.rows_by_device, self.loader.devices.ranks
        with logs.captured(), replaced(owner, "log", self.model.log):
            for step, own_batch, own_output in self.evaluated:
                if step.device in rows:
                    logs.calls = calls[step.device] = []
                    hook(own_output, own_batch, *args)
        logs.log(messages.all_gather(ranks, calls, logs.device), rows)


def _is_users(owner: object, hook: str) -> bool:
    return has_hook(owner, hook) and not (getattr(owner, hook).__module__ or "").startswith(PACKAGES)


def _versions(batch: Any) -> dict[Any, Tensor]:
    """The keys change when the batch does. The values keep the tensors alive, so that no id is used again."""
    found: dict[Any, Tensor] = {}

    def note(tensor: Tensor) -> Tensor:
        return found.setdefault((id(tensor), internals.version(tensor), _address(tensor)), tensor)

    apply_to_collection(batch, Tensor, note, allow_frozen=True)
    return found


def _address(tensor: Tensor) -> int:
    return tensor.data_ptr() if tensor.layout == torch.strided else 0


def _copy(batch: Any, copy_tensor: Callable[[Tensor], Tensor]) -> Any:
    """Deep, for objects such as graphs. But not of a tensor, which may be a view of a whole data set."""
    return copy.deepcopy(batch, {id(tensor): copy_tensor(tensor) for tensor in _versions(batch).values()})
