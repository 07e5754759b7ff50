"""A clock that runs fast while a test and all of its processes only wait.

Shorter timeouts would fail on a busy machine. By this clock, work takes as long as it really does.
"""

import ctypes
import math
import mmap
import os
import sys
import threading
import time
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait

import psutil

SPEED, TICK = 8, 0.025
real = time.monotonic


def _skipped(path):
    """The seconds that the clock is ahead, in memory that all processes share."""
    with open(path, "r+b") as file:
        return ctypes.c_double.from_buffer(mmap.mmap(file.fileno(), 0))


def follow(patch=setattr):
    """If the test has such a clock, it becomes this process's `time.monotonic`."""
    if path := os.environ.get("TEST_CLOCK"):
        skipped = _skipped(path)
        patch(time, "monotonic", lambda: real() + skipped.value)
        patch(Connection, "_poll", _poll)


def _poll(connection, timeout):
    """A rank waits for its loader workers in this. The system's own timeout would keep to real time."""
    end = time.monotonic() + (math.inf if timeout is None else timeout)
    while not (ready := wait([connection], min(end - time.monotonic(), 2 * TICK))) and time.monotonic() < end:
        pass
    return bool(ready)


def sleep(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(0.005)


@contextmanager
def skipping_waits(path, monkeypatch):
    path.write_bytes(bytes(8))
    monkeypatch.setenv("TEST_CLOCK", str(path))
    follow(monkeypatch.setattr)
    skipped, done = _skipped(path), threading.Event()

    def tick():
        idle_ticks, processes = 0, []
        while not done.wait(TICK):
            if idle_ticks == 1 or not processes:  # finding them takes longer than looking at them
                processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
            idle_ticks = 0 if any(map(_is_busy, processes)) else idle_ticks + 1
            if idle_ticks > 2:
                skipped.value += (SPEED - 1) * TICK
                idle_ticks = 1 if idle_ticks > 20 else idle_ticks

    (thread := threading.Thread(target=tick, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _is_busy(process):
    """Whether any thread but this one computes, waits for a core, or waits for the disk."""
    if sys.platform != "linux":  # nothing tells, so the clock keeps to real time
        return True
    with suppress(OSError):  # it has ended
        for thread in set(os.listdir(f"/proc/{process.pid}/task")) - {str(threading.get_native_id())}:
            with open(f"/proc/{process.pid}/task/{thread}/stat") as file:
                if file.read().rpartition(") ")[2][0] in "RD":
                    return True
    return False
