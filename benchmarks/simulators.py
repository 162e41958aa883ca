"""Inference problems whose posteriors are known, for posteriors.py."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

SIMULATION_COUNT = 10_000
OBSERVATION_COUNT = 10
DRAW_COUNT = 2000
LINEAR_DIMENSIONS = 10
LINEAR_NOISE = 0.3
MIXTURE_LIMIT = 10
MIXTURE_STDS = (1, 0.1)
CURVE_TIMES = np.linspace(0, 1, 100)
CURVE_NOISE = 0.3
CURVE_PROPOSAL_COUNT = 500_000


@dataclass(frozen=True)
class Problem:
    """Simulated pairs, and reference draws for some observations.

    Attributes:
        posteriors: Shape (observations, draws, dimensions).
        limit: The prior is uniform within ±limit; None if it is standard normal.
    """

    parameters: np.ndarray
    simulations: np.ndarray
    observations: np.ndarray
    posteriors: np.ndarray
    limit: float | None


def load_problem(path: Path, limit: float) -> Problem:
    """Read a problem of Lueckmann et al. 2021 from an .npz file."""
    with np.load(path) as arrays:
        return Problem(**arrays, limit=limit)


class LinearGaussian:
    """x = θ A + noise, with a standard normal prior and a random matrix A."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        size = LINEAR_DIMENSIONS
        self.matrix = self.rng.normal(size=(size, size)) / np.sqrt(size)
        precision = np.eye(size) + self.matrix @ self.matrix.T / LINEAR_NOISE**2
        self.covariance = np.linalg.inv(precision)

    def simulate_pairs(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        parameters = self.rng.normal(size=(count, LINEAR_DIMENSIONS))
        return parameters, self.rng.normal(parameters @ self.matrix, LINEAR_NOISE)

    def compute_means(self, observations: np.ndarray) -> np.ndarray:
        return observations @ self.matrix.T @ self.covariance / LINEAR_NOISE**2

    def compute_entropy(self) -> float:
        """Return the posterior's entropy in bits for each dimension."""
        log_determinant = np.linalg.slogdet(2 * np.pi * np.e * self.covariance).logabsdet
        return float(log_determinant / (2 * np.log(2) * LINEAR_DIMENSIONS))


def create_mixture_problem() -> Problem:
    """The Gaussian mixture of Lueckmann et al. 2021: the noise is either wide or narrow."""
    rng = np.random.default_rng(0)

    def add_noise(points: np.ndarray) -> np.ndarray:
        return rng.normal(points, rng.choice(MIXTURE_STDS, (len(points), 1)))

    def draw_posterior(observation: np.ndarray) -> np.ndarray:
        # The noise is symmetric, so the posterior is the noise around x, cut to the prior's range.
        proposals = add_noise(np.tile(observation, (100 * DRAW_COUNT, 1)))
        return proposals[(np.abs(proposals) < MIXTURE_LIMIT).all(1)][:DRAW_COUNT]

    shape = (SIMULATION_COUNT + OBSERVATION_COUNT, 2)
    parameters = rng.uniform(-MIXTURE_LIMIT, MIXTURE_LIMIT, shape)
    simulations, observations = np.split(add_noise(parameters), [SIMULATION_COUNT])
    posteriors = np.stack([draw_posterior(observation) for observation in observations])
    return Problem(
        parameters[:SIMULATION_COUNT], simulations, observations, posteriors, MIXTURE_LIMIT
    )


def create_curve_problem() -> Problem:
    """The damping and the frequency of an oscillation, from 100 noisy points of it."""
    rng = np.random.default_rng(0)

    def compute_curves(parameters: np.ndarray) -> np.ndarray:
        damping = 3 + 2 * parameters[:, :1]
        frequency = 3 + parameters[:, 1:]
        return np.exp(-damping * CURVE_TIMES) * np.sin(2 * np.pi * frequency * CURVE_TIMES)

    proposals = rng.uniform(-1, 1, (CURVE_PROPOSAL_COUNT, 2))
    curves = compute_curves(proposals.astype(np.float32)).astype(np.float32)

    def draw_posterior(observation: np.ndarray) -> np.ndarray:
        errors = np.square(curves - observation.astype(np.float32)).sum(1).astype(np.float64)
        weights = np.exp((errors.min() - errors) / (2 * CURVE_NOISE**2))
        return rng.choice(proposals, DRAW_COUNT, p=weights / weights.sum())

    parameters = rng.uniform(-1, 1, (SIMULATION_COUNT + OBSERVATION_COUNT, 2))
    signals = rng.normal(compute_curves(parameters), CURVE_NOISE)
    simulations, observations = np.split(signals, [SIMULATION_COUNT])
    posteriors = np.stack([draw_posterior(observation) for observation in observations])
    return Problem(parameters[:SIMULATION_COUNT], simulations, observations, posteriors, 1)
