"""Puts timestamped rows in order, merges repeats, and finds the interval and the gaps."""

import numpy as np
import pandas as pd

from samestep.errors import UserError
from samestep.tasks.traffic.readers.options import Options
from samestep.tasks.traffic.readers.table import Table
from samestep.tasks.traffic.readers.timestamps import Times
from samestep.tasks.traffic.series import DAY, Series, jitter, row_blocks, spell

HOUR = pd.Timedelta(hours=1)


def arrange(
    values: np.ndarray,
    sensors: list[str],
    sensor_of_row: np.ndarray | None,
    times: Times,
    table: Table,
    options: Options,
) -> Series:
    """`values` has a column per sensor, or one column and a `sensor_of_row`. It is reordered in place."""
    ticks = times.instant if times.instant.tz is None else times.instant.tz_convert(None)
    _, firsts, step_of_row = np.unique(ticks.to_numpy(), return_index=True, return_inverse=True)
    if (
        sensor_of_row is not None
        and len(sensors) > 1
        and len(values) <= len(firsts) * max(1, len(sensors) / 20)
    ):
        raise UserError(
            f"{table.path} seems to have a row per time and sensor, but its {len(sensors)} sensors hardly "
            "ever share a time. Round the times to the interval. If each column is a sensor, list them in "
            "dataset.columns."
        )
    keys = step_of_row if sensor_of_row is None else step_of_row * len(sensors) + sensor_of_row
    kept, conflicts = _one_row_per_key(keys, values, times, table, options)
    if sensor_of_row is not None:
        wide = np.full((len(firsts), len(sensors)), np.nan, np.result_type(values, np.float32))
        wide.reshape(-1)[keys[kept]] = values[kept, 0]
        values = wide
    elif not np.array_equal(kept, np.arange(len(values))):
        for columns in row_blocks(values.T):
            values[: len(kept), columns] = values[kept, columns]
        values = values[: len(kept)]

    instants, clock = times.instant[firsts], times.clock[firsts]
    steps = pd.TimedeltaIndex(instants[1:] - instants[:-1])
    interval = _interval(steps, firsts, table, options)
    if interval == DAY:  # a day is 23 or 25 hours long when the clock changes
        steps = pd.TimedeltaIndex(clock[1:] - clock[:-1])
    if (early := steps < interval - jitter(interval)).any():
        step = int(np.argmax(early))
        raise UserError(
            f"{table.where(firsts[step + 1])}: {clock[step + 1]} is only {spell(steps[step])} after "
            f"{table.row_name(firsts[step])}, but the interval is {spell(interval)}. "
            "Resample the file to regular times, or set dataset.interval."
        )
    joined = np.array(steps <= interval + jitter(interval))
    _cut_repeated_hours(joined, np.unique(step_of_row[conflicts]), interval)
    return Series(values, sensors, interval, clock, joined, instants[-1], has_timestamps=True)


def _one_row_per_key(
    keys: np.ndarray, values: np.ndarray, times: Times, table: Table, options: Options
) -> tuple[np.ndarray, np.ndarray]:
    """The rows to keep, in the order of their keys, and the rows that contradict an earlier one."""
    order = np.argsort(keys, kind="stable")
    repeats = np.diff(keys[order]) == 0
    earlier, later = order[:-1][repeats], order[1:][repeats]
    differs = np.zeros(len(later), bool)
    for pairs in row_blocks(values[: len(later)]):
        old, new = values[earlier[pairs]], values[later[pairs]]
        differs[pairs] = ((old != new) & ~(np.isnan(old) & np.isnan(new))).any(axis=1)
    if differs.any() and options.duplicates is None:
        pair = int(np.argmax(differs))
        raise UserError(
            f"{table.where(later[pair])} repeats the time {times.clock[later[pair]]} of "
            f"{table.row_name(earlier[pair])} with other readings. Keep one with dataset.duplicates=first or "
            "dataset.duplicates=last. If the clock went back there, set dataset.timezone; if each row is one "
            "sensor's, set dataset.sensor_column."
        )
    keep = np.append(~repeats, True) if options.duplicates == "last" else np.append(True, ~repeats)
    return order[keep], later[differs]


def _interval(steps: pd.TimedeltaIndex, rows: np.ndarray, table: Table, options: Options) -> pd.Timedelta:
    given = options.parsed_interval()
    if steps.empty:
        raise UserError(f"{table.path} has readings for one time only, too few for a window.")
    if given is not None:
        if steps.min() > given + jitter(given):
            raise UserError(
                f"dataset.interval={options.interval} does not fit {table.path}, whose rows are at least "
                f"{spell(steps.min())} apart. Leave dataset.interval out."
            )
        return given
    counts = steps.round("s").value_counts().sort_index()
    usual = counts.index[int(counts.argmax())]
    if counts.max() < len(steps) / 2 and abs(usual - usual.round("min")) <= jitter(usual):
        usual = usual.round("min")  # stamps that wander by seconds
    if not pd.Timedelta(seconds=1) <= usual <= DAY:
        raise UserError(
            f"{table.where(rows[1])}: most rows are {usual} apart, but the interval must be a second to a "
            "day. If days and months were swapped, change dataset.day_first."
        )
    return usual


def _cut_repeated_hours(joined: np.ndarray, conflicts: np.ndarray, interval: pd.Timedelta) -> None:
    """A whole hour of conflicts is a clock that went back: the hour that was dropped leaves a gap."""
    for run in np.split(conflicts, np.flatnonzero(np.diff(conflicts) > 1) + 1):
        if len(run) * interval == HOUR:
            joined[[edge for edge in (run[0] - 1, run[-1]) if 0 <= edge < len(joined)]] = False
