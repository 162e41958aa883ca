"""Features of images, from a transformers vision model."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from backdrift.data.hub import (
    LibraryObject,
    fetch_files,
    fetch_weights,
    load_transformers_model,
    read_json,
    summarize_error,
)
from backdrift.runtime.errors import InputError, import_extra, require
from backdrift.runtime.randomness import Device

DEFAULT_IMAGE_SIZE = 224
_TRAINING_ONLY_WEIGHTS = ("mask_token", "num_batches_tracked")


def load_feature_extractor(
    name: str, side: int, device: Device, use_bfloat16: bool = False
) -> Callable[[Tensor], Tensor]:
    """Return a function that computes a model's pooled features.

    It maps RGB images in [0, 1], shape (batch, 3, height, width), to (batch, features).

    Args:
        name: A directory or a Hugging Face name.
        side: The input size for DINOv2. Other models get the size that they were trained on.
        device: Where the model runs.
        use_bfloat16: Run the model in bfloat16.
    """
    fetch_files(name, "*config.json")
    directory, variant = fetch_weights(name, "model")
    model, has_pooler = _load_model(name, directory, variant)
    model.to(device).eval()
    config = getattr(model.config, "vision_config", model.config)
    size = getattr(config, "image_size", DEFAULT_IMAGE_SIZE)
    if config.model_type == "dinov2":
        size = side
    mean, std = _read_normalization(directory, device)
    encode: LibraryObject = getattr(model, "get_image_features", model)
    has_class_token = any("cls_token" in key for key in model.state_dict())

    def extract_features(images: Tensor) -> Tensor:
        resized = F.interpolate(images, size, mode="bicubic", antialias=True).clamp(0, 1)
        inputs = {"pixel_values": (resized - mean) / std}
        if config.model_type == "vit_mae":
            # The model shuffles its patches by this noise, which is random by default.
            patches = torch.arange(model.embeddings.patch_embeddings.num_patches, device=device)
            inputs["noise"] = patches.expand(len(images), -1)
        with torch.autocast(images.device.type, torch.bfloat16, use_bfloat16):
            output = encode(**inputs)
        if has_pooler and output.get("pooler_output") is not None:
            pooled: Tensor = output.pooler_output
            return pooled.flatten(1).float()
        hidden: Tensor = output.last_hidden_state.float()
        if hidden.ndim == 4:
            return hidden.mean((2, 3))
        return hidden[:, 0] if has_class_token else hidden.mean(1)

    try:
        with torch.no_grad():
            extract_features(torch.zeros(1, 3, side, side, device=device))
    except (ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(
            f"{name} cannot compute features of RGB images: {summarize_error(error)}"
        ) from error
    return extract_features


def _load_model(name: str, directory: Path, variant: str | None) -> tuple[LibraryObject, bool]:
    """Return the model in float32, and whether the checkpoint holds all of its pooler's weights."""
    loader = import_extra("transformers", "pretrained").AutoModel
    try:
        model, missing_keys = load_transformers_model(loader, directory, variant)
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        raise InputError(f"Cannot load {name}: {summarize_error(error)}") from error
    require(
        model.main_input_name == "pixel_values" or hasattr(model, "get_image_features"),
        f"{name} is not a vision model.",
    )
    missing = {key for key in missing_keys if not key.endswith(_TRAINING_ONLY_WEIGHTS)}
    missing_pooler = {key for key in missing if key.startswith("pooler.")}
    require(
        missing == missing_pooler,
        f"{name} lacks weights that its features need: {sorted(missing - missing_pooler)[:3]}.",
    )
    if model.config.model_type == "vit_mae":
        model.config.mask_ratio = 0.0
    return model, not missing_pooler


def _read_normalization(directory: Path, device: Device) -> tuple[Tensor, Tensor]:
    """Return the mean and standard deviation of the model's image processor, shape (-1, 1, 1)."""
    config, _ = read_json(directory, "preprocessor_config.json", "processor_config.json")
    config = config.get("image_processor", config)
    if config.get("do_normalize") is False:
        config = {"image_mean": 0.0, "image_std": 1.0}
    mean = torch.tensor(config.get("image_mean", 0.5), device=device)
    std = torch.tensor(config.get("image_std", 0.5), device=device)
    return mean.reshape(-1, 1, 1), std.reshape(-1, 1, 1)
