"""Fit the linear model of each channel, in closed form."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from backdrift.modalities.series.datasets import Anchors
from backdrift.modalities.series.linear import (
    LinearModel,
    Neighbors,
    ScalePrior,
    find_steady_steps,
    measure_changes,
)

MIN_NOISE = 1e-3
MAX_CHANGE = 30.0
"""A larger change, in units of the scale, is an outlier and counts as this."""

RELEVANCE_ITERATIONS = 12
MIN_PAIR_FRACTION = 0.2
"""A channel with fewer consecutive values is regressed without whitening."""

WHITENING_ITERATIONS = 2
LAG_DECAY = 1.5
SEASONAL_LAG_VARIANCE = 0.3
LEVEL_VARIANCE = 3.0
PRIOR_STRENGTHS = torch.logspace(-3, 3, 13, dtype=torch.float64)
MIN_REVERSION = 0.06
"""In each horizon; it keeps a slight bias of the draws from adding up over a long sample."""

MAX_GROWTH = 1.002
"""The most by which the autoregression may amplify a deviation in one step."""


class Regression(NamedTuple):
    """The sufficient statistics of least squares: XᵀX, Xᵀy, yᵀy and the number of rows."""

    gram: Tensor
    moments: Tensor
    total: Tensor
    row_count: float

    @classmethod
    def from_rows(cls, inputs: Tensor, targets: Tensor, max_count: float = math.inf) -> Regression:
        """Summarize the rows that have a target. Repeated ones count as `max_count` in all."""
        is_valid = targets.isfinite()
        inputs = inputs[is_valid].double()
        targets = targets[is_valid].double()
        count = min(len(targets), max_count)
        weight = count / max(len(targets), 1)
        return cls(
            weight * inputs.T @ inputs,
            weight * inputs.T @ targets,
            weight * targets @ targets,
            count,
        )

    def solve(self, penalties: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the ridge weights, the degrees of freedom of each, and the error's variance."""
        inverse = torch.linalg.inv(self.gram + penalties.diag())
        weights = inverse @ self.moments
        freedom = (1 - penalties * inverse.diag()).clamp(min=0)
        squared_error = self.total - weights @ (2 * self.moments - self.gram @ weights)
        variance = squared_error / (self.row_count - freedom.sum()).clamp(min=1)
        return weights, freedom, variance.clamp(min=MIN_NOISE**2)


def fit_scale_prior(x: Tensor, regressors: Tensor, precision: Tensor) -> ScalePrior:
    """Measure how the scales of windows vary, and how well one half of a window predicts the other.

    Args:
        x: Windows, shape (count, steps, channels), with NaN at gaps.
        regressors: Shape (count, steps, regressors).
        precision: The distance between the values of each channel; 0 for full precision.
    """
    is_steady = find_steady_steps(regressors)

    def measure_sizes(steps: slice) -> Tensor:
        values = x[:, steps]
        sizes, counts = measure_changes(
            values, Neighbors.find(~values.isnan()), is_steady[:, steps]
        )
        return sizes.where(counts > 0, torch.nan)[:, 0]

    sizes = measure_sizes(slice(None))
    sizes = sizes.where(sizes > 0, torch.nan)
    fallback = precision.where(precision > 0, 1e-6 * x.abs().nanmean((0, 1)).nan_to_num(0) + 1e-12)
    typical = sizes.log().nanmean(0).exp()
    typical = typical.where(typical.isfinite(), fallback)
    minimum = torch.tensor([column.nanquantile(0.02) for column in sizes.T]).fmin(typical) / 4
    # The rounding of values is itself a change.
    minimum = minimum.maximum(precision / 8)
    middle = x.shape[1] // 2
    halves = torch.stack([measure_sizes(slice(middle)), measure_sizes(slice(middle, None))])
    halves = halves.maximum(minimum).log()
    halves = halves.where(halves.isfinite().all(0), torch.nan)
    first, second = halves - halves.nanmean(1, keepdim=True)
    reliability = ((first * second).nansum(0) / first.square().nansum(0)).nan_to_num(1).clamp(0, 1)
    # A whole window has twice the evidence of a half (Spearman-Brown).
    return ScalePrior(typical.maximum(minimum), minimum, 2 * reliability / (1 + reliability))


def fit_linear_model(
    x: Tensor, regressors: Tensor, prior: ScalePrior, lag_count: int, season: int, row_count: int
) -> LinearModel:
    """Fit everything but the reversion.

    Args:
        x: Windows, float64 of shape (count, steps, channels), with NaN at gaps. They may overlap.
        regressors: Shape (count, steps, regressors).
        lag_count: The steps before each window's first target.
        season: The steps in the shortest cycle.
        row_count: The number of distinct steps in `x`.
    """
    scaled = x / prior.estimate_scale(x, Neighbors.find(~x.isnan()), find_steady_steps(regressors))
    scaled = (scaled - scaled.nanmean(1, keepdim=True)).float()
    effects = torch.empty(regressors.shape[2], x.shape[2])
    coefficients = torch.empty(x.shape[2], lag_count)
    noise = torch.empty(x.shape[2])
    for channel, y in enumerate(scaled.unbind(2)):
        effects[:, channel] = _fit_effects(y, regressors, row_count)
        remainder = y - regressors @ effects[:, channel]
        coefficients[channel], noise[channel] = _fit_autoregression(remainder, lag_count, season)
    spread = scaled.square().nanmean(1).sqrt().nanmedian(0).values.nan_to_num(1).clamp(min=1)
    return LinearModel(
        prior,
        effects=effects,
        coefficients=coefficients,
        noise=noise,
        spread=spread,
        reversion=torch.zeros_like(spread),
        length=x.shape[1],
    )


