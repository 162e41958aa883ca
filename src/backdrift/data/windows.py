"""Cut sequences into windows, to train, score and fill with a model of limited length.

A sequence is an array of shape (steps, *step_shape). Every function works along its first axis.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import batched, repeat

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from backdrift.data.dataset import Dataset

VALIDATION_BLOCK_COUNT = 8
MAX_BATCH_VALUES = 2**20


def compute_window_lengths(sequence_lengths: np.ndarray, window_length: int) -> np.ndarray:
    """Return the lengths of the disjoint windows that cover each sequence, in order.

    Only the last window of a sequence may be shorter than `window_length`.
    """
    full_counts, remainders = np.divmod(sequence_lengths, window_length)
    full_lengths = np.full(full_counts.sum(), window_length)
    lengths = np.insert(full_lengths, full_counts.cumsum(), remainders)
    return lengths.compress(lengths > 0)


def pad_windows(steps: np.ndarray, lengths: np.ndarray, width: int, padding: float) -> np.ndarray:
    """Cut consecutive steps into windows of these lengths, each padded at its end.

    Args:
        steps: The windows end to end, shape (lengths.sum(), *step_shape).
        lengths: The number of steps in each window, none greater than `width`.
        width: The length of every window after padding.
        padding: The value of the steps that are added.

    Returns:
        A copy, shape (len(lengths), width, *step_shape).
    """
    windows = np.full((len(lengths), width, *steps.shape[1:]), padding, dtype=steps.dtype)
    windows[np.arange(width) < lengths[:, None]] = steps
    return windows


def view_sliding_windows(sequence: np.ndarray, window_length: int) -> np.ndarray:
    """Return the window at every offset, as a read-only view: shape (count, length, *step_shape).

    A sequence that is shorter than `window_length` is its own single window.
    """
    windows = sliding_window_view(sequence, min(window_length, len(sequence)), axis=0)
    return np.moveaxis(windows, -1, 1)


def create_scoring_dataset(windows: np.ndarray, step_count: int) -> Dataset:
    """Return windows that overlap by half, so that each step is scored once and with context.

    The first window scores all of its steps, and each later one its second half. A single window,
    or windows of odd length, stay as they are and have a `context_length` of 0.

    Args:
        windows: The disjoint windows of one sequence, shape (count, length, *step_shape).
        step_count: The length of that sequence, without the padding of its last window.
    """
    window_count, window_length, *step_shape = windows.shape
    if window_count == 1 or window_length % 2:
        return Dataset(windows)
    stride = window_length // 2
    overlapping = view_sliding_windows(windows.reshape(-1, *step_shape), window_length)[::stride]
    return Dataset(overlapping[: math.ceil(step_count / stride) - 1], context_length=stride)


def select_validation_blocks(window_count: int, validation_size: int) -> np.ndarray:
    """Return a mask, shape (window_count,), of evenly spaced blocks of consecutive windows.

    Training windows overlap, so a random split would put nearly every step on both sides.

    Args:
        window_count: The number of disjoint windows.
        validation_size: How many to select. Blocks are cut short if it exceeds half of them.
    """
    is_held_out = np.zeros(window_count, bool)
    blocks = np.array_split(np.arange(validation_size), VALIDATION_BLOCK_COUNT)
    for index, block in enumerate(blocks):
        start = (2 * index + 1) * window_count // (2 * VALIDATION_BLOCK_COUNT)
        is_held_out[start : start + len(block)] = True
    return is_held_out


def iterate_gap_windows(
    sequences: Sequence[np.ndarray],
    gap_indices: Sequence[np.ndarray],
    window_length: int,
    *,
    keep_batch: bool,
) -> Iterator[Sequence[np.ndarray]]:
    """Yield batches of windows that cover every gap, in time linear in the total length.

    The windows are views. The caller fills all gaps of a batch in place before it takes the next
    one, whose windows then have those steps as context. No gap is in two windows of one batch.

    Args:
        sequences: Arrays with the same step shape, of any lengths.
        gap_indices: For each sequence, the increasing indices of its steps that have a gap.
        window_length: The most steps in one window.
        keep_batch: Whether window i of every batch must be of sequence i, which has its own
            condition or random stream; it is empty once that sequence has no gaps left. Otherwise
            every window has a gap, and distant gaps of one sequence share a batch.
    """
    iterators = [
        _slide_window(sequence, cluster, window_length)
        for sequence, indices in zip(sequences, gap_indices, strict=True)
        for cluster in ([indices] if keep_batch else _cluster_gaps(indices, window_length))
    ]
    while True:
        windows = [next(iterator) for iterator in iterators]
        if not any(map(len, windows)):
            return
        if keep_batch:
            yield windows
            continue
        iterators = [iterators[index] for index, window in enumerate(windows) if len(window)]
        window_size = window_length * math.prod(windows[0].shape[1:])
        batch_size = max(1, MAX_BATCH_VALUES // window_size)
        yield from batched(filter(len, windows), batch_size, strict=False)


def _cluster_gaps(gap_indices: np.ndarray, window_length: int) -> list[np.ndarray]:
    """Group the indices such that no window holds gaps of two groups."""
    return np.split(gap_indices, np.flatnonzero(np.diff(gap_indices) >= window_length) + 1)


def _slide_window(
    sequence: np.ndarray, gap_indices: np.ndarray, window_length: int
) -> Iterator[np.ndarray]:
    """Yield views centered on the first gap that is not yet covered, then empty views forever."""
    cursor = 0
    while cursor < len(gap_indices):
        centered_start = int(gap_indices[cursor]) - window_length // 2
        start = max(0, min(centered_start, len(sequence) - window_length))
        yield sequence[start : start + window_length]
        cursor = int(gap_indices.searchsorted(start + window_length))
    yield from repeat(sequence[:0])
