import math
from itertools import batched

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from backdrift.data import windows

PADDING = -1
step_shapes = st.sampled_from([(), (3,), (2, 3)])
step_counts = st.integers(1, 40)
window_lengths = st.integers(1, 12)
gap_masks = st.lists(st.lists(st.booleans(), max_size=40), max_size=4)


def make_sequence(step_count, step_shape):
    """Return distinct values, so that a value identifies its step."""
    return np.arange(step_count * math.prod(step_shape)).reshape(step_count, *step_shape)


def extract_windows(sequence, window_length):
    lengths = windows.compute_window_lengths(np.array([len(sequence)]), window_length)
    return windows.pad_windows(sequence, lengths, window_length, PADDING)


@given(st.lists(st.integers(0, 40), min_size=1), window_lengths)
def test_window_lengths_match_batched(sequence_lengths, window_length):
    expected = [
        len(window)
        for length in sequence_lengths
        for window in batched(range(length), window_length, strict=False)
    ]
    actual = windows.compute_window_lengths(np.array(sequence_lengths), window_length)
    assert actual.tolist() == expected


@given(st.lists(st.integers(0, 5), min_size=1), step_shapes)
def test_padded_windows_hold_consecutive_steps(lengths, step_shape):
    steps = make_sequence(sum(lengths), step_shape).astype(np.float32)
    padded = windows.pad_windows(steps, np.array(lengths), 5, np.nan)
    assert padded.shape == (len(lengths), 5, *step_shape)
    assert padded.dtype == np.float32
    unpadded = [window[:length] for window, length in zip(padded, lengths, strict=True)]
    assert np.array_equal(np.concatenate(unpadded), steps)
    assert np.isfinite(padded).sum() == steps.size


@given(step_counts, step_shapes, window_lengths)
def test_sliding_windows_are_views_at_every_offset(step_count, step_shape, window_length):
    sequence = make_sequence(step_count, step_shape)
    starts = range(max(1, step_count - window_length + 1))
    actual = windows.view_sliding_windows(sequence, window_length)
    assert np.array_equal(actual, [sequence[start : start + window_length] for start in starts])
    assert np.shares_memory(actual, sequence)


@settings(max_examples=200)
@given(step_counts, step_shapes, window_lengths)
def test_scoring_windows_score_each_step_once(step_count, step_shape, window_length):
    sequence = make_sequence(step_count, step_shape)
    dataset = windows.create_scoring_dataset(extract_windows(sequence, window_length), step_count)
    context_length = dataset.context_length
    can_overlap = window_length % 2 == 0 and step_count > window_length
    assert context_length == (window_length // 2 if can_overlap else 0)
    scored = np.concatenate([dataset.values[0], *dataset.values[1:, context_length:]])
    assert np.array_equal(scored[:step_count], sequence)
    assert (scored[step_count:] == PADDING).all()
    assert (dataset.values[:, context_length] != PADDING).all()
    previous_ends = dataset.values[:-1, window_length - context_length :]
    assert np.array_equal(dataset.values[1:, :context_length], previous_ends)


@given(st.integers(80, 2000), st.floats(0, 0.2))
def test_validation_blocks_are_contiguous_and_evenly_spaced(window_count, fraction):
    validation_size = int(fraction * window_count)
    is_held_out = windows.select_validation_blocks(window_count, validation_size)
    assert is_held_out.sum() == validation_size
    starts = np.flatnonzero(np.diff(is_held_out.astype(int), prepend=0) == 1)
    assert len(starts) == min(validation_size, windows.VALIDATION_BLOCK_COUNT)
    assert (abs(np.diff(starts) - window_count / windows.VALIDATION_BLOCK_COUNT) < 1).all()


@settings(max_examples=200)
@given(gap_masks, step_shapes, window_lengths, st.booleans())
def test_gap_windows_fill_each_gap_once(masks, step_shape, window_length, keep_batch):
    gap_indices = [np.flatnonzero(mask) for mask in masks]
    sequences = [np.zeros((len(mask), *step_shape)) for mask in masks]
    for sequence, indices in zip(sequences, gap_indices, strict=True):
        sequence[indices] = np.nan
    remaining_count = sum(np.isnan(sequence).sum() for sequence in sequences)
    for batch in windows.iterate_gap_windows(
        sequences, gap_indices, window_length, keep_batch=keep_batch
    ):
        if keep_batch:
            for window, sequence in zip(batch, sequences, strict=True):
                assert window.base is sequence
                assert len(window) in (0, min(window_length, len(sequence)))
        else:
            assert all(len(window) <= window_length and np.isnan(window).any() for window in batch)
        remaining_count -= sum(np.isnan(window).sum() for window in batch)
        for window in batch:
            window[np.isnan(window)] = 1
    assert remaining_count == 0
    assert not any(np.isnan(sequence).any() for sequence in sequences)


def test_gap_batches_are_bounded_by_value_count(monkeypatch):
    monkeypatch.setattr(windows, "MAX_BATCH_VALUES", 24)
    gap_indices = np.arange(0, 50, 10)
    batches = windows.iterate_gap_windows([np.zeros((50, 3))], [gap_indices], 4, keep_batch=False)
    assert [len(batch) for batch in batches] == [2, 2, 1]
