"""Read torch datasets: one pass for statistics and validation, and again for each training batch.

The global generators of torch, NumPy and `random` are seeded before each item and restored
afterwards. An augmentation or a simulator that uses them thus follows from (seed, step).
"""

import random
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from itertools import count, islice

import numpy as np
import torch
from torch.utils import data as torch_data

from backdrift.data.arrays.examples import (
    Example,
    LabeledArray,
    parse_item,
    parse_labels,
    stack_to_memmap,
)
from backdrift.data.dataset import Dataset, Rows, TorchSource
from backdrift.data.sources import Source
from backdrift.data.splits import hash_examples
from backdrift.runtime.errors import require
from backdrift.runtime.logging import logger

MAX_EXAMPLES = 2**26
MAX_STREAM_EXAMPLES = 10_000
MAX_STREAM_BYTES = 2**30
"""The first pass over an iterable dataset without a length stops at either limit."""

PROBE_COUNT = 256
"""How many items are read twice, to learn whether seeding reproduces them."""

_END = sentinel("_END")


def is_torch_source(source: object) -> bool:
    """Return whether `source` is a torch Dataset or DataLoader."""
    return isinstance(source, torch_data.Dataset | torch_data.DataLoader)


def _unwrap_loader(source: Source) -> Source:
    """Return the dataset of a DataLoader that only shuffles and batches, or else `source`."""
    if not isinstance(source, torch_data.DataLoader):
        return source
    is_plain_sampler = isinstance(source.dataset, torch_data.IterableDataset) or (
        type(source.sampler) in (torch_data.SequentialSampler, torch_data.RandomSampler)
        and len(source.sampler) == len(source.dataset)  # type: ignore[arg-type]
    )
    require(
        is_plain_sampler and source.batch_size and source.collate_fn is torch_data.default_collate,
        "A DataLoader with its own sampler or collate_fn, or without a batch_size, cannot be "
        "used. Pass a Dataset whose items are single examples.",
    )
    return source.dataset


def read_dataset(source: Source) -> Dataset:
    """Read one pass of a torch Dataset or DataLoader, or the start of an endless one."""
    dataset = _unwrap_loader(source)
    is_iterable = isinstance(dataset, torch_data.IterableDataset)
    length = len(dataset) if isinstance(dataset, Sized) else None
    require(is_iterable or length is not None, "A map-style Dataset needs a __len__.")
    require(
        (length or 0) <= MAX_EXAMPLES,
        f"The dataset's length {length} exceeds the limit of {MAX_EXAMPLES:,}. "
        "Pass it as an IterableDataset without a __len__.",
    )
    with _preserve_generators():
        values, labels = stack_to_memmap(_read_pass(dataset, length))
        probe = list(islice(_read_pass(dataset, length), min(PROBE_COUNT, len(values))))
    names = None if labels is None else parse_labels(labels, len(values))
    if not probe:  # It can be iterated only once.
        require(not _is_at_limit(len(values), values.nbytes), "The dataset cannot be restarted.")
        return Dataset(values, names)
    is_complete = length is not None or not _is_at_limit(len(values), values.nbytes)
    if not is_complete:
        logger.info(
            f"The dataset has no __len__, so statistics and scores use its first {len(values):,}."
        )
    pairs = zip(probe, values, strict=False)
    is_reproducible = all(second.tobytes() == first.tobytes() for (second, _), first in pairs)
    return Dataset(values, names, source=TorchSource(dataset, names, is_reproducible, is_complete))


def _read_pass(dataset: Source, length: int | None) -> Iterator[Example]:
    _seed_generators(0)
    is_iterable = isinstance(dataset, torch_data.IterableDataset)
    items = iter(dataset) if is_iterable else map(dataset.__getitem__, count())
    byte_count = 0
    for index in count() if length is None else range(length):
        if length is None and _is_at_limit(index, byte_count):
            return
        _seed_generators(index)
        if (item := next(items, _END)) is _END:
            return
        values, label = parse_item(item)
        byte_count += values.nbytes
        yield values.copy(), label


