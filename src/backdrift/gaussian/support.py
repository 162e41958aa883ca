"""The exact denoiser of data that takes only a few distinct values."""

import torch
from torch import Tensor

from backdrift.gaussian.coefficients import convert_like, expand_coefficient
from backdrift.gaussian.schedules import scales


def compute_posterior_mean(values: Tensor, log_prior: Tensor, x0: Tensor, t: Tensor) -> Tensor:
    """Return E[x_0 | x_t] under a prior of K point masses and a standard normal component.

    The network's x̂_0 = a x_t - b v̂ gives the posterior N(x̂_0, b²) under a standard normal prior.
    Exchanging that prior gives value l_k the weight π_k N(l_k; x̂_0, b²) / N(l_k; 0, 1), and x̂_0
    itself the weight π_{K+1}. With v̂ = 0 this is Bayes' rule for independent dimensions, so the
    network has to learn only their dependence.

    Args:
        values: The l_k, shape (K, ...), where each broadcasts against one example.
        log_prior: log π_k, shape (K + 1, ...), which broadcasts likewise.
        x0: The network's x̂_0, shape (batch, channels, ...).
        t: Log-SNR, shape (batch,) or ().
    """
    values = convert_like(values, x0)[:, None]
    log_prior = convert_like(log_prior, x0)[:, None]
    b = expand_coefficient(scales(t)[1], x0)
    offsets = values - x0
    logits = log_prior[:-1] + values**2 / 2 - (offsets / b) ** 2 / 2
    normal_logit = (log_prior[-1:] + b.log()).expand(1, *x0.shape)
    weights = torch.cat([logits, normal_logit]).softmax(0)
    return x0 + (weights[:-1] * offsets).sum(0)
