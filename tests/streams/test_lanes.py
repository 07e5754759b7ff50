"""Properties of a `Stream`'s lanes, over sizes of files, numbers of lanes and cuts."""

import random
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from toy.streams import SUFFIXES, text_of, write

from samestep import Stream
from samestep.resume import cursors
from samestep.streams import formats
from samestep.streams.lanes import Lane

FILES = st.lists(st.lists(st.integers(0, 60), max_size=40), min_size=1, max_size=5)  # each record's length
SIZES = st.lists(st.integers(1, 4), min_size=1, max_size=7).map(tuple)
WINDOWS = st.sampled_from([0, 1, 1500, 10**6])
CHUNKS = st.sampled_from([16, 100, 700, 2**20])


@contextmanager
def corpus(suffix, files, chunk, window):
    """The stream and its texts, with blocks and chunks so small that a record may span several."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(formats, "CHUNK_BYTES", chunk)
        patch.setattr(formats, "FEWEST_BLOCK_BYTES", 2 * chunk + 1)
        texts = []
        for number, lengths in enumerate(files):
            own = [f"{number}.{row}:" + "é" * length for row, length in enumerate(lengths)]
            write(Path(folder, f"{number}.{suffix}"), own)
            texts += own
        stream = Stream(folder).map(text_of)
        yield stream.shuffle(window) if window else stream, texts


def lanes(sizes, turn=0):
    return [Lane(number, sizes, seed=3, turn=turn) for number in range(len(sizes))]


def samples(stream, lane):
    return [sample for read in stream.read(lane) for sample in read.samples]


@pytest.mark.slow
@given(st.sampled_from(SUFFIXES), FILES, CHUNKS, WINDOWS, SIZES, st.integers(0, 3))
def test_each_record_comes_exactly_once_in_an_epoch(suffix, files, chunk, window, sizes, turn):
    with corpus(suffix, files, chunk, window) as (stream, texts):
        assert sorted(text for lane in lanes(sizes, turn) for text in samples(stream, lane)) == sorted(texts)
        if not window:
            assert list(stream) == texts


@pytest.mark.slow
@given(st.sampled_from(SUFFIXES), FILES, CHUNKS, WINDOWS, SIZES, st.integers(1, 50))
def test_packing_gives_each_token_once_and_in_order(suffix, files, chunk, window, sizes, length):
    with corpus(suffix, files, chunk, window) as (stream, texts):
        total = Counter()
        for lane in lanes(sizes):
            expected = list("".join(samples(stream, lane)).encode())
            packed = samples(stream.map(str.encode).pack(length), lane)
            assert all(len(each) == length for each in packed)
            order = sorted if window else list  # a shuffled stream packs from several records in turn
            padding = [-100] * (-len(expected) % length)
            assert order(token for each in packed for token in each) == order(expected + padding)
            total.update(expected)
        assert total == Counter("".join(texts).encode())


def _randomly_cut(text):
    return text.encode()[: random.randrange(60)]


def _randomly_shifted(tokens):
    return (tokens + np.random.randint(1000)).tolist()


@pytest.mark.slow
@given(st.sampled_from(SUFFIXES), FILES, CHUNKS, WINDOWS, SIZES, st.sampled_from([0, 1, 7, 90]), st.data())
def test_a_resumed_lane_is_the_tail(suffix, files, chunk, window, sizes, length, data):
    with corpus(suffix, files, chunk, window) as (stream, _):
        stream = stream.filter(lambda _: random.random() < 0.8).map(_randomly_cut)
        if length:
            stream = stream.pack(length).filter(lambda tokens: tokens[0] % 3).map(_randomly_shifted)
        lane = data.draw(st.sampled_from(lanes(sizes)))
        reads = list(stream.read(lane))
        for cut in data.draw(st.sets(st.integers(0, len(reads) - 1), min_size=1, max_size=3)):
            saved = cursors.encoded({"lane": reads[cut].cursor})
            assert list(stream.read(lane, cursors.decoded(saved)["lane"])) == reads[cut:]


@pytest.mark.slow
@settings(max_examples=40)
@given(st.sampled_from(SUFFIXES), FILES, CHUNKS, SIZES, st.floats(0.01, 0.99))
def test_a_split_shares_no_record_and_loses_none(suffix, files, chunk, sizes, share):
    with corpus(suffix, files, chunk, 1500) as (stream, texts):
        found = [
            text for part in stream.split(share) for lane in lanes(sizes) for text in samples(part, lane)
        ]
        assert sorted(found) == sorted(texts)


@pytest.mark.slow
@settings(max_examples=40)
@given(FILES, CHUNKS, SIZES, st.integers(1, 200))
def test_passages_make_up_the_text(files, chunk, sizes, passage_bytes):
    with corpus("txt", files, chunk, 0) as (lines, texts):
        paths = [file.path for file in lines.reader.files]
        stream = Stream(paths, "passages", passage_bytes=passage_bytes).map(text_of)
        assert "".join(stream) == "".join(f"{text}\n" for text in texts)
        assert sorted(text for lane in lanes(sizes) for text in samples(stream, lane)) == sorted(stream)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_one_file_keeps_all_lanes_busy(suffix, tmp_path):
    write(tmp_path / f"one.{suffix}", [f"{number:04}" for number in range(1200)], rows_per_group=1200)
    counts = [len(samples(Stream(tmp_path).shuffle(), lane)) for lane in lanes((2, 1, 2, 1))]
    assert counts == pytest.approx([400, 200, 400, 200], abs=3)


def test_the_order_follows_the_seed_and_the_epoch(tmp_path):
    write(tmp_path / "a.txt", list(map(str, range(100))))
    stream = Stream(tmp_path).map(text_of).shuffle()
    first, again, *others = (
        samples(stream, Lane(seed=seed, turn=turn)) for seed, turn in ((0, 0), (0, 0), (0, 1), (1, 0))
    )
    assert first == again and first not in others and others[0] != others[1]


def test_a_held_out_share_is_about_that(tmp_path):
    write(tmp_path / "a.jsonl", ["x" * 100] * 20_000)
    assert len(list(Stream(tmp_path).split(0.1)[1])) == pytest.approx(2000, rel=0.25)


@pytest.mark.parametrize("spread_bytes", [0, 2**26])
def test_what_is_held_out_of_sorted_files_comes_from_many(spread_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr("samestep.streams.blocks.SPREAD_BYTES", spread_bytes)
    for label in range(20):
        write(tmp_path / f"{label}.jsonl.gz", [f"{label} {number}" for number in range(200)])
    train, val = ([record["text"] for record in part] for part in Stream(tmp_path).split(0.05))
    assert len(set(train + val)) == len(train + val) == 4000 and len(val) == pytest.approx(200, abs=20)
    assert len({text.split()[0] for text in val}) >= (20 if spread_bytes else 10)


def test_a_plain_dataloaders_workers_share_it(tmp_path):
    write(tmp_path / "a.txt", texts := list(map(str, range(50))))
    assert sorted(DataLoader(Stream(tmp_path).map(text_of), batch_size=None, num_workers=2)) == sorted(texts)
