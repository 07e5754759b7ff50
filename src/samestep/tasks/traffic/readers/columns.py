"""Finds what a table's columns hold: the time, a sensor id, readings, or nothing of use."""

import logging
import re
from collections import Counter, defaultdict

import pandas as pd

from samestep.errors import UserError
from samestep.tasks.traffic.readers import numbers as spelling
from samestep.tasks.traffic.readers.options import Options
from samestep.tasks.traffic.readers.table import Table, as_text, listing, quote
from samestep.tasks.traffic.readers.time_columns import are_days, calendar_columns, find_time

log = logging.getLogger(__name__)

SENSOR_NAME = re.compile(r"(?i)id|(sensor|station|detector|node|site|location|link|segment)[ _]?(id|name)?")
COUNTER_NAME = re.compile(r"(?i)|#|index|idx|id|no\.?|row|step|t|time|time.?step|unnamed: \d+")
ROW_ID_NAME = re.compile(r"(?i)(_|f|uu|object.?|row.?|record.?)?id")
HOUR = r"([01]?\d|2[0-4])"
CLOCK_NAME = re.compile(
    rf"(?i)(?<![a-z\d:.]){HOUR}(:[0-5]\d(?!\d)|[ _]?[ap]m(?![a-z]))"  # 6:00 or 6 pm, anywhere in the name
    rf"|^{HOUR}h([0-5]\d)?$|^(hour|hr)[ _]?{HOUR}$"
)
SLOTS_IN_A_DAY = {24, 48, 96, 144, 288}
PEMS_BOOKKEEPING = ("# Lane Points", "% Observed")
MOSTLY = 0.45  # the first rows of a long file repeat their time or their sensor at least this often


def find_roles(table: Table, options: Options, is_strict: bool) -> tuple[list[int], list[int], list[int]]:
    """The columns of the time (if there is one), of the sensor id (in a long file), and of the readings."""
    if not table.names or table.head(0).empty:
        raise UserError(f"{table.path} has no rows of readings.")
    labels, counters = table.label_columns(), find_counters(table)
    time = find_time(table, options, counters)
    unused = time + counters + (_row_ids(table, counters) if time else [])
    rest = [column for column in range(len(table.names)) if column not in unused]
    extras = [column for column in rest if table.names[column] in PEMS_BOOKKEEPING]
    calendar = calendar_columns(table, time) if time else []
    chosen = rest
    if options.columns is not None:
        chosen = [column for column in table.find("columns", options.columns) if column not in time]

    if options.sensor_column is not None:
        wanted = options.sensor_column
        sensor = table.find("sensor_column", wanted if isinstance(wanted, list) else [str(wanted)])
    elif not time:
        sensor = []
    elif options.columns is None or len(chosen) < 2:
        sensor = _sensor_column(table, time, [column for column in rest if column not in calendar], labels)
    else:  # several sensors, or [time, sensor, value]
        named = SENSOR_NAME.fullmatch(table.names[chosen[0]]) and table.repeats(chosen[:1]) > MOSTLY
        long = len(chosen) == 2 and (chosen[0] in labels or table.repeats(time) > MOSTLY or named)
        sensor = chosen[:1] if long else []

    readings = [column for column in chosen if column not in sensor]
    if options.columns is None:
        may_have_remarks = sensor or options.channels  # in any other file, each column is a sensor
        remarks = [column for column in labels if may_have_remarks and not _has_numbers(table.head(column))]
        readings = _without(table, readings, extras + calendar + remarks)
    names = [table.names[column] for column in readings]
    if is_strict and options.interval is None:
        _refuse_times_of_day(table, time, names)
    _check(table, time, sensor, names)
    return time, sensor, readings


def find_counters(table: Table) -> list[int]:
    labels = table.label_columns()
    return [
        column
        for column, name in enumerate(table.names)
        if COUNTER_NAME.fullmatch(name) and column not in labels and _counts_rows(table.head(column), name)
    ]


