"""The last step of the chain, p(x_0 | x_1), for data that takes integer values."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import Normal
from torch.special import log_ndtr

from backdrift.gaussian.coefficients import convert_like
from backdrift.runtime.devices import get_float64_device

OUTER_BIN_DEVIATIONS = 1e3
"""How many standard deviations the outer bins extend. Infinity would give NaN gradients."""


def compute_log_density(normal: Normal, x: Tensor) -> Tensor:
    """Return `normal.log_prob(x)`, which torch leaves untyped."""
    log_density: Tensor = normal.log_prob(x)  # type: ignore[no-untyped-call]
    return log_density


@dataclass(frozen=True)
class Levels:
    """Evenly spaced values that the data takes. Each field broadcasts against one example.

    Attributes:
        width: The distance between adjacent values.
        low: The first value, whose bin extends to -∞.
        high: The last value, whose bin extends to ∞.
    """

    width: Tensor | float
    low: Tensor | float = -math.inf
    high: Tensor | float = math.inf

    @classmethod
    def of_bits(cls, bits: int = 8) -> Levels:
        """Describe integers of this bit depth, scaled to [-1, 1]."""
        return cls(2 / (2**bits - 1), -1.0, 1.0)

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Levels:
        """Apply `function` to the fields that are tensors."""
        values = (self.width, self.low, self.high)
        return Levels(
            *(function(value) if isinstance(value, Tensor) else value for value in values)
        )

    def clip(self, x: Tensor) -> Tensor:
        """Clamp `x` to [low, high]."""
        return x.clamp(convert_like(self.low, x), convert_like(self.high, x))

    def compute_decoder_variance(self, error: Tensor) -> Tensor:
        """Return the variance that gives the binned decoder the mean squared error `error`.

        Binning adds width² / 12 (Sheppard's correction). The floor bounds the cost of an outlier.
        """
        squared_width = convert_like(self.width, error) ** 2
        return torch.maximum(error - squared_width / 12, squared_width / 36)

    def log_prob(self, x: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        """Return the log of the mass that N(mean, std²) has in each bin (Ho et al. 2020, eq. 13).

        That is log(Φ((x + width / 2 - mean) / std) - Φ((x - width / 2 - mean) / std)).

        Args:
            x: The centers of the bins. The result has its shape, dtype and device.
            mean: Broadcasts against `x`.
            std: Broadcasts against `x`.
        """
        # Narrow bins need float64.
        device = get_float64_device(x.device)
        value, mean, std = (tensor.to(device).double() for tensor in (x, mean, std))
        half_width = convert_like(self.width, value) / 2
        is_first = value < convert_like(self.low, value) + half_width
        is_last = value > convert_like(self.high, value) - half_width
        limit = OUTER_BIN_DEVIATIONS + ((value - mean) / std).abs().detach()
        lower = torch.where(is_first, -limit, (value - half_width - mean) / std)
        upper = torch.where(is_last, limit, (value + half_width - mean) / std)
        # log Φ is accurate in the left tail, so mirror the bins that lie to the right.
        is_mirrored = lower + upper > 0
        log_cdf_lower = log_ndtr(torch.where(is_mirrored, -upper, lower))
        log_cdf_upper = log_ndtr(torch.where(is_mirrored, -lower, upper))
        log_mass: Tensor = log_cdf_upper + torch.log(-torch.expm1(log_cdf_lower - log_cdf_upper))
        return log_mass.to(x.dtype).to(x.device)
