"""Posteriors from simulations, against exact ones."""

import numpy as np
import pytest

import backdrift
from backdrift.modalities.arrays.vector_design import find_edges

MATRIX = np.array([[1.0, 0.5], [0.8, -0.1]])
NOISE = 0.3
COVARIANCE = np.linalg.inv(np.eye(2) + MATRIX @ MATRIX.T / NOISE**2)
SMALL_NETWORK = {"width": 32, "depth": 2, "encoder_depth": 0}


def simulate_pairs(count, seed):
    rng = np.random.default_rng(seed)
    parameters = rng.normal(size=(count, 2))
    return parameters, rng.normal(parameters @ MATRIX, NOISE)


@pytest.fixture(scope="module")
def linear_model():
    parameters, simulations = simulate_pairs(10_000, seed=0)
    return backdrift.train(
        parameters, condition=simulations, steps=700, batch_size=256, network_size=SMALL_NETWORK
    )


@pytest.mark.parametrize("observation", [[0.0, 0.0], [1.5, -0.3]])
def test_samples_match_the_linear_gaussian_posterior(linear_model, observation):
    observation = np.array(observation)
    draws = linear_model.sample(2000, condition=observation[None], seed=0)
    mean = observation @ MATRIX.T @ COVARIANCE / NOISE**2
    whitened = np.linalg.solve(np.linalg.cholesky(COVARIANCE), (draws - mean).T)
    np.testing.assert_allclose(whitened.mean(1), 0, atol=0.2)
    np.testing.assert_allclose(np.cov(whitened), np.eye(2), atol=0.2)


def test_bound_is_near_the_posterior_entropy(linear_model):
    parameters, simulations = simulate_pairs(4000, seed=1)
    entropy = np.log2(np.linalg.det(2 * np.pi * np.e * COVARIANCE)) / 4
    score = linear_model.score(parameters, condition=simulations)
    assert score.bits_per_dim == pytest.approx(entropy, abs=0.1)


def test_edges_are_found_and_survive_saving(tmp_path):
    rng = np.random.default_rng(0)
    columns = [rng.uniform(2, 5, 3000), rng.exponential(size=3000), rng.normal(size=3000)]
    parameters = np.stack(columns, axis=1)
    model = backdrift.train(parameters, tmp_path / "run", condition=parameters[:, :2], steps=1)
    edges = find_edges(model.codec) * model.codec.scale + model.codec.mean
    np.testing.assert_allclose(edges, [[2, 0, -np.inf], [5, np.inf, np.inf]], atol=0.01)
    options = {"n": 500, "condition": np.ones((1, 2)), "seed": 0}
    draws = model.sample(**options)
    np.testing.assert_array_equal(backdrift.load(tmp_path / "run").sample(**options), draws)
    assert backdrift.load(tmp_path / "run").process.solver_steps == 40
