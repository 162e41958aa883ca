"""All gradients of a network in one tensor, whose address never changes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

ALIGNMENT = 16
"""Each gradient starts at a multiple of this many values, as vectorized kernels need."""

NORM_EPSILON = 1e-6


class GradientBuffer:
    """Holds weighted sums over microbatches, and makes each parameter's `grad` a view of them.

    A parameter that a batch does not reach has a gradient of zero, so all processes agree.

    Attributes:
        flat: The sums of the loss and of the weights, then those of the gradients.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        sizes = [ALIGNMENT * math.ceil(parameter.numel() / ALIGNMENT) for parameter in trainable]
        self.flat = parameters[0].new_zeros(ALIGNMENT + sum(sizes))
        header, *parts = torch.split(self.flat, [ALIGNMENT, *sizes])
        self._totals = header[:2]
        self._gradients = []
        for parameter, part in zip(trainable, parts, strict=True):
            strides = torch.empty_like(parameter, device="meta").stride()
            parameter.grad = part.as_strided(parameter.shape, strides)
            self._gradients.append(parameter.grad)

    def accumulate(self, loss: Tensor, weight: Tensor) -> None:
        """Add the gradient of `weight` · `loss`. Both are scalars."""
        weighted_loss = weight * loss.float()
        torch.autograd.backward(weighted_loss)
        self._totals += torch.stack([weighted_loss.detach(), weight])

    def average_and_clip(self, max_norm: float) -> tuple[Tensor, Tensor]:
        """Turn the sums into a mean gradient whose norm is at most `max_norm`.

        Returns:
            The mean loss, and whether the gradient is finite.
        """
        loss_sum, weight_sum = self._totals.unbind()
        weight_sum = weight_sum.clamp(min=torch.finfo(weight_sum.dtype).tiny)
        loss = loss_sum / weight_sum
        norm = nn.utils.get_total_norm(self._gradients) / weight_sum
        self.flat *= (max_norm / (norm + NORM_EPSILON)).clamp(max=1) / weight_sum
        return loss, norm.isfinite()
