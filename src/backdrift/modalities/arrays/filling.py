"""Fill the gaps of arrays and image files. Each example keeps its size and its known values."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import batched, groupby

import numpy as np
import torch

from backdrift.data import cache
from backdrift.data.arrays import array_files
from backdrift.data.dataset import MAX_CHUNK_VALUES
from backdrift.data.images.color_conversion import ColorConversion
from backdrift.data.images.image_decoding import read_raster
from backdrift.data.images.image_sources import (
    holds_image_files,
    list_images,
    map_readable,
    summarize_names,
)
from backdrift.data.images.masks import ImageMasks, read_mask
from backdrift.data.images.rasters import Header, ImageAxes, PlaneGrouping, get_array_header
from backdrift.data.sources import Source
from backdrift.modalities.arrays.canvases import Canvas, fill_canvases
from backdrift.modalities.arrays.codec import ArrayCodec
from backdrift.modalities.arrays.filled_images import FileFormat, FilledArray, FilledList
from backdrift.modalities.arrays.images import create_image_target
from backdrift.modalities.arrays.reading import match_layout
from backdrift.runtime.errors import require
from backdrift.sampling.pipeline import SamplingPipeline

MAX_IN_MEMORY_BYTES = 2**30
NO_GAPS_MESSAGE = "There is nothing to fill. Mark gaps in white in `mask`, or with NaN."


type AdaptPipeline = Callable[[SamplingPipeline, tuple[int, int]], SamplingPipeline]
"""Returns the pipeline that generates images of a height and width."""


@dataclass(frozen=True)
class _Image:
    """One example to fill in place. `pixels` has shape (height, width, samples)."""

    pixels: np.ndarray
    header: Header
    axes: ImageAxes
    mask_index: int

    def read_gaps(self, masks: ImageMasks | None) -> np.ndarray:
        gaps = ~np.isfinite(self.pixels)
        if masks is not None:
            gaps |= masks.read_gaps(self.mask_index, self.pixels.shape[:2], self.axes)
        return gaps


type ChooseConversion = Callable[[_Image, np.ndarray], ColorConversion]
type FillImages = Callable[[list[_Image], ImageMasks | None, ChooseConversion], None]


def fill_examples(
    pipeline: SamplingPipeline,
    codec: ArrayCodec,
    source: Source,
    mask: Source | None,
    adapt_pipeline: AdaptPipeline | None = None,
) -> np.ndarray | FilledList:
    """Return a copy of the examples in which the gaps are generated.

    Args:
        pipeline: Generates encoded examples, given their known values.
        codec: The pipeline's codec.
        source: An array in which NaN and masked entries are gaps, or images of any size and mode.
        mask: White or nonzero at further gaps.
        adapt_pipeline: With it, images are filled at their own size instead of the model's.

    Returns:
        Shape (count, ...), or a list if images differ in shape or dtype.
    """
    fill_images = functools.partial(_fill_images, pipeline, codec, adapt_pipeline)
    if holds_image_files(source):
        return _fill_files(fill_images, codec, source, mask)
    dataset = array_files.read_array(source, "test", allow_gaps=True)
    values, axes = match_layout(codec, dataset.values)
    if axes is not None or adapt_pipeline is not None:
        axes = axes or ImageAxes.from_layout(codec.layout)
        return _fill_image_array(fill_images, codec, values, axes, mask)
    gaps = ~np.isfinite(values)
    if mask is not None:
        gaps |= read_mask(mask, codec.layout, len(values))
    require(gaps.any(), NO_GAPS_MESSAGE)
    filled = _inpaint_batch(pipeline, codec, values, gaps)
    # Masked integers were read as floats, to hold NaN.
    return filled.astype(source.dtype) if np.ma.is_masked(source) else filled


def _inpaint_batch(
    pipeline: SamplingPipeline, codec: ArrayCodec, values: np.ndarray, gaps: np.ndarray
) -> np.ndarray:
    """Generate `values` where `gaps` is true. Both have shape (count, *layout.shape)."""
    placeholder = np.asarray(codec.get_value_range()[0]).astype(codec.layout.dtype)
    known = np.where(gaps, placeholder, values)
    codec.validate_values(known)
    encoded_gaps = torch.from_numpy(codec.layout.to_network(gaps))
    generated = pipeline.generate(len(known), known=codec.encode(known), gaps=encoded_gaps)
    return np.where(gaps, codec.extend_range(known, gaps).decode(generated), values)


def _fill_files(
    fill_images: FillImages, codec: ArrayCodec, source: Source, mask: Source | None
) -> FilledArray | FilledList:
    """Return the filled images of `source`, each at its own size, mode and dtype."""
    target = create_image_target(codec)
    entries = list_images(source, "test", target.channels_last)
    incomplete = [entry.name for entry in entries if entry.header.skipped_page_count]
    require(
        not incomplete,
        f"Cannot fill {summarize_names(incomplete)} without losing pages. Split the file.",
    )
    groupings = [target.group_planes(entry.header) for entry in entries]
    names = [
        entry.name
        for entry, grouping in zip(entries, groupings, strict=True)
        for _ in range(grouping.example_count)
    ]
    masks = None if mask is None else ImageMasks(mask, len(names), names)
    first_indices = np.cumsum([0, *(grouping.example_count for grouping in groupings)])
    copy_pixels = _create_allocator([entry.header for entry in entries])

    files = []
    images: list[_Image] = []
    items = [entry.item for entry in entries]
    for index, raster in map_readable(items, lambda i: read_raster(items[i], target.channels_last)):
        grouping = PlaneGrouping(raster.header, groupings[index].channel_axis_count)
        header = grouping.example_header
        axes = target.axes
        if header.sample_count != target.channel_count:
            axes = ImageAxes.from_channel_count(header.sample_count)
        files.append(FileFormat(entries[index].name, grouping, axes, raster.metadata))
        for offset, pixels in enumerate(grouping.split_examples(raster.pixels)):
            images.append(_Image(copy_pixels(pixels), header, axes, first_indices[index] + offset))

    def choose_conversion(image: _Image, gaps: np.ndarray) -> ColorConversion:
        known = image.pixels[~gaps.any(axis=2)][None]
        if not known.size:
            known = np.where(gaps, 0, image.pixels).astype(image.pixels.dtype)
        return ColorConversion.from_pixels(known, image.header, target)

    fill_images(images, masks, choose_conversion)
    examples = [image.axes.from_pixels(image.pixels) for image in images]
    filled: FilledArray | FilledList = FilledList(examples)
    if len({(example.shape, example.dtype) for example in examples}) == 1:
        filled = _stack_examples(examples).view(FilledArray)
    filled.files = tuple(files)
    return filled


def _fill_image_array(
    fill_images: FillImages,
    codec: ArrayCodec,
    values: np.ndarray,
    axes: ImageAxes,
    mask: Source | None,
) -> np.ndarray:
    """Return a filled copy of images in the model's units, shape (count, ...) in `axes` order."""
    target = create_image_target(codec)

    def choose_conversion(image: _Image, gaps: np.ndarray) -> ColorConversion:
        if not gaps.all():  # Validate before scaling, which would hide invalid values.
            codec.validate_values(image.pixels[~gaps])
        return ColorConversion(image.header, target)

    masks = None if mask is None else ImageMasks(mask, len(values))
    images = []
    for index, example in enumerate(values):
        pixels = np.array(axes.to_pixels(example))
        images.append(_Image(pixels, get_array_header(pixels, target.is_color), axes, index))
    fill_images(images, masks, choose_conversion)
    return np.stack([axes.from_pixels(image.pixels) for image in images])


