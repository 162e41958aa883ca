"""The inputs of the linear model: a trend, cycles, and the columns that are known in advance."""

from dataclasses import dataclass

import torch
from torch import Tensor

from backdrift.modalities.series.datasets import Windows
from backdrift.modalities.series.layout import ColumnLayout
from backdrift.modalities.series.times.cycles import Cycle, compute_waves

MIN_INDICATOR_STD = 0.05
MAX_INDICATED_CATEGORIES = 32
"""The network alone learns the effects of a column with more values."""


@dataclass(frozen=True, eq=False)
class Regressors:
    """Computes the regressors of windows.

    Attributes:
        context_length: The step of a window from which the trend counts.
        means, stds: Of each numeric covariate in training: float64.
    """

    context_length: int
    cycles: tuple[Cycle, ...]
    means: Tensor
    stds: Tensor

    def standardize(self, numbers: Tensor) -> Tensor:
        """Return the numeric covariates, shape (..., covariates), with about unit variance."""
        return ((numbers - self.means) / self.stds).float()

    def compute(self, windows: Windows, layout: ColumnLayout) -> Tensor:
        """Return shape (batch, steps, regressors). An unknown covariate has its window's mean."""
        values = torch.from_numpy(windows.values)
        count, length, _ = values.shape
        is_known = [index in layout.known_indices for index in layout.covariate_number_indices]
        numbers = self.standardize(values[..., layout.covariate_number_indices])
        parts = [numbers[..., torch.tensor(is_known, dtype=torch.bool)]]
        for index in sorted({*layout.known_indices} & {*layout.covariate_category_indices}):
            counts = torch.tensor(layout.get_category(index).counts)
            if len(counts) <= MAX_INDICATED_CATEGORIES:
                cells = values[..., index, None]
                shares = counts / counts.sum()
                stds = (shares * (1 - shares)).sqrt().clamp(min=MIN_INDICATOR_STD)
                indicators = ((cells == torch.arange(len(counts))).float() - shares) / stds
                parts.append(indicators.where(cells.isfinite(), torch.nan))
        known = torch.cat(parts, dim=2)
        known = known.where(known.isfinite(), known.nanmean(1, keepdim=True)).nan_to_num(0)
        trend = torch.arange(length).float().sub(self.context_length).expand(count, -1)[..., None]
        return torch.cat([trend, compute_waves(self.cycles, windows.clock), known], dim=2)
