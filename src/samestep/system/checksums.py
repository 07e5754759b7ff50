"""A file as its size and the SHA-256 of each of its parts. Shards are checked by these, and buckets store by them."""

import hashlib
import json
from pathlib import Path
from typing import TypedDict

PART = 2**25  # bytes


class Entry(TypedDict):
    size: int
    parts: list[str]


def checksum(part: bytes) -> str:
    return hashlib.sha256(part).hexdigest()


def entry_of(path: Path) -> Entry:
    with path.open("rb") as file:
        parts = [checksum(part) for part in iter(lambda: file.read(PART), b"")]
        return Entry(size=file.tell(), parts=parts)


def matches(path: Path, entry: Entry) -> bool:
    return path.is_file() and path.stat().st_size == entry["size"] and entry_of(path) == entry


def short_digest(value: object) -> str:
    """Of plain values, such as settings."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]
