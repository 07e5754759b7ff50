"""Finds what a table's columns hold (the time, a sensor id, readings) and reads it as a `Series`."""

import logging
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from samestep.errors import UserError
from samestep.tasks.traffic.readers import numbers as spelling
from samestep.tasks.traffic.readers.binary import ParquetTable, h5_table, npz_table
from samestep.tasks.traffic.readers.options import Options
from samestep.tasks.traffic.readers.table import Table, listing, quote
from samestep.tasks.traffic.readers.text import TextTable
from samestep.tasks.traffic.readers.timeline import arrange
from samestep.tasks.traffic.readers.timestamps import TIME_NAME, TIME_OF_DAY, looks_like_time, parse_times
from samestep.tasks.traffic.series import Series, row_blocks

log = logging.getLogger(__name__)

BINARY = {
    ".parquet": ParquetTable,
    ".pq": ParquetTable,
    ".npz": npz_table,
    ".h5": h5_table,
    ".hdf5": h5_table,
}
SENSOR_NAME = re.compile(r"(?i)id|(sensor|station|detector|node|site|location|link|segment)[ _]?(id|name)?")
COUNTER_NAME = re.compile(r"(?i)|#|index|idx|id|no\.?|row|step|t|time|time.?step|unnamed: \d+")
PEMS_BOOKKEEPING = ("# Lane Points", "% Observed")


def read_series(path: Path, options: Options) -> Series:
    if not path.is_file():
        raise UserError(f"There is no file {path.absolute()}.")
    try:
        opener = BINARY.get(path.suffix.lower())
        table = opener(path) if opener else TextTable(path, options)
        time, sensor, readings = _roles(table, options)
        counters = [] if time else _counters(table)[:1]
        labels, values = table.read(time + sensor, readings + counters)
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if isinstance(error, UserError):
            raise
        reason = "it holds pickled objects" if "pickle" in str(error) else error
        raise UserError(f"Cannot read {path} as a {path.suffix} file: {reason}.") from None
    if counters:
        _require_consecutive(values[:, -1], table.names[counters[0]], table)
        values = values[:, :-1]
    names = [table.names[column] for column in readings]
    values = _checked(values, names, table, options)
    if not time:
        start, interval = options.parsed_start(), options.parsed_interval()
        if start is None or interval is None:
            raise UserError(
                f"{path} has no column of dates and times. Give its first row's time and the time between "
                "rows, such as dataset.start=2012-03-01 dataset.interval=5min."
            )
        return Series.regular(values, names, start, interval)
    sensor_of_row = None
    if sensor:
        sensor_of_row, names = _number_sensors(labels.pop(), table)
    times = parse_times(labels, sensor_of_row, table, options)
    return arrange(values, names, sensor_of_row, times, table, options)


def _roles(table: Table, options: Options) -> tuple[list[int], list[int], list[int]]:
    """The columns of the time (none, one, or date and time of day), the sensor id (none or one), readings."""
    if not table.names or table.head(0).empty:
        raise UserError(f"{table.path} has no rows of readings.")
    labels, counters = table.label_columns(), _counters(table)
    # With columns and a start, a "time" of minutes or hours since the start can be left out.
    by_name = options.columns is None or options.start is None
    time = _time_columns(table, labels, counters, by_name)
    rest = [column for column in range(len(table.names)) if column not in time + counters]
    chosen = rest
    if options.columns is not None:
        chosen = [column for column in _find(table, "columns", list(options.columns)) if column not in time]
    if options.sensor_column is not None:
        sensor = _find(table, "sensor_column", [options.sensor_column])
    elif not time:
        sensor = []
    elif options.columns is None or len(chosen) < 2:
        sensor = _sensor_column(table, time, rest, labels)
    else:  # several sensors, or [time, sensor, value]
        named = SENSOR_NAME.fullmatch(table.names[chosen[0]]) and _repeats(table, chosen[:1])
        long = len(chosen) == 2 and (chosen[0] in labels or _repeats(table, time) or named)
        sensor = chosen[:1] if long else []
    readings = [column for column in chosen if column not in sensor]
    if options.columns is None:
        readings = _likely_readings(table, readings, labels if sensor else [])

    names = [table.names[column] for column in readings]
    if not names:
        raise UserError(f"{table.path} has no readings in {listing(table.names)}. Check dataset.columns.")
    if sensor and not time:
        raise UserError(f"{table.path} has a row per sensor but no column of dates and times.")
    if sensor and len(names) > 1:
        raise UserError(
            f"{table.path} has a row per time and {quote(table.names[sensor[0]])}, and several columns of "
            f"numbers: {listing(names)}. Name the one to forecast in dataset.columns."
        )
    name, count = Counter(names).most_common(1)[0]
    if count > 1 or "" in names:
        problem = f"{count} columns named {quote(name)}" if count > 1 else "a column without a name"
        raise UserError(f"{table.path} has {problem}. Name each sensor once, or choose with dataset.columns.")
    return time, sensor, readings


