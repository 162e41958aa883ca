import math

import pytest
import torch
from mixture import Mixture
from scipy import stats

from backdrift.gaussian import (
    GaussianDiffusion,
    Levels,
    Schedule,
    consistency_bound,
    ode_log_likelihood,
    with_analytic_variance,
)
from backdrift.gaussian.predictions import TARGETS
from backdrift.runtime.randomness import RandomStream

MIXTURE = Mixture()
IDEAL = MIXTURE.network()
SHORT = Schedule.geometric(60, 0.02, 30)


def predict_zero(x, time, condition):
    return torch.zeros_like(x)


def compute_z_score(values):
    return values.mean() / (values.std() / len(values) ** 0.5)


@pytest.mark.parametrize("variance", ["small", "large"])
def test_both_forms_of_the_bound_agree_and_exceed_the_true_nll(variance):
    process = GaussianDiffusion(SHORT, variance=variance)
    data = MIXTURE.draw(6000)
    usual = process.bound(IDEAL, data, exact=True, seed=0).total
    regrouped = consistency_bound(process, IDEAL, data, seed=1).total
    assert abs(compute_z_score(usual - regrouped)) < 3
    for bound in (usual, regrouped):
        assert compute_z_score(bound + MIXTURE.log_density(data)) > 3


def test_the_bound_is_tight_on_a_fine_grid():
    data = MIXTURE.draw(6000)
    bound = GaussianDiffusion(Schedule.geometric(2000, 0.01)).bound(IDEAL, data, seed=0)
    assert abs(compute_z_score(bound.total + MIXTURE.log_density(data))) < 3


def test_bound_estimate_is_unbiased_and_reports_its_variance():
    process = GaussianDiffusion(Schedule.linear(200), variance="large")
    data = MIXTURE.draw(1).expand(3000, 2)
    exact, estimate = (process.bound(IDEAL, data, exact=flag, seed=flag) for flag in (True, False))
    assert (exact.calls, estimate.calls) == (201, 32)
    assert abs(compute_z_score(exact.total - estimate.total)) < 3
    for bound in (exact, estimate):
        assert bound.variance.mean() == pytest.approx(bound.total.var().item(), rel=0.25)


def test_the_large_variance_costs_half_a_bit_on_one_point_data():
    process = GaussianDiffusion(Schedule.linear(), "x0", variance="large")
    bound = process.bound(predict_zero, torch.zeros(1, 4), exact=True)
    assert bound.diffusion / 4 / math.log(2) == pytest.approx(0.49, abs=0.005)
    small = GaussianDiffusion(Schedule.linear(), "x0")
    assert small.bound(predict_zero, torch.zeros(1, 4)).diffusion == 0


def test_a_step_term_is_the_elbo_weight_times_the_noise_error():
    process = GaussianDiffusion(Schedule.linear(), "eps")
    step = 300
    betas = torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64)[:step]
    weight = betas[-1] / (2 * (1 - betas[-1]) * (1 - (1 - betas[:-1]).prod()))
    data = MIXTURE.draw(5)
    term = process.estimate_term(
        process.denoiser(predict_zero), data, torch.full((5,), step), RandomStream(0)
    )
    torch.testing.assert_close(term, weight * RandomStream(0).normal(data).square().sum(1))


@pytest.mark.parametrize("bits", [1, 8, 16])
def test_the_decoder_sums_to_one_at_any_depth(bits):
    values = torch.linspace(-1, 1, 2**bits, dtype=torch.float64)
    log_prob = Levels.of_bits(bits).log_prob(values, torch.tensor(0.9), torch.tensor(0.1))
    assert log_prob.exp().sum() == pytest.approx(1)


def test_the_decoder_is_accurate_in_both_tails():
    values = torch.tensor([-0.6, 0.6], dtype=torch.float64)
    log_prob = Levels.of_bits().log_prob(values, torch.tensor(0.0), torch.tensor(0.01).double())
    assert log_prob.tolist() == pytest.approx([stats.norm.logsf((0.6 - 1 / 255) / 0.01)] * 2)


