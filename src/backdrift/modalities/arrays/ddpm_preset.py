"""The `ddpm` preset: the network, process and optimizer of Ho et al. 2020."""

from backdrift.data.arrays.layout import Layout
from backdrift.data.dataset import Values
from backdrift.gaussian import GaussianDiffusion, Schedule
from backdrift.modalities.arrays.scaled_arrays import ScaledArrayCodec
from backdrift.modalities.design import Design, Job
from backdrift.modalities.unet_design import choose_ddpm_unet_size
from backdrift.networks.ddpm import DDPMUNet
from backdrift.run_config import Recipe
from backdrift.serialization.components import ComponentConfig

MIN_LARGE_SIDE = 256
"""From this image size, the paper's CelebA-HQ and LSUN settings replace those of CIFAR-10."""


def fit_codec(values: Values, layout: Layout) -> ScaledArrayCodec:
    """Map the data's range to [-1, 1], as the paper does. The range of uint8 is always 0 to 255."""
    fitted = ScaledArrayCodec.fit(values, layout)
    low, high = fitted.get_dtype_range() if layout.dtype == "uint8" else fitted.get_value_range()
    return ScaledArrayCodec.from_range(layout, low, high, fitted.is_integer)


def build_design(codec: ScaledArrayCodec, job: Job, out_channels: int) -> Design:
    """Return the preset's design, before the user's process settings are applied.

    Args:
        codec: Encodes examples of shape (channels, height, width).
        job: Supplies the class count and the user's `network_size`.
        out_channels: The number of channels that the network returns.
    """
    channels, *sides = codec.encoded_shape
    is_large = max(sides, default=0) >= MIN_LARGE_SIDE
    size = choose_ddpm_unet_size(sides, is_large) if sides else {}
    ends = {"channels": channels, "out_channels": out_channels, "classes": job.class_count}
    network = ComponentConfig(DDPMUNet, **ends, **job.override_size(DDPMUNet, size))
    recipe = Recipe(
        batch_size=64 if is_large else 128,
        learning_rate=2e-5 if is_large else 2e-4,
        optimizer="adamw",
        warmup_steps=5000,
        decay_fraction=0,
        ema_max_decay=0.9999,
        ema_power=9,
        bfloat16_devices=(),
        flip=codec.layout.is_image,
        steps=800_000,
    )
    return Design(_build_process(codec, is_large), network, recipe)


def _build_process(codec: ScaledArrayCodec, is_large: bool) -> GaussianDiffusion:
    return GaussianDiffusion(
        Schedule.linear(),
        "eps",
        variance="small" if is_large else "large",
        levels=codec.get_levels(),
        clip=codec.is_integer,
        clock="timestep",
        decoder_variance="posterior",
    )
