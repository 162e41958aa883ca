"""Interpret a codec's examples as images, and convert them to 8 bits for display."""

import numpy as np

from backdrift.data.images.color_conversion import infer_white_level
from backdrift.data.images.image_target import ImageTarget
from backdrift.data.images.rasters import COLOR_MODES
from backdrift.modalities.arrays.codec import ArrayCodec
from backdrift.runtime.errors import require

MAX_STRETCHED_VALUE = 31
"""8-bit data with no higher value would look black, so its contrast is stretched for display."""


def create_image_target(codec: ArrayCodec) -> ImageTarget:
    """Return the size, channels and units of the codec's images, or raise if it has none."""
    require(codec.layout.is_image, f"The model takes {codec.describe()}, not images.")
    dtype = np.dtype(codec.layout.dtype)
    white_level = infer_white_level(*codec.get_value_range(), is_float=dtype.kind == "f")
    if codec.has_8_bit_values or dtype == np.uint8:
        white_level = 255
    elif dtype.kind == "b":
        white_level = 1
    elif dtype != np.uint16 and white_level != 1:
        white_level = None
    return ImageTarget(
        codec.layout,
        white_level,
        is_categorical=codec.symbol_count > 0,
        palette=None if codec.palette is None else bytes(codec.palette),
        ignores_profiles=codec.ignores_profiles,
    )


def is_drawable(codec: ArrayCodec) -> bool:
    """Return whether the examples are images of at most four channels."""
    return codec.layout.is_image and codec.encoded_shape[0] in COLOR_MODES


def convert_to_8_bit(codec: ArrayCodec, samples: np.ndarray) -> np.ndarray:
    """Map the training data's range to [0, 255], unless the values are 8-bit pixels already.

    Args:
        codec: Describes the units of `samples`.
        samples: A result of `sample` or `fill`.

    Returns:
        uint8 L, LA, RGB or RGBA pixels, shape (count, channels, height, width).
    """
    target = create_image_target(codec)
    axes = target.get_sample_axes(samples)
    pixels = np.stack([axes.to_pixels(sample) for sample in samples])
    low, high = codec.get_value_range()
    if codec.palette is not None and axes.channel_count == 1:
        colors = np.array(codec.palette, np.uint8).reshape(-1, 4)
        pixels = colors.take(pixels[..., 0].astype(int), axis=0, mode="clip")[..., :3]
    elif not codec.has_8_bit_values or high <= MAX_STRETCHED_VALUE:
        pixels = (255 * (pixels.astype(np.float64) - low) / (high - low or 1)).round()
    if not target.is_color:  # The first three channels are drawn as red, green and blue.
        pixels = np.pad(pixels, ((0, 0), (0, 0), (0, 0), (0, 1)))[..., :3]
    return np.moveaxis(pixels.clip(0, 255).astype(np.uint8), 3, 1)
