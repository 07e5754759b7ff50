"""The `dataset.*` settings that say how to read a file. conf/dataset/traffic_file.yaml explains each."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from zoneinfo import ZoneInfo

import pandas as pd

from samestep.errors import UserError
from samestep.tasks.traffic.readers.numbers import MISSING
from samestep.tasks.traffic.series import DAY

CHOICES = {
    "allow_negative": (True, False),
    "day_first": (True, False),
    "decimal": ("point", "comma"),
    "duplicates": ("first", "last"),
    "empty_rows": ("skip", "missing"),
}


@dataclass(frozen=True)
class Options:
    start: str | None = None
    interval: str | None = None
    columns: Sequence[str | int] | None = None
    sensor_column: str | list[str] | None = None
    timezone: str | None = None
    day_first: bool | None = None
    decimal: str | None = None
    missing: Sequence[str | float] = ()
    duplicates: str | None = None
    empty_rows: str | None = None
    time_columns: Sequence[str | int] | None = None
    time_format: str | None = None
    resample: str | None = None
    allow_negative: bool | None = None
    channels: Sequence[str | int] | None = None

    def __post_init__(self) -> None:
        for key, choices in CHOICES.items():
            if (value := getattr(self, key)) is not None and value not in choices:
                raise UserError(f"dataset.{key}={value} must be {choices[0]} or {choices[1]}.")
        for key in ("columns", "missing", "time_columns", "channels"):
            value = getattr(self, key)
            if value is not None and (isinstance(value, str) or not isinstance(value, Sequence)):
                raise UserError(f"dataset.{key}={value} must be a list: 'dataset.{key}=[{value}]'.")
        if self.channels and len(set(map(str, self.channels))) < len(self.channels):
            raise UserError(f"dataset.channels={self.channels} names a channel twice.")
        self.parsed_start()
        self.parsed_interval()
        self.parsed_resample()
        if self.time_format is not None:
            _check_time_format(str(self.time_format))

    def missing_cells(self) -> list[str]:
        return [*MISSING, *(str(cell).strip().lower() for cell in self.missing)]

    def zone(self) -> ZoneInfo | None:
        try:
            return None if self.timezone is None else ZoneInfo(str(self.timezone))
        except (KeyError, ValueError, OSError):
            raise UserError(
                f"dataset.timezone={self.timezone} is not a time zone. Use a name like America/Los_Angeles."
            ) from None

    def parsed_start(self) -> pd.Timestamp | None:
        zone = self.zone()
        if self.start is None:
            return None
        problem = f"dataset.start={self.start} is not a time. Write it like 2012-03-01 or 2012-03-01T06:30."
        if not re.match(r"\d{4}-\d\d?-\d", str(self.start)):
            raise UserError(problem)
        try:
            start = pd.Timestamp(self.start)
            if zone is None:
                return start
            return start.tz_convert(zone) if start.tz else start.tz_localize(zone)
        except ValueError as error:
            raise UserError(f"{problem} ({error})") from None

    def parsed_interval(self) -> pd.Timedelta | None:
        return None if self.interval is None else _duration("interval", self.interval)

    def parsed_resample(self) -> pd.Timedelta | None:
        if self.resample is None:
            return None
        if DAY % (interval := _duration("resample", self.resample)):
            raise UserError(f"dataset.resample={self.resample} must divide a day, as 5min, 1h and 1D do.")
        return interval


def _duration(key: str, value: str) -> pd.Timedelta:
    try:
        duration = pd.Timedelta(value)
    except ValueError:
        duration = pd.Timedelta(0)
    if not pd.Timedelta(seconds=1) <= duration <= DAY:  # a bare number would be nanoseconds
        raise UserError(f"dataset.{key}={value} must be a second to a day, with its unit: 30s, 5min, 1h.")
    return duration


def _check_time_format(time_format: str) -> None:
    """pandas would put a time without a date in 1900, and ignore %p beside %H."""
    problem = (
        f"dataset.time_format={time_format!r} must spell a date in strftime's codes, like '%d.%m.%Y %H:%M'"
    )
    if not (re.search("%[YyG]", time_format) and re.search("%[djaAuw]", time_format)):
        raise UserError(f"{problem}. It lacks the year or the day.")
    if ("%I" in time_format) != ("%p" in time_format):
        raise UserError(f"{problem}. %I and %p go together, and %H stands alone.")
    if "%Z" in time_format:
        raise UserError(f"{problem}. In place of %Z, end it with * and set dataset.timezone.")
    try:
        pd.to_datetime(["?"], format=time_format, errors="coerce")
    except (ValueError, re.error) as error:
        raise UserError(f"{problem}: {error}. %m is the month, and %M the minute.") from None
