"""Calls a function in a child process, which sends back one answer and does not outlive its parent."""

import multiprocessing
import os
import signal
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Generic, TypeVar, cast

from samestep.errors import Stopped
from samestep.system import signals

T = TypeVar("T")


@dataclass
class Killed:
    how: str  # such as "by SIGKILL"


class Child(Generic[T]):
    """It starts at once. Its `pipe` can be read as soon as it has answered or died."""

    def __init__(self, work: Callable[[], T], method: str = "fork") -> None:
        context = multiprocessing.get_context(method)
        self.pipe, theirs = context.Pipe(duplex=False)
        self.process: BaseProcess = context.Process(  # type: ignore[attr-defined]
            target=_work_and_answer, args=(work, theirs, os.getpid())
        )
        self.process.start()
        self.pid = cast(int, self.process.pid)
        theirs.close()

    def answer(self) -> T | Stopped | Killed:
        """Wait for what `work` returns, or for the reason why the process has ended without that."""
        with self.pipe:
            try:
                return self.pipe.recv()
            except EOFError:
                self.process.join()
        code = self.process.exitcode or 0
        number = -code if code < 0 else code - 128
        if number in signals.STOP_SIGNALS:  # it was starting up, or had saved
            return Stopped(number)
        return Killed(f"by {signal.Signals(number).name}" if code < 0 else f"with exit code {code}")


def _work_and_answer(work: Callable[[], object], pipe: Connection, parent_pid: int) -> None:
    signals.exit_with_parent(parent_pid)
    os.register_at_fork(after_in_child=pipe.close)  # or this process's own children would hide its death
    pipe.send(work())
