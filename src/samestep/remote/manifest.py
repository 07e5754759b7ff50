"""How a run lies in a bucket, which can neither rename nor append.

    <run>/store/parts/<sha256>    pieces of its files, which never change
    <run>/store/manifest-<n>      the files that they make up. It is written last, and the highest number counts
    <run>/store/lease-<n>         who may write. Each holder takes the next number
    <run>/result.json, ...        copies for people to read

So a checkpoint that becomes `previous.ckpt` is not sent again, and of a growing file only the last part is.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath

from samestep.errors import UserError
from samestep.remote.bucket import Bucket
from samestep.system.checksums import Entry
from samestep.system.files import LISTING, SHARD_FOLDER

STORE, PARTS, RECEIPTS = "store", "store/parts", "store/sent"
MARK = ".mirror"  # in the local folder: the tokens of the last holders who worked in it
SUSPECTS = ".suspects"  # there too: an empty file for each part that has failed its checksum
KEPT = re.compile(r"checkpoints/step-\d+\.ckpt")
PART_NAME = re.compile(r"[0-9a-f]{64}")


@dataclass
class Manifest:
    holder: str  # the token of the one who wrote it
    time: float = 0
    files: dict[str, Entry] = field(default_factory=dict)  # by their paths within the run

    def encoded(self) -> bytes:
        return json.dumps(asdict(self)).encode()


def numbers(bucket: Bucket, kind: str) -> list[int]:
    """Of the run's manifests or leases, in rising order."""
    found = (re.fullmatch(rf"{kind}-(\d+)", name) for name in bucket.sizes(STORE))
    return sorted(int(each[1]) for each in found if each)


def name_of(kind: str, number: int) -> str:
    return f"{STORE}/{kind}-{number}"


def newest(bucket: Bucket) -> Manifest | None:
    """None if there is no run."""
    for _ in range(3):
        if not (found := numbers(bucket, "manifest")):
            return None
        with suppress(FileNotFoundError):  # a new holder has just replaced it
            return _decoded(bucket.get(name_of("manifest", found[-1])), bucket.url)
    raise UserError(f"{bucket.url} lists a manifest that cannot be read. Try again.")


def _decoded(data: bytes, url: str) -> Manifest:
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        manifest = Manifest(**json.loads(data))
        stay_inside = not any(name.startswith("/") or ".." in name.split("/") for name in manifest.files)
        if stay_inside and all(
            PART_NAME.fullmatch(part) for each in manifest.files.values() for part in each["parts"]
        ):
            return manifest
    raise UserError(
        f"The manifest of {url} is damaged or of a later release. Restore it, or upgrade samestep."
    )


def is_shard(name: str) -> bool:
    path = PurePosixPath(name)
    return bool(SHARD_FOLDER.fullmatch(path.parent.name)) and path.name != LISTING


def files_in(folder: Path) -> Iterator[Path]:
    """Those that are part of the run: no hidden files, links or other runs."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.is_symlink():
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not (path / MARK).exists():
            with suppress(FileNotFoundError):  # a tracker may have removed it
                yield from files_in(path)
