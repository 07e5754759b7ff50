"""Whether data is being read, or a model built, for a run that began under other defaults and must keep them.

The settings `earlier_defaults` and `defaults_version` say so. A reader passes no such argument on to `Stream.split`, so
they are kept here.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

VERSION = 2
"""Of today's defaults. 0 stands for `earlier_defaults`. 2 has brought start tokens and a model's own loss terms."""

_VERSION = ContextVar("defaults_version", default=VERSION)


def apply() -> bool:
    return began_before(1)


def began_before(version: int) -> bool:
    return _VERSION.get() < version


@contextmanager
def applied(whether: bool, version: int = VERSION) -> Iterator[None]:
    before = _VERSION.set(0 if whether else version)
    try:
        yield
    finally:
        _VERSION.reset(before)
