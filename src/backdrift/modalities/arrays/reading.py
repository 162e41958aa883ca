"""Read arrays and images: for a new model, or in the layout of an existing one."""

import math
from dataclasses import replace

import numpy as np

from backdrift.data.arrays import array_files
from backdrift.data.arrays.layout import Layout
from backdrift.data.dataset import Dataset, iterate_chunks
from backdrift.data.images import image_files
from backdrift.data.images.image_sources import holds_image_files
from backdrift.data.images.image_target import ImageTarget
from backdrift.data.images.rasters import ImageAxes
from backdrift.data.sources import Source
from backdrift.modalities.arrays.codec import ArrayCodec
from backdrift.modalities.arrays.images import create_image_target
from backdrift.runtime.errors import InputError, require
from backdrift.settings import Settings


def read_training_examples(
    source: Source, settings: Settings, is_categorical: bool
) -> tuple[Dataset, Layout, tuple[int, ...] | None]:
    """Read the training split for a new model.

    Args:
        source: Image files, PIL images, an array or a torch dataset.
        settings: Its `axes`, `size` and `kind` apply.
        is_categorical: Whether the model treats values as symbols, which are not interpolated.

    Returns:
        The examples, their layout, and the codec's `palette`.
    """
    if holds_image_files(source):
        dataset, target = image_files.read_training_images(
            source, size=settings.size, axes=settings.axes, is_categorical=is_categorical
        )
        return dataset, target.layout, None if target.palette is None else tuple(target.palette)
    dataset = array_files.read_array(source, "train", strict=True)
    is_image = settings.kind == "images" or settings.size is not None
    layout = Layout.from_values(dataset.values, is_image, settings.axes)
    if dataset.source:
        settings.reject(["size"], "to a torch dataset, whose transform sets the size")
    if settings.size:
        layout = layout.with_size(settings.size)
        target = ImageTarget(layout, is_categorical=is_categorical)
        dataset = image_files.resize_array(dataset, target.axes, target)
    return dataset, layout, None


def read_examples(codec: ArrayCodec, source: Source, split: str) -> Dataset:
    """Return validated examples in the codec's layout. Images are scaled and cropped to it.

    Args:
        codec: That of the existing model.
        source: As in `read_training_examples`.
        split: The split to read, if the source has splits.
    """
    if holds_image_files(source):
        dataset = image_files.read_images(source, split, create_image_target(codec))
    else:
        dataset = array_files.read_array(source, split)
        values, axes = match_layout(codec, dataset.values)
        dataset = replace(dataset, values=values)
        if axes is not None:
            dataset = _resize_images(codec, dataset, axes, split)
    for chunk in iterate_chunks(dataset.values):
        codec.validate_values(chunk)
    return dataset


def match_layout(codec: ArrayCodec, values: np.ndarray) -> tuple[np.ndarray, ImageAxes | None]:
    """Interpret one example, or a batch of them, as a batch for the codec.

    Returns:
        Values of shape (count, *layout.shape) and None; or else images of another size or channel
        count, shape (count, ...), and the order of their axes.
    """
    shape = codec.layout.shape
    if values.shape == shape:
        values = values[None]
    if _squeeze_shape(values.shape[1:]) == _squeeze_shape(shape):
        return values.reshape(-1, *shape), None
    is_flattened = values.shape[1:] == (math.prod(shape),)
    if codec.layout.is_image and not is_flattened:
        target = create_image_target(codec)
        for images in (values[None], values):
            if axes := target.match_axes(images.shape[1:]):
                return images, axes
    raise InputError(f"The model takes {codec.describe()}, but the data has shape {values.shape}.")


def _squeeze_shape(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length > 1]


def _resize_images(codec: ArrayCodec, dataset: Dataset, axes: ImageAxes, split: str) -> Dataset:
    values = dataset.values
    require(
        axes.channel_count == codec.encoded_shape[0] and values.dtype == codec.layout.dtype,
        f"The model takes {codec.describe()}, but the data has shape {values.shape} "
        f"({values.dtype}).",
    )
    # Training reads a torch dataset again each epoch, at its own size.
    require(
        dataset.source is None or split != "train",
        f"The model takes {codec.describe()}. Resize in the dataset's transform.",
    )
    return image_files.resize_array(dataset, axes, create_image_target(codec))
