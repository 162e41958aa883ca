"""Split examples into frequency bands, within each of which a denoiser acts almost uniformly."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

RING_COUNT = 8
BAND_COUNT = 2 * RING_COUNT
MAX_SIDE = 2048


class Bands:
    """Rings of DCT frequencies, with the mean of the channels (luma) apart from the rest.

    Args:
        shape: One example's (channels, *positions). A vector has just two bands.
        device: Where the batches to transform are.

    Attributes:
        index: The band of each coefficient, with that shape.
    """

    def __init__(self, shape: Sequence[int], device: torch.device) -> None:
        self.bases = [_compute_dct_matrix(side).to(device) for side in shape]
        channel, *frequencies = torch.meshgrid(*map(torch.arange, shape), indexing="ij")
        radius = sum((frequency**2 for frequency in frequencies), torch.zeros_like(channel)).sqrt()
        # Rings widen geometrically from frequency 2, so that even the first has several members.
        max_exponent = math.log2(max([4, *shape[1:]]) * 0.8)
        rings = torch.bucketize(radius, torch.logspace(1, max_exponent, RING_COUNT - 1, base=2))
        self.index = torch.where(channel > 0, rings + RING_COUNT, rings).to(device)

    def apply_dct(self, x: Tensor) -> Tensor:
        """Return the orthonormal DCT-II of a batch along every axis but the first."""
        for basis in self.bases:
            x = x.movedim(1, -1) @ basis.T.to(x)
        return x

    def invert_dct(self, coefficients: Tensor) -> Tensor:
        """Return the batch whose `apply_dct` is `coefficients`."""
        for basis in self.bases:
            coefficients = coefficients.movedim(1, -1) @ basis.to(coefficients)
        return coefficients

    def combine_terms(self, weights: Tensor, terms: Tensor) -> Tensor:
        """Sum `terms` of shape (terms, batch, ...) with `weights` of shape (terms, bands)."""
        return (weights.to(terms)[:, None, self.index] * terms).sum(0)

    def compute_power(self, x: Tensor) -> Tensor:
        """Return for each coefficient the mean square of its band, over the batch `x`."""
        sizes = self.index.flatten().cpu().bincount(minlength=BAND_COUNT).clamp(min=1) * len(x)
        energies = self.compute_gram_matrices(self.apply_dct(x)[None]).flatten()
        return (energies / sizes).float().to(x)[self.index]

    def compute_gram_matrices(self, terms: Tensor) -> Tensor:
        """Map `terms` of shape (terms, batch, ...) to float64 of shape (bands, terms, terms)."""
        flat = terms.flatten(2).cpu()
        index = self.index.flatten().cpu()
        parts = (flat[:, :, index == band].flatten(1).double() for band in range(BAND_COUNT))
        return torch.stack([part @ part.T for part in parts])


def _compute_dct_matrix(size: int) -> Tensor:
    indices = torch.arange(size, dtype=torch.float64)
    basis = torch.cos(math.pi / size * indices[:, None] * (indices + 0.5))
    return torch.nn.functional.normalize(basis, dim=1).float()
