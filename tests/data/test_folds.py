from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import samestep
from samestep.errors import UserError


def parts(size, folds, **options):
    found = []
    for number in range(folds):
        train, val = map(list, samestep.fold(range(size), number, folds, **options))
        assert val and sorted(train + val) == list(range(size))
        found.append(val)
    assert sorted(index for part in found for index in part) == list(range(size))
    return found


@given(st.lists(st.sampled_from("abcd"), min_size=6, max_size=60), st.integers(2, 6), st.integers(0, 9))
def test_sizes_and_each_labels_count_differ_by_one_at_most(labels, folds, seed):
    for options in ({}, {"labels": labels}):
        found = parts(len(labels), folds, seed=seed, **options)
        assert np.ptp([len(part) for part in found]) <= 1
    for label in set(labels):
        assert np.ptp([sum(labels[index] == label for index in part) for part in found]) <= 1


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 2)), min_size=4, max_size=60), st.integers(2, 4))
def test_a_group_lies_in_one_part(samples, folds):
    groups, labels = zip(*samples, strict=True)
    assume(len(set(groups)) >= folds)
    for options in ({"labels": torch.tensor(labels)}, {}):
        found = parts(len(groups), folds, groups=groups, **options)
        assert sum(len({groups[index] for index in part}) for part in found) == len(set(groups))
    assert np.ptp([len(part) for part in found]) <= max(Counter(groups).values())


def test_groups_of_a_rare_label_are_spread():
    groups = np.arange(200) // 4
    labels = groups % 10 == 0
    assert [labels[part].sum() for part in parts(200, 5, labels=labels, groups=groups)] == [4] * 5


def test_the_parts_follow_from_their_own_seed_alone():
    first = parts(30, 2)
    torch.manual_seed(1), np.random.seed(1)
    assert parts(30, 2) == first != parts(30, 2, seed=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fold": 5}, "fold=5 must be a whole number from 0 to 4"),
        ({"fold": None}, "fold=None must be"),
        ({"folds": 1}, "folds=1 must be"),
        ({"folds": 7}, "6 samples, which is too few"),
        ({"groups": [1, 1, 1, 2, 2, 2]}, "2 groups, which is too few"),
        ({"labels": [1, 2]}, "one value for each of the 6"),
        ({"labels": np.linspace(0, 1, 6)}, "must be classes"),
        ({"groups": [1, 2, np.nan, 4, 5, 6]}, "no value for sample 2"),
        ({"labels": ["a", None, "a", "b", "b", "b"]}, "no value for sample 1"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(UserError, match=message):
        samestep.fold(range(6), **{"fold": 0} | arguments)
