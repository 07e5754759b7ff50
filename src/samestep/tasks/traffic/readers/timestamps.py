"""From a column of times, however spelled, to the local clock and the real instant of each row."""

import re
import warnings
from dataclasses import dataclass
from datetime import timezone

import numpy as np
import pandas as pd

from samestep.errors import UserError
from samestep.tasks.traffic.readers.options import Options
from samestep.tasks.traffic.readers.table import Table, quote

TIME_NAME = re.compile(r"(?i)(date|times?|date.?time|time.?stamps?|ts|epoch|unix.?time)([ _(].*)?")
MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE = re.compile(
    r"(?i)(?:[a-z]{3,9},? )?"  # a weekday
    r"(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](?:\d{4}|\d\d)|\d{8}(?=[T ]\d)"
    rf"|\d\d?(?:\.|st|nd|rd|th)?[- /]?{MONTH},?[- /]?(?:\d{{4}}|\d\d)|\d{{4}}[- /]{MONTH}[- /]\d\d?"
    rf"|{MONTH} +\d\d?(?:st|nd|rd|th)?,? \d{{4}})(?:[T ,_].*|\.?)"
)
TIME_OF_DAY = re.compile(r"(?i)\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)? ?(?:[ap]\.?m\.?|z|[-+][\d:]+)?")
YEAR_LAST = r"^(?:[A-Za-z]{3,9},? )?(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)(?!\d)[.,]?(.*)$"
OFFSET = r"^(.*[T ]\d\d?:?\d\d[\d:.,]*(?: ?[AaPp][Mm])?) ?(Z|UTC|GMT|(?:UTC|GMT)?([-+])(\d\d):?(\d\d)?)$"


@dataclass(frozen=True)
class Times:
    clock: pd.DatetimeIndex
    instant: pd.DatetimeIndex  # with a zone if the file or the settings give one; otherwise the clock


def looks_like_time(cell: object) -> bool:
    text = str(cell).strip()
    return len(text) < 80 and bool(DATE.fullmatch(text))


def from_epoch(column: pd.Series) -> pd.Series | None:
    """Unix times from 1973 to 2286, in any unit, or None if the numbers are something else."""
    for unit, scale in {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}.items():
        if len(column) and column.between(1e8 * scale, 1e10 * scale).all():
            return pd.to_datetime(column, unit=unit)
    return None


def parse_times(
    columns: list[pd.Series], sensors: np.ndarray | None, table: Table, options: Options
) -> Times:
    """`columns` is one column of times, or one of dates and one of times of day."""
    column = columns[0] if len(columns) == 1 else columns[0].astype("str") + " " + columns[1].astype("str")
    codes, cells = pd.factorize(column, use_na_sentinel=False)  # a long file repeats each time
    parser = _Parser(pd.Series(cells), codes, table, options)
    written, offsets = parser.parse()
    clock, zone = pd.DatetimeIndex(written).as_unit("us")[codes], options.zone()
    if clock.tz is not None:
        instant = clock.tz_convert(zone or clock.tz)
    elif offsets is not None:
        instant = (clock - pd.TimedeltaIndex(offsets)[codes]).tz_localize("UTC")
        if zone is None:
            last = (clock - instant.tz_localize(None))[int(instant.argmax())]
            return Times(clock, instant.tz_convert(timezone(last)))
        instant = instant.tz_convert(zone)
    else:
        instant = clock if zone is None else _localize(clock, sensors, table, options)
    return Times(instant.tz_localize(None), instant)


