"""Evaluate a model of series by forecasts from rolling origins, beside the seasonal naive one."""

from collections.abc import Iterable

import numpy as np
from scipy.special import ndtri
lazy from matplotlib.axes import Axes

from backdrift.data.dataset import sample_examples
from backdrift.evaluation import charts
from backdrift.evaluation.comparison import EvaluatedModel
from backdrift.evaluation.figures import Figure, ReportPanel
from backdrift.evaluation.report import Report
from backdrift.modalities.series.codec import SeriesCodec
from backdrift.modalities.series.datasets import SeriesDataset
from backdrift.modalities.series.predictor import Predictor
from backdrift.modalities.series.tasks.charts import MAX_SERIES, plot_forecasts
from backdrift.modalities.series.tasks.forecasting import find_modes
from backdrift.modalities.series.tasks.paths import draw_forecasts
from backdrift.runtime.errors import require

DEFAULT_DRAW_COUNT = 100
MAX_ORIGIN_COUNT = 200
MAX_BACKTEST_VALUES = 2**24
NAIVE_SEASON_COUNT = 4
PATH_COUNT = 64
COVERAGES = (0.5, 0.9)

_BASELINE_NOTE = (
    "The seasonal naive forecast repeats the last season, with normal errors of the size that it "
    "had in the history."
)


def run_backtest(
    predictor: Predictor,
    model: EvaluatedModel,
    dataset: SeriesDataset,
    horizon: int | None,
    n: int | None,
) -> Report:
    """Forecast from evenly spaced steps of `dataset`: those after the training data, if any are."""
    codec = predictor.codec
    layout = codec.layout
    draw_count = DEFAULT_DRAW_COUNT if n is None else n
    require(draw_count >= 2, f"`n={n}` must be at least 2.")
    horizon = codec.horizon if horizon is None else horizon
    count = MAX_BACKTEST_VALUES // (draw_count * max(horizon, 1) * len(layout.channel_indices))
    indices, notes = _select_origins(codec, dataset, horizon, min(max(count, 1), MAX_ORIGIN_COUNT))
    series = dataset.find_series(indices)
    origins = indices - dataset.offsets[series]
    draws = draw_forecasts(predictor, dataset, series, origins, horizon, draw_count)
    real = dataset.gather(series, origins, horizon).values[..., layout.channel_indices]
    naive, naive_std = _forecast_naively(codec, dataset, indices, horizon)
    figures: dict[str, Figure] = {}
    panels: dict[str, ReportPanel] = {}
    numbers = slice(len(layout.number_indices))
    if np.isfinite(real[..., numbers]).any():
        deviates = ndtri((np.arange(draw_count) + 0.5) / draw_count)[:, None, None]
        naive_draws = (naive[:, None] + naive_std[:, None] * deviates)[..., numbers]
        figures, panels = _compare_numbers(
            codec, draws[..., numbers], naive_draws, real[..., numbers]
        )
        shown = sample_examples(np.arange(len(series)), MAX_SERIES - 1)
        chart = plot_forecasts(codec, dataset, series[shown], origins[shown], draws[shown])
        panels = {
            "Forecasts": ReportPanel(charts.encode_data_uri(chart.savefig), is_wide=True)
        } | panels
        figures["autocorrelation_error"], panels["Autocorrelation"] = _compare_autocorrelation(
            predictor, dataset, indices
        )
    categories = slice(numbers.stop, None)
    if np.isfinite(actual := real[..., categories]).any():
        hits = (
            np.where(np.isnan(actual), np.nan, guess == actual)
            for guess in (find_modes(draws[..., categories]), naive[..., categories])
        )
        figures["accuracy"] = _average(hits, "How often a category's most common draw is right.")
    if model.history.validation_history:
        steps, _, _, losses = np.array(model.history.validation_history, float).T
        picture = charts.render_chart(
            lambda axes: axes.plot(steps, losses, ".-"), xlabel="step", ylabel="held-out loss"
        )
        panels["Training"] = ReportPanel(picture)
    return Report(
        title=f"A model of {model.description}",
        figures=figures,
        memorised=None,
        notes=notes,
        settings={
            "weights": f"averaged, at step {model.history.step}",
            "sampler": predictor.plan.description,
            "horizon": horizon,
            "draws": draw_count,
            "season": codec.season,
            **model.settings,
        },
        panels=panels,
        headings=("model", "seasonal naive"),
        baseline_note=_BASELINE_NOTE,
    )


