"""Short cuts in loading give what seeding for each sample and stacking them does."""

import functools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate

from samestep.data.fetch import fetch
from samestep.data.samplers import SequentialSampler
from samestep.data.source import Source
from samestep.system.devices.rows import Rows
from samestep.system.devices.seeding import reseed


class Made(Dataset):
    def __init__(self, sample):
        self.sample = sample

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return self.sample(index)


def batches(dataset, collate=default_collate):
    source = Source("a", dataset, SequentialSampler(len(dataset), 8), collate, plain=True)
    for batch, indices in enumerate(np.arange(len(dataset)).reshape(-1, 8)):
        yield fetch(source, indices, Rows((7, batch), 8, 16, 16), replace=False)


def plain_batches(dataset, collate=default_collate):
    for batch in range(len(dataset) // 8):
        samples = []
        for row in range(8):
            reseed(7, batch, 8 + row)
            samples.append(dataset[8 * batch + row])
        yield collate(samples)


def put_back(get_state, draw, set_state):
    state, number = get_state(), draw()
    set_state(state)
    return number


SAMPLES = {
    "nothing": lambda index: index,
    "torch": lambda index: torch.rand(()).item(),
    "torch's seed": lambda index: torch.initial_seed(),
    "torch, late": lambda index: torch.rand(()).item() if index == 45 else 0,
    "torch's seed, late": lambda index: torch.initial_seed() if index == 45 else 0,
    "torch's generator": lambda index: torch.default_generator.initial_seed(),
    "numpy, jumped": lambda index: np.random.get_bit_generator().jumped().random_raw(),
    "torch, then python": lambda index: torch.rand(()).item() + (random.random() if index > 40 else 0),
    "torch, put back": lambda index: torch.random.fork_rng()(torch.rand)(()).item(),
    "python, put back": lambda index: put_back(random.getstate, random.random, random.setstate),
    "numpy, put back": lambda index: put_back(np.random.get_state, np.random.rand, np.random.set_state),
    "python": lambda index: random.random(),
    "python, late": lambda index: random.random() if index == 45 else 0,
    "numpy, late": lambda index: np.random.normal() if index % 20 == 19 else 0,
    "a last row": lambda index: random.random() if index % 8 == 7 else 0,
}


@pytest.mark.parametrize("name", SAMPLES)
def test_samples_and_collate_draw_as_if_all_were_seeded_for_each(name):
    def collate(samples):
        return [*samples, random.random(), np.random.rand(), torch.rand(()).item()]

    dataset = Made(SAMPLES[name])
    assert [each.data for each in batches(dataset, collate)] == list(plain_batches(dataset, collate))


def test_samples_that_draw_nothing_are_loaded_once_and_not_seeded_for(monkeypatch):
    loaded, seeded = [], set()
    monkeypatch.setattr(random, "seed", lambda seed, real=random.seed: seeded.add(seed) or real(seed))
    list(batches(Made(lambda index: loaded.append(index) or index)))
    assert loaded == list(range(64)) and len(seeded) == 16 + 8 + 1  # the first, each batch's last, and any


def test_only_the_sample_that_first_draws_is_loaded_again(caplog):
    loaded = []
    list(batches(Made(lambda index: loaded.append(index) or (index > 42 and random.random()))))
    assert loaded == [*range(44), *range(43, 64)] and not caplog.records
    list(batches(Made(functools.cache(SAMPLES["python, late"]))))
    assert "its data set keeps the result" in caplog.text


def test_a_sample_that_fails_for_a_number_of_another_seed_is_no_bad_one():
    reseed(7, 5, 8 + 5)
    own = random.random()
    dataset = Made(lambda index: 1 / (index != 45 or random.random() == own))
    assert [each.bad for each in batches(dataset)] == [[]] * 8


IMAGES = torch.arange(16 * 24.0).view(16, 2, 3, 4)


@pytest.mark.parametrize(
    "dataset",
    [
        TensorDataset(IMAGES, torch.arange(16), torch.arange(48).view(3, 16).T),
        Subset([*IMAGES], (torch.arange(16) % 2).nonzero()),
        TensorDataset(IMAGES.contiguous(memory_format=torch.channels_last)),
        Subset(Subset(TensorDataset(IMAGES), torch.arange(-1, -17, -1)), np.arange(8) * 2),
    ],
)
def test_tensors_are_indexed_to_what_stacking_gives(dataset):
    for ours, plain in zip(batches(dataset), plain_batches(dataset), strict=True):
        torch.testing.assert_close(ours.data, plain, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("usual", ["text", 1.0, torch.ones(2)])
def test_a_none_is_found_among_any_values(usual):
    first = next(batches(Made(lambda index: {"a": None if index == 5 else usual})))
    assert [(bad.index, bad.problem[:19]) for bad in first.bad] == [(5, "sample['a'] is None")]
