"""A Fréchet distance on the features of a small classifier. It is not FID: it needs no download."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

WIDTHS = (32, 64, 128)
BATCH_SIZE = 256
PEAK_LEARNING_RATE = 4e-3
MAX_SHIFT = 3


def encode_images(images: np.ndarray, device: str) -> Tensor:
    """Convert uint8 (count, height, width, channels) to (count, channels, ...) in [-1, 1]."""
    return torch.from_numpy(images).to(device).permute(0, 3, 1, 2) / 127.5 - 1


def flip_randomly(x: Tensor) -> Tensor:
    is_flipped = torch.rand(len(x), 1, 1, 1, device=x.device) < 0.5
    return torch.where(is_flipped, x.flip(-1), x)


def create_classifier(channel_count: int, class_count: int) -> nn.Sequential:
    """Return a convolutional network whose last layer maps the features to logits."""
    layers = []
    for width in WIDTHS:
        for input_width in (channel_count, width):
            convolution = nn.Conv2d(input_width, width, 3, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm2d(width), nn.ReLU()]
        layers.append(nn.MaxPool2d(2))
        channel_count = width
    head = nn.Linear(WIDTHS[-1], class_count)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


def train_classifier(
    classifier: nn.Sequential, images: np.ndarray, labels: np.ndarray, step_count: int, device: str
) -> None:
    data = encode_images(images, device)
    targets = torch.from_numpy(labels).long().to(device)
    optimizer = torch.optim.AdamW(classifier.train().parameters(), weight_decay=0.05)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, PEAK_LEARNING_RATE, step_count)
    for _ in range(step_count):
        indices = torch.randint(len(data), (BATCH_SIZE,), device=device)
        shifts = torch.randint(-MAX_SHIFT, MAX_SHIFT + 1, (2,)).tolist()
        logits = classifier(flip_randomly(data[indices]).roll(shifts, (2, 3)))
        F.cross_entropy(logits, targets[indices], label_smoothing=0.1).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()


@torch.no_grad()
def compute_outputs(network: nn.Module, images: np.ndarray) -> Tensor:
    """Return the network's outputs in evaluation mode: float64, on the CPU."""
    batches = encode_images(images, next(network.parameters()).device).split(BATCH_SIZE)
    return torch.cat([network.eval()(batch) for batch in batches]).cpu().double()


def compute_distance(classifier: nn.Sequential, images: np.ndarray, reference: np.ndarray) -> float:
    """Return |μ₁ - μ₂|² + tr(Σ₁ + Σ₂ - 2 (Σ₁ Σ₂)^½) of the two sets' features."""
    first = compute_outputs(classifier[:-1], images)
    second = compute_outputs(classifier[:-1], reference)
    first_covariance = first.T.cov()
    second_covariance = second.T.cov()
    eigenvalues = torch.linalg.eigvals(first_covariance @ second_covariance).real.clamp(min=0)
    mean_term = (first.mean(0) - second.mean(0)).square().sum()
    trace = (first_covariance + second_covariance).trace()
    return float(mean_term + trace - 2 * eigenvalues.sqrt().sum())
