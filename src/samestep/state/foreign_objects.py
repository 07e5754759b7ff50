"""What a hook or a `state_dict` puts in a checkpoint may be any object, and loading must never run code.

So whatever is data is saved as data. For any other object, such as a loss, the checkpoint has a note, and its state or
its plain attributes. A resume lets the same hooks fill a new checkpoint, and loads those into the object from there.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable
from copy import copy
from functools import cache, reduce
from operator import getitem
from typing import Any

import torch
from torch import nn

from samestep.errors import UserError
from samestep.resume.state import KEY, Checkpoint
from samestep.resume.values import Decoder, NotPlain, encode
from samestep.system.digests import SCALARS, holds_state

_VALUE, _OBJECT = "samestep value", "samestep object"
_LOADABLE = (torch.dtype, torch.device, torch.Size, bytearray)
_DICTS = (dict, OrderedDict, Counter)
_DEEPEST = 3  # objects within such an object

Place = tuple[Any, ...]  # the keys that lead to an entry


def as_data(value: Any) -> Any:
    """A checkpoint, or a part of one, that `weights_only=True` can load. It shares the tensors."""
    kind = type(value)
    if kind in SCALARS or kind in _LOADABLE or isinstance(value, torch.Tensor):
        return value
    if kind in (list, tuple):
        return kind(map(as_data, value))
    if kind in _DICTS and all(type(key) in SCALARS for key in value):
        return _mapped(value, lambda _, entry: as_data(entry))
    try:
        return {_VALUE: encode(value)}
    except NotPlain:
        if hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict"):
            return {_OBJECT: kind.__name__, "state": as_data(value.state_dict())}
        return {_OBJECT: kind.__name__, "attributes": _attributes_of(value)}


def _attributes_of(owner: object, depth: int = 0) -> dict[str, Any]:
    """Those that are data, encoded, and for any other a dict of its own."""
    found = {}
    if holds_state(type(owner)) and not isinstance(owner, nn.Module) and depth < _DEEPEST:
        for name, value in getattr(owner, "__dict__", {}).items():
            try:
                found[name] = encode(value)
            except NotPlain:
                found[name] = _attributes_of(value, depth + 1)
    return found


def _put_back(owner: object, attributes: dict[str, Any]) -> None:
    for name, saved in attributes.items():
        if not isinstance(saved, dict):
            vars(owner)[name] = Decoder(torch.device("cpu")).decode(saved, vars(owner).get(name))
        elif hasattr(inner := vars(owner).get(name), "__dict__"):
            _put_back(inner, saved)


def with_objects(
    checkpoint: Checkpoint, fill_anew: Callable[[], Checkpoint], or_fail: bool = True
) -> Checkpoint:
    """Undo `as_data`. `fill_anew` is called only if there is an object to take.

    Outside a fit, it has no callbacks' objects. Unless `or_fail`, the note on a missing one stays.
    """
    new = cache(fill_anew)

    def rebuilt(place: Place, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(rebuilt((*place, index), each) for index, each in enumerate(value))
        if type(value) not in _DICTS or place == (KEY,):
            return value
        if _VALUE in value:
            return Decoder(torch.device("cpu")).decode(value[_VALUE])
        if _OBJECT not in value:
            return _mapped(value, lambda key, entry: rebuilt((*place, key), entry))
        if type(made := _at(place, new())).__name__ != value[_OBJECT]:
            if not or_fail:
                return value
            raise UserError(
                f"The checkpoint's entry {'.'.join(map(str, place))} was a {value[_OBJECT]}, which only a pickle could "
                "hold, and a new model saves none there. Build it in the constructor or in setup."
            )
        if "state" in value:
            made.load_state_dict(rebuilt((*place, "state"), value["state"]))
        _put_back(made, value.get("attributes", {}))
        return made

    return rebuilt((), checkpoint)


def _mapped(entries: dict[Any, Any], change: Callable[[Any, Any], Any]) -> dict[Any, Any]:
    changed = copy(entries)  # a state dict has attributes too
    for key, entry in entries.items():
        changed[key] = change(key, entry)
    return changed


def _at(place: Place, entry: Any) -> Any:
    try:
        return reduce(getitem, place, entry)
    except (LookupError, TypeError):
        return None
