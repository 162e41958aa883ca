from itertools import pairwise

import pytest
import torch
from diffusers import DDIMScheduler, DDPMScheduler
from mixture import Mixture

from backdrift.conditioning import Condition
from backdrift.gaussian import GaussianDiffusion, Levels, Schedule, edit, invert, slerp
from backdrift.gaussian.predictions import TARGETS
from backdrift.gaussian.samplers import SAMPLERS
from backdrift.runtime.errors import InputError
from backdrift.runtime.randomness import RandomStream
from backdrift.sampler_config import SamplerConfig

MIXTURE = Mixture()
PROCESS = GaussianDiffusion(Schedule.geometric(highest=100))
IDEAL = MIXTURE.network()
STEPS = {
    "multistep": 20,
    "ddim": 80,
    "ancestral": 250,
    "langevin": 1000,
    "predictor-corrector": 250,
}


def draw_noise(*shape):
    return RandomStream("start").normal(torch.empty(shape, dtype=torch.float64))


@pytest.mark.parametrize("predict", TARGETS)
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_sampler_and_target_recovers_the_mixture(sampler, predict):
    schedule = Schedule.linear()
    samples = GaussianDiffusion(schedule, predict).sample(
        MIXTURE.network(predict, schedule),
        (4000, 2),
        sampler=sampler,
        steps=STEPS[sampler],
        spacing="karras",
        seed=0,
    )
    MIXTURE.assert_recovered(samples)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_each_step_is_one_network_call(sampler):
    calls = []

    def network(x, time, condition):
        calls.append(time)
        return x

    assert (
        len(list(PROCESS.trajectory(network, (1, 2), sampler=sampler, steps=7))) == len(calls) == 7
    )


def sinusoidal_network(x, timestep, condition):
    return torch.sin(2 * x + timestep[:, None] / 300)


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize(
    ("predict", "name"), [("eps", "epsilon"), ("v", "v_prediction"), ("x0", "sample")]
)
@pytest.mark.parametrize(
    ("variance", "eta"), [("small", None), ("large", None), ("small", 0.0), ("small", 0.6)]
)
def test_steps_agree_with_diffusers(variance, eta, predict, name, clip, monkeypatch):
    settings = {"prediction_type": name, "clip_sample": clip}
    if eta is None:
        peer = DDPMScheduler(variance_type=f"fixed_{variance}", **settings)
        options = {}
    else:
        peer = DDIMScheduler(**settings)
        options = {"eta": eta, "use_clipped_model_output": True}
    peer.alphas_cumprod = torch.cumprod(1 - peer.betas.double(), 0)
    peer.set_timesteps(20)
    peer_rng = RandomStream(0)
    monkeypatch.setattr(
        f"{type(peer).__module__}.randn_tensor", lambda *_, **__: peer_rng.normal(draw_noise(4, 8))
    )
    process = GaussianDiffusion(
        Schedule.linear(),
        predict,
        variance=variance,
        clock="timestep",
        levels=Levels.of_bits(),
        clip=clip,
    )
    x = draw_noise(4, 8)
    ours = process.trajectory(
        sinusoidal_network, x.shape, noise=x, timesteps=peer.timesteps, seed=0, eta=eta,
        sampler="ancestral" if eta is None else "ddim",
    )  # fmt: skip
    for timestep, state in zip(peer.timesteps, ours, strict=True):
        expected = peer.step(
            sinusoidal_network(x, timestep.expand(4).float(), None), timestep, x, **options
        )
        torch.testing.assert_close(state, expected.prev_sample, atol=1e-5, rtol=1e-5)
        x = state


