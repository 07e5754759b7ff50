"""Each virtual device's batch, as its step should find it. Lightning prepares only the rank's first."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from pytorch_lightning import Trainer
from torch import Tensor

from samestep.data.loader import Loader
from samestep.hooks import replaced
from samestep.turns import internals

_HOOKS = ("on_train_batch_start", "on_validation_batch_start", "on_test_batch_start")


class Batches:
    """A hook such as `on_train_batch_start` runs once per step. But one that changes the batch, as a mixup
    callback does, must change every virtual device's, so it is called again for each of the others.
    """

    def __init__(self, trainer: Trainer, cleanup: ExitStack) -> None:
        self.trainer = trainer
        self.loader: Loader
        self._changers: list[Callable[[Any], Any]] = []
        for number, owner in enumerate([*trainer.callbacks, trainer.lightning_module]):  # type: ignore[attr-defined]
            position = 0 if owner is trainer.lightning_module else 2  # of the batch among the arguments
            for name in _HOOKS:
                hook = getattr(owner, name)
                if not getattr(hook, "__module__", "").startswith(("pytorch_lightning.", "samestep.")):
                    cleanup.enter_context(replaced(owner, name, self._watched(hook, position, number)))

    def begin(self, loader: Loader, dataloader_idx: int) -> None:
        self.loader, self.dataloader_idx, self._changers = loader, dataloader_idx, []

    def prepared(self, batch: Any) -> Any:
        """A later turn's batch on the device. Call this after `loader.begin_turn`."""
        batch = internals.transfer(self.trainer, batch, self.dataloader_idx)
        for change in self._changers:
            change(batch)
        return batch

    def _watched(self, hook: Callable[..., Any], position: int, number: int) -> Callable[..., Any]:
        def call(args: tuple[Any, ...], batch: Any) -> Any:
            self.loader.reseed("hook", number)
            return hook(*args[:position], batch, *args[position + 1 :])

        def watched(*args: Any) -> Any:
            batch = args[position]
            if not self.loader.step.later:
                return call(args, batch)
            before = _versions(batch)
            result = call(args, batch)
            if [*_versions(batch).keys()] != [*before.keys()]:
                self._changers.append(partial(call, args))
            return result

        return watched


def _versions(batch: Any) -> dict[Any, Tensor]:
    """The keys change when the batch does. The values keep the tensors alive, so that no id is used again."""
    found: dict[Any, Tensor] = {}

    def note(tensor: Tensor) -> Tensor:
        return found.setdefault((id(tensor), internals.version(tensor)), tensor)

    apply_to_collection(batch, Tensor, note, allow_frozen=True)
    return found


def copied(batch: Any) -> Any:
    """A step may change its batch in place, and another pass needs it as it was."""
    if isinstance(batch, Tensor):
        return batch.clone()
    # Deep, for objects such as graphs. But a tensor is cloned, since it may be a view of a whole data set.
    clones = {id(tensor): tensor.clone() for tensor in _versions(batch).values()}
    return copy.deepcopy(batch, clones)
