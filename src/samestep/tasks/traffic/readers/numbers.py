"""Numbers as people write them: 1234.5, 1234,5, 1,234.5, 1.234,5, 1 234,5."""

import re
from collections.abc import Sequence
from contextlib import suppress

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
    return [float(parse(pa.array([cell.strip()]), decimal, ())[0]) for decimal in readings(cell)]


def parse(cells: pa.Array, decimal: str, missing: Sequence[str]) -> np.ndarray:
    """Of cells that are stripped."""
    text = pc.utf8_lower(cells)
    text = pc.if_else(pc.is_in(text, pa.array(missing, pa.string())), None, text)
    plain = text
    if decimal == "comma":  # a point then groups thousands, and must not pass for decimals
        plain = pc.replace_substring(pc.replace_substring(text, ".", "'"), ",", ".")
    with suppress(pa.ArrowInvalid):  # thousands are grouped, or a cell is text
        return plain.cast(pa.float64()).to_numpy(zero_copy_only=False)
    bad = pc.index(pc.match_substring_regex(text, PATTERNS[decimal]), False).as_py()
    if bad >= 0:
        raise NotANumberError(bad)
    text = pc.replace_substring_regex(text, GROUP + ("|," if decimal == "point" else r"|\."), "")
    text = pc.replace_substring(pc.replace_substring(text, ",", "."), MINUS, "-")
    return text.cast(pa.float64()).to_numpy(zero_copy_only=False)
