"""Write samples as an .npy file, a PNG grid, a TIFF stack or a directory of images."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from backdrift.data.arrays import array_files
from backdrift.data.codec import Samples
from backdrift.data.images import image_encoding, pictures
from backdrift.data.images.image_target import ImageTarget
from backdrift.data.images.rasters import (
    Header,
    ImageAxes,
    Metadata,
    PlaneGrouping,
    Raster,
    get_array_header,
)
from backdrift.modalities.arrays.codec import ArrayCodec
from backdrift.modalities.arrays.filled_images import (
    FileFormat,
    FilledArray,
    FilledList,
    widen_booleans,
    write_files,
)
from backdrift.modalities.arrays.images import convert_to_8_bit, create_image_target, is_drawable
from backdrift.runtime.errors import require

MAX_GRID_IMAGES = 10_000
MIN_NAME_DIGITS = 5


def list_suffixes(codec: ArrayCodec) -> tuple[str, ...]:
    """Return the formats that `write_samples` takes, first that of previews. "" is a directory."""
    if is_drawable(codec):
        return (".png", "", ".npy", *image_encoding.TIFF_SUFFIXES)
    if codec.layout.is_image:
        return (".npy", "", *image_encoding.TIFF_SUFFIXES)
    return (".npy",)


def write_samples(codec: ArrayCodec, parts: Iterable[Samples], count: int, path: Path) -> None:
    """Write the result of `sample` or `fill`, part by part.

    Args:
        codec: Describes the units and the axes of the samples.
        parts: Arrays of shape (part_size, ...), or one list of examples that may differ in shape.
        count: The number of examples in all parts.
        path: An existing directory, or a file with one of `list_suffixes`.
    """
    suffix = "" if path.is_dir() else path.suffix.lower()
    parts = iter(parts)
    first = next(parts)
    is_from_files = isinstance(first, FilledArray | FilledList)
    files = first.files if is_from_files and suffix != ".npy" else ()
    if files and ((len(first) == count and len(files) == 1) or not suffix):
        for part in chain([first], parts):
            write_files(part, path)
        return
    if isinstance(first, np.ndarray):
        parts = chain([first], parts)
        is_uniform = True
    else:
        parts = (np.asarray(example)[None] for example in first)
        is_uniform = not suffix or len(set(map(np.shape, first))) == 1
    if files and is_uniform:
        target = create_image_target(codec)
        is_uniform = all(file.has_model_values(target) for file in files)
    require(
        is_uniform,
        f"{path.name} cannot hold images of these sizes and modes. Write to a directory.",
    )
    if suffix:
        parts = _require_one_shape(parts, path)
    if suffix == ".npy":
        array_files.write_array(parts, count, path)
    elif suffix == ".png":
        _write_png(codec, parts, count, path)
    elif suffix:
        image_encoding.write_stack(_iterate_rasters(codec, parts, prefers_uint8=False), count, path)
    else:
        _write_directory(codec, parts, count, path)


def name_images(
    codec: ArrayCodec, samples: np.ndarray | list[np.ndarray], stems: Sequence[str]
) -> FilledArray | FilledList:
    """Return samples that a directory will hold under these names, each with a lossless suffix."""
    target = create_image_target(codec)

    def describe_file(sample: np.ndarray, stem: str) -> FileFormat:
        header = _create_raster(target.axes.to_pixels(sample), target.axes, target).header
        grouping = PlaneGrouping(header, len(header.plane_axes))
        return FileFormat(
            stem + image_encoding.choose_suffix(header), grouping, target.axes, Metadata()
        )

    named = samples.view(FilledArray) if isinstance(samples, np.ndarray) else FilledList(samples)
    named.files = tuple(map(describe_file, map(widen_booleans, samples), stems, strict=True))
    return named


def _require_one_shape(parts: Iterable[np.ndarray], path: Path) -> Iterator[np.ndarray]:
    shapes = set()
    for part in parts:
        shapes.add(part.shape[1:])
        require(
            len(shapes) == 1,
            f"{path.name} cannot hold images of several sizes. Write to a directory.",
        )
        yield part


def _write_png(codec: ArrayCodec, parts: Iterable[np.ndarray], count: int, path: Path) -> None:
    """Write a grid of several images, or one image: losslessly, if PNG can store its values."""
    require(
        count <= MAX_GRID_IMAGES,
        f"A grid holds {MAX_GRID_IMAGES:,} images, not {count:,}. Write to a directory.",
    )
    samples = np.concatenate(list(parts))
    if len(samples) > 1:
        pictures.draw_grid(convert_to_8_bit(codec, samples)).save(path)
        return
    raster = next(_iterate_rasters(codec, [samples], prefers_uint8=True))
    if image_encoding.can_store(".png", raster.header):
        image_encoding.write_raster(raster, path)
    else:
        pictures.to_image(convert_to_8_bit(codec, samples)[0]).save(path)


def _write_directory(
    codec: ArrayCodec, parts: Iterable[np.ndarray], count: int, directory: Path
) -> None:
    digit_count = max(MIN_NAME_DIGITS, len(str(count)))
    for index, raster in enumerate(_iterate_rasters(codec, parts, prefers_uint8=True)):
        name = f"{index:0{digit_count}}{image_encoding.choose_suffix(raster.header)}"
        image_encoding.write_raster(raster, directory / name)


def _iterate_rasters(
    codec: ArrayCodec, parts: Iterable[np.ndarray], prefers_uint8: bool
) -> Iterator[Raster]:
    """Yield each sample as an image; with `prefers_uint8`, in 8 bits if that changes no value."""
    target = create_image_target(codec)
    for part in parts:
        axes = target.get_sample_axes(part)
        part = widen_booleans(part)
        if prefers_uint8 and codec.has_8_bit_values and _can_narrow_to_uint8(part):
            part = part.astype(np.uint8)
        for sample in part:
            yield _create_raster(axes.to_pixels(sample), axes, target)


def _can_narrow_to_uint8(values: np.ndarray) -> bool:
    if values.dtype == np.uint16:  # PNG stores this depth too.
        return False
    return bool(values.min() >= 0 and values.max() <= 255 and (values == values.round()).all())


def _create_raster(pixels: np.ndarray, axes: ImageAxes, target: ImageTarget) -> Raster:
    """Interpret a sample of shape (height, width, channels) as the training images were."""
    height, width, channel_count = pixels.shape
    is_rgb = channel_count == 3 and pixels.dtype == np.uint8
    if axes.position_axes != (0, 1) and channel_count > 1 and not is_rgb:
        header = Header((height, width), pixels.dtype.name, "L", 1, (channel_count,), "C")
        return Raster(header, np.moveaxis(pixels, 2, 0)[..., None])
    header = get_array_header(pixels, target.is_color)
    if target.palette is not None and header.mode == "L" and header.dtype == "uint8":
        header = replace(header, mode="P", palette=target.palette)
    return Raster(header, pixels)
