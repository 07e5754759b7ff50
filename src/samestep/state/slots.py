"""Finds the attributes of all that takes part in a fit: the model, its layers, callbacks, data sets and samplers."""

import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from functools import cache
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, cast

from pytorch_lightning import LightningDataModule, LightningModule, Trainer
from torch import nn
from torch.utils.data import Dataset, Sampler

from samestep.data.loader import Loader
from samestep.data.source import leaves
from samestep.resume import internals
from samestep.resume.values import is_plain
from samestep.state.optimizers import has_state_beside, is_optimizer
from samestep.system.digests import GENERATORS, SCALARS, holds_state, is_machinery
from samestep.system.hooks import Wrapped
from samestep.system.lightnings import acting_callbacks, is_a

_MOST_ENTRIES = 1000  # of a list or dict that is searched for objects
_DEEPEST = 6  # objects within objects
_THE_FITS_OWN = ("Trainer", "loggers.Logger", "core.optimizer.LightningOptimizer", "strategies.Strategy")


@dataclass
class Slot:
    """One attribute, or one entry of a list or dict that holds objects: `holder[key]`."""

    path: str  # such as "model.head.p"
    holder: Any
    key: Any
    owner: Any  # the object whose attribute it is or lies in
    of_data: bool  # whether that is a data set, or part of one

    @property
    def value(self) -> Any:
        return self.holder[self.key]


class Slots:
    """All of them as they are now. `owners` has each object whose attributes were searched, by its path."""

    def __init__(self, trainer: Trainer | nn.Module, everything: bool = False) -> None:
        """Of a fit, or of a model alone. With `everything`, libraries' objects are searched too."""
        self.by_path: dict[str, Slot] = {}
        self.owners: dict[str, Any] = {}
        self.stateful: dict[str, Any] = {}  # objects with a `state_dict` that Lightning knows nothing of
        self.everything, self._depth = everything, 0
        self._data: dict[str, object] = {}  # the loaders' parts, also those that were found by another path
        model = trainer if isinstance(trainer, nn.Module) else trainer.lightning_module
        roots = {f"model.{name}".rstrip("."): layer for name, layer in model.named_modules()}
        self._seen = set(map(id, roots.values()))
        if isinstance(trainer, nn.Module):
            for path, layer in roots.items():
                self._search(path, layer, of_data=False)
            return
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        roots |= by_name(acting_callbacks(trainer))
        roots |= by_name([each for each in trainer.loggers if holds_state(type(each))])  # such as a history
        if (datamodule := trainer.datamodule) and not is_machinery(datamodule.__class__):  # type: ignore[attr-defined]
            roots["datamodule"] = datamodule
        for number, optimizer in enumerate(trainer.optimizers):
            if holds_state(type(optimizer)):
                roots[f"optimizer {number}"] = optimizer
        self._seen.update(map(id, [*roots.values(), *trainer.callbacks, *trainer.optimizers, *schedulers]))  # type: ignore[attr-defined]
        for path, root in roots.items():
            self._search(path, root, of_data=False)
        for path, part, of_data in _data(trainer):
            self._data[path] = part
            if id(part) not in self._seen and hasattr(part, "__dict__"):
                self._search(path, part, of_data)

    def owner_at(self, path: str) -> object | None:
        """An object can have several paths, and a checkpoint may name it by another one than `owners` does."""
        if path in self.owners:
            return self.owners[path]
        found = self._follow(path)
        return found if self.is_owner(found) or self._is_searched(found) else None

    def _follow(self, path: str) -> object | None:
        if path in self.by_path:
            return self.by_path[path].value
        if path in self._data:
            return self._data[path]
        if match := re.fullmatch(r"(.+)\[(.+?)\]", path):
            container = self._follow(match[1])
            if not isinstance(container, dict | list | tuple):
                return None
            entries = container.items() if isinstance(container, dict) else enumerate(container)
            return next((entry for key, entry in entries if repr(key) == match[2]), None)
        outer, _, name = path.rpartition(".")
        owner = self.owner_at(outer) if outer else None
        return None if owner is None else vars(owner).get(name)

    def is_owner(self, value: Any) -> bool:
        return id(value) in self._seen and hasattr(value, "__dict__")

    def _search(self, path: str, owner: Any, of_data: bool) -> None:
        self._seen.add(id(owner))
        self._depth += 1
        self.owners[path] = owner
        attributes, left_out = vars(owner), _not_the_users(cast(Any, type(owner)))
        if is_optimizer(type(owner)) and has_state_beside(owner):
            left_out -= {"state"}
        for name in [
            name for name in attributes if name not in left_out and not name.startswith(internals.OF_FSDP)
        ]:
            self._visit(Slot(f"{path}.{name}", attributes, name, owner, of_data))
        if isinstance(owner, nn.Module):
            buffers, unsaved = internals.unsaved_buffers(owner)
            for name in unsaved:
                self._visit(Slot(f"{path}.{name}", buffers, name, owner, of_data))
        self._depth -= 1

    def _visit(self, slot: Slot) -> None:
        value = slot.value
        if type(value) in SCALARS:
            self.by_path[slot.path] = slot
            return
        if isinstance(value, Wrapped) or is_a(value, *_THE_FITS_OWN):
            return
        if type(value) in (list, tuple, dict) and self._holds_objects(value):
            if id(value) not in self._seen:
                self._seen.add(id(value))
                for key in value if isinstance(value, dict) else range(len(value)):
                    if isinstance(key, int | str):
                        self._visit(Slot(f"{slot.path}[{key!r}]", value, key, slot.owner, slot.of_data))
            return
        self.by_path[slot.path] = slot
        if id(value) in self._seen:
            return
        is_model = isinstance(value, nn.Module) and next(value.parameters(), None) is not None
        if _has_state(value) and (is_model or not slot.of_data):
            self._seen.add(id(value))
            self.stateful[slot.path] = value
        if isinstance(value, nn.Module):
            for name, layer in value.named_modules():
                self._search(f"{slot.path}.{name}".rstrip("."), layer, slot.of_data)
        elif _has_state(value) and not is_optimizer(
            type(value)
        ):  # whose `state_dict` lacks one that it wraps
            return
        elif self._depth < _DEEPEST and self._is_searched(value, slot.owner):
            self._search(slot.path, value, slot.of_data or is_dataset(value))

    def _holds_objects(self, container: Any) -> bool:
        entries = container.values() if isinstance(container, dict) else container
        return len(container) <= _MOST_ENTRIES and any(
            callable(entry) or _has_state(entry) or (self._is_searched(entry) and not is_plain(entry))
            for entry in entries
        )

    def _is_searched(self, value: Any, owner: Any = None) -> bool:
        """All that hold state are. So are a library's data sets, samplers, and the helpers of its own layers."""
        kind: type = type(value)
        if (
            not hasattr(value, "__dict__")
            or isinstance(value, (*_NOT_OBJECTS, *GENERATORS))
            or is_machinery(kind)
        ):
            return False
        if holds_state(kind) or isinstance(value, Dataset | Sampler | SimpleNamespace | Namespace):
            return True
        package = kind.__module__.partition(".")[0]
        if package == "torch" or package in sys.stdlib_module_names:
            return False
        return self.everything or package == type(owner).__module__.partition(".")[0]


