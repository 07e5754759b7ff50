"""Iterable data sets whose habits could lose, repeat or leak samples without a word."""

import random
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

from samestep import Stream, UserError
from samestep.data.source import size_of
from samestep.streams.iterables import Iterable
from samestep.streams.lanes import LAP, Lane


def reads(iterable, lanes, turn=0):
    sizes = (4,) * lanes
    splits = iterable.try_out(Lane(0, sizes))[0]
    return [read for n in range(lanes) for read in iterable.read(Lane(n, sizes, turn=turn, splits=splits))]


def samples(dataset, lanes, turn=0, **loader):
    return [each for read in reads(Iterable(dataset, **loader), lanes, turn) for each in read.samples]


class Made(IterableDataset):
    def __init__(self, iterate, **attributes):
        vars(self).update(attributes, iterate=iterate)

    def __iter__(self):
        return iter(self.iterate(self))


def test_a_worker_count_of_its_own_must_be_that_of_the_lanes():
    dataset = Made(lambda _: range(get_worker_info().id, 48, 2))
    assert sorted(samples(dataset, 2, workers=2)) == list(range(48))
    for lanes in (1, 3):
        with pytest.raises(UserError, match=f"has 2 workers, and the fit has {lanes} lanes"):
            samples(dataset, lanes, workers=2)


@pytest.mark.parametrize("lanes", [1, 4])
def test_a_worker_init_fn_may_change_the_original(lanes):
    dataset = Made(lambda self: range(self.first, 48, self.step), first=0, step=1)

    def init(number):
        dataset.first, dataset.step = number, get_worker_info().num_workers

    assert sorted(samples(dataset, lanes, init_worker=init, workers=2)) == list(range(48))
    assert (dataset.first, dataset.step) == (0, 1)


def test_an_unseeded_order_cannot_be_shared():
    dataset = Made(lambda _: np.random.default_rng().permutation(4800).tolist())
    assert sorted(samples(dataset, 1, workers=2)) == list(range(4800))
    with pytest.raises(UserError, match="other samples each time"):
        samples(dataset, 4)


@pytest.mark.parametrize(
    ("generator", "order"),
    [
        (np.random.default_rng(0), lambda own: own.permutation(48).tolist()),
        (np.random.RandomState(0), lambda own: own.permutation(48).tolist()),
        (random.Random(0), lambda own: own.sample(range(48), 48)),
        (torch.Generator(), lambda own: torch.randperm(48, generator=own).tolist()),
    ],
)
def test_a_generator_of_its_own_gives_each_epoch_another_order(generator, order):
    dataset = Made(lambda self: order(self.generator), generator=generator)
    first, second, again = (samples(dataset, 2, turn) for turn in (0, 1, 1))
    assert first != second == again and sorted(second) == list(range(48))


def lazily(self):
    self.rest = self.rest or (number for number in range(99))
    return islice(self.rest, 8)


def counting(self):
    self.epoch += 1
    return range(self.epoch, 9)


@pytest.mark.parametrize(
    ("dataset", "lost"),
    [
        (Made(lambda self: islice(self.rest, 8), rest=iter(range(99))), "rest"),
        (Made(counting, epoch=0), None),
        (Made(lazily, rest=None), "rest"),
        (Made(lambda self: range(self.size), size=9), None),
    ],
)
def test_what_would_not_reach_the_next_epoch_is_named(dataset, lost):
    notes = [read.note for read in reads(Iterable(dataset), 1, turn=1) if read.note]
    assert [f"changes its {lost} " in note for note in notes] == [True] * bool(lost)


def test_set_epoch_gets_the_epoch_also_where_a_source_begins_again():
    class Told(Made):
        def set_epoch(self, epoch):
            self.epoch = epoch

    assert samples(Told(lambda self: [self.epoch]), 1, turn=3 + 2 * LAP) == [3]


def test_a_length_counts_for_all_ranks():
    class Sized(Made):
        def __len__(self):
            return 96 // self.world_size

    assert size_of(Sized(None, rank=1, world_size=2)) == 96


def strided(self):
    return islice(self.inner, get_worker_info().id, None, get_worker_info().num_workers)


@pytest.fixture
def numbers(tmp_path):
    (tmp_path / "numbers.txt").write_text("".join(f"{number}\n" for number in range(48)))
    return Stream(tmp_path / "numbers.txt").shuffle().map(lambda record: int(record["text"]))


def test_a_stream_within_another_data_set_is_shuffled_anew_and_split_once(numbers):
    first, second = (samples(numbers + numbers, 2, turn) for turn in (0, 1))
    assert first != second and sorted(second) == sorted([*range(48)] * 2)
    assert sorted(samples(Made(strided, inner=numbers), 4)) == list(range(48))


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [1, 3])
def test_hugging_faces_take_and_skip_stay_apart(lanes):
    whole = pytest.importorskip("datasets").Dataset.from_dict({"x": range(120)}).to_iterable_dataset(4)
    shuffled = whole.shuffle(seed=1, buffer_size=10)
    assert sorted(each["x"] for each in samples(whole.take(100), lanes)) == list(range(100))
    for epoch in (0, 1):
        val, train = samples(shuffled.take(20), lanes), samples(shuffled.skip(20), lanes, epoch)
        assert len(val) == 20 and sorted(each["x"] for each in val + train) == list(range(120))


def test_one_that_refuses_a_worker_without_a_shard_is_read_whole():
    def shards(_):
        if not (own := [range(9), range(9, 20)][get_worker_info().id :: get_worker_info().num_workers]):
            raise ValueError("No samples found")
        return [number for shard in own for number in shard]

    assert sorted(samples(Made(shards), 3)) == list(range(20))


def test_a_rank_that_a_part_has_noted_is_that_of_a_single_device():
    dataset = Made(lambda self: range(self.place.rank, 9, self.place.world_size))
    dataset.place = SimpleNamespace(rank=1, world_size=2)
    assert [each for read in reads(Iterable(dataset), 1, 0) for each in read.samples] == list(range(9))
    assert dataset.place.rank == 1
