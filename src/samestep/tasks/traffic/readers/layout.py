"""Reads a file of any format and layout as a `Series`."""

import logging
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from samestep.errors import UserError
from samestep.system import earlier_defaults
from samestep.tasks.traffic.readers.binary import ParquetTable, h5_table, npz_table
from samestep.tasks.traffic.readers.channels import grouped, side_by_side
from samestep.tasks.traffic.readers.columns import find_counters, find_roles
from samestep.tasks.traffic.readers.options import Options
from samestep.tasks.traffic.readers.resample import resample
from samestep.tasks.traffic.readers.table import Table, as_text, listing, quote
from samestep.tasks.traffic.readers.text import TextTable
from samestep.tasks.traffic.readers.time_columns import join_time
from samestep.tasks.traffic.readers.timeline import arrange
from samestep.tasks.traffic.readers.timestamps import parse_times
from samestep.tasks.traffic.readers.zones import Times
from samestep.tasks.traffic.series import Series, row_blocks

log = logging.getLogger(__name__)

MOST_MARKERS = 3


def read_series(path: Path, options: Options, *, is_dataset: bool = True) -> Series:
    """A new data set is refused if it looks misread. The few rows before a forecast cannot show that."""
    if not path.is_file():
        raise UserError(f"There is no file {path.absolute()}.")
    is_strict = is_dataset and not earlier_defaults.began_before(2)
    if not (channels := [str(each) for each in options.channels or ()]):
        return _read_columns(path, options, is_strict)
    with _explained(path):
        are_measures = set(channels) <= set(_table(path, options).names)
    if are_measures:
        each = {name: _read_columns(path, replace(options, columns=[name]), is_strict) for name in channels}
        return grouped(side_by_side(each, path), channels, path)
    return grouped(_read_columns(path, options, is_strict), channels, path)


def _table(path: Path, options: Options) -> Table:
    match path.suffix.lower():
        case ".parquet" | ".pq":
            return ParquetTable(path)
        case ".npz":
            return npz_table(path, bool(options.channels))
        case ".h5" | ".hdf5":
            return h5_table(path, bool(options.channels))
    return TextTable(path, options)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if isinstance(error, UserError):
            raise
        reason = "it holds pickled objects" if "pickle" in str(error) else error
        raise UserError(f"Cannot read {path} as a {path.suffix} file: {reason}.") from None


def _read_columns(path: Path, options: Options, is_strict: bool) -> Series:
    with _explained(path):
        table = _table(path, options)
        time, sensor, readings = find_roles(table, options, is_strict)
        counters = [] if time else find_counters(table)[:1]
        labels, values = table.read(time + sensor, readings + counters)
    if counters:
        _require_consecutive(values[:, -1], table.names[counters[0]], table)
        values = values[:, :-1]
    names = [table.names[column] for column in readings]
    values = _checked(values, names, table, options)
    if is_strict and not options.allow_negative:
        _refuse_markers(values, table, options)
    if not time:
        series = _from_start(values, names, path, options)
    else:
        sensor_of_row = None
        if sensor:
            sensor_of_row, names = _number_sensors(labels[len(time) :], table)
        stamps = join_time(labels[: len(time)], options.time_format)
        times = parse_times(stamps, sensor_of_row, table, options)
        series = arrange(values, names, sensor_of_row, times, table, options)
    return replace(series, is_reordered=readings != sorted(readings))


def _from_start(values: np.ndarray, names: list[str], path: Path, options: Options) -> Series:
    start, interval = options.parsed_start(), options.parsed_interval()
    if start is None or interval is None:
        raise UserError(
            f"{path} has no column of dates and times. Give its first row's time and the time between rows, "
            "such as dataset.start=2012-03-01 dataset.interval=5min. If some columns do hold the time, list "
            "them in dataset.time_columns."
        )
    if (longer := options.parsed_resample()) is None:
        return Series.regular(values, names, start, interval)
    instants = pd.date_range(start, periods=len(values), freq=interval)
    times = Times(instants.tz_localize(None), instants)
    return replace(resample(values, names, None, times, longer, path), has_timestamps=False)


