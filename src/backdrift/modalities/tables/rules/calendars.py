"""Rules on the calendar fields of a date column: business days, month ends, opening hours."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from backdrift.modalities.tables.columns.date_formats import DateFormat
from backdrift.modalities.tables.columns.types import ModeledColumn, NumberColumn
from backdrift.modalities.tables.rules.base import Evidence, Rule, compute_threshold
from backdrift.runtime.randomness import RandomStream

SECONDS_PER_DAY = 86_400
MONTH_END = "is_month_end"
BUSINESS_DAYS = (0, 1, 2, 3, 4)
WEEKDAY_NAMES = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")

_ONE_DAY = np.timedelta64(1, "D")

FIELDS = frozendict(
    is_month_end=(SECONDS_PER_DAY, 30),
    day=(SECONDS_PER_DAY, 31),
    month=(30 * SECONDS_PER_DAY, 12),
    day_of_week=(SECONDS_PER_DAY, 7),
    hour=(3600, 24),
    minute=(60, 60),
    second=(1, 60),
)
"""For attributes of a DatetimeIndex: the seconds in one unit, and the units in one period."""


@dataclass(frozen=True, eq=False)
class CalendarRule(Rule):
    """One of `FIELDS` has one of the `allowed` values."""

    field: str
    allowed: tuple[int, ...]

    def is_satisfied(self, columns: Sequence[ModeledColumn], values: np.ndarray) -> np.ndarray:
        (index,) = self.find_indices(columns)
        times = _convert_to_times(values[:, index])
        return np.asarray(times.isna() | np.isin(_read_field(times, self.field), self.allowed))

    def adjust_cells(
        self,
        columns: Sequence[ModeledColumn],
        values: np.ndarray,
        free: np.ndarray,
        rng: RandomStream,
    ) -> None:
        (index,) = self.find_indices(columns)
        # The nearest allowed value would give Fridays and Mondays the weekend's probability.
        choices = (rng.uniform((len(values),)).numpy() * len(self.allowed)).astype(int)
        rows = free[:, index] & ~self.is_satisfied(columns, values)
        chosen = np.array(self.allowed)[choices[rows]]
        values[rows, index] += self._compute_shifts(_convert_to_times(values[rows, index]), chosen)

    def _compute_shifts(self, times: pd.DatetimeIndex, chosen: np.ndarray) -> np.ndarray:
        """Return the seconds to add to each time."""
        unit, period = FIELDS[self.field]
        current = _read_field(times, self.field).astype(int)
        if unit < SECONDS_PER_DAY:
            return np.asarray((chosen - current) * unit)
        if self.field == "day_of_week":
            return np.asarray(_wrap_differences(chosen - current, period) * unit)
        if self.field == "month":
            steps = _wrap_differences(np.array(self.allowed) - current[:, None], period)
            month_steps = steps[np.arange(len(times)), abs(steps).argmin(1)] + times.is_month_end
            offsets = np.where(times.is_month_end, -1, times.day - 1) * _ONE_DAY
            months = times.to_numpy().astype("M8[M]") + month_steps.astype("m8[M]")
        else:
            offsets = (-1 if self.field == MONTH_END else chosen - 1) * _ONE_DAY
            months = (times.to_numpy() - offsets + period // 2 * _ONE_DAY).astype("M8[M]")
        return np.asarray(
            (months + offsets - times.to_numpy().astype("M8[D]")) / _ONE_DAY * SECONDS_PER_DAY
        )


def _read_field(times: pd.DatetimeIndex, field: str) -> np.ndarray:
    """Return one of `FIELDS` for each time."""
    return np.asarray(getattr(times, field))


def _wrap_differences(differences: np.ndarray, period: int) -> np.ndarray:
    return np.asarray((differences + period // 2) % period - period // 2)


def _convert_to_times(values: np.ndarray) -> pd.DatetimeIndex:
    return DateFormat.to_times(values).tz_localize(None)


def discover_calendars(evidence: Evidence) -> Iterator[CalendarRule]:
    """Yield the calendar rules of each date column, in an order in which they can be applied."""
    indices = [index for index, column in enumerate(evidence.columns) if column.kind == "date"]
    for index in indices:
        column = evidence.columns[index]
        assert isinstance(column, NumberColumn)
        codes, distinct = pd.factorize(evidence.values[:, index])
        times = _convert_to_times(distinct)
        seconds = times.as_unit("s").to_numpy().astype(np.int64)
        for field, (unit, period) in FIELDS.items():
            step = column.marginal.step
            is_implied = step and step % (unit * period) == 0
            if is_implied or not len(seconds) or np.ptp(seconds) < 2 * unit * period:
                continue
            if field == "day" and times.is_month_end.all():
                continue
            fields = _read_field(times, field).astype(int)
            counts = evidence.count_subjects(np.r_[fields + 1, 0][codes])[1:]
            allowed = _list_allowed(field, counts, evidence.min_support)
            if not allowed or len(allowed) >= period:
                continue
            is_named = field == MONTH_END or (field, allowed) == ("day_of_week", BUSINESS_DAYS)
            candidate_count = 1 if is_named else period * math.comb(period, len(allowed))
            score = len(pd.unique(seconds // unit)) * math.log(period / len(allowed))
            if score > compute_threshold(candidate_count * len(indices)):
                text = _describe_calendar(column.name, field, allowed)
                yield CalendarRule(text, (column.name,), field, allowed)


def _list_allowed(field: str, counts: np.ndarray, min_count: int) -> tuple[int, ...]:
    """Return the values that occur, given their subject counts. A rare one adds its neighbors."""
    if field == MONTH_END:
        return () if counts[0] else (1,)
    first = int(field in ("day", "month"))
    rare = np.flatnonzero((counts > 0) & (counts < min_count))
    neighbors = (np.r_[rare - 1, rare + 1] - first) % FIELDS[field][1] + first
    return tuple(np.union1d(np.flatnonzero(counts), neighbors).tolist())


def _describe_calendar(name: str, field: str, allowed: tuple[int, ...]) -> str:
    if field == MONTH_END:
        return f"{name} is the last day of a month"
    labels = [WEEKDAY_NAMES[value] if field == "day_of_week" else str(value) for value in allowed]
    is_range = len(allowed) > 2 and allowed[-1] - allowed[0] == len(allowed) - 1
    listed = f"{labels[0]} to {labels[-1]}" if is_range else " or ".join(labels)
    return f"the {field.replace('_', ' ')} of {name} is {listed}"
