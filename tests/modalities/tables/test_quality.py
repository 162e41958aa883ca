import numpy as np
import pytest
from scipy.stats.contingency import association, crosstab

from backdrift.modalities.tables.evaluation.quality import (
    _compute_cramers_v,
    compute_shape_error,
    compute_trend_error,
)
from backdrift.modalities.tables.evaluation.utility import compute_utility

NUMBER_COUNT = 3


def create_rows(seed, row_count=1000):
    """Return 3 numbers and 3 categories. Columns 2 and 5 are independent of the others."""
    rng = np.random.default_rng(seed)
    x, noise, independent = rng.normal(size=(3, row_count))
    independent[rng.random(row_count) < 0.1] = np.nan
    categories = x > 0, np.digitize(x + noise / 2, [-1, 0, 1]), rng.integers(3, size=row_count)
    return np.column_stack([x, x + noise / 2, independent, *categories])


def create_samples(is_shuffled):
    rows = create_rows(1)
    return np.random.default_rng(2).permuted(rows, axis=0) if is_shuffled else rows


# From SDMetrics 0.32.0: 1 - the scores of QualityReport, the last with both thresholds at 0.
@pytest.mark.parametrize(
    ("is_shuffled", "expected"),
    [(False, (0.035796, 0.16036, 0.112982)), (True, (0.035796, 0.433819, 0.222135))],
)
def test_errors_equal_sdmetrics(is_shuffled, expected):
    arguments = create_samples(is_shuffled), create_rows(0), NUMBER_COUNT
    errors = (
        compute_shape_error(*arguments),
        compute_trend_error(*arguments, related_only=True),
        compute_trend_error(*arguments, related_only=False),
    )
    assert errors == pytest.approx(expected, abs=1e-6)


def test_trend_error_uses_all_pairs_if_none_is_related():
    arguments = create_rows(1)[:, [0, 2, 5]], create_rows(0)[:, [0, 2, 5]], 2
    expected = compute_trend_error(*arguments, related_only=False)
    assert compute_trend_error(*arguments, related_only=True) == expected > 0


def test_cramers_v_equals_scipy():
    first, second = create_rows(0)[:, 3:5].astype(int).T
    expected = association(crosstab(first, second).count)
    assert _compute_cramers_v(first, second) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(3))
def test_accuracy_is_stable_with_rare_classes_and_unordered_categories(seed):
    rng = np.random.default_rng(seed)
    boroughs = rng.permutation(np.repeat(range(5), [80, 20, 17, 2, 1]))
    zones = rng.integers(len(boroughs), size=4000)
    rows = np.column_stack([rng.normal(size=4000), zones, boroughs[zones]])
    assert compute_utility(rows[:2000], rows[2000:], 1, target=2) > 0.98


def test_feature_may_have_more_categories_than_histogram_bins():
    labels = np.arange(1200) % 2
    rows = np.column_stack([labels, np.arange(1200) // 2, labels]).astype(float)
    assert compute_utility(rows[:800], rows[800:], 1, target=2) == 1


def test_numeric_target_gets_r2():
    real = create_rows(0)
    assert compute_utility(create_samples(False), real, NUMBER_COUNT, target=1) > 0.85
    assert compute_utility(create_samples(True), real, NUMBER_COUNT, target=1) < 0.1
    assert compute_utility(create_samples(False), real, NUMBER_COUNT, target=2) < 0.1
