"""Whole commands, from their start to their exit, against a stock Lightning script that trains for one step."""

import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path

from measure import Row, race

SRC = Path(__file__).resolve().parents[2] / "src"
STOCK = """
import pytorch_lightning as pl
from pytorch_lightning.demos.boring_classes import BoringModel
pl.Trainer(max_steps=1, accelerator="cpu").fit(BoringModel())
"""
ROADS = ("dataset=roads", "trainer.accelerator=cpu")
LATENCY = 0.1  # seconds, of each request to the bucket
FURTHER = 6  # jobs of the longer sweep


def rows() -> Iterator[Row]:
    mock = runpy.run_path(str(SRC.parent / "tests/mock_bucket.py"))["MockBucket"]
    with tempfile.TemporaryDirectory() as folder, mock(LATENCY) as bucket:
        yield from _rows(folder, os.environ | bucket.environment)


def _rows(folder: str, environment: dict[str, str]) -> Iterator[Row]:
    environment |= {"SAMESTEP_OUTPUTS": folder, "WANDB_MODE": "offline"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    numbers = count(1)

    def python(*arguments: object, code: int = 0) -> None:
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == code, done.stderr

    def train(*overrides: str, steps: int = 1) -> None:
        python(SRC / "train.py", *ROADS, f"trainer.max_steps={steps}", *overrides)

    def new_sweep(jobs: int) -> None:
        train("--multirun", "seed=" + ",".join(str(next(numbers)) for _ in range(jobs)))

    def same_sweep(jobs: int) -> None:
        train("--multirun", f"seed=range(1000,{1000 + jobs})")

    def fork() -> None:
        train("resume.fork=run/checkpoints/last.ckpt", f"optimizer.lr={next(numbers)}e-5", steps=2)

    def export() -> None:
        python(SRC / "export.py", "checkpoint=run", f"output={next(numbers)}.model")

    train("run.dir=run")
    same_sweep(1)
    same_sweep(1 + FURTHER)
    commands = {
        "--help": (partial(python, SRC / "train.py", "--help"), 0.25),
        "a misspelt option": (partial(python, SRC / "train.py", "sampler=identy", code=2), 0.25),
        "a run of one step, with wandb and the report": (lambda: train(f"seed={next(numbers)}"), 1.1),
        "a fork of it": (fork, None),
        "eval.py": (partial(python, SRC / "eval.py", "checkpoint=run"), None),
        "export.py": (export, None),
        "debug=verify": (partial(python, SRC / "train.py", *ROADS, "debug=verify"), 2.5),
    }
    sweeps = [partial(sweep, jobs) for sweep in (new_sweep, same_sweep) for jobs in (1, 1 + FURTHER)]
    stock, new, more_new, same, more_same, *times = race(
        partial(python, "-c", STOCK), *sweeps, *(command for command, _ in commands.values()), rounds=3
    )
    for (name, (_, target)), own in zip(commands.items(), times, strict=True):
        yield Row(name, own, stock, target)
    yield Row("each further job of a sweep", (more_new - new) / FURTHER, stock, 0.15)
    yield Row("each finished job that a sweep skips", (more_same - same) / FURTHER, stock, 0.03)

    run, crowded = Path(folder, "run"), Path(folder, ".crowded")
    for number in range(1000):  # every other one in a sweep
        place = crowded / (f"sweep-{number // 20}" if number % 2 else "") / f"roads-stid-{number:010}"
        shutil.copytree(run, place, ignore=shutil.ignore_patterns("checkpoints", "wandb", "report.html"))
    places = (Path(folder, ".empty"), crowded)
    cache = f"paths.cache={folder}/.cache"
    among_few, among_many = race(
        *(
            lambda place=place: train(f"seed={next(numbers)}", f"paths.outputs={place}", cache)
            for place in places
        ),
        rounds=3,
    )
    yield Row("a run of one step among 1,000 runs, against among none", among_many, among_few, None)

    def epoch(*overrides: str) -> None:
        train(f"seed={next(numbers)}", "trainer.max_epochs=1", *overrides, steps=-1)

    saving = partial(epoch, "resume.every_n_steps=10")
    federated = ("federation=fedavg", "federation.clients=4", "federation.rounds=1")
    on_disk, in_bucket = race(saving, partial(saving, "paths.outputs=s3://bucket/runs"), rounds=3)
    yield Row("an epoch that saves every 10 steps to a bucket, against to the disk", in_bucket, on_disk, None)
    central, round_of_4 = race(epoch, lambda: train(f"seed={next(numbers)}", *federated, steps=-1), rounds=3)
    yield Row("a federated round of 4 clients, against a central epoch", round_of_4, central, None)

    def beside_other_work(after: int) -> None:
        spin = [sys.executable, "-c", f"import time\ntime.sleep({after})\nwhile True: pass"]
        with ExitStack() as stack:
            for _ in range(os.cpu_count() or 1):
                stack.callback(stack.enter_context(subprocess.Popen(spin)).kill)
            epoch()

    alone, *shared = race(epoch, *(partial(beside_other_work, after) for after in (0, 2)), rounds=3)
    for when, own in zip(("from its start", "from two seconds on"), shared, strict=True):
        yield Row(f"an epoch beside a busy process for each core, {when}, against alone", own, alone, None)
