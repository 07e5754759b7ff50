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
from samestep.elastic import messages
from samestep.elastic.rows import current
from samestep.hooks import replaced, wrapped
from samestep.lightnings import PACKAGES, has_hook
from samestep.turns import internals
from samestep.turns.collected import Collected
from samestep.turns.logs import Call, Logs
from samestep.turns.model_state import as_it_is

_TRANSFER = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class Batches:
    """Lightning prepares the batch of a rank's first turn, and calls the hooks once with that. Three kinds of
    hook would then miss rows, so they are called for every turn:

    - those that move the batch to the device, such as `on_after_batch_transfer`;
    - an `on_*_batch_start` that changes the batch, as a mixup callback does;
    - an evaluation's `on_*_batch_end`, if the step returns more than one number.
    """

    def __init__(self, trainer: Trainer, cleanup: ExitStack) -> None:
        self.trainer, self.model = trainer, trainer.lightning_module
        owners = (self.model, trainer.datamodule)  # type: ignore[attr-defined]
        self._own_transfer = any(has_hook(owner, name) for owner in owners for name in _TRANSFER)
        self._changers: list[Callable[[Any], Any]] = []
        self._before_transfer: list[Callable[[], Any]] = []
        self._has_readers = False
        self.evaluated: list[tuple[Step, Any, Any]] = []  # each turn with its batch and its output
        self.loader: Loader

        self._convert_input = trainer.precision_plugin.convert_input
        cleanup.enter_context(replaced(trainer.precision_plugin, "convert_input", self._first_transfer))
        for owner in (*trainer.callbacks, self.model):  # type: ignore[attr-defined]
            for stage in ("train", "validation", "test"):
                self._wrap(owner, f"on_{stage}_batch_start", self._start_hook, cleanup)
                if stage != "train":
                    self._has_readers |= self._wrap(owner, f"on_{stage}_batch_end", self._end_hook, cleanup)

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any], cleanup: ExitStack) -> bool:
        if not has_hook(owner, name) or (getattr(owner, name).__module__ or "").startswith(PACKAGES):
            return False
        leading = 0 if owner is self.model else 2  # a callback's hooks begin with the trainer and the model

        def around(hook: Callable[..., Any], *args: Any) -> Any:
            # `Replay` calls it again, without a batch.
            if name == "on_train_batch_start" and args[leading] is None:
                return hook(*args)
            return wrapper(owner, partial(hook, *args[:leading]), *args[leading:])

        cleanup.enter_context(wrapped(owner, name, around))
        return True

    def _first_transfer(self, batch: Any) -> Any:
        """What the hooks do to Lightning's batch, or to the model on the way, must not reach the turns."""
        if (rows := current()) is not None and not rows.scope.devices.is_single:
            batch = self._copied(batch)
            if self._own_transfer:
                self._before_transfer = [as_it_is(self.model), Collected(list(self.model.modules())).restore]
        return self._convert_input(batch)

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
        batch = self._convert_input(self._copied(loaded))
        batch = internals.transfer(self.trainer, batch, self.dataloader_idx)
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
