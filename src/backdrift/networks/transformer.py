"""A transformer for sequences of symbols, with short convolutions so that it learns quickly."""

from typing import TypedDict

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from backdrift.conditioning import NetworkCondition
from backdrift.conditioning.encoder import FieldSpecs, select_specs, validate_field_names
from backdrift.networks.layers import (
    ACCELERATOR_SPEEDUP,
    ConditionEmbedding,
    normalize_features,
    zero_initialize,
)
from backdrift.networks.length_head import LengthHead
from backdrift.networks.prompts import CrossAttention, EncodedPrompt, PromptEncoder
from backdrift.networks.transformer_layers import (
    GatedConvolution,
    SelfAttention,
    Stem,
    SymbolCounter,
    compute_token_mask,
)
from backdrift.runtime.devices import is_eager_on_cpu
from backdrift.runtime.errors import require

MIN_SAVED_POSITIONS = 192
"""Padding that costs a CPU about as much as the overhead of one more pass."""
TIME_SCALE = 20.0
"""Scales t/T to about the range of a log-SNR, which `ConditionEmbedding` expects."""


class Transformer(nn.Module):
    """A denoiser for sequences, bidirectional or causal. See `choose_transformer_size`.

    Every layer has a gated convolution, and only a few also have attention: for the same
    arithmetic, that learns local structure much sooner than attention alone.

    Args:
        states: Number of input symbols, counting a mask if there is one.
        outputs: Numbers to predict at each position.
        classes: Number of class labels; 0 for a network without labels.
        fields: The condition's other fields, by name. All are pooled into one vector, and
            "tokens" are also read one by one, through cross-attention.
        has_padding: Whether inputs may contain padding. With False no mask is built, which lets
            CUDA use flash attention, and padding in an input goes undetected.
        has_length_head: Whether to predict an example's length from its condition.
        length: The maximum number of positions in an input.
        causal: Whether each output depends on strictly earlier positions only.
        timeless: Whether to ignore the time, which the best denoiser of masked data does.
        counts_symbols: Whether to add a `SymbolCounter`, which suits short sequences of few states.
        width: Features at each position.
        depth: Number of layers.
        attention: Number of layers with attention. They are evenly spaced.
    """

    def __init__(
        self,
        states: int,
        outputs: int,
        classes: int = 0,
        fields: FieldSpecs | None = None,
        has_padding: bool = True,
        has_length_head: bool = False,
        *,
        length: int,
        causal: bool = False,
        timeless: bool = False,
        counts_symbols: bool = False,
        width: int = 128,
        depth: int = 8,
        attention: int = 1,
    ) -> None:
        super().__init__()
        require(
            0 <= attention <= depth, f"`attention={attention}` must be from 0 to `depth={depth}`."
        )
        self.has_padding = has_padding
        self.causal = causal
        self.timeless = timeless
        self.stem = Stem(states, length, width, causal)
        is_conditioned = classes or fields or not timeless
        self.conditioning = ConditionEmbedding(width, classes, fields) if is_conditioned else None
        self.branches = nn.ModuleList()
        attention_layers = {depth * (2 * n + 1) // (2 * attention) for n in range(attention)}
        prompt_specs = select_specs(fields, "tokens")
        for layer in range(depth):
            if layer in attention_layers:
                self.branches.append(SelfAttention(width, causal))
            if prompt_specs and (layer == 0 or layer in attention_layers):
                self.branches.append(CrossAttention(width))
            self.branches.append(GatedConvolution(width, causal))
        self.head = zero_initialize(nn.Linear(width, outputs))
        self.counter = SymbolCounter(states, width, causal) if counts_symbols else None
        self.prompt_encoder = PromptEncoder(prompt_specs, width) if prompt_specs else None
        self.length_head = LengthHead(length, classes, fields) if has_length_head else None

    def forward(self, x: Tensor, time: Tensor, condition: NetworkCondition | None = None) -> Tensor:
        """Return logits of shape (batch, positions, outputs).

        Args:
            x: Symbols of shape (batch, positions), with -1 for trailing padding; or one-hot rows
                of shape (batch, positions, states), with zeros for padding.
            time: t/T, shape (batch,).
            condition: As for `ConditionEmbedding.forward`.
        """
        logits: Tensor = self.head(normalize_features(self._compute_features(x, time, condition)))
        return logits

    def logits_at(
        self, x: Tensor, time: Tensor, condition: NetworkCondition | None, where: Tensor
    ) -> Tensor:
        """Return `self(x, time, condition)[where]`, running the head at those positions only."""
        indices = where.flatten().nonzero()[:, 0]
        features = self._compute_features(x, time, condition).flatten(0, 1)
        logits: Tensor = self.head(normalize_features(features.index_select(0, indices)))
        return logits

    def _compute_features(
        self, x: Tensor, time: Tensor, condition: NetworkCondition | None
    ) -> Tensor:
        """Return the last layer's output, shape (batch, positions, width)."""
        token_mask = compute_token_mask(x) if self.has_padding else None
        hidden: Tensor = self.stem(x, token_mask)
        if self.counter is not None:
            hidden = hidden + self.counter(x)
        if self.conditioning is None:
            validate_field_names(condition, [])
        else:
            time = torch.zeros_like(time) if self.timeless else TIME_SCALE * time
            hidden = hidden + self.conditioning(time, condition)[:, None]
        prompt = None if self.prompt_encoder is None else self.prompt_encoder(condition, x)
        if token_mask is None or not is_eager_on_cpu(x) or token_mask.all():
            return self._apply_branches(hidden, token_mask, prompt)
        # A CPU's time is in proportion to the positions, so similar lengths run together.
        lengths = token_mask.sum(1).clamp(min=1)
        order = lengths.argsort(stable=True)
        outputs = []
        for rows in torch.split(order, split_by_length(lengths[order])):
            length = int(lengths[rows[-1]])
            output = self._apply_branches(
                hidden[:, :length].index_select(0, rows),
                token_mask[rows, :length],
                None if prompt is None else EncodedPrompt(*(part[rows] for part in prompt)),
            )
            outputs.append(F.pad(output, (0, 0, 0, x.shape[1] - length)))
        return torch.cat(outputs).index_select(0, order.argsort())

    def _apply_branches(
        self, hidden: Tensor, token_mask: Tensor | None, prompt: EncodedPrompt | None
    ) -> Tensor:
        # Padding is trailing, so causal branches never read it.
        if self.causal or (token_mask is not None and is_eager_on_cpu(hidden) and token_mask.all()):
            token_mask = None
        for branch in self.branches:
            context = prompt if isinstance(branch, CrossAttention) else token_mask
            hidden = hidden + branch(normalize_features(hidden), context)
        return hidden


def split_by_length(lengths: Tensor) -> list[int]:
    """Return the sizes of consecutive groups of sorted `lengths`, each padded to its longest.

    A group is split wherever that saves at least `MIN_SAVED_POSITIONS` of padding.
    """
    savings = torch.arange(1, len(lengths) + 1) * (lengths[-1] - lengths)
    if savings.max() < MIN_SAVED_POSITIONS:
        return [len(lengths)]
    size = int(savings.argmax()) + 1
    return split_by_length(lengths[:size]) + split_by_length(lengths[size:])


class TransformerClassifier(Transformer):
    """A classifier of noisy sequences, for classifier guidance.

    Args:
        states: Number of input symbols, counting a mask if there is one.
        classes: Number of classes to predict.
        has_padding, length, causal, timeless, width, depth, attention: As for `Transformer`.
    """

    def __init__(
        self,
        states: int,
        classes: int,
        has_padding: bool = True,
        *,
        length: int,
        causal: bool = False,
        timeless: bool = False,
        width: int = 128,
        depth: int = 8,
        attention: int = 1,
    ) -> None:
        super().__init__(
            states,
            outputs=classes,
            has_padding=has_padding,
            length=length,
            causal=causal,
            timeless=timeless,
            width=width,
            depth=depth,
            attention=attention,
        )

    def forward(self, x: Tensor, time: Tensor, condition: NetworkCondition | None = None) -> Tensor:
        """Return logits of shape (batch, classes), from the mean features. Ignore `condition`."""
        features = normalize_features(self._compute_features(x, time, None))
        if self.has_padding:
            token_mask = compute_token_mask(x)[..., None]
            pooled = (features * token_mask).sum(1) / token_mask.sum(1).clamp(min=1)
        else:
            pooled = features.mean(1)
        logits: Tensor = self.head(pooled)
        return logits


class TransformerSize(TypedDict):
    """The size arguments of a `Transformer` or `TransformerClassifier`."""

    width: int
    depth: int
    attention: int


def choose_transformer_size(seconds: float, accelerated: bool) -> TransformerSize:
    """Choose the size arguments of a `Transformer` for a training budget.

    Args:
        seconds: Time allowed for training.
        accelerated: Whether training runs on a GPU.
    """
    cpu_minutes = seconds * (ACCELERATOR_SPEEDUP if accelerated else 1) / 60
    scale = cpu_minutes ** (1 / 6)
    depth = min(max(round(8 * scale), 2), 32)
    width = 32 * min(max(round(3.5 * scale), 2), 24)
    return TransformerSize(width=width, depth=depth, attention=max(1, depth // 6))
