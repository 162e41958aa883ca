"""Kernels that keep a symbol or redraw it from a fixed distribution. None needs a K×K array."""

import copy
from typing import Self

import torch
from torch import Tensor
from torch.special import entr

from backdrift.categorical.kernel import Kernel
from backdrift.categorical.schedules import (
    Numbers,
    Schedule,
    compute_alpha_bar,
    normalize_frequencies,
)
from backdrift.categorical.tensors import (
    AutogradContext,
    compute_cross_entropy,
    compute_relative_entropy,
    copy_to,
    gather_last,
)
from backdrift.runtime.errors import require
from backdrift.runtime.randomness import Device


class Redraw(Kernel):
    """Q_{s→t} = r I + (1 - r) 1π, where r = ᾱ_t / ᾱ_s and π is the prior.

    Attributes:
        uniform_share: The part of π that is spread over the data symbols.
        absorbing_state: The state that has the rest of π.
        alphas: ᾱ_0 to ᾱ_T.
        has_dedicated_mask: Whether π is a dedicated mask and nothing else.
    """

    supports_device_times = True

    def __init__(
        self,
        symbols: int,
        steps: int,
        uniform_share: float,
        absorbing_state: int,
        schedule: Schedule,
        frequencies: Numbers | None,
    ) -> None:
        super().__init__(symbols, steps, max(symbols, absorbing_state + 1))
        self.uniform_share = uniform_share
        self.absorbing_state = absorbing_state
        self.has_dedicated_mask = uniform_share == 0 and absorbing_state == symbols
        self.prior = torch.zeros(self.states, dtype=torch.float64)
        self.prior[:symbols] = uniform_share / symbols
        self.prior[absorbing_state] += 1 - uniform_share
        self.alphas = compute_alpha_bar(
            schedule, steps, self.prior, normalize_frequencies(frequencies, symbols)
        )

    def to(self, device: Device) -> Self:
        kernel = copy.copy(self)
        kernel.prior = self.prior.to(device)
        kernel.alphas = self.alphas.to(device)
        return kernel

    def compute_keep_probability(self, s: Tensor, t: Tensor, x: Tensor) -> Tensor:
        """Return r, the probability of no redraw from s to t, to broadcast over x's positions."""
        return copy_to(torch.where(s == t, 1, self.alphas[t] / self.alphas[s])[:, None], x.device)

    def propagate(self, rows: Tensor, s: Tensor, t: Tensor) -> Tensor:
        r = self.compute_keep_probability(s, t, rows)[..., None]
        redrawn = (1 - r).to(rows) * rows.sum(-1, keepdim=True)
        return r.to(rows) * rows + redrawn * copy_to(self.prior, rows.device).to(rows)

    def column(self, xt: Tensor, s: Tensor, t: Tensor) -> Tensor:
        r = self.compute_keep_probability(s, t, xt).expand(xt.shape)[..., None]
        redrawn = (1 - r) * self._gather_prior(xt)[..., None]
        return redrawn.expand(-1, -1, self.states).scatter_add(-1, xt[..., None], r)

    def mask_infeasible_logits(self, logits: Tensor, xt: Tensor, t: Tensor) -> Tensor:
        return logits if self.uniform_share else super().mask_infeasible_logits(logits, xt, t)

    def draw_forward(self, xs: Tensor, s: Tensor, t: Tensor, uniform: Tensor) -> Tensor:
        # Given that it falls below a threshold, a uniform number is uniform up to that threshold.
        redraw = 1 - self.compute_keep_probability(s, t, xs)
        return self.draw_prior(uniform / redraw).where(uniform < redraw, xs)

    def draw_posterior(
        self, x0: Tensor, xt: Tensor, s: Tensor, t: Tensor, uniform: Tensor
    ) -> Tensor:
        to_x0, _, to_prior_if_changed, to_prior_if_same = self._compute_posterior_weights(xt, s, t)
        to_prior = to_prior_if_same.where(x0 == xt, to_prior_if_changed)
        kept_state = x0.where(uniform < to_prior + to_x0, xt)
        return self.draw_prior(uniform / to_prior).where(uniform < to_prior, kept_state)

    def draw_prior(self, uniform: Tensor) -> Tensor:
        if not self.uniform_share:
            return torch.full_like(uniform, self.absorbing_state, dtype=torch.long)
        return (uniform * (self.symbols / self.uniform_share)).long().clamp(0, self.states - 1)

    def compute_prior_divergence(self, x0: Tensor) -> Tensor:
        t = torch.full((len(x0),), self.steps)
        alpha = self.compute_keep_probability(0 * t, t, x0)
        prior = self._gather_prior(x0)
        redraw_entropy: Tensor = entr(1 - alpha)
        x0_term = compute_relative_entropy(alpha + (1 - alpha) * prior, prior)
        return x0_term - (1 - prior) * redraw_entropy

    def estimate_information_loss(self) -> Tensor:
        return -self.alphas.diff()

    def compute_reveal_probability(self, s: Tensor, t: Tensor, x: Tensor) -> Tensor:
        """Return (ᾱ_s - ᾱ_t) / (1 - ᾱ_t), the probability that x_s = x_0 given x_t ≠ x_0."""
        alpha_s = self.compute_keep_probability(0 * s, s, x)
        alpha_t = self.compute_keep_probability(0 * t, t, x)
        return torch.where(alpha_t < 1, (alpha_s - alpha_t) / (1 - alpha_t), 0)

    def compute_divergence(
        self, logits: Tensor, x0: Tensor, xt: Tensor, s: Tensor, t: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Sum the KL in closed form.

        At any j ≠ x_t the mixture is to_x0 · p̃_j + to_prior · π_j, and the posterior is the same
        with p̃ one-hot. So the sum has a term for x_t, a term for x_0, and one for all the others.
        """
        if self.has_dedicated_mask:
            nll = compute_cross_entropy(logits, x0, xt == self.absorbing_state)
            probability = self.compute_reveal_probability(s, t, xt)
            return probability * nll.where(probability > 0, 0), nll
        if not self.uniform_share:
            return super().compute_divergence(logits, x0, xt, s, t)

        to_x0, to_xt, to_prior_if_changed, to_prior_if_same = self._compute_posterior_weights(
            xt, s, t
        )
        is_changed = x0 != xt
        is_symbol = xt < self.symbols
        symbol_prior = self.uniform_share / self.symbols
        xt_prior = self._gather_prior(xt)
        is_last = copy_to((s == 0)[:, None], xt.device)
        # On the data symbols, the mixture is to_x0 · (p̃_j + floor), and floor is linear in p̃(x_t).
        base = (to_prior_if_changed * symbol_prior / to_x0).masked_fill(is_last, 1)
        slope = (to_prior_if_same - to_prior_if_changed) * symbol_prior / to_x0 * is_symbol
        log_p_x0, p_xt, log_sum = _SoftmaxSummary.apply(
            logits, x0, xt.clamp(max=self.symbols - 1), base, slope
        )
        floor = base + slope * p_xt
        log_at_x0 = (log_p_x0.exp() + floor).log()
        log_at_xt = (p_xt + floor).log()

        to_prior = to_prior_if_changed.where(is_changed, to_prior_if_same)
        xt_if_changed = to_xt + to_prior_if_changed * xt_prior
        xt_if_same = 1 - to_prior_if_same * (1 - xt_prior)
        kl = compute_relative_entropy(
            xt_if_changed.where(is_changed, xt_if_same),
            xt_if_changed.lerp(xt_if_same, p_xt * is_symbol).masked_fill(is_last, 1),
        )
        other_mass = to_prior * symbol_prior
        kl = kl + is_changed * (to_x0 + other_mass) * ((other_mass / to_x0).log1p() - log_at_x0)
        other_count = self.symbols - is_changed.double() - is_symbol.double()
        log_others = log_sum - is_changed * log_at_x0 - is_symbol * log_at_xt
        kl = kl + other_count * torch.xlogy(other_mass, other_mass / to_x0)
        kl = kl - other_mass * log_others
        if self.states > self.symbols:
            to_mask = (1 - self.uniform_share) * is_symbol.double()
            kl = kl + compute_relative_entropy(
                to_mask * to_prior, to_mask * floor * to_x0 / symbol_prior
            )
        return torch.where(is_last, -log_p_x0, kl), -log_p_x0

    def _compute_posterior_weights(
        self, xt: Tensor, s: Tensor, t: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Split the posterior by when the redraws occurred.

        Returns:
            Given x_0 ≠ x_t, the probabilities that x_s is x_0 (redraws after s only), x_t (before s
            only) or a new draw from π (both). Then the last of these given x_0 = x_t.
        """
        alpha_s = self.compute_keep_probability(0 * s, s, xt)
        r = self.compute_keep_probability(s, t, xt)
        alpha_t = alpha_s * r
        xt_prior = self._gather_prior(xt)
        redrawn = (1 - alpha_t).where(alpha_t < 1, 1)
        redrawn_twice = (1 - alpha_s) * (1 - r)
        return (
            alpha_s * (1 - r) / redrawn,
            r * (1 - alpha_s) / redrawn,
            redrawn_twice / redrawn,
            redrawn_twice * xt_prior / (alpha_t + (1 - alpha_t) * xt_prior),
        )

    def _gather_prior(self, x: Tensor) -> Tensor:
        return copy_to(self.prior, x.device).take(x)


class Uniform(Redraw):
    """Q_t = (1 - β_t) I + β_t 11ᵀ/K (Hoogeboom et al. 2021). Two symbols give binary diffusion.

    Args:
        schedule: "linear" (ᾱ_t = 1 - t/T), "cosine", "information", or the betas.
        frequencies: How common each symbol is, for the information schedule.
    """

    def __init__(
        self,
        symbols: int,
        steps: int = 1000,
        schedule: Schedule = "linear",
        frequencies: Numbers | None = None,
    ) -> None:
        super().__init__(symbols, steps, 1.0, 0, schedule, frequencies)


class Absorbing(Redraw):
    """Q_t = (1 - β_t) I + β_t 1 e_m (Austin et al. 2021).

    Args:
        schedule, frequencies: As for `Uniform`. The last step always absorbs what is left, since
            the bound would otherwise be infinite.
        state: m, if it is a data symbol such as gray. By default, a dedicated mask: state K.
    """

    def __init__(
        self,
        symbols: int,
        steps: int = 1000,
        schedule: Schedule = "linear",
        frequencies: Numbers | None = None,
        state: int | None = None,
    ) -> None:
        absorbing_state = symbols if state is None else state
        require(
            0 <= absorbing_state <= symbols,
            f"`state={state}`: the absorbing state must be in 0..{symbols}.",
        )
        super().__init__(symbols, steps, 0.0, absorbing_state, schedule, frequencies)
        self.alphas[-1] = 0

    def find_time(self, mask_rates: Tensor) -> Tensor:
        """Return the first t in 1..T with 1 - ᾱ_t ≥ each mask rate."""
        thresholds = copy_to(1 - self.alphas, mask_rates.device)
        return torch.searchsorted(thresholds, mask_rates.contiguous()).clamp(1, self.steps)


class Blend(Redraw):
    """A redraw gives a random symbol with probability `uniform_share`, and otherwise the mask.

    Args:
        schedule, frequencies: As for `Uniform`.
    """

    def __init__(
        self,
        symbols: int,
        steps: int = 1000,
        schedule: Schedule = "linear",
        frequencies: Numbers | None = None,
        uniform_share: float = 0.1,
    ) -> None:
        require(0 < uniform_share < 1, f"`uniform_share={uniform_share}` must be inside (0, 1).")
        super().__init__(symbols, steps, uniform_share, symbols, schedule, frequencies)


class Bert(Blend):
    """BERT as one step of diffusion: Q_1 = 0.85 I + 0.10 · 1 e_m + 0.05 · 11ᵀ/K by default.

    Args:
        masked, replaced: The probabilities that a token becomes the mask, or a random symbol.
    """

    def __init__(self, symbols: int, masked: float = 0.10, replaced: float = 0.05) -> None:
        require(
            masked > 0 and replaced > 0,
            f"`masked={masked}` and `replaced={replaced}` must be positive.",
        )
        redrawn = masked + replaced
        super().__init__(symbols, 1, [redrawn], uniform_share=replaced / redrawn)


class Autoregressive(Absorbing):
    """Masking from right to left: T = N, and position n is visible at time t iff n < N - t."""

    def __init__(self, symbols: int, length: int) -> None:
        super().__init__(symbols, length)

    def compute_keep_probability(self, s: Tensor, t: Tensor, x: Tensor) -> Tensor:
        mask_times = self.compute_mask_times(x.shape[1])
        is_kept = (mask_times <= s[:, None]) | (mask_times > t[:, None])
        return copy_to(is_kept, x.device).double()

    def compute_mask_times(self, position_count: int) -> Tensor:
        """Return the time at which each position is masked, shape (position_count,)."""
        return self.steps - torch.arange(position_count, device=self.alphas.device)


class _SoftmaxSummary(torch.autograd.Function):
    """Return log p[x0], p[xt] and Σ_j log(p_j + base + slope · p[xt]), for p = softmax(logits).

    These are all that the closed-form KL needs. The gradient is written out because autograd
    would take twice as many passes over the logits.
    """

    @staticmethod
    def forward(
        ctx: AutogradContext, logits: Tensor, x0: Tensor, xt: Tensor, base: Tensor, slope: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        p = logits.softmax(-1)
        # p[x0] may underflow, but the largest p cannot, so the normalizer comes from there.
        log_p_x0 = (gather_last(logits, x0) - logits.amax(-1) + p.amax(-1).log()).double()
        p_xt = gather_last(p, xt).double()
        floor = base + slope * p_xt
        ctx.save_for_backward(p, x0, xt, p_xt, floor, slope)
        return log_p_x0, p_xt, (p + floor.to(p)[..., None]).log_().sum(-1).double()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: AutogradContext, *grads: Tensor) -> tuple[Tensor | None, ...]:
        p, x0, xt, p_xt, floor, slope = ctx.saved_tensors
        grad_log_p_x0, grad_p_xt, grad_log_sum = grads
        ratios = p + floor.to(p)[..., None]
        total = torch.div(p, ratios, out=ratios).sum(-1)
        grad_log_p_xt = p_xt * (grad_p_xt + grad_log_sum * slope * (p.shape[-1] - total) / floor)
        # The gradient in log p, less p times its sum, is the gradient in the logits.
        grad_total = grad_log_p_x0 + grad_log_p_xt + grad_log_sum * total
        grad = ratios.mul_(grad_log_sum.to(p)[..., None]).addcmul_(
            p, grad_total.to(p)[..., None], value=-1
        )
        grad_gathered = torch.stack([grad_log_p_x0, grad_log_p_xt], -1).to(p)
        return (
            grad.scatter_add_(-1, torch.stack([x0, xt], -1), grad_gathered),
            None,
            None,
            None,
            None,
        )
