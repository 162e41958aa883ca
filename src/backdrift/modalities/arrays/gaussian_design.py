"""The default Gaussian model of images, signals and vectors."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from backdrift.conditioning.encoder import select_specs
from backdrift.data.dataset import Values, sample_examples
from backdrift.gaussian import GaussianDiffusion, Schedule
from backdrift.gaussian.likelihood import with_standard_normal_variance
from backdrift.modalities.arrays import ddpm_preset
from backdrift.modalities.arrays.noise_design import (
    DEFAULT_NOISE,
    NoiseDistribution,
    set_timestep_weights,
)
from backdrift.modalities.arrays.residuals import design_residual_model
from backdrift.modalities.arrays.scaled_arrays import ScaledArrayCodec
from backdrift.modalities.arrays.support import fit_support
from backdrift.modalities.arrays.vector_design import design_vector_model
from backdrift.modalities.design import Design, Job
from backdrift.modalities.unet_design import choose_default_unet_size, choose_unet_recipe
from backdrift.networks.unet import UNet, add_full_resolution_level
from backdrift.run_config import Recipe
from backdrift.runtime.errors import require
from backdrift.serialization.components import ComponentConfig

IMAGE_NOISE = NoiseDistribution(offset=-0.8, width=1.5)
CONDITIONAL_NOISE = NoiseDistribution(offset=0.2, width=1.5)
"""A condition matters only where the noise hides what it tells, so training goes there more."""

EDGE_WEIGHT = 2.0
MAX_ANCHOR = 6
MAX_TINY_SIDE = 12
MAX_SUBSET_EXAMPLES = 512
MAX_SUBSET_VALUES = 2**22

_LOSS_SETTINGS = frozenset({"predict", "weighting", "variance", "schedule", "zero_terminal_snr"})
_NAMED_SCHEDULES = frozendict(
    linear=Schedule.linear, cosine=Schedule.cosine, sigmoid=Schedule.sigmoid
)


def design_gaussian_model(codec: ScaledArrayCodec, job: Job) -> Design:
    """Choose the noise levels, with an MLP for vectors or a U-Net for images and signals."""
    job.settings.reject(["embeddings", "reverse"], "to a Gaussian process")
    shape = codec.encoded_shape
    if job.settings.preset == "ddpm":
        require(
            len(shape) == 3 or job.has_custom_network,
            "The ddpm preset's network takes only images.",
        )
        preset = ddpm_preset.build_design(codec, job, _count_outputs(shape[0], job))
        assert isinstance(preset.process, GaussianDiffusion)
        return replace(preset, process=_apply_settings(preset.process, job))
    process = _apply_settings(_create_default_process(codec, job), job)
    if _suits_residual_model(process, job):
        return design_residual_model(process, codec, job)
    subset = encode_subset(codec, job.values)
    if len(shape) == 1:
        return design_vector_model(codec, process, subset, job, _count_outputs(shape[0], job))
    return _design_unet(process, subset, job)


def encode_subset(codec: ScaledArrayCodec, values: Values) -> Tensor:
    """Encode enough examples, evenly spaced, to take statistics from."""
    count = min(MAX_SUBSET_EXAMPLES, max(2, MAX_SUBSET_VALUES // values[0].size))
    return codec.encode(sample_examples(values, count))


def _suits_residual_model(process: GaussianDiffusion, job: Job) -> bool:
    """Return whether a condition has the data's positions, and the loss is the default one."""
    is_default_loss = (
        not job.settings.model_fields_set & _LOSS_SETTINGS and not job.has_custom_network
    )
    has_channels = bool(select_specs(job.conditions.specs, "channels"))
    return has_channels and is_default_loss and process.support is None


def _count_outputs(channel_count: int, job: Job) -> int:
    return channel_count * (2 if job.settings.variance == "learned" else 1)


