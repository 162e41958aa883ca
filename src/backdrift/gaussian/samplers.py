"""Samplers. Each integrates x along `times`, calls the denoiser once a step, and yields the state.

`times` stays on the host, and the denoiser gets each as a scalar, so no step waits for the device.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.distributions import Normal

from backdrift.gaussian.predictions import Estimate
from backdrift.gaussian.schedules import CLEAN, Schedule, compute_posterior_coefficients, scales
from backdrift.process import Denoiser
from backdrift.runtime.errors import require
from backdrift.runtime.randomness import RandomStream
from backdrift.sampler_config import SamplerConfig

MULTISTEP_ORDER = 3


class GaussianSteps(Protocol):
    """The methods of `GaussianDiffusion` that the built-in samplers call."""

    def corrupt(self, x0: Tensor, t: Tensor, rng: RandomStream) -> Tensor: ...
    def transition(self, xs: Tensor, s: Tensor, t: Tensor) -> Normal: ...
    def posterior(self, x0: Tensor, xt: Tensor, s: Tensor, t: Tensor) -> Normal: ...
    def reverse(self, estimate: Estimate, xt: Tensor, s: Tensor, t: Tensor) -> Normal: ...
    def reverse_step(
        self, prediction: Estimate, xt: Tensor, s: Tensor, t: Tensor, rng: RandomStream
    ) -> Tensor: ...


@dataclass(frozen=True)
class SamplerContext:
    """The arguments of `GaussianSampler.__call__` that all of its steps share."""

    process: GaussianSteps
    denoiser: Denoiser[Estimate]
    rng: RandomStream


@dataclass(frozen=True)
class GaussianSampler(ABC):
    """A sampler with its defaults. A field named as in `SamplerOptions` is set by that option.

    Attributes:
        name: What selects the sampler and describes it.
        default_steps: The step count, unless the schedule has fewer.
        default_spacing: See `Schedule.choose_sampling_times`.
    """

    name: ClassVar[str]
    default_steps: ClassVar[int] = 50
    default_spacing: ClassVar[str] = "trailing"

    def __call__(
        self,
        process: GaussianSteps,
        denoiser: Denoiser[Estimate],
        x: Tensor,
        times: Tensor,
        rng: RandomStream,
    ) -> Iterator[Tensor]:
        """Yield the state at each of `times[1:]`.

        Args:
            process: Gives the distributions of single steps.
            denoiser: Called as `denoiser(x, t)`, with guidance and clipping applied.
            x: The state at `times[0]`, shape (batch, channels, ...).
            times: Log-SNRs: float64, on the CPU, shape (steps + 1,).
            rng: The source of any fresh noise.
        """
        return self.run_steps(SamplerContext(process, denoiser, rng), x, times)

    @abstractmethod
    def run_steps(self, context: SamplerContext, x: Tensor, times: Tensor) -> Iterator[Tensor]:
        """Implement `__call__`."""

    def choose_times(self, schedule: Schedule, config: SamplerConfig) -> Tensor:
        """Return the `times` that the options `steps`, `spacing` and `timesteps` select."""
        if config.timesteps is not None:
            require(
                config.steps is None and config.spacing is None,
                f"`timesteps` replaces `steps={config.steps}` and `spacing={config.spacing!r}`.",
            )
            return schedule.get_times(config.timesteps)
        steps = min(self.default_steps, schedule.steps) if config.steps is None else config.steps
        return schedule.choose_sampling_times(steps, config.spacing or self.default_spacing)


@dataclass(frozen=True)
class Ancestral(GaussianSampler):
    """Draw each x_s from p(x_s | x_t) (Ho et al. 2020, algorithm 2)."""

    name = "ancestral"
    default_steps = 1000

    def run_steps(self, context: SamplerContext, x: Tensor, times: Tensor) -> Iterator[Tensor]:
        for t, s in pairwise(times):
            x = context.process.reverse_step(context.denoiser(x, t), x, s, t, context.rng)
            yield x


@dataclass(frozen=True)
class DDIM(GaussianSampler):
    """Step to x_s = a_s x̂_0 + √(b_s² - η² β̃) ε̂ + η √β̃ z (Song et al. 2021a, eq. 12).

    Attributes:
        eta: η. 0 is deterministic; 1 is the ancestral sampler with the small variance.
    """

    name = "ddim"
    eta: float = 0.0

    def __post_init__(self) -> None:
        require(0 <= self.eta <= 1, f"`eta={self.eta}` must be between 0 and 1.")

    def run_steps(self, context: SamplerContext, x: Tensor, times: Tensor) -> Iterator[Tensor]:
        a, b = scales(times[1:])
        variance = torch.zeros_like(a)
        if self.eta:  # β̃ is undefined for the reversed times of an inversion.
            variance = self.eta**2 * compute_posterior_coefficients(times[1:], times[:-1])[2]
        weights = torch.stack([a, (b**2 - variance).clamp(min=0).sqrt(), variance.sqrt()], dim=1)
        for t, (x0_weight, eps_weight, std) in zip(times[:-1], weights.tolist(), strict=True):
            estimate = context.denoiser(x, t)
            x = torch.add(x0_weight * estimate.x0, estimate.eps, alpha=eps_weight)
            if std:
                x = x.add(context.rng.normal(x), alpha=std)
            yield x


class _MultistepUpdate(NamedTuple):
    """The map from x to `scale` · x + Σ_k `weights`[k] · x̂_0[k], over the latest x̂_0."""

    scale: float
    weights: list[float]

    def advance_state(self, x: Tensor, history: Sequence[Tensor]) -> Tensor:
        x = self.scale * x
        for weight, x0 in zip(self.weights, history[-len(self.weights) :], strict=True):
            x.add_(x0, alpha=weight)
        return x


@dataclass(frozen=True)
class Multistep(GaussianSampler):
    """Solve the probability-flow ODE, d(x / b) = x̂_0 d(a / b), to third order.

    x̂_0 is taken to be a polynomial in time through its latest values. Each new value first
    corrects the step that led to it, at no extra call (as in UniPC, Zhao et al. 2023).
    """

    name = "multistep"
    default_steps = 20
    default_spacing = "karras"

    def run_steps(self, context: SamplerContext, x: Tensor, times: Tensor) -> Iterator[Tensor]:
        history: list[Tensor] = []
        corrected = x
        updates = _plan_multistep_updates(times.tolist())
        for t, (corrector, predictor) in zip(times[:-1], updates, strict=True):
            history = [*history, context.denoiser(x, t).x0][-MULTISTEP_ORDER:]
            corrected = x if corrector is None else corrector.advance_state(corrected, history)
            x = predictor.advance_state(corrected, history)
            yield x


def _plan_multistep_updates(
    times: list[float],
) -> list[tuple[_MultistepUpdate | None, _MultistepUpdate]]:
    """Return for each step the corrector of the step before it, if any, and its own predictor."""
    updates = []
    nodes: list[float] = []
    for t, s in pairwise(times):
        # No polynomial passes through the infinite time of zero terminal SNR.
        nodes = [*filter(math.isfinite, nodes), t][-MULTISTEP_ORDER:]
        corrector = _integrate_flow(nodes[-2], t, nodes) if len(nodes) > 1 else None
        predictor = _integrate_flow(t, s, nodes[-1:] if s == CLEAN else nodes[-2:])
        updates.append((corrector, predictor))
    return updates


def _integrate_flow(t: float, s: float, nodes: list[float]) -> _MultistepUpdate:
    """Return the exact update from t to s, if x̂_0 is the polynomial through its values at `nodes`.

    x_s = (b_s / b_t) x_t + a_s ∫ x̂_0 exp(u) du over [-h, 0], where u = (time - s) / 2.
    """
    h = (s - t) / 2
    moments = [-math.expm1(-h)]  # The integrals of u^k exp(u).
    for k in range(1, len(nodes)):
        moments.append(-((-h) ** k) * math.exp(-h) - k * moments[-1])
    a_s = (1 + math.exp(-s)) ** -0.5
    weights = []
    for node in nodes:
        # Multiply the integrand by each factor of this node's Lagrange polynomial.
        integrals = moments
        for other in nodes:
            if other != node:
                integrals = [
                    (2 * higher - (other - s) * lower) / (node - other)
                    for lower, higher in pairwise(integrals)
                ]
        weights.append(a_s * integrals[0])
    return _MultistepUpdate(math.sqrt((1 + math.exp(t)) / (1 + math.exp(s))), weights)


@dataclass(frozen=True)
class Langevin(GaussianSampler):
    """Run Langevin dynamics while the noise level falls (Song and Ermon 2019), then denoise.

    Attributes:
        step_size: η / b² in the update x + (η / 2) score + √η z.
    """

    name = "langevin"
    default_steps = 1000
    default_spacing = "karras"
    step_size: float = 0.4

    def run_steps(self, context: SamplerContext, x: Tensor, times: Tensor) -> Iterator[Tensor]:
        noise_scales = scales(times[:-1])[1].tolist()
        for t, s, b in zip(times[:-1], times[1:].tolist(), noise_scales, strict=True):
            estimate = context.denoiser(x, t)
            if s == CLEAN:
                x = estimate.x0
            else:
                x = _step_langevin(x, estimate, b, self.step_size, context.rng)
            yield x


@dataclass(frozen=True)
class PredictorCorrector(GaussianSampler):
    """Alternate Langevin updates with ancestral steps of twice the length (Song et al. 2021b).

    Attributes:
        step_size: As in `Langevin`.
    """

    name = "predictor-corrector"
    default_steps = 200
    default_spacing = "karras"
    step_size: float = 0.2

    def run_steps(self, context: SamplerContext, x: Tensor, times: Tensor) -> Iterator[Tensor]:
        noise_scales = scales(times)[1].tolist()
        for index in range(0, len(times) - 1, 2):
            t, *skipped, s = times[index : index + 3]
            if skipped:
                estimate = context.denoiser(x, t)
                x = _step_langevin(x, estimate, noise_scales[index], self.step_size, context.rng)
                yield x
            x = context.process.reverse_step(context.denoiser(x, t), x, s, t, context.rng)
            yield x


def _step_langevin(
    x: Tensor, estimate: Estimate, b: float, step_size: float, rng: RandomStream
) -> Tensor:
    """Return x + (η / 2) score + √η z for η = `step_size` · b², which keeps the density of x_t."""
    return x + b * (math.sqrt(step_size) * rng.normal(x) - step_size / 2 * estimate.eps)


SAMPLERS: frozendict[str, GaussianSampler] = frozendict(
    (sampler.name, sampler)
    for sampler in (Multistep(), DDIM(), Ancestral(), Langevin(), PredictorCorrector())
)
