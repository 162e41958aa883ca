"""Exact draws from categorical distributions, in float64 and in bounded memory."""

import torch
from torch import Tensor

from backdrift.categorical.tensors import split_rows


def draw_indices(weights: Tensor, uniform: Tensor) -> Tensor:
    """Draw indices in proportion to `weights`, by inverting their cumulative sum.

    Unlike the Gumbel trick, this takes one random number a draw and reaches the rarest states.

    Args:
        weights: Non-negative, shape (..., states). A row of NaN gives the index `states`.
        uniform: Numbers inside (0, 1), shape (...).
    """
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    indices = torch.searchsorted(cumulative, uniform[..., None] * cumulative[..., -1:])
    return indices.squeeze(-1)


def draw_from_logits(
    logits: Tensor, uniform: Tensor, temperature: float = 1.0, top_p: float = 1.0
) -> Tensor:
    """Draw from `compute_probabilities(logits, temperature, top_p)`, in chunks of rows."""
    rows = logits.flatten(0, -2)
    quantiles = uniform.flatten()
    drawn = [
        draw_indices(compute_probabilities(rows[chunk], temperature, top_p), quantiles[chunk])
        for chunk in split_rows(rows, rows.shape[1])
    ]
    return torch.cat(drawn).view(uniform.shape)


def compute_probabilities(logits: Tensor, temperature: float = 1.0, top_p: float = 1.0) -> Tensor:
    """Return softmax(logits / temperature) in float64, truncated to the nucleus of mass `top_p`."""
    logits = logits.double()
    if temperature != 1:
        logits = logits / temperature
    probabilities = logits.softmax(-1)
    if top_p == 1:
        return probabilities
    ranked, order = probabilities.sort(dim=-1, descending=True, stable=True)
    nucleus = ranked * (ranked.cumsum(-1) - ranked < top_p)
    return probabilities.scatter(-1, order, nucleus / nucleus.sum(-1, keepdim=True))