def compute_crps(draws: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Return E|X - y| - E|X - X'| / 2 without bias, for draws along the second axis."""
    count = draws.shape[1]
    weights = (2 * np.arange(count) - count + 1) / (count * (count - 1))
    spread = np.moveaxis(np.sort(draws, axis=1), 1, -1) @ weights
    return np.asarray(abs(draws - real[:, None]).mean(1) - spread)


def _select_origins(
    codec: SeriesCodec, dataset: SeriesDataset, horizon: int, count: int
) -> tuple[np.ndarray, list[str]]:
    """Return the first step of each forecast, and any caveat."""
    indices = dataset.observed_indices
    series = dataset.find_series(indices)
    # Each series' first value has no history.
    indices = indices[1:][np.diff(series) == 0]
    require(len(indices), "A backtest needs a series with two values or more.")
    series = dataset.find_series(indices)
    is_new = dataset.locate(indices) > codec.training_end - 0.5
    notes = []
    if not is_new.any():
        notes.append(
            "No row is later than the training data, so the model may have seen what it "
            "forecasts. Later data is a stricter test."
        )
    has_history = indices - dataset.offsets[series] >= codec.context_length
    has_future = indices + horizon <= dataset.offsets[series + 1]
    is_selected = np.ones(len(indices), bool)
    for preference in (is_new, has_history, has_future):
        is_selected &= preference if (is_selected & preference).any() else True
    if is_selected.sum() < 2 * horizon:
        notes.append("The forecasts cover few steps and overlap, so the figures are rough.")
    return sample_examples(indices[is_selected], count), notes


def _forecast_naively(
    codec: SeriesCodec, dataset: SeriesDataset, indices: np.ndarray, horizon: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the standard deviation, each of shape (origins, horizon, channels)."""
    season = codec.season
    length = season * max(NAIVE_SEASON_COUNT, -(-codec.context_length // season))
    history = dataset.gather_around(indices, length, length).values[
        ..., codec.layout.channel_indices
    ]
    seasons = history.reshape(len(indices), -1, season, history.shape[2])
    latest = _take_latest(seasons)
    latest = np.nan_to_num(np.where(np.isnan(latest), _take_latest(history)[:, None], latest))
    errors = np.diff(seasons, axis=1)
    variance = np.nansum(errors**2, axis=(1, 2)) / np.isfinite(errors).sum((1, 2)).clip(min=1)
    repeats, phases = np.divmod(np.arange(horizon), season)
    return latest[:, phases], np.sqrt(variance[:, None] * (repeats[:, None] + 1))


def _take_latest(values: np.ndarray) -> np.ndarray:
    """Return the last finite value along the second axis, if there is one."""
    reversed_values = values[:, ::-1]
    latest = np.isfinite(reversed_values).argmax(1, keepdims=True)
    return np.take_along_axis(reversed_values, latest, axis=1)[:, 0]


def _compare_numbers(
    codec: SeriesCodec, draws: np.ndarray, naive: np.ndarray, real: np.ndarray
) -> tuple[dict[str, Figure], dict[str, ReportPanel]]:
    unit = codec.stds.where(codec.stds > 0, 1).numpy()
    crps = [compute_crps(each, real) / unit for each in (draws, naive)]
    errors = [abs(np.median(each, axis=1) - real) / unit for each in (draws, naive)]
    figures = {
        "crps": _average(
            crps, "The error of the whole distribution, in standard deviations. Lower is better."
        ),
        "mae": _average(errors, "The absolute error of the median, in the same units."),
    }
    for mass in COVERAGES:
        hits = (_find_covered(each, real, mass) for each in (draws, naive))
        meaning = f"How often the central {mass:.0%} interval holds the real value."
        figures[f"coverage_{100 * mass:.0f}"] = _average(hits, meaning)

    def draw_curves(axes: Axes) -> None:
        for values, label in zip(crps, ("model", "seasonal naive"), strict=True):
            means = np.ma.masked_invalid(values).mean((0, 2))
            axes.plot(np.arange(1, len(means) + 1), means, ".-", label=label)
        axes.legend(frameon=False)

    chart = charts.render_chart(draw_curves, xlabel="steps ahead", ylabel="CRPS")
    return figures, {"Error by horizon": ReportPanel(chart)}


def _find_covered(draws: np.ndarray, real: np.ndarray, mass: float) -> np.ndarray:
    """Return the part of each real value's rank that lies in the central `mass` of all ranks.

    A tie, such as a zero among zeros, spans several ranks.
    """
    rank_count = draws.shape[1] + 1
    low = (draws < real[:, None]).sum(1) / rank_count
    high = ((draws <= real[:, None]).sum(1) + 1) / rank_count
    overlap = np.minimum(high, 0.5 + mass / 2) - np.maximum(low, 0.5 - mass / 2)
    return np.asarray(np.where(np.isnan(real), np.nan, overlap.clip(min=0) / (high - low)))


def _average(pair: Iterable[np.ndarray], meaning: str) -> Figure:
    """Average the model's and the baseline's values within each origin, then over those."""
    own, other = (np.ma.masked_invalid(each).mean((1, 2)).compressed() for each in pair)
    return Figure.from_mean(own, other, meaning)


def _compare_autocorrelation(
    predictor: Predictor, dataset: SeriesDataset, indices: np.ndarray
) -> tuple[Figure, ReportPanel]:
    """Compare single draws with what really followed, over a window's length."""
    codec = predictor.codec
    length = codec.window_length
    series = dataset.find_series(indices)
    # Near the end of a series, a path starts earlier so that real values cover it.
    origins = np.minimum(indices, dataset.offsets[series + 1] - length) - dataset.offsets[series]
    items = sample_examples(np.arange(len(indices)), PATH_COUNT)
    series = series[items]
    origins = origins[items].clip(min=1)
    real = dataset.gather(series, origins, length).values[..., codec.layout.number_indices]
    drawn = draw_forecasts(predictor, dataset, series, origins, length, 1)[:, 0, :, : real.shape[2]]
    naive, _ = _forecast_naively(codec, dataset, dataset.offsets[series] + origins, length)
    curves = {
        label: _compute_autocorrelation(np.where(np.isnan(real), np.nan, values))
        for label, values in {
            "real": real,
            "drawn": drawn,
            "naive": naive[..., : real.shape[2]],
        }.items()
    }
    errors = (float(abs(curves[label] - curves["real"]).mean()) for label in ("drawn", "naive"))
    meaning = "The mean absolute difference between the autocorrelations of draws and of real data."
    figure = Figure(next(errors), 0.0, next(errors), None, len(series), meaning)

    def draw_curves(axes: Axes) -> None:
        for label in ("real", "drawn"):
            axes.plot(np.arange(1, len(curves[label]) + 1), curves[label].mean(1), label=label)
        axes.legend(frameon=False)

    return figure, ReportPanel(
        charts.render_chart(draw_curves, xlabel="lag", ylabel="autocorrelation")
    )


def _compute_autocorrelation(paths: np.ndarray) -> np.ndarray:
    """Return the mean over paths at each lag up to half their length: shape (lags, channels)."""
    masked = np.ma.masked_invalid(paths)
    centered = (masked - masked.mean(1, keepdims=True)).filled(0)
    energy = np.square(centered).sum(1).clip(min=np.finfo(float).tiny)
    lags = range(1, paths.shape[1] // 2 + 1)
    return np.stack(
        [((centered[:, lag:] * centered[:, :-lag]).sum(1) / energy).mean(0) for lag in lags]
    )
