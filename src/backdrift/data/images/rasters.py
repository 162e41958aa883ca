"""Decoded images, and the grouping of their planes into examples."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from backdrift.data.arrays.layout import Layout

type EncoderOptions = dict[str, Any]
"""Keyword arguments of `Image.save` or `tifffile.imwrite`."""

COLOR_MODES = frozendict({1: "L", 2: "LA", 3: "RGB", 4: "RGBA"})
"""The mode of a gray or color image, by its channel count."""

MULTICHANNEL = "multichannel"
"""The mode of channels that have no color interpretation."""

TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_FLIPPED_AXES = frozendict({2: (-2,), 3: (-3, -2), 4: (-3,), 6: (-2,), 7: (-3, -2), 8: (-3,)})


@dataclass(frozen=True)
class Header:
    """The shape of an image's pixels, and their interpretation.

    Attributes:
        size: The height and width, after EXIF rotation.
        mode: A value of COLOR_MODES, "P", "CMYK" or MULTICHANNEL, at any bit depth.
        sample_count: The number of values in each pixel of one plane.
        plane_shape, plane_axes: The axes that count planes, with tifffile's letter for each.
        palette: Four RGBA bytes for each index, in mode "P".
        color_key: The color that a PNG declares transparent.
        white_level: The value of white, if the file declares it.
        skipped_page_count: The number of TIFF pages whose shape differs from the first page's.
    """

    size: tuple[int, int]
    dtype: str
    mode: str
    sample_count: int
    plane_shape: tuple[int, ...] = ()
    plane_axes: str = ""
    palette: bytes | None = None
    color_key: int | tuple[int, ...] | None = None
    icc_profile: bytes | None = None
    white_level: int | None = None
    is_animation: bool = False
    skipped_page_count: int = 0

    @property
    def has_color(self) -> bool:
        return self.mode in ("RGB", "RGBA", "P", "CMYK")

    @property
    def has_alpha(self) -> bool:
        if self.palette is not None:
            return min(self.palette[3::4]) < 255
        # In 16-bit data a color key marks a no-data value, which is kept as a value.
        return self.mode in ("LA", "RGBA") or (self.color_key is not None and self.dtype == "uint8")


@dataclass(frozen=True)
class Metadata:
    """What a file holds besides its pixels, and keeps when it is written again.

    Attributes:
        is_bilevel: Whether it has one bit for each pixel.
        text: The text chunks of a PNG file.
        tiff_options: The arguments of `tifffile.imwrite` that reproduce a TIFF file's tags.
    """

    is_bilevel: bool = False
    dpi: tuple[float, float] | None = None
    exif: bytes | None = None
    text: Mapping[str, str] = field(default_factory=dict)
    tiff_options: EncoderOptions = field(default_factory=dict)


@dataclass(frozen=True)
class Raster:
    """One decoded file.

    Attributes:
        pixels: Shape (*plane_shape, height, width, sample_count).
    """

    header: Header
    pixels: np.ndarray
    metadata: Metadata = field(default_factory=Metadata)


@dataclass(frozen=True)
class PlaneGrouping:
    """The division of a file's plane axes into those that count examples and channels.

    Attributes:
        channel_axis_count: How many plane axes are channels: any C axis, then the innermost others.
    """

    header: Header
    channel_axis_count: int

    @property
    def example_shape(self) -> tuple[int, ...]:
        return self._ordered_shape[: len(self.header.plane_shape) - self.channel_axis_count]

    @property
    def example_count(self) -> int:
        return math.prod(self.example_shape)

    @property
    def channel_plane_count(self) -> int:
        return math.prod(self.header.plane_shape) // self.example_count

    @property
    def example_header(self) -> Header:
        """The header of one example, whose planes have become samples."""
        if not self.header.plane_shape:
            return self.header
        if self.channel_plane_count == 1:
            return replace(self.header, plane_shape=(), plane_axes="")
        sample_count = self.channel_plane_count * self.header.sample_count
        return Header(self.header.size, self.header.dtype, MULTICHANNEL, sample_count)

    def split_examples(self, pixels: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the examples of a raster's pixels, each of shape (height, width, channels)."""
        if not self.header.plane_shape:
            yield pixels
            return
        ordered = np.moveaxis(pixels, self._axis_order, range(len(self._axis_order)))
        for index in np.ndindex(self.example_shape):
            planes = ordered[index].reshape(-1, *pixels.shape[-3:])
            yield np.moveaxis(planes, 0, 2).reshape(*pixels.shape[-3:-1], -1)

    def merge_examples(self, examples: list[np.ndarray]) -> np.ndarray:
        """Invert `split_examples`."""
        size = examples[0].shape[:2]
        stacked = np.stack(examples).reshape(len(examples), *size, self.channel_plane_count, -1)
        ordered = np.moveaxis(stacked, 3, 1).reshape(*self._ordered_shape, *size, -1)
        return np.moveaxis(ordered, range(len(self._axis_order)), self._axis_order)

    @property
    def _axis_order(self) -> list[int]:
        axes = self.header.plane_axes
        return sorted(range(len(axes)), key=lambda axis: axes[axis] == "C")

    @property
    def _ordered_shape(self) -> tuple[int, ...]:
        return tuple(self.header.plane_shape[axis] for axis in self._axis_order)


