"""What other packages ask of a bucket. For a path that stands for no URL, nothing here does anything.

Each function imports the bucket code only once it has such a path, so a run on a disk does not load it.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from samestep.remote import PATIENCE
from samestep.system import leases
from samestep.system.checksums import Entry
from samestep.system.urls import url_of


def fetch(path: Path) -> None:
    """Bring a file that a user has named up to date: a run's, or any other object. If there is none, remove it."""
    if url_of(path):
        from samestep.remote import fetching

        fetching.fetch(path)


def fetch_shard(path: Path, entry: Entry) -> bool:
    """Whether it could be had."""
    if url_of(path):
        from samestep.remote import fetching

        return fetching.fetch_shard(path, entry)
    return False


def look_for_runs(first: Path, prefix: str) -> None:
    """Fetch what tells runs apart: of `first`, and of the folders beside it whose names begin with `prefix`."""
    if url_of(first):
        from samestep.remote import fetching

        fetching.look_for_runs(first, prefix)


def look_for_runs_below(folder: Path, names: re.Pattern[str]) -> None:
    """Likewise, of the runs with such `names` in `folder` and in its sweeps."""
    if url_of(folder):
        from samestep.remote import fetching

        fetching.look_for_runs_below(folder, names)


def is_held(folder: Path) -> bool:
    """Whether a process has this run now, here or on another machine."""
    if url_of(folder):
        from samestep.remote import lease
        from samestep.remote.bucket import Bucket

        return lease.is_held(Bucket(folder))
    return leases.is_held(folder)


def runs_in(folder: Path, files: Sequence[str]) -> Iterator[tuple[Path, bool]]:
    """Fetch these files of each run in or below `folder`. Yields its folder, and whether a machine holds it."""
    if url_of(folder):
        from samestep.remote import fetching

        yield from fetching.runs_in(folder, files)


def put(folder: Path, name: str) -> None:
    """Upload one file that is no part of a run."""
    if url_of(folder):
        from samestep.remote.bucket import Bucket

        Bucket(folder).put(name, (folder / name).read_bytes())


def remove(folder: Path, name: str) -> None:
    """Undo a `put`."""
    if url_of(folder):
        from samestep.remote.bucket import Bucket

        Bucket(folder).remove([name])


def leased(folder: Path) -> AbstractContextManager[None]:
    """Keep other machines out of a folder that is no run. Raises `leases.Taken` if one is there."""
    if url_of(folder):
        from samestep.remote.bucket import Bucket
        from samestep.remote.lease import Lease

        return Lease(Bucket(folder)).held()
    return nullcontext()


def mirrored(folder: Path, patience: float) -> AbstractContextManager[None]:
    """Hold a run in its bucket. The folder is first brought up to date, and is uploaded when the block ends."""
    if url_of(folder):
        from samestep.remote import mirror

        return mirror.mirrored(folder, patience)
    return nullcontext()


def upload(folder: Path, patience: float = PATIENCE) -> None:
    """Within `mirrored`: send the run as it is now, and wait for that."""
    if url_of(folder):
        from samestep.remote import mirror

        mirror.upload(folder, patience)
