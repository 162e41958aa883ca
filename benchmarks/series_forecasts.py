"""Backtest forecasts against the seasonal naive one and statsmodels' exponential smoothing.

Each method trains once, on the first part of a series, and forecasts from rolling origins in the
last part. The CRPS is in training standard deviations. Backdrift sees only the last window of each
history; the baselines see all of it. The simulated series also has the forecast of its true model.
"""

import argparse
import itertools
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy.signal import lfilter
from statsmodels.tsa.exponential_smoothing.ets import ETSModel

import backdrift
from backdrift.runtime.logging import logger

DRAW_COUNT = 100
MAX_ORIGIN_COUNT = 400
MAX_SMOOTHING_ROWS = 2000
PERSISTENCE = 0.8


class Task(NamedTuple):
    """A frame whose first column is the time, and where its training and test rows lie."""

    frame: pd.DataFrame
    training_end: int
    test_start: int
    horizon: int
    season: int
    options: dict

    @classmethod
    def split_last_quarter(cls, frame: pd.DataFrame, horizon: int, season: int) -> Task:
        end = 3 * len(frame) // 4
        return cls(frame.reset_index(drop=True), end, end, horizon, season, {})

    @property
    def origins(self) -> np.ndarray:
        """Their stride shares no factor with the season, so they cover every phase."""
        origins = np.arange(self.test_start, len(self.frame) - self.horizon + 1)
        stride = max(1, round(len(origins) / MAX_ORIGIN_COUNT))
        return origins[:: next(s for s in itertools.count(stride) if np.gcd(s, self.season) == 1)]

    @property
    def values(self) -> np.ndarray:
        return self.frame.iloc[:, 1:].to_numpy(float)


def load_etth1(directory: Path, minutes: float) -> Task:
    frame = pd.read_csv(directory / "ETTh1.csv.gz", parse_dates=["date"])[:14_400]
    return Task(frame, 8640, 11_520, 24, 24, {"minutes": minutes})


def compute_true_mean(steps: np.ndarray) -> np.ndarray:
    angles = 2 * np.pi * steps / 24
    return 50 + 0.01 * steps + 5 * np.sin(angles) + 2 * np.cos(2 * angles)


def simulate_series() -> Task:
    noise = lfilter([1], [1, -PERSISTENCE], np.random.default_rng(0).normal(size=8000))
    times = pd.date_range("2020-01-01", periods=len(noise), freq="h")
    frame = pd.DataFrame({"time": times, "value": compute_true_mean(np.arange(len(noise))) + noise})
    return Task.split_last_quarter(frame, 24, 24)


def load_dataset(name: str) -> pd.DataFrame:
    return getattr(sm.datasets, name).load_pandas().data


def load_sea_temperatures() -> Task:
    values = load_dataset("elnino").iloc[:, 1:].to_numpy().ravel()
    months = pd.date_range("1950-01-01", periods=len(values), freq="MS")
    return Task.split_last_quarter(pd.DataFrame({"month": months, "degrees": values}), 12, 12)


def load_economy() -> Task:
    frame = load_dataset("macrodata")[
        ["realgdp", "realcons", "realinv", "cpi", "unemp", "tbilrate"]
    ]
    frame.insert(0, "quarter", pd.date_range("1959-01-01", periods=len(frame), freq="QS"))
    return Task.split_last_quarter(frame, 4, 4)


TASKS: dict[str, Callable[[], Task]] = {
    "simulated": simulate_series,
    "elnino": load_sea_temperatures,
    "sunspots": lambda: Task.split_last_quarter(load_dataset("sunspots"), 5, 11),
    "nile": lambda: Task.split_last_quarter(load_dataset("nile"), 3, 1),
    "co2": lambda: Task.split_last_quarter(load_dataset("co2").reset_index(), 26, 52),
    "macrodata": load_economy,
}


def draw_normal(means: np.ndarray, stds: np.ndarray) -> np.ndarray:
    """Return random draws, as Backdrift's are, of shape (origins, draws, horizon, channels)."""
    deviates = np.random.default_rng(0).normal(size=(len(means), DRAW_COUNT, *means.shape[1:]))
    return means[:, None] + stds[:, None] * deviates


def forecast_with_backdrift(task: Task) -> np.ndarray:
    time_name = task.frame.columns[0]
    model = backdrift.train(task.frame[: task.training_end], time_column=time_name, **task.options)
    draws = []
    for origin in task.origins:
        history = task.frame[max(0, origin - model.codec.context_length) : origin]
        frame = model.forecast(history, task.horizon, DRAW_COUNT, seed=int(origin))
        draws.append(frame.iloc[:, 2:].to_numpy(float).reshape(DRAW_COUNT, task.horizon, -1))
    return np.stack(draws)


