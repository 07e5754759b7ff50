"""A checkpoint's file. It is written atomically and checked when read, and it cannot run code."""

import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from samestep.errors import RunError, UserError
from samestep.remote.storage import fetch
from samestep.resume.state import FORMAT, KEY, READABLE, Checkpoint
from samestep.system import heartbeat
from samestep.system.files import atomic_write, link
from samestep.system.urls import shown

BASE = "base_sha256"  # in an adapter's export: of the weights that it leaves to the constructor


class Damaged(UserError):
    """A file is not a whole checkpoint."""


class _InPieces:
    """A file that shows the watchdog how a save gets on. Left alone, a slow disk would do all its work at the end."""

    PIECE, SYNC_EVERY = 2**22, 2**26

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.flush, self._unsynced = file, file.flush, 0

    def write(self, data: memoryview) -> int:
        for start in range(0, len(data), self.PIECE):
            count = self.file.write(data[start : start + self.PIECE])
            heartbeat.own.written += count
            self._unsynced += count
            if self._unsynced >= self.SYNC_EVERY:
                os.fsync(self.file.fileno())
                self._unsynced = 0
        return len(data)


def write(
    path: Path, checkpoint: Checkpoint, keep_old_as: Path | None = None, also_as: Sequence[Path] = ()
) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path, keep_old_as=keep_old_as) as file:
            torch.save(checkpoint, _InPieces(file))  # type: ignore[arg-type]
            file.flush()
            if objects := torch.serialization.get_unsafe_globals_in_checkpoint(file.name):
                raise UserError(
                    f"The checkpoint would hold {', '.join(sorted(objects))}, which cannot be loaded without "
                    "running code. Keep only tensors, numbers, strings, lists and dicts in saved state."
                )
        for other in also_as:
            link(path, other)
    except (OSError, RuntimeError) as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error  # torch wraps it
        raise cannot_write(path, cause) from error


def cannot_write(path: Path, cause: BaseException) -> RunError:
    return RunError(
        f"Cannot write {path}: {cause}. The earlier checkpoints are whole. Free some space or mend the "
        "folder's permissions, then run the same command again."
    )


def verify(path: Path) -> None:
    """Check the archive's checksums, which `torch.load` does not: it would take a flipped bit as a weight."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                broken = archive.testzip()
        except Exception as error:  # what a damaged archive raises depends on where the damage is
            raise Damaged(f"{path} is truncated, damaged or not a checkpoint ({error}).") from error
    if broken:
        raise Damaged(f"{path} is damaged: {broken} fails its checksum.")


def load(path: Path, mmap: bool = False) -> Checkpoint:
    """Load a verified file of plain data. With `mmap`, a tensor is read only where it is used."""
    if path.suffix == ".safetensors":  # weights alone, as of an export
        try:
            with safe_open(path, "pt") as file:
                base = {key: value for key, value in (file.metadata() or {}).items() if key == BASE}
            return {"state_dict": load_file(path)} | base
        except SafetensorError as error:
            raise Damaged(f"{path} is truncated, damaged or not a safetensors file ({error}).") from error
    try:
        checkpoint = torch.load(
            path, map_location="cpu", weights_only=True, mmap=mmap and _is_an_archive(path)
        )
    except (OSError, MemoryError):
        raise
    except Exception as error:  # without checksums, damage can show as any error
        cause = "holds more than tensors and plain data"
        if not _is_an_archive(path):  # torch 2.16 refuses them all, and 2.14 those that hold objects
            cause = "is not in the zip format that torch has written since 1.6"
        raise UserError(
            f"{path} {cause}, and loading it could run code. If you trust it, open it yourself with "
            "torch.load(FILE, weights_only=False), and save its tensors alone."
        ) from error
    if not isinstance(checkpoint, dict):
        raise UserError(f"{path} holds a {type(checkpoint).__name__}, not a checkpoint.")
    version = checkpoint.get(KEY, {}).get("format", FORMAT)
    if version not in READABLE:
        raise UserError(
            f"{path} has checkpoint format {version}, and this samestep reads up to {max(READABLE)}. Upgrade samestep."
        )
    return checkpoint


def read(path: Path, mmap: bool = False) -> Checkpoint:
    """Verify and load a file that a user has named."""
    fetch(path)
    if not path.is_file():
        raise UserError(f"There is no checkpoint file at {shown(path)}. A run keeps its own in checkpoints/.")
    if path.suffix != ".safetensors" and _is_an_archive(path):
        verify(path)
    return load(path, mmap)


def _is_an_archive(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) != b"\x80\x02"  # torch before 1.6 wrote none, and so no checksums
