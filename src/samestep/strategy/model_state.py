"""What each device would have for itself under DDP: a model's state at the start of a step, and a turn's changes."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.strategy import internals
from samestep.strategy.parts import HAS_HOOKS, SMALL, Key, Parts, values_of

MISSING = Ellipsis  # in place of an attribute that is not there


@dataclass
class Changes:
    """Since the step's start. Tensors are named by their paths in `Parts`."""

    assigned: dict[Key, object] = field(default_factory=dict)
    written: dict[str, Tensor] = field(default_factory=dict)  # in place
    rebound: dict[str, Tensor] = field(default_factory=dict)  # by `tensor.data = ...`
    trainable: dict[str, bool] = field(default_factory=dict)  # `requires_grad`
    versions: dict[str, int] = field(
        default_factory=dict
    )  # by which autograd knows that a saved tensor is intact
    arrays: dict[Key, np.ndarray] = field(default_factory=dict)  # written in place

    def of_tensors(self, wanted: Callable[[str], bool]) -> "Changes":
        """Only the values of these."""
        written, rebound = (
            {path: value for path, value in each.items() if wanted(path)}
            for each in (self.written, self.rebound)
        )
        return Changes(written=written, rebound=rebound)

    def forget(self, unwanted: Callable[[str], bool]) -> None:
        for each in (self.written, self.rebound, self.versions):
            for path in list(filter(unwanted, each)):
                del each[path]


@dataclass(slots=True)
class _Watched:
    tensor: Tensor
    memory: Tensor  # its `data` at the start
    old: Tensor  # the values that this had
    version: int


