"""Reads a column of times, in the usual spellings or in the one that `dataset.time_format` states."""

import re
import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd

from samestep.errors import UserError
from samestep.tasks.traffic.readers.options import Options
from samestep.tasks.traffic.readers.table import Table, quote
from samestep.tasks.traffic.readers.zones import Times, in_zone
from samestep.tasks.traffic.series import DAY

TIME_NAME = re.compile(r"(?i)(date|times?|date.?time|time.?stamps?|ts|epoch|unix.?time)([ _(].*)?")
MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE = (
    r"(?:[a-z]{3,9},? )?"  # a weekday
    r"(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](?:\d{4}|\d\d)|\d{8}(?=[T _-]\d)"
    rf"|\d\d?(?:\.|st|nd|rd|th)?[- /]?{MONTH},?[- /]?(?:\d{{4}}|\d\d)|\d{{4}}[- /]{MONTH}[- /]\d\d?"
    rf"|{MONTH} +\d\d?(?:st|nd|rd|th)?,? \d{{4}})"
)
DATE_AND_MORE = rf"{DATE}(?:[T ,_].*|-\d\d[-.:]?\d\d.*|\.?)"
# 6, 6h, 6h30, 0630, 6.30, 06-30-00 or 06_30, and what may follow a time.
WITHOUT_COLONS = (
    rf"(?i)^(?P<date>{DATE})[-T ,_]+(?P<hour>\d\d?)"
    r"(?:(?P<mark>[-._h]| h |)(?P<minute>\d\d)(?:(?P=mark)(?P<second>\d\d))?)?"
    r"(?: ?h| ?uhr)?(?P<rest> ?[ap]\.?m\.?|z|\+[\d:]+)?$"
)
YEAR_LAST = r"^(?:[A-Za-z]{3,9},? )?(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)(?!\d)[.,]?(.*)$"
OFFSET = r"^(.*[T ]\d\d?:?\d\d[\d:.,]*(?: ?[AaPp][Mm])?) ?(Z|UTC|GMT|(?:UTC|GMT)?([-+])(\d\d):?(\d\d)?)$"
ISO = r"\d{4}-\d\d-\d\d[T ]([01]\d|2[0-3]):\d\d(:\d\d)?"
COMPACT = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}  # by the number of digits

STATE_IT = "State the file's spelling, as in \"dataset.time_format='%d.%m.%Y %H:%M'\"."
A_RANGE = (
    "seems to be a range of times. To read its start, state the spelling up to there and then a *, as in "
    "\"dataset.time_format='%Y-%m-%d %H:%M*'\"."
)


def looks_like_time(cell: object) -> bool:
    text = str(cell).strip()
    return len(text) < 80 and bool(re.fullmatch(DATE_AND_MORE, text, re.IGNORECASE))


def from_epoch(column: pd.Series) -> pd.Series | None:
    """Unix times from 1973 to 2286, in any unit, or None if the numbers are something else."""
    for unit, scale in {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}.items():
        if len(column) and column.between(1e8 * scale, 1e10 * scale).all():
            return pd.to_datetime(column, unit=unit)
    return None


def from_day_numbers(days: pd.Series) -> pd.Series:
    """As spreadsheets count them."""
    return pd.to_datetime(days, unit="D", origin="1899-12-30").dt.round("s")


def full_years(years: pd.Series) -> pd.Series:
    """Two digits mean 1969 to 2068, unless the years run on unbroken from before 1969."""
    first, present = 69, set(years.unique())
    while {first - 1, first} <= present:
        first -= 1
    return years.where(years > 99, years + np.where(years < first, 2000, 1900))


def parse_times(column: pd.Series, sensors: np.ndarray | None, table: Table, options: Options) -> Times:
    codes, cells = pd.factorize(column, use_na_sentinel=False)  # a long file repeats each time
    written, offsets = _Parser(pd.Series(cells), codes, table, options).parse()
    by_row = None if offsets is None else pd.TimedeltaIndex(offsets)[codes]
    return in_zone(pd.DatetimeIndex(written).as_unit("us")[codes], by_row, sensors, table, options)


