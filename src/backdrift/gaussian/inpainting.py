"""Samplers that are given part of the data.

Replacing the known values at each step is biased, because the gaps only ever see a noisy copy
of them. Resampling reduces that bias at any size; a particle filter removes it, but needs ever
more particles as more dimensions are known.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor

from backdrift.conditioning import NetworkCondition
from backdrift.gaussian.decoder import compute_log_density
from backdrift.gaussian.predictions import Estimate
from backdrift.gaussian.samplers import GaussianSampler, SamplerContext
from backdrift.gaussian.schedules import CLEAN
from backdrift.process import run_to_end
from backdrift.runtime.devices import get_float64_device
from backdrift.runtime.errors import require

JUMP_LENGTH = 3
"""How many steps each resampling goes back."""


@dataclass(frozen=True, kw_only=True)
class Inpainter(GaussianSampler):
    """A sampler whose states equal `known` outside `gaps`. `with_known_values` sets the two."""

    known: Tensor = field(default_factory=lambda: torch.tensor(0.0))
    gaps: Tensor = field(default_factory=lambda: torch.tensor(True))

    def with_known_values(self, known: Tensor, gaps: Tensor, like: Tensor) -> Self:
        """Return the sampler for one batch, with the shape, dtype and device of `like`."""
        gaps = gaps.to(like.device).expand_as(like)
        return replace(self, known=known.to(like).masked_fill(gaps, 0), gaps=gaps)

    def expand_condition(self, condition: NetworkCondition) -> NetworkCondition:
        """Return the condition of each row on which this sampler calls the denoiser."""
        return condition


@dataclass(frozen=True)
class Resampler(Inpainter):
    """Denoise each segment of steps several times, noising back between (Lugmayr et al. 2022).

    Attributes:
        segment_sampler: Denoises a segment of `JUMP_LENGTH` steps.
        resamples: How often it does so.
    """

    segment_sampler: GaussianSampler
    resamples: int = 6

    def __post_init__(self) -> None:
        require(self.resamples >= 1, f"`resamples={self.resamples}` must be at least 1.")

    def run_steps(self, context: SamplerContext, x: Tensor, times: Tensor) -> Iterator[Tensor]:
        def replace_observed_values(xt: Tensor, t: Tensor) -> Estimate:
            estimate = context.denoiser(xt, t)
            return estimate.with_x0(estimate.x0.where(self.gaps, self.known))

        segment_context = replace(context, denoiser=replace_observed_values)
        for index in range(0, len(times) - 1, JUMP_LENGTH):
            segment = times[index : index + JUMP_LENGTH + 1]
            for _ in range(self.resamples - 1):
                states = self.segment_sampler.run_steps(segment_context, x, segment)
                forward = context.process.transition(run_to_end(states), segment[-1], segment[0])
                x = forward.mean + forward.stddev * context.rng.normal(x)
            states = self.segment_sampler.run_steps(segment_context, x, segment)
            for x in states:
                yield x.where(self.gaps, self.known)


@dataclass(frozen=True)
class ParticleFilter(Inpainter):
    """Keep the particles that best predict the known values' own path (Trippe et al. 2023).

    Attributes:
        particles: How many each example has. They are consecutive rows of the denoiser's batch.
    """

    name = "particles"
    default_steps = 200
    default_spacing = "karras"
    particles: int = 64

    def __post_init__(self) -> None:
        require(self.particles >= 1, f"`particles={self.particles}` must be at least 1.")

    def expand_condition(self, condition: NetworkCondition) -> NetworkCondition:
        return condition.repeat_interleave(self.particles, 0)

    def run_steps(self, context: SamplerContext, x: Tensor, times: Tensor) -> Iterator[Tensor]:
        rng = context.rng
        uniform_device = get_float64_device(x.device)
        rows = torch.arange(len(x), device=x.device)[:, None]
        strata = torch.arange(self.particles, device=uniform_device)
        gaps = self.gaps.expand_as(x)[:, None]
        particles = rng.normal(x[:, None].expand(-1, self.particles, *x.shape[1:]))
        known_state = context.process.corrupt(self.known.expand_as(x), times[0], rng)
        for t, s in pairwise(times):
            xt = particles.where(gaps, known_state[:, None]).flatten(0, 1)
            reverse = context.process.reverse(context.denoiser(xt, t), xt, s, t)
            posterior = context.process.posterior(self.known, known_state, s, t)
            known_state = posterior.mean + posterior.stddev * rng.normal(known_state)

            log_prob = compute_log_density(
                reverse, known_state.repeat_interleave(self.particles, 0)
            )
            weights = log_prob.view_as(particles).masked_fill(gaps, 0).flatten(2).sum(2).softmax(1)
            # Systematic resampling: evenly spaced quantiles with one random offset.
            quantiles = (strata + rng.uniform((len(x), 1), uniform_device)) / self.particles
            cumulative = weights.cumsum(1)[:, :-1].contiguous()
            ancestors = torch.searchsorted(cumulative, quantiles.to(weights))
            particles = reverse.mean.reshape_as(particles)[rows, ancestors]
            if s != CLEAN:
                std = reverse.stddev.reshape_as(particles)[rows, ancestors]
                particles = particles + std * rng.normal(particles)

            selected = (rng.uniform((len(x), 1), uniform_device) * self.particles).long()
            yield particles[rows, selected.to(x.device)][:, 0].where(self.gaps, self.known)
