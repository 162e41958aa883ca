"""The network for series. Tensors have shape (batch, steps, features)."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from backdrift.networks.embedding import embed_symbols
from backdrift.networks.layers import ConditionEmbedding, zero_initialize
from backdrift.networks.mlp import compute_context

NO_SYMBOL = -1
DENOISER_DILATIONS = (1, 3, 9)
DILATION_CYCLE = 9
HEAD_OUTPUT_COUNT = 4
TAIL_RATE = 2.0
SYMBOL_LAG_COUNT = 2
SHARED_HEAD_WIDTH = 12
TRUST_RATE = 8.0
"""Multiplies the logits of the trust, so that it keeps up with the encoder."""


class SeriesInputs(NamedTuple):
    """What is known of some windows. Every field is float32, with shape (batch, steps, ...).

    Attributes:
        features: Real inputs of the encoder.
        symbols: Its categories and zero flags, or `NO_SYMBOL`.
        own_features: Those of each numeric channel in turn, for the head that they share.
        gains: Convert the encoder's shift of each channel to the units of its residual.
        lead: The steps since the window's last observation; 0 up to there.
    """

    features: Tensor
    symbols: Tensor
    own_features: Tensor
    gains: Tensor
    lead: Tensor


class DilatedBlock(nn.Module):
    """A gated residual block that mixes each step with those `dilation` steps before and after."""

    def __init__(self, width: int, dilation: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.dilation = dilation
        self.first = nn.Linear(3 * width, 2 * width)
        self.second = zero_initialize(nn.Linear(width, width))
        self.dropout = nn.Dropout1d(dropout)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the new features. Steps at which `mask` is 0 affect no others."""
        # Small inputs keep their size, which a regression needs.
        hidden = F.rms_norm(x, x.shape[-1:], eps=1.0)
        hidden = hidden if mask is None else hidden * mask
        if x.shape[1] <= self.dilation:  # No step has a neighbor.
            mixed = F.linear(hidden, self.first.weight.chunk(3, dim=1)[1], self.first.bias)
        else:
            padded = F.pad(hidden, (0, 0, self.dilation, self.dilation))
            earlier = padded[:, : x.shape[1]]
            mixed = self.first(torch.cat([earlier, hidden, padded[:, 2 * self.dilation :]], dim=2))
        gate, value = mixed.chunk(2, dim=2)
        residual: Tensor = self.second(self.dropout((F.silu(gate) * value).mT).mT)
        return x + residual


class SymbolEmbedding(nn.Module):
    """Embeds several columns of symbols. `NO_SYMBOL` gives zeros."""

    offsets: Tensor

    def __init__(self, sizes: Sequence[int], width: int) -> None:
        super().__init__()
        self.table = nn.Embedding(sum(sizes), width)
        nn.init.normal_(self.table.weight, std=0.5)
        self.register_buffer("offsets", torch.tensor([0, *accumulate(sizes)]), persistent=False)

    def forward(self, symbols: Tensor, column: int) -> Tensor:
        """Return shape (*symbols.shape, width), for the symbols of one column."""
        indices = symbols.clamp(min=0) + self.offsets[column]
        return embed_symbols(indices, self.table.weight) * (symbols != NO_SYMBOL)[..., None]

    def embed_all(self, symbols: Tensor) -> Tensor:
        """Return the sum over the columns, which are the last axis."""
        total: Tensor = self(symbols[..., 0], 0)
        for column in range(1, symbols.shape[-1]):
            total = total + self(symbols[..., column], column)
        return total


