"""Keeps two processes out of one folder, also where files cannot be locked, as on Lustre and some NFS.

A lease is a file that its holder touches every second. Another process may take it once the holder has died on
the same machine, or has left it untouched for `DURATION`. The holder may only have been paused, so `files.fenced`
then refuses its writes.

It asks only that a file can be created exclusively. filelock's leases need a kind of rename that NFS lacks.
"""

import logging
import os
import signal
import socket
import threading
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from samestep.system import files

log = logging.getLogger(__name__)

DURATION, HEARTBEAT = 30, 1  # seconds


class Taken(Exception):
    """A live process holds the lease."""


@dataclass(frozen=True)
class Lease:
    token: str  # for `files.fenced`, in the holder's other processes
    was_taken_over: bool  # from a process that may still be there


@contextmanager
def turn(path: Path, duration: float = DURATION) -> Iterator[None]:
    """`with turn(path):` waits until no other process is within such a block."""
    file = _LeaseFile(path.with_name(f"{path.name}.lease"), duration)
    while not file.take():
        time.sleep(0.05)
    with file.kept():
        yield


@contextmanager
def holding(folder: Path, patience: float = 3) -> Iterator[Lease]:
    """Raises `Taken` once `patience` seconds have passed and the holder is seen to be alive."""
    folder.mkdir(parents=True, exist_ok=True)
    file, deadline, has_warned = _LeaseFile(folder / ".lease", DURATION), time.monotonic() + patience, False
    while not file.take():
        if time.monotonic() >= deadline:
            if file.has_changed or (file.seen and file.seen.holders_state() == "stopped"):
                raise Taken
            if not has_warned:
                log.warning(
                    f"{folder} is held by a process that shows no sign of life. Waiting {DURATION} s."
                )
                has_warned = True
        time.sleep(0.05)
    with ExitStack() as cleanup:
        # Once it is lost, to train on would be in vain.
        cleanup.enter_context(file.kept(on_loss=lambda: os.kill(os.getpid(), signal.SIGTERM)))
        files.raise_fence(folder, token := uuid.uuid4().hex)
        cleanup.enter_context(files.fenced(folder, token))
        yield Lease(token, file.had_expired)


def is_held(folder: Path) -> bool:
    """For a listing, which cannot wait. It trusts the machines' clocks."""
    seen = _Seen.at(folder / ".lease")
    return seen is not None and time.time() - seen.touched < DURATION and seen.holders_state() != "dead"


@dataclass(frozen=True)
class _Seen:
    """A lease's file at one moment."""

    holder: bytes  # its machine, its process id and a random word. Empty if it died before it wrote them
    touched: float

    @classmethod
    def at(cls, path: Path) -> "_Seen | None":
        with suppress(FileNotFoundError), path.open("rb") as file:  # opening it makes NFS ask the server
            return cls(file.read(1000), os.fstat(file.fileno()).st_mtime)
        return None

    def holders_state(self) -> str | None:
        return state_of(self.holder.decode(errors="replace"))


def this_process() -> str:
    return f"{_this_machine()}\n{os.getpid()}\n"


def state_of(process: str) -> str | None:
    """Of `this_process()` of one on this machine: "dead", or psutil's status, which is "stopped" after Ctrl-Z."""
    import psutil

    lines = process.split("\n")
    if len(lines) < 3 or lines[0] != _this_machine() or not lines[1].isdecimal():
        return None
    try:
        return psutil.Process(int(lines[1])).status().replace("zombie", "dead")
    except psutil.NoSuchProcess:
        return "dead"


class _LeaseFile:
    def __init__(self, path: Path, duration: float) -> None:
        self.path, self.duration = path, duration
        self.own = f"{this_process()}{uuid.uuid4().hex}\n".encode()
        self.seen: _Seen | None = None
        self.seen_since = 0.0  # by this machine's clock, as the holder's may differ
        self.has_changed = self.had_expired = False

    def take(self) -> bool:
        """One attempt. Call it again and again, so that it can tell for how long the file has been untouched."""
        if self._create():
            return True
        if (seen := _Seen.at(self.path)) is None:
            return False
        if seen != self.seen:
            self.has_changed = self.seen is not None
            self.seen, self.seen_since = seen, time.monotonic()
        durations = int((time.monotonic() - self.seen_since) / self.duration)
        is_dead = seen.holders_state() == "dead"
        if (is_dead or durations) and self._remove(seen, attempt=max(1, durations)):
            self.had_expired = not is_dead
            return self.take()
        return False

    def _create(self) -> bool:
        try:
            with self.path.open("xb") as file:
                file.write(self.own)
        except FileExistsError:
            return False
        except OSError:  # on a full disk, an empty one would make the next process wait
            with suppress(OSError):
                if not self.path.stat().st_size:
                    self.path.unlink()
            raise
        return True

    def _remove(self, seen: _Seen, attempt: int) -> bool:
        """Only one of those who wait may, or the second would remove the lease that the first has just taken."""
        right = self.path.with_name(f"{self.path.name}.{zlib.crc32(repr(seen).encode()):x}.{attempt}")
        try:
            right.touch(exist_ok=False)
        except FileExistsError:  # if its maker has died too, the next attempt has another name
            return False
        try:
            if is_unchanged := _Seen.at(self.path) == seen:
                self.path.unlink(missing_ok=True)
            return is_unchanged
        finally:
            right.unlink()

    def _is_ours(self) -> bool:
        seen = _Seen.at(self.path)
        return seen is not None and seen.holder == self.own

    @contextmanager
    def kept(self, on_loss: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Touch it until the block ends, and then give it up."""

        def touch() -> None:
            while not done.wait(HEARTBEAT):
                with suppress(OSError):  # the file server may be away for a while
                    if not self._is_ours():
                        return on_loss()
                    os.utime(self.path)

        done, pid = threading.Event(), os.getpid()
        (thread := threading.Thread(target=touch, daemon=True)).start()
        try:
            yield
        finally:
            if os.getpid() == pid:  # and not a forked child
                done.set()
                thread.join()
                with suppress(OSError):
                    if self._is_ours():
                        self.path.unlink()


def _this_machine() -> str:
    """Containers may share a host name, but then each has process ids of its own."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()
