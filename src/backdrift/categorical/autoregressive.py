"""Autoregression, as masked diffusion with a deterministic forward process."""

import torch
from torch import Tensor

from backdrift.categorical.masked import MaskedDiffusion
from backdrift.categorical.predictor import Predictor
from backdrift.categorical.redraw import Autoregressive
from backdrift.categorical.tensors import PAD
from backdrift.categorical.unmasking import LeftToRightSampler
from backdrift.network_protocol import get_capabilities
from backdrift.process import Bound, ScoringInputs
from backdrift.runtime.errors import InputError, require
from backdrift.runtime.randomness import RandomStream


class Autoregression(MaskedDiffusion, name="autoregression"):
    """The bound is exact: -log p(x_0) = Σ_n -log p̃(x_0[n] | x_0[:n]).

    A causal network computes every term in one call. Any other needs a call for each position, and
    trains on one drawn position for each example.
    """

    kernel: Autoregressive
    samplers = frozendict(ancestral=LeftToRightSampler)
    can_score_gaps = True

    def get_preview_step_count(self) -> int | None:
        return None

    def _validate_options(self) -> None:
        require(not self.hybrid, f"`hybrid={self.hybrid}` does not apply to autoregression.")
        require(not self.single_term, "`single_term=True` does not apply to autoregression.")

    def _validate_data(self, x: Tensor, *, checks_range: bool = True) -> None:
        super()._validate_data(x, checks_range=checks_range)
        if (length := x[0].numel()) > self.kernel.steps:
            raise InputError(
                f"Examples of {length} tokens exceed the kernel's length, {self.kernel.steps}."
            )

    def _compute_losses(
        self, predictor: Predictor, x0: Tensor, is_scored: Tensor, rng: RandomStream
    ) -> Tensor:
        if get_capabilities(predictor.network).causal:
            return _compute_causal_nll(predictor, x0, is_scored).sum(1)
        return super()._compute_losses(predictor, x0, is_scored, rng)

    def _estimate_prefix_nll(self, inputs: ScoringInputs, calls: int) -> Tensor:
        return self._compute_bound(inputs, exact=True, calls=calls).total

    def _compute_bound(self, inputs: ScoringInputs, *, exact: bool, calls: int) -> Bound:
        predictor, x0, is_scored = self._prepare_scoring(inputs)
        times = self.kernel.compute_mask_times(x0.shape[1]).expand(x0.shape)
        variance = torch.zeros(len(x0), dtype=torch.float64)
        if get_capabilities(predictor.network).causal:
            terms = _compute_causal_nll(predictor, x0, is_scored).cpu().double()
            return self._create_bound(terms, times, variance, calls=1)
        is_token = x0 != PAD
        positions = torch.arange(x0.shape[1], device=x0.device)
        used_positions = positions[is_scored.any(0)].tolist()
        terms = torch.zeros(x0.shape, dtype=torch.float64)
        for position in used_positions:
            xt = x0.masked_fill(is_token & (positions >= position), self.kernel.absorbing_state)
            is_target = is_scored & (positions == position)
            terms += predictor.compute_nll(x0, xt, times[:, position], is_target).cpu()
        return self._create_bound(terms, times, variance, calls=len(used_positions))


def _compute_causal_nll(predictor: Predictor, x0: Tensor, is_scored: Tensor) -> Tensor:
    """Return -log p̃(x_0[n] | x_0[:n]) for every scored n, from one call at time 0."""
    return predictor.compute_nll(x0, x0, x0.new_zeros(len(x0)), is_scored)
