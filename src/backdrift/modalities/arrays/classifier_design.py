"""The default classifier that guides a Gaussian model."""

import torch

from backdrift.gaussian import GaussianDiffusion
from backdrift.modalities.arrays.gaussian_design import encode_subset
from backdrift.modalities.arrays.noise_design import NoiseDistribution, compute_principal_deviations
from backdrift.modalities.arrays.scaled_arrays import ScaledArrayCodec
from backdrift.modalities.design import ClassifierDesign, Job
from backdrift.modalities.unet_design import choose_default_unet_size, choose_unet_recipe
from backdrift.networks.mlp import MLP, choose_mlp_size
from backdrift.networks.unet import UNetClassifier
from backdrift.run_config import Recipe
from backdrift.serialization.components import ComponentConfig

CLASSIFIER_NOISE = NoiseDistribution(offset=0.0, width=1.5)

SPATIAL_GUIDANCE = 8.0
"""For images and signals, where a classifier's gradient is a weak estimate of the true one."""


def design_classifier(
    codec: ScaledArrayCodec, process: GaussianDiffusion, job: Job
) -> ClassifierDesign:
    """Choose the network, the default guidance and the noise levels to train on.

    A sampler chooses the class while the noise lies between the scale of one value and that of the
    data's main principal component. The denoiser seldom trains there, so the classifier has noise
    levels of its own.
    """
    largest_deviation = compute_principal_deviations(encode_subset(codec, job.values))[-1]
    log_sigma = -process.times[1:].clamp(min=-20) / 2
    (intervals,) = torch.gradient(log_sigma)
    weights = intervals * CLASSIFIER_NOISE.compute_density(log_sigma, largest_deviation.log() / 2)
    shape = codec.encoded_shape
    if len(shape) == 1:
        size = job.override_size(MLP, choose_mlp_size(shape, job.seconds, job.is_accelerated))
        mlp = ComponentConfig(MLP, inputs=shape[0], outputs=job.class_count, **size)
        return ClassifierDesign(mlp, Recipe(256, 3e-3, bfloat16_devices=()), 1.0, weights)
    size = job.override_size(UNetClassifier, choose_default_unet_size(shape, job))
    unet = ComponentConfig(UNetClassifier, channels=shape[0], classes=job.class_count, **size)
    return ClassifierDesign(unet, choose_unet_recipe(shape, job), SPATIAL_GUIDANCE, weights)
