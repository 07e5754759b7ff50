"""An attribute's value as plain data, which a checkpoint can hold and load without running code, and back."""

import copy
import json
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from enum import Enum
from functools import reduce
from operator import itemgetter
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from samestep.errors import UserError
from samestep.system import dtensors
from samestep.system.digests import GENERATORS, SCALARS, generator_state, makes_records, set_generator_state

_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, dict, OrderedDict, Counter)}
_DEEPEST, _MOST_CELLS, _MOST_UNPACKED = 20, 100_000, 10_000


class NotPlain(Exception):
    """The value is, or holds, an object that only a pickle could save."""


def encode(value: Any, depth: int = 0) -> Any:
    """A scalar as it is, and anything else as a list that begins with its kind. Tensors are not copied."""
    if type(value) is bytes:  # torch's safe loader refuses an empty one
        return ["bytes", value.decode("latin-1")]
    if type(value) in SCALARS:
        return value
    if depth > _DEEPEST:
        raise NotPlain

    def each(entries: Any) -> Any:
        packed = _packed(list(entries)) if len(entries) > _MOST_UNPACKED else None
        return packed or [encode(entry, depth + 1) for entry in entries]

    kind: Any = type(value)
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):  # a parameter is the model's
        if dtensors.is_sharded(value):
            return encode(_unsharded(value))
        tensor = value.detach() if kind is Tensor else value.detach().clone().as_subclass(Tensor)
        return ["tensor", tensor, tensor.is_cpu]
    if kind is np.ndarray or isinstance(value, np.generic):
        array, tag = np.array(value, order="C"), "array" if kind is np.ndarray else "numpy scalar"
        if array.dtype.kind not in "biufcUSMm":
            raise NotPlain
        return [tag, torch.from_numpy(array.reshape(-1).view(np.uint8)), array.dtype.str, list(array.shape)]
    if isinstance(value, GENERATORS) and kind is not random.SystemRandom:
        return ["generator", kind.__name__, encode(generator_state(value)), str(getattr(value, "device", ""))]
    if isinstance(value, Enum):
        return ["member", kind.__module__, kind.__qualname__, value.name]
    if kind is datetime and value.tzinfo in (None, UTC):
        return ["datetime", value.isoformat()]
    if kind is timedelta:
        return ["timedelta", value.days, value.seconds, value.microseconds]
    if kind.__name__ == "DataFrame" and kind.__module__.startswith("pandas") and value.size <= _MOST_CELLS:
        if not all(isinstance(each, np.dtype) or each == "str" for each in value.dtypes):
            raise NotPlain  # the name of such a type does not tell all, as of categories and their order
        return ["frame", encode(value.to_dict("tight"), depth + 1), list(map(str, value.dtypes))]
    if isinstance(value, PurePath):
        return ["path", str(value)]
    if makes_records(kind) or (isinstance(value, tuple) and hasattr(value, "_fields")):
        if "<locals>" in kind.__qualname__ or not (isinstance(value, tuple) or hasattr(value, "__dict__")):
            raise NotPlain
        content = tuple(value) if isinstance(value, tuple) else dict(vars(value))
        return ["record", kind.__module__, kind.__qualname__, encode(content, depth + 1)]
    if kind is deque:
        return ["deque", each(value), value.maxlen]
    if isinstance(value, dict):
        made_by = getattr(value, "default_factory", None)
        factory = [made_by.__module__, made_by.__qualname__] if isinstance(made_by, type) else None
        return ["dict", each(value.keys()), each(value.values()), kind.__name__, factory]
    if isinstance(value, list | tuple | set | frozenset):
        return [next(name for name, base in _COLLECTIONS.items() if isinstance(value, base)), each(value)]
    raise NotPlain


