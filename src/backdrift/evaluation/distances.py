"""Distances between two sets of feature vectors, each of shape (examples, features)."""

import numpy as np
lazy from sklearn.metrics.pairwise import euclidean_distances, polynomial_kernel

NEIGHBOR_COUNT = 3


def compute_frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return |μ₁ − μ₂|² + tr(C₁ + C₂ − 2√(C₁C₂)) of Gaussian fits (Heusel et al. 2017).

    With C = RᵀR, the trace of √(C₁C₂) is the nuclear norm of R₁R₂ᵀ. That takes no matrix root, so
    it stays real with fewer samples than features.
    """
    r1, r2 = (np.linalg.qr(x - x.mean(0), "r") / np.sqrt(len(x) - 1) for x in (first, second))
    shift = np.square(first.mean(0) - second.mean(0)).sum()
    distance = shift + (r1**2).sum() + (r2**2).sum() - 2 * np.linalg.norm(r1 @ r2.T, "nuc")
    return max(0.0, float(distance))


def compute_kernel_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return the unbiased squared MMD under a cubic kernel (Bińkowski et al. 2018)."""
    cross_mean = float(polynomial_kernel(first, second).mean())
    return _average_off_diagonal(first) + _average_off_diagonal(second) - 2 * cross_mean


def _average_off_diagonal(x: np.ndarray) -> float:
    kernel = polynomial_kernel(x)
    return float((kernel.sum() - kernel.trace()) / (len(x) * (len(x) - 1)))


def compute_coverage(queries: np.ndarray, support: np.ndarray) -> float:
    """Return the fraction of `queries` in a k-NN ball of `support` (Kynkäänniemi et al. 2019)."""
    radii = np.partition(euclidean_distances(support), NEIGHBOR_COUNT)[:, NEIGHBOR_COUNT]
    return float((euclidean_distances(queries, support) <= radii).any(1).mean())
