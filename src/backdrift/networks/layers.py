"""Layers that the networks share."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from backdrift.conditioning import LABEL, NO_LABEL, NetworkCondition
from backdrift.conditioning.encoder import (
    FieldEncoder,
    FieldSpecs,
    get_labels,
    validate_field_names,
)

ACCELERATOR_SPEEDUP = 100
"""The assumed ratio of GPU to CPU throughput, for sizing a network to a training budget."""


def zero_initialize[Layer: nn.Module](layer: Layer) -> Layer:
    """Zero the parameters of `layer` and return it, so that its branch initially adds nothing."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def normalize_features(x: Tensor) -> Tensor:
    """Apply layer normalization over the last axis, with no learned scale or shift."""
    return F.layer_norm(x, x.shape[-1:])


def embed_sinusoidal(values: Tensor, frequencies: Tensor) -> Tensor:
    """Return sin(f·v) for each frequency f, then cos(f·v): shape (values, 2 × frequencies)."""
    phase = values[:, None] * frequencies
    return torch.cat([phase.sin(), phase.cos()], dim=1)


def embed_labels(table: nn.Embedding, condition: NetworkCondition | None, time: Tensor) -> Tensor:
    """Return the embedding of each example's label, shape (batch, width).

    Args:
        table: Row 0 is the null embedding, and row n + 1 belongs to class n.
        condition: Without labels, every example gets the null embedding.
        time: Gives the batch size and the device, shape (batch,).
    """
    labels = get_labels(condition)
    if labels is None:
        labels = torch.full_like(time, NO_LABEL, dtype=torch.int64)
    embedding: Tensor = table(labels - NO_LABEL)
    return embedding


class ConditionEmbedding(nn.Module):
    """Embed the time and the condition in one vector per example.

    Args:
        width: Size of the embedding.
        classes: Number of class labels; 0 for a network without labels.
        fields: The condition's other fields, by name.
    """

    frequencies: Tensor

    def __init__(self, width: int, classes: int = 0, fields: FieldSpecs | None = None) -> None:
        super().__init__()
        # Low frequencies suffice, because the best denoiser changes smoothly with the log-SNR.
        # The lowest does not wrap around within ±30.
        self.register_buffer("frequencies", torch.logspace(-4, 1, 16, base=2), persistent=False)
        self.time = nn.Linear(2 * len(self.frequencies), width)
        self.label = nn.Embedding(classes + 1, width) if classes else None
        self.mix = nn.Sequential(nn.SiLU(), nn.Linear(width, width), nn.SiLU())
        if self.label is not None:
            nn.init.normal_(self.label.weight, std=0.3)
        self.field_encoder = FieldEncoder(fields or {}, width)
        self.field_names = [LABEL, *(fields or {})] if classes else list(fields or {})

    def forward(self, time: Tensor, condition: NetworkCondition | None = None) -> Tensor:
        """Return the embedding, shape (batch, width).

        Args:
            time: Log-SNR, or another time on a similar scale, shape (batch,).
            condition: Labels of shape (batch,), with `NO_LABEL` for none; or a `Condition` of
                labels and other fields. Whatever is missing or absent is unconditional.

        Raises:
            InputError: If a field of `condition` is unknown or has the wrong shape.
        """
        validate_field_names(condition, self.field_names)
        embedding = self.time(embed_sinusoidal(time, self.frequencies))
        if self.label is not None:
            embedding = embedding + embed_labels(self.label, condition, time)
        context: Tensor = self.mix(self.field_encoder(embedding, condition))
        return context