@dataclass(frozen=True)
class _Parser:
    cells: pd.Series  # each distinct cell once
    codes: np.ndarray  # for each row, its place in `cells`
    table: Table
    options: Options

    def parse(self) -> tuple[pd.Series, pd.Series | None]:
        """The times as written, and their offsets from UTC if they state them."""
        self.refuse_unread(self.cells.isna())
        if self.cells.dtype.kind == "M":
            return self.cells, None
        text = self.cells.astype("str").str.replace("[\\s\u00a0\u202f]+", " ", regex=True).str.strip()
        if self.options.time_format:
            return self.as_stated(text, self.options.time_format)
        if text.str.fullmatch(ISO).all():  # the usual spelling needs none of the slow searches below
            times = pd.to_datetime(text, format="ISO8601", errors="coerce")
            if times.notna().all():
                return times, None
        if (numbers := pd.to_numeric(text, errors="coerce")).notna().all():
            return self.from_numbers(text, numbers), None
        self.refuse_unread(~text.map(looks_like_time))
        text, offsets = self.split_offsets(self.year_first(self.with_colons(text)))
        self.refuse(text.str.contains(r"(?i):\d\d(?: ?[ap]\.?m\.?)? ?[-–] ?\d"), A_RANGE)
        # A zone's abbreviation names no one offset, and a lenient parser would drop it.
        self.refuse(
            text.str.contains(r"(?i):\d\d(?: ?[ap]\.?m\.?)? ?(?:[a-z]{3,}|\+\d)"),
            "names its time zone. Write an offset such as -08:00. Or set dataset.timezone, and a "
            "dataset.time_format that ends in * where the name begins.",
        )
        next_day = text.str.contains(r"[T ]24:\d\d")
        text = text.str.replace(r"([T ])24:", r"\g<1>00:", regex=True)
        times = pd.to_datetime(text, format="ISO8601", errors="coerce")
        if times.isna().any():
            with warnings.catch_warnings(action="ignore"):
                others = pd.to_datetime(text[times.isna()], format="mixed", errors="coerce")
            times = times.dt.as_unit("us").fillna(others.dt.as_unit("us"))
        self.refuse_unread(times.isna())
        return times.mask(next_day, times + DAY), offsets

    def as_stated(self, text: pd.Series, time_format: str) -> tuple[pd.Series, pd.Series | None]:
        # pandas gives a column one offset, so the offsets are found by reading it with them and without.
        bare = (
            text.str.replace(r"(Z|[-+]\d\d:?\d\d)( |$)", r"\2", regex=True) if "%z" in time_format else text
        )
        times = _by_format(bare, time_format.replace("%z", ""))
        utc = _by_format(text, time_format, utc=True).dt.tz_localize(None) if "%z" in time_format else None
        self.refuse(
            times.isna() if utc is None else times.isna() | utc.isna(),
            f"does not fit dataset.time_format={time_format!r}, which spells a time like "
            f"{pd.Timestamp('2012-03-31 18:30Z').strftime(time_format)!r}. Correct the one or the other.",
        )
        return times, None if utc is None else times - utc

    def from_numbers(self, text: pd.Series, numbers: pd.Series) -> pd.Series:
        compact = COMPACT.get(len(text.iloc[0]))
        is_unix = numbers.between(1e9, 1.99e9).any()  # 1990010100 as a Unix time would be in 2033
        if compact and not is_unix and (times := _by_format(text, compact)).notna().all():
            return times
        if (epoch := from_epoch(numbers)) is not None:
            return epoch.dt.tz_localize("UTC")
        self.refuse(
            ~numbers.between(30_000, 80_000),
            "is neither a date, a Unix time nor a spreadsheet's day number. Set dataset.time_columns and "
            "dataset.time_format, or give dataset.start, dataset.interval and the sensors' dataset.columns.",
        )
        return from_day_numbers(numbers)

    def with_colons(self, text: pd.Series) -> pd.Series:
        """Rewrites a time of day such as 6h30 as 6:30:00."""
        text = text.str.replace(r"_(\d\d?:)", r" \1", regex=True)
        parts = text.str.extract(WITHOUT_COLONS).dropna(subset="date")
        ends = parts.loc[(parts["mark"] == "-") & parts["second"].isna(), "minute"].astype(int)
        if 0 < ends.max() <= 24:  # 06-07
            self.refuse(ends > 0, A_RANGE)
        clock = parts["hour"].str.cat(parts[["minute", "second"]].fillna("00"), sep=":")
        return (parts["date"] + " " + clock + parts["rest"].fillna("")).reindex(text.index).fillna(text)

    def year_first(self, text: pd.Series) -> pd.Series:
        """Rewrites 01/03/2012 as 2012-03-01 or 2012-01-03, by the setting or by the file's other dates."""
        parts = text.str.extract(YEAR_LAST).dropna()
        if parts.empty:
            return text
        first, second, year = (parts[index].astype(int) for index in range(3))
        if (first > 31).all() or _may_begin_with_the_year(first, second, year):
            self.refuse(
                year >= 0,
                "may begin or end with its year. State the spelling, as in "
                "\"dataset.time_format='%y/%m/%d %H:%M'\" if the year comes first.",
            )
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
        dates = (
            full_years(year).astype("str") + "-" + month.astype("str") + "-" + day.astype("str") + parts[3]
        )
        return dates.reindex(text.index).fillna(text)

    def split_offsets(self, text: pd.Series) -> tuple[pd.Series, pd.Series | None]:
        parts = text.str.extract(OFFSET)
        if parts[0].isna().all():
            return text, None
        self.refuse(parts[0].isna(), "has no offset from UTC, but other rows have. Spell all alike.")
        minutes = 60 * parts[3].fillna("0").astype(int) + parts[4].fillna("0").astype(int)
        self.refuse((minutes > 14 * 60) | (minutes.nunique() > 4), A_RANGE)
        return parts[0], pd.to_timedelta(minutes.where(parts[2] != "-", -minutes), unit="min")

    def refuse_unread(self, bad: pd.Series) -> None:
        few = bad.to_numpy()[self.codes].mean() < 0.1
        advice = "Write it like 2012-03-01 06:30, or delete the row." if few else STATE_IT
        self.refuse(bad, f"is not a date and time in a known spelling. {advice}")

    def refuse(self, bad: pd.Series, problem: str) -> None:
        if bad.any():
            cell = bad.index[int(bad.argmax())]
            row = int(np.argmax(self.codes == cell))
            raise UserError(f"{self.table.where(row)}: {quote(self.cells[cell])} {problem}")


def _by_format(text: pd.Series, time_format: str, utc: bool = False) -> pd.Series:
    """As pandas reads them, but hour 24 is the day's end, and a last * stands for any rest."""
    form, exact = time_format.removesuffix("*"), not time_format.endswith("*")
    times, late = (
        pd.to_datetime(text, format=each, exact=exact, utc=utc, errors="coerce")
        for each in (form, form.replace("%H", "24"))
    )
    return times.fillna(late + DAY)


def _may_begin_with_the_year(first: pd.Series, second: pd.Series, last: pd.Series) -> bool:
    """The days of 12/03/24 change from one date to the next, at whichever end they are."""
    if last.nunique() <= first.nunique() or not (last.between(1, 31).all() and second.max() <= 12):
        return False
    return (last.diff().abs() == 1).sum() >= ((first.diff().abs() == 1) & (last.diff() == 0)).sum()
