"""Small networks that each map one kind of field to a vector of shape (batch, width)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

EMBEDDING_STD = 0.3
TOKEN_WIDTH = 64
TOKEN_KERNEL_SIZE = 5
TOKEN_LAYER_COUNT = 2
MIN_ARRAY_WIDTH = 16
MAX_ARRAY_WIDTH = 64
MAX_FLATTENED_POSITIONS = 16


class CategoryEmbedder(nn.Embedding):
    """A table of embeddings at the scale of a network's time embedding."""

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=EMBEDDING_STD)


class TokenEmbedder(nn.Module):
    """Sum the embeddings of tokens, each corrected by its neighbors and its position.

    The corrections start at zero. A sum of words carries over to combinations that training never
    saw, and word order enters only as far as the data needs it.

    Args:
        symbol_count: Size of the vocabulary.
        max_length: The most tokens in one text.
        width: Size of the result.
    """

    def __init__(self, symbol_count: int, max_length: int, width: int) -> None:
        super().__init__()
        self.symbols = nn.Embedding(symbol_count, TOKEN_WIDTH)
        self.positions = nn.Parameter(torch.zeros(max_length, TOKEN_WIDTH))
        self.mixers = nn.ModuleList(
            nn.Conv1d(TOKEN_WIDTH, TOKEN_WIDTH, TOKEN_KERNEL_SIZE, padding="same")
            for _ in range(TOKEN_LAYER_COUNT)
        )
        self.gains = nn.Parameter(torch.zeros(TOKEN_LAYER_COUNT, TOKEN_WIDTH))
        self.output = nn.Linear(TOKEN_WIDTH, width)
        # Each word starts with about the weight of the time, or training would learn it late.
        nn.init.normal_(self.output.weight, std=TOKEN_WIDTH**-0.5)

    def forward(self, tokens: Tensor) -> Tensor:
        """Embed indices of shape (batch, length), with -1 for trailing padding."""
        is_token = (tokens >= 0)[..., None]
        hidden = self.symbols(tokens.clamp(min=0)) * is_token
        positions = self.positions[: tokens.shape[1]]
        for mixer, gain in zip(self.mixers, self.gains, strict=True):
            mixed = mixer(((hidden + positions) * is_token).mT).mT
            hidden = hidden + gain * F.silu(mixed) * is_token
        embedding: Tensor = self.output(hidden.sum(1) * is_token.sum(1).clamp(min=1).rsqrt())
        return embedding


class ArrayEmbedder(nn.Module):
    """Strided convolutions over a signal or an image, whose positions are not those of the data.

    Args:
        shape: (channels, length) or (channels, height, width).
        width: Size of the result.
    """

    def __init__(self, shape: Sequence[int], width: int) -> None:
        super().__init__()
        channel_count, *sides = shape
        convolution = nn.Conv1d if len(sides) == 1 else nn.Conv2d
        layers: list[nn.Module] = []
        feature_count = MIN_ARRAY_WIDTH
        while math.prod(sides) > MAX_FLATTENED_POSITIONS:
            layers += [convolution(channel_count, feature_count, 5, 2, padding=2), nn.SiLU()]
            sides = [math.ceil(side / 2) for side in sides]
            channel_count = feature_count
            feature_count = min(2 * feature_count, MAX_ARRAY_WIDTH)
        self.layers = nn.Sequential(
            *layers, nn.Flatten(), nn.Linear(channel_count * math.prod(sides), width)
        )
        for layer in layers[::2]:
            nn.init.kaiming_normal_(layer.get_parameter("weight"))

    def forward(self, values: Tensor) -> Tensor:
        """Embed standardized values of shape (batch, *shape)."""
        embedding: Tensor = self.layers(values)
        return embedding
