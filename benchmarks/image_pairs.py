"""Restore held-out photographs, beside a regression U-Net that trains for as long.

DATA holds train/ and test/ directories of photographs, as BSDS500's images do. Both models see the
same pairs. The regression U-Net is Backdrift's own network and optimizer with a squared-error loss.
"""

import argparse
import copy
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F

import backdrift
from backdrift.data.images.pictures import draw_grid
from backdrift.evaluation.distances import compute_kernel_distance
from backdrift.evaluation.vision import load_feature_extractor
from backdrift.modalities.arrays.pair_checks import POINTWISE_DRAW_COUNT, compute_coverage
from backdrift.modalities.arrays.summaries import color_uncertainty
from backdrift.modalities.arrays.tiling import TiledNetwork
from backdrift.networks.unet import UNet
from backdrift.run_config import Recipe
from backdrift.training.muon import Muon

NOISE_STD = 25
SCALE = 4
FEATURE_SIDE = 168
TEST_SIDE = 88
CROP_SIDE = 48
REGRESSION_SIZE = {"widths": [32, 48, 64], "depths": [1, 1, 1], "patch": 1, "lean": True}
REGRESSION_RECIPE = Recipe(batch_size=8, learning_rate=7e-3, weight_decay=0.03)


def read_photographs(directory: Path, count: int | None = None) -> list[np.ndarray]:
    paths = sorted(p for p in directory.iterdir() if p.suffix.lower() in (".jpg", ".png"))
    images = (np.asarray(Image.open(path).convert("RGB")) for path in paths[:count])
    return [
        image[: len(image) // SCALE * SCALE, : image.shape[1] // SCALE * SCALE] for image in images
    ]


def crop_center(image: np.ndarray) -> np.ndarray:
    top, left = ((side - TEST_SIDE) // 2 for side in image.shape[:2])
    return image[top : top + TEST_SIDE, left : left + TEST_SIDE]


def degrade_image(image: np.ndarray, task: str, rng: np.random.Generator) -> np.ndarray:
    if task == "denoise":
        return (image + rng.normal(0, NOISE_STD, image.shape)).round().clip(0, 255).astype(np.uint8)
    size = (image.shape[1] // SCALE, image.shape[0] // SCALE)
    return np.asarray(Image.fromarray(image).resize(size, Image.Resampling.BICUBIC))


def enlarge_image(image: np.ndarray, like: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(image).resize(like.shape[1::-1], Image.Resampling.BICUBIC))


def to_tensor(images: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(images).movedim(-1, 1) / 64 - 2


def train_regression(clean, given, seconds, size=REGRESSION_SIZE, recipe=REGRESSION_RECIPE):
    """Return a function from enlarged conditions to their restorations, both in 8-bit units."""
    start = time.perf_counter()
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    pairs = [
        np.dstack([image, enlarge_image(g, image)]) for image, g in zip(clean, given, strict=True)
    ]
    scale = np.mean([np.std(pair[..., :3] / 64 - pair[..., 3:] / 64) for pair in pairs[:32]])
    network = UNet(3, 3, anchored=False, **size)
    ema_network = copy.deepcopy(network).requires_grad_(False)
    optimizer = Muon(network, weight_decay=recipe.weight_decay)
    step = 0
    while (progress := (time.perf_counter() - start) / seconds) < 1:
        step += 1
        crops = []
        for index in rng.integers(len(pairs), size=recipe.batch_size):
            top, left = SCALE * rng.integers(
                (np.array(pairs[index].shape[:2]) - CROP_SIDE) // SCALE + 1
            )
            crops.append(pairs[index][top : top + CROP_SIDE, left : left + CROP_SIDE])
        targets, inputs = to_tensor(np.stack(crops)).chunk(2, dim=1)
        for group in optimizer.param_groups:
            group["lr"] = recipe.compute_learning_rate(step, progress)
        optimizer.zero_grad()
        F.mse_loss(network(inputs, torch.zeros(len(inputs))), (targets - inputs) / scale).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), recipe.clip_norm)
        optimizer.step()
        for average, current in zip(ema_network.parameters(), network.parameters(), strict=True):
            average.lerp_(current.detach(), 1 - recipe.compute_ema_decay(step))

    @torch.no_grad()
    def restore_images(enlarged: np.ndarray) -> np.ndarray:
        # Its position embedding and pooling know only the crops' size, so it too runs in tiles.
        tiled = TiledNetwork(ema_network, (CROP_SIDE, CROP_SIDE), SCALE, ())
        inputs = to_tensor(enlarged)
        restored = inputs + scale * tiled(inputs, torch.zeros(len(inputs)), None)
        return ((restored + 2) * 64).clamp(0, 255).movedim(1, -1).numpy()

    return restore_images


def train_diffusion(clean, given, minutes: float, run: Path) -> backdrift.Model:
    with tempfile.TemporaryDirectory() as temporary:
        for name, images in (("clean", clean), ("given", given)):
            Path(temporary, name).mkdir()
            for index, image in enumerate(images):
                Image.fromarray(image).save(Path(temporary, name, f"{index}.png"), compress_level=1)
        return backdrift.train(
            Path(temporary, "clean"),
            run,
            condition=Path(temporary, "given"),
            minutes=minutes,
            overwrite=True,
        )


def compute_psnr(images: np.ndarray, truth: np.ndarray) -> float:
    errors = np.square(images - truth.astype(float)).mean((1, 2, 3))
    return float(np.mean(10 * np.log10(255**2 / errors)))


def print_results(truth: np.ndarray, outputs: dict[str, np.ndarray]) -> None:
    """Print each output's PSNR, and its distances from the real images in DINOv2 features."""
    extract_features = load_feature_extractor("facebook/dinov2-small", FEATURE_SIDE, "cpu")

    @torch.no_grad()
    def embed_images(images: np.ndarray) -> np.ndarray:
        return (
            extract_features(torch.from_numpy(images).movedim(-1, 1).float() / 255).double().numpy()
        )

    real = embed_images(truth)
    half = len(truth) // 2
    print("| Output | PSNR | Distance from its real image | Kernel distance |\n|---|---|---|---|")
    for name, images in outputs.items():
        features = embed_images(images)
        paired = np.linalg.norm(features - real, axis=1).mean()
        # Each half is compared with the other half's real images, which show other scenes.
        kernel = compute_kernel_distance(features[:half], real[half:])
        kernel += compute_kernel_distance(features[half:], real[:half])
        print(f"| {name} | {compute_psnr(images, truth):.2f} | {paired:.1f} | {kernel / 2:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("task", choices=["denoise", "enlarge"])
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--images", type=int, default=24, help="How many test images.")
    parser.add_argument("--run", type=Path, default=Path("build/image-pairs"))
    parser.add_argument("--picture", type=Path)
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    clean = read_photographs(arguments.data / "train")
    given = [degrade_image(image, arguments.task, rng) for image in clean]
    truth = np.stack(
        list(map(crop_center, read_photographs(arguments.data / "test", arguments.images)))
    )
    conditions = np.stack([degrade_image(image, arguments.task, rng) for image in truth])
    enlarged = np.stack([enlarge_image(image, truth[0]) for image in conditions])

    model = train_diffusion(clean, given, arguments.minutes, arguments.run)
    regression = train_regression(clean, given, 60 * arguments.minutes)(enlarged)
    start = time.perf_counter()
    summary = model.summarize(condition=conditions, seed=0)
    print(f"The summaries of {len(truth)} images took {time.perf_counter() - start:.0f} s.")
    draws = model.sample(condition=conditions, draws=POINTWISE_DRAW_COUNT, seed=0)
    draws = draws.reshape(len(truth), -1, *truth.shape[1:])
    outputs = {
        "condition": enlarged,
        "regression U-Net": regression,
        "`summarize`: mean of 16 draws": summary.mean,
        f"mean of {POINTWISE_DRAW_COUNT} independent draws": draws.mean(1),
        "one draw": draws[:, 0],
    }
    print_results(truth, outputs)
    print(f"90% intervals cover {compute_coverage(truth, draws).mean():.1%} of the values.")
    if arguments.picture:
        maps = np.stack(list(map(color_uncertainty, summary.std)))
        rows = np.stack([enlarged, draws[:, 0], summary.mean.round(), maps, truth], axis=1)[:2]
        cells = np.moveaxis(np.concatenate(rows), 3, 1).astype(np.uint8)
        draw_grid(cells, rows.shape[1]).save(arguments.picture)


if __name__ == "__main__":
    main()
