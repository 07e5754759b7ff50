"""The attributes that steps assign stay each virtual device's own from step to step, as a recurrent state must.

Between steps, the model has those of the rank's first device. What a hook then assigns holds for all.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np
from lightning_utilities.core.apply_func import apply_to_collection
from pytorch_lightning import LightningModule
from torch import Tensor, nn

from samestep.strategy import internals
from samestep.strategy.model_state import MISSING, Changes, ModelState, assign
from samestep.strategy.parts import SMALL, Key, Parts

_LIGHTNINGS_OWN = frozenset(vars(LightningModule()))


class OwnAttributes:
    def __init__(self) -> None:
        self.keys: set[Key] = set()  # those that any device's step has assigned
        self._later: dict[int, dict[Key, Any]] = {}  # by device, where it has not the first one's value
        self._left: dict[
            Key, tuple[dict[str, object], object, int]
        ] = {}  # each holder, its value, and that one's version
        self._watching = ExitStack()

    def of(self, device: int, parts: Parts) -> Changes:
        """What gives the model this device's. A tensor is copied, as the turn may have to be run again."""
        own = {key: value for key, value in self._later.get(device, {}).items() if key[0] in parts.owners}
        arrays = {key: each for key, each in own.items() if _fits(each, parts.arrays.get(key))}
        return Changes({key: _copied(each) for key, each in own.items() if key not in arrays}, arrays=arrays)

    def changed_by(self, changes: Changes, start: ModelState) -> dict[Key, object]:
        """The attributes that a turn has assigned, or has changed in place."""
        parts = start.parts
        tensors = changes.of_tensors(parts.attribute_of.__contains__)
        found = {parts.attribute_of[path]: each for path, each in (tensors.written | tensors.rebound).items()}
        return (
            found
            | changes.arrays
            | {key: value for key, value in changes.assigned.items() if is_own(key, parts)}
        )

    def keep(self, by_turn: dict[int, dict[Key, object]], start: ModelState) -> None:
        """At a step's end, while the model is as at its start. `by_turn` has the `changed_by` of each."""
        (_, of_first), *later = by_turn.items()
        self._later = {
            device: {key: _copied(start.at_start(key)) for key in of_first} | own for device, own in later
        }

    def leave_to_hooks(self, parts: Parts) -> None:
        """Once the model has the first device's."""
        keys = {key for own in self._later.values() for key in own if key[0] in parts.owners}
        values = {key: parts.holders[key[0]].get(key[1], MISSING) for key in keys}
        self._left = {key: (parts.holders[key[0]], value, _version(value)) for key, value in values.items()}
        if keys:
            paths = {id(parts.owners[path]): path for path, _ in keys}

            def note(layer: nn.Module, name: str, value: object) -> None:
                # Such as a reset to None, where the first device has None already.
                if (key := (paths.get(id(layer), ""), name)) in keys and not isinstance(
                    value, Tensor | tuple | list
                ):
                    self._share([key])

            self._watching.enter_context(internals.noting_assignments(note))

    def take_from_hooks(self) -> None:
        """Before a step, a checkpoint, or the fit's end."""
        self._watching.close()
        for key, (holder, value, version) in self._left.items():
            now = holder.get(key[1], MISSING)
            if _version(value) != version or not (now is value or _is_detached(now, value)):
                self._share([key])
            elif now is not value:
                for own in self._later.values():
                    own.update({key: _detached(own[key])} if key in own else {})
        self._left = {}

    def _share(self, keys: Iterable[Key]) -> None:
        for own in self._later.values():
            for key in keys:
                own.pop(key, None)

    def by_device(self, devices: range, parts: Parts) -> dict[int, dict[Key, object]]:
        """For a checkpoint."""
        self.take_from_hooks()
        self.leave_to_hooks(parts)
        keys = sorted(key for key in self.keys if key[0] in parts.owners)
        first = {key: parts.holders[key[0]].get(key[1], MISSING) for key in keys}
        later = {device: self._later.get(device, {}) for device in devices}
        return {device: {key: own.get(key, first[key]) for key in keys} for device, own in later.items()}

    def restore(self, by_turn: dict[int, dict[Key, object]], parts: Parts, has_its_first: bool) -> None:
        self.take_from_hooks()
        if not has_its_first:
            for (path, name), value in next(iter(by_turn.values())).items():
                assign(parts.holders.get(path, {}), name, value)
        self.keys.update(*by_turn.values())
        self._later = dict(list(by_turn.items())[1:])
        self.leave_to_hooks(parts)


def is_own(key: Key, parts: Parts) -> bool:
    """All else that a step assigns follows device 0: buffers, an optimiser's options, and `training`."""
    return key[0] in parts.owners and key[1] not in _LIGHTNINGS_OWN


def _fits(value: object, array: np.ndarray | None) -> bool:
    """Then it is written into that array, of which the model may have views."""
    if array is None or type(value) is not np.ndarray:
        return False
    return array.flags.writeable and (value.shape, value.dtype) == (array.shape, array.dtype)


def _copied(value: object) -> object:
    if type(value) is np.ndarray:
        return value.copy()
    return value.clone() if type(value) is Tensor else value


def _version(value: object) -> int:
    if type(value) is np.ndarray and value.nbytes <= SMALL:
        return hash(value.tobytes())
    return internals.version(value) if isinstance(value, Tensor) else 0


def _is_detached(now: object, before: object) -> bool:
    if isinstance(before, tuple | list) and isinstance(now, tuple | list):  # an LSTM's state is a pair
        return len(now) == len(before) > 0 and all(map(_is_detached, now, before))
    return isinstance(before, Tensor) and isinstance(now, Tensor) and internals.has_memory(now, before)


def _detached(value: object) -> object:
    return apply_to_collection(value, Tensor, Tensor.detach)
