"""What training minimizes: modules that map a batch to a scalar loss."""

import copy
from abc import ABC, abstractmethod
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from backdrift.conditioning import Condition, NetworkCondition
from backdrift.network_protocol import Bfloat16Network, Network
from backdrift.process import Chain, Process, StepDistribution
from backdrift.runtime.devices import get_float64_device
from backdrift.runtime.randomness import RandomStream


class Batch(NamedTuple):
    """Encoded examples, with everything that their loss depends on.

    Attributes:
        x: Shape (batch, ...).
        condition: What the network is given.
        loss_mask: True where the loss covers `x`; None means everywhere.
        random_keys: Those of the batch's stream, from `RandomStream.compute_keys`.
        weight: A scalar in proportion to the number of values over which the loss is a mean.
    """

    x: Tensor
    condition: Condition | None
    loss_mask: Tensor | None
    random_keys: Tensor
    weight: Tensor


class Objective(nn.Module, ABC):
    """A network with its loss. `forward` reads nothing back from the device.

    Attributes:
        network: Holds every parameter that is trained.
        use_bfloat16: Whether the network, and only the network, runs under autocast.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.use_bfloat16 = False

    def prepare(self, device: torch.device, use_bfloat16: bool) -> None:
        """Move the network, in float32, and any tables to `device`."""
        self.network.to(device, torch.float32)
        self.use_bfloat16 = use_bfloat16

    def with_network(self, network: nn.Module) -> Self:
        """Return the same loss for another network, such as the EMA."""
        objective = copy.copy(self)
        objective._modules = {"network": network}
        return objective

    def forward(self, batch: Batch) -> Tensor:
        """Return the loss of `batch`, a scalar."""
        network: Network = self.network
        if self.use_bfloat16:
            network = Bfloat16Network(network, batch.x.device)
        condition = None if batch.condition is None else batch.condition.to_network_input()
        rng = RandomStream.from_keys(batch.random_keys)
        return self.compute_loss(network, batch, condition, rng)

    @abstractmethod
    def compute_loss(
        self, network: Network, batch: Batch, condition: NetworkCondition | None, rng: RandomStream
    ) -> Tensor:
        """Return the loss, given the network at its precision and the batch's random stream."""


class DiffusionObjective(Objective):
    """The denoising loss of a process."""

    def __init__(self, network: nn.Module, process: Process) -> None:
        super().__init__(network)
        self.process = process

    def prepare(self, device: torch.device, use_bfloat16: bool) -> None:
        super().prepare(device, use_bfloat16)
        self.process = self.process.to(get_float64_device(device))

    def compute_loss(
        self, network: Network, batch: Batch, condition: NetworkCondition | None, rng: RandomStream
    ) -> Tensor:
        return self.process.loss(network, batch.x, condition, loss_mask=batch.loss_mask, seed=rng)


class ClassifierObjective(Objective):
    """-log p(label | x_t), for a network that returns that log-probability.

    Args:
        network: Called as `network(xt, time, labels)`.
        process: Corrupts the examples.
        step_weights: How often to draw each of the steps 1 to T; by default, as `process` does.
    """

    def __init__(
        self, network: nn.Module, process: Chain[object], step_weights: Tensor | None
    ) -> None:
        super().__init__(network)
        self.process = process
        weights = process.compute_training_weights() if step_weights is None else step_weights
        self.step_distribution = StepDistribution.from_weights(weights)

    def prepare(self, device: torch.device, use_bfloat16: bool) -> None:
        super().prepare(device, use_bfloat16)
        self.process = self.process.to(get_float64_device(device))
        self.step_distribution = self.step_distribution.to(self.process.times.device)

    def compute_loss(
        self, network: Network, batch: Batch, condition: NetworkCondition | None, rng: RandomStream
    ) -> Tensor:
        steps, _ = self.step_distribution.draw(len(batch.x), rng)
        t = self.process.times[steps]
        xt = self.process.corrupt(batch.x, t, rng)
        return -network(xt, self.process.compute_network_time(t, xt.device), condition).mean()
