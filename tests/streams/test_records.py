"""How well a shuffled stream mixes sorted files, against a full shuffle."""

import zlib

import fsspec
import numpy as np
import pytest
from toy.streams import text_of, write

from samestep import Stream
from samestep.streams import formats
from samestep.streams.lanes import Lane


def test_a_stored_run_keeps_its_order(tmp_path):
    write(tmp_path / "a.jsonl", [f"{number:300}" for number in range(2000)])
    stream = Stream(tmp_path).shuffle(2**17).map(text_of).map(str.encode).pack(64)
    checksums = [read.checksum for read in stream.read(Lane(1, (8, 8), as_earlier=True))]
    assert zlib.crc32(repr(checksums).encode()) == 651654281  # as the release that began such runs has it


def test_slices_from_a_bucket_are_those_from_a_disk(tmp_path):
    write(tmp_path / "a.tar", [f"{number:300}" for number in range(300)])
    bucket = fsspec.filesystem("memory")
    bucket.pipe(url := f"memory://{tmp_path.name}/a.tar", (tmp_path / "a.tar").read_bytes())
    assert list(Stream(url).shuffle(2**16)) == list(Stream(tmp_path).shuffle(2**16))
    bucket.rm(url)


def classes_in_a_batch(batches):
    return np.mean([len(set(batch)) for batch in batches if len(batch) == 32])


@pytest.mark.parametrize(("suffix", "files"), [("tar", 2), ("tar", 200), ("jsonl", 2), ("json", 1)])
def test_a_batch_has_nearly_the_classes_of_a_full_shuffle(suffix, files, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "CHUNK_BYTES", 2**15)
    monkeypatch.setattr(formats, "FEWEST_BLOCK_BYTES", 2**14)
    labels = np.arange(2400) // 12
    for number, part in enumerate(np.split(labels, files)):
        write(tmp_path / f"{number:03}.{suffix}", [f"{label:200}" for label in part])
    train, _ = Stream(tmp_path).map(text_of).split(0.1)
    batches = [read.samples for read in train.shuffle(2**17).read(Lane(sizes=(32,)))]
    assert sorted(text for batch in batches for text in batch) == sorted(train)
    full = np.random.default_rng(0).permutation(labels).reshape(-1, 32)
    assert classes_in_a_batch(batches) >= 0.9 * classes_in_a_batch(full)


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", "parquet"])
def test_a_long_document_is_spread_over_batches_in_its_order(suffix, tmp_path):
    write(tmp_path / f"a.{suffix}", list(map(str, range(64))))
    stream = (
        Stream(tmp_path).shuffle().map(lambda record: 1000 * int(record["text"]) + np.arange(640)).pack(16)
    )
    batches = [np.array(read.samples) for read in stream.read(Lane(sizes=(32,))) if read.samples]
    assert classes_in_a_batch([batch[:, 0] // 1000 for batch in batches]) == 32
    assert (np.diff(np.concatenate(batches)) == 1).all()
    assert len(np.unique(batches)) == 64 * 640
