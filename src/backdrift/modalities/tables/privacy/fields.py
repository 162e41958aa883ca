"""The condition fields of a table's model, which neither store nor log a protected value."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from backdrift.conditioning import ConditionField
from backdrift.conditioning.encoder import FieldSpec
from backdrift.data.fields.base import Field
from backdrift.data.fields.categories import ABSENT, CategoryField
from backdrift.data.fields.texts import TextField
from backdrift.modalities.tables.privacy.protection import RARE_VALUE_TEXT
from backdrift.runtime.logging import logger, suppress_logging


@dataclass(frozen=True, eq=False)
class ProtectedCategoryField(CategoryField):
    """Categories of which any other value counts as `RARE_VALUE_TEXT`, or else as absent."""

    def prepare(self, given: np.ndarray, strict: bool) -> np.ndarray:
        with suppress_logging():
            indices = super().prepare(given, strict=False)
        is_unknown = (indices == ABSENT) & pd.notna(given) & (given != "")
        if not is_unknown.any():
            return indices
        has_placeholder = RARE_VALUE_TEXT in self.categories
        if strict and not has_placeholder and (indices == ABSENT).all():
            return super().prepare(given, strict=True)  # Raises an error that lists the categories.
        if strict:
            logger.info(
                f"The condition {self.name!r} has no category {given[is_unknown][0]!r}, so such "
                f"values count as {RARE_VALUE_TEXT if has_placeholder else 'missing'}."
            )
        replacement = self.categories.index(RARE_VALUE_TEXT) if has_placeholder else ABSENT
        return np.where(is_unknown, replacement, indices)


@dataclass(frozen=True, eq=False)
class ProtectedTextField(TextField):
    """Text whose rare words are ignored."""

    def prepare(self, given: np.ndarray, strict: bool) -> np.ndarray:
        with suppress_logging():
            return super().prepare(given, strict=False)


@dataclass(frozen=True, eq=False)
class WithheldField(Field):
    """A field of which every value is protected. It takes any values, and is always absent.

    Attributes:
        source_type: Its `cell_type`.
    """

    source_type: str

    @property
    def spec(self) -> FieldSpec:
        return FieldSpec("vector", (1,))

    @property
    def cell_type(self) -> str:
        return self.source_type

    def describe(self) -> str:
        return "protected, so ignored"

    def prepare(self, given: np.ndarray, strict: bool) -> np.ndarray:
        return np.zeros((len(given), 1), np.float32)

    def encode(self, values: np.ndarray) -> ConditionField:
        return ConditionField(torch.tensor(values), torch.zeros(len(values), dtype=torch.bool))
