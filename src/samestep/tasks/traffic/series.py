"""A network's readings over time: what every reader gives and every data set is cut from."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date

import numpy as np
import pandas as pd

from samestep.errors import UserError

DAY = pd.Timedelta(days=1)


@dataclass(frozen=True)
class Series:
    values: np.ndarray  # [rows, sensors] in the file's own number type; NaN is a missing reading
    sensors: list[str]
    interval: pd.Timedelta
    clock: pd.DatetimeIndex  # what the local clock showed at each row
    joined: np.ndarray  # [rows - 1]: whether the next row comes one interval later, in real time
    end: pd.Timestamp  # the last row's time, with its zone if that is known
    has_timestamps: bool = False
    # If there are any, each sensor has so many columns, and `sensors` names each.
    channels: tuple[str, ...] = ()
    # If only some members were chosen: the places of those in the file, and how many that has.
    chosen: tuple[list[int], int] | None = None
    is_reordered: bool = False  # by `dataset.columns`

    @classmethod
    def regular(
        cls, values: np.ndarray, sensors: list[str], start: pd.Timestamp, interval: pd.Timedelta
    ) -> "Series":
        times = pd.date_range(start, periods=len(values), freq=interval)
        joined = np.ones(len(values) - 1, bool)
        return cls(values, sensors, interval, times.tz_localize(None), joined, times[-1])

    def select(self, columns: Sequence[int]) -> "Series":
        values = self.values.take(columns, axis=1)
        return replace(self, values=values, sensors=[self.sensors[column] for column in columns])

    @property
    def members(self) -> list[str]:
        """The sensors, each once."""
        if not self.channels:
            return self.sensors
        return [name.removesuffix(f"_{self.channels[0]}") for name in self.sensors[:: len(self.channels)]]

    def of_members(self, members: Sequence[int]) -> "Series":
        width = len(self.channels) or 1
        columns = [width * member + channel for member in members for channel in range(width)]
        places, count = self.places_in_the_file()
        return replace(self.select(columns), chosen=([places[member] for member in members], count))

    def places_in_the_file(self) -> tuple[list[int], int]:
        return self.chosen or (list(range(len(self.members))), len(self.members))

    def window_starts(self, length: int) -> np.ndarray:
        """The rows at which `length` consecutive rows begin."""
        gaps = np.concatenate([[0], np.cumsum(~self.joined)])
        return np.flatnonzero(gaps[length - 1 :] == gaps[: max(len(gaps) - length + 1, 0)])

    def origin(self) -> str:
        """Pairs the first time with the first readings, to notice a `start` that belongs to another file."""
        first = np.nan_to_num(self.values[0].astype(np.float64))
        return f"{self.clock[0].isoformat()} {hashlib.sha256(first.data).hexdigest()[:16]}"

    def refuse_start_of(self, origin: str) -> None:
        (start, readings), (other_start, other_readings) = self.origin().split(), origin.split()
        if not self.has_timestamps and start == other_start and readings != other_readings:
            raise UserError(
                f"The file has no timestamps, and dataset.start={start} is where the training file began. "
                "Give the time of this file's first row, such as dataset.start=2012-03-08T06:00."
            )

    def digest(self) -> str:
        """Of the content: the same for every spelling and format of one series."""
        digest = hashlib.sha256(repr((self.sensors, self.interval.total_seconds())).encode())
        digest.update(self.clock.as_unit("s").to_numpy().tobytes() + self.joined.tobytes())
        for rows in row_blocks(self.values):
            block = self.values[rows].astype(np.float64, order="C")
            block[np.isnan(block)] = np.nan  # NaN has many bit patterns
            digest.update(block.data)
        return digest.hexdigest()


def row_blocks(values: np.ndarray) -> Iterator[slice]:
    """Slices of about 250,000 numbers, so that a pass over a large series needs no second copy of it."""
    rows = max(1, 250_000 // values.shape[1])
    return (slice(start, start + rows) for start in range(0, len(values), rows))


def jitter(interval: pd.Timedelta) -> pd.Timedelta:
    """How early or late a logger may stamp a reading that is still on time."""
    return min(interval / 10, pd.Timedelta(seconds=30))


def slots_per_day(interval: pd.Timedelta) -> int:
    return -(-DAY // interval)


def calendar(
    clock: pd.DatetimeIndex, interval: pd.Timedelta, holidays: Sequence[date] = ()
) -> tuple[np.ndarray, np.ndarray]:
    """Each time's slot (intervals since midnight) and weekday. 0 is Monday, and a holiday is a Sunday."""
    clock = clock + jitter(interval)
    days = clock.normalize()
    weekdays = np.where(days.isin(pd.to_datetime(list(holidays))), 6, clock.day_of_week)
    return np.array((clock - days) // interval, np.int64), weekdays.astype(np.int64)


def spell(interval: pd.Timedelta) -> str:
    """An interval as `dataset.interval` takes it."""
    seconds = interval.total_seconds()
    return f"{seconds:g}s" if seconds % 60 else f"{seconds / 60:g}min"
