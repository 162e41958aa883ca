"""The MLP for vectors given a condition, such as parameters given a measurement."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from backdrift.conditioning import LABEL, NetworkCondition
from backdrift.conditioning.embedders import CategoryEmbedder
from backdrift.conditioning.encoder import FieldEncoder, FieldSpecs, validate_field_names
from backdrift.networks.layers import (
    ConditionEmbedding,
    embed_labels,
    normalize_features,
    zero_initialize,
)
from backdrift.networks.mlp import compute_context

MIN_CONTEXT_WIDTH = 16
MIN_EDGE_SCORE = -6.0
MAX_EDGE_SCORE = 4.0
"""Caps the push from an edge, so that tuning on a wider range of data can learn to cancel it."""


class GatedBlock(nn.Module):
    """A residual SwiGLU block (Shazeer 2020), whose products suit variances and correlations.

    Args:
        width: Features of the input, the hidden layer and the output.
        context_width: Features of the context that scales and shifts the gate; 0 for none.
    """

    def __init__(self, width: int, context_width: int = 0) -> None:
        super().__init__()
        self.first = nn.Linear(width, 2 * width)
        self.second = nn.Linear(width, width)
        self.modulation = nn.Linear(context_width, 2 * width) if context_width else None
        nn.init.zeros_(self.second.weight)

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        gate, value = self.first(normalize_features(x)).chunk(2, dim=1)
        if self.modulation is not None:
            scale, shift = self.modulation(context).chunk(2, dim=1)
            gate = torch.addcmul(shift, gate, 1 + scale)
        residual: Tensor = self.second(F.silu(gate) * value)
        return x + residual


class ConditionalMLP(nn.Module):
    """A denoiser of vectors that encodes its condition, and joins the result to the noisy input.

    Args:
        inputs: Size of an input vector.
        outputs: Size of an output vector. The velocity comes first, then any extras.
        classes: Number of class labels; 0 for a network without labels.
        fields: The condition's other fields, by name.
        edges: See `apply_edges`; None if the data has none.
        width: Features in each hidden layer.
        depth: Number of blocks that see the noisy input.
        encoder_depth: Number of blocks before those, which see only the condition.
    """

    edges: Tensor | None

    def __init__(
        self,
        inputs: int,
        outputs: int,
        classes: int,
        fields: FieldSpecs,
        edges: Tensor | None = None,
        *,
        width: int = 64,
        depth: int = 3,
        encoder_depth: int = 2,
    ) -> None:
        super().__init__()
        context_width = max(width // 4, MIN_CONTEXT_WIDTH)
        self.register_buffer("edges", edges, persistent=False)
        self.field_names = [LABEL, *fields] if classes else list(fields)
        self.conditioning = ConditionEmbedding(context_width)
        self.label = CategoryEmbedder(classes + 1, width) if classes else None
        self.field_encoder = FieldEncoder(fields, width)
        self.encoder = nn.Sequential(
            *(GatedBlock(width) for _ in range(encoder_depth)), nn.Linear(width, width)
        )
        self.stem = nn.Linear(inputs, width)
        self.blocks = nn.ModuleList(GatedBlock(width, context_width) for _ in range(depth))
        self.head = zero_initialize(nn.Linear(width, outputs))
        self.gain = zero_initialize(nn.Linear(context_width, inputs))

    def forward(self, x: Tensor, time: Tensor, condition: NetworkCondition | None = None) -> Tensor:
        """Return the prediction, shape (batch, outputs).

        Args:
            x: Noisy data, shape (batch, inputs).
            time: Log-SNR, shape (batch,).
            condition: As for `ConditionEmbedding.forward`.
        """
        validate_field_names(condition, self.field_names)
        hidden = self.stem(x)
        embedding = torch.zeros_like(hidden)
        if self.label is not None:
            embedding = embed_labels(self.label, condition, time)
        hidden = hidden + self.encoder(self.field_encoder(embedding, condition))
        context = compute_context(self.conditioning, time)
        for block in self.blocks:
            hidden = block(hidden, context)
        output = self.head(hidden)
        input_count = x.shape[1]
        velocity = output[:, :input_count] + self.gain(context) * x
        if self.edges is not None:
            velocity = apply_edges(velocity, x, time, self.edges)
        return torch.cat([velocity, output[:, input_count:]], dim=1)


def apply_edges(velocity: Tensor, x: Tensor, time: Tensor, edges: Tensor) -> Tensor:
    """Return the velocity whose estimate of x_0 respects the edges of the data's range.

    With x = a x_0 + b ε, the estimate m = a x - b v becomes the mean of N(m, b²) truncated at an
    edge: m + b φ(z) / (1 - Φ(z)) for the lower one, where z = (edge - m) / b. At low noise this is
    the exact denoiser of a density that ends abruptly, which few examples would have to teach.

    Args:
        velocity, x: Shape (batch, inputs).
        time: Log-SNR, shape (batch,).
        edges: The lower and the upper edge of each input, shape (2, inputs); may be infinite.
    """
    a = time.sigmoid().sqrt()[:, None]
    b = (-time).sigmoid().sqrt()[:, None]
    estimate = a * x - b * velocity
    scores = torch.stack([edges[0] - estimate, estimate - edges[1]]) / b
    scores = scores.clamp(MIN_EDGE_SCORE, MAX_EDGE_SCORE) / math.sqrt(2)
    lower_push, upper_push = math.sqrt(2 / math.pi) * (-scores.square()).exp() / scores.erfc()
    corrected: Tensor = velocity - lower_push + upper_push
    return corrected
