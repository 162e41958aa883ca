"""The residual MLP for vectors."""

import math
from collections.abc import Sequence
from typing import TypedDict

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from backdrift.conditioning import NetworkCondition
from backdrift.conditioning.encoder import FieldSpecs
from backdrift.networks.layers import ConditionEmbedding, normalize_features, zero_initialize
from backdrift.runtime.devices import is_eager_on_cpu

MAX_CPU_CHUNK_ELEMENTS = 2**18
"""Larger activations than this exceed a CPU's cache and run slower."""
LONG_TRAINING_SECONDS = 900


class ResidualBlock(nn.Module):
    """Two linear layers on a residual branch, scaled and shifted in between by the context."""

    def __init__(self, width: int, context_width: int) -> None:
        super().__init__()
        self.first = nn.Linear(width, width)
        self.second = nn.Linear(width, width)
        self.modulation = nn.Linear(context_width, 2 * width)
        nn.init.zeros_(self.second.weight)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        scale, shift = self.modulation(context).chunk(2, dim=1)
        hidden = torch.addcmul(shift, self.first(normalize_features(x)), 1 + scale)
        residual: Tensor = self.second(F.silu(hidden))
        return x + residual


def compute_context(
    conditioning: ConditionEmbedding, time: Tensor, condition: NetworkCondition | None = None
) -> Tensor:
    """Return the embedding, shape (batch, width), or on a CPU (1, width) if all rows are equal.

    They are equal in unconditional sampling, where a single row saves a third of the arithmetic.
    """
    can_share = not conditioning.training and condition is None and is_eager_on_cpu(time)
    if can_share and (time == time[:1]).all():
        time = time[:1]
    context: Tensor = conditioning(time, condition)
    return context


def apply_blocks(blocks: nn.ModuleList, hidden: Tensor, context: Tensor) -> Tensor:
    """Apply `blocks` in order; on a CPU with a shared context, to cache-sized chunks of rows."""
    chunk_size = MAX_CPU_CHUNK_ELEMENTS // hidden.shape[1]
    if is_eager_on_cpu(hidden) and len(hidden) > chunk_size and len(context) == 1:
        chunks = torch.split(hidden, chunk_size)
        return torch.cat([apply_blocks(blocks, chunk, context) for chunk in chunks])
    for block in blocks:
        hidden = block(hidden, context)
    return hidden


class MLP(nn.Module):
    """A denoiser or classifier for vectors. `choose_mlp_size` chooses the keyword-only arguments.

    Args:
        inputs: Size of an input vector.
        outputs: Size of an output vector. The prediction comes first, then any extras.
        classes: Number of class labels; 0 for a network without labels.
        fields: The condition's other fields, by name.
        width: Features in each hidden layer.
        depth: Number of residual blocks.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        classes: int = 0,
        fields: FieldSpecs | None = None,
        *,
        width: int = 128,
        depth: int = 3,
    ) -> None:
        super().__init__()
        context_width = width // 2
        self.conditioning = ConditionEmbedding(context_width, classes, fields)
        self.stem = nn.Linear(inputs, width)
        self.blocks = nn.ModuleList(ResidualBlock(width, context_width) for _ in range(depth))
        self.head = zero_initialize(nn.Linear(width, outputs))
        self.gain = zero_initialize(nn.Linear(context_width, min(inputs, outputs)))

    def forward(self, x: Tensor, time: Tensor, condition: NetworkCondition | None = None) -> Tensor:
        """Return the prediction, shape (batch, outputs).

        Args:
            x: Noisy data, shape (batch, inputs).
            time: Log-SNR, shape (batch,).
            condition: As for `ConditionEmbedding.forward`.
        """
        context = compute_context(self.conditioning, time, condition)
        output: Tensor = self.head(apply_blocks(self.blocks, self.stem(x), context))
        # Each input reaches its own output directly, even if the hidden layers are narrower.
        skip = self.gain(context) * x[:, : self.gain.out_features]
        return output + F.pad(skip, (0, self.head.out_features - skip.shape[1]))


class MLPSize(TypedDict):
    """The size arguments of an `MLP`."""

    width: int
    depth: int


def choose_mlp_size(shape: Sequence[int], seconds: float, accelerated: bool) -> MLPSize:
    """Choose the size arguments of an `MLP` for a training budget.

    Args:
        shape: One example's shape, (inputs,).
        seconds: Time allowed for training.
        accelerated: Whether training runs on a GPU.
    """
    width = 2 ** math.ceil(math.log2(min(max(4 * shape[0], 128), 512)))
    if accelerated or seconds > LONG_TRAINING_SECONDS:
        return MLPSize(width=2 * width, depth=4)
    return MLPSize(width=width, depth=3)
