"""The `dataset.*` settings that say how to read a file. conf/dataset/traffic_file.yaml explains each."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from zoneinfo import ZoneInfo

import pandas as pd

from samestep.errors import UserError
from samestep.tasks.traffic.series import DAY

CHOICES = {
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
    sensor_column: str | None = None
    timezone: str | None = None
    day_first: bool | None = None
    decimal: str | None = None
    missing: Sequence[str | float] = ()
    duplicates: str | None = None
    empty_rows: str | None = None

    def __post_init__(self) -> None:
        for key, choices in CHOICES.items():
            if (value := getattr(self, key)) is not None and value not in choices:
                raise UserError(f"dataset.{key}={value} must be {choices[0]} or {choices[1]}.")
        for key in ("columns", "missing"):
            value = getattr(self, key)
            if value is not None and (isinstance(value, str) or not isinstance(value, Sequence)):
                raise UserError(f"dataset.{key}={value} must be a list: 'dataset.{key}=[{value}]'.")
        self.parsed_start()
        self.parsed_interval()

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
        if self.interval is None:
            return None
        try:
            interval = pd.Timedelta(self.interval)
        except ValueError:
            interval = pd.Timedelta(0)
        if not pd.Timedelta(seconds=1) <= interval <= DAY:  # a bare number would be nanoseconds
            raise UserError(
                f"dataset.interval={self.interval} must be a second to a day, with its unit: 30s, 5min, 1h."
            )
        return interval
