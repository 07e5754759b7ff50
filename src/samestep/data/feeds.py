"""Feeds: where any source is a stream, each source is read on its own, a round of pieces at a time.

No rank knows when another's lanes end. So the ranks tell each other what each round holds, and stay one ahead.
"""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, TypeVar

from torch.utils.data import IterableDataset

from samestep.data.combine import Pick
from samestep.data.pieces import IndexRequest, LaneRequest, Piece, Pieces
from samestep.data.source import Source, Unplanned
from samestep.data.step import edges_of, even_edges, rows_of
from samestep.data.workers import Loading
from samestep.errors import PeerFailed, UserError
from samestep.streams import copies
from samestep.streams.iterables import Iterable
from samestep.streams.lanes import LAP, Lane
from samestep.streams.stream import is_plain_stream
from samestep.system import heartbeat
from samestep.system.devices.seeding import Key
from samestep.system.devices.virtual import VirtualDevices

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass
class Round:
    """The next batch of one source."""

    number: int
    pieces: dict[int, Piece]  # by virtual device, from all ranks
    data: dict[int, Any] = field(default_factory=dict)  # of this rank's

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces.values())


class Feed:
    """All ranks call the same methods in the same order. If one of them cannot load, they all raise."""

    groups = 1  # of lanes, which take turns to fill a round

    def __init__(self, source: Source, key: Key, devices: VirtualDevices, loading: Loading) -> None:
        self.source, self.key, self.devices, self.loading = source, key, devices, loading
        self.pieces: Pieces = loading.dataset  # type: ignore[assignment]
        self.holders = list(range(devices.count))  # the virtual devices that get pieces
        self.reported: Exception | None = None  # the latest of which it has told the other ranks
        self._said: set[str] = set()
        self.changes: dict[int, dict[str, Any]] = {}  # by lane: what reading has changed in its data set
        self.as_earlier = False  # see `TrainingState.streams_as_earlier`
        self.must_repeat = False  # whether to make sure at first that a resume could read it again

    def open(self, epoch: int, position: dict[str, Any] | None = None, lap: int = 0) -> None:
        """At the start of a pass, or at an earlier `position`."""
        position = position or {"lap": lap, "round": 0, "samples": 0, "ahead": []}
        self.epoch, self.lap, self.samples = epoch, position["lap"], position["samples"]
        self.turn, self._next = epoch + LAP * self.lap, position["round"]
        self._ahead: deque[Round] = deque()
        if position["ahead"] is None:  # it had ended
            return
        saved = {lane: (cursor, checksum) for lane, cursor, checksum in position["ahead"]}
        lanes = {self._lane(group, device) for group in range(self.groups) for device in self.holders}
        if saved and saved.keys() != lanes:
            raise UserError(
                f"The run has read {self.source.name!r} in {len(saved)} lanes, and cannot go on with "
                f"{len(lanes)}. Run it on as many devices as before."
            )
        self._prepare()
        self._loaded = ((piece, data) for piece, data in self._load(saved) if piece is not None)
        for _ in range(self.groups):
            self._read_round()
        for each in self._ahead:
            for device, piece in each.pieces.items():
                _, checksum = saved.get(self._lane(each.number, device), (None, None))
                if checksum not in (None, piece.checksum) and piece.checksum is not None:
                    raise UserError(self._other_samples())
        if self.has_ended:
            bad = [bad for each in self._ahead for piece in each.pieces.values() for bad in piece.bad]
            problem = f"{self.source.name!r} has no batch. Check its files, filters and drop_last."
            raise UserError("\n".join([problem, *map(str, bad[:3])]))

    @property
    def has_ended(self) -> bool:
        return not any(each.rows for each in self._ahead)

    def position(self) -> dict[str, Any]:
        """Plain data, from which `open` goes on with what `take` would give next."""
        ahead = [
            [self._lane(each.number, device), piece.cursor, piece.checksum]
            for each in self._ahead
            for device, piece in each.pieces.items()
        ]
        place = {"lap": self.lap, "round": self._next - len(self._ahead), "samples": self.samples}
        kept = {"changes": dict(self.changes), "first_start": self.source.first_start}
        return place | kept | {"ahead": None if self.has_ended else ahead}

    def take(self) -> Round:
        """The next round that has rows. It also gets the bad records of any without rows around it."""
        passed: list[Round] = []
        while not (passed and passed[-1].rows):
            passed.append(self._ahead.popleft())
            self._read_round()
        taken = passed.pop()
        for each in [*passed, *(self._ahead if self.has_ended else ())]:
            taken.pieces[0].bad += [bad for piece in each.pieces.values() for bad in piece.bad]
        self.samples += taken.rows
        return taken

    def _lane(self, round: int, device: int) -> int:
        return round % self.groups * len(self.holders) + self.holders.index(device)

    @property
    def _own(self) -> list[int]:
        return [device for device in self.devices.own if device in self.holders]

    def _read_round(self) -> None:
        data = {}

        def own_pieces() -> dict[int, Piece]:
            pieces = {}
            for device in self._own:
                pieces[device], data[device] = next(self._loaded)
                if error := pieces[device].error:
                    raise error
            return pieces

        pieces = {device: piece for own in self._from_all(own_pieces) for device, piece in own.items()}
        pieces = dict(sorted(pieces.items()))
        self._check(pieces)
        for device, piece in pieces.items():
            self._say(piece.note)
            if piece.changes is not None:
                self.changes[self._lane(self._next, device)] = piece.changes
        self._ahead.append(Round(self._next, pieces, data))
        self._next += 1

    def _from_all(self, work: Callable[[], T]) -> list[T]:
        ranks = self.devices.ranks
        try:
            own = work()
        except Exception as error:
            ranks.all_gather(None)
            self.reported = error
            raise
        answers = ranks.all_gather([own])
        if None in answers:
            raise PeerFailed("Another rank could not load its batch.")
        return [answer[0] for answer in answers]

    def _say(self, note: str) -> None:
        if note and note not in self._said and self.devices.ranks.rank == 0:
            self._said.add(note)
            log.warning(note)

    # What the two kinds of feed do in their own way.

    def _prepare(self) -> None:
        raise NotImplementedError

    def _load(self, saved: dict[int, tuple[Any, int | None]]) -> Iterator[tuple[Piece | None, Any]]:
        """Without end: this rank's pieces with their data, round by round."""
        raise NotImplementedError

    def _check(self, pieces: dict[int, Piece]) -> None:
        pass

    def _other_samples(self) -> str:
        raise NotImplementedError

    def traced(self, taken: Round) -> Any:
        """What the trace says of the round that was taken last."""
        raise NotImplementedError


