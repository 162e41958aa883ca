"""Every default training step can be compiled whole and captured, as shown without a GPU."""

import copy
import math
import random
from unittest.mock import patch

import numpy as np
import pytest
import torch
from host_copies import HostCopyRecorder
from hypothesis import given
from hypothesis import strategies as st
from jobs import JOBS, interrupt_step_5, patch_before_step, train_job
from simulated_graphs import SimulatedBackend, simulate_cuda
from torch.utils._pytree import tree_map_only
from toys import load_final_state, make_vectors

import backdrift
from backdrift.runtime.distributed import DistributedContext
from backdrift.training.batches import BatchLoader, round_up_to_bucket
from backdrift.training.device_cache import DeviceCache
from backdrift.training.objectives import ClassifierObjective
from backdrift.training.train_state import TrainState

CPU = torch.device("cpu")
META = torch.device("meta")


def create_loader(name):
    """Return a model after two steps, and a loader of its data."""
    original = BatchLoader.iterate_steps
    with patch.object(BatchLoader, "iterate_steps", autospec=True, side_effect=original) as spy:
        model = train_job(name, steps=2)
    return model, spy.call_args.args[0]


def load_batch(loader):
    return next(loader.iterate_steps(1, [range(8)]))[0]


@pytest.mark.parametrize("name", JOBS)
def test_objective_compiles_as_one_graph(name):
    model, loader = create_loader(name)
    objective = model.modality.create_objective(model.network.train(), model.process)
    objective.prepare(CPU, use_bfloat16=False)
    batch = load_batch(loader)
    torch.compiler.reset()
    compiled = torch.compile(objective, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(batch), objective(batch), rtol=1e-4, atol=1e-6)


def run_step_on_meta(objective, loader):
    """Reading a meta tensor raises. Return the operations that copy from the host."""
    objective.prepare(META, use_bfloat16=False)
    state = TrainState(objective, loader.recipe, DistributedContext())
    batch = tree_map_only(torch.Tensor, lambda tensor: tensor.to(META), load_batch(loader))
    with HostCopyRecorder() as recorder:
        state.gradient_step(batch)
        assert state.update_step(torch.empty(2, device=META)).shape == ()
    return recorder.operations


@pytest.mark.parametrize("name", JOBS)
def test_step_exchanges_nothing_with_the_host(name):
    model, loader = create_loader(name)
    assert (
        run_step_on_meta(model.modality.create_objective(model.network, model.process), loader)
        == []
    )


@pytest.mark.parametrize("name", ["images", "absorbing"])
def test_classifier_step_exchanges_nothing_with_the_host(name, tmp_path):
    model, loader = create_loader(name)
    data, settings = JOBS[name]
    classifier = backdrift.train_classifier(
        model, data, tmp_path, labels=settings["labels"], steps=1
    )
    assert run_step_on_meta(ClassifierObjective(classifier, model.process, None), loader) == []


@pytest.mark.parametrize("name", JOBS)
def test_replayed_steps_equal_eager_steps(name, tmp_path, monkeypatch, capsys):
    options = {"steps": 6, "accumulate": 2}
    expected = train_job(name, **options).history.validation_history[-1]
    simulate_cuda(monkeypatch, has_graphs=False)
    train_job(name, tmp_path / "eager", **options)
    simulate_cuda(monkeypatch)
    record = train_job(name, tmp_path / "replayed", **options).history.validation_history[-1]
    assert "without a CUDA graph" not in capsys.readouterr().err
    assert SimulatedBackend.replay_count >= 18
    states = load_final_state(tmp_path / "replayed"), load_final_state(tmp_path / "eager")
    torch.testing.assert_close(*states, rtol=0, atol=0, equal_nan=True)
    assert record.training_loss == pytest.approx(expected.training_loss, rel=1e-3)
    assert record.validation_loss == pytest.approx(expected.validation_loss, rel=1e-3)


