"""Signals and images as a condition."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from backdrift.conditioning import ConditionField
from backdrift.conditioning.encoder import FieldSpec
from backdrift.data import cache
from backdrift.data.arrays.axes import MAX_COLOR_CHANNELS, infer_position_axes
from backdrift.data.arrays.layout import Layout
from backdrift.data.codec import Codec
from backdrift.data.dataset import Dataset, Values, sample_examples
from backdrift.data.fields.base import Field
from backdrift.data.fields.vectors import round_mean_and_scale
from backdrift.data.images.image_sources import ImageEntry
from backdrift.data.images.image_target import ImageTarget
from backdrift.data.images.native_images import LazyPixels, Pixels, Size, open_image
from backdrift.data.images.rasters import ImageAxes, cast_values
from backdrift.data.images.resizing import resize_and_crop, resize_float, resize_nearest
from backdrift.data.images.target_inference import choose_target, group_training_planes
from backdrift.modalities.arrays.codec import ArrayCodec
from backdrift.modalities.arrays.images import create_image_target
from backdrift.modalities.arrays.scaled_arrays import ScaledArrayCodec
from backdrift.runtime.errors import InputError, require

MAX_VECTOR_VALUES = 32
MAX_SIDE = 64
MAX_SAMPLED_EXAMPLES = 64
MAX_SAMPLED_PIXELS = 2**16
MAX_LABEL_VALUES = 32
SCALE_TOLERANCE = 0.03
MAX_ROUNDED_DEVIATIONS = 3
MAX_RANGE_EXCESS = 20


@dataclass(frozen=True, eq=False)
class ArrayField(Field):
    """A signal or an image of one shape. An example that is all NaN is absent.

    Attributes:
        codec: Holds the layout, and standardizes each channel.
        is_aligned: Whether its positions are those of the data, so that it enters as channels.
    """

    codec: ScaledArrayCodec
    is_aligned: bool

    @property
    def spec(self) -> FieldSpec:
        return FieldSpec("channels" if self.is_aligned else "array", self.codec.encoded_shape)

    @property
    def cell_type(self) -> str:
        return "image" if self.codec.layout.is_image else "number"

    def describe(self) -> str:
        return self.codec.describe()

    def add_batch_axis(self, given: np.ndarray) -> np.ndarray:
        return given[None] if given.shape == self.codec.layout.shape else given

    def prepare(self, given: np.ndarray, strict: bool) -> Values:
        layout = self.codec.layout
        if _holds_entries(given) and layout.is_image:
            return self._read_files(given)
        is_numeric = given.dtype.kind in "biuf"
        require(
            is_numeric and np.squeeze(given[0]).shape == np.squeeze(np.empty(layout.shape)).shape,
            f"The condition {self.name!r} takes {self.describe()}, but has shape {given.shape}.",
        )
        self._validate_units(given)
        return given.reshape(len(given), *layout.shape)

    def encode(self, values: np.ndarray) -> ConditionField:
        x = self.codec.encode(values)
        return ConditionField(x.nan_to_num(0, 0, 0), x.isfinite().flatten(1).any(1))

    def round_statistics(self) -> Self:
        codec = self.codec
        mean, scale = round_mean_and_scale(codec.mean, codec.scale)
        low = mean + scale * ((codec.low - mean) / scale).floor().clamp(min=-MAX_ROUNDED_DEVIATIONS)
        high = mean + scale * ((codec.high - mean) / scale).ceil().clamp(max=MAX_ROUNDED_DEVIATIONS)
        if codec.layout.dtype == "uint8":  # Its extremes identify nobody.
            return replace(self, codec=replace(codec, mean=mean, scale=scale))
        return replace(self, codec=replace(codec, mean=mean, scale=scale, low=low, high=high))

    def _validate_units(self, given: np.ndarray) -> None:
        """Refuse another bit depth, fractions of 1 for integers, or values far out of range."""
        low, high = self.codec.get_value_range()
        sample = sample_examples(given, MAX_SAMPLED_EXAMPLES)
        maxima = np.fmax.reduce(sample.reshape(len(sample), -1), axis=1).astype(float)
        if np.isnan(maxima).all():
            return
        given_high = float(np.nanmedian(maxima))
        dtype = np.dtype(self.codec.layout.dtype)
        is_fraction = dtype.kind in "iu" and given_high <= 1 and (sample * 1.0 % 1 > 0).any()
        has_other_depth = {dtype.name, given.dtype.name} == {"uint8", "uint16"}
        is_far = given_high - high > MAX_RANGE_EXCESS * (high - low or 1)
        require(
            not (is_fraction or has_other_depth or is_far),
            f"The condition {self.name!r} had {dtype} values up to {high:g} in training, but has "
            f"{given.dtype} values up to {np.nanmax(maxima):g}. Use the same units.",
        )

    def _read_files(self, entries: np.ndarray) -> np.ndarray:
        """Scale and crop image files to the layout."""
        target = create_image_target(self.codec)
        dtype = target.layout.dtype if all(entries) else "float32"

        def read_example(entry: ImageEntry | None) -> np.ndarray:
            if entry is None:
                return np.full(target.layout.shape, np.nan, dtype)
            pixels = open_image(entry, target)[:]
            if pixels.shape[:2] != target.size:
                pixels = resize_and_crop(pixels, target.size, target.is_color)
            return target.axes.from_pixels(cast_values(pixels, dtype))

        return cache.concatenate_to_memmap(read_example(entry)[None] for entry in entries)


@dataclass(frozen=True, eq=False)
class ImageField(ArrayField):
    """An image of any size that shows what the data does. The codec's size is that of a crop.

    Its prepared values are `Pixels` at the size of the data, or None; or else crops of those.

    Attributes:
        scale: The data's side over this image's.
        label_values: For a label map, its values, each of which also gets a channel of its own.
    """

    scale: float = 1.0
    label_values: Tensor | None = None

    @property
    def spec(self) -> FieldSpec:
        channel_count, *sides = self.codec.encoded_shape
        label_count = 0 if self.label_values is None else len(self.label_values)
        return FieldSpec("channels", (channel_count + label_count, *sides))

    @property
    def axes(self) -> ImageAxes:
        return ImageAxes.from_layout(self.codec.layout)

    def describe(self) -> str:
        return "an image" if self.scale == 1 else f"an image at 1/{self.scale:g} of the side"

    def add_batch_axis(self, given: np.ndarray) -> np.ndarray:
        if given.dtype == object:
            return given
        rank = len(self.codec.layout.shape)
        # For a gray model, (height, width, 3) is a color image and not a stack of narrow ones.
        has_channel_axis = (
            rank == 2 and given.ndim == 3 and given.shape[2] <= MAX_COLOR_CHANNELS < given.shape[1]
        )
        return given[None] if given.ndim == rank or has_channel_axis else given

    def prepare(self, given: np.ndarray, strict: bool) -> np.ndarray:
        images = _open_images(self.name, given, create_image_target(self.codec))
        if self.label_values is not None:
            images = [
                i and LazyPixels(i.shape, partial(self._read_labels, i, strict)) for i in images
            ]
        elif given.dtype != object:
            self._validate_units(given)
        return np.fromiter((image and self._scale_image(image) for image in images), object)

    def encode(self, values: np.ndarray) -> ConditionField:
        if values.dtype == object:
            values = self._stack_images(values)
        x, present = super().encode(values)
        if self.label_values is not None:
            labels = torch.from_numpy(self.codec.layout.to_network(values).astype(np.float32))
            x = torch.cat([x, labels == self.label_values.view(-1, 1, 1)], dim=1)
        return ConditionField(x, present)

    def load_at_size(self, image: ScaledPixels, size: Size) -> np.ndarray:
        """Return the pixels of a prepared image, resized to the `size` of its example."""
        return self._resize(image.original[:], size)

    def _stack_images(self, images: np.ndarray) -> np.ndarray:
        """Load each distinct image once. Sizes that differ by rounding become the first one's."""
        height, width, _ = next((image.shape for image in images if image), (1, 1, 1))
        loaded = {id(None): np.full((height, width, self.axes.channel_count), np.nan, np.float32)}
        for image in filter(None, images):
            require(
                np.allclose(image.shape[:2], (height, width), rtol=SCALE_TOLERANCE),
                f"Images of one size have the condition {self.name!r} at different sizes.",
            )
            if id(image) not in loaded:
                loaded[id(image)] = self.load_at_size(image, (height, width))
        return np.stack([self.axes.from_pixels(loaded[id(image)]) for image in images])

    def _read_labels(self, image: Pixels, strict: bool) -> np.ndarray:
        """Return a label map. A mask of two values may be given as 0 and 1, or 0 and 255."""
        assert self.label_values is not None
        known = self.label_values.numpy()
        pixels = image[:]
        unknown = np.setdiff1d(pixels[~np.isnan(pixels)], known)
        if (
            len(known) == 2
            and len(unknown)
            and np.isin(pixels, (0, 1 if 1 in unknown else 255)).all()
        ):
            return np.asarray(np.where(pixels > 0, known[1], known[0]), self.codec.layout.dtype)
        require(
            not (strict and len(unknown)),
            f"The condition {self.name!r} has the value {unknown[:1].tolist()}, but it is a label "
            f"map of {known.astype(int).tolist()}.",
        )
        return pixels

    def _scale_image(self, image: Pixels) -> ScaledPixels:
        height, width, channel_count = image.shape
        size = (max(1, round(height * self.scale)), max(1, round(width * self.scale)))
        return ScaledPixels((*size, channel_count), lambda: self._resize(image[:], size), image)

    def _resize(self, pixels: np.ndarray, size: Size) -> np.ndarray:
        if pixels.shape[:2] == size:
            return pixels
        if self.label_values is not None:
            return resize_nearest(pixels, size)
        return cast_values(resize_float(pixels, size, Image.Resampling.BICUBIC), pixels.dtype.name)


