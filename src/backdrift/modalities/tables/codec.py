"""The codec for tables."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from backdrift.data.codec import Codec
from backdrift.modalities.tables.columns.placeholders import add_placeholder_columns
from backdrift.modalities.tables.columns.schema import SourceColumn
from backdrift.modalities.tables.columns.types import (
    UNSEEN,
    CategoryColumn,
    Column,
    ModeledColumn,
    NumberColumn,
)
from backdrift.modalities.tables.columns.values import select_modeled
from backdrift.modalities.tables.inference.formats import KINDS
from backdrift.modalities.tables.rules.base import Rule
from backdrift.modalities.tables.rules.derivations import Derivation
from backdrift.modalities.tables.rules.enforcement import RuleSet
from backdrift.runtime.errors import require
from backdrift.runtime.randomness import RandomStream

MIN_PROBABILITY = 1e-12
"""Keeps the normal quantile of a probability finite."""


@dataclass(frozen=True, eq=False)
class TableCodec(Codec):
    """Rows as a `TableDiffusion` takes them.

    A Dataset's values hold the numbers, then the categories. An encoded row holds each number as
    a standard normal one, the categories, and a flag for each number that can be missing.

    Attributes:
        missing_markers: The cells that mean a missing value in every column.
        separator, encoding: Those of the delimited text that samples are written as.
        row_count: How many rows the codec was fitted to.
        schema: The label and dtype of each column, if the training data had types.
        min_count: How many subjects must hold a stored value; None in a run that predates it.
        entity_column: The column that the user named as each row's subject.
        key_columns: The columns that together identify a subject; None if each row is one.
        rules: What every sample satisfies; None in a run that predates rules.
        derivations: The columns that are encoded as a remainder, such as an end as a duration.
    """

    columns: tuple[Column, ...]
    missing_markers: tuple[str, ...]
    separator: str
    encoding: str
    row_count: int
    schema: tuple[SourceColumn, ...] | None = None
    min_count: int | None = None
    entity_column: str | None = None
    key_columns: tuple[str, ...] | None = None
    rules: tuple[Rule, ...] | None = None
    derivations: tuple[Derivation, ...] = ()

    @cached_property
    def rule_set(self) -> RuleSet:
        """The rules and derivations, bound to the modeled columns."""
        return RuleSet(self.modeled_columns, self.rules or (), self.derivations)

    @cached_property
    def remainder_codec(self) -> Self:
        """The codec, without rules, of the table in which derived columns hold their remainders."""
        marginals = {derived.rule.names[0]: derived.marginal for derived in self.derivations}
        columns = tuple(
            replace(column, marginal=marginals[column.name])
            if isinstance(column, NumberColumn) and column.name in marginals
            else column
            for column in self.columns
        )
        return replace(self, columns=columns, rules=None, derivations=())

    @cached_property
    def number_columns(self) -> list[NumberColumn]:
        """The numbers as the network models them: a derived one has its remainder's marginal."""
        return [
            column for column in self.remainder_codec.columns if isinstance(column, NumberColumn)
        ]

    @cached_property
    def modeled_columns(self) -> list[ModeledColumn]:
        """The columns of a Dataset's values."""
        return select_modeled(self.columns)

    @cached_property
    def source_columns(self) -> dict[str, SourceColumn]:
        """The entries of `schema`, by column name."""
        names = (column.name for column in self.columns)
        return dict(zip(names, self.schema or (), strict=False))

    @cached_property
    def optional_indices(self) -> list[int]:
        """The indices of the numbers that can be missing."""
        return [
            i for i, column in enumerate(self.number_columns) if column.missing_text is not None
        ]

    @property
    def number_count(self) -> int:
        """How many leading columns of an encoded row are numbers."""
        return len(self.number_columns)

    @cached_property
    def category_counts(self) -> tuple[int, ...]:
        """How many values each encoded symbol takes."""
        counts = (len(c.values) for c in self.modeled_columns if isinstance(c, CategoryColumn))
        return (*counts, *[2] * len(self.optional_indices))

    @property
    def encoded_shape(self) -> tuple[int, ...]:
        return (self.number_count + len(self.category_counts),)

    @property
    def symbol_count(self) -> int:
        return max(self.category_counts, default=1)

    def describe(self) -> str:
        kinds = [column.kind for column in self.columns]
        counts = ", ".join(f"{kinds.count(kind)} {kind}" for kind in KINDS if kind in kinds)
        return f"rows of {len(kinds)} columns ({counts})"

    def _locate_numbers(self, values: np.ndarray, use_bins: bool = False) -> tuple[Tensor, Tensor]:
        """Return the probability below and within each number's cell, or its bin."""
        values = self.rule_set.substitute_remainders(values)
        probabilities = np.empty((2, len(values), self.number_count))
        for index, column in enumerate(self.number_columns):
            rows, distinct = pd.factorize(values[:, index], use_na_sentinel=False)
            marginal = column.marginal
            locate = marginal.locate_bins if use_bins else marginal.locate_cells
            probabilities[:, :, index] = np.take(locate(distinct), rows, axis=1)
        return torch.from_numpy(probabilities[0]), torch.from_numpy(probabilities[1])

    def encode(self, values: np.ndarray, rng: RandomStream | None = None) -> Tensor:
        below, within = self._locate_numbers(values, use_bins=True)
        probabilities = below + within * (0.5 if rng is None else rng.uniform(below.shape))
        symbols = np.nan_to_num(values[:, self.number_count :], nan=UNSEEN)
        symbols_and_flags = torch.from_numpy(
            np.c_[symbols, np.isnan(values[:, self.optional_indices])]
        )
        return torch.cat(
            [ndtri(probabilities.clamp(MIN_PROBABILITY, 1 - MIN_PROBABILITY)), symbols_and_flags],
            dim=1,
        ).float()

    def compute_encoding_cost(self, values: np.ndarray, x: Tensor) -> Tensor:
        """Return the dequantizer's log-density, and the cost of whatever training never saw."""
        log_normal = -(x[:, : self.number_count].double().square() + math.log(2 * math.pi)) / 2
        is_unseen = np.isnan(values)
        is_unseen[:, self.optional_indices] = False
        is_unseen[:, self.number_count :] |= values[:, self.number_count :] == UNSEEN
        escape_costs = -np.log(np.where(is_unseen, 1, self.row_count) / (self.row_count + 1)).sum(1)
        for column, indices in zip(self.modeled_columns, values.T, strict=True):
            if isinstance(column, CategoryColumn):
                escape_costs += column.compute_placeholder_cost(indices)
        for derivation in self.derivations:
            escape_costs += derivation.compute_cost(self.modeled_columns, values, self.row_count)
        return (log_normal - self._locate_numbers(values)[1].log()).sum(1) + torch.from_numpy(
            escape_costs
        )

    def count_dimensions(self, x: Tensor) -> Tensor:
        return torch.full((len(x),), len(self.modeled_columns))

    def decode_values(self, x: Tensor) -> np.ndarray:
        """Return a Dataset's values, shape (batch, len(modeled_columns)), for encoded rows."""
        require(x.isfinite().all(), "The network gave NaN or infinity, so there are no samples.")
        x = x.cpu().double()
        values = x[:, : len(self.modeled_columns)].numpy().copy()
        probabilities = ndtr(x).numpy()
        for index, column in enumerate(self.number_columns):
            values[:, index] = column.marginal.compute_quantiles(probabilities[:, index])
        is_missing = x[:, len(self.modeled_columns) :].numpy() == 1
        values[:, self.optional_indices] = np.where(
            is_missing, np.nan, values[:, self.optional_indices]
        )
        self.rule_set.restore_derived_cells(values, values.copy(), np.ones(values.shape, bool))
        return values

    def create_frame(self, values: np.ndarray, rng: RandomStream) -> pd.DataFrame:
        """Return a Dataset's values in the user's form. `rng` draws the identifiers."""
        drawn = {
            c.name: c.to_series(v) for c, v in zip(self.modeled_columns, values.T, strict=True)
        }
        series = add_placeholder_columns(self.columns, drawn, rng)
        if self.schema is None:
            return pd.DataFrame(series)
        pairs = list(zip(self.columns, self.schema, strict=True))
        frame = pd.DataFrame(
            {c.name: source.convert_series(series[c.name], c) for c, source in pairs}
        )
        frame.columns = pd.Index([source.parse_label(c.name) for c, source in pairs])
        return frame

    def decode(self, x: Tensor) -> pd.DataFrame:
        return self.create_frame(self.decode_values(x), RandomStream("decode"))
