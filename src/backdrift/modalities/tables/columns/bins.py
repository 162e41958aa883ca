"""Group a column's numbers into bins, so that no stored value is a single subject's."""

import numpy as np
import pandas as pd

MIN_BIN_ROWS = 10
MAX_BINS = 500
MAX_BOUND_STEPS = 8


def count_subjects(codes: np.ndarray, subjects: np.ndarray, size: int = 0) -> np.ndarray:
    """Return how many different subjects have each code, from 0 to at least `size` - 1."""
    subject_count = int(subjects.max(initial=0)) + 1
    pairs = pd.unique(codes.astype(np.int64) * subject_count + subjects)
    return np.bincount(pairs // subject_count, minlength=size)


def find_lower_bound(
    sorted_values: np.ndarray, subjects: np.ndarray, rare: np.ndarray, min_count: int, step: float
) -> float:
    """Return a value with `min_count` subjects at or below it, or up to half of them if fewer.

    Args:
        subjects: The subject of each of the ascending `sorted_values`.
        rare: The protected values. The result avoids them unless they fill the grid.
        step: The distance between possible values; 0 for full precision.
    """
    first_rows = np.flatnonzero(~pd.Index(subjects).duplicated())
    value = sorted_values[first_rows[max(1, min(min_count, (len(first_rows) - 1) // 2)) - 1]]
    if value not in rare or value == sorted_values[-1]:
        return float(value)
    midpoint = value / 2 + sorted_values[sorted_values.searchsorted(value, "right")] / 2
    if not step:
        return float(midpoint)
    candidates = value + step * (np.ceil((midpoint - value) / step) + np.arange(MAX_BOUND_STEPS))
    candidates = candidates.clip(max=sorted_values[-1])
    return float(next((c for c in candidates if abs(rare - c).min() > step / 2), candidates[0]))


def find_bin_starts(sorted_values: np.ndarray, subjects: np.ndarray, min_count: int) -> np.ndarray:
    """Return the first index of each bin but the first. Every bin has `min_count` subjects."""
    row_count = max(MIN_BIN_ROWS, len(sorted_values) // MAX_BINS)
    starts = [0]
    while (needed := _count_rows_needed(subjects[starts[-1] :], min_count)) is not None:
        last = starts[-1] + max(needed, row_count) - 1
        if last >= len(sorted_values):
            break
        starts.append(int(sorted_values.searchsorted(sorted_values[last], "right")))
    return np.array(starts[1:-1], dtype=int)  # The remainder joins the last full bin.


def _count_rows_needed(subjects: np.ndarray, min_count: int) -> int | None:
    """Return the length of the shortest prefix with `min_count` subjects, or None."""
    size = 4 * min_count
    while True:
        first_rows = np.sort(np.unique(subjects[:size], return_index=True)[1])
        if len(first_rows) >= min_count:
            return int(first_rows[min_count - 1]) + 1
        if size >= len(subjects):
            return None
        size *= 4
