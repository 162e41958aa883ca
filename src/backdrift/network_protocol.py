"""What a process may assume of a network, and the wrappers through which it calls one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from backdrift.conditioning import NetworkCondition, append_unconditional
from backdrift.runtime.cuda_graphs import CapturedFunction
from backdrift.runtime.devices import disable_tf32, resolve_bfloat16
from backdrift.runtime.randomness import Device

MAX_CAPTURED_VALUES = 2**17

EAGER_CALL_COUNT = 24
"""The calls of one shape after which capturing costs less than the time that they took."""

type Network = Callable[..., Tensor]
"""Called as `network(x, time, condition)`, with one float32 time for each example."""


@dataclass(frozen=True)
class NetworkCapabilities:
    """The optional attributes of a network, under the names by which it declares them.

    Attributes:
        logits_at: `logits_at(x, time, condition, where)` is `network(x, time, condition)[where]`.
        timeless: The output does not depend on the time.
        causal: Output n depends only on the positions before n.
        supports_bfloat16: Samples are as good in bfloat16, so it is the default where native.
    """

    logits_at: Callable[..., Tensor] | None = None
    timeless: bool = False
    causal: bool = False
    supports_bfloat16: bool = False


class Bfloat16Network:
    """A network that runs under autocast, which therefore never reaches the process's maths."""

    def __init__(self, network: Network, device: Device) -> None:
        self.network = network
        self.device_type = torch.device(device).type

    def __call__(self, x: Tensor, time: Tensor, condition: NetworkCondition | None) -> Tensor:
        with torch.autocast(self.device_type, torch.bfloat16):
            return self.network(x, time, condition)


class CapturedNetwork:
    """A network whose repeated small calls, which launch overhead dominates, are CUDA graphs."""

    def __init__(self, network: Network, device: Device) -> None:
        self.network = network
        self._captured = CapturedFunction(
            network, torch.device(device), "the network", eager_call_count=EAGER_CALL_COUNT
        )

    def __call__(self, x: Tensor, time: Tensor, condition: NetworkCondition | None) -> Tensor:
        if x.numel() > MAX_CAPTURED_VALUES or torch.is_grad_enabled():
            return self.network(x, time, condition)
        return self._captured(x, time, condition)


def get_capabilities(network: Network) -> NetworkCapabilities:
    """Return what `network` declares."""
    if isinstance(network, CapturedNetwork):
        return get_capabilities(network.network)
    if isinstance(network, Bfloat16Network):
        capabilities = get_capabilities(network.network)
        if (logits_at := capabilities.logits_at) is None:
            return capabilities

        def compute_logits_at(*inputs: NetworkCondition | None) -> Tensor:
            with torch.autocast(network.device_type, torch.bfloat16):
                return logits_at(*inputs)

        return replace(capabilities, logits_at=compute_logits_at)
    return NetworkCapabilities(
        logits_at=getattr(network, "logits_at", None),
        timeless=getattr(network, "timeless", False),
        causal=getattr(network, "causal", False),
        supports_bfloat16=getattr(network, "supports_bfloat16", False),
    )


def with_precision(network: Network, precision: str | None, device: Device) -> Network:
    """Return the network to sample with: itself in float32, or else a `Bfloat16Network`."""
    use_bfloat16 = resolve_bfloat16(precision, get_capabilities(network).supports_bfloat16, device)
    return Bfloat16Network(network, device) if use_bfloat16 else network


def _find_module(network: object) -> nn.Module | None:
    """Return the module that `network` is, wraps, or is a method of."""
    if isinstance(network, Bfloat16Network | CapturedNetwork):
        return _find_module(network.network)
    owner = getattr(network, "__self__", network)
    return owner if isinstance(owner, nn.Module) else None


def get_device(network: Network) -> Device:
    """Return the device of a network's parameters; the CPU if it has none."""
    module = _find_module(network)
    parameters = () if module is None else module.parameters()
    return next((parameter.device for parameter in parameters), "cpu")


@contextmanager
def evaluation_mode(*networks: object) -> Iterator[None]:
    """Disable dropout, BatchNorm updates and TF32 in these networks, then restore their modes.

    Arguments that are neither modules nor methods of modules are ignored.
    """
    roots = (module for module in map(_find_module, networks) if module is not None)
    training_modules = [module for root in roots for module in root.modules() if module.training]
    for module in training_modules:
        module.training = False
    try:
        with disable_tf32():
            yield
    finally:
        for module in training_modules:
            module.training = True


def in_evaluation_mode(network: Network) -> Network:
    """Return a function that calls `network` under `evaluation_mode`."""

    def call_network(x: Tensor, time: Tensor, condition: NetworkCondition | None) -> Tensor:
        with evaluation_mode(network):
            return network(x, time, condition)

    return call_network


def call_with_and_without_condition(
    network: Network, x: Tensor, time: Tensor, condition: NetworkCondition
) -> tuple[Tensor, Tensor]:
    """Return a network's conditional and unconditional outputs from one batched call."""
    output = network(torch.cat([x, x]), torch.cat([time, time]), append_unconditional(condition))
    conditional, unconditional = output.chunk(2)
    return conditional, unconditional
