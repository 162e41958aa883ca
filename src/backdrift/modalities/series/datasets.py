"""Series on a grid with one row for each step, and the windows that a model sees of them."""

import hashlib
import math
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from backdrift.data.dataset import Dataset
from backdrift.data.tables.table import Table
from backdrift.modalities.series.times.column import TimeColumn

VALIDATION_FRACTION = 0.1
MAX_VALIDATION_ROWS = 50_000
_PLAIN_INTEGER = "0|[1-9][0-9]{0,17}"


@dataclass(frozen=True, kw_only=True)
class SeriesDataset(Dataset):
    """Series end to end. `values` has shape (steps, columns), with NaN at every gap.

    Attributes:
        time: The model's time column, with the zone and the day of the month of this data.
        offsets: The index of each series' first step, then the total: shape (series + 1,).
        starts: The position of each series' first step on the calendar.
        row_indices, row_times: The step and the time of each row of the source.
        entity_rows: A row of the source for each series.
        observed_indices: The steps at which any channel has a value, ascending.
        target_range: The positions from which, and below which, a split predicts steps.
    """

    time: TimeColumn
    offsets: np.ndarray
    starts: np.ndarray
    row_indices: np.ndarray
    row_times: np.ndarray
    entity_rows: Table
    observed_indices: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    target_range: tuple[float, float] = (-math.inf, math.inf)

    @property
    def series_count(self) -> int:
        return len(self.starts)

    @cached_property
    def target_indices(self) -> np.ndarray:
        """Those of `observed_indices` in `target_range`."""
        positions = self.locate(self.observed_indices)
        start, stop = self.target_range
        return np.asarray(self.observed_indices[(start <= positions) & (positions < stop)])

    def list_entities(self, name: str | None) -> pd.Series | None:
        """Return each series' value in the entity column, or None if the source lacks that."""
        rows = self.entity_rows
        if name is None or not rows.has_column(name):
            return None
        name = rows.find_name(name)
        typed = rows.get_series(name)
        if typed is not None:
            return typed.reset_index(drop=True)
        texts = pd.Series(rows.cells[name], dtype="string").str.strip()
        return texts.astype(np.int64) if texts.str.fullmatch(_PLAIN_INTEGER).all() else texts

    def find_series(self, indices: np.ndarray) -> np.ndarray:
        """Return the series that each step belongs to."""
        return np.asarray(self.offsets.searchsorted(indices, "right") - 1)

    def locate(self, indices: np.ndarray) -> np.ndarray:
        """Return the position of each step on the calendar."""
        series = self.find_series(indices)
        return np.asarray(self.starts[series] + (indices - self.offsets[series]))

    def split_latest(self) -> tuple[Self, Self]:
        """Return the data before a position that all series share, and the rest."""
        positions = self.locate(self.observed_indices)
        count = min(math.ceil(VALIDATION_FRACTION * len(positions)), MAX_VALIDATION_ROWS)
        cutoff = float(np.partition(positions, -count)[-count])
        return (
            replace(self, target_range=(-math.inf, cutoff)),
            replace(self, target_range=(cutoff, math.inf)),
        )

    def gather(self, series: np.ndarray, first_steps: np.ndarray, length: int) -> Windows:
        """Return windows that are NaN outside their series, and after `target_range`.

        Args:
            series: The series of each window.
            first_steps: Where each starts, counted from the start of its series.
            length: The steps in each.
        """
        steps = first_steps[:, None] + np.arange(length)
        positions = self.starts[series, None] + steps
        start, stop = self.target_range
        lengths = self.offsets[series + 1] - self.offsets[series]
        is_inside = (steps >= 0) & (steps < lengths[:, None]) & (positions < stop)
        values = self.values[np.where(is_inside, self.offsets[series, None] + steps, 0)]
        values[~is_inside] = np.nan
        return Windows(values, self.time.compute_clock(positions), positions >= start)

    def gather_around(self, indices: np.ndarray, lead: int, length: int) -> Windows:
        """Return the windows that start `lead` steps before each of these steps."""
        series = self.find_series(indices)
        return self.gather(series, indices - self.offsets[series] - lead, length)

    def compute_fingerprint(self) -> dict[str, str]:
        layout = hashlib.sha256(self.offsets.tobytes() + self.starts.tobytes())
        return {"values": super().compute_fingerprint()["values"], "times": layout.hexdigest()}


@dataclass(frozen=True)
class Anchors:
    """What is known of each window from outside it. Every field has shape (batch, channels).

    Attributes:
        level, scale: Used for a channel that has no value in the window.
        distance: The steps to where the channel has `level`, toward which its estimate then moves.
            With 0 it reverts to `level` at its own rate, and with NaN it is free.
    """

    level: np.ndarray
    scale: np.ndarray
    distance: np.ndarray

    def __getitem__(self, rows: np.ndarray | slice) -> Anchors:
        return Anchors(*(vars(self)[item.name][rows] for item in fields(self)))


@dataclass(frozen=True)
class Windows:
    """A batch of consecutive steps.

    Attributes:
        values: Shape (batch, steps, columns), with NaN where a value is unknown.
        clock: The result of `TimeColumn.compute_clock`, shape (batch, steps).
        is_in_split: The steps that a loss may cover, shape (batch, steps).
        anchors: By default, those of the training data as a whole.
        is_start: Whether the horizon of a window without context starts an entity's series.
        is_reserved: The steps that the encoder does not learn to forecast; by default, all.
        max_scales: Draws have no more noise than at this scale: shape (batch, numeric channels).
    """

    values: np.ndarray
    clock: np.ndarray
    is_in_split: np.ndarray
    anchors: Anchors | None = None
    is_start: np.ndarray | None = None
    is_reserved: np.ndarray | None = None
    max_scales: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.values)
