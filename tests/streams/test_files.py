"""Files as people have them: odd, bad, changing, and far away."""

import bz2
import gzip
import http.server
import io
import json
import lzma
import os
import random
import re
import sys
import tarfile
import threading
import zlib
from contextlib import suppress

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.local import LocalFileSystem
from toy.streams import SUFFIXES, text_of, write

from samestep import Stream, UserError
from samestep.errors import RunError
from samestep.streams import compression, files, formats, ranges
from samestep.streams.lanes import Lane

TEXTS = [f"text {number}" for number in range(300)]


@pytest.fixture(autouse=True)
def _small_and_quick(monkeypatch):
    monkeypatch.setattr(files, "RETRY_AFTER", (0, 0))
    monkeypatch.setattr(formats, "CHUNK_BYTES", 500)
    monkeypatch.setattr(formats, "FEWEST_BLOCK_BYTES", 1000)


def texts(*arguments, **options):
    return list(Stream(*arguments, **options).map(text_of))


def skipping(stream, share=1.0):
    reads = list(stream.map(text_of).read(Lane(sizes=(7,), max_bad_share=share)))
    return [text for read in reads for text in read.samples], [
        each for read in reads for each in read.skipped
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", b"\xef\xbb\xbf\xc3\xa9\r\nb"),
        ("a.txt.gz", gzip.compress(b"\xc3\xa9\nb\n") + bytes(700)),
        ("a.txt.bz2", bz2.compress(b"\xc3\xa9\n") + bz2.compress(b"b\n")),
        ("a.txt.xz", lzma.compress(b"\xc3\xa9\n") + bytes(8) + lzma.compress(b"b\n") + bytes(4)),
        ("a.json", b'\xef\xbb\xbf\r\n[ {"text": "\xc3\xa9", "x": ["],"]} ,\r\n{"text":\n"b"}]\r\n'),
        ("A.TXT", b"\xc3\xa9\nb\n"),
        ("a.jsonl", b'\xef\xbb\xbf{"text": "\\u00e9"}\r\n\r\n  \n\xef\xbb\xbf {"text": "b"} '),
        ("a.json.gz", gzip.compress(b'{"text": "\xc3\xa9"}\n') + gzip.compress(b'{"text": "b"}\n')),
        (
            "a [1].txt.zst",
            b"".join(pa.compress(each, "zstd", asbytes=True) for each in (b"\xc3\xa9\n", b"b\n")),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert texts(tmp_path / name) == ["é", "b"]


def test_folders_globs_lists_links_and_numbered_names(tmp_path):
    for name in ("a/08.txt", "a/09.txt", "a/deep/10.txt", "a/._08.txt", "a/.cache/11.txt", "elsewhere.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "a/_SUCCESS").touch()
    (tmp_path / "a/empty.txt").touch()
    (tmp_path / "a/link.txt").symlink_to(tmp_path / "elsewhere.txt")
    assert texts(tmp_path / "a") == ["a/08.txt", "a/09.txt", "a/deep/10.txt", "elsewhere.txt"]
    assert texts(f"{tmp_path}/a/**/*.txt") == texts(tmp_path / "a")
    assert texts(f"file://{tmp_path}/a/{{08..09}}.txt") == ["a/08.txt", "a/09.txt"]
    assert texts([tmp_path / "a/09.txt", f"{tmp_path}/a/0*.txt"]) == ["a/09.txt", "a/08.txt"]


def test_an_empty_file_is_reported(tmp_path, caplog):
    (tmp_path / "a.txt").write_text("whole")
    (tmp_path / "b.txt").touch()  # as a download that failed leaves it
    assert texts(tmp_path) == ["whole"]
    assert f"1 hold 0 bytes, such as {tmp_path}/b.txt" in caplog.text


def test_what_a_folder_holds_besides_is_reported(tmp_path, caplog):
    (tmp_path / "a.txt").write_text("read")
    (tmp_path / "b.txt.7z").write_text("not read")
    (tmp_path / "c.txt").symlink_to("gone")
    (tmp_path / "d").symlink_to(tmp_path.parent)
    assert texts(tmp_path) == ["read"]
    assert f"3 entries are left out, such as {tmp_path}/b.txt.7z" in caplog.text


def test_a_misspelt_argument_is_refused(tmp_path):
    with pytest.raises(UserError, match="colums= is no argument"):
        Stream(tmp_path, colums=["text"])


def test_a_tar_that_would_lose_records_is_refused(tmp_path):
    write(path := tmp_path / "a.tar", ["one", "two", "three"])
    whole = path.read_bytes()
    for content, message in [
        (whole * 2, "more follows"),
        (whole[:2048] + bytes(2048) + whole[4096:], "more follows"),
        (whole[:2048] + bytes(2**21), "more follows"),
        (whole[:1024] + whole[2048:4096] + whole[1024:2048] + whole[4096:], "000000 lie apart"),
    ]:
        path.write_bytes(content)
        with pytest.raises(UserError, match=message):
            list(Stream(path))


def test_zstd_with_a_long_window(tmp_path, monkeypatch):
    block = (1 + (4 << 3)).to_bytes(3, "little") + b"a\nb\n"  # the last, of four raw bytes
    (tmp_path / "a.txt.zst").write_bytes(b"\x28\xb5\x2f\xfd\0" + bytes([(28 - 10) << 3]) + block)
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"256 MiB.*pip install zstandard"):
        patch.setitem(sys.modules, "zstandard", None)
        texts(tmp_path)
    pytest.importorskip("zstandard")
    assert texts(tmp_path) == ["a", "b"]


@pytest.mark.parametrize("suffix", ["", "gz"])
def test_links_in_a_tar_have_the_bytes_of_their_targets(suffix, tmp_path):
    (folder := tmp_path / "files").mkdir()
    for number in range(3):
        (folder / f"{number}.text").write_text(str(number) * 600)
    os.link(folder / "0.text", folder / "3.text")
    (folder / "00.text").symlink_to("2.text")
    with tarfile.open(path := tmp_path / f"a.tar.{suffix}".rstrip("."), f"w:{suffix}") as archive:
        archive.add(folder, "./files")
    expected = [file.read_text() for file in sorted(folder.iterdir())]
    assert texts(path) == expected and sorted(Stream(path).shuffle(900).map(text_of)) == sorted(expected)
    (folder / "4.text").symlink_to("gone")
    with tarfile.open(path, f"w:{suffix}") as archive:
        archive.add(folder, "files")
    with pytest.raises(UserError, match=r"4\.text in .* is a link to gone"):
        texts(path)


def test_a_sparse_member_of_a_tar_is_refused(tmp_path):
    member = tarfile.TarInfo("a.text")
    member.type = tarfile.GNUTYPE_SPARSE
    with tarfile.open(path := tmp_path / "a.tar", "w", format=tarfile.GNU_FORMAT) as archive:
        archive.addfile(member)
    with pytest.raises(UserError, match=r"a\.text in .* is sparse"):
        texts(path)


def test_a_tar_gives_what_webdataset_would(tmp_path):
    for name in ("a.b/x.seg.PNG", "a.b/x.txt", "a.b/._x.txt", "a.b/README", "y" * 150 + ".txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name[-3:])
    with tarfile.open(tmp_path / "shard.tar", "w") as archive:
        for name in ("a.b", "y" * 150 + ".txt"):
            archive.add(tmp_path / name, name)
    assert list(Stream(tmp_path / "shard.tar")) == [
        {"__key__": "a.b/x", "seg.png": b"PNG", "txt": b"txt"},
        {"__key__": "y" * 150, "txt": b"txt"},
    ]


@pytest.mark.parametrize("suffix", ["", "gz"])
@pytest.mark.parametrize("kind", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_tar_of_any_kind_gives_what_was_put_in(kind, suffix, tmp_path):
    draw, expected = random.Random(0), []
    with tarfile.open(
        path := tmp_path / f"a.tar.{suffix}".rstrip("."), f"w:{suffix}", format=kind
    ) as archive:
        for number in range(600):
            key = draw.choice(["", "é/", "\udcff/", "x" * 91 + "/", "y" * 120 + "/"]) + f"{number:04}"
            member, data = tarfile.TarInfo(f"{key}.bin"), draw.randbytes(draw.choice([0, 1, 512, 700]))
            member.size, member.mtime = len(data), draw.choice([1, 1.5])
            archive.addfile(member, io.BytesIO(data))
            expected.append({"__key__": key, "bin": data})
    assert list(Stream(path)) == expected
    assert sorted(Stream(path).shuffle(2**12), key=repr) == sorted(expected, key=repr)


def test_a_changed_byte_in_a_tars_header_is_noticed(tmp_path):
    write(path := tmp_path / "a.tar", TEXTS)
    path.write_bytes(path.read_bytes().replace(b"000100.text", b"000100.test"))
    with pytest.raises(UserError, match="bad checksum"):
        list(Stream(path))


def test_the_places_in_a_tar_are_found_without_its_data(flaky, tmp_path):
    write(tmp_path / "a.tar", ["x" * 50_000] * 200)
    stream = Stream(flaky).shuffle(2**16)
    next(iter(stream))
    assert Flaky.bytes_read < 0.2 * stream.bytes


def test_json_has_the_values_that_python_gives_it(tmp_path):
    values = ["NaN", "-Infinity", "1e999", "-0", "-0.0", "5e-324", "0.1" + "2" * 30, "9" * 30, r'"\ud800"']
    lines = [f'{{"a": 0, "b": 1E2, "a": {value}}}' for value in values]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    assert repr(list(Stream(tmp_path))) == repr(list(map(json.loads, lines)))


@pytest.mark.slow
def test_a_damaged_gzip_gives_as_much_as_pythons_own_reader():
    whole = gzip.compress(random.Random(0).randbytes(150_000).hex().encode(), mtime=0)
    for at in range(100, len(whole), 1000):
        for damaged in (whole[:at], whole[:at] + b"\xff" * 500 + whole[at + 500 :]):
            found, expected, file = [], [], gzip.GzipFile(fileobj=io.BytesIO(damaged))
            with suppress(EOFError, zlib.error, gzip.BadGzipFile):
                while step := file.read(2**16):
                    expected.append(step)
            with pytest.raises(compression.ERRORS):
                found.extend(compression.decompressed(io.BytesIO(damaged), "gzip", "a.gz"))
            assert found == expected


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "tar"])
def test_columns(suffix, tmp_path):
    write(tmp_path / f"a.{suffix}", ["a"])
    assert [list(record) for record in Stream(tmp_path, columns=["text"])] == [["text"]]
    with pytest.raises(UserError, match=rf"a\.{suffix}.* no .*'body'.*text"):
        list(Stream(tmp_path, columns=["body"]))


def test_many_parquet_files_are_not_opened_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "_MOST_FOOTERS", 1)
    for number in range(2):
        write(tmp_path / f"{number}.parquet", TEXTS[150 * number :][:150], rows_per_group=40)
    stream = Stream(tmp_path).map(text_of)
    reads = list(stream.read(Lane(sizes=(50,))))
    assert len(stream.blocks) == 2 and list(stream) == TEXTS
    assert list(stream.read(Lane(sizes=(50,)), reads[4].cursor)) == reads[4:]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({}, "no data file at"),
        ({"a.csv": b"x"}, r"a\.csv tells no format"),
        ({"a.txt": b"x", "b.jsonl": b"{}"}, r"one format, and got .*a\.txt and .*b\.jsonl"),
        ({"a.txt": "some text\n".encode("utf-16")}, r"a\.txt is UTF-16"),
        ({"a.txt": b"one\rtwo\r"}, r"a\.txt end in CR alone"),
        ({"a.json": b'[{"a": 1}, 2]'}, r"a\.json, record 2: .*one JSON object"),
        ({"a.json": b'[{"a": 1} {"a": 2}]'}, r"a\.json, .*element 1 of its array is no JSON"),
        ({"a.json": b'[{"a": 1}]\n[{"a": 2}]'}, r"a\.json, .*more follows its array"),
        ({"a.txt.xz": lzma.compress(b"a\n") + b"no xz, but long enough"}, r"a\.txt\.xz, .*damaged"),
        ({"a.jsonl": b'{"a": 1}{"a": 2}'}, r"a\.jsonl, line 1: .*Extra data at column 9"),
        ({"a.parquet": b"no parquet"}, r"a\.parquet, row 1: the file is damaged"),
        ({"a.tar": b"no tar" * 200}, r"a\.tar, record 1: the file is damaged"),
        ({"a.txt.gz": b"no gzip"}, r"a\.txt\.gz, line 1: the file is damaged"),
    ],
)
def test_a_mistake_is_named(contents, message, tmp_path):
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        list(Stream(f"{tmp_path}/*"))


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_a_bad_record_is_named_by_file_and_line(name, tmp_path):
    lines = [b'{"text": "%d"}' % number for number in range(300)]
    lines[10], lines[200], lines[250], lines[299] = b"{", b'{"text": "\xff"}', b'{"other": 1}', b"[]"
    (tmp_path / name).write_bytes((gzip.compress if "gz" in name else bytes)(b"\n".join(lines)))
    with pytest.raises(UserError, match=f"{name}, line 11: "):
        texts(tmp_path)
    found, skipped = skipping(Stream(tmp_path).shuffle())
    assert sorted(map(int, found)) == [number for number in range(300) if number not in (10, 200, 250, 299)]
    assert sorted(where for where, _ in skipped) == [
        f"{tmp_path / name}, line {n}" for n in (11, 201, 251, 300)
    ]


