"""Predict the mean and the scale of a time's encoded parts, linearly in a history's summary.

The network models the standardized residual. A denoiser is slow to learn conditional moments, and
their errors add up along a history.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

RIDGE_PENALTY = 10
MIN_SCALE = 0.25
MAX_SCALE = 1.5

SCALE_PER_DEVIATION = math.sqrt(math.pi / 2)
"""A normal distribution's standard deviation over its mean absolute deviation."""


@dataclass(frozen=True, eq=False)
class MomentRegression:
    """Two ridge regressions, which shrink toward the mean 0 and the scale 1.

    Attributes:
        mean_weights, scale_weights: Shape (1 + features, targets), with the intercept first.
    """

    mean_weights: Tensor
    scale_weights: Tensor

    @classmethod
    def fit(cls, features: np.ndarray, targets: np.ndarray) -> Self:
        """Fit to shapes (rows, features) and (rows, targets), ignoring each target that is NaN."""
        inputs = np.column_stack([np.ones(len(features)), features])
        mean_weights = _solve_ridge(inputs, targets)
        scales = SCALE_PER_DEVIATION * abs(targets - inputs @ mean_weights)
        scale_weights = _solve_ridge(inputs, scales - 1)
        return cls(torch.from_numpy(mean_weights), torch.from_numpy(scale_weights))

    def predict_moments(self, summaries: Tensor) -> tuple[Tensor, Tensor]:
        """Return the means and the scales, shape (rows, targets). Further columns are ignored."""
        features = summaries[:, : len(self.mean_weights) - 1].double()
        inputs = torch.cat([features.new_ones(len(features), 1), features], dim=1)
        scales = (1 + inputs @ self.scale_weights).clamp(MIN_SCALE, MAX_SCALE)
        return inputs @ self.mean_weights, scales


def _solve_ridge(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    penalty = RIDGE_PENALTY * np.eye(inputs.shape[1])
    weights = []
    for target in targets.T:
        is_present = ~np.isnan(target)
        rows = inputs[is_present]
        weights.append(np.linalg.solve(rows.T @ rows + penalty, rows.T @ target[is_present]))
    return np.stack(weights, axis=1)
