"""Saves the attributes that have changed since a fit began, such as a counter or a list of an epoch's losses.

A data set's are saved only if a hook has changed them. What changes while it loads is a cache.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import nn
from torch.utils.data import Sampler
from torchmetrics import Metric

from samestep.digests import digest
from samestep.resume import internals
from samestep.resume.slots import Slot, Slots, is_dataset
from samestep.resume.values import Decoder, NotPlain, encode

Saved = dict[str, dict[str, Any]]  # by path: the "value", and whether it is "in place", or its "state"


class Attributes:
    """Make it when the fit starts."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.changed: set[str] = (
            set()
        )  # once changed, always saved: a hook that runs again may change it back
        self._at_start = self._digests(Slots(trainer), lambda slot: True)
        self._objects: dict[str, Any] = {}

    def note_start(self) -> None:
        """Once the loaders are made and the start hooks have run. They do so in every start."""
        slots = Slots(self.trainer)
        self._objects = {path: slot.value for path, slot in slots.by_path.items()}
        self._at_start |= self._digests(slots, lambda slot: slot.path.startswith(("train", "val")))

    def watch_data(self) -> Callable[[], bool]:
        """Call this before a hook, and its result after. That returns whether the hook has changed a data set."""
        before = self._digests(Slots(self.trainer), lambda slot: slot.of_data)
        self._note_changes(Slots(self.trainer))

        def after() -> bool:
            slots = Slots(self.trainer)
            now = self._digests(slots, lambda slot: slot.of_data)
            changed = {path for path in now if now[path] != before.get(path)}
            self.changed |= changed
            self._note_changes(slots)
            return bool(changed)

        return after

    def behaviours(self) -> dict[str, Any]:
        """What no checkpoint can hold: each function, transform, data set and sampler, and other objects' types."""
        slots = Slots(self.trainer)
        found: dict[str, Any] = {path: type(owner) for path, owner in slots.owners.items()}
        for path, slot in slots.by_path.items():
            value = slot.value
            if callable(value) or isinstance(value, Sampler) or (path in found and is_dataset(value)):
                found[path] = value
        return found

    def capture(self, with_states: bool = True) -> Saved:
        """It shares the tensors. Without `with_states`, objects that have a `state_dict` are left out."""
        slots, saved = Slots(self.trainer), Saved()
        self._note_changes(slots)
        first_paths: dict[int, str] = {}
        for path, slot in slots.by_path.items():
            if path not in self.changed:
                continue
            with suppress(NotPlain):
                if path in slots.stateful:
                    if with_states:
                        saved[path] = {"state": encode(slot.value.state_dict())}
                elif id(slot.value) in first_paths:
                    saved[path] = {"same as": first_paths[id(slot.value)]}
                elif path not in slots.owners:
                    saved[path] = {
                        "value": encode(slot.value),
                        "in place": slot.value is self._objects.get(path),
                    }
                    if isinstance(saved[path]["value"], list):
                        first_paths[id(slot.value)] = path
                    if isinstance(slot.owner, Metric):
                        saved[path]["reduced by"] = internals.reduction_of(slot.owner, slot.key)
        return saved

    def restore(self, saved: Saved) -> None:
        slots, decoder = Slots(self.trainer), Decoder(self.trainer.strategy.root_device)
        restored: dict[str, Any] = {}
        self.changed |= saved.keys()
        for path, entry in saved.items():
            slot = slots.by_path.get(path)
            if "state" in entry:
                if path in slots.stateful:
                    slots.stateful[path].load_state_dict(decoder.decode(entry["state"]))
                continue
            if "same as" in entry:
                value = restored[entry["same as"]]
            else:
                into = self._objects.get(path) if entry["in place"] else None
                value = restored[path] = decoder.decode(entry["value"], into)
            owner, _, name = path.rpartition(".")
            if slot and not isinstance(slot.holder, tuple):
                slot.holder[slot.key] = value
            elif owner in slots.owners and name.isidentifier():  # it was made later
                vars(slots.owners[owner])[name] = value

    def _note_changes(self, slots: Slots) -> None:
        def may_be_state(slot: Slot) -> bool:
            return slot.path not in self.changed and (not slot.of_data or slot.key == "weights")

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

        return {path: digest(content(slot)) for path, slot in slots.by_path.items() if wanted(slot)}


def dealt_anew(by_rank: list[Saved], rank: int) -> Saved:
    """One of the earlier ranks' attributes, for another number of ranks. Rank zero gets all that metrics hold."""
    own = dict(by_rank[rank % len(by_rank)])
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
                "value": ["list", [part for value in values for part in value[1] if rank == 0]]
            }
    return own
