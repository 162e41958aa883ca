"""The options and inputs of sampling, which every process shares."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import TypedDict

from torch import Tensor

from backdrift.conditioning import NetworkCondition
from backdrift.network_protocol import Network
from backdrift.runtime.errors import InputError
from backdrift.runtime.randomness import Device, RandomStream

type Sampler = Callable[..., Iterator[Tensor]]
"""Called as `sampler(process, denoiser, x, times, rng)`; yields the state after each step."""


class SamplerOptions(TypedDict, total=False):
    """The keywords that choose a sampler. None leaves the default; one that does not apply raises.

    Attributes:
        steps: The number of denoising steps.
        sampler: A sampler's name, or the sampler itself.
        guidance: 0 is unconditional, 1 is plain conditional, more sharpens.
        spacing: Gaussian: how the steps are chosen; see `Schedule.choose_sampling_times`.
        timesteps: Gaussian: the steps themselves, numbered from 0 as in diffusers.
        eta: The fraction of fresh noise in "ddim".
        clip: Gaussian: overrides the process's own setting.
        resamples: How often each segment is denoised when filling gaps, or in "gibbs" each token.
        particles: The candidates for each example in the "particles" sampler.
        temperature: Categorical: below 1 sharpens each prediction.
        top_p: Categorical: draw from this much of each prediction's mass.
    """

    steps: int | None
    sampler: str | Sampler | None
    guidance: float | None
    spacing: str | None
    timesteps: Sequence[int] | Tensor | None
    eta: float | None
    clip: bool | None
    resamples: int | None
    particles: int | None
    temperature: float | None
    top_p: float | None


@dataclass(frozen=True)
class SamplerConfig:
    """`SamplerOptions`, parsed."""

    steps: int | None = None
    sampler: str | Sampler | None = None
    guidance: float | None = None
    spacing: str | None = None
    timesteps: Sequence[int] | Tensor | None = None
    eta: float | None = None
    clip: bool | None = None
    resamples: int | None = None
    particles: int | None = None
    temperature: float | None = None
    top_p: float | None = None

    def list_given(self) -> list[str]:
        """Return the names of the options that are not None."""
        return [field.name for field in fields(self) if getattr(self, field.name) is not None]

    def allow_only(self, *names: str, context: str) -> None:
        """Raise an InputError if any other option is given. It "does not apply to `context`"."""
        for name in self.list_given():
            if name not in names:
                raise InputError(f"`{name}={getattr(self, name)!r}` does not apply to {context}.")


@dataclass(frozen=True)
class SamplingInputs:
    """One batch to sample. `Process.trajectory` describes the attributes.

    Attributes:
        avoid: When filling a table: for each symbol, a value that must not be drawn, or -1.
    """

    shape: tuple[int, ...]
    rng: RandomStream
    device: Device
    condition: NetworkCondition | None = None
    classifier: Network | None = None
    known: Tensor | None = None
    gaps: Tensor | None = None
    noise: Tensor | None = None
    avoid: Tensor | None = None


@dataclass(frozen=True)
class SamplingPlan:
    """A sampler with every default resolved, which serves any number of batches.

    Attributes:
        description: Names the sampler and its step count.
        run: Yields the state of one batch after each step.
    """

    description: str
    run: Callable[[Network, SamplingInputs], Iterator[Tensor]]