def _design_unet(process: GaussianDiffusion, subset: Tensor, job: Job) -> Design:
    shape = tuple(subset.shape[1:])
    default_size = choose_default_unet_size(shape, job)
    if not {"widths", "depths", "patch"} & set(job.settings.network_size):
        default_size = add_full_resolution_level(default_size)
    size = job.override_size(UNet, default_size)
    recipe = choose_unet_recipe(shape, job)
    anchors = None
    noise = DEFAULT_NOISE
    is_image = len(shape) == 3 and max(shape[1:]) > MAX_TINY_SIDE
    is_full_resolution = job.device_type == "cuda" and is_image and size["patch"] == 1
    if (size.get("lean") or is_full_resolution) and not job.has_custom_network:
        anchors = _find_anchors(subset)
        noise = IMAGE_NOISE
        recipe = _scale_learning_rate(recipe, job)
        process = replace(process, edge_weight=0.0 if job.settings.weighting else EDGE_WEIGHT)
    if job.conditions.fields:
        noise = CONDITIONAL_NOISE
    # A support already snaps pixels to exact values, which is the job of the anchors.
    is_anchored = process.support is None
    network = ComponentConfig(
        UNet,
        channels=shape[0],
        out_channels=_count_outputs(shape[0], job),
        classes=job.class_count,
        fields=job.conditions.specs,
        anchored=is_anchored,
        anchors=anchors if is_anchored else None,
        **size,
    )
    return Design(set_timestep_weights(process, subset, noise), network, recipe)


def _scale_learning_rate(recipe: Recipe, job: Job) -> Recipe:
    """Raise the learning rate of a short CPU run by up to twice, if its batches are large."""
    if job.is_accelerated:
        return recipe
    batch_size = job.settings.batch_size or recipe.batch_size
    factor = (batch_size / 64) ** 0.5 * (1000 / job.seconds) ** 0.25
    return replace(recipe, learning_rate=min(max(factor, 1), 2) * recipe.learning_rate)


def _create_default_process(codec: ScaledArrayCodec, job: Job) -> GaussianDiffusion:
    """Span the noise from a third of the data's step up to where no direction stands out."""
    support, log_prior = (None, None) if job.has_custom_network else fit_support(codec, job.values)
    min_sigmas = 1 / codec.scale / 3 if codec.is_integer else torch.zeros(())
    if support is not None and log_prior is not None:
        # The last step must identify each value, which its exact denoiser does at no extra cost.
        spacing = support.diff(dim=0).where(log_prior[1:-1].isfinite(), math.inf).amin(0)
        min_sigmas = torch.where(log_prior[-1] < 0, spacing / 12, min_sigmas)
    min_sigma = min(max(float(min_sigmas.min()), 0.002), 0.1)
    max_sigma = max(10 * math.sqrt(math.prod(codec.encoded_shape)), 40)
    process = GaussianDiffusion(
        Schedule.geometric(1000, min_sigma, max_sigma),
        levels=codec.get_levels(),
        clip=codec.is_integer,
        precondition=not job.has_custom_network,
        support=support,
        support_log_prior=log_prior,
    )
    return with_standard_normal_variance(process)


def _apply_settings(process: GaussianDiffusion, job: Job) -> GaussianDiffusion:
    settings = job.settings
    schedule = process.schedule
    if isinstance(settings.schedule, str):
        schedule = _NAMED_SCHEDULES[settings.schedule]()
    elif settings.schedule is not None:
        schedule = Schedule.from_betas(settings.schedule)
        signal = float(schedule.times[-1].sigmoid())
        require(
            signal < 0.01 or settings.zero_terminal_snr,
            f"These betas leave {signal:.0%} of the signal at the last step, where sampling "
            "assumes none. Add steps, raise the betas or set `zero_terminal_snr`.",
        )
    if settings.zero_terminal_snr:
        schedule = schedule.with_zero_terminal_snr()
    chosen = settings.model_dump(include={"predict", "weighting", "variance"}, exclude_none=True)
    return replace(process, schedule=schedule, **chosen)


def _find_anchors(subset: Tensor) -> list[float]:
    """Return each channel's mode, then each one's extreme that lies farthest from it."""
    channels = subset.transpose(0, 1).flatten(1)
    modes = channels.mode(1, keepdim=True).values
    extremes = channels.gather(1, (channels - modes).abs().argmax(1, keepdim=True))
    extremes += extremes == modes
    # An outlier would pull every pixel towards it until the network learned to ignore it.
    return torch.cat([modes, extremes]).flatten().clamp(-MAX_ANCHOR, MAX_ANCHOR).tolist()
