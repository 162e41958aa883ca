"""An ODE solver whose noise levels and coefficients are fitted to one model.

Each update is linear in the mean example, the state and the last few x̂_0, with separate weights
for each frequency band. Least squares finds the weights that come nearest a reference solution. It
does so update by update along the solver's own path, so later updates correct earlier errors. The
first update needs no network, since at high noise the flow is almost linear.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Self

import torch
from torch import Tensor

from backdrift.gaussian.bands import Bands
from backdrift.gaussian.coefficients import expand_coefficient
from backdrift.gaussian.diffusion import GaussianDiffusion
from backdrift.gaussian.predictions import Estimate
from backdrift.gaussian.samplers import GaussianSampler, Multistep, SamplerContext
from backdrift.gaussian.schedules import Schedule, angle
from backdrift.process import Denoiser, run_to_end
from backdrift.runtime.errors import require
from backdrift.runtime.randomness import RandomStream
from backdrift.sampler_config import SamplerConfig

HISTORY_LENGTH = 6
RIDGE = 1e-7
REWEIGHTING_ITERATIONS = 3

SIGMA_SEARCH_FACTOR = 1.5
"""The factor by which the search changes the first or the last σ."""

MAX_ACCEPTED_ERROR_RATIO = 0.96
"""The search moves only if the error falls to this fraction; a smaller gain is noise."""

type WeightSource = Callable[[int, Tensor], Tensor]
"""Given an update's index and its terms, returns their weights, shape (terms, bands)."""


@dataclass(frozen=True)
class FittedSolver(GaussianSampler):
    """A sampler that has its own times, and ignores those that it is called with.

    Attributes:
        times: Where the denoiser is called, shape (steps,).
        weights: Shape (steps + 1, 2 + history length, bands).
        mean: The mean example.
    """

    name = "calibrated"
    times: Tensor
    weights: Tensor
    mean: Tensor

    def choose_times(self, schedule: Schedule, config: SamplerConfig) -> Tensor:
        steps = len(self.times)
        require(
            config.steps in (None, steps) and config.spacing is None and config.timesteps is None,
            f"This calibrated sampler takes only `steps={steps}`, and no `spacing` or `timesteps`.",
        )
        return torch.cat([self.times, schedule.times[:1]])

    def run_steps(self, context: SamplerContext, x: Tensor, times: Tensor) -> Iterator[Tensor]:
        weights = self.weights.to(x)
        history_length = weights.shape[1] - 2
        return _run_updates(
            context.denoiser,
            x,
            self.times,
            self.mean,
            history_length,
            lambda step, _: weights[step],
        )


def _run_updates(
    denoiser: Denoiser[Estimate],
    x: Tensor,
    times: Tensor,
    mean: Tensor,
    history_length: int,
    get_weights: WeightSource,
) -> Iterator[Tensor]:
    """Apply the first update, then yield the state after each call of `denoiser`."""
    bands = Bands(x.shape[1:], x.device)
    mean = bands.apply_dct(mean.to(x)[None]).expand(x.shape)

    def apply_update(index: int, state: Tensor, history: list[Tensor]) -> Tensor:
        terms = torch.stack([mean, state, *history])
        return bands.combine_terms(get_weights(index, terms), terms)

    history = [torch.zeros_like(x)] * history_length
    state = apply_update(0, bands.apply_dct(x), history)
    x = bands.invert_dct(state)
    for index, t in enumerate(times, start=1):
        history = [bands.apply_dct(denoiser(x, t).x0), *history[:-1]]
        state = apply_update(index, state, history)
        x = bands.invert_dct(state)
        yield x


@dataclass(frozen=True)
class ReferenceSolution:
    """Reference solutions of the ODE, computed in many steps.

    Attributes:
        times: Rising log-SNRs, shape (times,).
        states: At each of `times`, from noise to data; shape (times, batch, ...).
        mean: The mean example, as the denoiser gives it at the highest noise.
    """

    times: Tensor
    states: Tensor
    mean: Tensor

    @classmethod
    @torch.no_grad()
    def solve(
        cls, process: GaussianDiffusion, denoiser: Denoiser[Estimate], noise: Tensor, steps: int
    ) -> Self:
        """Solve from `noise` in `steps` steps, the last of them from the schedule's least noise."""
        start, end = process.schedule.solver_range.tolist()
        times = _warp_time_grid(start, end, steps, cubic_weight=0.2)
        times = torch.cat([process.times[-1:], times[1:], process.times[:1]])
        states = torch.stack([noise, *Multistep()(process, denoiser, noise, times, RandomStream())])
        # Antithetic noises cancel the small dependence of x̂_0 on them.
        estimates = [denoiser(x, times[0]).x0 for x in (noise, -noise)]
        return cls(times, states, torch.cat(estimates).mean(0))

    def __getitem__(self, rows: slice) -> ReferenceSolution:
        return ReferenceSolution(self.times, self.states[:, rows], self.mean)

    def interpolate_state(self, t: Tensor) -> Tensor:
        """Return the states at time `t`; exactly, if x̂_0 and ε̂ are constant between two steps."""
        index = int(torch.searchsorted(self.times, t).clamp(1, len(self.times) - 1))
        start, end = angle(self.times[index - 1 : index + 1]).tolist()
        before, after = self.states[index - 1 : index + 1]
        phi = float(angle(t))
        weighted_sum: Tensor = math.sin(phi - end) * before + math.sin(start - phi) * after
        return weighted_sum / math.sin(start - end)

    def compute_error(self, samples: Tensor) -> float:
        """Return the mean over examples of the RMS distance from `samples` to the final states."""
        return float(_compute_rms(samples - self.states[-1]).mean())