def test_bad_text_is_named_by_its_line_in_a_passage_and_its_row_in_parquet(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"fine\n" * 700 + b"caf\xe9\n")
    with pytest.raises(UserError, match="line 701: it is not UTF-8"):
        texts(tmp_path / "a.txt", "passages")
    pq.write_table(
        pa.table({"text": pa.array([b"a", b"\xff", b"c"]).view(pa.string())}), tmp_path / "a.parquet"
    )
    found, ((where, _),) = skipping(Stream(tmp_path / "a.parquet"))
    assert found == ["a", "c"] and where.endswith("a.parquet, row 2")


def test_too_many_bad_records_end_a_lane(tmp_path):
    (tmp_path / "a.jsonl").write_text("{\n" * 300)
    (read,) = Stream(tmp_path).read(Lane(max_bad_share=0.05))
    assert len(read.skipped) == 10 and "11 of a lane's 11 records are bad" in read.fatal[1]


@pytest.mark.parametrize("suffix", [each for each in SUFFIXES if each not in ("txt", "jsonl")])
@pytest.mark.parametrize("lost", [3, 512 * 3])
def test_a_file_that_was_cut_short_is_never_taken_for_whole(suffix, lost, tmp_path):
    many = [os.urandom(200).hex() for _ in range(600)]
    write(path := tmp_path / f"a.{suffix}", many)
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2048 * 1024 - lost])
    with pytest.raises(UserError, match="damaged or cut short"):
        texts(path)
    found, skipped = skipping(Stream(path))
    assert found == many[: len(found)] and len(skipped) == 1


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_record_past_the_limit_is_refused(suffix, tmp_path):
    write(tmp_path / f"a.{suffix}", ["a", "b", "x" * 5000, "c"])
    with pytest.raises(UserError, match=r"(line|row|record) 3 is larger than max_record_bytes=3000"):
        skipping(Stream(tmp_path, max_record_bytes=3000))