class ModelState:
    """Making it costs no copy of a tensor until that is written to. `touched` has the paths of those that earlier
    steps wrote to. They are copied at once, and so keep their addresses, which a CUDA graph needs.
    """

    def __init__(self, parts: Parts, touched: set[str]) -> None:
        self.touched, self._trainable = touched, dict[str, bool]()
        self._note(parts)
        self._list()

    def _note(self, parts: Parts) -> None:
        self.parts = parts
        self._kept = {path: dict(holder) for path, holder in self.parts.holders.items()}
        self._arrays = {key: array.copy() for key, array in self.parts.arrays.items()}
        self._watched: dict[str, _Watched] = {}
        for path, tensor in self.parts.tensors.items():
            if not (
                path in self.touched or internals.can_copy_on_write(tensor) or self._prepare(path, tensor)
            ):
                continue
            memory = tensor.data
            old = memory.clone() if path in self.touched else internals.copy_on_write(memory)
            self._watched[path] = _Watched(tensor, memory, old, internals.version(tensor))

    def _list(self) -> None:
        """Once all is noted. A flat list of the attributes is quicker to compare than their dicts."""
        self._sizes, self._values = list(map(len, self._kept.values())), list(values_of(self._kept.values()))
        for path, each in self._watched.items():
            self._trainable.setdefault(path, each.tensor.requires_grad)

    def _prepare(self, path: str, tensor: Tensor) -> bool:
        """For one that cannot be copied on write. Returns whether it can be watched all the same."""
        if not internals.is_plain(
            tensor
        ):  # a subclass: buffers are copied in each step, and weights are too large
            if not isinstance(tensor, torch.nn.Parameter):
                self.touched.add(path)
            return path in self.touched
        if self.parts.is_table(path):
            return False
        tensor.data = tensor.data.clone()  # its memory was NumPy's, or a file's
        return True

    def at_start(self, key: Key) -> Any:
        return self._kept[key[0]].get(key[1], MISSING)

    def old_values(self, path: str) -> Tensor:
        return self._watched[path].old

    def changes(self) -> Changes:
        """So far. It shares the model's tensors."""
        found = Changes(assigned=self._assigned())
        for key, array in self.parts.arrays.items():
            if array.tobytes() != self._arrays[key].tobytes():
                found.arrays[key] = array.copy()
        for path, each in self._watched.items():
            is_trainable = each.tensor.requires_grad
            # By now the path may lead to a result that the step has assigned.
            if is_trainable != self._trainable[path] and each.tensor.is_leaf:
                found.trainable[path] = is_trainable
            if not internals.has_memory(each.tensor, each.memory):
                found.rebound[path] = each.tensor.data
            if path in self.touched or not internals.is_unwritten(each.memory):
                self.touched.add(path)
                found.written[path], found.versions[path] = each.memory, internals.version(each.tensor)
        # Comparing a tensor waits for the device, so a small one that was touched counts as changed.
        large = [path for path, memory in found.written.items() if memory.nbytes > SMALL]
        differing = [(self._watched[path].memory != self._watched[path].old).any() for path in large]
        for path, differs in zip(large, _as_booleans(differing), strict=True):
            if not differs:  # a kernel may have asked for its address only to read it
                del found.written[path]
        return found

    def _assigned(self) -> dict[Key, object]:
        holders = self.parts.holders
        is_as_long = list(map(len, holders.values())) == self._sizes
        if is_as_long and all(map(operator.is_, values_of(holders.values()), self._values)):
            return {}
        assigned = {}
        for path, live in holders.items():
            kept = self._kept[path]
            if len(live) != len(kept) or not all(map(operator.is_, live.values(), kept.values())):
                for name in {**kept, **live}:
                    if live.get(name, MISSING) is not kept.get(name, MISSING) and name != HAS_HOOKS:
                        assigned[path, name] = live.get(name, MISSING)
        return assigned

    def take(self, is_needed: Callable[[str], bool] = lambda path: True) -> Changes:
        """Put the model back as it was at the start. Returns what `put` needs to undo that, but of the tensors
        that were written to only those that are needed.
        """
        found = self.changes()
        undoing = Changes(
            {key: self.at_start(key) for key in found.assigned},
            {path: self._watched[path].old for path in found.written},
            {path: self._watched[path].memory for path in found.rebound},
            {path: self._trainable[path] for path in found.trainable},
            {path: self._watched[path].version for path in found.versions},
            {key: self._arrays[key] for key in found.arrays},
        )
        found.written = {path: memory.clone() for path, memory in found.written.items() if is_needed(path)}
        self.put(undoing)
        return found

    def put(self, changes: Changes) -> None:
        """Into a model that is as it was at the start."""
        for (path, name), value in changes.assigned.items():
            assign(self.parts.holders[path], name, value)
        for key, values in changes.arrays.items():
            self.parts.arrays[key][...] = values
        watched = self._watched
        self.touched.update(changes.written)
        internals.copy_all([watched[path].memory for path in changes.written], list(changes.written.values()))
        for path, memory in changes.rebound.items():
            watched[path].tensor.data = memory
        for path, requires_grad in changes.trainable.items():
            watched[path].tensor.requires_grad_(requires_grad)
        internals.set_versions([watched[path].tensor for path in changes.versions], changes.versions.values())

    @contextmanager
    def changing_the_start(self, follows: Callable[[str], bool], find: Callable[[], Parts]) -> Iterator[None]:
        """What the block changes holds for every turn, and so do the tensors that `follows` names, as they are now."""
        own = self.changes()
        own.forget(follows)
        starts = {key: self.at_start(key) for key in own.assigned}
        watched = {path: self._watched[path] for path in (*own.versions, *own.rebound)}
        arrays = {key: self._arrays[key] for key in own.arrays}
        self.close()
        yield
        self._note(find())
        self._watched |= watched
        self._arrays |= arrays
        for (path, name), value in starts.items():
            assign(self._kept[path], name, value)
        self._list()

    def close(self) -> None:
        """Otherwise the optimiser's step would copy every weight."""
        memories, self._watched = [each.memory for each in self._watched.values()], {}
        for memory in memories:
            internals.end_copy_on_write(memory)


def as_it_is(model: torch.nn.Module) -> Callable[[], Changes]:
    """A function that puts the model's buffers and attributes back as they are now."""
    parts = Parts(model, parameters=False)
    return ModelState(parts, touched=set(parts.tensors)).take


def assign(holder: dict[str, Any], name: str, value: object) -> None:
    if value is MISSING:
        holder.pop(name, None)
    else:
        holder[name] = value


def _as_booleans(flags: list[Tensor]) -> list[bool]:
    """With one wait for the device."""
    return torch.stack([each.to(flags[0].device) for each in flags]).tolist() if flags else []
