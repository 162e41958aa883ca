"""Which values of a window training hides, so that one model learns every task."""

from typing import NamedTuple

import torch
from torch import Tensor

from backdrift.runtime.randomness import RandomStream

FORECAST_FRACTION = 0.3
NO_CONTEXT_FRACTION = 0.02
CROPPED_FRACTION = 0.4
ROW_FRACTION = 0.1
"""Of the windows with scattered gaps, those in which all channels share them."""

BLOCK_FRACTION = 0.15
MIN_GAP_RATE = 0.03
MAX_GAP_RATE = 0.55
UNKNOWN_FUTURE_FRACTION = 0.1
NO_COVARIATE_FRACTION = 0.05
NO_LEVEL_FRACTION = 0.15


class TrainingMasks(NamedTuple):
    """Each broadcasts to (batch, steps, channels).

    Attributes:
        is_target: The values to predict.
        is_cropped: The steps that are neither seen nor predicted, as if the series were short.
        lacks_covariates: Where the columns that are known in advance are hidden.
        lacks_level: The windows that stand for those outside the training data's range.
    """

    is_target: Tensor
    is_cropped: Tensor
    lacks_covariates: Tensor
    lacks_level: Tensor


def draw_masks(
    shape: tuple[int, int, int], context_length: int, rng: RandomStream
) -> TrainingMasks:
    """Draw a forecast or a pattern of gaps for each window of shape (batch, steps, channels)."""
    count, length, _ = shape
    steps = torch.arange(length)[:, None]

    def draw_per_window() -> Tensor:
        return rng.uniform((count, 1, 1))

    task = draw_per_window()
    is_forecast = task < FORECAST_FRACTION
    is_future = steps >= context_length
    is_target = torch.where(is_forecast, is_future, _draw_gaps(shape, rng))

    is_short = draw_per_window() < CROPPED_FRACTION
    first = (draw_per_window() * context_length).floor() * is_short
    first = first.masked_fill(task < NO_CONTEXT_FRACTION, context_length)
    stop = length - draw_per_window() * (length - first) / 2 * (is_short & ~is_forecast)
    is_cropped = (steps < first) | (steps >= stop)

    covariates = draw_per_window()
    lacks_future = (covariates < UNKNOWN_FUTURE_FRACTION) & is_forecast & is_future
    lacks_covariates = lacks_future | (covariates > 1 - NO_COVARIATE_FRACTION) | is_cropped
    lacks_level = rng.uniform((count, 1, shape[2])) < 2 * NO_LEVEL_FRACTION * draw_per_window() ** 2
    lacks_level |= draw_per_window() < NO_LEVEL_FRACTION
    return TrainingMasks(is_target & ~is_cropped, is_cropped, lacks_covariates, lacks_level)


def _draw_gaps(shape: tuple[int, int, int], rng: RandomStream) -> Tensor:
    """Return scattered gaps, and in some windows a block of any length in some channels."""
    count, length, channel_count = shape
    steps = torch.arange(length)[:, None]
    rate, sharing, block, center, size, breadth = rng.uniform((count, 6, 1, 1)).unbind(1)
    has_block = block < BLOCK_FRACTION
    rate = torch.where(has_block, rate**4 * MAX_GAP_RATE, rate * MAX_GAP_RATE).clamp(MIN_GAP_RATE)
    noise = rng.uniform(shape)
    is_scattered = torch.where(sharing < ROW_FRACTION, noise[..., :1], noise) < rate
    # Some blocks cover a channel's whole window, and some cover every channel.
    is_near = (steps - center * length).abs() <= size**3 * length * 0.75 + 1
    choice = rng.uniform((count, 1, channel_count))
    is_chosen = (choice < 2 * breadth**2) | (choice == choice.amin(2, keepdim=True))
    return is_scattered | (has_block & is_near & is_chosen)
