"""The checkpoint store. Files are written atomically and checked when read, and they cannot run code."""

import hashlib
import logging
import os
import pickle
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping, MutableSequence
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePath
from typing import Any, BinaryIO

import numpy as np
import torch

from samestep import leases, pulse
from samestep.data.internals import copy_layer_versions
from samestep.elastic.ranks import Ranks
from samestep.errors import RunError, UserError
from samestep.files import atomic_write
from samestep.resume.state import FORMAT, KEY, READABLE, Checkpoint

log = logging.getLogger(__name__)


class Damaged(UserError):
    """A file is not a whole checkpoint."""


class Store:
    """A run's checkpoints: `last.ckpt`, the `previous.ckpt` before it, and `best.ckpt`.

    Call each method on all of `ranks`. Rank zero writes, and if that fails it raises on all.
    """

    def __init__(self, folder: Path, ranks: Ranks = Ranks()) -> None:
        self.folder, self.ranks = folder, ranks
        self.last, self.previous = folder / "last.ckpt", folder / "previous.ckpt"
        self.best = folder / "best.ckpt"

    def save(self, checkpoint: Checkpoint) -> None:
        self.ranks.on_rank_zero(lambda: write(self.last, checkpoint, keep_old_as=self.previous))

    def save_best(self, checkpoint: Checkpoint) -> None:
        self.ranks.on_rank_zero(lambda: write(self.best, checkpoint))

    def load_best(self) -> Checkpoint:
        self.ranks.on_rank_zero(lambda: verify(self.best))
        return load(self.best)

    def newest(self) -> Path | None:
        """The newest checkpoint that is whole, or None if there has never been one."""
        return self.ranks.on_rank_zero(self._find_newest)

    def has_best(self) -> bool:
        """Whether `best.ckpt` is whole. If not, this warns and moves a damaged file aside."""
        return self.ranks.on_rank_zero(self._check_best)

    def _check_best(self) -> bool:
        try:
            verify(self.best)
        except (Damaged, FileNotFoundError):
            log.warning("%s is missing or damaged. The best is chosen among later validations.", self.best)
            if self.best.exists():
                self.best.replace(self.best.with_suffix(".damaged"))
            return False
        return True

    def _find_newest(self) -> Path | None:
        problems = []
        for path in filter(Path.exists, (self.last, self.previous)):
            try:
                verify(path)
            except Damaged as error:
                problems.append(str(error))
                continue
            if problems:  # move it aside, or the next save would make it the previous one
                log.warning("%s Continuing from %s.", problems[0], path.name)
                self.last.replace(self.last.with_suffix(".damaged"))
            elif path == self.previous:
                log.warning("%s is gone. Continuing from %s.", self.last, path.name)
            return path
        if problems:
            way_out = "No good checkpoint is left. Restore one, or start anew with resume=never."
            raise UserError("\n".join([*problems, way_out]))
        return None


class _InPieces:
    """A file that shows the watchdog how a save gets on. Left alone, a slow disk would do all its work at the end."""

    PIECE, SYNC_EVERY = 2**22, 2**26

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.flush, self._unsynced = file, file.flush, 0

    def write(self, data: memoryview) -> int:
        for start in range(0, len(data), self.PIECE):
            count = self.file.write(data[start : start + self.PIECE])
            pulse.own.written += count
            self._unsynced += count
            if self._unsynced >= self.SYNC_EVERY:
                os.fsync(self.file.fileno())
                self._unsynced = 0
        return len(data)


def write(path: Path, checkpoint: Checkpoint, keep_old_as: Path | None = None) -> None:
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
    except (OSError, RuntimeError) as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error  # torch wraps it
        raise RunError(
            f"Cannot write {path}: {cause}. The earlier checkpoints are whole. Free some space or mend the "
            "folder's permissions, then run the same command again."
        ) from error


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


def load(path: Path) -> Checkpoint:
    """Load a torch file of plain data. For a file that has not been verified yet, use `read`."""
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise UserError(
            f"{path} holds more than tensors and plain data, and loading it could run code. If you trust it, "
            "open it yourself and save its tensors alone."
        ) from error
    if not isinstance(checkpoint, dict):
        raise UserError(f"{path} holds a {type(checkpoint).__name__}, not a checkpoint.")
    version = checkpoint.get(KEY, {}).get("format", FORMAT)
    if version not in READABLE:
        raise UserError(
            f"{path} has checkpoint format {version}, and this samestep reads up to {FORMAT}. Upgrade samestep."
        )
    return checkpoint


def read(path: Path) -> Checkpoint:
    """Verify and load a file that a user has named."""
    if not path.is_file():
        raise UserError(f"There is no checkpoint file at {path}. A run keeps its own in checkpoints/.")
    with path.open("rb") as file:
        before_zip = file.read(2) == b"\x80\x02"  # torch before 1.6 wrote no archive, and so no checksums
    if not before_zip:
        verify(path)
    return load(path)


def weights_in(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """The tensors of a Lightning checkpoint, of a dict with a `model` entry, or of a bare state dict."""
    candidates = (checkpoint.get("state_dict"), checkpoint.get("model"), checkpoint)
    state = next(each for each in candidates if isinstance(each, dict))
    return {name.removeprefix("module."): value for name, value in state.items() if torch.is_tensor(value)}


def weights_sha256(state_dict: Mapping[str, Any]) -> str:
    digest = hashlib.sha256()
    for name, value in sorted(state_dict.items()):
        if torch.is_tensor(value):
            digest.update(f"{name} {value.dtype} {list(value.shape)}".encode())
            digest.update(value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def plain(value: Any) -> Any:
    """A copy that `weights_only=True` can load: paths, NumPy numbers and configs become plain. Tensors stay."""
    if isinstance(value, Counter):
        return value.copy()
    if isinstance(value, Mapping):
        copy = {key: plain(entry) for key, entry in value.items()}
        if isinstance(value, OrderedDict):
            copy_layer_versions(value, copy := OrderedDict(copy))
        return copy
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    if isinstance(value, MutableSequence) and not isinstance(value, bytearray):
        return list(map(plain, value))
    if isinstance(value, np.generic):
        return value.item()
    return str(value) if isinstance(value, PurePath) else value


@contextmanager
def locked(folder: Path, patience: float = 3) -> Iterator[leases.Lease]:
    """Keep other processes out of a run's folder. A killed run's ranks take a moment to follow it."""
    with ExitStack() as cleanup:
        try:
            lease = cleanup.enter_context(leases.holding(folder, patience))
        except leases.Taken:
            raise UserError(
                f"Another process is training in {folder}. Wait for it, stop it, or choose another run.dir."
            ) from None
        yield lease
