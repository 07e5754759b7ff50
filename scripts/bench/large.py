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
from typing import Any

import jobs
import psutil
import pytorch_lightning as pl
from measure import Row

from samestep.resume.store import Activity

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
            with Path("pauses").open("a") as file:
                print(time.perf_counter() - self.since, file=file)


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
            "pauses": list(map(float, Path("pauses").read_text().split())) if Path("pauses").exists() else [],
        }


def run(*overrides: str) -> dict[str, Any]:
    """In a process of its own, whose only children are the ranks."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_run, *overrides).result()


def rows() -> Iterator[Row]:
    if psutil.virtual_memory().available < NEEDED:
        return print(f"The suite `large` is left out, as it needs {NEEDED / 1e9:.0f} GB.", file=sys.stderr)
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
        first, *pauses = run(*saving, *more)["pauses"]
        waiting, copying = pauses[0:-1:2], pauses[1::2]
        yield Row(f"a background save's pause on {name}, against a whole save", copying, waiting, 0.25, "s")
        yield Row("the same for the first, whose memory is new", first, waiting, None, "s")
