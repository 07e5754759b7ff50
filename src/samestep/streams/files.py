"""A stream's files, on a disk or wherever fsspec reaches. Reads are retried, and a changed file is noticed."""

import glob
import io
import logging
import os
import posixpath
import random
import re
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, partial
from typing import Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from samestep.errors import RunError, UserError
from samestep.streams.compression import COMPRESSIONS, ERRORS, decompressed
from samestep.streams.ranges import Stretch, Stretches
from samestep.system import clients
from samestep.system.credentials import unsigned
from samestep.system.files import is_of_a_run

log = logging.getLogger(__name__)

T = TypeVar("T")
RETRY_AFTER = (0.5, 1, 2, 4, 8)  # seconds
_STAMPS = ("ETag", "etag", "md5Hash", "mtime", "LastModified")  # what stored runs know of a file
# The file systems' words for a version, the best first. An ETag may also change with a file's labels.
_TAGS = ("md5Hash", "crc32c", "blob_id", "xet_hash", "ETag", "etag")
_TIMES = ("mtime", "LastModified", "last_modified", "Last-Modified")
_LISTING_BYTES = 2**28  # as a million names have
_MOST_NUMBERED = 1_000_000
_DISK = LocalFileSystem().to_json()


class Damaged(Exception):
    """The rest of a file cannot be decoded."""


@dataclass(eq=False)
class File:
    path: str
    size: int
    stamp: dict[str, str]
    version: dict[str, str]  # its tags and times, in a form that is the same in a listing and for one file
    system: str  # its fsspec file system, as JSON, since a connection does not survive a fork
    expected: list[Stretch] = field(default_factory=list, init=False)  # what is about to be read of it
    _next_check: float = field(default=0, init=False)

    @cached_property
    def compression(self) -> str | None:
        return COMPRESSIONS.get(posixpath.splitext(self.path.partition("?")[0])[1].lower())

    @property
    def client(self) -> clients.Client:
        return clients.client_of(self.system)

    @property
    def is_local(self) -> bool:
        return self.client.is_local

    @property
    def tag(self) -> str | None:
        """A word that changes with its bytes, if the server has one."""
        kept = self.stamp.get("ETag") or self.stamp.get("etag") or self.stamp.get("md5Hash")
        return kept or next((self.version[key] for key in _TAGS if key in self.version), None)

    @property
    def unsigned_path(self) -> str:
        return unsigned(self.path)

    def open(self, buffer_size: int) -> io.BufferedReader:
        """Its bytes, decompressed. Then it can seek forward, and only a little back."""
        return io.BufferedReader(_Decompressed(self) if self.compression else RawFile(self), buffer_size)

    def read(self, start: int, stop: int) -> bytes:
        state = random.getstate()
        try:
            return _retried(partial(self.read_once, start, stop), self.path)
        finally:
            if self.client.may_draw:  # and a `map` may draw next
                random.setstate(state)

    def fill(self, buffer: memoryview, start: int) -> None:
        """From a disk it reads directly, at a tenth of fsspec's cost. `read` deals with whatever goes wrong."""
        if self.system == _DISK:
            with suppress(OSError), io.FileIO(self.path) as opened:
                opened.seek(start)
                count, now = opened.readinto(buffer), os.fstat(opened.fileno())
                if (count, now.st_size, str(now.st_mtime_ns)) == (
                    len(buffer),
                    self.size,
                    self.stamp["mtime"],
                ):
                    return
        buffer[:] = self.read(start, start + len(buffer))

    def read_once(self, start: int, stop: int) -> bytes:
        request = partial(clients.read_with_tag, path=self.path, start=start, stop=stop)
        data, tag = self.client.ask(request, stop - start)
        is_unchanged = _plain(tag) == self.version.get("ETag") if tag else time.monotonic() < self._next_check
        if len(data) != stop - start or not is_unchanged:
            self._require_unchanged()
        if len(data) > stop - start:
            raise UserError(f"The server of {self.path} does not send parts of a file. Copy the files first.")
        if len(data) < stop - start:
            raise OSError(f"got {len(data)} of {stop - start} bytes")
        return data

    def _require_unchanged(self) -> None:
        def look(system: fsspec.AbstractFileSystem) -> File:
            system.invalidate_cache(self.path)
            return _file(system, self.system, self.path)

        now = self.client.ask(look)
        best = next((key for key in self.version if key in now.version), "")
        if now.size != self.size or now.version.get(best) != self.version.get(best):
            raise UserError(
                f"{self.path} has changed while the run was reading it (from {self.size} to {now.size} bytes). "
                "Restore it and run the same command again. With other files, it is a new run."
            )
        if not (self.client.is_local or self.client.is_object_store):
            self._next_check = time.monotonic() + 10  # a hub lists a folder for it, and rations that