def test_analytic_variance_is_large_for_normal_data_and_tightens_the_bound():
    process = GaussianDiffusion(SHORT)
    normal = RandomStream(0).normal(torch.empty(20000, 2))
    fitted = with_analytic_variance(process, predict_zero, normal, seed=1)
    s = SHORT.times[[20]]
    t = SHORT.times[[30]]
    step = fitted.reverse(fitted.denoiser(predict_zero)(normal[:1], t), normal[:1], s, t)
    assert step.variance.mean() == pytest.approx(float(1 - t.sigmoid() / s.sigmoid()), rel=0.03)

    data = MIXTURE.draw(4000)
    fitted = with_analytic_variance(process, IDEAL, data, seed=1)
    best, *others = (
        each.bound(IDEAL, data, exact=True, seed=0).total.mean()
        for each in (fitted, process, GaussianDiffusion(SHORT, variance="large"))
    )
    assert best < min(others)


def test_the_hybrid_loss_learns_the_large_variance_for_normal_data():
    process = GaussianDiffusion(SHORT, variance="learned")
    data = RandomStream(0).normal(torch.empty(4000, 2))
    output = torch.zeros(4, requires_grad=True)
    optimizer = torch.optim.Adam([output], 0.05)
    for step in range(100):
        optimizer.zero_grad()
        process.loss(lambda x, *_: output.expand(len(x), 4), data, seed=step).backward()
        optimizer.step()
    assert output.tolist() == pytest.approx([0, 0, 1, 1], abs=0.25)


def test_training_on_the_bound_averages_to_the_bound():
    process = GaussianDiffusion(SHORT, weighting="elbo")
    data = MIXTURE.draw(40000)
    bound = process.bound(IDEAL, data[:8000], exact=True, seed=0).total.mean() / 2
    assert process.loss(IDEAL, data, seed=1) == pytest.approx(bound.item(), abs=0.08)


def test_the_edge_weight_adds_the_closed_form_for_white_errors():
    data = RandomStream(0).normal(torch.empty(4000, 2, 4, 5))
    process = GaussianDiffusion(Schedule.linear(), edge_weight=1.5)
    # The velocity of white data is white, so each of 3·5 + 4·4 differences has variance 2.
    assert process.loss(predict_zero, data, seed=1) == pytest.approx(
        1 + 1.5 * 2 * 31 / 20, rel=0.02
    )


def test_simple_and_min_snr_losses_match_their_closed_forms():
    data = RandomStream(0).normal(torch.empty(20000, 4))
    signal = Schedule.linear().times[1:].sigmoid()

    def best_eps(x, time, condition):
        return torch.sigmoid(-time).sqrt()[:, None] * x

    simple = GaussianDiffusion(Schedule.linear(), "eps").loss(best_eps, data, seed=1)
    assert simple == pytest.approx(signal.mean().item(), rel=0.02)
    capped = GaussianDiffusion(Schedule.linear(), weighting="min-snr").loss(
        predict_zero, data, seed=1
    )
    expected = (signal / (1 - signal)).clamp(max=5) * (1 - signal)
    assert capped == pytest.approx(expected.mean().item(), rel=0.02)


@pytest.mark.parametrize("weighting", ["simple", "min-snr", "elbo"])
def test_a_batch_at_zero_snr_has_a_finite_loss_and_gradient(weighting):
    process = GaussianDiffusion(
        Schedule.linear().with_zero_terminal_snr(),
        weighting=weighting,
        step_weights=(torch.arange(1000) == 999).double(),
    )
    scale = torch.ones((), requires_grad=True)
    loss = process.loss(lambda x, *_: scale * x, torch.ones(4, 3), seed=0)
    loss.backward()
    assert loss.isfinite() and scale.grad.isfinite()


@pytest.mark.parametrize("predict", TARGETS)
def test_the_ideal_network_of_each_target_has_the_least_loss(predict):
    process = GaussianDiffusion(SHORT, predict)
    data = MIXTURE.draw(4000)
    ideal = MIXTURE.network(predict, SHORT)
    losses = [
        process.loss(lambda *args, k=k: k * ideal(*args), data, seed=0) for k in (1, 0.8, 1.2)
    ]
    assert losses[0] == min(losses)


def test_ode_likelihood_matches_the_true_density():
    process = GaussianDiffusion(Schedule.geometric(lowest=1e-3, highest=1e4))
    data = MIXTURE.draw(16)
    actual = ode_log_likelihood(process, IDEAL, data, tolerance=1e-6)
    torch.testing.assert_close(actual, MIXTURE.log_density(data), atol=2e-3, rtol=0)
    probed = ode_log_likelihood(process, IDEAL, data[:1].expand(200, 2), probes=1, seed=0)
    assert abs(compute_z_score(probed - actual[0])) < 3
