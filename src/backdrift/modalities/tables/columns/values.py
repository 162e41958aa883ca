"""Convert a table to values, one number for each cell, and interpret those values."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from backdrift.data.tables.table import Table
from backdrift.data.tables.table_headers import MISSING_MARKERS
from backdrift.modalities.tables.columns.cells import factorize_cells, parse_category
from backdrift.modalities.tables.columns.types import (
    UNSEEN,
    CategoryColumn,
    Column,
    ModeledColumn,
    NumberColumn,
)


def select_modeled(columns: Sequence[Column]) -> list[ModeledColumn]:
    """Return the columns of a Dataset's values: the numbers, then the categories."""
    numbers = [column for column in columns if isinstance(column, NumberColumn)]
    return [*numbers, *(column for column in columns if isinstance(column, CategoryColumn))]


def read_values(
    table: Table, columns: Sequence[ModeledColumn], missing_markers: Collection[str]
) -> np.ndarray:
    """Return shape (rows, len(columns)). Numbers are exact; a rare category is the placeholder.

    Args:
        columns: From `select_modeled`.
        missing_markers: Cells that mean a missing value in any column.
    """
    number_columns = [column for column in columns if isinstance(column, NumberColumn)]
    numbers = [column.read(table, missing_markers) for column in number_columns]
    numeric_markers = {
        cell.strip()
        for column, values in zip(number_columns, numbers, strict=True)
        for cell in set(table.cells[table.find_name(column.name)][np.isnan(values)])
        if cell.strip().lower() in MISSING_MARKERS
    }
    categories = (column for column in columns if isinstance(column, CategoryColumn))
    indices = [
        c.replace_unseen(c.read(table, missing_markers, numeric_markers)) for c in categories
    ]
    return np.stack(numbers + indices, axis=1)


def add_unseen_numbers(
    columns: Sequence[ModeledColumn], table: Table, values: np.ndarray
) -> tuple[list[ModeledColumn], np.ndarray]:
    """Extend numeric categories by the table's own values: a total includes a rare toll too."""
    extended = list(columns)
    values = values.copy()
    for index, column in enumerate(columns):
        rows = values[:, index] == UNSEEN
        if isinstance(column, CategoryColumn) and rows.any() and is_numeric(column):
            texts, codes = factorize_cells(table.cells[table.find_name(column.name)][rows])
            if is_numeric(candidate := replace(column, values=(*column.values, *texts))):
                extended[index] = candidate
                values[rows, index] = len(column.values) + codes
    return extended, values


def get_placeholder_index(column: ModeledColumn) -> float:
    """Return the value that stands for rare categories; infinity if there is none."""
    index = column.placeholder_index if isinstance(column, CategoryColumn) else None
    return np.inf if index is None else index


def list_numbers(column: CategoryColumn) -> np.ndarray | None:
    """Return each category as a number (NaN if missing or rare), or None if one is text."""
    keys = list(map(parse_category, column.values))
    for index in range(len(keys)):
        if index == get_placeholder_index(column) or index < column.missing_count:
            keys[index] = np.nan
    return None if any(isinstance(key, str) for key in keys) else np.array(keys, dtype=float)


def is_numeric(column: ModeledColumn) -> bool:
    """Return whether `convert_to_numbers` accepts the column."""
    return isinstance(column, NumberColumn) or list_numbers(column) is not None


def convert_to_numbers(column: ModeledColumn, values: np.ndarray) -> np.ndarray:
    """Return one column's values as quantities, which a numeric category's indices are not."""
    if isinstance(column, NumberColumn):
        return values
    return np.asarray(
        np.r_[list_numbers(column), np.nan][np.nan_to_num(values, nan=-1).astype(int)]
    )
