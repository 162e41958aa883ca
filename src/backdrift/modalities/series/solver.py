"""A solver for data that is close to white noise."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from backdrift.gaussian.samplers import GaussianSampler, SamplerContext
from backdrift.gaussian.schedules import angle


@dataclass(frozen=True)
class VelocitySolver(GaussianSampler):
    """Solve dx/dφ = v̂ by second-order Adams-Bashforth steps in the angle φ.

    Standard normal data has v = 0, so its draws are exact at any number of steps.
    """

    name = "velocity"
    default_steps = 8

    def run_steps(self, context: SamplerContext, x: Tensor, times: Tensor) -> Iterator[Tensor]:
        angles = angle(times)
        sizes = angles.diff().tolist()
        previous = None
        for index, size in enumerate(sizes):
            estimate = context.denoiser(x, times[index])
            velocity = (
                float(angles[index].cos()) * estimate.eps - float(angles[index].sin()) * estimate.x0
            )
            slope = velocity
            if previous is not None:
                slope = velocity + (velocity - previous) * size / (2 * sizes[index - 1])
            x = x + size * slope
            previous = velocity
            yield x
