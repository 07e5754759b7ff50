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
from torch.nn.modules import module as torch_module

from samestep.data.splits import unwrapped
from samestep.resume import structure
from samestep.resume.state import TrainingState
from samestep.resume.values import Decoder, copied, encode
from samestep.state import earlier_weights
from samestep.state.attributes import Attributes, Saved
from samestep.state.internals import logs, loops
from samestep.state.slots import Slots, by_name
from samestep.system.devices.seeding import reseed
from samestep.system.hooks import replaced
from samestep.system.lightnings import acting_callbacks, around_hooks
from samestep.system.redirection import throwing_writes_away

log = logging.getLogger(__name__)

EPOCH_HOOKS = ["on_train_epoch_start", "on_validation_start", "on_validation_epoch_start"]
EPOCH_HOOKS += ["on_validation_epoch_end", "on_validation_end", "on_train_epoch_end"]
BATCH_HOOKS = ["on_train_batch_start", "on_train_batch_end"]

Call = dict[str, Any]  # plain data

_ORDER = ["train", EPOCH_HOOKS[0], *BATCH_HOOKS, "val", *EPOCH_HOOKS[1:]]


class Replay:
    """`calls` and `weights` are part of the training state. `on_loaders` is called when there are new loaders."""

    def __init__(self, trainer: Any, attributes: Attributes, on_loaders: Callable[[], None]) -> None:
        self.trainer, self.attributes, self.on_loaders = trainer, attributes, on_loaders
        self.calls: list[Call] = []
        # Those that the "first" loaders have read, and the latest "train" and "val" ones. Most read none.
        self.weights: dict[str, Any] = {}
        self.owners = by_name(acting_callbacks(trainer)) | {"model": trainer.lightning_module}
        self.data_changed = False  # whether a hook has changed a data set, so that workers' copies are stale
        # The counters at the epoch's start, for as long as a fit is returning to its middle.
        self.epoch_began: dict[str, int] = {}
        self._parts = self._made_of()
        self._has_started = self._repeating = self._in_hook = self._has_warned = False

    def watch(self, cleanup: ExitStack) -> None:
        """The hooks, from the end of `on_train_start`. Up to there, a resumed fit does all again by itself."""
        self._has_started = True
        self.note_parts()
        cleanup.enter_context(around_hooks(self.owners.values(), EPOCH_HOOKS, self._around_epoch_hook))
        cleanup.enter_context(around_hooks(self.owners.values(), BATCH_HOOKS, self._around_batch_hook))

    def _name_of(self, owner: object) -> str:
        return next(name for name, each in self.owners.items() if each is owner)

    def _around_epoch_hook(
        self, caller: object, hook: str, method: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        owner, call = self._name_of(caller), partial(method, *args, **kwargs)
        if self._repeating or self._in_hook or self.trainer.state.fn != "fit":
            return call()
        if hook == "on_train_epoch_start" and self._was_repeated(owner, hook):
            return None
        if hook == "on_train_epoch_start" and self.epoch_began:
            with self._with_counters(self.epoch_began), replaced(self, "_in_hook", True):
                return call()
        self.warn_of_other_changes()
        slots = Slots(self.trainer)
        noted = self._circumstances(owner, hook, self.attributes.capture_small(slots))
        before, data = self._behaviours(slots), self.attributes.data_digests(slots)
        with replaced(self, "_in_hook", True):
            result = call()
        slots = Slots(self.trainer)
        self.note_parts()
        if changed := structure.differences(before, self._behaviours(slots)):
            self.calls.append(copied(noted | {"of data": list(filter(_is_of_data, changed))}))
        runs_again = bool(changed) or hook == "on_train_epoch_start"
        self.data_changed |= self.attributes.note_hook(slots, data, runs_again)
        return result

    def _around_batch_hook(
        self, owner: object, hook: str, call: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Looking at the whole model in every step would cost too much. torch tells of a new layer for free."""
        loader = self.trainer.loaders.train
        sets = [unwrapped(source.dataset)[0] for source in loader.combination.sources]
        attributes = [dict(getattr(dataset, "__dict__", {})) for dataset in sets]
        with _noting_registrations() as registered:
            result = call(*args, **kwargs)
        for dataset, before in zip(sets, attributes, strict=True):
            if names := structure.differences(before, getattr(dataset, "__dict__", {})):
                self.attributes.note_changed(dataset, names)
                self.data_changed = True
        if registered and not (self._repeating or self._in_hook):
            if structure.differences(self._parts, self._made_of()):
                self.calls.append(copied(self._circumstances(self._name_of(owner), hook, {})))
            self.note_parts()
        return result

    @contextmanager
    def _with_counters(self, counters: dict[str, int]) -> Iterator[None]:
        now = loops.counters(self.trainer)
        loops.set_counters(self.trainer, counters)
        yield
        loops.set_counters(self.trainer, now)

    def _made_of(self) -> dict[str, Any]:
        return structure.parts(self.trainer) | self.attributes.functions()

    def around_loaders(self, kind: str, set_up: Callable[[], None]) -> None:
        """`set_up()` makes the new loaders of this kind, "train" or "val"."""
        if not self._has_started:
            return self._with_weights("first", set_up)
        if self._repeating:
            return set_up()
        reseed(*self.trainer.loaders.train.key, "loaders", kind, self.trainer.current_epoch)
        slots = Slots(self.trainer)
        attributes = self.attributes.capture(slots, lambda slot: slot.path not in slots.stateful)
        noted = copied(self._circumstances("loaders", kind, attributes))
        self.weights.pop(kind, None)
        self._with_weights(kind, set_up)
        self.on_loaders()
        # Only the latest loaders are in use.
        self.calls = [
            *(call for call in self.calls if (call["owner"], call["hook"]) != ("loaders", kind)),
            noted,
        ]

    def _with_weights(self, name: str, make_loaders: Callable[[], None]) -> None:
        """They are made with the weights that are noted under `name`. If there are none yet, those are noted."""
        model, noted = self.trainer.lightning_module, self.weights.get(name, {})
        with earlier_weights.loaded(model, noted), earlier_weights.WeightsIfRead(model) as watch:
            make_loaders()
        self.weights[name] = noted or watch.weights

    def _behaviours(self, slots: Slots) -> dict[str, Any]:
        return self._parts | self.attributes.behaviours(slots) | loops.loop_settings(self.trainer)

    def _circumstances(self, owner: str, hook: str, attributes: Saved) -> Call:
        return {
            "owner": owner,
            "hook": hook,
            "counters": loops.counters(self.trainer),
            "logged": logs.latest_logged(self.trainer),
            "attributes": attributes,
            "random": encode([torch.default_generator, np.random.get_state(), random.getstate()]),
        }

    def _was_repeated(self, owner: str, hook: str) -> bool:
        """A resumed epoch's start hooks run again, and must not add their layer a second time."""
        now = (owner, hook, self.trainer.current_epoch)
        return any((call["owner"], call["hook"], call["counters"]["epoch"]) == now for call in self.calls)

    def warn_of_other_changes(self) -> None:
        before, self._parts = self._parts, self._made_of()
        changed = [name for name in structure.differences(before, self._parts) if not name.endswith("groups")]
        if changed and not self._has_warned and self.trainer.is_global_zero:
            self._has_warned = True
            log.warning(
                f"A step has added, replaced or removed {changed[0]}, and a resume cannot do that again. Do it in "
                "a hook such as on_train_epoch_start, or build it again in the model's on_load_checkpoint."
            )

    def repeat(self, calls: list[Call]) -> list[str]:
        """Make an earlier start's calls again. Returns a sentence on each that has failed."""
        self.calls, self._repeating, failures = list(calls), True, []
        for call in calls:
            with self._with_counters(call["counters"]):
                self.trainer.callback_metrics.update(call["logged"])
                self.attributes.restore(call["attributes"])
                decoder = Decoder(torch.device("cpu"))
                _, of_numpy, of_python = decoder.decode(call["random"], [torch.default_generator, None, None])
                np.random.set_state(of_numpy)
                random.setstate(of_python)
                if call["owner"] == "loaders":
                    self._with_weights(call["hook"], partial(loops.make_loaders, self.trainer, call["hook"]))
                    self.on_loaders()
                    continue
                try:
                    self._call(call["owner"], call["hook"], call["counters"]["batch"] - 1)
                except Exception as error:
                    # It may lack its batch, and have made its change all the same.
                    failures.append(f"{call['owner']}.{call['hook']}, called again, raised {error!r}.")
        self._repeating = False
        return failures

    def note_parts(self) -> None:
        self._parts = self._made_of()

    def _call(self, name: str, hook: str, batch_idx: int) -> None:
        model, owner = self.trainer.lightning_module, self.owners[name]
        arguments: list[Any] = [] if owner is model else [self.trainer, model]
        if hook in BATCH_HOOKS:  # without the outputs and the batch
            arguments += [None, batch_idx] if hook.endswith("start") else [{}, None, batch_idx]
        with (
            throwing_writes_away(),
            self.trainer.repeating(hook),
        ):
            getattr(owner, hook)(*arguments)


def hooks_on_data(state: TrainingState) -> list[str]:
    """The paths of what hooks have changed in the training sets: values, and functions such as a transform."""
    paths = [path for own in state.by_rank.get("attributes", []) for path in own if _is_of_data(path)]
    paths += [
        path for own in state.by_rank.get("calls", []) for call in own for path in call.get("of data", ())
    ]
    return list(dict.fromkeys(paths))


def _is_of_data(path: str) -> bool:
    return path.startswith(("train.", "train[")) and (".dataset" in path or ".collate_fn" in path)


def of_all_ranks(by_rank: list[list[Call]], rank: int) -> list[Call]:
    """A call may have changed something on one rank alone. All must repeat it, since it may hold a collective."""

    def key(call: Call) -> tuple[int, int, int, str]:
        return (
            call["counters"]["epoch"],
            call["counters"]["batches_in_all"],
            _ORDER.index(call["hook"]),
            call["owner"],
        )

    own = by_rank[rank % len(by_rank)]
    calls = {key(call): call for calls in (own, *by_rank, own) for call in calls}
    return own if len(calls) == len(own) else sorted(calls.values(), key=lambda call: key(call)[:3])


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
