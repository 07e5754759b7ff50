"""The files, folders and runs that settings name, by their content."""

import glob
import os
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from samestep.config.settings import PathSettings
from samestep.errors import RunError
from samestep.remote.siblings import newest_sibling
from samestep.remote.storage import fetch
from samestep.runs.folder import RunFolder
from samestep.system import urls
from samestep.system.checksums import short_digest
from samestep.system.files import is_of_a_run

MOST_ENTRIES = 100_000  # of a folder that are looked at, from its top down

_NAMES_AN_OUTPUT = re.compile(
    r".*[._](cache|te?mp)(_\w*|dir)?|(?!dataset\.).*[._](dirpath|logs?|out|outputs?|save)(_\w*|dir)?"
)
_HIDDEN_OR_CACHE = re.compile(r"\..*|__pycache__|(.*[._-])?cached?")


def named_by(key: str, value: object, paths: PathSettings) -> dict[str, str]:
    """Digests whose names begin with `key`. There is none unless the value names something that is there."""
    if _NAMES_AN_OUTPUT.fullmatch(key):
        return {}
    if isinstance(value, list):
        parts = (named_by(f"{key} {number}", entry, paths) for number, entry in enumerate(value))
        return {name: digest for each in parts for name, digest in each.items()}
    if not isinstance(value, str) or not value or value.startswith(("http://", "https://")):
        return {}
    # The text may be no path at all, or a URL for which only its reader has the options.
    with suppress(OSError, ValueError, RuntimeError, RunError):
        path = urls.local_path(value)
        if urls.is_url(value) and not path.suffix:
            fetch(path / "run.json")
        if (path / "run.json").is_file():
            return {key: _of_run(newest_sibling(path))}
        if urls.is_url(value) and path.suffix != ".ckpt":
            return _of_files(key, value if path.suffix else f"{value.rstrip('/')}/*", paths.cache)
        fetch(path)
        # The project's own folder changes for other reasons all the time.
        if any(each.resolve().is_relative_to(path.resolve()) for each in (Path(), paths.outputs)):
            return {}
        if names := list(islice(_files_at(path), MOST_ENTRIES)):
            listing = {} if path.is_file() else {f"{key} (listing)": _of_names(names)}
            return _of_files(key, names, paths.cache) | listing
    return {}


def _of_files(key: str, url_or_names: str | list[str], cache: Path) -> dict[str, str]:
    from samestep.streams import digests, files

    if isinstance(url_or_names, str):
        return digests.of_files(key, files.find([url_or_names], {}, lambda _: True), cache)
    return digests.of_files(key, files.on_disk(url_or_names), cache)


def _of_run(folder: Path) -> str:
    for name in ("run.json", "result.json"):
        fetch(folder / name)
    about, result = RunFolder(folder).read("run.json"), RunFolder(folder).read("result.json")
    return short_digest([about.get("id"), result.get("step"), result.get("weights_sha256")])


def _of_names(names: list[str]) -> str:
    folder = os.path.commonpath(map(os.path.dirname, names))
    return short_digest([name.removeprefix(folder) for name in names])


def _files_at(path: Path) -> Iterator[str]:
    """In the same order on any file system, without hidden files, caches and those of runs."""
    if not path.is_dir():
        is_pattern = glob.has_magic(str(path)) and path.suffix and not path.exists()
        matches = (
            sorted(islice(glob.iglob(str(path), recursive=True), MOST_ENTRIES)) if is_pattern else [str(path)]
        )
        yield from (
            name
            for name in matches
            if os.path.isfile(name) and not (is_pattern and is_of_a_run(os.path.abspath(name), "/"))
        )
        return
    folders = deque([str(path)])
    for _ in range(MOST_ENTRIES):  # links may lead in a circle
        if not folders:
            return
        with suppress(OSError), os.scandir(folders.popleft()) as listed:
            for entry in sorted(listed, key=lambda entry: entry.name):
                if _HIDDEN_OR_CACHE.fullmatch(entry.name) or is_of_a_run(entry.path):
                    continue
                if entry.is_dir():
                    folders.append(entry.path)
                elif entry.is_file():
                    yield entry.path