def _require_consecutive(numbers: np.ndarray, name: str, table: Table) -> None:
    """Without timestamps a row's place is its time, so a dropped row would shift all that follow."""
    steps = np.diff(numbers.astype(np.float64))
    if (jumps := np.flatnonzero((steps != 1) & ~np.isnan(steps))).size:
        row = int(jumps[0]) + 1
        raise UserError(
            f"{table.where(row)}: the index {quote(name)} goes from {numbers[row - 1]:g} to {numbers[row]:g}, and "
            "there are no timestamps. Put the missing rows back with empty cells or, if no time is missing, "
            "delete that column."
        )


def _checked(values: np.ndarray, names: list[str], table: Table, options: Options) -> np.ndarray:
    """With the numbers in `dataset.missing` made NaN, and no infinities."""
    markers = [marker for marker in options.missing if isinstance(marker, int | float)]
    if markers and values.dtype.kind != "f":
        values = values.astype(np.result_type(values, np.float32))
    for rows in row_blocks(values):
        if markers:
            values[rows][np.isin(values[rows], np.array(markers, values.dtype))] = np.nan
        if (infinite := np.isinf(values[rows])).any():
            row, column = np.argwhere(infinite)[0]
            raise UserError(
                f"{table.where(rows.start + row)}, column {quote(names[column])} is infinite. "
                "If that marks a missing reading, set 'dataset.missing=[inf,-inf]'."
            )
    if options.missing and 2 * sum(np.isnan(values[rows]).sum() for rows in row_blocks(values)) > values.size:
        log.warning(
            f"With dataset.missing={list(options.missing)}, most readings of {table.path} are missing."
        )
    return values


def _refuse_markers(values: np.ndarray, table: Table, options: Options) -> None:
    """Readings that can be negative take many such values. A few that are whole or recur are codes, like -999.9."""
    counts: Counter[str] = Counter()
    for rows in row_blocks(values):
        numbers, times = np.unique(values[rows][values[rows] < 0], return_counts=True)
        if max(len(numbers), len(counts)) > MOST_MARKERS:
            return
        for number, count in zip(numbers, times, strict=True):
            counts[np.format_float_positional(number, trim="-")] += int(count)
    if len(counts) <= MOST_MARKERS and any(count > 1 or "." not in each for each, count in counts.items()):
        markers = sorted(counts, key=float, reverse=True)
        missing = ",".join([*map(str, options.missing), *markers])
        raise UserError(
            f"{table.path} has no negative reading other than {', '.join(markers)}. If that marks a missing one, "
            f"set 'dataset.missing=[{missing}]'. If it is a real reading, set dataset.allow_negative=true."
        )


def _number_sensors(columns: list[pd.Series], table: Table) -> tuple[np.ndarray, list[str]]:
    """Each row's sensor as a column number. Sensors are sorted, so that the order of rows is irrelevant."""
    first, *more = ids = [as_text(column) for column in columns]
    for column, text in zip(columns, ids, strict=True):
        if (unnamed := column.isna() | (text == "")).any():
            raise UserError(f"{table.where(int(unnamed.argmax()))} names no sensor. Give it one.")
    codes, found = pd.factorize(first.str.cat(more, sep=" ") if more else first)
    names = list(found)
    counts = np.bincount(codes)
    if rare := [name for name, count in zip(names, counts, strict=True) if 10 * count < counts.max()]:
        log.warning(f"{table.path} has few rows for {listing(rare)}. Check that no sensor is misspelt.")
    order = sorted(range(len(names)), key=lambda index: (len(names[index]), names[index]))  # 9 before 10
    return np.argsort(order)[codes], [names[index] for index in order]
