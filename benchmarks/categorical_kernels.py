"""Time corrupt + loss + backward for each kernel, and measure the memory that kernels take.

The network is left out: it returns a fixed tensor of logits. The baseline is the usual D3PM, with
float32 tables of Q_t and Q̄_t, written to be quick: it gathers rows instead of multiplying one-hot
vectors, and draws by inverse CDF instead of with Gumbel noise. Both compute the hybrid loss.

    python benchmarks/categorical_kernels.py [--only speed|memory] [--symbols 256 512]
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from backdrift.categorical import (
    Absorbing,
    CategoricalDiffusion,
    Embedding,
    Kernel,
    Ordinal,
    Uniform,
)

STEPS = 1000
BATCH = 16
LENGTH = 256
HYBRID = 0.001
KERNELS: dict[str, Callable[[int], Kernel]] = {
    "uniform": Uniform,
    "absorbing": Absorbing,
    "ordinal": lambda symbols: Ordinal(symbols, schedule="linear"),
    "embedding": lambda symbols: Embedding(torch.randn(symbols, 64)),
}


class DenseTables:
    """The hybrid loss from T×K×K tables, as in the reference code of Austin et al. (2021)."""

    def __init__(self, kernel: Kernel) -> None:
        self.symbols = kernel.symbols
        states = torch.arange(kernel.states)[None]
        self.columns, self.products = torch.empty(2, STEPS + 1, kernel.states, kernel.states)
        for t in torch.arange(STEPS + 1)[:, None]:
            self.columns[int(t)] = kernel.column(states, (t - 1).clamp(min=0), t)[0]
            self.products[int(t)] = kernel.row(states, 0 * t, t)[0]

    def loss(self, logits: Tensor, x0: Tensor) -> Tensor:
        t = torch.randint(1, STEPS + 1, (len(x0), 1))
        cumulative = self.products[t, x0].cumsum(-1)
        uniform = torch.rand(*x0.shape, 1) * cumulative[..., -1:]
        xt = torch.searchsorted(cumulative, uniform)[..., 0]
        log_column = (self.columns[t, xt] + 1e-6).log()
        log_posterior = (log_column + (self.products[t - 1, x0] + 1e-6).log()).log_softmax(-1)
        propagated = logits.softmax(-1) @ self.products[t[:, 0] - 1, : self.symbols]
        model = (log_column + (propagated + 1e-6).log()).log_softmax(-1)
        kl = (log_posterior.exp() * (log_posterior - model)).sum(-1).mean()
        return kl + HYBRID * cross_entropy(logits.flatten(0, 1), x0.flatten())


def measure_milliseconds(
    losses: list[Callable[[], Tensor]], logits: Tensor, rounds: int
) -> list[float]:
    """Return median times. The losses alternate, so that they share any drift in the machine."""
    times: list[list[float]] = [[] for _ in losses]
    for _ in range(rounds):
        for loss, record in zip(losses, times, strict=True):
            for _ in range(3):
                start = time.perf_counter()
                torch.autograd.grad(loss(), logits)
                record.append(1000 * (time.perf_counter() - start))
    return [statistics.median(record) for record in times]


def measure_speed(name: str, symbols: int, rounds: int) -> str:
    kernel = KERNELS[name](symbols)
    process = CategoricalDiffusion(kernel, hybrid=HYBRID)
    dense = DenseTables(kernel)
    x0 = torch.randint(symbols, (BATCH, LENGTH))
    logits = torch.randn(BATCH, LENGTH, symbols, requires_grad=True)
    ours, tables, baseline = measure_milliseconds(
        [
            lambda: process.loss(lambda *_: logits, x0),
            lambda: dense.loss(logits, x0),
            lambda: cross_entropy(logits.flatten(0, 1), x0.flatten()),
        ],
        logits,
        rounds,
    )
    return (
        f"| {name} | {symbols} | {ours:.1f} | {tables:.1f} | {baseline:.1f} "
        f"| {tables / ours:.1f}x | {ours / baseline:.1f}x |"
    )


def get_peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e6 if sys.platform == "darwin" else 1e3)


def measure_memory(name: str, symbols: int) -> str:
    """Measure how far the process's peak memory rises, so run this in a fresh one."""
    torch.manual_seed(0)
    before = get_peak_megabytes()
    start = time.perf_counter()
    process = CategoricalDiffusion(KERNELS[name](symbols))
    built = get_peak_megabytes() - before
    seconds = time.perf_counter() - start
    logits = torch.randn(8, 64, symbols, requires_grad=True)
    start = time.perf_counter()
    process.loss(lambda *_: logits, torch.randint(symbols, (8, 64))).backward()
    return (
        f"| {name} | {symbols} | {seconds:.2f} | {built:.0f} "
        f"| {time.perf_counter() - start:.2f} | {get_peak_megabytes() - before:.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=["speed", "memory"])
    parser.add_argument("--symbols", type=int, nargs="+", default=[256, 512])
    parser.add_argument("--kernels", nargs="+", default=["uniform", "absorbing", "ordinal"])
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    if arguments.only != "speed":
        print(f"T = {STEPS}; the step is one loss and backward on 8×64 tokens, logits included.\n")
        print("| Kernel | K | Build, s | Peak in build, MB | Step, s | Peak with step, MB |")
        print("|---|---|---|---|---|---|")
        sizes = {"uniform": 50_000, "absorbing": 50_000, "ordinal": 256, "embedding": 8192}
        with ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
        ) as executor:
            print(*executor.map(measure_memory, sizes, sizes.values()), "", sep="\n", flush=True)
    if arguments.only != "memory":
        # Freeing a large block makes glibc keep its heap, as it does beside a real network.
        # Otherwise page faults dominate the times, and the baseline's most of all.
        torch.empty(31 * 2**20, dtype=torch.uint8)
        print(f"T = {STEPS}, {BATCH}×{LENGTH} tokens, {torch.get_num_threads()} threads.\n")
        print("| Kernel | K | Ours, ms | Dense, ms | Cross-entropy, ms | Dense/ours | Ours/CE |")
        print("|---|---|---|---|---|---|---|")
        for name in arguments.kernels:
            for symbols in arguments.symbols:
                print(measure_speed(name, symbols, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