def _is_at_limit(example_count: int, byte_count: int) -> bool:
    return example_count >= MAX_STREAM_EXAMPLES or byte_count >= MAX_STREAM_BYTES


class BlockReader:
    """Reads the training split of a torch dataset again, one block of steps at a time.

    Args:
        rows: The training rows of the first pass.
    """

    def __init__(self, rows: Rows, seed: int) -> None:
        assert rows.source is not None
        self.rows = rows
        self.source = rows.source
        self.seed = seed
        self._stream: Iterator[Example] | None = None
        self._block: tuple[range, np.ndarray, np.ndarray | None] | None = None

    def read_batch(self, indices: np.ndarray, draws: np.ndarray, block: range) -> LabeledArray:
        """Return fresh examples in the first pass's form, and their class names if items have any.

        Args:
            indices: Which training rows a map-style dataset reads.
            draws: Each example's number among all that the run draws.
            block: The numbers that all processes draw in this block of steps.
        """
        with _preserve_generators():
            if not self.source.is_iterable:
                return self._stack_examples(
                    map(self._get_item, self.rows.index[indices], draws, strict=True)
                )
            if self._block is None or self._block[0] != block:
                self._stream = self._stream or self._read_stream(block.start)
                self._block = block, *self._stack_examples(islice(self._stream, len(block)))
        _, values, names = self._block
        order = np.random.default_rng([self.seed % 2**64, block.start]).permutation(len(block))
        selected = order[draws - block.start]
        return values[selected], None if names is None else names[selected]

    def _get_item(self, index: int, draw: int) -> Example:
        _seed_generators(self.seed, int(draw), 0)
        return parse_item(self.source.dataset[int(index)])

    def _read_stream(self, first_draw: int) -> Iterator[Example]:
        """Yield epoch after epoch of an iterable dataset, without its held-out examples.

        Those are identified by index, which survives augmentation, and by value, which survives
        shuffling.
        """
        hashes = hash_examples(self.rows.base)
        held_out_indices = set(np.setdiff1d(np.arange(len(hashes)), self.rows.index).tolist())
        held_out_hashes = np.setdiff1d(hashes, hashes[self.rows.index])
        held_out_values = {
            self.rows.base[index].tobytes()
            for index in np.flatnonzero(np.isin(hashes, held_out_hashes)).tolist()
        }
        # A resumed run continues within the epoch.
        draw = first_draw - first_draw % len(self.rows) if self.source.is_complete else first_draw
        attempt = 0
        while True:
            epoch_start = draw
            _seed_generators(self.seed, draw, attempt)
            items = iter(self.source.dataset)
            for index in count():
                _seed_generators(self.seed, draw, attempt)
                if (item := next(items, _END)) is _END:
                    break
                if index in held_out_indices:
                    continue
                values, label = parse_item(item)
                if values.tobytes() in held_out_values:
                    attempt += 1
                    continue
                if draw >= first_draw:
                    yield values, label
                draw += 1
                attempt = 0
            require(draw > epoch_start, "The dataset gave no examples when it was iterated again.")

    def _stack_examples(self, examples: Iterator[Example]) -> LabeledArray:
        values, labels = stack_to_memmap(examples)
        first = self.rows.base[0]
        require(
            values[0].size == first.size,
            f"The dataset gave an example of shape {values.shape[1:]}, but the model takes "
            f"{first.shape}. Resize the examples in the dataset.",
        )
        require(np.isfinite(values).all(), "The dataset gave an example with NaN or infinity.")
        names = None if labels is None else parse_labels(labels, len(values))
        return values.reshape(-1, *first.shape), names


def _seed_generators(*key: int) -> None:
    seed = hash(key) % 2**32
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


@contextmanager
def _preserve_generators() -> Iterator[None]:
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    try:
        with torch.random.fork_rng([]):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
