"""The loader: it follows the plans, and yields this rank's rows of each global batch."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

from samestep.data import internals
from samestep.data.combine import Combination
from samestep.data.fetch import fetch
from samestep.data.plan import Plan
from samestep.data.source import NOTHING, Source
from samestep.data.splits import hook
from samestep.data.step import Step, edges_of, rows_of, steps_of_rank
from samestep.data.workers import Loading
from samestep.errors import UserError
from samestep.system import heartbeat, signals
from samestep.system.devices.ranks import cores_per_rank
from samestep.system.devices.rows import Rows, Scope
from samestep.system.devices.seeding import Key, reseed
from samestep.system.devices.virtual import VirtualDevices

Loaded = tuple[Step, list[dict[str, Any]]]  # with the batch of each of the rank's turns, by source


@dataclass(frozen=True)
class Place:
    """Where a pass over the data starts."""

    epoch: int = 0
    batch: int = 0
    cursors: dict[str, Any] = field(
        default_factory=dict
    )  # of any streams: `Step.cursors` of the batch before, which may be the last of an earlier epoch
    as_earlier: bool = False  # see `TrainingState.streams_as_earlier`


@dataclass
class _Fetcher(Dataset[Any]):
    """Loads a whole step as one "sample", so that torch's DataLoader can run it in worker processes."""

    sources: dict[str, Source]
    replace: bool

    def __getitem__(self, step: Step) -> Loaded:
        batches: list[dict[str, Any]] = []
        for turn in step.turns:
            batches.append({})
            for name, rows in turn.rows.items():
                source = self.sources[name].by_device.get(turn.device, self.sources[name])
                source.begin_batch(step.epoch, is_first=step.batch == 0 and turn is step)
                indices = turn.keys.get(name, turn.indices[name])
                if rows.padding and source is not self.sources[name] and indices.dtype != object:
                    indices = indices % len(
                        source.dataset
                    )  # they are device 0's, whose data set may be larger
                loaded = fetch(source, indices, rows, self.replace)
                batches[-1][name] = loaded.data
                if name not in turn.keys:
                    turn.indices[name] = loaded.indices
                if loaded.data is None:
                    turn.emptied.add(name)
                step.bad += [sample for sample in loaded.bad if sample not in step.bad]
        return step, batches


class _GivenUp(Exception):
    """The run is stopping, and has waited long enough for its workers."""


