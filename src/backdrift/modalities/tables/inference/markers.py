"""Decide, column by column, which cells mean a missing value."""

from collections.abc import Iterable

import numpy as np
lazy from scipy.stats import binom

from backdrift.data.tables.table import Table
from backdrift.modalities.tables.columns.cells import (
    BOOLEANS,
    MISSING_ABBREVIATIONS,
    SOFTWARE_MARKERS,
    could_be_value,
    factorize_cells,
)
from backdrift.modalities.tables.inference.profile import ColumnProfile

MAX_COINCIDENCE_PROBABILITY = 0.01
MAX_LOWER_CASE_MISSING_FRACTION = 0.1


def parse_declared_markers(declared: Iterable[str], table: Table) -> dict[str | None, set[str]]:
    """Return the markers of "COLUMN=CELL" by column name, and those of "CELL" under None."""
    markers: dict[str | None, set[str]] = {None: {""}}
    for text in declared:
        name, equals, cell = text.partition("=")
        key = table.find_name(name) if equals and table.has_column(name) else None
        marker = text if key is None else cell
        markers.setdefault(key, set()).add(marker)
        if marker.removeprefix("-").isdecimal():  # -999 reads -999.0 in a column of floats.
            markers[key].add(f"{marker}.0")
    return markers


def find_numeric_marker_rows(
    numeric_columns: Iterable[ColumnProfile], sample: Table
) -> dict[str, np.ndarray]:
    """Return, for each marker among numbers or dates, a mask of the sample's rows that have it."""
    masks: dict[str, np.ndarray] = {}
    for column in numeric_columns:
        for marker in column.possible_markers - {""}:
            masks[marker] = masks.get(marker, False) | _find_rows(sample, column.name, marker)
    return masks


def infer_text_markers(
    column: ColumnProfile, sample: Table, numeric_marker_rows: dict[str, np.ndarray]
) -> set[str]:
    """Return the cells that mean a missing value in a column of text. In doubt, a cell is a value.

    Args:
        numeric_marker_rows: From `find_numeric_marker_rows`.
    """
    values = column.value_counts.keys() - column.possible_markers
    if values and all(value.lower() in BOOLEANS for value in values):
        return column.possible_markers

    def is_missing(marker: str) -> bool:
        if marker not in numeric_marker_rows or could_be_value(marker, values):
            return False
        if marker.lower() not in MISSING_ABBREVIATIONS:
            return True
        if "" in column.value_counts:
            return False
        fraction = column.value_counts[marker] / column.value_counts.total()
        is_rare = fraction <= MAX_LOWER_CASE_MISSING_FRACTION
        if is_rare and marker.isupper() and all(value.islower() for value in values):
            return True
        # An incomplete record tends to lack several values.
        rows = numeric_marker_rows[marker]
        shared_count = (rows & _find_rows(sample, column.name, marker)).sum()
        probability = binom.sf(shared_count - 1, rows.sum(), fraction)
        return bool(shared_count >= 2 and probability < MAX_COINCIDENCE_PROBABILITY)

    return {m for m in column.possible_markers if m in SOFTWARE_MARKERS or is_missing(m)}


def _find_rows(table: Table, name: str, cell: str) -> np.ndarray:
    texts, codes = factorize_cells(table.cells[name])
    return np.asarray((np.array(texts, dtype=object) == cell)[codes])
