"""Keeps a hook that is only being repeated, or tried, from overwriting the files that it wrote in earnest."""

import builtins
import io
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from samestep.hooks import replaced


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Within the block, a file that Python, torch or safetensors writes goes below `folder`, and is read from there.

    No other file is deleted or renamed. Other threads are not covered, nor a library that writes from C, such as h5py.
    """
    folder = folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    thread = threading.current_thread()  # others may be writing or uploading a checkpoint

    def moved(path: Any, writes: bool) -> Any:
        if not isinstance(path, str | os.PathLike):
            return path
        whole = Path(os.path.abspath(path))
        if whole.is_relative_to(folder) or whole.is_relative_to("/dev"):
            return path
        stand_in = folder / whole.relative_to(whole.anchor)
        if writes:
            stand_in.parent.mkdir(parents=True, exist_ok=True)
        return str(stand_in) if writes or stand_in.is_file() else path

    def opening(original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        return original(moved(file, writes=bool(set(mode) & set("wax+"))), mode, *args, **kwargs)

    def saving(original: Callable[..., Any], value: Any, f: Any = None, *args: Any, **kwargs: Any) -> Any:
        return original(value, moved(kwargs.pop("filename", f), writes=True), *args, **kwargs)

    def renaming(original: Callable[..., Any], source: Any, target: Any, **kwargs: Any) -> None:
        if os.path.exists(own := moved(source, writes=True)):
            original(own, moved(target, writes=True), **kwargs)

    def deleting(*_: Any, **__: Any) -> None:
        pass

    def redirected(
        original: Callable[..., Any], change: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        # A worker that is forked within the block keeps this function, and so may a module that is imported.
        if not folder.is_dir() or threading.current_thread() is not thread:
            return original(*args, **kwargs)
        return change(original, *args, **kwargs)

    changes: list[tuple[Any, str, Any]] = [
        (builtins, "open", opening),
        (io, "open", opening),
        (torch, "save", saving),
    ]
    changes += [(os, "replace", renaming), (os, "rename", renaming), (shutil, "rmtree", deleting)]
    changes += [(os, "remove", deleting), (os, "unlink", deleting)]
    if safetensors := sys.modules.get("safetensors.torch"):
        changes.append((safetensors, "serialize_file", saving))
    with ExitStack() as stack:
        for module, name, change in changes:
            if hasattr(module, name):
                stack.enter_context(
                    replaced(module, name, partial(redirected, getattr(module, name), change))
                )
        yield


@contextmanager
def throwing_writes_away() -> Iterator[None]:
    with TemporaryDirectory() as scratch, writing_to(Path(scratch)):
        yield
