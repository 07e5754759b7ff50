"""`Stream`: records from files, read in place, with shuffling, `map`, `filter` and packing."""

import copy
import os
import posixpath
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, TypeGuard

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from samestep.errors import UserError
from samestep.streams.blocks import Block, hold_out, hold_out_a_stretch, share
from samestep.streams.files import Damaged, find
from samestep.streams.formats import FORMATS, format_of
from samestep.streams.lanes import Lane, Read
from samestep.streams.records import Entry, Records, SlicedRecords, pack, unpack
from samestep.system import earlier_defaults, failures
from samestep.system.devices.seeding import generator, reseed
from samestep.system.types import Count, checked

FEWEST_JUDGED = 200  # a lane that has read fewer records may skip as many as if it had read these
FEWEST_RESTS, MOST_RESTS = 32, 512  # of records, from which a shuffled stream packs in turn

Path = str | os.PathLike[str]


class Stream(IterableDataset[Any]):
    """The records of text, JSONL, Parquet or WebDataset tar files, each a dict. See docs/data.md.

    `files` is a file, a folder, a glob or an fsspec URL, or a list of them. It may have a range, as in
    `shard-{000..127}.tar`. `columns` keeps only those keys. Further arguments go to fsspec. Each method returns a new
    stream.

    >>> _ = open("words.txt", "w").write("one\\ntwo\\nthree\\n")
    >>> words = samestep.Stream("words.txt").map(lambda record: record["text"])
    >>> list(words.filter(lambda word: word != "two"))
    ['one', 'three']
    >>> [tokens.tolist() for tokens in words.map(lambda word: range(len(word))).pack(6)]
    [[0, 1, 2, 0, 1, 2], [0, 1, 2, 3, 4, -100]]
    """

    is_machinery = True

    def __init__(
        self,
        files: Path | Sequence[Path],
        format: str | None = None,
        columns: Sequence[str] | None = None,
        max_record_bytes: int = 2**26,
        passage_bytes: int = 2**13,
        **storage_options: object,
    ) -> None:
        patterns = [os.fspath(each) for each in ([files] if isinstance(files, str | os.PathLike) else files)]
        found = find(patterns, storage_options, is_data=lambda path: bool(format or format_of(path)))
        self.format = format or _common_format([file.path for file in found])
        if self.format not in FORMATS:
            raise UserError(f"format={format!r} is unknown. Choose from {', '.join(FORMATS)}.")
        columns = [columns] if isinstance(columns, str) else columns and list(columns)
        limits = (
            checked("max_record_bytes", Count, max_record_bytes),
            checked("passage_bytes", Count, passage_bytes),
        )
        self.reader = FORMATS[self.format](found, columns, *limits)
        self.blocks = self.reader.blocks()
        self.as_earlier = earlier_defaults.apply()  # see `Lane`
        self.earlier_blocks: list[Block] | None = None
        paths = ["/" + (file.path if earlier_defaults.apply() else file.unsigned_path) for file in found]
        folder = posixpath.commonpath([posixpath.dirname(path) for path in paths])
        self.names = [posixpath.relpath(path, folder) for path in paths]
        self.window_bytes, self.epoch = 0, 0
        self.functions: list[Callable[[Any], object]] = []
        self.filters: set[int] = set()  # those of the functions that filter
        # After how many of the functions, the length and the padding.
        self.packing: tuple[int, int, int] | None = None

    def shuffle(self, window_bytes: int = 2**25) -> "Stream":
        """In each epoch, the blocks of all files get a new order, and so do the records within each window."""
        if self.packing:
            raise UserError("Stream.shuffle() shuffles records, not sequences. Call it before pack().")
        return self._with(window_bytes=checked("window_bytes", Count, window_bytes))

    def map(self, function: Callable[[Any], object]) -> "Stream":
        """Each record becomes `function(record)`. That may use the global generators, and should keep no state."""
        return self._with(functions=[*self.functions, function])

    def filter(self, keeps: Callable[[Any], object]) -> "Stream":
        """Only the records for which `keeps(record)` is true. The same holds for it as for `map`."""
        return self._with(functions=[*self.functions, keeps], filters=self.filters | {len(self.functions)})

    def pack(self, length: int, padding: int = -100) -> "Stream":
        """Join records that are sequences of tokens, and cut them into arrays of `length`.

        The last of each lane is filled up with `padding`, which by default torch's cross entropy ignores.
        """
        if self.packing:
            raise UserError("This stream is packed already.")
        return self._with(packing=(len(self.functions), checked("length", Count, length), padding))

    def split(self, held_out: float) -> tuple["Stream", "Stream"]:
        """Two streams with no record in common. The second has about this share of them, always the same.

        Records come from all over the files. Of passages, which are running text, it is one unbroken stretch.
        """
        if not (isinstance(held_out, float) and 0 < held_out < 1):
            raise UserError(f"The held-out share is {held_out!r}, and must be between 0 and 1.")
        earlier = self.as_split_earlier().blocks
        earlier_parts = hold_out(_shuffled(earlier, "split"), held_out, fewest_blocks=0)
        if earlier_defaults.apply():
            parts = earlier_parts
        elif self.format == "passages":
            order = generator("split").permutation(len(self.names))
            blocks = sorted(self.blocks, key=lambda block: (order[block.file], block.start))
            parts = hold_out_a_stretch(blocks, held_out, self._bytes_of_text)
        else:
            parts = hold_out(_shuffled(self.blocks, "split"), held_out)
        first, second = (
            self._with(blocks=own, earlier_blocks=old) for own, old in zip(parts, earlier_parts, strict=True)
        )
        return first, second

    def _bytes_of_text(self, block: Block) -> int:
        file = self.reader.files[block.file]
        if not file.compression:
            return block.size
        most = 2**26  # beyond which text is taken to shrink to a third
        with file.open(buffer_size=2**20) as text, suppress(Damaged):
            if (length := len(text.read(most))) < most:
                return length * block.size // file.size
        return 3 * block.size

    def as_split_earlier(self) -> "Stream":
        """With the records that `split` gave it under `earlier_defaults`. A script's stored run goes on with those."""
        return self._with(blocks=self.earlier_blocks or self.blocks)

    @property
    def paths(self) -> list[str]:
        return [file.path for file in self.reader.files]

    @property
    def bytes(self) -> int:
        """Of its files, as they are stored."""
        return sum(file.size for file in self.reader.files)

    @property
    def fingerprint(self) -> str:
        """Of the files' names and sizes, for `Data.fingerprint`. It stays the same if their folder moves."""
        sizes = [file.size for file in self.reader.files]
        checksum = zlib.crc32(repr([self.names, sizes, self.blocks]).encode())
        return f"{len(sizes)} file{'s' if len(sizes) > 1 else ''} of {self.bytes} bytes ({checksum:08x})"

    def set_epoch(self, epoch: int) -> None:
        """For a loop of your own. A run needs no such call."""
        self.epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        """For a loop of your own. The workers of a torch DataLoader each take a lane."""
        worker = get_worker_info()
        number, count = (worker.id, worker.num_workers) if worker else (0, 1)
        outer = getattr(worker, "lane", Lane(turn=self.epoch))  # in a run, within another data set
        lane = Lane(number, (max(outer.sizes),) * count, outer.seed, outer.turn, as_earlier=outer.as_earlier)
        samples = _Samples(self, lane, {}, reseeds=False)
        yield from samples
        if samples.fatal:
            raise UserError("Cannot load {}: {}".format(*samples.fatal))

    def read(self, lane: Lane, cursor: dict[str, Any] | None = None) -> Iterator[Read]:
        """A lane's batches, from its start or from a cursor. The last is empty."""
        # A packed batch may begin within a record, so there each record has a seed of its own.
        samples = _Samples(self, lane, cursor or {}, reseeds=bool(self.packing))
        iterator = iter(samples)
        while True:
            start = samples.cursor()
            if self.functions and not self.packing:
                reseed(lane.seed, lane.turn, "lane", lane.number, start["count"])
            read = Read(start, list(islice(iterator, lane.size)))
            read.origins, read.skipped, read.fatal = samples.origins, samples.skipped, samples.fatal
            samples.origins, samples.skipped = [], []
            read.checksum = zlib.crc32(repr(read.origins).encode())
            yield read
            if not read.samples:
                return

    def _with(self, **changes: object) -> "Stream":
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed


