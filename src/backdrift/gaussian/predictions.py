"""The five targets that a network may predict, and the one form that they all convert through.

Each target is p x_0 + q ε for some pair (p, q). So is x_t, with (a, b), and the two equations
together give x_0 and ε.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from backdrift.gaussian.coefficients import combine_linearly, expand_coefficient
from backdrift.gaussian.schedules import Schedule, compute_posterior_coefficients, scales
from backdrift.runtime.errors import require_choice

TARGETS = ("eps", "x0", "score", "v", "mean")


def compute_target_coefficients(
    target: str, t: Tensor, schedule: Schedule
) -> tuple[Tensor, Tensor]:
    """Return the (p, q) with which `target` equals p x_0 + q ε; each has the shape of `t`."""
    if target == "eps":
        return torch.zeros_like(t), torch.ones_like(t)
    if target == "x0":
        return torch.ones_like(t), torch.zeros_like(t)
    a, b = scales(t)
    if target == "v":
        return -b, a
    if target == "score":
        return torch.zeros_like(t), -1 / b
    require_choice("target", target, TARGETS)
    c_0, c_t, _ = compute_posterior_coefficients(schedule.compute_previous_time(t), t)
    return c_0 + c_t * a, c_t * b


@dataclass(frozen=True)
class Estimate:
    """A decomposition x_t = a x_0 + b ε, true or predicted.

    Attributes:
        x0: The clean data, shape (batch, channels, ...).
        eps: The noise, with the same shape.
        t: The log-SNR: float64, shape (batch,), or () if the batch shares it.
        variance: A learned variance: -1 for the small one, 1 for the large one, or between.
    """

    x0: Tensor
    eps: Tensor
    t: Tensor
    variance: Tensor | None = None

    @classmethod
    def from_target(
        cls, target: str, value: Tensor, xt: Tensor, t: Tensor, schedule: Schedule
    ) -> Self:
        """Solve x_t = a x_0 + b ε and `value` = p x_0 + q ε for x_0 and ε.

        Args:
            target: One of `TARGETS`, which fixes (p, q).
            value: The target's value, with the shape of `xt`.
            xt: The noisy state, shape (batch, channels, ...).
            t: The log-SNR, shape (batch,) or ().
            schedule: Defines the step whose posterior mean is the target "mean".
        """
        a, b = scales(t)
        p, q = compute_target_coefficients(target, t, schedule)
        determinant = a * q - b * p
        x0 = combine_linearly(q / determinant, xt, -b / determinant, value)
        eps = combine_linearly(-p / determinant, xt, a / determinant, value)
        return cls(x0, eps, t)

    def as_target(self, target: str, schedule: Schedule) -> Tensor:
        """Return p x_0 + q ε, the value of `target`. The arguments are those of `from_target`."""
        p, q = compute_target_coefficients(target, self.t, schedule)
        return combine_linearly(p, self.x0, q, self.eps)

    def compute_state(self, s: Tensor) -> Tensor:
        """Return x_s = a_s x_0 + b_s ε. This rotates (x_t, v) by the change of angle."""
        a, b = scales(s)
        return combine_linearly(a, self.x0, b, self.eps)

    def with_x0(self, x0: Tensor) -> Self:
        """Replace x_0, and change ε so that a x_0 + b ε is still x_t."""
        sqrt_snr = expand_coefficient(torch.exp(self.t / 2), x0)
        return replace(self, x0=x0, eps=self.eps + sqrt_snr * (self.x0 - x0))
