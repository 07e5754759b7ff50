"""Checkpoints on disk: written atomically, checked when read, and never able to run code."""

import logging
import pickle
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping, MutableSequence
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout

from samestep.errors import RunError, UserError
from samestep.files import atomic_write

log = logging.getLogger(__name__)

FORMAT = 1
KEY = "samestep"  # the entry of a Lightning checkpoint that is ours
Checkpoint = dict[str, Any]


class Damaged(UserError):
    pass


class Store:
    """A folder with `last.ckpt`, the `previous.ckpt` before it, and `best.ckpt`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.last, self.previous, self.best = (
            folder / f"{name}.ckpt" for name in ("last", "previous", "best")
        )

    def save(self, checkpoint: Checkpoint) -> None:
        write(self.last, checkpoint, keep_old_as=self.previous)

    def has_best(self) -> bool:
        try:
            verify(self.best)
        except (Damaged, FileNotFoundError):
            log.warning(
                "%s is missing or damaged. The best is chosen among the validations to come.", self.best
            )
            if self.best.exists():
                self.best.replace(self.best.with_suffix(".damaged"))
            return False
        return True

    def newest(self) -> Path | None:
        """The newest checkpoint that is whole, or None if there has never been one."""
        problems = []
        for path in (self.last, self.previous):
            if not path.exists():
                continue
            try:
                verify(path)
            except Damaged as error:
                problems.append(str(error))
                continue
            if path == self.previous:
                log.warning(
                    "%s Continuing from %s.", problems[0] if problems else f"{self.last} is gone.", path.name
                )
                if problems:  # or the next save would put it in the place of the good one
                    self.last.replace(self.last.with_suffix(".damaged"))
            return path
        if problems:
            raise UserError(
                "\n".join(
                    [*problems, "No good checkpoint is left. Restore one, or start anew with resume=never."]
                )
            )
        return None


def write(path: Path, checkpoint: Checkpoint, keep_old_as: Path | None = None) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path, keep_old_as=keep_old_as) as file:
            torch.save(checkpoint, file)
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
    """Any torch file of plain data. Use `read` for a file that has not been verified."""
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
    if version != FORMAT:
        raise UserError(
            f"{path} has checkpoint format {version}, and this samestep reads format {FORMAT}. Upgrade samestep."
        )
    return checkpoint


def read(path: Path) -> Checkpoint:
    if not path.is_file():
        raise UserError(
            f"There is no checkpoint file at {path}. A run keeps them in its checkpoints/ folder."
        )
    with path.open("rb") as file:
        before_zip = file.read(2) == b"\x80\x02"  # torch before 1.6 wrote no archive, and so no checksums
    if not before_zip:
        verify(path)
    return load(path)


def weights_in(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """The tensors of a Lightning checkpoint, of a dict with a `model` entry, or of a bare state dict."""
    state = next(
        (checkpoint[key] for key in ("state_dict", "model") if isinstance(checkpoint.get(key), dict)),
        checkpoint,
    )
    return {name.removeprefix("module."): value for name, value in state.items() if torch.is_tensor(value)}


def plain(value: Any) -> Any:
    """A copy without the types that save well and then fail to load. Tensors are not copied."""
    if isinstance(value, Counter):
        return value.copy()
    if isinstance(value, Mapping):
        copy = (OrderedDict if isinstance(value, OrderedDict) else dict)(
            (k, plain(v)) for k, v in value.items()
        )
        if isinstance(copy, OrderedDict) and hasattr(value, "_metadata"):  # a state dict's layer versions
            copy._metadata = value._metadata  # type: ignore[attr-defined]
        return copy
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    if isinstance(value, MutableSequence) and not isinstance(value, bytearray):
        return list(map(plain, value))
    if isinstance(value, np.generic):
        return value.item()
    return str(value) if isinstance(value, PurePath) else value


@contextmanager
def locked(folder: Path, patience: float = 3) -> Iterator[None]:
    """Be the only process on a run. The system drops the lock with the process, however that ends."""
    lock = FileLock(folder / ".lock", timeout=patience)  # a killed run's workers take a moment to follow it
    try:
        lock.acquire()
    except Timeout:
        raise UserError(
            f"Another process is training in {folder}. Wait for it, stop it, or choose another run.dir."
        ) from None
    try:
        yield
    finally:
        lock.release()
