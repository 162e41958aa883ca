"""Measure the fidelity of synthetic tables, beside TabDiff's published figures and peers'.

Each generator draws as many rows as it trained on, and is compared with them by SDMetrics' shape
and trend error over all column pairs. A resample of the real rows gives the floor. "Nearer" is the
fraction of samples that are nearer to a training row than to an equal set of held-out rows: 50% is
ideal. Times are of training alone. The peers need ctgan and mostlyai-engine.

    python benchmarks/tables.py DATA_DIRECTORY [--tables adult penguins] [--peers tvae mostlyai]
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import pairwise_distances_argmin_min

import backdrift
from backdrift.modalities.tables.evaluation.quality import compute_shape_error, compute_trend_error
from backdrift.runtime.logging import logger

type RowGenerator = Callable[[int], pd.DataFrame]

TABDIFF_ERRORS = {
    "adult": (0.0063, 0.0149),
    "shoppers": (0.0128, 0.0174),
    "magic": (0.0078, 0.0076),
}
"""Shape and trend error from Shi et al. 2025, tables 1 and 2."""
CODE_COLUMNS = {"OperatingSystems", "Browser", "Region", "TrafficType", "Revenue"}
"""The columns of shoppers.csv that hold integers, and that TabDiff scores as categories."""
RESAMPLE_COUNT = 20
MAX_DISTANCE_ROWS = 4000


def read_splits(directory: Path, name: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the training and held-out rows, in TabDiff's proportions; a small table in halves."""
    if name == "adult":
        return pd.read_csv(directory / "adult_train.csv"), pd.read_csv(directory / "adult_test.csv")
    rows = pd.read_csv(directory / f"{name}.csv").dropna().sample(frac=1, random_state=0)
    test_count = len(rows) // (2 if len(rows) < 1000 else 10)
    return rows[test_count:], rows[:test_count]


def fit_tvae(train: pd.DataFrame) -> RowGenerator:
    from ctgan import TVAE

    model = TVAE()
    model.fit(train, list(train.select_dtypes(exclude="number")))
    return model.sample


def fit_mostlyai(train: pd.DataFrame) -> RowGenerator:
    from mostlyai import engine

    workspace = tempfile.mkdtemp()
    engine.split(tgt_data=train, workspace_dir=workspace, model_type="TABULAR")
    # Its privacy guard would blur rare values, which these metrics count as error.
    engine.analyze(workspace_dir=workspace, value_protection=False)
    engine.encode(workspace_dir=workspace)
    engine.train(workspace_dir=workspace, max_training_time=5)

    def draw_rows(count: int) -> pd.DataFrame:
        engine.generate(workspace_dir=workspace, sample_size=count)
        return pd.read_parquet(f"{workspace}/SyntheticData")

    return draw_rows


def fit_backdrift(train: pd.DataFrame, **settings: object) -> RowGenerator:
    return backdrift.train(train, **settings).sample


def measure_errors(real: pd.DataFrame, samples: pd.DataFrame) -> tuple[float, float]:
    """Return the shape error and the trend error."""
    both = pd.concat([real, samples])
    numbers = [name for name in real.select_dtypes("number") if name not in CODE_COLUMNS]
    codes = [pd.factorize(both[name])[0] for name in real if name not in numbers]
    rows = np.column_stack([both[numbers].to_numpy(float), *codes])
    arguments = rows[len(real) :], rows[: len(real)], len(numbers)
    return compute_shape_error(*arguments), compute_trend_error(*arguments, related_only=False)


def measure_nearness(train: pd.DataFrame, test: pd.DataFrame, samples: pd.DataFrame) -> float:
    """Use one-hot categories, numbers scaled by range and L1 distance. Ties split."""
    count = min(len(test), MAX_DISTANCE_ROWS)
    parts = train.sample(count, random_state=0), test[:count], samples[:MAX_DISTANCE_ROWS]
    rows = pd.get_dummies(pd.concat(parts)).fillna(0).to_numpy(np.float32)
    *sets, queries = np.split(rows / np.ptp(rows, axis=0).clip(1e-9), [count, 2 * count])
    first, second = (pairwise_distances_argmin_min(queries, s, metric="manhattan")[1] for s in sets)
    return float((1 + np.sign(second - first)).mean() / 2)


def format_errors(real: pd.DataFrame, sample_sets: list[pd.DataFrame]) -> str:
    """Return two Markdown cells: each error's mean and standard deviation over the sets."""
    errors = np.array([measure_errors(real, samples) for samples in sample_sets])
    return " | ".join(f"{column.mean():.2%} ± {column.std():.2%}" for column in errors.T)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    peers = {"tvae": fit_tvae, "mostlyai": fit_mostlyai}
    parser.add_argument("directory", type=Path)
    parser.add_argument("--tables", nargs="+", default=list(TABDIFF_ERRORS))
    parser.add_argument("--peers", nargs="*", default=[], choices=peers)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int)
    arguments = parser.parse_args()
    logger.setLevel("WARNING")
    generators = {name: peers[name] for name in arguments.peers} | {
        "Backdrift, protection off": partial(fit_backdrift, steps=arguments.steps, min_count=1),
        "Backdrift": partial(fit_backdrift, steps=arguments.steps),
    }
    print("| Table | Generator | Seconds | Shape error | Trend error | Nearer |")
    print("|---|---|---|---|---|---|")
    for table in arguments.tables:
        train, test = read_splits(arguments.directory, table)
        resample = partial(train.sample, frac=1, replace=True)
        resamples = [resample(random_state=seed) for seed in range(RESAMPLE_COUNT)]
        print(f"| {table} | real rows, resampled | | {format_errors(train, resamples)} | |")
        if table in TABDIFF_ERRORS:
            print(
                "| {} | TabDiff, published | | {:.2%} | {:.2%} | |".format(
                    table, *TABDIFF_ERRORS[table]
                )
            )
        for name, fit in generators.items():
            start = perf_counter()
            draw_rows = fit(train)
            seconds = perf_counter() - start
            torch.manual_seed(0)  # Each draw takes its seed from this.
            sample_sets = [draw_rows(len(train)) for _ in range(arguments.seeds)]
            errors = format_errors(train, sample_sets)
            nearer = measure_nearness(train, test, pd.concat(sample_sets))
            print(f"| {table} | {name} | {seconds:.0f} | {errors} | {nearer:.1%} |", flush=True)


if __name__ == "__main__":
    main()
