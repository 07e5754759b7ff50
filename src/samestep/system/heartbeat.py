"""A rank's signs of life, in memory that it shares with its watchdog. Writing them costs no system call."""

import ctypes
import math
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class Heartbeat(ctypes.Structure):
    _fields_ = (
        ("beats", ctypes.c_int64),  # batches that it has asked for
        ("is_watched", ctypes.c_bool),  # false at start-up and in other work that may take any time
        ("step", ctypes.c_int64),  # -1 until training begins
        ("is_saving", ctypes.c_bool),
        ("written", ctypes.c_int64),  # bytes of checkpoints
        ("signal", ctypes.c_int),  # the first stop signal that it has received
        ("deadline", ctypes.c_double),  # `max_time`, by `time.monotonic`
        ("folder", ctypes.c_char * 4096),  # the run's, once it is claimed
        ("token", ctypes.c_char * 64),  # of its lease
    )


def shared(memory: Heartbeat | None = None) -> Heartbeat:
    """A new one, which processes that are forked later can write to. Those that are spawned need a `RawValue`."""
    heartbeat = memory or Heartbeat.from_buffer(mmap.mmap(-1, ctypes.sizeof(Heartbeat)))
    heartbeat.step, heartbeat.deadline = -1, math.inf
    return heartbeat


own = shared()  # a watchdog replaces it


def beat() -> None:
    own.beats += 1
    own.is_watched = True


def rest() -> None:
    """What follows may take any time, as preparing data does. It is no stall, up to the next batch."""
    own.is_watched = False


def note_folder(folder: Path, token: str) -> None:
    own.token, own.folder = token.encode(), os.fsencode(folder.absolute())[:4095]


@contextmanager
def saving() -> Iterator[None]:
    earlier, own.is_saving = own.is_saving, True
    try:
        yield
    finally:
        own.is_saving = earlier
