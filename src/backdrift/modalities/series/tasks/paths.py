"""Continue series for any number of steps, one horizon at a time."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from backdrift.modalities.series.anchors import find_anchors
from backdrift.modalities.series.codec import SeriesCodec
from backdrift.modalities.series.datasets import Anchors, SeriesDataset, Windows
from backdrift.modalities.series.linear import Neighbors, find_steady_steps, measure_changes
from backdrift.modalities.series.predictor import Predictor
from backdrift.runtime.errors import require
from backdrift.runtime.randomness import RandomStream

INTERMITTENT_ALLOWANCE = 1.5
"""A channel that is often zero may exceed its limit so far, since its roughness varies more."""

MAX_DRAWS = 10_000
MAX_DRAWN_VALUES = 2**27


def continue_paths(
    predictor: Predictor,
    paths: Windows,
    step_count: int,
    first: int,
    draw_count: int = 1,
    create_anchors: Callable[[int], Anchors] | None = None,
) -> np.ndarray:
    """Draw the channels of `step_count` steps after each context.

    Args:
        paths: A context, then at least one window's worth of steps more than `step_count`, in
            which only covariates have values. They are overwritten.
        first: The index of the first draw, which selects its noise.
        draw_count: The consecutive draws for each path. With several, the steps fit one horizon.
        create_anchors: For synthetic series, which also stay within each column's stored range:
            returns the anchors of the horizon that starts at a step.

    Returns:
        Shape (len(paths) · draw_count, step_count, channels).
    """
    codec = predictor.codec
    origin = codec.context_length
    values = codec.layout.spread_static(torch.from_numpy(paths.values)).numpy()
    limits = None
    parts = []
    for start in range(0, step_count, codec.horizon):
        steps = slice(start, start + codec.window_length)
        windows = Windows(
            values[:, steps],
            paths.clock[:, steps],
            paths.is_in_split[:, steps],
            paths.anchors if create_anchors is None else create_anchors(start),
            None if start else paths.is_start,
        )
        if limits is not None:
            windows = _limit_roughness(codec, windows, limits)
        elif step_count > codec.horizon:
            limits = codec.estimate_linearly(windows).scale
        span = slice(origin, origin + min(codec.horizon, step_count - start))
        rng = RandomStream(predictor.pipeline.seed, "series", start, first=first)
        parts.append(predictor.draw(windows, span, rng, draw_count))
        if create_anchors is not None:
            codec.layout.clip_to_range(parts[-1])
        if draw_count == 1:
            values[:, steps][:, span, codec.layout.channel_indices] = parts[-1]
    return np.concatenate(parts, axis=1)


def _limit_roughness(codec: SeriesCodec, windows: Windows, limits: Tensor) -> Windows:
    """Return windows whose contexts shrink toward their last values, if they exceed `limits`.

    A draw is as rough as its context, so any excess would otherwise compound without bound.
    """
    layout = codec.layout
    numbers = torch.from_numpy(windows.values[..., layout.number_indices])
    is_steady = find_steady_steps(codec.regressors.compute(windows, layout))
    sizes, _ = measure_changes(numbers, Neighbors.find(numbers.isfinite()), is_steady)
    has_flag = torch.tensor(layout.has_zero_flag, dtype=torch.bool)
    factors = (limits.where(~has_flag, INTERMITTENT_ALLOWANCE * limits) / sizes).clamp(max=1)
    centers = numbers[:, codec.context_length - 1, None].masked_fill(has_flag, 0)
    limited = windows.values.copy()
    limited[..., layout.number_indices] = centers.lerp(numbers, factors).numpy()
    return replace(windows, values=limited)


def draw_forecasts(
    predictor: Predictor,
    dataset: SeriesDataset,
    series: np.ndarray,
    origins: np.ndarray,
    horizon: int,
    draw_count: int,
) -> np.ndarray:
    """Forecast from some steps, given the channels before them and all covariates.

    Args:
        series, origins: The series and the first step of each forecast, counted from its start.

    Returns:
        Shape (len(series), draw_count, horizon, channels).
    """
    codec = predictor.codec
    channels = codec.layout.channel_indices
    require(horizon >= 1, f"`horizon={horizon}` must be at least 1.")
    require(1 <= draw_count <= MAX_DRAWS, f"`n={draw_count}` must be from 1 to {MAX_DRAWS:,}.")
    shape = (len(series), draw_count, horizon, len(channels))
    require(
        len(series) * draw_count * horizon * len(channels) <= MAX_DRAWN_VALUES,
        f"{len(series):,} forecasts with `n={draw_count}` and `horizon={horizon}` are past the "
        f"limit of {MAX_DRAWN_VALUES:,} values. Lower those, or forecast fewer series at a time.",
    )
    # Within one horizon, all draws share their context, which is then encoded only once.
    shared_count = draw_count if horizon <= codec.horizon else 1
    items = np.arange(len(series)).repeat(draw_count // shared_count)
    draws = np.empty((len(series) * draw_count, horizon, len(channels)))

    starts = dataset.offsets[series] + origins - codec.context_length
    anchors = find_anchors(codec, dataset, series, starts, looks_ahead=False)

    def draw_batch(rows: slice) -> tuple[int, np.ndarray]:
        first_steps = origins[items[rows]] - codec.context_length
        paths = dataset.gather(series[items[rows]], first_steps, horizon + codec.window_length)
        paths.values[:, codec.context_length :, channels] = np.nan
        paths = replace(paths, anchors=anchors[items[rows]])
        first = rows.start * shared_count
        return first, continue_paths(predictor, paths, horizon, first, shared_count)

    step_count = codec.window_length + (
        shared_count * horizon if shared_count > 1 else horizon // 8
    )
    for first, part in predictor.map_batches(draw_batch, len(items), step_count, "Forecasting"):
        draws[first : first + len(part)] = part
    return draws.reshape(shape)
