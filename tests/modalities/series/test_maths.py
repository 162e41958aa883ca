"""The linear estimate, the residual map, the symbols and the solver, against closed forms."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from series_data import make_series, simulate_noise, train_series

from backdrift import GaussianDiffusion, Schedule
from backdrift.modalities.series.datasets import Anchors
from backdrift.modalities.series.linear import LinearModel, ScalePrior
from backdrift.modalities.series.residuals import ResidualMap
from backdrift.modalities.series.solver import VelocitySolver
from backdrift.modalities.series.tasks.backtest import compute_crps
from backdrift.networks.series import NO_SYMBOL, SeriesInputs, SeriesNetwork, SymbolDecoder

LENGTH = 16


@given(persistence=st.floats(-0.9, 0.95), seed=st.integers(0, 999))
def test_linear_estimate_is_the_posterior_of_a_markov_process(persistence, seed):
    rng = np.random.default_rng(seed)
    is_known = np.r_[True, rng.random(LENGTH - 2) < 0.4, False]
    x = np.where(is_known, rng.normal(size=LENGTH), np.nan)
    x -= np.nanmean(x)
    one = torch.ones(1)
    model = LinearModel(
        ScalePrior(one.double(), one.double(), 0 * one.double()),
        *(torch.zeros(1, 1), torch.tensor([[0, persistence]]), one, one, 0 * one, LENGTH),
    )
    anchors = Anchors(*np.full((3, 1, 1), np.nan))
    estimate = model.estimate(torch.tensor(x)[None, :, None], torch.zeros(1, LENGTH, 1), anchors)

    steps = np.arange(LENGTH)
    kernel = persistence ** abs(steps[:, None] - steps) / (1 - persistence**2)
    weights = kernel[:, is_known] @ np.linalg.inv(kernel[is_known][:, is_known])
    covariance = kernel - weights @ kernel[is_known]
    stds = np.sqrt(covariance.diagonal()[~is_known])
    np.testing.assert_allclose(estimate.mean.flatten(), weights @ x[is_known], atol=1e-4)
    np.testing.assert_allclose(estimate.path_std.flatten()[~is_known], stds, atol=1e-3)
    for step in np.flatnonzero(~is_known[1:] & ~is_known[:-1]):
        block = covariance[step : step + 2, step : step + 2]
        expected = block[0, 1] / math.sqrt(block[0, 0] * block[1, 1])
        assert float(estimate.correlation[0, step + 1]) == pytest.approx(expected, abs=1e-3)


@given(seed=st.integers(0, 999))
def test_residual_map_inverts_and_gives_its_jacobian(seed):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(8, 1, 5, 2, generator=generator, dtype=torch.float64)
    is_target = values[0] > -1
    residual_map = ResidualMap.create(
        values[1:6].movedim(0, 3) / 2, values[6].tanh() / 2, is_target
    )
    residuals = 2 * values[7]
    latents, log_jacobian = residual_map.encode(residuals)
    torch.testing.assert_close(residual_map.decode(latents)[is_target], residuals[is_target])
    jacobian = torch.autograd.functional.jacobian(
        lambda x: residual_map.encode(x)[0][is_target], residuals
    )
    torch.testing.assert_close(-jacobian[:, is_target].slogdet().logabsdet, log_jacobian.sum())


@torch.no_grad()
def test_symbols_are_drawn_with_their_probabilities():
    torch.manual_seed(0)
    decoder = SymbolDecoder((2, 3), 8)
    for parameter in decoder.parameters():
        parameter.normal_(std=0.4)
    context = torch.randn(1, 3, 8)
    outcomes = torch.tensor(
        list(itertools.product(*[range(2), range(3), [NO_SYMBOL], range(3), range(2), [NO_SYMBOL]]))
    )
    outcomes = outcomes.view(-1, 3, 2)
    probabilities = (-decoder(context.expand(len(outcomes), -1, -1), outcomes)[0].sum(1)).exp()
    assert float(probabilities.sum()) == pytest.approx(1)
    count = 20_000
    is_target = (outcomes[:1] != NO_SYMBOL).expand(count, -1, -1)
    draws, given = decoder.draw(context.expand(count, -1, -1), is_target, torch.rand(count, 3, 2))
    torch.testing.assert_close(given[:1], decoder(context, draws[:1])[1])
    frequencies = (draws[:, None] == outcomes).all((2, 3)).float().mean(0)
    torch.testing.assert_close(frequencies, probabilities, atol=0.01, rtol=0)


@given(start=st.integers(0, 29))
def test_context_of_later_steps_needs_only_their_reach(start):
    torch.manual_seed(0)
    network = SeriesNetwork(3, 1, 1, (), (), width=8, depth=3)
    for parameter in network.parameters():
        parameter.data.normal_(std=0.3)
    inputs = SeriesInputs(*torch.randn(5, 2, 30, 3))
    torch.testing.assert_close(network.encode(inputs, start), network.encode(inputs)[:, start:])


@pytest.mark.parametrize(("std", "tolerance"), [(1.0, 1e-3), (0.6, 0.04), (1.5, 0.04)])
def test_solver_scales_noise_to_a_normal_distribution(std, tolerance):
    def predict_velocity(x, time, condition):
        signal = time.sigmoid()[:, None]
        return (signal * (1 - signal)).sqrt() * (1 - std**2) / (signal * std**2 + 1 - signal) * x

    process = GaussianDiffusion(Schedule.cosine())
    result = process.sample(
        predict_velocity, (1, 1), noise=torch.ones(1, 1), sampler=VelocitySolver()
    )
    assert float(result) == pytest.approx(std, rel=tolerance)


def compute_normal_crps(z):
    return z * (2 * norm.cdf(z) - 1) + 2 * norm.pdf(z) - 1 / math.sqrt(math.pi)


def test_crps_of_normal_draws_matches_its_closed_form():
    draws = np.random.default_rng(0).normal(size=(40_000, 3))
    expected = compute_normal_crps(0.7)
    assert compute_crps(draws, np.full(len(draws), 0.7)).mean() == pytest.approx(expected, abs=0.01)


def test_bound_is_just_above_the_entropy_of_autoregressive_noise():
    frame = make_series(2000).assign(load=7 * simulate_noise(2000))
    innovations = (frame.load - 0.7 * frame.load.shift())[1500:]
    expected = -norm(scale=7).logpdf(innovations).mean() / math.log(2)
    score = train_series(frame[:1500], steps=40).score(frame[1400:])
    assert score.is_density
    assert -0.02 < score.per_example[100:].mean() - expected < 0.08


def test_bound_on_each_next_count_lies_just_below_its_frequency():
    frame = make_series(300).assign(load=np.random.default_rng(0).poisson(2, 300))
    model = train_series(frame, steps=60, window=10)
    draws = model.forecast(frame[:19], 1, 4000, seed=0).load
    probabilities = []
    for count in range(9):
        history = frame[:20].assign(load=[*frame.load[:19], count])
        bits = [model.score(history, seed=seed).per_example[-1] for seed in range(4)]
        probabilities.append(2 ** -np.mean(bits))
    assert sum(probabilities) > 0.8
    assert (probabilities < np.bincount(draws, minlength=9)[:9] / 4000 + 0.03).all()


def test_forecast_of_trend_season_and_noise_is_near_the_best():
    steps = np.arange(1500)
    mean = 0.05 * steps + 4 * np.sin(2 * np.pi * steps / 24)
    noise = simulate_noise(1500)
    frame = make_series(1500, "h").assign(load=mean + noise)
    model = train_series(frame[:1000])
    origins = np.arange(1000, 1476, 13)
    draws = np.stack(
        [
            model.forecast(frame[origin - 96 : origin], 24, 100, seed=origin)
            .load.to_numpy()
            .reshape(100, 24)
            for origin in origins.tolist()
        ]
    )
    steps = origins[:, None] + np.arange(24)
    decay = 0.7 ** np.arange(1, 25)
    stds = np.sqrt((1 - decay**2) / (1 - 0.7**2))
    scores = (noise[steps] - decay * noise[origins - 1, None]) / stds
    best = (stds * compute_normal_crps(scores)).mean()
    assert compute_crps(draws, (mean + noise)[steps]).mean() == pytest.approx(best, rel=0.1)
    deviations = draws - draws.mean(1, keepdims=True)
    correlation = np.corrcoef(deviations[..., 10].ravel(), deviations[..., 11].ravel())[0, 1]
    assert correlation == pytest.approx(0.7, abs=0.1)
