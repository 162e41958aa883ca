import json

import numpy as np
import pytest
import torch
from checkpoints import save_diffusers_unet
from diffusers import DDIMPipeline, DDIMScheduler, DDPMPipeline
from safetensors.torch import load_file, save_file
from torch._subclasses import FakeTensorMode
from toys import make_shaded_images

import backdrift
from backdrift import InputError

WEIGHTS = "unet/diffusion_pytorch_model.safetensors"


@pytest.mark.parametrize("prediction", ["epsilon", "sample", "v_prediction"])
def test_ddim_samples_match_the_pipeline(tmp_path, prediction):
    settings = {"prediction_type": prediction, "beta_schedule": "scaled_linear"}
    pipeline = DDIMPipeline(save_diffusers_unet(tmp_path, **settings), DDIMScheduler(**settings))
    expected = pipeline(
        2, torch.manual_seed(1), 0.0, 5, use_clipped_model_output=True, output_type="np"
    ).images
    noise = torch.randn(2, 3, 8, 8, generator=torch.manual_seed(1))
    model = backdrift.load(tmp_path)
    actual = model.sample(2, sampler="ddim", steps=5, spacing="leading", noise=noise)
    assert np.abs(actual - 255 * expected).max() <= 1


def test_forward_reads_no_values(tmp_path):
    save_diffusers_unet(tmp_path)
    network = backdrift.load(tmp_path, device="cpu").network
    # Fake tensors raise on any read-back or data-dependent shape.
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert network(torch.zeros(2, 3, 8, 8), torch.zeros(2)).shape == (2, 3, 8, 8)


def test_tuned_model_exports_the_same_network(cli, tmp_path):
    original = save_diffusers_unet(tmp_path / "base")
    np.save(tmp_path / "data.npy", make_shaded_images(8, (8, 8, 3))[0])
    run = tmp_path / "run"
    arguments = "--from", tmp_path / "base", "--out", run, "--steps", 3
    assert "predict = eps" in cli("train", tmp_path / "data.npy", *arguments, "--predict", "x0")[2]
    assert cli("train", tmp_path / "data.npy", *arguments)[0] == 0
    assert cli("export", run, "--out", tmp_path / "tuned")[0] == 0
    x = torch.randn(1, 3, 8, 8)
    time = torch.tensor([500.0])
    exported = DDPMPipeline.from_pretrained(tmp_path / "tuned").unet(x, time).sample
    torch.testing.assert_close(exported, backdrift.load(run).network(x, time), atol=1e-4, rtol=0)
    assert not torch.equal(exported, original(x, time).sample)


def test_old_attention_keys_load_and_unknown_keys_do_not(tmp_path):
    save_diffusers_unet(tmp_path)
    expected = backdrift.load(tmp_path).sample(1, steps=2, seed=0)
    weights = {name: value.clone() for name, value in load_file(tmp_path / WEIGHTS).items()}
    legacy_names = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
    for new, old in legacy_names.items():
        weights = {name.replace(new, old): value for name, value in weights.items()}
    save_file(weights, tmp_path / WEIGHTS)
    assert np.array_equal(backdrift.load(tmp_path).sample(1, steps=2, seed=0), expected)
    save_file(weights | {"unknown_key": torch.zeros(1)}, tmp_path / WEIGHTS)
    with pytest.raises(InputError, match="unknown_key"):
        backdrift.load(tmp_path)


def test_unsupported_setting_is_named(tmp_path):
    save_diffusers_unet(tmp_path, thresholding=True)
    with pytest.raises(InputError, match="thresholding"):
        backdrift.load(tmp_path)


def test_pickled_weights_and_custom_code_are_refused(tmp_path):
    save_diffusers_unet(tmp_path)
    (tmp_path / WEIGHTS).rename((tmp_path / WEIGHTS).with_suffix(".bin"))
    with pytest.raises(InputError, match="no safetensors"):
        backdrift.load(tmp_path)
    config = tmp_path / "unet" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"_class_name": "Mine"}))
    with pytest.raises(InputError, match="Mine"):
        backdrift.load(tmp_path)


def test_fixed_large_log_equals_fixed_large(tmp_path):
    samples = []
    for name in ("fixed_large", "fixed_large_log"):
        save_diffusers_unet(tmp_path / name, variance_type=name)
        samples.append(
            backdrift.load(tmp_path / name).sample(1, sampler="ancestral", steps=3, seed=0)
        )
    assert np.array_equal(*samples)
