"""An embedding lookup whose compiled backward pass keeps torch's own kernel.

With deterministic algorithms, Inductor would use `index_put_`, which adds duplicate indices one by
one. Half of a masked batch is a single index.
"""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F


def embed_symbols(indices: Tensor, table: Tensor) -> Tensor:
    """Return `table[indices]`, for a `table` of shape (symbols, width)."""
    if not torch.compiler.is_compiling():
        return F.embedding(indices, table)
    embedded: Tensor = _Embedding.apply(indices, table)
    return embedded


@torch.library.custom_op("backdrift::sum_by_index", mutates_args=())
def _sum_by_index(gradient: Tensor, indices: Tensor, symbol_count: int) -> Tensor:
    sums: Tensor = torch.ops.aten.embedding_dense_backward(
        gradient, indices, symbol_count, -1, False
    )
    return sums


@_sum_by_index.register_fake
def _allocate_sums(gradient: Tensor, indices: Tensor, symbol_count: int) -> Tensor:
    return gradient.new_empty(symbol_count, gradient.shape[-1])


class _Context(Protocol):
    saved_tensors: tuple[Tensor, Tensor]

    def save_for_backward(self, *tensors: Tensor) -> None: ...


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(context: _Context, indices: Tensor, table: Tensor) -> Tensor:
        context.save_for_backward(indices, table)
        return F.embedding(indices, table)

    @staticmethod
    def backward(context: _Context, gradient: Tensor) -> tuple[None, Tensor]:
        indices, table = context.saved_tensors
        return None, _sum_by_index(gradient, indices, len(table))
