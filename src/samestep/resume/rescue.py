"""After an exception, finds out whether the state of the last whole step is still there to be saved.

No copy of the weights is kept for this, since that would cost every step. So it is there only until the optimiser
steps, and only if all else that the failed step may have changed can be put back or is seen to be unchanged.
"""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch.nn.parameter import is_lazy
from torchmetrics import Metric

from samestep import dtensors
from samestep.digests import SCALARS, digest, is_installed
from samestep.hooks import wrapped
from samestep.lightnings import acting_callbacks, has_hook
from samestep.resume.internals import logs, modules
from samestep.resume.position import Position
from samestep.resume.slots import Slot, Slots, by_name
from samestep.resume.snapshot import sums
from samestep.resume.state import TrainingState
from samestep.turns.model_state import ModelState

MOST_BUFFER_BYTES = 2**24  # that are copied in every step
_HOOKS_IN_A_STEP = ["on_train_batch_start", "on_before_zero_grad", "on_before_backward", "backward"]
_HOOKS_IN_A_STEP += ["on_after_backward", "on_before_optimizer_step", "on_train_batch_end"]


class Rescue:
    """Rank zero saves alone, since the others have failed too or wait in a collective."""

    def __init__(self, trainer: Trainer, cleanup: ExitStack) -> None:
        self.trainer, self.model = trainer, trainer.lightning_module
        self.position: Position | None = None  # before the step under way, for as long as it can be undone
        self.ranks_may_differ = False  # whether any has said `has_own_changes`
        self._callbacks = by_name(acting_callbacks(trainer))
        self._can_undo = False
        self._slots: list[Slot] = []
        self._own_slots: list[Slot] = []  # those in which the ranks may differ
        self._own_marks: list[Any] = []  # theirs at the last checkpoint
        self._trial: list[list[torch.Tensor]] = []  # the weights' sums around the first step after it
        for owner in (self.model, *self._callbacks.values()):
            for hook in _HOOKS_IN_A_STEP:
                if has_hook(owner, hook):
                    cleanup.enter_context(wrapped(owner, hook, self._around_hook))

    def _around_hook(self, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.end_step()  # it may change the weights
        return hook(*args, **kwargs)

    def note_checkpoint(self, state: TrainingState) -> None:
        """On all ranks. Each epoch begins with one."""
        model = self.model
        self._layers, self._weights, self._trial = list(model.modules()), list(model.parameters()), []
        self._slots = [slot for slot in Slots(self.trainer).by_path.values() if _may_change(slot)]
        # A library's callbacks do the same on all ranks.
        self._own_slots = [slot for slot in self._slots if not self._is_a_librarys_callback(slot.path)]
        self._own_marks = list(map(_mark, self._own_slots))
        if self.trainer.is_global_zero:
            self._saved = _digests(state)
            self._ranks_agreed = all(len(parts) == 1 for parts in state.by_rank.values())
            buffers = [each for each in model.buffers() if each.layout == torch.strided]
            self._can_undo = (
                model.automatic_optimization
                and not any(map(dtensors.is_sharded, self._weights))
                and not any(has_hook(model, hook) for hook in ("optimizer_step", "optimizer_zero_grad"))
                and not any(map(is_lazy, (*self._weights, *buffers)))
                and sum(each.nbytes for each in buffers) <= MOST_BUFFER_BYTES
            )

    def has_own_changes(self) -> bool:
        """Whether this is one of several ranks, and has an attribute that is not as in the last checkpoint."""
        return self.trainer.world_size > 1 and list(map(_mark, self._own_slots)) != self._own_marks

    def before_step(self, position: Position) -> None:
        """Call it between two optimiser steps."""
        if self._can_undo:
            self.position, self._before = position, ModelState(self._layers, frozen=[])
            self._marks = self._all_marks()
            self._trial = self._trial or [sums(self._weights)]

    def end_step(self) -> None:
        """From here on, the step cannot be undone."""
        if self.position and len(self._trial) == 1:
            self._trial.append(sums(self._weights))
        self.position = None

    def undo_step(self) -> bool:
        """Put the layers' buffers and plain attributes back. Returns whether all is then as before the step."""
        # A write through `.data` leaves no mark, so one step has shown whether this model makes any.
        if self.position is None or len(self._trial) < 2 or not all(map(torch.equal, *self._trial)):
            return False
        self._before.restore()
        return self._layers == list(self.model.modules()) and self._marks == self._all_marks()

    def _all_marks(self) -> list[Any]:
        groups = [group for optimizer in self.trainer.optimizers for group in optimizer.param_groups]
        schedulers = [vars(config.scheduler) for config in self.trainer.lr_scheduler_configs]
        values = [*self._weights, *logs.running_values(self.trainer)]
        values += [value for each in (*groups, *schedulers) for value in each.values()]
        return [*map(_mark, self._slots), *map(_mark_of, values)]

    def has_no_hidden_change(self, state: TrainingState) -> bool:
        """After `undo_step`. A mark misses a change within an array or a generator, which a digest shows."""
        layers = {f"model.{name}".rstrip("."): layer for name, layer in self.model.named_modules()}

        def is_put_back(owner: str, _: str, name: str) -> bool:
            is_copied = owner in layers and not isinstance(layers[owner], Metric)
            return is_copied and name in vars(layers[owner]) and type(vars(layers[owner])[name]) in SCALARS

        # No hook of a callback has run in this step, or it could not have been undone.
        return all(
            self._callback(path) or is_put_back(*path.rpartition(".")) for path in self._changed(state)
        )

    def stands_for_all_ranks(self, state: TrainingState) -> bool:
        """Whether the other ranks have nothing of their own, such as a running mean or a counter."""
        if self.trainer.world_size == 1:
            return True
        loader: Any = self.trainer.train_dataloader
        has_own_means = state.logged[0]["running"] and not loader.devices.takes_turns
        if self.ranks_may_differ or has_own_means or state.by_rank["gradients"][0]:
            return False
        return self._ranks_agreed and all(map(self._is_a_librarys_callback, self._changed(state)))

    def _changed(self, state: TrainingState) -> list[str]:
        """The attributes that are not as in the last checkpoint."""
        now = _digests(state)
        paths = [path for path in now.keys() | self._saved.keys() if not path.endswith(".training")]
        return [path for path in paths if now.get(path) != self._saved.get(path)]

    def _callback(self, path: str) -> Any:
        return self._callbacks.get(path.partition(".")[0])

    def _is_a_librarys_callback(self, path: str) -> bool:
        return self._callback(path) is not None and is_installed(type(self._callback(path)))


def _may_change(slot: Slot) -> bool:
    """Within a step. torch's own layers change nothing but their buffers."""
    return not (slot.of_data or type(slot.owner).__module__.startswith("torch.nn."))


def _mark(slot: Slot) -> Any:
    try:
        return _mark_of(slot.value)
    except LookupError:  # it has been deleted
        return ()


def _mark_of(value: Any) -> Any:
    """It is quick to take, and differs once the value is replaced, written to, or has another length."""
    if type(value) in SCALARS:
        return value
    if isinstance(value, torch.Tensor):
        return id(value), modules.version_of(value)
    return id(value), isinstance(value, list | dict | set | deque) and len(value)


def _digests(state: TrainingState) -> dict[str, int]:
    attributes = state.by_rank.get("attributes", [{}])[0]
    return {path: digest(entry.get("value", entry), whole=True) for path, entry in attributes.items()}
