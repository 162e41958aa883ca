"""Every kind of model on a GPU, against the CPU. Skipped where there is no GPU."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from jobs import JOBS, interrupt_step_5, patch_before_step, train_job
from toys import load_final_state, make_shaded_images, make_vectors

import backdrift
from backdrift.runtime.devices import disable_tf32

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def assert_samples_close(samples, expected):
    if isinstance(samples, pd.DataFrame):
        pd.testing.assert_frame_equal(samples, expected, rtol=1e-3)
    elif isinstance(samples, list):
        assert samples == expected
    elif samples.dtype.kind == "f":
        np.testing.assert_allclose(samples, expected, rtol=1e-3, atol=1e-6)
    else:
        assert (samples == expected).mean() > 0.98


@pytest.mark.parametrize("name", [name for name in JOBS if name != "series"])
def test_loss_and_gradients_match_the_cpu(name):
    model = train_job(name, steps=10, device="cpu")
    x0 = model.codec.encode(
        model.modality.extract_windows(model.modality.read(JOBS[name][0])).values[:8]
    )
    results = []
    for device in ("cpu", "cuda"):
        network = copy.deepcopy(model.network).to(device).train()
        with disable_tf32():
            loss = model.process.to(device).loss(network, x0.to(device), seed=0)
            loss.backward()
        gradients = [p.grad.flatten() for p in network.parameters() if p.grad is not None]
        results.append((loss.item(), torch.cat(gradients).cpu()))
    (expected_loss, expected_gradient), (loss, gradient) = results
    assert loss == pytest.approx(expected_loss, rel=1e-4)
    assert (gradient - expected_gradient).norm() < 1e-3 * expected_gradient.norm()


@pytest.mark.parametrize("name", JOBS)
def test_captured_training_matches_the_cpu(name, capsys):
    record, expected = (
        train_job(name, steps=10, device=device).history.validation_history[-1]
        for device in ("cuda", "cpu")
    )
    messages = capsys.readouterr().err
    assert "without a CUDA graph" not in messages and "deterministic" not in messages
    # Muon iterates in bfloat16 on a GPU.
    assert record.training_loss == pytest.approx(expected.training_loss, rel=0.01)


@pytest.mark.parametrize("name", JOBS)
def test_samples_and_bounds_match_the_cpu(name, tmp_path, capsys):
    model = train_job(name, tmp_path, steps=20, device="cuda")
    cpu_model = backdrift.load(tmp_path, device="cpu")
    expected = cpu_model.sample(16, seed=0, precision="float32")
    # Small batches repeat a shape often enough to be captured.
    for batch_size in (None, 2):
        samples = model.sample(16, seed=0, precision="float32", batch_size=batch_size)
        assert_samples_close(samples, expected)
    score, expected_score = (each.score(JOBS[name][0]).bits_per_dim for each in (model, cpu_model))
    assert score == pytest.approx(expected_score, rel=1e-4)
    assert "without a CUDA graph" not in capsys.readouterr().err


@pytest.mark.parametrize("name", JOBS)
def test_interrupted_run_resumes_exactly(name, tmp_path, monkeypatch):
    options = {"steps": 12, "device": "cuda", "precision": None, "batch_size": 256}
    train_job(name, tmp_path / "whole", **options)
    patch_before_step(monkeypatch, interrupt_step_5)
    with pytest.raises(KeyboardInterrupt):
        train_job(name, tmp_path / "parts", **options)
    train_job(name, tmp_path / "parts", **options)
    states = load_final_state(tmp_path / "parts"), load_final_state(tmp_path / "whole")
    torch.testing.assert_close(*states, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["images", "absorbing", "table"])
def test_compiled_training_matches_uncompiled(name, capsys):
    record, expected = (
        train_job(name, steps=10, device="cuda", compile=use_compile).history.validation_history[-1]
        for use_compile in (True, False)
    )
    assert "without a CUDA graph" not in capsys.readouterr().err
    assert record.training_loss == pytest.approx(expected.training_loss, rel=0.01)


class CustomNetwork(torch.nn.Sequential):
    def __init__(self, reads_values):
        super().__init__(torch.nn.Linear(2, 32), torch.nn.Dropout(0.5), torch.nn.Linear(32, 2))
        self.reads_values = reads_values

    def forward(self, x, time, condition):
        return super().forward(x / x.abs().max().item() if self.reads_values else x)


@pytest.mark.parametrize("reads_values", [False, True])
def test_custom_network_is_captured_unless_it_reads_values(reads_values, capsys):
    model = backdrift.train(
        make_vectors(), network=CustomNetwork(reads_values), steps=5, device="cuda"
    )
    assert ("without a CUDA graph" in capsys.readouterr().err) == reads_values
    assert np.isfinite(model.sample(4)).all()


def test_classifier_guidance_matches_the_cpu(tmp_path):
    images, labels = make_shaded_images()
    model = backdrift.train(images, tmp_path / "run", steps=20, device="cuda")
    backdrift.train_classifier(model, images, tmp_path / "classifier", labels=labels, steps=20)
    options = {"label": "dark", "classifier": tmp_path / "classifier", "precision": "float32"}
    models = model, backdrift.load(tmp_path / "run", device="cpu")
    samples, expected = (each.sample(4, seed=0, **options).astype(int) for each in models)
    assert np.abs(samples - expected).max() <= 1


class WideConvolution(torch.nn.Conv2d):
    def forward(self, x, time, condition):
        return super().forward(x)


def test_float32_convolutions_do_not_use_tf32():
    torch.manual_seed(0)
    network = WideConvolution(128, 128, 3, padding=1)
    noise = torch.randn(8, 128, 16, 16)
    process = backdrift.GaussianDiffusion(backdrift.Schedule.cosine())
    expected = process.sample(network, noise.shape, noise=noise, steps=1)
    samples = process.sample(network.cuda(), noise.shape, noise=noise, steps=1)
    # TF32 keeps 10 bits of mantissa, which gives errors of about 1e-3.
    torch.testing.assert_close(samples.cpu(), expected, atol=5e-5, rtol=0)
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"
