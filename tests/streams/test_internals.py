"""Alarms for a library that has changed what `streams/internals.py` uses."""

import pytest
from torch.utils.data import get_worker_info

from samestep.streams import internals


def test_a_lane_can_stand_in_for_a_worker():
    with internals.as_worker("lane"):
        assert get_worker_info() == "lane"
    assert get_worker_info() is None


def test_hugging_faces_split_by_node_can_be_undone():
    datasets, distributed = pytest.importorskip("datasets"), pytest.importorskip("datasets.distributed")
    whole = datasets.Dataset.from_dict({"x": range(8)}).to_iterable_dataset(num_shards=4)
    part = distributed.split_dataset_by_node(whole, rank=1, world_size=2)
    assert len(list(part)) == 4
    internals.undo_split_by_node(part)
    assert list(part) == list(whole)


def test_hugging_faces_shuffle_buffer_is_found():
    datasets = pytest.importorskip("datasets")
    plain = datasets.Dataset.from_dict({"x": range(8)}).to_iterable_dataset(num_shards=4)
    mixed = [datasets.interleave_datasets([plain, other]).map(dict) for other in (plain, plain.shuffle())]
    assert list(map(internals.has_shuffle_buffer, mixed)) == [False, True]
    parts = (plain, plain.take(3).map(dict), plain.skip(3))
    assert list(map(internals.takes_or_skips, parts)) == [False, True, True]
