"""Measure how well guided Fashion-MNIST samples fit their class, and draw the docs' pictures.

A small CNN, trained here on clean images and independent of either guide, measures accuracy.
Variety is the standard deviation of pixels within a class, relative to that in real test images.

    python benchmarks/guidance.py RUN CLASSIFIER [--pictures docs/images]
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import fashion
import numpy as np
import torch
from torch import nn

import backdrift
from backdrift.data.images.pictures import draw_grid
from backdrift.runtime.logging import logger

CLASS_NAMES = np.array(sorted(fashion.CLASSES.split()))
SCALES = {"classifier-free": [0, 1, 1.5, 2, 3, 5], "classifier": [0, 1, 2, 4, None, 16]}
"""None is the default scale."""


def train_evaluation_classifier(
    images: np.ndarray, names: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    def create_stage(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()]

    def scale_pixels(pixels: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(pixels)[:, None] / 255

    torch.manual_seed(0)
    head = nn.Flatten(), nn.Linear(64 * 49, 128), nn.ReLU(), nn.Linear(128, 10)
    network = nn.Sequential(*create_stage(1, 32), *create_stage(32, 64), *head)
    network.to(memory_format=torch.channels_last)
    x = scale_pixels(images)
    y = torch.from_numpy(np.searchsorted(CLASS_NAMES, names))
    batches = torch.cat([torch.randperm(len(x)) for _ in range(3)]).split(128)
    optimizer = torch.optim.AdamW(network.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, len(batches))
    for rows in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(x[rows]), y[rows]).backward()
        optimizer.step()
        scheduler.step()
    network.eval().requires_grad_(False)

    def predict_classes(pixels: np.ndarray) -> np.ndarray:
        logits = torch.cat([network(batch) for batch in scale_pixels(pixels).split(500)])
        return CLASS_NAMES[logits.argmax(1)]

    return predict_classes


def compute_class_deviation(images: np.ndarray, names: np.ndarray) -> float:
    return np.mean([images[names == name].var(0, ddof=1).mean() for name in CLASS_NAMES]) ** 0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run")
    parser.add_argument("classifier")
    parser.add_argument("--pictures", type=Path, default=Path())
    arguments = parser.parse_args()
    logger.setLevel("WARNING")
    model = backdrift.load(arguments.run)
    predict_classes = train_evaluation_classifier(*fashion.read_split("train"))
    real, names = fashion.read_split("test")
    accuracy = (predict_classes(real) == names).mean()
    print(f"The evaluation classifier's accuracy on real test images is {accuracy:.1%}.\n")
    print("| Guidance | Scale | In the class | Variety |\n|---|---|---|---|")
    labels = np.tile(CLASS_NAMES, 50)
    for kind, scales in SCALES.items():
        guide = arguments.classifier if kind == "classifier" else None
        rows = []
        for scale in scales:
            samples = model.sample(
                len(labels), label=labels, guidance=scale, classifier=guide, seed=0
            )
            variety = compute_class_deviation(samples, labels) / compute_class_deviation(
                real, names
            )
            accuracy = (predict_classes(samples) == labels).mean()
            name = "default" if scale is None else scale
            print(f"| {kind} | {name} | {accuracy:.1%} | {variety:.0%} |")
            rows.append(samples[:10])
        draw_grid(np.concatenate(rows)[:, None], 10).save(
            arguments.pictures / f"guidance-{kind}.png"
        )

    originals = real[:12]
    gaps = np.zeros((12, 28, 28), bool)
    gaps[:4, 14:] = True
    gaps[4:8, :, 14:] = True
    gaps[8:, 7:21, 7:21] = True
    rows = [
        originals,
        np.where(gaps, 128, originals),
        *(model.fill(originals, gaps, seed=s) for s in (0, 1)),
    ]
    draw_grid(np.concatenate(rows)[:, None], 12).save(arguments.pictures / "inpainting.png")


if __name__ == "__main__":
    main()
