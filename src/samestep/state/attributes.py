"""Saves the attributes that have changed since a fit began, such as a counter or a list of an epoch's losses.

A data set's are saved only if a hook has changed them. What changes while it loads is a cache.
"""

import copy
import inspect
import logging
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule, Trainer
from torch import nn
from torch.utils.data import Sampler
from torchmetrics import Metric

from samestep.resume import internals, structure
from samestep.resume.values import Decoder, NotPlain, encode, encoded_entries, size_of
from samestep.state.optimizers import is_optimizer, loading_in_place
from samestep.state.slots import Slot, Slots, is_dataset
from samestep.system.digests import SCALARS, digest, mark
from samestep.system.lightnings import PACKAGES, is_a

log = logging.getLogger(__name__)

Saved = dict[str, dict[str, Any]]  # by path: see `Attributes._entry`

_CONTAINERS = (list, dict, deque, set)
_SMALL = 10_000  # numbers


class Attributes:
    """Make it when the fit starts."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        # Once changed, always saved: a hook that runs again may change it back.
        self.changed: set[str] = set()
        self._lost: set[str] = set()  # those that cannot be saved, and have been warned of
        self._at_start = self._digests(Slots(trainer), lambda slot: True)
        self._objects: dict[str, Any] = {}
        self._once_started: dict[str, int] = {}

    def note_start(self) -> None:
        """Once the loaders are made and the start hooks have run. They do so in every start."""
        slots = Slots(self.trainer)
        self._objects = {path: slot.value for path, slot in slots.by_path.items()}
        self._once_started = self._digests(slots, lambda slot: isinstance(slot.value, _CONTAINERS))
        self._at_start |= self._digests(slots, lambda slot: slot.path.startswith(("train", "val")))

    def data_digests(self, slots: Slots) -> dict[str, int]:
        return self._digests(slots, lambda slot: slot.of_data)

    def note_hook(self, slots: Slots, before: dict[str, int], runs_again: bool) -> bool:
        """Call this after a hook, with the `data_digests` from before it. Returns whether it changed a data set.

        Large values wait for the next save, unless a resume `runs_again` this call and must undo what it does.
        """
        changed = {path for path, now in self.data_digests(slots).items() if now != before.get(path)}
        self.changed |= changed
        self._note_changes(slots, lambda slot: runs_again or not _is_large(slot))
        return bool(changed)

    def behaviours(self, slots: Slots) -> dict[str, Any]:
        """What no checkpoint can hold: each function, transform, data set and sampler, and other objects' types."""
        found: dict[str, Any] = {path: type(owner) for path, owner in slots.owners.items()}
        for path, slot in slots.by_path.items():
            value = slot.value
            if callable(value) or isinstance(value, Sampler) or (path in found and is_dataset(value)):
                found[path] = value
        return found

    def functions(self) -> dict[str, Any]:
        """The model's own, which a step could swap. Unlike `behaviours`, this needs no search."""
        model = self.trainer.lightning_module
        return {
            f"model.{name}": value
            for name, value in vars(model).items()
            if inspect.isfunction(value) or inspect.isbuiltin(value)
        }

    def note_changed(self, dataset: Any, names: list[str]) -> None:
        slots = Slots(self.trainer).by_path
        self.changed |= {path for path, slot in slots.items() if slot.owner is dataset and slot.key in names}

    def capture_small(self, slots: Slots) -> Saved:
        """Before a hook. Large values would make every call cost as much, and do not decide what a hook builds."""
        saved = self.capture(slots, lambda slot: not (slot.path in slots.stateful or _is_large(slot)))
        small = {path: each for path, each in saved.items() if size_of(each) < _SMALL}
        return {path: each for path, each in small.items() if each.get("same as", path) in small}

    def capture(self, slots: Slots, wanted: Callable[[Slot], bool] = lambda slot: True) -> Saved:
        """It shares the tensors."""
        saved = Saved()
        self._note_changes(slots, wanted)
        first_paths: dict[int, str] = {}
        start_paths = {id(value): path for path, value in self._objects.items() if type(value) not in SCALARS}
        for path, slot in slots.by_path.items():
            if path not in self.changed or not wanted(slot):
                continue
            try:
                if entry := self._entry(slot, slots, first_paths, start_paths):
                    saved[path] = entry
            except NotPlain:
                self._warn_of_loss(slot)
        for path in (self._objects.keys() | self.changed) - slots.by_path.keys():
            owner, _, name = path.rpartition(".")
            if owner in slots.owners and name.isidentifier() and not hasattr(slots.owners[owner], name):
                saved[path] = {"deleted": True}
        return saved

    def _entry(
        self, slot: Slot, slots: Slots, first_paths: dict[int, str], start_paths: dict[int, str]
    ) -> Any:
        value, in_place = slot.value, slot.value is self._objects.get(slot.path)
        if slot.path in slots.stateful:
            return {"state": encode(value.state_dict())}
        if id(value) in first_paths:
            return {"same as": first_paths[id(value)]}
        if slots.is_owner(value):
            # An object's attributes have entries of their own. This one says which object it is.
            if in_place or isinstance(value, nn.Module):
                return None
            if id(value) in start_paths:
                return {"was": start_paths[id(value)]}
        if isinstance(value, dict) and isinstance(next(iter(value), None), nn.Parameter):
            names = {each: name for name, each in structure.parameters(self.trainer).items()}
            if value.keys() <= names.keys():
                return {"by parameter": encode({names[key]: each for key, each in value.items()})}
        entry = {"value": encode(value), "in place": in_place}
        if isinstance(entry["value"], list):
            first_paths[id(value)] = slot.path
        if isinstance(slot.owner, Metric):
            entry["reduced by"] = internals.reduction_of(slot.owner, slot.key)
        return entry

    def _warn_of_loss(self, slot: Slot) -> None:
        """Only of a container that training fills. A single object may be a progress bar, or a hook may remake it."""
        is_lightnings = type(slot.owner).__module__.startswith(PACKAGES)
        if not isinstance(slot.value, _CONTAINERS) or is_lightnings or slot.path in self._lost:
            return
        if self.trainer.is_global_zero and _mark(slot, slot.value) != self._once_started.get(slot.path):
            self._lost.add(slot.path)
            log.warning(
                f"{slot.path} changes during training, and holds objects that a checkpoint cannot. A resume will "
                "start without those changes. Keep numbers, text, tensors and arrays in it."
            )

    def restore(self, saved: Saved) -> None:
        self.changed |= saved.keys()
        _restore(saved, self.trainer, self._objects, self.trainer.strategy.root_device)

    def scalars(self) -> dict[str, Any]:
        slots = Slots(self.trainer).by_path
        return {path: slot.value for path, slot in slots.items() if type(slot.value) in SCALARS}

    def put_back(self, scalars: dict[str, Any], saved: Saved) -> None:
        """Undo what a hook that ran again has set, and its first call had not."""
        for path, slot in Slots(self.trainer).by_path.items():
            is_unsaved = path in scalars and path not in saved and not slot.of_data
            if is_unsaved and type(slot.value) in SCALARS and not isinstance(slot.holder, tuple):
                slot.holder[slot.key] = scalars[path]

    def _note_changes(self, slots: Slots, wanted: Callable[[Slot], bool]) -> None:
        def may_be_state(slot: Slot) -> bool:
            return (
                slot.path not in self.changed and (not slot.of_data or slot.key == "weights") and wanted(slot)
            )

        for path, now in self._digests(slots, may_be_state).items():
            if now != self._at_start.get(path):
                self.changed.add(path)

    def _digests(self, slots: Slots, wanted: Callable[[Slot], bool]) -> dict[str, int]:
        def content(slot: Slot) -> Any:
            if slot.path in slots.stateful:
                return slot.value.state_dict()
            # The digest of a data set that is a dataclass would read all its caches.
            return (
                id(slot.value)
                if slot.path in slots.owners or isinstance(slot.value, nn.Module)
                else slot.value
            )

        return {path: _mark(slot, content(slot)) for path, slot in slots.by_path.items() if wanted(slot)}


