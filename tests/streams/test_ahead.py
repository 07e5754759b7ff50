"""Files in a bucket: few requests, few bytes in vain, and the samples of the same files on a disk."""

import gc
import multiprocessing
import random
import threading
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from clusters import until
from toy.streams import SUFFIXES, text_of, write

from samestep import Stream, UserError
from samestep.errors import RunError
from samestep.streams import ahead, digests, files, formats, ranges
from samestep.streams.lanes import Lane
from samestep.system import clients

TEXTS = [random.Random(number).randbytes(500).hex() for number in range(500)]


@pytest.fixture(autouse=True)
def _a_sixty_fourth(monkeypatch):
    monkeypatch.setattr(files, "RETRY_AFTER", (0,) * 5)
    for name in ("CHUNK_BYTES", "FEWEST_BLOCK_BYTES"):
        monkeypatch.setattr(formats, name, 2**14)
    for name in ("AHEAD_BYTES", "FEWEST_BYTES", "MOST_BYTES"):
        monkeypatch.setattr(ranges, name, getattr(ranges, name) // 64)


@pytest.fixture
def upload(mock, tmp_path):
    """Writes a file, and puts it in the bucket too."""

    def upload(name, texts=TEXTS):
        if texts:
            write(tmp_path / name, texts, rows_per_group=20)
        mock.put(name, (tmp_path / name).read_bytes())
        return f"s3://bucket/{name}"

    return upload


def on_the_hub(mock):
    pytest.importorskip("huggingface_hub")
    return Stream("hf://datasets/a/b/a.jsonl", endpoint=mock.endpoint, token=False)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_bucket_gives_what_a_disk_does_in_few_requests(suffix, upload, mock, tmp_path):
    far, near = (Stream(at).shuffle(2**16) for at in (upload(f"a.{suffix}"), tmp_path / f"a.{suffix}"))
    assert list(far.read(lane := Lane(sizes=(50,)))) == (reads := list(near.read(lane)))
    assert list(far.read(lane, reads[7].cursor)) == reads[7:]
    assert far.fingerprint == near.fingerprint
    mock.requests.clear()
    mock.sent = 0
    assert list(far.shuffle(2**30).read(lane)) == list(near.shuffle(2**30).read(lane))
    assert len(mock.requests) <= 2 + 2 * far.bytes / ranges.MOST_BYTES and mock.sent <= 1.2 * far.bytes


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["jsonl", "tar"])
def test_slices_are_asked_for_before_they_are_needed(suffix, upload, mock, monkeypatch):
    monkeypatch.setattr(ranges, "AHEAD_BYTES", 2**21)
    for number in range(120):
        upload(f"{number}.{suffix}", TEXTS[:15])
    stream, planned, plan = Stream(f"s3://bucket/*.{suffix}").shuffle(2**20), [], ahead.Range
    monkeypatch.setattr(ahead, "Range", lambda *arguments: planned.append(1) or plan(*arguments))
    mock.requests.clear()
    mock.sent = 0
    count = sum(len(read.samples) for read in stream.read(Lane(sizes=(8,))))
    assert count == 120 * 15
    assert len(planned) >= 0.9 * len(mock.requests) and mock.sent <= 1.2 * stream.bytes


def test_a_lane_fetches_its_own_blocks_before_it_needs_them(upload, mock):
    stream = Stream(upload("a.jsonl"))
    next(reads := stream.read(Lane(1, (10,) * 4)))
    until(lambda: mock.sent >= stream.bytes / 4, str, 10)
    list(reads)
    assert mock.sent <= 0.4 * stream.bytes


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["jsonl", "tar"])
def test_it_reads_only_so_far_ahead_and_lets_go(suffix, upload, mock, monkeypatch):
    monkeypatch.setattr(ranges, "AHEAD_BYTES", 2**17)
    most = 0
    for _ in islice(Stream(upload(f"a.{suffix}", TEXTS * 2)).read(Lane(sizes=(300,))), 3):
        held = [each for each in gc.get_objects() if type(each) is ranges.Range]
        most = max(most, sum(each.stop - each.start for each in held))
        del held
    assert 0 < most <= 2 * ranges.AHEAD_BYTES


@pytest.mark.parametrize("knows_footers", [True, False])
def test_of_parquet_only_the_named_columns_are_fetched(knows_footers, upload, mock, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "_MOST_FOOTERS", int(knows_footers))
    table = pa.table({"text": [{"in": text[:99]} for text in TEXTS], "text2": [text * 8 for text in TEXTS]})
    pq.write_table(table, tmp_path / "a.parquet", 250, compression="none")
    stream = Stream(upload("a.parquet", None), columns=["text"])
    assert list(stream) == table.select(["text"]).to_pylist() and mock.sent < stream.bytes / 20


