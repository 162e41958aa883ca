"""Tests of the U-Net: its shapes, dependencies, precision and convergence."""

import json
from statistics import median

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import Tensor, nn
from torch.nn import functional as F

from backdrift.conditioning import NO_LABEL
from backdrift.networks.unet import UNet, UNetClassifier, choose_unet_size
from backdrift.training.muon import Muon

SMALL_SIZE = {"widths": [16, 16], "depths": [1, 1]}


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def perturb_parameters(network: nn.Module) -> nn.Module:
    """Add noise to the zero-initialized layers, which would hide every dependency."""
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    return network


def train_network(network: nn.Module, compute_loss, step_count: int) -> None:
    optimizer = Muon(network)
    for step in range(step_count):
        for group in optimizer.param_groups:
            group["lr"] = 0.02 * (1 - step / step_count)
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()


def compute_velocity_loss(network: nn.Module, x0: Tensor, log_snr: float) -> Tensor:
    time = torch.full((len(x0),), log_snr)
    eps = torch.randn_like(x0)
    alpha = time[0].sigmoid().sqrt()
    sigma = (-time[0]).sigmoid().sqrt()
    return F.mse_loss(network(alpha * x0 + sigma * eps, time, None), alpha * eps - sigma * x0)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    sides=st.lists(st.integers(1, 40), min_size=1, max_size=2),
    channels=st.integers(1, 5),
    out_channels=st.integers(1, 5),
    patch=st.integers(1, 4),
    levels=st.integers(1, 4),
    lean=st.booleans(),
)
def test_output_has_the_size_of_any_input(sides, channels, out_channels, patch, levels, lean):
    size = {"widths": [8] * levels, "depths": [1] * levels, "patch": patch, "axes": len(sides)}
    network = UNet(channels, out_channels, attention=True, lean=lean, **size)
    output = network(torch.randn(2, channels, *sides), torch.zeros(2), None)
    assert output.shape == (2, out_channels, *sides)


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 8, 8), (3, 20, 200), (3, 128, 128), (40, 999)])
def test_chosen_size_is_json_that_fits_the_data_and_grows_with_the_budget(shape):
    counts = []
    for seconds, accelerated in [(30, False), (3600, False), (36000, True)]:
        size = json.loads(json.dumps(choose_unet_size(shape, seconds, accelerated)))
        assert size["widths"][0] > shape[0] * size["patch"] ** size["axes"]
        with torch.device("meta"):
            counts.append(sum(p.numel() for p in UNet(shape[0], shape[0], **size).parameters()))
    assert counts == sorted(counts) and counts[0] < counts[-1]


def test_none_equals_no_label_and_differs_from_every_label():
    network = perturb_parameters(UNet(1, 1, classes=3, **SMALL_SIZE))
    x = torch.randn(2, 1, 8, 8)
    time = torch.zeros(2)
    unconditional = network(x, time, None)
    assert torch.equal(unconditional, network(x, time, torch.full((2,), NO_LABEL)))
    for label in range(3):
        assert not torch.allclose(unconditional, network(x, time, torch.full((2,), label)))


def test_examples_do_not_affect_each_other():
    network = perturb_parameters(UNet(2, 2, classes=3, attention=True, **SMALL_SIZE))
    x = torch.randn(3, 2, 9, 7)
    time = torch.randn(3)
    labels = torch.arange(3)
    unbatched = network(x[1:2], time[1:2], labels[1:2])
    torch.testing.assert_close(network(x, time, labels)[1:2], unbatched, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("sides", [(500,), (3, 200)])
def test_first_output_depends_on_the_whole_input(sides):
    network = perturb_parameters(UNet(1, 1, axes=len(sides), **SMALL_SIZE))
    x = torch.randn(1, 1, *sides, requires_grad=True)
    network(x, torch.zeros(1), None).flatten()[0].backward()
    assert (x.grad != 0).all()


def test_autocast_gives_float32_and_finite_gradients_at_extreme_times():
    network = perturb_parameters(UNet(1, 1, classes=2, attention=True, **SMALL_SIZE))
    with torch.autocast("cpu", torch.bfloat16):
        output = network(torch.randn(3, 1, 6, 6), torch.tensor([-30.0, 0.0, 30.0]), None)
    output.square().sum().backward()
    assert output.dtype == torch.float32
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


@pytest.mark.parametrize("sides", [(64,), (12, 12)])
def test_learns_a_fixed_pattern_from_position_alone(sides):
    network = UNet(1, 1, axes=len(sides))
    pattern = torch.randn(1, 1, *sides)

    def compute_loss():
        return F.mse_loss(network(torch.zeros_like(pattern), torch.zeros(1), None), pattern)

    train_network(network, compute_loss, step_count=60)
    assert compute_loss() < 0.05


@pytest.mark.parametrize("anchors", [None, [-0.97, 1.02]])
def test_learns_to_remove_low_noise_at_anchor_values(anchors):
    def compute_final_loss():
        network = UNet(1, 1, anchors=anchors, **SMALL_SIZE)

        def compute_loss():
            x0 = torch.where(torch.rand(16, 1, 4, 4) < 0.5, -0.97, 1.02)
            return compute_velocity_loss(network, x0, log_snr=8.0)

        train_network(network, compute_loss, step_count=100)
        return compute_loss().item()

    # Learned anchors miss the values in about one run of eight.
    assert median(compute_final_loss() for _ in range(9)) < 0.3  # No linear denoiser gets below 1.


def test_classifier_gradient_points_towards_the_class():
    classifier = UNetClassifier(1, 2, **SMALL_SIZE)
    direction = torch.randn(1, 6, 6)

    def compute_loss():
        labels = torch.randint(2, (16,))
        x = (labels[:, None, None, None] - 0.5) * direction + torch.randn(16, 1, 6, 6)
        return F.cross_entropy(classifier(x, torch.zeros(16), None), labels)

    train_network(classifier, compute_loss, step_count=60)
    x = torch.randn(32, 1, 6, 6, requires_grad=True)
    classifier(x, torch.zeros(32), None).log_softmax(dim=1)[:, 1].sum().backward()
    assert F.cosine_similarity(x.grad.mean(0).flatten(), direction.flatten(), dim=0) > 0.7
