"""A data set by its content, with no help from its reader: its indices, its columns and a few of its samples."""

import os
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch.utils.data import Subset

from samestep.data.data_check import columns_of
from samestep.data.source import leaves
from samestep.system.children import Child
from samestep.system.devices.seeding import generator, reseed
from samestep.system.digests import digest

LOADED, KEYED = 8, 256  # samples of each set
MOST_SECONDS = 20  # for loading them
_MOST_VALUES = 200_000  # that are looked at in a column of lists or dicts
_FILE_START = 2**18  # bytes
_PATH = re.compile(r"[/~].*|.*/.*\.\w{1,8}")

Digests = dict[str, tuple[int, bool]]  # by name: a digest, and whether another machine might give another


def of_indices(dataset: object) -> int:
    """Of the way in which it was split off."""
    return digest(
        [np.asarray(column, np.int64) for _, column in columns_of(dataset, "", pristine=False)], whole=True
    )


def of_columns(name: str, dataset: object) -> Digests:
    """Of its attributes that have an entry for each sample. Nothing is loaded for them."""
    return {
        path: _of_values(_entries(column))
        for path, column in columns_of(dataset, name, pristine=True)
        if len(column)
    }


def _entries(column: Any) -> Any:
    """All of a column of numbers, and of any other as many evenly spaced entries as are quick to look at."""
    rows = column.to_numpy() if hasattr(column, "iloc") else column
    if isinstance(rows, list | tuple) and isinstance(rows[0], Number):
        with suppress(ValueError):
            rows = np.asarray(rows)
    if torch.is_tensor(rows) or (isinstance(rows, np.ndarray) and rows.dtype.kind not in "OSU"):
        return rows
    each = sum(1 + int(np.prod(getattr(leaf, "shape", ()))) // 1000 for _, leaf in leaves(rows[0]))
    step = 1 + len(rows) * each // _MOST_VALUES
    return rows[::step].tolist() if isinstance(rows, np.ndarray) else rows[::step]


def _of_values(nested: object) -> tuple[int, bool]:
    values = [_without_folder(leaf) for _, leaf in leaves(nested)]
    has_floats = any(isinstance(each, float) or "float" in str(getattr(each, "dtype", "")) for each in values)
    checksums = [
        digest(values[at : at + 1000], other=lambda each: type(each).__name__)
        for at in range(0, len(values), 1000)
    ]
    return digest(checksums), has_floats


def _without_folder(value: Any) -> object:
    is_path = isinstance(value, os.PathLike) or (isinstance(value, str) and _PATH.fullmatch(value))
    return os.path.basename(value) if is_path else value


def of_loaded(sets: Mapping[str, Any]) -> Digests:
    """Of each field of a few samples of each set.

    They are loaded in a process of their own, since that may open files, fill caches or use up random numbers.
    """
    child = Child(partial(_load, sets))
    try:
        answer = child.answer() if child.pipe.poll(MOST_SECONDS) else None
        return answer if isinstance(answer, dict) else {}
    finally:
        child.process.kill()
        child.process.join()


def _load(sets: Mapping[str, Any]) -> Digests:
    torch.set_num_threads(1)
    found = Digests()
    for name, dataset in sets.items():
        with suppress(Exception):  # the run will say what is wrong with a sample, if it needs that
            first, second = (_of_fields(name, dataset) for _ in range(2))
            # A field that comes from a generator of the data set's own says nothing.
            found |= {field: value for field, value in first.items() if second.get(field) == value}
    return found


def _of_fields(name: str, dataset: Any) -> Digests:
    fields: dict[Hashable, list[object]] = {}
    for row in _some_rows(dataset, LOADED):
        reseed("sample", row)
        sample = dataset[row]
        is_record = isinstance(sample, tuple) or (isinstance(sample, list) and len(sample) <= 8)
        for key, value in (
            sample.items() if isinstance(sample, Mapping) else enumerate(sample if is_record else [sample])
        ):
            # Another library may decode a picture a little differently, so it counts as floats do.
            fields.setdefault(key, []).append(
                np.asarray(value, np.float32) if isinstance(value, Image) else value
            )
    return {f"{name} (field {key})": _of_values(values) for key, values in fields.items()}


def _some_rows(dataset: Sized, count: int) -> list[int]:
    return sorted(generator("rows").choice(len(dataset), min(count, len(dataset)), replace=False).tolist())


def some_keys(dataset: Any) -> list[int]:
    """Numbers by which some of its samples can be known again in another split. Labels and their like give none."""
    rows = _some_rows(dataset, KEYED)
    return sorted({key for keys in _keys(dataset, rows) if len(set(keys)) > 0.9 * len(rows) for key in keys})


def all_keys(dataset: Any) -> set[int]:
    return {key for keys in _keys(dataset, range(len(dataset))) for key in keys}


def _keys(dataset: Any, rows: Sequence[int]) -> Iterator[list[int]]:
    """For each column that holds more than a number for a sample."""
    if isinstance(dataset, Subset):
        yield from _keys(dataset.dataset, [int(dataset.indices[row]) for row in rows])
        return
    for inner in getattr(dataset, "__dict__", {}).values():
        if isinstance(inner, Subset) and len(inner) == len(dataset):  # a wrapper that adds a transform
            yield from _keys(inner, rows)
            return
    for path, column in columns_of(dataset, "", pristine=True):
        entries = column.to_numpy() if hasattr(column, "iloc") else column
        is_own = len(entries) == len(dataset) and not path.startswith(".datasets[")
        if is_own and not isinstance(entries[0], Number) and getattr(entries[0], "ndim", 1) > 0:
            yield [_key(entries[row]) for row in rows]


def _key(entry: object) -> int:
    """A file counts by its content, under any name and with any label."""
    entry = entry.tolist() if isinstance(entry, np.ndarray) and entry.dtype.hasobject else entry
    starts = []
    for _, leaf in leaves(entry):
        if isinstance(leaf, str | os.PathLike) and os.path.isfile(leaf):
            with suppress(OSError), open(leaf, "rb") as file:
                starts.append(np.frombuffer(file.read(_FILE_START), np.uint8))
    # Two checksums, since one of 32 bits would meet another by chance in a large split.
    values = starts or [leaf for _, leaf in leaves(entry)]
    return _of_values(values)[0] << 32 | _of_values([*values, *values])[0]
