"""The presets follow their papers' released code, and categorical recipes fit their data."""

import math

import numpy as np
import pytest
import torch

import backdrift
from backdrift import InputError
from backdrift.categorical import Absorbing, CategoricalDiffusion, Uniform
from backdrift.data.conditions import ConditionCodec
from backdrift.modalities import categorical_design as categorical
from backdrift.modalities.design import Job
from backdrift.modalities.registry import fit_modality
from backdrift.networks.ddpm import _Attention
from backdrift.serialization.components import build
from backdrift.settings import Settings

NARROW_UNET = {"width": 32, "multipliers": [1]}


def make_images(side, symbol_count=256, count=2):
    values = np.arange(count * side * side).reshape(count, side, side) % symbol_count
    return values.astype(np.uint8 if symbol_count <= 256 else np.uint16)


def make_design(data, **options):
    settings = Settings(**options)
    modality, dataset = fit_modality(data, settings)
    return modality.design_model(Job(settings, dataset.values, ConditionCodec(), 600, "cpu"))


@pytest.mark.parametrize("preset", ["ddpm", "d3pm"])
@pytest.mark.parametrize(
    ("side", "expected"), [(16, 16), (28, 14), (32, 16), (64, 16), (192, 12), (256, 16), (1000, 16)]
)
def test_attention_is_at_the_resolution_nearest_to_16(preset, side, expected):
    config = make_design(make_images(side), preset=preset).network
    config = config.arguments.get("inner", config)
    resolutions = []
    with torch.device("meta"):
        network = build(config)
        for module in [*network.down.modules(), *network.up.modules()]:
            if isinstance(module, _Attention):
                module.register_forward_pre_hook(
                    lambda _, args: resolutions.append(args[0].shape[3])
                )
        network(torch.zeros(1, config.arguments["channels"], side, side), torch.zeros(1))
    assert resolutions == [expected] * 5


@pytest.mark.parametrize(("side", "variance"), [(32, "large"), (256, "small")])
def test_ddpm_variance_follows_the_image_size(side, variance):
    assert make_design(make_images(side), preset="ddpm").process.variance == variance
    learned = make_design(make_images(side), preset="ddpm", variance="learned")
    assert learned.process.variance == "learned"


def test_d3pm_unet_embeds_timesteps_0_to_999():
    design = make_design(make_images(4, 8), preset="d3pm", network_size=NARROW_UNET)
    network = build(design.network)
    times = []
    network.inner.register_forward_pre_hook(lambda _, args: times.append(args[1]))
    denoiser = build(design.process).denoiser(network)
    denoiser(torch.zeros(3, 1, 4, 4, dtype=torch.long), torch.tensor([1, 500, 1000]))
    torch.testing.assert_close(times, [torch.tensor([0.0, 499, 999])])


@pytest.mark.parametrize("kernel", [Uniform(4, 10), Absorbing(4, 10)])
def test_single_term_loss_is_the_mean_of_the_bound_terms(kernel):
    options = {"continuous": False, "hybrid": 0, "single_term": True, "loss_scale": 3.0}
    process = CategoricalDiffusion(kernel, **options)
    x0 = torch.zeros(1000, 20, dtype=torch.long)

    def network(x, time, condition):
        return torch.zeros(*x.shape, 4)

    nats_per_token = float(process.bound(network, x0, exact=True, seed=0).total.mean()) / 20
    assert process.loss(network, x0, seed=0) == pytest.approx(3 * nats_per_token / 10, rel=0.03)


@pytest.mark.parametrize(
    ("data", "loss_scale"), [(make_images(4, 8), 1 / math.log(2)), (["abcde", "edcba"], 5)]
)
def test_d3pm_loss_is_bits_per_pixel_or_nats_per_sequence(data, loss_scale):
    process = build(make_design(data, preset="d3pm").process)
    assert process.single_term
    assert process.loss_scale == pytest.approx(loss_scale)


@pytest.mark.parametrize("symbol_count", [2, 3, 8, 40, 256])
def test_d3pm_kernel_reaches_the_prior(symbol_count):
    config = make_design(make_images(16, symbol_count), preset="d3pm").process.arguments["kernel"]
    assert (config.arguments.get("schedule") == "linear") == (symbol_count == 256)
    assert build(config).compute_prior_divergence(torch.arange(symbol_count)[None]).max() < 1e-3


def test_d3pm_learns_images_of_three_values():
    data = np.repeat(np.arange(30, dtype=np.uint8) % 3, 16).reshape(30, 4, 4)
    options = {"steps": 100, "batch_size": 16, "learning_rate": 3e-3, "network_size": NARROW_UNET}
    model = backdrift.train(data, preset="d3pm", **options)
    assert model.score(data).bits_per_dim < 0.75 * math.log2(3)


@pytest.mark.parametrize(
    ("process", "schedule"), [("ordinal", "linear"), ("uniform", [0.1, 0.1]), ("ordinal", [0.5])]
)
def test_schedule_that_does_not_reach_the_prior_is_refused(process, schedule):
    with pytest.raises(InputError, match="bits from the prior"):
        make_design(make_images(4, 3), process=process, schedule=schedule)


def test_batch_logits_are_bounded():
    design = make_design(make_images(64, 4096), process="uniform")
    assert design.recipe.batch_size * 64 * 64 * 4096 == categorical.MAX_CPU_IMAGE_BATCH_LOGITS
    with pytest.raises(InputError, match="logits"):
        make_design(make_images(512, 4096), process="uniform")
