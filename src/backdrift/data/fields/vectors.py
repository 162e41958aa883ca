"""Numbers and vectors as a condition."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from backdrift.conditioning import ConditionField
from backdrift.conditioning.encoder import FieldSpec
from backdrift.data.dataset import iterate_chunks, sample_examples
from backdrift.data.fields.base import Field
from backdrift.runtime.errors import InputError, require

MAX_SIZE = 2**16
MAX_SAMPLED_VALUES = 2**22
QUANTILE_COUNT = 200
NORMAL_INTERQUARTILE_RANGE = 1.349
LINEAR_RANGE = 2.0
"""Standardized values beyond about this size are compressed logarithmically."""


@dataclass(frozen=True, eq=False)
class VectorField(Field):
    """Real numbers, standardized so that outliers and heavy tails do no harm. NaN is absent.

    Attributes:
        mean, scale: The center and the spread of each entry: float64, shape (size,).
        has_missing_entries: Whether single entries may be NaN. The network then sees which are.
        quantiles: For a single number: equally likely values, from which a range is drawn.
    """

    mean: Tensor
    scale: Tensor
    has_missing_entries: bool = False
    quantiles: Tensor | None = None

    @classmethod
    def fit(cls, name: str, given: np.ndarray) -> Self:
        """Take the statistics of `given`, shape (count,) or (count, size)."""
        values = given.reshape(len(given), -1)
        size = values.shape[1]
        require(
            size <= MAX_SIZE,
            f"The condition {name!r} has {size:,} numbers a row, past the limit of {MAX_SIZE:,}.",
        )
        sample = sample_examples(values, MAX_SAMPLED_VALUES // size).astype(np.float64)
        sample[np.isinf(sample)] = np.nan
        require(not np.isnan(sample).all(), f"The condition {name!r} has no finite value.")
        sample[:, np.isnan(sample).all(0)] = 0
        lower, median, upper = np.nanquantile(sample, [0.25, 0.5, 0.75], axis=0)
        spread = (upper - lower) / NORMAL_INTERQUARTILE_RANGE
        spread = np.where(spread > 0, spread, np.nanstd(sample, axis=0))
        quantiles = None
        if size == 1:
            levels = (np.arange(QUANTILE_COUNT) + 0.5) / QUANTILE_COUNT
            quantiles = torch.from_numpy(np.nanquantile(sample, levels, method="nearest"))
        return cls(
            name,
            torch.from_numpy(median),
            torch.from_numpy(np.where(spread > 0, spread, 1)),
            has_missing_entries=any(
                _find_partial_rows(chunk).any() for chunk in iterate_chunks(values)
            ),
            quantiles=quantiles,
        )

    @property
    def size(self) -> int:
        return len(self.mean)

    @property
    def spec(self) -> FieldSpec:
        return FieldSpec("vector", (2 * self.size if self.has_missing_entries else self.size,))

    @property
    def cell_type(self) -> str:
        return "number"

    def describe(self) -> str:
        return "a number" if self.size == 1 else f"{self.size:,} numbers"

    def add_batch_axis(self, given: np.ndarray) -> np.ndarray:
        return given[None] if given.shape == (self.size,) else given

    def prepare(self, given: np.ndarray, strict: bool) -> np.ndarray:
        require(given.dtype.kind in "biuf", f"The condition {self.name!r} takes only numbers.")
        require(
            given[0].size == self.size,
            f"The condition {self.name!r} has shape {given.shape}, not (count, {self.size}).",
        )
        values = given.reshape(len(given), self.size)
        for chunk in iterate_chunks(values):
            require(not np.isinf(chunk).any(), f"The condition {self.name!r} holds infinity.")
            if not self.has_missing_entries and _find_partial_rows(chunk).any():
                raise InputError(
                    f"A row of the condition {self.name!r} is partly NaN, which none was in "
                    "training. Give the entries as the columns of a table, to omit any of them."
                )
        return values

    def encode(self, values: np.ndarray) -> ConditionField:
        rows = torch.from_numpy(np.array(values, np.float64, order="C"))
        is_missing = rows.isnan()
        standardized = (rows - self.mean) / self.scale
        encoded = (LINEAR_RANGE * torch.asinh(standardized / LINEAR_RANGE)).nan_to_num().float()
        if self.has_missing_entries:
            encoded = torch.cat([encoded, is_missing], dim=1)
        return ConditionField(encoded, ~is_missing.all(1))

    def round_statistics(self) -> Self:
        mean, scale = round_mean_and_scale(self.mean, self.scale)
        return replace(self, mean=mean, scale=scale)

    def format_values(self, values: np.ndarray) -> list[str]:
        if self.size > 1:
            return super().format_values(values)
        return ["" if np.isnan(value) else f"{value:.4g}" for value in values[:, 0].tolist()]


def round_mean_and_scale(mean: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Round `scale` to a power of two, and `mean` to a multiple of that."""
    rounded_scale = scale.log2().round().exp2()
    return (mean / rounded_scale).round() * rounded_scale, rounded_scale


def _find_partial_rows(values: np.ndarray) -> np.ndarray:
    is_missing = np.isnan(values)
    return np.asarray(is_missing.any(1) & ~is_missing.all(1))