class Flaky(LocalFileSystem):
    protocol = "flaky"
    failures, bytes_read = [], 0

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("flaky://"))

    def cat_file(self, path, start=None, end=None):
        Flaky.bytes_read += end - start
        if Flaky.failures and Flaky.failures.pop():
            raise ConnectionResetError("by the peer")
        return super().cat_file(path, start, end)


@pytest.fixture
def flaky(tmp_path, monkeypatch):
    fsspec.register_implementation("flaky", Flaky, clobber=True)
    monkeypatch.setattr(Flaky, "failures", [])
    monkeypatch.setattr(Flaky, "bytes_read", 0)
    return f"flaky://{tmp_path}"


def test_an_endless_line_is_refused_without_reading_it(flaky, tmp_path):
    (tmp_path / "a.txt").write_text("x" * 10**7)
    with pytest.raises(UserError, match="line 1 is larger"):
        texts(flaky, max_record_bytes=1000)
    assert Flaky.bytes_read < 10**5


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_passing_error_is_retried_and_a_lasting_one_is_no_bad_record(suffix, flaky, tmp_path):
    write(tmp_path / f"a.{suffix}", TEXTS, rows_per_group=100)
    Flaky.failures += [False, True, True] * 1000
    assert skipping(Stream(flaky)) == (TEXTS, [])
    stream = Stream(flaky)
    Flaky.failures += [True] * 3
    with pytest.raises(RunError, match=rf"Cannot read .*a\.{suffix}: ConnectionResetError"):
        skipping(stream)