class SymbolDecoder(nn.Module):
    """An autoregression over the unknown symbols, step by step and then column by column.

    It sees the known ones only through the context, so it may run on any span of a window.
    """

    def __init__(self, sizes: Sequence[int], width: int) -> None:
        super().__init__()
        self.history_embedding = SymbolEmbedding(sizes, width)
        self.step_embedding = SymbolEmbedding(sizes, width)
        self.mix = nn.Linear((2 + SYMBOL_LAG_COUNT) * width, width)
        self.classifiers = nn.ModuleList(zero_initialize(nn.Linear(width, size)) for size in sizes)
        self.output = zero_initialize(nn.Linear(width, width))

    def forward(self, context: Tensor, symbols: Tensor) -> tuple[Tensor, Tensor]:
        """Return each step's negative log-likelihood, and the context given these symbols."""
        embedded = self.history_embedding.embed_all(symbols)
        lags = range(1, SYMBOL_LAG_COUNT + 1)
        recent = [F.pad(embedded, (0, 0, lag, 0))[:, :-lag] for lag in lags]
        is_drawn = (symbols != NO_SYMBOL).any(2, keepdim=True).float()
        mean = (embedded.cumsum(1) - embedded) / (1 + is_drawn.cumsum(1) - is_drawn)
        state = self.mix(torch.cat([context, mean, *recent], dim=2))
        nll = torch.zeros_like(context[..., 0])
        for column, classifier in enumerate(self.classifiers):
            targets = symbols[..., column]
            log_probabilities = classifier(F.silu(state)).log_softmax(2)
            is_target = targets[..., None] == torch.arange(
                log_probabilities.shape[2], device=nll.device
            )
            nll = nll - log_probabilities.where(is_target, 0).sum(2)
            state = state + self.step_embedding(targets, column)
        return nll, context + self.output(F.silu(state))

    def draw(
        self, context: Tensor, is_target: Tensor, quantiles: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return symbols where `is_target`, and the context given those.

        Args:
            quantiles: A uniform number for each symbol; None selects the likeliest.
        """
        symbols = torch.full_like(is_target, NO_SYMBOL, dtype=torch.int64)
        total = torch.zeros_like(context[:, 0])
        count = torch.ones_like(total[:, :1])
        recent = [total] * SYMBOL_LAG_COUNT
        states = []
        for step in range(context.shape[1]):
            state = self.mix(torch.cat([context[:, step], total / count, *recent], dim=1))
            for column, classifier in enumerate(self.classifiers):
                logits = classifier(F.silu(state))
                if quantiles is None:
                    drawn = logits.argmax(1)
                else:
                    drawn = (
                        logits.softmax(1).cumsum(1)[:, :-1] < quantiles[:, step, column, None]
                    ).sum(1)
                symbols[:, step, column] = drawn.where(is_target[:, step, column], NO_SYMBOL)
                state = state + self.step_embedding(symbols[:, step, column], column)
            states.append(state)
            recent = [self.history_embedding.embed_all(symbols[:, step]), *recent[:-1]]
            total = total + recent[0]
            count = count + is_target[:, step].any(1, keepdim=True)
        return symbols, context + self.output(F.silu(torch.stack(states, dim=1)))


class SeriesNetwork(nn.Module):
    """An encoder that runs once for a window, and small parts that run for each draw from it.

    Args:
        feature_count: Real inputs of each step.
        own_feature_count: Further inputs of each step and numeric channel.
        channel_count: Numeric channels.
        input_sizes: How many values each input symbol takes.
        symbol_sizes: The same for each symbol that is drawn.
        width: Features of the encoder.
        depth: Its blocks, whose dilations double.
        denoiser_width: Features of the denoiser.
        dropout: The probability of dropping a feature of an encoder block, for a whole window.
    """

    def __init__(
        self,
        feature_count: int,
        own_feature_count: int,
        channel_count: int,
        input_sizes: Sequence[int],
        symbol_sizes: Sequence[int],
        *,
        width: int = 48,
        depth: int = 5,
        denoiser_width: int = 32,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.stem = nn.Linear(feature_count, width)
        self.input_embedding = SymbolEmbedding(input_sizes, width) if input_sizes else None
        self.dilations = [2 ** (index % DILATION_CYCLE) for index in range(max(depth, 1))]
        self.blocks = nn.ModuleList(DilatedBlock(width, d, dropout) for d in self.dilations)
        self.summary = zero_initialize(nn.Linear(width, width))
        self.symbols = SymbolDecoder(symbol_sizes, width) if symbol_sizes else None
        self.channel_count = channel_count
        # One spare channel keeps every layer valid for a series that has no numbers.
        self.head = zero_initialize(nn.Linear(width, HEAD_OUTPUT_COUNT * max(channel_count, 1)))
        self.own_feature_count = own_feature_count
        self.shared_first = nn.Linear(max(own_feature_count, 1), 2 * SHARED_HEAD_WIDTH)
        self.shared_second = zero_initialize(nn.Linear(SHARED_HEAD_WIDTH, HEAD_OUTPUT_COUNT))
        self.trust = zero_initialize(nn.Linear(1, HEAD_OUTPUT_COUNT))
        self.tails = nn.Parameter(torch.zeros(2 * channel_count))
        self.projection = nn.Linear(width + channel_count, denoiser_width)
        self.conditioning = ConditionEmbedding(denoiser_width)
        self.denoiser_stem = nn.Linear(max(channel_count, 1), denoiser_width)
        self.denoiser_blocks = nn.ModuleList(
            DilatedBlock(denoiser_width, d) for d in DENOISER_DILATIONS
        )
        self.denoiser_head = zero_initialize(nn.Linear(denoiser_width, max(channel_count, 1)))

    def encode(self, inputs: SeriesInputs, start: int = 0) -> Tensor:
        """Return the context of each step from `start` on, given what is known of its window."""
        hidden: Tensor = self.stem(inputs.features)
        if self.input_embedding is not None:
            hidden = hidden + self.input_embedding.embed_all(inputs.symbols.long())
        hidden = self.blocks[0](hidden)
        hidden = hidden + self.summary(hidden.mean(1, keepdim=True))
        length = hidden.shape[1] - start
        for index in range(1, len(self.blocks)):
            # Earlier steps are beyond the reach of the remaining blocks.
            hidden = self.blocks[index](hidden[:, -(length + sum(self.dilations[index:])) :])
        context: Tensor = hidden[:, -length:]
        return context

    def predict_own_corrections(self, inputs: SeriesInputs) -> Tensor:
        """Return changes to a `ResidualMap`, shape (batch, steps, channels, outputs).

        Each comes from its own channel's features, by so few weights that they cannot overfit.
        """
        shape = (*inputs.gains.shape, max(self.own_feature_count, 1))
        gate, value = self.shared_first(inputs.own_features.reshape(shape)).chunk(2, dim=3)
        corrections: Tensor = (
            self.shared_second(F.silu(gate) * value) * (inputs.lead > 0)[..., None]
        )
        return corrections

    def predict_joint_corrections(
        self, context: Tensor, gains: Tensor, lead: Tensor, is_reserved: Tensor | None = None
    ) -> Tensor:
        """Return further changes, from the context. In a forecast they count as far as trusted.

        The encoder soon memorizes a short series' future. So it never learns to forecast some
        reserved steps, and those alone teach how far to trust it.

        Args:
            gains, lead: See `SeriesInputs`.
            is_reserved: In training: bool, shape (batch, steps, 1).
        """
        outputs: Tensor = torch.unflatten(self.head(context), 2, (-1, HEAD_OUTPUT_COUNT))
        outputs = outputs[:, :, : self.channel_count]
        outputs = torch.cat([outputs[..., :1] * gains[..., None], outputs[..., 1:]], dim=3)
        trust = (TRUST_RATE * self.trust(lead.clamp(min=1).log() / 2 - 1)).sigmoid()
        is_forecast = lead > 0 if is_reserved is None else (lead > 0) & is_reserved
        return outputs.where(~is_forecast[..., None], trust[:, :, None] * outputs.detach())

    def append_tails(self, corrections: Tensor, lead: Tensor) -> Tensor:
        """Return `corrections` with the weight of each channel's tails, in a gap or a forecast."""
        gap, forecast = TAIL_RATE * self.tails.view(2, self.channel_count, 1)
        return torch.cat([corrections, forecast.where(lead[..., None] > 0, gap)], dim=3)

    def create_condition(self, context: Tensor, is_target: Tensor) -> Tensor:
        """Return the third argument of `forward`, for drawing the channels where `is_target`."""
        mask = is_target.to(context)
        return torch.cat([mask, self.projection(torch.cat([context, mask], dim=2))], dim=2)

    def forward(self, x: Tensor, time: Tensor, condition: Tensor) -> Tensor:
        """Return the velocity of the noisy targets in `x`, and 0 elsewhere."""
        mask, context = condition.tensor_split([self.channel_count], dim=2)
        has_target = mask.amax(2, keepdim=True)
        hidden = (
            self.denoiser_stem(x * mask)
            + context
            + compute_context(self.conditioning, time)[:, None]
        )
        for block in self.denoiser_blocks:
            hidden = block(hidden, has_target)
        # Under faint noise, the velocity of a smooth density is in proportion to that noise.
        noise_scale = (-time).sigmoid().sqrt()[:, None, None]
        velocity: Tensor = self.denoiser_head(hidden) * mask * noise_scale
        return velocity
