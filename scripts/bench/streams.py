"""Streams of files: speed beside Hugging Face and WebDataset, resuming, bytes read, memory, mixing, and buckets.

The baselines come with the extra `bench`. All reading is done in one process.
"""

import gzip
import io
import json
import multiprocessing
import os
import runpy
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from measure import Row, race
from torch.utils.data import DataLoader

from samestep import Stream
from samestep.data.combine import Combination
from samestep.data.loader import Loader
from samestep.data.source import Source, Unplanned
from samestep.streams.lanes import Lane

FILES, RECORDS, CLASSES, BATCH = 16, 200_000, 100, 64  # about 1 kB each, sorted by class
LATENCY = 0.1  # seconds for each request to the bucket
FORMATS = ("parquet", "jsonl", "jsonl.gz", "tar")


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_corpus(folder)
        files = {suffix: sorted(map(str, folder.glob(f"*.{suffix}"))) for suffix in FORMATS}
        for suffix, paths in files.items():
            yield from speed(suffix, paths[:2])
        for suffix, paths in files.items():
            yield first_batch(suffix, paths)
        if hasattr(psutil.Process, "io_counters"):  # macOS has none
            for suffix, paths in files.items():
                yield bytes_read(f"{FILES} {suffix} files", paths, 1.2)
            for suffix, paths in files.items():
                yield bytes_read(f"one {suffix} file", paths[:1], 1.2)
        for suffix in ("parquet", "jsonl"):
            yield memory(suffix, files[suffix])
        for suffix in ("parquet", "jsonl", "tar"):
            yield from mixing(suffix, files[suffix])
        if find_spec("s3fs"):
            yield from in_a_bucket(files["jsonl"])


def write_corpus(folder: Path) -> None:
    rng = np.random.default_rng(0)
    words = np.array([bytes(rng.integers(97, 123, 6, np.uint8)).decode() for _ in range(5000)], object)
    for number, ids in enumerate(np.array_split(np.arange(RECORDS), FILES)):
        records = [
            {"label": index * CLASSES // RECORDS, "text": " ".join(rng.choice(words, rng.integers(40, 240)))}
            for index in ids.tolist()
        ]
        stem, lines = folder / f"{number:02}", "".join(f"{json.dumps(each)}\n" for each in records).encode()
        Path(f"{stem}.jsonl").write_bytes(lines)
        Path(f"{stem}.jsonl.gz").write_bytes(gzip.compress(lines, compresslevel=1))
        pq.write_table(pa.Table.from_pylist(records), f"{stem}.parquet", row_group_size=1000)
        with tarfile.open(f"{stem}.tar", "w") as archive:
            for index, record in zip(ids, records, strict=True):
                for key, value in record.items():
                    member, content = tarfile.TarInfo(f"{index:06}.{key}"), str(value).encode()
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))


def text_of(record: dict[str, Any]) -> Any:
    return {"text": record["text"]}


def speed(suffix: str, paths: list[str]) -> Iterator[Row]:
    """A shuffled epoch in batches, through our loader with its cursors, and through a plain DataLoader."""
    library = "webdataset" if suffix == "tar" else "datasets"
    if not find_spec(library):
        return
    stream = Stream(paths).shuffle()
    if library == "datasets":
        import datasets

        kind = "parquet" if suffix == "parquet" else "json"
        theirs = datasets.load_dataset(kind, data_files=paths, split="train", streaming=True)
        theirs = theirs.shuffle(seed=0, buffer_size=10_000)
    else:
        import webdataset

        theirs = webdataset.WebDataset(paths, shardshuffle=len(paths)).shuffle(10_000)

    def texts(batches: Iterable[list[dict[str, Any]]]) -> list[Any]:
        return [record["text"] for batch in batches for record in batch]

    def our_epoch(stream: Stream) -> list[Any]:
        source = Source("train", stream, Unplanned(0, BATCH), list)
        return texts(Loader(Combination(source), (0,), num_workers=0))

    def their_epoch(dataset: Any) -> list[Any]:
        return texts(DataLoader(dataset, BATCH, collate_fn=list))

    expected = sorted(their_epoch(theirs))
    pairs = {"": (stream, theirs), " with a map": (stream.map(text_of), theirs.map(text_of))}
    for name, (own, other) in pairs.items():
        assert sorted(our_epoch(own)) == expected
        times = race(partial(our_epoch, own), partial(their_epoch, other))
        ours, baseline = (1e6 * seconds / len(expected) for seconds in times)
        yield Row(f"{suffix} records{name}, against {library}", ours, baseline, 0.5, "µs/record")