@dataclass(frozen=True)
class ScaledPixels(LazyPixels):
    """An image at the size of the data, with the `original` that it is resized from."""

    original: Pixels


def fit_array_field(name: str, training: Dataset, data_codec: Codec) -> ArrayField | None:
    """Return the field for a condition of signals or images; None if it is a plain vector."""
    given = training.conditions[name]
    data_layout = data_codec.layout if isinstance(data_codec, ArrayCodec) else None
    sample = sample_examples(given, MAX_SAMPLED_EXAMPLES)
    if sample.dtype == object:
        entries = list(filter(None, given[:]))
        groupings = group_training_planes(entries, None)
        layout = choose_target([groupings[entry.header] for entry in entries], None, False).layout
        sample = sample_examples(np.fromiter(entries, object), MAX_SAMPLED_EXAMPLES)
    elif positions := find_position_axes(name, sample, data_layout):
        layout = Layout.from_positions(sample.shape[1:], sample.dtype.name, positions, MAX_SIDE)
    else:
        return None
    scale = None
    if data_layout is not None and layout.is_image and training.values[:1].dtype == object:
        scale = find_scale(
            find_image_sizes(name, given[:], data_layout), [i.shape[:2] for i in training.values[:]]
        )
    if layout.is_image:
        target = ImageTarget(layout, 255 if layout.dtype == "uint8" else None)
        images = (image[:] for image in _open_images(name, sample, target) if image)
        pixels = np.concatenate([_sample_pixels(image) for image in images])
    else:
        pixels = np.moveaxis(layout.to_network(sample), 1, -1).reshape(-1, layout.network_shape[0])
    require(np.isfinite(pixels).any(), f"The condition {name!r} has no finite value.")
    if scale is not None:
        _, height, width = data_codec.encoded_shape
        codec = _fit_codec(layout.with_size((height, width)), pixels)
        return ImageField(
            name, codec, True, scale, _find_label_values(_open_images(name, given[:], target))
        )
    if sample.dtype != object:
        layout = Layout.from_positions(sample.shape[1:], sample.dtype.name, positions)
    has_same_positions = layout.network_shape[1:] == data_codec.encoded_shape[1:]
    return ArrayField(name, _fit_codec(layout, pixels), is_aligned=has_same_positions)


