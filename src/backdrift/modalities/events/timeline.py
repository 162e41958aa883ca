"""Express an event's time relative to the previous event, in the units of the calendar.

A time is a tick and a clock. For dates, ticks count the days that the calendar rules allow, and the
clock is the time of day in seconds. For numbers, the tick is the number and the clock is 0.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from backdrift.modalities.tables.columns.types import NumberColumn
from backdrift.modalities.tables.rules.base import Rule
from backdrift.modalities.tables.rules.calendars import FIELDS, SECONDS_PER_DAY, CalendarRule

LATER_TICK, SAME_TIME, SAME_TICK, FIRST_COMMON_GAP = range(4)
"""The kinds of step from one event to the next. That of a first event is `LATER_TICK`. Each of
`Timeline.common_gaps` is a kind of its own."""

START, GAP, CLOCK, DELAY = range(4)
"""The parts of a time: a first event's tick, the ticks since the previous event, the clock on a
new tick, and the seconds since the previous event on the same tick. Only times of day have the
last two."""

DATE_DECIMALS = 6
CALENDAR_PERIODS = (SECONDS_PER_DAY, 7 * SECONDS_PER_DAY, 365.25 / 12 * SECONDS_PER_DAY)


@dataclass(frozen=True)
class Timeline:
    """The times that `column` can take, given the table's `rules`. Arrays have shape (events,).

    Attributes:
        common_gaps: Numbers of ticks that are modeled as categories, and so recur exactly.
    """

    column: NumberColumn
    rules: tuple[Rule, ...]
    common_gaps: tuple[float, ...] = ()

    @property
    def is_calendar(self) -> bool:
        return self.column.kind == "date"

    @property
    def has_clock(self) -> bool:
        """Whether events differ in their time of day."""
        step = self.column.marginal.step
        return self.is_calendar and not (step and step % SECONDS_PER_DAY == 0)

    @property
    def end(self) -> float:
        """The latest time of a sample."""
        return self.column.marginal.high

    @cached_property
    def end_tick(self) -> float:
        return float(self.locate_times(np.array([self.end]))[0][0])

    @cached_property
    def _allowed_days(self) -> np.ndarray:
        """The midnights of the days in the observed period on which events can occur."""
        first = self.column.marginal.low // SECONDS_PER_DAY
        days = np.arange(first, self.end // SECONDS_PER_DAY + 1) * SECONDS_PER_DAY
        is_allowed = self.is_allowed_day(days)
        is_allowed[0] = True  # A protected bound may be a day without events.
        return np.asarray(days[is_allowed])

    def is_allowed_day(self, times: np.ndarray) -> np.ndarray:
        """Return whether each time satisfies the rules on weekdays, days of a month and months."""
        is_allowed = np.ones(len(times), bool)
        for rule in self.rules:
            is_daily = isinstance(rule, CalendarRule) and FIELDS[rule.field][0] >= SECONDS_PER_DAY
            if is_daily and rule.names == (self.column.name,):
                is_allowed &= rule.is_satisfied([self.column], times[:, None])
        return is_allowed

    def locate_times(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the ticks and the clocks. Outside the observed period, every day is a tick."""
        if not self.is_calendar:
            return times, np.zeros_like(times)
        clocks = times % SECONDS_PER_DAY
        days = times - clocks
        inner_days = days.clip(self._allowed_days[0], self._allowed_days[-1])
        ticks = self._allowed_days.searchsorted(inner_days) + (days - inner_days) / SECONDS_PER_DAY
        return ticks, clocks

    def split_times(
        self, times: np.ndarray, previous_times: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each event's kind of step, and the parts of its time.

        Args:
            previous_times: NaN for a first event.

        Returns:
            Shapes (events,) and (events, 2), or (events, 4) if `has_clock`. A part that the kind
            of step does not use is NaN.
        """
        ticks, clocks = self.locate_times(times)
        gaps = self._round_differences(ticks - self.locate_times(previous_times)[0])
        steps = np.select(
            [times == previous_times, (gaps == 0) & self.has_clock],
            [SAME_TIME, SAME_TICK],
            LATER_TICK,
        )
        for kind, gap in enumerate(self.common_gaps, FIRST_COMMON_GAP):
            steps[gaps == gap] = kind
        parts = [
            np.where(np.isnan(previous_times), ticks, np.nan),
            np.where(steps == LATER_TICK, gaps, np.nan),
        ]
        if self.has_clock:
            parts.append(np.where(gaps == 0, np.nan, clocks))
            parts.append(np.where(steps == SAME_TICK, times - previous_times, np.nan))
        return steps, self._round_differences(np.stack(parts, axis=1))

    def join_times(
        self, steps: np.ndarray, parts: np.ndarray, previous_times: np.ndarray
    ) -> np.ndarray:
        """Invert `split_times`. A time is NaN if it is past the end of the period or of its day."""
        previous_ticks, previous_clocks = self.locate_times(previous_times)
        is_first = np.isnan(previous_times)
        gaps = parts[:, GAP]
        for kind, gap in enumerate(self.common_gaps, FIRST_COMMON_GAP):
            gaps = np.where(steps == kind, gap, gaps)
        ticks = np.where(is_first, parts[:, START], previous_ticks + gaps)
        times = ticks
        if self.is_calendar:
            days = np.r_[self._allowed_days, np.nan]
            clocks = parts[:, CLOCK] if self.has_clock else self.end % SECONDS_PER_DAY
            times = days[np.nan_to_num(ticks).clip(0, len(days) - 1).astype(int)] + clocks
        if self.has_clock:
            delays = parts[:, DELAY]
            delayed = np.where(previous_clocks + delays < SECONDS_PER_DAY, delays, np.nan)
            times = np.where((steps == SAME_TICK) & ~is_first, previous_times + delayed, times)
        marginal = self.column.marginal
        times = marginal.round_to_grid(times)
        times = np.where((steps == SAME_TIME) & ~is_first, previous_times, times)
        return np.where((marginal.low <= times) & (times <= self.end), times, np.nan)

    def compute_features(self, times: np.ndarray) -> list[np.ndarray]:
        """Return each time's position in the period, and its phases in the calendar."""
        low = self.column.marginal.low
        positions = ((times - low) / ((self.end - low) or 1)).clip(0, 1)
        phases = [positions * cycle_count for cycle_count in (0.5, 1, 2, 4)]
        if self.is_calendar:
            phases += [times / period for period in CALENDAR_PERIODS[not self.has_clock :]]
        angles = [2 * math.pi * phase for phase in phases]
        return [2 * positions - 1, *map(np.sin, angles), *map(np.cos, angles)]

    def _round_differences(self, values: np.ndarray) -> np.ndarray:
        """Remove the floating-point error of a subtraction, which would hide the values' grid."""
        marginal = self.column.marginal
        if marginal.step:
            return values.round(marginal.decimals)
        return values.round(DATE_DECIMALS) if self.is_calendar else values
