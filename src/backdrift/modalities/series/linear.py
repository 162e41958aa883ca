"""A linear estimate of a window's unknown values, with the size and correlation of its errors.

Each channel is x_t = level + scale · (u_t · β + y_t), for regressors u_t and an autoregression y_t.
The level and the scale come from the window itself, so the estimate suits any range of values.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from backdrift.modalities.series.datasets import Anchors
from backdrift.runtime.errors import require

PRIOR_CHANGE_COUNT = 2
"""The typical scale counts as so many changes of a window."""

MAX_LOG_SHRINKAGE = 1.0
"""A scale further from the typical one is pulled toward it no harder."""

MAX_STEADY_JUMP = 2.05
"""In standard deviations of a known column. A sine or the trend never jumps so far."""

MIN_RELATIVE_VARIANCE = 1e-4
MAX_CORRELATION = 0.995

MIN_WINDOW = 5
MAX_WINDOW = 2048
MAX_COVARIANCE_COUNT = 2**27
"""The limit of the channels times the square of the window."""


def validate_window(window: int, channel_count: int) -> None:
    """Refuse a window whose tables of covariances would be too large."""
    limit = min(MAX_WINDOW, math.isqrt(MAX_COVARIANCE_COUNT // max(channel_count, 1)))
    require(
        MIN_WINDOW <= window <= limit,
        f"`window={window}` must be from {MIN_WINDOW} to {limit:,}, for {channel_count} channels.",
    )


class Neighbors(NamedTuple):
    """For each step, the nearest observed one before and after: -1, or the length, if none is."""

    before: Tensor
    after: Tensor

    @classmethod
    def find(cls, is_observed: Tensor) -> Neighbors:
        """Search along the steps of a mask of shape (batch, steps, channels)."""
        length = is_observed.shape[1]
        steps = torch.arange(length)[:, None]
        latest = steps.where(is_observed, -1).cummax(1).values
        earliest = steps.where(is_observed, length).flip(1).cummin(1).values.flip(1)
        before = torch.cat([torch.full_like(latest[:, :1], -1), latest[:, :-1]], dim=1)
        after = torch.cat([earliest[:, 1:], torch.full_like(latest[:, :1], length)], dim=1)
        return cls(before, after)

    @property
    def has_before(self) -> Tensor:
        return self.before >= 0

    @property
    def has_after(self) -> Tensor:
        return self.after < self.after.shape[1]

    @property
    def age(self) -> Tensor:
        """The steps since the previous observation."""
        return torch.arange(self.before.shape[1])[:, None] - self.before

    @property
    def lead(self) -> Tensor:
        """The steps until the next observation."""
        return self.after - torch.arange(self.after.shape[1])[:, None]

    def take_before(self, values: Tensor) -> Tensor:
        """Return `values` at the previous observation; any value where there is none."""
        return values.gather(1, self.before.clamp(min=0))

    def take_after(self, values: Tensor) -> Tensor:
        """Return `values` at the next observation; any value where there is none."""
        return values.gather(1, self.after.clamp(max=values.shape[1] - 1))

    def interpolate(self, values: Tensor) -> Tensor:
        """Return the line between each step's neighbors; with only one, its value; else 0."""
        start = self.take_before(values).where(self.has_before, torch.nan)
        end = self.take_after(values).where(self.has_after, start)
        fraction = self.age / (self.after - self.before)
        return start.where(self.has_before, end).lerp(end, fraction.to(values)).nan_to_num(0)


def find_steady_steps(regressors: Tensor) -> Tensor:
    """Return where no known column jumps, and so explains a change: shape (batch, steps, 1)."""
    jumps = regressors.diff(dim=1, prepend=regressors[:, :1]).abs_()
    return jumps.amax(2, keepdim=True) <= MAX_STEADY_JUMP


