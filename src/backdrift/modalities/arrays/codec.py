"""The base of the codecs for images, signals and vectors."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from torch import Tensor

from backdrift.data.arrays.layout import Layout
from backdrift.data.codec import Codec


@dataclass(frozen=True, eq=False)
class ArrayCodec(Codec):
    """A codec for arrays of one shape and dtype.

    Attributes:
        palette: Four RGBA values for each index, if the values are palette indices.
        ignores_profiles: Whether the model was trained on pixels without conversion to sRGB.
    """

    layout: Layout
    palette: tuple[int, ...] | None = field(default=None, kw_only=True)
    ignores_profiles: bool = field(default=False, kw_only=True)

    @property
    def encoded_shape(self) -> tuple[int, ...]:
        return self.layout.network_shape

    @property
    def has_8_bit_values(self) -> bool:
        """Whether the values are integers from 0 to 255, in any dtype but bool."""
        low, high = self.get_value_range()
        return not self.is_density and self.layout.dtype != "bool" and low >= 0 and high <= 255

    def describe(self) -> str:
        return self.layout.describe()

    @abstractmethod
    def decode(self, x: Tensor) -> np.ndarray:
        """Return values of shape (batch, *layout.shape), in the layout's dtype."""

    @abstractmethod
    def get_value_range(self) -> tuple[float, float]:
        """Return the minimum and the maximum of the training data, over all channels."""

    @abstractmethod
    def validate_values(self, values: np.ndarray) -> None:
        """Raise an InputError if the model gives any of `values` no probability."""

    def extend_range(self, values: np.ndarray, gaps: np.ndarray) -> Self:
        """Return the codec whose decoded range also covers `values` where `gaps` is false."""
        return self
