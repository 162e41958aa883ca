"""Count the values of every column in one pass over a table, in bounded memory."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from backdrift.data.sources import Source
from backdrift.data.tables.frame_types import FrameType
from backdrift.data.tables.table import Table
from backdrift.data.tables.table_files import read_parts, sample_rows
from backdrift.data.tables.table_headers import MISSING_MARKERS
from backdrift.modalities.tables.columns.cells import count_cells

MAX_SAMPLE_CELLS = 2**21
MAX_COUNTED_VALUES = 20_000
"""A column with more distinct values is counted in a sample of the rows."""

MIN_COUNTED_VALUES = 2000
"""A wide table shares `MAX_SAMPLE_CELLS` among its columns, down to this many values each."""


@dataclass(frozen=True)
class ColumnProfile:
    """The values of one column, with their counts.

    Attributes:
        value_counts: Of every distinct cell, missing ones too.
        is_complete: Whether `value_counts` covers all rows, rather than a uniform sample.
        frame_type: The column's own type, if the source has types.
        markers: The cells that mean a missing value. `texts` and `counts` leave them out.
    """

    name: str
    value_counts: Counter[str]
    is_complete: bool
    frame_type: FrameType | None
    markers: frozenset[str] = frozenset()

    def with_markers(self, markers: Iterable[str]) -> Self:
        """Return the profile in which these cells are missing."""
        return replace(self, markers=frozenset(self.value_counts.keys() & markers))

    @cached_property
    def texts(self) -> list[str]:
        """The distinct cells that are not missing."""
        return [text for text in self.value_counts if text not in self.markers]

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of rows that have each of `texts`."""
        return np.array([self.value_counts[text] for text in self.texts], dtype=np.int64)

    @cached_property
    def possible_markers(self) -> set[str]:
        """The column's cells that would mean a missing value among numbers."""
        return {text for text in self.value_counts if text.lower() in MISSING_MARKERS}

    @property
    def missing_text(self) -> str | None:
        """The most common marker, or None if no value is missing."""
        return max(sorted(self.markers), key=self.value_counts.__getitem__, default=None)

    @property
    def element(self) -> str:
        """The class of the source's values; see `FrameType.element`."""
        return "text" if self.frame_type is None else self.frame_type.element

    @property
    def header_words(self) -> str:
        """The name as lower-case words: "customerID_2" gives "customer id 2"."""
        return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", self.name).strip().lower()


@dataclass(frozen=True)
class TableProfile:
    """What one pass over a table finds.

    Attributes:
        sample: A uniform sample of the rows, for relations between columns; all, if they fit.
        last_row: The cells of the table's last row.
    """

    columns: tuple[ColumnProfile, ...]
    sample: Table
    row_count: int
    last_row: tuple[str, ...]


def profile_table(source: Source, category_names: Collection[str] = ()) -> TableProfile:
    """Read `source` once. The columns in `category_names` are counted up to the largest limit."""
    counters: dict[str, Counter[str]] = {}
    overflowed: dict[str, set[str]] = {}  # Keeps the markers, which a sample could miss.
    row_count = 0
    last_row: tuple[str, ...] = ()

    def count_parts() -> Iterator[Table]:
        nonlocal row_count, last_row
        for part in read_parts(source):
            row_count += len(part)
            last_row = tuple(cells[-1].strip() for cells in part.cells.values())
            shared_limit = max(MAX_SAMPLE_CELLS // len(part.cells), MIN_COUNTED_VALUES)
            declared_names = set(map(part.find_name, category_names))
            for name, cells in part.cells.items():
                if name not in overflowed:
                    counters.setdefault(name, Counter()).update(count_cells(cells))
                    limit = MAX_COUNTED_VALUES if name in declared_names else shared_limit
                    if len(counters[name]) > min(limit, MAX_COUNTED_VALUES):
                        overflowed[name] = _select_markers(counters.pop(name))
                else:
                    overflowed[name] |= _select_markers(pd.unique(cells))
            yield part

    sample = sample_rows(count_parts(), MAX_SAMPLE_CELLS)
    columns = []
    for name, cells in sample.cells.items():
        if name in overflowed:
            counters[name] = count_cells(cells) | Counter(overflowed[name])
        series = sample.get_series(name)
        frame_type = None if series is None else FrameType.from_series(series)
        is_complete = name not in overflowed or len(sample) == row_count
        columns.append(ColumnProfile(name, counters[name], is_complete, frame_type))
    return TableProfile(tuple(columns), sample, row_count, last_row)


def _select_markers(texts: Iterable[str]) -> set[str]:
    return {text for text in map(str.strip, texts) if text.lower() in MISSING_MARKERS}
