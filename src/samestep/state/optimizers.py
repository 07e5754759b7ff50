"""Loading an optimiser's state in place. One that wraps another, as SAM and Lookahead do, shares its parts with it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


def is_optimizer(kind: type) -> bool:
    """A wrapper need not inherit from torch's."""
    return hasattr(kind, "step") and hasattr(kind, "zero_grad") and not hasattr(kind, "forward")


def with_wrapped(optimizers: Iterable[Any]) -> list[Any]:
    """These, and those that they hold at any depth."""
    found = list(optimizers)
    for optimizer in found:  # which grows
        for value in vars(optimizer).values():
            if (
                is_optimizer(type(value))
                and hasattr(value, "__dict__")
                and all(value is not each for each in found)
            ):
                found.append(value)
    return found


def has_state_beside(optimizer: Any) -> bool:
    """Whether it wraps another, and has a `state` of its own, which its `state_dict` may leave out or misname."""
    _, *wrapped = with_wrapped([optimizer])
    return bool(wrapped) and all(
        vars(optimizer).get("state") is not vars(each).get("state") for each in wrapped
    )


@contextmanager
def loading_in_place(optimizers: Iterable[Any]) -> Iterator[None]:
    """torch's `load_state_dict` makes a new `state` and new `param_groups`. Afterwards, the old ones hold those."""
    holders = [vars(each) for each in with_wrapped(optimizers)]
    before = [(dict(each), list(each.get("param_groups", ()))) for each in holders]
    yield
    for now, (old, groups) in zip(holders, before, strict=True):
        if isinstance(old.get("state"), dict):
            now["state"] = _filled(old["state"], now["state"])
        if groups and len(groups) == len(now["param_groups"]):
            old["param_groups"][:] = map(_filled, groups, list(now["param_groups"]))
            now["param_groups"] = old["param_groups"]


def _filled(old: dict[Any, Any], new: dict[Any, Any]) -> dict[Any, Any]:
    if old is not new:
        old.clear()
        old.update(new)
    return old
