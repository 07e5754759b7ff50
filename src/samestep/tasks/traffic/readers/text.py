"""CSV as people save it: any usual encoding and delimiter, with title rows, empty rows and decimal commas."""

import codecs
import csv
import logging
import math
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from samestep.errors import UserError
from samestep.tasks.traffic.readers import numbers as spelling
from samestep.tasks.traffic.readers.options import Options
from samestep.tasks.traffic.readers.table import HEAD_ROWS, Table, quote
from samestep.tasks.traffic.readers.timestamps import looks_like_time

log = logging.getLogger(__name__)

DELIMITERS = "\t;|,"  # the comma last: beside another delimiter it is a decimal mark
MAX_LINE = 10_000_000  # characters; a row of 8,600 sensors has about 100,000
BLOCK_CELLS = 100_000
Row = tuple[int, list[str]]  # line number, cells


class TextTable(Table):
    def __init__(self, path: Path, options: Options) -> None:
        self.path, self.options = path, options
        self.missing = [*spelling.MISSING, *(str(cell).strip().lower() for cell in options.missing)]
        self.encoding = _encoding(path)
        self.delimiter = max(DELIMITERS, key=self._rows_split_alike)
        if not self._rows_split_alike(self.delimiter):
            self.delimiter = ";"  # one column, whose commas would be decimal marks
        sample = self._sample(self.delimiter)
        self.header_line, self.names = self._find_header(sample)
        self._head = [cells for line, cells in sample if line > self.header_line and cells != self.names]
        self._lines = np.empty(0, np.int64)

    def head(self, column: int) -> pd.Series:
        return pd.Series([cells[column] for cells in self._head if column < len(cells)], dtype="str")

    def label_columns(self) -> list[int]:
        return [column for column in range(len(self.names)) if self._is_text(self._head[:9], column)]

    def row_name(self, row: int) -> str:
        return f"line {self._lines[row]}"

    def read(self, labels: list[int], numbers: list[int]) -> tuple[list[pd.Series], np.ndarray]:
        with self.path.open(encoding=self.encoding) as file:
            at_most = 1 + sum(text.count("\n") for text in iter(partial(file.read, 1 << 20), ""))
        # Rows are parsed into their final place, so the text is never in memory as a whole.
        values = np.empty((at_most, len(numbers)))
        self._lines = np.empty(at_most, np.int64)
        texts: list[list[pa.Array]] = [[] for _ in labels]
        decimal, done = self.options.decimal, 0
        rows = self._data_rows(timed=bool(labels))
        while block := list(islice(rows, max(1, BLOCK_CELLS // len(self.names)))):
            self._lines[done : done + len(block)] = [line for line, _ in block]
            for column, chunks in zip(labels, texts, strict=True):
                chunks.append(pa.array([cells[column].strip() for _, cells in block], pa.string()))
            flat = [cells[column] for _, cells in block for column in numbers]
            if decimal is None and spelling.has_mark("".join(flat)):
                decimal = self._find_decimal(numbers, timed=bool(labels))
            try:
                parsed = spelling.parse(flat, decimal or "point", self.missing)
            except spelling.NotANumberError as error:
                row, column = divmod(error.position, len(numbers))
                cell = flat[error.position]
                raise self._not_a_number(done + row, numbers[column], cell, decimal) from None
            values[done : done + len(block)] = parsed.reshape(len(block), -1)
            done += len(block)
        return [pa.chunked_array(chunks, pa.string()).to_pandas() for chunks in texts], values[:done]

    def _rows(self, delimiter: str) -> Iterator[Row]:
        with self.path.open(encoding=self.encoding, newline="") as file:

            def lines() -> Iterator[str]:
                for line in iter(partial(file.readline, MAX_LINE), ""):
                    if len(line) == MAX_LINE or "\0" in line:
                        raise csv.Error(f"it holds binary data, or more than {MAX_LINE:,} characters")
                    yield line

            reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True)
            try:
                for cells in reader:
                    yield reader.line_num, cells
            except (csv.Error, UnicodeError) as error:
                raise UserError(
                    f"{self.path} is not CSV text near line {reader.line_num + 1}: {error}. "
                    "Save it as CSV (UTF-8), Parquet, .npz or .h5."
                ) from None

    def _sample(self, delimiter: str) -> list[Row]:
        filled = (row for row in self._rows(delimiter) if any(map(str.strip, row[1])))
        # Fewer rows of a wide file: they are held as strings.
        sample, cells_left = [], BLOCK_CELLS
        for line, cells in islice(filled, HEAD_ROWS):
            sample.append((line, [cell.strip() for cell in cells]))
            cells_left -= len(cells)
            if cells_left < 0 and len(sample) >= 40:
                break
        return sample

    def _rows_split_alike(self, delimiter: str) -> bool:
        with self.path.open(encoding=self.encoding, errors="replace") as file:
            if delimiter not in file.read(1 << 16):
                return False
        widths = [len(cells) for _, cells in self._sample(delimiter)]
        return sum(width > 1 for width in widths) > len(widths) / 2

    def _find_header(self, sample: list[Row]) -> tuple[int, list[str]]:
        """The header's line (0 if there is none) and the names of the columns."""
        if not sample:
            raise UserError(f"{self.path} is empty.")
        body = [cells for _, cells in sample[len(sample) // 2 :]]
        width = Counter(map(len, body)).most_common(1)[0][0]
        times = [
            column
            for column in range(min(width, 8))
            if 2 * sum(looks_like_time(cells[column]) for cells in body if column < len(cells)) > len(body)
        ]

        numeric = [column for column in range(width) if not self._is_text(body[:9], column)]

        def is_data(cells: list[str]) -> bool:
            if times:
                return len(_trimmed(cells)) > 1 and looks_like_time("".join(cells[times[0] : times[0] + 1]))
            fits = len(cells) >= width and bool(numeric)
            return fits and all(self._is_number(cells[column]) for column in numeric)

        first = next((index for index, (_, cells) in enumerate(sample) if is_data(cells)), len(sample))
        used = max(len(_trimmed(cells)) for cells in body)

        def likeness(row: Row) -> tuple[int, int]:
            return sum(map(bool, row[1])), sum(not self._is_number(cell) for cell in row[1])

        # Of the rows above the data, titles fill the fewest cells. An index column may have no name.
        if first:
            line, names = max(reversed(sample[:first]), key=likeness)
            if len(_trimmed(names)) >= used or 2 * sum(map(bool, names)) > used:
                if not times and first < len(sample):
                    self._refuse_second_header(*sample[first], numeric, body)
                return line, _trimmed(names)
        if first == len(sample):
            raise UserError(f"{self.path} has no rows of readings. Its first line is {quote(sample[0][1])}.")
        line, cells = sample[first]
        if not times and self._are_sensor_ids(line, cells, numeric, body):
            return line, _trimmed(cells)
        log.warning(f"{self.path} has no header: line {line} is read as data, and columns are named from 0.")
        return line - 1, [str(column) for column in range(used)]

    def _as_ids(
        self, cells: list[str], numeric: list[int], body: list[list[str]]
    ) -> tuple[list[float], np.ndarray]:
        """A row's numbers if they are whole and distinct, and the readings below them."""
        columns = [column for column in numeric if cells[column]][:30]
        ids = [max(spelling.values(cells[column]), default=math.nan) for column in columns]
        if not ids or not all(value.is_integer() for value in ids) or len(set(ids)) < len(ids):
            return [], np.zeros(1)
        rest = (row[column] for row in body[-30:] if len(row) > columns[-1] for column in columns)
        return ids, np.array([min(values) for cell in rest if (values := spelling.values(cell))] or [0])

    def _refuse_second_header(
        self, line: int, cells: list[str], numeric: list[int], body: list[list[str]]
    ) -> None:
        ids, below = self._as_ids(cells, numeric, body)
        if ids and min(ids) > max(10 * below.max(), 9999):
            raise UserError(
                f"{self.path}, line {line}: {quote(self.delimiter.join(cells))} looks like sensor ids under the "
                "header. Keep one row of names."
            )

    def _are_sensor_ids(self, line: int, cells: list[str], numeric: list[int], body: list[list[str]]) -> bool:
        """Whether a first row of numbers is a header, as 773869,767541,... is."""
        ids, below = self._as_ids(cells, numeric, body)
        if not ids:
            return False
        counting = ids[0] <= 1 and (np.diff(ids) == 1).all()
        if min(ids) > 10 * below.max() or (len(ids) > 2 and (counting or np.mean(below % 1 > 0) > 0.9)):
            return True
        raise UserError(
            f"{self.path}, line {line}: {quote(self.delimiter.join(cells))} could be sensor ids or readings. "
            "Start the file with a row of names that are not plain numbers, such as s1,s2,s3."
        )

    def _is_number(self, cell: str) -> bool:
        return cell.lower() in self.missing or bool(spelling.readings(cell))

    def _is_text(self, rows: list[list[str]], column: int) -> bool:
        cells = [row[column] for row in rows if column < len(row)]
        return 2 * sum(map(self._is_number, cells)) < len(cells)

    def _data_rows(self, timed: bool) -> Iterator[Row]:
        width, started = len(self.names), False
        empty: list[int] = []
        for line, cells in self._rows(self.delimiter):
            if line <= self.header_line or (timed and cells == self.names):  # files joined end to end
                continue
            if not any(map(str.strip, cells)):
                # Without timestamps a row's place is its time, so ",,," may be a row of missing readings.
                if (
                    started
                    and not timed
                    and self.options.empty_rows != "skip"
                    and max(len(cells), 1) >= width
                ):
                    empty.append(line)
                continue
            if empty and self.options.empty_rows is None:
                raise UserError(
                    f"{self.path}, line {empty[0]} is empty, and nothing shows whether time passed there. "
                    "Set dataset.empty_rows=missing if it did, or dataset.empty_rows=skip if not."
                )
            while empty:
                yield empty.pop(0), [""] * width
            started = True
            if len(cells) != width and (len(cells) < width or any(map(str.strip, cells[width:]))):
                raise UserError(
                    f"{self.path}, line {line} has {len(cells)} cells, but the table has {width} columns: "
                    f"{quote(self.delimiter.join(cells))}. Complete or delete that line."
                )
            yield line, cells

    def _find_decimal(self, numbers: list[int], timed: bool) -> str:
        def cells() -> Iterator[tuple[int, str]]:
            return ((line, row[column]) for line, row in self._data_rows(timed) for column in numbers)

        if proven := spelling.proven_decimal(cell for _, cell in cells()):
            return proven
        # Every mark is followed by three digits. Grouped thousands would leave smaller numbers unmarked.
        marked = (
            (line, cell) for line, cell in cells() if spelling.has_mark(cell) and spelling.readings(cell)
        )
        line, cell = next(marked, (0, "."))
        mark = "point" if "." in cell else "comma"
        usual = {",": "point", ";": "comma"}.get(self.delimiter) if len(self.names) > 1 else "point"
        if not line:
            return mark
        if usual in (mark, None) and all(
            spelling.has_mark(cell) for _, cell in cells() if spelling.readings(cell)
        ):
            return mark
        raise UserError(
            f"{self.path}, line {line}: the mark in {quote(cell)} could start decimals or group thousands. "
            "Say which mark starts decimals: dataset.decimal=point or dataset.decimal=comma."
        )

    def _not_a_number(self, row: int, column: int, cell: str, decimal: str | None) -> UserError:
        place = f"{self.where(row)}, column {quote(self.names[column])}: {quote(cell)}"
        if spelling.readings(cell):
            return UserError(
                f"{place} is not a number with a decimal {decimal}. Use one decimal mark in the whole file, "
                "and name it with dataset.decimal=point or dataset.decimal=comma."
            )
        return UserError(
            f"{place} is not a number. If it marks a missing reading, list it in dataset.missing; "
            "if the column is not a sensor, list those that are in dataset.columns."
        )


def _trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells that spreadsheets leave at a row's end."""
    end = len(cells)
    while end and not cells[end - 1]:
        end -= 1
    return cells[:end]


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4096)
        if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
            return "utf-32"
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "utf-16"
        if b"\0" in start:
            raise UserError(f"{path} is not CSV text. Save it as CSV (UTF-8), Parquet, .npz or .h5.")
        file.seek(0)
        try:
            for _ in codecs.iterdecode(iter(partial(file.read, 1 << 20), b""), "utf-8"):
                pass
        except UnicodeDecodeError:
            return "cp1252"  # what Excel writes on Windows; only names can differ in another code page
    return "utf-8-sig"