def find_position_axes(name: str, given: np.ndarray, data_layout: Layout | None) -> tuple[int, ...]:
    """Return the position axes of an array's examples: none for a vector."""
    if data_layout is not None and given.shape[1:] == data_layout.shape:
        return data_layout.get_position_axes()
    if (
        data_layout is not None
        and data_layout.is_image
        and given.ndim == 1 + len(data_layout.shape)
    ):
        axes = ImageAxes.from_layout(data_layout)
        if (
            axes.get_shape(tuple(given.shape[1 + axis] for axis in axes.position_axes))
            == given.shape[1:]
        ):
            return axes.position_axes
    data_sides = () if data_layout is None else data_layout.network_shape[1:]
    if data_sides and given.shape[1:] == data_sides:
        return tuple(range(len(data_sides)))
    is_like_data = len(data_sides) == 2 and given.ndim >= 3
    if is_like_data and given.ndim == 3:
        return (0, 1)
    if given[0].size <= MAX_VECTOR_VALUES and not is_like_data:
        return ()
    try:
        return infer_position_axes(np.nan_to_num(given), is_image=False)
    except InputError:
        raise InputError(
            f"Cannot tell which axes of the condition {name!r}, of shape {given.shape[1:]}, are "
            "channels. Give images as (height, width, channels), or flatten each example."
        ) from None


