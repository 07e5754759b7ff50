"""Objects from `_target_` nodes, given by name whatever the run knows and their signatures ask for."""

import difflib
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from hydra.utils import get_object

from samestep.errors import UserError


class Unmet(UserError):
    """Neither the config nor the run has an argument that is needed."""


def target(key: str, node: Mapping[str, Any]) -> Callable[..., Any]:
    if not isinstance(node, Mapping) or "_target_" not in node:
        raise UserError(f"{key} needs a _target_ that names a class or function. It is {node!r}.")
    try:
        return get_object(node["_target_"])
    except (ImportError, ValueError) as error:
        reason = error.__cause__ or str(error).splitlines()[0]
        if not isinstance(reason, ImportError | AttributeError | str):
            raise  # the module was found, and has a bug
        raise UserError(f"{key}._target_={node['_target_']} cannot be imported: {reason}") from error


def wanted(key: str, node: Mapping[str, Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    """What the target takes of the offer: the arguments that it names and the config leaves out or null."""
    names = inspect.signature(target(key, node)).parameters
    return {name: value for name, value in offered.items() if name in names and node.get(name) is None}


def create(key: str, node: Mapping[str, Any], offered: Mapping[str, Any] | None = None) -> Any:
    """Like Hydra's `instantiate`, on plain values: nothing is interpolated, and a wrong key is named."""
    offered = offered or {}
    make = target(key, node)
    positional = _nested(key, node.get("_args_", []), offered)
    given = {
        name: _nested(f"{key}.{name}", value, offered) for name, value in node.items() if name not in _SPECIAL
    }
    if node.get("_partial_"):
        return partial(make, *positional, **given)
    given |= wanted(key, node, offered)
    parameters = list(inspect.signature(make).parameters.values())[len(positional) :]
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        for name in given.keys() - named.keys():
            options = difflib.get_close_matches(name, named) or [n for n in named if n not in offered]
            raise UserError(
                f"{key}.{name} is not an argument of {node['_target_']}. Try: {', '.join(options)}."
            )
    if missing := [name for name, p in named.items() if p.default is p.empty and name not in given]:
        raise Unmet(f"{node['_target_']} needs {', '.join(f'{key}.{name}' for name in missing)}.")
    return make(*positional, **given)


@contextmanager
def explaining(key: str, node: Mapping[str, Any]) -> Iterator[None]:
    """For a constructor, whose complaints are as a rule about the values in the config."""
    try:
        yield
    except UserError:
        raise
    except (TypeError, ValueError, ZeroDivisionError) as error:
        where = traceback.extract_tb(error.__traceback__)[-1]  # in case it is a bug after all
        raise UserError(f"{key} {dict(node)}: {error} ({where.filename}:{where.lineno})") from error


_SPECIAL = ("_target_", "_partial_", "_args_", "_convert_")


def _nested(key: str, value: Any, offered: Mapping[str, Any]) -> Any:
    if isinstance(value, list):
        return [_nested(f"{key}.{index}", entry, offered) for index, entry in enumerate(value)]
    if isinstance(value, Mapping) and "_target_" in value:
        return create(key, value, offered)
    if isinstance(value, Mapping):
        return {name: _nested(f"{key}.{name}", entry, offered) for name, entry in value.items()}
    return value
