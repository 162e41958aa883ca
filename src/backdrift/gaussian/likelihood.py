"""Likelihood beyond the usual bound: its consistency form, optimal variances and the ODE."""

import math
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor
from torch.distributions import Normal, kl_divergence
from torch.nn.functional import logsigmoid
lazy from torchdiffeq import odeint

from backdrift.conditioning import NetworkCondition
from backdrift.gaussian.decoder import compute_log_density
from backdrift.gaussian.diffusion import MAX_NETWORK_LOG_SNR, GaussianDiffusion
from backdrift.gaussian.schedules import scales
from backdrift.network_protocol import Network
from backdrift.process import Bound
from backdrift.runtime.devices import disable_tf32
from backdrift.runtime.randomness import Seed, as_stream

VARIANCE_KNOT_COUNT = 32


def _sum_dimensions(values: Tensor) -> Tensor:
    return values.flatten(1).sum(1).cpu().double()


@torch.no_grad()
def consistency_bound(
    process: GaussianDiffusion,
    network: Network,
    x0: Tensor,
    condition: NetworkCondition | None = None,
    *,
    seed: Seed = None,
) -> Bound:
    """Return the bound as reconstruction + prior + consistency, along one forward path.

    Step t is log q(x_t | x_{t-1}) - log p(x_t | x_{t+1}). The total has the same mean as
    `process.bound` and far more variance, which one path cannot estimate: it is given as NaN.
    The arguments are those of `Process.bound`.
    """
    rng = as_stream(seed)
    denoiser = process.denoiser(network, condition)
    xs = x0
    log_forward = None
    terms = []
    for s, t in pairwise(process.times):
        forward = process.transition(xs, s, t)
        xt = forward.mean + forward.stddev * rng.normal(x0)
        estimate = denoiser(xt, t)
        if log_forward is None:
            terms.append(process.compute_step_term(estimate, x0, xt, s, t).cpu().double())
        else:
            log_reverse = compute_log_density(process.reverse(estimate, xt, s, t), xs)
            terms.append(_sum_dimensions(log_forward - log_reverse))
        xs = xt
        log_forward = compute_log_density(forward, xt)
    prior = _sum_dimensions(kl_divergence(forward, Normal(0.0, 1.0)))
    variance = torch.full_like(prior, math.nan)
    return Bound(prior, torch.stack(terms[1:], 1), terms[0], variance, len(terms))


@torch.no_grad()
def with_analytic_variance(
    process: GaussianDiffusion,
    network: Network,
    x0: Tensor,
    condition: NetworkCondition | None = None,
    *,
    calls: int = VARIANCE_KNOT_COUNT,
    seed: Seed = None,
) -> GaussianDiffusion:
    """Return the process with the variances that minimize the bound (Bao et al. 2022).

    For a step of any length that is β̃ + c_0² E(x_0 - x̂_0)². Measuring the error keeps the result
    optimal for an imperfect network too.

    Args:
        process: Is copied, with a table as its `variance`.
        network: Called as `network(x, time, condition)`.
        x0: The data on which to measure, shape (batch, channels, ...).
        condition: The network's third argument.
        calls: The number of noise levels at which to measure, with one network call each.
        seed: Fixes the added noise.
    """
    rng = as_stream(seed)
    denoiser = process.denoiser(network, condition)
    times = _choose_variance_knots(process, calls)
    errors = [
        float((denoiser(process.corrupt(x0, t, rng), t).x0 - x0).square().mean()) for t in times
    ]
    log_errors = times.new_tensor(errors).clamp(min=torch.finfo().tiny).log()
    return replace(process, variance=torch.stack([-times, log_errors]))


def with_standard_normal_variance(process: GaussianDiffusion) -> GaussianDiffusion:
    """Return the process with the analytic variances of N(0, I) data, whose error is b²."""
    times = _choose_variance_knots(process, VARIANCE_KNOT_COUNT)
    return replace(process, variance=torch.stack([-times, logsigmoid(-times)]))


def _choose_variance_knots(process: GaussianDiffusion, count: int) -> Tensor:
    finite = process.times[process.times.isfinite()]
    return torch.linspace(finite[0], finite[-1], count, dtype=torch.float64)


@disable_tf32()  # For the backward passes too.
def ode_log_likelihood(
    process: GaussianDiffusion,
    network: Network,
    x0: Tensor,
    condition: NetworkCondition | None = None,
    *,
    probes: int | None = None,
    tolerance: float = 1e-5,
    seed: Seed = None,
) -> Tensor:
    """Return log p(x0) in nats under the probability-flow ODE (Song et al. 2021b, appendix D.2).

    The flow is dx/dφ = v̂, from the schedule's first noise level to its last. The result is a
    density, so add uniform noise to integer data first.

    Args:
        process: Gives the range of noise levels. Its `clip` is ignored.
        network: Called as `network(x, time, condition)`.
        x0: The data, shape (batch, channels, ...).
        condition: The network's third argument.
        probes: Estimate the divergence without bias from this many random directions (Hutchinson
            1989). By default it is exact, at one backward pass for each dimension.
        tolerance: The relative and the absolute tolerance of the ODE solver.
        seed: Fixes the probes.

    Returns:
        float64 on the CPU, shape (batch,).
    """
    rng = as_stream(seed)
    denoiser = process.create_guided_denoiser(network, condition, clip=False)
    size = x0[0].numel()
    if probes is None:
        directions = torch.eye(size).to(x0).reshape(size, 1, *x0.shape[1:])
    else:
        directions = torch.stack([rng.normal(x0).sign() for _ in range(probes)]) / probes**0.5

    def compute_derivatives(time: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        t = time.detach().cpu().double()
        with torch.enable_grad():
            x = state[0].detach().requires_grad_()
            v = denoiser(x, t).as_target("v", process.schedule)
            divergence = torch.zeros_like(state[1])
            for direction in directions:
                (row,) = torch.autograd.grad(v, x, direction.expand_as(v), retain_graph=True)
                divergence += (row * direction).flatten(1).sum(1)
        a, b = scales(t)
        rate = -float(a * b) / 2  # dφ/dt
        return rate * v.detach(), rate * divergence

    endpoints = process.times[[1, -1]].clamp(min=-MAX_NETWORK_LOG_SNR)
    initial_scale = float(scales(endpoints[0])[0])
    initial_state = (initial_scale * x0, x0.new_zeros(len(x0)))
    path, log_volume = odeint(
        compute_derivatives,
        initial_state,
        endpoints.to(x0),
        rtol=tolerance,
        atol=tolerance,
        options={"dtype": x0.dtype},
    )
    log_prior = _sum_dimensions(compute_log_density(Normal(0.0, 1.0), path[-1]))
    log_determinant: Tensor = log_volume[-1].cpu().double()
    return log_prior + log_determinant + size * math.log(initial_scale)
