"""How a network is called, and how its output becomes logits over the data symbols."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, logsigmoid

from backdrift.categorical.kernel import Kernel
from backdrift.categorical.tensors import compute_cross_entropy, copy_to
from backdrift.conditioning import NetworkCondition
from backdrift.network_protocol import (
    Network,
    call_with_and_without_condition,
    evaluation_mode,
    get_capabilities,
)
from backdrift.process import validate_output_shape
from backdrift.runtime.devices import is_eager_on_cpu

LOGISTIC_PARAMETER_COUNT = 2


@dataclass(frozen=True)
class Predictor:
    """A network bound to its condition. It takes flat states of shape (batch, positions).

    Attributes:
        shape: The shape of one example, as the network expects it.
        is_logistic: Whether the network returns a location and a log-scale instead of logits.
        keeps_mode: Whether to leave the network in its own mode, instead of evaluation mode.
        is_paired: Whether to stack the conditional and unconditional logits on a new first axis.
    """

    network: Network
    condition: NetworkCondition | None
    kernel: Kernel
    shape: tuple[int, ...]
    is_logistic: bool
    keeps_mode: bool = False
    is_paired: bool = False

    def __call__(self, xt: Tensor, t: Tensor, indices: Tensor | None = None) -> Tensor:
        """Return the logits of p̃(x_0 | x_t), shape (batch, positions, K).

        Args:
            indices: Increasing indices into the flattened `xt`. The result then holds only these
                positions, with shape (len(indices), K).
        """

        def call_network(x: Tensor, time: Tensor, condition: NetworkCondition | None) -> Tensor:
            if indices is not None and self.is_paired:
                paired_indices = torch.cat([indices, indices + xt.numel()])
                return self._call_network(x, time, condition, paired_indices)
            return self._call_network(x, time, condition, indices)

        x = xt.reshape(len(xt), *self.shape)
        time = self.compute_network_time(t, xt.device)
        with nullcontext() if self.keeps_mode else evaluation_mode(self.network):
            if self.is_paired and self.condition is not None:
                outputs = call_with_and_without_condition(call_network, x, time, self.condition)
                output = torch.stack(outputs)
            else:
                output = call_network(x, time, self.condition)
        output = output.to(torch.promote_types(output.dtype, torch.float32))
        if not self.is_logistic:
            return output
        states = xt if indices is None else xt.take(indices)
        return compute_logistic_logits(output, states, self.kernel.symbols)

    def compute_nll(self, x0: Tensor, xt: Tensor, t: Tensor, is_scored: Tensor) -> Tensor:
        """Return -log p̃(x_0 | x_t) where `is_scored` and 0 elsewhere, shape (batch, positions)."""
        if is_eager_on_cpu(xt):
            indices = is_scored.flatten().nonzero()[:, 0]
            nll = cross_entropy(self(xt, t, indices), x0.take(indices), reduction="none")
            return nll.new_zeros(x0.shape).masked_scatter(is_scored, nll)
        # A NaN at an ignored position would still reach the gradient.
        logits = self(xt, t).masked_fill(~is_scored[..., None], 0)
        return compute_cross_entropy(logits, x0, is_scored)

    def compute_network_time(self, t: Tensor, device: torch.device) -> Tensor:
        """Return t/T in float32, as the network takes it."""
        return copy_to((t / self.kernel.steps).float(), device)

    def select_rows(self, rows: Tensor | slice) -> Self:
        """Return the predictor for some of the batch's examples."""
        return self if self.condition is None else replace(self, condition=self.condition[rows])

    def _call_network(
        self, x: Tensor, time: Tensor, condition: NetworkCondition | None, indices: Tensor | None
    ) -> Tensor:
        width = LOGISTIC_PARAMETER_COUNT if self.is_logistic else self.kernel.symbols
        logits_at = get_capabilities(self.network).logits_at
        # The shape of the result of `logits_at` depends on values, so it would wait for a device.
        if indices is not None and logits_at is not None and is_eager_on_cpu(x):
            where = torch.zeros(x.numel(), dtype=torch.bool).index_fill_(0, indices, True)
            output = logits_at(x, time, condition, where.view(x.shape))
            validate_output_shape(output, (len(indices), width))
            return output
        output = self.network(x, time, condition)
        validate_output_shape(output, (*x.shape, width))
        if indices is None:
            return output.reshape(len(x), -1, width)
        return output.reshape(-1, width).index_select(0, indices)


def compute_logistic_logits(output: Tensor, xt: Tensor, symbols: int) -> Tensor:
    """Return the logits of a truncated, discretized logistic (Austin et al. 2021, appendix A.8).

    A bin from a to b has mass σ(b) - σ(a) = σ(b) σ(-a) (1 - e^{a-b}). The last factor is the same
    for all bins, and the others have logs that stay accurate far into the tails.

    Args:
        output: The mean's offset from x_t, and the log-scale plus 2, on a scale where the symbols
            span [-1, 1]; shape (..., 2).
        xt: Noisy states, shape (...). A mask counts as the middle of the range.
    """
    edges = torch.linspace(-1, 1, symbols + 1, dtype=output.dtype, device=output.device)
    center = ((2 * xt + 1).to(output) / symbols - 1).where((xt >= 0) & (xt < symbols), 0)
    offset, log_scale = output.chunk(2, -1)
    z = (edges - center[..., None] - offset) * (2 - log_scale).exp()
    return logsigmoid(z[..., 1:]) + logsigmoid(-z[..., :-1])
