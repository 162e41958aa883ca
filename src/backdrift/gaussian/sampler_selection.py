"""Turn the user's options into a configured sampler and its times."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from backdrift.gaussian.inpainting import Inpainter, ParticleFilter, Resampler
from backdrift.gaussian.samplers import SAMPLERS, GaussianSampler, Multistep, SamplerContext
from backdrift.gaussian.schedules import Schedule
from backdrift.runtime.errors import require_choice
from backdrift.sampler_config import Sampler, SamplerConfig

MAX_PARTICLE_FILTER_DIMENSIONS = 16
"""Up to this size of example, gaps are filled by a particle filter by default."""

COMMON_OPTIONS = ("sampler", "steps", "spacing", "timesteps", "guidance", "clip")
"""The options that apply to every Gaussian sampler."""


class SelectedSampler(NamedTuple):
    """A sampler with its options set, the times to call it with, and a description of both."""

    sampler: GaussianSampler
    times: Tensor
    description: str


@dataclass(frozen=True)
class _CustomSampler(GaussianSampler):
    """A user's function, with the default step count and spacing."""

    name = "custom"
    function: Sampler

    def run_steps(self, context: SamplerContext, x: Tensor, times: Tensor) -> Iterator[Tensor]:
        return iter(self.function(context.process, context.denoiser, x, times, context.rng))


def select_sampler(
    config: SamplerConfig, schedule: Schedule, shape: Sequence[int], *, is_filling: bool = False
) -> SelectedSampler:
    """Resolve every default of `config`, and refuse the options that do not apply.

    Args:
        config: The user's options.
        schedule: The grid from which the times are chosen.
        shape: The shape of one example.
        is_filling: Whether some values will be known. The sampler is then an `Inpainter`.
    """
    sampler = _find_sampler(config.sampler, shape, is_filling)
    name = getattr(config.sampler, "__name__", sampler.name)
    times = sampler.choose_times(schedule, config)
    sampler = _apply_options(sampler, config)
    applicable = [*COMMON_OPTIONS, *vars(sampler)]
    if is_filling and not isinstance(sampler, Inpainter):
        sampler = _apply_options(Resampler(sampler), config)
        applicable += vars(sampler)
    task = "filling" if is_filling else "sampling"
    config.allow_only(*applicable, context=f"{task} with the Gaussian {name} sampler")
    return SelectedSampler(sampler, times, f"{name} sampler, {len(times) - 1} steps")


def _find_sampler(
    requested: str | Sampler | None, shape: Sequence[int], is_filling: bool
) -> GaussianSampler:
    if requested is None:
        is_small = math.prod(shape) <= MAX_PARTICLE_FILTER_DIMENSIONS
        return ParticleFilter() if is_filling and is_small else Multistep()
    if isinstance(requested, str):
        choices = {**SAMPLERS, ParticleFilter.name: ParticleFilter()} if is_filling else SAMPLERS
        require_choice("sampler", requested, choices)
        return choices[requested]
    return requested if isinstance(requested, GaussianSampler) else _CustomSampler(requested)


def _apply_options(sampler: GaussianSampler, config: SamplerConfig) -> GaussianSampler:
    """Set each field of `sampler` for which `config` gives an option of the same name."""
    names = vars(sampler).keys() & config.list_given()
    return replace(sampler, **{name: vars(config)[name] for name in names})
