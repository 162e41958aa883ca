"""The loss and the samplers neither read from the device nor copy to it, as `meta` shows."""

import pytest
import torch
from host_copies import HostCopyRecorder

from backdrift.gaussian import GaussianDiffusion, Levels, Schedule
from backdrift.gaussian.fitted import FittedSolver
from backdrift.gaussian.likelihood import with_standard_normal_variance
from backdrift.gaussian.samplers import SAMPLERS
from backdrift.runtime.randomness import RandomStream

SHAPE = (32, 2, 3, 4)
# So few steps that every batch includes the final one, whose term is the decoder's.
SCHEDULE = Schedule.geometric(8, 0.05, 20)
LEVELS = Levels(
    *torch.tensor([0.5, -1, 1], dtype=torch.float64).view(3, 1, 1, 1).repeat(1, 2, 1, 1)
)
SUPPORT = {
    "levels": LEVELS,
    "clip": True,
    "precondition": True,
    "support": torch.tensor([-1.0, 1.0], dtype=torch.float64).view(2, 1, 1, 1),
    "support_log_prior": torch.tensor([0.6, 0.39, 0.01]).double().log().view(3, 1, 1, 1),
}
PROCESSES = {
    "default": with_standard_normal_variance(
        GaussianDiffusion(SCHEDULE, step_weights=torch.arange(1.0, 9), edge_weight=2, **SUPPORT)
    ),
    "ddpm": GaussianDiffusion(
        Schedule.linear(),
        "eps",
        variance="large",
        levels=Levels.of_bits(),
        clip=True,
        clock="timestep",
        decoder_variance="posterior",
    ),
    "mean": GaussianDiffusion(SCHEDULE, "mean"),
    "elbo": GaussianDiffusion(SCHEDULE, weighting="elbo"),
    "elbo-support": with_standard_normal_variance(
        GaussianDiffusion(SCHEDULE, weighting="elbo", **SUPPORT)
    ),
    "learned": GaussianDiffusion(SCHEDULE, variance="learned", levels=Levels.of_bits()),
}


def make_network(name, weight):
    def network(x, time, condition):
        output = (weight * x + time.view(-1, 1, 1, 1) / 30).tanh()
        return torch.cat([output, -output], dim=1) if name == "learned" else output

    return network


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("name", PROCESSES)
def test_loss_runs_on_meta_without_host_copies(name, is_masked):
    process = PROCESSES[name].to("meta")
    weight = torch.ones((), device="meta", requires_grad=True)
    x0 = torch.empty(SHAPE, device="meta")
    mask = x0[:, :1] > 0 if is_masked else None
    rng = RandomStream.from_keys(RandomStream(0).compute_keys().to("meta"))
    with HostCopyRecorder() as recorder:
        process.loss(make_network(name, weight), x0, loss_mask=mask, seed=rng).backward()
    assert recorder.operations == []
    assert PROCESSES[name].times.is_cpu


@pytest.mark.parametrize("name", PROCESSES)
def test_compiled_loss_and_gradient_equal_eager(name):
    process = PROCESSES[name].to("cpu")
    weight = torch.tensor(0.3, requires_grad=True)
    network = make_network(name, weight)
    x0 = RandomStream("data").normal(torch.empty(SHAPE)).sign()
    mask = RandomStream("mask").uniform(SHAPE) < 0.7

    def compute_loss(keys):
        return process.loss(network, x0, loss_mask=mask, seed=RandomStream.from_keys(keys))

    torch.compiler.reset()
    compiled = torch.compile(compute_loss, fullgraph=True, backend="aot_eager")
    actual = compiled(RandomStream(0).compute_keys())
    expected = PROCESSES[name].loss(network, x0, loss_mask=mask, seed=0)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, weight) for loss in (actual, expected)))


@pytest.mark.parametrize("name", ["elbo-support", "learned"])
def test_loss_takes_device_data_with_host_tables(name):
    loss = PROCESSES[name].loss(make_network(name, 1.0), torch.empty(SHAPE, device="meta"), seed=0)
    assert loss.is_meta


FITTED_SOLVER = FittedSolver(SCHEDULE.times[[7, 5, 3]], torch.ones(4, 5, 16), torch.ones(SHAPE[1:]))
FILL = {"known": torch.zeros(SHAPE), "gaps": torch.eye(3, 4, dtype=torch.bool), "steps": 5}
SAMPLING_OPTIONS = {
    **{name: {"sampler": name, "steps": 5} for name in SAMPLERS},
    "calibrated": {"sampler": FITTED_SOLVER},
    "guided": {"condition": torch.zeros(32, dtype=torch.long, device="meta"), "guidance": 2},
    "resampling": FILL,
    "particles": {**FILL, "sampler": "particles"},
}


@pytest.mark.parametrize("case", SAMPLING_OPTIONS)
@pytest.mark.parametrize("name", ["default", "ddpm", "learned"])
def test_sampling_steps_run_on_meta_without_host_copies(name, case):
    network = make_network(name, 1.0)
    states = PROCESSES[name].trajectory(network, SHAPE, device="meta", **SAMPLING_OPTIONS[case])
    next(states)  # The first step uploads the tables.
    with HostCopyRecorder() as recorder:
        *_, sample = states
    assert recorder.operations == []
    assert sample.is_meta and sample.shape == SHAPE
