"""Lanes of anybody's `IterableDataset`. Each has a copy of it, which takes its lane for a DataLoader's worker.

A data set that splits itself gives each lane its own samples. Any other is read whole by every lane, with the same
random numbers, and each lane keeps its rows of each global batch.
"""

import copy
import inspect
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain, count, islice
from typing import Any

import numpy as np

from samestep.errors import UserError
from samestep.streams import copies, internals
from samestep.streams.carried import Attributes, Changes, is_same
from samestep.streams.copies import Worker, as_only_rank
from samestep.streams.lanes import Lane, Read, is_live
from samestep.streams.reach import reached
from samestep.system.devices.seeding import reseed
from samestep.system.digests import digest

SAMPLES_TRIED = 4  # to find out whether a data set splits itself
TRIALS = 3  # since an unseeded order of a few shards may well come twice
SAMPLES_CHECKED = 16  # at least, after its `state_dict` has been loaded

Saved = tuple[int, int, Any]  # a batch's number, the checksum of all before it, and the `state_dict` there


@dataclass
class Iterable:
    dataset: Any
    init_worker: Callable[[int], None] | None = None  # a DataLoader's `worker_init_fn`
    workers: int = 0  # and its `num_workers`
    starts_over: bool = False  # whether it counts on a fresh copy after a pass that has come to its end
    generators: dict[str, Any] = field(default_factory=dict)  # their first states, as they may be unseeded

    @property
    def name(self) -> str:
        return type(self.dataset).__name__

    def try_out(self, lane: Lane) -> tuple[bool, int, str]:
        """Whether it splits itself among so many lanes, a checksum of its first samples, and a note for the user."""
        lanes = len(lane.sizes)
        if is_live(self.dataset) or self._must_be_one_lane(lanes) or (lanes == 1 and self.workers < 2):
            return True, 0, ""
        trial = replace(lane, number=0, sizes=lane.sizes if lanes > 1 else (1, 1), splits=True)
        if self._has_enough_shards(lanes):
            askers, first = self._first_samples(trial)
            # One that splits a stream which has split itself already would lose samples.
            if (last := self._of_last_lane(trial)) not in (None, first) and len(askers) <= 1:
                return True, hash((first, last)), "" if askers else self._by_id(trial, first, lanes)
        note = f"{self.name} does not split itself among {lanes} lanes, so each reads all of it and keeps its share."
        if lanes > 1:
            self.require_same_samples(replace(lane, splits=False))
        return lanes == 1, self._first_samples(replace(lane, splits=False))[1], note if lanes > 1 else ""

    def require_same_samples(self, lane: Lane) -> None:
        """Each time that it is read. Or else lanes that share it would lose samples, and no resume could succeed."""
        if is_live(self.dataset) or self._shares_an_iterator():
            return
        if internals.has_shuffle_buffer(self.dataset) and copies.has_an_unseeded_generator(self.dataset):
            raise UserError(
                f"{self.name} was shuffled without a seed, so a resume would have its files in another order. "
                "Write .shuffle(seed=0, ...)."
            )
        if len({self._first_samples(lane)[1] for _ in range(TRIALS)}) > 1:
            raise UserError(
                f"{self.name} gives other samples each time that it is read, so a run could be neither resumed nor "
                "divided into lanes. Let it draw from the global generators, or seed its own: for WebDataset, write "
                ".shuffle(n, rng=random.Random(0)), and ResampledShards(urls, deterministic=True). If its samples "
                "never come twice, give it the attribute is_live = True."
            )

    def _shares_an_iterator(self) -> bool:
        """With its copies. A trial would then use samples up."""
        held = {id(value): value for _, value in reached(self.dataset) if isinstance(value, Iterator)}
        own = copies.copied(self.dataset, must_be_own=False) if held else None
        return any(id(value) in held for _, value in reached(own))

    def _must_be_one_lane(self, lanes: int) -> bool:
        """Lanes may take turns in one process, where the first would wait for the others for ever."""
        barriers = [
            path for path, value in reached(self.dataset, self.name) if "Barrier" in type(value).__name__
        ]
        if barriers and lanes > 1:
            raise UserError(
                f"{barriers[0]} makes its workers wait for each other, which {lanes} lanes cannot do. Read it by "
                "index, through a data set that has only __len__ and __getitem__, or use one device and one lane."
            )
        return bool(barriers)

    def _has_enough_shards(self, lanes: int) -> bool:
        """With too few, Hugging Face would leave lanes empty. Its `take` and `skip` count in each worker."""
        # A copy has all the shards, where the data set itself may be split by node.
        shards = getattr(copies.copied(self.dataset, must_be_own=True), "num_shards", None)
        return not (isinstance(shards, int) and shards < lanes) and not internals.takes_or_skips(self.dataset)

    def _of_last_lane(self, trial: Lane) -> int | None:
        try:
            return self._first_samples(replace(trial, number=len(trial.sizes) - 1))[1]
        except ValueError:  # as WebDataset has it for a worker without a shard
            return None

    def _by_id(self, trial: Lane, first: int, lanes: int) -> str:
        """For one that gives its workers different samples, and never asks how many they are."""
        if self._first_samples(trial)[1] != first:
            if lanes == 1:
                return ""
            self.require_same_samples(replace(trial, splits=False))
        problem = f"{self.name} depends on its worker's id, but does not ask for their number"
        if self.workers > 1 and self.workers != lanes:
            raise UserError(
                f"{problem}. Its loader has {self.workers} workers, and the fit has {lanes} lanes in their place. "
                f"Split it by get_worker_info().num_workers, or give the loader num_workers={lanes}."
            )
        return "" if self.workers == lanes else f"{problem}. It must suit {lanes} lanes."

    def _first_samples(self, lane: Lane) -> tuple[set[str], int]:
        worker, samples, _ = self._open(lane)
        with as_only_rank(worker):
            return worker.askers, checksum_of(list(islice(samples, SAMPLES_TRIED)))

    def _lost_between_epochs(self, lane: Lane) -> str:
        """A note if it keeps an iterator from which its next epoch would go on. No checkpoint can hold that."""
        if hasattr(self.dataset, "set_epoch") or self._shares_an_iterator():
            return ""
        worker, _, attributes = self._open(lane)
        before = attributes.iterators()
        with as_only_rank(worker):
            if before:
                next(iter(worker.dataset), None)
        for name, value in attributes.iterators().items():
            if before.get(name) is value and not (hasattr(value, "seek") or hasattr(value, "set_epoch")):
                return (
                    f"{self.name} changes its {name} as it is read, but each epoch begins with a fresh copy of that "
                    "iterator. If it is to go on from there, keep the place as a number, or give it a set_epoch(epoch)."
                )
        return ""

    def _of_the_split(self, lane: Lane, began: Changes) -> Changes:
        """What it sets to find this lane's part. If the next pass began with that, it would take a part of the part."""
        if len(lane.sizes) == 1 or not lane.splits:
            return {}
        own, whole = (
            self._open(each, None, began)[2].changes() for each in (lane, replace(lane, splits=False))
        )
        return {path: value for path, value in own.items() if not is_same(value, whole.get(path))}

    def _without_cursors(self, changes: Changes, first: Changes) -> tuple[Changes, str]:
        """Those that count passes, and a note of any others: they have moved since the first sample."""
        moved = [
            path for path in changes if "epoch" not in path and not is_same(changes[path], first.get(path))
        ]
        note = (
            f"{self.name} changes its {', '.join(moved)} as it is read, but each epoch begins without that. If it "
            "is to go on from there, use persistent workers, or give it a set_epoch(epoch)."
        )
        is_news = moved and not hasattr(self.dataset, "state_dict")  # whose cursor is there for a resume
        return {path: changes[path] for path in changes if path not in moved}, note if is_news else ""

    def read(
        self,
        lane: Lane,
        cursor: dict[str, Any] | None = None,
        checksum: int | None = None,
        while_replaying: Callable[[], None] = lambda: None,
    ) -> Iterator[Read]:
        """A lane's batches, from its start or from a cursor at which they had this `checksum`. The last is empty.

        At the start, a cursor may hold `began`: the `changes` with which the pass before has ended.
        """
        cursor = cursor or {}
        start, saved = cursor.get("batch", 0), cursor.get("state")
        if is_live(self.dataset):
            yield from self._reads(lane, saved or (start, 0, None), {})
            return
        reason = self._why_no_state()
        if saved:
            reads, first = self._reads(lane, saved, cursor), None
            with suppress(Exception):  # unless the state is to blame, the error will come again below
                first = next(islice(reads, start - saved[0], None))
            if first and first.checksum == checksum:
                yield from chain([first], reads)
                return
            reason = "a state_dict that does not lead to the same samples"
        lost = self._lost_between_epochs(lane) if (lane.turn, lane.number, start) == (1, 0, 0) else ""
        reads = self._reads(lane, (0, 0, None), cursor)
        for _ in islice(reads, start):
            while_replaying()
        for each in reads:
            each.note, lost = lost, ""
            if each.cursor["batch"] == start > 0 and (reason or each.cursor["state"]):
                each.note = (
                    f"{self.name} has {reason or 'objects in its state_dict'}, so the resume has "
                    f"read its first {start} batches again."
                )
            yield each

    def _why_no_state(self) -> str:
        if not (hasattr(self.dataset, "state_dict") and hasattr(self.dataset, "load_state_dict")):
            return "no state_dict"
        try:
            inspect.signature(self.dataset.state_dict).bind()
        except TypeError:  # as litData's and Mosaic's, which only their own loaders can call
            return "a state_dict that needs arguments"
        return (
            "a shuffle buffer that its state_dict lacks" if internals.has_shuffle_buffer(self.dataset) else ""
        )

    def _reads(self, lane: Lane, saved: Saved, cursor: dict[str, Any]) -> Iterator[Read]:
        """A `state_dict` may be incomplete, which shows in the checksum of the samples that follow it.

        One small batch could match by chance, so its cursor holds the state of some batches before.
        """
        has_state = not self._why_no_state()
        start, checksum, state = saved
        began = cursor.get("began", {})
        worker, samples, attributes = self._open(lane, state, began)
        carries = not (lane.as_earlier or is_live(self.dataset))
        first = attributes.changes() if state is None else cursor.get("first", {})  # at its first sample
        of_the_split = cache(partial(self._of_the_split, lane, began))
        loaded: Changes | None = None  # as they were at the cursor, after a resume from a `state_dict`

        def changes() -> Changes:
            now = attributes.changes() if carries else {}
            if loaded is not None:  # what has not moved since is as it would be without that resume
                moved = {path: now[path] for path in now if not is_same(now[path], loaded.get(path, ...))}
                expected = cursor.get("changes", {})
                now = {path: expected[path] for path in expected if path in now or path not in loaded} | moved
            return {path: now[path] for path in now if not is_same(now[path], of_the_split().get(path, ...))}

        before, total = (0, lane.size) if lane.splits else (sum(lane.sizes[: lane.number]), sum(lane.sizes))
        every = 1 if is_live(self.dataset) else math.ceil(SAMPLES_CHECKED / lane.size)
        states = deque([None if state is None else saved], maxlen=min(every, 2))
        for batch in count(start):
            if state is not None and batch == cursor.get("batch"):
                loaded = attributes.changes()
            so_far = changes() if batch else began
            with as_only_rank(worker):
                if has_state and batch > start and batch % every == 0:
                    # A wrapper's may fail on its parts. A resume then reads more again.
                    with suppress(Exception):
                        states.append((batch, checksum, copy.deepcopy(worker.dataset.state_dict())))
                reseed(lane.seed, lane.turn, "batch", batch, lane.number if lane.splits else "all")
                own = list(islice(samples, total))[before : before + lane.size]
            checksum = checksum_of([checksum, own])
            at = {"batch": batch, "state": states[0], "began": began, "first": first, "changes": so_far}
            if not own:
                break
            yield Read(at, own, checksum, changes=so_far)
        last, note = changes(), ""
        # One that has narrowed itself to its lane's part could not go on in a copy that is whole.
        if last and (self.starts_over or of_the_split().keys() - last.keys()):
            last, note = self._without_cursors(last, first)
        yield Read(at, [], checksum, note=note, changes=last)

    def _open(
        self, lane: Lane, state: Any = None, began: Changes | None = None
    ) -> tuple[Worker, Iterator[Any], Attributes]:
        dataset = copies.copied(self.dataset, must_be_own=len(lane.sizes) > 1 and not is_live(self.dataset))
        with as_only_rank(worker := Worker(dataset, lane)):
            copies.set_generator_states(dataset, self.generators)
            copies.move_to_epoch(dataset, self.dataset, lane)
            reseed(lane.seed, lane.turn, "worker", worker.id)
            if self.init_worker:
                copies.initialize(dataset, self.dataset, partial(self.init_worker, worker.id))
            attributes = Attributes(dataset, self.dataset)
            attributes.take(began or {})
            if state is not None:
                dataset.load_state_dict(copy.deepcopy(state))
                return worker, chain(iter(dataset)), attributes  # a chain stays ended
            # Up to the first sample all lanes draw alike, so they may shuffle a list of files before they split it.
            reseed(lane.seed, lane.turn, "start")
            samples = chain(iter(dataset))
            first = list(islice(samples, 1))
        if began and not first:  # its cursor has reached the end, and it counts on a fresh copy
            return self._open(lane)
        return worker, chain(first, samples), attributes


def checksum_of(samples: list[Any]) -> int:
    def content(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        return np.asarray(value) if hasattr(value, "__array_interface__") else type(value).__name__

    return digest(samples, other=content)