def _is_large(slot: Slot) -> bool:
    if isinstance(value := slot.value, torch.Tensor):
        return not nn.parameter.is_lazy(value) and value.numel() >= _SMALL
    if isinstance(value, np.ndarray):
        return value.size >= _SMALL
    return isinstance(value, (*_CONTAINERS, tuple)) and len(value) >= _SMALL


def _mark(slot: Slot, content: Any) -> int:
    return mark(content, of_data=slot.of_data or is_a(slot.owner, "LightningDataModule"))


def _are_equal(one: Any, other: Any) -> bool:
    return digest(one, whole=True) == digest(other, whole=True)


def restore_model(model: LightningModule, saved: Saved) -> None:
    """Outside a fit. What it has no place for is left out."""
    if saved:
        _restore(
            saved, model, {path: slot.value for path, slot in Slots(model).by_path.items()}, model.device
        )


def _restore(saved: Saved, fit: Trainer | nn.Module, objects: dict[str, Any], device: torch.device) -> None:
    """`objects` are those that the attributes were at the start."""
    decoder, restored, slots = Decoder(device), dict[str, Any](), Slots(fit)
    for path, entry in saved.items():
        slot, (owner, _, name) = slots.by_path.get(path), path.rpartition(".")
        if name in internals.NOT_STATE:  # an earlier release may have saved it
            continue
        if "state" in entry:
            if path in slots.stateful:
                stateful = slots.stateful[path]
                with loading_in_place([stateful] if is_optimizer(type(stateful)) else []):
                    stateful.load_state_dict(decoder.decode(entry["state"]))
            continue
        if "deleted" in entry:
            if slot and isinstance(slot.holder, dict):
                slot.holder.pop(slot.key, None)
            continue
        if "was" in entry:
            value = objects.get(entry["was"], slot and slot.value)
        elif "same as" in entry:
            value = restored[entry["same as"]]
        elif "by parameter" in entry:
            value = slot.value if slot and isinstance(slot.value, dict) else {}
            parameters, by_name = structure.parameters(fit), decoder.decode(entry["by parameter"])
            value.clear()
            value.update({parameters[key]: each for key, each in by_name.items() if key in parameters})
        else:
            into = objects.get(path) if entry["in place"] else None
            if into is None and slot and isinstance(slot.value, defaultdict):
                into = copy.copy(slot.value)  # for its factory, which may be a lambda
                into.clear()
            value = decoder.decode(entry["value"], into)
            if isinstance(into, _CONTAINERS) and value is not into and _are_equal(value, into):
                value = into  # it lies within another attribute too, and was filled there
            restored[path] = value
        is_another = slot is None or slot.value is not value
        if slot and not isinstance(slot.holder, tuple):
            slot.holder[slot.key] = value
        elif name.isidentifier() and (holder := slots.owner_at(owner)) is not None:
            vars(holder)[name] = value  # it was made later, or has another path now
        if is_another and hasattr(value, "__dict__") and not isinstance(value, torch.Tensor | dict):
            slots = Slots(fit)  # the paths below this one now lead to that object


