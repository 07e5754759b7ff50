"""Finds the columns that hold a row's time, and joins them into one."""

import re

import pandas as pd

from samestep.tasks.traffic.readers.options import Options
from samestep.tasks.traffic.readers.table import Table, as_text
from samestep.tasks.traffic.readers.timestamps import (
    DATE,
    DATE_AND_MORE,
    MONTH,
    TIME_NAME,
    from_day_numbers,
    full_years,
)

PARTS = {  # what a column of each part may be called, and what its cells are like
    "year": (r"year|yr|yy|yyyy|y|jahr|ann[ée]e|a[ñn]o|jaar", r"(19|20)?\d\d"),
    "month": (r"month|mnth|mon|mo|mm|m|monat|mois|mes|maand", rf"0?[1-9]|1[0-2]|{MONTH}"),
    "day": (r"day(.?of.?month)?|m?date|dd|d|tag|jour|d[íi]a|dag", r"0?[1-9]|[12]\d|3[01]"),
    "hour": (
        r"(start.?)?(hour|time|stunde|(uhr)?zeit|heure|h?ora|uur)(.?((of.?)?day|start|ending))?|hr|hh|h|hhmm",
        r"([01]?\d|2[0-4])([-._h]?[0-5]\d){0,2}(-\d)?( ?(h|uhr|[ap]\.?m\.?))?",  # 6, 630, 6h30, 6-7, 6 AM
    ),
    "minute": (r"minutes?|min|mm|mi|m|minuto", r"[0-5]?\d"),
    "second": (r"seconds?|sec|ss", r"[0-5]?\d"),
}
TIME_OF_DAY = r"\d\d?:\d\d(:\d\d([.,]\d+)?)? ?([ap]\.?m\.?|z|[-+–] ?[\d:]+)?"  # under any name
MIDNIGHT = r"(?i)[T ,]+(0?0:00(:00(\.0+)?)?|12:00(:00)? ?AM)(Z|[-+]00:?(00)?)?$"
WEEKDAY = r"[0-7]|(mon|tue|wed|thu|fri|sat|sun)[a-z]*"


def find_time(table: Table, options: Options, counters: list[int]) -> list[int]:
    """A date or its year, month and day, and then any time of day or its hour, minute and second."""
    if options.time_columns is not None:
        return table.find("time_columns", options.time_columns)
    labels = table.label_columns()
    time = [column for column in labels if _share(table, column, DATE_AND_MORE) > 0.5][:1]
    # With columns and a start, a "time" of minutes or hours since the start can be left out.
    if not time and (options.columns is None or options.start is None or options.time_format):
        time = _named_date(table, counters)
    if not time:
        return labels[:1] if options.time_format else []
    for column in labels:
        if column not in time and _share(table, column, TIME_OF_DAY) > 0.5:
            return [*time, column]
    if len(time) == 1 and not are_days(_cells(table.head(time[0]))):
        return time

    numbers = set(range(len(table.names))).difference(labels)
    readings = numbers if options.columns is None else set(table.find("columns", options.columns))
    for part in ("hour", "minute", "second"):
        # A sensor may be called "h" or "min". Unlike a part of the time, it is not needed to tell rows apart.
        found = [
            column
            for column in _columns_of(part, table, time)
            if (table.names[column].lower() == part or table.repeats(time) > 0.2)
            and readings - {*time, column}
        ]
        if not found:
            break
        time.append(found[0])
    return time


def _named_date(table: Table, counters: list[int]) -> list[int]:
    """Numbers are a date only if their names say so."""
    named = [c for c, name in enumerate(table.names) if TIME_NAME.fullmatch(name) and c not in counters]
    if named and _share(table, named[0], r"\d{5}.*") == 1:  # 20120301, a Unix time or a day number
        return named[:1]
    date: list[int] = []
    for part in ("year", "month", "day"):
        date += _columns_of(part, table, date)[:1]
    return date if len(date) == 3 else named[:1]


def calendar_columns(table: Table, time: list[int]) -> list[int]:
    """The columns that only spell out a part of the time again, as Month does beside a date."""
    names = [name.lower() for name in table.names]
    cells = {part: like for part, (_, like) in PARTS.items() if part != "day"}
    cells |= dict.fromkeys(["weekday", "day of week", "day_of_week", "dayofweek"], WEEKDAY)
    if "month" in names:  # beside "night", "day" is a sensor
        cells["day"] = f"{PARTS['day'][1]}|{WEEKDAY}"
    named = [column for column, name in enumerate(names) if name in cells and column not in time]
    return [column for column in named if _share(table, column, cells[names[column]]) == 1]


def join_time(columns: list[pd.Series], time_format: str | None) -> pd.Series:
    """Under a `time_format` the cells are joined by spaces. Otherwise they become like 2012-03-01 6:30."""
    if len(columns) == 1:
        return columns[0]
    date, *clock = map(_cells, columns)
    if time_format:
        if time_format.endswith(" %H%M"):  # 130 is half past one
            clock[-1] = clock[-1].str.zfill(4)
        return date.str.cat(clock, sep=" ")
    if len(clock) > 1 and date.str.fullmatch(r"\d{1,4}").mean() > 0.5:
        month, day, *clock = clock
        years = full_years(pd.to_numeric(date, errors="coerce"))
        date = as_text(years).fillna(date).str.cat([month, day], sep="-")
    elif date.str.fullmatch(r"[3-7]\d{4}").all():
        date = as_text(from_day_numbers(pd.to_numeric(date)))
    if not clock:
        return date
    hour, *finer = clock
    if hour.str.isdigit().mean() > 0.5:
        if not are_days(date):
            return columns[0]  # it has a time of day itself, which only the first rows did not show
        if (digits := hour.str.len().max()) > 2:  # 630 or 63000
            hour = hour.where(~hour.str.isdigit(), hour.str.zfill(4 if digits <= 4 else 6))
        elif not finer:
            hour = hour + ":00"
    for part in finer:
        hour = hour + ":" + part.where(part == "", part.str.zfill(2))
    return date.str.replace(MIDNIGHT, "", regex=True) + " " + hour


def _columns_of(part: str, table: Table, taken: list[int]) -> list[int]:
    name, cells = PARTS[part]
    named = [column for column, own in enumerate(table.names) if re.fullmatch(name, own, re.IGNORECASE)]
    return [column for column in named if column not in taken and _share(table, column, cells) > 0.9]


def _share(table: Table, column: int, pattern: str) -> float:
    """Of the column's first cells, the share that `pattern` matches."""
    return _cells(table.head(column)).str.fullmatch(pattern, case=False).mean()


def _cells(column: pd.Series) -> pd.Series:
    """As text. pandas writes the hour 6 as 6.0 if its column once had a hole."""
    return column.astype("str").str.strip().str.replace(r"^(\d+)\.0$", r"\1", regex=True)


def are_days(cells: pd.Series) -> bool:
    """Whether no cell has a time of day other than midnight."""
    days = cells.drop_duplicates().str.replace(MIDNIGHT, "", regex=True)
    return not days.str.contains(rf"(?i)^{DATE}[-T ,_]+\d|^\d{{5}}\.|^\d{{9}}").any()
