"""Kernels whose steps do not commute, so that their products are multiplied out and stored."""

import math
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import embedding

from backdrift.categorical.kernel import BatchedKernel, Kernel, map_time_groups
from backdrift.categorical.schedules import Numbers, Schedule, normalize_frequencies, parse_betas
from backdrift.categorical.tensors import (
    AutogradContext,
    compute_relative_entropy,
    copy_to,
    gather_last,
)
from backdrift.runtime.errors import require, require_choice
from backdrift.runtime.randomness import Device

MAX_TABLE_BYTES = 2**32
"""The limit on Q̄_0 to Q̄_T together, which also bounds the time to compute them."""
MAX_STORED_BYTES = 2**30
"""Of a larger table, only every few products are stored, and the others are recomputed."""
MAX_CACHE_BYTES = 2**27
INFORMATION_ROW_COUNT = 8
ROW_SUM_TOLERANCE = 1e-5
BISECTION_COUNT = 20

MIN_PROBABILITY = 1e-30
"""Smaller entries of Q̄_t are stored as 0, so float32 and float64 agree on what is feasible."""

MIN_FUSED_ELEMENTS = 2**12
"""Examples with this many logits are worth a loop iteration of their own."""
MAX_FUSED_NLL = 40
"""Past this many nats, the mixture may underflow where it matters, which needs the general code."""


