"""The interface of a transition kernel, and the maths that follows from it (Austin et al. 2021)."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from backdrift.categorical.draws import draw_indices
from backdrift.categorical.tensors import (
    compute_relative_entropy,
    copy_to,
    gather_last,
    split_rows,
)
from backdrift.runtime.errors import require
from backdrift.runtime.randomness import Device


class Kernel(ABC):
    """A Markov chain that corrupts each position independently.

    Q_{s→t}[i, j] = q(x_t = j | x_s = i), and Q̄_t = Q_{0→t}. A subclass sets `prior` and implements
    `propagate` and `column`. Everything else follows, and may be overridden with a closed form.

    In every method, states are int64 of shape (batch, positions), distributions and logits have
    one more axis, and the times s ≤ t are int64 CPU tensors of shape (batch,) with values in 0..T.

    Args:
        symbols: K, the number of values that data takes.
        steps: T.
        states: The number of values that noisy data takes: K by default, K + 1 with a mask.

    Attributes:
        prior: p(x_T), float64 of shape (states,).
        supports_device_times: Whether the kernel implements `to`.
    """

    prior: Tensor
    supports_device_times = False

    def __init__(self, symbols: int, steps: int, states: int | None = None) -> None:
        require(symbols >= 1, f"`symbols={symbols}`: a kernel needs at least one symbol.")
        require(steps >= 1, f"`steps={steps}`: a kernel needs at least one step.")
        self.symbols = symbols
        self.steps = steps
        self.states = states or symbols

    @abstractmethod
    def propagate(self, rows: Tensor, s: Tensor, t: Tensor) -> Tensor:
        """Return rows · Q_{s→t}, differentiably and in their dtype. They need not sum to 1."""

    @abstractmethod
    def column(self, xt: Tensor, s: Tensor, t: Tensor) -> Tensor:
        """Return Q_{s→t}[:, xt] in float64: the likelihood of each earlier state."""

    def to(self, device: Device) -> Kernel:
        """Return a kernel for the loss, whose tables and times are on `device`.

        It reads no value back, and need only support s = 0 and s = t - 1.
        """
        raise NotImplementedError

    def row(self, xs: Tensor, s: Tensor, t: Tensor) -> Tensor:
        """Return Q_{s→t}[xs, :] in float64, which is q(x_t | x_s)."""
        return self.propagate(one_hot(xs, self.states).double(), s, t)

    def compute_posterior(self, x0: Tensor, xt: Tensor, s: Tensor, t: Tensor) -> Tensor:
        """Return q(x_s | x_t, x_0) ∝ Q̄_s[x_0, :] ⊙ Q_{s→t}[:, x_t] (eq. 3)."""
        joint = self.row(x0, 0 * s, s) * self.column(xt, s, t)
        return joint / joint.sum(-1, keepdim=True)

    def likelihood(self, xt: Tensor, t: Tensor) -> Tensor:
        """Return q(x_t | x_0) for each data symbol x_0."""
        return self.column(xt, 0 * t, t)[..., : self.symbols]

    def mask_infeasible_logits(self, logits: Tensor, xt: Tensor, t: Tensor) -> Tensor:
        """Set the logit of each symbol x_0 with q(x_t | x_0) = 0 to -∞."""
        return logits.masked_fill(self.likelihood(xt, t) == 0, -math.inf)

    def compute_mixture(self, probabilities: Tensor, xt: Tensor, s: Tensor, t: Tensor) -> Tensor:
        """Return Σ_i q(x_s | x_t, x_0 = i) p̃_i = Q_{s→t}[:, x_t] ⊙ ((p̃ ⊘ Q̄_t[:, x_t]) Q̄_s).

        Args:
            probabilities: p̃, a distribution over the feasible symbols.
        """
        ratios = self._propagate_ratios(probabilities, self.likelihood(xt, t), s)
        return self.column(xt, s, t) * ratios

    def compute_divergence(
        self, logits: Tensor, x0: Tensor, xt: Tensor, s: Tensor, t: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return KL(posterior ‖ mixture) and -log p̃(x_0), each of shape (batch, positions).

        p̃ is the softmax of the logits over the feasible symbols. At s = 0 the two are equal.
        """
        likelihood = self.likelihood(xt, t).to(logits.dtype)
        log_probabilities = logits.masked_fill(likelihood == 0, -math.inf).log_softmax(-1)
        nll = -gather_last(log_probabilities, x0)
        # Both distributions have the factor Q_{s→t}[:, x_t], which cancels inside the log.
        target = self.row(x0, 0 * s, s).to(logits.dtype) / gather_last(likelihood, x0)[..., None]
        model = self._propagate_ratios(log_probabilities.exp(), likelihood, s)
        posterior = target * self.column(xt, s, t).to(logits.dtype)
        # The mixture is at least p̃(x_0) times the posterior. That replaces it where it underflows,
        # so the result is finite and still an upper bound.
        is_accurate = (model > torch.finfo(logits.dtype).tiny ** 0.75) & (posterior > 0)
        log_ratio = target.where(is_accurate, 1).log() - model.where(is_accurate, 1).log()
        underflow_mass = posterior.masked_fill(is_accurate, 0).sum(-1)
        underflow_term = underflow_mass * nll.where(underflow_mass > 0, 0)
        return (posterior * log_ratio).sum(-1) + underflow_term, nll

    def compute_prior_divergence(self, x0: Tensor) -> Tensor:
        """Return KL(q(x_T | x_0) ‖ p(x_T)) for each position."""
        t = torch.full((len(x0),), self.steps)
        prior = self.prior.to(x0.device)
        rows = (self.row(x0[chunk], 0 * t[chunk], t[chunk]) for chunk in self.split_batch(x0))
        return torch.cat([compute_relative_entropy(row, prior).sum(-1) for row in rows])

    def draw_forward(self, xs: Tensor, s: Tensor, t: Tensor, uniform: Tensor) -> Tensor:
        """Draw from q(x_t | x_s), given one uniform number for each position."""
        drawn = [
            draw_indices(self.row(xs[chunk], s[chunk], t[chunk]), uniform[chunk])
            for chunk in self.split_batch(xs)
        ]
        return torch.cat(drawn)

    def draw_posterior(
        self, x0: Tensor, xt: Tensor, s: Tensor, t: Tensor, uniform: Tensor
    ) -> Tensor:
        """Draw from q(x_s | x_t, x_0), given one uniform number for each position."""
        drawn = [
            draw_indices(
                self.compute_posterior(x0[chunk], xt[chunk], s[chunk], t[chunk]), uniform[chunk]
            )
            for chunk in self.split_batch(x0)
        ]
        # After NaN logits, the states must stay valid until the sampler reports the error.
        return torch.cat(drawn).clamp(max=self.states - 1)

    def draw_prior(self, uniform: Tensor) -> Tensor:
        """Draw from p(x_T), given one uniform number for each position."""
        cumulative = copy_to(self.prior, uniform.device).cumsum(0)
        return torch.searchsorted(cumulative, uniform * cumulative[-1])

    def estimate_information_loss(self) -> Tensor:
        """Return how much each step reduces I(x_t; x_0), up to a factor; shape (T,)."""
        return torch.ones(self.steps, dtype=torch.float64)

    def split_batch(self, x: Tensor) -> list[slice]:
        """Split a batch into chunks of examples whose distributions fit the working memory."""
        return split_rows(x, x.shape[1] * self.states)

    def _propagate_ratios(self, probabilities: Tensor, likelihood: Tensor, s: Tensor) -> Tensor:
        """Return (p̃ ⊘ Q̄_t[:, x_t]) Q̄_s, where 0/0 is 0."""
        ratios = probabilities / likelihood.masked_fill(likelihood == 0, 1)
        if self.states > self.symbols:
            ratios = pad(ratios, (0, self.states - self.symbols))
        return self.propagate(ratios, 0 * s, s)


