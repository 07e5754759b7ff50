"""Finds a CSV file's header among its first rows: there may be titles above it, or no header at all."""

import logging
import math
from collections import Counter
from pathlib import Path

import numpy as np

from samestep.errors import UserError
from samestep.tasks.traffic.readers import numbers as spelling
from samestep.tasks.traffic.readers.options import Options
from samestep.tasks.traffic.readers.table import quote
from samestep.tasks.traffic.readers.timestamps import looks_like_time

log = logging.getLogger(__name__)

Row = tuple[int, list[str]]  # line number, cells


def find_header(sample: list[Row], path: Path, options: Options) -> Row:
    """The line after which the data begins, and the names of the columns."""
    if not sample:
        raise UserError(f"{path} is empty.")
    stated = {str(name) for name in options.time_columns or () if not str(name).isdigit()}
    for line, cells in sample:
        if stated and stated <= set(cells):
            return line, _trimmed(cells)

    missing = options.missing_cells()
    body = [cells for _, cells in sample[len(sample) // 2 :]]
    width = Counter(map(len, body)).most_common(1)[0][0]
    used = max(len(_trimmed(cells)) for cells in body)
    time = next((column for column in range(min(width, 8)) if _holds_times(body, column)), None)
    numeric = [column for column in range(width) if not holds_text(body, column, missing)]

    def is_data(cells: list[str]) -> bool:
        if time is not None:
            return len(_trimmed(cells)) > 1 and len(cells) > time and looks_like_time(cells[time])
        fits = len(cells) >= width and bool(numeric)
        return fits and all(_is_number(cells[column], missing) for column in numeric)

    def likeness(row: Row) -> tuple[int, int]:
        """Of the rows above the data, titles fill the fewest cells."""
        return sum(map(bool, row[1])), sum(not _is_number(cell, missing) for cell in row[1])

    first = next((index for index, (_, cells) in enumerate(sample) if is_data(cells)), len(sample))
    header, names = max(reversed(sample[:first]), key=likeness, default=(0, []))
    is_header = len(_trimmed(names)) >= used or 2 * sum(map(bool, names)) > used  # an index may have no name
    if first == len(sample):
        if is_header:
            return header, _trimmed(names)
        raise UserError(f"{path} has no rows of readings. Its first line is {quote(sample[0][1])}.")

    line, cells = sample[first]
    place = f"{path}, line {line}: {quote(','.join(cells))}"
    ids, below = _as_ids(cells, numeric if time is None else [], body)
    if is_header:
        if ids and min(ids) > max(10 * below.max(), 9999):
            raise UserError(f"{place} looks like sensor ids under the header. Keep one row of names.")
        return header, _trimmed(names)
    if not ids or options.time_columns:
        log.warning(f"{path} has no header: line {line} is read as data, and columns are named from 0.")
        return line - 1, [str(column) for column in range(used)]
    counting = ids[0] <= 1 and (np.diff(ids) == 1).all()
    if min(ids) > 10 * below.max() or (len(ids) > 2 and (counting or np.mean(below % 1 > 0) > 0.9)):
        return line, _trimmed(cells)  # such as 773869,767541,...
    raise UserError(
        f"{place} could be sensor ids or readings. Start the file with a row of names that are not plain "
        "numbers, such as s1,s2,s3."
    )


def holds_text(rows: list[list[str]], column: int, missing: list[str]) -> bool:
    cells = [row[column] for row in rows[:9] if column < len(row)]
    return 2 * sum(_is_number(cell, missing) for cell in cells) < len(cells)


def _holds_times(rows: list[list[str]], column: int) -> bool:
    return 2 * sum(looks_like_time(row[column]) for row in rows if column < len(row)) > len(rows)


def _is_number(cell: str, missing: list[str]) -> bool:
    return cell.lower() in missing or bool(spelling.readings(cell))


def _as_ids(cells: list[str], numeric: list[int], body: list[list[str]]) -> tuple[list[float], np.ndarray]:
    """A row's numbers if they are whole and distinct, and the readings below them."""
    columns = [column for column in numeric if cells[column]][:30]
    ids = [max(spelling.values(cells[column]), default=math.nan) for column in columns]
    if not ids or not all(value.is_integer() for value in ids) or len(set(ids)) < len(ids):
        return [], np.zeros(1)
    rest = (row[column] for row in body[-30:] if len(row) > columns[-1] for column in columns)
    return ids, np.array([min(values) for cell in rest if (values := spelling.values(cell))] or [0])


def _trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells that spreadsheets leave at a row's end."""
    end = len(cells)
    while end and not cells[end - 1]:
        end -= 1
    return cells[:end]
