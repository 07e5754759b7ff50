"""What virtual devices cost in time, and save in memory. The rows for one device use a GPU if there is one."""

import os
import resource
import sys
import tempfile
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import chain
from multiprocessing import get_context
from statistics import median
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
from samestep.launch.rank import keep_freed_memory
from samestep.reporting import console

TURNS, STEPS, ROUNDS = 8, 3, 4
SIZES = {"cpu": (8, 64), "cuda": (128, 224)}  # a virtual device's rows, and an image's side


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
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_before_optimizer_step(self, trainer: pl.Trainer, model: pl.LightningModule, _: Any) -> None:
        if model.device.type == "cuda":
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())


def fit(
    device: str,
    loss: str,
    virtual: int | None = None,
    accumulate: int = 1,
    whole: bool = False,
    steps: int = STEPS,
    rows: int | None = None,
) -> list[float]:
    """The times of its steps, by `samestep.fit` on `virtual` devices or else by stock Lightning."""
    rows, side, clock = rows or SIZES[device][0], SIZES[device][1], Clock()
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
        callbacks=[clock],
        **options,
    )
    if virtual is None:
        trainer.fit(Classifier(loss, side), loader)
    else:
        with tempfile.TemporaryDirectory() as folder:
            samestep.fit(trainer, Classifier(loss, side), loader, folder=folder, virtual_devices=virtual)
    return [later - earlier for earlier, later in zip(clock.times, clock.times[1:], strict=False)]


def step_times(*fits: Callable[[], list[float]]) -> list[float]:
    """Each one's fastest steps, since the machine's load only adds time. Short fits take turns."""
    keep_freed_memory()  # as a run does. Otherwise a fit's time depends on the heap that the last has left
    rounds = [[each() for each in fits] for _ in range(ROUNDS)]
    return [median(sorted(chain(*own))[:5]) for own in zip(*rounds, strict=True)]


def _quietly() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    console.configure(verbose=False)
    warnings.simplefilter("ignore")


def _on_a_rank(rank: int, ranks: int, rendezvous: str) -> list[float]:
    _quietly()
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks), "GROUP_RANK": "0"}
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    dist.init_process_group("gloo", rendezvous, rank=rank, world_size=ranks)
    hows = (("plain", None, 32, 4), ("plain", ranks, 32, 4), ("gather", ranks, 32, 4))
    hows += (("plain", None, 8, 12), ("plain", ranks, 8, 12))
    return step_times(
        *(partial(fit, "cpu", loss, virtual, rows=rows, steps=steps) for loss, virtual, rows, steps in hows)
    )


def _memory(device: str, *how: Any, **options: Any) -> tuple[float, float]:
    """In a fresh process: the most megabytes that were kept for backward at once, and that were used at all."""
    _quietly()
    kept: dict[int, int] = {}  # by address, since several operations keep the same tensor
    most = 0

    def keep(tensor: Tensor) -> Tensor:
        nonlocal most
        storage = tensor.untyped_storage()
        if not isinstance(tensor, torch.nn.Parameter) and storage.data_ptr() not in kept:
            kept[storage.data_ptr()] = storage.nbytes()
            weakref.finalize(storage, kept.pop, storage.data_ptr())
            most = max(most, sum(kept.values()))
        return tensor.detach()

    def resident() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    before = resident()
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        fit(device, *how, **options, steps=1)
    return most / 1e6, (torch.cuda.max_memory_allocated() if device == "cuda" else resident() - before) / 1e6


def rows() -> Iterator[Row]:
    device, spawn = "cuda" if torch.cuda.is_available() else "cpu", get_context("spawn")
    # Memory comes first, since a new process inherits its parent's peak.
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        whole = pool.submit(_memory, device, "plain", whole=True).result()
        for loss in ("plain", "gather"):
            activations, everything = pool.submit(_memory, device, loss, TURNS).result()
            name = f"activations at {TURNS} on one device, against the whole batch: {loss} loss"
            yield Row(name, activations, whole[0], 0.25, "MB", at_most=True)
        yield Row(
            "the same, all memory with weights and optimiser", everything, whole[1], None, "MB", at_most=True
        )

    ranks = min(4, os.cpu_count() or 1)
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(ranks, spawn) as pool:
        work = partial(_on_a_rank, ranks=ranks, rendezvous=f"file://{folder}/rendezvous")
        (stock, plain, gather, small_stock, small), *_ = pool.map(work, range(ranks))
    name = f"{ranks} virtual devices on {ranks} CPU ranks, against plain DDP: 32 rows each"
    yield Row(name, plain, stock, 1.10, at_most=True)
    yield Row("the same, with gather", gather, stock, 1.10, at_most=True)
    yield Row("the same as the first, with 8 rows each", small, small_stock, 1.10, at_most=True)

    _quietly()
    targets = {"plain": 1.10, "samestep.mean": 1.10, "gather": 1.45}
    ours = [partial(fit, device, loss, TURNS) for loss in targets]
    stock, *times = step_times(partial(fit, device, "plain", accumulate=TURNS), *ours)
    for (loss, target), own in zip(targets.items(), times, strict=True):
        yield Row(
            f"{TURNS} on one {device} device, against accumulation: {loss} loss",
            own,
            stock,
            target,
            at_most=True,
        )
