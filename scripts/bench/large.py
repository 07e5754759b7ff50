"""A GPT of 300 million parameters with AdamW, on CPU ranks: memory under FSDP, and the pause of a save."""

import contextlib
import json
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, ClassVar

import jobs
import psutil
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from measure import Row
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from samestep.config.build.data import read_dataset
from samestep.fsdp.sharded import CAREFUL_STEPS
from samestep.resume.store import Activity
from samestep.tasks.language.gpt import GPT

DATA = ("dataset=text_windows", f"dataset.path='{Path(__file__).resolve()}'", "dataset.context=16")
MODEL = ("model.layers=24", "model.width=1024", "model.heads=16", "scheduler=none")
SETTINGS = (*DATA, *MODEL, "loader.batch_size=4", "loader.num_workers=0", "resume.every_n_seconds=null")
NEEDED = 16e9  # bytes


class Pauses(pl.Callback):
    """Saves go to the background and the foreground in turn. Each begins when the one before is done."""

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        resume = trainer.checkpointer
        while resume.store.activity != Activity.IDLE:
            time.sleep(0.05)
        trainer.strategy.barrier()
        resume.policy.background = trainer.global_step % 2 == 1
        self.since = time.perf_counter()

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step and trainer.is_global_zero:
            with Path("times").open("a") as file:
                print(time.perf_counter() - self.since, file=file)


class BesidePlainFSDP(pl.Callback):
    """After each step of the run, a model like it takes one in a plain loop, under torch's own `fully_shard`."""

    plain: ClassVar[
        list[Any]
    ] = []  # that model and its optimiser, which as attributes a checkpoint would hold

    def on_train_start(self, trainer: pl.Trainer, _: Any) -> None:
        model = GPT(**read_dataset(jobs.job(*SETTINGS).cfg["dataset"]).facts, layers=4, heads=16, width=512)
        for unit in (*model.blocks, model):
            fully_shard(unit, mesh=init_device_mesh("cpu", (trainer.world_size,)))
        self.plain.extend([model, torch.optim.AdamW(model.parameters())])
        self.since = time.perf_counter()

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        model, optimizer = self.plain
        began, tokens = time.perf_counter(), torch.randint(model.tokenizer.size, (2, 17))
        F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        if trainer.is_global_zero:
            with Path("times").open("a") as file:
                print(began - self.since, time.perf_counter() - began, file=file)
        self.since = time.perf_counter()


def _run(*overrides: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(name):
        jobs.run(*SETTINGS, *overrides)
        # Of the largest rank, from its start to its end. macOS counts bytes, and Linux kilobytes.
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (
            1 if sys.platform == "darwin" else 1024
        )
        return {
            "peak": peak / 1e9,
            "losses": [json.loads(line)["loss"] for line in Path("run/trace.jsonl").read_text().splitlines()],
            "times": list(map(float, Path("times").read_text().split())) if Path("times").exists() else [],
        }


def run(*overrides: str) -> dict[str, Any]:
    """In a process of its own, whose only children are the ranks."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_run, *overrides).result()


def rows() -> Iterator[Row]:
    smaller = (
        "model.layers=4",
        "model.width=512",
        "trainer.devices=2",
        "trainer.fsdp=true",
        "trainer.max_steps=40",
    )
    times = run(*smaller, f"+callbacks.plain._target_={__name__}.BesidePlainFSDP")["times"][
        2 * CAREFUL_STEPS :
    ]
    yield Row(
        "a step under FSDP on 2 ranks, against a plain loop with fully_shard", times[::2], times[1::2], 1.1
    )
    if psutil.virtual_memory().available < NEEDED:
        return print(f"The rest of `large` is left out, as it needs {NEEDED / 1e9:.0f} GB.", file=sys.stderr)
    brief = ("trainer.max_steps=3", "resume.every_n_steps=2")
    four = (*brief, "trainer.devices=4", "trainer.fsdp=true")
    # A rank of DDP holds as much on any number of ranks, and four of them would not fit in 24 GB.
    plain = run(*brief, "trainer.devices=2", "resume.background=false")
    sharded = run(*four, "resume.background=false")
    assert all(abs(one - other) < 1e-3 for one, other in zip(plain["losses"], sharded["losses"], strict=True))
    yield Row("a rank's peak memory under FSDP on 4, against DDP", sharded["peak"], plain["peak"], 0.45, "GB")
    peak = run(*four, "resume.background=true")["peak"]
    yield Row("the same, with the copy for a background save", peak, plain["peak"], None, "GB")
    saving = (
        "trainer.max_steps=9",
        "resume.every_n_steps=1",
        f"+callbacks.pauses._target_={__name__}.Pauses",
    )
    for name, more in {"one device": (), "FSDP on 2": ("trainer.devices=2", "trainer.fsdp=true")}.items():
        first, *pauses = run(*saving, *more)["times"]
        waiting, copying = pauses[0:-1:2], pauses[1::2]
        yield Row(f"a background save's pause on {name}, against a whole save", copying, waiting, 0.25, "s")
        yield Row("the same for the first, whose memory is new", first, waiting, None, "s")
