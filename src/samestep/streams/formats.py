"""The file formats. Each cuts its files into blocks, and reads a block in chunks of about a megabyte."""

import codecs
import copy
import io
import json
import posixpath
import re
import sys
import tarfile
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import accumulate, islice
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from samestep.errors import UserError
from samestep.streams.blocks import Block
from samestep.streams.files import Damaged, File, RawFile

if TYPE_CHECKING:
    import pyarrow.parquet as pq
    from pyarrow import RecordBatch

CHUNK_BYTES, FEWEST_BLOCK_BYTES = 2**20, 2**16
_RECORD_BYTES = 200  # what Python adds to each
_MOST_PADDING = 2**20  # bytes of zeros at the end of a tar
_MOST_KEYS = 1000
_JSON = json.JSONDecoder()
_ARRAY = re.compile(rb"(?:\xef\xbb\xbf)?\s*\[")
_SPACE, _AFTER_ELEMENT = re.compile(r"\s*", re.ASCII), re.compile(r"\s*([,\]])", re.ASCII)
# Of a file or of a pax extension, with no prefix to its name: the size, the checksum and the kind.
_TAR_HEADER = re.compile(rb".{124}([0-7]{11})[\0 ].{12}([0-7]{6})\0 ([0x]).{188}\0.{166}", re.DOTALL)
_ONLY_TIMES = re.compile(rb"(?:\d+ [amc]time=[\d.]+\n)+\0+")
_MOST_FOOTERS = 256  # with more Parquet files, each is one block, and none is opened at the start

Place = tuple[int, int]  # in a block: the byte or row at which a record starts, and its number


class Chunk(NamedTuple):
    records: list[Any]  # not yet decoded
    offsets: Sequence[int]
    numbers: Sequence[int]
    size: int  # in memory
    following: Place | None  # where the next chunk starts, if there is one


