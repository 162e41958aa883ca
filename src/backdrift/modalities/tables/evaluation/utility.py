"""Fit gradient-boosted trees to samples, and score them on real rows."""

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import r2_score

MAX_CLASSES = 20
"""Each class costs one tree an iteration, so only the most frequent are predicted."""
MAX_FEATURE_CATEGORIES = 254
MISSING_NUMBER = -1e30
BOOSTING_OPTIONS = {
    "max_iter": 40,
    "learning_rate": 0.2,
    "max_leaf_nodes": 16,
    "min_samples_leaf": 3,
    # A rare class has Hessians near 0, so its leaf values diverge without this penalty.
    "l2_regularization": 1.0,
    "early_stopping": False,
    "random_state": 0,
}


def compute_utility(samples: np.ndarray, real: np.ndarray, number_count: int, target: int) -> float:
    """Return the accuracy for a category, or R² for a number.

    Args:
        samples: Shape (rows, columns): `number_count` numbers, then category indices.
        real: The test rows, with the same columns.
        target: The index of the column to predict.
    """
    is_category = np.delete(np.arange(real.shape[1]) >= number_count, target)
    options = BOOSTING_OPTIONS | {"categorical_features": is_category}
    train_x = np.nan_to_num(np.delete(samples, target, 1), nan=MISSING_NUMBER)
    test_x = np.nan_to_num(np.delete(real, target, 1), nan=MISSING_NUMBER)
    for index in np.flatnonzero(is_category):
        categories = _find_most_frequent(train_x[:, index], MAX_FEATURE_CATEGORIES)
        for features in (train_x, test_x):
            features[:, index] = categories.get_indexer(features[:, index]) + 1
    train_y = samples[:, target]
    test_y = real[:, target]
    if target >= number_count:
        is_train = np.isin(train_y, _find_most_frequent(train_y, MAX_CLASSES))
        trees = HistGradientBoostingClassifier(**options).fit(train_x[is_train], train_y[is_train])
        return float((trees.predict(test_x) == test_y).mean())
    is_train = ~np.isnan(train_y)
    is_test = ~np.isnan(test_y)
    if min(is_train.sum(), is_test.sum()) < 2:
        return 0.0
    trees = HistGradientBoostingRegressor(**options).fit(train_x[is_train], train_y[is_train])
    return float(r2_score(test_y[is_test], trees.predict(test_x[is_test])))


def _find_most_frequent(values: np.ndarray, count: int) -> pd.Index:
    return pd.Series(values).value_counts().index[:count]
