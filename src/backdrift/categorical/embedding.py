"""A random walk between symbols with nearby embeddings (Austin et al. 2021, appendix A.2.4)."""

import math
import warnings
from itertools import count

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from backdrift.categorical.kernel import BatchedKernel, Kernel, map_time_groups
from backdrift.categorical.schedules import (
    Numbers,
    normalize_frequencies,
    solve_information_schedule,
)
from backdrift.categorical.tensors import (
    AutogradContext,
    compute_relative_entropy,
    copy_to,
    split_rows,
)
from backdrift.runtime.errors import require
from backdrift.runtime.randomness import Device

MAX_SYMBOLS = 2**16
MAX_DENSE_SYMBOLS = 128
"""Up to this many symbols, Q_{s→t} is formed and cached."""
MAX_SPARSE_MOVES = 4096
"""The longest walk that a schedule may ask of the sparse series."""
MAX_DENSE_DURATION = 1e6
MIN_SPECTRAL_PROBABILITY = 1e-10
"""An eigendecomposition has rounding errors near 1e-16, so entries must exceed this."""
SIMILARITY_CHUNK_ROWS = 512
INFORMATION_QUANTILE_COUNT = 32


class GraphWalk(Kernel):
    """Q_{s→t} = expm((τ_t - τ_s) R), for a walk on a graph that may also jump anywhere.

    R = A - diag(A 1) + leak · (11ᵀ/K - I), where A = (G + Gᵀ) / 2κ and G links each symbol to its
    κ neighbors. τ_T is infinite: the last step redraws every symbol from the uniform prior.

    Args:
        graph: Each symbol's neighbors, int64 of shape (K, κ).
        durations: τ_0 = 0 to τ_{T-1}, increasing.
        leak: The rate of jumps to a random symbol. It connects the graph's components and keeps
            walks short. The paper has none.
    """

    def __init__(self, graph: Tensor, durations: Numbers, leak: float) -> None:
        durations = torch.as_tensor(durations, dtype=torch.float64)
        super().__init__(len(graph), len(durations))
        require(
            graph.ndim == 2 and graph.numel() and graph.min() >= 0 and graph.max() < len(graph),
            "`graph` must list, for each symbol, the indices of its neighbors.",
        )
        require(
            durations[0] == 0 and (durations.diff() > 0).all(), "`durations` must increase from 0."
        )
        require(leak >= 0, f"`leak={leak}` must not be negative.")
        self.graph = graph.cpu()
        self.durations = durations
        self.leak = leak
        self.prior = normalize_frequencies(None, self.symbols)
        self.rate, self.move = _uniformize_graph(self.graph)
        self._dense_matrices: dict[float, Tensor] = {}
        # Above MAX_DENSE_SYMBOLS, the number of sparse products depends on the times.
        self.supports_device_times = self.symbols <= MAX_DENSE_SYMBOLS and bool(
            (leak * durations.diff() / self.symbols >= MIN_SPECTRAL_PROBABILITY).all()
        )

    def to(self, device: Device) -> Kernel:
        return _SpectralWalk(self, device)

    def propagate(self, rows: Tensor, s: Tensor, t: Tensor) -> Tensor:
        def walk_rows(rows: Tensor, s: int, t: int) -> Tensor:
            if s == t:
                return rows
            end = float(self.durations[t]) if t < self.steps else math.inf
            duration = end - float(self.durations[s])
            walked: Tensor = _SymmetricWalk.apply(rows.flatten(0, 1), duration, self)
            return walked.reshape(rows.shape)

        return map_time_groups(walk_rows, rows, s, t)

    def column(self, xt: Tensor, s: Tensor, t: Tensor) -> Tensor:
        return self.row(xt, s, t)  # R is symmetric.

    def apply_walk(self, rows: Tensor, duration: float) -> Tensor:
        """Return rows · expm(duration · R), for rows of shape (count, K)."""
        stationary = rows.mean(-1, keepdim=True)
        if duration == math.inf:
            return stationary.expand_as(rows).clone()
        if self.symbols <= MAX_DENSE_SYMBOLS:
            walked = rows @ copy_to(self._get_dense_matrix(duration), rows.device).to(rows)
        else:
            chunks = split_rows(rows, self.symbols)
            walked = torch.cat(
                [self._sum_poisson_series(rows[chunk], duration) for chunk in chunks]
            )
        # The leak commutes with the walk, so it applies afterwards.
        leak_probability = -math.expm1(-self.leak * duration)
        return walked * (1 - leak_probability) + stationary * leak_probability

    def _sum_poisson_series(self, rows: Tensor, duration: float) -> Tensor:
        """Sum Poisson(n; τρ) · rows · Pⁿ. With no subtraction, small entries stay accurate."""
        mean = duration * self.rate
        move = self.move.to(rows)
        if mean == 0:
            return rows
        power = rows.T.contiguous()
        total = power * math.exp(-mean)
        tolerance = torch.finfo(rows.dtype).eps ** 1.25
        for n in count(1):
            weight = math.exp(n * math.log(mean) - mean - math.lgamma(n + 1))
            if n > mean and weight < tolerance:
                break
            power = move @ power
            total.add_(power, alpha=weight)
        return total.T

    def _get_dense_matrix(self, duration: float) -> Tensor:
        """Halve the duration until the series is short, then square back."""
        if duration not in self._dense_matrices:
            if len(self._dense_matrices) > 2 * self.steps:
                self._dense_matrices.clear()
            halvings = math.ceil(math.log2(max(1, duration * self.rate)))
            short = self._sum_poisson_series(
                torch.eye(self.symbols).double(), duration / 2**halvings
            )
            self._dense_matrices[duration] = short.matrix_power(2**halvings)
        return self._dense_matrices[duration]


