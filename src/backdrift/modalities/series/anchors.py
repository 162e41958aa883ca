"""Anchor windows to their own series' values outside them."""

import numpy as np

from backdrift.modalities.series.codec import SeriesCodec
from backdrift.modalities.series.datasets import Anchors, SeriesDataset


def find_anchors(
    codec: SeriesCodec,
    dataset: SeriesDataset,
    series: np.ndarray,
    starts: np.ndarray,
    *,
    looks_ahead: bool,
) -> Anchors:
    """Return the level and the scale of the values before each window, or else the defaults.

    Args:
        series, starts: Each window's series, and the index of its first step in the dataset.
        looks_ahead: Prefer the values after the window, and aim at their level, so that a long gap
            ends without a jump.
    """
    anchors = codec.create_default_anchors(len(series))
    count = max(codec.horizon, codec.season, 2)
    for channel, index in enumerate(codec.layout.number_indices):
        observed = np.flatnonzero(np.isfinite(dataset.values[:, index]))
        values = dataset.values[observed, index]
        lowest = observed.searchsorted(dataset.offsets[series])
        highest = observed.searchsorted(dataset.offsets[series + 1])
        stop = observed.searchsorted(starts).clip(lowest, highest)
        first = np.maximum(stop - count, lowest)
        if looks_ahead:
            later = observed.searchsorted(starts + codec.window_length)
            has_later = later < highest
            first = np.where(has_later, later, first)
            stop = np.where(has_later, np.minimum(later + count, highest), stop)
            middle = observed[((first + stop) // 2)[has_later]]
            anchors.distance[has_later, channel] = middle - starts[has_later] - codec.context_length
        _average_ranges(values, first, stop, anchors.level[:, channel])
        changes = abs(np.diff(values)) / np.sqrt(np.diff(observed))
        _average_ranges(changes, first, stop - 1, anchors.scale[:, channel])
    np.maximum(anchors.scale, codec.linear.prior.minimum.numpy(), out=anchors.scale)
    return anchors


def _average_ranges(
    values: np.ndarray, first: np.ndarray, stop: np.ndarray, out: np.ndarray
) -> None:
    """Write the mean of each range of `values` that is not empty."""
    sums = np.r_[0, values.cumsum()]
    is_valid = first < stop
    out[is_valid] = (sums[stop[is_valid]] - sums[first[is_valid]]) / (stop - first)[is_valid]
