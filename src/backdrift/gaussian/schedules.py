"""Noise schedules. Time is the log signal-to-noise ratio; a schedule is a grid of such times."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from backdrift.runtime.errors import require, require_choice

CLEAN = math.inf
"""The time of x_0."""

SPACINGS = ("karras", "trailing", "linspace", "leading", "quadratic")
KARRAS_RHO = 7

MAX_SOLVER_SIGMA = 1000
"""Above this σ the state no longer changes, yet a cosine schedule would spend steps there."""


def scales(t: Tensor) -> tuple[Tensor, Tensor]:
    """Return a = √ᾱ and b = √(1 - ᾱ), with which x_t = a x_0 + b ε."""
    return torch.sigmoid(t).sqrt(), torch.sigmoid(-t).sqrt()


def angle(t: Tensor) -> Tensor:
    """Return φ, with which x_t = cos φ x_0 + sin φ ε (Salimans and Ho 2022)."""
    return torch.atan(torch.exp(-t / 2))


def compute_added_variance(s: Tensor, t: Tensor) -> Tensor:
    """Return 1 - ᾱ_t / ᾱ_s, the variance of q(x_t | x_s). For one step it is β_t."""
    return -torch.expm1(logsigmoid(t) - logsigmoid(s))


def compute_posterior_coefficients(s: Tensor, t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return (c_0, c_t, β̃), with which q(x_s | x_t, x_0) = N(c_0 x_0 + c_t x_t, β̃).

    With r = SNR_t / SNR_s: c_0 = a_s (1 - r), c_t = √r b_s / b_t and β̃ = b_s² (1 - r).
    """
    a_s, b_s = scales(s)
    _, b_t = scales(t)
    log_ratio = t - s
    complement = -torch.expm1(log_ratio)
    return a_s * complement, torch.exp(log_ratio / 2) * b_s / b_t, b_s**2 * complement


