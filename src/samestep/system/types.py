"""The types that a setting may have, and the check of a value against one.

They are `bool`, `int`, `float`, `str`, `Path`, `list`, `dict`, a `Literal`, the aliases below, and unions of these.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from samestep.errors import UserError
from samestep.system.urls import local_path


@dataclass(frozen=True)
class Rule:
    """The values that a type takes. `description` completes the sentence "It must be ..."."""

    description: str
    accepts: Callable[[Any], bool]
    convert: Callable[[Any], Any] = lambda value: value


def is_number(value: object) -> bool:
    return type(value) in (int, float)  # not `isinstance`, by which True is a number


def _is_text(value: object) -> bool:
    return isinstance(value, str | int | float)  # YAML reads the name 2024 as a number


def _path(value: object) -> Path | None:
    return None if value in (None, "") else local_path(value)


def _is_devices(value: object) -> bool:
    if isinstance(value, list):
        return all(type(index) is int and index >= 0 for index in value) and 0 < len(value) == len(set(value))
    return value in ("auto", -1) or (type(value) is int and value >= 1)


def _seconds(value: Any) -> float:
    """Of a number of seconds, or of Lightning's "DD:HH:MM:SS". Anything else gives 0."""
    if isinstance(value, str) and re.fullmatch(r"\d+(:\d+){3}", value):
        days, hours, minutes, seconds = map(int, value.split(":"))
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    return value if is_number(value) else 0


def _ranges(value: Any) -> tuple[range, ...]:
    """Of [first, last], or of a list of such pairs. Anything else gives none."""
    pairs = value if isinstance(value, list) and value and isinstance(value[0], list) else [value]
    for pair in pairs:
        if not (isinstance(pair, list) and list(map(type, pair)) == [int, int] and 0 <= pair[0] <= pair[1]):
            return ()
    return tuple(range(first, last + 1) for first, last in pairs)


Count = Annotated[int, Rule("a whole number from 1", lambda v: type(v) is int and v >= 1)]
Index = Annotated[int, Rule("a whole number from 0", lambda v: type(v) is int and v >= 0)]
Positive = Annotated[float, Rule("a number above 0", lambda v: is_number(v) and v > 0)]
NonNegative = Annotated[float, Rule("a number from 0", lambda v: is_number(v) and 0 <= v < math.inf)]
Share = Annotated[float, Rule("a number from 0 to 1", lambda v: is_number(v) and 0 <= v <= 1)]
Seconds = Annotated[float, Rule("DD:HH:MM:SS or a number of seconds", lambda v: _seconds(v) > 0, _seconds)]
Devices = Annotated[
    int | list[int] | str, Rule("a count, a list of GPUs such as [0,2], or auto", _is_devices)
]
StepRanges = Annotated[
    tuple[range, ...],
    Rule(
        "a first and a last step, as in [700,720], or a list of such pairs",
        lambda v: bool(_ranges(v)),
        _ranges,
    ),
]
MOST_VIRTUAL_DEVICES = 4096
VirtualCount = Annotated[
    int | None,
    Rule(
        f"a whole number from 1 to {MOST_VIRTUAL_DEVICES}, or null",
        # A stored run's command may say false: see resume/migrations.py.
        lambda v: v is None or v is False or (type(v) is int and 1 <= v <= MOST_VIRTUAL_DEVICES),
        lambda v: v or None,
    ),
]
MOST_WORKERS = 256
WorkerCount = Annotated[
    int, Rule(f"a whole number from 0 to {MOST_WORKERS}", lambda v: type(v) is int and 0 <= v <= MOST_WORKERS)
]
OptionalPath = Annotated[Path | None, Rule("a path, or null", lambda v: v is None or _is_text(v), _path)]

_PLAIN_TYPES: dict[object, Rule] = {
    Any: Rule("anything", lambda v: True),
    NoneType: Rule("null", lambda v: v is None),
    bool: Rule("true or false", lambda v: type(v) is bool),
    int: Rule("a whole number", lambda v: type(v) is int),
    float: Rule("a number", is_number),
    str: Rule("text", _is_text, str),
    Path: Rule("a path", _is_text, lambda v: _path(v) or Path()),
    list: Rule("a list, such as [a,b]", lambda v: isinstance(v, list)),
    dict: Rule("a group of settings", lambda v: isinstance(v, dict)),
}


def _rules(hint: object) -> list[Rule]:
    """A rule for each alternative of a type."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return [rule for alternative in arguments for rule in _rules(alternative)]
    if origin is Literal:
        return [Rule(" or ".join(map(str, arguments)), lambda value: value in arguments)]
    return [arguments[1] if origin is Annotated else _PLAIN_TYPES[origin or hint]]


def described(hint: object) -> str:
    """The values that a type takes, in words."""
    return ", or ".join(rule.description for rule in _rules(hint))


def checked(key: str, hint: object, value: object) -> Any:
    """`value` as the type `hint`, or a `UserError` that names `key`."""
    for rule in _rules(hint):
        if rule.accepts(value):
            return rule.convert(value)
    raise UserError(f"{key}={value!r} must be {described(hint)}.")