def _packed(entries: list[Any]) -> dict[str, Any] | None:
    """Many scalars, or short tuples of them, in a few pieces. One by one, a million take seconds to save."""
    kinds = set(map(type, entries))
    if kinds in ({int}, {float}):
        with suppress(OverflowError):
            return {"numbers": encode(np.array(entries, np.int64 if int in kinds else np.float64))}
    if len(kinds) == 1 and isinstance(entries[0], np.integer | np.floating):
        return {"numpy scalars": encode(np.array(entries))}
    if kinds <= {type(None), bool, int, float, str}:
        with suppress(UnicodeError, ValueError):  # half a character, or a number of thousands of digits
            return {"json": encode(np.frombuffer(json.dumps(entries, ensure_ascii=False).encode(), np.uint8))}
    if kinds in ({tuple}, {list}) and len(lengths := set(map(len, entries))) == 1 and 0 < min(lengths) <= 16:
        columns = [_packed(list(map(itemgetter(at), entries))) for at in range(min(lengths))]
        return {"columns": columns, "of": type(entries[0]).__name__} if all(columns) else None
    return None


def encoded_entries(encoded_list: list[Any]) -> list[Any]:
    """One by one, also if they were packed."""
    if isinstance(entries := encoded_list[1], list):
        return entries
    return list(map(encode, Decoder(torch.device("cpu")).decode(encoded_list)))


def _unsharded(tensor: Any) -> Tensor:
    """One that all ranks have alike, such as a norm of the gradients."""
    if not all(placement.is_replicate() for placement in tensor.placements):
        raise UserError(
            f"An attribute holds a sharded tensor of the shape {list(tensor.shape)}, which a checkpoint of "
            "trainer.fsdp cannot keep. Make it a parameter that requires no gradient, or keep its full_tensor()."
        )
    return dtensors.local(tensor)


def is_plain(value: Any) -> bool:
    try:
        encode(value)
    except NotPlain:
        return False
    return True


def size_of(encoded: Any) -> int:
    """Roughly, in numbers."""
    if isinstance(encoded, list | dict):
        return sum(map(size_of, encoded.values() if isinstance(encoded, dict) else encoded))
    return encoded.numel() if isinstance(encoded, Tensor) else 1


class Decoder:
    """Undoes `encode`. Tensors that were on a GPU go to `device`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._filled: set[int] = set()  # a list such as `[zeros] * 3` holds one tensor for three values

    def decode(self, encoded: Any, into: Any = None) -> Any:
        """Where it can, this fills the object `into` and returns it, since others may refer to that."""
        if not isinstance(encoded, list):
            return encoded
        if id(into) in self._filled:
            into = None
        self._filled.add(id(into))
        match encoded:
            case ["tensor", tensor, on_cpu]:
                fits = isinstance(into, Tensor) and (into.shape, into.dtype) == (tensor.shape, tensor.dtype)
                if fits and into.layout == torch.strided and into.is_contiguous() and not into.is_inference():
                    into.detach().copy_(tensor)
                    return into
                return tensor.to("cpu" if on_cpu else self.device, copy=True)
            case ["array" | "numpy scalar" as tag, data, dtype, shape]:
                array = np.frombuffer(bytearray(data.numpy()), dtype).reshape(shape)
                if isinstance(into, np.ndarray) and (into.shape, into.dtype) == (array.shape, array.dtype):
                    into[...] = array
                    return into
                return array if tag == "array" else array[()]
            case ["generator", name, state, device]:
                return self._generator(name, self.decode(state), device, into)
            case ["bytes", text]:
                return text.encode("latin-1")
            case ["member", module, name, member]:
                members: Any = _class(module, name) or type(into)
                return members[member] if issubclass(members, Enum) else into
            case ["datetime", text]:
                return datetime.fromisoformat(text)
            case ["timedelta", *parts]:
                return timedelta(*parts)
            case ["frame", content, dtypes]:
                import pandas as pd

                frame = pd.DataFrame.from_dict(self.decode(content), orient="tight")
                return frame.astype(dict(zip(frame.columns, dtypes, strict=True)))
            case ["path", text]:
                return Path(text)
            case ["record", module, name, content]:
                into = into if type(into) is _class(module, name) else None
                return _record(module, name, self.decode(content, getattr(into, "__dict__", None)), into)
            case ["dict", keys, values, name, factory]:
                if not isinstance(into, dict):
                    into = defaultdict(_class(*factory)) if factory else _COLLECTIONS.get(name, dict)()
                keys = self._each(keys)
                entries = self._each(values, list(map(into.get, keys)))
                into.clear()
                for key, value in zip(keys, entries, strict=True):
                    into[key] = value
                return into
            case [name, values, *options]:
                entries = self._each(values, into if isinstance(into, list | tuple) else ())
                made = deque(entries, *options) if name == "deque" else _COLLECTIONS[name](entries)
                if type(into) is type(made) and isinstance(into, list | deque | set):
                    into.clear()
                    into.update(made) if isinstance(into, set) else into.extend(made)
                    return into
                return made
        raise ValueError(f"{encoded!r} is no encoded value.")

    def _each(self, entries: Any, into: Sequence[Any] = ()) -> list[Any]:
        match entries:
            case {"numbers": array}:
                return self.decode(array).tolist()
            case {"numpy scalars": array}:
                return list(self.decode(array))
            case {"json": array}:
                return json.loads(self.decode(array).tobytes())
            case {"columns": columns, "of": name}:
                return list(map(_COLLECTIONS[name], zip(*map(self._each, columns), strict=True)))
        return list(map(self.decode, entries, into if len(into) == len(entries) else [None] * len(entries)))

    def _generator(self, name: str, state: Any, device: str, into: Any) -> Any:
        if device:
            into = into or torch.Generator("cpu" if device == "cpu" else self.device)
        elif name == "Generator":
            into = into or np.random.Generator(getattr(np.random, _bit_generator(state))())
        else:
            into = into or (np.random.RandomState() if name == "RandomState" else random.Random())
        set_generator_state(into, state)
        return into


def _bit_generator(state: dict[str, Any]) -> str:
    name = state["bit_generator"]
    return name if name in ("MT19937", "PCG64DXSM", "Philox", "SFC64") else "PCG64"


def _class(module: str, name: str) -> Any:
    """A container or number of Python's, or a class whose objects can be records. Nothing is imported for it."""
    kind = reduce(lambda outer, part: getattr(outer, part, None), name.split("."), sys.modules.get(module))
    if not isinstance(kind, type):
        return None
    is_pythons = kind in (*_COLLECTIONS.values(), int, float, deque)
    return kind if is_pythons or issubclass(kind, tuple | Enum) or makes_records(kind) else None


