"""Loading one virtual device's part of a source's batch for a feed, in the rank's process or in a worker."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.utils.data import Dataset, get_worker_info

from samestep.data.fetch import BadRecord, BadSample, fetch
from samestep.data.source import Source
from samestep.errors import RunError
from samestep.streams.iterables import Iterable
from samestep.streams.lanes import Lane, Read, is_live
from samestep.streams.stream import is_plain_stream
from samestep.system.devices.rows import Rows
from samestep.system.devices.seeding import reseed


@dataclass
class Piece:
    """All but the data. It is small, and every rank gets it."""

    rows: int = 0
    cursor: Any = None  # from which its lane gives it again. None if the lane has ended
    checksum: int | None = None  # None if it need not be the same then
    indices: list[int] = field(default_factory=list)
    origins: list[tuple[str, int]] = field(default_factory=list)
    bad: list[BadSample] = field(default_factory=list)
    note: str = ""
    of_all: int | None = None  # see `Read`
    changes: dict[str, Any] | None = None  # likewise
    error: RunError | None = None  # a worker's exception would arrive with its traceback in the message


@dataclass
class IndexRequest:
    checksum: int  # of the plan
    epoch: int = 0
    rows: Rows | None = None  # None if the device has none
    indices: np.ndarray | None = None
    keys: np.ndarray | None = None


@dataclass
class LaneRequest:
    lane: Lane
    drop_last: bool
    start: tuple[Any, int | None] | None = None  # a piece's cursor and checksum, at which to open the lane


@dataclass
class Pieces(Dataset[Any]):
    source: Source
    replace: bool
    while_replaying: Callable[[], None] | None = None
    _lanes: dict[int, Iterator[Read]] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"while_replaying": None, "_lanes": {}}

    def __getitem__(self, request: IndexRequest | LaneRequest | None) -> tuple[Piece | None, Any]:
        if request is None:
            return None, None
        try:
            return self._indexed(request) if isinstance(request, IndexRequest) else self._streamed(request)
        except RunError as error:
            return Piece(error=error), None

    def _indexed(self, request: IndexRequest) -> tuple[Piece, Any]:
        if request.rows is None or request.indices is None:
            return Piece(checksum=request.checksum), None
        self.source.begin_batch(request.epoch)
        keys = request.indices if request.keys is None else request.keys
        loaded = fetch(self.source, keys, request.rows, self.replace)
        indices = (loaded.indices if request.keys is None else request.indices).tolist()
        return Piece(len(indices), None, request.checksum, indices, bad=loaded.bad), loaded.data

    def _streamed(self, request: LaneRequest) -> tuple[Piece, Any]:
        source, lane = self.source, request.lane
        if request.start:
            self._lanes[lane.number] = self._open(lane, *request.start)
        if (read := next(self._lanes[lane.number], None)) is None:
            return Piece(), None
        bad: list[BadSample] = [
            BadRecord(source.name, where, "", problem, -1) for where, problem in read.skipped
        ]
        if read.fatal:  # its step will stop the run. Under another `on_bad_sample`, it is another piece
            where, problem = read.fatal
            return Piece(1, read.cursor, bad=[*bad, BadRecord(source.name, where, "", problem)]), None
        if not read.samples or (request.drop_last and len(read.samples) < lane.size):
            if read.samples and read.changes is not None:  # the next pass goes on after the dropped batch
                last = next(self._lanes[lane.number])
                read.changes, read.note = last.changes, last.note
            return Piece(
                cursor=read.cursor if bad else None, bad=bad, note=read.note, changes=read.changes
            ), None
        reseed(lane.seed, lane.turn, "collate", lane.number, read.checksum or 0)
        checksum = None if is_live(source.dataset) else read.checksum
        piece = Piece(read.rows or len(read.samples), read.cursor, checksum, origins=read.origins, bad=bad)
        piece.note, piece.of_all, piece.changes = read.note, read.of_all, read.changes
        return piece, source.collate(read.samples)

    def _open(self, lane: Lane, cursor: Any, checksum: int | None) -> Iterator[Read]:
        if cursor is None:
            return iter(())
        if is_plain_stream(self.source.dataset):
            return self.source.dataset.read(lane, cursor)
        check = (get_worker_info() is None and self.while_replaying) or (lambda: None)
        if self.source.in_place:
            return self.source.in_place.read(lane, cursor, check)
        iterable = Iterable(self.source.dataset, self.source.init_worker, **self.source.first_start)
        return iterable.read(lane, cursor, checksum, check)