def find(patterns: Sequence[str], options: dict[str, object], is_data: Callable[[str], bool]) -> list[File]:
    """The files of each path, glob or URL, in the order of their names. Of a folder, those that `is_data`."""
    found: dict[str, File] = {}
    with ThreadPoolExecutor(16) as pool:
        urls = [url for pattern in patterns for url in _numbered(pattern)]
        for files in pool.map(lambda url: _retried(lambda: _find(url, options, is_data), url), urls):
            found |= {file.path: file for file in files}
    if empty := [file.path for file in found.values() if not file.size]:
        log.warning(f"Of a stream's {len(found)} files, {len(empty)} hold 0 bytes, such as {empty[0]}.")
    return list(found.values())


def on_disk(paths: Sequence[str]) -> list[File]:
    return [_file(LocalFileSystem(), _DISK, os.path.abspath(path)) for path in paths]


def _numbered(pattern: str) -> Iterator[str]:
    """WebDataset's notation: `a-{08..10}.tar` is a-08.tar, a-09.tar and a-10.tar."""
    if not (match := re.search(r"{(\d+)\.\.(\d+)}", pattern)):
        yield pattern
        return
    numbers = range(int(match[1]), int(match[2]) + 1)
    if not 0 < numbers.stop - numbers.start <= _MOST_NUMBERED:
        raise UserError(f"{pattern} must count upwards, through {_MOST_NUMBERED:,} files at most.")
    for number in numbers:
        yield from _numbered(f"{pattern[: match.start()]}{number:0{len(match[1])}}{pattern[match.end() :]}")


def _find(url: str, options: dict[str, object], is_data: Callable[[str], bool]) -> list[File]:
    try:
        system, path = fsspec.core.url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        raise UserError(f"Cannot open {url}: {error}") from error
    if options and type(system) is LocalFileSystem:
        raise UserError(
            f"{min(options)}= is no argument of Stream, and means nothing for a file on this machine."
        )
    described = system.to_json()
    matches = partial(_matches, described=described, url=url, path=path, is_data=is_data)
    return clients.client_of(described).ask(matches, _LISTING_BYTES)


def _matches(
    system: fsspec.AbstractFileSystem, described: str, url: str, path: str, is_data: Callable[[str], bool]
) -> list[File]:
    about: dict[str, Any] = {}
    with suppress(Exception):  # as in `exists`. If it is an outage, the listing will tell
        about = system.info(path)
    is_literal = not glob.has_magic(path) or bool(about)
    listed = {path: about}
    if not (os.path.isfile(path) if _is_local(system) else about.get("type") == "file"):
        root = path if is_literal else posixpath.dirname(re.split(r"[*?[]", path)[0])
        listed, left_out = {}, []
        for name, info in (system.find if is_literal else system.glob)(path, detail=True).items():
            is_file = os.path.isfile(name) if _is_local(system) else info["type"] == "file"
            if "/." in name.removeprefix(root.rstrip("/")):  # such as .DS_Store and a Mac's ._copies
                continue
            if _is_local(system) and is_of_a_run(name, within=root.rstrip("/") or "/"):
                continue
            if is_file and (not is_literal or is_data(name)):
                listed[name] = info
            elif info.get("islink") or (is_file and info["size"]):  # an empty one is a mark, such as _SUCCESS
                left_out.append(name)
        if listed and left_out:
            log.warning(
                f"Of what is at {url}, {len(left_out)} entries are left out, such as {min(left_out)}. They are of no "
                "known format, or are links to a folder or to nothing."
            )
    if not listed:
        raise UserError(
            f"There is no data file at {url}. Name a file, a folder or a pattern such as 'data/*.jsonl'."
        )
    return [_file(system, described, name, listed[name]) for name in sorted(listed)]


