"""Small data whose structure a model learns in seconds."""

import numpy as np
from PIL import Image
from safetensors.torch import load_file

from backdrift.modalities.registry import fit_modality

SMALL_UNET = {"widths": [16, 16], "depths": [1, 1]}
SMALL_TRANSFORMER = {"width": 32, "depth": 2, "attention": 1}


def fit_codec(source, settings):
    modality, dataset = fit_modality(source, settings)
    return modality.codec, dataset


def make_shaded_images(count=64, shape=(8, 8), seed=0):
    """Return images that are evenly dark or light, and which of the two each is."""
    light = np.arange(count) % 2
    noise = np.random.default_rng(seed).integers(0, 20, (count, *shape))
    images = noise + (30 + 170 * light).reshape(-1, *[1] * len(shape))
    return images.astype(np.uint8), np.array(["dark", "light"])[light]


def make_vectors(count=400, seed=0):
    """Return correlated normal pairs in awkward units."""
    first, second = np.random.default_rng(seed).normal(size=(2, count))
    return np.stack([1e4 + 50 * first, 1e-3 * (0.8 * first + 0.6 * second)], axis=1)


def write_image_directory(directory, images, labels):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (directory / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / label / f"{index}.png")
    return directory


def load_final_state(run):
    return load_file(max((run / "checkpoints").glob("step-*")))