def interpolate_knots(x: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    """Interpolate linearly between rising knots, and hold the end values beyond them."""
    right = torch.searchsorted(knots, x.contiguous()).clamp(1, len(knots) - 1)
    fraction = (x - knots[right - 1]) / (knots[right] - knots[right - 1])
    return torch.lerp(values[right - 1], values[right], fraction.clamp(0, 1))


@dataclass(frozen=True)
class Schedule:
    """The times of x_0 to x_T: float64, shape (T + 1,), falling from infinity."""

    times: Tensor

    def __post_init__(self) -> None:
        require(self.steps >= 2, f"A schedule needs at least 2 steps, not {self.steps}.")
        # A schedule on another device is a copy of a valid one, made by `GaussianDiffusion.to`.
        if self.times.is_cpu:
            require((self.times.diff() < 0).all(), "A schedule's `times` must fall strictly.")

    @classmethod
    def from_betas(cls, betas: Tensor | Sequence[float]) -> Self:
        """Use your own β_1 to β_T. A last β of 1 gives zero terminal SNR."""
        betas = torch.as_tensor(betas, dtype=torch.float64, device="cpu")
        require(
            betas.ndim == 1 and ((betas > 0) & (betas <= 1)).all() and (betas[:-1] < 1).all(),
            "`betas` must be a list of numbers between 0 and 1; only the last may equal 1.",
        )
        log_alpha_bar = torch.cat([betas.new_zeros(1), torch.log1p(-betas).cumsum(0)])
        return cls(log_alpha_bar - torch.log(torch.expm1(log_alpha_bar).abs()))

    @classmethod
    def linear(cls, steps: int = 1000) -> Self:
        """Space β evenly from 1e-4 to 0.02 (Ho et al. 2020), rescaled when T is not 1000."""
        require(
            steps > 20, f"A linear schedule of `steps={steps}` needs β ≥ 1. Use the cosine one."
        )
        return cls.from_betas(torch.linspace(0.1, 20, steps, dtype=torch.float64) / steps)

    @classmethod
    def cosine(cls, steps: int = 1000) -> Self:
        """Let ᾱ fall as a squared cosine (Nichol and Dhariwal 2021, eq. 17)."""
        progress = torch.linspace(0, 1, steps + 1, dtype=torch.float64)
        return cls._from_alpha_bar(torch.cos((progress + 0.008) / 1.008 * math.pi / 2) ** 2)

    @classmethod
    def sigmoid(cls, steps: int = 1000) -> Self:
        """Let ᾱ fall as a sigmoid does between 3 and -3 (Jabri et al. 2023)."""
        curve = torch.sigmoid(torch.linspace(3, -3, steps + 1, dtype=torch.float64))
        return cls._from_alpha_bar(curve - curve[-1])

    @classmethod
    def geometric(cls, steps: int = 1000, lowest: float = 0.002, highest: float = 80) -> Self:
        """Space σ = b / a geometrically from `lowest` to `highest` (Song and Ermon 2019)."""
        first = -2 * math.log(lowest)
        last = -2 * math.log(highest)
        noisy = torch.linspace(first, last, steps, dtype=torch.float64)
        return cls(torch.cat([noisy.new_tensor([CLEAN]), noisy]))

    @classmethod
    def _from_alpha_bar(cls, alpha_bar: Tensor) -> Self:
        return cls.from_betas((1 - alpha_bar[1:] / alpha_bar[:-1]).clamp(max=0.999))

    def with_zero_terminal_snr(self) -> Self:
        """Shift and stretch √ᾱ so that x_T holds no signal (Lin et al. 2024)."""
        a, _ = scales(self.times[1:])
        a = (a - a[-1]) * a[0] / (a[0] - a[-1])
        return type(self)(torch.cat([self.times[:1], torch.logit(a**2)]))

    @property
    def steps(self) -> int:
        """T, the number of noisy states."""
        return len(self.times) - 1

    @property
    def betas(self) -> Tensor:
        """β_1 to β_T, shape (T,)."""
        return compute_added_variance(self.times[:-1], self.times[1:])

    @property
    def solver_range(self) -> Tensor:
        """The lowest and the highest log-SNR between which a solver should place its steps."""
        finite_times = self.times[self.times.isfinite()]
        return finite_times[[-1, 0]].clamp(min=-2 * math.log(MAX_SOLVER_SIGMA))

    def compute_step(self, t: Tensor) -> Tensor:
        """Return the step, from 0 to T and perhaps fractional, whose time is `t`."""
        return interpolate_knots(angle(t), angle(self.times), self._list_steps())

    def compute_previous_time(self, t: Tensor) -> Tensor:
        """Return the time one step less noisy than `t`."""
        phi = interpolate_knots(self.compute_step(t) - 1, self._list_steps(), angle(self.times))
        return -2 * phi.tan().log()

    def _list_steps(self) -> Tensor:
        return torch.arange(len(self.times), dtype=torch.float64, device=self.times.device)

    def choose_sampling_times(self, count: int, spacing: str) -> Tensor:
        """Choose the times of a sampler: noisiest first, then CLEAN; shape (count + 1,).

        Args:
            count: The number of denoising steps, from 1 to T.
            spacing: One of `SPACINGS`. "karras" is even in σ^(1/7) (Karras et al. 2022, eq. 5) and
                need not lie on the grid. The others select steps of the grid; all but "leading"
                start at T.
        """
        require_choice("spacing", spacing, SPACINGS)
        total = self.steps
        require(1 <= count <= total, f"`steps={count}` must be between 1 and {total}.")
        remaining = torch.arange(count, 0, -1, dtype=torch.float64)
        if spacing == "karras":
            highest, lowest = torch.exp(-self.solver_range / (2 * KARRAS_RHO))
            times = -2 * KARRAS_RHO * torch.lerp(lowest, highest, remaining / count).log()
            return torch.cat([self.times[-1:], times[1:], self.times[:1]])
        fraction = (remaining - 1) / (count - 1) if count > 1 else remaining
        steps = {
            "trailing": remaining * total / count,
            "linspace": 1 + fraction * (total - 1),
            "leading": 1 + (remaining - 1) * (total // count),
            "quadratic": remaining + fraction**2 * (total - count),
        }[spacing]
        return self.get_times(steps.round().long() - 1)

    def get_times(self, timesteps: Tensor | Sequence[int]) -> Tensor:
        """Return the times of falling `timesteps`, numbered from 0 as in diffusers, then CLEAN."""
        steps = torch.cat([torch.as_tensor(timesteps).long().cpu() + 1, torch.tensor([0])])
        require(
            0 < steps[0] <= self.steps and (steps.diff() < 0).all(),
            f"`timesteps` must fall strictly, and lie between {self.steps - 1} and 0.",
        )
        return self.times[steps]
