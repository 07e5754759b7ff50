"""Files by their content, wherever they lie. However large they are, only so much of them is read."""

import hashlib
import os
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from samestep.streams.files import File
from samestep.system import leases
from samestep.system.files import write_text

PIECES, PIECE_BYTES = 16, 2**12
MOST_BYTES, MOST_FILES = 2**29, 256  # beyond those bytes, only parts of so many files are read
_QUICK_BYTES = 2**24  # which are read sooner than they are looked up


def pieces(files: Sequence[File]) -> list[str]:
    """Digests of a few evenly spaced pieces, the same on a disk and in a bucket."""
    ends = [0, *accumulate(file.size for file in files)]

    def piece(number: int) -> str:
        start, stop = (ends[-1] * each // PIECES for each in (number, number + 1))
        if start == stop:
            return ""
        index = bisect_right(ends, start) - 1
        stop = min(stop, start + PIECE_BYTES, ends[index + 1])
        return _digest([files[index].read(start - ends[index], stop - ends[index])])

    with ThreadPoolExecutor(PIECES) as pool:  # the first alone, as a server may answer each with a whole file
        return [piece(0), *pool.map(piece, range(1, PIECES))]


def of_files(name: str, files: Sequence[File], cache: Path) -> dict[str, str]:
    """Digests whose names begin with `name`. Two that have the same name can be compared."""
    found = {name: _digest([repr([[file.size for file in files], pieces(files)]).encode()])}
    if all(file.is_local for file in files):
        return found | {f"{name} (bytes)": _remembered(files, cache)}
    # A copy in another bucket may have other tags, so their name holds the place.
    tags = [file.tag for file in files]
    place = _digest(file.unsigned_path.encode() for file in files)
    return found | ({f"{name} (tags at {place})": _digest([repr(tags).encode()])} if all(tags) else {})


def _remembered(files: Sequence[File], cache: Path) -> str:
    """For as long as their sizes and times stay. The time of change also moves when a copy keeps the other two."""
    if len(files) <= MOST_FILES and sum(file.size for file in files) <= _QUICK_BYTES:
        return _of_bytes(files)
    stamps = (repr([file.path, file.size, file.stamp, os.stat(file.path).st_ctime_ns]) for file in files)
    memo = cache / "digests" / _digest(map(os.fsencode, stamps))
    with suppress(OSError, ValueError):
        return f"{int(memo.read_text(), 16):016x}"
    digest = _of_bytes(files)
    with suppress(OSError):
        memo.parent.mkdir(parents=True, exist_ok=True)
        with leases.turn(memo):
            write_text(memo, digest)
    return digest


def _of_bytes(files: Sequence[File]) -> str:
    most = MOST_BYTES  # of one file
    if sum(file.size for file in files) > MOST_BYTES:
        first = MOST_FILES // 4  # a folder's top comes first, where its labels are likely to be
        files = [*files[:first], *files[first :: 1 + len(files) // (MOST_FILES - first)]]
        most //= len(files)

    def of_file(file: File) -> bytes:
        with open(file.path, "rb") as opened:
            if file.size <= most:
                return hashlib.file_digest(opened, "sha256").digest()
            length = most // PIECES
            starts = [(file.size - length) * number // (PIECES - 1) for number in range(PIECES)]
            return _digest(os.pread(opened.fileno(), length, start) for start in starts).encode()

    with ThreadPoolExecutor(8) as pool:
        return _digest(pool.map(of_file, files))


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:16]
