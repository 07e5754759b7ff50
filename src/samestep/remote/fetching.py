"""From a bucket to the local paths that stand for it."""

import logging
import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from samestep.remote import lease, manifest
from samestep.remote.bucket import AT_ONCE, Bucket, Refused
from samestep.remote.manifest import MARK, PARTS, SUSPECTS, Manifest
from samestep.system import checksums, leases
from samestep.system.checksums import Entry
from samestep.system.files import HASHED_NAME, atomic_write, write_text
from samestep.system.urls import root, shown, url_of

log = logging.getLogger(__name__)

Key = TypeVar("Key")

_FOR_FINDING = ("run.json", "result.json", "config.yaml", "provenance/commands.txt")


def fetch(path: Path) -> None:
    """From the run that the file belongs to, or else as an object of its own."""
    if not url_of(path):
        return
    folders = [folder for folder in path.parents[:3] if url_of(folder)]
    # A run that is live on this machine has the newest files.
    is_live = any((folder / MARK).exists() and leases.is_held(folder) for folder in folders)
    if is_live and path.exists():
        return
    if not is_live:
        for bucket in map(Bucket, folders):
            name = path.relative_to(bucket.folder).as_posix()
            with suppress(Refused):  # the credentials may be good only further down
                if _fetch_from_run(bucket, name):
                    return
    if not (folders and _fetch_object(Bucket(path.parent), path)) and path.is_file():
        path.unlink()


def _fetch_from_run(bucket: Bucket, name: str) -> bool:
    for _ in range(3):  # a live run may remove a checkpoint while it is being read
        found, path = manifest.newest(bucket), bucket.folder / name
        if found and is_current(bucket.folder, found) and path.exists():
            return True
        if not found or name not in found.files:
            return False
        if download(bucket, found.files[name], path):
            return True
    return False


def _fetch_object(bucket: Bucket, path: Path) -> bool:
    try:
        version, size = bucket.version(path.name)
    except FileNotFoundError:
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    receipt, starts = path.with_name(f".{path.name}.version"), range(0, size, checksums.PART)
    with leases.turn(receipt):
        if not (path.is_file() and receipt.is_file() and receipt.read_text() == version):
            with atomic_write(path) as file:
                file.writelines(
                    _in_order(lambda start: bucket.get(path.name, start, start + checksums.PART), starts)
                )
            write_text(receipt, version)
    return True


def fetch_shard(path: Path, entry: Entry) -> bool:
    """Whether it could be had. It lies in <run>/checkpoints/<its folder>/, or for a script in <run>/<its folder>/."""
    for run in filter(url_of, (path.parents[2], path.parents[1])):
        with suppress(Refused):  # the credentials may be good only further down
            if download(Bucket(run), entry, path):
                return True
    return _fetch_object(Bucket(path.parent), path) and checksums.matches(path, entry)


def download(bucket: Bucket, entry: Entry, path: Path) -> bool:
    """One file of a run. False if a part of it is missing or damaged."""

    def part(name: str) -> bytes:
        for _ in range(3):
            if checksums.checksum(data := bucket.get(f"{PARTS}/{name}")) == name:
                return data
        (bucket.folder / SUSPECTS).mkdir(parents=True, exist_ok=True)
        (bucket.folder / SUSPECTS / name).touch()  # so that an upload of the same bytes replaces it
        raise FileNotFoundError(name)

    path.parent.mkdir(parents=True, exist_ok=True)
    turn = leases.turn(path.with_name(f".{path.name}"))  # several ranks may want it
    with suppress(FileNotFoundError), turn:
        if not checksums.matches(path, entry):
            with atomic_write(path) as file:
                file.writelines(_in_order(part, entry["parts"]))
        return True
    return False


def _in_order(get: Callable[[Key], bytes], keys: Iterable[Key]) -> Iterator[bytes]:
    """A few at once. `map` would fetch them all, however slow the disk is."""
    waiting: deque[Future[bytes]] = deque()
    with ThreadPoolExecutor(AT_ONCE) as pool:
        for key in keys:
            waiting.append(pool.submit(get, key))
            if len(waiting) == AT_ONCE:
                yield waiting.popleft().result()
        yield from (each.result() for each in waiting)


def is_current(folder: Path, found: Manifest) -> bool:
    """Whether the run's last holder worked in this folder. Then its files are the bucket's, or newer."""
    return (folder / MARK).is_file() and found.holder in (folder / MARK).read_text().split()


def runs_in(folder: Path, files: Sequence[str], depth: int = 2) -> Iterator[tuple[Path, bool]]:
    if manifest.newest(bucket := Bucket(folder)):
        for name in files:
            fetch(folder / name)
        yield folder, lease.is_held(bucket)
    elif depth:
        for name in bucket.folders():
            yield from runs_in(folder / name, files, depth - 1)


def look_for_runs(first: Path, prefix: str) -> None:
    names = {first.name}
    if url_of(first.parent):
        with suppress(Refused):
            listed = [*Bucket(first.parent).folders(), *(path.name for path in first.parent.glob("*"))]
            names.update(name for name in listed if name.startswith(prefix))
    with ThreadPoolExecutor(AT_ONCE) as pool:
        list(pool.map(_look_at, [Bucket(first.with_name(name)) for name in names]))


def look_for_runs_below(folder: Path, names: re.Pattern[str]) -> None:
    def listed(parent: Path) -> list[Path]:
        """Also this machine's copies, whose runs may be gone from the bucket."""
        with suppress(Refused):
            return [*(parent / name for name in Bucket(parent).folders()), *parent.glob("*/")]
        return []

    first = set(listed(folder))
    sweeps = [
        path for path in first if path.name.startswith("sweep-") or not HASHED_NAME.fullmatch(path.name)
    ]
    with ThreadPoolExecutor(AT_ONCE) as pool:
        found = first.union(*pool.map(listed, sweeps))
        list(pool.map(_look_at, [Bucket(path) for path in found if names.fullmatch(path.name)]))


def _look_at(bucket: Bucket) -> None:
    folder = bucket.folder
    if folder.is_file() or leases.is_held(folder):
        return
    found = manifest.newest(bucket)
    if not found and (folder / MARK).exists():
        aside = root() / ".set-aside" / f"{folder.name}-{time.time_ns()}"
        aside.parent.mkdir(exist_ok=True)
        log.warning(
            f"{shown(folder)} is gone from its bucket. This machine's copy is now in {folder.rename(aside)}."
        )
    # Whether a run is finished is the bucket's to say, since its last upload may be missing.
    for name in ["result.json"] if found and is_current(folder, found) else _FOR_FINDING:
        if not (found and name in found.files and download(bucket, found.files[name], folder / name)):
            (folder / name).unlink(missing_ok=True)
