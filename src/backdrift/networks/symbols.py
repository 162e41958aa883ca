"""Adapters that apply image networks and sequence networks to arrays of symbols."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from backdrift.conditioning import NetworkCondition
from backdrift.networks.embedding import embed_symbols
from backdrift.networks.transformer import Transformer

INPUT_FEATURES = 4
"""The inner network's input channels for each channel of symbols."""

OUTPUT_FEATURES = 12
"""The inner network's output channels for each channel of symbols."""

HEAD_WIDTH = 32


def _create_initial_embeddings(symbol_count: int, state_count: int) -> Tensor:
    """Return shape (states, INPUT_FEATURES): smooth in the symbol, and orthogonal for a mask."""
    value = torch.linspace(-1, 1, symbol_count)
    symbols = torch.stack([2 * value, (3 * value).cos(), (6 * value).sin(), 0 * value], dim=1)
    masks = torch.tensor([0.0, 0.0, 0.0, 2.0]).expand(state_count - symbol_count, -1)
    return torch.cat([symbols, masks])


class _Head(nn.Module):
    """Compute each position's outputs from its features and its own input symbol."""

    def __init__(self, state_count: int, output_count: int) -> None:
        super().__init__()
        self.features = nn.Linear(OUTPUT_FEATURES, HEAD_WIDTH)
        self.own = nn.Embedding(state_count, HEAD_WIDTH)
        self.output = nn.Linear(HEAD_WIDTH, output_count)
        nn.init.zeros_(self.own.weight)

    def forward(self, features: Tensor, x: Tensor) -> Tensor:
        output: Tensor = self.output(
            F.silu(self.features(features) + embed_symbols(x, self.own.weight))
        )
        return output


class SymbolUNet(nn.Module):
    """Embed symbols as channels for a U-Net, and turn its features into logits.

    Args:
        inner: Maps `INPUT_FEATURES` channels to `OUTPUT_FEATURES` for each channel of symbols.
        symbols: Number of symbols in the data.
        states: Number of input symbols, counting a mask if there is one.
        outputs: Numbers to predict at each position. With None the output of `inner` is returned
            unchanged, as a classifier needs.
        timeless: Whether to ignore the time, which the best denoiser of masked data does.
        step_count: T, if `inner` takes the timestep from 0 to T - 1. With None it takes a time
            with the range of a log-SNR.
    """

    def __init__(
        self,
        inner: nn.Module,
        symbols: int,
        states: int,
        outputs: int | None,
        timeless: bool = False,
        step_count: int | None = None,
    ) -> None:
        super().__init__()
        self.inner = inner
        self.timeless = timeless
        self.step_count = step_count
        embeddings = _create_initial_embeddings(symbols, states)
        self.stem = nn.Embedding.from_pretrained(embeddings, freeze=False)  # type: ignore[no-untyped-call]
        self.head = None if outputs is None else _Head(states, outputs)

    def forward(self, x: Tensor, time: Tensor, condition: NetworkCondition | None = None) -> Tensor:
        """Return shape (batch, channels, *positions, outputs), or a classifier's own output.

        Args:
            x: Symbols of shape (batch, channels, *positions). For a classifier they may be
                one-hot, with a last axis of states.
            time: t/T, shape (batch,).
            condition: Passed to `inner`.
        """
        features = self._compute_features(x, time, condition)
        return features if self.head is None else self.head(features, x)

    def logits_at(
        self, x: Tensor, time: Tensor, condition: NetworkCondition | None, where: Tensor
    ) -> Tensor:
        """Return `self(x, time, condition)[where]`, running the head at those positions only."""
        assert self.head is not None
        logits: Tensor = self.head(self._compute_features(x, time, condition)[where], x[where])
        return logits

    def _compute_features(
        self, x: Tensor, time: Tensor, condition: NetworkCondition | None
    ) -> Tensor:
        embedded = (
            x @ self.stem.weight if x.is_floating_point() else embed_symbols(x, self.stem.weight)
        )
        # (batch, channels, *positions, features) -> (batch, features × channels, *positions)
        image = embedded.movedim(-1, 1).flatten(1, 2)
        features: Tensor = self.inner(image, self._convert_time(time), condition)
        if self.head is None:
            return features
        return torch.unflatten(features, 1, (OUTPUT_FEATURES, -1)).movedim(1, -1)

    def _convert_time(self, time: Tensor) -> Tensor:
        """Map t/T to the inner network's time."""
        if self.timeless:
            return torch.zeros_like(time)
        if self.step_count is None:
            return 10 - 20 * time.sqrt()
        return time * self.step_count - 1


class FlattenedTransformer(nn.Module):
    """Apply a transformer to arrays of symbols, flattened in row-major order."""

    def __init__(self, inner: Transformer) -> None:
        super().__init__()
        self.inner = inner
        self.causal = inner.causal
        self.timeless = inner.timeless

    def forward(self, x: Tensor, time: Tensor, condition: NetworkCondition | None = None) -> Tensor:
        """Return logits of shape (*x.shape, outputs), for symbols `x` of shape (batch, ...)."""
        logits: Tensor = self.inner(x.flatten(1), time, condition)
        return logits.reshape(*x.shape, -1)
