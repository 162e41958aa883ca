"""The range of each channel of an array, and how far samples may lie outside it."""

import numpy as np
import torch
from torch import Tensor

from backdrift.data.arrays.layout import Layout
from backdrift.data.dataset import Values, iterate_chunks

TAIL_COUNT = 10
TAIL_WIDTHS = 2
"""A margin is this many times the spread of a channel's TAIL_COUNT most extreme examples."""

NATURAL_LIMITS = (-1, 0, 1, 100, 255)
"""Samples do not cross any of these that the data does not cross."""


def find_range(values: Values, layout: Layout) -> tuple[Tensor, Tensor]:
    """Return each channel's minimum and maximum, ignoring NaN, shape (channels, 1, ...)."""
    axes = (0, *range(2, layout.axis_count + 2))
    lows = []
    highs = []
    for chunk in map(layout.to_network, iterate_chunks(values)):
        lows.append(np.fmin.reduce(chunk, axes, keepdims=True)[0])
        highs.append(np.fmax.reduce(chunk, axes, keepdims=True)[0])
    low = np.fmin.reduce(lows).astype(np.float64)
    high = np.fmax.reduce(highs).astype(np.float64)
    return torch.from_numpy(low), torch.from_numpy(high)


def estimate_margins(values: Values, layout: Layout) -> Tensor:
    """Return how far new data may lie below and above the range, shape (2, channels, 1, ...).

    A long tail gets a wide margin, and an end at which the data is dense gets almost none.
    """
    channel_count = layout.network_shape[0]
    tails = np.empty((2, 0, channel_count))
    for chunk in map(layout.to_network, iterate_chunks(values)):
        rows = chunk.reshape(len(chunk), channel_count, -1)
        extremes = np.concatenate([tails, [-rows.min(2), rows.max(2)]], axis=1)
        extremes.sort(axis=1)
        # Overlapping windows repeat one extreme, which says nothing about the tail.
        extremes[:, :-1][extremes[:, :-1] == extremes[:, 1:]] = -np.inf
        tails = np.sort(extremes, axis=1)[:, -TAIL_COUNT:]
    spreads = tails[:, -1] - np.where(np.isfinite(tails), tails, np.inf).min(1)
    return torch.from_numpy(TAIL_WIDTHS * spreads).reshape(
        2, channel_count, *[1] * layout.axis_count
    )


def compute_bounds(
    low: Tensor, high: Tensor, margins: Tensor | None, dtype: str
) -> tuple[Tensor, Tensor]:
    """Return the bounds of samples: the range with its margins, up to any natural limit.

    Args:
        low, high: From `find_range`.
        margins: From `estimate_margins`; None for integer data.
        dtype: That of the samples, whose finite range is also a limit.
    """
    if margins is None:
        return low, high
    lower = low - margins[0]
    upper = high + margins[1]
    dtype_max = float(np.finfo(dtype).max)
    for limit in (-dtype_max, *NATURAL_LIMITS, dtype_max):
        lower = torch.where(low >= limit, lower.clamp(min=limit), lower)
        upper = torch.where(high <= limit, upper.clamp(max=limit), upper)
    return lower, upper
