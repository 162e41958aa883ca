"""Start from data instead of from noise: partial noising, inversion and interpolation."""

import torch
from torch import Tensor

from backdrift.conditioning import NetworkCondition
from backdrift.gaussian.coefficients import combine_linearly
from backdrift.gaussian.diffusion import GaussianDiffusion
from backdrift.gaussian.predictions import Estimate
from backdrift.gaussian.sampler_selection import select_sampler
from backdrift.gaussian.samplers import DDIM, Multistep
from backdrift.gaussian.schedules import scales
from backdrift.network_protocol import Network
from backdrift.process import Denoiser, run_to_end
from backdrift.runtime.errors import require, require_choice
from backdrift.runtime.randomness import Seed, as_stream
from backdrift.sampler_config import SamplerConfig

MIN_INVERSION_LOG_SNR = -20.0


@torch.no_grad()
def edit(
    process: GaussianDiffusion,
    denoiser: Denoiser[Estimate],
    x0: Tensor,
    strength: float,
    *,
    steps: int = 30,
    seed: Seed = None,
) -> Tensor:
    """Noise the data, then denoise it with the default sampler (SDEdit, Meng et al. 2022).

    Args:
        process: Noises the data and gives the times.
        denoiser: From `process.denoiser` or `process.create_guided_denoiser`.
        x0: The data, shape (batch, channels, ...). The result has the same shape.
        strength: The fraction of `steps` that is run, from 0 (no change) to 1.
        steps: The step count from pure noise.
        seed: Fixes the added noise.
    """
    require(0 <= strength <= 1, f"`strength={strength}` must be between 0 and 1.")
    rng = as_stream(seed)
    sampler, times, _ = select_sampler(SamplerConfig(steps=steps), process.schedule, x0.shape[1:])
    times = times[round((1 - strength) * steps) :]
    if len(times) == 1:
        return x0
    return run_to_end(sampler(process, denoiser, process.corrupt(x0, times[0], rng), times, rng))


@torch.no_grad()
def invert(
    process: GaussianDiffusion,
    network: Network,
    x0: Tensor,
    condition: NetworkCondition | None = None,
    *,
    steps: int = 50,
    sampler: str = "multistep",
) -> Tensor:
    """Return the x_T from which a deterministic sampler gives `x0` (Song et al. 2021a, 5.4).

    Args:
        process: Gives the times, which the sampler visits in reverse.
        network: Called as `network(x, time, condition)`.
        x0: The data, shape (batch, channels, ...). The result has the same shape.
        condition: The one with which the result will be sampled.
        steps: The step count with which it will be sampled.
        sampler: "multistep" or "ddim".
    """
    require_choice("deterministic sampler", sampler, (Multistep.name, DDIM.name))
    config = SamplerConfig(steps=steps, sampler=sampler)
    solver, times, _ = select_sampler(config, process.schedule, x0.shape[1:])
    times = times.flip(0).clamp(min=MIN_INVERSION_LOG_SNR)
    # The denoiser is undefined at zero noise, so the scaled data substitutes for x_1.
    first_time = process.times[1]
    times = torch.cat([first_time[None], times[times < first_time]])
    x1 = float(scales(first_time)[0]) * x0
    denoiser = process.create_guided_denoiser(network, condition, clip=False)
    return run_to_end(solver(process, denoiser, x1, times, as_stream(0)))


def slerp(start: Tensor, end: Tensor, fractions: Tensor) -> Tensor:
    """Interpolate two noises along a great circle, where each point is as likely as they are.

    With the angle θ between them, point f is (sin((1 - f) θ) start + sin(f θ) end) / sin θ.

    Args:
        start: The noise of one example, at f = 0.
        end: The noise at f = 1, with the same shape.
        fractions: The values of f, shape (count,). The result has shape (count, *start.shape).
    """
    cosine = torch.cosine_similarity(start.flatten(), end.flatten(), dim=0).cpu().double()
    half_turns = torch.acos(cosine.clamp(-1, 1)) / torch.pi

    def compute_weight(fraction: Tensor) -> Tensor:
        # The sinc form stays finite at θ = 0.
        return fraction * torch.sinc(fraction * half_turns) / torch.sinc(half_turns)

    return combine_linearly(
        compute_weight(1 - fractions), start[None], compute_weight(fractions), end[None]
    )
