"""Read images as a dataset in a model's layout."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from backdrift.data import cache
from backdrift.data.dataset import Dataset
from backdrift.data.images.color_conversion import ColorConversion
from backdrift.data.images.image_decoding import read_raster
from backdrift.data.images.image_sources import ImageEntry, list_images, map_readable
from backdrift.data.images.image_target import ImageTarget
from backdrift.data.images.rasters import Header, ImageAxes, PlaneGrouping, get_array_header
from backdrift.data.images.target_inference import choose_target, group_training_planes
from backdrift.data.sources import Source, as_path
from backdrift.runtime.errors import require
from backdrift.runtime.logging import logger


def read_training_images(
    source: Source,
    *,
    size: tuple[int, int] | None = None,
    axes: str | None = None,
    is_categorical: bool = False,
) -> tuple[Dataset, ImageTarget]:
    """Read the training split of images for a new model, and choose their target.

    Args:
        source: An image file, a directory, a PIL image, or a list or tuple of files and PIL images.
        size: The height and width to scale and crop to. None chooses them from the files.
        axes: The axes of one example, such as ZYX. None infers them.
        is_categorical: Whether the model treats pixel values as symbols.
    """
    letters, channels_last = parse_file_axes(axes)
    entries = list_images(source, "train", channels_last)
    groupings = group_training_planes(entries, letters)
    target = choose_target([groupings[entry.header] for entry in entries], size, is_categorical)
    return _read_dataset(source, entries, groupings, target, channels_last), target


def parse_file_axes(axes: str | None) -> tuple[str | None, bool | None]:
    """Return the setting `axes` in upper case, and whether it puts the channels last."""
    if not axes:
        return None, None
    letters = axes.upper().replace("HW", "YX")
    require(
        letters.endswith(("YX", "YXC", "YXS")),
        f"`axes={axes!r}` does not describe an image file. Use YX, YXC, CYX or ZYX.",
    )
    return letters, not letters.endswith("YX")


def read_images(source: Source, split: str, target: ImageTarget) -> Dataset:
    """Read images for an existing model.

    Args:
        source: As in `read_training_images`.
        split: The split to read, if a directory has it.
        target: The model's images.
    """
    entries = list_images(source, split, target.channels_last)
    headers = {entry.header for entry in entries}
    accepts_8_bit = (
        target.white_level == 255 or target.is_categorical or target.layout.dtype == "bool"
    )
    require(
        accepts_8_bit or all(header.dtype != "uint8" for header in headers),
        f"{as_path(source) or 'The data'} is 8-bit, but the model's {target.layout.dtype} data has "
        "other units. Pass an .npy file.",
    )
    groupings = {header: target.group_planes(header) for header in headers}
    return _read_dataset(source, entries, groupings, target, target.channels_last)


def resize_array(dataset: Dataset, axes: ImageAxes, target: ImageTarget) -> Dataset:
    """Scale and center-crop images that have the target's channels in the order of `axes`."""
    _log_resizing(target)

    def resize_image(image: np.ndarray) -> np.ndarray:
        pixels = axes.to_pixels(image)
        conversion = ColorConversion(get_array_header(pixels, target.is_color), target)
        return conversion.convert_example(pixels)[None]

    return replace(dataset, values=cache.concatenate_to_memmap(map(resize_image, dataset.values)))


def _log_resizing(target: ImageTarget) -> None:
    height, width = target.size
    logger.info(f"Scaling and center-cropping to {height}×{width} (the model's `size`).")


def _read_dataset(
    source: Source,
    entries: list[ImageEntry],
    groupings: dict[Header, PlaneGrouping],
    target: ImageTarget,
    channels_last: bool | None,
) -> Dataset:
    if any(header.size != target.size for header in groupings):
        _log_resizing(target)
    items = [entry.item for entry in entries]
    layout = target.layout
    record_type = np.dtype([("index", np.int64), ("pixels", layout.dtype, layout.shape)])

    def read_entry(index: int) -> np.ndarray:
        entry = entries[index]
        grouping = groupings[entry.header]
        examples = _decode_examples(entry, grouping, target, channels_last)
        records = (np.array((index, example), record_type)[None] for example in examples)
        if grouping.example_count == 1:
            return next(records)
        return cache.concatenate_to_memmap(records)

    chunks = (records for _, records in map_readable(items, read_entry))

    def write_records(temporary_path: Path) -> None:
        with temporary_path.open("wb") as file:
            file.writelines(chunk.view(np.uint8) for chunk in chunks)

    example_count = sum(groupings[entry.header].example_count for entry in entries)
    files = [item for item in items if isinstance(item, str)]
    if example_count * record_type.itemsize <= cache.MAX_IN_MEMORY_BYTES:
        records = np.frombuffer(bytearray().join(chunk.tobytes() for chunk in chunks), record_type)
    elif len(files) < len(items):
        records = cache.concatenate_to_memmap(chunks)
    else:
        axis_counts = sorted({grouping.channel_axis_count for grouping in groupings.values()})
        key = cache.compute_cache_key(files, (target, axis_counts, example_count))
        records = np.memmap(cache.get_or_create_file(key, write_records), record_type, "r").view(
            np.ndarray
        )
    names = np.array([entries[index].name for index in records["index"]])
    path = as_path(source)
    return Dataset(records["pixels"], infer_labels(path, names) if path else None, names)


def _decode_examples(
    entry: ImageEntry, grouping: PlaneGrouping, target: ImageTarget, channels_last: bool | None
) -> Iterator[np.ndarray]:
    """Yield a file's examples in the target's layout."""
    raster = read_raster(entry.item, channels_last, min_side=2 * max(target.size))
    header = replace(grouping, header=raster.header).example_header
    for pixels in grouping.split_examples(raster.pixels):
        require(
            pixels.dtype.kind != "f" or np.isfinite(pixels).all(),
            "It holds NaN or infinity, which only `fill` accepts, as gaps.",
        )
        yield ColorConversion.from_pixels(pixels, header, target).convert_example(pixels)


def infer_labels(root: Path, names: np.ndarray) -> np.ndarray | None:
    """Return each image's top-level subdirectory, if these divide all images into classes."""
    labels = np.array([name.partition("/")[0] if "/" in name else "" for name in names])
    if len(set(labels)) == 1:
        return None
    if not all(labels):
        logger.info(f"Some images are directly in {root}, so its subdirectories are not labels.")
        return None
    return labels
