"""Fill the gaps of images of any size with a model of one size.

Each image is scaled as in training but not cropped. The model fills windows along the longer side
of this canvas, and the result is scaled back and copied into the gaps only.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

from backdrift.data.images.color_conversion import ColorConversion
from backdrift.data.images.rasters import cast_values
from backdrift.data.images.resizing import resize_float, resize_nearest
from backdrift.runtime.errors import require

type Inpaint = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps values and gaps, both of shape (count, *layout.shape), to filled values."""

MAX_WINDOWS_PER_IMAGE = 256
MIN_KNOWN_FRACTION = 0.5
"""A canvas pixel is known if at least this fraction of the area that it covers is."""


@dataclass
class Canvas:
    """An image in the model's channels, units and scale.

    Attributes:
        pixels, gaps: Shape (height, width, channels). One side equals the model's.
    """

    pixels: np.ndarray
    gaps: np.ndarray
    conversion: ColorConversion
    is_label_map: bool

    @classmethod
    def from_image(
        cls,
        pixels: np.ndarray,
        gaps: np.ndarray,
        conversion: ColorConversion,
        keeps_size: bool = False,
    ) -> Self:
        """Scale pixels and gaps of shape (height, width, samples). Gap values have no effect."""
        target = conversion.target
        if not conversion.preserves_channels:
            gaps = gaps.any(axis=2, keepdims=True)
        if gaps.all():
            converted = np.zeros((*pixels.shape[:2], target.channel_count), target.layout.dtype)
        else:
            # A known pixel is a placeholder that every conversion accepts.
            known_index = np.unravel_index(gaps.any(axis=2).argmin(), gaps.shape[:2])
            placeholder = np.where(gaps[known_index], pixels.dtype.type(0), pixels[known_index])
            converted = conversion.convert_pixels(np.where(gaps, placeholder, pixels))
        gaps = np.broadcast_to(gaps, converted.shape)
        is_label_map = target.is_label_map(converted)
        scale = 1 if keeps_size else min(np.divide(pixels.shape[:2], target.size))
        size = (round(pixels.shape[0] / scale), round(pixels.shape[1] / scale))
        require(
            keeps_size or 2 * max(np.divide(size, target.size)) <= MAX_WINDOWS_PER_IMAGE,
            f"An image of {pixels.shape[0]}×{pixels.shape[1]} is too elongated for a model of "
            f"{target.size[0]}×{target.size[1]}. Crop it around the gaps.",
        )
        if size != pixels.shape[:2] and is_label_map:
            converted = resize_nearest(converted, size)
            gaps = resize_nearest(gaps, size)
        elif size != pixels.shape[:2]:
            method = Image.Resampling.BOX if scale > 1 else Image.Resampling.BILINEAR
            known_fraction = resize_float(~gaps, size, method)
            total = resize_float(np.where(gaps, 0, converted), size, method)
            gaps = known_fraction < MIN_KNOWN_FRACTION
            converted = total / np.where(gaps, 1, known_fraction)
        return cls(
            cast_values(converted, target.layout.dtype), gaps.copy(), conversion, is_label_map
        )

    def find_next_window(self) -> tuple[slice, slice]:
        """Return the model-sized window that holds the first gap, with context around it."""
        window = []
        for axis, length in enumerate(self.conversion.target.size):
            indices = np.flatnonzero(self.gaps.any(axis=(1 - axis, 2)))
            first = indices[0] if len(indices) else 0
            covered = indices[indices < first + length]
            extent = covered[-1] + 1 - first if len(covered) else 0
            start = first - (length - extent) // 2
            if extent == length:  # The gap needs several windows, which overlap by half.
                start = first - length // 2
            start = min(max(start, 0), self.gaps.shape[axis] - length)
            window.append(slice(start, start + length))
        return window[0], window[1]

    def paste_into(self, pixels: np.ndarray, gaps: np.ndarray) -> None:
        """Overwrite the gaps of the original pixels, shape (height, width, samples)."""
        size = (pixels.shape[0], pixels.shape[1])
        generated = self.pixels
        if size != generated.shape[:2] and self.is_label_map:
            generated = resize_nearest(generated, size)
        elif size != generated.shape[:2]:
            generated = resize_float(generated, size, Image.Resampling.BICUBIC)
            generated.clip(self.pixels.min((0, 1)), self.pixels.max((0, 1)), out=generated)
        selected = gaps.any(axis=2)
        if selected.any():
            restored = self.conversion.restore_pixels(generated[selected][None])[0]
            pixels[selected] = np.where(gaps[selected], restored, pixels[selected])


def fill_canvases(canvases: list[Canvas], inpaint: Inpaint, keeps_batch: bool) -> None:
    """Fill every canvas in place, one window of each at a time.

    Args:
        canvases: At least one, all for the same model.
        inpaint: Fills a batch of windows.
        keeps_batch: Whether every call of `inpaint` needs one window of every canvas.
    """
    axes = canvases[0].conversion.target.axes
    batch = canvases
    while any(canvas.gaps.any() for canvas in batch):
        windows = [(canvas, canvas.find_next_window()) for canvas in batch]
        values = np.stack([axes.from_pixels(canvas.pixels[window]) for canvas, window in windows])
        gaps = np.stack([axes.from_pixels(canvas.gaps[window]) for canvas, window in windows])
        for (canvas, window), filled in zip(windows, inpaint(values, gaps), strict=True):
            canvas.pixels[window] = axes.to_pixels(filled)
            canvas.gaps[window] = False
        batch = [canvas for canvas in batch if keeps_batch or canvas.gaps.any()]
