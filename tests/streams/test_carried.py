"""Data sets that change as they are read, or that cannot be read twice, against plain loops over them."""

import random
import threading
from itertools import islice

import pytest
import pytorch_lightning as pl
import torch
import toy
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import samestep


class Noting(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), {}

    def training_step(self, batch, index):
        self.seen.setdefault(self.current_epoch, []).extend(batch.tolist())
        return (self.weight * batch / 99 - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(dataset, folder, lanes=1, limit=None, stop_at=None, workers=0):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_model_summary"), False)
    trainer = pl.Trainer(
        accelerator="cpu", max_epochs=4, limit_train_batches=limit, callbacks=[toy.Events(stop_at)], **quiet
    )
    loader = DataLoader(dataset, 8, num_workers=workers)
    samestep.fit(trainer, model := Noting(), loader, folder=folder, virtual_devices=lanes)
    return model


class Shuffle:
    def __init__(self):
        self.passes = 0

    def __call__(self, items):
        self.passes += 1
        return random.Random(self.passes).sample(items, len(items))


class Pipeline(IterableDataset):
    def __init__(self, stage=None):
        self.stages = [stage or Shuffle()]

    def __iter__(self):
        return islice(self.stages[0](range(64)), 16)


class Cursor(IterableDataset):
    """It has no end, and shuffles its order after each lap."""

    def __init__(self):
        self.place, self.order = 0, list(range(24))

    def __iter__(self):
        while True:
            if self.place == len(self.order):
                self.place = 0
                random.Random(0).shuffle(self.order)
            self.place += 1
            yield self.order[self.place - 1]


class Saving(Pipeline):
    """`start` is set only by a resume, and must not reach the next epoch."""

    start = 0

    def __iter__(self):
        for self.done, number in islice(enumerate(self.stages[0](range(32)), 1), self.start, None):  # noqa: B020
            yield number

    def state_dict(self):
        return {"done": self.done, "passes": self.stages[0].passes}

    def load_state_dict(self, state):
        self.start, self.stages[0].passes = state["done"], state["passes"] - 1


class NeedingArguments(Pipeline):
    def state_dict(self, samples_read, workers):
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(
    ("kind", "limit", "lanes"),
    [(Pipeline, None, 1), (Cursor, 2, 1), (Cursor, 1, 2), (Saving, None, 1), (NeedingArguments, None, 2)],
)
def test_epochs_go_on_from_each_other_as_in_a_plain_loop(kind, limit, lanes, tmp_path):
    plain, whole = kind(), fit(kind(), tmp_path / "whole", lanes, limit)
    assert whole.seen == {epoch: list(islice(plain, limit and limit * 8 * lanes)) for epoch in range(4)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "limit"), [(Pipeline, None), (Cursor, 2), (Saving, None), (NeedingArguments, None)]
)
def test_they_resume_within_and_between_epochs(kind, limit, tmp_path):
    whole = fit(kind(), tmp_path / "whole", limit=limit)
    for step in (1, 2, 3, 6):
        with pytest.raises(SystemExit):
            fit(kind(), tmp_path / "stopped", limit=limit, stop_at=f"train after {step}")
    assert fit(kind(), tmp_path / "stopped", limit=limit).weight == whole.weight


def test_a_generator_within_a_stage_gives_each_epoch_another_order(tmp_path):
    stage = Drawing()
    assert len(set(map(tuple, fit(Pipeline(stage), tmp_path).seen.values()))) == 4


class Drawing:
    def __init__(self):
        self.options = {"rng": random.Random(0)}

    def __call__(self, items):
        return self.options["rng"].sample(items, len(items))


class Narrowing(IterableDataset):
    def __init__(self):
        self.files = list(range(32))

    def __iter__(self):
        self.files = self.files[get_worker_info().id :: get_worker_info().num_workers]
        return iter(self.files)


def test_a_lanes_part_is_not_split_again_in_the_next_epoch(tmp_path):
    assert [sorted(each) for each in fit(Narrowing(), tmp_path, 2).seen.values()] == [list(range(32))] * 4


class NarrowingItsRange(IterableDataset):
    start, end = 0, 32

    def __iter__(self):
        size = (self.end - self.start) // get_worker_info().num_workers
        self.start += get_worker_info().id * size
        self.end = self.start + size
        while self.start < self.end:
            self.start += 1
            yield self.start - 1


class NarrowingItsOrder(Narrowing):
    passes = 0

    def __iter__(self):
        self.passes += 1
        random.Random(self.passes).shuffle(self.files)
        return super().__iter__()


class Spent(IterableDataset):
    """It counts on a new worker in each epoch."""

    shard = 0

    def __iter__(self):
        for self.shard in range(self.shard, 4):  # noqa: B020
            yield from range(8 * self.shard, 8 * self.shard + 8)


class Filling(IterableDataset):
    def __init__(self):
        self.is_ready, self.numbers = False, set()

    def __iter__(self):
        if not self.is_ready:
            self.is_ready = True
            self.numbers.update(range(32))
        return iter(sorted(self.numbers) or [0])


@pytest.mark.parametrize(
    ("kind", "lanes", "workers"),
    [(NarrowingItsRange, 2, 0), (NarrowingItsOrder, 2, 0), (Spent, 1, 1), (Filling, 1, 0)],
)
def test_what_a_pass_has_used_up_does_not_shorten_the_next(kind, lanes, workers, tmp_path):
    seen = fit(kind(), tmp_path, lanes, workers=workers).seen
    assert [sorted(each) for each in seen.values()] == [list(range(32))] * 4


class ByWorker(IterableDataset):
    def __init__(self):
        self.places = {0: 0}

    def __iter__(self):
        while True:
            self.places[0] += 1
            yield self.places[0]


def test_a_table_of_cursors_goes_on(tmp_path):
    assert fit(ByWorker(), tmp_path, limit=1).seen[3] == list(range(25, 33))


class Unseeded(IterableDataset):
    def __init__(self):
        self.generator = random.Random()

    def __iter__(self):
        return iter(self.generator.sample(range(32), 32))


@pytest.mark.slow
def test_a_resume_has_the_unseeded_generator_of_the_first_start(tmp_path):
    whole = fit(dataset := Unseeded(), tmp_path / "whole")
    with pytest.raises(SystemExit):
        fit(dataset, tmp_path / "stopped", stop_at="train after 6")
    assert fit(Unseeded(), tmp_path / "stopped").weight == whole.weight


@pytest.mark.slow
def test_hugging_faces_shuffle_needs_a_seed(tmp_path):
    numbers = pytest.importorskip("datasets").Dataset.from_dict({"a": range(32)}).to_iterable_dataset(4)
    with pytest.raises(samestep.UserError, match="shuffled without a seed"):
        fit(numbers.shuffle(), tmp_path)


class OneShard(IterableDataset):
    def __iter__(self):
        if get_worker_info().id:
            raise ValueError("This worker has no shard.")
        return iter(random.Random().sample(range(4800), 48))


@pytest.mark.parametrize("lanes", [1, 2])
def test_an_unseeded_order_is_refused_before_the_first_step(lanes, tmp_path):
    with pytest.raises(samestep.UserError, match="OneShard gives other samples each time"):
        fit(OneShard(), tmp_path, lanes)


def test_workers_that_wait_for_each_other_are_refused(tmp_path):
    dataset = Pipeline()
    dataset.meeting = threading.Barrier(2)
    with pytest.raises(samestep.UserError, match=r"Pipeline\.meeting makes its workers wait"):
        fit(dataset, tmp_path, 2)
