"""A lane of an `IterableDataset` that is opened at any cursor gives the tail, whatever its `state_dict` does."""

import pytest
from toy import streams

from samestep.resume import cursors
from samestep.streams.iterables import Iterable
from samestep.streams.lanes import Lane


def hugging_face(shards=6):
    return pytest.importorskip("datasets").Dataset.from_dict({"x": range(210)}).to_iterable_dataset(shards)


def doubled(batch):
    return {"x": [each for x in batch["x"] for each in (x, -x)][1:]}


def seldom_shuffled():
    parts = [hugging_face(), hugging_face().shuffle(seed=0, buffer_size=9)]
    return pytest.importorskip("datasets").interleave_datasets(parts, [0.95, 0.05], seed=0)


class Wrapping(streams.IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class Unloadable(streams.Stateful):
    def load_state_dict(self, state):
        raise IndexError


DATASETS = {
    "with a state that it cannot load": lambda: Unloadable(210),
    "Hugging Face, with a shuffled part that seldom comes": lambda: Wrapping(seldom_shuffled()),
    "stateful": lambda: streams.Stateful(210),
    "forgetting its buffer": lambda: streams.ForgettingItsBuffer(210),
    "without a state": lambda: streams.Shuffling(210),
    "Hugging Face": hugging_face,
    "Hugging Face, mapped in batches": lambda: hugging_face().map(doubled, batched=True, batch_size=7),
    "Hugging Face, shuffled": lambda: hugging_face().shuffle(seed=0, buffer_size=2),
    "Hugging Face, shuffled from one shard": lambda: hugging_face(1).shuffle(seed=0, buffer_size=5),
}


@pytest.mark.parametrize("name", DATASETS)
@pytest.mark.parametrize("size", [pytest.param(1, marks=pytest.mark.slow), 7, 30])
def test_a_resumed_lane_is_the_tail(name, size):
    def contents(reads):
        return [(each.checksum, repr(each.samples), each.cursor["batch"]) for each in reads]

    iterable, sizes = Iterable(DATASETS[name]()), (size, size)
    lane = Lane(1, sizes, splits=iterable.try_out(Lane(1, sizes))[0])
    reads = list(iterable.read(lane))
    assert len(reads) > 100 / size
    for cut in range(0, len(reads), 1 + len(reads) // 16):
        cursor = cursors.decoded(cursors.encoded(reads[cut].cursor))
        assert contents(iterable.read(lane, cursor, reads[cut].checksum)) == contents(reads[cut:])
