import random

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from samestep.data.samplers import IdentitySampler, RandomSampler, SequentialSampler, WeightedSampler
from samestep.data.torch_samplers import TorchSampler
from samestep.errors import UserError
from samestep.system.devices.seeding import derive_seed


def batches(plan):
    return [plan[batch].tolist() for batch in range(len(plan))]


@given(st.integers(1, 60), st.integers(1, 12), st.booleans())
def test_sequential_equals_torchs_batch_sampler(size, batch_size, drop_last):
    assume(size >= batch_size or not drop_last)
    sampler = SequentialSampler(size, batch_size, drop_last)
    expected = list(torch.utils.data.BatchSampler(range(size), batch_size, drop_last))
    assert batches(sampler.plan(3)) == expected
    assert len(sampler) == len(expected)


def test_random_is_a_new_permutation_for_each_seed_and_epoch():
    orders = [
        RandomSampler(50, 8, seed=seed).plan(epoch).indices.tolist() for seed in (0, 1) for epoch in (0, 1)
    ]
    assert all(sorted(order) == list(range(50)) for order in orders)
    assert len(set(map(tuple, orders))) == 4
    assert RandomSampler(50, 8, seed=1).plan(1).indices.tolist() == orders[3]


def test_keys_that_sums_would_confuse_differ():
    assert (
        len({derive_seed(1, 2), derive_seed(2, 1), derive_seed(1, 2, 0), derive_seed(12), derive_seed(3)})
        == 5
    )
    assert derive_seed(np.int64(1), 2) == derive_seed(1, 2)


def test_weighted_follows_weights_and_balances_labels():
    drawn = WeightedSampler(3, 100, weights=[1, 0, 3], num_samples=40_000).plan(0).indices
    assert np.bincount(drawn) / 40_000 == pytest.approx([0.25, 0, 0.75], abs=0.01)
    labels = np.array([7] * 90 + [3] * 10)
    drawn = WeightedSampler(100, 100, labels=labels, num_samples=40_000).plan(0).indices
    assert (labels[drawn] == 3).mean() == pytest.approx(0.5, abs=0.01)
    assert (labels[drawn[:2000]] == 3).mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("weights", [[1, 2], [0, 0, 0], [1, -1, 1], [1, np.nan, 1]])
def test_weighted_refuses_unusable_weights(weights):
    with pytest.raises(UserError, match=r"sampler\.weights"):
        WeightedSampler(3, 2, weights=weights)


@given(
    st.lists(st.integers(1, 30), min_size=1, max_size=25),
    st.integers(1, 8),
    st.integers(1, 4),
    st.integers(0, 5),
)
def test_identity_batches_have_p_identities_of_k(sizes, p, k, epoch):
    assume(len(sizes) >= p)
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)) * 3, sizes))
    sampler = IdentitySampler(labels, p * k, k)
    plan = sampler.plan(epoch)
    groups = [max(1, size // k) for size in sizes]
    most = max(count for count in range(sum(groups) + 1) if sum(min(g, count) for g in groups) >= count * p)
    assert len(plan) == len(sampler) == most
    for batch in batches(plan):
        identities, counts = np.unique(labels[batch], return_counts=True)
        assert len(identities) == p and set(counts) == {k}
    for identity, size in enumerate(sizes):
        used = plan.indices[labels[plan.indices] == identity * 3]
        assert len(set(used)) == min(len(used), size)  # a sample repeats only where there are fewer than K


def test_identities_meet_new_neighbours():
    labels = np.repeat(np.arange(400), 16)
    sampler = IdentitySampler(labels, 64, 4)
    company = [frozenset(labels[batch]) for batch in batches(sampler.plan(0))]
    met = [
        len(frozenset().union(*(each for each in company if identity in each))) - 1 for identity in range(400)
    ]
    assert np.mean(met) > 0.9 * 4 * 15
    assert batches(sampler.plan(0)) != batches(sampler.plan(1))


class Stateful:
    """Draws from the global generators and from one of its own, which it carries from pass to pass."""

    def __init__(self):
        self.own = np.random.default_rng(5)

    def __len__(self):
        return 3

    def __iter__(self):
        yield [random.randrange(99), int(np.random.randint(99))]
        yield torch.randint(99, (3,))
        yield self.own.integers(99, size=4)


def test_a_torch_batch_sampler_keeps_its_batches_and_can_start_at_any_turn():
    sampler = TorchSampler(Stateful, batch_size=64)
    in_order = [batches(sampler.plan(turn)) for turn in range(4)]
    assert [list(map(len, plan)) for plan in in_order] == [[2, 3, 4]] * 4
    own = np.random.default_rng(5)
    assert [plan[2] for plan in in_order] == [own.integers(99, size=4).tolist() for _ in range(4)]
    assert len({tuple(plan[0]) for plan in in_order}) == 4
    assert batches(TorchSampler(Stateful, 64).plan(3)) == in_order[3]
    assert batches(sampler.plan(1)) == in_order[1]


def test_a_torch_sampler_keeps_its_order():
    assert batches(TorchSampler(lambda: [4, 2, 0, 1, 3], batch_size=2).plan(0)) == [[4, 2], [0, 1], [3]]


@pytest.mark.parametrize(("declared", "kept"), [(4, 3), (2, 2)])
def test_a_pass_ends_with_the_sampler_or_at_its_length(declared, kept, caplog):
    class Wrong(Stateful):
        def __len__(self):
            return declared

    sampler = TorchSampler(Wrong, 2)
    assert batches(sampler.plan(0)) == batches(TorchSampler(Stateful, 2).plan(0))[:kept]
    assert ("yields more than its __len__ of 2" in caplog.text) == (declared == 2)
