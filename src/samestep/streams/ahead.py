"""A lane knows the order of its blocks. So it asks a bucket for the next ones while it reads the present one."""

from collections.abc import Iterator, Sequence
from itertools import islice
from weakref import WeakSet

from samestep.streams import ranges
from samestep.streams.blocks import Block, Slice
from samestep.streams.formats import Chunk, Format, Place
from samestep.streams.ranges import Range, SlicedStretch, Stretch
from samestep.system import clients

_MOST_STRETCHES = 512  # that are asked for at a time

_lanes = WeakSet[object]()  # of this process


class ReadAhead:
    """Gives the chunks that `format` would. The first bytes of each block are on their way before it is opened."""

    def __init__(self, format: Format, blocks: list[Block]) -> None:
        self.format, self.blocks = format, blocks
        self.numbers = {block: number for number, block in enumerate(blocks)}
        self.coming: dict[int, list[Stretch]] = {}  # by the number of their block
        self.planned = 0  # the first block that has not been asked for
        _lanes.add(self)

    def chunks(self, block: Block, place: Place | None) -> Iterator[Chunk]:
        number = self.numbers.get(block, -1)
        if place is None and number >= 0:
            self._plan_from(number)
        return _chunks_through(
            self.coming.pop(number, []) or self._stretches(block), self.format, block, place
        )

    def _stretches(self, block: Block) -> list[Stretch]:
        file = self.format.files[block.file]
        return [] if file.is_local else [Stretch(file, *each) for each in self.format.stretches(block)]

    def _plan_from(self, number: int) -> None:
        """Many blocks at a time, so that neighbours can share a request."""
        self.coming = {later: each for later, each in self.coming.items() if later >= number}
        self.planned = max(self.planned, number)
        held = [size for stretches in self.coming.values() for size in _first_bytes(stretches)]
        size, count, wanted = sum(held), len(held), list[tuple[Stretch, int, int]]()
        most = ranges.AHEAD_BYTES / len(_lanes)
        if size > 0.75 * most or count > 0.75 * _MOST_STRETCHES:
            return
        while self.planned < min(len(self.blocks), number + _MOST_STRETCHES):
            if size >= most or count >= _MOST_STRETCHES:
                break
            stretches = self.coming[self.planned] = self._stretches(self.blocks[self.planned])
            sizes = _first_bytes(stretches)
            wanted += [(each, each.start, each.start + n) for each, n in zip(stretches, sizes, strict=True)]
            size, count, self.planned = size + sum(sizes), count + len(sizes), self.planned + 1
        _ask_for(wanted)


class SlicesAhead:
    """Gives the chunks that `format` would, of places that take turns. Those next in line are on their way."""

    def __init__(self, format: Format, blocks: list[Block]) -> None:
        self.format, self.blocks = format, blocks
        self.stretches: dict[tuple[int, int], SlicedStretch] = {}  # by a place's block and end
        self.until_planning = 0  # slices
        self.needed = 5 * format.chunk_bytes // 4  # for a slice, with what its reader buffers
        _lanes.add(self)

    def next_chunk(self, line: Sequence[Slice]) -> Chunk | None:
        """Of the first in line."""
        first = line[0]
        if self.until_planning <= 0 or (first.block, first.end) not in self.stretches:
            self._plan(line)
        self.until_planning -= 1
        stretch, block = self.stretches[first.block, first.end], self.blocks[first.block]
        chunk = next(_chunks_through([stretch], self.format, block, first.place), None)
        length = chunk.following[0] - stretch.start if chunk and chunk.following else 0
        if 1.15 * length > self.needed:  # as with a tar's headers, or large records
            self.needed, self.until_planning = min(ranges.MOST_BYTES, 5 * length // 4), 0
        return chunk

    def _plan(self, line: Sequence[Slice]) -> None:
        """A request takes several slices of a place, if those of all places fit in memory."""
        # Its places are both being read and to come, so it has the memory of both.
        most, needed = 2 * ranges.AHEAD_BYTES // len(_lanes), self.needed
        coming = list(islice(line, max(clients.AT_ONCE, most // needed)))
        known, self.stretches, wanted = self.stretches, {}, []
        for each in coming:
            block = self.blocks[each.block]
            file, [(start, stop)] = self.format.files[block.file], self.format.stretches(block)
            start = max(start, each.offset)
            if each.end >= 0:  # a reader's buffer reaches beyond it
                stop = min(stop, each.end + self.format.chunk_bytes // 8 + 2**13)
            stretch = known.get(key := (each.block, each.end)) or SlicedStretch(file, start, stop)
            self.stretches[key] = stretch
            if (missing := stretch.go_to(start)) < min(stop, start + needed):
                size = min(ranges.MOST_BYTES, max(needed, most // len(coming)))
                wanted.append((stretch, missing, min(stop, missing + size)))
        _ask_for(wanted)
        self.until_planning = len(coming) // 8


def is_remote(format: Format) -> bool:
    return not all(clients.client_of(each).is_local for each in {file.system for file in format.files})


def _chunks_through(
    stretches: list[Stretch], format: Format, block: Block, place: Place | None
) -> Iterator[Chunk]:
    """The format opens the block's file for its first chunk, and then finds these stretches in it."""
    file = format.files[block.file]
    chunks, file.expected = format.chunks(block, place), stretches
    try:
        chunk = next(chunks, None)
    finally:
        file.expected = []
    while chunk is not None:
        yield chunk
        chunk = next(chunks, None)


def _first_bytes(stretches: list[Stretch]) -> list[int]:
    """How much of each is fetched before their block is opened."""
    most = max(ranges.FEWEST_BYTES, ranges.MOST_BYTES // max(1, len(stretches)))
    return [min(most, each.stop - each.start) for each in stretches]


def _ask_for(wanted: Sequence[tuple[Stretch, int, int]]) -> None:
    """These bytes of each stretch. Those that touch share a request, and what is needed first goes first."""
    requests: list[tuple[int, int, list[Stretch]]] = []
    for stretch, first, last in sorted(wanted, key=lambda each: (id(each[0].file), each[1])):
        start, stop, sharing = requests[-1] if requests else (0, 0, [])
        touches = sharing and sharing[0].file is stretch.file and first <= stop
        if touches and last - start <= ranges.MOST_BYTES:
            requests[-1] = start, max(stop, last), [*sharing, stretch]
        else:
            requests.append((first, last, [stretch]))
    order = {stretch: number for number, (stretch, *_) in enumerate(wanted)}
    for start, stop, sharing in sorted(requests, key=lambda each: min(map(order.__getitem__, each[2]))):
        shared = Range(sharing[0].file, start, stop)
        for stretch in sharing:
            stretch.ranges.append(shared)