def find_image_sizes(name: str, given: np.ndarray, data_layout: Layout) -> list[Size | None]:
    """Return the height and width of each example's image, or None; nothing for other values."""
    if _holds_entries(given):
        return [entry and entry.header.size for entry in given]
    if given.ndim < 3:
        return []
    positions = find_position_axes(name, sample_examples(given, MAX_SAMPLED_EXAMPLES), data_layout)
    if len(positions) != 2:
        return []
    return [(given.shape[1 + positions[0]], given.shape[1 + positions[1]])] * len(given)


def find_scale(sizes: Sequence[Size | None], data_sizes: Sequence[Size]) -> float | None:
    """Return the factor by which most examples are larger than their condition, if there is one."""
    pairs = [(size, data_size) for size, data_size in zip(sizes, data_sizes, strict=True) if size]
    scale = float(np.median([data_size[0] / size[0] for size, data_size in pairs]))
    if abs(scale - round(scale)) <= SCALE_TOLERANCE * scale:
        scale = float(round(scale))
    match_count = sum(has_scale(size, data_size, scale) for size, data_size in pairs)
    return scale if 2 * match_count > len(pairs) else None


def has_scale(size: Sequence[int], data_size: Sequence[int], scale: float) -> bool:
    """Return whether `data_size` is `scale` times `size`, but for rounding."""
    return all(
        abs(own * scale - other) < max(scale, 1) for own, other in zip(size, data_size, strict=True)
    )


def _holds_entries(given: np.ndarray) -> bool:
    return given.dtype == object and all(isinstance(item, ImageEntry | None) for item in given)


def _open_images(name: str, given: np.ndarray, target: ImageTarget) -> list[Pixels | None]:
    """Return image files, or an array of images of any size, as pixels for `target`."""
    if _holds_entries(given):
        return [entry and open_image(entry, target) for entry in given]
    axes = target.match_axes(given.shape[1:]) if given.dtype.kind in "biuf" else None
    if axes is None or axes.channel_count != target.channel_count:
        expected = target.axes.get_shape((0, 0))
        shape = ", ".join(str(length or "side") for length in expected)
        raise InputError(
            f"The condition {name!r} takes images of shape (count, {shape}), not {given.shape}."
        )
    views = map(axes.to_pixels, given)
    return [LazyPixels(pixels.shape, pixels.view) for pixels in views]


def _sample_pixels(image: np.ndarray) -> np.ndarray:
    pixels = image.reshape(-1, image.shape[2])
    return sample_examples(pixels, MAX_SAMPLED_PIXELS)


def _fit_codec(layout: Layout, pixels: np.ndarray) -> ScaledArrayCodec:
    """Standardize each channel by `pixels`, shape (count, channels)."""
    values = np.ma.masked_invalid(pixels.astype(np.float64))
    deviations = values.std(0)
    statistics = (
        values.mean(0),
        np.ma.masked_equal(deviations, 0).filled(1),
        values.min(0),
        values.max(0),
    )
    shape = (-1, *[1] * layout.axis_count)
    mean, scale, low, high = (torch.tensor(np.ma.filled(s, 0)).view(shape) for s in statistics)
    return ScaledArrayCodec(layout, mean, scale, low, high, is_integer=pixels.dtype.kind != "f")


def _find_label_values(images: Iterable[Pixels | None]) -> Tensor | None:
    """Return the values of one-channel integer images if they are few, and otherwise None."""
    values = np.empty(0, np.float32)
    for image in filter(None, images):
        pixels = image[:]
        if pixels.shape[2] > 1 or pixels.dtype.kind == "f":
            return None
        values = np.union1d(values, pixels).astype(np.float32)
        if len(values) > MAX_LABEL_VALUES:
            return None
    return torch.from_numpy(values)
