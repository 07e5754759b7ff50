"""Keeps a hook that is only being repeated, or tried, from overwriting the files that it wrote in earnest.

A file that the hook changes gets a stand-in below a scratch folder, and one that it deletes is only hidden. Python's
file functions are swapped for some that see both. `pathlib`, `shutil`, NumPy and PIL are built on those.
"""

import builtins
import bz2
import errno
import io
import os
import shutil
import sys
import tarfile
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import torch

from samestep.system.hooks import replaced

Function = Callable[..., Any]
Name = str | bytes | os.PathLike[str]

_DEVICES = ("/dev", "/proc")


@dataclass
class Uses:
    """The real paths of the files that a block has used so far."""

    opened: set[str] = field(default_factory=set)  # to read them
    changed: set[str] = field(default_factory=set)


@contextmanager
def writing_to(folder: Path, instead_of: Path = Path("/")) -> Iterator[Uses]:
    """Within the block, a file that Python, torch or safetensors writes goes below `folder`, and is read from there.

    No other file below `instead_of` is changed, deleted or renamed. Temporary files are real. So are new
    folders, since later code may write into them. Other threads are not covered, nor a library that writes from C,
    such as h5py, nor a function that was taken out of its module before the block, as by `from os import remove`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    files = _Overlay(os.path.realpath(folder), os.path.realpath(instead_of))
    swaps: list[tuple[ModuleType | None, str, Function]] = [
        (builtins, "open", files.open),
        (io, "open", files.open),
        # These three keep a reference of their own to `open`.
        (tarfile, "bltn_open", files.open),
        (bz2, "_builtin_open", files.open),
        (sys.modules.get("numpy.lib._datasource"), "open", files.open),
        (os, "open", files.open_descriptor),
        (os, "stat access getxattr listxattr", files.read),
        (os, "lstat readlink", files.read_link),
        (os, "chmod chown utime truncate setxattr removexattr", files.change),
        (os, "listdir", files.listdir),
        (os, "scandir", files.scandir),
        (os, "mkdir", files.mkdir),
        (os, "rmdir", files.rmdir),
        (os, "remove unlink", files.remove),
        (os, "rename replace", files.rename),
        (os, "link", files.link),
        (os, "symlink", files.symlink),
        (tempfile, "mkdtemp", files.mkdtemp),
        (torch, "save", files.save),
        (sys.modules.get("safetensors.torch"), "serialize_file", files.save),
        (sys.modules.get("safetensors.torch"), "safe_open", files.read),
    ]
    with ExitStack() as stack:
        takes_links = set(os.supports_follow_symlinks)  # shutil looks for a function in there
        stack.enter_context(replaced(os, "supports_follow_symlinks", takes_links))
        for module, names, method in swaps:
            for name in names.split():
                if original := getattr(module, name, None):
                    swapped = partial(files.call, method, original)
                    stack.enter_context(replaced(module, name, swapped))
                    if original in takes_links:
                        takes_links.add(swapped)
        yield files.uses


@contextmanager
def throwing_writes_away() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as scratch, writing_to(Path(scratch)):
        yield


class _Overlay:
    """The files as the block sees them. Each public method takes the function that it stands for, and its arguments.

    The hook's first call may have made or deleted something already. So doing that again is no error.
    """

    def __init__(self, folder: str, covered: str) -> None:
        self.folder, self.uses, self._covered = folder, Uses(), covered.rstrip("/")
        self._thread = threading.current_thread()  # others may be writing or uploading a checkpoint
        self._is_on = True  # off while this class itself works on the real files
        self._deleted: set[str] = set()
        self._temporary: set[str] = set()  # these, and all below them, are real
        self._folders: dict[str, bool] = {}  # those that the block has made, and whether each is new
        self._descriptors: dict[int, str] = {}

    def call(self, method: Function, original: Function, *args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is not self._thread or not self._is_on:
            return original(*args, **kwargs)
        with replaced(self, "_is_on", False):
            # A worker that is forked within the block keeps this function, and so may a module that is imported.
            if not os.path.isdir(self.folder):
                return original(*args, **kwargs)
            if kwargs.get("dir_fd") in self._descriptors:  # as `shutil.rmtree` names a file
                args = (Path(self._descriptors[kwargs.pop("dir_fd")], os.fsdecode(args[0])), *args[1:])
            return method(original, *args, **kwargs)

    # Where a file is.

    def _resolved(self, name: Name, follow: bool = True) -> str:
        """The one path by which this class knows a file. Without `follow`, a link stands for itself."""
        path = os.path.abspath(os.fsdecode(name))
        if _is_below(path, self.folder):  # `scandir` gives out such paths
            path = path.removeprefix(self.folder) or "/"
        if path == "/" or _is_below(path, *_DEVICES):
            return path
        folder = self._resolved(os.path.dirname(path))
        path = os.path.join(folder, os.path.basename(path))
        if follow and os.path.islink(link := self._current(path)):
            return self._resolved(os.path.join(folder, os.readlink(link)))
        return path

    def _stand_in(self, path: str) -> str:
        is_real = _is_below(path, *_DEVICES, *self._temporary) or not _is_below(path, self._covered)
        return path if is_real else self.folder + path

    def _current(self, path: str) -> str:
        """The stand-in, if the file has one or is deleted. Else the real one."""
        stand_in = self._stand_in(path)
        is_written = os.path.lexists(stand_in) and not _is_a_folder(stand_in)
        return stand_in if is_written or path in self._deleted else path

    def _for_reading(self, name: Name | int, follow: bool = True) -> Name | int:
        if isinstance(name, int):
            return name
        current = self._current(self._resolved(name, follow))
        return name if current == os.path.abspath(os.fsdecode(name)) else current

    def _for_writing(self, name: Name, keep: bool, follow: bool = True) -> str:
        """The stand-in. With `keep`, it begins as a copy of the real file."""
        path = self._resolved(name, follow)
        stand_in, current = self._stand_in(path), self._current(path)
        self.uses.changed.add(path)
        if os.path.isdir(self._current(os.path.dirname(path))):
            os.makedirs(os.path.dirname(stand_in), exist_ok=True)
        if current != stand_in:
            if _is_a_folder(current):
                os.makedirs(stand_in, exist_ok=True)
            elif keep and (os.path.isfile(current) or os.path.islink(current)):
                shutil.copy2(current, stand_in, follow_symlinks=False)
        return stand_in

    def _for_replacing(self, name: Name) -> str:
        """The stand-in, with nothing there. A link that was left could lead to a real file."""
        stand_in = self._for_writing(name, keep=False, follow=False)
        Path(stand_in).unlink(missing_ok=True)
        return stand_in

    def _entries(self, name: Name) -> list[os.DirEntry[str]]:
        path = self._resolved(name)
        current = self._current(path)
        with os.scandir(os.fsdecode(name) if current == os.path.abspath(name) else current) as real:
            found = {each.name: each for each in real if os.path.join(path, each.name) not in self._deleted}
        if os.path.isdir(self._stand_in(path)):
            with os.scandir(self._stand_in(path)) as written:
                found |= {each.name: each for each in written if not each.is_dir(follow_symlinks=False)}
        return list(found.values())

    # Reading and writing.

    def open(
        self, original: Function, file: Name | int, mode: str = "r", *args: Any, **kwargs: Any
    ) -> object:
        if kwargs.get("opener"):  # it will call `os.open`
            with replaced(self, "_is_on", True):
                return original(file, mode, *args, **kwargs)
        if isinstance(file, int) or set(mode).isdisjoint("wax+"):
            self.uses.opened.update([] if isinstance(file, int) else [self._resolved(file)])
            return original(self._for_reading(file), mode, *args, **kwargs)
        return original(self._for_writing(file, keep=set(mode).isdisjoint("wx")), mode, *args, **kwargs)

    def open_descriptor(self, original: Function, path: Name, flags: int, *args: Any, **kwargs: Any) -> int:
        resolved = self._resolved(path)
        # `tempfile` makes its files so. They are real, as another program may be given their names.
        is_temporary = flags & os.O_EXCL and flags & os.O_RDWR
        if is_temporary and self._current(resolved) == resolved and not os.path.lexists(resolved):
            self._temporary.add(resolved)
        if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
            name: Name | int = self._for_writing(path, keep=not flags & (os.O_TRUNC | os.O_EXCL))
        else:
            name = self._for_reading(path)
        descriptor: int = original(name, flags, *args, **kwargs)
        self._descriptors[descriptor] = resolved
        return descriptor

    def save(self, original: Function, obj: object, f: object = None, *args: Any, **kwargs: Any) -> object:
        f = kwargs.pop("filename", f)
        if isinstance(f, str | os.PathLike):
            f = self._for_writing(f, keep=False)
        return original(obj, f, *args, **kwargs)

    def read(self, original: Function, path: Name | int, *args: Any, **kwargs: Any) -> object:
        return original(self._for_reading(path, kwargs.get("follow_symlinks", True)), *args, **kwargs)

    def read_link(self, original: Function, path: Name, **kwargs: Any) -> object:
        return original(self._for_reading(path, follow=False), **kwargs)

    def change(self, original: Function, path: Name | int, *args: Any, **kwargs: Any) -> None:
        if not isinstance(path, int):
            path = self._for_writing(path, keep=True, follow=kwargs.get("follow_symlinks", True))
        original(path, *args, **kwargs)

    # Folders.

    def listdir(self, original: Function, path: Name | int | None = None) -> list[str] | list[bytes]:
        names = [entry.name for entry in self.scandir(os.scandir, path)]
        return list(map(os.fsencode, names)) if isinstance(path, bytes) else names

    def scandir(self, original: Function, path: Name | int | None = None) -> Iterator[os.DirEntry[str]]:
        if not isinstance(path, int):
            return _Listing(self._entries("." if path is None else path))
        return (
            _Listing(self._entries(self._descriptors[path])) if path in self._descriptors else original(path)
        )

    def mkdir(self, original: Function, path: Name, *args: Any, **kwargs: Any) -> None:
        folder = self._resolved(path, follow=False)
        is_new = not os.path.lexists(folder)
        is_from_the_first_call = os.path.isdir(folder) and folder not in self._folders
        if not is_from_the_first_call:
            original(folder, *args, **kwargs)
        self._folders[folder] = is_new
        self._deleted.discard(folder)

    def mkdtemp(self, original: Function, *args: Any, **kwargs: Any) -> Name:
        name: Name = original(*args, **kwargs)
        self._temporary.add(self._resolved(name))
        return name

    def rmdir(self, original: Function, path: Name, **kwargs: Any) -> None:
        folder = self._resolved(path, follow=False)
        if self._entries(folder):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        shutil.rmtree(self._stand_in(folder), ignore_errors=True)
        if self._folders.pop(folder, False):
            with suppress(OSError):  # another thread has written into it
                original(folder)
        self._temporary.discard(folder)
        self._hide(folder)

    # Names.

    def remove(self, original: Function, path: Name, **kwargs: Any) -> None:
        file = self._resolved(path, follow=False)
        if _is_a_folder(self._current(file)):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        with suppress(FileNotFoundError):
            original(self._stand_in(file))
        self._temporary.discard(file)
        self._hide(file)

    def _hide(self, path: str) -> None:
        if os.path.lexists(path):
            self._deleted.add(path)

    def rename(self, original: Function, src: Name, dst: Name, **kwargs: Any) -> None:
        source, target = self._resolved(src, follow=False), self._resolved(dst, follow=False)
        current = self._current(source)
        if source == target or not os.path.lexists(current):
            return
        if _is_a_folder(current):
            if target not in self._folders:
                self.mkdir(os.mkdir, target)
            for entry in self._entries(source):
                self.rename(original, Path(source, entry.name), Path(target, entry.name))
            self.rmdir(os.rmdir, source)
        else:
            moved = self._for_writing(source, keep=True, follow=False)
            shutil.move(moved, self._for_replacing(target))  # perhaps to another disk
            self._hide(source)

    def link(self, original: Function, src: Name, dst: Name, **kwargs: Any) -> None:
        """A copy, since a write to a hard link would reach the real file."""
        shutil.copy2(self._current(self._resolved(src)), self._for_replacing(dst))

    def symlink(self, original: Function, src: Name, dst: Name, *args: Any, **kwargs: Any) -> None:
        original(src, self._for_writing(dst, keep=False, follow=False), *args, **kwargs)


def _is_below(path: str, *folders: str) -> bool:
    return any(path == folder or path.startswith(folder + "/") for folder in folders)


def _is_a_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


class _Listing(Iterator[os.DirEntry[str]]):
    """What `os.scandir` returns: an iterator that also works in a `with`."""

    def __init__(self, entries: list[os.DirEntry[str]]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> os.DirEntry[str]:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
