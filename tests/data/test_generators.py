"""Generators that a data set, a transform or a collate function holds."""

import dataclasses
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data
from toy import stateful

from samestep.data import generators
from samestep.data.combine import Combination
from samestep.data.loader import Loader, Place
from samestep.data.samplers import SequentialSampler
from samestep.data.source import Source

pytestmark = pytest.mark.filterwarnings("ignore")

AT_THE_TOP = np.random.default_rng()


class Jitter:
    def __init__(self, seed=None):
        self.random_generator, self.py_random = np.random.default_rng(seed), random.Random(seed)

    def __call__(self, x):
        return x + self.random_generator.normal() + self.py_random.random()


class Compose:
    def __init__(self, *transforms):
        self.transforms = list(transforms)

    def __call__(self, x):
        for transform in self.transforms:
            x = transform(x)
        return x


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator()

    def forward(self, x):
        return x + torch.rand((), generator=self.generator)


class OfTheClass:
    R = np.random.RandomState()

    def __call__(self, x):
        return x + self.R.rand()


@dataclasses.dataclass(slots=True)
class Slotted:
    draw: object

    def __call__(self, x):
        return x + self.draw()


class OnFirstUse:
    rng = None

    def __call__(self, x):
        self.rng = self.rng or np.random.default_rng()
        return x + self.rng.random()


class ForEachWorker(Jitter):
    worker = None

    def __call__(self, x):
        if (worker := data.get_worker_info()) and worker.id != self.worker:
            self.worker, self.py_random = worker.id, random.Random(worker.seed)
        return super().__call__(x)


def from_the_module(x):
    return x + sum(AT_THE_TOP.random() for _ in range(2))


def closure():
    rng = random.Random()
    return lambda x: x + rng.random()


TRANSFORMS = {
    "nested": lambda: Compose(Jitter(), Compose(Compose(Jitter()))),
    "a layer": lambda: nn.Sequential(Layer()),
    "of the class": OfTheClass,
    "a method in a slot": lambda: Slotted(np.random.default_rng().random),
    "made on first use": OnFirstUse,
    "made in each worker": ForEachWorker,
    "of the module": lambda: from_the_module,
    "a closure": closure,
    "a partial": lambda: partial(lambda rng, x: x + rng.random(), random.Random()),
}


class Zeros(data.Dataset):
    def __init__(self, transform, size=8):
        self.transform, self.size = transform, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.transform(torch.zeros((), dtype=torch.float64))


def loaded(dataset, epoch=0, start=0, workers=0, **options):
    source = Source("train", dataset, SequentialSampler(len(dataset), 2), **options)
    loader = Loader(Combination(source), (0,), num_workers=workers)
    try:
        return torch.cat([batches[0]["train"] for _, batches in loader.load(Place(epoch, start))]).tolist()
    finally:
        loader.close()


@pytest.mark.parametrize("make", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_sample_follows_from_its_place_alone(make):
    whole = loaded(Zeros(make()))
    assert len({*whole, *loaded(Zeros(make()), epoch=1)}) == 16
    assert loaded(Zeros(make()), start=2) == whole[4:]
    assert loaded(Zeros(make()), workers=2) == whole


def test_so_it_does_if_set_epoch_makes_the_transform():
    def load(start):
        dataset = Zeros(None)
        return loaded(dataset, 0, start, set_epoch=lambda _: setattr(dataset, "transform", Compose(Jitter())))

    assert load(2) == load(0)[4:]


@pytest.mark.slow
def test_so_it_does_beside_many_annotations_and_in_a_concatenation():
    def load(start):
        parts = [Zeros(Compose(Compose(Compose(Jitter()))), size=2) for _ in range(3)]
        parts[2].annotations = [[{"box": [0, 1]} for _ in range(60)] for _ in range(900)]
        return loaded(
            data.ConcatDataset([data.ConcatDataset(parts[:2]), data.Subset(parts[2], [1, 0])]), 0, start
        )

    assert load(1) == load(0)[2:] and len(set(load(0))) == 6


def test_a_pair_that_is_seeded_alike_stays_alike_and_a_pipelines_steps_do_not():
    class Segmentation(Zeros):
        def __init__(self):
            self.size, self.of_image, self.of_mask = 8, *(Compose(Jitter(7), Jitter(7)) for _ in range(2))
            self.others = Jitter(), Jitter()

        def __getitem__(self, index):
            steps = [*self.of_image.transforms, *self.of_mask.transforms, *self.others]
            return torch.tensor([step(0.0) for step in steps])

    for draws in loaded(Segmentation()):
        assert draws[:2] == draws[2:4] and len(set(draws)) == 4


def test_the_global_generators_draw_what_they_would():
    def draw(x):
        return x + np.random.random() + random.random() + torch.rand(())

    holding = Zeros(draw)
    holding.rngs = np.random.mtrand._rand, random._inst, torch.default_generator, random.SystemRandom()
    assert loaded(holding) == loaded(Zeros(draw))


def test_a_pass_searches_only_at_its_start_also_if_each_sample_makes_a_generator(monkeypatch):
    class ByIndex(Zeros):
        def __getitem__(self, index):
            self.rng = random.Random(index)
            return self.rng.random()

    searches, search = [], generators._search
    monkeypatch.setattr(generators, "_search", lambda owner: searches.append(owner) or search(owner))
    assert loaded(ByIndex(None, 40)) == [random.Random(index).random() for index in range(40)]
    assert len(searches) <= 3


class Augmented(stateful.Plain):
    """Its collate function and its step draw from one generator."""

    workers = 0

    def __init__(self):
        super().__init__()
        self.rng, self.of_collate = np.random.default_rng(0), np.random.default_rng(0)

    def collate(self, samples):
        x, y = data.default_collate(samples)
        return x * self.rng.uniform(0.9, 1.1) + self.of_collate.random(), y

    def loss(self, x, y):
        return super().loss(x + self.rng.normal() if self.training else x, y)

    def train_dataloader(self):
        points, jitter = stateful.points(self.size), Jitter()

        class Points(data.Dataset):
            def __len__(self):
                return len(points)

            def __getitem__(self, index):
                return jitter(points[index][0]), points[index][1]

        return data.DataLoader(Points(), 4, shuffle=True, collate_fn=self.collate, num_workers=self.workers)


@pytest.mark.slow
def test_a_fit_resumes_with_other_workers(tmp_path, monkeypatch):
    reference = stateful.fit(Augmented)
    assert stateful.fit(Augmented, tmp_path, "train after 1") == 143
    monkeypatch.setattr(Augmented, "workers", 2)
    assert stateful.fit(Augmented, tmp_path) == reference