class Embedding(GraphWalk):
    """The walk between nearest neighbors by cosine, removing information at an even rate.

    `GraphWalk(kernel.graph, kernel.durations, kernel.leak)` rebuilds it without the search.

    Args:
        embeddings: One vector for each symbol, shape (K, width).
        neighbours: κ; at most K - 1 are used.
        frequencies: How common each symbol is, for the schedule.
    """

    def __init__(
        self,
        embeddings: Tensor,
        steps: int = 1000,
        neighbours: int = 10,
        leak: float = 0.1,
        frequencies: Numbers | None = None,
    ) -> None:
        require(steps >= 1, f"`steps={steps}`: a kernel needs at least one step.")
        graph = _find_neighbors(torch.as_tensor(embeddings).detach(), neighbours)
        distribution = normalize_frequencies(frequencies, len(graph))
        durations = _solve_durations(GraphWalk(graph, [0], leak), distribution, steps)
        super().__init__(graph, durations, leak)


def cooccurrence_embeddings(tokens: Tensor, symbols: int, width: int = 64) -> Tensor:
    """Embed symbols so that those with the same left and right neighbors lie close.

    This is positive pointwise mutual information (Levy and Goldberg 2014), projected at random.

    Args:
        tokens: Examples of shape (count, length). Negative entries are padding.

    Returns:
        Shape (symbols, 2 · width), or (symbols, 2 · symbols) with no projection if that is smaller.
    """
    require(tokens.ndim == 2, f"Tokens must have shape (count, length), not {tuple(tokens.shape)}.")
    left = tokens[:, :-1].long().cpu()
    right = tokens[:, 1:].long().cpu()
    is_valid = (left >= 0) & (right >= 0)
    require(is_valid.any(), "Co-occurrence needs an example with at least two tokens.")
    require(tokens.max() < symbols, f"Tokens must be below {symbols}.")
    pairs, counts = torch.unique((left * symbols + right)[is_valid], return_counts=True)
    left = pairs // symbols
    right = pairs % symbols
    joint = counts / counts.sum()
    independent = left.bincount(joint, symbols)[left] * right.bincount(joint, symbols)[right]
    ppmi = (joint / independent).log().clamp(min=0)
    generator = torch.Generator().manual_seed(0)
    basis = (
        torch.eye(symbols) if symbols <= width else torch.randn(symbols, width, generator=generator)
    )
    embeddings = torch.zeros(2, *basis.shape)
    for chunk in split_rows(pairs, width):
        embeddings[0].index_add_(0, left[chunk], ppmi[chunk, None] * basis[right[chunk]])
        embeddings[1].index_add_(0, right[chunk], ppmi[chunk, None] * basis[left[chunk]])
    embeddings = torch.cat(list(embeddings), 1)
    # Unseen symbols would all tie, and so all choose the same neighbors.
    is_unseen = ~embeddings.any(1, keepdim=True)
    return torch.randn(embeddings.shape, generator=generator).where(is_unseen, embeddings)


class _SpectralWalk(BatchedKernel):
    """A `GraphWalk` on a device. R = V diag(λ) Vᵀ, so Q_{s→t} = V diag(exp((τ_t - τ_s) λ)) Vᵀ."""

    def __init__(self, kernel: GraphWalk, device: Device) -> None:
        super().__init__(kernel.symbols, kernel.steps)
        identity = torch.eye(self.symbols, dtype=torch.float64)
        walk_rates = kernel.rate * (kernel.move.to_dense() - identity)
        rates = walk_rates + kernel.leak * (1 / self.symbols - identity)
        eigenvalues, eigenvectors = torch.linalg.eigh(rates)
        self.eigenvalues: Tensor = eigenvalues.to(device)
        self.eigenvectors: Tensor = eigenvectors.to(device)
        self.identity = identity.to(device)
        self.durations = kernel.durations.to(device)

    def compute_matrices(self, s: Tensor, t: Tensor) -> Tensor:
        durations = self.durations[t.clamp(max=self.steps - 1)] - self.durations[s]
        decays = (durations[:, None, None] * self.eigenvalues).exp()
        matrices = (self.eigenvectors * decays) @ self.eigenvectors.T
        matrices = matrices.masked_fill((t == self.steps)[:, None, None], 1 / self.symbols)
        return matrices.where((s < t)[:, None, None], self.identity)