def _time_columns(table: Table, labels: list[int], counters: list[int], by_name: bool) -> list[int]:
    def mostly(column: int, test: Callable[[str], object]) -> bool:
        return bool(np.mean([bool(test(str(cell))) for cell in table.head(column)]) > 0.5)

    dates = [column for column in labels if mostly(column, looks_like_time)]
    if not dates and by_name:  # numbers are a time only if the name says so
        named = (column for column, name in enumerate(table.names) if TIME_NAME.fullmatch(name))
        dates = [column for column in named if column not in counters]
    hours = [column for column in labels if column not in dates[:1] and mostly(column, TIME_OF_DAY.fullmatch)]
    return dates[:1] + hours[:1] if dates else []


def _sensor_column(table: Table, time: list[int], rest: list[int], labels: list[int]) -> list[int]:
    """The column named like a sensor id, or else the one column of text beside one of numbers."""
    named = [column for column in rest if SENSOR_NAME.fullmatch(table.names[column])]
    if named and len(rest) > 1:
        return named[:1]
    text = [column for column in rest if column in labels]
    return (
        text if (len(text), len(rest)) == (1, 2) and (_repeats(table, time) or _repeats(table, text)) else []
    )


def _repeats(table: Table, columns: list[int]) -> bool:
    """The first rows of a long file repeat their time or their sensor, nearly always."""
    return bool(pd.concat([table.head(column) for column in columns], axis=1).duplicated().mean() > 0.45)


def _counters(table: Table) -> list[int]:
    labels = table.label_columns()
    return [
        column
        for column, name in enumerate(table.names)
        if COUNTER_NAME.fullmatch(name) and column not in labels and _counts_rows(table.head(column), name)
    ]


def _counts_rows(head: pd.Series, name: str) -> bool:
    """An index that pandas or a database wrote: distinct whole numbers, in any order if pandas named it."""
    numbers = pd.to_numeric(head, errors="coerce")
    if not ((numbers % 1 == 0).all() and numbers.is_unique and numbers.max() < 1e7):
        return False
    if re.fullmatch(r"(?i)|index|unnamed: \d+", name):
        return True
    return bool((numbers.diff()[1:].abs() == 1).mean() > 0.8 and len(numbers) > 12)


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


def _likely_readings(table: Table, columns: list[int], texts: list[int]) -> list[int]:
    """In a long file, a column of `texts` is a remark, unless it has numbers too."""
    remarks = [c for c in texts if not any(spelling.readings(str(cell)) for cell in table.head(c))]
    skipped = [column for column in columns if column in remarks or table.names[column] in PEMS_BOOKKEEPING]
    if names := [table.names[column] for column in skipped]:
        log.warning(f"{table.path}: left out {listing(names)}, which are no sensors. See dataset.columns.")
    return [
        column
        for column in columns
        if column not in skipped and (table.names[column] or table.head(column).fillna("").astype(bool).any())
    ]


def _find(table: Table, key: str, wanted: list[str | int]) -> list[int]:
    places = {name: column for column, name in enumerate(table.names)}
    counts = Counter(table.names)
    for name in map(str, wanted):
        if counts[name] != 1:
            raise UserError(
                f"dataset.{key}: {table.path} has {counts[name] or 'no'} columns named {quote(name)}. "
                f"Its columns are {listing(table.names)}."
            )
    return [places[str(name)] for name in wanted]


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
    return values


def _number_sensors(ids: pd.Series, table: Table) -> tuple[np.ndarray, list[str]]:
    """Each row's sensor as a column number. Sensors are sorted, so that the order of rows is irrelevant."""
    codes, found = pd.factorize(ids)
    names = [str(name).removesuffix(".0") if ids.dtype.kind == "f" else str(name) for name in found]
    if (unnamed := (codes < 0) | (codes == (names.index("") if "" in names else -1))).any():
        raise UserError(f"{table.where(int(np.argmax(unnamed)))} names no sensor. Complete or delete it.")
    counts = np.bincount(codes)
    if rare := [name for name, count in zip(names, counts, strict=True) if 10 * count < counts.max()]:
        log.warning(f"{table.path} has few rows for {listing(rare)}. Check that no sensor is misspelt.")
    order = sorted(range(len(names)), key=lambda index: (len(names[index]), names[index]))  # 9 before 10
    return np.argsort(order)[codes], [names[index] for index in order]
