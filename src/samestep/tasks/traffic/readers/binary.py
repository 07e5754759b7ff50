"""Parquet, .npz and .h5 files. Nothing in them is unpickled."""

from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from samestep.errors import UserError
from samestep.tasks.traffic.readers.table import HEAD_ROWS, Table, listing, quote
from samestep.tasks.traffic.readers.timestamps import TIME_NAME, from_epoch

Block = tuple[list[str], np.ndarray | pd.Series]  # names, and their [rows, names] array or one column


class ParquetTable(Table):
    def __init__(self, path: Path) -> None:
        self.path, self._file = path, pq.ParquetFile(path)
        self._fields = self._file.schema_arrow.names
        self.names = ["" if name.startswith("__index_level_") else name for name in self._fields]

    def head(self, column: int) -> pd.Series:
        batches = self._file.iter_batches(HEAD_ROWS, columns=[self._fields[column]])
        return next((batch.column(0).to_pandas() for batch in batches), pd.Series())

    def label_columns(self) -> list[int]:
        return [index for index, field in enumerate(self._file.schema_arrow) if not _is_number(field.type)]

    def read(self, labels: list[int], numbers: list[int]) -> tuple[list[pd.Series], np.ndarray]:
        if text := set(self.label_columns()).intersection(numbers):
            raise _not_numbers(self, min(text))
        types = self._file.schema_arrow.types
        single = all(types[column] == pa.float32() for column in numbers)
        values = np.empty((self._file.metadata.num_rows, len(numbers)), np.float32 if single else np.float64)
        for start in range(0, len(numbers), 32):  # a few columns at a time: no second copy of the whole
            columns = self._columns(numbers[start : start + 32])
            number_type = pa.from_numpy_dtype(values.dtype)
            arrays = [column.cast(number_type, safe=False).to_numpy() for column in columns]
            values[:, start : start + 32] = np.stack(arrays, axis=1)
        return [column.to_pandas() for column in self._columns(labels)], values

    def _columns(self, columns: list[int]) -> list[pa.ChunkedArray]:
        return self._file.read([self._fields[column] for column in columns], use_threads=False).columns


class ArrayTable(Table):
    def __init__(self, path: Path, blocks: list[Block]) -> None:
        for names, array in blocks:
            if len(array) != len(blocks[0][1]) or len(names) != (array.shape[1] if array.ndim == 2 else 1):
                raise UserError(f"{path}: the values of {listing(names)} have shape {array.shape}, which "
                                "does not fit their names or the other columns.")  # fmt: skip
        self.path, self._blocks = path, blocks
        self.names = [name for names, _ in blocks for name in names]
        self._columns = [
            column for _, array in blocks for column in (array.T if array.ndim == 2 else [array])
        ]

    def head(self, column: int) -> pd.Series:
        return _labels(self._columns[column][:HEAD_ROWS])

    def label_columns(self) -> list[int]:
        return [index for index, column in enumerate(self._columns) if column.dtype.kind not in "fiu"]

    def read(self, labels: list[int], numbers: list[int]) -> tuple[list[pd.Series], np.ndarray]:
        if text := set(self.label_columns()).intersection(numbers):
            raise _not_numbers(self, min(text))
        names, values = self._blocks[-1]
        whole_block = numbers == list(range(len(self.names) - len(names), len(self.names)))
        if not (whole_block and values.ndim == 2):
            values = (
                np.stack([self._columns[column] for column in numbers], axis=1) if numbers else np.empty(0)
            )
        return [_labels(self._columns[column]) for column in labels], np.asarray(values)


def npz_table(path: Path, all_channels: bool) -> ArrayTable:
    with np.load(path, allow_pickle=False) as file:
        if {"data", "mean", "std"} <= set(file):
            raise UserError(
                f"{path} holds 'mean' and 'std', so its values are already scaled, as in LargeST's his.npz, "
                "and errors would not be in physical units. Use the raw file."
            )
        return _named_arrays(path, dict(file), all_channels)


