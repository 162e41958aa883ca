"""Images that are paired with an image as their condition: trained on crops, sampled in tiles."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from backdrift.data.arrays import array_files
from backdrift.data.arrays.axes import infer_position_axes, parse_axes
from backdrift.data.arrays.layout import Layout
from backdrift.data.codec import Samples
from backdrift.data.dataset import (
    Dataset,
    Rows,
    Values,
    hash_values,
    iterate_chunks,
    sample_examples,
)
from backdrift.data.images import image_files, native_images
from backdrift.data.images.image_sources import (
    ImageEntry,
    holds_image_files,
    list_images,
)
from backdrift.data.images.image_target import ImageTarget
from backdrift.data.images.native_images import Crops, Size
from backdrift.data.images.rasters import ImageAxes
from backdrift.data.images.target_inference import choose_target, group_training_planes
from backdrift.data.sources import Source, as_path
from backdrift.data.splits import MIN_SPLIT_SIZE, split_randomly
from backdrift.gaussian.fitted import FittedSolver
from backdrift.modalities.arrays import fields, filling, tiling, writing
from backdrift.modalities.arrays.codec import ArrayCodec
from backdrift.modalities.arrays.fields import ImageField
from backdrift.modalities.arrays.images import create_image_target
from backdrift.modalities.arrays.modality import ArrayModality, fit_codec, is_categorical
from backdrift.modalities.arrays.reading import match_layout
from backdrift.modalities.arrays.scaled_arrays import ScaledArrayCodec
from backdrift.modalities.base import TaskOptions
from backdrift.network_protocol import Network
from backdrift.runtime.errors import InputError, require
from backdrift.runtime.logging import create_progress_bar, logger
from backdrift.runtime.randomness import RandomStream
from backdrift.sampling.pipeline import SamplingPipeline
from backdrift.sampling.scores import MAX_CALLS, MIN_CALLS, Score, score_dataset
from backdrift.settings import Settings

DEFAULT_CROP_SIDE = 48
MAX_UNCROPPED_PIXELS = 64 * 64
CROPS_PER_TILE = 64
MAX_CROP_COUNT = 2**21
MAX_IMAGE_VALUES = 2**27
IMAGE_CALL_BUDGET = 64
"""The network calls that the tiles of one image share in a score. Their noise averages out."""

type PairFields = Callable[[Dataset], Mapping[str, Values]]
"""Returns the user's own values of each field, for a dataset's examples."""


class ImagePairModality(ArrayModality):
    """Images of any size. Its datasets hold whole images until `extract_windows` crops them.

    Attributes:
        image_fields: The conditions that show the same scene as the data.
    """

    def __init__(self, codec: ArrayCodec, image_fields: Sequence[ImageField] = ()) -> None:
        super().__init__(codec)
        self.image_fields = {field.name: field for field in image_fields}

    @property
    def crop_size(self) -> Size:
        _, height, width = self.codec.encoded_shape
        return height, width

    @property
    def alignment(self) -> int:
        """The spacing of crops that keeps the pixel grid of every enlarged condition in phase."""
        return _compute_alignment([field.scale for field in self.image_fields.values()])

    @classmethod
    def fit_if_paired(
        cls, source: Source, settings: Settings, pair_fields: PairFields
    ) -> tuple[Self, Dataset] | None:
        """Like `fit`, but return None unless a condition is an image in the data's proportions."""
        opened = _open_for_training(source, settings)
        if opened is None:
            return None
        dataset, target = opened
        sizes = _list_sizes(dataset)
        scales = []
        for name, given in pair_fields(dataset).items():
            if (field_sizes := fields.find_image_sizes(name, given[:], target.layout)) and (
                scale := fields.find_scale(field_sizes, sizes)
            ):
                scales.append(scale)
        if not scales:
            return None
        crop_size = settings.size or _choose_crop_size(sizes, _compute_alignment(scales))
        dataset = _load_images(dataset) if holds_image_files(source) else dataset
        _validate_sizes(dataset, crop_size)
        origins = native_images.list_covering_origins(_list_sizes(dataset), crop_size)
        tiles = Crops(dataset.values, origins, crop_size, target.axes)
        codec = fit_codec(tiles, target.layout.with_size(crop_size), settings)
        if isinstance(codec, ScaledArrayCodec):
            codec = codec.without_position_means()
        if set(sizes) != {crop_size}:
            logger.info(f"Training on crops of {crop_size[0]}×{crop_size[1]} (the model's `size`).")
        palette = None if target.palette is None else tuple(target.palette)
        return cls(replace(codec, palette=palette)), dataset

    def read(self, source: Source, split: str = "test") -> Dataset:
        if holds_image_files(source):
            dataset = _load_images(_open_files(source, split, create_image_target(self.codec)))
        else:
            dataset = array_files.read_array(source, split)
            values, axes = match_layout(self.codec, dataset.values)
            axes = axes or ImageAxes.from_layout(self.codec.layout)
            require(
                axes.channel_count == self.codec.encoded_shape[0],
                f"The model takes {self.codec.describe()}, but the data has shape {values.shape}.",
            )
            dataset = _split_array(replace(dataset, values=values), axes)
        _validate_sizes(dataset, self.crop_size)
        for pixels in dataset.values:
            self.codec.validate_values(pixels)
        return dataset

    def read_for_tuning(self, source: Source, settings: Settings) -> tuple[Self, Dataset]:
        dataset = self.read(source, "train")
        if not isinstance(self.codec, ScaledArrayCodec):
            return self, dataset
        codec = self.codec
        for chunk in iterate_chunks(self.extract_windows(dataset).values):
            codec = codec.cover_values(chunk, extrapolate=False)
        return type(self)(codec, list(self.image_fields.values())), dataset

    def with_split_rule(self, dataset: Dataset) -> Self:
        return self

    def split(self, dataset: Dataset, hold_out: bool) -> tuple[Dataset, Dataset]:
        """Hold out whole images, each together with its copies."""
        if not hold_out:
            return dataset[:], dataset[:0]
        digests = [hash_values(pixels) for pixels in dataset.values[:]]
        return split_randomly(dataset, np.unique(digests, return_inverse=True)[1], MIN_SPLIT_SIZE)

    def extract_windows(self, dataset: Dataset, is_random: bool = False) -> Dataset:
        """Return crops, and the same crops of each image field: many at random, or a tiling."""
        sizes = _list_sizes(dataset)
        origins = native_images.list_covering_origins(sizes, self.crop_size)
        if is_random and len(origins) > len(sizes):
            count = min(CROPS_PER_TILE * len(origins), MAX_CROP_COUNT)
            origins = native_images.draw_origins(sizes, self.crop_size, count, self.alignment)
        indices = origins[:, 0]
        conditions: dict[str, Values] = {}
        for name, values in dataset.conditions.items():
            conditions[name] = Rows(values, indices)
            if field := self.image_fields.get(name):
                images = _resize_conditions(field, dataset)
                conditions[name] = Crops(images, origins, self.crop_size, field.axes)
        axes = ImageAxes.from_layout(self.codec.layout)
        return Dataset(
            Crops(dataset.values[:], origins, self.crop_size, axes),
            labels=None if dataset.labels is None else dataset.labels[indices],
            names=None if dataset.names is None else dataset.names[indices],
            conditions=conditions,
        )

    def list_sample_shapes(self, columns: Mapping[str, Values]) -> list[tuple[int, ...]]:
        shapes = super().list_sample_shapes(columns)
        for name in reversed([name for name in self.image_fields if name in columns]):
            images = columns[name][:]
            if images.dtype != object:  # They are crops already.
                continue
            count = max(len(shapes), len(images))
            shapes = [
                shape if image is None else (shape[0], *image.shape[:2])
                for shape, image in zip(
                    shapes * (count // len(shapes)), np.resize(images, count), strict=True
                )
            ]
        for shape in shapes:
            require(
                math.prod(shape) <= MAX_IMAGE_VALUES,
                f"An image of {shape[1]:,}×{shape[2]:,} is past the limit of "
                f"{MAX_IMAGE_VALUES:,} values. Cut it into parts.",
            )
        return shapes

    def sample(
        self, pipeline: SamplingPipeline, count: int, rng: RandomStream, options: TaskOptions
    ) -> Samples:
        size = tiling.find_condition_size(pipeline.condition, self.image_fields) or self.crop_size
        return self.codec.decode(self._tile_pipeline(pipeline, size).generate(count))

    def fill(
        self, pipeline: SamplingPipeline, source: Source, rng: RandomStream, options: TaskOptions
    ) -> Samples:
        return filling.fill_examples(
            pipeline, self.codec, source, options.mask, self._tile_pipeline
        )

    def score(self, pipeline: SamplingPipeline, dataset: Dataset, exact: bool) -> Score:
        """Score the tiles of each image, and report their mean as the image's."""
        if not isinstance(dataset.values, Crops):
            return super().score(pipeline, dataset, exact)
        indices = dataset.values.origins[:, 0]
        tile_counts = np.bincount(indices)
        calls = int(np.clip(IMAGE_CALL_BUDGET // tile_counts.min(), MIN_CALLS, MAX_CALLS))
        score = score_dataset(pipeline, dataset, exact, calls=calls)
        return replace(
            score,
            names=score.names and [score.names[row] for row in tile_counts.cumsum() - 1],
            per_example=np.bincount(indices, score.per_example) / tile_counts,
            per_example_stderr=np.bincount(indices, score.per_example_stderr**2) ** 0.5
            / tile_counts,
        )

    def name_samples(self, samples: Samples, stems: Sequence[str]) -> Samples:
        return writing.name_images(self.codec, samples, stems)

    def _tile_pipeline(self, pipeline: SamplingPipeline, size: Size) -> SamplingPipeline:
        """Return the pipeline for images of `size`."""
        condition = tiling.resize_condition(pipeline.condition, self.image_fields, size)
        pipeline = replace(pipeline, condition=condition)
        if size == self.crop_size:
            return pipeline

        def wrap_network(network: Network) -> Network:
            return tiling.TiledNetwork(network, self.crop_size, self.alignment, self.image_fields)

        if isinstance(pipeline.sampler_config.sampler, FittedSolver):  # It fits one size only.
            pipeline = replace(
                pipeline, sampler_config=replace(pipeline.sampler_config, sampler=None)
            )
        shape = (self.codec.encoded_shape[0], *size)
        return replace(pipeline, shape=shape, wrap_network=wrap_network)


def _open_for_training(source: Source, settings: Settings) -> tuple[Dataset, ImageTarget] | None:
    """Return the images, not yet decoded, and their channels and units; None for other arrays."""
    if holds_image_files(source):
        letters, channels_last = image_files.parse_file_axes(settings.axes)
        entries = list_images(source, "train", channels_last)
        groupings = group_training_planes(entries, letters)
        if any(grouping.example_count > 1 for grouping in groupings.values()):
            return None
        listed = [groupings[entry.header] for entry in entries]
        target = choose_target(listed, None, is_categorical(settings))
        return _open_files(source, "train", target, entries), target
    dataset = array_files.read_array(source, "train", strict=True)
    sample = sample_examples(dataset.values, fields.MAX_SAMPLED_EXAMPLES)
    shape = sample.shape[1:]
    is_image = settings.kind == "images" or settings.size is not None
    axes = settings.axes
    positions = parse_axes(axes, shape) if axes else infer_position_axes(sample, is_image)
    if len(positions) != 2:
        return None
    target = ImageTarget(
        Layout.from_positions(shape, sample.dtype.name, positions, fields.MAX_SIDE)
    )
    return _split_array(dataset, target.axes), target


def _open_files(
    source: Source, split: str, target: ImageTarget, entries: Sequence[ImageEntry] = ()
) -> Dataset:
    entries = entries or list_images(source, split, target.channels_last)
    images = np.fromiter((native_images.open_image(entry, target) for entry in entries), object)
    names = np.array([entry.name for entry in entries])
    path = as_path(source)
    return Dataset(images, image_files.infer_labels(path, names) if path else None, names)


def _load_images(dataset: Dataset) -> Dataset:
    """Decode the images, and skip those that are corrupt."""
    kept = []

    def load_readable() -> Iterator[np.ndarray]:
        with create_progress_bar() as bar:
            for index in bar.track(range(len(dataset)), description="Reading"):
                try:
                    yield dataset.values[index][:]
                    kept.append(index)
                except native_images.CorruptImageError as error:
                    logger.info(f"{error}. Skipping it.")
        require(kept, "No image could be read.")

    images = native_images.store_images(load_readable())
    return replace(dataset[np.array(kept)], values=images)


def _split_array(dataset: Dataset, axes: ImageAxes) -> Dataset:
    return Dataset(np.fromiter(map(axes.to_pixels, dataset.values), object), dataset.labels)


def _list_sizes(dataset: Dataset) -> list[Size]:
    return [image.shape[:2] for image in dataset.values[:]]


def _name_example(dataset: Dataset, index: int) -> str:
    return f"example {index}" if dataset.names is None else str(dataset.names[index])


def _validate_sizes(dataset: Dataset, crop_size: Size) -> None:
    for index, size in enumerate(_list_sizes(dataset)):
        if size[0] < crop_size[0] or size[1] < crop_size[1]:
            raise InputError(
                f"{_name_example(dataset, index)} is {size[0]}×{size[1]}, smaller than the model's "
                f"crops of {crop_size[0]}×{crop_size[1]}, which `size` sets."
            )


def _compute_alignment(scales: Sequence[float]) -> int:
    return math.lcm(*(int(scale) for scale in scales if scale.is_integer()))


def _choose_crop_size(sizes: Sequence[Size], alignment: int) -> Size:
    if len(set(sizes)) == 1 and math.prod(sizes[0]) <= MAX_UNCROPPED_PIXELS:
        return sizes[0]
    usual = np.minimum(np.median(sizes, axis=0).astype(int), max(DEFAULT_CROP_SIDE, 4 * alignment))
    # A stray thumbnail is refused by name, rather than shrinking every crop.
    height, width = np.clip(np.min(sizes, axis=0), (usual + 1) // 2, usual).tolist()
    return height - height % alignment or height, width - width % alignment or width


def _resize_conditions(field: ImageField, dataset: Dataset) -> list[np.ndarray]:
    """Return each example's image of `field` at the example's size. An absent one is NaN."""
    sizes = _list_sizes(dataset)
    images = dataset.conditions[field.name][:]
    indices = [index for index, image in enumerate(images) if image is not None]
    for index in indices:
        size = images[index].original.shape[:2]
        require(
            fields.has_scale(size, sizes[index], field.scale),
            f"{_name_example(dataset, index)} is {sizes[index][0]}×{sizes[index][1]} and its "
            f"condition {size[0]}×{size[1]}, but the sides of a pair must differ by a factor of "
            f"{field.scale:g}.",
        )
    channel_count = field.axes.channel_count
    resized = [np.broadcast_to(np.float32("nan"), (*size, channel_count)) for size in sizes]
    if indices:
        stored = native_images.store_images(
            field.load_at_size(images[i], sizes[i]) for i in indices
        )
        for index, pixels in zip(indices, stored, strict=True):
            resized[index] = pixels
    return resized
