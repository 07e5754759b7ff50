"""How the benchmarks time a pair, and what they report."""

import platform
import random
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import torch


@dataclass
class Row:
    """`ours` and `baseline` are costs in `unit`, so less is better.

    The ratio is a speed-up, baseline / ours, that should reach `target`. With `at_most` it is a cost,
    ours / baseline, that should not pass it. A row without a target is there for comparison.
    """

    name: str
    ours: float
    baseline: float
    target: float | None
    unit: str = "s"
    at_most: bool = False

    @property
    def ratio(self) -> float:
        return self.ours / self.baseline if self.at_most else self.baseline / self.ours

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        return self.ratio <= self.target if self.at_most else self.ratio >= self.target


def race(
    *runners: Callable[[], object], rounds: int = 5, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    """Each runner's median time. They take turns, so that a change in the machine's load hits all alike."""
    times: list[list[float]] = [[] for _ in runners]
    entries = list(zip(runners, times, strict=True))
    for number in range(rounds):
        # Whoever follows another finds its caches and its heap, so the order varies too.
        for runner, own in random.Random(number).sample(entries, len(entries)):
            start = clock()
            runner()
            own.append(clock() - start)
    return [median(own) for own in times]


def processor() -> str:
    """Its name, its family, and the vector instructions that torch uses on it. Many ratios depend on them."""
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", info.read_text() if info.exists() else "", re.MULTILINE))
    name = fields.get("model name") or platform.processor() or platform.machine()
    family = f"family {fields['cpu family']}, model {fields['model']}, " if "cpu family" in fields else ""
    return f"{name} ({family}{torch.backends.cpu.get_cpu_capability()})"
