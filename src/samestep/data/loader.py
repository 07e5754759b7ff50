"""The loader: it follows the plans, and yields this rank's rows of each global batch."""

import atexit
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from samestep import signals
from samestep.data import internals
from samestep.data.combine import Combination, Pick
from samestep.data.fetch import BadSample, fetch
from samestep.data.source import Source
from samestep.data.splits import hook
from samestep.elastic.ranks import Ranks, cores_per_rank
from samestep.elastic.rows import Rows
from samestep.elastic.seeding import Key, reseed
from samestep.errors import UserError


@dataclass
class Step:
    """One global batch as this rank sees it. The dicts are by source name."""

    epoch: int
    batch: int
    entry: int  # the top-level entry of the sources that it comes from
    checksum: int  # of the plans that it is part of
    rows: dict[str, Rows] = field(default_factory=dict)
    indices: dict[str, np.ndarray] = field(default_factory=dict)  # once loaded, with any substitutes
    bad: list[BadSample] = field(default_factory=list)


class Supervisor:
    """Tells a loader where to start, and may stop it between batches. `ExactResume` is one that saves first."""

    def position(self) -> tuple[int, int]:
        """The (epoch, batch) at which the next pass over the training data starts."""
        return 0, 0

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

    def __getitem__(self, step: Step) -> tuple[Step, dict[str, Any]]:
        batches = {}
        for name, rows in step.rows.items():
            if set_epoch := self.sources[name].set_epoch:
                set_epoch(step.epoch)
            loaded = fetch(self.sources[name], step.indices[name], rows, self.replace)
            batches[name], step.indices[name] = loaded.data, loaded.indices
            step.bad += loaded.bad
        return step, batches


class _StepSampler:
    """The workers' sampler. A DataLoader's sampler cannot be swapped between passes, but its `steps` can."""

    steps: Iterator[Step]

    def __iter__(self) -> Iterator[Step]:
        return self.steps


@dataclass(eq=False)
class Loader:
    """Yields batches nested like their sources; under `concat` and `mix`, as `(batch, label)`.

    `step` describes the batch that was yielded last.
    """

    combination: Combination
    key: Key  # from which all its random numbers follow
    ranks: Ranks = Ranks()
    supervisor: Supervisor = field(default_factory=Supervisor)
    training: bool = True  # an evaluation always starts at its first batch
    num_workers: int | None = None
    replace_bad: bool = False
    pin_memory: bool = False
    repeat_first_epoch: bool = False
    persistent: bool = True
    worker_init_fns: Sequence[Callable[[int], None]] = ()

    def __post_init__(self) -> None:
        sources = self.combination.sources
        if self.num_workers is None:
            in_memory = all(hook(source.dataset, "in_memory") for source in sources)
            self.num_workers = 0 if in_memory else min(8, cores_per_rank() - 1)
        self.pin_memory = self.pin_memory and torch.cuda.is_available()
        self.step: Step
        self._rows_block = ExitStack()
        self._fetcher = _Fetcher({source.name: source for source in sources}, self.replace_bad)
        self._sampler = _StepSampler()
        self._workers: DataLoader[Any] | None = None

    def __len__(self) -> int:
        return len(self.combination)

    def __iter__(self) -> Iterator[Any]:
        # A generator, so that the position is read at the first `next`: Lightning calls `iter` too early.
        epoch, start = self.supervisor.position() if self.training else (0, 0)
        for step, batches in self._load(self.steps(epoch, start)):
            self.step = step
            self.supervisor.before_batch(self, step)
            reseed(*self.key, "step", step.epoch, step.batch)
            with ExitStack() as self._rows_block:  # open while the model works on this batch
                self._rows_block.enter_context(next(iter(step.rows.values())))
                yield self.combination.assemble(step.entry, batches)

    def parts(self, batch: Any) -> Iterator[Any]:
        """Yield each source's part of the latest batch, and make that source's rows the current ones."""
        batches = self.combination.take_apart(self.step.entry, batch)
        for name, rows in self.step.rows.items():
            self._rows_block.enter_context(rows)
            yield batches[name]

    def end_step(self) -> None:
        """Close the latest batch's `with rows:` block. Otherwise only asking for the next batch would."""
        self._rows_block.close()

    def steps(self, epoch: int, start: int = 0) -> Iterator[Step]:
        """This rank's steps from batch `start` on. Nothing is loaded."""
        planned = self.combination.steps(0 if self.repeat_first_epoch else epoch, start)
        for batch, (entry, picks) in enumerate(planned, start):
            checksum = sum(pick.plan.checksum + pick.source.batches_per_step for pick in picks)
            step = Step(epoch, batch, entry, checksum)
            for pick in picks:
                name = pick.source.name
                step.rows[name], step.indices[name] = self._own_rows(pick, (*self.key, name, epoch, batch))
            yield step

    def _own_rows(self, pick: Pick, key: Key) -> tuple[Rows, np.ndarray]:
        """This rank's rows of a global batch, and their indices in the data set."""
        rank, world_size, batches = self.ranks.rank, self.ranks.world_size, pick.source.batches_per_step
        # Rank r takes the plan's indices from edges[r] to edges[r + 1].
        edges = pick.plan.bounds[pick.batch * batches : (pick.batch + 1) * batches + 1].tolist()
        first, total = edges[0], edges[-1] - edges[0]
        if batches == 1:
            edges = [first + math.ceil(total * other / world_size) for other in range(world_size + 1)]
        placeholder = rank + 1 >= len(edges) or edges[rank] == edges[rank + 1]
        start, stop = edges[:2] if placeholder else edges[rank : rank + 2]
        rows = Rows(key, start - first, stop - first, total, world_size > 1, placeholder)
        return rows, pick.plan.indices[start:stop]

    def _load(self, steps: Iterator[Step]) -> Iterator[tuple[Step, dict[str, Any]]]:
        if not self.num_workers:
            loaded = (self._fetcher[step] for step in steps)
            if not self.pin_memory:
                return loaded
            # A copy from unpinned memory waits for the device.
            return ((step, apply_to_collection(data, Tensor, Tensor.pin_memory)) for step, data in loaded)
        self._sampler.steps = steps
        if self._workers is not None and self.persistent:
            return iter(self._workers)
        self.close()
        # The warning would be of more workers than cores, which is the user's choice.
        with signals.blocked(), warnings.catch_warnings(action="ignore"):
            self._workers = DataLoader(
                self._fetcher,
                batch_size=None,
                sampler=self._sampler,
                num_workers=self.num_workers,
                collate_fn=_unchanged,
                pin_memory=self.pin_memory,
                persistent_workers=True,
                worker_init_fn=partial(_start_worker, os.getpid(), self.worker_init_fns),
                multiprocessing_context="fork" if sys.platform == "linux" else "spawn",
                generator=torch.Generator(),
            )
            atexit.register(self.close)
            return iter(self._workers)

    def close(self) -> None:
        """End the workers. No signal does, since they block them."""
        if self._workers is not None:
            internals.shut_down_workers(self._workers)
        self._workers = None
        self.end_step()
        atexit.unregister(self.close)


def _unchanged(value: Any) -> Any:
    return value


def _start_worker(parent_pid: int, init_fns: Sequence[Callable[[int], None]], worker: int) -> None:
    signals.exit_with_parent(parent_pid)
    for init_fn in init_fns:
        init_fn(worker)
