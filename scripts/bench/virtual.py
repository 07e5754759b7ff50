"""What virtual devices cost in time, and save in memory. The rows for one device use a GPU if there is one."""

import os
import resource
import sys
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from tempfile import TemporaryDirectory
from typing import Any

import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torch.nn.functional as F
from measure import Row
from pytorch_lightning.plugins.environments import TorchElasticEnvironment
from pytorch_lightning.strategies import DDPStrategy
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import resnet18

import samestep
from samestep.reporting import console
from samestep.strategy import recompute

TURNS, STEPS, WARM_UP = 8, 20, 3
SIZES = {"cpu": (8, 64), "cuda": (32, 224)}  # a virtual device's rows, and an image's side


class Classifier(pl.LightningModule):
    def __init__(self, loss: str, side: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.net, self.loss, self.side = resnet18(num_classes=128), loss, side

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        # The images are made large on the device, so that loading them takes no time.
        output, labels = self.net(F.interpolate(batch[0], self.side)), batch[1]
        if self.loss == "gather":
            features = F.normalize(samestep.gather(output))
            loss = F.cross_entropy(features @ features.T, torch.arange(len(features), device=self.device))
        elif self.loss == "samestep.mean":
            loss = samestep.mean(F.cross_entropy(output, labels, reduction="none"))
        else:
            loss = F.cross_entropy(output, labels)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters(), fused=True)


class Clock(pl.Callback):
    """Times each step, and then lets the `following` fit take one.

    A shared machine's speed drifts within seconds, by more than the difference to be measured.
    """

    def __init__(self, turn: Any, following: Any) -> None:
        self.turn, self.following, self.times, self.since = turn, following, list[float](), 0.0

    def on_train_batch_start(
        self, trainer: pl.Trainer, model: pl.LightningModule, _: Any, index: int
    ) -> None:
        if index % trainer.accumulate_grad_batches:
            return
        if model.device.type == "cuda":
            torch.cuda.synchronize()
        if self.since:
            self.times.append(time.perf_counter() - self.since)
            self.following.release()
        self.turn.acquire()
        self.since = time.perf_counter()

    def on_train_end(self, *_: Any) -> None:
        self.following.release()

    def on_exception(self, *_: Any) -> None:
        for _step in range(STEPS + 1):  # or the other fits would wait for ever
            self.following.release()


def fit(
    device: str,
    loss: str,
    virtual: int | None = None,
    accumulate: int = 1,
    whole: bool = False,
    steps: int = STEPS,
    rows: int | None = None,
    drops: bool = False,
    callbacks: Sequence[pl.Callback] = (),
) -> None:
    """By `samestep.fit` on `virtual` devices, or else by stock Lightning. With `drops`, memory seems short."""
    recompute.is_short = lambda before, now, turns: drops
    rows, side = rows or SIZES[device][0], SIZES[device][1]
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    size = rows * TURNS * (steps + 1)
    data = TensorDataset(torch.randn(size, 3, 8, 8), torch.randint(128, (size,)))
    loader = DataLoader(data, rows * TURNS if whole else rows, pin_memory=device == "cuda")
    options: dict[str, Any] = dict.fromkeys(
        ("enable_checkpointing", "enable_progress_bar", "enable_model_summary", "logger"), False
    )
    if ranks > 1:
        options |= {
            "strategy": DDPStrategy(gradient_as_bucket_view=True),
            "plugins": [TorchElasticEnvironment()],
        }
    trainer = pl.Trainer(
        accelerator=device,
        devices=ranks,
        max_steps=steps + 1,
        accumulate_grad_batches=accumulate,
        callbacks=list(callbacks),
        **options,
    )
    if virtual is None:
        trainer.fit(Classifier(loss, side), loader)
    else:
        with TemporaryDirectory() as folder:
            samestep.fit(trainer, Classifier(loss, side), loader, folder=folder, virtual_devices=virtual)


