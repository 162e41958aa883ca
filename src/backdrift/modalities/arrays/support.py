"""Find the channels of integer data that take only a few distinct values."""

import numpy as np
import torch
from torch import Tensor

from backdrift.data.dataset import Values, sample_examples
from backdrift.modalities.arrays.scaled_arrays import ScaledArrayCodec

MAX_SUPPORT_SIZE = 32
MAX_VECTOR_SUPPORT_SIZE = 256
MAX_VECTOR_SUPPORT_COST = 4096
"""The limit on support size times vector length, to which the denoiser's cost is proportional."""

MAX_UNSEEN_PROBABILITY = 0.02
"""The largest Good-Turing estimate of the probability that new data has an unseen value."""

MAX_SAMPLED_VALUES = 2**22


def fit_support(
    codec: ScaledArrayCodec, values: Values
) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """Return the `support` and `support_log_prior` of a `GaussianDiffusion`, if they apply.

    Returns:
        Each channel's values in encoded units, ascending, shape (K, channels, ...), and their log
        probabilities, followed by that of any other value. Padding has probability 0. Both are
        None unless some channel is integers that take a few, frequent values.
    """
    if not codec.is_integer:
        return None, None
    channel_count, *sides = codec.encoded_shape
    limit = MAX_SUPPORT_SIZE
    if not sides:
        limit = max(limit, min(MAX_VECTOR_SUPPORT_SIZE, MAX_VECTOR_SUPPORT_COST // channel_count))
    sample = sample_examples(values, max(1, MAX_SAMPLED_VALUES // values[:1].size))
    channels = np.moveaxis(codec.layout.to_network(sample), 1, 0).reshape(channel_count, -1)
    support = np.zeros((limit, channel_count))
    prior = np.zeros((limit + 1, channel_count))
    prior[-1] = 1
    for index, channel in enumerate(channels):
        distinct, counts = np.unique(channel, return_counts=True)
        unseen_probability = (1 + (counts == 1).sum()) / (1 + len(channel))
        if len(distinct) <= limit and unseen_probability <= MAX_UNSEEN_PROBABILITY:
            support[:, index] = np.pad(distinct, (0, limit - len(distinct)), mode="edge")
            prior[: len(counts), index] = (1 - unseen_probability) * counts / len(channel)
            prior[-1, index] = unseen_probability
    size = int(prior[:-1].any(1).sum())
    if size < 2:
        return None, None
    shape = (-1, channel_count, *[1] * len(sides))
    encoded = (torch.from_numpy(support[:size]).reshape(shape) - codec.mean) / codec.scale
    return encoded, torch.from_numpy(prior[[*range(size), -1]]).log().reshape(shape)
