"""The role of each column of a series: a channel, known in advance, or static."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from backdrift.modalities.tables.codec import TableCodec
from backdrift.modalities.tables.columns.types import CategoryColumn, NumberColumn
from backdrift.networks.series import NO_SYMBOL


@dataclass(frozen=True, eq=False)
class ColumnLayout:
    """Indices refer to `table.modeled_columns`: the numbers, then the categories.

    The model draws the channels. Their symbols are the categories, then a flag for each number
    that is often exactly zero. The other columns are covariates.

    Attributes:
        known_names: The columns that are known in advance.
        static_names: The columns that are constant within each series, modeled or not.
        has_zero_flag: For each numeric channel.
        is_nonnegative: For each numeric channel, whether no training value was below zero.
    """

    table: TableCodec
    known_names: tuple[str, ...]
    static_names: tuple[str, ...]
    has_zero_flag: tuple[bool, ...] = ()
    is_nonnegative: tuple[bool, ...] = ()

    @property
    def column_count(self) -> int:
        return len(self.table.modeled_columns)

    @cached_property
    def known_indices(self) -> list[int]:
        return self._find_indices(self.known_names)

    @cached_property
    def static_indices(self) -> list[int]:
        return self._find_indices(self.static_names)

    @cached_property
    def channel_indices(self) -> list[int]:
        covariates = {*self.known_indices, *self.static_indices}
        return [index for index in range(self.column_count) if index not in covariates]

    @cached_property
    def number_indices(self) -> list[int]:
        """The numeric channels."""
        return [index for index in self.channel_indices if index < self.table.number_count]

    @cached_property
    def category_indices(self) -> list[int]:
        """The categorical channels."""
        return self.channel_indices[len(self.number_indices) :]

    @cached_property
    def flag_indices(self) -> list[int]:
        """The numeric channels that have a zero flag."""
        pairs = zip(self.number_indices, self.has_zero_flag, strict=True)
        return [index for index, has_flag in pairs if has_flag]

    @cached_property
    def covariate_number_indices(self) -> list[int]:
        return [i for i in range(self.table.number_count) if i not in self.number_indices]

    @cached_property
    def covariate_category_indices(self) -> list[int]:
        indices = range(self.table.number_count, self.column_count)
        return [index for index in indices if index not in self.category_indices]

    @cached_property
    def precision(self) -> Tensor:
        """The distance between the values of each numeric channel; 0 for full precision."""
        steps = [self.get_number(index).marginal.step for index in self.number_indices]
        return torch.tensor(steps, dtype=torch.float64)

    @property
    def symbol_sizes(self) -> tuple[int, ...]:
        """How many values each symbol of the channels takes."""
        sizes = (len(self.get_category(i).present_values) for i in self.category_indices)
        return (*sizes, *[2] * len(self.flag_indices))

    @property
    def input_sizes(self) -> tuple[int, ...]:
        """The same for the network's inputs: the latest symbols, the next ones, and covariates."""
        sizes = (len(self.get_category(index).values) for index in self.covariate_category_indices)
        return (*self.symbol_sizes, *self.symbol_sizes, *sizes)

    def get_number(self, index: int) -> NumberColumn:
        return self.table.number_columns[index]

    def get_category(self, index: int) -> CategoryColumn:
        column = self.table.modeled_columns[index]
        assert isinstance(column, CategoryColumn)
        return column

    def extract_symbols(self, values: Tensor) -> Tensor:
        """Return the symbols of values of shape (..., columns), with `NO_SYMBOL` for NaN."""
        missing_counts = [self.get_category(i).missing_count for i in self.category_indices]
        categories = values[..., self.category_indices] - values.new_tensor(missing_counts)
        flagged = values[..., self.flag_indices]
        flags = (flagged == 0).to(values).where(flagged.isfinite(), torch.nan)
        return torch.cat([categories, flags], dim=-1).nan_to_num(NO_SYMBOL).long()

    def join_values(self, numbers: Tensor, symbols: Tensor, has_negatives: Tensor) -> np.ndarray:
        """Return the channels, shape (batch, steps, channels), rounded as the training data is.

        Args:
            numbers: float64, shape (batch, steps, numeric channels).
            symbols: As from `extract_symbols`.
            has_negatives: Whether a known value of each window and channel is below zero.
        """
        has_flag = torch.tensor(self.has_zero_flag, dtype=torch.bool)
        is_bounded = torch.tensor(self.is_nonnegative, dtype=torch.bool) & ~has_negatives
        # The flag alone decides whether such a value is zero.
        least_positive = self.precision.where(self.precision > 0, numbers.abs() / 2)
        numbers = numbers.where(~is_bounded, numbers.maximum(least_positive * has_flag))
        channels = numbers.numpy()
        for channel, index in enumerate(self.number_indices):
            marginal = self.get_number(index).marginal
            channels[..., channel] = marginal.round_to_grid(channels[..., channel]) + 0.0
        category_count = len(self.category_indices)
        flagged = numbers[..., has_flag].masked_fill(symbols[..., category_count:] == 1, 0)
        numbers[..., has_flag] = flagged
        missing_counts = [self.get_category(i).missing_count for i in self.category_indices]
        categories = symbols[..., :category_count] + numbers.new_tensor(missing_counts)
        return torch.cat([numbers, categories], dim=2).numpy()

    def clip_to_range(self, channels: np.ndarray) -> None:
        """Limit the result of `join_values` to the stored ranges, in place. Flagged zeros stay."""
        for channel, index in enumerate(self.number_indices):
            marginal = self.get_number(index).marginal
            values = channels[..., channel]
            is_kept = (values == 0) & self.has_zero_flag[channel]
            values[:] = np.where(is_kept, 0, values.clip(marginal.low, marginal.high))

    def spread_static(self, values: Tensor) -> Tensor:
        """Return windows in which each static column has its value at every step."""
        static = values[..., self.static_indices].nanmedian(1, keepdim=True).values
        spread = values.clone()
        spread[..., self.static_indices] = static
        return spread

    def _find_indices(self, names: Collection[str]) -> list[int]:
        return [i for i, column in enumerate(self.table.modeled_columns) if column.name in names]
