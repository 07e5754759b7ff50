"""What the file formats have in common."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from samestep.errors import UserError

HEAD_ROWS = 200


class Table(ABC):
    """Named columns, of which only the first rows are read until it is known what each one holds."""

    path: Path
    names: list[str]

    @abstractmethod
    def head(self, column: int) -> pd.Series:
        """Up to HEAD_ROWS first cells."""

    @abstractmethod
    def label_columns(self) -> list[int]:
        """The columns that hold something other than numbers."""

    @abstractmethod
    def read(self, labels: list[int], numbers: list[int]) -> tuple[list[pd.Series], np.ndarray]:
        """The `labels` columns (times, sensor ids) as they are, and the `numbers` columns as one array."""

    def find(self, key: str, wanted: Sequence[str | int]) -> list[int]:
        """The columns that the setting `key` names."""
        places = {name: column for column, name in enumerate(self.names)}
        counts = Counter(self.names)
        for name in map(str, wanted):
            if counts[name] != 1:
                raise UserError(
                    f"dataset.{key}: {self.path} has {counts[name] or 'no'} columns named {quote(name)}. "
                    f"Its columns are {listing(self.names)}."
                )
        return [places[str(name)] for name in wanted]

    def repeats(self, columns: list[int]) -> float:
        """The share of the first rows that are like an earlier one in these columns."""
        return float(pd.concat([self.head(column) for column in columns], axis=1).duplicated().mean())

    def row_name(self, row: int) -> str:
        return f"row {row + 1}"

    def where(self, row: int) -> str:
        return f"{self.path}, {self.row_name(row)}"


def as_text(column: pd.Series) -> pd.Series:
    """Whole numbers have no decimals, even in a column of floats."""
    text = column.astype("str")
    return text.str.removesuffix(".0") if column.dtype.kind == "f" else text


def quote(cell: object) -> str:
    """A cell for a message: short, and with control characters spelled out."""
    text = str(cell)
    return repr(text if len(text) <= 60 else text[:57] + "...")


def listing(names: list[str]) -> str:
    return ", ".join(map(quote, names[:6])) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
