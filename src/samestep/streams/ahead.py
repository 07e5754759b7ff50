"""A lane knows the order of its blocks. So it asks a bucket for the next ones while it reads the present one."""

import copy
from collections.abc import Iterator
from weakref import WeakSet

from samestep.streams import ranges
from samestep.streams.blocks import Block
from samestep.streams.formats import Chunk, Format, Place
from samestep.streams.ranges import Range, Stretch
from samestep.system.clients import client_of

_MOST_STRETCHES = 512  # that are asked for at a time

_lanes = WeakSet["ReadAhead"]()  # of this process


class ReadAhead:
    """Gives the chunks that `format` would. The first bytes of each block are on their way before it is opened."""

    def __init__(self, format: Format, blocks: list[Block]) -> None:
        self.format, self.blocks = copy.copy(format), blocks
        self.files, self.format.files = format.files, list(format.files)
        self.numbers = {block: number for number, block in enumerate(blocks)}
        self.coming: dict[int, list[Stretch]] = {}  # by the number of their block
        self.planned = 0  # the first block that has not been asked for
        _lanes.add(self)

    def chunks(self, block: Block, place: Place | None) -> Iterator[Chunk]:
        number, file = self.numbers.get(block, -1), copy.copy(self.files[block.file])
        if place is None and number >= 0:
            self._plan_from(number)
        file.expected = self.coming.pop(number, []) or self._stretches(block)
        chunks = self.format.chunks(block, place)
        self.format.files[block.file] = file  # which the format opens for its first chunk
        try:
            chunk = next(chunks, None)
        finally:
            self.format.files[block.file] = self.files[block.file]
        while chunk is not None:
            yield chunk
            chunk = next(chunks, None)

    def _stretches(self, block: Block) -> list[Stretch]:
        file = self.files[block.file]
        return [] if file.is_local else [Stretch(file, *each) for each in self.format.stretches(block)]

    def _plan_from(self, number: int) -> None:
        """Many blocks at a time, so that neighbours can share a request."""
        self.coming = {later: each for later, each in self.coming.items() if later >= number}
        self.planned = max(self.planned, number)
        held = [size for stretches in self.coming.values() for size in _first_bytes(stretches)]
        size, count, wanted = sum(held), len(held), list[tuple[Stretch, int]]()
        most = ranges.AHEAD_BYTES / len(_lanes)
        if size > 0.75 * most or count > 0.75 * _MOST_STRETCHES:
            return
        while self.planned < min(len(self.blocks), number + _MOST_STRETCHES):
            if size >= most or count >= _MOST_STRETCHES:
                break
            stretches = self.coming[self.planned] = self._stretches(self.blocks[self.planned])
            wanted += zip(stretches, sizes := _first_bytes(stretches), strict=True)
            size, count, self.planned = size + sum(sizes), count + len(sizes), self.planned + 1
        _ask_for(wanted)


def reading_ahead(format: Format, blocks: list[Block]) -> Format | ReadAhead:
    systems = {file.system for file in format.files}
    return format if all(client_of(each).is_local for each in systems) else ReadAhead(format, blocks)


def _first_bytes(stretches: list[Stretch]) -> list[int]:
    """How much of each is fetched before their block is opened."""
    most = max(ranges.FEWEST_BYTES, ranges.MOST_BYTES // max(1, len(stretches)))
    return [min(most, each.stop - each.start) for each in stretches]


def _ask_for(wanted: list[tuple[Stretch, int]]) -> None:
    """So many bytes of each stretch. Those that touch share a request, and what is needed first goes first."""
    requests: list[tuple[int, int, list[Stretch]]] = []
    for stretch, size in sorted(wanted, key=lambda each: (id(each[0].file), each[0].start)):
        start, stop, sharing = requests[-1] if requests else (0, 0, [])
        touches = sharing and sharing[0].file is stretch.file and stretch.start <= stop
        if touches and stretch.start + size - start <= ranges.MOST_BYTES:
            requests[-1] = start, max(stop, stretch.start + size), [*sharing, stretch]
        else:
            requests.append((stretch.start, stretch.start + size, [stretch]))
    order = {stretch: number for number, (stretch, _) in enumerate(wanted)}
    for start, stop, sharing in sorted(requests, key=lambda each: min(map(order.__getitem__, each[2]))):
        shared = Range(sharing[0].file, start, stop)
        for stretch in sharing:
            stretch.ranges.append(shared)
