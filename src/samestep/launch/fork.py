"""Runs a function in forked processes, watches them, and leaves none of them behind."""

import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from samestep import pulse, signals
from samestep.errors import Crash, Lost, PeerFailed, RunError, Stopped
from samestep.reporting import streams
from samestep.stacks import Stacks, answer_to
from samestep.watchdog import GRACE, Watchdog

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
    context, watchdog = multiprocessing.get_context(method or START_METHOD), watchdog or Watchdog()
    processes: dict[int, Any] = {}
    pipes: dict[int, Connection] = {}
    with signals.deferred(), watchdog.watching() as stacks:
        try:
            for environment in environments:
                rank = int(environment.get("RANK", os.environ.get("RANK", 0)))
                pipes[rank], theirs = context.Pipe(duplex=False)
                is_spawned = context.get_start_method() == "spawn"
                watchdog.pulses[rank] = pulse.shared(context.RawValue(pulse.Pulse) if is_spawned else None)
                arguments = (work, environment, theirs, watchdog.pulses[rank], stacks.writer, os.getpid())
                process: Any = context.Process(  # type: ignore[attr-defined]
                    target=_child, args=arguments
                )
                process.start()
                theirs.close()
                processes[rank], watchdog.pids[rank] = process, process.pid
            answers = _wait_for(processes, pipes, watchdog, stacks)
        finally:
            for process in processes.values():
                process.kill()
            for process in processes.values():
                process.join(GRACE)  # one that waits for a dead disk cannot even be killed
        if ending := _ending(answers, watchdog):
            watchdog.record(ending)
            raise ending
        return answers[min(answers)]


def _wait_for(
    processes: dict[int, Any], pipes: dict[int, Connection], watchdog: Watchdog, stacks: Stacks
) -> dict[int, Any]:
    """By rank, a result or an exception. The ranks that have given neither are left in `watchdog.pids`."""
    answers: dict[int, Any] = {}
    while watchdog.pids and not watchdog.is_overdue(stacks):
        ready = wait([pipes[rank] for rank in watchdog.pids], timeout=0.05)
        for rank in [rank for rank in watchdog.pids if pipes[rank] in ready]:
            del watchdog.pids[rank]
            try:
                answer = answers[rank] = pipes[rank].recv()
            except EOFError:
                answer = answers[rank] = _cause_of_death(processes[rank], rank)
            if isinstance(answer, Stopped):
                watchdog.stop(answer.exit_code - 128)
            watchdog.has_failed |= isinstance(answer, RunError)
    if not any(isinstance(answer, BaseException) for answer in answers.values()):
        for rank in answers:
            processes[rank].join(GRACE)
    return answers


def _ending(answers: dict[int, Any], watchdog: Watchdog) -> BaseException | None:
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


def _cause_of_death(process: Any, rank: int) -> BaseException:
    """For a process that ended without an answer."""
    process.join()
    code = process.exitcode
    number = -code if code < 0 else code - 128
    if number in signals.STOP_SIGNALS:  # it was starting up, or had saved. The others may be finishing
        return Stopped(number)
    how = f"by {signal.Signals(number).name}" if code < 0 else f"with exit code {code}"
    return Lost(f"Rank {rank} was killed {how}. Run the same command to continue.")


def _child(
    work: Callable[[], Any],
    environment: dict[str, str],
    pipe: Connection,
    own: pulse.Pulse,
    for_stacks: Connection,
    parent_pid: int,
) -> None:
    pulse.own = own
    answer_to(for_stacks)
    streams.forgive()
    signals.die_at_once()
    signals.exit_with_parent(parent_pid)
    os.environ.update(environment)
    os.register_at_fork(after_in_child=pipe.close)  # or a loader worker would hide this process's death
    multiprocessing.set_start_method(None, force=True)  # a user's own Pool gets the platform's default
    if os.environ.get("RANK") == "0":
        with suppress(OSError):  # multiprocessing has closed it, and breakpoint() needs it
            sys.stdin = os.fdopen(0, closefd=False)
    try:
        with signals.noticed_even_if_blocked():
            answer = work()
    except (RunError, Stopped) as error:
        answer = error
    except (Exception, SystemExit):
        answer = Crash(f"Rank {os.environ.get('RANK', 0)} failed.\n{traceback.format_exc().rstrip()}")
    sys.stdout.flush()
    pipe.send(answer)