class Tabulated(Kernel):
    """A kernel that tabulates Q̄_t in float64.

    A subclass sets `step_parameters` and calls `tabulate_products`.

    Attributes:
        step_parameters: What `expand_steps` turns into Q_1 to Q_T, shape (T, ...).
    """

    step_parameters: Tensor

    def __init__(self, symbols: int, steps: int, states: int) -> None:
        super().__init__(symbols, steps, states)
        size = 8 * (steps + 1) * states**2
        require(
            size <= MAX_TABLE_BYTES,
            f"A table of {steps} steps over {states} states needs {size / 2**30:.1f} GiB, and the "
            f"limit is {MAX_TABLE_BYTES / 2**30:.0f}. Use fewer steps or symbols, or the uniform, "
            "absorbing or embedding kernel, which need no table.",
        )

    def expand_steps(self, parameters: Tensor) -> Tensor:
        """Return the matrices of one or more rows of `step_parameters`, shape (..., K, K)."""
        return parameters

    def compute_step(self, t: int) -> Tensor:
        """Return Q_t, for t in 1..T."""
        return self.expand_steps(self.step_parameters[t - 1])

    def to(self, device: Device) -> Kernel:
        return _DeviceTables(self, device)

    def tabulate_products(self) -> None:
        """Multiply the steps in order."""
        product = torch.eye(self.states, dtype=torch.float64)
        self._stride = math.ceil((self.steps + 1) * product.nbytes / MAX_STORED_BYTES)
        self.supports_device_times = self._stride == 1
        self._stored = product.new_empty(self.steps // self._stride + 1, *product.shape)
        self._recomputed: dict[int, Tensor] = {}
        self._last_jump = ((0, 0), product)
        rows = slice(0, self.symbols, math.ceil(self.symbols / INFORMATION_ROW_COUNT))
        self._information = product.new_empty(self.steps + 1)
        for t in range(self.steps + 1):
            if t:
                product = self._advance_product(product, t)
            if t % self._stride == 0:
                self._stored[t // self._stride] = product
            marginals = product[rows]
            self._information[t] = compute_relative_entropy(marginals, marginals.mean(0)).sum()

    def _advance_product(self, previous: Tensor, t: int) -> Tensor:
        return torch.threshold_(previous @ self.compute_step(t), MIN_PROBABILITY, 0)

    def _get_product(self, t: int) -> Tensor:
        """Return Q̄_t: a stored product, or one recomputed from the last stored before it."""
        if t % self._stride == 0:
            return self._stored[t // self._stride]
        product = self._recomputed.pop(t, None)
        if product is None:
            product = self._advance_product(self._get_product(t - 1), t)
        # The dict's order is that of last use.
        while self._recomputed and len(self._recomputed) * product.nbytes >= MAX_CACHE_BYTES:
            del self._recomputed[next(iter(self._recomputed))]
        self._recomputed[t] = product
        return product

    def get_matrix(self, s: int, t: int) -> Tensor:
        """Return Q_{s→t}."""
        if s == 0 or s == t:
            return self._get_product(t - s)
        times, jump = self._last_jump
        if times != (s, t):  # A sampler asks for the same jump for each example.
            jump = reduce(torch.mm, map(self.compute_step, range(s + 1, t + 1)))
            self._last_jump = ((s, t), jump)
        return jump

    def propagate(self, rows: Tensor, s: Tensor, t: Tensor) -> Tensor:
        def multiply_rows(rows: Tensor, s: int, t: int) -> Tensor:
            return rows @ copy_to(self.get_matrix(s, t), rows.device).to(rows)

        return map_time_groups(multiply_rows, rows, s, t)

    def row(self, xs: Tensor, s: Tensor, t: Tensor) -> Tensor:
        def gather_rows(x: Tensor, s: int, t: int) -> Tensor:
            return embedding(x, copy_to(self.get_matrix(s, t), x.device))

        return map_time_groups(gather_rows, xs, s, t)

    def column(self, xt: Tensor, s: Tensor, t: Tensor) -> Tensor:
        def gather_columns(x: Tensor, s: int, t: int) -> Tensor:
            return embedding(x, copy_to(self.get_transpose(s, t, torch.float64), x.device))

        return map_time_groups(gather_columns, xt, s, t)

    def get_transpose(self, s: int, t: int, dtype: torch.dtype) -> Tensor:
        """Return the transpose of Q_{s→t}, laid out so that its rows are quick to gather."""
        return self.get_matrix(s, t).to(dtype).T.contiguous()

    def draw_forward(self, xs: Tensor, s: Tensor, t: Tensor, uniform: Tensor) -> Tensor:
        if xs.shape[1] < self.states:
            return super().draw_forward(xs, s, t, uniform)
        # With more positions than states, it is less work to accumulate the matrix than its rows.
        drawn = []
        for x, quantile, *times in zip(xs, uniform, s.tolist(), t.tolist(), strict=True):
            cumulative = copy_to(self.get_matrix(*times), x.device).cumsum(1).index_select(0, x)
            drawn.append(torch.searchsorted(cumulative, quantile[:, None] * cumulative[:, -1:]))
        return torch.stack(drawn)[..., 0]

    def compute_divergence(
        self, logits: Tensor, x0: Tensor, xt: Tensor, s: Tensor, t: Tensor
    ) -> tuple[Tensor, Tensor]:
        if not logits.requires_grad or x0.shape[1] * self.states < MIN_FUSED_ELEMENTS:
            return super().compute_divergence(logits, x0, xt, s, t)
        kl, nll = _FusedDivergence.apply(logits, x0, xt, s, t, self)
        return kl, nll

    def estimate_information_loss(self) -> Tensor:
        return (-self._information.diff()).clamp(min=0)


class Matrices(Tabulated):
    """Any transition matrices.

    Args:
        matrices: Q_1 to Q_T with rows that sum to 1, shape (T, states, states).
        symbols: How many of the states, from the first, occur in data. By default, all.
        prior: p(x_T). By default, where equally common symbols end up.
    """

    def __init__(
        self,
        matrices: Tensor | Sequence[Sequence[Sequence[float]]],
        symbols: int | None = None,
        prior: Numbers | None = None,
    ) -> None:
        if not isinstance(matrices, Tensor):
            matrices = torch.tensor(matrices, dtype=torch.float64)
        shape = tuple(matrices.shape)
        require(
            len(shape) == 3 and shape[1] == shape[2],
            f"Transition matrices must have shape (steps, states, states), not {shape}.",
        )
        steps, states, _ = shape
        super().__init__(states if symbols is None else symbols, steps, states)
        require(self.symbols <= states, f"{symbols} symbols do not fit in {states} states.")
        totals = matrices.sum(-1, keepdim=True, dtype=torch.float64)
        require(
            matrices.min() >= 0 and ((totals - 1).abs() < ROW_SUM_TOLERANCE).all(),
            "Each row of a transition matrix must be non-negative and sum to 1.",
        )
        self.step_parameters = matrices.cpu() / totals.cpu()
        self.tabulate_products()
        reached = self.get_matrix(0, steps)[: self.symbols].mean(0)
        self.prior = reached if prior is None else normalize_frequencies(prior, states)


class Ordinal(Tabulated):
    """A discretized Gaussian over ordered states (Austin et al. 2021, appendix A.2.3).

    Off the diagonal, Q_t[i, j] = h(i - j) / Σ_{|n| < K} h(n), with h(n) = exp(-4n² / ((K-1)² β_t)).
    The diagonal takes the rest, so Q_t is doubly stochastic and the prior is uniform.

    Args:
        schedule: "scaled" reaches the prior at any K and T: the variance after a fraction u of
            the steps is u + u⁴K²/2, and the last step redraws every symbol. "linear" is the
            paper's β from 1e-4 to 0.02, made for K = 256 and T = 1000. Or give the betas.
    """

    def __init__(self, symbols: int, steps: int = 1000, schedule: Schedule = "scaled") -> None:
        require(symbols >= 2, f"`symbols={symbols}`: ordered data needs at least two symbols.")
        super().__init__(symbols, steps, symbols)
        self.prior = normalize_frequencies(None, symbols)
        if not isinstance(schedule, str):
            self.step_parameters = self._compute_move_probabilities(parse_betas(schedule, steps))
        elif schedule == "linear":
            self.step_parameters = self._compute_move_probabilities(
                torch.linspace(1e-4, 0.02, steps, dtype=torch.float64)
            )
        else:
            require_choice("schedule", schedule, ["scaled", "linear"])
            self.step_parameters = self._solve_scaled_schedule()
        self.tabulate_products()

    def expand_steps(self, parameters: Tensor) -> Tensor:
        offsets = torch.cat([parameters[..., 1:].flip(-1), parameters], -1)
        matrices = offsets.unfold(-1, self.symbols, 1).flip(-2)
        matrices.diagonal(dim1=-2, dim2=-1).add_(1 - matrices.sum(-1))
        return matrices

    def get_transpose(self, s: int, t: int, dtype: torch.dtype) -> Tensor:
        if t == s + 1:  # One step is symmetric.
            return self.compute_step(t).to(dtype)
        return super().get_transpose(s, t, dtype)

    def _compute_move_probabilities(self, betas: Tensor) -> Tensor:
        """Return the probability of a move by each distance in one direction, shape (T, K)."""
        distance = torch.arange(self.symbols, dtype=torch.float64)
        weights = (-4 * distance**2 / ((self.symbols - 1) ** 2 * betas[:, None])).exp()
        return torch.threshold(weights / (2 * weights.sum(1, keepdim=True) - 1), MIN_PROBABILITY, 0)

    def _solve_scaled_schedule(self) -> Tensor:
        """Bisect for the β that adds the right variance at each step."""
        time = torch.linspace(0, 1, self.steps + 1, dtype=torch.float64)
        targets = (time + time**4 * self.symbols**2 / 2).diff()
        squares = torch.arange(self.symbols, dtype=torch.float64) ** 2
        log_betas = torch.full_like(targets, -8)
        for halving in range(BISECTION_COUNT):
            variance = 2 * self._compute_move_probabilities(log_betas.exp()) @ squares
            log_betas += (targets - variance).sign() * 8 / 2**halving
        moves = self._compute_move_probabilities(log_betas.exp())
        moves[-1] = 1 / self.symbols
        return moves


class _DeviceTables(BatchedKernel):
    """The tables of a `Tabulated` kernel that stores every product, on a device."""

    def __init__(self, kernel: Tabulated, device: Device) -> None:
        super().__init__(kernel.symbols, kernel.steps, kernel.states)
        self.expand_steps = kernel.expand_steps
        self.step_parameters = kernel.step_parameters.to(device)
        self.products = kernel._stored.to(device)

    def compute_matrices(self, s: Tensor, t: Tensor) -> Tensor:
        steps = self.expand_steps(self.step_parameters[(t - 1).clamp(min=0)])
        return self.products[t].where((s == 0)[:, None, None], steps)


class _FusedDivergence(torch.autograd.Function):
    """`Kernel.compute_divergence` for training: by example and in place, so it stays in cache.

    The KL's gradient in the logits is p̃ less each symbol's responsibility for the posterior,
    p̃_i Σ_j q(x_s = j | x_t, x_0 = i) q(x_s = j | x_t, x_0) / p(x_s = j | x_t).
    """

    @staticmethod
    def forward(
        ctx: AutogradContext,
        logits: Tensor,
        x0: Tensor,
        xt: Tensor,
        s: Tensor,
        t: Tensor,
        kernel: Tabulated,
    ) -> tuple[Tensor, Tensor]:
        symbols = kernel.symbols
        tiny = torch.finfo(logits.dtype).tiny
        probabilities = logits.new_empty(logits.shape)
        responsibilities = logits.new_empty(logits.shape)
        kl = logits.new_empty(x0.shape)
        nll = logits.new_empty(x0.shape)

        def gather_columns(states: Tensor, start: int, end: int) -> Tensor:
            transpose = kernel.get_transpose(start, end, logits.dtype).to(logits.device)
            return transpose.index_select(0, states)

        for row, (start, end) in enumerate(zip(s.tolist(), t.tolist(), strict=True)):
            product = kernel.get_matrix(0, start)[:symbols].to(logits)
            likelihood = gather_columns(xt[row], 0, end)[:, :symbols]
            scores = logits[row]
            if likelihood.min() == 0:
                scores = (likelihood.sign() - 1).div_(likelihood).add_(scores)  # Adds 0 or -∞.
                likelihood.clamp_(min=MIN_PROBABILITY)  # Only zeros change, and p̃ is 0 there.
            log_probabilities = scores.log_softmax(-1)
            nll[row] = -gather_last(log_probabilities, x0[row])
            weights = torch.exp(log_probabilities, out=probabilities[row]) / likelihood
            if nll[row].max() > MAX_FUSED_NLL:
                with torch.enable_grad():
                    row_logits = logits[row, None].detach().requires_grad_()
                    inputs = (tensor[row, None] for tensor in (x0, xt, s, t))
                    row_kl, _ = Kernel.compute_divergence(kernel, row_logits, *inputs)
                    gradient = torch.autograd.grad(row_kl.sum(), row_logits)[0]
                kl[row] = row_kl[0]
                responsibilities[row] = probabilities[row] - gradient[0]
                continue
            target = product.index_select(0, x0[row])
            target.div_(gather_last(likelihood, x0[row])[:, None])
            posterior = gather_columns(xt[row], start, end).mul_(target)
            # The model is at least p̃(x_0) times `target`, so it underflows only where both vanish.
            model = (weights @ product).clamp_(min=tiny)
            torch.mm(posterior / model, product.T, out=responsibilities[row]).mul_(weights)
            kl[row] = target.div_(model).clamp_(min=tiny).log_().mul_(posterior).sum(-1)
        ctx.save_for_backward(probabilities, responsibilities, x0)
        return kl, nll

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: AutogradContext, *grads: Tensor) -> tuple[Tensor | None, ...]:
        probabilities, responsibilities, x0 = ctx.saved_tensors
        grad_kl, grad_nll = (grad[..., None] for grad in grads)
        grad = (probabilities * (grad_kl + grad_nll)).addcmul_(responsibilities, grad_kl, value=-1)
        return grad.scatter_add_(-1, x0[..., None], -grad_nll), None, None, None, None, None
