"""The loader: it follows the plans, and yields this rank's rows of each global batch."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils.data import Dataset, default_collate

from samestep import pulse, signals
from samestep.data import internals
from samestep.data.combine import Combination, Pick
from samestep.data.fetch import BadSample, fetch
from samestep.data.plan import Plan
from samestep.data.source import Source
from samestep.data.splits import hook
from samestep.data.workers import Workers
from samestep.elastic.ranks import cores_per_rank
from samestep.elastic.rows import Learnt, Rows, Scope
from samestep.elastic.seeding import Key, reseed
from samestep.elastic.virtual import VirtualDevices
from samestep.errors import UserError


@dataclass
class Step:
    """One global batch as one virtual device sees it. The dicts of rows and indices are by source name."""

    epoch: int
    batch: int
    entry: int  # the top-level entry of the sources that it comes from
    checksum: int  # of the plans that it is part of
    device: int  # the virtual device
    weight: float  # its share of the rows, over an even share
    rows_by_device: dict[int, int]  # how many each has, from all sources. Those that have none are left out
    rows: dict[str, Rows] = field(default_factory=dict)
    indices: dict[str, np.ndarray] = field(default_factory=dict)  # once loaded, with any substitutes
    keys: dict[str, np.ndarray] = field(default_factory=dict)  # where a data set's keys are no numbers
    emptied: set[str] = field(default_factory=set)  # the sources of which `collate` has left no sample
    bad: list[BadSample] = field(default_factory=list)  # of all the rank's turns
    is_missing: bool = False  # whether loading has failed or was given up
    watched: bool = False  # whether to find out `collate_draws`
    collate_draws: bool = False  # whether making a batch of them has drawn random numbers
    later: list["Step"] = field(default_factory=list)  # in a rank's first step: its other virtual devices

    @property
    def turns(self) -> list["Step"]:
        return [self, *self.later]

    def weight_of(self, source: str) -> float:
        """A factor for one source's mean loss, where this device's share of that source is not its share of all."""
        rows, own = self.rows[source], self.rows_by_device.get(self.device, 0)
        if own == 0:
            return 1
        return 0 if rows.placeholder else len(rows) * sum(self.rows_by_device.values()) / (rows.total * own)


class Supervisor:
    """Tells a loader where to start, and may stop it between batches. `ExactResume` is one that saves first."""

    def position(self) -> tuple[int, int]:
        """The (epoch, batch) at which the next pass over the training data starts."""
        return 0, 0

    def cannot_wait(self) -> bool:
        """Whether to give up a batch that the workers have not delivered. `before_batch` must then raise."""
        return bool(signals.requested())

    def before_batch(self, loader: "Loader", step: Step) -> None:
        """Called just before a loaded batch is yielded. The model has then finished with the batch before."""
        signals.raise_if_requested()
        if fatal := [sample for sample in step.bad if sample.substitute is None]:
            raise UserError(f"Cannot load {fatal[0]}")


@dataclass
class _Fetcher(Dataset[Any]):
    """Loads a whole step as one "sample", so that torch's DataLoader can run it in worker processes."""

    sources: dict[str, Source]
    replace: bool
    is_pinned: bool = False

    def __getitem__(self, step: Step) -> tuple[Step, list[dict[str, Any]]]:
        batches: list[dict[str, Any]] = []
        for turn in step.turns:
            batches.append({})
            for name, rows in turn.rows.items():
                source = self.sources[name]
                internals.show_worker(source.dataset)
                if source.set_epoch:
                    source.set_epoch(step.epoch)
                indices = turn.keys.get(name, turn.indices[name])
                loaded = fetch(source, indices, rows, self.replace, step.watched)
                batches[-1][name] = loaded.data
                if name not in turn.keys:
                    turn.indices[name] = loaded.indices
                if loaded.data is None:
                    turn.emptied.add(name)
                step.bad += [sample for sample in loaded.bad if sample not in step.bad]
                step.collate_draws |= loaded.drew
        return step, _pinnable(batches) if self.is_pinned else batches