class BatchedKernel(Kernel):
    """A result of `Kernel.to` that forms one matrix for each example, on the device."""

    @abstractmethod
    def compute_matrices(self, s: Tensor, t: Tensor) -> Tensor:
        """Return Q_{s→t} in float64, shape (batch, states, states)."""

    def propagate(self, rows: Tensor, s: Tensor, t: Tensor) -> Tensor:
        return rows @ self.compute_matrices(s, t).to(rows)

    def row(self, xs: Tensor, s: Tensor, t: Tensor) -> Tensor:
        return self.compute_matrices(s, t).take_along_dim(xs[..., None], 1)

    def column(self, xt: Tensor, s: Tensor, t: Tensor) -> Tensor:
        return self.compute_matrices(s, t).mT.take_along_dim(xt[..., None], 1)


def map_time_groups(
    function: Callable[[Tensor, int, int], Tensor], x: Tensor, s: Tensor, t: Tensor
) -> Tensor:
    """Call `function(examples, s, t)` on each group of consecutive examples with equal times."""
    pairs = zip(s.tolist(), t.tolist(), strict=True)
    groups = [(times, len(list(group))) for times, group in groupby(pairs)]
    parts = x.split_with_sizes([size for _, size in groups])
    results = [function(part, *times) for part, (times, _) in zip(parts, groups, strict=True)]
    return torch.cat(results) if len(results) > 1 else results[0]
