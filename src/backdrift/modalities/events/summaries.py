"""Summarize an entity's earlier events in a fixed number of values."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from backdrift.modalities.events.timeline import Timeline
from backdrift.modalities.tables.codec import TableCodec
from backdrift.modalities.tables.columns.marginal import Marginal

MAX_COUNTED_CATEGORIES = 64
"""The summary has the frequencies of this many categories, from the columns with the fewest."""

MAX_NORMAL_SCORE = 4
LOG_SCALE = 0.5
"""Brings logarithms of counts and durations to about unit scale."""

MIN_RELATIVE_DURATION = 1e-4


class Histories(NamedTuple):
    """The state of some histories before their next event. The first axis is the history.

    Attributes:
        event_counts: The length of each whole history.
        event_indices: How many events precede the next one.
        previous_times: NaN before a first event.
        previous_rows: The encoded previous event; ignored before a first event.
        totals: The sum of the terms that `Summarizer.encode_rows` gives the earlier events.
    """

    event_counts: np.ndarray
    event_indices: np.ndarray
    previous_times: np.ndarray
    previous_rows: np.ndarray
    totals: np.ndarray

    def select(self, indices: np.ndarray) -> Histories:
        """Return a copy of some of the histories."""
        return Histories(*(array[indices] for array in self))


@dataclass(frozen=True)
class Summarizer:
    """Computes the network's condition, for training and for sampling alike.

    Attributes:
        codec: Encodes one event.
        gaps: The distribution of the ticks between events.
        event_counts: The distribution of a history's length.
    """

    codec: TableCodec
    timeline: Timeline
    gaps: Marginal
    event_counts: Marginal

    @cached_property
    def size(self) -> int:
        """The number of values in a summary."""
        return self.summarize_histories(self.create_histories(np.ones(1, int))).size

    @cached_property
    def _counted_symbols(self) -> np.ndarray:
        sizes = np.array(self.codec.category_counts)
        order = sizes.argsort(kind="stable")
        return order[sizes[order].cumsum() <= MAX_COUNTED_CATEGORIES]

    def create_histories(self, event_counts: np.ndarray) -> Histories:
        """Return histories of these lengths, before their first event."""
        count = len(event_counts)
        rows, terms = self.encode_rows(np.zeros((1, len(self.codec.modeled_columns))))
        return Histories(
            event_counts,
            event_indices=np.zeros(count, int),
            previous_times=np.full(count, np.nan),
            previous_rows=np.zeros((count, rows.shape[1])),
            totals=np.zeros((count, terms.shape[1])),
        )

    def encode_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the encoded `rows` of `codec`, and each one's terms of `Histories.totals`."""
        number_count = self.codec.number_count
        encoded = self.codec.encode(rows).double().numpy()
        numbers, symbols = np.split(encoded, [number_count], axis=1)
        one_hot = [
            symbols[:, [index]] == np.arange(self.codec.category_counts[index])
            for index in self._counted_symbols
        ]
        return encoded, np.column_stack([numbers, ~np.isnan(rows[:, :number_count]), *one_hot])

    def summarize_histories(self, histories: Histories) -> np.ndarray:
        """Return real features, then the previous event's symbols: shape (histories, size).

        A symbol is its column's number of categories if it is unknown.
        """
        number_count = self.codec.number_count
        counts = histories.event_counts
        indices = histories.event_indices
        is_first = indices[:, None] == 0
        remaining_counts = counts - indices
        sums, present_counts, category_counts = np.split(
            histories.totals, [number_count, 2 * number_count], axis=1
        )
        numbers, symbols = np.split(histories.previous_rows, [number_count], axis=1)
        earlier = [
            *self._describe_remaining_time(histories.previous_times, remaining_counts),
            *self.timeline.compute_features(histories.previous_times),
            numbers,
            sums / present_counts.clip(1),
            category_counts / indices[:, None].clip(1),
        ]
        return np.column_stack(
            [
                is_first,
                remaining_counts == 1,
                indices / counts,
                LOG_SCALE * np.log1p(indices),
                LOG_SCALE * np.log(remaining_counts),
                _compute_normal_scores(self.event_counts, counts.astype(float)),
                np.where(is_first, 0, np.column_stack(earlier)),
                np.where(is_first | (symbols < 0), self.codec.category_counts, symbols),
            ]
        )

    def _describe_remaining_time(
        self, times: np.ndarray, remaining_counts: np.ndarray
    ) -> list[np.ndarray]:
        """Return the time until the period ends, and the largest and mean gap that fit into it."""
        timeline = self.timeline
        duration = (timeline.end - timeline.column.marginal.low) or 1
        fractions = ((timeline.end - times) / duration).clip(MIN_RELATIVE_DURATION, 1)
        ticks = (timeline.end_tick - timeline.locate_times(times)[0]).clip(0)
        return [
            LOG_SCALE * np.log(fractions),
            _compute_normal_scores(self.gaps, ticks),
            _compute_normal_scores(self.gaps, ticks / (remaining_counts + 1)),
        ]


def _compute_normal_scores(marginal: Marginal, values: np.ndarray) -> np.ndarray:
    below, within = marginal.locate_cells(values)
    return np.asarray(ndtri(below + within / 2).clip(-MAX_NORMAL_SCORE, MAX_NORMAL_SCORE))
