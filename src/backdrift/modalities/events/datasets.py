"""Read an event table, order its rows by entity and time, and make an example of each event."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from backdrift.data.cache import concatenate_to_memmap
from backdrift.data.dataset import Dataset, Rows, iterate_chunks
from backdrift.data.sources import Source
from backdrift.data.tables.table import Table
from backdrift.modalities.events.codec import EventCodec
from backdrift.modalities.events.summaries import Histories
from backdrift.modalities.tables.codec import MIN_PROBABILITY
from backdrift.modalities.tables.columns.values import read_values
from backdrift.modalities.tables.datasets import TableDataset
from backdrift.modalities.tables.privacy.subjects import read_with_subjects
from backdrift.runtime.errors import require

CHUNK_CELL_COUNT = 2**18


@dataclass(frozen=True)
class EventOrder:
    """The rows of a table by entity, then by time. Events at one time keep their order.

    Attributes:
        rows: The index of each event's row, shape (events,).
        event_counts: Shape (entities,).
    """

    rows: np.ndarray
    event_counts: np.ndarray

    @classmethod
    def from_dataset(cls, dataset: TableDataset, time_index: int) -> Self:
        times = [chunk[:, time_index].copy() for chunk in iterate_chunks(dataset.values)]
        counts = np.bincount(dataset.subjects)
        return cls(np.lexsort([np.concatenate(times), dataset.subjects]), counts[counts > 0])

    def iterate_chunks(self, column_count: int) -> Iterator[EventOrder]:
        """Yield runs of whole histories that are small enough to copy."""
        starts = np.r_[0, self.event_counts.cumsum()]
        row_count = math.ceil(CHUNK_CELL_COUNT / column_count)
        firsts = starts.searchsorted(np.arange(0, len(self.rows), row_count))
        for first, stop in pairwise(np.union1d(firsts, [len(self.event_counts)])):
            yield EventOrder(self.rows[starts[first] : starts[stop]], self.event_counts[first:stop])

    def compute_event_indices(self) -> np.ndarray:
        """Return each event's index within its history."""
        starts = self.event_counts.cumsum() - self.event_counts
        return np.asarray(np.arange(len(self.rows)) - starts.repeat(self.event_counts))

    def shift_values(self, values: np.ndarray) -> np.ndarray:
        """Return the previous event's entry of `values` for each event; NaN for a first event."""
        shifted = np.roll(values, 1, axis=0)
        shifted[self.compute_event_indices() == 0] = np.nan
        return shifted


def find_changes(values: np.ndarray, previous_values: np.ndarray) -> np.ndarray:
    """Return where two arrays differ. A missing value equals another."""
    is_missing = np.isnan(values) & np.isnan(previous_values)
    return np.asarray((values != previous_values) & ~is_missing)


def require_filled_column(is_filled: object, parameter: str, name: str) -> None:
    """Raise an InputError unless every event has a value in the column that `parameter` names."""
    require(
        is_filled,
        f"Some rows have no value in `{parameter}={name!r}`, so they belong to no history. "
        "Complete or remove those rows.",
    )


def read_events(codec: EventCodec, source: Source, has_keys: bool = False) -> TableDataset:
    """Read the rows of `source`. With `has_keys`, `names` holds their entity and time cells."""
    table = codec.table
    entity_column = str(table.entity_column)
    keys = []

    def convert_part(part: Table) -> np.ndarray:
        cells = [part.cells[part.find_name(name)] for name in (entity_column, codec.time_column)]
        values = read_values(part, table.modeled_columns, table.missing_markers)
        require_filled_column(all(map(str.strip, cells[0])), "entity_column", entity_column)
        has_times = not np.isnan(values[:, codec.time_index]).any()
        require_filled_column(has_times, "time_column", codec.time_column)
        if has_keys:
            keys.append(np.stack(cells, axis=1))
        return values

    values, subjects = read_with_subjects(source, table.key_columns, convert_part)
    return TableDataset(values, names=np.concatenate(keys) if keys else None, subjects=subjects)


def extract_examples(codec: EventCodec, dataset: TableDataset) -> Dataset:
    """Return the values that `codec` encodes, with one example for each row of `dataset`."""
    if not len(dataset):
        return dataset
    order = EventOrder.from_dataset(dataset, codec.time_index)
    examples = concatenate_to_memmap(
        _create_examples(codec, dataset.values[chunk.rows], chunk)
        for chunk in order.iterate_chunks(len(codec.table.modeled_columns))
    )
    return Dataset(Rows(examples, order.rows.argsort()), names=dataset.names)


def _create_examples(codec: EventCodec, values: np.ndarray, order: EventOrder) -> np.ndarray:
    """Return the examples of whole histories, whose rows `values` holds in `order`."""
    indices = order.compute_event_indices()
    previous_values = order.shift_values(values)
    previous_times = previous_values[:, codec.time_index]
    rows = codec.create_rows(values, previous_times)
    encoded, terms = codec.summarizer.encode_rows(rows)
    totals = terms.cumsum(0) - terms
    histories = Histories(
        order.event_counts.repeat(order.event_counts),
        indices,
        previous_times,
        order.shift_values(encoded),
        totals - totals[np.arange(len(values)) - indices],
    )

    ceilings, exceeded_counts = _select_ceilings(codec, rows, previous_times)
    unused_counts = _clear_static_cells(codec, rows, indices > 0)
    change_counts = find_changes(values, previous_values)[:, codec.is_static].sum(1) * (indices > 0)
    is_off_calendar = ~codec.timeline.is_allowed_day(values[:, codec.time_index])

    # As in a table, what no sample contains costs log(row_count), which `row_codec` charges for
    # each unused number too.
    table = codec.table
    unseen_counts = exceeded_counts + change_counts + is_off_calendar - unused_counts
    costs = unseen_counts * math.log(table.row_count)
    _, length_probabilities = codec.event_counts.locate_cells(order.event_counts.astype(float))
    costs[indices == 0] -= np.log(length_probabilities)
    for derivation in table.derivations:
        costs += derivation.compute_cost(table.modeled_columns, values, table.row_count)
    return np.column_stack([rows, ceilings, costs, codec.summarizer.summarize_histories(histories)])


def _select_ceilings(
    codec: EventCodec, rows: np.ndarray, previous_times: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the ceilings, with 1 where unused or exceeded, and how many each row exceeds."""
    ceilings = codec.compute_ceilings(previous_times)
    parts = rows[:, : len(codec.time_parts)]
    floors = [m.locate_bins(part)[0] for m, part in zip(codec.time_parts, parts.T, strict=True)]
    is_exceeded = np.stack(floors, axis=1) > ceilings - MIN_PROBABILITY
    return np.where(np.isnan(parts) | is_exceeded, 1, ceilings), is_exceeded.sum(1)


def _clear_static_cells(codec: EventCodec, rows: np.ndarray, is_later: np.ndarray) -> np.ndarray:
    """Leave nothing to predict in the static cells of later events, in place.

    Returns:
        For each row, how many numbers are unused: NaN, and so encoded as noise, without a flag.
    """
    row_codec = codec.row_codec
    unused_counts: np.ndarray = np.isnan(rows[:, : len(codec.time_parts)]).sum(1)
    for index, column in enumerate(row_codec.modeled_columns):
        if column.name in codec.static_columns:
            is_number = index < row_codec.number_count
            rows[is_later, index] = np.nan if is_number else 0
            unused_counts[is_later] += is_number and column.missing_text is None
    return unused_counts
