import math

import pytest
import torch
from host_copies import HostCopyRecorder

from backdrift import InputError
from backdrift.mixed import NORMAL_GRID, TableDiffusion
from backdrift.process import run_to_end
from backdrift.runtime.randomness import RandomStream
from backdrift.sampler_config import SamplerConfig, SamplingInputs

ROW_COUNT = 32
QUANTILES = torch.stack([NORMAL_GRID, NORMAL_GRID.exp()])
PROCESSES = {
    # The second symbol is always missing, and the third is the flag of number 1.
    "mixed": TableDiffusion(2, (3, 1, 2), QUANTILES, (1,), (0, 1)),
    "numbers": TableDiffusion(2, (), QUANTILES),
    "symbols": TableDiffusion(0, (3, 2), QUANTILES[:0]),
}


def draw_rows(process):
    rng = RandomStream("data")
    numbers = rng.normal(torch.empty(ROW_COUNT, process.numbers))
    symbols = rng.uniform((ROW_COUNT, len(process.sizes))) * torch.tensor(process.sizes)
    return torch.cat([numbers, symbols.floor().float()], dim=1)


def draw_weight(process):
    shape = (process.numbers + len(process.sizes), process.numbers + sum(process.sizes))
    return RandomStream("weight").normal(torch.empty(shape))


def make_network(weight):
    return lambda x, time, observed: (x @ weight + time[:, None] / 20).sin()


@pytest.mark.parametrize("name", PROCESSES)
def test_loss_runs_on_meta_without_host_copies(name):
    process = PROCESSES[name].to("meta")
    network = make_network(draw_weight(process).to("meta").requires_grad_())
    x0 = draw_rows(process).to("meta")
    rng = RandomStream.from_keys(RandomStream(0).compute_keys().to("meta"))
    with HostCopyRecorder() as recorder:
        process.loss(network, x0, seed=rng).backward()
    assert recorder.operations == []


@pytest.mark.parametrize("name", PROCESSES)
def test_compiled_loss_and_gradient_equal_eager(name):
    process = PROCESSES[name].to("cpu")
    weight = draw_weight(process).requires_grad_()
    network = make_network(weight)
    x0 = draw_rows(process)

    def compute_loss(keys):
        return process.loss(network, x0, seed=RandomStream.from_keys(keys))

    torch.compiler.reset()
    compiled = torch.compile(compute_loss, fullgraph=True, backend="aot_eager")
    actual = compiled(RandomStream(0).compute_keys())
    expected = PROCESSES[name].loss(network, x0, seed=0)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, weight) for loss in (actual, expected)))


def test_bound_is_exact_for_independent_normal_numbers_and_uniform_symbols():
    # With equal sizes, the estimate does not depend on which symbols it masks.
    process = TableDiffusion(2, (3, 3))
    x0 = draw_rows(process)
    bound = process.bound(lambda x, *_: torch.zeros(len(x), 8), x0, seed=0)
    expected = math.log(3 * 3) - torch.distributions.Normal(0, 1).log_prob(x0[:, :2]).sum(1)
    torch.testing.assert_close(bound.total, expected.double(), atol=1e-4, rtol=0)


def test_each_row_is_filled_from_its_own_number_and_avoided_values():
    def network(x, time, observed):
        # Both symbols prefer 0, and then 1 if the number is positive or else 2.
        number = 50 * x[:, :1] * observed
        logits = torch.cat([torch.full_like(number, 100), number, -number], dim=1)
        return torch.cat([torch.zeros_like(number), logits, logits], dim=1)

    rng = RandomStream("data")
    number = rng.normal(torch.empty(ROW_COUNT, 1)).sign()
    known = torch.cat([number, torch.zeros(ROW_COUNT, 2)], dim=1)
    # Rows have different numbers of gaps, so the sampler calls the network on subsets of them.
    gaps = rng.uniform(known.shape) < torch.tensor([0, 0.7, 0.7])
    is_avoided = rng.uniform((ROW_COUNT, 2)) < 0.7
    avoid = torch.where(is_avoided, 0, -1)
    inputs = SamplingInputs(tuple(known.shape), rng, "cpu", known=known, gaps=gaps, avoid=avoid)
    plan = TableDiffusion(1, (3, 3)).plan_sampling(SamplerConfig(), (3,), is_filling=True)
    expected = torch.where(number > 0, 1.0, 2.0).where(is_avoided & gaps[:, 1:], 0)
    assert torch.equal(run_to_end(plan.run(network, inputs)), torch.cat([number, expected], dim=1))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mixed", "random-order sampler for categories and the multistep sampler, 20 steps"),
        ("numbers", "multistep sampler, 20 steps"),
        ("symbols", "random-order sampler for categories"),
    ],
)
def test_plan_describes_the_samplers_in_use(name, expected):
    plan = PROCESSES[name].plan_sampling(SamplerConfig(), (5,), is_filling=True)
    assert plan.description == expected


def test_inapplicable_arguments_are_refused():
    process = PROCESSES["mixed"]
    network = make_network(draw_weight(process))
    x0 = draw_rows(process)
    with pytest.raises(InputError, match="`loss_mask` does not apply"):
        process.loss(network, x0, loss_mask=x0 > 0)
    with pytest.raises(InputError, match="`guidance=2` does not apply"):
        process.sample(network, x0.shape, guidance=2)
    with pytest.raises(InputError, match="no classifier"):
        process.sample(network, x0.shape, classifier=network)
