"""Column shapes and pair trends, as the quality report of SDMetrics 0.32 defines them.

Each function takes arrays of shape (rows, columns), whose first `number_count` columns hold numbers
and whose others hold category indices.
"""

from itertools import combinations

import numpy as np
import pandas as pd
from scipy.stats import ks_2samp

MAX_PAIRS = 1000
BIN_COUNT = 10
CORRELATION_THRESHOLD = 0.5
CRAMERS_V_THRESHOLD = 0.3


def compute_shape_error(samples: np.ndarray, real: np.ndarray, number_count: int) -> float:
    """Return the mean Kolmogorov-Smirnov distance of numbers and total variation of categories."""
    errors = []
    for index, (first, second) in enumerate(zip(samples.T, real.T, strict=True)):
        present = first[~np.isnan(first)], second[~np.isnan(second)]
        if index >= number_count or not min(map(len, present)):
            errors.append(_compute_total_variation(first, second))
        else:
            errors.append(ks_2samp(*present, method="asymp").statistic)
    return float(np.mean(errors))


def compute_trend_error(
    samples: np.ndarray, real: np.ndarray, number_count: int, *, related_only: bool
) -> float:
    """Return the mean error over column pairs: of correlations, or else of joint frequencies.

    Args:
        related_only: Average only the pairs that are related in `real`, if there are any.
    """
    sample_correlations = _compute_correlations(samples[:, :number_count])
    real_correlations = _compute_correlations(real[:, :number_count])
    sample_codes = _discretize_columns(samples, number_count)
    real_codes = _discretize_columns(real, number_count)

    def is_related(i: int, j: int) -> bool:
        if j < number_count:
            return bool(abs(real_correlations[i, j]) > CORRELATION_THRESHOLD)
        return _compute_cramers_v(real_codes[i], real_codes[j]) > CRAMERS_V_THRESHOLD

    def compute_error(i: int, j: int) -> float:
        if j < number_count:
            return float(abs(sample_correlations[i, j] - real_correlations[i, j]) / 2)
        return _compute_total_variation(
            _join_codes(sample_codes[i], sample_codes[j]), _join_codes(real_codes[i], real_codes[j])
        )

    all_pairs = np.array(list(combinations(range(real.shape[1]), 2)))
    pairs = all_pairs[np.random.default_rng(0).permutation(len(all_pairs))[:MAX_PAIRS]].tolist()
    if related_only:
        pairs = [pair for pair in pairs if is_related(*pair)] or pairs
    return float(np.mean([compute_error(*pair) for pair in pairs]))


def _compute_correlations(numbers: np.ndarray) -> np.ndarray:
    return np.asarray(pd.DataFrame(numbers).corr().fillna(0))


def _discretize_columns(rows: np.ndarray, number_count: int) -> list[np.ndarray]:
    """Return non-negative integer codes. As in SDMetrics, bins span each table's own range."""
    bins = [
        np.digitize(column, np.histogram_bin_edges(column[~np.isnan(column)], BIN_COUNT))
        for column in rows.T[:number_count]
    ]
    # An unseen category is -1, and a missing one may be NaN.
    return [*bins, *(np.nan_to_num(rows.T[number_count:], nan=-2) + 2).astype(np.int64)]


def _join_codes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.asarray(first * 2**32 + second)


def _compute_total_variation(first: np.ndarray, second: np.ndarray) -> float:
    codes = pd.factorize(np.r_[first, second], use_na_sentinel=False)[0]
    weights = np.repeat([1 / len(first), -1 / len(second)], [len(first), len(second)])
    return np.abs(np.bincount(codes, weights)).sum() / 2


def _compute_cramers_v(first: np.ndarray, second: np.ndarray) -> float:
    """Sum over rows, since a contingency table of two large columns would not fit in memory."""
    joint = pd.factorize(_join_codes(first, second))[0]
    first_counts = np.bincount(first)
    second_counts = np.bincount(second)
    degrees = min(np.count_nonzero(first_counts), np.count_nonzero(second_counts)) - 1
    ratios = np.bincount(joint)[joint] / (first_counts[first] * second_counts[second])
    return float(np.sqrt(max(ratios.sum() - 1, 0) / degrees)) if degrees else 0.0
