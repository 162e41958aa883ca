"""Resize images of any dtype and channel count."""

import numpy as np
from PIL import Image, ImageOps


def resize_and_crop(pixels: np.ndarray, size: tuple[int, int], is_color: bool) -> np.ndarray:
    """Scale (height, width, channels) pixels bicubically to cover `size`, and crop the center.

    Args:
        is_color: Whether 2 to 4 channels are LA, RGB and RGBA.
    """
    if pixels.dtype == np.uint8 and is_color and pixels.shape[2] in (2, 3, 4):
        images = [Image.fromarray(pixels)]  # Pillow weights colors by alpha.
    else:
        dtype = np.uint8 if pixels.dtype == np.uint8 else np.float32
        images = [Image.fromarray(plane.astype(dtype)) for plane in np.unstack(pixels, axis=2)]
    method = Image.Resampling.BICUBIC
    return np.dstack([ImageOps.fit(image, size[::-1], method) for image in images])


def resize_nearest(
    pixels: np.ndarray, size: tuple[int, int], scale: float | None = None
) -> np.ndarray:
    """Resize (height, width, channels) pixels of any dtype by nearest-neighbor sampling.

    Args:
        scale: Input pixels per output pixel, about the center. By default nothing is cropped.
    """
    indices = []
    for old_length, new_length in zip(pixels.shape[:2], size, strict=True):
        offsets = np.arange(new_length) + (1 - new_length) / 2
        indices.append((old_length / 2 + offsets * (scale or old_length / new_length)).astype(int))
    resized: np.ndarray = pixels[np.ix_(*indices)]
    return resized


def resize_float(pixels: np.ndarray, size: tuple[int, int], method: Image.Resampling) -> np.ndarray:
    """Resize each channel of (height, width, channels) pixels, and return float32."""
    planes = (Image.fromarray(plane.astype(np.float32)) for plane in np.unstack(pixels, axis=2))
    return np.dstack([plane.resize(size[::-1], method) for plane in planes])