def _record(module: str, name: str, content: Any, into: Any) -> Any:
    """A named tuple, a dataclass or a plain object. Its constructor is not run."""
    if (kind := _class(module, name)) is None:
        return content
    if issubclass(kind, tuple):
        return tuple.__new__(kind, content)
    if type(into) is kind:
        return into
    made: Any = OrderedDict.__new__(kind) if issubclass(kind, OrderedDict) else object.__new__(kind)
    vars(made).update(content)
    if isinstance(made, OrderedDict):  # as Hugging Face's outputs are
        for key, value in content.items():
            if value is not None:
                OrderedDict.__setitem__(made, key, value)
    return made


def copied(data: Any, memo: dict[Any, Tensor] | None = None) -> Any:
    """Plain data with a copy on the CPU of each tensor. Those that shared their memory share the copy."""
    copies = {} if memo is None else memo

    def copy_of(place: str, tensor: Tensor) -> Tensor:
        if (key := memory_key(tensor)) not in copies:
            copies[key] = tensor.detach().to("cpu", copy=True)
        return copies[key]

    return with_tensors(data, copy_of)


def memory_key(tensor: Tensor) -> Any:
    """It is the same for two tensors that are the same memory."""
    if tensor.layout != torch.strided or dtensors.is_sharded(tensor):
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def with_tensors(data: Any, change: Callable[[str, Any], Any], place: str = "") -> Any:
    """A copy of plain data with `change(place, tensor)` for each tensor. A place reads like "/state_dict/bias"."""
    if isinstance(data, Tensor):
        return change(place, data)
    if isinstance(data, dict):
        result = copy.copy(data)
        for name, entry in data.items():
            result[name] = with_tensors(entry, change, f"{place}/{name}")
        return result
    if type(data) in (list, tuple):
        return type(data)(with_tensors(each, change, f"{place}/{at}") for at, each in enumerate(data))
    return copy.copy(data) if isinstance(data, set | bytearray) else data


def holds_shards(data: Any) -> bool:
    found: list[bool] = []
    with_tensors(data, lambda _, tensor: found.append(dtensors.is_sharded(tensor)))
    return any(found)