@torch.no_grad()
def fit_weights(
    denoiser: Denoiser[Estimate], paths: ReferenceSolution, times: Tensor
) -> tuple[FittedSolver, Tensor]:
    """Fit to `paths` the solver that calls `denoiser` at `times`.

    Returns:
        The solver, and its samples from the paths' own noise.
    """
    noise = paths.states[0]
    bands = Bands(noise.shape[1:], noise.device)
    targets = [*map(paths.interpolate_state, times), paths.states[-1]]
    weights = []

    def fit_update(index: int, terms: Tensor) -> Tensor:
        weights.append(_regress_weights(bands, terms, bands.apply_dct(targets[index])))
        return weights[-1]

    states = _run_updates(denoiser, noise, times, paths.mean, HISTORY_LENGTH, fit_update)
    samples = run_to_end(states)
    return FittedSolver(times, torch.stack(weights), paths.mean.cpu()), samples


def _regress_weights(bands: Bands, terms: Tensor, target: Tensor) -> Tensor:
    """Return the weights with the least mean distance, by iteratively reweighted least squares.

    Plain squares would be dominated by the few paths that bifurcate, which no weights can follow.
    """
    columns = torch.cat([terms, target[None]])
    example_weights = torch.ones(len(target))
    for _ in range(REWEIGHTING_ITERATIONS):
        gram = bands.compute_gram_matrices(columns * expand_coefficient(example_weights, target))
        normal_matrix = gram[:, :-1, :-1]
        # A term that is absent, or a band with no members, gets the weight 0.
        ridge = (RIDGE * normal_matrix.diagonal(dim1=1, dim2=2) + 1e-12).diag_embed()
        weights: Tensor = torch.linalg.solve(normal_matrix + ridge, gram[:, :-1, -1]).T.float()
        residuals = _compute_rms(bands.combine_terms(weights, terms) - target) + 1e-12
        example_weights = (residuals / residuals.mean()).clamp(min=0.3).rsqrt()
    return weights


def fit_solver(denoiser: Denoiser[Estimate], paths: ReferenceSolution, steps: int) -> FittedSolver:
    """Fit to `paths` the times and weights of a solver that calls `denoiser` `steps` times.

    The first and last σ start from the data's spread, and a coordinate search refines them.
    """
    centered = paths.states[-1] - paths.states[-1].mean(0)
    bands = Bands(centered.shape[1:], centered.device)
    # Plain distance favors blur, so low-power bands count for more, as they do perceptually.
    power = bands.compute_power(centered)
    band_weights = (power + 1e-3 * power.mean() + 1e-12) ** -0.125
    spectral_norm = float(torch.linalg.matrix_norm(centered.flatten(1).cpu(), 2))
    max_deviation = spectral_norm / math.sqrt(len(centered))
    # The flow curves once σ falls to the largest principal deviation. More steps span more.
    first_sigma = 1.2 * max_deviation * (steps / 5) ** 1.3
    last_sigma = float(_compute_rms(centered).mean()) / 3 * (5 / steps) ** 1.8

    @cache
    def fit_candidate(first_exponent: int, last_exponent: int) -> tuple[float, FittedSolver]:
        first = first_sigma * SIGMA_SEARCH_FACTOR**first_exponent
        last = last_sigma * SIGMA_SEARCH_FACTOR**last_exponent
        times = _choose_solver_times(paths.times, steps, first, last)
        solver, samples = fit_weights(denoiser, paths, times)
        errors = _compute_rms(band_weights * bands.apply_dct(samples - paths.states[-1]))
        # The geometric mean, since one path that bifurcates would dominate the arithmetic one.
        return float(errors.log().mean().exp()), solver

    best = (0, 0)
    for first_change, last_change in (0, -1), (0, 1), (-1, 0), (1, 0):
        while True:
            neighbor = (best[0] + first_change, best[1] + last_change)
            if not fit_candidate(*neighbor)[0] < MAX_ACCEPTED_ERROR_RATIO * fit_candidate(*best)[0]:
                break
            best = neighbor
    return fit_candidate(*best)[1]


def _choose_solver_times(
    reference_times: Tensor, steps: int, first_sigma: float, last_sigma: float
) -> Tensor:
    """Return rising times from `first_sigma` to `last_sigma`, within `reference_times`."""
    earliest = float(reference_times[1])
    latest = float(reference_times[-2])
    start = min(max(-2 * math.log(first_sigma + 1e-9), earliest), (earliest + latest) / 2)
    end = min(max(-2 * math.log(last_sigma + 1e-9), start + 1), latest)
    # More steps extend further into the ends, where the paths are almost straight.
    return _warp_time_grid(start, end, steps, cubic_weight=min(0.04 * steps, 0.5), skew=0.07)


def _warp_time_grid(
    start: float, end: float, steps: int, *, cubic_weight: float, skew: float = 0.0
) -> Tensor:
    """Return a non-uniform log-SNR grid from `start` to `end`: float64, shape (steps,).

    Args:
        cubic_weight: 0 gives uniform spacing; larger values concentrate points at the midpoint.
        skew: Larger values move the interior points toward `start`.
    """
    uniform = torch.linspace(-1, 1, steps, dtype=torch.float64)
    warped = torch.lerp(uniform, uniform**3, cubic_weight) - skew * (1 - uniform**2)
    return start + (end - start) * (1 + warped) / 2


def _compute_rms(x: Tensor) -> Tensor:
    return x.flatten(1).square().mean(1).sqrt()
