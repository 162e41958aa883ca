"""A small network that says how a condition changes the distribution of sequence lengths."""

import torch
from torch import Tensor, nn

from backdrift.conditioning import NetworkCondition
from backdrift.conditioning.encoder import FieldSpecs, get_field, select_specs
from backdrift.networks.layers import ConditionEmbedding, normalize_features, zero_initialize

WIDTH = 64


class LengthHead(nn.Module):
    """Return log p(n | condition) - log p(n), up to a constant, for the lengths n.

    Each text field also scores n less its own length, so that a rule such as "as long as the
    prompt" carries over to lengths that are rare in training.

    Args:
        max_length: The greatest n.
        classes, fields: As for `ConditionEmbedding`.
    """

    def __init__(self, max_length: int, classes: int, fields: FieldSpecs | None) -> None:
        super().__init__()
        self.prompt_specs = select_specs(fields, "tokens")
        prompt_lengths = [spec.shape[0] for spec in self.prompt_specs.values()]
        self.conditioning = ConditionEmbedding(WIDTH, classes, fields)
        self.lengths = zero_initialize(nn.Embedding(max_length, WIDTH))
        self.token_counts = nn.ModuleList(
            zero_initialize(nn.Embedding(length + 1, WIDTH)) for length in prompt_lengths
        )
        self.offsets = nn.ModuleList(
            zero_initialize(nn.Embedding(max_length + length, WIDTH)) for length in prompt_lengths
        )

    def forward(self, condition: NetworkCondition) -> Tensor:
        """Return the terms for n = 1 to `max_length`, shape (batch, max_length)."""
        table = self.lengths.weight
        features = self.conditioning(table.new_zeros(len(condition)), condition)
        prompts = [
            get_field(condition, name, spec, features) for name, spec in self.prompt_specs.items()
        ]
        token_counts = [(prompt.values >= 0).sum(1) for prompt in prompts]
        for embedding, counts in zip(self.token_counts, token_counts, strict=True):
            features = features + embedding(counts)
        features = normalize_features(features)
        logits: Tensor = features @ table.T
        indices = torch.arange(len(table), device=table.device)
        for embedding, prompt, counts in zip(self.offsets, prompts, token_counts, strict=True):
            offsets = embedding.get_parameter("weight")
            offset_indices = indices + (len(offsets) - len(table)) - counts[:, None]
            offset_logits = (features @ offsets.T).gather(1, offset_indices)
            logits = logits + offset_logits * prompt.present[:, None]
        return logits