def test_lines_that_are_longer_than_blocks_take_few_requests(upload, mock):
    texts = [text * 100 for text in TEXTS[:3]]
    assert list(Stream(upload("a.txt", texts)).map(text_of)) == texts and mock.count("GET") < 30


def test_the_hub_sends_each_byte_once_and_its_changes_are_noticed(upload, mock):
    upload("a.jsonl")
    stream = on_the_hub(mock)
    assert list(stream.map(text_of)) == TEXTS and mock.sent <= 1.2 * stream.bytes
    stream = on_the_hub(mock)
    upload("a.jsonl", TEXTS[::-1])
    with pytest.raises(UserError, match="has changed"):
        list(stream)


def test_a_file_goes_by_its_tag_and_not_by_its_time(upload, mock):
    upload("a.jsonl")
    stream = Stream("s3://bucket/*.jsonl").map(text_of)
    data, tag, time = mock.objects["a.jsonl"]
    mock.objects["a.jsonl"] = data, tag, time + 100
    assert list(stream) == TEXTS


def test_without_tags_a_listings_milliseconds_do_not_count(upload, mock, monkeypatch):
    monkeypatch.setattr(files, "_TAGS", ())
    upload("a.jsonl")
    stream = Stream("s3://bucket/*.jsonl").map(text_of)
    assert list(stream) == TEXTS
    data, tag, time = mock.objects["a.jsonl"]
    mock.objects["a.jsonl"] = data, tag, time + 1
    with pytest.raises(UserError, match="has changed"):
        list(stream)


def test_no_sample_of_a_changed_object_is_given(upload, monkeypatch):
    monkeypatch.setattr(ranges, "AHEAD_BYTES", 2**16)
    seen = [next(samples := iter(Stream(upload("a.jsonl")).map(text_of)))]
    upload("a.jsonl", TEXTS[::-1])
    with pytest.raises(UserError, match="has changed"):
        seen.extend(samples)
    assert seen == TEXTS[: len(seen)]


@pytest.mark.slow
def test_what_stored_runs_know_of_a_file_stays(upload, mock, tmp_path):
    mock.objects["a.txt"] = b"one\ntwo\n", "tag", 1e9
    (file,) = Stream("s3://bucket/a.txt").reader.files
    assert file.stamp == {"ETag": '"tag"', "LastModified": "2001-09-09 01:46:40+00:00"}
    assert digests.of_files("a", [file], tmp_path) == {
        "a": "fd20ba53d8f73fcb",
        "a (tags at 0918b369295489e2)": "9bbcbeac9a1d45cd",
    }


@pytest.mark.slow
def test_a_failed_read_ahead_is_repeated_when_it_is_needed(upload, mock, monkeypatch):
    monkeypatch.setattr(clients, "SECONDS", 0.5)
    stream, faults = Stream(upload("a.jsonl")).map(text_of), [None, "silence", 403, None, 403]
    mock.fault = lambda *_: faults.pop() if faults else None
    assert list(stream) == TEXTS


@pytest.mark.slow
def test_a_refusal_is_not_waited_out(upload, mock, caplog):
    stream = Stream(upload("a.jsonl", TEXTS[:5]))
    mock.fault = lambda *_: 403
    with pytest.raises(RunError, match=r"Cannot read bucket/a\.jsonl: PermissionError"):
        list(stream)
    assert "Trying again" not in caplog.text


@pytest.mark.slow
def test_a_fork_does_not_wait_for_its_parents_requests(upload, mock):
    (file,), answers = Stream(upload("a.txt", ["one"])).reader.files, threading.Event()
    mock.fault = lambda *_: None if answers.wait() else 503
    coming = ranges.Range(file, 0, 3)
    until(lambda: mock.count("GET"), str, 10)
    child = multiprocessing.get_context("fork").Process(target=coming.read, args=(0, 3), daemon=True)
    child.start()
    answers.set()
    child.join(20)
    assert child.exitcode == 0


@pytest.mark.slow
def test_a_run_on_a_bucket_has_the_bits_of_one_on_a_disk(upload, train, tmp_path):
    (tmp_path / "data").mkdir()
    for name, first in (("a", 0), ("b", 20)):
        upload(f"data/{name}.jsonl", [str(number) for number in range(first, first + 20)])
    both = ("dataset=stream", "virtual_devices=2")
    far = (*both, "dataset.path=s3://bucket/data")
    train(*far, dir=tmp_path / "far", stop_at="train after 3")
    resumed = train(*far, "loader.num_workers=2", dir=tmp_path / "far")
    assert (
        resumed.result["weights_sha256"]
        == train(*both, f"dataset.path={tmp_path}/data").result["weights_sha256"]
    )
