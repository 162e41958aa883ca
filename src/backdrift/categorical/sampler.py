"""The interface of the categorical samplers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from backdrift.categorical.guidance import GuidedDenoiser
from backdrift.categorical.kernel import Kernel
from backdrift.runtime.errors import require
from backdrift.runtime.randomness import Device, RandomStream

MAX_DEFAULT_STEPS = 256


class ReverseProcess[KernelType: Kernel](Protocol):
    """The members of `CategoricalDiffusion` that a sampler uses."""

    @property
    def kernel(self) -> KernelType: ...

    def compute_mixture_logits(self, logits: Tensor, xt: Tensor, t: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class CategoricalSamplerContext:
    """One batch to sample. `known` and `gaps` are on the host, where a sampler plans its steps.

    Attributes:
        known: The tokens to keep, with 0 in the gaps; shape (batch, positions).
        gaps: True where to generate; shape (batch, positions).
        device: Where to sample.
    """

    denoiser: GuidedDenoiser
    known: Tensor
    gaps: Tensor
    step_count: int
    rng: RandomStream
    device: Device


@dataclass(frozen=True)
class CategoricalSampler[ProcessType](ABC):
    """A sampler, whose fields are its options. It plans on the host, then reads no value back.

    Attributes:
        temperature: Divides the logits of p̃(x_0 | x_t).
        top_p: The mass of the likeliest symbols to which p̃(x_0 | x_t) is truncated.
    """

    temperature: float = 1.0
    top_p: float = 1.0

    def __post_init__(self) -> None:
        require(
            0 < self.temperature < math.inf, f"`temperature={self.temperature}` must be positive."
        )
        require(0 < self.top_p <= 1, f"`top_p={self.top_p}` must be above 0 and at most 1.")

    def choose_step_count(self, kernel: Kernel, position_count: int) -> int:
        """Return the default number of steps for examples of `position_count` tokens."""
        return min(kernel.steps, MAX_DEFAULT_STEPS)

    @abstractmethod
    def __call__(
        self, process: ProcessType, context: CategoricalSamplerContext
    ) -> Iterator[Tensor]:
        """Yield the state after each step, shape (batch, positions)."""


def create_time_grid(kernel: Kernel, step_count: int) -> Tensor:
    """Return `step_count` + 1 evenly spaced times, from T down to 0."""
    require(
        step_count <= kernel.steps,
        f"`steps={step_count}` is too many: this process has {kernel.steps} steps.",
    )
    return torch.arange(step_count, -1, -1) * kernel.steps // step_count
