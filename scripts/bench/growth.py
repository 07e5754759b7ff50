"""How planning, start-up and the loader's memory grow with the data and with the workers."""

import multiprocessing
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch
from measure import Row, race
from numpy.typing import ArrayLike

from samestep.data.combine import Combination
from samestep.data.loader import Loader
from samestep.data.samplers import IdentitySampler, RandomSampler, WeightedSampler
from samestep.data.source import Source

SMALL, LARGE, BATCH = 1_000_000, 10_000_000, 64


class Labelled:
    def __init__(self, size: int) -> None:
        self.labels = np.random.default_rng(0).integers(size // 6, size=size)

    def __len__(self) -> int:
        return len(self.labels)

    def load_batch(self, indices: np.ndarray, rows: Any) -> torch.Tensor:
        return torch.from_numpy(self.labels[indices])


def _unique_megabytes() -> float:
    """Of this process and its workers, with a page that they share counted once."""
    me = psutil.Process()
    return (
        sum(getattr(info := each.memory_full_info(), "pss", info.uss) for each in [me, *me.children()]) / 1e6
    )


def _load(size: int, workers: int) -> tuple[float, float]:
    """In a fresh process: the seconds to the first batch, and the memory added after 500."""
    before = _unique_megabytes()
    dataset = Labelled(size)
    start = time.perf_counter()
    loader = Loader(
        Combination(Source("train", dataset, IdentitySampler(dataset.labels, BATCH))),
        (0,),
        num_workers=workers,
    )
    batches = iter(loader)
    next(batches)
    seconds = time.perf_counter() - start
    for _ in range(500):
        next(batches)
    added = _unique_megabytes() - before
    loader.close()
    return seconds, added


def _fresh(size: int, workers: int) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_load, size, workers).result()


def rows() -> Iterator[Row]:
    sets = Labelled(LARGE), Labelled(SMALL)
    samplers = {
        "random": lambda data: RandomSampler(len(data), BATCH),
        "weighted": lambda data: WeightedSampler(len(data), BATCH, labels=data.labels),
        "identity": lambda data: IdentitySampler(data.labels, BATCH),
    }
    # Once the indices leave the CPU's cache, no shuffle grows in step with them. So growth is held against NumPy's.
    bare = [partial(np.random.default_rng(0).permutation, len(data)) for data in sets]
    for name, make in samplers.items():
        large, small, bare_large, bare_small = race(*(partial(make(data).plan, 0) for data in sets), *bare)
        yield _growth(f"{name} plan", large / small, bare_large / bare_small)
    small_run, large_run, four_workers = _fresh(SMALL, 1), _fresh(LARGE, 1), _fresh(LARGE, 4)
    yield _growth("start-up to the first batch", large_run[0] / small_run[0], bare_large / bare_small)
    yield Row("loader memory, 10 million samples against 1 million", large_run[1], small_run[1], 10, "MB")
    for index, (name, unit) in enumerate([("start-up to the first batch", "s"), ("loader memory", "MB")]):
        yield Row(f"{name}, 4 workers against 1", four_workers[index], large_run[index], 4, unit)


def _growth(work: str, ours: ArrayLike, permutation: ArrayLike) -> Row:
    name = f"{work}, growth from 1 to 10 million samples, against that of NumPy's permutation"
    return Row(name, ours, permutation, 1.2, "times")
