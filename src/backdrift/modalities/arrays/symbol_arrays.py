"""The codec that maps arrays of integers to symbols for categorical diffusion."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from backdrift.data.arrays.layout import Layout
from backdrift.data.dataset import Values, iterate_chunks
from backdrift.modalities.arrays.codec import ArrayCodec
from backdrift.runtime.errors import require
from backdrift.runtime.randomness import RandomStream

MAX_SYMBOLS = 4096
MIN_FULL_UINT8_SYMBOLS = 129
MAX_RANGE_PER_SYMBOL = 1.5


@dataclass(frozen=True, eq=False)
class SymbolArrayCodec(ArrayCodec):
    """Integers as ordered symbols, for categorical diffusion.

    Attributes:
        symbols: The values that the symbols represent, ascending.
    """

    symbols: Tensor

    @classmethod
    def fit(cls, values: Values, layout: Layout) -> Self:
        """Assign a symbol to each distinct entry of `values`, shape (count, *layout.shape)."""
        symbols: np.ndarray = np.empty(0)
        for chunk in iterate_chunks(values):
            symbols = np.union1d(symbols, np.unique(chunk))
            require(
                len(symbols) <= MAX_SYMBOLS and (symbols == symbols.round()).all(),
                f"A categorical process needs integers with at most {MAX_SYMBOLS} distinct "
                "values. Use `process='gaussian'`.",
            )
        # Where most values of a range occur, new data is likely to hold the others.
        if layout.dtype == "uint8" and len(symbols) >= MIN_FULL_UINT8_SYMBOLS:
            symbols = np.arange(256)
        elif symbols[-1] - symbols[0] < MAX_RANGE_PER_SYMBOL * len(symbols):
            symbols = np.arange(symbols[0], symbols[-1] + 1)
        return cls(layout, torch.from_numpy(symbols).long())

    @property
    def symbol_count(self) -> int:
        return len(self.symbols)

    @property
    def has_fixed_encoding(self) -> bool:
        return True

    def get_value_range(self) -> tuple[float, float]:
        return float(self.symbols[0]), float(self.symbols[-1])

    def validate_values(self, values: np.ndarray) -> None:
        unknown = values[~np.isin(values, self.symbols.numpy())]
        require(not len(unknown), f"The model has no symbol for the value {unknown[:1].tolist()}.")

    def encode(self, values: np.ndarray, rng: RandomStream | None = None) -> Tensor:
        integers = np.array(self.layout.to_network(values), dtype=np.int64, order="C")
        return torch.searchsorted(self.symbols, torch.from_numpy(integers))

    def decode(self, x: Tensor) -> np.ndarray:
        return self.layout.from_network(self.symbols[x.cpu()].numpy())
