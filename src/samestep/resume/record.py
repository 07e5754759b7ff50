"""`check.json`, beside the checkpoints: what the steps after them have given. `trainer/check.py` uses it."""

import json
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from samestep.system.files import atomic_write

NAME = "check.json"


@dataclass
class Trained:
    """One batch. Its field names are part of the format of a run's folder."""

    number: int  # of the batches before it, over all epochs
    step: int
    data: dict[str, int] = field(default_factory=dict)  # checksums, by virtual device
    loss: str = ""
    ends_step: bool = True  # or else gradients are accumulating, and it has no `weights`
    weights: dict[str, int] = field(default_factory=dict)  # checksums after the update
    state: dict[str, int] = field(default_factory=dict)  # `all_state` before it, for the first after a stop


def read(folder: Path) -> list[Trained]:
    """A file that is missing or damaged is an empty record."""
    with suppress(FileNotFoundError, ValueError, TypeError, KeyError):
        found = json.loads((folder / NAME).read_bytes())
        if found["crc32"] == _checksum(found["batches"]):
            return [Trained(**each) for each in found["batches"]]
    return []


def write(folder: Path, record: list[Trained]) -> None:
    """It does not wait for the disk, since a run can do without it."""
    batches = [vars(each) for each in record]
    folder.mkdir(parents=True, exist_ok=True)
    with atomic_write(folder / NAME, synced=False) as file:
        file.write(json.dumps({"crc32": _checksum(batches), "batches": batches}).encode())


def _checksum(batches: object) -> int:
    return zlib.crc32(json.dumps(batches).encode())
