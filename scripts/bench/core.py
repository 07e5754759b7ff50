"""The core's benchmarks: planning, resuming, and the cost of a step."""

import random
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from measure import Row, race
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import samestep
from samestep.data.combine import Combination
from samestep.data.loader import Loader, Place
from samestep.data.module import DataModule, Sources
from samestep.data.samplers import IdentitySampler, RandomSampler, SequentialSampler
from samestep.data.source import Source
from samestep.reporting.history import History
from samestep.resume import record
from samestep.resume.store import Store
from samestep.system import signals
from samestep.trainer.check import Check
from samestep.trainer.checkpointer import Checkpointer, Policy
from samestep.trainer.fit_loop import EpochLoop
from samestep.trainer.script import trainer_class
from samestep.trainer.trainer import Options

PAIRS, PEOPLE, BATCH, K = 68_126, 11_003, 64, 4  # CUHK-PEDES's training split


def rows() -> Iterator[Row]:
    yield identity_plan()
    yield from first_batch()
    yield step(width=1024, target=1.05)
    yield step(width=16, target=None)
    yield check("an MLP of width 1024", _network(1024), 1024)
    yield check("50 thin blocks with BatchNorm", _deep_network(16), 16)


def listed_plan(members: dict[int, list[int]]) -> list[list[int]]:
    """The usual P x K sampler, without its slowest habit, which is to copy the identities for every draw."""
    groups = {}
    for person, own in members.items():
        own = random.sample(own, len(own)) if len(own) >= K else random.choices(own, k=K)
        groups[person] = [own[start : start + K] for start in range(0, len(own) - K + 1, K)]
    left, batches = list(groups), []
    while len(left) >= BATCH // K:
        batches.append([])
        for person in random.sample(left, BATCH // K):
            batches[-1] += groups[person].pop()
            if not groups[person]:
                left.remove(person)
    return batches


def identity_plan() -> Row:
    labels = np.concatenate(
        [np.arange(PEOPLE).repeat(2), np.random.default_rng(0).integers(PEOPLE, size=PAIRS - 2 * PEOPLE)]
    )
    members = defaultdict(list)
    for index, person in enumerate(labels.tolist()):
        members[person].append(index)
    sampler = IdentitySampler(labels, BATCH, K)
    ours, theirs = sampler.plan(0).indices.reshape(-1, BATCH), np.array(listed_plan(members))
    assert len(theirs) <= len(ours) <= 1.01 * len(theirs)
    for plan in (ours, theirs):
        assert all(set(np.unique(labels[batch], return_counts=True)[1]) == {K} for batch in plan)
    mine, baseline = race(partial(sampler.plan, 1), partial(listed_plan, members), rounds=7)
    return Row("identity plan, 68,126 pairs of 11,003 people", mine, baseline, 0.05)


class Samples(Dataset[Tensor]):
    """Far cheaper to load than an image, which favours the loader that is replayed."""

    def __len__(self) -> int:
        return PAIRS

    def __getitem__(self, index: int) -> Tensor:
        return torch.full((3, 32, 32), float(index))


def first_batch() -> Iterator[Row]:
    late = int(0.99 * PAIRS / BATCH)

    def ours(start: int) -> Any:
        source = Source("train", Samples(), RandomSampler(PAIRS, BATCH))
        loader = Loader(Combination(source), (0,), num_workers=0)
        loader.start = Place(0, start)
        return next(iter(loader))

    def stock(kind: Any = DataLoader) -> Any:
        return kind(Samples(), BATCH, shuffle=True, generator=torch.Generator().manual_seed(0))

    def replay() -> Any:
        return next(batch for number, batch in enumerate(stock()) if number == late)

    def stateful() -> Any:
        loader = stock(StatefulDataLoader)
        loader.load_state_dict(state)
        return next(iter(loader))

    running = stock(StatefulDataLoader)
    batches = iter(running)
    for _ in range(late):
        next(batches)
    state = running.state_dict()
    assert torch.equal(stateful(), next(batches))
    assert ours(late)[:, 0, 0, 0].tolist() == RandomSampler(PAIRS, BATCH).plan(0)[late].tolist()
    resumed, fresh, restored = race(partial(ours, late), partial(ours, 0), stateful, rounds=41)
    yield Row("first batch, resuming at 99 % against 0 %", resumed, fresh, 1.2)
    yield Row("the same, against replaying a DataLoader", *race(partial(ours, late), replay), None)
    yield Row("the same, against StatefulDataLoader", resumed, restored, None)


class Ready:
    """The same batches that the stock run is given, with as little loading as a data set can have."""

    in_memory = True

    def __init__(self, batches: list[tuple[Tensor, Tensor]]) -> None:
        self.batches = batches

    def __len__(self) -> int:
        return len(self.batches) * BATCH

    def load_batch(self, indices: np.ndarray, rows: Any) -> tuple[Tensor, Tensor]:
        return self.batches[indices[0] // BATCH]


def _network(width: int) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(width, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 10)
    )


def _deep_network(width: int) -> nn.Module:
    blocks = [nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.GELU()) for _ in range(50)]
    return nn.Sequential(*blocks, nn.Linear(width, 10))


