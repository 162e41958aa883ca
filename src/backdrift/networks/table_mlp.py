"""The residual MLP for the rows of a table."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from backdrift.conditioning import NetworkCondition
from backdrift.conditioning.encoder import (
    FieldSpecs,
    count_joined_values,
    join_fields,
    select_specs,
)
from backdrift.conditioning.observed import unpack_observed
from backdrift.networks.layers import ConditionEmbedding, zero_initialize
from backdrift.networks.mlp import ResidualBlock, apply_blocks, compute_context

TABLE_CONTEXT_WIDTH = 32


class TableMLP(nn.Module):
    """The network of a `TableDiffusion`: an MLP over the numbers and the embedded symbols.

    Args:
        numbers: Number of numeric columns.
        sizes: Number of categories in each categorical column, not counting its mask.
        fields: The condition's fields, by name. Vectors join the input as well as the context.
        width: Features in each hidden layer.
        depth: Number of residual blocks.
        waves: Number of Fourier frequencies (1, 2, 4, ...) that embed each number.
    """

    mask_states: Tensor
    state_offsets: Tensor
    frequencies: Tensor

    def __init__(
        self,
        numbers: int,
        sizes: Sequence[int],
        fields: FieldSpecs | None = None,
        *,
        width: int = 256,
        depth: int = 3,
        waves: int = 4,
    ) -> None:
        super().__init__()
        self.number_count = numbers
        mask_states = torch.tensor(sizes, dtype=torch.long)
        state_counts = mask_states + 1
        state_offsets = state_counts.cumsum(0) - state_counts
        self.register_buffer("mask_states", mask_states, persistent=False)
        self.register_buffer("state_offsets", state_offsets, persistent=False)
        self.register_buffer("frequencies", 2.0 ** torch.arange(waves), persistent=False)
        context_width = max(TABLE_CONTEXT_WIDTH, width // 2) if fields else TABLE_CONTEXT_WIDTH
        self.vector_specs = select_specs(fields, "vector")
        self.conditioning = ConditionEmbedding(context_width, fields=fields)
        self.symbols = nn.Embedding(sum(sizes) + len(sizes), width)
        nn.init.normal_(self.symbols.weight, std=0.5 / max(1, len(sizes)) ** 0.5)
        feature_count = 1 + numbers * (3 + 2 * waves) + count_joined_values(self.vector_specs)
        self.stem = nn.Linear(feature_count, width)
        self.blocks = nn.ModuleList(ResidualBlock(width, context_width) for _ in range(depth))
        self.head = zero_initialize(nn.Linear(width, numbers + sum(sizes)))

    def forward(self, x: Tensor, time: Tensor, observed: NetworkCondition) -> Tensor:
        """Return one output for each number, then the logits: shape (batch, numbers + sum(sizes)).

        Args:
            x: The numbers, then the symbols, shape (batch, numbers + len(sizes)). A symbol at or
                above its column's size is masked.
            time: Log-SNR, shape (batch,).
            observed: Which numbers have no noise: bool, shape (batch, numbers). `pack_observed`
                adds a condition.
        """
        mask, condition = unpack_observed(observed)
        features = self._compute_input_features(x[:, : self.number_count], time, mask)
        if self.vector_specs:
            features = torch.cat([features, join_fields(condition, self.vector_specs, x)], dim=1)
        hidden = self.stem(features)
        if len(self.mask_states):
            symbols = x[:, self.number_count :].long()
            states = self.state_offsets + symbols.minimum(self.mask_states)
            hidden = hidden + F.embedding_bag(states, self.symbols.weight, mode="sum").to(hidden)
        context = compute_context(self.conditioning, time, condition)
        output: Tensor = self.head(apply_blocks(self.blocks, hidden, context))
        return output

    def _compute_input_features(self, numbers: Tensor, time: Tensor, observed: Tensor) -> Tensor:
        # Fourier features resolve sharp edges. Noise attenuates frequency f by exp(-σ² f² / 2).
        noise_variance = (-time).sigmoid()[:, None] * ~observed
        phase = numbers[..., None] * self.frequencies
        attenuation = (-noise_variance[..., None] * self.frequencies**2 / 2).clamp(min=-30).exp()
        sines = (attenuation * phase.sin()).flatten(1)
        cosines = (attenuation * phase.cos()).flatten(1)
        signal_variance = time[:, None].sigmoid()
        return torch.cat(
            [signal_variance, numbers, numbers * observed, observed, sines, cosines], dim=1
        )
