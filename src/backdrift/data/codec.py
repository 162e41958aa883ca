"""The interface between a kind of data and the tensors that a process takes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from backdrift.data.splits import MIN_SPLIT_SIZE
from backdrift.runtime.randomness import RandomStream

type Samples = Any
"""Examples in the user's own form: an array, a list of strings or a DataFrame."""


@dataclass(frozen=True, eq=False)
class Codec(ABC):
    """Encodes a batch of a Dataset's values, decodes samples, and gives the log-Jacobian.

    A codec is a dataclass of plain values and tensors, which is how a run saves it.

    Attributes:
        min_split_size: The fewest examples from which some are held out.
        splits_duplicates: Whether equal examples may lie on both sides of the validation split.
    """

    min_split_size: int = field(default=MIN_SPLIT_SIZE, kw_only=True)
    splits_duplicates: bool = field(default=False, kw_only=True)

    @property
    @abstractmethod
    def encoded_shape(self) -> tuple[int, ...]:
        """The shape of one encoded example; for sequences, of the longest."""

    @property
    def symbol_count(self) -> int:
        """How many values an encoded symbol takes; 0 for real numbers."""
        return 0

    @property
    def is_density(self) -> bool:
        """Whether a likelihood is a density, and so depends on the data's units."""
        return False

    @property
    def padding_value(self) -> int | None:
        """What follows a sequence that is shorter than its batch; None if all have one shape."""
        return None

    @property
    def has_fixed_encoding(self) -> bool:
        """Whether an example's encoding may be cached: it has no noise, padding or loss mask."""
        return False

    @abstractmethod
    def describe(self) -> str:
        """Say what the examples are, in a few words."""

    @abstractmethod
    def encode(self, values: np.ndarray, rng: RandomStream | None = None) -> Tensor:
        """Return the process's input, shape (batch, *encoded_shape).

        Args:
            values: A batch of a Dataset's values.
            rng: Draws any dequantization noise. Without it the result is deterministic.
        """

    @abstractmethod
    def decode(self, x: Tensor) -> Samples:
        """Convert a batch of the process's output to the user's form."""

    def compute_encoding_cost(self, values: np.ndarray, x: Tensor) -> Tensor:
        """Return the nats that turn a bound on `x` into one on `values`: float64, (batch,)."""
        return torch.zeros(len(x), dtype=torch.float64)

    def compute_loss_mask(self, values: np.ndarray) -> Tensor | None:
        """Return where the training loss covers the encoded values; None means everywhere."""
        return None

    def count_dimensions(self, x: Tensor) -> Tensor:
        """Return how many values each encoded example has, without padding: shape (batch,)."""
        return torch.full((len(x),), x[0].numel())
