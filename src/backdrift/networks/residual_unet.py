"""A U-Net that denoises only what a linear estimate from the condition leaves."""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional as F

from backdrift.conditioning import NetworkCondition
from backdrift.conditioning.encoder import FieldSpecs, join_fields
from backdrift.networks.unet import UNet

MIN_RESIDUAL_LOG_SNR = -8.0
"""Below it the noisy residual tells nothing, so the U-Net is given this time instead."""


class ResidualUNet(UNet):
    """Predicts the velocity of x = g + s·r from that of r, which has unit variance.

    g is a convolution of the "channels" fields, and s the root-mean-square error of that estimate.
    An example that lacks any such field has g = 0 and s = 1. Since x_t - a·g = a·s·r + b·ε, the
    noisy residual is (x_t - a·g) / √(a²s² + b²), at the log-SNR t + 2 log s.

    Args:
        estimate_weight: Shape (channels, channels of `join_fields`, *kernel_size).
        residual_scale: s.
        channels, classes, fields, widths, depths, patch, attention, lean, axes: As for `UNet`.
    """

    estimate_weight: Tensor

    def __init__(
        self,
        channels: int,
        classes: int,
        fields: FieldSpecs,
        estimate_weight: Tensor,
        residual_scale: float,
        *,
        widths: Sequence[int] = (32, 64),
        depths: Sequence[int] = (1, 1),
        patch: int = 2,
        attention: bool = False,
        lean: bool = False,
        axes: int = 2,
    ) -> None:
        super().__init__(
            channels,
            channels,
            classes,
            anchored=False,
            fields=fields,
            widths=widths,
            depths=depths,
            patch=patch,
            attention=attention,
            lean=lean,
            axes=axes,
        )
        self.supports_bfloat16 = True
        self.residual_scale = residual_scale
        self.register_buffer("estimate_weight", estimate_weight.clone(), persistent=False)

    def forward(self, x: Tensor, time: Tensor, condition: NetworkCondition | None = None) -> Tensor:
        """Return the velocity of the data. The arguments are those of `UNet.forward`."""
        estimate, scale = self.compute_estimate(x, condition)
        log_snr = time.view_as(scale)
        a = log_snr.sigmoid().sqrt()
        b = (-log_snr).sigmoid().sqrt()
        norm = torch.hypot(a * scale, b)
        noisy = (x - a * estimate) / norm
        velocity = self.denoise_residual(noisy, time + 2 * scale.log().flatten(), condition)
        # a·ε - b·x, where r = (a·s·r_t - b·v) / norm and ε = (b·r_t + a·s·v) / norm.
        return (a * b * (1 - scale**2) * noisy + scale * velocity) / norm - b * estimate

    def denoise_residual(
        self, noisy: Tensor, time: Tensor, condition: NetworkCondition | None
    ) -> Tensor:
        """Return the velocity of r, given r_t and its own log-SNR."""
        # Scaled to the estimate of r, pure noise vanishes and need not be learned away.
        signal = time.sigmoid().sqrt().view(-1, *[1] * (noisy.ndim - 1))
        return super().forward(signal * noisy, time.clamp(min=MIN_RESIDUAL_LOG_SNR), condition)

    def compute_estimate(
        self, x: Tensor, condition: NetworkCondition | None
    ) -> tuple[Tensor, Tensor]:
        """Return g, with the shape of `x`, and s, with shape (batch, 1, ...)."""
        joined = join_fields(condition, self.channel_specs, x)
        is_complete = find_complete_examples(joined, self.channel_specs)
        with torch.autocast(x.device.type, enabled=False) if not x.is_meta else nullcontext():
            estimate = apply_filter(joined, self.estimate_weight)
        return estimate * is_complete, torch.where(is_complete, self.residual_scale, 1.0)


def find_complete_examples(joined: Tensor, specs: FieldSpecs) -> Tensor:
    """Return whether each example of `join_fields` has every field: shape (batch, 1, ...)."""
    ends = accumulate(spec.shape[0] + 1 for spec in specs.values())
    presences = torch.stack([joined[:, end - 1].flatten(1)[:, 0] for end in ends], dim=1)
    return presences.bool().all(1).view(-1, *[1] * (joined.ndim - 1))


def apply_filter(joined: Tensor, weight: Tensor) -> Tensor:
    """Convolve signals or images with `weight`, repeating their edges."""
    margin = weight.shape[-1] // 2
    padded = F.pad(joined, [margin] * 2 * (joined.ndim - 2), mode="replicate")
    return F.conv1d(padded, weight) if joined.ndim == 3 else F.conv2d(padded, weight)
