"""Starts a job's ranks as fresh processes, passes stop signals on, and leaves no process behind.

The ranks are forked from a server that has imported Lightning and done nothing else. Four ranks, or the jobs of
a sweep, then pay for that import once.
"""

import logging
import multiprocessing
import os
import signal
import site
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NoReturn

from samestep.errors import STOP_SIGNALS, PeerFailed, RunError, Stopped, UserError
from samestep.run import cluster
from samestep.run.job import Job, Result

log = logging.getLogger(__name__)

GRACE = 5  # seconds in which the other ranks may wind up after one has failed
_context = multiprocessing.get_context("forkserver")


def launch(job: Job) -> Result:
    """Run the job to its end. Raises `Stopped` or `RunError` as its ranks did."""
    trainer = job.cfg["trainer"]
    if cluster.started_ranks():
        return join(job, device_count(trainer) if cluster.owns_node() else 1)
    if trainer["num_nodes"] > 1:
        raise UserError(f"trainer.num_nodes={trainer['num_nodes']} needs a launcher: use torchrun or srun.")
    count = device_count(trainer)
    with tempfile.TemporaryDirectory() as meeting:
        common = {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), "GROUP_RANK": "0"}
        common["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
        places = [{**common, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
        return _in_fresh_processes(places, "rank", "main", job, f"file://{meeting}/ranks")


def join(job: Job | UserError, count: int = 1) -> Result:
    """Start this process's share of the ranks under torchrun or srun."""
    return _in_fresh_processes(cluster.places(count), "meeting", "main", job)


def device_count(trainer: dict[str, Any]) -> int:
    if trainer["devices"] == 1:
        return 1
    return _in_fresh_processes([{}], "devices", "count", trainer)


def stop_now(number: int, frame: object) -> NoReturn:
    """The signal handler for the times when there is nothing to save."""
    raise Stopped(number)


def _call(module: str, function: str, *arguments: Any) -> Any:
    return getattr(import_module(f"samestep.run.{module}"), function)(*arguments)


def _in_fresh_processes(places: list[dict[str, str]], *call: Any) -> Any:
    """Make the call in one process per set of environment variables, and return the first one's answer."""
    _start_server()
    processes: list[Any] = []
    answers: dict[Any, int] = {}
    received: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise Stopped(number)
        received.append(number)
        for process in processes:
            process.terminate()  # not the same signal: a terminal's Ctrl-C would reach the ranks twice

    try:
        for place in places:
            ours, theirs = _context.Pipe(duplex=False)
            process = _context.Process(target=_child, args=(theirs, {**os.environ, **place}, *call))
            process.start()
            theirs.close()
            answers[ours] = len(processes)
            processes.append(process)
        with _handling(pass_on):
            answer = _await(processes, answers)
    except (Stopped, RunError) as error:
        if received and isinstance(error, _Crash):
            # SLURM may signal every process, wandb's service among them. It is a stop all the same.
            print(f"warning: While stopping: {error}", file=sys.stderr)
        if received and isinstance(error, Stopped | _Crash | _Killed):
            raise Stopped(received[0]) from None
        raise
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()
    if received:  # the job finished first, but whatever comes next must not start
        raise Stopped(received[0])
    return answer


def _await(processes: list[Any], pending: dict[Any, int]) -> Any:
    answers: dict[int, Any] = {}
    failures: list[BaseException] = []
    deadline = None
    while pending and (ready := wait(list(pending), deadline and max(0, deadline - time.monotonic()))):
        for pipe in ready:
            rank = pending.pop(pipe)
            try:
                answers[rank] = pipe.recv()  # type: ignore[union-attr,call-arg]
            except EOFError:
                # The others can only fail from this, or wait for it for ever.
                processes[rank].join()
                code = processes[rank].exitcode
                if -code in STOP_SIGNALS or code - 128 in STOP_SIGNALS:
                    raise Stopped(-code if code < 0 else code - 128) from None
                how = f"by {signal.Signals(-code).name}" if code < 0 else f"with exit code {code}"
                name = cluster.rank() * len(processes) + rank
                raise _Killed(f"Rank {name} was killed {how}. Run the same command to continue.") from None
            if isinstance(answers[rank], BaseException):
                failures.append(answers[rank])
                deadline = deadline or time.monotonic() + (
                    3600 if isinstance(failures[0], Stopped) else GRACE
                )
    if failures:
        # A rank that fails with a clear message makes the others crash on its closed connection.
        raise min(failures, key=lambda error: (isinstance(error, PeerFailed), isinstance(error, _Crash)))
    for process in processes:
        process.join(GRACE)
    return answers[0]


class _Killed(RunError):
    pass


class _Crash(RunError):
    """An exception that nobody expected, with its traceback as text."""


def _child(pipe: Connection, environment: dict[str, str], *call: Any) -> None:
    threading.Thread(target=_follow_parent, daemon=True).start()
    os.register_at_fork(after_in_child=pipe.close)  # or a loader worker would hide this process's death
    if environment.get("RANK") == "0":
        with suppress(OSError):  # multiprocessing has closed it, and breakpoint() needs it
            sys.stdin = os.fdopen(0, closefd=False)
    multiprocessing.set_start_method(None, force=True)  # a user's own Pool gets the platform's default
    os.environ.clear()
    os.environ.update(environment)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    answer: Any
    try:
        answer = _call(*call)
    except (RunError, Stopped) as error:
        answer = error
    except Exception:
        answer = _Crash(f"Rank {environment.get('RANK', 0)} failed.\n{traceback.format_exc().rstrip()}")
    sys.stdout.flush()
    pipe.send(answer)


def _follow_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


@contextmanager
def _handling(handler: Callable[[int, Any], None]) -> Iterator[None]:
    before = {number: signal.signal(number, handler) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)


def _start_server() -> None:
    # torch reads this when it is imported. Its C++ warnings are about DDP options that the run has chosen.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    _context.set_forkserver_preload(["samestep.run.preload"])
    # The server does not inherit sys.path, and must not find another installed samestep.
    home, others = str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if home not in others and home not in site.getsitepackages():
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [home, *others]))
    # Both helpers inherit blocked signals, so a stop sent to the whole process group leaves them standing.
    for start in (resource_tracker.ensure_running, forkserver.ensure_running):
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def end_server() -> None:
    """Left alone, multiprocessing's two helpers would outlive the command by seconds. It has no public way."""
    server: Any = forkserver._forkserver
    tracker: Any = resource_tracker._resource_tracker
    for helper, pid in ((server, server._forkserver_pid), (tracker, tracker._pid)):
        if pid:
            os.kill(pid, signal.SIGKILL)
            with suppress(OSError):
                helper._stop()
