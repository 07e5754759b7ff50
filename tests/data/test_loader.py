import os
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import toy

from samestep.data.combine import Combination
from samestep.data.fetch import fetch
from samestep.data.loader import Loader
from samestep.data.samplers import RandomSampler
from samestep.data.source import Source
from samestep.system.devices.ranks import Ranks
from samestep.system.devices.rows import Rows
from samestep.system.devices.virtual import VirtualDevices


class Batched:
    def __len__(self):
        return 22

    def load_batch(self, indices, rows):
        return {
            "image": torch.from_numpy(rows.uniform(2, 3) + rows.uniform(1, 1)),
            "pid": torch.tensor(os.getpid()),
        }


def loader(dataset, workers=0, ranks=Ranks()):
    return Loader(
        Combination(Source("train", dataset, RandomSampler(22, 6))),
        (0,),
        VirtualDevices(ranks, ranks.world_size),
        num_workers=workers,
    )


@pytest.mark.slow
@pytest.mark.parametrize("dataset", [toy.read().train, Batched()], ids=["by sample", "by batch"])
def test_random_data_depends_on_neither_workers_nor_ranks(dataset):
    def images(*arguments):
        made = loader(dataset, *arguments)
        loaded = [batch["image"] for batch in made]
        made.close()
        return loaded

    expected = images()
    assert len({image.sum().item() for batch in expected for image in batch}) == 22
    torch.testing.assert_close(images(3), expected, rtol=0, atol=0)
    shares = zip(*(images(rank % 2, Ranks(rank, 4)) for rank in range(4)), strict=True)
    torch.testing.assert_close(list(map(torch.cat, shares)), expected, rtol=0, atol=0)


def test_workers_persist_and_an_abandoned_pass_leaves_nothing_behind():
    made = loader(Batched(), workers=2)
    first = list(made)
    next(iter(made))
    again = list(made)
    made.close()
    assert (
        {batch["pid"].item() for batch in first} == {batch["pid"].item() for batch in again} != {os.getpid()}
    )
    torch.testing.assert_close([b["image"] for b in again], [b["image"] for b in first], rtol=0, atol=0)


def test_the_worker_count_follows_the_cores_and_ranks(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    dataset = Batched()
    assert loader(dataset, workers=None).num_workers == 3
    dataset.in_memory = True
    assert loader(dataset, workers=None).num_workers == 0


@dataclass
class Record:
    field: object


@pytest.mark.parametrize(
    ("sample", "problem"),
    [
        (None, "sample is None"),
        ((1, [2, None]), "sample[1][1] is None"),
        ({"a": Record({"b": None})}, "sample['a']['field']['b'] is None"),
        (np.array([1, None]), "sample[1] is None"),
    ],
)
def test_none_is_found_at_any_depth(sample, problem):
    loaded = fetch(
        Source("s", [0, sample], RandomSampler(2, 2)), np.arange(2), Rows((), 0, 2, 2), replace=False
    )
    assert loaded.data is None and [(bad.index, bad.problem.partition(". If")[0]) for bad in loaded.bad] == [
        (1, problem)
    ]
