"""Makes irregular times regular: `dataset.resample`."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd

from samestep.tasks.traffic.readers.zones import Times
from samestep.tasks.traffic.series import Series, spell

log = logging.getLogger(__name__)

LONGEST_HOLE = 6  # so many intervals without a row are missing readings, and more are a gap
USUAL = pd.to_timedelta([1, 10, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400], unit="s")


def resample(
    values: np.ndarray,
    sensors: list[str],
    sensor_of_row: np.ndarray | None,
    times: Times,
    interval: pd.Timedelta,
    path: Path,
) -> Series:
    """Each sensor's mean in each interval of the local day, stamped with the interval's start."""
    clock = times.clock.floor(interval)
    # A clock change falls between intervals that divide an hour. Longer ones follow the local clock.
    starts = clock if pd.Timedelta(hours=1) % interval else times.instant - (times.clock - clock)
    if sensor_of_row is None:
        means = pd.DataFrame(values, copy=False).groupby(starts).mean()
    else:
        means = pd.Series(values[:, 0]).groupby([starts, sensor_of_row]).mean().unstack()

    filled = pd.DatetimeIndex(means.index)
    steps = filled[1:] - filled[:-1]
    index = filled
    for count in range(1, LONGEST_HOLE + 1):
        in_hole = (count * interval < steps) & (steps <= (LONGEST_HOLE + 1) * interval)
        index = pd.DatetimeIndex(index.union(filled[:-1][in_hole] + count * interval))
    if 2 * len(filled) < len(index):
        log.warning(
            f"dataset.resample={spell(interval)}: most intervals have no row of {path}. Choose longer ones."
        )

    ahead = pd.Series(clock - starts.tz_localize(None)).groupby(starts).first().reindex(index).ffill()
    local = index.tz_localize(None) + pd.TimedeltaIndex(ahead)
    joined = np.array(index[1:] - index[:-1] == interval)
    regular = means.reindex(index).to_numpy().copy()
    return Series(regular, sensors, interval, local, joined, index[-1], has_timestamps=True)


def advice(times: Times, sensor_of_row: np.ndarray | None) -> str:
    """The setting that gives most intervals a row of each sensor."""
    rows = pd.DataFrame({"time": times.clock, "sensor": 0 if sensor_of_row is None else sensor_of_row})
    step = rows.drop_duplicates().sort_values("time").groupby("sensor")["time"].diff().median()
    return f"dataset.resample={spell(min(USUAL[step * 0.9 <= USUAL], default=USUAL[-1]))}"