@dataclass(eq=False)
class Loader:
    """Yields batches nested like their sources; under `concat` and `mix`, as `(batch, label)`.

    `step` describes the batch that was yielded last. That is the batch of the rank's first virtual device. If
    the rank has several, `batches` holds them all, and the strategy lets each take its turn.
    """

    is_machinery = True

    combination: Combination
    key: Key  # from which all its random numbers follow
    devices: VirtualDevices = field(default_factory=VirtualDevices)
    training: bool = True
    num_workers: int | None = None
    replace_bad: bool = False
    pin_memory: bool = False
    repeat_first_epoch: bool = False
    persistent: bool = True
    worker_options: dict[str, Any] = field(default_factory=dict)  # further arguments of torch's DataLoader

    def __post_init__(self) -> None:
        sources = self.combination.sources
        if self.num_workers is None:
            in_memory = all(hook(source.dataset, "in_memory") for source in sources)
            self.num_workers = 0 if in_memory else min(8, cores_per_rank() - 1)
        self.pin_memory = self.pin_memory and torch.cuda.is_available()
        self.start = Place()  # of the next `iter`
        # Whether to give up a batch that the workers have not delivered.
        self.cannot_wait: Callable[[], object] = signals.requested
        self.step: Step
        self.batches: list[Any] = []
        # Whether to leave some devices out of a short batch, so that none has a single row.
        self.needs_pairs = False
        self._rows_block = ExitStack()
        self._loadings: list[Loading] = []
        self._fetcher = _Fetcher({source.name: source for source in sources}, self.replace_bad)
        self._loading, self._streamed = self._new_loading(self._fetcher, sources), self._streamed_steps()
        self._planned: int | None = None  # the epoch

    def _new_loading(self, dataset: Dataset[Any], sources: list[Source]) -> Loading:
        start = partial(_start_worker, [source for source in sources if not source.is_stream])
        settings = self.num_workers or 0, self.pin_memory, self.persistent, self.worker_options
        self._loadings.append(Loading(dataset, start, self._while_waiting, *settings))
        return self._loadings[-1]

    def _streamed_steps(self) -> Any:
        if not self.combination.is_streamed:
            return None
        from samestep.data.feeds import Feed, IndexedFeed, StreamFeed
        from samestep.data.pieces import Pieces
        from samestep.data.streamed import StreamedSteps

        feeds: dict[str, Feed] = {}
        for source in self.combination.sources:
            loading = self._new_loading(Pieces(source, self.replace_bad, self._while_waiting), [source])
            kind = StreamFeed if source.is_stream else IndexedFeed
            feeds[source.name] = kind(source, self.key, self.devices.sharing, loading)
        return StreamedSteps(self.combination, self.key, self.devices, feeds, self.training)

    @property
    def dataset(self) -> Any:
        """For hooks: the data set, or of several sources a dict of them by name."""
        sets = {source.name: source.dataset for source in self.combination.sources}
        return sets if len(sets) > 1 else sets.popitem()[1]

    @property
    def batch_size(self) -> int | None:
        """For hooks: that of the first source's global batch."""
        return getattr(self.combination.sources[0].sampler, "batch_size", None)

    def plan_epoch(self, epoch: int) -> None:
        """After this, `len` is that of this epoch."""
        epoch = 0 if self.repeat_first_epoch or not self.training else epoch
        if epoch != self._planned and not self._streamed:
            self._planned = epoch
            self.combination.begin_epoch(epoch)

    def take_plans(self, epoch: int, plans: dict[str, dict[int, Plan]]) -> None:
        """Go on with an epoch's plans from a checkpoint. The data may have changed since they were made."""
        self._planned = 0 if self.repeat_first_epoch else epoch
        self.combination.take_plans(plans)

    def catch_up(self, epochs: range) -> None:
        """Plan these epochs, as the run that is being resumed did. Only a torch sampler needs the earlier ones."""
        for epoch in epochs if any(source.remembers for source in self.combination.sources) else ():
            self.plan_epoch(epoch)

    def read_again(self, epochs: range, batches: int | None) -> None:
        """Likewise, read so many batches of each, for as long as a pass leaves its mark on the user's loader."""
        readers = [each.in_place for each in self.combination.sources if each.in_place]
        for epoch in epochs if readers and not self.reads_the_model else ():
            deque(islice(self.load(Place(epoch)), batches), maxlen=0)
            if not any(self.devices.ranks.all_gather(any(each.goes_on() for each in readers))):
                return

    @property
    def is_empty(self) -> bool:
        """Only a script's evaluation may be."""
        return all(source.sampler is NOTHING for source in self.combination.sources)

    @property
    def reads_the_model(self) -> bool:
        return any(each.in_place and each.in_place.model is not None for each in self.combination.sources)

    def changed_under_it(self) -> str:
        """Something of the model's that this pass has read, and that has changed since, or nothing."""
        readers = [each.in_place for each in self.combination.sources if each.in_place]
        return next(filter(None, (each.changed() for each in readers if each.model is not None)), "")

    def __len__(self) -> int:
        """Raises `TypeError` if a stream has no length. An evaluation's has none, or Lightning would stop there."""
        if self._streamed and not self.training:
            raise TypeError("A stream is evaluated up to its end, whatever its length.")
        return len(self.combination)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        """For use without a Trainer, whose loops call `load` and `hold` themselves."""
        for step, batches in self.load(self.start):
            signals.raise_if_requested()
            if step.error:
                raise step.error
            if fatal := [sample for sample in step.bad if sample.substitute is None]:
                raise UserError(f"Cannot load {fatal[0]}")
            self.hold(step, batches)
            try:
                yield self.batches[0]
            finally:
                if self.step is step:  # an abandoned pass ends only when it is garbage-collected
                    self.end_step()

    def load(self, start: Place) -> Generator[Loaded, None, None]:
        """One pass. A batch that does not come is a step with an `error`, so that all ranks can still save."""
        epoch, batch = start.epoch, start.batch
        self.plan_epoch(epoch)
        heartbeat.beat()
        try:
            if self._streamed:
                cursors = {} if self.repeat_first_epoch and not batch else start.cursors
                turn = 0 if self.repeat_first_epoch else epoch
                loading = self._streamed.steps(turn, batch, cursors, start.as_earlier)
            else:
                loading = self._loading.load(self.steps(epoch, batch))
            for step, batches in loading:
                heartbeat.beat()
                step.epoch = epoch
                yield step, batches
                batch += 1
        except Exception as error:
            for each in self._loadings:
                each.close(at_once=True)
            if self._streamed and not self._streamed.is_known_to_all(error):
                raise
            unknown = Step(epoch, batch, 0, 0, self.devices.own.start, 0, {})
            if missing := unknown if self._streamed else next(self.steps(epoch, batch), None):
                missing.error = error
                yield missing, []
            raise

    def hold(self, step: Step, batches: list[dict[str, Any]]) -> None:
        """Make this step the current one."""
        self.batches = [self.combination.assemble(step.entry, own) for own in batches]
        if self.training and not (self.devices.is_single and self.combination.sources[0].plain):
            # For None, Lightning would skip the step on this rank, and the others would wait for it.
            self.batches = [() if batch is None else batch for batch in self.batches]
        self.begin_turn(step)

    def even_out(self, step: Step) -> bool:
        """Load this batch again, with as many rows for each virtual device. Returns whether that has changed it."""
        sizes, sources = step.rows_by_device.values(), self.combination.sources
        is_even = len(set(sizes)) == 1 and len(sizes) == self.devices.count
        counts_once = not (self.training or sources[0].plain)  # a task's evaluation
        if (
            is_even
            or counts_once
            or self._streamed
            or any(each.by_device and each.batches_per_step > 1 for each in sources)
        ):
            return False
        self.hold(*self._fetcher[next(self.steps(step.epoch, step.batch, even=True))])
        return True

    def begin_turn(self, step: Step) -> None:
        """Make these rows the current ones, and seed the generators for their virtual device."""
        scope = Scope(self.devices)
        for rows in step.rows.values():
            rows.scope = scope
        self.resume_turn(step, next(iter(step.rows.values())))
        self.reseed(self.devices.shown_as(step.device))

    def resume_turn(self, step: Step, rows: Rows) -> None:
        self.end_step()
        self.step, self.scope = step, rows.scope
        self._rows_block.enter_context(rows)

    def reseed(self, *key: int | str) -> None:
        """Seed the generators for a part of the step."""
        reseed(*self.key, "step", self.step.epoch, self.step.batch, *key)

    def parts(self, batch: Any) -> Iterator[Any]:
        """Yield each source's part of the latest batch, and make that source's rows the current ones."""
        batches = self.combination.take_apart(self.step.entry, batch)
        for name, rows in self.step.rows.items():
            self._rows_block.enter_context(rows)
            yield None if name in self.step.emptied else batches[name]

    def end_step(self) -> None:
        """Close the latest batch's `with rows:` block. Otherwise only asking for the next batch would."""
        self._rows_block.close()

    def steps(self, epoch: int, start: int = 0, even: bool = False) -> Iterator[Step]:
        """This rank's steps from batch `start` on. Nothing is loaded. See `rows_of` for `even`."""
        planned = self.combination.steps(0 if self.repeat_first_epoch else epoch, start)
        for batch, (entry, picks) in enumerate(planned, start):
            checksum = sum(pick.plan.checksum + pick.source.batches_per_step for pick in picks)
            edges = [edges_of(pick, self.devices.sharing.count, self.needs_pairs) for pick in picks]
            shares = (
                [[max(np.diff(each).tolist()) * n for n in range(len(each))] for each in edges]
                if even
                else edges
            )
            first = steps_of_rank(self.devices, shares, epoch, batch, entry, checksum)
            for step in first.turns:
                for pick, own_edges in zip(picks, edges, strict=True):
                    name = pick.source.name
                    rows = rows_of(step.device, own_edges, (*self.key, name, epoch, batch), even)
                    indices = pick.plan.indices[own_edges[0] + rows.start : own_edges[0] + rows.stop]
                    rows.may_shrink = pick.source.collate is not default_collate
                    step.rows[name], step.indices[name] = rows, indices
                    if (keys := pick.plan.keys_at(indices)) is not None:
                        step.keys[name] = keys
            yield first

    def _while_waiting(self) -> None:
        if self.cannot_wait():
            raise _GivenUp

    def close(self) -> None:
        for loading in self._loadings:
            loading.close()
        self.batches = []
        self.end_step()


def _start_worker(sources: list[Source], worker: int) -> None:
    for source in dict.fromkeys(part for each in sources for part in each.by_device.values() or [each]):
        if source.init_worker:
            internals.show_worker(source.dataset)
            source.init_worker(worker)
