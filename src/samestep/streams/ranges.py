"""A request to a bucket takes as long as megabytes do. So remote files are read in large ranges, and ahead."""

import os
from collections import deque
from contextlib import suppress
from functools import partial
from typing import Protocol
from weakref import WeakSet

from samestep.system.clients import Client, in_background

AHEAD_BYTES = 2**26  # of a process, for the stretches that it is reading. It has as much for blocks to come
FEWEST_BYTES, MOST_BYTES = 2**18, 2**22  # of a request, unless less is needed
_MOST_GUESSED = 16  # stretches of one file, such as its columns

_being_read = WeakSet["Stretch"]()


class Remote(Protocol):
    """A `File`."""

    size: int

    @property
    def client(self) -> Client: ...
    def read(self, start: int, stop: int) -> bytes: ...
    def read_once(self, start: int, stop: int) -> bytes: ...


class Range:
    """Some bytes of a file, which are on their way from the moment that it is made."""

    def __init__(self, file: Remote, start: int, stop: int) -> None:
        self.file, self.start, self.stop = file, start, stop
        self._data: bytes | None = None
        self._coming = None if file.client.may_draw else in_background(partial(_fetch, file, start, stop))
        self._process = os.getpid()

    def read(self, start: int, stop: int) -> memoryview:
        """Up to its own end at most."""
        if self._data is None and self._coming and self._process == os.getpid():  # a fork has no such thread
            with suppress(Exception):  # it counts only if it fails again, now that the bytes are needed
                self._data = self._coming.result()
        if self._data is None:
            self._data = self.file.read(self.start, self.stop)
        return memoryview(self._data)[start - self.start : stop - self.start]


def _fetch(file: Remote, start: int, stop: int) -> bytes:
    with file.client.free_slots:
        return file.read_once(start, stop)


class Stretch:
    """A part of a file that is read from front to back. Of one that `is_guessed`, nobody knows how much."""

    def __init__(self, file: Remote, start: int, stop: int, is_guessed: bool = False) -> None:
        self.file, self.start, self.stop, self.is_guessed = file, start, stop, is_guessed
        self.ranges = deque[Range]()  # from the reader's place on

    def holds(self, position: int) -> bool:
        """Whether that byte is here or on its way, or is the next after those."""
        return bool(self.ranges) and self.ranges[0].start <= position <= self.ranges[-1].stop

    def read(self, start: int, stop: int) -> memoryview:
        """At least one of these bytes."""
        _being_read.add(self)
        if not self.holds(start):
            self.ranges.clear()
        while self.ranges and self.ranges[0].stop <= start:
            self.ranges.popleft()
        ahead = AHEAD_BYTES // len(_being_read)
        if self.is_guessed:  # so at most half of it is fetched in vain
            ahead = min(ahead, start - self.start)
        step = min(MOST_BYTES, max(FEWEST_BYTES, ahead, stop - start))
        end = self.ranges[-1].stop if self.ranges else start
        while end < min(self.stop, max(stop, stop + ahead - step + 1)):
            self.ranges.append(Range(self.file, end, end := min(self.stop, end + step)))
        return self.ranges[0].read(start, stop)


class SlicedStretch(Stretch):
    """Is read a slice at a time, each by a new reader. So it keeps what a reader has read beyond its slice."""

    def read(self, start: int, stop: int) -> memoryview:
        for each in self.ranges:
            if each.start <= start < each.stop:
                return each.read(start, stop)
        self.ranges.append(Range(self.file, start, min(self.stop, max(stop, start + FEWEST_BYTES))))
        return self.ranges[-1].read(start, stop)

    def go_to(self, start: int) -> int:
        """Let go of all before it. Returns the first byte from there on that has not been asked for."""
        self.start, self.ranges = start, deque(each for each in self.ranges if each.stop > start)
        return max([start, *(each.stop for each in self.ranges)])


class Stretches:
    """Reads anywhere in a file, through the stretches that were `expected` and those that it has come upon."""

    def __init__(self, file: Remote, expected: list[Stretch]) -> None:
        self.file, self.expected = file, expected
        self.guessed = deque[Stretch](maxlen=_MOST_GUESSED)  # the one that was read last comes last

    def fill(self, buffer: memoryview, start: int) -> None:
        while buffer:
            data = self._at(start).read(start, start + len(buffer))
            buffer[: len(data)] = data
            buffer, start = buffer[len(data) :], start + len(data)

    def _at(self, position: int) -> Stretch:
        for stretch in self.expected:
            if stretch.start <= position < stretch.stop:
                return stretch
        for stretch in self.expected:  # its request may have been a neighbour's too
            if stretch.holds(position) and stretch.holds(position + 1):
                return stretch
        if holding := [each for each in self.guessed if each.holds(position)]:
            self.guessed.remove(stretch := max(holding, key=lambda each: each.start))
        else:
            stretch = Stretch(self.file, position, self.file.size, is_guessed=True)
        self.guessed.append(stretch)
        return stretch
