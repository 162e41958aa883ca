"""The rate at which a kernel removes information (Austin et al. 2021, appendix A.7)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.special import entr

from backdrift.runtime.errors import require, require_choice

type Numbers = Sequence[float] | Tensor
type Schedule = str | Numbers
"""A schedule's name, or β_1 to β_T themselves."""

COSINE_OFFSET = 0.008
MAX_COSINE_BETA = 0.999
INFORMATION_GRID_SIZE = 257


def compute_alpha_bar(
    schedule: Schedule, steps: int, target: Tensor, frequencies: Tensor
) -> Tensor:
    """Return ᾱ_0 to ᾱ_T: the probability that a symbol has not yet been redrawn.

    Args:
        target: π, the distribution of a redraw; shape (states,).
        frequencies: The distribution of the data, for the information schedule; shape (K,).
    """
    time = torch.arange(steps + 1, dtype=torch.float64) / steps
    if isinstance(schedule, str):
        require_choice("schedule", schedule, ["linear", "cosine", "information"])
        if schedule == "linear":
            return 1 - time
        if schedule == "information":
            angles = torch.linspace(0, math.pi, INFORMATION_GRID_SIZE, dtype=torch.float64)
            alphas = (1 + angles.cos()) / 2
            information = [_compute_information(alpha, target, frequencies) for alpha in alphas]
            return solve_information_schedule(alphas, torch.stack(information), steps)
        cosines = ((time + COSINE_OFFSET) / (1 + COSINE_OFFSET) * math.pi / 2).cos()
        schedule = (1 - cosines[1:] / cosines[:-1]).clamp(max=MAX_COSINE_BETA)
    betas = parse_betas(schedule, steps)
    require(
        (betas[:-1] < 1).all() and betas[-1] <= 1, "Each β must be below 1; the last may equal it."
    )
    return torch.cat([betas.new_ones(1), (1 - betas).cumprod(0)])


def parse_betas(schedule: Numbers, steps: int) -> Tensor:
    """Return a schedule that is given as numbers, validated: float64 of shape (steps,)."""
    betas = torch.as_tensor(schedule, dtype=torch.float64)
    require(betas.shape == (steps,), f"{steps} steps need {steps} betas, not {betas.numel()}.")
    require((betas > 0).all(), "Each β must be positive.")
    return betas


def solve_information_schedule(levels: Tensor, information: Tensor, steps: int) -> Tensor:
    """Solve 1 - I(x_t; x_0) / H(x_0) = t / T for the noise level at t = 0..T, by interpolation.

    Args:
        levels: A grid of noise levels, from none upwards.
        information: I(x_t; x_0) at each. What is left at the last level is treated as none.
    """
    require(information[0] > 0, "The information schedule needs two symbols that occur.")
    removed = (information[0] - information).cummax(0).values
    targets = torch.linspace(0, 1, steps + 1, dtype=torch.float64) * removed[-1]
    above = torch.searchsorted(removed, targets).clamp(1, len(levels) - 1)
    fraction = (targets - removed[above - 1]) / (removed[above] - removed[above - 1])
    solved = levels[above - 1].lerp(levels[above], fraction)
    solved[-1] = levels[-1]
    return solved


def normalize_frequencies(counts: Numbers | None, symbols: int) -> Tensor:
    """Normalize the counts of the symbols. None means that all are equally common."""
    counts = torch.as_tensor([1.0] * symbols if counts is None else counts, dtype=torch.float64)
    require(
        counts.shape == (symbols,) and (counts >= 0).all() and counts.sum() > 0,
        f"Frequencies must be {symbols} non-negative numbers, not all zero.",
    )
    return counts / counts.sum()


def _compute_information(alpha: Tensor, target: Tensor, frequencies: Tensor) -> Tensor:
    """Return I(x_t; x_0) = H(x_t) - H(x_t | x_0) for Q̄ = α I + (1 - α) 1π, in O(K)."""
    noise = ((1 - alpha) * target)[: len(frequencies)]  # A mask adds the same to both entropies.
    marginal_entropy: Tensor = entr(alpha * frequencies + noise).sum()
    noise_entropies: Tensor = entr(noise)
    kept_entropies: Tensor = entr(alpha + noise)
    return (
        marginal_entropy - noise_entropies.sum() - frequencies @ (kept_entropies - noise_entropies)
    )
