"""Let the transformer read the text fields of a condition token by token."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from backdrift.conditioning import NetworkCondition
from backdrift.conditioning.encoder import FieldSpec, FieldSpecs, get_field
from backdrift.networks.layers import normalize_features, zero_initialize
from backdrift.networks.transformer_layers import (
    HEAD_WIDTH,
    GatedConvolution,
    Stem,
    apply_rotary_embedding,
    compute_attention,
)
from backdrift.runtime.devices import is_eager_on_cpu

ENCODER_DEPTH = 2
DIRECTION_COUNT = 2


class EncodedPrompt(NamedTuple):
    """The tokens of all text fields, side by side.

    Attributes:
        features: Shape (batch, tokens, width).
        token_mask: True where a token may be attended to, shape (batch, tokens).
        positions: Each token's distance from the start and from the end of its field, shape
            (batch, 2, tokens).
    """

    features: Tensor
    token_mask: Tensor
    positions: Tensor


class _TextEncoder(nn.Module):
    """Embed the tokens of one field, and mix each with its neighbors."""

    def __init__(self, spec: FieldSpec, width: int) -> None:
        super().__init__()
        # Muon leaves a submodule of this name to AdamW, as an input layer needs.
        self.conditioning = Stem(spec.symbol_count, spec.shape[0], width, causal=False)
        self.branches = nn.ModuleList(
            GatedConvolution(width, causal=False) for _ in range(ENCODER_DEPTH)
        )

    def forward(self, tokens: Tensor) -> EncodedPrompt:
        if is_eager_on_cpu(tokens):
            tokens = tokens[:, : max(1, int((tokens >= 0).sum(1).max()))]
        token_mask = tokens >= 0
        hidden = self.conditioning(tokens, token_mask)
        for branch in self.branches:
            hidden = hidden + branch(normalize_features(hidden), token_mask)
        counts = token_mask.cumsum(1)
        positions = torch.stack([counts - 1, counts[:, -1:] - counts], dim=1)
        return EncodedPrompt(normalize_features(hidden), token_mask, positions)


class PromptEncoder(nn.Module):
    """Encode "tokens" fields for `CrossAttention`.

    Args:
        specs: The fields, by name.
        width: Features for each token.
    """

    def __init__(self, specs: FieldSpecs, width: int) -> None:
        super().__init__()
        self.specs = specs
        self.encoders = nn.ModuleList(_TextEncoder(spec, width) for spec in specs.values())

    def forward(self, condition: NetworkCondition | None, like: Tensor) -> EncodedPrompt:
        """Return the tokens of `condition`, for a batch of the size and device of `like`."""
        parts = [
            encoder(get_field(condition, name, spec, like).values)
            for (name, spec), encoder in zip(self.specs.items(), self.encoders, strict=True)
        ]
        features, token_masks, positions = zip(*parts, strict=True)
        # A leading token of zeros is all that a row with no text attends to.
        return EncodedPrompt(
            F.pad(torch.cat(features, dim=1), (0, 0, 1, 0)),
            F.pad(torch.cat(token_masks, dim=1), (1, 0), value=True),
            F.pad(torch.cat(positions, dim=2), (1, 0)),
        )


class CrossAttention(nn.Module):
    """A branch that attends to a prompt.

    Half of the heads number the prompt's tokens from its start and half from its end, so that an
    offset from either is learned once for all lengths.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads_per_direction = math.ceil(width / (DIRECTION_COUNT * HEAD_WIDTH))
        inner_width = DIRECTION_COUNT * self.heads_per_direction * HEAD_WIDTH
        self.query = nn.Linear(width, inner_width, bias=False)
        self.key_value = nn.Linear(width, 2 * inner_width, bias=False)
        self.output = zero_initialize(nn.Linear(inner_width, width, bias=False))

    def forward(self, x: Tensor, prompt: EncodedPrompt) -> Tensor:
        """Return the update of `x`, shape (batch, positions, width)."""
        query = self.query(x).unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2)
        projected = self.key_value(prompt.features).unflatten(2, (2, -1, HEAD_WIDTH))
        key, value = projected.permute(2, 0, 3, 1, 4).unbind()
        key_positions = prompt.positions.repeat(1, self.heads_per_direction, 1)
        query = apply_rotary_embedding(normalize_features(query))
        key = apply_rotary_embedding(normalize_features(key), key_positions)
        attended = compute_attention(query, key, value, prompt.token_mask, causal=False)
        output: Tensor = self.output(attended.transpose(1, 2).flatten(2))
        return output
