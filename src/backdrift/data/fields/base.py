"""The interface of one named field of a condition."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

import numpy as np

from backdrift.conditioning import ConditionField
from backdrift.conditioning.encoder import FieldSpec
from backdrift.data.dataset import Values


@dataclass(frozen=True, eq=False)
class Field(ABC):
    """Converts a field's values: first to a compact form, then batch by batch to tensors.

    A field is a dataclass of plain values and tensors, which is how a run saves it.
    """

    name: str

    @property
    @abstractmethod
    def spec(self) -> FieldSpec:
        """What a network must know of the field."""

    @property
    @abstractmethod
    def cell_type(self) -> str:
        """How to read the field from a table: "number", "category", "text" or "image"."""

    @abstractmethod
    def describe(self) -> str:
        """Say what the values are, in a few words."""

    @abstractmethod
    def prepare(self, given: np.ndarray, strict: bool) -> Values:
        """Validate the user's values, and return them as a `Dataset` holds them.

        Args:
            given: One row for each example: numbers, strings, or `ImageEntry` objects.
            strict: Refuse a value that training never saw, instead of making it absent.
        """

    @abstractmethod
    def encode(self, values: np.ndarray) -> ConditionField:
        """Return the tensors for a batch of prepared values."""

    def add_batch_axis(self, given: np.ndarray) -> np.ndarray:
        """Return the user's values with one row for each condition, if they are a single one."""
        return given

    def round_statistics(self) -> Self:
        """Return the field with statistics too coarse to equal any one example's values."""
        return self

    def format_values(self, values: np.ndarray) -> list[str]:
        """Return prepared values as text, for a report."""
        return [self.describe()] * len(values)
