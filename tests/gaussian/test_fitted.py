from functools import partial

import numpy as np
import pytest
import scipy.fft
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import SMALL_UNET, make_shaded_images, make_vectors

import backdrift
from backdrift import GaussianDiffusion, Schedule
from backdrift.gaussian import Estimate
from backdrift.gaussian.bands import Bands
from backdrift.gaussian.coefficients import expand_coefficient
from backdrift.gaussian.fitted import ReferenceSolution, _choose_solver_times, fit_weights
from backdrift.gaussian.schedules import scales
from backdrift.network_protocol import Bfloat16Network
from backdrift.process import run_to_end
from backdrift.training.budget import Budget


@given(st.lists(st.integers(1, 9), min_size=1, max_size=3))
def test_dct_matches_scipy_and_inverts(shape):
    x = torch.randn(2, *shape)
    bands = Bands(shape, torch.device("cpu"))
    expected = scipy.fft.dctn(x.numpy(), axes=range(1, x.ndim), norm="ortho")
    np.testing.assert_allclose(bands.apply_dct(x), expected, atol=1e-5)
    np.testing.assert_allclose(bands.invert_dct(bands.apply_dct(x)), x, atol=1e-5)


@pytest.mark.parametrize(
    "schedule",
    [Schedule.geometric(), Schedule.cosine(), Schedule.linear(25).with_zero_terminal_snr()],
)
def test_reference_solution_spans_the_schedule(schedule):
    def denoise_standard_normal(xt, t):
        a, b = (expand_coefficient(scale, xt) for scale in scales(t))
        return Estimate(a * xt, b * xt, t)

    noise = torch.randn(4, 3, generator=torch.manual_seed(0))
    paths = ReferenceSolution.solve(GaussianDiffusion(schedule), denoise_standard_normal, noise, 36)
    assert paths.times[0] == schedule.times[-1] and (paths.times.diff() > 0).all()
    assert paths.times[1] > schedule.times[schedule.times.isfinite()].min()
    # That flow stands still, until the last step denoises it.
    torch.testing.assert_close(
        paths.states[-1], noise * scales(schedule.times[1])[0].float(), atol=0, rtol=0.01
    )


@given(st.integers(2, 20), st.floats(0, 1e4), st.floats(0, 1e4))
def test_solver_times_increase_within_the_reference_times(steps, first, last):
    span = Schedule.linear().choose_sampling_times(48, "karras")
    times = _choose_solver_times(span, steps, first, last)
    assert len(times) == steps and (times.diff() > 0).all()
    assert span[0] < times[0] and times[-1] < span[-1]


@given(st.floats(-9, 9))
def test_state_interpolation_is_exact_for_a_point_mass(time):
    x0, eps = torch.randn(2, 3, 4, generator=torch.manual_seed(0))

    def state(t):
        return t.sigmoid().sqrt() * x0 + (-t).sigmoid().sqrt() * eps

    times, t = (torch.tensor(each, dtype=torch.float64) for each in ([-9, -1, 0.5, 9], time))
    paths = ReferenceSolution(times, torch.stack([*map(state, times)]), x0)
    torch.testing.assert_close(paths.interpolate_state(t), state(t))


