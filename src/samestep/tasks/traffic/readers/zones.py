"""From times as they are written to the local clock and the real instant of each row."""

from dataclasses import dataclass
from datetime import timezone

import numpy as np
import pandas as pd

from samestep.errors import UserError
from samestep.tasks.traffic.readers.options import Options
from samestep.tasks.traffic.readers.table import Table


@dataclass(frozen=True)
class Times:
    clock: pd.DatetimeIndex
    instant: pd.DatetimeIndex  # with a zone if the file or the settings give one; otherwise the clock

    def take(self, rows: np.ndarray) -> "Times":
        return Times(self.clock[rows], self.instant[rows])


def in_zone(
    written: pd.DatetimeIndex,
    offsets: pd.TimedeltaIndex | None,
    sensors: np.ndarray | None,
    table: Table,
    options: Options,
) -> Times:
    """`offsets` are those from UTC, if the rows state them."""
    zone = options.zone()
    if written.tz is not None:
        instant = written.tz_convert(zone or written.tz)
    elif offsets is not None:
        instant = (written - offsets).tz_localize("UTC")
        if zone is None:
            return Times(written, instant.tz_convert(timezone(offsets[int(instant.argmax())])))
        instant = instant.tz_convert(zone)
    else:
        instant = written if zone is None else _localize(written, sensors, table, options)
    return Times(instant.tz_localize(None), instant)


def _localize(
    clock: pd.DatetimeIndex, sensors: np.ndarray | None, table: Table, options: Options
) -> pd.DatetimeIndex:
    """When the clock goes back, only the order of the rows tells the first 01:30 from the second."""
    zone = options.zone()
    summer = np.ones(len(clock), bool)
    early = clock.tz_localize(zone, ambiguous=summer, nonexistent="NaT")
    if early.hasnans:
        row = int(np.argmax(early.isna()))
        raise UserError(
            f"{table.where(row)}: clocks in {zone} skipped {clock[row]}, so the file is not in that local "
            "time. Change dataset.timezone, or leave it out."
        )
    rows = np.flatnonzero(early != clock.tz_localize(zone, ambiguous=~summer))
    repeated = pd.DataFrame({"clock": clock[rows], "sensor": 0 if sensors is None else sensors[rows]}, rows)
    for _, night in repeated.groupby(["sensor", repeated["clock"].dt.date]):
        if (night["clock"].diff() < pd.Timedelta(0)).mean() > 0.5:  # newest first
            night = night[::-1]
        turns = (night["clock"].diff() <= pd.Timedelta(0)).cumsum()
        if turns.max() > 1:
            raise UserError(
                f"{table.where(int(night.index[0]))}: clocks in {zone} showed {night['clock'].iloc[0]} "
                "twice, and that hour's rows are out of order. Put them in order, or drop dataset.timezone."
            )
        summer[night.index] = turns == 0
    return clock.tz_localize(zone, ambiguous=summer)