def _file(
    system: fsspec.AbstractFileSystem, described: str, path: str, info: dict[str, Any] | None = None
) -> File:
    if _is_local(system):
        status = os.stat(path)  # of a link's target
        stamp = {"mtime": str(status.st_mtime_ns)}
        return File(path, status.st_size, stamp, stamp, described)
    info = info if info and info.get("size") is not None else system.info(path)
    if info.get("size") is None:
        raise UserError(f"The server of {path} does not tell its size. Copy the files first.")
    stamp = {key: str(info[key]) for key in _STAMPS if key in info}
    version = {key: _plain(info[key]) for key in (*_TAGS, *_TIMES) if info.get(key)}
    return File(path, info["size"], stamp, version, described)


def _plain(tag_or_time: object) -> str:
    """A listing may have milliseconds and no quotes, where the answer about one file has seconds and quotes."""
    if isinstance(tag_or_time, datetime):
        return str(int(tag_or_time.timestamp()))
    return str(tag_or_time).removeprefix("W/").strip('"')


def _is_local(system: fsspec.AbstractFileSystem) -> bool:
    return bool(getattr(system, "local_file", False))


def _retried(work: Callable[[], T], name: str) -> T:
    waits = list(RETRY_AFTER)
    while True:
        try:
            return work()
        except (RunError, MemoryError):
            raise
        except Exception as error:  # each file system has errors of its own
            problem = f"Cannot read {name}: {type(error).__name__}: {error}"
            if clients.is_refusal(error) or not waits:
                raise RunError(f"{problem}\nOnce it can be read again, run the same command.") from error
            log.warning(f"{problem}. Trying again in {waits[0]} s.")
        time.sleep(waits.pop(0))


class RawFile(io.RawIOBase):
    """A file's bytes as they are stored."""

    def __init__(self, file: File) -> None:
        self.file, self.position = file, 0
        self._source = file if file.is_local else Stretches(file, file.expected)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.file.size)[whence]
        return self.position

    def readinto(self, buffer: Any) -> int:
        if count := max(0, min(len(buffer), self.file.size - self.position)):
            self._source.fill(memoryview(buffer)[:count], self.position)
        self.position += count
        return count


class _Decompressed(RawFile):
    KEPT = 3 * 512  # bytes, so that a tar's unusual header can be read again

    def __init__(self, file: File) -> None:
        super().__init__(file)
        stored: io.BufferedReader = io.BufferedReader(RawFile(file), 2**20)
        self.steps = filter(None, decompressed(stored, file.compression, file.path))
        self.data, self.start = b"", 0  # the latest step, and the end of the one before

    def readinto(self, buffer: Any) -> int:
        assert self.position >= self.start
        while self.position >= self.start + len(self.data):
            try:
                step, kept = next(self.steps, b""), self.data[-self.KEPT :]
            except ERRORS as error:  # a failed read is a `RunError`
                raise Damaged(str(error)) from error
            if not step:
                return 0
            self.start, self.data = self.start + len(self.data) - len(kept), kept + step
        data = memoryview(self.data)[self.position - self.start :][: len(buffer)]
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)
