import json

import pytest
import torch
import transformers
from checkpoints import save_masked_lm
from safetensors.torch import load_file, save_file

from backdrift import InputError
from backdrift.evaluation.vision import load_feature_extractor

SIDE = 32
ENCODER = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
VIT = ENCODER | {"image_size": SIDE, "patch_size": 8}
TEXT = ENCODER | {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1}
CONVOLUTIONAL = {"hidden_sizes": [8, 8], "depths": [1, 1], "image_size": SIDE}
CONFIGS = {
    "swin": {"image_size": SIDE, "embed_dim": 8, "depths": [1], "num_heads": [1], "window_size": 2},
    "siglip_vision_model": VIT,
    "clip_vision_model": VIT,
    "dinov2": VIT,
    "vit": VIT,
    "beit": VIT,
    "convnext": CONVOLUTIONAL | {"num_stages": 2},
    "resnet": CONVOLUTIONAL | {"embedding_size": 8},
}
IMAGES = torch.rand(3, 3, SIDE, SIDE, generator=torch.Generator().manual_seed(0))
PIXELS = 2 * IMAGES - 1


def save_model(directory, model_type, loader=transformers.AutoModel, dtype=torch.float32, **config):
    torch.manual_seed(0)
    model = loader.from_config(transformers.AutoConfig.for_model(model_type, **config))
    model.to(dtype).save_pretrained(directory)
    return model.float().eval()


def assert_features(directory, expected):
    extract_features = load_feature_extractor(str(directory), SIDE, "cpu")
    features = extract_features(IMAGES)
    torch.testing.assert_close(features, expected.flatten(1), atol=1e-5, rtol=1e-4)
    assert torch.equal(features, extract_features(IMAGES))


@pytest.mark.parametrize("model_type", CONFIGS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_features_are_the_pooler_output(tmp_path, model_type, dtype):
    model = save_model(tmp_path, model_type, dtype=dtype, **CONFIGS[model_type])
    assert_features(tmp_path, model(PIXELS).pooler_output)


@pytest.mark.parametrize("model_type", ["clip", "siglip"])
def test_image_text_model_gives_its_image_embedding(tmp_path, model_type):
    model = save_model(tmp_path, model_type, vision_config=VIT, text_config=TEXT)
    assert_features(tmp_path, model.get_image_features(PIXELS).pooler_output)


def test_vit_without_pooler_weights_gives_the_class_token(tmp_path):
    model = save_model(tmp_path, "vit", transformers.AutoModelForImageClassification, **VIT)
    assert_features(tmp_path, model.vit(PIXELS).last_hidden_state[:, 0])


def test_vit_mae_masks_no_patch(tmp_path):
    model = save_model(tmp_path, "vit_mae", **VIT)
    model.config.mask_ratio = 0.0
    output = model(PIXELS)
    assert not output.mask.any()
    assert_features(tmp_path, output.last_hidden_state[:, 0])


def test_model_without_pooler_or_class_token_gives_the_mean_token(tmp_path):
    model = save_model(tmp_path, "ijepa", **VIT)
    assert_features(tmp_path, model(PIXELS).last_hidden_state.mean(1))


@pytest.mark.parametrize(
    ("file_name", "config", "pixels"),
    [
        ("preprocessor_config.json", {"do_normalize": False, "image_mean": [0.3] * 3}, IMAGES),
        ("processor_config.json", {"image_processor": {"image_std": 0.25}}, 2 * PIXELS),
    ],
)
def test_normalization_follows_the_processor_config(tmp_path, file_name, config, pixels):
    model = save_model(tmp_path, "vit", **VIT)
    (tmp_path / file_name).write_text(json.dumps(config))
    assert_features(tmp_path, model(pixels).pooler_output)


def test_unusable_models_are_refused(tmp_path):
    save_masked_lm(tmp_path / "text")
    save_model(tmp_path / "gray", "vit", num_channels=1, **VIT)
    save_model(tmp_path / "partial", "vit", **VIT)
    weights = load_file(tmp_path / "partial/model.safetensors")
    weights = {key: value.clone() for key, value in weights.items() if key != "layernorm.bias"}
    save_file(weights, tmp_path / "partial/model.safetensors", {"format": "pt"})
    messages = {"text": "not a vision model", "gray": "RGB", "partial": "lacks weights"}
    for name, message in messages.items():
        with pytest.raises(InputError, match=message):
            load_feature_extractor(str(tmp_path / name), SIDE, "cpu")