def step_times(ranks: int, *fits: Callable[..., None]) -> list[list[float]]:
    """Those of each fit. All run at once, on `ranks` processes each, and take turns step by step."""
    spawn, count = get_context("spawn"), len(fits)
    with (
        spawn.Manager() as manager,
        ProcessPoolExecutor(ranks * count, spawn) as pool,
        TemporaryDirectory() as folder,
    ):
        turns = [[manager.Semaphore(number == 0) for number in range(count)] for _ in range(ranks)]
        running = [
            pool.submit(
                _timed, each, Clock(own[number], own[(number + 1) % count]), rank, ranks, f"{folder}/{number}"
            )
            for rank, own in enumerate(turns)
            for number, each in enumerate(fits)
        ]
        return [each.result()[WARM_UP:] for each in running][:count]


def _quietly() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    console.configure(verbose=False)
    warnings.simplefilter("ignore")


def _timed(fit: Callable[..., None], clock: Clock, rank: int, ranks: int, rendezvous: str) -> list[float]:
    _quietly()
    if ranks > 1:
        os.environ |= {
            "RANK": str(rank),
            "LOCAL_RANK": str(rank),
            "WORLD_SIZE": str(ranks),
            "GROUP_RANK": "0",
        }
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
        dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=ranks)
    fit(callbacks=[clock])
    return clock.times


def _memory(device: str, *how: Any, **options: Any) -> tuple[float, float]:
    """In a fresh process: the most megabytes that were kept for backward at once, and that were used at all."""
    _quietly()
    kept: dict[int, int] = {}  # by address, since several operations keep the same tensor
    most, shapes = 0, {each.shape for each in resnet18(num_classes=128).parameters()}

    def keep(tensor: Tensor) -> Tensor:
        nonlocal most
        storage, address = tensor.untyped_storage(), tensor.const_data_ptr()
        is_a_weight = tensor.shape in shapes
        if not is_a_weight and address not in kept:
            kept[address] = storage.nbytes()
            weakref.finalize(storage, kept.pop, address)
            most = max(most, sum(kept.values()))
        return tensor.detach()

    def resident() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    before = resident()
    # A turn that drops its activations has hooks of its own, which take the place of these.
    recompute.Saved.__setattr__ = lambda saved, name, value: object.__setattr__(  # type: ignore[method-assign]
        saved, name, keep(value) if torch.is_tensor(value) else value
    )
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        fit(device, *how, **options, steps=1)
    return most / 1e6, (torch.cuda.max_memory_allocated() if device == "cuda" else resident() - before) / 1e6


def rows() -> Iterator[Row]:
    device, spawn = "cuda" if torch.cuda.is_available() else "cpu", get_context("spawn")
    # Memory comes first, since a new process inherits its parent's peak.
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        whole = pool.submit(_memory, device, "plain", whole=True).result()
        for loss in ("plain", "gather"):
            activations, everything = pool.submit(_memory, device, loss, TURNS, drops=True).result()
            name = f"activations at {TURNS} on one device, against the whole batch: {loss} loss, memory short"
            yield Row(name, activations, whole[0], 0.25, "MB")
        yield Row("the same, all memory with weights and optimiser", everything, whole[1], None, "MB")

    ranks = min(4, os.cpu_count() or 1)
    hows = (
        ("plain", None, 32),
        ("plain", ranks, 32),
        ("gather", ranks, 32),
        ("plain", None, 8),
        ("plain", ranks, 8),
    )
    fits = [partial(fit, "cpu", loss, virtual, rows=rows) for loss, virtual, rows in hows]
    (stock, plain, gather), (small_stock, small) = step_times(ranks, *fits[:3]), step_times(ranks, *fits[3:])
    name = f"{ranks} virtual devices on {ranks} CPU ranks, against plain DDP: 32 rows each"
    yield Row(name, plain, stock, 1.10)
    yield Row("the same, with gather", gather, stock, 1.10)
    yield Row("the same as the first, with 8 rows each", small, small_stock, 1.10)
    yield from turns_on(device)


def turns_on(device: str) -> Iterator[Row]:
    targets = {"plain": 1.10, "samestep.mean": 1.15, "gather": 1.15, "recomputed gather": 1.5}
    ours = [
        partial(fit, device, loss.removeprefix("recomputed "), TURNS, drops="recomputed" in loss)
        for loss in targets
    ]
    stock, *times = step_times(1, partial(fit, device, "plain", accumulate=TURNS), *ours)
    for (loss, target), own in zip(targets.items(), times, strict=True):
        yield Row(
            f"{TURNS} on one {device} device, against accumulation: {loss} loss",
            own,
            stock,
            target,
        )