def test_two_calls_solve_a_linear_flow_that_differs_by_band():
    bands = Bands((1, 8, 8), torch.device("cpu"))
    process = GaussianDiffusion(Schedule.geometric())
    spread = 2.0 / (1 + bands.index)

    def exact(xt, t):
        a, b = (expand_coefficient(scale, xt) for scale in scales(t))
        x0 = bands.invert_dct(bands.apply_dct(xt) * a * spread**2 / (a**2 * spread**2 + b**2))
        return Estimate(x0, (xt - a * x0) / b, t)

    seen, unseen = torch.randn(2, 16, 1, 8, 8, generator=torch.manual_seed(0))
    paths = ReferenceSolution.solve(process, exact, seen, 100)
    solver, _ = fit_weights(exact, paths, paths.times[[40, 70]])
    expected = bands.invert_dct(spread * bands.apply_dct(unseen))
    torch.testing.assert_close(
        run_to_end(solver(process, exact, unseen, None, None)), expected, atol=0.01, rtol=0
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    images, labels = make_shaded_images()
    backdrift.train(images, directory, labels=labels, steps=100, network_size=SMALL_UNET)
    backdrift.load(directory).calibrate(4)
    return directory


def test_calibrated_solver_has_less_error_than_multistep(run):
    model = backdrift.load(run)
    reference, general, fitted = (
        model.sample(32, seed=5, steps=steps, sampler=sampler).astype(float)
        for steps, sampler in [(100, None), (4, "multistep"), (4, None)]
    )
    assert np.abs(fitted - reference).mean() < 0.5 * np.abs(general - reference).mean()


def test_solver_corrects_bfloat16_bias_only_in_bfloat16(run, tmp_path, monkeypatch):
    monkeypatch.setattr("backdrift.runtime.devices.has_native_bfloat16", lambda device: True)
    monkeypatch.setattr(
        Bfloat16Network, "__call__", lambda self, *inputs: self.network(*inputs) + 0.2
    )
    backdrift.load(run).save(tmp_path)
    model = backdrift.load(tmp_path)
    model.calibrate(10)

    def draw_samples(**options):
        return model.sample(32, seed=5, **options).astype(float)

    reference = draw_samples(steps=100, precision="float32")
    bias = abs((draw_samples(steps=100) - reference).mean())
    assert bias > 3
    for precision in ("bfloat16", "float32"):
        assert abs((draw_samples(steps=10, precision=precision) - reference).mean()) < bias / 4


def test_calibration_requires_matching_weights_steps_and_guidance(run):
    model = backdrift.load(run)
    assert "calibrated" in model.describe_sampler(steps=4)
    for options in {"steps": 5}, {"steps": 4, "guidance": 2}, {"steps": 4, "spacing": "trailing"}:
        assert "multistep" in model.describe_sampler(**options)
    next(model.network.parameters()).data += 0.01
    assert "multistep" in model.describe_sampler(steps=4)


def test_only_long_runs_calibrate_automatically(tmp_path, monkeypatch):
    monkeypatch.setattr("backdrift.api.training.estimate_calibration_cost", lambda *_: 512)
    # 60 batches of 256 are 30 times 512.
    for steps, sampler in [(59, "multistep"), (60, "calibrated")]:
        model = backdrift.train(make_vectors(), tmp_path / sampler, steps=steps)
        assert sampler in model.describe_sampler()


@given(st.floats(1, 100), st.integers(1, 10_000), st.floats(0.001, 10))
def test_time_budget_reserves_time_for_calibration(job, step, step_seconds):
    budget = Budget(seconds=step_seconds * (step + job), reserved_steps=job)
    expected = 1 if step >= 30 * job else step / (step + job)
    assert budget.compute_progress(step, step_seconds * step) == pytest.approx(expected)


def test_bfloat16_changes_samples_only_slightly(run):
    model = backdrift.load(run)
    full, half = (
        model.sample(8, seed=0, precision=precision).astype(float)
        for precision in ("float32", "bfloat16")
    )
    assert 0 < np.abs(full - half).mean() < 1
    noise = torch.randn(8, *model.codec.encoded_shape)
    given = partial(model.sample, 8, label="dark", noise=noise)
    assert (given() == given(precision="float32")).all()
    with pytest.raises(backdrift.InputError, match="precision"):
        model.sample(1, precision="half")


def test_calibration_is_cached_without_a_run_directory(run, tmp_path, monkeypatch):
    monkeypatch.setenv("BACKDRIFT_CACHE", str(tmp_path))
    model = backdrift.load(run)
    model.directory = None
    assert "multistep" in model.describe_sampler(steps=2)
    model.calibrate(2)
    assert "calibrated" in model.describe_sampler(steps=2) and any(tmp_path.iterdir())