def test_replayed_run_resumes_exactly(tmp_path, monkeypatch):
    simulate_cuda(monkeypatch)
    train_job("absorbing", tmp_path / "whole", steps=10)
    patch_before_step(monkeypatch, interrupt_step_5)
    with pytest.raises(KeyboardInterrupt):
        train_job("absorbing", tmp_path / "parts", steps=10)
    train_job("absorbing", tmp_path / "parts", steps=10)
    states = load_final_state(tmp_path / "parts"), load_final_state(tmp_path / "whole")
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_replayed_step_ignores_a_nonfinite_gradient(tmp_path, monkeypatch):
    simulate_cuda(monkeypatch)
    train_job("vectors", tmp_path, steps=5)
    expected = {name: tensor.clone() for name, tensor in load_final_state(tmp_path).items()}
    patch_before_step(monkeypatch, lambda step, batch: batch._replace(x=batch.x * math.nan))
    train_job("vectors", tmp_path, steps=9)
    torch.testing.assert_close(load_final_state(tmp_path), expected, rtol=0, atol=0)
    with pytest.raises(backdrift.TrainingError, match="not finite"):
        train_job("vectors", tmp_path, steps=500)


class UncapturableNetwork(torch.nn.Linear):
    def __init__(self, fault):
        super().__init__(2, 2)
        self.fault = fault
        self.call_count = 0

    def forward(self, x, time, condition):
        self.call_count += 1
        match self.fault:
            case "synchronizing":
                x = x / x.abs().max().item()
            case "on the host":
                x = x * (random.random() < 0.999)
            case "differed":
                x = x * (1 + self.call_count % 7)
        return super().forward(x)


@pytest.mark.parametrize("fault", ["synchronizing", "on the host", "differed"])
def test_uncapturable_network_trains_eagerly_with_a_message(fault, monkeypatch, capsys):
    simulate_cuda(monkeypatch)
    model = backdrift.train(make_vectors(), network=UncapturableNetwork(fault), steps=5)
    lines = capsys.readouterr().err.splitlines()
    assert [
        line for line in lines if "backward pass without a CUDA graph" in line and fault in line
    ]
    assert math.isfinite(model.history.validation_history[-1].training_loss)


@pytest.mark.parametrize("name", ["images", "absorbing", "table"])
def test_replayed_network_gives_the_eager_samples(name, monkeypatch):
    model = train_job(name, steps=4)
    expected = model.sample(12, seed=0, batch_size=2)
    simulate_cuda(monkeypatch)
    monkeypatch.setattr("backdrift.network_protocol.EAGER_CALL_COUNT", 2)
    samples = model.sample(12, seed=0, batch_size=2)
    assert SimulatedBackend.replay_count > 0
    assert samples.equals(expected) if name == "table" else np.array_equal(samples, expected)


def test_device_cache_gives_the_streamed_batches():
    model, streamed = create_loader("images")
    cached = copy.replace(streamed)
    cached._device_cache = DeviceCache(model.codec, streamed.dataset.values, CPU)
    for first_step in (1, 70):
        batches = [
            next(each.iterate_steps(first_step, [range(8)]))[0] for each in (cached, streamed)
        ]
        assert torch.equal(batches[0].x, batches[1].x)


@given(st.integers(1, 8192))
def test_bucket_adds_little_padding_and_is_idempotent(length):
    bucket = round_up_to_bucket(length)
    assert length <= bucket <= max(1.25 * length, length + 7)
    assert round_up_to_bucket(bucket) == bucket


def test_out_of_memory_halves_the_batch():
    model = train_job("vectors", steps=2)
    expected = model.sample(50, seed=0)
    sizes = []

    def limit_memory(module, inputs):
        sizes.append(len(inputs[0]))
        if sizes[-1] > 12:
            raise torch.OutOfMemoryError

    model.network.register_forward_pre_hook(limit_memory)
    np.testing.assert_allclose(model.sample(50, seed=0), expected, rtol=1e-4, atol=1e-7)
    assert sizes[:3] == [50, 25, 12] and max(sizes[3:]) == 12
