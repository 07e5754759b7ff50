"""The signal protocol: how a request to stop becomes a checkpoint. Every signal handler is in this module.

A handler can run between any two lines, even within an optimiser step. So it never saves, and raises only
once all is saved (`raising_at`).

1. At start-up there is nothing to save, and a stop signal ends the process: `exit_at_once`, `die_at_once`.
2. From `Run.begin` on, it is only noted: `deferred`. Before each batch the ranks exchange what `requested`
   returns. If any has a signal, they all save a checkpoint and raise `Stopped` (see `trainer/fit_loop.py`).
3. A process that has forked ranks defers signals too, and sends its ranks SIGTERM (see `commands/launch/fork.py`).
   If they do not stop in time, `watchdog.py` ends them.
4. Loader workers must last until the checkpoint is written, so they start with the signals `blocked`.
5. SIGKILL cannot be handled. Ranks and workers notice that their parent is gone: `exit_with_parent`.

A second Ctrl-C always exits at once (`noticed_even_if_blocked`). The exit code is 128 + the signal's number.
"""

import ctypes
import logging
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from samestep.errors import Crash, PeerFailed, RunError, Stopped
from samestep.system import heartbeat

log = logging.getLogger(__name__)

STOP_SIGNALS = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2]  # the last is submitit's
if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as it is under nohup
    STOP_SIGNALS.append(signal.SIGHUP)

_received: list[int] = []
_first_came = math.inf  # by `time.monotonic`
_earlier_wakeups: list[int] = []
_before_exit: list[Callable[[], None]] = []


def _exit(number: int, frame: object = None) -> None:
    for function in _before_exit:
        function()
    os._exit(128 + number)


@contextmanager
def before_exit(function: Callable[[], None]) -> Iterator[None]:
    """Within this block, call `function` before a signal ends this process at once."""
    _before_exit.append(function)
    try:
        yield
    finally:
        _before_exit.remove(function)


def _note(number: int, frame: object) -> None:
    global _first_came
    if number == signal.SIGINT and number in _received:
        _exit(number)
    if not _received:
        _first_came = time.monotonic()
    _received.append(number)


def exit_at_once() -> None:
    """From now on, a stop signal ends the command's process. The system's default would not, in a container."""
    for number in STOP_SIGNALS:
        signal.signal(number, _exit)


def die_at_once() -> None:
    """The same for a forked rank. Only the system's default also ends one that is waiting in a collective."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    if _received:  # it came while this process was being forked
        _exit(_received[0])


@contextmanager
def noticed_even_if_blocked() -> Iterator[None]:
    """Python runs no handler while a call into C lasts, such as a wait for a GPU that hangs. A thread can act."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)

    def watch() -> None:
        interrupts = 0
        with open(reader, "rb", buffering=0) as numbers:
            while (number := numbers.read(1)[0]) != 0:
                handler = signal.getsignal(number)
                if handler is _note:
                    heartbeat.own.signal = heartbeat.own.signal or number
                    interrupts += number == signal.SIGINT
                if handler is _exit or interrupts > 1:
                    _exit(number)

    (thread := threading.Thread(target=watch, daemon=True)).start()
    _earlier_wakeups.append(signal.set_wakeup_fd(writer))  # Python writes each signal's number to it
    try:
        yield
    finally:
        signal.set_wakeup_fd(_earlier_wakeups.pop())
        os.write(writer, b"\0")
        thread.join()
        os.close(writer)


def _forget_the_parents() -> None:
    _before_exit.clear()
    if _earlier_wakeups:
        signal.set_wakeup_fd(-1)


os.register_at_fork(after_in_child=_forget_the_parents)


def are_deferred() -> bool:
    return signal.getsignal(signal.SIGTERM) is _note


def defer() -> dict[signal.Signals, Any]:
    """From now on, a stop signal is only noted. Returns the earlier handlers."""
    return {number: signal.signal(number, _note) for number in STOP_SIGNALS}


@contextmanager
def deferred() -> Iterator[None]:
    """Within this block, a stop signal is only noted. After one, the block ends with `Stopped`.

    That holds also if its work was finished by then, since whatever comes next must not start.
    """
    in_main_thread = threading.current_thread() is threading.main_thread()  # no other may set a handler
    earlier = defer() if in_main_thread and not are_deferred() else {}
    try:
        yield
        raise_if_requested()
    except Exception as error:
        # SLURM signals every process of a job, so a helper such as wandb's may die and cause a crash.
        if _received and (isinstance(error, Crash | PeerFailed) or not isinstance(error, RunError)):
            log.error("While stopping: %s", error, exc_info=not isinstance(error, RunError))
            raise Stopped(_received[0]) from error
        raise
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
        if earlier:
            _received.clear()


def deadline_in(seconds: float | None) -> float:
    return math.inf if seconds is None else time.monotonic() + seconds


def requested(deadline: float = math.inf) -> int:
    """The first stop signal that this process has noted, or 0. A passed `deadline` counts as SIGTERM."""
    if _received:
        return _received[0]
    return int(signal.SIGTERM) if time.monotonic() >= deadline else 0


def requested_since(deadline: float = math.inf) -> float:
    """When that signal came, or else the `deadline`."""
    return min(_first_came, deadline) if _received else deadline


@contextmanager
def raising_at(deadline: float, error: BaseException) -> Iterator[None]:
    """Break the block off at the `deadline`, wherever it is. Only the main thread can."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def break_off(number: int, frame: object) -> None:
        raise error

    earlier = signal.signal(signal.SIGALRM, break_off)
    signal.setitimer(signal.ITIMER_REAL, max(deadline - time.monotonic(), 0.001))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)


def raise_if_requested() -> None:
    """Stop here, without asking other ranks and without saving."""
    if number := requested():
        raise Stopped(number)


@contextmanager
def blocked() -> Iterator[None]:
    """Processes that are started within this block never receive a stop signal."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def exit_with_parent(parent_pid: int) -> None:
    """End this process soon after its parent has ended, however that happens."""
    if sys.platform == "linux":  # unlike the thread below, this also ends a process that is frozen
        set_parent_death_signal = 1  # from prctl.h
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
