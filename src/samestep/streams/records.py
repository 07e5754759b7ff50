"""One lane's records. They are shuffled within windows, so a resume reads one window again and no buffer is saved."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any

from samestep.streams.ahead import reading_ahead
from samestep.streams.blocks import Block
from samestep.streams.files import Damaged
from samestep.streams.formats import Chunk, Format, Place
from samestep.system.devices.seeding import Key, generator

BLOCKS_AT_ONCE = 8  # from which a shuffled window takes its chunks in turn

# A record's block, offset and number, and the record before it is decoded.
Entry = tuple[Block, int, int, Any]
Window = tuple[int, int, Sequence[tuple[int, Place]]]  # see `Records`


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
        self._reader = reading_ahead(format, blocks)
        self._chunks: dict[int, Iterator[Chunk]] = {}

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
                offset, record_number = place or (0, 0)
                entries.append((block, offset, record_number, damage))
                continue
            if chunk is None:
                continue
            own = zip(repeat(block), chunk.offsets, chunk.numbers, chunk.records, strict=False)
            entries += own if block.is_whole else [entry for entry in own if block.keeps(entry[2])]
            size += chunk.size
            if chunk.following:
                waiting.append((index, chunk.following))
                self._chunks[index] = chunks
        return entries, (number + 1, opened, tuple(waiting))