def test_multistep_converges_to_the_closed_form_flow_faster_than_ddim():
    def network(x, time, condition):  # v for N(0, 0.09) data
        signal = time.double().sigmoid()[:, None]
        return (signal * (1 - signal)).sqrt() * 0.91 * x / (1 - 0.91 * signal)

    start = draw_noise(5, 1)

    def compute_error(sampler, steps):
        options = {"sampler": sampler, "steps": steps, "spacing": "karras", "noise": start}
        return (PROCESS.sample(network, (5, 1), **options) - 0.3 * start).abs().max()

    assert compute_error("multistep", 20) < compute_error("ddim", 20) / 2
    assert (
        compute_error("multistep", 80) < compute_error("multistep", 40) / 6
    )  # third order gives 8


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize(
    "schedule", [Schedule.cosine(), Schedule.linear().with_zero_terminal_snr()]
)
def test_few_steps_on_extreme_schedules_stay_finite(schedule, sampler):
    for steps in (1, 2, 4, 10):
        options = {"sampler": sampler, "steps": steps, "seed": 0}
        assert GaussianDiffusion(schedule).sample(IDEAL, (8, 2), **options).isfinite().all()


def test_zero_terminal_snr_needs_v_and_recovers_the_mixture():
    schedule = Schedule.linear().with_zero_terminal_snr()
    with pytest.raises(InputError, match="zero terminal SNR"):
        GaussianDiffusion(schedule, "eps")
    MIXTURE.assert_recovered(GaussianDiffusion(schedule).sample(IDEAL, (4000, 2), steps=30, seed=0))


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_guidance_kinds_agree_on_a_known_mixture(sampler):
    options = {"sampler": sampler, "steps": 12, "seed": 0, "noise": draw_noise(30, 2)}
    labels = torch.arange(30) % 3
    actual = {}
    for scale in (0, 1, 3):
        guided = {"condition": labels, "guidance": scale, **options}
        actual[scale] = PROCESS.sample(IDEAL, (30, 2), **guided)
        by_classifier = PROCESS.sample(IDEAL, (30, 2), classifier=MIXTURE.classifier, **guided)
        torch.testing.assert_close(actual[scale], by_classifier, atol=1e-4, rtol=0)
    torch.testing.assert_close(actual[0], PROCESS.sample(IDEAL, (30, 2), **options))
    assert not torch.allclose(actual[1], actual[0]) and not torch.allclose(actual[1], actual[3])


def test_guidance_reaches_every_channel_in_one_call():
    def network(x, time, labels):
        assert len(x) == 2
        return (labels >= 0).float().view(-1, 1, 1, 1).expand_as(x)

    process = GaussianDiffusion(Schedule.linear(), "x0")
    sample = process.sample(network, (1, 4, 2, 2), steps=1, condition=torch.tensor([0]), guidance=3)
    torch.testing.assert_close(sample, torch.full((1, 4, 2, 2), 3.0))


def compute_conditional(first):
    """Return a grid of second coordinates and their true probabilities given the first."""
    grid = torch.linspace(-3, 3, 1201, dtype=torch.float64)
    return grid, MIXTURE.log_density(torch.stack([grid * 0 + first, grid], 1)).softmax(0)


@pytest.mark.parametrize(
    ("first", "options"),
    [
        (0.5, {}),
        (0.9, {}),
        (-1.2, {}),
        (-1.2, {"sampler": "multistep", "steps": 40, "resamples": 20}),
    ],
)
def test_fill_recovers_the_true_conditional(first, options):
    known = torch.tensor([first, torch.nan]).expand(400, 2)
    filled = PROCESS.sample(IDEAL, (400, 2), known=known, gaps=known.isnan(), seed=0, **options)
    assert torch.equal(filled[:, 0], known[:, 0])
    grid, truth = compute_conditional(first)
    actual = (filled[:, 1, None] <= grid).double().mean(0)
    assert (actual - truth.cumsum(0)).abs().max() < 1.63 / 400**0.5  # Kolmogorov's test at 1%


@pytest.mark.parametrize(
    ("sampler", "steps", "tolerance"), [("multistep", 60, 0.01), ("ddim", 500, 0.05)]
)
def test_inversion_returns_the_noise_that_gives_the_data(sampler, steps, tolerance):
    data = MIXTURE.draw(20)
    options = {"sampler": sampler, "steps": steps}
    start = invert(PROCESS, IDEAL, data, **options)
    again = PROCESS.sample(IDEAL, data.shape, noise=start, **options)
    torch.testing.assert_close(again, data, atol=tolerance, rtol=0)


