"""Tensor operations that the kernels, the losses and the samplers share."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from backdrift.runtime.devices import is_eager_on_cpu

type AutogradContext = Any
"""The first argument of a `torch.autograd.Function`, which torch leaves untyped."""

PAD = -1
"""Marks padding, which is never corrupted, costs nothing and stays as it is in samples."""

CPU_CHUNK_ELEMENTS = 2**18
"""Float64 work is split into chunks of about this size, which fit a CPU's cache."""
ACCELERATOR_CHUNK_ELEMENTS = 2**24


def split_rows(x: Tensor, row_size: int) -> list[slice]:
    """Split the first axis of `x` into chunks, given that a row needs `row_size` elements."""
    limit = CPU_CHUNK_ELEMENTS if is_eager_on_cpu(x) else ACCELERATOR_CHUNK_ELEMENTS
    row_count = max(1, limit // max(1, row_size))
    return [slice(start, start + row_count) for start in range(0, max(1, len(x)), row_count)]


def flatten_examples(x: Tensor) -> Tensor:
    """Reshape (batch, ...) to (batch, positions)."""
    return x.reshape(len(x), -1)


def copy_to(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`. A copy from the host does not wait for the device."""
    return tensor.to(device, non_blocking=tensor.is_cpu)


def find_indices(mask: Tensor, count: int) -> Tensor:
    """Return the flat indices of the `count` true entries of `mask`, with no read-back."""
    return mask.flatten().nonzero_static(size=count)[:, 0]


def gather_last(values: Tensor, index: Tensor) -> Tensor:
    """Return values[..., index], with one index for each row."""
    return values.gather(-1, index[..., None]).squeeze(-1)


def compute_relative_entropy(q: Tensor, p: Tensor) -> Tensor:
    """Return q log(q/p) entrywise. Where q is 0, so are the value and its gradient in p."""
    return torch.xlogy(q, q) - q * p.where(q > 0, 1).log()


def compute_cross_entropy(logits: Tensor, targets: Tensor, is_scored: Tensor) -> Tensor:
    """Return -log softmax(logits)[targets] where `is_scored` and 0 elsewhere."""
    flat_targets = targets.where(is_scored, PAD).flatten()
    nll = cross_entropy(logits.flatten(0, 1), flat_targets, ignore_index=PAD, reduction="none")
    return nll.view(targets.shape)
