"""Whether data is being read for a run that began under other defaults, and so must be split as it was then.

The setting `earlier_defaults` says so. A reader passes no such argument on to `Stream.split`, so it is kept here.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_APPLY = ContextVar("earlier_defaults", default=False)


def apply() -> bool:
    return _APPLY.get()


@contextmanager
def applied(whether: bool) -> Iterator[None]:
    before = _APPLY.set(whether)
    try:
        yield
    finally:
        _APPLY.reset(before)
