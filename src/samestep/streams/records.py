"""One lane's records. They are shuffled within windows, so a resume reads one window again and no buffer is saved."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import compress, repeat, starmap
from typing import Any

import numpy as np

from samestep.streams.ahead import ReadAhead, SlicesAhead, is_remote
from samestep.streams.blocks import Block, Slice
from samestep.streams.files import Damaged
from samestep.streams.formats import Chunk, Format, Place
from samestep.system.devices.seeding import Key, generator

BLOCKS_AT_ONCE = 8  # from which a shuffled window takes its chunks in turn
SLICES_AT_ONCE = 1024  # the same, of files that can be entered anywhere
# In a window. With five, nine in ten of a batch's rows come from a slice of their own.
FEWEST_SLICES, SLICES_PER_ROW = 128, 5
MOST_SEARCHED_BYTES = 2**31  # of a stream with few blocks, which is read once more to find where to enter

# Of a chunk: its block's index in the lane, and its place, or twice -1 at the start.
Source = tuple[int, int, int]
# A record's file, offset and number, the record before it is decoded, and its chunk. With a `Block` in each, Python's
# garbage collector would walk through a window again and again.
Entry = tuple[int, int, int, Any, Source]
Window = tuple[int, int, Any]  # see `Records`


class Records:
    """Yields the entries from number `place` of the window `window` on. Both then follow the latest entry.

    A window is its number, how many blocks had been opened at its start, and the place in each that was still open.
    With `window_bytes` of 0, nothing is shuffled.
    """

    def __init__(
        self,
        format: Format,
        blocks: list[Block],
        window_bytes: int,
        key: Key,
        window: Window | None,
        place: int,
    ) -> None:
        self.format, self.blocks, self.window_bytes, self.key = format, blocks, window_bytes, key
        self.window, self.place = window or (0, 0, ()), place
        self._chunks: dict[int, Iterator[Chunk]] = {}

    @cached_property
    def _reader(self) -> Format | ReadAhead:
        return ReadAhead(self.format, self.blocks) if is_remote(self.format) else self.format

    def __iter__(self) -> Iterator[Entry]:
        while self.window[1] < len(self.blocks) or self.window[2]:
            entries, following = self._read_window()
            if self.window_bytes:
                order = generator(*self.key, "window", self.window[0]).permutation(len(entries))
                entries = [entries[index] for index in order.tolist()]
            for place in range(self.place, len(entries)):
                self.place = place
                yield entries[place]
            del entries  # before the next window takes as much
            self.window, self.place = following, 0

    def _read_window(self) -> tuple[list[Entry], Window]:
        number, opened, places = self.window
        waiting, entries, size = deque(places), list[Entry](), 0
        while size <= self.window_bytes and (waiting or opened < len(self.blocks)):
            if len(waiting) < (BLOCKS_AT_ONCE if self.window_bytes else 1) and opened < len(self.blocks):
                index, place, opened = opened, None, opened + 1
            else:
                index, place = waiting.popleft()
            block = self.blocks[index]
            chunks = self._chunks.pop(index, None) or self._reader.chunks(block, place)
            try:
                chunk = next(chunks, None)
            except Damaged as damage:
                entries += self._entries(_source(index, place), damage)
                continue
            if chunk is None:
                continue
            entries += self._entries(_source(index, place), chunk)
            size += chunk.size
            if chunk.following:
                waiting.append((index, chunk.following))
                self._chunks[index] = chunks
        return entries, (number + 1, opened, tuple(waiting))

    def _entries(self, source: Source, chunk: Chunk | Damaged) -> list[Entry]:
        block = self.blocks[source[0]]
        if isinstance(chunk, Damaged):
            return [(block.file, max(0, source[1]), max(0, source[2]), chunk, source)]
        own = zip(
            repeat(block.file), chunk.offsets, chunk.numbers, chunk.records, repeat(source), strict=False
        )
        return list(own if block.is_whole else compress(own, map(block.keeps, chunk.numbers)))

    def again(self, wanted: Sequence[tuple[Source, int]]) -> list[Entry]:
        """Earlier entries, by their chunks and offsets. A compressed file is decompressed only once for them."""
        found, offsets = dict[tuple[Source, int], Entry](), {offset for _, offset in wanted}
        for index in sorted({source[0] for source, _ in wanted}):
            sources, block = (
                sorted({source for source, _ in wanted if source[0] == index}),
                self.blocks[index],
            )
            at = None
            for source in sources:
                if at is None or not self.format.files[block.file].compression:
                    at, chunks = source, self.format.chunks(block, Slice(*source).place)
                while (chunk := next(chunks)).following and at < source:
                    at = _source(index, chunk.following)
                found |= {
                    (source, each[1]): each for each in self._entries(source, chunk) if each[1] in offsets
                }
                at = _source(index, chunk.following)
        return [found[each] for each in wanted]


class SlicedRecords(Records):
    """A window takes a small chunk, a *slice*, from each of hundreds of places in turn. So sorted files mix well."""

    def slice_for(self, rows: int, all_blocks: list[Block]) -> None:
        """For batches of so many rows. Lanes that share a block must cut it alike, so it goes by all their blocks."""
        wanted = min(SLICES_AT_ONCE, max(FEWEST_SLICES, SLICES_PER_ROW * rows))
        is_searched = sum(block.size for block in all_blocks) <= MOST_SEARCHED_BYTES
        self._places = wanted if is_searched and 1.25 * len(all_blocks) < wanted else 0
        count = self._places or min(wanted, len(all_blocks))
        self.format = self.format.in_chunks_of(self.window_bytes // count, all_blocks[0])
        self._ahead = SlicesAhead(self.format, self.blocks) if is_remote(self.format) else None

    def _first_places(self) -> list[Slice]:
        """Each block's start and, spread evenly, some of its chunks. A record's number is known only by counting."""
        places, size = [], sum(block.size for block in self.blocks)
        reader = ReadAhead(self.format, self.blocks) if self._ahead else self.format.but(reads_data=False)
        for index, block in enumerate(self.blocks):
            starts = [None, *self.format.places(block, reader.chunks)]
            starts = starts[:: max(1, round(len(starts) * size / (block.size * self._places)))]
            ends = [place[0] for place in starts[1:] if place] + [-1]
            places += [Slice(*_source(index, place), end) for place, end in zip(starts, ends, strict=True)]
        return [places[index] for index in generator(*self.key, "places").permutation(len(places))]

    def _read_window(self) -> tuple[list[Entry], Window]:
        number, opened, packed = self.window
        line, entries, size = deque(starmap(Slice, unpack(packed or b"", 4))), list[Entry](), 0
        if number == 0 and self._places:
            line, opened = deque(self._first_places()), len(self.blocks)
        elif number == 0:
            self.format.check_start(self.blocks[0])
        while size <= self.window_bytes and (line or opened < len(self.blocks)):
            new = range(opened, min(len(self.blocks), opened + SLICES_AT_ONCE - len(line)))
            line.extend(map(Slice, new))
            opened, chunk, first = opened + len(new), self._next_chunk(line), line.popleft()
            if chunk is not None:
                entries += self._entries(first[:3], chunk)
            if isinstance(chunk, Chunk):
                size += chunk.size
                if chunk.following and chunk.following[0] != first.end:
                    line.append(Slice(first.block, *chunk.following, first.end))
        return entries, (number + 1, opened, pack(line))

    def _next_chunk(self, line: deque[Slice]) -> Chunk | Damaged | None:
        """No file stays open for the next, as each would hold a buffer."""
        try:
            if self._ahead:
                return self._ahead.next_chunk(line)
            return next(self.format.chunks(self.blocks[line[0].block], line[0].place), None)
        except Damaged as damage:
            return damage


def pack(rows: Sequence[Sequence[int]]) -> bytes:
    """Each batch's cursor goes to all ranks, where thousands of Python's numbers would take their time."""
    return np.array(rows, "<i8").tobytes()


def unpack(packed: bytes, width: int) -> list[list[int]]:
    return np.frombuffer(packed, "<i8").reshape(-1, width).tolist()


def _source(index: int, place: Place | None) -> Source:
    return index, *(place or (-1, -1))