@dataclass(frozen=True)
class _Parser:
    cells: pd.Series  # each distinct cell once
    codes: np.ndarray  # for each row, its place in `cells`
    table: Table
    options: Options

    def parse(self) -> tuple[pd.Series, pd.Series | None]:
        """The times as written, and their offsets from UTC if they state them."""
        advice = "is not a date and time. Write it like 2012-03-01 06:30, or delete the row."
        self.refuse(self.cells.isna(), advice)
        if self.cells.dtype.kind == "M":
            return self.cells, None
        text = self.cells.astype("str").str.replace("[\\s\u00a0\u202f]+", " ", regex=True).str.strip()
        if (numbers := pd.to_numeric(text, errors="coerce")).notna().all():
            return self.from_numbers(text, numbers), None
        self.refuse(~text.map(looks_like_time), advice)
        text, offsets = self.split_offsets(self.year_first(text))
        day_end = text.str.contains(r"[T ]24:00(?::00)?$")
        text = text.str.replace(r"([T ])24:00", r"\g<1>00:00", regex=True).where(day_end, text)
        # A zone's abbreviation names no one offset, and a lenient parser would drop it.
        self.refuse(
            text.str.contains(r"(?i):\d\d(?: ?[ap]\.?m\.?)? ?(?:[a-z]{3,}|[-+]\d)"),
            "names its time zone. Write an offset such as -08:00, or none and set dataset.timezone.",
        )
        times = pd.to_datetime(text, format="ISO8601", errors="coerce")
        if times.isna().any():
            with warnings.catch_warnings(action="ignore"):
                others = pd.to_datetime(text[times.isna()], format="mixed", errors="coerce")
            times = times.dt.as_unit("us").fillna(others.dt.as_unit("us"))
        self.refuse(times.isna(), advice)
        return times + pd.to_timedelta(day_end.astype(int), unit="D"), offsets

    def from_numbers(self, text: pd.Series, numbers: pd.Series) -> pd.Series:
        compact = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}.get(len(text.iloc[0]))
        if compact and (times := pd.to_datetime(text, format=compact, errors="coerce")).notna().all():
            return times
        if (epoch := from_epoch(numbers)) is not None:
            return epoch.dt.tz_localize("UTC")
        self.refuse(
            ~numbers.between(30_000, 80_000),
            "is neither a date, a Unix time nor a spreadsheet's day number. Write it like 2012-03-01 06:30, "
            "or give dataset.start, dataset.interval and the sensors' dataset.columns.",
        )
        return pd.to_datetime(numbers, unit="D", origin="1899-12-30").dt.round("s")

    def year_first(self, text: pd.Series) -> pd.Series:
        """Rewrites 01/03/2012 as 2012-03-01 or 2012-01-03, by the setting or by the file's other dates."""
        parts = text.str.extract(YEAR_LAST).dropna()
        if parts.empty:
            return text
        first, second, year = (parts[index].astype(int) for index in range(3))
        if year.nunique() > max(first.nunique(), 1) and year.max() < 32:
            self.refuse(year >= 0, "may begin or end with its year. Write years with four digits.")
        day_first = self.options.day_first
        if day_first is None and (first > 12).any() != (second > 12).any():
            day_first = bool((first > 12).any())
        if day_first is None:
            self.refuse(second > 12, "is month-first, but other dates are day-first. Spell all alike.")
            self.refuse(
                first != second, "could be day-first or month-first. Set dataset.day_first=true or false."
            )
        day, month = (first, second) if day_first else (second, first)
        self.refuse(month > 12, f"does not fit dataset.day_first={str(day_first).lower()}.")
        year = year.where(year > 99, year + np.where(year < 69, 2000, 1900))
        dates = year.astype("str") + "-" + month.astype("str") + "-" + day.astype("str") + parts[3]
        return dates.reindex(text.index).fillna(text)

    def split_offsets(self, text: pd.Series) -> tuple[pd.Series, pd.Series | None]:
        parts = text.str.extract(OFFSET)
        if parts[0].isna().all():
            return text, None
        self.refuse(parts[0].isna(), "has no offset from UTC, but other rows have. Spell all alike.")
        minutes = 60 * parts[3].fillna("0").astype(int) + parts[4].fillna("0").astype(int)
        self.refuse(
            (minutes > 14 * 60) | (minutes.nunique() > 4),
            "seems to be a range of times, not a time and its offset from UTC. Keep only the range's start.",
        )
        return parts[0], pd.to_timedelta(minutes.where(parts[2] != "-", -minutes), unit="min")

    def refuse(self, bad: pd.Series, problem: str) -> None:
        if bad.any():
            cell = bad.index[int(bad.argmax())]
            row = int(np.argmax(self.codes == cell))
            raise UserError(f"{self.table.where(row)}: {quote(self.cells[cell])} {problem}")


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
