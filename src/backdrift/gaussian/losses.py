"""The weights and reductions of the Gaussian training objectives."""

import torch
from torch import Tensor

from backdrift.gaussian.predictions import compute_target_coefficients
from backdrift.gaussian.schedules import Schedule, scales

WEIGHTINGS = ("simple", "min-snr", "elbo")
MIN_SNR_CAP = 5.0

HYBRID_WEIGHT = 0.001
"""The weight of the bound beside the squared error, when the variance is learned."""


def compute_velocity_weight(weighting: str, target: str, t: Tensor, schedule: Schedule) -> Tensor:
    """Return the weight on ‖v - v̂‖² at times `t`. Every squared-error objective is such a weight.

    "simple" is the squared error of `target` (Ho et al. 2020, eq. 14), times b² for the score
    (Song and Ermon 2019). "min-snr" is min(SNR, 5) ‖x_0 - x̂_0‖² (Hang et al. 2023).
    """
    a, b = scales(t)
    if weighting == "min-snr":
        return torch.minimum(a**2, MIN_SNR_CAP * b**2)
    p, q = compute_target_coefficients("eps" if target == "score" else target, t, schedule)
    return (a * q - b * p) ** 2


def compute_masked_mean(values: Tensor, mask: Tensor | None) -> Tensor:
    """Return the mean of `values` where `mask`, of the same shape, is True; 0 if it never is."""
    if mask is None:
        return values.mean()
    return values.where(mask, 0).sum() / mask.sum().clamp(min=1)


def compute_squared_error(error: Tensor, edge_weight: float, mask: Tensor | None) -> Tensor:
    """Return (Σ_i e_i² + edge_weight · Σ (e_i - e_j)²) / N, for adjacent positions i and j.

    Args:
        error: The e_i, shape (batch, channels, *positions).
        edge_weight: 0 gives the mean squared error.
        mask: Selects the N values that count, with the shape of `error`. A pair needs both.
    """
    loss = compute_masked_mean(error.square(), mask)
    if not edge_weight:
        return loss
    value_count = error.numel() if mask is None else mask.sum().clamp(min=1)
    for axis in range(2, error.ndim):
        differences = error.diff(dim=axis)
        if mask is not None:
            pair_count = differences.shape[axis]
            is_counted = mask.narrow(axis, 0, pair_count) & mask.narrow(axis, 1, pair_count)
            differences = differences.where(is_counted, 0)
        loss = loss + edge_weight * differences.square().sum() / value_count
    return loss