def h5_table(path: Path, all_channels: bool) -> ArrayTable:
    with h5py.File(path) as file:
        frames = [node for node in (file, *file.values()) if isinstance(node, h5py.Group) and "axis1" in node]
        if len(frames) == 1:
            return _pandas_frame(path, frames[0])
        arrays = {name: node[()] for name, node in file.items() if isinstance(node, h5py.Dataset)}
        if frames or not arrays:
            raise UserError(
                f"{path} holds {listing(list(file))}. Expected one pandas table in the 'fixed' layout "
                "(frame.to_hdf(path, key='df', format='fixed')), or an array 'data' of [time, sensor]."
            )
        return _named_arrays(path, arrays, all_channels)


def _pandas_frame(path: Path, group: h5py.Group) -> ArrayTable:
    """Read with h5py: pandas fails on the old benchmark files, and would unpickle their attributes."""
    blocks: list[Block] = []
    while (name := f"block{len(blocks)}") + "_items" in group:
        names, node = _text(group[name + "_items"][()]), group[name + "_values"]
        if node.dtype.kind == "O":
            raise UserError(f"{path}: pandas pickled the columns {listing(names)}. Save it as Parquet.")
        values = node[()]
        if (kind := _text([node.attrs.get("value_type", "")])[0]).startswith("datetime64"):
            values = values.view(kind if "[" in kind else "datetime64[ns]")
        blocks.append((names, values))
    if len(blocks) > 1:  # one per number type, which is not the order of the columns
        columns = {
            name: column for names, block in blocks for name, column in zip(names, block.T, strict=True)
        }
        blocks = [([name], columns[name]) for name in _text(group["axis0"][()])]
    index = group["axis1"]
    if index.dtype.kind == "S":
        blocks.insert(0, (["time"], index[()]))
    elif (times := from_epoch(pd.Series(index[()]))) is not None:
        zone = _text([index.attrs.get("tz", "N.")])[0]  # "N." is a pickled None
        if zone != "N.":  # the numbers are then UTC; a pickled zone is left to dataset.timezone
            times = times.dt.tz_localize("UTC").dt.tz_convert(zone if zone.isprintable() else "UTC")
        blocks.insert(0, (["time"], times))
    return ArrayTable(path, blocks)


def _named_arrays(path: Path, arrays: dict[str, np.ndarray], all_channels: bool) -> ArrayTable:
    """Either `data` as [time, sensor] or [time, sensor, channel], or one array per column."""
    arrays = {name: np.asarray(array) for name, array in arrays.items()}
    if arrays and all(array.ndim == 1 for array in arrays.values()):
        return ArrayTable(path, [([name], array) for name, array in arrays.items()])
    values = arrays.get("data", next(iter(arrays.values())) if len(arrays) == 1 else None)
    if values is None or values.ndim not in (2, 3) or not values.size:
        found = listing([f"{name} {list(array.shape)}" for name, array in arrays.items()])
        raise UserError(
            f"{path} holds {found}. Expected 'data' of [time, sensor] or [time, sensor, channel]."
        )
    sensors = _text(arrays.get("sensors", np.arange(values.shape[1])))
    if values.ndim == 3 and all_channels:
        sensors = [f"{sensor}_{channel}" for sensor in sensors for channel in range(values.shape[2])]
        values = values.reshape(len(values), -1)
    elif values.ndim == 3:
        values = np.ascontiguousarray(values[:, :, 0])
    times: list[Block] = [([name], array) for name, array in arrays.items() if TIME_NAME.fullmatch(name)]
    return ArrayTable(path, [*times, (sensors, values)])


def _text(items: np.ndarray | list[object]) -> list[str]:
    return [item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in items]


def _labels(column: np.ndarray | pd.Series) -> pd.Series:
    return pd.Series(_text(list(column)) if column.dtype.kind in "SO" else column)


def _is_number(kind: pa.DataType) -> bool:
    checks = (pa.types.is_floating, pa.types.is_integer, pa.types.is_decimal, pa.types.is_null)
    return any(check(kind) for check in checks)


def _not_numbers(table: Table, column: int) -> UserError:
    return UserError(
        f"{table.where(0)}, column {quote(table.names[column])}: {quote(table.head(column).iloc[0])} is not "
        "stored as a number. If the column is not a sensor, list those that are in dataset.columns."
    )
