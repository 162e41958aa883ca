"""Find the public dimensions of an aggregate table, such as countries by months."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from backdrift.modalities.tables.columns.types import CategoryColumn, Column
from backdrift.modalities.tables.inference.vocabularies import (
    are_calendar_values,
    is_public_vocabulary,
)


def find_grid_dimensions(columns: Sequence[Column], values: Mapping[str, np.ndarray]) -> set[str]:
    """Return the names of the public columns whose counts follow from the table's layout alone.

    Args:
        columns: Of a table in which each row is one subject.
        values: By column name, one number a row that is equal where the cells are equal.
    """
    if any(column.kind == "identifier" for column in columns):
        return set()
    return {
        column.name
        for column in columns
        if isinstance(column, CategoryColumn)
        and is_public_vocabulary(column.values)
        and _is_dimension(column, values)
    }


def _is_dimension(column: CategoryColumn, values: Mapping[str, np.ndarray]) -> bool:
    """Return whether `column` and some others have exactly one row for each combination."""
    codes = pd.factorize(values[column.name], use_na_sentinel=False)[0]
    if np.ptp(np.bincount(codes)):
        return False
    if are_calendar_values(column.values):  # The year may be implicit in the order of the rows.
        return True
    if len(column.values) == len(codes):  # These may be people from different countries.
        return False
    for other_values in values.values():
        other_codes, distinct_values = pd.factorize(other_values, use_na_sentinel=False)
        combination_count = (codes.max() + 1) * len(distinct_values)
        if combination_count <= len(codes):
            combined = codes * len(distinct_values) + other_codes
            if not np.ptp(np.bincount(combined, minlength=combination_count)):
                codes = combined
    return bool(codes.max() + 1 == len(codes))