class Ours(samestep.Task):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.net = _network(width)
        self.optimizers_for = lambda task: torch.optim.Adam(task.parameters(), fused=True)

    def loss(self, batch: Any) -> Tensor:
        return samestep.mean(F.cross_entropy(self.net(batch[0]), batch[1], reduction="none"))


class Stock(pl.LightningModule):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.net = _network(width)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("train/loss", loss)
        return loss

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters(), fused=True)


class Turns(pl.Callback):
    """Times a fit from one batch's start to the next one's, and then lets another fit take a step.

    A shared machine's speed drifts by more than the difference to be measured, so the two must be close in time.
    """

    other: "Turns"

    def __init__(self) -> None:
        self.turn, self.times, self.since = threading.Semaphore(0), list[float](), 0.0

    def on_train_batch_start(self, *_: Any) -> None:
        if self.since:
            self.times.append(time.perf_counter() - self.since)
        self.other.turn.release()
        self.turn.acquire()
        self.since = time.perf_counter()

    def on_train_end(self, *_: Any) -> None:
        self.other.turn.release(1000)

    on_exception = on_train_end


def step(width: int, target: float | None, device: str = "cpu") -> Row:
    batches = [(torch.randn(BATCH, width), torch.randint(10, (BATCH,))) for _ in range(600)]
    options: dict[str, Any] = {
        "max_epochs": 1,
        "accelerator": device,
        "devices": 1,
        "log_every_n_steps": 10,
        "limit_val_batches": 0,
    }
    options |= dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    ours, stock, mine, theirs = Ours(width), Stock(width), Turns(), Turns()
    mine.other, theirs.other = theirs, mine
    with tempfile.TemporaryDirectory() as folder, signals.deferred(), ThreadPoolExecutor(2) as pool:
        history, dataset = History(Path(folder)), Ready(batches)
        source = Source("train", dataset, SequentialSampler(len(dataset), BATCH))
        guarded = trainer_class("pytorch_lightning")(callbacks=[mine], logger=history, **options)
        guarded.options = Options(say=None, policy=Policy(every_n_seconds=600))
        guarded.options.checkpointer = Checkpointer(Store(Path(folder)), history)
        plain = pl.Trainer(callbacks=[theirs], logger=pl.loggers.CSVLogger(folder), **options)

        def fit(trainer: pl.Trainer, model: pl.LightningModule, data: Any) -> None:
            torch.set_num_threads(1)
            trainer.fit(model, data)

        first = pool.submit(fit, guarded, ours, DataModule(Sources(Combination(source))))
        first.add_done_callback(lambda _: theirs.turn.release())
        theirs.turn.acquire()  # the first has reached its first batch, and waits there for the second
        second = pool.submit(fit, plain, stock, DataLoader(batches, batch_size=None))
        first.result(), second.result()
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    # Means over ten steps, so that the stock logger's every tenth step counts.
    own, baseline = (np.reshape(each.times[:590], (-1, 10)).mean(axis=1) for each in (mine, theirs))
    return Row(f"training step with every guarantee on, MLP of width {width}", own, baseline, target)


def check(name: str, network: nn.Module, width: int) -> Row:
    """The time within the check is measured directly, as two fits would differ by more than that by chance."""
    seconds = {"check": 0.0, "loop": 0.0}

    def timed(part: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            began = time.perf_counter()
            result = method(*args, **kwargs)
            seconds[part] += time.perf_counter() - began
            return result

        return call

    model, samples = Stock(width), 1200 * BATCH
    model.net = network
    loader = DataLoader(TensorDataset(torch.randn(samples, width), torch.randint(10, (samples,))), BATCH)
    quiet: dict[str, Any] = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        stack.enter_context(patch.object(EpochLoop, "run", timed("loop", EpochLoop.run)))
        for method in ("before_save", "before_batch", "after_batch"):
            stack.enter_context(patch.object(Check, method, timed("check", getattr(Check, method))))
        options = {"max_epochs": 1, "accelerator": "cpu", "enable_model_summary": False} | quiet
        trainer_class("pytorch_lightning")(folder=folder, every_n_steps=200, **options).fit(model, loader)
        assert [each.step for each in record.read(Path(folder))] == [800, 801, 1000, 1001]
    without = seconds["loop"] - seconds["check"]
    return Row(f"the resume's check, saving every 200 steps, {name}", seconds["loop"], without, 1.01)
