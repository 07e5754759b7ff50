"""Numbers as people write them: 1234.5, 1234,5, 1,234.5, 1.234,5, 1 234,5."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "-", "--")
MINUS = "\u2212"
GROUP = "[ '\u2019\u00a0\u202f]"  # between thousands, besides the mark that is not the decimal one


def _pattern(decimal: str, other: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}(({GROUP}|\{other})\d{{3}})+)"
    return rf"^[-+{MINUS}]?({whole}(\{decimal}\d*)?|\{decimal}\d+)([eE][-+]?\d+)?$"


PATTERNS = {"point": _pattern(".", ","), "comma": _pattern(",", ".")}


class NotANumberError(ValueError):
    def __init__(self, position: int) -> None:
        self.position = position


def readings(cell: str) -> list[str]:
    """The decimal marks under which `cell` is a number."""
    return [decimal for decimal, pattern in PATTERNS.items() if re.match(pattern, cell.strip(), re.ASCII)]


def values(cell: str) -> list[float]:
    """What `cell` may mean: nothing, a number, or two."""
    return [float(parse([cell], decimal, ())[0]) for decimal in readings(cell)]


def has_mark(cell: str) -> bool:
    return "." in cell or "," in cell


def proven_decimal(cells: Iterable[str]) -> str | None:
    """The decimal mark, from the first cell that has only one reading. 1.234 has two."""
    for cell in cells:
        if has_mark(cell) and len(found := readings(cell)) == 1:
            return found[0]
    return None


def parse(cells: Sequence[str], decimal: str, missing: Sequence[str]) -> np.ndarray:
    text = pc.utf8_lower(pc.utf8_trim_whitespace(pa.array(cells, pa.string())))
    text = pc.if_else(pc.is_in(text, pa.array(missing, pa.string())), None, text)
    if decimal == "point":
        try:
            return text.cast(pa.float64()).to_numpy(zero_copy_only=False)
        except pa.ArrowInvalid:
            pass  # thousands are grouped, or a cell is text
    bad = pc.index(pc.match_substring_regex(text, PATTERNS[decimal]), False).as_py()
    if bad >= 0:
        raise NotANumberError(bad)
    text = pc.replace_substring_regex(text, GROUP + ("|," if decimal == "point" else r"|\."), "")
    text = pc.replace_substring(pc.replace_substring(text, ",", "."), MINUS, "-")
    return text.cast(pa.float64()).to_numpy(zero_copy_only=False)
