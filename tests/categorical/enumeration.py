"""Dense maths over every sequence, written from the definitions and sharing no library code."""

import itertools
import math
from dataclasses import dataclass
from functools import reduce

import torch

from backdrift import categorical

K = 3
N = 2
T = 3
BETAS = [0.2, 0.5, 0.7]


def create_identity(size):
    return torch.eye(size, dtype=torch.float64)


def create_vector(*values):
    return torch.tensor(values, dtype=torch.float64)


def create_random_tensor(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def list_sequences(states, length=N):
    return torch.tensor(list(itertools.product(range(states), repeat=length)))


def get_sequence_index(x, states):
    """Return each sequence's index in `list_sequences`."""
    return x @ states ** torch.arange(x.shape[1] - 1, -1, -1)


def compute_kl(q, p):
    return torch.where(q > 0, q * (q / p).log(), 0).sum(-1)


def assert_frequencies(samples, probabilities, states):
    """Check each sequence's count against its binomial distribution."""
    counts = get_sequence_index(samples, states).bincount(minlength=len(probabilities))
    expected = len(samples) * probabilities
    assert (counts[probabilities == 0] == 0).all()
    assert ((counts - expected).abs() <= 4.5 * expected.sqrt() + 1).all(), (counts, expected)


@dataclass
class DenseChain:
    """Q_1..Q_T of each position, shape (T, N, states, states), and the prior."""

    matrices: torch.Tensor
    prior: torch.Tensor

    def __post_init__(self):
        if self.matrices.ndim == 3:
            self.matrices = self.matrices[:, None].expand(-1, N, -1, -1)
        self.steps = len(self.matrices)
        self.states = len(self.prior)
        self.all = list_sequences(self.states)
        self.data = get_sequence_index(list_sequences(K), self.states)

    def multiply_steps(self, s, t, n):
        return reduce(torch.matmul, self.matrices[s:t, n], create_identity(self.states))

    def compute_forward(self, s, t):
        return reduce(torch.kron, [self.multiply_steps(s, t, n).contiguous() for n in range(N)])

    def compute_position_reverse(self, logits, k, s, t, n, reverse):
        joint = (
            self.multiply_steps(0, s, n)[:K] * self.multiply_steps(s, t, n)[:, k]
        )  # q(x_s, x_t = k | x_0)
        likelihood = joint.sum(1)
        clean = logits.softmax(0)
        if reverse == "mixture":
            clean = torch.where(likelihood > 0, clean / likelihood.where(likelihood > 0, 1), 0)
        total = clean @ joint
        return total / total.sum() if likelihood.any() else 0 * total

    def compute_reverse(self, network, s, t, reverse):
        """Return p(x_s | x_t) over whole sequences, with a row for each x_t."""
        logits = network(self.all, torch.full((len(self.all),), t / self.steps), None)
        return torch.stack(
            [
                reduce(
                    torch.kron,
                    [
                        self.compute_position_reverse(row[n], x[n], s, t, n, reverse)
                        for n in range(N)
                    ],
                )
                for x, row in zip(self.all, logits, strict=True)
            ]
        )

    def compute_model_distribution(self, network, reverse, times):
        probabilities = reduce(torch.kron, [self.prior] * N)
        for t, s in itertools.pairwise(times):
            probabilities = probabilities @ self.compute_reverse(network, s, t, reverse)
        return probabilities

    def compute_bound(self, network, reverse):
        """Return E[log q(x_{1:T} | x_0) - log p(x_{0:T})] for each data sequence."""
        prior = reduce(torch.kron, [self.prior] * N)
        reached = self.compute_forward(0, self.steps)[self.data]
        total = -torch.xlogy(reached, prior).sum(1)
        for t in range(1, self.steps + 1):
            step = self.compute_forward(t - 1, t)
            back = self.compute_reverse(network, t - 1, t, reverse).T
            pairs = self.compute_forward(0, t - 1)[self.data, :, None] * step
            total += (torch.xlogy(pairs, step) - torch.xlogy(pairs, back)).sum((1, 2))
        return total


class LookupNetwork:
    """A network with arbitrary logits for every noisy sequence, which drift with time."""

    def __init__(self, states, length=N, timeless=False, seed=0):
        self.states = states
        self.timeless = timeless
        self.logits, self.drift = create_random_tensor(2, states**length, length, K, seed=seed)
        self.row_count = 0

    def __call__(self, x, time, condition):
        self.row_count += len(x)
        index = get_sequence_index(x.clamp(min=0), self.states)
        drift = 0 if self.timeless else (6 * time.double()).round()[:, None, None] / 3
        return self.logits[index] + drift * self.drift[index]


class BayesDenoiser:
    """The ideal denoiser of indices weighted sequences. With labels, sequence i has labels[i]."""

    def __init__(self, kernel, data, weights, labels=None):
        self.kernel = kernel
        self.data = torch.tensor(data)
        self.weights = create_vector(*weights)
        self.labels = labels and torch.tensor(labels)

    def compute_joint(self, one_hot, time):
        """Return q(x_0, x_t) for each data sequence, from one-one_hot x_t."""
        alpha = self.kernel.alphas[(time * self.kernel.steps).round().long()][:, None, None]
        noise = (one_hot.double() @ self.kernel.prior)[:, None]
        same = one_hot.double()[:, torch.arange(self.data.shape[1]), self.data]
        if self.kernel.has_dedicated_mask:  # The time does not matter, and ᾱ = 0 would give 0/0.
            alpha = 0.5
        return self.weights * (alpha * same + (1 - alpha) * noise).prod(-1)

    def __call__(self, x, time, condition):
        joint = self.compute_joint(torch.nn.functional.one_hot(x, self.kernel.states), time)
        if condition is not None:
            joint = joint * ((condition[:, None] == self.labels) | (condition[:, None] < 0))
        joint = joint.where(joint.any(1, keepdim=True), 1)
        one_hot = torch.nn.functional.one_hot(self.data, self.kernel.symbols).double()
        return torch.einsum("bd,dnk->bnk", joint, one_hot).log()


def create_redraw_chain(betas, prior):
    steps = [(1 - beta) * create_identity(len(prior)) + beta * prior for beta in betas]
    return DenseChain(torch.stack(steps), prior)


def create_ordinal_chain(betas, size=K):
    steps = torch.zeros(len(betas), size, size, dtype=torch.float64)
    for step, beta in zip(steps, betas, strict=True):
        h = {n: math.exp(-4 * n**2 / ((size - 1) ** 2 * beta)) for n in range(1 - size, size)}
        for i, j in itertools.permutations(range(size), 2):
            step[i, j] = h[i - j] / sum(h.values())
        step += torch.diag(1 - step.sum(1))
    return DenseChain(steps, torch.full((size,), 1 / size, dtype=torch.float64))


def compute_rates(graph, leak):
    size = len(graph)
    links = torch.nn.functional.one_hot(graph, size).sum(1).double()
    near = (links + links.T) / (2 * graph.shape[1])
    return near - torch.diag(near.sum(1)) + leak * (1 / size - create_identity(size))


def create_embedding_case(leak):
    kernel = categorical.Embedding(
        torch.tensor([[1.0, 0], [1, 1], [-1, 1]]), T, neighbours=1, leak=leak
    )
    rate = compute_rates(torch.tensor([[1], [0], [1]]), leak)
    steps = [torch.linalg.matrix_exp(tau * rate) for tau in kernel.durations.diff()]
    return kernel, DenseChain(torch.stack([*steps, UNIFORM.expand(K, K)]), UNIFORM)


def create_autoregressive_case():
    steps = [
        [MASK.expand(4, 4) if n == N - t else create_identity(4) for n in range(N)] for t in (1, 2)
    ]
    return categorical.Autoregressive(K, N), DenseChain(
        torch.stack([torch.stack(row) for row in steps]), MASK
    )


def create_matrices_case(states, sparse):
    steps = create_random_tensor(T, states, states).exp()
    if sparse:
        steps[0] *= create_identity(states).roll(1, 0) + create_identity(states).roll(2, 0)
    steps /= steps.sum(-1, keepdim=True)
    prior = create_random_tensor(states).softmax(0)
    return categorical.Matrices(steps, K, prior), DenseChain(steps, prior)


class Rotation(categorical.Kernel):
    """A kernel from outside the library: each step moves a symbol up by one, or leaves it."""

    prior = create_vector(1, 1, 1) / 3

    def propagate(self, rows, s, t):
        for step in range(self.steps):
            moved = 0.6 * rows + 0.4 * rows.roll(1, -1)
            rows = moved.where(((s <= step) & (step < t)).to(rows.device)[:, None, None], rows)
        return rows

    def column(self, xt, s, t):
        # The transpose moves down, which is a move up with the symbols in reverse order.
        return self.row(self.states - 1 - xt, s, t).flip(-1)


UNIFORM = create_vector(1, 1, 1) / 3
MASK = create_vector(0, 0, 0, 1)
CASES = {
    "uniform": (categorical.Uniform(K, T, BETAS), create_redraw_chain(BETAS, UNIFORM)),
    "uniform-linear": (categorical.Uniform(K, T), create_redraw_chain([1 / 3, 1 / 2, 1], UNIFORM)),
    "mask": (categorical.Absorbing(K, T), create_redraw_chain([1 / 3, 1 / 2, 1], MASK)),
    "gray": (
        categorical.Absorbing(K, T, state=1),
        create_redraw_chain([1 / 3, 1 / 2, 1], create_vector(0, 1, 0)),
    ),
    "blend": (
        categorical.Blend(K, T, BETAS, uniform_share=0.3),
        create_redraw_chain(BETAS, create_vector(0.1, 0.1, 0.1, 0.7)),
    ),
    "bert": (categorical.Bert(K), create_redraw_chain([0.15], create_vector(1, 1, 1, 6) / 9)),
    "autoregressive": create_autoregressive_case(),
    "ordinal": (categorical.Ordinal(K, T, [0.5, 1, 3]), create_ordinal_chain([0.5, 1, 3])),
    "embedding": create_embedding_case(leak=0.1),
    "embedding-paper": create_embedding_case(leak=0),
    "matrices": create_matrices_case(K, sparse=False),
    "matrices-sparse": create_matrices_case(K + 1, sparse=True),
    "outside": (
        Rotation(K, T),
        DenseChain(
            (0.6 * create_identity(K) + 0.4 * create_identity(K).roll(1, 1)).expand(T, K, K),
            UNIFORM,
        ),
    ),
}
