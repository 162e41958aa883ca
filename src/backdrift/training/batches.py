"""Batches that follow from (seed, step) alone, so that a run resumes with no saved generator."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from backdrift.conditioning import LABEL, Condition, merge_conditions
from backdrift.conditioning.encoder import select_specs
from backdrift.data.arrays.torch_datasets import BlockReader
from backdrift.data.codec import Codec
from backdrift.data.conditions import ConditionCodec
from backdrift.data.dataset import Dataset, Rows
from backdrift.run_config import Recipe
from backdrift.runtime.devices import get_float64_device, is_asynchronous
from backdrift.runtime.errors import require
from backdrift.runtime.randomness import RandomStream
from backdrift.runtime.transfers import upload
from backdrift.training.device_cache import DeviceCache, create_device_cache
from backdrift.training.objectives import Batch

MAX_SHUFFLED_EXAMPLES = 2**24
"""Past this many examples, they are drawn with replacement, which needs no table."""

MAX_BLOCK_VALUES = 2**21
MAX_BLOCK_STEPS = 64
MIN_VALIDATION_BATCHES = 8
MAX_VALIDATION_BATCHES = 32
MAX_KEPT_VALIDATION_VALUES = 2**23
MIN_BUCKET_SPACING = 8
MIXED_LABEL_DROPOUT = 0.5


def round_up_to_bucket(length: int) -> int:
    """Return the next of a set of lengths that has four in each doubling."""
    spacing = max(1 << max((length - 1).bit_length() - 3, 0), MIN_BUCKET_SPACING)
    return spacing * math.ceil(length / spacing)


def drop_fields(condition: Condition, probability: float, rng: RandomStream) -> Condition:
    """Drop all of an example's fields with `probability`, and a random subset twice as often.

    The subset's size is uniform, so that the network learns to do with any one field, or without.
    """
    count = len(condition)
    if LABEL in condition.fields and len(condition.fields) > 1:
        # Classes often come unasked, from subdirectories, so most requests will lack them.
        label = condition.fields[LABEL]
        is_kept = rng.uniform((count,)) >= MIXED_LABEL_DROPOUT
        others = Condition({name: f for name, f in condition.fields.items() if name != LABEL})
        labels = {LABEL: label._replace(present=label.present & is_kept)}
        return Condition(labels | drop_fields(others, probability, rng).fields)
    condition = condition.drop(rng.uniform((count,)) < probability)
    if len(condition.fields) == 1:
        return condition
    is_partial = rng.uniform((count, 1)) < 2 * probability
    rates = rng.uniform((count, 1)) * is_partial
    return condition.drop(rng.uniform((count, len(condition.fields))) < rates)


@dataclass
class BatchLoader:
    """Reads, encodes and augments the examples of one split.

    Attributes:
        validate_values: Refuses values that a torch dataset yields after its first pass.
    """

    codec: Codec
    condition_codec: ConditionCodec
    dataset: Dataset
    recipe: Recipe
    seed: int
    device: torch.device
    validate_values: Callable[[np.ndarray], None] | None = None
    _epoch_order: tuple[int, np.ndarray] | None = None

    def iterate_steps(self, first_step: int, shards: list[range]) -> Iterator[list[Batch]]:
        """Yield the microbatches of each step, without end.

        A block of steps is prepared at once, since small batches cost mostly the calls themselves.

        Args:
            first_step: Counted from 1.
            shards: The rows of the whole batch that make up each of this process's microbatches.
        """
        size = min(max(MAX_BLOCK_VALUES // self._loaded_value_count, 1), MAX_BLOCK_STEPS)
        for start in count(first_step - (first_step - 1) % size, size):
            blocks = [self._load_block(range(start, start + size), rows) for rows in shards]
            steps = map(list, zip(*blocks, strict=True))
            yield from islice(steps, max(first_step - start, 0), None)

    def iterate_validation(self) -> Iterator[Batch]:
        """Yield the same batches and noise each time. A small split is seen several times."""
        total = len(self.dataset)
        size = self.recipe.batch_size
        batch_count = min(
            max(math.ceil(total / size), MIN_VALIDATION_BATCHES), MAX_VALIDATION_BATCHES
        )
        indices = np.arange(batch_count * size) * total // (batch_count * size)
        for index in range(batch_count if total else 0):
            batch = self._validation_batches.get(index)
            if batch is None:
                rng = RandomStream("validation", first=index * size)
                batch = self.load_examples(indices[index::batch_count], rng)
                if batch_count * self._loaded_value_count <= MAX_KEPT_VALIDATION_VALUES:
                    self._validation_batches[index] = batch
            yield batch

    def load_examples(self, indices: np.ndarray, rng: RandomStream) -> Batch:
        """Return these examples, with no augmentation."""
        values = self.dataset.values[indices]
        x = self.codec.encode(values, rng)
        loss_mask = self.codec.compute_loss_mask(values)
        return self._split_into_batches(x, self._select_condition(indices), loss_mask, [rng])[0]

    def _load_block(self, steps: range, rows: range) -> list[Batch]:
        # Row by row, so that an example's draws do not depend on how its batch is sharded.
        indices = np.stack([self._draw_indices(step)[rows.start : rows.stop] for step in steps], 1)
        indices = indices.ravel()
        rng = RandomStream(self.seed, "block", steps.start, first=rows.start * len(steps))
        if self._device_cache is None:
            values, condition = self._read(indices, steps, rows)
            x = self.codec.encode(values, rng)
            loss_mask = self.codec.compute_loss_mask(values)
        else:
            x = self._device_cache.gather(indices)
            condition = self._select_condition(indices)
            loss_mask = None
        if self.recipe.flip:
            is_flipped = rng.uniform((len(x), 1, 1, 1)) < 0.5
            x = upload(x, self.device)
            x = torch.where(upload(is_flipped, self.device), x.flip(-1), x)
            if loss_mask is not None:
                loss_mask = torch.where(is_flipped, loss_mask.flip(-1), loss_mask)
            if condition is not None:
                condition = self._flip_channel_fields(condition, is_flipped)
        if condition is not None:
            condition = drop_fields(condition, self.recipe.condition_dropout, rng)
        streams = [RandomStream(self.seed, "step", step, first=rows.start) for step in steps]
        return self._split_into_batches(x, condition, loss_mask, streams)

    def _flip_channel_fields(self, condition: Condition, is_flipped: Tensor) -> Condition:
        fields = dict(condition.fields)
        for name in fields.keys() & select_specs(self.condition_codec.specs, "channels"):
            values = fields[name].values
            fields[name] = fields[name]._replace(values=values.flip(-1).where(is_flipped, values))
        return Condition(fields)

    def _split_into_batches(
        self,
        x: Tensor,
        condition: Condition | None,
        loss_mask: Tensor | None,
        streams: Sequence[RandomStream],
    ) -> list[Batch]:
        """Upload examples, and distribute them round-robin, one batch for each stream."""

        def group_by_batch(tensor: Tensor) -> Tensor:
            return torch.unflatten(tensor, 0, (-1, len(streams))).transpose(0, 1).contiguous()

        def upload_batches(tensor: Tensor) -> Tensor:
            return group_by_batch(upload(tensor, self.device))

        dimension_counts = self.codec.count_dimensions(x)
        lengths = group_by_batch(dimension_counts).amax(1).tolist()
        if loss_mask is not None:
            dimension_counts = loss_mask.flatten(1).sum(1)
            loss_mask = upload_batches(loss_mask)
        weights = group_by_batch(dimension_counts).sum(1) / self._batch_value_count
        weights = upload(weights, self.device)
        keys = torch.stack([stream.compute_keys() for stream in streams])
        keys = upload(keys, get_float64_device(self.device))
        x = upload_batches(x)
        condition = None if condition is None else condition.map(upload_batches)
        return [
            self._fit_padding(
                Batch(
                    x[index],
                    None if condition is None else condition[index],
                    None if loss_mask is None else loss_mask[index],
                    keys[index],
                    weights[index],
                ),
                length,
            )
            for index, length in enumerate(lengths)
        ]

    def _fit_padding(self, batch: Batch, length: int) -> Batch:
        """Trim or pad sequences to the longest's `length` or, for graphs, to one of a few."""
        if self.codec.padding_value is None:
            return batch
        if is_asynchronous(self.device):
            length = min(round_up_to_bucket(length), self.codec.encoded_shape[-1])
        padding = (0, length - batch.x.shape[-1])
        return batch._replace(
            x=F.pad(batch.x, padding, value=self.codec.padding_value),
            loss_mask=None if batch.loss_mask is None else F.pad(batch.loss_mask, padding),
        )

    @property
    def _batch_value_count(self) -> int:
        return self.recipe.batch_size * math.prod(self.codec.encoded_shape)

    @property
    def _loaded_value_count(self) -> int:
        return (
            self._batch_value_count + self.recipe.batch_size * self.condition_codec.count_values()
        )

    @cached_property
    def _validation_batches(self) -> dict[int, Batch]:
        return {}

    @cached_property
    def _device_cache(self) -> DeviceCache | None:
        if self._reader is not None:
            return None
        return create_device_cache(self.codec, self.dataset.values, self.device)

    def _read(
        self, indices: np.ndarray, steps: range, rows: range
    ) -> tuple[np.ndarray, Condition | None]:
        """Return the values and conditions of these rows of these steps, row by row."""
        condition = self._select_condition(indices)
        if self._reader is None:
            return self.dataset.values[indices], condition
        size = self.recipe.batch_size
        block = range((steps.start - 1) * size, (steps.stop - 1) * size)
        draws = np.add.outer(np.array(rows), np.array(block[::size])).ravel()
        values, names = self._reader.read_batch(indices, draws, block)
        if self.validate_values:
            self.validate_values(values)
        labels = self.condition_codec.encode_class_names(names)
        if names is None or labels is None:
            return values, condition
        unknown = np.unique(names[~labels.fields[LABEL].present.numpy()]).tolist()
        require(
            not unknown,
            f"The dataset gave the labels {unknown[:5]}, which its first pass lacked. "
            "Shuffle it, or give it a __len__ that covers every class.",
        )
        return values, merge_conditions(condition, labels)

    def _select_condition(self, indices: np.ndarray) -> Condition | None:
        labels = None if self._labels is None else self._labels[torch.from_numpy(indices)]
        fields = self.condition_codec.encode_fields(self.dataset.conditions, indices)
        return merge_conditions(labels, fields)

    @cached_property
    def _labels(self) -> Condition | None:
        return self.condition_codec.encode_class_names(self.dataset.labels)

    @cached_property
    def _reader(self) -> BlockReader | None:
        values = self.dataset.values
        return (
            BlockReader(values, self.seed) if isinstance(values, Rows) and values.source else None
        )

    def _draw_indices(self, step: int) -> np.ndarray:
        size = self.recipe.batch_size
        total = len(self.dataset)
        if total > MAX_SHUFFLED_EXAMPLES or total < size:
            return self._create_generator(step).integers(total, size=size)
        epoch, offset = divmod((step - 1) * size, total)
        indices = self._shuffle(epoch)[offset : offset + size]
        if len(indices) < size:
            return np.concatenate([indices, self._shuffle(epoch + 1)[: size - len(indices)]])
        return indices

    def _shuffle(self, epoch: int) -> np.ndarray:
        if self._epoch_order is None or self._epoch_order[0] != epoch:
            order = self._create_generator(epoch).permutation(len(self.dataset))
            self._epoch_order = epoch, order
        return self._epoch_order[1]

    def _create_generator(self, counter: int) -> np.random.Generator:
        return np.random.default_rng([self.seed % 2**64, counter])
