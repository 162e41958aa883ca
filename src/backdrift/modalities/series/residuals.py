"""The invertible map from the linear estimate's errors to the values that diffusion models.

It is the identity for an untrained network, up to the linear model's own correlation. The result
is then close to white noise, so the denoiser has little to learn and needs few steps.
"""

import math
from dataclasses import dataclass
from typing import Self

from torch import Tensor
from torch.nn import functional as F

INITIAL_TAIL_WIDTH = 3.0
MIN_TAIL_WIDTH = 1.0
OUTLIER_SIZE = 9.0
"""Beyond about so many standard deviations, an error's loss grows only logarithmically."""

MAX_LOG_STD = 6.0
MAX_LOG_PEAK_WIDTH = 1.0
MAX_CORRELATION_LOGIT = 3.5
MAX_TAIL_EXPONENT = 7.0


@dataclass(frozen=True)
class ResidualMap:
    """r = (e - shift) / std, z_t = (r_t - ρ_t r_{t-1}) / √(1 - ρ_t²), and then k asinh(z / (k s)).

    The last is Johnson's transformation: a smaller k, the `tail_width`, suits heavier tails.

    Every field has shape (batch, steps, channels).
    """

    shift: Tensor
    log_std: Tensor
    correlation: Tensor
    tail_width: Tensor
    log_peak_width: Tensor
    is_target: Tensor

    @classmethod
    def create(cls, corrections: Tensor, correlation: Tensor, is_target: Tensor) -> Self:
        """Apply the network's corrections. A target is correlated only with a previous target."""
        shift, log_std, change, log_peak_width, tail_change = corrections.unbind(3)
        logit = (correlation.atanh() + change).clamp(-MAX_CORRELATION_LOGIT, MAX_CORRELATION_LOGIT)
        correlation = logit.tanh() * (is_target & _delay(is_target))
        log_std = MAX_LOG_STD * (log_std / MAX_LOG_STD).tanh()
        tail_width = MIN_TAIL_WIDTH + (INITIAL_TAIL_WIDTH - MIN_TAIL_WIDTH) * tail_change.exp()
        log_peak_width = MAX_LOG_PEAK_WIDTH * (log_peak_width / MAX_LOG_PEAK_WIDTH).tanh()
        return cls(shift, log_std, correlation, tail_width, log_peak_width, is_target)

    def compute_fitting_loss(self, residuals: Tensor, shift_weight: float) -> Tensor:
        """Return the sum over the targets of a loss for each parameter, given the earlier ones.

        The shift tends to the median, the std to that of a normal distribution with the same mean
        absolute error, and the latents to a standard normal distribution.
        """
        errors = (residuals - self.shift).where(self.is_target, 0)
        standardized = errors.detach() * (-self.log_std).exp()
        whitened = self._whiten(standardized.detach())
        latents, log_jacobian = self._compress(whitened.detach())
        losses = (
            shift_weight * _compute_laplace_loss(errors)
            + (_compute_laplace_loss(standardized) + self.log_std)
            + (_compute_laplace_loss(whitened) + self._log_innovation_std)
            + (latents.square() / 2 + log_jacobian)
        )
        return losses.where(self.is_target, 0).sum()

    def compute_crps(self, residuals: Tensor) -> Tensor:
        """Return the CRPS of a normal distribution at each residual; logarithmic for an outlier."""
        std = self.log_std.exp()
        scores = (residuals - self.shift) / std
        density = (-scores.square() / 2).exp() * math.sqrt(2 / math.pi)
        crps = std * (scores * (scores / math.sqrt(2)).erf() + density - 1 / math.sqrt(math.pi))
        return OUTLIER_SIZE * (crps / OUTLIER_SIZE).asinh() * self.is_target

    def encode(self, residuals: Tensor) -> tuple[Tensor, Tensor]:
        """Return the latents, which are 0 off the targets, and log |d residual / d latent|."""
        latents, log_jacobian = self._compress(self._whiten(self._standardize(residuals)))
        return latents, (log_jacobian + self.log_std + self._log_innovation_std) * self.is_target

    def decode(self, latents: Tensor) -> Tensor:
        """Invert `encode`."""
        exponents = (latents / self.tail_width).clamp(-MAX_TAIL_EXPONENT, MAX_TAIL_EXPONENT)
        whitened = self.tail_width * self.log_peak_width.exp() * exponents.sinh()
        standardized = whitened * self._log_innovation_std.exp()
        for step in range(1, latents.shape[1]):
            standardized[:, step].addcmul_(self.correlation[:, step], standardized[:, step - 1])
        return self.shift + standardized * self.log_std.exp()

    @property
    def _log_innovation_std(self) -> Tensor:
        return (-self.correlation.square()).log1p() / 2

    def _standardize(self, residuals: Tensor) -> Tensor:
        return ((residuals - self.shift) * (-self.log_std).exp()).where(self.is_target, 0)

    def _whiten(self, standardized: Tensor) -> Tensor:
        innovations = standardized - self.correlation * _delay(standardized)
        return innovations * (-self._log_innovation_std).exp()

    def _compress(self, whitened: Tensor) -> tuple[Tensor, Tensor]:
        """Return the latents, and log |d whitened / d latent|."""
        scaled = whitened * (-self.log_peak_width).exp() / self.tail_width
        return self.tail_width * scaled.asinh(), self.log_peak_width + scaled.square().log1p() / 2


def _delay(values: Tensor) -> Tensor:
    return F.pad(values, (0, 0, 1, 0))[:, :-1]


def _compute_laplace_loss(errors: Tensor) -> Tensor:
    """Return |error| in units of a standard normal's mean one; logarithmic for an outlier."""
    return math.sqrt(math.pi / 2) * OUTLIER_SIZE * (errors.abs() / OUTLIER_SIZE).asinh()
