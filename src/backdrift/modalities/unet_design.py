"""The sizes and recipes that Gaussian and categorical U-Nets share."""

import math
from collections.abc import Sequence

from backdrift.modalities.design import Job
from backdrift.networks.unet import UNetSize, choose_unet_size
from backdrift.run_config import Recipe

REFERENCE_AREA = 32 * 32
DDPM_ATTENTION_RESOLUTION = 16

CUDA_BUDGET_FACTOR = 20
"""Captured steps suit a far larger U-Net than eager ones: full blocks from 40 s at 32×32."""


def choose_default_unet_size(shape: Sequence[int], job: Job) -> UNetSize:
    """Return the size that suits examples of `shape`, and the job's device and budget."""
    factor = CUDA_BUDGET_FACTOR if job.device_type == "cuda" else 1
    return choose_unet_size(shape, factor * job.seconds, job.is_accelerated)


def choose_unet_recipe(shape: Sequence[int], job: Job) -> Recipe:
    """Return the recipe for examples of `shape`. Large images get small batches."""
    inverse_area = REFERENCE_AREA / math.prod(shape[1:])
    if job.is_accelerated:
        reference_batch_size = 128
        max_batch_size = 256
    else:
        # Once there is time for enough steps, a larger batch spends less of it in the optimizer.
        is_long = job.seconds * inverse_area >= 30 and len(job.values) >= 2000
        reference_batch_size = 64 if is_long else 32
        max_batch_size = 64
    batch_size = 2 ** round(math.log2(reference_batch_size * math.sqrt(inverse_area)))
    return Recipe(min(max(batch_size, 4), max_batch_size), learning_rate=5e-3, weight_decay=0.03)


def choose_ddpm_unet_size(sides: Sequence[int], is_large: bool = False) -> dict[str, object]:
    """Return `DDPMUNet`'s size arguments, with attention at the resolution nearest to 16×16.

    Args:
        sides: The image's height and width.
        is_large: Start from the paper's network for 256×256 images instead of CIFAR-10.
    """
    mean_side = math.prod(sides) ** (1 / len(sides))
    level = max(0, round(math.log2(mean_side / DDPM_ATTENTION_RESOLUTION)))
    multipliers = [1, 1, 2, 2, 4, 4] if is_large else [1, 2, 2, 2]
    multipliers += multipliers[-1:] * (level + 1 - len(multipliers))
    dropout = 0.0 if is_large else 0.1
    return {"multipliers": multipliers, "attention_level": level, "dropout": dropout}
