"""Apply float64 coefficients to data of any dtype and device.

A coefficient has shape (batch,), or () if the batch shares it. A shared one on the host reaches
the device as a kernel argument, so a sampler's step copies nothing.
"""

import torch
from torch import Tensor

from backdrift.runtime.devices import is_eager_on_cpu


def convert_like(value: Tensor | float, like: Tensor) -> Tensor:
    """Return `value` with the dtype and device of `like`."""
    if not isinstance(value, Tensor):
        return like.new_full((), value)
    if _is_host_scalar(value):
        return like.new_full((), value.item())
    # The dtype changes first, because MPS has no float64.
    return value.to(like.dtype).to(like.device)


def expand_coefficient(coefficient: Tensor, like: Tensor) -> Tensor:
    """Return `coefficient` with shape (batch or 1, 1, ...), to broadcast against `like`."""
    return convert_like(coefficient, like).reshape(-1, *[1] * (like.ndim - 1))


def combine_linearly(p: Tensor, x: Tensor, q: Tensor, y: Tensor) -> Tensor:
    """Return p x + q y, for coefficients `p` and `q` and batches `x` and `y`."""
    if _is_host_scalar(p) and _is_host_scalar(q):
        return torch.add(p.item() * x, y, alpha=q.item())
    return torch.addcmul(expand_coefficient(p, x) * x, expand_coefficient(q, y), y)


def _is_host_scalar(value: Tensor) -> bool:
    return value.ndim == 0 and not value.requires_grad and is_eager_on_cpu(value)