def _pinnable(batches: Any) -> Any:
    """Pinning copies a tensor with its strides, and so fails on one whose elements share memory, as after `expand`."""

    def overlaps(tensor: torch.Tensor) -> bool:
        is_plain = tensor.layout == torch.strided and not tensor.is_nested
        return is_plain and any(
            size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )

    found: list[bool] = []
    apply_to_collection(batches, torch.Tensor, lambda each: found.append(overlaps(each)), allow_frozen=True)
    if not any(found):
        return batches
    return apply_to_collection(
        batches, torch.Tensor, lambda each: each.contiguous() if overlaps(each) else each, allow_frozen=True
    )


class _GivenUp(Exception):
    """The run is stopping, and has waited long enough for its workers."""


@dataclass(eq=False)
class Loader:
    """Yields batches nested like their sources; under `concat` and `mix`, as `(batch, label)`.

    `step` describes the batch that was yielded last. That is the batch of the rank's first virtual device. If
    the rank has several, `batches` holds them all, and `OnVirtualDevices` lets each take its turn.
    """

    combination: Combination
    key: Key  # from which all its random numbers follow
    devices: VirtualDevices = field(default_factory=VirtualDevices)
    supervisor: Supervisor = field(default_factory=Supervisor)
    training: bool = True  # an evaluation always starts at its first batch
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
        self.step: Step
        self.batches: list[Any] = []
        self.learnt = Learnt()
        # Whether to leave some devices out of a short batch, so that none has a single row.
        self.needs_pairs = False
        self.watches_collate = self.training  # until the `Observer` has seen enough
        self._rows_block = ExitStack()
        self._fetcher = _Fetcher(
            {source.name: source for source in sources}, self.replace_bad, self.pin_memory
        )
        self._workers: Workers | None = None
        self._planned: int | None = None  # the epoch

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
        if epoch != self._planned:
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

    def __len__(self) -> int:
        return len(self.combination)

    def __iter__(self) -> Iterator[Any]:
        # A generator, so that the position is read at the first `next`: Lightning calls `iter` too early.
        epoch, start = self.supervisor.position() if self.training else (0, 0)
        self.plan_epoch(epoch)
        pulse.beat()
        for step, batches in self._loaded(epoch, start):
            pulse.beat()
            self.step = step
            self.supervisor.before_batch(self, step)
            self.batches = [self.combination.assemble(step.entry, own) for own in batches]
            if self.training and (self.devices.takes_turns or not self.combination.sources[0].plain):
                # For None, Lightning would skip the step on this rank, and the others would wait for it.
                self.batches = [() if batch is None else batch for batch in self.batches]
            self.begin_turn(step)
            try:
                yield self.batches[0]
            finally:
                if self.step is step:  # an abandoned pass ends only when it is garbage-collected
                    self.end_step()

    def begin_turn(self, step: Step) -> None:
        """Make these rows the current ones, and seed the generators for their virtual device."""
        self.end_step()
        self.step, self.scope = step, Scope(self.devices, self.learnt)
        for rows in step.rows.values():
            rows.scope = self.scope
        self._rows_block.enter_context(next(iter(step.rows.values())))
        device = () if self.devices.format_1 else (step.device,)
        reseed(*self.key, "step", step.epoch, step.batch, *device)

    def reseed(self, *key: int | str) -> None:
        """Seed the generators for a later part of the step. Format 1 has one seed for all of it."""
        if not self.devices.format_1:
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

    def steps(self, epoch: int, start: int = 0) -> Iterator[Step]:
        """This rank's steps from batch `start` on. Nothing is loaded."""
        planned = self.combination.steps(0 if self.repeat_first_epoch else epoch, start)
        for batch, (entry, picks) in enumerate(planned, start):
            checksum = sum(pick.plan.checksum + pick.source.batches_per_step for pick in picks)
            edges = [self._edges(pick) for pick in picks]
            sizes = [
                sum(each[index + 1] - each[index] for each in edges) for index in range(self.devices.count)
            ]
            rows_by_device = {index: size for index, size in enumerate(sizes) if size}
            # A rank for which no row is left still takes a step, since Lightning's ranks go in lockstep.
            own = [index for index in self.devices.own if index in rows_by_device] or [self.devices.own.start]
            weights = {index: rows_by_device.get(index, 0) * len(sizes) / sum(sizes) for index in own}
            first, *later = (
                Step(epoch, batch, entry, checksum, *each, rows_by_device) for each in weights.items()
            )
            first.later, first.watched = later, self.watches_collate
            for step in first.turns:
                for pick, own_edges in zip(picks, edges, strict=True):
                    name = pick.source.name
                    rows = self._rows(step.device, own_edges, (*self.key, name, epoch, batch))
                    indices = pick.plan.indices[own_edges[0] + rows.start : own_edges[0] + rows.stop]
                    rows.may_shrink = pick.source.collate is not default_collate
                    step.rows[name], step.indices[name] = rows, indices
                    if keys := pick.plan.keys:
                        step.keys[name] = np.fromiter(
                            (keys[index] for index in indices), object, len(indices)
                        )
            yield first

    def _edges(self, pick: Pick) -> list[int]:
        """Virtual device v takes the plan's indices from edges[v] to edges[v + 1]."""
        count, batches = self.devices.count, pick.source.batches_per_step
        edges = pick.plan.bounds[pick.batch * batches : (pick.batch + 1) * batches + 1].tolist()
        if batches == 1:
            size, sharing = edges[1] - edges[0], count
            if self.needs_pairs and size < 2 * count <= len(pick.plan[0]):  # a short batch
                sharing = max(1, size // 2)
            edges = [edges[0] + math.ceil(size * index / sharing) for index in range(sharing + 1)]
        return edges + [edges[-1]] * (count + 1 - len(edges))

    def _rows(self, device: int, edges: list[int], key: Key) -> Rows:
        first, count = edges[0], self.devices.count
        placeholder = device >= count or edges[device] == edges[device + 1]
        start, stop = edges[:2] if placeholder else edges[device : device + 2]
        return Rows(key, start - first, stop - first, edges[-1] - first, count > 1, placeholder)

    def _load(self, steps: Iterator[Step]) -> Iterator[tuple[Step, list[dict[str, Any]]]]:
        if not self.num_workers:
            loaded = (self._fetcher[step] for step in steps)
            if not self.pin_memory:
                return loaded
            # A copy from unpinned memory waits for the device.
            return ((step, internals.pinned(data)) for step, data in loaded)
        if self._workers is None or not self.persistent:
            self.close()
            options = {"num_workers": self.num_workers, "pin_memory": self.pin_memory} | self.worker_options
            self._workers = Workers(self._fetcher, _start_worker, self._while_waiting, **options)
        return self._workers.load(steps)

    def _while_waiting(self) -> None:
        if self.supervisor.cannot_wait():
            raise _GivenUp

    def _loaded(self, epoch: int, start: int) -> Iterator[tuple[Step, list[dict[str, Any]]]]:
        """If a batch does not come, the supervisor learns of that in its place. Then all ranks can still save."""
        try:
            for loaded in self._load(self.steps(epoch, start)):
                yield loaded
                start += 1
        except Exception:
            if self._workers is not None:
                self._workers.close(at_once=True)
                self._workers = None
            if step := next(self.steps(epoch, start), None):
                step.is_missing = True
                self.supervisor.before_batch(self, step)
            raise

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()
        self._workers = None
        self.batches = []
        self.end_step()


def _start_worker(worker: int) -> None:
    fetcher: Any = torch.utils.data.get_worker_info().dataset  # type: ignore[union-attr]
    for source in fetcher.sources.values():
        if source.init_worker:
            internals.show_worker(source.dataset)
            source.init_worker(worker)