def first_batch(suffix: str, paths: list[str]) -> Row:
    stream, lane = Stream(paths).shuffle(), Lane(sizes=(BATCH,))
    late = next(
        read for number, read in enumerate(stream.read(lane)) if number == int(0.99 * RECORDS / BATCH)
    )
    assert next(stream.read(lane, late.cursor)) == late
    resumed, fresh = race(lambda: next(stream.read(lane, late.cursor)), lambda: next(stream.read(lane)))
    return Row(f"first batch of {suffix} files, at 99 % against 0 %", resumed, fresh, 2)


def bytes_read(name: str, paths: list[str], target: float) -> Row:
    """As the kernel counts them. A lane reads the same on whichever rank it is."""
    before = psutil.Process().io_counters().read_chars
    stream = Stream(paths).shuffle()
    count = sum(len(read.samples) for lane in range(4) for read in stream.read(Lane(lane, (BATCH,) * 4)))
    read = psutil.Process().io_counters().read_chars - before
    assert count == RECORDS * len(paths) // FILES
    return Row(f"bytes that 4 lanes read of {name}", read / 1e6, stream.bytes / 1e6, target, "MB")


def _peak_megabytes(paths: list[str]) -> float:
    me = psutil.Process()
    before = me.memory_info().rss
    return max(me.memory_info().rss - before for _ in Stream(paths).shuffle().read(Lane(sizes=(1024,)))) / 1e6


def memory(suffix: str, paths: list[str]) -> Row:
    """What an epoch adds to a fresh process."""
    fivefold = [f"{path}.{number}.{suffix}" for number in range(5) for path in paths]
    for path, link in zip(paths * 5, fivefold, strict=True):
        os.link(path, link)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        large, small = pool.map(_peak_megabytes, [fivefold, paths])
    return Row(f"memory for 1 GB of text in {suffix} files, against 0.2 GB", large, small, 1.2, "MB")


def mixing(suffix: str, paths: list[str]) -> Iterator[Row]:
    """How many rows of a global batch of 256 there are for each class in it. The fewer, the better it mixes."""

    def classes(batches: Iterable[Iterable[Any]]) -> float:
        return float(np.mean([len(set(batch)) for batch in batches]))

    labels = np.random.default_rng(0).permutation(RECORDS) * CLASSES // RECORDS
    full, stream = classes(np.array_split(labels, RECORDS // 256)), Stream(paths).shuffle()
    for lanes in (1, 4):
        reads = zip(
            *(stream.read(Lane(lane, (256 // lanes,) * lanes)) for lane in range(lanes)), strict=False
        )
        ours = classes([each["label"] for read in step for each in read.samples] for step in reads)
        name = f"rows per class in a batch of sorted {suffix} files in {lanes} lanes, against a full shuffle"
        yield Row(name, 256 / ours, 256 / full, None, "rows")


def _serve(objects: dict[str, list[str]], pipe: Connection) -> None:
    """Each object is these files, joined."""
    mock = runpy.run_path(str(Path(__file__).parents[2] / "tests/mock_bucket.py"))["MockBucket"]
    with mock(LATENCY) as server:
        for name, paths in objects.items():
            server.put(name, b"".join(Path(path).read_bytes() for path in paths))
        pipe.send(server.environment)
        pipe.recv()


def in_a_bucket(paths: list[str]) -> Iterator[Row]:
    """From an S3 server in another process. The baseline takes a file in one request, and holds all of it."""
    objects = {"small.jsonl": paths[:3], "large.jsonl": paths}
    pipe, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=_serve, args=(objects, theirs), daemon=True).start()
    os.environ.update(environment := pipe.recv())
    options = {"endpoint_url": environment["AWS_ENDPOINT_URL"]}

    def whole(url: str) -> bytes:
        with fsspec.open(url, **options) as file:
            return file.read()

    def parsed(url: str) -> int:
        return sum(len(json.loads(line)) for line in whole(url).splitlines())

    def epoch(stream: Stream) -> int:
        return sum(len(read.samples) for read in stream.read(Lane(sizes=(BATCH,))))

    for name in objects:
        url = f"s3://bucket/{name}"
        text, records = Stream(url, "passages", **options), Stream(url, **options)
        size = f"{text.bytes / 1e6:.0f} MB in a bucket"
        for work, stream, baseline, target in [
            (f"text of {size}, against fsspec.open", text, whole, 1.25),
            (f"shuffled text of {size}, against fsspec.open", text.shuffle(), whole, 1.25),
            (f"JSONL records of {size}, against fsspec.open and json.loads", records, parsed, 1.25),
        ]:
            yield Row(work, *race(partial(epoch, stream), partial(baseline, url)), target)
    pipe.send("done")
