"""Losses and samplers that read no value back from the device."""

import math

import pytest
import torch
from categorical.enumeration import CASES, K, create_random_tensor
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from backdrift.categorical import (
    PAD,
    Absorbing,
    Autoregressive,
    CategoricalDiffusion,
    GraphWalk,
    Ordinal,
    diffusion,
    guidance,
    predictor,
)
from backdrift.runtime.errors import InputError
from backdrift.runtime.randomness import RandomStream

SHAPE = (7, 4)
KERNELS = {name: kernel for name, (kernel, _) in CASES.items()} | {
    "autoregressive": Autoregressive(K, SHAPE[1])
}
PROCESSES = {name: CategoricalDiffusion(kernel) for name, kernel in KERNELS.items()} | {
    "mask-discrete": CategoricalDiffusion(KERNELS["mask"], continuous=False, hybrid=0.1),
    "causal": CategoricalDiffusion(KERNELS["autoregressive"]),
    "logistic": CategoricalDiffusion(KERNELS["ordinal"], output="logistic"),
    "joints": CategoricalDiffusion(KERNELS["ordinal"], reverse="joints", single_term=True),
}
STATIC_NAMES = sorted(PROCESSES.keys() - {"outside", "embedding-paper"})
SAMPLERS = [(name, None) for name in PROCESSES] + [("mask", "confidence"), ("mask", "gibbs")]


class Network(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.causal = name == "causal"
        self.timeless = name == "uniform"
        self.table = torch.nn.Parameter(create_random_tensor(K + 2, 2 if name == "logistic" else K))

    def forward(self, x, time, condition):
        features = self.table[x + 1]
        output = features + features.mean(1, keepdim=True).flip(-1)
        if not self.timeless:
            output = output * (1 + time[:, None, None])
        return output if condition is None else output * (2 + condition[:, None, None])

    def logits_at(self, x, time, condition, where):
        return self(x, time, condition)[where]


class RejectHostTensors(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        assert all(tensor.is_meta for tensor in tensors), function
        return function(*args, **(kwargs or {}))


def create_batch():
    x0 = torch.randint(K, SHAPE, generator=torch.Generator().manual_seed(0))
    x0[1, 2:] = PAD
    x0[2] = PAD
    return x0


def disable_cpu_shortcuts(monkeypatch):
    for module in (diffusion, guidance, predictor):
        monkeypatch.setattr(module, "is_eager_on_cpu", lambda tensor: False)


@pytest.mark.parametrize("name", PROCESSES)
def test_is_loss_static_lists_the_supported_kernels(name):
    assert PROCESSES[name].is_loss_static == (name in STATIC_NAMES)


def test_sparse_walk_and_partial_table_are_not_static(monkeypatch):
    monkeypatch.setattr("backdrift.categorical.matrices.MAX_STORED_BYTES", 500)
    sparse_walk = GraphWalk(torch.arange(200).roll(1)[:, None], [0, 0.5], 0.1)
    assert not CategoricalDiffusion(sparse_walk).is_loss_static
    assert not CategoricalDiffusion(Ordinal(4, 8)).is_loss_static


@pytest.mark.parametrize("name", STATIC_NAMES)
def test_loss_runs_on_meta_without_host_tensors(name):
    process = PROCESSES[name].to("meta")
    network = Network(name).to("meta")
    x0 = create_batch().to("meta")
    keys = RandomStream(0).compute_keys().to("meta")
    with RejectHostTensors():
        loss = process.loss(network, x0, seed=RandomStream.from_keys(keys), loss_mask=x0 != 1)
        loss.backward()
    assert loss.is_meta


@pytest.mark.parametrize("name", STATIC_NAMES)
def test_compiled_loss_and_gradient_equal_the_eager_ones(name):
    process = PROCESSES[name].to("cpu")
    network = Network(name)
    x0 = create_batch()

    def compute_loss(x0, keys):
        return process.loss(network, x0, seed=RandomStream.from_keys(keys))

    torch.compiler.reset()
    compiled = torch.compile(compute_loss, fullgraph=True, backend="aot_eager")
    for seed in range(3):
        actual = compiled(x0, RandomStream(seed).compute_keys())
        expected = PROCESSES[name].loss(network, x0, seed=seed)
        assert_close(actual, expected)
        assert_close(*(torch.autograd.grad(loss, network.table) for loss in (actual, expected)))


@pytest.mark.parametrize("name", ["mask", "mask-discrete", "causal", "uniform", "ordinal"])
def test_general_loss_ignores_nan_at_padding(name, monkeypatch):
    network = Network(name)
    network.register_forward_hook(
        lambda module, inputs, output: (
            output + torch.where(inputs[0] == PAD, math.nan, 0)[..., None]
        )
    )
    expected = PROCESSES[name].loss(network, create_batch(), seed=0)
    disable_cpu_shortcuts(monkeypatch)
    actual = PROCESSES[name].to("cpu").loss(network, create_batch(), seed=0)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(loss, network.table) for loss in (actual, expected)))


@pytest.mark.parametrize("name", ["outside", "mask", "uniform", "ordinal", "embedding"])
def test_loss_takes_data_on_another_device_with_tables_on_the_host(name):
    loss = PROCESSES[name].loss(Network(name).to("meta"), create_batch().to("meta"), seed=0)
    assert loss.is_meta


def create_sampling_options(sampler, is_guided):
    if not is_guided:
        return {"sampler": sampler, "seed": 0}
    gaps = torch.arange(SHAPE[1]) >= torch.arange(SHAPE[0])[:, None]
    return create_sampling_options(sampler, is_guided=False) | {
        "known": torch.tensor(1),
        "gaps": gaps,
        "condition": torch.arange(SHAPE[0]),
        "guidance": 2.0,
        "top_p": 0.9,
    }


@pytest.mark.parametrize("is_guided", [False, True])
@pytest.mark.parametrize(("name", "sampler"), SAMPLERS)
def test_sampler_runs_on_meta(name, sampler, is_guided):
    options = create_sampling_options(sampler, is_guided)
    samples = PROCESSES[name].sample(Network(name).to("meta"), SHAPE, **options)
    assert samples.is_meta and samples.shape == SHAPE


@pytest.mark.parametrize("is_guided", [False, True])
@pytest.mark.parametrize(("name", "sampler"), SAMPLERS)
def test_samples_do_not_depend_on_cpu_shortcuts(name, sampler, is_guided, monkeypatch):
    options = create_sampling_options(sampler, is_guided)
    expected = PROCESSES[name].sample(Network(name), SHAPE, **options)
    disable_cpu_shortcuts(monkeypatch)
    assert PROCESSES[name].to("cpu").sample(Network(name), SHAPE, **options).equal(expected)


@pytest.mark.parametrize("kernel", [Absorbing(K), Ordinal(K, 4)])
def test_nan_is_reported_after_the_last_step_without_cpu_shortcuts(kernel, monkeypatch):
    disable_cpu_shortcuts(monkeypatch)
    with pytest.raises(InputError, match="NaN"):
        CategoricalDiffusion(kernel).sample(
            lambda x, *_: torch.full((*x.shape, K), math.nan), SHAPE
        )
