"""Chooses among the rows that have the same time and sensor."""

import logging

import numpy as np
import pandas as pd

from samestep.errors import UserError
from samestep.tasks.traffic.readers.options import Options
from samestep.tasks.traffic.readers.table import Table, listing
from samestep.tasks.traffic.series import row_blocks

log = logging.getLogger(__name__)


def rows_to_keep(
    keys: np.ndarray, values: np.ndarray, clock: pd.DatetimeIndex, table: Table, options: Options
) -> tuple[np.ndarray, np.ndarray]:
    """The rows to keep, in the order of their keys, and the rows that contradict an earlier one."""
    order = np.argsort(keys, kind="stable")
    repeats = np.diff(keys[order]) == 0
    earlier, later = order[:-1][repeats], order[1:][repeats]
    differs = np.zeros(len(later), bool)
    for pairs in row_blocks(values[: len(later)]):
        old, new = values[earlier[pairs]], values[later[pairs]]
        differs[pairs] = ((old != new) & ~(np.isnan(old) & np.isnan(new))).any(axis=1)

    # So many conflicts are no accident: a column that tells the rows apart has been overlooked.
    contested = np.isin(keys[later], keys[later[differs]]).sum()
    many = 3 * contested > len(keys)
    cause = (
        f"{contested:,} of its {len(keys):,} rows repeat a time. If they are other sensors', name the column "
        "or columns of their ids in dataset.sensor_column. If the time is split over columns, list them in "
        f"dataset.time_columns. The columns are {listing(table.names)}."
    )
    if differs.any() and not (options.duplicates or options.resample):
        pair = int(np.argmax(differs))
        advice = (
            "Keep one with dataset.duplicates=first or dataset.duplicates=last. If the clock went back "
            "there, set dataset.timezone; if each row is one sensor's, set dataset.sensor_column."
        )
        raise UserError(
            f"{table.where(later[pair])} repeats the time {clock[later[pair]]} of "
            f"{table.row_name(earlier[pair])} with other readings. {cause if many else advice}"
        )
    if many and options.duplicates:
        log.warning(f"dataset.duplicates={options.duplicates} drops much of {table.path}: {cause}")
    elif many:
        log.warning(f"dataset.resample={options.resample} averages rows of one time in {table.path}: {cause}")
    if not options.duplicates:
        repeats[repeats] = ~differs  # those that differ are averaged
    keep = np.append(~repeats, True) if options.duplicates == "last" else np.append(True, ~repeats)
    return order[keep], later[differs]
