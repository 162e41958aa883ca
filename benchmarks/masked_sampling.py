"""Time masked sampling from DistilBERT against two cached ancestral samplers.

All three follow the same reverse chain with float64 draws. "MDLM" is the method of Sahoo et al.
(2024): it reuses the network's output while no token in the batch has changed, and draws every
position from the full reverse step. "Lean" has the same cache but draws only the tokens that it
reveals, so what it loses is due to the network alone.

A large batch takes many minutes, so a run stops after `--seconds`. Its time in the network is then
scaled by the rows of input in a whole run, which are counted with a stub, and the rest by the
steps. Such times are marked with a tilde. The samplers alternate, and each cell is a median of 3.

    python benchmarks/masked_sampling.py [--batches 1 16] [--steps 128 1000] [--seconds 5]
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

import backdrift
from backdrift.categorical import Absorbing, CategoricalDiffusion

MODEL = "distilbert/distilbert-base-uncased"
LENGTH = 128


class DistilBert(nn.Module):
    """The checkpoint as Backdrift loads it. `rows` and `seconds` count its work."""

    timeless = True

    def __init__(self) -> None:
        super().__init__()
        self.network = backdrift.load(MODEL, device="cpu").network
        self.symbols = self.network.symbols
        self.rows = 0
        self.seconds = 0.0

    def forward(self, x: Tensor, time: Tensor, condition: None) -> Tensor:
        """Run the plain transformers model, as the baselines do."""
        roles = self.network.roles
        ids = pad(x.masked_fill(x == self.symbols, roles["mask"]), (1, 1), value=roles["sep"])
        ids[:, 0] = roles["cls"]
        return self._call_and_count(self.network.model, ids).logits[:, 1:-1].add_(self.network.ban)

    def logits_at(self, x: Tensor, time: Tensor, condition: None, where: Tensor) -> Tensor:
        return self._call_and_count(self.network.logits_at, x, time, condition, where)

    def _call_and_count[Output](
        self, call: Callable[..., Output], x: Tensor, *others: object
    ) -> Output:
        start = perf_counter()
        output = call(x, *others)
        self.rows += len(x)
        self.seconds += perf_counter() - start
        return output


class Stub:
    """Counts the rows that a whole run needs. They do not depend on the network's output."""

    symbols = 2
    rows = 0

    def __call__(self, x: Tensor, time: Tensor, condition: None) -> Tensor:
        self.rows += len(x)
        return torch.zeros(*x.shape, self.symbols)


Network = DistilBert | Stub


def sample_backdrift(network: Network, batch: int, steps: int) -> Iterator[Tensor]:
    process = CategoricalDiffusion(Absorbing(network.symbols, steps))
    return process.trajectory(network, (batch, LENGTH), sampler="ancestral", steps=steps, seed=0)


@torch.no_grad()
def sample_mdlm(network: Network, batch: int, steps: int) -> Iterator[Tensor]:
    x = torch.full((batch, LENGTH), network.symbols)
    clean = None
    for t in range(steps, 0, -1):
        if clean is None:
            clean = network(x, torch.full((batch,), t / steps), None).double().softmax(-1)
        weights = pad(clean, (0, 1), value=t - 1)  # A mask is revealed with probability 1/t.
        drawn = weights.div_(torch.rand_like(weights).log_().neg_()).argmax(-1)
        x_previous = drawn.where(x == network.symbols, x)
        clean = clean if x_previous.equal(x) else None
        x = x_previous
        yield x


@torch.no_grad()
def sample_lean(network: Network, batch: int, steps: int) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(0)
    x = torch.full((batch, LENGTH), network.symbols)
    for t in range(steps, 0, -1):
        revealed = (x == network.symbols) & (torch.rand(x.shape, generator=generator) < 1 / t)
        if revealed.any():
            logits = network(x, torch.full((batch,), t / steps), None)
            cumulative = logits[revealed].double().softmax(-1).cumsum(-1)
            uniform = torch.rand(len(cumulative), 1, dtype=torch.float64) * cumulative[:, -1:]
            x = x.masked_scatter(revealed, torch.searchsorted(cumulative, uniform))
        yield x


def measure_run(
    run: Callable[[Network], Iterator[Tensor]], network: DistilBert, limit: float
) -> tuple[float, str]:
    """Return a run's seconds, and its cell of the table."""
    torch.manual_seed(0)
    stub = Stub()
    total = sum(1 for _ in run(stub))
    network.rows = 0
    network.seconds = 0.0
    start = perf_counter()
    for step, _ in enumerate(run(network), 1):
        if perf_counter() - start > limit:
            other_seconds = perf_counter() - start - network.seconds
            seconds = network.seconds * stub.rows / network.rows + other_seconds * total / step
            return seconds, f"~{seconds:.1f} ({stub.rows})"
    seconds = perf_counter() - start
    return seconds, f"{seconds:.1f} ({network.rows})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--steps", type=int, nargs="+", default=[128, 1000])
    parser.add_argument("--seconds", type=float, default=5, help="when to stop a run")
    arguments = parser.parse_args()
    network = DistilBert()
    with torch.no_grad():  # This check warms up too.
        x = torch.arange(LENGTH)[None] + 2000
        where = torch.arange(LENGTH)[None] % 50 == 0
        inputs = x, torch.zeros(1), None
        chosen = network.logits_at(*inputs, where)
        torch.testing.assert_close(chosen, network(*inputs)[where], atol=1e-3, rtol=0)
    print(f"Length {LENGTH}, {torch.get_num_threads()} threads. Seconds (rows of network input).\n")
    print("| Batch | Steps | MDLM | Lean | Ours | MDLM/ours | Lean/ours |")
    print("|---|---|---|---|---|---|---|")
    for batch in arguments.batches:
        for steps in arguments.steps:
            samplers = (sample_mdlm, sample_lean, sample_backdrift)
            runs = [partial(sampler, batch=batch, steps=steps) for sampler in samplers]
            rounds = [
                [measure_run(run, network, arguments.seconds) for run in runs] for _ in range(3)
            ]
            medians = (sorted(results)[1] for results in zip(*rounds, strict=True))
            times, cells = zip(*medians, strict=True)
            ratios = [f"{seconds / times[-1]:.2f}x" for seconds in times[:-1]]
            print("|", " | ".join([str(batch), str(steps), *cells, *ratios]), "|", flush=True)


if __name__ == "__main__":
    main()
