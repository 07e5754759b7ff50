"""A small CSV that a person has saved, as rows of text."""

import csv
import io
from pathlib import Path

from samestep.errors import UserError
from samestep.system.charsets import encoding_of


def read_rows(path: Path, key: str) -> list[tuple[int, list[str]]]:
    """The lines with their numbers, up to the last cell that is not empty. `key` is the setting that names the file."""
    try:
        content = path.read_bytes()
        text = content.decode(encoding_of(content))
        last_line = text.strip().splitlines()[-1] if text.strip() else ""
        delimiter = next((mark for mark in "\t;|" if mark in last_line), "," if "," in text else " ")
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except (OSError, UnicodeError, csv.Error) as error:
        raise UserError(f"Cannot read {key}={path} as CSV: {error}") from None
    for _, cells in rows:
        while cells and not cells[-1]:
            cells.pop()
    return [(line, cells) for line, cells in rows if cells]
