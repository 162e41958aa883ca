import math

import pytest
import torch
from diffusers import DDPMScheduler
from hypothesis import given
from hypothesis import strategies as st

from backdrift.gaussian import CLEAN, Estimate, GaussianDiffusion, Schedule
from backdrift.gaussian.predictions import TARGETS
from backdrift.gaussian.schedules import SPACINGS, angle, compute_posterior_coefficients
from backdrift.runtime.errors import InputError
from backdrift.runtime.randomness import RandomStream

SCHEDULES = [Schedule.linear(), Schedule.cosine(), Schedule.sigmoid(), Schedule.geometric()]
BETAS = st.lists(st.floats(1e-4, 0.9), min_size=3, max_size=12)


@pytest.mark.parametrize(
    ("schedule", "settings"),
    [
        (Schedule.linear(), {}),
        (Schedule.cosine(), {"beta_schedule": "squaredcos_cap_v2"}),
        (Schedule.linear().with_zero_terminal_snr(), {"rescale_betas_zero_snr": True}),
    ],
)
def test_signal_levels_match_diffusers(schedule, settings):
    expected = DDPMScheduler(**settings).alphas_cumprod.double()
    torch.testing.assert_close(schedule.times[1:].sigmoid(), expected, atol=2e-6, rtol=0)


def test_sigmoid_schedule_is_half_signal_half_way():
    assert Schedule.sigmoid().times[500].sigmoid() == pytest.approx(0.5)


@given(BETAS, st.data())
def test_posterior_is_bayes_rule_on_the_forward_steps(betas, data):
    t = data.draw(st.integers(2, len(betas)))
    s = data.draw(st.integers(1, t - 1))
    signal_s = math.prod(1 - beta for beta in betas[:s])
    kept = math.prod(1 - beta for beta in betas[s:t])
    precision = 1 / (1 - signal_s) + kept / (1 - kept)
    expected = [signal_s**0.5 / (1 - signal_s), kept**0.5 / (1 - kept), 1]
    times = Schedule.from_betas(betas).times
    actual = torch.stack(compute_posterior_coefficients(times[s], times[t])) * precision
    assert actual.tolist() == pytest.approx(expected, rel=1e-8)


@given(BETAS)
def test_forward_steps_compose_to_the_marginal(betas):
    process = GaussianDiffusion(Schedule.from_betas(betas))
    x0 = mean = torch.ones(1, 1, dtype=torch.float64)
    variance = 0
    for beta, s, t in zip(betas, process.times, process.times[1:], strict=False):
        step = process.transition(mean, s, t)
        assert step.variance.item() == pytest.approx(beta)
        mean = step.mean
        variance = (1 - beta) * variance + beta
    marginal = process.transition(x0, process.times[0], t)
    assert marginal.mean.item() == pytest.approx(mean.item(), abs=1e-9)
    assert marginal.variance.item() == pytest.approx(variance)


@given(st.sampled_from(TARGETS), st.sampled_from(SCHEDULES), st.integers(1, 1000))
def test_every_target_recovers_x0_and_eps(target, schedule, step):
    x0, eps = RandomStream(step).normal(torch.empty(2, 1, 5, dtype=torch.float64))
    t = schedule.times[[step]]
    truth = Estimate(x0, eps, t)
    actual = Estimate.from_target(
        target, truth.as_target(target, schedule), truth.compute_state(t), t, schedule
    )
    torch.testing.assert_close((actual.x0, actual.eps), (x0, eps), atol=1e-6, rtol=0)


def test_moving_in_time_rotates_the_state_and_its_velocity():
    schedule = Schedule.cosine()
    s = schedule.times[[200]]
    t = schedule.times[[700]]
    truth = Estimate(*RandomStream(0).normal(torch.empty(2, 1, 5, dtype=torch.float64)), t)
    rotation = angle(t) - angle(s)
    rotated = rotation.cos() * truth.compute_state(t) - rotation.sin() * truth.as_target(
        "v", schedule
    )
    torch.testing.assert_close(truth.compute_state(s), rotated)


@given(st.sampled_from(SCHEDULES), st.sampled_from(SPACINGS), st.integers(1, 1000))
def test_sampling_times_are_strictly_monotonic_from_the_last_step(schedule, spacing, count):
    times = schedule.choose_sampling_times(count, spacing)
    assert len(times) == count + 1 and times[-1] == CLEAN and (times.diff() > 0).all()
    assert spacing == "leading" or times[0] == schedule.times[-1]


@pytest.mark.parametrize(
    ("count", "spacing", "second"), [(13, "trailing", 922), (10, "linspace", 888)]
)
def test_spacing_selects_the_expected_second_timestep(count, spacing, second):
    schedule = Schedule.linear()
    assert schedule.choose_sampling_times(count, spacing)[1] == schedule.times[second + 1]


def test_short_linear_schedules_reach_noise_or_are_refused():
    assert Schedule.linear(50).times[-1].sigmoid() < 1e-4
    for steps in (10, 20):
        with pytest.raises(InputError, match="cosine"):
            Schedule.linear(steps)


@pytest.mark.parametrize("betas", [[0.1, 1.5], [0.0, 0.5], [1.0, 0.5], [0.1, math.nan], [0.5]])
def test_impossible_betas_are_refused(betas):
    with pytest.raises(InputError):
        Schedule.from_betas(betas)


def test_bfloat16_data_keeps_the_smallest_noise():
    process = GaussianDiffusion(Schedule.linear())
    noisy = process.corrupt(torch.zeros(1, 9999).bfloat16(), process.times[[1]], RandomStream(0))
    assert noisy.std() == pytest.approx(0.01, rel=0.03)
