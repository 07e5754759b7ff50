"""Stop signals only set a flag. The ranks agree on it between steps, where a checkpoint is whole."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from samestep.errors import STOP_SIGNALS

_received: list[int] = []


def requested() -> int:
    """The first stop signal that this process received, or 0."""
    return _received[0] if _received else 0


def _note(number: int, frame: object) -> None:
    if number == signal.SIGINT and number in _received:
        os._exit(128 + number)
    _received.append(number)


@contextmanager
def deferred() -> Iterator[None]:
    """Within this block, a stop signal waits for `requested()`. A second Ctrl-C still exits at once."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) is _note:
        yield
        return
    _received.clear()
    before = {number: signal.signal(number, _note) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        _received.clear()