class IndexedFeed(Feed):
    """Of a data set with a sampler."""

    def _prepare(self) -> None:
        self._from_all(lambda: self.source.begin_epoch(self.epoch, self.turn))

    def _load(self, saved: dict[int, tuple[Any, int | None]]) -> Iterator[tuple[Piece | None, Any]]:
        source, start = self.source, self._next
        plan, epoch, key = source.plan(self.turn), self.epoch, (*self.key, source.name, "turn", self.turn)

        def requests() -> Iterator[IndexRequest]:
            for batch in count(start):
                is_over = batch * source.batches_per_step >= len(plan)
                edges = [] if is_over else edges_of(Pick(source, plan, batch), self.devices.count)
                for device in self._own:
                    if is_over or edges[device] == edges[device + 1]:
                        yield IndexRequest(plan.checksum)
                        continue
                    indices = plan.indices[edges[device] : edges[device + 1]]
                    rows = rows_of(device, edges, (*key, batch))
                    yield IndexRequest(plan.checksum, epoch, rows, indices, plan.keys_at(indices))

        yield from self.loading.load(requests())

    def _check(self, pieces: dict[int, Piece]) -> None:
        if len({piece.checksum for piece in pieces.values()}) > 1:
            raise UserError(f"The ranks planned different batches of {self.source.name!r}. Seed its sampler.")

    def _other_samples(self) -> str:
        return (
            f"The planned batches of {self.source.name!r} differ from those that the checkpoint was trained on. "
            "Restore the sampler and the data, and seed any generator that a sampler keeps for itself."
        )

    def traced(self, taken: Round) -> Any:
        return [index for piece in taken.pieces.values() for index in piece.indices]


