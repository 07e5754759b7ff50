"""Notes the calls of hooks that change what no checkpoint can hold, and makes them again on resume.

Such a call adds a layer, prunes, swaps a scheduler or a transform, or builds new loaders. It is repeated with the
counters, attributes, logged values and random numbers that it had. The checkpoint then supplies all values.
"""

import logging
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Trainer
from torch.nn.modules import module as torch_module

from samestep.elastic.seeding import reseed
from samestep.hooks import wrapped
from samestep.lightnings import acting_callbacks, has_hook
from samestep.resume import internals, structure
from samestep.resume.attributes import Attributes
from samestep.resume.slots import by_name
from samestep.resume.values import Decoder, copied, encode

log = logging.getLogger(__name__)

EPOCH_HOOKS = ["on_train_epoch_start", "on_validation_start", "on_validation_epoch_start"]
EPOCH_HOOKS += ["on_validation_epoch_end", "on_validation_end", "on_train_epoch_end"]
BATCH_HOOKS = ["on_train_batch_start", "on_train_batch_end"]

Call = dict[str, Any]  # plain data


class Replay:
    """`calls` are part of the training state. `on_loaders` is called when there are new loaders."""

    def __init__(self, trainer: Trainer, attributes: Attributes, on_loaders: Callable[[], None]) -> None:
        self.trainer, self.attributes, self.on_loaders = trainer, attributes, on_loaders
        self.calls: list[Call] = []
        self.owners = by_name(acting_callbacks(trainer)) | {"model": trainer.lightning_module}
        self.data_changed = False  # whether a hook has changed a data set, so that workers' copies are stale
        self._parts = structure.parts(trainer)
        self._repeating = self._has_warned = False

    def watch(self, cleanup: ExitStack) -> None:
        """From now until `cleanup` closes."""
        self._parts = structure.parts(self.trainer)
        for name, owner in self.owners.items():
            for hook in (*EPOCH_HOOKS, *BATCH_HOOKS):
                if has_hook(owner, hook):
                    around = self._around_epoch_hook if hook in EPOCH_HOOKS else self._around_batch_hook
                    cleanup.enter_context(wrapped(owner, hook, partial(around, name, hook)))
        for kind in ("train", "val"):
            cleanup.enter_context(
                internals.around(self.trainer, f"{kind} loaders", partial(self._around_loaders, kind))
            )

    def _around_epoch_hook(self, owner: str, hook: str, call: Callable[..., Any], *args: Any) -> Any:
        if self._repeating or self.trainer.state.fn != "fit":
            return call(*args)
        if hook == "on_train_epoch_start" and self._was_repeated(owner, hook):
            return None
        self.warn_of_other_changes()
        noted, before, watched = (
            self._circumstances(owner, hook),
            self._behaviours(),
            self.attributes.watch_data(),
        )
        result = call(*args)
        self.data_changed |= watched()
        if structure.differences(before, self._behaviours()):
            self.calls.append(copied(noted))
            self._parts = structure.parts(self.trainer)
        return result

    def _around_batch_hook(self, owner: str, hook: str, call: Callable[..., Any], *args: Any) -> Any:
        """Looking at the whole model in every step would cost too much. torch tells of a new layer for free."""
        groups = [len(optimizer.param_groups) for optimizer in self.trainer.optimizers]
        with _noting_registrations() as registered:
            result = call(*args)
        regrouped = groups != [len(optimizer.param_groups) for optimizer in self.trainer.optimizers]
        if (registered or regrouped) and not self._repeating:
            before, self._parts = self._parts, structure.parts(self.trainer)
            if registered and structure.differences(before, self._parts):
                self.calls.append(copied(self._circumstances(owner, hook)) | {"attributes": {}})
        return result

    def _around_loaders(self, kind: str, set_up: Callable[[], None]) -> None:
        if self._repeating or not internals.makes_loaders(self.trainer, kind):
            return set_up()
        loader: Any = self.trainer.train_dataloader
        reseed(*loader.key, "loaders", kind, self.trainer.current_epoch)
        noted = copied(self._circumstances("loaders", kind))
        set_up()
        self.on_loaders()
        # Only the latest loaders are in use.
        self.calls = [
            *(call for call in self.calls if (call["owner"], call["hook"]) != ("loaders", kind)),
            noted,
        ]

    def _behaviours(self) -> dict[str, Any]:
        trainer = self.trainer
        return structure.parts(trainer) | self.attributes.behaviours() | internals.loop_settings(trainer)

    def _circumstances(self, owner: str, hook: str) -> Call:
        return {
            "owner": owner,
            "hook": hook,
            "counters": internals.counters(self.trainer),
            "logged": internals.latest_logged(self.trainer),
            "attributes": self.attributes.capture(with_states=False),
            "random": encode([torch.default_generator, np.random.get_state(), random.getstate()]),
        }

    def _was_repeated(self, owner: str, hook: str) -> bool:
        """A resumed epoch's start hooks run again, and must not add their layer a second time."""
        now = (owner, hook, self.trainer.current_epoch)
        return any((call["owner"], call["hook"], call["counters"]["epoch"]) == now for call in self.calls)

    def warn_of_other_changes(self) -> None:
        before, self._parts = self._parts, structure.parts(self.trainer)
        changed = [name for name in structure.differences(before, self._parts) if name.count(" ") == 0]
        if changed and not self._has_warned and self.trainer.is_global_zero:
            self._has_warned = True
            log.warning(
                f"A step has added, replaced or removed {changed[0]}, and a resume cannot do that again. Do it in "
                "a hook such as on_train_batch_end, or build it again in the model's on_load_checkpoint."
            )

    def repeat(self, calls: list[Call]) -> list[str]:
        """Make an earlier start's calls again. Returns a sentence on each that has failed."""
        self.calls, self._repeating, failures = list(calls), True, []
        counters = internals.counters(self.trainer)
        for call in calls:
            internals.set_counters(self.trainer, call["counters"])
            self.trainer.callback_metrics.update(call["logged"])
            self.attributes.restore(call["attributes"])
            decoder = Decoder(torch.device("cpu"))
            _, of_numpy, of_python = decoder.decode(call["random"], [torch.default_generator, None, None])
            np.random.set_state(of_numpy)
            random.setstate(of_python)
            if call["owner"] == "loaders":
                internals.make_loaders(self.trainer, call["hook"])
                self.on_loaders()
                continue
            try:
                self._call(call["owner"], call["hook"], call["counters"]["batch"] - 1)
            except Exception as error:  # as for want of its batch. It may have made its change all the same
                failures.append(f"{call['owner']}.{call['hook']}, called again, raised {error!r}.")
        internals.set_counters(self.trainer, counters)
        self._repeating = False
        return failures

    def note_restored(self) -> None:
        self._parts = structure.parts(self.trainer)

    def _call(self, name: str, hook: str, batch_idx: int) -> None:
        model, owner = self.trainer.lightning_module, self.owners[name]
        arguments: list[Any] = [] if owner is model else [self.trainer, model]
        if hook in BATCH_HOOKS:  # without the outputs and the batch
            arguments += [None, batch_idx] if hook.endswith("start") else [{}, None, batch_idx]
        with internals.without_logging(self.trainer, owner):
            getattr(owner, hook)(*arguments)


@contextmanager
def _noting_registrations() -> Iterator[list[str]]:
    """The names of the layers and parameters that any module gains within the block."""
    names: list[str] = []

    def note(module: Any, name: str, value: Any) -> None:
        names.append(name)

    with (
        torch_module.register_module_module_registration_hook(note),
        torch_module.register_module_parameter_registration_hook(note),
    ):
        yield names
