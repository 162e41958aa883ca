"""Classifier-free and classifier guidance for discrete states (Schiff et al. 2024)."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from backdrift.categorical.draws import draw_from_logits
from backdrift.categorical.predictor import Predictor
from backdrift.categorical.tensors import find_indices
from backdrift.conditioning import append_unconditional
from backdrift.network_protocol import Network, evaluation_mode, get_capabilities
from backdrift.runtime.devices import is_eager_on_cpu
from backdrift.runtime.errors import require


class GuidedDenoiser:
    """The network and the guidance of one batch of samples.

    Args:
        predictor: The network, bound to the condition to guide towards.
        scale: γ. 0 is unconditional, and 1 is plain conditional.
        classifier: Returns log p(condition | x_t) from one-hot states. Without it, guidance is
            classifier-free.
    """

    def __init__(self, predictor: Predictor, scale: float, classifier: Network | None) -> None:
        condition = predictor.condition
        require(0 <= scale < math.inf, f"`guidance={scale}` must be 0 or more, and finite.")
        require(
            condition is not None or (scale == 1 and classifier is None),
            "Guidance needs a condition, such as a label, to steer towards.",
        )
        if classifier is not None:
            predictor = replace(predictor, condition=None)
        elif condition is not None and scale == 0:
            null_condition = append_unconditional(condition)[len(condition) :]
            predictor = replace(predictor, condition=null_condition)
        elif scale != 1:
            predictor = replace(predictor, is_paired=True)
        self.predictor = predictor
        self.condition = condition
        self.scale = scale
        self.classifier = classifier if scale else None
        self._last_call: tuple[Tensor, Tensor] | None = None
        self._are_logits_valid = torch.tensor(True)

    def predict_logits(self, xt: Tensor, t: Tensor) -> Tensor:
        """Return `predictor(xt, t)`. On the CPU, a timeless network sees only the changed rows."""
        if not (is_eager_on_cpu(xt) and get_capabilities(self.predictor.network).timeless):
            return self.predictor(xt, t)
        if self._last_call is None:
            logits = self.predictor(xt, t)
        else:
            last_xt, logits = self._last_call
            rows = (xt != last_xt).any(1).nonzero()[:, 0]
            if len(rows):
                changed_logits = self.predictor.select_rows(rows)(xt[rows], t[rows])
                logits = logits.index_copy(-3, rows, changed_logits)
        self._last_call = (xt, logits)
        return logits

    def predict_guided_logits(
        self, xt: Tensor, t: Tensor, where: Tensor, *, token_count: int, row_count: int
    ) -> Tensor:
        """Return the guided logits of some masked positions, shape (token_count, K).

        Args:
            where: True at those positions. The network sees only the rows that have one.
            token_count, row_count: The numbers of those positions and rows, known on the host.
        """
        rows = slice(None) if row_count == len(xt) else find_indices(where.any(1), row_count)
        indices = find_indices(where[rows], token_count)
        logits = self.predictor.select_rows(rows)(xt[rows], t[rows], indices)
        if self.predictor.is_paired:
            return self.combine_logits(*logits)
        if self.classifier is None:
            return logits
        gradient = self.compute_classifier_gradient(xt[rows], t[rows], rows)
        return logits + gradient.flatten(0, 1)[indices, : logits.shape[-1]]

    def combine_logits(self, conditional: Tensor, unconditional: Tensor) -> Tensor:
        """Return log(p_c^γ p_u^(1-γ)), unnormalized. Where either is 0, return log p_c."""
        combined = unconditional.lerp(conditional, self.scale)
        return combined.where(combined.isfinite(), conditional)

    def compute_classifier_gradient(
        self, xt: Tensor, t: Tensor, rows: Tensor | slice = slice(None)
    ) -> Tensor:
        """Return γ ∇ log p(condition | x_t) in the one-hot input, shape (batch, positions, states).

        To first order, and up to a constant for each position, this is γ log p(condition | x_t
        with one position set to each state).

        Args:
            rows: The examples of the batch that `xt` holds.
        """
        assert self.classifier is not None and self.condition is not None
        states = torch.arange(self.predictor.kernel.states, device=xt.device)
        time = self.predictor.compute_network_time(t, xt.device)
        with torch.enable_grad(), evaluation_mode(self.classifier):
            one_hot = (xt[..., None] == states).float().requires_grad_()
            inputs = one_hot.view(len(xt), *self.predictor.shape, -1)
            log_probabilities = self.classifier(inputs, time, self.condition[rows])
            return self.scale * torch.autograd.grad(log_probabilities.sum(), one_hot)[0]

    def draw_states(
        self, logits: Tensor, uniform: Tensor, temperature: float = 1.0, top_p: float = 1.0
    ) -> Tensor:
        """Call `draw_from_logits`, and record for `validate_draws` whether the logits are valid."""
        drawn = draw_from_logits(logits, uniform, temperature, top_p)
        max_index = logits.shape[-1] - 1
        self._are_logits_valid = self._are_logits_valid & (drawn.max() <= max_index)
        if is_eager_on_cpu(logits):
            self.validate_draws()
        return drawn.clamp_(max=max_index)

    def validate_draws(self) -> None:
        """Raise an InputError if any draw had no distribution. This waits for the device."""
        require(
            self._are_logits_valid.is_meta or self._are_logits_valid,
            "The network returned NaN, or banned every possible symbol.",
        )
