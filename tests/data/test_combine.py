import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.data import DataLoader

from samestep.data.combine import MODES, ZIPS, Combination
from samestep.data.loader import Loader, Place
from samestep.data.samplers import RandomSampler, SequentialSampler
from samestep.data.source import Source, mapped, name_of
from samestep.errors import UserError
from samestep.system.devices.ranks import Ranks
from samestep.system.devices.virtual import VirtualDevices

shapes = st.builds(lambda size, batch: f"{size}/{batch}", st.integers(1, 14), st.integers(1, 5))


def nest(inner):
    return st.lists(inner, min_size=1, max_size=3) | st.dictionaries(
        st.sampled_from("abc"), inner, min_size=1
    )


nestings = nest(st.recursive(shapes, nest, max_leaves=3))


def loader(nesting, mode, ranks=Ranks(), sampler=RandomSampler, inner="min_size", at=(0, 0)):
    def source(place, shape):
        size, batch = map(int, shape.split("/"))
        return Source(name_of(place), range(size), sampler(size, batch))

    made = Loader(
        Combination(mapped(nesting, source), mode, inner),
        (0,),
        VirtualDevices(ranks, ranks.world_size),
        num_workers=0,
    )
    made.start = Place(*at)
    return made


def stock(nesting, mode):
    def plain(_, shape):
        size, batch = map(int, shape.split("/"))
        return DataLoader(range(size), batch)

    return CombinedLoader(mapped(nesting, plain), mode)


def as_lists(batch):
    return mapped(batch, lambda _, leaf: leaf.tolist() if torch.is_tensor(leaf) else leaf)


@pytest.mark.slow
@given(nestings, st.sampled_from(MODES), st.sampled_from(ZIPS), st.integers(0, 3), st.data())
def test_length_is_exact_and_a_resumed_pass_is_the_tail(nesting, mode, inner, epoch, data):
    whole = loader(nesting, mode, inner=inner, at=(epoch, 0))
    batches = list(map(as_lists, whole))
    assert len(batches) == len(whole)
    cut = data.draw(st.integers(0, len(whole)))
    assert list(map(as_lists, loader(nesting, mode, inner=inner, at=(epoch, cut)))) == batches[cut:]


@given(nestings, st.sampled_from(MODES), st.integers(2, 7))
def test_ranks_partition_each_batch(nesting, mode, count):
    ranks = [loader(nesting, mode, Ranks(rank, count)).steps(1) for rank in range(count)]
    for whole, *shares in zip(loader(nesting, mode).steps(1), *ranks, strict=True):
        for name, indices in whole.indices.items():
            real = [share.indices[name] for share in shares if not share.rows[name].padding]
            assert np.concatenate(real).tolist() == indices.tolist()
            assert max(map(len, real)) - min(map(len, real)) <= 1
            assert all(len(share.indices[name]) for share in shares)


@given(nestings, st.sampled_from(ZIPS))
def test_zips_agree_with_lightning(nesting, mode):
    ours, theirs = loader(nesting, mode, sampler=SequentialSampler), stock(nesting, mode)
    assert list(map(as_lists, ours)) == [as_lists(batch) for batch, _, _ in theirs]
    assert len(ours) == len(theirs)


@given(st.lists(shapes, min_size=1, max_size=4))
def test_concat_agrees_with_lightnings_sequential(nesting):
    expected = [(batch.tolist(), index) for batch, _, index in stock(nesting, "sequential")]
    assert list(map(as_lists, loader(nesting, "concat", sampler=SequentialSampler))) == expected


@pytest.mark.parametrize("mode", ["max_size_cycle", "mix"])
def test_every_pass_over_a_short_source_has_a_new_order(mode):
    made = loader({"short": "12/12", "long": "8/1"}, mode)
    if mode == "mix":
        made.combination.weights = np.array([1.0, 1.0])
    passes = [
        step.indices["short"].tolist()
        for epoch in (0, 1)
        for step in made.steps(epoch)
        if "short" in step.rows
    ]
    assert len(passes) > 4 and len(set(map(tuple, passes))) == len(passes)
    assert all(sorted(each) == list(range(12)) for each in passes)


def weighted(*weights):
    sizes = [3000, 1000]
    return [
        Source(str(i), range(n), SequentialSampler(n, 1), weight=w)
        for i, (n, w) in enumerate(zip(sizes, weights, strict=True))
    ]


@pytest.mark.parametrize(("weights", "share"), [((1, 4), 0.8), ((None, None), 0.25), ((0, 1), 1)])
def test_mix_draws_by_weight(weights, share):
    owners = [owner for owner, _ in Combination(weighted(*weights), "mix").steps(0)]
    assert len(owners) == 4000 and np.mean(owners) == pytest.approx(share, abs=0.02)


@pytest.mark.parametrize("weights", [(1, None), (-1, 2), (0, 0), ("a", 1), (float("inf"), 1)])
def test_mix_refuses_unusable_weights(weights):
    with pytest.raises(UserError, match="weight"):
        Combination(weighted(*weights), "mix")