def forecast_naively(task: Task) -> np.ndarray:
    values = pd.DataFrame(task.values).ffill().to_numpy()
    repeats, phases = np.divmod(np.arange(task.horizon), task.season)
    changes = values[task.season :] - values[: -task.season]
    stds = [np.sqrt(np.mean(changes[: origin - task.season] ** 2, 0)) for origin in task.origins]
    means = values[task.origins[:, None] - task.season + phases]
    return draw_normal(means, np.stack(stds)[:, None] * np.sqrt(repeats + 1)[:, None])


def forecast_by_smoothing(task: Task) -> np.ndarray:
    """For each channel, use the additive model with the best AICc on the training rows."""
    first = max(0, task.training_end - MAX_SMOOTHING_ROWS)
    trends = [{}, {"trend": "add"}, {"trend": "add", "damped_trend": True}]
    seasons = [{}, {"seasonal": "add", "seasonal_periods": task.season}][: 1 + (task.season > 1)]
    forms = [trend | season for trend in trends for season in seasons]
    moments = []
    for channel in task.values.T:
        series = pd.Series(channel[first:]).ffill()
        training = series[: task.training_end - first]
        fits = [(ETSModel(training, **form).fit(disp=False), form) for form in forms]
        fit, form = min(fits, key=lambda pair: pair[0].aicc)
        smoothed = ETSModel(series, **form).smooth(fit.params)
        starts = (task.origins - first).tolist()
        results = [smoothed.get_prediction(s, s + task.horizon - 1, dynamic=True) for s in starts]
        # The variance must come from the training rows too.
        scale = fit.mse / smoothed.mse
        moments.append([(r.predicted_mean, np.sqrt(scale * r.var_pred_mean)) for r in results])
    means, stds = np.array(moments, float).transpose(2, 1, 3, 0)
    return draw_normal(means, stds)


def forecast_with_true_model(task: Task) -> np.ndarray:
    ahead = np.arange(1, task.horizon + 1)
    last = task.origins[:, None] - 1
    means = compute_true_mean(last + ahead)
    means += PERSISTENCE**ahead * (task.values[last, 0] - compute_true_mean(last))
    stds = np.sqrt((1 - PERSISTENCE ** (2 * ahead)) / (1 - PERSISTENCE**2))
    return draw_normal(means[..., None], np.broadcast_to(stds[:, None], (*means.shape, 1)))


def measure_forecasts(task: Task, draws: np.ndarray) -> tuple[float, float, float]:
    """Return the unbiased CRPS, the MAE of the median, and the coverage of the 90% interval."""
    real = task.values[task.origins[:, None] + np.arange(task.horizon)]
    unit = np.nanstd(task.values[: task.training_end], axis=0)
    pairs = abs(draws - np.roll(draws, 1, axis=1)).mean(1)
    crps = (abs(draws - real[:, None]).mean(1) - pairs / 2) / unit
    low, median, high = np.quantile(draws, [0.05, 0.5, 0.95], axis=1, method="weibull")
    is_covered = ((low <= real) & (real <= high))[np.isfinite(real)]
    return np.nanmean(crps), np.nanmean(abs(median - real) / unit), is_covered.mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with ETTh1.csv.gz")
    parser.add_argument("--series", nargs="+", default=["ETTh1", *TASKS], choices=["ETTh1", *TASKS])
    parser.add_argument("--minutes", type=float, default=4.9, help="for ETTh1")
    arguments = parser.parse_args()
    logger.setLevel("WARNING")
    warnings.filterwarnings("ignore", module="statsmodels")

    print("| Series | Method | Seconds | CRPS | MAE | 90% coverage |\n|---|---|---|---|---|---|")
    for name in arguments.series:
        task = load_etth1(arguments.data, arguments.minutes) if name == "ETTh1" else TASKS[name]()
        methods = {
            "Backdrift": forecast_with_backdrift,
            "seasonal naive": forecast_naively,
            "exponential smoothing": forecast_by_smoothing,
        }
        if name == "simulated":
            methods["true model"] = forecast_with_true_model
        for method, forecast in methods.items():
            start = time.perf_counter()
            draws = forecast(task)
            seconds = time.perf_counter() - start
            crps, mae, coverage = measure_forecasts(task, draws)
            row = f"{seconds:.0f} | {crps:.4f} | {mae:.4f} | {coverage:.1%}"
            print(f"| {name} | {method} | {row} |", flush=True)


if __name__ == "__main__":
    main()