def measure_changes(x: Tensor, neighbors: Neighbors, is_steady: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean size of a change in one step, and their count: shape (batch, 1, channels)."""
    changes = (x - neighbors.take_before(x)).abs() / neighbors.age.sqrt()
    changes = changes.where(neighbors.has_before & is_steady, torch.nan)
    counts = changes.isfinite().sum(1, keepdim=True)
    return changes.nansum(1, keepdim=True) / counts.clamp(min=1), counts


@dataclass(frozen=True, eq=False)
class ScalePrior:
    """What the training data says of a window's scale. Each field has shape (channels,).

    Attributes:
        typical: The geometric mean of the scales.
        minimum: The scale of a window that does not change.
        persistence: From 0, if all windows have the typical scale, to 1, if each has its own.
    """

    typical: Tensor
    minimum: Tensor
    persistence: Tensor

    def estimate_scale(self, x: Tensor, neighbors: Neighbors, is_steady: Tensor) -> Tensor:
        """Return the scale of windows with NaN at gaps: float64, shape (batch, 1, channels)."""
        sizes, counts = measure_changes(x, neighbors, is_steady)
        log_ratio = (sizes.maximum(self.minimum) / self.typical).log()
        bounded = log_ratio.clamp(-MAX_LOG_SHRINKAGE, MAX_LOG_SHRINKAGE)
        weight = self.persistence * counts / (counts + PRIOR_CHANGE_COUNT)
        return self.typical * (log_ratio - (1 - weight) * bounded).where(counts > 0, 0).exp()


class LinearEstimate(NamedTuple):
    """Every field broadcasts to (batch, steps, channels).

    Attributes:
        level, scale: Those of each window, in the data's units: float64.
        path: The observed values and the estimates of the others, as (x - level) / scale.
        path_std: The standard deviation of an estimate, in the same units.
        correlation: Of an estimate's error with that of the step before, if that is unknown too.
        errors: Those of predicting each observed value from the earlier ones; 0 elsewhere.
    """

    level: Tensor
    scale: Tensor
    path: Tensor
    path_std: Tensor
    correlation: Tensor
    errors: Tensor
    is_observed: Tensor
    neighbors: Neighbors

    @property
    def mean(self) -> Tensor:
        """The estimates in the data's units: float64."""
        return self.level + self.scale * self.path

    @property
    def std(self) -> Tensor:
        """Their standard deviation in the data's units: float64."""
        return self.scale * self.path_std


@dataclass(frozen=True, eq=False)
class LinearModel:
    """A regression with autoregressive errors for each channel.

    Attributes:
        effects: β, shape (regressors, channels). The first regressor counts steps.
        coefficients: Of the autoregression, oldest first: shape (channels, lags).
        noise: The standard deviation of its innovations, in units of the scale.
        spread: That of a window's values, in units of the scale.
        reversion: The fraction of its distance to an anchor that a series closes in one step.
        length: The steps in a window.
    """

    prior: ScalePrior
    effects: Tensor
    coefficients: Tensor
    noise: Tensor
    spread: Tensor
    reversion: Tensor
    length: int

    def __post_init__(self) -> None:
        validate_window(self.length, len(self.coefficients))

    def estimate(self, x: Tensor, regressors: Tensor, anchors: Anchors) -> LinearEstimate:
        """Predict each step from the earlier ones, and correct that by the next observation.

        Args:
            x: float64, shape (batch, steps, channels), with NaN at the unknown values.
            regressors: u, shape (batch, steps, regressors).
            anchors: For each window.
        """
        is_observed = ~x.isnan()
        neighbors = Neighbors.find(is_observed)
        is_empty = ~is_observed.any(1, keepdim=True)
        anchor_level, anchor_scale, distance = (
            torch.tensor(values)[:, None] for values in vars(anchors).values()
        )
        scale = self.prior.estimate_scale(x, neighbors, find_steady_steps(regressors))
        scale = anchor_scale.where(is_empty, scale)
        effect = regressors @ self.effects
        remainder = x - scale * effect
        level = anchor_level.where(is_empty, remainder.nanmean(1, keepdim=True))
        y = ((remainder - level) / scale).float().nan_to_num(0)

        predicted = self._predict_forward(y, is_observed)
        errors = (y - predicted) * is_observed
        age = neighbors.age.where(neighbors.has_before, self.length)
        gain, variance, correlation = self._bridge(age, neighbors)
        path = predicted + gain * neighbors.take_after(errors)
        if not distance.isnan().all():
            target = (anchor_level - level) / scale - self.effects[0] * distance
            remaining = distance + self.coefficients.shape[1] - torch.arange(self.length)[:, None]
            approach = (target - path) * age / (age + remaining)
            pull = (
                approach.where(distance != 0, target * self.reversion * age).nan_to_num(0).float()
            )
            path = path + pull * (neighbors.has_before & ~neighbors.has_after)
        path = y.where(is_observed, path) + effect
        std = self.noise * variance.sqrt()
        errors = errors / self._get_variance(age).sqrt()
        return LinearEstimate(level, scale, path, std, correlation, errors, is_observed, neighbors)

    def _predict_forward(self, y: Tensor, is_observed: Tensor) -> Tensor:
        """Return the prediction of each step, in which earlier predictions replace the gaps."""
        batch_size, length, channel_count = y.shape
        lag_count = self.coefficients.shape[1]
        history = y.new_zeros(channel_count, lag_count + length, batch_size)
        history[:, lag_count:] = y.permute(2, 1, 0)
        is_gap = (~is_observed).permute(1, 2, 0).contiguous()
        coefficients = self.coefficients[:, None]
        for step in is_gap.flatten(1).any(1).nonzero().flatten().tolist():
            prediction = torch.bmm(coefficients, history[:, step : step + lag_count])
            history[:, lag_count + step].addcmul_(prediction[:, 0], is_gap[step])
        return torch.bmm(self._filter_matrices, history[:, lag_count:]).permute(2, 1, 0)

    def _bridge(self, age: Tensor, neighbors: Neighbors) -> tuple[Tensor, Tensor, Tensor]:
        """Condition each step's error on the error at the next observation.

        Returns:
            The weight of that error, the remaining variance and the remaining correlation with
            the step before. Innovations have unit variance.
        """
        lead = neighbors.lead.clamp(max=self.length - 1)
        precision = neighbors.has_after / self._get_variance(age + lead)
        own = self._get_covariance(age, lead)
        previous = self._get_covariance(age - 1, lead + 1)
        variance = (self._get_variance(age) - own**2 * precision).clamp(min=MIN_RELATIVE_VARIANCE)
        previous_variance = self._get_variance(age - 1) - previous**2 * precision
        covariance = self._get_covariance(age - 1, 1) - own * previous * precision
        correlation = (
            covariance / (variance * previous_variance.clamp(MIN_RELATIVE_VARIANCE)).sqrt()
        )
        return own * precision, variance, correlation.clamp(-MAX_CORRELATION, MAX_CORRELATION)

    def _get_variance(self, age: Tensor) -> Tensor:
        """Return the variance of a prediction from `age` steps before."""
        return self._variances.gather(0, age.flatten(0, 1)).view_as(age)

    def _get_covariance(self, age: Tensor, lag: Tensor | int) -> Tensor:
        """Return the covariance of that prediction's error with the error `lag` steps later."""
        indices = (age * (self.length + 1) + lag).flatten(0, 1)
        return self._covariances.gather(0, indices).view_as(age)

    @cached_property
    def _filter_matrices(self) -> Tensor:
        """The map from all steps to all predictions, shape (channels, steps, steps)."""
        lag_count = self.coefficients.shape[1]
        lags = torch.arange(self.length)[:, None] - torch.arange(self.length)
        is_used = (lags >= 1) & (lags <= lag_count)
        return self.coefficients[:, (lag_count - lags).clamp(0, lag_count - 1)] * is_used

    @cached_property
    def _responses(self) -> Tensor:
        """ψ, the effect of one innovation on later steps: shape (2 · length, channels)."""
        channel_count, lag_count = self.coefficients.shape
        history = torch.zeros(lag_count + 2 * self.length, channel_count)
        history[lag_count] = 1
        for step in range(1, 2 * self.length):
            history[lag_count + step] = (
                history[step : step + lag_count] * self.coefficients.T
            ).sum(0)
        return history[lag_count:]

    @cached_property
    def _variances(self) -> Tensor:
        squares = self._responses.square()
        return torch.cat([torch.zeros_like(squares[:1]), squares.cumsum(0)])

    @cached_property
    def _covariances(self) -> Tensor:
        """Σ ψ_k ψ_{k + lag} over k < age, at row age · (length + 1) + lag."""
        lagged = self._responses.unfold(0, self.length + 1, 1).mT
        products = self._responses[: self.length, None] * lagged
        return torch.cat([torch.zeros_like(products[:1]), products.cumsum(0)]).flatten(0, 1)
