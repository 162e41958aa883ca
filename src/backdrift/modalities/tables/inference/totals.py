"""Detect a row of totals, which is not an example."""

import re
from collections.abc import Sequence

import numpy as np

from backdrift.modalities.tables.columns.number_formats import NumberFormat
from backdrift.modalities.tables.columns.types import CategoryColumn, ModeledColumn
from backdrift.modalities.tables.inference.profile import TableProfile
from backdrift.runtime.errors import require

MIN_TERMS = 4
MIN_TERMS_FOR_ONE_COLUMN = 8
"""A sum of this many values is no coincidence, even if other columns hold no sum."""

_LABEL = re.compile(r"(grand )?(totals?|sum|summe|gesamt):?", re.IGNORECASE)


def reject_labeled_totals(profile: TableProfile, source_name: str) -> None:
    """Raise an InputError if a cell of the last row, and no other, says "Total"."""
    for column, cell in zip(profile.columns, profile.last_row, strict=True):
        require(
            not _LABEL.fullmatch(cell) or column.value_counts[cell] > 1,
            f"The last row of {source_name} is a {cell!r} row, not an example. Remove it.",
        )


def reject_unlabeled_totals(
    columns: Sequence[ModeledColumn], values: np.ndarray, source_name: str
) -> None:
    """Raise an InputError if `find_totals_row` finds one."""
    index = find_totals_row(columns, values)
    require(
        index is None,
        f"The {'last' if index else 'first'} row of {source_name} holds the totals of the other "
        "rows, so it is not an example. Remove it.",
    )


def find_totals_row(columns: Sequence[ModeledColumn], values: np.ndarray) -> int | None:
    """Return -1 or 0 if the last or first row is the sum of the others; otherwise None.

    Args:
        values: A Dataset's values, shape (rows, len(columns)).
    """
    verdicts: dict[int, list[bool]] = {-1: [], 0: []}
    for column, column_values in zip(columns, values.T, strict=True):
        numbers = _get_numbers(column, column_values)
        if numbers is None:
            continue
        terms = numbers[np.isfinite(numbers) & (numbers != 0)]
        for index, matches in verdicts.items():
            total = numbers[index]
            if np.isnan(total) or len(terms) <= MIN_TERMS:
                continue
            is_largest = (abs(terms) >= abs(total)).sum() == 1
            is_sum = bool(is_largest and np.isclose(terms.sum() - total, total, rtol=1e-3, atol=0))
            # Among values of both signs, an ordinary one may equal the sum by chance.
            is_evident = abs(total) > 2 * np.sort(abs(terms))[-2] if is_sum else False
            if is_evident and len(terms) > MIN_TERMS_FOR_ONE_COLUMN:
                return index
            matches.append(is_sum)
    return next((i for i, matches in verdicts.items() if len(matches) > 1 and all(matches)), None)


def _get_numbers(column: ModeledColumn, values: np.ndarray) -> np.ndarray | None:
    if not isinstance(column, CategoryColumn):
        return values if column.kind == "number" else None
    texts = column.present_values
    if not texts or not (formats := NumberFormat.infer_all(texts)):
        return None
    numbers = np.r_[[np.nan] * column.missing_count, formats[-1].parse(texts), np.nan]
    return np.asarray(numbers[np.nan_to_num(values, nan=-1).astype(int)])
