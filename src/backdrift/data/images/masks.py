"""Read the mask that selects the part of an image or array to fill."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePosixPath

import numpy as np
from PIL import Image

from backdrift.data.arrays import array_files
from backdrift.data.arrays.layout import Layout
from backdrift.data.images.color_conversion import compute_brightness
from backdrift.data.images.image_decoding import DECODING_ERRORS, read_raster
from backdrift.data.images.image_sources import (
    ImageEntry,
    holds_image_files,
    list_images,
    summarize_names,
)
from backdrift.data.images.rasters import ImageAxes, PlaneGrouping
from backdrift.data.images.resizing import resize_float
from backdrift.data.sources import Source
from backdrift.runtime.errors import InputError, require

MAX_MASK_LABEL = 31
"""A mask with no higher value was saved from an array of labels, and every nonzero one is a gap."""


def read_mask(mask: Source, layout: Layout, count: int) -> np.ndarray:
    """Return True where a mask is white or nonzero, with shape (count, *layout.shape).

    Args:
        mask: One for all examples or one for each, with or without a channel axis.
        layout: Describes one example.
        count: The number of examples.
    """
    if layout.is_image:
        axes = ImageAxes.from_layout(layout)
        masks = ImageMasks(mask, count)
        size = layout.network_shape[1:]
        return np.stack([axes.from_pixels(masks.read_gaps(i, size, axes)) for i in range(count)])
    require(
        not holds_image_files(mask), "`mask` is an image, but the data is not. Pass an .npy file."
    )
    gaps = _read_array_mask(mask)
    positions = layout.network_shape[1:]
    if layout.axis_count and gaps.shape != layout.shape and _lacks_channels(gaps, positions, count):
        full_shape = (count, *layout.network_shape)
        return layout.from_network(np.broadcast_to(gaps[..., None, :], full_shape)).astype(bool)
    return _broadcast_mask(gaps, (count, *layout.shape))


class ImageMasks:
    """The masks of `count` images of any sizes: one for all, or one for each.

    Args:
        mask: An array, images as `list_images` takes them, or a list of one array for each image.
        names: The images' file names. Mask files with these names, whatever their suffixes, are
            matched by name, and any others by order.
    """

    def __init__(self, mask: Source, count: int, names: Sequence[str] = ()) -> None:
        self.count = count
        self.arrays: list[np.ndarray] = []
        self.planes: list[tuple[ImageEntry, int | None]] = []
        self.decoded: tuple[ImageEntry, list[np.ndarray]] | None = None
        if holds_image_files(mask):
            entries = list_images(mask, "test", channels_last=False)
            self.planes = _match_planes(entries, count, names)
        elif isinstance(mask, list | tuple) and len(set(map(np.shape, mask))) > 1:
            require(len(mask) == count, f"`mask` holds {len(mask)} masks for {count} images.")
            self.arrays = list(map(_read_array_mask, mask))
        else:
            self.arrays = [_read_array_mask(mask)]

    def read_gaps(self, index: int, size: tuple[int, ...], axes: ImageAxes) -> np.ndarray:
        """Return the gaps of one image of this size, with shape (height, width, channels)."""
        if self.planes:
            gaps = self._read_image_gaps(index, size)
        else:
            count = self.count if len(self.arrays) == 1 else 1
            gaps = self.arrays[index % len(self.arrays)]
            shape = axes.get_shape(size)
            if gaps.shape != shape and _lacks_channels(gaps, size, count):
                gaps = np.broadcast_to(gaps, (count, *size))[index % count, ..., None]
            else:
                gaps = axes.to_pixels(_broadcast_mask(gaps, (count, *shape))[index % count])
        require(
            gaps.shape[2] in (1, axes.channel_count),
            f"`mask` has {gaps.shape[2]} planes, but the image has {axes.channel_count}.",
        )
        return np.broadcast_to(gaps, (*size, axes.channel_count))

    def _read_image_gaps(self, index: int, size: tuple[int, ...]) -> np.ndarray:
        entry, plane_index = self.planes[index]
        if self.decoded is None or self.decoded[0] is not entry:
            self.decoded = (entry, _read_mask_planes(entry))
        planes = self.decoded[1]
        gaps = np.dstack(planes) if plane_index is None else planes[plane_index]
        height, width = gaps.shape[:2]
        if (height, width) == size:
            return gaps
        require(
            abs(height * size[1] - width * size[0]) < max(height, width, *size),
            f"The mask {entry.name} is {height}×{width}, which has another aspect ratio than the "
            f"image's {size[0]}×{size[1]}. Give each image a mask of its own size.",
        )
        return resize_float(gaps, (size[0], size[1]), Image.Resampling.BOX) > 0


def _match_planes(
    entries: list[ImageEntry], count: int, names: Sequence[str]
) -> list[tuple[ImageEntry, int | None]]:
    """Return the mask file and plane index of each image. An index of None selects all planes."""
    if len(entries) > 1:
        by_stem = {PurePosixPath(entry.name).with_suffix(""): entry for entry in entries}
        by_name = {entry.name: entry for entry in entries}
        matches = {
            name: entry
            for name in names
            if (entry := by_name.get(name) or by_stem.get(PurePosixPath(name).with_suffix("")))
        }
        if matches:
            unmatched = [name for name in dict.fromkeys(names) if name not in matches]
            require(not unmatched, f"No mask has the name of {summarize_names(unmatched)}.")
            # A stack holds several images under one name.
            return [
                plane
                for name, image_count in Counter(names).items()
                for plane in _match_planes([matches[name]], image_count, ())
            ]
    planes = [(entry, i) for entry in entries for i in range(math.prod(entry.header.plane_shape))]
    if len(planes) == count:
        return list(planes)
    require(len(entries) in (1, count), f"`mask` holds {len(planes)} masks for {count} images.")
    return [(entries[index % len(entries)], None) for index in range(count)]


def _read_mask_planes(entry: ImageEntry) -> list[np.ndarray]:
    """Return the gaps of each plane of a mask image, with shape (height, width, 1)."""
    try:
        raster = read_raster(entry.item, channels_last=False)
    except DECODING_ERRORS as error:
        raise InputError(f"Cannot read the mask {entry.name}: {error}") from error
    planes = PlaneGrouping(raster.header, 0).split_examples(raster.pixels)
    brightness = [np.nan_to_num(compute_brightness(plane, raster.header)) for plane in planes]
    peak = max(plane.max() for plane in brightness)
    is_label_map = raster.pixels.dtype.kind != "f" and peak <= MAX_MASK_LABEL
    return [plane > (0 if is_label_map else peak / 2) for plane in brightness]


def _read_array_mask(mask: Source) -> np.ndarray:
    return np.asarray(array_files.read_array(mask, "test").values != 0)


def _lacks_channels(gaps: np.ndarray, positions: tuple[int, ...], count: int) -> bool:
    return gaps.shape in (positions, (1, *positions), (count, *positions))


def _broadcast_mask(gaps: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    is_broadcastable = len(shape) - 1 <= gaps.ndim <= len(shape) and all(
        length in (1, expected)
        for length, expected in zip(gaps.shape[::-1], shape[::-1], strict=False)
    )
    require(is_broadcastable, f"`mask` of shape {gaps.shape} does not fit data of shape {shape}.")
    return np.broadcast_to(gaps, shape)
