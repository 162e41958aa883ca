"""Samplers for a dedicated mask. Each token is drawn once, so only that draw needs logits.

Rows advance independently: a network call holds only the rows that reveal a token, and steps that
reveal none are skipped.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from backdrift.categorical.kernel import Kernel
from backdrift.categorical.redraw import Absorbing, Autoregressive
from backdrift.categorical.sampler import (
    MAX_DEFAULT_STEPS,
    CategoricalSampler,
    CategoricalSamplerContext,
    ReverseProcess,
    create_time_grid,
)
from backdrift.categorical.tensors import PAD, find_indices, gather_last
from backdrift.network_protocol import get_capabilities
from backdrift.runtime.errors import require

DRAWS_PER_SWEEP = 2


class PlannedOrderSampler[KernelType: Absorbing](CategoricalSampler[ReverseProcess[KernelType]]):
    """Reveal the gaps in an order that does not depend on the network."""

    @abstractmethod
    def plan_order(
        self, kernel: KernelType, context: CategoricalSamplerContext
    ) -> tuple[Tensor, Tensor]:
        """Return each gap's step and time, both on the host and of shape (batch, positions).

        A row's gaps with equal steps are revealed by one call, at the latest of their times.
        """

    def __call__(
        self, process: ReverseProcess[KernelType], context: CategoricalSamplerContext
    ) -> Iterator[Tensor]:
        steps, times = self.plan_order(process.kernel, context)
        calls = _rank_steps(steps, context.gaps)
        token_counts = calls[context.gaps].bincount().tolist()
        row_counts = (calls.amax(1)[:, None] >= torch.arange(len(token_counts))).sum(0).tolist()

        calls = calls.to(context.device)
        times = times.to(context.device)
        x = _mask_gaps(process.kernel, context)
        uniform = context.rng.uniform(x.shape, context.device)
        if not token_counts:
            yield x
        for call, token_count in enumerate(token_counts):
            is_revealed = calls == call
            t = times.where(is_revealed, 0).amax(1)
            logits = context.denoiser.predict_guided_logits(
                x, t, is_revealed, token_count=token_count, row_count=row_counts[call]
            )
            quantiles = uniform.take(find_indices(is_revealed, token_count))
            drawn = context.denoiser.draw_states(logits, quantiles, self.temperature, self.top_p)
            x = x.masked_scatter(is_revealed, drawn)
            yield x


class RandomOrderSampler(PlannedOrderSampler[Absorbing]):
    """Reveal equal numbers of tokens at each call, in random order.

    With a call for each token, this draws exactly from the model that the continuous-time bound
    scores (the first-hitting sampler of Zheng et al. 2024).
    """

    def choose_step_count(self, kernel: Kernel, position_count: int) -> int:
        return min(position_count, MAX_DEFAULT_STEPS)

    def plan_order(
        self, kernel: Absorbing, context: CategoricalSamplerContext
    ) -> tuple[Tensor, Tensor]:
        gaps = context.gaps
        mask_rates = context.rng.uniform(gaps.shape, "cpu") * gaps
        gap_counts = gaps.sum(1, keepdim=True).clamp(min=1)
        steps = _rank_scores(mask_rates) * context.step_count // gap_counts
        return steps, kernel.find_time(mask_rates * _compute_gap_fraction(context.known, gaps))


class MaskedAncestralSampler(PlannedOrderSampler[Absorbing]):
    """Follow the reverse chain."""

    def plan_order(
        self, kernel: Absorbing, context: CategoricalSamplerContext
    ) -> tuple[Tensor, Tensor]:
        mask_rates = 1 - kernel.alphas[create_time_grid(kernel, context.step_count).flip(0)]
        indices = torch.searchsorted(mask_rates, context.rng.uniform(context.gaps.shape, "cpu"))
        gap_fraction = _compute_gap_fraction(context.known, context.gaps)
        return context.step_count - indices, kernel.find_time(mask_rates[indices] * gap_fraction)


class LeftToRightSampler(PlannedOrderSampler[Autoregressive]):
    """Follow the reverse chain of the autoregressive kernel."""

    def choose_step_count(self, kernel: Kernel, position_count: int) -> int:
        return position_count

    def plan_order(
        self, kernel: Autoregressive, context: CategoricalSamplerContext
    ) -> tuple[Tensor, Tensor]:
        gaps = context.gaps
        steps = gaps.cumsum(1)
        require(
            not ((steps > 0) & ~gaps & (context.known != PAD)).any(),
            "An autoregressive model can continue a prefix, but cannot fill a gap that has known "
            "tokens after it. Use the absorbing process for that.",
        )
        require(
            context.step_count >= steps.max(),
            f"`steps={context.step_count}` is too few: autoregression takes a step for each "
            f"token, {int(steps.max())} here.",
        )
        # A causal network is trained in one pass, at time 0.
        if get_capabilities(context.denoiser.predictor.network).causal:
            return steps, torch.zeros_like(steps)
        return steps, kernel.compute_mask_times(gaps.shape[1]).expand(gaps.shape)


class ConfidenceSampler(CategoricalSampler[ReverseProcess[Absorbing]]):
    """Draw every gap and keep the likeliest draws (Chang et al. 2022). This favors repetition."""

    def choose_step_count(self, kernel: Kernel, position_count: int) -> int:
        return min(position_count, MAX_DEFAULT_STEPS)

    def compute_confidence(self, logits: Tensor, drawn: Tensor) -> Tensor:
        """Return the score by which each gap's draw is kept, shape (gaps,)."""
        return gather_last(logits, drawn) - logits.logsumexp(-1)

    def __call__(
        self, process: ReverseProcess[Absorbing], context: CategoricalSamplerContext
    ) -> Iterator[Tensor]:
        # Which gaps a step fills depends on the network, but how many does not.
        gap_counts = context.gaps.sum(1)
        row_step_counts = gap_counts.clamp(1, context.step_count)
        steps = torch.arange(int(row_step_counts.max()) + 1)[:, None]
        remaining = (gap_counts - gap_counts * steps // row_step_counts).clamp(min=0)
        token_counts = remaining.sum(1).tolist()
        row_counts = remaining.count_nonzero(1).tolist()

        quotas = -remaining.diff(dim=0).to(context.device)
        kernel = process.kernel
        denoiser = context.denoiser
        x = _mask_gaps(kernel, context)
        for step, quota in enumerate(quotas):
            gaps = x == kernel.absorbing_state
            uniform = context.rng.uniform(x.shape, context.device)
            if token_count := token_counts[step]:
                t = kernel.find_time(_compute_gap_fraction(x, gaps)[:, 0])
                logits = denoiser.predict_guided_logits(
                    x, t, gaps, token_count=token_count, row_count=row_counts[step]
                )
                quantiles = uniform.take(find_indices(gaps, token_count))
                drawn = denoiser.draw_states(logits, quantiles, self.temperature, self.top_p)
                confidence = self.compute_confidence(logits, drawn)
                scores = confidence.new_full(x.shape, -torch.inf).masked_scatter(gaps, confidence)
                is_kept = _rank_scores(scores) < quota[:, None]
                x = x.masked_scatter(gaps, drawn).where(is_kept, x)
            yield x


class _EntropyOrderSampler(ConfidenceSampler):
    """Reveal the gaps of least entropy first. The order ignores the draws, so it favors none."""

    def compute_confidence(self, logits: Tensor, drawn: Tensor) -> Tensor:
        probabilities = logits.softmax(-1)
        return torch.xlogy(probabilities, probabilities).sum(-1)


@dataclass(frozen=True)
class GibbsSampler(CategoricalSampler[ReverseProcess[Absorbing]]):
    """Reveal the most certain gaps first, then redraw each in turn, given all the others.

    That leaves the samples of a perfect network as they are. A real one predicts best with few
    masks, and so repairs its early errors. A row's calls stop at the step count.

    Attributes:
        resamples: How often each token is drawn, counting the first time.
    """

    resamples: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.resamples >= 1, f"`resamples={self.resamples}` must be at least 1.")

    def choose_step_count(self, kernel: Kernel, position_count: int) -> int:
        return min(self.resamples * position_count, MAX_DEFAULT_STEPS)

    def __call__(
        self, process: ReverseProcess[Absorbing], context: CategoricalSamplerContext
    ) -> Iterator[Tensor]:
        # The sweeps take the first draws, since the number that revealing takes varies by batch.
        first_draw = context.rng.draw_count
        context.rng.draw_count += DRAWS_PER_SWEEP * (self.resamples - 1)
        for x in _EntropyOrderSampler(self.temperature, self.top_p)(process, context):
            yield x
        next_draw = context.rng.draw_count
        context.rng.draw_count = first_draw
        kernel = process.kernel
        gaps = context.gaps
        gap_counts = gaps.sum(1, keepdim=True)
        token_counts = (context.known != PAD).sum(1).clamp(min=1)
        t = kernel.find_time(1 / token_counts.double()).to(context.device)
        for sweep in range(1, min(self.resamples, context.step_count)):
            ranks = _rank_scores(context.rng.uniform(gaps.shape, "cpu") * gaps)
            uniform = context.rng.uniform(gaps.shape, context.device)
            is_in_budget = sweep * gap_counts + ranks < context.step_count
            # A lone gap was already drawn given all other tokens.
            is_redrawn = gaps & is_in_budget & (gap_counts > 1)
            calls = ranks.where(is_redrawn, -1).to(context.device)
            for call, count in enumerate(ranks[is_redrawn].bincount().tolist()):
                where = calls == call
                x = x.masked_fill(where, kernel.absorbing_state)
                logits = context.denoiser.predict_guided_logits(
                    x, t, where, token_count=count, row_count=count
                )
                quantiles = uniform.take(find_indices(where, count))
                drawn = context.denoiser.draw_states(
                    logits, quantiles, self.temperature, self.top_p
                )
                x = x.masked_scatter(where, drawn)
                yield x
        context.rng.draw_count = next_draw


def _mask_gaps(kernel: Absorbing, context: CategoricalSamplerContext) -> Tensor:
    """Return the initial state, on the device."""
    return context.known.masked_fill(context.gaps, kernel.absorbing_state).to(context.device)


def _rank_scores(scores: Tensor) -> Tensor:
    """Number each row's positions from the highest score down."""
    return scores.argsort(dim=1, descending=True, stable=True).argsort(1)


def _rank_steps(steps: Tensor, gaps: Tensor) -> Tensor:
    """Number the distinct steps of each row's gaps 0, 1, 2, ...; other positions get -1."""
    sorted_steps, order = steps.where(gaps, steps.max() + 1).sort(1)
    ranks = (sorted_steps.diff(prepend=sorted_steps[:, :1]) > 0).cumsum(1)
    return ranks.scatter(1, order, ranks).where(gaps, -1)


def _compute_gap_fraction(x: Tensor, gaps: Tensor) -> Tensor:
    """Return the fraction of each row's tokens, padding aside, that are gaps; shape (batch, 1)."""
    return gaps.sum(1, keepdim=True).double() / (x != PAD).sum(1, keepdim=True).clamp(min=1)
