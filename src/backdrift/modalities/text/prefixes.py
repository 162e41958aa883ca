"""How likely a prefix is in sequences of each length."""

import numpy as np
import torch
from torch import Tensor

from backdrift.categorical import PAD, CategoricalDiffusion
from backdrift.conditioning import Condition
from backdrift.modalities.text.codec import TextCodec
from backdrift.sampling.pipeline import SamplingPipeline

MAX_SCORED_LENGTHS = 64
MAX_NETWORK_ROWS = 512
"""The rows that the network sees for one condition, over all lengths and calls."""

MAX_NLL = 1e6
"""Replaces the infinite cost of a prefix with a symbol that the network bans."""


def estimate_prefix_likelihoods(
    codec: TextCodec, pipeline: SamplingPipeline, condition: Condition | None, prefix: np.ndarray
) -> Tensor:
    """Return log p(prefix | n, condition) for n from 1: float64, shape (conditions, length).

    The network scores up to `MAX_SCORED_LENGTHS` of the lengths that occur in training and can hold
    the prefix. The others are interpolated.
    """
    process = pipeline.process
    assert isinstance(process, CategoricalDiffusion)
    lengths = _choose_lengths(codec, len(prefix))
    condition_count = 1 if condition is None else len(condition)
    if len(lengths) == 1:
        return torch.zeros(condition_count, codec.length, dtype=torch.float64)
    network = pipeline.prepare_network(pipeline.precision)
    device = pipeline.device

    def score_batch(rows: slice) -> Tensor:
        length_indices, groups = torch.unravel_index(
            torch.arange(rows.start, rows.stop), (len(lengths), condition_count)
        )
        row_lengths = lengths[length_indices, None]
        x = torch.where(torch.arange(int(row_lengths.max())) < row_lengths, 0, PAD)
        x[:, : len(prefix)] = torch.tensor(prefix)
        return process.estimate_prefix_nll(
            network,
            x.to(device),
            None if condition is None else condition[groups].to(device).to_network_input(),
            prefix_length=len(prefix),
            calls=MAX_NETWORK_ROWS // len(lengths),
        )

    batches = pipeline.map_batches(score_batch, len(lengths) * condition_count, "Scoring lengths")
    nll = torch.cat(list(batches)).nan_to_num(MAX_NLL, MAX_NLL).view(len(lengths), -1)
    all_lengths = np.arange(1, codec.length + 1)
    interpolated = [np.interp(all_lengths, lengths.numpy(), column) for column in nll.T.numpy()]
    return -torch.from_numpy(np.stack(interpolated))


def _choose_lengths(codec: TextCodec, prefix_length: int) -> Tensor:
    """Return the lengths to score, in increasing order."""
    assert codec.length_counts is not None
    lengths = codec.length_counts[0, prefix_length:].nonzero()[:, 0] + prefix_length
    indices = torch.linspace(0, len(lengths) - 1, min(len(lengths), MAX_SCORED_LENGTHS))
    return lengths[indices.round().long()]