class StreamFeed(Feed):
    def __init__(self, source: Source, key: Key, devices: VirtualDevices, loading: Loading) -> None:
        super().__init__(source, key, devices, loading)
        assert isinstance(source.sampler, Unplanned)
        self.settings, self.groups = source.sampler, source.sampler.lanes_per_device
        edges = even_edges(source.sampler.batch_size, devices.count)
        self.holders = [device for device in self.holders if edges[device] < edges[device + 1]]
        sizes = tuple(edges[device + 1] - edges[device] for device in self.holders) * self.groups
        bad_share = self.settings.max_bad_share if self.pieces.replace else None
        self.lane, self._is_tried_out = Lane(0, sizes, self.settings.seed, 0, bad_share), False
        # A lane stays in one worker, so more workers would have nothing to do.
        lanes = self.groups * len(self._own)
        loading.num_workers = 0 if source.in_place else min(loading.num_workers, lanes)
        if loading.num_workers:
            ahead = 2 * math.ceil(lanes / loading.num_workers)
            loading.options = {"prefetch_factor": ahead} | loading.options

    def _prepare(self) -> None:
        heartbeat.rest()  # a resume may have to read a stream again, up to its position
        if self._is_tried_out:
            return
        source, dataset, name = self.source, self.source.dataset, self.source.name
        if not (source.first_start or source.in_place or is_plain_stream(dataset)):
            source.first_start = self._from_all(self._first_start)[0]

        def try_out() -> tuple[bool, Any, str]:
            if source.in_place:
                is_pipeline = isinstance(dataset, IterableDataset)  # as a WebLoader is
                if self.must_repeat and is_pipeline and source.in_place.model is None:
                    Iterable(dataset).require_same_samples(replace(self.lane, splits=False))
                return False, 0, ""
            if is_plain_stream(dataset):
                return True, dataset.fingerprint, ""
            iterable = Iterable(dataset, source.init_worker, self.settings.workers, **source.first_start)
            answer = iterable.try_out(self.lane)
            if self.must_repeat and answer[0]:
                iterable.require_same_samples(self.lane)
            return answer

        answers = self._from_all(try_out)
        if len(set(answers)) > 1:
            raise UserError(
                f"The ranks' copies of {name!r} begin with different samples. Give all ranks the whole stream, "
                "which samestep then splits, and seed any generator that it keeps for itself."
            )
        splits, _, note = answers[0]
        self.lane, self._is_tried_out = replace(self.lane, splits=splits), True
        self._say(note)

    def _first_start(self) -> dict[str, Any]:
        dataset, settings = self.source.dataset, self.settings
        # torch throws such workers' copies away. Without a DataLoader, a `state_dict` tells of a place in one pass.
        is_one_pass = settings.workers and not settings.persistent
        starts_over = is_one_pass if self.source.plain else hasattr(dataset, "state_dict")
        return {"starts_over": bool(starts_over), "generators": copies.states_of_generators(dataset)}

    def _load(self, saved: dict[int, tuple[Any, int | None]]) -> Iterator[tuple[Piece | None, Any]]:
        rounds, drop_last = range(self._next, self._next + self.groups), self.settings.drop_last
        lanes = [
            replace(self.lane, number=self._lane(round, device), turn=self.turn, as_earlier=self.as_earlier)
            for round in rounds
            for device in self._own
        ]
        # Workers get the requests in turn. These fill the last turn up, so that a lane always meets the same one.
        idle = [None] * (-len(lanes) % (self.loading.num_workers or 1))

        def start(lane: Lane) -> tuple[Any, int | None]:
            # Lanes that read all of it stay alike.
            began = self.changes.get(lane.number if lane.splits else 0)
            return saved.get(lane.number, ({"began": began} if began else {}, None))

        def requests() -> Iterator[LaneRequest | None]:
            yield from [LaneRequest(lane, drop_last, start(lane)) for lane in lanes]
            yield from idle
            while True:
                yield from [LaneRequest(lane, drop_last) for lane in lanes] + idle

        yield from self.loading.load(requests())

    def _check(self, pieces: dict[int, Piece]) -> None:
        if len({piece.of_all for piece in pieces.values()} - {None}) > 1:
            raise UserError(
                f"The ranks' copies of {self.source.name!r} give different samples. Give all ranks the whole of it, "
                "which samestep then splits, and seed any generator that it keeps for itself."
            )

    def _other_samples(self) -> str:
        if is_plain_stream(self.source.dataset):
            way_out = "Restore its files and filters, or start a new run."
        else:
            way_out = (
                "Restore its data, and seed any generator that it keeps for itself. If its samples never come "
                "twice, give it the attribute is_live = True, and the resume is not exact."
            )
        return f"{self.source.name!r} goes on with other samples than the checkpoint expects. {way_out}"

    def traced(self, taken: Round) -> Any:
        pieces = [piece for piece in taken.pieces.values() if piece.rows]
        entry: dict[str, Any] = {"lap": self.lap, "first": self.samples - taken.rows, "count": taken.rows}
        if not is_plain_stream(self.source.dataset):
            return entry | {"checksums": [piece.checksum for piece in pieces]}
        entry["records"] = {}
        for name, offset in dict.fromkeys(origin for piece in pieces for origin in piece.origins):
            entry["records"].setdefault(name, []).append(offset)
        return entry
