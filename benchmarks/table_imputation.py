"""Compare `fill` with scikit-learn's IterativeImputer with random forests.

Each trial removes 20% of the cells, and both methods see only the rest. Times include training.
A table under 1,000 rows has few missing cells, so its figures average several trials.

    python benchmarks/table_imputation.py penguins.csv adult_train.csv magic.csv [--steps N]
"""

import argparse
import warnings
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import IterativeImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import backdrift
from backdrift.runtime.logging import logger

MISSING_FRACTION = 0.2
SMALL_TABLE_TRIALS = 3
ITERATION_COUNT = 4
# missForest's tree count and regression settings. Its leaves of 1 for categories are less accurate.
FOREST_OPTIONS = {
    "n_estimators": 100,
    "max_features": 1 / 3,
    "min_samples_leaf": 5,
    "random_state": 0,
}


def impute_with_forests(incomplete: pd.DataFrame, job_count: int = -1) -> pd.DataFrame:
    """Classify categories and regress numbers, from one-hot categories and numbers."""
    categories = {
        name: pd.Categorical(incomplete[name])
        for name in incomplete.select_dtypes(exclude="number")
    }
    codes = {name: np.where(c.codes < 0, np.nan, c.codes) for name, c in categories.items()}
    is_category = incomplete.columns.isin(categories)

    class MixedImputer(IterativeImputer):
        def _impute_one_feature(self, filled, mask, target, predictors, **options):
            one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
            encoder = make_column_transformer(
                (one_hot, is_category[predictors]), remainder="passthrough"
            )
            forest = RandomForestClassifier if is_category[target] else RandomForestRegressor
            options["estimator"] = make_pipeline(
                encoder, forest(**FOREST_OPTIONS, n_jobs=job_count)
            )
            return super()._impute_one_feature(filled, mask, target, predictors, **options)

    imputer = MixedImputer(max_iter=ITERATION_COUNT, initial_strategy="median", tol=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        values = imputer.fit_transform(incomplete.assign(**codes).to_numpy(float))
    filled = pd.DataFrame(values, columns=incomplete.columns)
    for name in incomplete:
        if name in categories:
            filled[name] = categories[name].categories[filled[name].astype(int)]
        elif (incomplete[name].dropna() % 1 == 0).all():  # Both methods must give valid cells.
            filled[name] = filled[name].round()
    return filled


def remove_cells(complete: pd.DataFrame, seed: int) -> pd.DataFrame:
    return complete.mask(np.random.default_rng(seed).random(complete.shape) < MISSING_FRACTION)


def measure_errors(
    complete: pd.DataFrame, incomplete: pd.DataFrame, filled: pd.DataFrame
) -> pd.Series:
    """Return each number's RMSE in standard deviations, and each category's error rate."""
    errors = {}
    for name in complete:
        is_removed = complete[name].notna() & incomplete[name].isna()
        expected = complete[name][is_removed]
        actual = filled[name][is_removed]
        if name in complete.select_dtypes("number"):
            errors[name] = ((actual - expected) ** 2).mean() ** 0.5 / complete[name].std()
        else:
            errors[name] = (actual != expected).mean()
    return pd.Series(errors)


def run_trials(
    complete: pd.DataFrame, impute: Callable[[pd.DataFrame], pd.DataFrame]
) -> tuple[pd.Series, float]:
    """Return the mean errors, and the mean seconds of a trial."""
    trial_count = SMALL_TABLE_TRIALS if len(complete) < 1000 else 1
    trials = [remove_cells(complete, seed) for seed in range(trial_count)]
    start = perf_counter()
    errors = [measure_errors(complete, incomplete, impute(incomplete)) for incomplete in trials]
    return sum(errors) / trial_count, (perf_counter() - start) / trial_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="+", type=Path)
    parser.add_argument("--steps", type=int)
    arguments = parser.parse_args()
    logger.setLevel("WARNING")
    methods = {
        "Forests": impute_with_forests,
        "Backdrift": lambda incomplete: backdrift.train(incomplete, steps=arguments.steps).fill(
            incomplete
        ),
    }
    print("| Table | Method | Seconds | RMSE / sd | Accuracy | Best in columns |")
    print("|---|---|---|---|---|---|")
    for path in arguments.tables:
        complete = pd.read_csv(path)
        is_number = complete.columns.isin(complete.select_dtypes("number").columns)
        results = {name: run_trials(complete, impute) for name, impute in methods.items()}
        lowest = np.minimum(*(errors for errors, _ in results.values()))
        for name, (errors, seconds) in results.items():
            print(
                f"| {path.name} | {name} | {seconds:.0f} | {errors[is_number].mean():.3f} "
                f"| {1 - errors[~is_number].mean():.1%} "
                f"| {(errors == lowest).sum()} of {len(errors)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
