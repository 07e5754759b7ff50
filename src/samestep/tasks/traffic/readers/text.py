"""CSV as people save it: any usual encoding and delimiter, with title rows, empty rows and decimal commas."""

import csv
import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from samestep.errors import UserError
from samestep.system.charsets import encoding_of
from samestep.tasks.traffic.readers import numbers as spelling
from samestep.tasks.traffic.readers.header import Row, find_header, holds_text
from samestep.tasks.traffic.readers.options import Options
from samestep.tasks.traffic.readers.table import HEAD_ROWS, Table, quote

log = logging.getLogger(__name__)

DELIMITERS = "\t;|,"  # the comma last: beside another delimiter it is a decimal mark
MAX_LINE = 10_000_000  # characters; a row of 8,600 sensors has about 100,000
BLOCK_CELLS = 100_000


class TextTable(Table):
    def __init__(self, path: Path, options: Options) -> None:
        self.path, self.options = path, options
        self.missing = options.missing_cells()
        with path.open("rb") as file:  # most of a large one is digits, which say nothing of its encoding
            blocks = iter(partial(file.read, 1 << 20), b"")
            self.encoding = encoding_of(b"".join(block for block in blocks if not block.isascii()))
        self.delimiter = max(DELIMITERS, key=self._rows_split_alike)
        if not self._rows_split_alike(self.delimiter):
            self.delimiter = ";"  # one column, whose commas would be decimal marks
        sample = self._sample(self.delimiter)
        self.header_line, self.names = find_header(sample, path, options)
        self._head = [cells for line, cells in sample if line > self.header_line and cells != self.names]
        self._lines = np.empty(0, np.int64)

    def head(self, column: int) -> pd.Series:
        return pd.Series([cells[column] if column < len(cells) else "" for cells in self._head], dtype="str")

    def label_columns(self) -> list[int]:
        return [column for column in range(len(self.names)) if holds_text(self._head, column, self.missing)]

    def row_name(self, row: int) -> str:
        return f"line {self._lines[row]}"

    def read(self, labels: list[int], numbers: list[int]) -> tuple[list[pd.Series], np.ndarray]:
        with self.path.open(encoding=self.encoding, errors="replace") as file:
            at_most = 1 + sum(text.count("\n") for text in iter(partial(file.read, 1 << 20), ""))
        # Rows are parsed into their final place, so the text is never in memory as a whole.
        values = np.empty((at_most, len(numbers)))
        self._lines = np.empty(at_most, np.int64)
        texts: list[list[pa.Array]] = [[] for _ in labels]
        decimal, done = self.options.decimal, 0
        for lines, cells in self._blocks(timed=bool(labels), warn=bool(numbers)):
            self._lines[done : done + len(lines)] = lines
            for column, chunks in zip(labels, texts, strict=True):
                chunks.append(self._columns(cells, [column]))
            flat = self._columns(cells, numbers)
            if decimal is None and any(pc.any(pc.match_substring(flat, mark)).as_py() for mark in ".,"):
                decimal = self._find_decimal(numbers, timed=bool(labels))
            try:
                parsed = spelling.parse(flat, decimal or "point", self.missing)
            except spelling.NotANumberError as error:
                row, column = divmod(error.position, len(numbers))
                cell = flat[error.position].as_py()
                raise self._not_a_number(done + row, numbers[column], cell, decimal) from None
            values[done : done + len(lines)] = parsed.reshape(len(lines), len(numbers))
            done += len(lines)
        return [pa.chunked_array(chunks, pa.string()).to_pandas() for chunks in texts], values[:done]

    def _columns(self, cells: pa.Array, columns: list[int]) -> pa.Array:
        """Their cells, row by row and stripped."""
        places = np.arange(len(cells)).reshape(-1, len(self.names))[:, columns]
        return pc.utf8_trim_whitespace(cells.take(places.ravel()))

    def _blocks(self, timed: bool, warn: bool) -> Iterator[tuple[np.ndarray, pa.Array]]:
        """Rows' line numbers and all their cells. Arrow splits them, up to the first block that is not plain."""
        width, done = len(self.names), self.header_line
        size = max(1, BLOCK_CELLS // width)
        with self.path.open(encoding=self.encoding, newline="") as file, suppress(UnicodeError):
            lines = islice(iter(partial(file.readline, MAX_LINE), ""), done, None)
            while (texts := list(islice(lines, size))) and (cells := self._plain_cells(texts, timed)):
                yield done + 1 + np.arange(len(texts)), cells
                done += len(texts)
            if not texts:
                return
        rows = self._full_rows(timed, warn, after=done)
        while block := list(islice(rows, size)):
            cells = pa.array([cell for _, row in block for cell in row[:width]], pa.string())
            yield np.array([line for line, _ in block]), cells

    def _plain_cells(self, lines: list[str], timed: bool) -> pa.Array | None:
        """None unless each line is a whole row, neither empty nor the header, with quotes only around a cell."""
        text, trimmed = "".join(lines), pc.ascii_rtrim(pa.array(lines, pa.string()), "\r\n")
        rows, width = pc.split_pattern(trimmed, self.delimiter), len(self.names)
        cells = rows.flatten()
        if '"' in text:
            if not pc.all(pc.match_substring_regex(cells, '^("[^"]*"|[^"]*)$')).as_py():
                return None
            cells = pc.ascii_trim(cells, '"')
        if "\0" in text or max(map(len, lines)) == MAX_LINE or (np.diff(rows.offsets) != width).any():
            return None
        if timed and pc.index(self._columns(cells, [0]), self.names[0].strip()).as_py() >= 0:
            return None
        return cells if pc.all(pc.match_substring_regex(trimmed, r"\d")).as_py() else None

    def _rows(self, delimiter: str, after: int = 0) -> Iterator[Row]:
        with self.path.open(encoding=self.encoding, newline="") as file:

            def lines() -> Iterator[str]:
                for line in islice(iter(partial(file.readline, MAX_LINE), ""), after, None):
                    if len(line) == MAX_LINE or "\0" in line:
                        raise csv.Error(f"it holds binary data, or more than {MAX_LINE:,} characters")
                    yield line

            reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True)
            try:
                for cells in reader:
                    yield after + reader.line_num, cells
            except (csv.Error, UnicodeError) as error:
                raise UserError(
                    f"{self.path} is not CSV text near line {after + reader.line_num + 1}: {error}. "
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

    def _data_rows(self, timed: bool, after: int) -> Iterator[Row]:
        width, started = len(self.names), after > self.header_line
        empty: list[int] = []
        for line, cells in self._rows(self.delimiter, after):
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
            yield line, cells

    def _full_rows(self, timed: bool, warn: bool, after: int) -> Iterator[Row]:
        """Some programs leave out a row's last cells if they are empty. In one row alone, that is damage."""
        width, line = len(self.names), 0
        short: dict[int, Row] = {}  # the first row of each length
        count = 0
        for line, cells in self._data_rows(timed, after):
            if any(map(str.strip, cells[width:])):
                raise self._wrong_width(line, cells)
            if len(cells) < width:
                short.setdefault(len(cells), (line, cells))
                count += 1
            yield line, cells + [""] * (width - len(cells))
        if short:
            shortest = short[min(short)]
            if count == 1 or shortest[0] == line:  # the file was cut off in its last row
                raise self._wrong_width(*shortest)
            if warn:
                log.warning(
                    f"{self.path}: {count:,} rows, such as line {shortest[0]}, end early. Their last cells "
                    "are read as missing."
                )

    def _wrong_width(self, line: int, cells: list[str]) -> UserError:
        return UserError(
            f"{self.path}, line {line} has {len(cells)} cells, but the table has {len(self.names)} columns: "
            f"{quote(self.delimiter.join(cells))}. Give each column one cell, and quote numbers with commas."
        )

    def _find_decimal(self, numbers: list[int], timed: bool) -> str:
        """From the first cell that has only one reading. 1.234 has two."""
        line, cell, all_marked = 0, ".", True
        for lines, cells in self._blocks(timed, warn=False):
            flat = self._columns(cells, numbers)
            point, comma, marked = (
                np.array(pc.match_substring_regex(flat, pattern))
                for pattern in (*spelling.PATTERNS.values(), "[.,]")
            )
            if (proven := point != comma).any():
                return "point" if point[proven.argmax()] else "comma"
            if not line and marked[point].any():
                first = (point & marked).argmax()
                line, cell = lines[first // len(numbers)], flat[first].as_py()
            all_marked &= marked[point].all()
        # Every mark is followed by three digits. Grouped thousands would leave smaller numbers unmarked.
        mark = "point" if "." in cell else "comma"
        usual = {",": "point", ";": "comma"}.get(self.delimiter) if len(self.names) > 1 else "point"
        if not line or (usual in (mark, None) and all_marked):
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
            "if the column is not a sensor, list those that are in dataset.columns; if it holds the time, "
            "set dataset.time_columns and dataset.time_format."
        )