def _fit_effects(y: Tensor, regressors: Tensor, row_count: int) -> Tensor:
    """Regress windows of one channel, whitened by their errors' correlation (Cochrane-Orcutt)."""
    is_observed = y.isfinite()[..., None]
    means = (regressors * is_observed).sum(1, keepdim=True) / is_observed.sum(1, keepdim=True)
    regressors = regressors - means.nan_to_num(0)
    limits = torch.where(find_steady_steps(regressors)[:, 1:, 0], MAX_CHANGE, torch.inf)
    has_pairs = y.diff().isfinite().sum() >= MIN_PAIR_FRACTION * is_observed.sum()
    correlation = float(has_pairs)
    for _ in range(WHITENING_ITERATIONS if has_pairs else 1):
        inputs = regressors[:, 1:] - correlation * regressors[:, :-1]
        targets = (
            (y[:, 1:] - correlation * y[:, :-1]).clamp(-limits, limits) if has_pairs else y[:, 1:]
        )
        effects = _solve_sparse(Regression.from_rows(inputs, targets, row_count)).float()
        errors = y - regressors @ effects
        # From the size of the changes, since centering a window biases the usual estimate.
        ratio = errors.diff().square().nanmean() / errors.square().nanmean()
        correlation = float((1 - ratio / 2 + 3 / y.shape[1]).nan_to_num(1).clamp(0, 1))
    return effects


def _solve_sparse(regression: Regression) -> Tensor:
    """Give each weight the penalty that its own evidence supports (MacKay 1992)."""
    sizes = regression.gram.diag().clamp(min=1e-3)
    penalties = 1e-3 * sizes
    for _ in range(RELEVANCE_ITERATIONS):
        weights, freedom, variance = regression.solve(penalties)
        penalties = (variance * (freedom + 1e-6) / weights.square()).clamp(
            1e-6 * sizes, 1e6 * sizes
        )
    return weights


def _fit_autoregression(y: Tensor, lag_count: int, season: int) -> tuple[Tensor, Tensor]:
    """Predict each step that has a whole context, with a prior centered on a random walk.

    Returns:
        The coefficients, oldest first, and the standard deviation of the innovations.
    """
    neighbors = Neighbors.find(y.isfinite()[..., None])
    interpolated = neighbors.interpolate(y[..., None]).where(neighbors.has_before, torch.nan)
    contexts = (
        y.where(y.isfinite(), interpolated[..., 0])[:, :-1].unfold(1, lag_count, 1).flatten(0, 1)
    )
    filled = (contexts - contexts.nanmean(1, keepdim=True)).nan_to_num(0)
    # Row j maps the context to its change of lag j + 1, and the last row to its latest value.
    identity = torch.eye(lag_count)
    basis = torch.cat([identity.diff(dim=0).flip(0), identity[-1:]])
    changes = y[:, lag_count - 1 :].diff().flatten().clamp(-MAX_CHANGE, MAX_CHANGE)
    inputs = filled @ basis.T
    inputs[:, :-1] = inputs[:, :-1].clamp(-MAX_CHANGE, MAX_CHANGE)
    regression = Regression.from_rows(inputs, changes)

    lags = torch.arange(1, lag_count, dtype=torch.float64)
    is_seasonal = (season > 1) & ((lags + 1) % season <= 2) & (lags >= season - 1)
    variances = (
        lags**-LAG_DECAY + is_seasonal * SEASONAL_LAG_VARIANCE * (season / lags) ** LAG_DECAY
    )
    variances = torch.cat([variances, variances.new_tensor([LEVEL_VARIANCE])])
    fits = []
    for strength in PRIOR_STRENGTHS:
        weights, freedom, variance = regression.solve(strength / variances)
        # Generalized cross-validation: the variance of an error on new data.
        variance = (
            variance * regression.row_count / (regression.row_count - freedom.sum()).clamp(min=1)
        )
        fits.append((float(variance), weights.float() @ basis + identity[-1]))
    best_variance, coefficients = min(fits, key=lambda fit: fit[0])
    std = math.sqrt(best_variance) if regression.row_count > 1 else 1.0
    return _stabilize(coefficients), torch.tensor(std)


def _stabilize(coefficients: Tensor) -> Tensor:
    """Shrink all roots of an explosive autoregression alike."""
    companion = torch.eye(len(coefficients)).roll(1, dims=1)
    companion[-1] = coefficients
    growth = float(torch.linalg.eigvals(companion).abs().max())
    lags = torch.arange(len(coefficients), 0, -1)
    return coefficients * (MAX_GROWTH / max(growth, MAX_GROWTH)) ** lags


def fit_reversion(
    model: LinearModel, x: Tensor, regressors: Tensor, anchors: Anchors
) -> LinearModel:
    """Return the model with the pull toward the anchors that best explains forecast errors."""
    lag_count = model.coefficients.shape[1]
    context = x.clone()
    context[:, lag_count:] = torch.nan
    estimate = model.estimate(context, regressors, anchors)
    ages = torch.arange(1, x.shape[1] - lag_count + 1)[:, None]
    std = estimate.std[:, lag_count:]
    pulls = ages * (torch.tensor(anchors.level)[:, None] - estimate.level) / std
    errors = ((x - estimate.mean)[:, lag_count:] / std).clamp(-MAX_CHANGE, MAX_CHANGE)
    rates = (pulls * errors).nansum((0, 1)) / (pulls.square() * errors.isfinite()).nansum((0, 1))
    return replace(
        model, reversion=rates.nan_to_num(0).clamp(MIN_REVERSION / len(ages), 1 / len(ages)).float()
    )
