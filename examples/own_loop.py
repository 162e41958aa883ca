"""Learn a ring with your own network and your own loop."""

import torch
from torch import nn

from backdrift import GaussianDiffusion, Schedule


class Network(nn.Sequential):
    def forward(self, x, time, condition):
        return super().forward(torch.cat([x, time[:, None].sigmoid(), time[:, None] / 10], dim=1))


torch.manual_seed(0)
network = Network(nn.Linear(4, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 2))
process = GaussianDiffusion(Schedule.cosine(), predict="v")
optimizer = torch.optim.Adam(network.parameters(), 1e-2)
for _ in range(600):
    ring = 1.4 * nn.functional.normalize(torch.randn(256, 2)) + 0.05 * torch.randn(256, 2)
    optimizer.zero_grad()
    process.loss(network, ring).backward()
    optimizer.step()

radii = process.sample(network, (1000, 2)).norm(dim=1)
print(f"Samples lie at radius {radii.mean():.2f} ± {radii.std():.2f}; the data at 1.40 ± 0.05.")
print(f"The bound is {process.bound(network, ring).total.mean():.2f} nats a point.")
assert abs(radii.mean() - 1.4) < 0.15 and radii.std() < 0.3
