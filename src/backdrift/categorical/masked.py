"""Diffusion with a dedicated mask, whose loss needs logits at the masked positions only."""

from collections.abc import Mapping
from typing import ClassVar, Self

import torch
from torch import Tensor

from backdrift.categorical.diffusion import CategoricalDiffusion
from backdrift.categorical.predictor import Predictor
from backdrift.categorical.redraw import Absorbing
from backdrift.categorical.sampler import CategoricalSampler
from backdrift.categorical.tensors import PAD, gather_last
from backdrift.categorical.unmasking import (
    ConfidenceSampler,
    GibbsSampler,
    MaskedAncestralSampler,
    RandomOrderSampler,
)
from backdrift.process import MIN_BOUND_CALLS, Bound, ScoringInputs
from backdrift.runtime.errors import require
from backdrift.runtime.randomness import RandomStream


class MaskedDiffusion(CategoricalDiffusion, name="masked"):
    """Masking in T steps: L_{t-1} = (ᾱ_{t-1} - ᾱ_t) / (1 - ᾱ_t) · Σ_masked -log p̃(x_0 | x_t).

    Every symbol is equally likely to become a mask, so both values of `reverse` are the same.
    """

    kernel: Absorbing
    _device_kernel: Absorbing
    samplers: ClassVar[Mapping[str, type[CategoricalSampler[Self]]]] = frozendict(
        ancestral=MaskedAncestralSampler, random=RandomOrderSampler, confidence=ConfidenceSampler
    )

    def _compute_step_losses(
        self, predictor: Predictor, x0: Tensor, xt: Tensor, t: Tensor, is_scored: Tensor
    ) -> Tensor:
        weights = self._device_kernel.compute_reveal_probability(t - 1, t, xt) + self.hybrid
        is_target = (xt == self.kernel.absorbing_state) & (weights > 0)
        return (weights * predictor.compute_nll(x0, xt, t, is_target)).sum(1)

    def _estimate_prefix_nll(self, inputs: ScoringInputs, calls: int) -> Tensor:
        """Apply the chain rule. The tokens that share a call are `calls` positions apart."""
        predictor, x0, is_prefix = self._prepare_scoring(inputs)
        is_token = x0 != PAD
        call_indices = torch.arange(x0.shape[1], device=x0.device) % calls
        terms = []
        for call in range(calls):
            is_masked = is_token & ~(is_prefix & (call_indices < call))
            t = self.kernel.find_time(is_masked.sum(1).double() / is_token.sum(1))
            xt = x0.masked_fill(is_masked, self.kernel.absorbing_state)
            terms.append(predictor.compute_nll(x0, xt, t, is_prefix & (call_indices == call)))
        return torch.stack(terms).sum((0, 2))

    def _create_bound(self, terms: Tensor, times: Tensor, variance: Tensor, calls: int) -> Bound:
        """Add up the terms at each time. The prior term is 0, since x_T is all masks."""
        totals = terms.new_zeros(len(terms), self.kernel.steps).scatter_add_(1, times - 1, terms)
        return Bound(torch.zeros_like(variance), totals[:, 1:], totals[:, 0], variance, calls)


class ContinuousMaskedDiffusion(MaskedDiffusion, name="continuous_masked"):
    """Masking in continuous time (Sahoo et al. 2024, Shi et al. 2024).

    With each of N tokens masked with probability m,

        L = ∫ (1/m) E[-Σ_masked log p̃] dm = Σ_{k=1..N} E[-mean over k masked tokens of log p̃].

    On the right, m is the k-th smallest of N uniform numbers, and the k smallest are masked. That
    form has no large weights and no draws with nothing masked, and holds whether or not the
    network depends on the time.
    """

    samplers = frozendict(
        random=RandomOrderSampler,
        ancestral=MaskedAncestralSampler,
        confidence=ConfidenceSampler,
        gibbs=GibbsSampler,
    )
    can_score_gaps = True

    def _validate_options(self) -> None:
        require(not self.single_term, "`single_term=True` needs `continuous=False`.")

    def _compute_losses(
        self, predictor: Predictor, x0: Tensor, is_scored: Tensor, rng: RandomStream
    ) -> Tensor:
        quantiles = rng.low_discrepancy(len(x0))
        uniform = rng.uniform(x0.shape, x0.device)
        nll, masked_counts, _ = self._compute_mean_nll(predictor, x0, is_scored, quantiles, uniform)
        token_counts = is_scored.sum(1)
        hybrid_weights = self.hybrid * self.kernel.steps * masked_counts / (token_counts + 1.0)
        return token_counts * nll * (1 + hybrid_weights)

    def _compute_bound(self, inputs: ScoringInputs, *, exact: bool, calls: int) -> Bound:
        """Estimate the sum over k from `calls` strata of equal width, or visit every k."""
        require(calls >= MIN_BOUND_CALLS, f"`calls={calls}` must be at least {MIN_BOUND_CALLS}.")
        predictor, x0, is_scored = self._prepare_scoring(inputs)
        token_counts = is_scored.sum(1).cpu().double()
        draw_counts = token_counts.clamp(min=1) if exact else torch.full_like(token_counts, calls)
        calls = int(draw_counts.max())
        terms = torch.zeros(len(x0), calls, dtype=torch.float64)
        times = torch.ones(len(x0), calls, dtype=torch.long)
        for stratum in range(calls):
            quantiles = (stratum + inputs.rng.uniform((len(x0),))) / draw_counts
            uniform = inputs.rng.uniform(x0.shape, x0.device)
            rows = stratum < draw_counts
            arguments = (x0[rows], is_scored[rows], quantiles[rows], uniform[rows])
            nll, _, t = self._compute_mean_nll(predictor.select_rows(rows), *arguments)
            terms[rows, stratum] = nll.cpu() * (token_counts / draw_counts)[rows]
            times[rows, stratum] = t.cpu()
        # Adjacent strata replace repeated draws, which overestimates the variance.
        differences = terms.diff().where(torch.arange(1, calls) < draw_counts[:, None], 0)
        variance = differences.square().sum(1) / 2 * draw_counts / (draw_counts - 1).clamp(min=1)
        return self._create_bound(terms, times, variance, calls)

    def _compute_mean_nll(
        self,
        predictor: Predictor,
        x0: Tensor,
        is_scored: Tensor,
        quantiles: Tensor,
        uniform: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Mask k = ⌈quantile · N⌉ of each row's N scored tokens. Return their mean NLL, k and t."""
        token_counts = is_scored.sum(1)
        masked_counts = (quantiles.to(x0.device) * token_counts).ceil().long().clamp(min=1)
        uniform = uniform.where(is_scored, 1)
        mask_rates = gather_last(uniform.sort().values, masked_counts - 1)
        is_masked = is_scored & (uniform <= mask_rates[:, None])
        lengths = (x0 != PAD).sum(1).clamp(min=1)
        t = self._device_kernel.find_time(mask_rates * token_counts / lengths)
        xt = x0.masked_fill(is_masked, self.kernel.absorbing_state)
        nll = predictor.compute_nll(x0, xt, t, is_masked)
        return nll.sum(1) / masked_counts, masked_counts, t
