import numpy as np
import pytest
import torch
from toys import load_final_state, make_vectors

import backdrift
from backdrift import InputError
from backdrift.training import trainer


def zero_second_half(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


def test_zeroed_model_falls_back_to_the_checkpoint(tmp_path, capsys):
    expected = backdrift.train(make_vectors(), tmp_path, steps=5).sample(3, seed=0)
    zero_second_half(tmp_path / "model.safetensors")
    assert np.array_equal(backdrift.load(tmp_path).sample(3, seed=0), expected)
    assert "checksum. Using the checkpoint of step 5" in capsys.readouterr().err


def test_training_again_repairs_a_zeroed_model(tmp_path):
    backdrift.train(make_vectors(), tmp_path, steps=5, variance="small")
    expected = backdrift.load(tmp_path).sample(3, seed=0)
    zero_second_half(tmp_path / "model.safetensors")
    backdrift.train(make_vectors(), tmp_path)
    for checkpoint in tmp_path.glob("checkpoints/*"):
        checkpoint.unlink()
    assert np.array_equal(backdrift.load(tmp_path).sample(3, seed=0), expected)


def test_zeroed_model_without_a_checkpoint_is_refused(tmp_path):
    backdrift.train(make_vectors(), steps=2).save(tmp_path)
    zero_second_half(tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"model\.safetensors is damaged"):
        backdrift.load(tmp_path)


def test_zeroed_checkpoint_resumes_from_the_previous_one(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "MIN_VALIDATION_INTERVAL", 1)
    backdrift.train(make_vectors(), tmp_path, steps=10)
    expected = load_final_state(tmp_path)
    expected = {name: tensor.clone() for name, tensor in expected.items()}
    zero_second_half(max(tmp_path.glob("checkpoints/*")))
    backdrift.train(make_vectors(), tmp_path)
    torch.testing.assert_close(load_final_state(tmp_path), expected, rtol=0, atol=0)


def test_damaged_calibration_is_not_used(tmp_path):
    model = backdrift.train(make_vectors(), tmp_path, steps=5)
    model.calibrate(4)
    assert model.describe_sampler(steps=4).startswith("calibrated")
    (path,) = tmp_path.glob("calibrations/*")
    path.write_bytes(path.read_bytes()[:-4] + b"flip")
    assert model.describe_sampler(steps=4).startswith("multistep")


def test_overfitted_run_extends_after_its_model_is_deleted(tmp_path):
    noise = np.random.default_rng(0).normal(size=(30, 12))
    assert backdrift.train(noise, tmp_path, steps=200, batch_size=32).history.step < 200
    (tmp_path / "model.safetensors").unlink()
    assert backdrift.train(noise, tmp_path, steps=205).history.validation_history[-1][0] == 205
