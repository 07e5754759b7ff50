"""Writes that a kill or a full disk cannot leave half done, and that only a folder's holder can make."""

import csv
import io
import itertools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, BinaryIO, TypeVar

from samestep.errors import Displaced

File = TypeVar("File", bound=IO[Any])

# What a run writes in its folder, beside its run.json. A new one takes no folder that has any of them.
RUN_FILES: tuple[str, ...] = (
    "config.yaml",
    "result.json",
    "metrics.csv",
    "trace.jsonl",
    "report.html",
    "checkpoints",
    "provenance",
    "validations",
    "clients",
    "clients.csv",
)
HASHED_NAME = re.compile(r".*-([0-9a-f]{10})(?:~(\d+))?")  # of a folder that is named for its run's settings
# See shards.py and frozen.py in resume/.
SHARD_FOLDER, LISTING = re.compile(r"(shards-\d+|frozen)-[0-9a-f]{8}"), "files.json"
_TRACKERS = ("wandb", "tensorboard", "csv")

_fences: list[tuple[Path, str]] = []


def raise_fence(folder: Path, token: str) -> None:
    """From now on, no earlier holder of this folder can complete an `atomic_write` in it.

    A writer makes its partial file first, and checks the token then. So it sees this one, or has its file deleted.
    """
    with (folder / ".holder").open("w") as file:  # in place, which NFS shows to the next one who opens it
        file.write(token)
        file.flush()
        os.fsync(file.fileno())
    for within in ("", "checkpoints/", "clients/*/"):  # not a sweep's jobs, which have leases of their own
        for partial in folder.glob(f"{within}.*.{'[0-9a-f]' * 8}*.partial"):
            with suppress(FileNotFoundError, IsADirectoryError):
                partial.unlink()


@contextmanager
def fenced(folder: Path, token: str) -> Iterator[None]:
    """Within this block, writing in `folder` raises `Displaced` once another process has raised its fence."""
    _fences.append(fence := (folder.absolute(), token))
    try:
        yield
    finally:
        _fences.remove(fence)


def _fence_around(path: Path) -> list[tuple[Path, str]]:
    """The innermost, if there is one."""
    return [fence for fence in _fences if path.absolute().is_relative_to(fence[0])][-1:]


def require_to_hold(path: Path) -> None:
    for folder, token in _fence_around(path):
        with suppress(FileNotFoundError):
            if (folder / ".holder").read_text() != token:
                raise Displaced(
                    f"Another process has taken {folder} over, as this one had shown no sign of life for a while. "
                    "This one writes no more there."
                )


@contextmanager
def atomic_write(path: Path, *, keep_old_as: Path | None = None, synced: bool = True) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` once it is whole and, if `synced`, on disk. One writer at a time."""
    with _partial_for(path) as partial:
        with partial.open("w+b") as file:
            require_to_hold(path)
            yield file
            file.flush()
            if synced:
                os.fsync(file.fileno())
        require_to_hold(path)
        if keep_old_as and path.exists():
            link(path, keep_old_as, otherwise=move)  # the fence can stop a link, however late it is raised
        partial.replace(path)
    if not synced:
        return
    with suppress(OSError):  # some network file systems cannot sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def _partial_for(path: Path, *marks: str) -> Iterator[Path]:
    """Yield a name for the file that is to replace `path`, and delete that file if the block fails."""
    # Beside the target, as a rename is atomic only within one file system. A holder clears away what kills have
    # left behind, and elsewhere the fixed name bounds that.
    tokens = [token[:8] for _, token in _fence_around(path)]
    partial = path.with_name(".".join(["", path.name, *tokens, *marks, "partial"]))
    try:
        yield partial
    except BaseException:
        with suppress(OSError):
            partial.unlink()
        require_to_hold(path)  # which may be the cause
        raise


def held(file: File) -> File:
    """Checks a file that was just opened to be changed in place, and returns it.

    A new holder puts a copy in such a file's place. So one that was opened before this check is never the new
    holder's, however long this process is paused in between.
    """
    try:
        require_to_hold(Path(file.name))
    except Displaced:
        file.close()
        raise
    return file


def delete(paths: Iterable[Path]) -> None:
    """They are listed before the check, so that a new holder's files are never among them."""
    for path in list(paths):
        require_to_hold(path)
        path.unlink(missing_ok=True)


def copy(old: Path, new: Path) -> None:
    with old.open("rb") as source, atomic_write(new) as file:
        shutil.copyfileobj(source, file)


def move(old: Path, new: Path) -> None:
    """Unlike the writes here, this is not stopped by a fence that is raised between the check and the rename."""
    require_to_hold(old)
    old.replace(new)


def link(old: Path, new: Path, otherwise: Callable[[Path, Path], None] = copy) -> None:
    """A second name for a file that is never changed in place. `otherwise` serves where there are no hard links."""
    with _partial_for(new, "link") as partial:
        delete([partial])
        try:
            os.link(old, partial)
        except OSError:
            return otherwise(old, new)
        require_to_hold(new)
        partial.replace(new)
        partial.unlink(missing_ok=True)  # a rename does nothing if `new` is that file already


def is_of_a_run(path: str, within: str = "") -> bool:
    """Whether a run has written this file or folder, or one that holds it below `within`. It is then no data."""
    folder, name = os.path.split(path)
    if name in ("run.json", *RUN_FILES, *_TRACKERS) and os.path.isfile(
        f"{folder or '.'}/provenance/commands.txt"
    ):
        return True
    return bool(within) and len(folder) > len(within) and is_of_a_run(folder, within)


def folder_for_sockets() -> str:
    """A socket's path has about 100 bytes, of which temporary names take up to 40."""
    usual = tempfile.gettempdir()
    return usual if len(os.fsencode(usual)) <= 60 else "/tmp"


def set_aside(path: Path, copy: bool = False) -> Path:
    """Keep a damaged file as NAME.damaged, or NAME.damaged2 and so on."""
    require_to_hold(path)
    names = (f"{path.name}.damaged{number if number > 1 else ''}" for number in itertools.count(1))
    aside = next(each for each in map(path.with_name, names) if not each.exists())
    (shutil.copyfile if copy else move)(path, aside)
    return aside


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    text = io.StringIO()
    for line in (columns, *([row.get(key) for key in columns] for row in rows)):
        csv.writer(text).writerow([csv_text(cell) if isinstance(cell, str) else cell for cell in line])
    write_text(path, text.getvalue())


def csv_text(text: str) -> str:
    """Keep a spreadsheet from running a user's text as a formula."""
    try:
        float(text)
    except ValueError:
        return "'" + text if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text
    return text