def test_edit_distance_grows_with_strength_and_keeps_the_distribution():
    data = MIXTURE.draw(4000)
    edits = [
        edit(PROCESS, PROCESS.denoiser(IDEAL), data, strength, seed=0) for strength in (0, 0.3, 0.7)
    ]
    distances = [(result - data).norm() for result in edits]
    assert 0 == distances[0] < distances[1] < distances[2]
    MIXTURE.assert_recovered(edits[2])


def test_slerp_follows_the_circle():
    path = slerp(torch.tensor([2.0, 0]), torch.tensor([0, 2.0]), torch.tensor([0, 1 / 3, 1]))
    torch.testing.assert_close(path, torch.tensor([[2, 0], [3**0.5, 1], [0, 2]]))


FILL = {"known": torch.tensor([0.5, 0.0]), "gaps": torch.tensor([False, True])}


@pytest.mark.parametrize(
    ("options", "is_filling", "expected"),
    [
        ({}, False, "multistep sampler, 20 steps"),
        ({}, True, "particles sampler, 200 steps"),
        ({"sampler": "ddim", "eta": 1, "resamples": 2}, True, "ddim sampler, 50 steps"),
        ({"timesteps": [9, 0]}, False, "multistep sampler, 2 steps"),
        ({"sampler": sinusoidal_network}, False, "sinusoidal_network sampler, 50 steps"),
    ],
)
def test_plan_describes_the_resolved_sampler(options, is_filling, expected):
    plan = PROCESS.plan_sampling(SamplerConfig(**options), (2,), is_filling=is_filling)
    assert plan.description == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eta": 0.5}, "`eta=0.5` does not apply"),
        ({"temperature": 0.5}, "`temperature=0.5` does not apply"),
        ({"resamples": 2}, "`resamples=2` does not apply"),
        ({"resamples": 2, **FILL}, "`resamples=2` does not apply"),
        ({"sampler": "ddim", "particles": 3, **FILL}, "`particles=3` does not apply"),
        ({"sampler": "ddim", "resamples": 0, **FILL}, "`resamples=0` must"),
        ({"particles": 0, **FILL}, "`particles=0` must"),
        ({"sampler": "ddim", "eta": 2}, "`eta=2` must"),
        ({"sampler": "particles"}, "Unknown sampler"),
        ({"timesteps": [9, 0], "steps": 5}, "`steps=5`"),
        ({"guidance": torch.nan}, "finite"),
        ({"guidance": 2}, "needs a label"),
        ({"known": FILL["known"]}, "`gaps`"),
    ],
)
def test_invalid_option_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        PROCESS.sample(IDEAL, (4, 2), **options)


def test_custom_sampler_gets_host_times_guidance_and_filling():
    def step_deterministically(process, denoiser, x, times, rng):
        assert times.is_cpu and times.dtype == torch.float64
        for t, s in pairwise(times):
            estimate = denoiser(x, t.expand(len(x)))
            x = s.sigmoid().sqrt() * estimate.x0 + (-s).sigmoid().sqrt() * estimate.eps
            yield x

    options = {"condition": torch.arange(3), "guidance": 2, "steps": 7, "seed": 0, **FILL}
    actual = PROCESS.sample(IDEAL, (3, 2), sampler=step_deterministically, **options)
    torch.testing.assert_close(actual, PROCESS.sample(IDEAL, (3, 2), sampler="ddim", **options))


@pytest.mark.parametrize("fill", [{}, FILL])
def test_guidance_by_a_condition_equals_guidance_by_labels(fill):
    def network(x, time, condition):
        return IDEAL(x, time, condition.to_network_input())

    labels = torch.arange(3)
    options = {"guidance": 2, "steps": 7, "seed": 0, **fill}
    actual = PROCESS.sample(
        network, (3, 2), condition=Condition.from_tensors(label=labels), **options
    )
    assert torch.equal(actual, PROCESS.sample(IDEAL, (3, 2), condition=labels, **options))
