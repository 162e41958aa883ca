"""The Gaussian model of an array given another with the same positions."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from backdrift.conditioning import NetworkCondition
from backdrift.conditioning.encoder import join_fields, select_specs
from backdrift.data.dataset import sample_examples
from backdrift.gaussian import GaussianDiffusion
from backdrift.modalities.arrays.noise_design import NoiseDistribution, set_timestep_weights
from backdrift.modalities.arrays.scaled_arrays import ScaledArrayCodec
from backdrift.modalities.design import Design, Job
from backdrift.modalities.unet_design import choose_default_unet_size, choose_unet_recipe
from backdrift.network_protocol import Bfloat16Network, Network
from backdrift.networks.residual_unet import ResidualUNet, apply_filter, find_complete_examples
from backdrift.networks.unet import UNetSize, add_full_resolution_level
from backdrift.runtime.randomness import RandomStream
from backdrift.sampler_config import SamplerConfig
from backdrift.serialization.components import ComponentConfig
from backdrift.training.objectives import Batch, DiffusionObjective

RESIDUAL_NOISE = NoiseDistribution(offset=-0.4, width=1.5)
CONDITION_DROPOUT = 0.05
FILTER_KERNEL_SIDE = 5
MAX_FILTER_CHANNELS = 16
"""With more input channels, the estimate is pointwise."""

MAX_FITTED_POSITIONS = 2**18
MAX_FITTED_EXAMPLES = 256
RIDGE = 1e-5
MIN_RESIDUAL_SCALE = 0.02
MAX_SHORT_SECONDS = 1800
MAX_LOCAL_SCALE = 0.5
MAX_LOCAL_CHANNELS = 8
LOCAL_SIZE = UNetSize(
    widths=[32, 48, 64], depths=[1, 1, 1], patch=1, attention=False, axes=2, lean=True
)
LOCAL_BATCH_PIXELS = 8192
LOCAL_LEARNING_RATE = 7e-3
DEFAULT_SAMPLING_STEPS = 8
SAMPLING_SIGMAS = (10.0, 0.06)
"""The range of noise, relative to the residual, in which the steps after the first lie."""


def design_residual_model(process: GaussianDiffusion, codec: ScaledArrayCodec, job: Job) -> Design:
    """Fit the linear estimate, and choose a `ResidualUNet` and noise levels for what it leaves."""
    shape = codec.encoded_shape
    count = min(max(MAX_FITTED_POSITIONS // math.prod(shape[1:]), 2), MAX_FITTED_EXAMPLES)
    indices = sample_examples(np.arange(len(job.values)), count)
    x = codec.encode(job.values[indices])
    specs = select_specs(job.conditions.specs, "channels")
    joined = join_fields(job.conditions.encode_fields(job.condition_values, indices), specs, x)
    is_complete = find_complete_examples(joined, specs).flatten()
    if is_complete.any():
        x = x[is_complete]
        joined = joined[is_complete]
    weight = _fit_filter(joined, x)
    residuals = x - apply_filter(joined, weight)
    scale = max(float(residuals.square().mean().sqrt()), MIN_RESIDUAL_SCALE)
    size = choose_default_unet_size(shape, job)
    recipe = replace(choose_unet_recipe(shape, job), condition_dropout=CONDITION_DROPOUT)
    if not {"widths", "depths", "patch"} & set(job.settings.network_size):
        size = add_full_resolution_level(size)
    is_short = not job.is_accelerated and job.seconds <= MAX_SHORT_SECONDS
    if is_short and scale <= MAX_LOCAL_SCALE and len(shape) == 3 and shape[0] <= MAX_LOCAL_CHANNELS:
        # What a good estimate leaves is local detail, best learned in many small steps.
        size = LOCAL_SIZE
        pixel_count = LOCAL_BATCH_PIXELS * (job.seconds / 60) ** (1 / 3)
        batch_size = min(max(round(pixel_count / math.prod(shape[1:])), 4), 64)
        recipe = replace(recipe, batch_size=batch_size, learning_rate=LOCAL_LEARNING_RATE)
    network = ComponentConfig(
        ResidualUNet,
        channels=shape[0],
        classes=job.class_count,
        fields=job.conditions.specs,
        estimate_weight=weight,
        residual_scale=scale,
        **job.override_size(ResidualUNet, size),
    )
    return Design(set_timestep_weights(process, residuals / scale, RESIDUAL_NOISE), network, recipe)


def _fit_filter(joined: Tensor, x: Tensor) -> Tensor:
    """Return the least-squares `estimate_weight`, for inputs and targets with equal positions."""
    axis_count = x.ndim - 2
    side = FILTER_KERNEL_SIDE if joined.shape[1] <= MAX_FILTER_CHANNELS else 1
    feature_count = joined.shape[1] * side**axis_count
    gram = torch.zeros(feature_count, feature_count, dtype=torch.float64)
    products = torch.zeros(feature_count, x.shape[1], dtype=torch.float64)
    # The identity as a kernel lists each position's neighbors.
    kernel_shape = (joined.shape[1], *[side] * axis_count)
    identity = torch.eye(feature_count).view(feature_count, *kernel_shape)
    for inputs, targets in zip(joined, x, strict=True):
        features = apply_filter(inputs[None], identity)[0].flatten(1).double()
        gram += features @ features.T
        products += features @ targets.flatten(1).double().T
    ridge = RIDGE * x[:, 0].numel() * torch.eye(feature_count)
    weight: Tensor = torch.linalg.solve(gram + ridge, products)
    return weight.T.reshape(x.shape[1], *kernel_shape).float()


class ResidualObjective(DiffusionObjective):
    """The denoising loss of the residual itself, which has unit variance in every example."""

    def compute_loss(
        self, network: Network, batch: Batch, condition: NetworkCondition | None, rng: RandomStream
    ) -> Tensor:
        assert isinstance(self.network, ResidualUNet)
        estimate, scale = self.network.compute_estimate(batch.x, condition)
        denoiser: Network = self.network.denoise_residual
        if self.use_bfloat16:
            denoiser = Bfloat16Network(denoiser, batch.x.device)
        return self.process.loss(denoiser, (batch.x - estimate) / scale, condition, seed=rng)


def focus_sampling(
    config: SamplerConfig, process: GaussianDiffusion, residual_scale: float
) -> SamplerConfig:
    """Step only through the residual's noise levels, unless the user chose a sampler or times."""
    steps = DEFAULT_SAMPLING_STEPS if config.steps is None else config.steps
    has_choice = {"sampler", "spacing", "timesteps"} & set(config.list_given())
    if has_choice or steps < 3:
        return config
    start, end = (-2 * math.log(sigma * residual_scale) for sigma in SAMPLING_SIGMAS)
    log_snrs = torch.linspace(start, end, steps - 1)
    timesteps = (process.schedule.compute_step(log_snrs.double()).round().long() - 1).clamp(min=0)
    timesteps = torch.cat([torch.tensor([process.schedule.steps - 1]), timesteps])
    return replace(config, steps=None, timesteps=sorted(set(timesteps.tolist()), reverse=True))
