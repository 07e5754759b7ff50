"""Runs a function in forked processes, watches them, and leaves none of them behind."""

import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import TypeVar, cast

from samestep.errors import Crash, Lost, PeerFailed, RunError, Stopped
from samestep.system import heartbeat, signals, terminal
from samestep.system.children import Child, Killed
from samestep.system.stacks import Stacks, answer_to
from samestep.system.watchdog import GRACE, Watchdog

T = TypeVar("T")

# On macOS, Lightning probes Metal, which can abort a forked process.
START_METHOD = "spawn" if sys.platform == "darwin" else "fork"


def run_forked(
    work: Callable[[], T],
    environments: list[dict[str, str]],
    watchdog: Watchdog | None = None,
    method: str = "",
) -> T:
    """Call `work` in one process for each set of environment variables, and return the first one's result."""
    method, watchdog = method or START_METHOD, watchdog or Watchdog()
    children: dict[int, Child[T | BaseException]] = {}
    with signals.deferred(), watchdog.watching() as stacks:
        try:
            for environment in environments:
                rank = int(environment.get("RANK", os.environ.get("RANK", 0)))
                own = heartbeat.shared(
                    multiprocessing.RawValue(heartbeat.Heartbeat) if method == "spawn" else None
                )
                children[rank] = Child(partial(_as_a_rank, work, environment, own, stacks.writer), method)
                watchdog.heartbeats[rank], watchdog.pids[rank] = own, children[rank].pid
            answers = _wait_for(children, watchdog, stacks)
        finally:
            for child in children.values():
                child.process.kill()
            for child in children.values():
                child.process.join(GRACE)  # one that waits for a dead disk cannot even be killed
        if ending := _ending(answers, watchdog):
            watchdog.record(ending)
            raise ending
        return cast(T, answers[min(answers)])


def _wait_for(
    children: dict[int, Child[T]], watchdog: Watchdog, stacks: Stacks
) -> dict[int, T | BaseException]:
    """By rank, a result or an exception. The ranks that have given neither are left in `watchdog.pids`."""
    answers: dict[int, T | BaseException] = {}
    while watchdog.pids and not watchdog.is_overdue(stacks):
        ready = wait([children[rank].pipe for rank in watchdog.pids], timeout=0.05)
        for rank in [rank for rank in watchdog.pids if children[rank].pipe in ready]:
            del watchdog.pids[rank]
            answer: T | BaseException | Killed = children[rank].answer()
            if isinstance(answer, Killed):
                answer = Lost(f"Rank {rank} was killed {answer.how}. Run the same command to continue.")
            answers[rank] = answer
            if isinstance(answer, Stopped):
                watchdog.stop(answer.exit_code - 128)
            watchdog.has_failed |= isinstance(answer, RunError)
    if not any(isinstance(answer, BaseException) for answer in answers.values()):
        for rank in answers:
            children[rank].process.join(GRACE)
    return answers


def _ending(answers: dict[int, T], watchdog: Watchdog) -> BaseException | None:
    """Of all the ranks' exceptions, the one that has caused the others."""
    failures = [answer for answer in answers.values() if isinstance(answer, BaseException)]
    if watchdog.stall or (watchdog.pids and not failures):
        return watchdog.ending()
    # A rank that fails with a clear message makes the others crash on its closed connection.
    ending = min(
        failures,
        key=lambda error: (
            isinstance(error, PeerFailed),
            isinstance(error, Crash),
            not isinstance(error, Lost),
            isinstance(error, Stopped),  # rank zero alone knows whether the stop was uploaded
        ),
        default=None,
    )
    # With the exit code of the first signal, and not of the SIGTERM that passed it on.
    return watchdog.ending() if isinstance(ending, Stopped) else ending


def _as_a_rank(
    work: Callable[[], T], environment: dict[str, str], own: heartbeat.Heartbeat, for_stacks: Connection
) -> T | BaseException:
    heartbeat.own = own
    answer_to(for_stacks)
    terminal.forgive()
    signals.die_at_once()
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)  # a user's own Pool gets the platform's default
    if os.environ.get("RANK") == "0":
        with suppress(OSError):  # multiprocessing has closed it, and breakpoint() needs it
            sys.stdin = os.fdopen(0, closefd=False)
    try:
        with signals.noticed_even_if_blocked():
            return work()
    except (RunError, Stopped) as error:
        return error
    except (Exception, SystemExit):
        return Crash(f"Rank {os.environ.get('RANK', 0)} failed.\n{traceback.format_exc().rstrip()}")
    finally:
        sys.stdout.flush()