def is_plain_stream(dataset: object) -> TypeGuard[Stream]:
    """A subclass with an `__iter__` of its own is read as any other `IterableDataset`."""
    return isinstance(dataset, Stream) and type(dataset).__iter__ is Stream.__iter__


def _common_format(paths: list[str]) -> str:
    by_format = {format_of(path): path for path in paths}
    if None in by_format:
        raise UserError(
            f"The name of {by_format[None]} tells no format. Set format= to one of {', '.join(FORMATS)}."
        )
    if len(by_format) != 1:
        raise UserError(
            f"A stream needs files of one format, and got {' and '.join(by_format.values()) or 'none'}. Name them "
            "with a pattern such as 'data/*.jsonl'."
        )
    return str(next(iter(by_format)))


def _shuffled(blocks: list[Block], *key: int | str) -> list[Block]:
    return [blocks[index] for index in generator(*key).permutation(len(blocks)).tolist()]


_LEFT_OUT = object()


class _Samples:
    """One lane's records, on their way through the stream's functions."""

    def __init__(self, stream: Stream, lane: Lane, cursor: dict[str, Any], reseeds: bool) -> None:
        self.stream, self.lane, self.reseeds = stream, lane, reseeds
        key, edges = (lane.seed, lane.turn), np.cumsum([0, *lane.sizes]) / sum(lane.sizes)
        blocks = _shuffled(stream.blocks, *key, "blocks") if stream.window_bytes else stream.blocks
        slack = min(lane.sizes) / sum(lane.sizes) / 20
        own = share(blocks, edges[lane.number], edges[lane.number + 1], slack)
        at = cursor.get("window"), cursor.get("place", 0)
        as_earlier = lane.as_earlier or stream.as_earlier
        reader = stream.reader.but(follows_links=False) if as_earlier else stream.reader
        self.mixes = bool(stream.window_bytes) and not as_earlier
        fits_a_window = sum(block.size for block in stream.blocks) <= stream.window_bytes / 8
        kind = SlicedRecords if self.mixes and reader.can_be_sliced() and not fits_a_window else Records
        self.records = kind(reader, own, stream.window_bytes, (*key, lane.number), *at)
        if isinstance(self.records, SlicedRecords):
            self.records.slice_for(max(lane.sizes), stream.blocks)
        self.offset = cursor.get("offset", 0)  # the tokens of the current record that are packed already
        self.is_used_up = False  # whether the current record is
        self.count, self.bad = cursor.get("count", 0), cursor.get("bad", 0)  # of the records before it
        self.origins: list[tuple[str, int]] = []
        self.skipped: list[tuple[str, str]] = []
        self.fatal: tuple[str, str] | None = None
        # Records that are partly packed, each with its tokens and how many of them are.
        self.rests = deque(self._read_again(cursor.get("rests", b"")))

    def _read_again(self, packed: bytes) -> Iterator[tuple[Entry, np.ndarray, int]]:
        rows, stream = unpack(packed, 5), self.stream
        entries = self.records.again([((row[0], row[1], row[2]), row[3]) for row in rows])
        for entry, row in zip(entries, rows, strict=True):
            assert stream.packing
            value = self._apply(range(stream.packing[0]), stream.reader.decode(entry[3]), entry[0], entry[1])
            yield entry, _tokens(value), row[4]

    def cursor(self) -> dict[str, Any]:
        return {
            "window": self.records.window,
            "place": self.records.place + self.is_used_up,
            "offset": 0 if self.is_used_up else self.offset,
            "count": self.count + self.is_used_up,
            "bad": self.bad,
            "rests": pack([(*entry[4], entry[1], done) for entry, _, done in self.rests]),
        }

    def __iter__(self) -> Iterator[object]:
        names, packing = self.stream.names, self.stream.packing
        packed = self._packed_in_turn if self.mixes else self._packed
        for entry, sample in packed(*packing) if packing else self._mapped(len(self.stream.functions)):
            self.origins.append((names[entry[0]], entry[1]))
            yield sample

    def _mapped(self, functions: int) -> Iterator[tuple[Entry, Any]]:
        decode, packs = self.stream.reader.decode, self.stream.packing
        for entry in self.records:
            self.is_used_up = True
            try:
                if type(entry[3]) is Damaged:
                    raise entry[3]
                value = _LEFT_OUT if (record := decode(entry[3])) is None else record
                if functions and value is not _LEFT_OUT:
                    value = self._apply(range(functions), value, entry[0], entry[1])
                if packs and value is not _LEFT_OUT:
                    value = _tokens(value)
            except Exception as error:
                if not self._may_skip(entry, error):
                    return
                value = _LEFT_OUT
            if value is not _LEFT_OUT:
                yield entry, value
            self.count, self.offset, self.is_used_up = self.count + 1, 0, False

    def _apply(self, numbers: range, value: object, *key: int) -> object:
        if self.reseeds and numbers:
            reseed(self.lane.seed, self.lane.turn, *key)
        for number in numbers:
            result = self.stream.functions[number](value)
            if number not in self.stream.filters:
                value = result
            elif not result:
                return _LEFT_OUT
        return value

    def _packed(self, functions: int, length: int, padding: int) -> Iterator[tuple[Entry, object]]:
        """Between two sequences, all that it holds is the rest of one record."""
        sequence, filled = np.full(length, padding, np.int64), 0
        for entry, tokens in self._mapped(functions):
            while self.offset < len(tokens):
                if filled == 0:
                    first, first_offset = entry, self.offset
                part = tokens[self.offset : self.offset + length - filled]
                sequence[filled : filled + len(part)] = part
                filled, self.offset = filled + len(part), self.offset + len(part)
                if filled == length:
                    self.is_used_up = self.offset == len(tokens)
                    yield from self._finished(functions, sequence, first, first_offset)
                    sequence, filled = np.full(length, padding, np.int64), 0
        if filled and not self.fatal:
            yield from self._finished(functions, sequence, first, first_offset)

    def _packed_in_turn(self, functions: int, length: int, padding: int) -> Iterator[tuple[Entry, object]]:
        """The rest of a record waits behind those of others, so a long one is spread over many batches."""
        records, rests = self._mapped(functions), self.rests
        most = min(MOST_RESTS, max(FEWEST_RESTS, 4 * self.lane.size))
        held = sum(tokens.nbytes for _, tokens, _ in rests)
        while True:
            sequence, filled = np.full(length, padding, np.int64), 0
            while filled < length:
                has_room = len(rests) < most and held < self.stream.window_bytes
                if new := next(records, None) if filled or has_room else None:
                    (entry, tokens), done = new, 0
                elif rests and not self.fatal:
                    entry, tokens, done = rests.popleft()
                    held -= tokens.nbytes
                else:
                    break
                if filled == 0:
                    first, first_offset = entry, done
                part = tokens[done : done + length - filled]
                sequence[filled : filled + len(part)] = part
                filled += len(part)
                if done + len(part) < len(tokens):
                    rests.append((entry, tokens, done + len(part)))
                    held += tokens.nbytes
            if self.fatal or not filled:
                return
            yield from self._finished(functions, sequence, first, first_offset)

    def _finished(
        self, functions: int, sequence: np.ndarray, first: Entry, offset: int
    ) -> Iterator[tuple[Entry, object]]:
        later = range(functions, len(self.stream.functions))
        if (value := self._apply(later, sequence, first[0], first[1], offset)) is not _LEFT_OUT:
            yield first, value

    def _may_skip(self, entry: Entry, error: Exception) -> bool:
        if isinstance(error, MemoryError | RuntimeError) and failures.explanation(error):
            raise error  # a want of memory says nothing of the record
        _, offset, number, record, source = entry
        block = self.records.blocks[source[0]]
        problem, most = f"{type(error).__name__}: {error}", self.lane.max_bad_share
        if isinstance(error, Damaged):
            problem = f"the file is damaged or cut short within a megabyte from here ({error})"
        elif isinstance(error, UnicodeDecodeError) and error.object == record:
            number, problem = number + record.count(b"\n", 0, error.start), "it is not UTF-8"
        self.bad, where = self.bad + 1, self.stream.reader.where(block, offset, number)
        if most is not None and self.bad <= most * max(self.count + 1, FEWEST_JUDGED):
            self.skipped.append((where, problem))
            return True
        if most is not None:
            counts = f"{self.bad} of a lane's {self.count + 1} records"
            problem += f"\n{counts} are bad, more than loader.max_bad_share={most}."
        self.fatal = where, problem
        return False


def _tokens(value: object) -> np.ndarray:
    tokens = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else np.asarray(value)
    if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
        raise TypeError(
            f"pack() needs a sequence of integers, and got a {type(value).__name__}. Map it to one"
        )
    return tokens
