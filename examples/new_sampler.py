"""Add a sampler from outside the package: Heun's method on the flow dx/dφ = v̂."""

from itertools import pairwise

import torch

from backdrift import GaussianDiffusion, Schedule
from backdrift.gaussian.schedules import CLEAN, angle, scales


def heun(process, denoiser, x, times, rng):
    def predict_velocity(x, t):
        return denoiser(x, t.expand(len(x))).as_target("v", process.schedule)

    for t, s in pairwise(times):
        step_size = float(angle(s) - angle(t))
        first = predict_velocity(x, t)
        second = first if s == CLEAN else predict_velocity(x + step_size * first, s)
        x = x + step_size * (first + second) / 2
        yield x


def ideal_network(x, time, condition):
    """Return the exact x̂_0 for data that is N(0, 0.5²)."""
    a, b = scales(time[:, None])
    return x * 0.25 * a / (0.25 * a**2 + b**2)


process = GaussianDiffusion(Schedule.cosine(), predict="x0")
noise = torch.randn(1000, 1)
errors = []
for sampler in ("ddim", heun):
    samples = process.sample(ideal_network, noise.shape, sampler=sampler, steps=10, noise=noise)
    errors.append((samples - 0.5 * noise).square().mean().sqrt())
print("DDIM misses the exact solution by {:.4f}, and Heun by {:.4f}.".format(*errors))
assert errors[1] < errors[0] / 2
