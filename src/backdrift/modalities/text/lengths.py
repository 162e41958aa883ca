"""The distribution of sequence lengths, which the denoiser does not model."""

import numpy as np
import torch
from torch import Tensor

from backdrift.categorical import PAD
from backdrift.conditioning import NO_LABEL, Condition
from backdrift.conditioning.encoder import get_labels
from backdrift.data.dataset import Values, iterate_chunks
from backdrift.modalities.text.codec import TextCodec
from backdrift.modalities.text.learned_lengths import get_length_model
from backdrift.modalities.text.prefixes import estimate_prefix_likelihoods
from backdrift.runtime.errors import require
from backdrift.runtime.randomness import RandomStream
from backdrift.sampling.pipeline import SamplingPipeline


def count_lengths(rows: Values, labels: Tensor | None, class_count: int, max_length: int) -> Tensor:
    """Return `TextCodec.length_counts`, shape (1 + class_count, 1 + max_length).

    Args:
        rows: Padded sequences, shape (count, width).
        labels: The class index of each row, shape (count,); None if `class_count` is 0.
        class_count: The number of classes, including any that no row has.
        max_length: The greatest length to count, which is at least `width`.
    """
    chunk_lengths = [(chunk != PAD).sum(1) for chunk in iterate_chunks(rows)]
    lengths = torch.from_numpy(np.concatenate(chunk_lengths))
    groups = [lengths, *(lengths[labels == index] for index in range(class_count))]
    return torch.stack([group.bincount(minlength=max_length + 1) for group in groups])


def draw_lengths(
    codec: TextCodec, pipeline: SamplingPipeline, count: int, prefix: np.ndarray, rng: RandomStream
) -> list[int]:
    """Draw `count` lengths n in proportion to p(n | condition) p(prefix | n, condition).

    Args:
        prefix: The symbols with which every sample starts, shape (prefix_length,).
        rng: Gives one uniform draw for each sample.
    """
    # A classifier's classes are not those that the model was trained on.
    condition = pipeline.condition if pipeline.classifier is None else None
    if condition is None:
        group_indices = torch.zeros(count, dtype=torch.long)
    else:
        condition, group_indices = _group_conditions(condition.broadcast(count))
    weights = _compute_length_weights(codec, pipeline, condition)
    if len(prefix):
        weights[:, : len(prefix) - 1] = 0
        assert codec.length_counts is not None
        require(
            weights.any(1).all() and codec.length_counts[0, len(prefix) :].any(),
            f"`prefix` has {len(prefix)} symbols, more than every training example.",
        )
        log_likelihoods = estimate_prefix_likelihoods(codec, pipeline, condition, prefix)
        weights = (weights.log() + log_likelihoods).softmax(1)
    cumulative_weights = weights.cumsum(1)[group_indices]
    thresholds = rng.uniform((count, 1)) * cumulative_weights[:, -1:]
    return ((cumulative_weights < thresholds).sum(1) + 1).tolist()


def _group_conditions(condition: Condition) -> tuple[Condition, Tensor]:
    """Return the distinct rows of `condition`, and the index of each row among them."""
    tensors = [tensor for field in condition.fields.values() for tensor in field]
    # One broadcast condition may be a large image, which must not be copied for each sample.
    varying = [tensor.reshape(len(tensor), -1).double() for tensor in tensors if tensor.stride(0)]
    if not varying:
        return condition[:1], torch.zeros(len(condition), dtype=torch.long)
    _, first_rows, group_indices = np.unique(
        torch.cat(varying, dim=1).numpy(), return_index=True, return_inverse=True, axis=0
    )
    return condition[torch.from_numpy(first_rows)], torch.from_numpy(group_indices)


def _compute_length_weights(
    codec: TextCodec, pipeline: SamplingPipeline, condition: Condition | None
) -> Tensor:
    """Return p(n | condition), unnormalized, for n from 1: float64, shape (conditions, length)."""
    length_model = get_length_model(codec, pipeline.network)
    if condition is not None and length_model is not None:
        return length_model.predict_guided(pipeline, condition)
    counts = codec.length_counts
    assert counts is not None
    labels = get_labels(condition)
    if labels is None:
        labels = torch.full((1 if condition is None else len(condition),), NO_LABEL)
    rows = labels - NO_LABEL
    # A class that tuning never saw falls back on the lengths of all examples.
    return counts[rows.where(counts.any(1)[rows], 0), 1:].double()
