"""Keeps the commands from replacing a file that they did not write."""

import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from samestep.errors import UserError
from samestep.files import write_text
from samestep.remote.fetching import fetch
from samestep.remote.urls import shown

log = logging.getLogger(__name__)


@contextmanager
def own_output(path: Path) -> Iterator[None]:
    """Surrounds code that writes `path`, which must be new, empty, or as such code has left it.

    A forecast looks just like a file of readings, so a hidden receipt beside it holds its checksum.
    """
    receipt = path.parent / f".{path.name}.samestep"
    try:
        is_foreign = path.is_file() and path.stat().st_size > 0 and not _is_own(path, receipt)
    except OSError as error:
        raise UserError(f"output={path} cannot be checked: {error.strerror}. Choose another file.") from None
    if is_foreign:
        raise UserError(
            f"output={path} exists, and is not known as an unchanged output of predict.py. Choose another "
            "file, or delete this one."
        )
    try:
        yield
    finally:  # what a failure has left half written may be replaced too
        try:
            if path.is_file():
                write_text(receipt, _checksum(path))
        except OSError as error:
            log.warning(f"Cannot write {receipt} ({error.strerror}), so {path} will not be replaced later.")


def _is_own(path: Path, receipt: Path) -> bool:
    return receipt.is_file() and receipt.read_text(errors="replace") == _checksum(path)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def require_free_for_evaluation(folder: Path) -> None:
    """In a folder that the user has named, an evaluation replaces only the files of an earlier one."""
    for name in ("run.json", "result.json", "report.html"):
        fetch(folder / name)
    if (folder / "run.json").exists():
        raise UserError(
            f"run.dir={shown(folder)} holds a training run, whose result would be lost. Name another."
        )
    with suppress(OSError, ValueError, TypeError):
        if {"checkpoint", "weights_sha256"} <= set(json.loads((folder / "result.json").read_bytes())):
            return
    for name in ("result.json", "report.html"):
        if (folder / name).exists():
            raise UserError(
                f"run.dir={shown(folder)} holds a {name} that is not from an evaluation. Name another."
            )


def require_own_folder(folder: Path, receipt: str, mark: bytes, command: str) -> None:
    """`folder` must be new or empty, or hold a `receipt` that begins with `mark`, as `command` leaves it."""
    fetch(folder / receipt)
    if folder.exists() and not folder.is_dir():
        raise UserError(f"output={shown(folder)} is a file. Name a folder.")
    is_own = (folder / receipt).is_file() and (folder / receipt).read_bytes().startswith(mark)
    if not is_own and (other := next(folder.glob("[!.]*"), None)):
        raise UserError(
            f"output={shown(folder)} holds {other.name}, and is not from {command}. Name a new or empty folder."
        )