@dataclass(frozen=True)
class ImageAxes:
    """The axis order of a user's image array, at any height and width.

    Attributes:
        position_axes: The indices of the height and width axes.
        channel_shape: The lengths of the other axes.
    """

    position_axes: tuple[int, ...]
    channel_shape: tuple[int, ...]

    @classmethod
    def from_layout(cls, layout: Layout) -> Self:
        indices = range(len(layout.shape))
        positions = layout.position_axes or tuple(
            axis for axis in indices if axis != layout.channel_axis
        )
        return cls(positions, tuple(layout.shape[i] for i in indices if i not in positions))

    @classmethod
    def from_channel_count(cls, channel_count: int) -> Self:
        """Return the order YX for one channel, and YXC for more."""
        return cls((0, 1), (channel_count,) if channel_count > 1 else ())

    @property
    def channel_count(self) -> int:
        return math.prod(self.channel_shape)

    def get_shape(self, size: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of an image of this height and width."""
        return self.from_pixels(np.broadcast_to(False, (*size, self.channel_count))).shape

    def to_pixels(self, image: np.ndarray) -> np.ndarray:
        """Return the image with shape (height, width, channels)."""
        moved = np.moveaxis(image, self.position_axes, (0, 1))
        return moved.reshape(*moved.shape[:2], -1)

    def from_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Invert `to_pixels`."""
        image = pixels.reshape(*pixels.shape[:2], *self.channel_shape)
        if self.position_axes == (0, 1):
            return image
        return np.moveaxis(image, (0, 1), self.position_axes)


def get_array_header(pixels: np.ndarray, is_color: bool = True) -> Header:
    """Return the header of an array of shape (height, width, channels).

    Args:
        is_color: Whether 2 to 4 channels are LA, RGB and RGBA.
    """
    height, width, channel_count = pixels.shape
    has_mode = channel_count == 1 or (is_color and channel_count in COLOR_MODES)
    mode = COLOR_MODES[channel_count] if has_mode else MULTICHANNEL
    return Header((height, width), pixels.dtype.name, mode, channel_count)


def apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Rotate and flip pixels of shape (..., height, width, samples) by an EXIF orientation."""
    if orientation in TRANSPOSED_ORIENTATIONS:
        pixels = pixels.swapaxes(-3, -2)
    return np.flip(pixels, _FLIPPED_AXES.get(orientation, ()))


def cast_values(values: np.ndarray, dtype: str) -> np.ndarray:
    """Convert to `dtype`, rounding and clipping where that is an integer or boolean type."""
    if values.dtype == dtype or np.dtype(dtype).kind == "f" or np.can_cast(values.dtype, dtype):
        return values.astype(dtype, copy=False)
    if dtype == "bool":
        return values > 0.5
    limits = np.iinfo(dtype)
    if values.dtype.kind == "f":
        values = np.floor(values + 0.5)
    clipped: np.ndarray = values.clip(limits.min, limits.max)
    return clipped.astype(dtype)
