"""How a setting is declared: as a dataclass field, whose type is from `types.py` or, for a group, a dataclass."""

from collections.abc import Collection, Iterator
from dataclasses import MISSING, Field, field, fields, is_dataclass
from typing import Any, Literal, TypeVar

from samestep.errors import UserError
from samestep.system.nodes import Config
from samestep.system.types import checked

Group = TypeVar("Group")


def setting(*, identity: Literal["always", "never", "if changed"], default: Any = MISSING) -> Any:
    """Declare a setting. `identity` says whether it is in the hash that names a run's folder.

    - "never": it changes the result by rounding at most, so a run continues whatever its value. For a group, this
      holds for all of its fields, whatever they say.
    - "always": another value is another run. For a group, each of its fields decides.
    - "if changed": like "always", unless it has its `default`. Choose this for a new setting that changes the
      result, so that existing runs keep their folders.

    `default` is the value where the config lacks the key. Give every new setting one, for users' own configs.
    """
    return field(default=default, metadata={"identity": identity})


def parse(group: type[Group], values: Config, prefix: str = "", may_be_null: Collection[str] = ()) -> Group:
    """Check `values` against the dataclass `group`. Other keys are refused, unless it has `extra_keys = True`."""
    declared = {each.name: each for each in fields(group)}  # type: ignore[arg-type]
    for name in values:
        if name not in declared and not getattr(group, "extra_keys", False):
            raise UserError(f"{prefix}{name} is not a setting. Valid here are: {', '.join(declared)}.")
    parsed: Config = {}
    for name, each in declared.items():
        key = prefix + name
        if name not in values:
            if each.default is MISSING:
                raise UserError(
                    f"The config lacks {key}. Add it with +{key}=VALUE. If a file in your conf/ is from another "
                    "project and replaces samestep's of the same name, delete it."
                )
        elif values[name] is None and key in may_be_null:
            parsed[name] = None
        elif isinstance(each.type, type) and is_dataclass(each.type):
            parsed[name] = parse(each.type, checked(key, dict, values[name]), f"{key}.", may_be_null)
        else:
            parsed[name] = checked(key, each.type, values[name])
    return group(**parsed)


def declared_keys(group: Any, prefix: str = "") -> Iterator[tuple[str, Field[Any]]]:
    """Each setting and group within the dataclass `group`, with its dotted key."""
    for each in fields(group):
        yield prefix + each.name, each
        if is_dataclass(each.type):
            yield from declared_keys(each.type, f"{prefix}{each.name}.")
