"""What the network sees of each numeric channel: measurements without units."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from backdrift.modalities.series.linear import LinearEstimate, LinearModel

MAX_LOG_SCALE_RATIO = 3.0
MAX_LOG_UNIT_RATIO = 2.0
MAX_LOG_COMMON_RATIO = 1.0
MAX_LEVEL_SCORE = 2.0
RECENT_STEP_COUNT = 8
DEVIATION_FLOOR = 0.1
"""Added to a ratio of errors before its logarithm is taken."""


def compute_units(model: LinearModel, estimate: LinearEstimate) -> Tensor:
    """Return each channel's scale in a unit that a window's channels share: (batch, 1, channels).

    In that unit, a linear relation between channels is the same in every window.
    """
    log_ratio = (estimate.scale / model.prior.typical).log().float()
    relative = log_ratio - F.softshrink(log_ratio.mean(2, keepdim=True), MAX_LOG_COMMON_RATIO)
    return relative.clamp(-MAX_LOG_UNIT_RATIO, MAX_LOG_UNIT_RATIO).exp()


def list_joint_features(
    model: LinearModel, estimate: LinearEstimate, units: Tensor
) -> list[Tensor]:
    """Return the inputs of the encoder, which sees all channels: each (batch, steps, channels)."""
    neighbors = estimate.neighbors
    is_observed = estimate.is_observed
    line = estimate.path.where(is_observed, neighbors.interpolate(estimate.path))
    return [
        is_observed,
        (estimate.path_std * units).log().where(~is_observed, 0),
        (line - line.mean(1, keepdim=True)) * units / model.spread,
        line.diff(dim=1, prepend=line[:, :1]) * units,
        (line - neighbors.interpolate(line)) * units,
        (estimate.path - line) * units,
    ]


def list_level_features(
    estimate: LinearEstimate, means: Tensor, stds: Tensor, lacks_level: Tensor | bool
) -> list[Tensor]:
    """Return the standardized values, and whether their window is in the training data's range.

    Beyond that range the network sees only changes, so it treats every level alike.
    """
    scores = (estimate.mean - means) / stds
    is_inside = (scores.mean(1, keepdim=True).abs() <= MAX_LEVEL_SCORE) & ~torch.as_tensor(
        lacks_level
    )
    return [scores.where(is_inside, 0), is_inside]


def stack_own_features(
    model: LinearModel, estimate: LinearEstimate, season: int, start: int
) -> Tensor:
    """Return the inputs of the head that all channels share: (batch, steps, channels, features)."""
    path = estimate.path
    std = estimate.path_std
    is_observed = estimate.is_observed
    period = season if 2 * season <= path.shape[1] else 1
    seasonal_mean = _average_by_phase(path, is_observed, period)
    deviations = (path - seasonal_mean).abs()
    # Neighboring phases are about as volatile, and add to the few seasons of a window.
    seasonal_deviation = _average_by_phase(deviations, is_observed, period, smooth=True)
    sizes = estimate.errors.abs() / model.noise
    recent_size = estimate.neighbors.take_before(_average_recent(sizes, is_observed))
    mean_size = _average_by_phase(sizes, is_observed, 1)
    features = [
        std.log(),
        _compute_log_ratio(model, estimate),
        path / model.spread,
        (seasonal_mean - path) / std,
        (path.roll(period, dims=1) - path) / std,
        (estimate.neighbors.interpolate(path) - path) / std,
        (seasonal_deviation / std + DEVIATION_FLOOR).log(),
        (_average_by_phase(sizes, is_observed, period, smooth=True) + DEVIATION_FLOOR).log(),
        (recent_size + DEVIATION_FLOOR).log(),
        (mean_size + DEVIATION_FLOOR).log(),
    ]
    return torch.stack([feature.expand_as(path)[:, start:].float() for feature in features], dim=3)


def _compute_log_ratio(model: LinearModel, estimate: LinearEstimate) -> Tensor:
    """Return how far each window's scale is from the typical one."""
    log_ratio = (estimate.scale / model.prior.typical).log()
    return log_ratio.clamp(-MAX_LOG_SCALE_RATIO, MAX_LOG_SCALE_RATIO)


def _average_by_phase(
    values: Tensor, is_observed: Tensor, period: int, smooth: bool = False
) -> Tensor:
    """Return at each step the mean of the observed values that share its phase; 0 without any."""
    length = values.shape[1]
    repeat_count = math.ceil(length / period)
    terms = F.pad(torch.stack([values * is_observed, is_observed]), (0, 0, 0, -length % period))
    totals = torch.unflatten(terms, 2, (repeat_count, period)).sum(2)
    if smooth:
        totals = totals + (totals.roll(1, dims=2) + totals.roll(-1, dims=2)) / 2
    return (totals[0] / totals[1].clamp(min=0.5)).repeat(1, repeat_count, 1)[:, :length]


def _average_recent(values: Tensor, is_observed: Tensor) -> Tensor:
    """Return the mean of the observed values among each step and a few before it."""
    totals = torch.stack([values * is_observed, is_observed]).cumsum(2)
    totals = totals - F.pad(totals, (0, 0, RECENT_STEP_COUNT, 0))[:, :, :-RECENT_STEP_COUNT]
    return (totals[0] / totals[1].clamp(min=1)).clamp(min=0)