class _SymmetricWalk(torch.autograd.Function):
    """Q is symmetric, so the gradient takes the same walk and nothing needs to be saved."""

    @staticmethod
    def forward(ctx: AutogradContext, rows: Tensor, duration: float, kernel: GraphWalk) -> Tensor:
        ctx.duration = duration
        ctx.kernel = kernel
        return kernel.apply_walk(rows, duration)

    @staticmethod
    def backward(ctx: AutogradContext, *grads: Tensor) -> tuple[Tensor, None, None]:
        return ctx.kernel.apply_walk(grads[0], ctx.duration), None, None


def _find_neighbors(embeddings: Tensor, neighbor_count: int) -> Tensor:
    """Return the indices of each symbol's nearest neighbors by cosine, shape (K, κ)."""
    symbols = len(embeddings)
    require(
        embeddings.ndim == 2 and symbols >= 2 and embeddings.isfinite().all(),
        "Embeddings must be finite, of shape (symbols, width), with two symbols or more.",
    )
    require(
        symbols <= MAX_SYMBOLS,
        f"The embedding kernel takes up to {MAX_SYMBOLS} symbols, not {symbols}. "
        "The uniform and absorbing kernels take any number.",
    )
    require(neighbor_count >= 1, f"`neighbours={neighbor_count}` must be at least 1.")
    unit = normalize(embeddings.float())
    graph = []
    for start in range(0, symbols, SIMILARITY_CHUNK_ROWS):
        similarity = unit[start : start + SIMILARITY_CHUNK_ROWS] @ unit.T
        similarity.diagonal(start).fill_(-math.inf)
        graph.append(similarity.topk(min(neighbor_count, symbols - 1)).indices)
    return torch.cat(graph)


def _uniformize_graph(graph: Tensor) -> tuple[float, Tensor]:
    """Return the highest rate ρ of leaving a symbol, and the sparse matrix P = I + R/ρ."""
    symbols, neighbor_count = graph.shape
    vertices = torch.arange(symbols)
    ends = graph.flatten()
    starts = vertices.repeat_interleave(neighbor_count)
    degree = (neighbor_count + ends.bincount(minlength=symbols)).double()
    max_degree = degree.max()
    index = torch.stack([torch.cat([starts, ends, vertices]), torch.cat([ends, starts, vertices])])
    values = torch.cat([degree.new_ones(2 * len(ends)), max_degree - degree]) / max_degree
    move = torch.sparse_coo_tensor(index, values, (symbols, symbols), check_invariants=True)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # "CSR is in beta"
        return float(max_degree) / (2 * neighbor_count), move.coalesce().to_sparse_csr()


def _solve_durations(kernel: GraphWalk, frequencies: Tensor, steps: int) -> Tensor:
    """Follow I(x_t; x_0) = E KL(q(x_t | x_0) ‖ q(x_t)) along a growing τ, then invert it."""
    starts = torch.arange(kernel.symbols)
    weights = frequencies
    if kernel.symbols > MAX_DENSE_SYMBOLS:  # Average over quantiles of the data instead.
        weights = normalize_frequencies(None, INFORMATION_QUANTILE_COUNT)
        starts = torch.searchsorted(frequencies.cumsum(0), weights.cumsum(0) - weights / 2)
    starts = starts[weights > 0]
    weights = weights[weights > 0]
    rows = torch.cat([one_hot(starts, kernel.symbols), frequencies[None]])
    is_dense = kernel.symbols <= MAX_DENSE_SYMBOLS
    max_duration = MAX_DENSE_DURATION if is_dense else MAX_SPARSE_MOVES / kernel.rate
    durations = [0.0]
    information = []
    while True:
        information.append(weights @ compute_relative_entropy(rows[:-1], rows[-1]).sum(1))
        if information[-1] <= information[0] / (4 * steps):
            break
        require(
            durations[-1] < max_duration,
            f"With `leak={kernel.leak}`, the neighbor graph mixes too slowly or is disconnected. "
            "Raise `leak` or `neighbours`.",
        )
        stride = 0.25 * durations[-1] + 1e-4
        rows = kernel.apply_walk(rows, stride)
        durations.append(durations[-1] + stride)
    grid = torch.tensor(durations, dtype=torch.float64)
    return solve_information_schedule(grid, torch.stack(information), steps)[:-1]
