"""Runs a function in forked processes, passes stop signals on to them, and leaves none of them behind."""

import math
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from samestep import signals
from samestep.errors import Crash, PeerFailed, RunError, Stopped
from samestep.launch import cluster

T = TypeVar("T")

GRACE = 5  # seconds in which the other ranks may end by themselves, after one has failed


def run_forked(work: Callable[[], T], environments: list[dict[str, str]]) -> T:
    """Call `work` in one process for each set of environment variables, and return the first one's result."""
    context, processes, pipes = multiprocessing.get_context("fork"), [], []
    with signals.deferred():
        try:
            for environment in environments:
                ours, theirs = context.Pipe(duplex=False)
                process = context.Process(target=_child, args=(work, environment, theirs, os.getpid()))
                process.start()
                theirs.close()
                processes.append(process)
                pipes.append(ours)
            return _wait_for(processes, pipes)
        except Stopped:
            signals.raise_if_requested()  # for the exit code of our signal, not of the SIGTERM that we sent
            raise
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()


def _wait_for(processes: list[Any], pipes: list[Any]) -> Any:
    answers: dict[int, Any] = {}  # by process: a result or an exception
    deadline, passed_on = math.inf, False
    while len(answers) < len(pipes) and time.monotonic() < deadline:
        if signals.requested() and not passed_on:
            passed_on = True
            for process in processes:
                process.terminate()  # not the same signal: the terminal's Ctrl-C would reach the ranks twice
        for pipe in wait([pipe for index, pipe in enumerate(pipes) if index not in answers], timeout=0.05):
            index = pipes.index(pipe)
            try:
                answers[index] = pipes[index].recv()
            except EOFError:
                raise _cause_of_death(processes, index) from None
            if isinstance(answers[index], BaseException) and deadline == math.inf:
                patience = 3600 if isinstance(answers[index], Stopped) else GRACE  # trackers may be uploading
                deadline = time.monotonic() + patience
    if failures := [answer for answer in answers.values() if isinstance(answer, BaseException)]:
        # A rank that fails with a clear message makes the others crash on its closed connection.
        raise min(failures, key=lambda error: (isinstance(error, PeerFailed), isinstance(error, Crash)))
    for process in processes:
        process.join(GRACE)
    return answers[0]


def _cause_of_death(processes: list[Any], index: int) -> BaseException:
    """For a process that ended without an answer."""
    processes[index].join()
    code = processes[index].exitcode
    number = -code if code < 0 else code - 128
    if number in signals.STOP_SIGNALS:  # it was starting up, or had saved. The others may be finishing
        for process in processes:
            process.terminate()
            process.join(GRACE)
        return Stopped(number)
    how = f"by {signal.Signals(number).name}" if code < 0 else f"with exit code {code}"
    rank = cluster.rank() * len(processes) + index
    return Crash(f"Rank {rank} was killed {how}. Run the same command to continue.")


def _child(work: Callable[[], Any], environment: dict[str, str], pipe: Connection, parent_pid: int) -> None:
    signals.die_at_once()
    signals.exit_with_parent(parent_pid)
    os.environ.update(environment)
    os.register_at_fork(after_in_child=pipe.close)  # or a loader worker would hide this process's death
    multiprocessing.set_start_method(None, force=True)  # a user's own Pool gets the platform's default
    if os.environ.get("RANK") == "0":
        with suppress(OSError):  # multiprocessing has closed it, and breakpoint() needs it
            sys.stdin = os.fdopen(0, closefd=False)
    try:
        answer = work()
    except (RunError, Stopped) as error:
        answer = error
    except Exception:
        answer = Crash(f"Rank {os.environ.get('RANK', 0)} failed.\n{traceback.format_exc().rstrip()}")
    sys.stdout.flush()
    pipe.send(answer)
