"""Hooks that are found by name: whether an object has one, a warning of misspelt ones, and swapping one."""

import difflib
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

log = logging.getLogger(__name__)


def overrides(instance: object, base: type, name: str) -> bool:
    """Whether `instance` has its own version of the hook that `base` declares. It need not inherit from it."""
    own = getattr(instance, name, None)
    return own is not None and getattr(own, "__func__", own) is not getattr(base, name)


def warn_of_near_misses(instance: object, base: type) -> None:
    """Warn of each name in the user's classes that is nearly that of a hook which they do not define."""
    unused = [name for name in vars(base) if not (name.startswith("_") or overrides(instance, base, name))]
    for cls in type(instance).__mro__:
        if "site-packages" not in (getattr(sys.modules.get(cls.__module__), "__file__", None) or ""):
            for name in vars(cls):
                if not (name.startswith("_") or hasattr(base, name)):
                    for hook in difflib.get_close_matches(name, unused, n=1, cutoff=0.8):
                        _warn_once(cls, name, hook)


@cache
def _warn_once(cls: type, name: str, hook: str) -> None:
    log.warning(
        f"samestep never uses {cls.__name__}.{name}. If you mean the hook `{hook}`, rename it. If not, "
        f"call it `_{name}` to silence this."
    )


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Within the block, this one object has `value` in place of its method or attribute `name`."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(before)


def mixed(mixin: type, base: type) -> type:
    return base if issubclass(base, mixin) else _mixed(mixin, base)  # type: ignore[arg-type]


@cache
def _mixed(mixin: type, base: type) -> type:
    """An object's class can be swapped only for one whose first base has the same layout, as `alike` has."""
    alike = type(base.__name__, (base,), {})
    return type(base.__name__, (alike, mixin, base), {"__module__": base.__module__})


@contextmanager
def mixed_in(owner: object, mixin: type) -> Iterator[None]:
    """Within the block, `owner` is of a subclass that has the methods of `mixin`."""
    own = owner.__class__
    owner.__class__ = mixed(mixin, own)
    try:
        yield
    finally:
        owner.__class__ = own


class Wrapped:
    """Stands in for a method. A copy or a pickle of its owner, as callbacks make of a model, has the plain method."""

    is_machinery = True

    def __init__(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        self.owner, self.name, self.around, self.method = owner, name, around, getattr(owner, name)
        self.__module__ = getattr(self.method, "__module__", "")
        self.__code__ = Wrapped.__call__.__code__  # by which Lightning tells that a hook is overridden

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.around(self.method, *args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        return getattr, (self.owner, self.name)


def wrapped(owner: Any, name: str, around: Callable[..., Any]) -> AbstractContextManager[None]:
    """Within the block, `owner.name(*args)` calls `around(the original method, *args)`."""
    return replaced(owner, name, Wrapped(owner, name, around))