_NOT_OBJECTS = (type, Enum, ModuleType, FunctionType, dict, list, tuple, int, str)


def is_dataset(value: Any) -> bool:
    indexed = hasattr(type(value), "__getitem__") and hasattr(type(value), "__len__")
    return isinstance(value, Dataset) or (indexed and not hasattr(type(value), "__iter__"))


def _has_state(value: Any) -> bool:
    kind = type(value)
    is_data = not isinstance(value, nn.Module) and (hasattr(kind, "__iter__") or is_dataset(value))
    return hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict") and not is_data


@cache
def _not_the_users(kind: type) -> frozenset[str]:
    """The attributes that torch and Lightning keep for themselves."""
    names = {base.__name__ for base in kind.__mro__}
    own: set[str] = set()
    for base in (nn.Module, LightningModule, LightningDataModule):
        if base.__name__ in names:
            own |= vars(base()).keys() | {"_hparams_initial"}
    if is_optimizer(kind):
        own |= {"param_groups", "defaults"}
    if "Optimizer" in names:
        own |= {"state", "step"}
    return frozenset(own - {"training", "_hparams"} | internals.NOT_STATE)


def by_name(callbacks: list[Any]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for callback in callbacks:
        name = type(callback).__name__
        alike = sum(type(other).__name__ == name for other in named.values())
        named[f"{name} {alike + 1}" if alike else name] = callback
    return named


def _data(trainer: Any) -> Iterator[tuple[str, Any, bool]]:
    for kind in ("train", "val"):
        for path, loader in leaves(getattr(trainer.loaders, kind)):
            for source in loader.combination.sources if isinstance(loader, Loader) else ():
                name = kind if source.name == "train" else f"{kind}{list(path)}[{source.name!r}]"
                # A loader that is read as it is has a state of its own, unless a resume reads its epochs again.
                has_state = source.in_place and (source.in_place.model is not None or kind == "val")
                yield f"{name}.dataset", source.dataset, not has_state
                yield f"{name}.collate_fn", source.collate, True
                yield f"{name}.sampler", source.sampler.foreign, False
