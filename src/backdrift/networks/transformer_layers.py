"""The input layer and the residual branches of the transformer."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from backdrift.networks.embedding import embed_symbols
from backdrift.networks.layers import normalize_features, zero_initialize
from backdrift.runtime.errors import InputError

HEAD_WIDTH = 64
SCORE_SCALE = 12 / HEAD_WIDTH
"""Attention scores then span ±12, enough to select one position among thousands."""
MASKED_SCORE = -1e9
"""Finite, so that the softmax of a row that is all padding is not NaN."""
KERNEL_SIZE = 7
COUNT_SCALE = 0.5


def compute_token_mask(x: Tensor) -> Tensor:
    """Return where symbols or one-hot rows are not padding: bool, shape (batch, positions)."""
    return (x != 0).any(-1) if x.is_floating_point() else x >= 0


def apply_rotary_embedding(x: Tensor, positions: Tensor | None = None) -> Tensor:
    """Rotate pairs of features by angles proportional to position (Su et al. 2021, RoFormer).

    Args:
        x: Shape (..., positions, features).
        positions: Broadcasts to `x.shape[:-1]`; by default 0, 1, 2, ...
    """
    position_count, feature_count = x.shape[-2:]
    pair_count = feature_count // 2
    # Half of the pairs barely rotate, so that content can be matched at any distance.
    frequencies = torch.logspace(0, -5, pair_count, device=x.device)
    if positions is None:
        positions = torch.arange(position_count, device=x.device)
    angle = positions[..., None] * frequencies
    cos = angle.cos().to(x.dtype)
    sin = angle.sin().to(x.dtype)
    return x * torch.cat([cos, cos], -1) + x.roll(pair_count, -1) * torch.cat([-sin, sin], -1)


def compute_attention(
    query: Tensor, key: Tensor, value: Tensor, token_mask: Tensor | None, causal: bool
) -> Tensor:
    """Attend within `token_mask`, or causally; shapes are (batch, heads, positions, width)."""
    attention_mask = None if token_mask is None else token_mask[:, None, None]
    if not (query.is_cpu and query.dtype == torch.bfloat16):
        return F.scaled_dot_product_attention(
            query, key, value, attention_mask, is_causal=causal, scale=SCORE_SCALE
        )
    # On a CPU in bfloat16, matrix products are several times faster than the fused kernel.
    scores = (SCORE_SCALE * query) @ key.mT
    if causal:
        attention_mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attention_mask is not None:
        bias = scores.new_zeros(attention_mask.shape).masked_fill(~attention_mask, MASKED_SCORE)
        scores = scores + bias
    return scores.softmax(-1) @ value


class GatedConvolution(nn.Module):
    """A gated feed-forward branch, with a depthwise convolution over its values."""

    def __init__(self, width: int, causal: bool) -> None:
        super().__init__()
        self.gate = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        padding = KERNEL_SIZE - 1 if causal else KERNEL_SIZE // 2
        # The sequence is a channels-last image one pixel wide: oneDNN's fastest layout for it.
        self.mix = nn.Conv2d(width, width, (KERNEL_SIZE, 1), padding=(padding, 0), groups=width)
        self.output = zero_initialize(nn.Linear(width, width, bias=False))

    def forward(self, x: Tensor, token_mask: Tensor | None) -> Tensor:
        value = self.value(x)
        if token_mask is not None:
            # Padding must equal the zeros that the convolution reads beyond the end.
            value = value * token_mask[..., None]
        mixed = self.mix(value[:, :, None].movedim(-1, 1)).movedim(1, -1).squeeze(2)
        output: Tensor = self.output(F.silu(self.gate(x)) * mixed[:, : x.shape[1]])
        return output


class SelfAttention(nn.Module):
    """A self-attention branch with rotary position embeddings."""

    def __init__(self, width: int, causal: bool) -> None:
        super().__init__()
        self.causal = causal
        self.head_count = math.ceil(width / HEAD_WIDTH)
        inner_width = self.head_count * HEAD_WIDTH
        self.inputs = nn.Linear(width, 3 * inner_width, bias=False)
        self.output = zero_initialize(nn.Linear(inner_width, width, bias=False))

    def forward(self, x: Tensor, token_mask: Tensor | None) -> Tensor:
        projected = self.inputs(x).unflatten(2, (3, self.head_count, HEAD_WIDTH))
        query, key, value = projected.permute(2, 0, 3, 1, 4).unbind()
        # Normalized queries and keys bound the scores, which Muon would otherwise inflate.
        query = apply_rotary_embedding(normalize_features(query))
        key = apply_rotary_embedding(normalize_features(key))
        attended = compute_attention(query, key, value, token_mask, self.causal)
        output: Tensor = self.output(attended.transpose(1, 2).flatten(2))
        return output


class Stem(nn.Module):
    """Embed symbols and their distances from both ends, which also determine the length."""

    def __init__(self, state_count: int, max_length: int, width: int, causal: bool) -> None:
        super().__init__()
        self.causal = causal
        self.symbols = nn.Parameter(torch.empty(state_count, width))
        self.positions = nn.Parameter(torch.empty(max_length, width))
        self.remaining = nn.Parameter(torch.empty(max_length, width))
        nn.init.normal_(self.symbols, std=0.3)
        nn.init.normal_(self.positions, std=0.03)
        # Unlike `zeros_`, this advances the generator, on which later layers' weights depend.
        nn.init.normal_(self.remaining, std=0)

    def forward(self, x: Tensor, token_mask: Tensor | None) -> Tensor:
        length = x.shape[1]
        max_length = len(self.positions)
        if length > max_length:
            raise InputError(f"The network takes {max_length} positions, not {length}.")
        if x.is_floating_point():
            embedded = x.to(self.symbols.dtype) @ self.symbols
        else:
            embedded = embed_symbols(x.clamp(min=0), self.symbols)
        if self.causal:  # Shift by one, so that no output depends on its own symbol.
            embedded = F.pad(embedded, (0, 0, 1, -1))
        if token_mask is None:
            remaining = self.remaining[:length].flip(0)
        else:
            distance_to_end = token_mask.sum(1, keepdim=True) - token_mask.cumsum(1)
            remaining = embed_symbols(distance_to_end, self.remaining)
        return embedded + self.positions[:length] + remaining


class SymbolCounter(nn.Module):
    """Embed how often each symbol occurs before and after a position, and whether that is odd.

    Brackets and paired marks balance by these counts, which attention learns only slowly.
    """

    def __init__(self, state_count: int, width: int, causal: bool) -> None:
        super().__init__()
        self.state_count = state_count
        self.causal = causal
        self.table = nn.Embedding((2 if causal else 5) * state_count, width)
        nn.init.normal_(self.table.weight, std=0.03)

    def forward(self, x: Tensor) -> Tensor:
        """Return shape (batch, positions, width), for symbols or one-hot rows."""
        if not x.is_floating_point():
            x = x[..., None] == torch.arange(self.state_count, device=x.device)
        one_hot = x.to(self.table.weight.dtype)
        before = one_hot.cumsum(1) - one_hot
        features = [COUNT_SCALE * before, before % 2]
        if not self.causal:
            total = one_hot.sum(1, keepdim=True).expand_as(one_hot)
            after = total - before - one_hot
            features += [COUNT_SCALE * after, after % 2, total % 2]
        return torch.cat(features, dim=-1) @ self.table.weight
