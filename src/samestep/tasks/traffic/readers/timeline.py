"""Puts timestamped rows in order, and finds the interval and the gaps."""

import numpy as np
import pandas as pd

from samestep.errors import UserError
from samestep.tasks.traffic.readers import resample
from samestep.tasks.traffic.readers.duplicates import rows_to_keep
from samestep.tasks.traffic.readers.options import Options
from samestep.tasks.traffic.readers.table import Table
from samestep.tasks.traffic.readers.zones import Times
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
    keys = step_of_row if sensor_of_row is None else step_of_row * len(sensors) + sensor_of_row
    kept, conflicts = rows_to_keep(keys, values, times.clock, table, options)
    if (interval := options.parsed_resample()) is not None:
        of_kept = None if sensor_of_row is None else sensor_of_row[kept]
        return resample.resample(values[kept], sensors, of_kept, times.take(kept), interval, table.path)

    if sensor_of_row is not None:
        if len(sensors) > 1 and len(values) <= len(firsts) * max(1, len(sensors) / 20):
            raise UserError(
                f"{table.path} seems to have a row per time and sensor, but its {len(sensors)} sensors "
                "hardly ever share a time. If each column is a sensor, list them in dataset.columns. If "
                "another column holds the sensors' ids, set dataset.sensor_column. If each sensor has its "
                f"own times, set {resample.advice(times, sensor_of_row)}."
            )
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
            f"To average the rows of each interval, set {resample.advice(times, sensor_of_row)}."
        )
    joined = np.array(steps <= interval + jitter(interval))
    if options.interval is None and joined.mean() < 0.25:
        raise UserError(
            f"{table.path} has irregular times: even the most usual step, {spell(interval)}, is rare. To "
            f"average the rows of each interval, set {resample.advice(times, sensor_of_row)}."
        )
    _cut_repeated_hours(joined, np.unique(step_of_row[conflicts]), interval)
    return Series(values, sensors, interval, clock, joined, instants[-1], has_timestamps=True)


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
            "day. If days and months were swapped, change dataset.day_first. To average rows that are "
            "closer, set dataset.resample."
        )
    return usual


def _cut_repeated_hours(joined: np.ndarray, conflicts: np.ndarray, interval: pd.Timedelta) -> None:
    """A whole hour of conflicts is a clock that went back: the hour that was dropped leaves a gap."""
    for run in np.split(conflicts, np.flatnonzero(np.diff(conflicts) > 1) + 1):
        if len(run) * interval == HOUR:
            joined[[edge for edge in (run[0] - 1, run[-1]) if 0 <= edge < len(joined)]] = False
