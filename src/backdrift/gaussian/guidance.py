"""Guidance wraps a network or a denoiser, so every sampler gets it.

The scale γ is 0 for unconditional and 1 for plain conditional samples; more sharpens.
"""

from dataclasses import replace

import torch
from torch import Tensor

from backdrift.conditioning import NetworkCondition
from backdrift.gaussian.coefficients import expand_coefficient
from backdrift.gaussian.predictions import Estimate
from backdrift.gaussian.schedules import scales
from backdrift.network_protocol import Network, call_with_and_without_condition
from backdrift.process import Denoiser


def apply_classifier_free_guidance(network: Network, scale: float) -> Network:
    """Return the network u + γ (c - u) (Ho and Salimans 2022, with γ = 1 + w).

    Args:
        network: Gives the conditional output c and the unconditional u in one batched call.
        scale: γ.
    """

    def call_guided_network(x: Tensor, time: Tensor, condition: NetworkCondition) -> Tensor:
        conditional, unconditional = call_with_and_without_condition(network, x, time, condition)
        guided = torch.lerp(unconditional, conditional, scale)
        # Channels after the data's hold a learned variance, which is not extrapolated.
        unguided = conditional if scale else unconditional
        channel_count = x.shape[1]
        return torch.cat([guided[:, :channel_count], unguided[:, channel_count:]], dim=1)

    return call_guided_network


def apply_classifier_guidance(
    denoiser: Denoiser[Estimate], log_prob: Denoiser[Tensor], scale: float
) -> Denoiser[Estimate]:
    """Add γ ∇ log p(y | x_t) to the score (Dhariwal and Nichol 2021, eq. 14).

    Args:
        denoiser: The unconditional denoiser.
        log_prob: Returns log p(y | x_t), shape (batch,), differentiably in x_t.
        scale: γ.
    """

    def predict_estimate(xt: Tensor, t: Tensor) -> Estimate:
        with torch.enable_grad():
            x = xt.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(log_prob(x, t).sum(), x)
        estimate = denoiser(xt, t)
        a, b = scales(t)
        # Pure noise is independent of the label, so at a = 0 the shift is 0 / 0; skip it.
        shift = expand_coefficient(torch.where(a > 0, scale * b / a, 0), xt) * gradient
        return replace(
            estimate,
            x0=estimate.x0 + expand_coefficient(b, xt) * shift,
            eps=estimate.eps - expand_coefficient(a, xt) * shift,
        )

    return predict_estimate
