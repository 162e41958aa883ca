"""Diffusion with any transition kernel: D3PM (Austin et al. 2021)."""

from torch import Tensor

from backdrift.categorical.ancestral import AncestralSampler
from backdrift.categorical.diffusion import CategoricalDiffusion
from backdrift.categorical.predictor import Predictor
from backdrift.categorical.tensors import PAD, gather_last


class D3PM(CategoricalDiffusion, name="d3pm"):
    """The general implementation. Its loss is a KL divergence at every position."""

    samplers = frozendict(ancestral=AncestralSampler)

    def compute_mixture_logits(self, logits: Tensor, xt: Tensor, t: Tensor) -> Tensor:
        if self.reverse == "mixture":
            return super().compute_mixture_logits(logits, xt, t)
        # The sum of joints is the mixture of posteriors with w ∝ p̃ ⊙ Q̄_t[:, x_t].
        return logits + self._get_kernel(t).likelihood(xt, t).log().to(logits.dtype)

    def _choose_hybrid_weight(self) -> float:
        return 1 / self.kernel.steps if self.kernel.steps > 1 else 0.0

    def _compute_step_losses(
        self, predictor: Predictor, x0: Tensor, xt: Tensor, t: Tensor, is_scored: Tensor
    ) -> Tensor:
        # The network sees the context, and the terms skip it as they skip padding.
        logits = predictor(xt, t)
        kl, nll = self._sum_terms(
            logits, x0.where(is_scored, PAD), xt.where(is_scored, PAD), t - 1, t
        )
        return kl + self.hybrid * nll if self.hybrid else kl

    def _compute_divergence(
        self, logits: Tensor, x0: Tensor, xt: Tensor, s: Tensor, t: Tensor
    ) -> tuple[Tensor, Tensor]:
        if self.reverse == "mixture":
            return super()._compute_divergence(logits, x0, xt, s, t)
        mixture_logits = self.compute_mixture_logits(logits, xt, t)
        kl, _ = super()._compute_divergence(mixture_logits, x0, xt, s, t)
        return kl, -gather_last(logits.log_softmax(-1), x0)
