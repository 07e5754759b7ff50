"""Blocks: the parts of files that can be read alone, and how they are dealt out."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

# What is held out is spread over ten times as much data, or over so many bytes or blocks if that is more.
SPREAD, SPREAD_BYTES, SPREAD_BLOCKS = 10, 2**26, 4096
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly between 0 and 1


class Block(NamedTuple):
    """A range of a text file's bytes or of a Parquet file's row groups. A compressed file or a tar is one block.

    Several lanes may share a block. Each then reads all of it, and `keeps` its share of the records.
    """

    file: int
    start: int
    stop: int
    size: int  # in bytes
    low: float = 0
    high: float = 1

    @property
    def is_whole(self) -> bool:
        return self.low == 0 and self.high == 1

    def keeps(self, number: int) -> bool:
        """Each block begins elsewhere in the sequence, or all their first records would go the same way."""
        return self.low <= (1 + number + (self.start + 1009 * self.file) % 100_003) * _GOLDEN % 1 < self.high


class Slice(NamedTuple):
    """Where a small chunk of a lane's block starts: at a byte and a record's number, or at twice -1 with the block."""

    block: int
    offset: int = -1
    record: int = -1
    end: int = -1  # the offset at which another row of slices has begun, if any

    @property
    def place(self) -> tuple[int, int] | None:
        return None if self.offset < 0 else (self.offset, self.record)


def share(blocks: Sequence[Block], start: float, stop: float, slack: float) -> list[Block]:
    """Lay the blocks end to end, and take those from `start` to `stop`, both between 0 and 1.

    A cut moves by up to `slack` to the end of a large block, which then need not be read twice.
    """
    ends = np.cumsum([0, *(block.size * (block.high - block.low) for block in blocks)], dtype=float)

    def cut(at: float) -> float:
        after = min(int(np.searchsorted(ends, at * ends[-1], "right")), len(blocks))
        nearest = min(ends[after - 1 : after + 1], key=lambda end: abs(end - at * ends[-1]))
        is_large = blocks[after - 1].size > 2 * slack * ends[-1]
        moves = is_large and abs(nearest - at * ends[-1]) <= slack * ends[-1]
        return float(nearest if moves else at * ends[-1])

    def within(index: int, point: float) -> float:
        block, (begin, end) = blocks[index], ends[index : index + 2].tolist()
        if not begin < point < end:
            return block.low if point <= begin else block.high
        return block.low + (block.high - block.low) * (point - begin) / (end - begin)

    if not blocks:
        return []
    first, last = cut(start), cut(stop)
    taken = np.flatnonzero((ends[1:] > first) & (ends[:-1] < last)).tolist()
    return [Block(*blocks[index][:4], within(index, first), within(index, last)) for index in taken]


def hold_out(
    blocks: Sequence[Block], part: float, fewest_blocks: int = SPREAD_BLOCKS
) -> tuple[list[Block], list[Block]]:
    """The rest, and this part of the records. Whole blocks could all be of one class, so it is spread over more."""
    total = sum(block.size for block in blocks) or 1
    spread = min(1, max(SPREAD * part, SPREAD_BYTES / total, fewest_blocks / max(1, len(blocks))))
    rest, taken = share(blocks, spread, 1, slack=0), []
    for block in share(blocks, 0, spread, slack=0):
        cut = block.low + (block.high - block.low) * part / spread
        taken.append(block._replace(high=cut))
        rest.append(block._replace(low=cut))
    return sorted(rest), sorted(taken)


def hold_out_a_stretch(
    blocks: Sequence[Block], part: float, length: Callable[[Block], int]
) -> tuple[list[Block], list[Block]]:
    """Likewise for running text, in which neighbours tell of each other. So only one file is cut, and in one place.

    `length` gives a block's bytes of text, which in a compressed file are not its size.
    """
    rest, taken, wanted = [], [], part * sum(block.size for block in blocks)
    for block in blocks:
        if 0 < wanted < block.size:
            cut, size = (
                block.start + max(1, round(length(block) * wanted / block.size)),
                max(1, round(wanted)),
            )
            taken.append(block._replace(stop=cut, size=size))
            rest += [block._replace(start=cut, size=max(1, block.size - size))] if cut < block.stop else []
        else:
            (taken if wanted > 0 else rest).append(block)
        wanted -= block.size
    return sorted(rest), sorted(taken)
