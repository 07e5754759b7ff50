"""The one rule for a command's files, on a disk or in a bucket: it replaces or deletes only what it has written."""

import hashlib
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from samestep.errors import UserError
from samestep.remote import storage
from samestep.resume import migrations
from samestep.system.files import write_text
from samestep.system.urls import shown

log = logging.getLogger(__name__)

Listed = set[tuple[str, str]]  # files by their checksums and their names within the folder


class Output:
    """Files that a command writes together into one folder. `path` is the main one, and `key` the setting for it.

    A hidden receipt beside it lists their checksums, as `sha256sum` does. A file that it does not list is somebody
    else's, and so is one that has been edited.
    """

    def __init__(self, path: Path, key: str) -> None:
        self.folder, self.name, self.key = path.parent, path.name, key
        self.receipt = path.with_name(f".{path.name}.samestep")
        if self.folder.exists() and not self.folder.is_dir():
            raise UserError(f"{key}={shown(self.folder)} is a file. Name a folder.")

    def require_free(self, *others: str) -> None:
        """Before any long work: refuse if the main file or one of these could not be written."""
        self._require_free([("", name) for name in (self.name, *others)], self._listed())

    @contextmanager
    def replaced(self) -> Iterator[Path]:
        """Yields an empty folder. Its files then take the place of the earlier ones, unless any is in the way."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".", self.folder) as name:
            yield (made := Path(name))
            new = {
                (_checksum(each), each.relative_to(made).as_posix())
                for each in made.rglob("*")
                if each.is_file()
            }
            old, names = self._listed(), {name for _, name in new}
            self._require_free(new, old)
            self._record(old | new)  # first, so that a kill leaves no file that seems to be somebody else's
            for name in names:
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                (made / name).replace(self.folder / name)
                storage.put(self.folder, name)
            for checksum, name in old:
                if name not in names and self._found(name) == checksum:
                    (self.folder / name).unlink()
                    storage.remove(self.folder, name)
            self._record(new)

    @contextmanager
    def written_in_place(self) -> Iterator[None]:
        """Around a task's own code, which writes the main file itself. It may take that name for a folder."""
        path = self.folder / self.name
        if not path.is_dir():
            self.require_free()
        try:
            yield
        finally:  # what a failure has left half written may be replaced too
            try:
                if path.is_file():
                    self._record({(_checksum(path), self.name)})
            except OSError as error:
                log.warning(
                    f"Cannot write {self.receipt} ({error.strerror}), so {path} will not be replaced later."
                )

    def _require_free(self, new: Iterable[tuple[str, str]], old: Listed) -> None:
        for checksum, name in sorted(new):
            if (found := self._found(name)) and found != checksum and (found, name) not in old:
                raise UserError(
                    f"{shown(self.folder / name)} exists, and is not an unchanged output of this command. Move it "
                    f"away, or name another {self.key}."
                )

    def _found(self, name: str) -> str | None:
        """The checksum of what is there now. None if nothing would be lost, as of an empty file or of /dev/stdout."""
        storage.fetch(path := self.folder / name)
        try:
            if path.is_dir() or (path.is_symlink() and not path.exists()):
                return "no file"
            return _checksum(path) if path.is_file() and path.stat().st_size else None
        except OSError as error:
            raise UserError(f"{path} cannot be checked: {error.strerror}. Name another {self.key}.") from None

    def _listed(self) -> Listed:
        storage.fetch(self.receipt)
        if self.receipt.is_file():
            lines = [line.partition("  ") for line in self.receipt.read_text(errors="replace").splitlines()]
            listed = {(checksum, name or self.name) for checksum, _, name in lines}
            return {each for each in listed if not os.path.normpath(each[1]).startswith(("/", ".."))}
        if not self._found(self.name) or not (self.folder / self.name).is_file():
            return set()
        with (self.folder / self.name).open("rb") as file:
            names = migrations.files_of_an_output(self.name, file.read(1000))
        return {(checksum, name) for name in names if (checksum := self._found(name))}

    def _record(self, listed: Listed) -> None:
        write_text(self.receipt, "".join(f"{checksum}  {name}\n" for checksum, name in sorted(listed)))
        storage.put(self.folder, self.receipt.name)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
