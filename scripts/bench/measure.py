"""How the benchmarks time a pair, and what they report."""

import gc
import multiprocessing
import os
import platform
import random
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike

from samestep.system.children import Child


@dataclass
class Row:
    """`ours` and `baseline` are costs in `unit`, one for each round. The ratio, ours / baseline, should not pass
    `target`. A row without one is there for comparison.
    """

    name: str
    ours: ArrayLike
    baseline: ArrayLike
    target: float | None
    unit: str = "s"

    def ratios(self) -> list[float]:
        """The first quartile, the median and the third quartile. Each round is held against its own baseline."""
        return np.quantile(np.divide(self.ours, self.baseline), [0.25, 0.5, 0.75]).tolist()

    @property
    def ratio(self) -> float:
        return self.ratios()[1]

    @property
    def met(self) -> bool | None:
        return None if self.target is None else self.ratio <= self.target


def race(
    *runners: Callable[[], object], rounds: int = 5, clock: Callable[[], float] = time.perf_counter
) -> list[np.ndarray]:
    """Each runner's time in each round. They take turns, so that a change in the machine's load hits all alike."""
    times: list[list[float]] = [[] for _ in runners]
    entries = list(zip(runners, times, strict=True))
    for number in range(rounds):
        # Whoever follows another finds its caches and its heap, so the order varies too.
        for runner, own in random.Random(number).sample(entries, len(entries)):
            start = clock()
            runner()
            own.append(clock() - start)
    return list(map(np.array, times))


def on_one_core(*runners: Callable[[], object], rounds: int = 5) -> list[np.ndarray]:
    """Each runner's CPU time in each round, after one to warm up. They run at once, in forks that share a core.

    A virtual machine's speed drifts by a tenth within seconds. This way they take turns every few milliseconds.
    """
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(len(runners))

    def timed(runner: Callable[[], object]) -> np.ndarray:
        if sys.platform == "linux":
            os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
        runner()
        gc.collect()
        gc.freeze()  # or one round in five would pay for a walk through all modules
        times = []
        for _ in range(rounds):
            barrier.wait(timeout=600)
            start = time.process_time()
            runner()
            times.append(time.process_time() - start)
        return np.array(times)

    return [each.answer() for each in [Child(partial(timed, runner)) for runner in runners]]


def processor() -> str:
    """Its name, its family, and the vector instructions that torch uses on it. Many ratios depend on them."""
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", info.read_text() if info.exists() else "", re.MULTILINE))
    name = fields.get("model name") or platform.processor() or platform.machine()
    family = f"family {fields['cpu family']}, model {fields['model']}, " if "cpu family" in fields else ""
    return f"{name} ({family}{torch.backends.cpu.get_cpu_capability()})"
