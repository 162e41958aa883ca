import pytest
import torch

from backdrift import GaussianDiffusion, InputError, Schedule
from backdrift.gaussian import Levels
from backdrift.runtime.randomness import RandomStream

SCHEDULE = Schedule.geometric(8, 0.05, 20)
DATA = RandomStream("data").normal(torch.empty(16, 2, 5, dtype=torch.float64))


def predict_zero(x, time, condition):
    return torch.zeros_like(x)


def test_masked_loss_equals_direct_computation():
    # With x̂_0 = 0 the error is the data itself, at any time.
    process = GaussianDiffusion(SCHEDULE, "x0", edge_weight=1.5)
    mask = torch.tensor([True, True, False, True, True])
    squares = DATA[..., [0, 1, 3, 4]].square()
    edges = (DATA[..., [1, 4]] - DATA[..., [0, 3]]).square()
    expected = (squares.sum() + 1.5 * edges.sum()) / squares.numel()
    torch.testing.assert_close(process.loss(predict_zero, DATA, loss_mask=mask, seed=0), expected)


@pytest.mark.parametrize(
    "options", [{}, {"weighting": "elbo", "levels": Levels(0.1)}, {"variance": "learned"}]
)
def test_complementary_masks_average_to_the_unmasked_loss(options):
    process = GaussianDiffusion(SCHEDULE, **options)
    mask = RandomStream("mask").uniform(DATA.shape) < 0.3
    output_shape = (16, 4 if "variance" in options else 2, 5)
    output = torch.zeros(output_shape, dtype=torch.float64, requires_grad=True)
    inputs = []

    def network(x, time, condition):
        inputs.append(x)
        return output

    inside, outside, everywhere = (
        process.loss(network, DATA, loss_mask=each, seed=0) for each in (mask, ~mask, None)
    )
    torch.testing.assert_close(torch.lerp(outside, inside, mask.double().mean()), everywhere)
    assert torch.equal(inputs[0], inputs[2])
    (gradient,) = torch.autograd.grad(inside, output)
    assert torch.equal(gradient != 0, mask.repeat(1, output_shape[1] // 2, 1))


def test_empty_mask_gives_zero_loss():
    process = GaussianDiffusion(SCHEDULE, edge_weight=1)
    assert process.loss(predict_zero, DATA, loss_mask=torch.tensor(False)) == 0


@pytest.mark.parametrize("mask", [torch.ones(5), torch.ones(4).bool(), DATA[None] > 0])
def test_invalid_mask_is_refused(mask):
    with pytest.raises(InputError, match="loss_mask"):
        GaussianDiffusion(SCHEDULE).loss(predict_zero, DATA, loss_mask=mask)
