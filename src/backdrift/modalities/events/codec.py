"""The codec for event tables."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from backdrift.data.codec import Codec
from backdrift.modalities.events.regression import MomentRegression
from backdrift.modalities.events.summaries import Summarizer
from backdrift.modalities.events.timeline import CLOCK, DELAY, FIRST_COMMON_GAP, GAP, Timeline
from backdrift.modalities.tables.codec import MIN_PROBABILITY, TableCodec
from backdrift.modalities.tables.columns.marginal import Marginal
from backdrift.modalities.tables.columns.number_formats import NumberFormat
from backdrift.modalities.tables.columns.types import CategoryColumn, NumberColumn
from backdrift.runtime.errors import InputError
from backdrift.runtime.randomness import RandomStream


@dataclass(frozen=True, eq=False)
class EventCodec(Codec):
    """Events as an `EventDiffusion` takes them.

    An example holds a row of `row_codec`, its `compute_ceilings`, the nats that the bound on that
    row omits, and a summary of the entity's earlier events. Its encoding is the encoded row, then
    the summary.

    Attributes:
        table: The columns, formats and rules of the user's table.
        static_columns: Those that are constant within each entity.
        event_counts: The distribution of the number of events in a history.
        time_parts: The distribution of each of the parts that `Timeline.split_times` returns.
        common_gaps: See `Timeline`.
        step_kinds: The kinds of step that samples may take from one event to the next.
        regression: Standardizes the encoded parts; None only until it is fitted.
    """

    table: TableCodec
    time_column: str
    static_columns: tuple[str, ...]
    event_counts: Marginal
    time_parts: tuple[Marginal, ...]
    common_gaps: tuple[float, ...]
    step_kinds: tuple[int, ...]
    regression: MomentRegression | None = None

    @cached_property
    def time_index(self) -> int:
        """The index of the time among the table's modeled columns."""
        return [column.name for column in self.table.modeled_columns].index(self.time_column)

    @cached_property
    def is_static(self) -> np.ndarray:
        """Whether each of the table's modeled columns is constant within an entity."""
        return np.array([c.name in self.static_columns for c in self.table.modeled_columns])

    @cached_property
    def timeline(self) -> Timeline:
        column = self.table.number_columns[self.time_index]
        return Timeline(column, self.table.rules or (), self.common_gaps)

    @cached_property
    def row_codec(self) -> TableCodec:
        """The table that the network models: the time's parts, the other columns and the step."""
        parts = [
            NumberColumn(f"<part {index}>", "float64", None, NumberFormat(), marginal)
            for index, marginal in enumerate(self.time_parts)
        ]
        table = self.table.remainder_codec
        others = [column for column in table.modeled_columns if column.name != self.time_column]
        kinds = tuple(map(str, range(FIRST_COMMON_GAP + len(self.common_gaps))))
        step = CategoryColumn("<step>", "string", None, kinds)
        return replace(table, columns=(*parts, *others, step), schema=None)

    @cached_property
    def summarizer(self) -> Summarizer:
        return Summarizer(self.row_codec, self.timeline, self.time_parts[GAP], self.event_counts)

    @property
    def encoded_shape(self) -> tuple[int, ...]:
        return (self.row_codec.encoded_shape[0] + self.summarizer.size,)

    @property
    def symbol_count(self) -> int:
        return self.row_codec.symbol_count

    def describe(self) -> str:
        return f"histories by {self.table.entity_column} in {self.table.describe()}"

    def create_rows(self, values: np.ndarray, previous_times: np.ndarray) -> np.ndarray:
        """Return the values of `row_codec`, given those of `table` and NaN before a first event."""
        steps, parts = self.timeline.split_times(values[:, self.time_index], previous_times)
        remainders = self.table.rule_set.substitute_remainders(values)
        return np.column_stack([parts, np.delete(remainders, self.time_index, axis=1), steps])

    def restore_times(self, rows: np.ndarray, previous_times: np.ndarray) -> np.ndarray:
        """Invert `create_rows`, except that a derived column still holds its remainder."""
        parts, others, steps = np.split(rows, [len(self.time_parts), -1], axis=1)
        times = self.timeline.join_times(steps[:, 0], parts, previous_times)
        times[~np.isnan(previous_times) & ~np.isin(steps[:, 0], self.step_kinds)] = np.nan
        return np.insert(others, self.time_index, times, axis=1)

    def compute_ceilings(self, previous_times: np.ndarray) -> np.ndarray:
        """Return F(limit) for each part of the next time, shape (events, len(time_parts)).

        A gap is limited by the end of the period, and a delay by the latest time of day. A part g
        is encoded as Φ⁻¹(F(g) / F(limit)), so that the network has no sharp edge to learn.
        """
        ticks, clocks = self.timeline.locate_times(previous_times)
        limits = {GAP: self.timeline.end_tick - ticks}
        if self.timeline.has_clock:
            limits[DELAY] = self.time_parts[CLOCK].high - clocks
        ceilings = np.ones((len(previous_times), len(self.time_parts)))
        for index, limit in limits.items():
            below, within = self.time_parts[index].locate_bins(limit)
            ceilings[:, index] = below + within
        return ceilings

    def decode_rows(self, x: Tensor, summaries: Tensor, previous_times: np.ndarray) -> np.ndarray:
        """Return the values of `row_codec` for a sampler's output, on the CPU."""
        residuals, others = x.tensor_split([len(self.time_parts)], dim=1)
        means, scales = self._predict_moments(summaries)
        scores = _scale_probabilities(
            means + scales * residuals, self.compute_ceilings(previous_times)
        )
        return self.row_codec.decode_values(torch.cat([scores, others], dim=1))

    def encode(self, values: np.ndarray, rng: RandomStream | None = None) -> Tensor:
        rows, ceilings, _, summaries = self._split_examples(values)
        features = torch.tensor(summaries, dtype=torch.float32)
        scores, others = self.row_codec.encode(rows, rng).tensor_split([ceilings.shape[1]], dim=1)
        means, scales = self._predict_moments(features, rows)
        residuals = (_scale_probabilities(scores, 1 / ceilings) - means) / scales
        return torch.cat([residuals.float(), others, features], dim=1)

    def compute_encoding_cost(self, values: np.ndarray, x: Tensor) -> Tensor:
        rows, ceilings, costs, _ = self._split_examples(values)
        bounds = [len(self.time_parts), *self.row_codec.encoded_shape]
        residuals, others, summaries = x.tensor_split(bounds, dim=1)
        means, scales = self._predict_moments(summaries, rows)
        scores = torch.cat([means + scales * residuals, others], dim=1)
        log_jacobians = (scales * torch.tensor(ceilings)).log().sum(1)
        row_costs = self.row_codec.compute_encoding_cost(rows, scores)
        return row_costs + log_jacobians + torch.tensor(costs[:, 0])

    def count_dimensions(self, x: Tensor) -> Tensor:
        return self.table.count_dimensions(x)

    def decode(self, x: Tensor) -> pd.DataFrame:
        raise InputError("An event depends on the earlier ones, so only `sample` decodes events.")

    def _predict_moments(
        self, summaries: Tensor, rows: np.ndarray | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return each part's mean and scale: 0 and 1 where it is NaN in `rows`, and so is noise."""
        part_count = len(self.time_parts)
        if self.regression is None:
            return torch.zeros(part_count), torch.ones(part_count)
        means, scales = self.regression.predict_moments(summaries)
        if rows is None:
            return means, scales
        is_unused = torch.from_numpy(np.isnan(rows[:, :part_count]))
        return means.masked_fill(is_unused, 0), scales.masked_fill(is_unused, 1)

    def _split_examples(self, values: np.ndarray) -> list[np.ndarray]:
        widths = len(self.row_codec.modeled_columns), len(self.time_parts), 1
        return np.split(values, np.cumsum(widths), axis=1)


def _scale_probabilities(scores: Tensor, factors: np.ndarray) -> Tensor:
    """Return Φ⁻¹(factors · Φ(scores)), in float64."""
    probabilities = ndtr(scores.double()) * torch.from_numpy(factors)
    scaled: Tensor = ndtri(probabilities.clamp(MIN_PROBABILITY, 1 - MIN_PROBABILITY))
    return scaled