def dealt_anew(by_rank: list[Saved], rank: int) -> Saved:
    """One of the earlier ranks' attributes, for another number of ranks. Rank zero gets all that metrics hold."""
    of_metrics = {path: entry for saved in by_rank for path, entry in saved.items() if "reduced by" in entry}
    own = of_metrics | by_rank[rank % len(by_rank)]  # a rank may not have changed its metric yet
    for path, entry in own.items():
        values = [each[path]["value"] for each in by_rank if "value" in each.get(path, {})]
        if entry.get("reduced by") == "sum" and all(value[0] == "tensor" for value in values):
            total = torch.stack([value[1] for value in values]).sum(dim=0, dtype=values[0][1].dtype)
            own[path] = entry | {"value": ["tensor", total * (rank == 0), entry["value"][2]]}
        elif entry.get("reduced by") in ("max", "min"):
            extreme = getattr(torch, f"a{entry['reduced by']}")(
                torch.stack([value[1] for value in values]), 0
            )
            own[path] = entry | {"value": ["tensor", extreme, entry["value"][2]]}
        elif entry.get("reduced by") == "cat" and all(value[0] == "list" for value in values):
            own[path] = entry | {
                "value": ["list", [part for value in values for part in encoded_entries(value) if rank == 0]]
            }
    return own