def test_a_client_that_draws_random_numbers_changes_no_sample(flaky, tmp_path, monkeypatch):
    def drawn():
        return [read.samples for read in Stream(flaky).map(lambda _: random.random()).read(Lane(sizes=(64,)))]

    write(tmp_path / "a.jsonl", TEXTS)
    expected, cat_file = drawn(), Flaky.cat_file
    monkeypatch.setattr(
        Flaky, "cat_file", lambda *args, **kwargs: random.random() and cat_file(*args, **kwargs)
    )
    assert drawn() == expected


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_that_changes_under_a_reader_is_noticed(suffix, tmp_path):
    for name in "ab":
        write(tmp_path / f"{name}.{suffix}", TEXTS)
    next(reads := Stream(tmp_path).read(Lane(max_bad_share=1)))
    write(tmp_path / f"b.{suffix}", TEXTS[::-1])
    os.utime(tmp_path / f"b.{suffix}", (0, 0))
    with pytest.raises(UserError, match=rf"b\.{suffix} has changed while"):
        list(reads)


@pytest.mark.parametrize("sends_parts", [True, False])
def test_over_http(sends_parts, tmp_path, monkeypatch):
    write(tmp_path / "a.jsonl", TEXTS)
    content = (tmp_path / "a.jsonl").read_bytes()
    monkeypatch.setattr(ranges, "MOST_BYTES", 2000)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked = sends_parts and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            body = content[int(asked[1]) : int(asked[2]) + 1] if asked else content
            self.send_response(206 if asked else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}/a.jsonl"
        try:
            if sends_parts:
                assert texts(url) == TEXTS
            else:
                with pytest.raises(UserError, match="does not send parts"):
                    texts(url)
        finally:
            server.shutdown()
