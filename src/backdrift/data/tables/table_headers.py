"""Find the header among the first rows of a spreadsheet, by comparing rows with the columns."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from backdrift.runtime.errors import require

MAX_TITLE_ROWS = 30
MISSING_MARKERS = frozenset(
    {"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "?", "-", "."}
    | {"#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}
)
"""In a column of numbers these mean a missing value, in any letter case."""

_STARTS_WITH_DIGIT = re.compile(r"\W{0,3}\d")
_PLAIN_NUMBER = re.compile(r"-?\d+([.,]\d+)?")
_YEAR = re.compile(r"(1[89]|2[01])\d\d")

type Rows = Sequence[Sequence[str]]


def find_header_index(rows: Rows) -> int:
    """Return the index of the header among non-empty rows. Rows above it are titles."""
    # A table saved with its index has no name for the first column.
    filled_counts = [1 + sum(bool(cell.strip()) for cell in row[1:]) for row in rows]
    max_filled = max(filled_counts, default=0)
    for index, row in enumerate(rows[: min(MAX_TITLE_ROWS, len(rows) - 1)]):
        next_row = rows[index + 1]
        if row[0].startswith("#") and len(row) != len(rows[-1]):
            continue
        if filled_counts[index] == max_filled:
            return index
        score = score_header(next_row, rows[index + 2 :])
        is_sparse = 2 * filled_counts[index] <= max_filled
        if is_sparse:
            is_title = score >= 0 or filled_counts[index] == 1 or 2 * len(row) <= len(next_row)
        else:
            is_title = score > 0 and filled_counts[index + 1] > filled_counts[index]
        if not is_title:
            return index
    return 0


def score_header(row: Sequence[str], body: Rows) -> int:
    """Count the cells of `row` that are unlike their column in `body`, less those that fit it."""
    score = 0
    for index, cell in enumerate(row):
        cell = cell.strip()
        counts = _count_column(body, index)
        if cell.lower() in MISSING_MARKERS or not counts:
            continue
        if cell in counts:
            score -= 1
        elif _is_numeric(counts):
            if not _YEAR.fullmatch(cell):
                score += -1 if _STARTS_WITH_DIGIT.match(cell) else 1
        elif 2 * len(counts) <= counts.total():
            score += 1
    return score


def is_units_row(row: Sequence[str], body: Rows) -> bool:
    """Return whether `row` holds only units, such as "kg" or "-", above columns of numbers."""
    units = {index: cell.strip() for index, cell in enumerate(row) if cell.strip()}
    return len(units) > 1 and all(
        (unit == "-" or unit.lower() not in MISSING_MARKERS)
        and not _STARTS_WITH_DIGIT.match(unit)
        and (unit == "-" or _is_numeric(_count_column(body, index)))
        for index, unit in units.items()
    )


def validate_header(header: Sequence[str], body: Rows, source: object) -> None:
    """Raise an InputError if `header` is a row of data. Numbers may be column names."""
    names = [name.strip() for name in header]
    numbers = {
        index: float(name.replace(",", "."))
        for index, name in enumerate(names)
        if _PLAIN_NUMBER.fullmatch(name)
    }
    words = ["" if index in numbers else name for index, name in enumerate(names)]
    score = score_header(words, body)
    steps = np.diff(list(numbers.values()))
    if not numbers:
        is_header = -2 * score <= len(names) or len(names) == 1
    elif score:
        is_header = score > 0
    else:
        is_header = (
            all(_YEAR.fullmatch(names[index]) for index in numbers)
            or list(numbers.values()) == list(range(len(numbers)))
            or (len(steps) > 1 and steps[0] != 0 and np.allclose(steps, steps[0], rtol=0.02))
            or all(_is_outlier(number, body, index) for index, number in numbers.items())
        )
    require(is_header, f"{source} starts with a row of data. Add a header that names the columns.")


def _count_column(rows: Rows, index: int) -> Counter[str]:
    cells = (row[index].strip() for row in rows if index < len(row))
    return Counter(cell for cell in cells if cell.lower() not in MISSING_MARKERS)


def _is_numeric(counts: Counter[str]) -> bool:
    return sum(bool(_STARTS_WITH_DIGIT.match(cell)) for cell in counts) > 0.8 * len(counts)


def _is_outlier(number: float, rows: Rows, index: int) -> bool:
    """Return whether `number` cannot be a value of the column at `index`."""
    counts = _count_column(rows, index)
    values = [float(cell.replace(",", ".")) for cell in counts if _PLAIN_NUMBER.fullmatch(cell)]
    if not values:
        return True
    margin = max(values) - min(values)
    return len(values) > 1 and not min(values) - margin <= number <= max(values) + margin
