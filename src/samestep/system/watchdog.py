"""Ends a job that makes no progress, or that does not stop when it is asked to.

A process that has forked ranks watches them (see `commands/launch/fork.py`). One that trains itself has a
thread for it.
Either counts only the time in which it has run itself, so a job that is suspended as a whole has not stalled.
"""

import logging
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from samestep.errors import Lost, Stopped
from samestep.system import heartbeat, signals, stacks
from samestep.system.files import fenced

log = logging.getLogger(__name__)

STOP_TIMEOUT, STALL_TIMEOUT = 60, 3600  # seconds, by default
GRACE = 5  # seconds in which the other ranks may end by themselves, after one has failed


class Watchdog:
    """For the ranks on this machine. `on_end(folder, message)` records in a run's folder why they were ended."""

    def __init__(
        self,
        stop_timeout: float | None = STOP_TIMEOUT,
        stall_timeout: float | None = None,
        on_end: Callable[[Path, str], None] = lambda folder, message: None,
        keys: tuple[str, str] = ("resume.stop_timeout", "run.stall_timeout"),  # for its messages
    ) -> None:
        self.stop_timeout, self.stall_timeout = stop_timeout or math.inf, stall_timeout or math.inf
        self.on_end, (self._stop_key, self._stall_key) = on_end, keys
        self.heartbeats: dict[int, heartbeat.Heartbeat] = {}  # by rank
        self.pids: dict[int, int] = {}  # of the ranks that are still at work
        self.signal = 0  # the first stop signal that any has received
        self.has_failed = False  # whether one has
        self.stall: Lost | None = None
        self._is_paused = False  # whether the last survey found a debugger
        self._quiet = self._ending = 0.0  # seconds without progress, and since the job was to end
        self._checked, self._beats, self._written = time.monotonic(), 0, 0

    @property
    def step(self) -> int:
        return max((each.step for each in self.heartbeats.values()), default=-1)

    @property
    def deadline(self) -> float:
        return min((each.deadline for each in self.heartbeats.values()), default=math.inf)

    def is_overdue(self, asking: stacks.Stacks) -> bool:
        """Call this many times a second. Once it is true, the ranks must be killed."""
        heartbeats = [self.heartbeats[rank] for rank in self.pids]
        passed, self._checked = min(time.monotonic() - self._checked, 1), time.monotonic()
        beats, written = self._progress()
        self._quiet = self._quiet + passed if (beats, written) == (self._beats, self._written) else 0
        is_saving_elsewhere = 0 not in self.heartbeats and all(each.is_saving for each in heartbeats)
        if written != self._written or (is_saving_elsewhere and not self.stall):
            self._ending = 0
        self._beats, self._written = beats, written

        self.stop(signals.requested() or max(each.signal for each in self.heartbeats.values()))
        if self._quiet > self.stall_timeout and not self.stall:
            self._look_into_stall(asking)
        if self.signal or self.has_failed or self.stall or self._checked > self.deadline:
            self._ending += passed
            self._send(signal.SIGCONT)  # a frozen rank can then save
        if self.has_failed and not any(each.is_saving for each in heartbeats):
            return self._ending > GRACE
        # Asking for the stacks takes a moment too.
        return self._ending > max(self.stop_timeout / 2, self.stop_timeout - 2) and self._give_up(asking)

    def stop(self, number: int) -> None:
        """Pass the first stop signal on to all ranks."""
        if number and not self.signal and not self.stall:
            self.signal = number
            if os.getpid() not in self.pids.values():
                self._send(signal.SIGTERM)  # not the same one: the terminal's Ctrl-C would reach them twice

    def record(self, ending: BaseException) -> None:
        """For the ranks, which may have been unable to."""
        for name, token in {(each.folder, each.token) for each in self.heartbeats.values() if each.folder}:
            with fenced(folder := Path(os.fsdecode(name)), token.decode()):
                _within_a_second(self.on_end, folder, "" if isinstance(ending, Stopped) else str(ending))

    def _progress(self) -> tuple[int, int]:
        heartbeats = [self.heartbeats[rank] for rank in self.pids]
        return sum(each.beats for each in heartbeats), sum(each.written for each in heartbeats)

    def _look_into_stall(self, asking: stacks.Stacks) -> None:
        survey, self._quiet = asking.survey(self.pids), 0
        is_resting = not any(self.heartbeats[rank].is_watched for rank in self.pids)
        was_paused, self._is_paused = self._is_paused, any(each.is_in_a_debugger for each in survey)
        if was_paused or self._is_paused:  # the debugger may have let go only a moment ago
            return
        if self._progress() != (
            self._beats,
            self._written,
        ):  # a survey takes time, and the ranks have gone on
            return
        if is_resting and not any(each.is_frozen for each in survey):
            return
        _say(stacks.described(survey))
        self.stall = Lost(
            f"No progress for {self.stall_timeout:g} s, {self._where()}. {stacks.blame(survey)} If this is only "
            f"slow, raise {self._stall_key}."
        )
        _say(f"{self.stall} Stopping.")
        self.stop_timeout = STOP_TIMEOUT if self.stop_timeout == math.inf else self.stop_timeout
        if os.getpid() in self.pids.values() and not signals.are_deferred():
            self._ending = math.inf  # it has nothing to save, and a signal would look like a pre-emption
        else:
            self._send(signal.SIGTERM)

    def _give_up(self, asking: stacks.Stacks) -> bool:
        if self.stall:
            return True
        survey = asking.survey(self.pids)
        if not self.signal and any(each.is_in_a_debugger for each in survey):
            self._ending = 0
            return False
        _say(
            f"{stacks.described(survey)}\nThe job has not stopped within {self._stop_key}="
            f"{self.stop_timeout:g} s, {self._where()}, and is ended now. {stacks.blame(survey)} The same command "
            "continues from the last checkpoint. If a step takes this long, raise that setting."
        )
        return True

    def ending(self) -> Lost | Stopped:
        """What an overdue job ends with."""
        return self.stall or Stopped(self.signal or signal.SIGTERM)

    def _where(self) -> str:
        return f"at step {self.step}" if self.step >= 0 else "before training"

    def _send(self, number: int) -> None:
        for pid in self.pids.values():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    @contextmanager
    def watching(self) -> Iterator[stacks.Stacks]:
        """Start the ranks within this block."""
        with closing(stacks.Stacks()) as asking, signals.before_exit(lambda: self.record(self.ending())):
            yield asking

    @contextmanager
    def watching_this_process(self, rank: int = 0) -> Iterator[None]:
        """A thread can end the process, but not while a call into C keeps Python's global lock."""
        done, earlier = threading.Event(), heartbeat.own
        heartbeat.own = self.heartbeats[rank] = heartbeat.shared()
        self.pids[rank] = os.getpid()

        def watch() -> None:
            while not done.wait(0.2):
                if self.is_overdue(asking):
                    self.record(ending := self.ending())
                    stacks.kill_descendants()  # Lightning's ranks, of which one may be frozen
                    os._exit(ending.exit_code)

        with self.watching() as asking, signals.noticed_even_if_blocked():
            (thread := threading.Thread(target=watch, daemon=True)).start()
            try:
                yield
            except (Stopped, SystemExit):
                if not self.stall:
                    raise
                self.record(self.stall)
                raise self.stall from None
            finally:
                done.set()
                thread.join()
                heartbeat.own = earlier


def _say(message: str) -> None:
    if message:
        _within_a_second(log.error, "%s", message)


def _within_a_second(function: Callable[..., None], *arguments: object) -> None:
    """The disk may be what hangs, or the output, as a pipe that nobody reads does."""
    (thread := threading.Thread(target=function, args=arguments, daemon=True)).start()
    thread.join(1)
