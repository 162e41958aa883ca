"""How often training draws each noise level of a Gaussian process."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from backdrift.gaussian import GaussianDiffusion


class NoiseDistribution(NamedTuple):
    """A heavy-tailed distribution of log σ, relative to a center that the data sets."""

    offset: float
    width: float

    def compute_density(self, log_sigma: Tensor, center: Tensor) -> Tensor:
        """Return the unnormalized density: that of Student's t with 2 degrees of freedom."""
        return (1 + ((log_sigma - (center + self.offset)) / self.width) ** 2) ** -1.5


DEFAULT_NOISE = NoiseDistribution(offset=-1.0, width=2.0)


def compute_principal_deviations(subset: Tensor) -> Tensor:
    """Return the root mean square of encoded examples along each principal axis, ascending."""
    x = subset.flatten(1).double()
    gram = x @ x.T if len(x) < x.shape[1] else x.T @ x
    eigenvalues: Tensor = torch.linalg.eigvalsh(gram)
    return (eigenvalues / len(x)).clamp(min=1e-8).sqrt()


def set_timestep_weights(
    process: GaussianDiffusion, subset: Tensor, noise: NoiseDistribution
) -> GaussianDiffusion:
    """Concentrate training around the noise that hides the data's typical feature.

    That level comes from the data's spectrum, so it follows the size and the smoothness of the
    examples. The tails reach the faint noise on which the likelihood depends.
    """
    if process.weighting != "simple":
        return process
    deviations = compute_principal_deviations(subset)
    center = ((deviations * deviations.log()).sum() / deviations.sum()).clamp(min=0)
    log_sigma = -process.times[1:].clamp(min=-20) / 2
    # Each step stands for the interval of noise levels between it and the one before.
    intervals = log_sigma.diff()
    intervals = torch.cat([intervals[:1], intervals])
    return replace(process, step_weights=intervals * noise.compute_density(log_sigma, center))
