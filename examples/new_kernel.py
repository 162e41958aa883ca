"""Add a kernel from outside the package: a random walk on a cycle."""

import torch

from backdrift.categorical import CategoricalDiffusion, Kernel


class CyclicWalk(Kernel):
    """Each step moves a symbol up by one with probability 0.4."""

    def __init__(self, symbols, steps):
        super().__init__(symbols, steps)
        self.prior = torch.full((symbols,), 1 / symbols, dtype=torch.float64)

    def propagate(self, rows, s, t):
        """Return rows · Q from time s to time t."""
        for step in range(int(s.min()), int(t.max())):
            is_active = ((s <= step) & (step < t)).to(rows.device)[:, None, None]
            rows = torch.where(is_active, 0.6 * rows + 0.4 * rows.roll(1, -1), rows)
        return rows

    def column(self, xt, s, t):
        """Return the probability of reaching xt from each state: a row of the mirrored walk."""
        return self.row(self.states - 1 - xt, s, t).flip(-1)


kernel = CyclicWalk(symbols=4, steps=20)
expected = torch.tensor([0.1, 0.2, 0.3, 0.4])


def ideal_network(x, time, condition):
    return (expected * kernel.likelihood(x, (time * kernel.steps).round().long())).log()


samples = CategoricalDiffusion(kernel).sample(ideal_network, (5000, 1), seed=0)
print("Frequencies:", frequencies := samples.flatten().bincount() / len(samples))
assert torch.allclose(frequencies, expected, atol=0.03)
