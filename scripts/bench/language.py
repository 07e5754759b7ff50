"""The steps of `experiment=shakespeare_char`, against the same model and recipe in a plain PyTorch loop."""

import contextlib
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import jobs
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from measure import Row

from samestep.config.build.data import read_dataset
from samestep.tasks.language.data import python_docs
from samestep.tasks.language.gpt import GPT

STEPS, TURN = 400, 10
SETTINGS = ("experiment=shakespeare_char", "dataset.path=input.txt", f"trainer.max_steps={STEPS}")


class PlainLoop:
    """As nanoGPT runs on a CPU. `fused` gives it the faster AdamW, which nanoGPT takes only on a GPU."""

    def __init__(self, fused: bool) -> None:
        facts = read_dataset(jobs.job(*SETTINGS).cfg["dataset"]).facts
        self.model = GPT(**facts, layers=4, heads=4, width=128)
        self.tokens = torch.from_numpy(self.model.tokenizer.encode(Path("input.txt").read_text()))
        groups = self.model.parameter_groups(1e-3, 0.1)
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0.1, fused=fused)
        self.losses: list[float] = []

    def step(self) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = 1e-3 * min(1, (len(self.losses) + 1) / 100)
        starts = torch.randint(len(self.tokens) - 64, (12,))
        windows = torch.stack([self.tokens[start : start + 65] for start in starts])
        loss = F.cross_entropy(self.model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())


class TakingTurns(pl.Callback):
    """After every few steps of the run, each plain loop takes as many. All between two such moments is the run's."""

    loops: list[PlainLoop]
    times: list[list[float]]

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step % TURN == 0:
            self.times.append([time.perf_counter()])
            for loop in self.loops:
                for _step in range(TURN):
                    loop.step()
                self.times[-1].append(time.perf_counter())


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(name):
        python_docs("docs", context=64)
        next(Path("docs").glob("*.txt")).rename("input.txt")
        TakingTurns.loops, TakingTurns.times = [PlainLoop(fused=False), PlainLoop(fused=True)], []
        jobs.run(*SETTINGS, f"+callbacks.turns._target_={__name__}.TakingTurns")
        losses = [json.loads(line)["loss"] for line in Path("run/trace.jsonl").read_text().splitlines()]
    for loop in TakingTurns.loops:
        assert len(loop.losses) == STEPS and abs(median(loop.losses[80:120]) - median(losses[80:120])) < 0.1
    times = torch.tensor(TakingTurns.times, dtype=torch.float64).flatten()
    ours, plain, fused = (times[2:].diff().view(-1, 3).T * 1000 / TURN).tolist()
    yield Row("a step of shakespeare_char, against a plain loop", ours, plain, 1, "ms")
    yield Row("the same, where that too has the fused AdamW", ours, fused, None, "ms")