def _fill_images(
    pipeline: SamplingPipeline,
    codec: ArrayCodec,
    adapt_pipeline: AdaptPipeline | None,
    images: list[_Image],
    masks: ImageMasks | None,
    choose_conversion: ChooseConversion,
) -> None:
    canvases = []
    has_gaps = False
    for image in images:
        gaps = image.read_gaps(masks)
        has_gaps |= bool(gaps.any())
        canvases.append(
            Canvas.from_image(
                image.pixels,
                gaps,
                choose_conversion(image, gaps),
                keeps_size=adapt_pipeline is not None,
            )
        )
    require(has_gaps, NO_GAPS_MESSAGE)
    if adapt_pipeline is None:
        inpaint = functools.partial(_inpaint_batch, pipeline, codec)
        fill_canvases(canvases, inpaint, keeps_batch=pipeline.has_condition_per_example)
    else:
        _fill_whole_canvases(pipeline, codec, adapt_pipeline, canvases)
    # Reading each mask again costs less than keeping all of them in memory.
    for image, canvas in zip(images, canvases, strict=True):
        canvas.paste_into(image.pixels, image.read_gaps(masks))


def _fill_whole_canvases(
    pipeline: SamplingPipeline,
    codec: ArrayCodec,
    adapt_pipeline: AdaptPipeline,
    canvases: list[Canvas],
) -> None:
    axes = ImageAxes.from_layout(codec.layout)
    start = 0
    for shape, group in groupby(canvases, lambda canvas: canvas.pixels.shape):
        for batch in batched(group, 1 + MAX_CHUNK_VALUES // math.prod(shape), strict=False):
            rows = slice(start, start + len(batch))
            start = rows.stop
            part = adapt_pipeline(pipeline.select_rows(rows, len(canvases)), shape[:2])
            values = np.stack([axes.from_pixels(canvas.pixels) for canvas in batch])
            gaps = np.stack([axes.from_pixels(canvas.gaps) for canvas in batch])
            for canvas, filled in zip(
                batch, _inpaint_batch(part, codec, values, gaps), strict=True
            ):
                canvas.pixels[...] = axes.to_pixels(filled)


def _create_allocator(headers: list[Header]) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that copies pixels: to a temporary file, if all would not fit in memory."""
    byte_count = sum(
        math.prod((*header.plane_shape, *header.size, header.sample_count))
        * np.dtype(header.dtype).itemsize
        for header in headers
    )
    if byte_count <= MAX_IN_MEMORY_BYTES:
        return np.array
    buffer = cache.allocate_memmap(byte_count)

    def copy_pixels(pixels: np.ndarray) -> np.ndarray:
        nonlocal buffer
        copy = buffer[: pixels.nbytes].view(pixels.dtype).reshape(pixels.shape)
        buffer = buffer[pixels.nbytes :]
        copy[...] = pixels
        return copy

    return copy_pixels


def _stack_examples(examples: list[np.ndarray]) -> np.ndarray:
    byte_count = len(examples) * examples[0].nbytes
    if byte_count <= MAX_IN_MEMORY_BYTES:
        return np.stack(examples)
    stacked = cache.allocate_memmap(byte_count).view(examples[0].dtype)
    return np.stack(examples, out=stacked.reshape(-1, *examples[0].shape))
