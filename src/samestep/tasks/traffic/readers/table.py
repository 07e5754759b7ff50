"""What the file formats have in common."""

from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np
import pandas as pd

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

    def row_name(self, row: int) -> str:
        return f"row {row + 1}"

    def where(self, row: int) -> str:
        return f"{self.path}, {self.row_name(row)}"


def quote(cell: object) -> str:
    """A cell for a message: short, and with control characters spelled out."""
    text = str(cell)
    return repr(text if len(text) <= 60 else text[:57] + "...")


def listing(names: list[str]) -> str:
    return ", ".join(map(quote, names[:6])) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
