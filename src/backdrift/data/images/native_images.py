"""Images at their own sizes, and crops of them."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from backdrift.data import cache
from backdrift.data.images.color_conversion import ColorConversion
from backdrift.data.images.image_decoding import DECODING_ERRORS, read_raster
from backdrift.data.images.image_sources import ImageEntry
from backdrift.data.images.image_target import ImageTarget
from backdrift.data.images.rasters import ImageAxes, PlaneGrouping, cast_values
from backdrift.runtime.errors import InputError, require

type Size = tuple[int, int]


class CorruptImageError(InputError):
    """A file whose header is readable cannot be decoded."""


class Pixels(Protocol):
    """An array of shape (height, width, channels), or a `LazyPixels`."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, index: slice, /) -> np.ndarray: ...


@dataclass(frozen=True)
class LazyPixels:
    """An image that is decoded whenever it is indexed."""

    shape: tuple[int, ...]
    load: Callable[[], np.ndarray]

    def __getitem__(self, index: slice, /) -> np.ndarray:
        return self.load()[index]


@dataclass(frozen=True)
class Crops:
    """Windows of one size from images of any size. It is indexed as an array of them would be.

    Attributes:
        images: Each of shape (height, width, channels).
        origins: The image's index, the top row and the left column of each: shape (count, 3).
        axes: The order of a returned crop's axes.
    """

    images: Sequence[np.ndarray]
    origins: np.ndarray
    size: Size
    axes: ImageAxes

    def __len__(self) -> int:
        return len(self.origins)

    def __getitem__(self, rows: np.ndarray | slice | int) -> np.ndarray:
        origins = self.origins[rows]
        height, width = self.size
        crops = [
            self.axes.from_pixels(self.images[index][top : top + height, left : left + width])
            for index, top, left in np.atleast_2d(origins).tolist()
        ]
        if origins.ndim == 1:
            return crops[0]
        return np.array(crops).reshape(len(crops), *self.axes.get_shape(self.size))


def open_image(entry: ImageEntry, target: ImageTarget) -> LazyPixels:
    """Return a file's pixels at its own size, in the channels and units of `target`."""
    grouping = target.group_planes(entry.header)
    require(
        grouping.example_count == 1,
        f"{entry.name} holds {grouping.example_count} images. A pair needs one in each file.",
    )

    description = entry.item if isinstance(entry.item, str) else f"image {entry.name}"

    def load_pixels() -> np.ndarray:
        try:
            raster = read_raster(entry.item, target.channels_last)
            actual = PlaneGrouping(raster.header, grouping.channel_axis_count)
            pixels = next(actual.split_examples(raster.pixels))
            require(np.isfinite(pixels).all(), "It holds NaN or infinity.")
            conversion = ColorConversion.from_pixels(pixels, actual.example_header, target)
            return cast_values(conversion.convert_pixels(pixels), target.layout.dtype)
        except InputError as error:
            raise InputError(f"Cannot use {description}. {error}") from error
        except DECODING_ERRORS as error:
            raise CorruptImageError(f"Cannot read {description}: {error}") from error

    return LazyPixels((*entry.header.size, target.channel_count), load_pixels)


def store_images(images: Iterable[np.ndarray]) -> np.ndarray:
    """Copy images of one dtype, to a temporary file if large. Return an object array of them."""
    shapes = []

    def flatten_image(pixels: np.ndarray) -> np.ndarray:
        shapes.append(pixels.shape)
        return pixels.ravel()

    values = cache.concatenate_to_memmap(map(flatten_image, images))
    pieces = np.split(values, np.cumsum(list(map(math.prod, shapes)))[:-1])
    return np.fromiter(map(np.reshape, pieces, shapes, strict=True), object)


def list_tile_starts(length: int, tile_length: int, stride: int) -> list[int]:
    """Return the starts of tiles that cover an axis. The last tile ends where the axis does."""
    last_start = max(length - tile_length, 0)
    return [*range(0, last_start, stride), last_start]


def list_covering_origins(sizes: Sequence[Size], crop_size: Size) -> np.ndarray:
    """Return `Crops.origins` that cover each image, and overlap only at its far edges."""
    crop_height, crop_width = crop_size
    origins = [
        (index, top, left)
        for index, (height, width) in enumerate(sizes)
        for top in list_tile_starts(height, crop_height, crop_height)
        for left in list_tile_starts(width, crop_width, crop_width)
    ]
    return np.array(origins, np.int32).reshape(-1, 3)


def draw_origins(sizes: Sequence[Size], crop_size: Size, count: int, alignment: int) -> np.ndarray:
    """Return `count` fixed random `Crops.origins`, at multiples of `alignment`, by image area."""
    generator = np.random.default_rng(0)
    areas = np.prod(sizes, axis=1)
    indices = generator.choice(len(sizes), count, p=areas / areas.sum())
    start_counts = (np.subtract(sizes, crop_size) // alignment + 1)[indices]
    starts = alignment * generator.integers(start_counts)
    return np.column_stack([indices, starts]).astype(np.int32)