class Format:
    is_machinery = True

    def __init__(
        self, files: list[File], columns: Sequence[str] | None, max_record_bytes: int, passage_bytes: int
    ) -> None:
        self.files, self.columns = files, columns
        self.max_record_bytes, self.passage_bytes = max_record_bytes, passage_bytes
        self.chunk_bytes = CHUNK_BYTES
        self.follows_links = True  # of a tar, which some stored runs have left out
        self.reads_data = True  # or only a tar's headers, which tell where its chunks start
        self._places: dict[tuple[int, ...], list[Place]] = {}  # by block and size of chunk

    def but(self, **changes: object) -> "Format":
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def can_be_sliced(self) -> bool:
        """Whether a chunk can be read without all that comes before it."""
        return not any(file.compression for file in self.files)

    def in_chunks_of(self, memory: int, example: Block) -> "Format":
        """Smaller ones, which take about so many bytes of memory."""
        return self.but(chunk_bytes=min(CHUNK_BYTES, max(1, CHUNK_BYTES // 256, memory)))

    def places(self, block: Block, chunks: Callable[[Block, None], Iterator[Chunk]]) -> list[Place]:
        """Where its chunks start, but for the first. That takes reading it, once in each process."""
        if (key := (*block[:3], self.chunk_bytes)) not in self._places:
            found = []
            with suppress(Damaged):  # which shows again when that chunk is read
                for chunk in chunks(block, None):
                    found += [chunk.following] if chunk.following else []
            self._places[key] = found
        return self._places[key]

    def check_start(self, block: Block) -> None:
        """For a fault that shows only over a longer stretch than a slice."""

    def blocks(self) -> list[Block]:
        return [Block(index, 0, sys.maxsize, file.size) for index, file in enumerate(self.files) if file.size]

    def chunks(self, block: Block, place: Place | None) -> Iterator[Chunk]:
        """From `place` on, or from the block's start. They are the same wherever it has begun."""
        raise NotImplementedError

    def stretches(self, block: Block) -> list[tuple[int, int]]:
        """The stored bytes that `chunks` is likely to read, each range from front to back. They are fetched ahead."""
        return [(0, self.files[block.file].size)]

    def decode(self, record: Any) -> dict[str, Any] | None:
        """None stands for no record, such as a blank line."""
        if self.columns is None:
            return record
        if absent := [name for name in self.columns if name not in record]:
            raise ValueError(f"it has no {absent[0]!r}, but {', '.join(map(repr, record))[:200]}")
        return {name: record[name] for name in self.columns}

    def where(self, block: Block, offset: int, number: int) -> str:
        raise NotImplementedError

    def _too_large(self, block: Block, offset: int, number: int) -> UserError:
        return UserError(
            f"{self.where(block, offset, number)} is larger than max_record_bytes={self.max_record_bytes}. "
            "Check the file's format, or raise that limit of the Stream."
        )


class Lines(Format):
    """A line belongs to the block in which it starts."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._lines_before: dict[int, dict[int, int]] = {}  # by file and byte

    def blocks(self) -> list[Block]:
        total, blocks = sum(file.size for file in self.files), []
        most = max(FEWEST_BLOCK_BYTES, min(CHUNK_BYTES, total // 256), total // 2**16)
        for whole in super().blocks():
            if self.files[whole.file].compression:
                blocks.append(whole)
                continue
            for start in range(0, whole.size, most):
                size = min(most, whole.size - start)
                blocks.append(Block(whole.file, start, start + size, size))
        return blocks

    def in_chunks_of(self, memory: int, example: Block) -> Format:
        """Short lines take many times their bytes."""
        with suppress(Damaged):
            chunk = next(super().in_chunks_of(2**16, example).chunks(example, None), None)
            if chunk and chunk.records:
                memory = memory * (chunk.size - _RECORD_BYTES * len(chunk.records)) // chunk.size
        return super().in_chunks_of(memory, example)

    def chunks(self, block: Block, place: Place | None) -> Iterator[Chunk]:
        file = self.files[block.file]
        source = file.open(buffer_size=min(2**16, 2**10 + min(block.size, 4 * self.chunk_bytes) // 64))
        offset, number = place or (block.start, 0)
        is_within_a_line = place is None and offset > 0
        offset = source.seek(offset - is_within_a_line)
        while data := source.read(min(self.chunk_bytes, block.stop - offset)):
            if is_within_a_line:
                skipped = data.find(b"\n") + 1 or len(data)
                is_within_a_line = data[skipped - 1] != ord("\n")
                data, offset = data[skipped:], offset + skipped
            if data and not data.endswith(b"\n"):
                data += source.readline(self.max_record_bytes + 1)
            if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or data.count(0, 0, 64) > 16:
                raise UserError(f"{file.path} is UTF-16, or no text at all. Save it as UTF-8.")
            if offset == 0 and b"\n" not in data and b"\r" in data.rstrip(b"\r"):
                raise UserError(f"The lines of {file.path} end in CR alone. Save it with LF or CRLF.")
            if offset == 0 and data.startswith(codecs.BOM_UTF8):
                data, offset = data[3:], 3
            records, offsets, numbers = self._split(data, offset, number)
            if len(data) > self.max_record_bytes:
                for record, *at in zip(records, offsets, numbers, strict=False):
                    if len(record.removesuffix(b"\n")) > self.max_record_bytes:
                        raise self._too_large(block, *at)
            offset, number = offset + len(data), numbers[-1]
            goes_on = offset < block.stop and source.peek(1)
            if not is_within_a_line:
                size = len(data) + _RECORD_BYTES * len(records)
                yield Chunk(records, offsets, numbers, size, (offset, number) if goes_on else None)
            if not goes_on:
                return

    def stretches(self, block: Block) -> list[tuple[int, int]]:
        if (file := self.files[block.file]).compression:
            return super().stretches(block)
        last_line = min(2**16, 2**12 + block.size // 8)
        return [(max(0, block.start - 1), min(file.size, block.stop + last_line))]

    def _split(self, data: bytes, offset: int, number: int) -> tuple[list[bytes], list[int], Sequence[int]]:
        """The records. Their offsets and line numbers have one entry more."""
        lines = io.BytesIO(data).readlines()
        offsets = list(accumulate(map(len, lines), initial=offset))
        return lines, offsets, range(number, number + len(lines) + 1)

    def decode(self, record: bytes) -> dict[str, Any] | None:
        return super().decode({"text": record.decode().removesuffix("\n").removesuffix("\r")})

    def where(self, block: Block, offset: int, number: int) -> str:
        file, known = self.files[block.file], self._lines_before.setdefault(block.file, {0: 0})
        if file.compression and block.start:
            return f"{file.path}, at byte {offset} of its text"
        last = max(0, block.start - 1)  # the block's first line follows the first line end from here on
        position = max(each for each in known if each <= last)
        while position < last:
            stop = min(last, position + 16 * CHUNK_BYTES)
            known[stop], position = known[position] + file.read(position, stop).count(b"\n"), stop
        return f"{file.path}, line {known[last] + (block.start > 0) + number + 1}"


class Passages(Lines):
    """Runs of whole lines, with their line ends. Shuffling single lines would leave a language model no context."""

    def in_chunks_of(self, memory: int, example: Block) -> Format:
        """A chunk's last passage is short."""
        return super().in_chunks_of(max(memory, 8 * self.passage_bytes), example)

    def _split(self, data: bytes, offset: int, number: int) -> tuple[list[bytes], list[int], Sequence[int]]:
        passages, start = [], 0
        while start < len(data):
            stop = data.find(b"\n", start + self.passage_bytes) + 1 or len(data)
            passages.append(data[start:stop])
            start = stop
        numbers = accumulate([passage.count(b"\n") for passage in passages], initial=number)
        return passages, list(accumulate(map(len, passages), initial=offset)), list(numbers)

    def decode(self, record: bytes) -> dict[str, Any] | None:
        text = record.decode()  # one character is found far sooner than two
        return Format.decode(self, {"text": text.replace("\r\n", "\n") if "\r" in text else text})


class JsonLines(Lines):
    """A file named `.json` may also hold one array of objects. It is then one block, and is read piece by piece."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._arrays: dict[int, bool] = {}  # by file

    def _is_array(self, index: int) -> bool:
        if index not in self._arrays:
            file, self._arrays[index] = self.files[index], False
            if _suffix_of(file.path) == "json":
                with suppress(Damaged):
                    self._arrays[index] = bool(_ARRAY.match(file.open(buffer_size=2**10).read(2**10)))
        return self._arrays[index]

    def blocks(self) -> list[Block]:
        plain = [index for index, file in enumerate(self.files) if not file.compression]
        with ThreadPoolExecutor(16) as pool:
            arrays = {
                index for index, is_one in zip(plain, pool.map(self._is_array, plain), strict=True) if is_one
            }
        wholes = [block for block in Format.blocks(self) if block.file in arrays]
        return sorted(wholes + [block for block in super().blocks() if block.file not in arrays])

    def chunks(self, block: Block, place: Place | None) -> Iterator[Chunk]:
        if not self._is_array(block.file):
            yield from super().chunks(block, place)
            return
        records, offsets, size, number = list[bytes](), list[int](), 0, place[1] if place else 0
        for offset, record in self._elements(block, *place or (0, 0)):
            if size >= self.chunk_bytes:
                following = offset, number + len(records)
                yield Chunk(records, offsets, range(number, following[1]), size, following)
                records, offsets, number, size = [], [], following[1], 0
            records.append(record)
            offsets.append(offset)
            size += len(record) + _RECORD_BYTES
        yield Chunk(records, offsets, range(number, number + len(records)), size, None)

    def _elements(self, block: Block, offset: int, number: int) -> Iterator[tuple[int, bytes]]:
        """Each with its offset. As Latin-1, the text has a character for each byte."""
        source = self.files[block.file].open(buffer_size=2**10)
        text, at, is_over = "", 0, False  # `offset` is that of the text
        if source.seek(offset) == 0 and (opening := _ARRAY.match(start_of_file := source.read(2**10))):
            text, at = start_of_file.decode("latin-1"), opening.end()
        while not is_over:
            more = source.read(max(self.chunk_bytes, len(text) - at))
            text, offset, at = text[at:] + more.decode("latin-1"), offset + at, 0
            with suppress(json.JSONDecodeError):  # the next element goes on beyond the text
                is_over = number == 0 and text.strip() == "]"
                while not is_over:
                    start = _SPACE.match(text, at).end()  # type: ignore[union-attr]
                    end = _JSON.raw_decode(text, start)[1]
                    if not (after := _AFTER_ELEMENT.match(text, end)):
                        break
                    if end - start > self.max_record_bytes:
                        raise self._too_large(block, offset + start, number)
                    yield offset + start, text[start:end].encode("latin-1")
                    at, number, is_over = after.end(), number + 1, after[1] == "]"
            if not is_over and len(text) - at > self.max_record_bytes:
                raise self._too_large(block, offset + at, number)
            if not (is_over or more):
                raise Damaged(
                    f"element {number + 1} of its array is no JSON, or no comma or bracket follows it"
                )
        if number and (text[at:].strip() or source.read(_MOST_PADDING).strip()):
            raise Damaged("more follows its array")

    def where(self, block: Block, offset: int, number: int) -> str:
        if self._is_array(block.file):
            return f"{self.files[block.file].path}, record {number + 1}"
        return super().where(block, offset, number)

    def decode(self, record: bytes) -> dict[str, Any] | None:
        try:
            value = msgspec.json.decode(record)
        except ValueError:  # `json` is far slower, but it also takes NaN and half a surrogate pair
            # Files that were joined with `cat` may have a byte-order mark on any line.
            if not (line := record.decode().lstrip("\ufeff").strip()):
                return None
            try:
                value, end = _JSON.raw_decode(line)
                if end < len(line):
                    raise json.JSONDecodeError("Extra data", line, end)
            except json.JSONDecodeError as error:
                raise ValueError(
                    f"{error.msg} at column {error.colno}. Each line must be one JSON object"
                ) from None
        if not isinstance(value, dict):
            raise ValueError(f"it is a {type(value).__name__}. Each line must be one JSON object")
        return value if self.columns is None else Format.decode(self, value)


class Tar(Format):
    """WebDataset's: neighbouring members that differ only after the first dot make one record, of their bytes."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._targets: dict[int, dict[int, tuple[int, int]]] = {}  # by file and a link's offset

    def chunks(self, block: Block, place: Place | None) -> Iterator[Chunk]:
        offset, number = place or (0, 0)
        records: list[dict[str, Any]] = []
        extensions: dict[str, set[str]] = {}  # of the first keys, to notice a tar that is not sorted
        offsets, size, record_size = list[int](), 0, 0
        for member, source in self._members(self.files[block.file], offset):
            folder, _, name = member.name.rpartition("/")
            stem, dot, extension = name.partition(".")
            is_link = self.follows_links and (member.islnk() or member.issym())
            if not ((member.isfile() or is_link) and stem and dot) or folder.startswith("__MACOSX"):
                continue
            if member.issparse():
                raise UserError(
                    f"{member.name} in {self.files[block.file].path} is sparse. Pack it without tar -S."
                )
            key, extension = f"{folder}/{stem}" if folder else stem, extension.lower()
            if not records or records[-1]["__key__"] != key or extension in records[-1]:
                if size >= self.chunk_bytes:
                    following = member.offset, number + len(records)
                    yield Chunk(records, offsets, range(number, following[1]), size, following)
                    records, offsets, number, size = [], [], following[1], 0
                if key in extensions and extension not in extensions[key]:
                    raise UserError(
                        f"The files of {key} lie apart in {self.files[block.file].path}. Pack it with tar --sort=name."
                    )
                records.append({"__key__": key})
                offsets.append(member.offset)
                record_size = 0
            start, length = self._target(block.file, member) if is_link else (member.offset_data, member.size)
            size, record_size = size + length + _RECORD_BYTES, record_size + length
            if record_size > self.max_record_bytes:
                raise self._too_large(block, offsets[-1], number + len(records) - 1)
            holder = self.files[block.file].open(buffer_size=2**10) if is_link else source
            records[-1][extension] = _read_at(holder, start, length) if self.reads_data else b""
            if key in extensions or len(extensions) < _MOST_KEYS:
                extensions.setdefault(key, set()).add(extension)
        yield Chunk(records, offsets, range(number, number + len(records)), size, None)

    def check_start(self, block: Block) -> None:
        """Whether it is sorted."""
        with suppress(Damaged):
            deque(islice(self.but(reads_data=False).chunks(block, None), 2**24 // self.chunk_bytes), maxlen=0)

    def _target(self, index: int, link: tarfile.TarInfo) -> tuple[int, int]:
        """The offset and the size of a link's data. `tar` stores a file with several names once, anywhere before."""
        file = self.files[index]
        if index not in self._targets:
            data, targets, links = dict[str, tuple[int, int]](), dict[int, tuple[int, int]](), []
            with suppress(Damaged):  # which shows when that part is read
                for member, _ in self._members(file, 0):
                    name = posixpath.normpath(member.name)
                    if member.isfile():
                        data[name] = member.offset_data, member.size
                    elif member.islnk() and (target := data.get(posixpath.normpath(member.linkname))):
                        targets[member.offset] = data[name] = target
                    elif member.issym():
                        links.append(
                            (member.offset, posixpath.join(posixpath.dirname(name), member.linkname))
                        )
            named = {offset: data.get(posixpath.normpath(name)) for offset, name in links}
            self._targets[index] = targets | {offset: target for offset, target in named.items() if target}
        if link.offset not in self._targets[index]:
            raise UserError(
                f"{link.name} in {file.path} is a link to {link.linkname}, which is no file in it. Pack it with "
                "tar --dereference --hard-dereference."
            )
        return self._targets[index][link.offset]

    def _members(self, file: File, offset: int) -> Iterator[tuple[tarfile.TarInfo, io.BufferedReader]]:
        """Each with the open file. `TarFile.next` would take a damaged header for the end."""
        source = file.open(buffer_size=max(2**12, self.chunk_bytes // 8))
        source.seek(offset)
        try:
            with tarfile.TarFile(fileobj=source) as archive:
                member = archive.firstmember  # type: ignore[attr-defined]
                while member is not None:
                    yield member, source
                    source.seek(archive.offset)
                    if archive.pax_headers or not (member := _plain_member(archive, source)):
                        source.seek(archive.offset)
                        member = tarfile.TarInfo.fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            rest = source.read(_MOST_PADDING + 1)  # up to a compressed file's checksum
            if len(rest) > _MOST_PADDING or rest.strip(b"\0"):
                raise Damaged("more follows the zeros that end a tar") from None
        except tarfile.TarError as error:
            raise Damaged(str(error)) from error

    def where(self, block: Block, offset: int, number: int) -> str:
        return f"{self.files[block.file].path}, record {number + 1}"


def _read_at(source: io.BufferedReader, start: int, length: int) -> bytes:
    source.seek(start)
    if len(data := source.read(length)) < length:
        raise Damaged("it ends within a member")
    return data


def _plain_member(archive: tarfile.TarFile, source: io.BufferedReader) -> tarfile.TarInfo | None:
    """The next member, if it is an ordinary file. `tarfile` takes five times as long for it."""
    data_at = archive.offset + 512
    name, size, kind = _tar_header(source.read(512))
    if kind == b"x" and size < 512 and _ONLY_TIMES.fullmatch(source.read(512)):
        (name, size, kind), data_at = _tar_header(source.read(512)), data_at + 1024
    if kind != b"0":
        return None
    member = tarfile.TarInfo(name.decode(tarfile.ENCODING, "surrogateescape"))
    member.offset, member.offset_data, member.size = archive.offset, data_at, size
    archive.offset = data_at + size + -size % 512
    return member


def _tar_header(header: bytes) -> tuple[bytes, int, bytes | None]:
    """The name, the size and the kind, which is None if the header is unusual or damaged."""
    if match := _TAR_HEADER.fullmatch(header):
        total = zlib.adler32(header, 0) & 0xFFFF  # the sum of its bytes
        if int(match[2], 8) == total - sum(match[2]) + 7 * ord(" "):  # the checksum's own count as spaces
            return header[:100].partition(b"\0")[0], int(match[1], 8), match[3]
    return b"", 0, None


class Parquet(Format):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._footers: dict[int, pq.FileMetaData | None] = {}

    def can_be_sliced(self) -> bool:
        return False  # a row group is decoded from its start

    def blocks(self) -> list[Block]:
        if len(self.files) > _MOST_FOOTERS:
            return super().blocks()
        with ThreadPoolExecutor(16) as pool:
            footers = list(pool.map(self._footer, range(len(self.files))))
        blocks = []
        for index, (file, footer) in enumerate(zip(self.files, footers, strict=True)):
            if footer is None:  # reading it will say what is wrong
                blocks.append(Block(index, 0, sys.maxsize, max(1, file.size)))
                continue
            self._footers[index] = footer
            for group in range(footer.num_row_groups):
                if rows := footer.row_group(group).num_rows:
                    blocks.append(Block(index, group, group + 1, 1 + file.size * rows // footer.num_rows))
        return blocks

    def stretches(self, block: Block) -> list[tuple[int, int]]:
        if (footer := self._footers.get(block.file)) is None:  # so that comes first
            return [(max(0, (size := self.files[block.file].size) - CHUNK_BYTES), size)]
        group, found = footer.row_group(block.start), []
        for column in map(group.column, range(group.num_columns)):
            if self.columns is None or f"{column.path_in_schema}.".startswith(
                tuple(f"{name}." for name in self.columns)
            ):
                start = column.dictionary_page_offset or column.data_page_offset
                found.append((start, min(self.files[block.file].size, start + column.total_compressed_size)))
        return found

    def _footer(self, index: int) -> "pq.FileMetaData | None":
        try:
            with _decoding():
                return self._open(index).metadata
        except Damaged:
            return None

    def _open(self, index: int) -> "pq.ParquetFile":
        import pyarrow.parquet as pq

        file, footer = self.files[index], self._footers.get(index)
        # With a buffer, it reads page by page and not a whole row group at once.
        opened = pq.ParquetFile(RawFile(file), metadata=footer, buffer_size=CHUNK_BYTES, pre_buffer=False)
        names = opened.schema_arrow.names
        if absent := [name for name in self.columns or () if name not in names]:
            raise UserError(f"{file.path} has no column {absent[0]!r}. Choose from {', '.join(names)}.")
        return opened

    def chunks(self, block: Block, place: Place | None) -> Iterator[Chunk]:
        with _decoding():
            opened = self._open(block.file)
            groups = list(map(opened.metadata.row_group, range(min(block.stop, opened.num_row_groups))))
            firsts = list(accumulate([group.num_rows for group in groups], initial=0))
            start = place[0] if place else firsts[block.start]
            for index, group in list(enumerate(groups))[block.start :]:
                if (row := firsts[index]) + group.num_rows <= start or not group.num_rows:
                    continue
                row_bytes = group.total_byte_size // group.num_rows
                if row_bytes > self.max_record_bytes and self.columns is None:
                    raise self._too_large(block, row, row)
                count = max(1, CHUNK_BYTES // (row_bytes + _RECORD_BYTES * group.num_columns))
                for batch in opened.iter_batches(count, [index], self.columns, use_threads=False):
                    rows, row = range(row, row + len(batch)), row + len(batch)
                    if row <= start:
                        continue
                    if batch.nbytes > self.max_record_bytes:
                        for number in rows:
                            if batch.slice(number - rows.start, 1).nbytes > self.max_record_bytes:
                                raise self._too_large(block, number, number)
                    size = batch.nbytes + _RECORD_BYTES * len(batch) * batch.num_columns
                    yield Chunk(_rows_of(batch), rows, rows, size, (row, row) if row < firsts[-1] else None)

    def decode(self, record: Any) -> dict[str, Any] | None:
        return record if isinstance(record, dict) else record.to_pylist()[0]

    def where(self, block: Block, offset: int, number: int) -> str:
        return f"{self.files[block.file].path}, row {number + 1}"


def _rows_of(batch: "RecordBatch") -> list[Any]:
    try:
        return batch.to_pylist()
    except (ValueError, OverflowError):  # such as text that is no UTF-8. `decode` will find the row
        return [batch.slice(row, 1) for row in range(len(batch))]


@contextmanager
def _decoding() -> Iterator[None]:
    import pyarrow as pa

    try:
        yield
    except (pa.ArrowInvalid, OSError) as error:  # a failed read is a `RunError`
        raise Damaged(str(error)) from error


FORMATS = {"lines": Lines, "passages": Passages, "jsonl": JsonLines, "parquet": Parquet, "tar": Tar}
_BY_SUFFIX = {
    **dict.fromkeys(("txt", "text"), "lines"),
    **dict.fromkeys(("jsonl", "ndjson", "json"), "jsonl"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("tar", "tgz", "tbz2", "txz"), "tar"),
}


def format_of(path: str) -> str | None:
    """By the end of its name."""
    return _BY_SUFFIX.get(_suffix_of(path))


def _suffix_of(path: str) -> str:
    return re.sub(r"\.(gz|zstd?|bz2|xz)$", "", path.partition("?")[0].lower()).rpartition(".")[2]
