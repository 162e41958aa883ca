"""A table of any format, as columns of strings."""

import re
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from backdrift.data.tables.csv_files import CsvFile
from backdrift.data.tables.formulas import escape_formula, unescape_formula
from backdrift.data.tables.frame_types import ArrowType
from backdrift.runtime.errors import require

_UNNAMED = re.compile(r"Unnamed: \d+")


@dataclass(frozen=True)
class Table:
    """Columns of strings under their names. An empty string is an empty cell.

    Attributes:
        frame: The data with its own labels and dtypes, if its format has any.
        csv_file: The source, if it is delimited text.
        arrow_types: The type of each column, if the source is a Parquet file.
    """

    cells: dict[str, np.ndarray]
    frame: pd.DataFrame | None = None
    csv_file: CsvFile | None = None
    arrow_types: dict[str, ArrowType] | None = None

    def __len__(self) -> int:
        return len(next(iter(self.cells.values())))

    @property
    def separator(self) -> str:
        return self.csv_file.separator if self.csv_file else ","

    @property
    def encoding(self) -> str:
        """The codec for a new file like the source. Excel needs its byte-order mark."""
        return self.csv_file.output_encoding if self.csv_file else "utf-8"

    def find_name(self, name: object) -> str:
        """Return a column's exact name, given it in any letter case or with spaces for "_"."""
        if (name := str(name)) in self.cells:
            return name
        key = _normalize_name(name)
        matches = [exact for exact in self.cells if _normalize_name(exact) == key]
        require(matches, f"There is no column {name!r}, only: {', '.join(self.cells)[:500]}.")
        return matches[0]

    def has_column(self, name: str) -> bool:
        """Return whether `find_name` accepts `name`."""
        return _normalize_name(name) in map(_normalize_name, self.cells)

    def get_series(self, name: str) -> pd.Series | None:
        """Return the column of `frame` that has this exact name, or None if there is no frame."""
        return None if self.frame is None else self.frame.iloc[:, list(self.cells).index(name)]

    def repeat_rows(self, count: int) -> Self:
        """Return `count` copies of the rows, one after another."""
        return self if count == 1 else self.take(np.tile(np.arange(len(self)), count))

    def take(self, indices: np.ndarray) -> Self:
        """Return the rows at `indices`."""
        cells = {name: column[indices] for name, column in self.cells.items()}
        frame = None if self.frame is None else self.frame.take(indices)
        return replace(self, cells=cells, frame=frame)

    def select_rows(self, mask: np.ndarray) -> Self:
        """Return the rows where the boolean `mask` is true."""
        if mask.all():
            return self
        cells = {name: column[mask] for name, column in self.cells.items()}
        return replace(self, cells=cells, frame=None if self.frame is None else self.frame[mask])


def _normalize_name(name: str) -> str:
    if _UNNAMED.fullmatch(name):
        return ""
    return unescape_formula(name.strip()).casefold().replace("_", " ")


def name_column(header_cell: str, index: int) -> str:
    """Name a column that has an empty header cell as pandas does."""
    return header_cell or f"Unnamed: {index}"


def format_header(name: str) -> str:
    """Return the header cell for a column of generated delimited text."""
    return "" if _UNNAMED.fullmatch(name) else escape_formula(name)
