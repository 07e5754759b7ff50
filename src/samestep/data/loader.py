"""The one loader: it walks a combination's plans and hands this device its rows of each global batch."""

import atexit
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from samestep.data.combine import Combination, Pick
from samestep.data.fetch import BadSample, fetch
from samestep.data.keys import Key, reseed
from samestep.data.ranks import Ranks, cores_per_rank
from samestep.data.rows import Rows, set_current
from samestep.data.source import Source, unwrapped
from samestep.errors import STOP_SIGNALS, UserError


@dataclass
class Step:
    """One global batch as this device sees it, by source name."""

    epoch: int
    batch: int
    owner: int
    checksum: int
    rows: dict[str, Rows]
    indices: dict[str, np.ndarray]  # as planned; once loaded, with any substitutes
    bad: list[BadSample] = field(default_factory=list)


@dataclass
class _Fetcher(Dataset[Any]):
    sources: dict[str, Source]
    replace: bool

    def __getitem__(self, step: Step) -> tuple[Step, dict[str, Any]]:
        batches = {}
        for name, rows in step.rows.items():
            if tell_epoch := self.sources[name].tell_epoch:
                tell_epoch(step.epoch)
            loaded = fetch(self.sources[name], step.indices[name], rows, self.replace)
            batches[name], step.indices[name] = loaded.data, loaded.indices
            step.bad += loaded.bad
        return step, batches


class _Queue:
    """A DataLoader's sampler cannot be swapped, but what this one yields can."""

    steps: Iterator[Step]

    def __iter__(self) -> Iterator[Step]:
        return self.steps


class Loader:
    """Yields batches nested like their sources; under `concat` and `mix`, as `(batch, label)`.

    `position` says where a pass starts, as (epoch, batch). `gate` sees each step just before it is handed
    over, which is the one moment when nothing is in flight. `step` is the one handed over last.
    """

    def __init__(
        self,
        combination: Combination,
        key: Key,
        ranks: Ranks = Ranks(),  # noqa: B008
        *,
        num_workers: int | None = None,
        replace_bad: bool = False,
        pin_memory: bool = False,
        repeat_first_epoch: bool = False,
        persistent: bool = True,
        worker_init_fn: Callable[[int], None] | None = None,
    ) -> None:
        self.combination, self.key, self.ranks = combination, key, ranks
        self.replace_bad, self.repeat_first_epoch = replace_bad, repeat_first_epoch
        self.pin_memory, self.worker_init_fn = pin_memory and torch.cuda.is_available(), worker_init_fn
        if num_workers is None:
            datasets = [unwrapped(source.dataset)[0] for source in combination.sources]
            in_memory = all(getattr(dataset, "in_memory", False) for dataset in datasets)
            num_workers = 0 if in_memory else min(8, cores_per_rank() - 1)
        self.num_workers, self.persistent = num_workers, persistent
        self.position: Callable[[], tuple[int, int]] = lambda: (0, 0)
        self.gate: Callable[[Step], None] = refuse_bad_samples
        self.step: Step
        self._fetcher = _Fetcher({source.name: source for source in combination.sources}, replace_bad)
        self._queue = _Queue()
        self._workers: DataLoader[Any] | None = None

    def __len__(self) -> int:
        return len(self.combination)

    def __iter__(self) -> Iterator[Any]:
        # A generator, so that `position` is read at the first `next`: Lightning calls `iter` too early.
        for step, batches in self._load(self.steps(*self.position())):
            self.step = step
            self.gate(step)
            set_current(next(iter(step.rows.values())))
            reseed(*self.key, "step", step.epoch, step.batch)
            yield self.combination.assemble(step.owner, batches)

    def parts(self, batch: Any) -> Iterator[Any]:
        """Each source's share of the batch handed over last, with its rows made current meanwhile."""
        batches = self.combination.take_apart(self.step.owner, batch)
        for name, rows in self.step.rows.items():
            set_current(rows)
            yield batches[name]

    def steps(self, epoch: int, start: int = 0) -> Iterator[Step]:
        """This device's steps from batch `start` on. Nothing is loaded."""
        planned = self.combination.steps(0 if self.repeat_first_epoch else epoch, start)
        for batch, (owner, picks) in enumerate(planned, start):
            step = Step(
                epoch, batch, owner, sum(pick.plan.checksum + pick.source.deal for pick in picks), {}, {}
            )
            for pick in picks:
                name = pick.source.name
                step.rows[name], step.indices[name] = self._share(pick, (*self.key, name, epoch, batch))
            yield step

    def _share(self, pick: Pick, key: Key) -> tuple[Rows, np.ndarray]:
        rank, count, deal = self.ranks.rank, self.ranks.count, pick.source.deal
        edges = pick.plan.bounds[pick.batch * deal : (pick.batch + 1) * deal + 1].tolist()
        first, total = edges[0], edges[-1] - edges[0]
        if deal == 1:
            edges = [first - (-total * other // count) for other in range(count + 1)]
        start, stop = edges[rank : rank + 2] if rank + 1 < len(edges) else (first, first)
        placeholder = start == stop
        if placeholder:
            start, stop = edges[:2]
        rows = Rows(key, start - first, stop - first, total, count > 1, placeholder)
        return rows, pick.plan.indices[start:stop]

    def _load(self, steps: Iterator[Step]) -> Iterator[tuple[Step, dict[str, Any]]]:
        if not self.num_workers:
            loaded = map(self._fetcher.__getitem__, steps)
            if not self.pin_memory:
                return loaded
            # A copy from unpinned memory waits for the device.
            return ((step, apply_to_collection(data, Tensor, Tensor.pin_memory)) for step, data in loaded)
        self._queue.steps = steps
        if self._workers is not None and self.persistent:
            return iter(self._workers)
        self.close()
        # Workers inherit blocked signals, so a stop sent to the whole process group cannot kill them early.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            with warnings.catch_warnings(action="ignore"):  # more workers than cores is the user's choice
                self._workers = DataLoader(
                    self._fetcher,
                    batch_size=None,
                    sampler=self._queue,
                    num_workers=self.num_workers,
                    collate_fn=_unchanged,
                    pin_memory=self.pin_memory,
                    persistent_workers=True,
                    worker_init_fn=_WorkerStart(os.getpid(), self.worker_init_fn),
                    multiprocessing_context="fork" if sys.platform == "linux" else "spawn",
                    generator=torch.Generator(),
                )
                atexit.register(self.close)
                return iter(self._workers)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def close(self) -> None:
        """End the workers, which no signal does."""
        if self._workers is not None and self._workers._iterator is not None:
            self._workers._iterator._shutdown_workers()  # type: ignore[attr-defined]
        self._workers = None
        set_current(None)
        atexit.unregister(self.close)


def refuse_bad_samples(step: Step) -> None:
    if fatal := [sample for sample in step.bad if sample.substitute is None]:
        raise UserError(f"Cannot load {fatal[0]}")


def _unchanged(value: Any) -> Any:
    return value


@dataclass
class _WorkerStart:
    parent: int
    then: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        threading.Thread(target=self._follow_parent, daemon=True).start()
        if self.then:
            self.then(worker)

    def _follow_parent(self) -> None:
        while os.getppid() == self.parent:
            time.sleep(0.1)
        os._exit(1)