def _counts_rows(head: pd.Series, name: str) -> bool:
    """An index that pandas or a database wrote: distinct whole numbers, in any order if pandas named it."""
    numbers = pd.to_numeric(head, errors="coerce")
    if not ((numbers % 1 == 0).all() and numbers.is_unique and numbers.max() < 1e7):
        return False
    if re.fullmatch(r"(?i)|index|unnamed: \d+", name):
        return True
    return bool((numbers.diff()[1:].abs() == 1).mean() > 0.8 and len(numbers) > 12)


def _row_ids(table: Table, counters: list[int]) -> list[int]:
    """Ids of rows and not of sensors. The first rows cannot show it, as there may be more sensors."""
    named = [c for c, name in enumerate(table.names) if ROW_ID_NAME.fullmatch(name) and c not in counters]
    distinct = [column for column in named if table.repeats([column]) < 0.2]
    return [column for column in distinct if table.read([column], [])[0][0].duplicated().mean() < 0.2]


def _sensor_column(table: Table, time: list[int], rest: list[int], labels: list[int]) -> list[int]:
    """The column named like a sensor id, or else the one column of text beside one of numbers."""
    named = [column for column in rest if SENSOR_NAME.fullmatch(table.names[column])]
    if named and len(rest) > 1:
        return named[:1]
    text = [column for column in rest if column in labels]
    if (len(text), len(rest)) == (1, 2) and max(table.repeats(time), table.repeats(text)) > MOSTLY:
        return text
    return []


def _has_numbers(cells: pd.Series) -> bool:
    return any(spelling.readings(str(cell)) for cell in cells)


def _without(table: Table, columns: list[int], unwanted: list[int]) -> list[int]:
    """Also without the columns that have neither a name nor cells."""
    if names := [table.names[column] for column in columns if column in unwanted]:
        log.warning(f"{table.path}: left out {listing(names)}, which are no sensors. See dataset.columns.")
    kept = [column for column in columns if column not in unwanted]
    return [
        column for column in kept if table.names[column] or table.head(column).fillna("").astype(bool).any()
    ]


def _refuse_times_of_day(table: Table, time: list[int], names: list[str]) -> None:
    """A row for each day, and columns such as 0:00 to 23:00, or V00 to V95."""
    numbered: dict[tuple[str, int], set[int]] = defaultdict(set)  # by a name's shape, and the place in it
    for name in names:
        for place, digits in enumerate(re.findall(r"\d+", name)):
            numbered[re.sub(r"\d+", "#", name), place].add(int(digits))
    are_times = any(map(CLOCK_NAME.search, names)) or any(map(_span_a_day, numbered.values()))
    if are_times and len(time) in (1, 3) and are_days(as_text(table.head(time[0]))):
        raise UserError(
            f"{table.path} seems to have a column for each time of day, and a column is read as a sensor. Give each "
            "time a row, as pandas' melt does. If they are sensors with one reading a day, set dataset.interval=1D."
        )


def _span_a_day(numbers: set[int]) -> bool:
    """Whether they count a day's slots from 0 or 1, or give their times, as minutes or like 0630."""
    if len(numbers) not in SLOTS_IN_A_DAY:
        return False
    first = min(*numbers, 1)
    slots = set(range(first, first + len(numbers)))
    minutes = {slot * 24 * 60 // len(numbers) for slot in slots}
    return numbers in (slots, minutes, {each // 60 * 100 + each % 60 for each in minutes})


def _check(table: Table, time: list[int], sensor: list[int], names: list[str]) -> None:
    if not names:
        raise UserError(f"{table.path} has no readings in {listing(table.names)}. Check dataset.columns.")
    if sensor and not time:
        raise UserError(
            f"{table.path} has a row per sensor but no column of dates and times. Name those that hold the "
            "time in dataset.time_columns."
        )
    if sensor and len(names) > 1:
        raise UserError(
            f"{table.path} has a row per time and {quote(table.names[sensor[0]])}, and several columns of "
            f"numbers: {listing(names)}. Name the one to forecast in dataset.columns. If one holds the "
            "sensors' ids or a part of the time, set dataset.sensor_column or dataset.time_columns."
        )
    name, count = Counter(names).most_common(1)[0]
    if count > 1 or "" in names:
        problem = f"{count} columns named {quote(name)}" if count > 1 else "a column without a name"
        raise UserError(f"{table.path} has {problem}. Name each sensor once, or choose with dataset.columns.")
