"""Find the calendar of a table's times."""

from dataclasses import replace

import numpy as np
import pandas as pd

from backdrift.modalities.series.times.calendars import (
    DAY,
    FIRST_MONDAY,
    HOUR,
    MONTH,
    WEEK,
    Calendar,
    FixedCalendar,
    MonthCalendar,
    count_months,
)

MAX_JITTER = 0.25
"""A time may lie this fraction of a step from the calendar."""

MIN_CONSECUTIVE_FRACTION = 0.3
"""With fewer rows one step after the previous one, the times are irregular."""

MIN_ALIGNED_FRACTION = 0.9
MIN_SLOT_OCCUPANCY = 0.8
MIN_SLOT_COUNT = 8
MIN_SLOT_FRACTION = 0.1
"""A step of the week that has rows less often than this is no part of the calendar."""

MAX_MONTH_DEVIATION = 3.5 * DAY
_ROUND_DURATIONS = np.r_[np.outer([1, 60], [1, 2, 5, 10, 15, 30]).ravel(), HOUR * np.arange(1, 25)]


def infer_calendar(
    times: np.ndarray, clock: np.ndarray, is_continued: np.ndarray, is_date: bool
) -> Calendar | None:
    """Return the calendar that most times follow, or None if they are irregular.

    Args:
        times: Ascending within each series; in UTC, if they have a zone.
        clock: The same times on the local clock.
        is_continued: Whether each time but the first is of the same series as the one before.
        is_date: Whether the times are dates, rather than plain numbers.
    """
    is_step = is_continued & (np.diff(times) > 0)
    if not is_step.any():
        return None
    gaps = np.diff(times)[is_step]
    step = _find_step(gaps, 1 + int((~is_continued).sum()), is_date)
    fixed = FixedCalendar(step, _find_median(clock), is_date)
    calendar: Calendar = fixed
    if is_date and (months := _infer_months(clock, gaps, step)):
        calendar = months
    elif is_date and (weekly := _infer_slots(fixed, clock, is_continued)):
        calendar = weekly
    elif step <= HOUR or _count_exact_steps(times, step) > _count_exact_steps(clock, step):
        calendar = FixedCalendar(step, _find_median(times), is_date, is_local=False)
    distances = np.diff(calendar.locate(clock if calendar.is_local else times))[is_step]
    is_aligned = abs(distances - distances.round()) <= MAX_JITTER
    is_regular = (
        is_aligned.mean() >= MIN_ALIGNED_FRACTION
        and (distances.round() == 1).mean() >= MIN_CONSECUTIVE_FRACTION
    )
    return calendar if is_regular else None


def _find_step(gaps: np.ndarray, series_count: int, is_date: bool) -> float:
    """Return the most common gap; of a sensor's uneven gaps, a round number near their mean."""
    counts = pd.Series(gaps.round(6 if is_date else 9)).value_counts()
    mode = float(counts.index[counts == counts.iloc[0]].min())
    if counts.iloc[0] >= MIN_ALIGNED_FRACTION * len(gaps):
        return mode
    is_common = counts.iloc[0] >= MIN_CONSECUTIVE_FRACTION * len(gaps)
    step_count = (gaps / (mode if is_common else np.median(gaps))).round().sum()
    # The jitter of consecutive gaps cancels in their sum.
    mean = float(gaps.sum() / step_count)
    duration = float(_ROUND_DURATIONS[abs(_ROUND_DURATIONS - mean).argmin()])
    rounded = [float(f"{mean:.{digits}g}") for digits in (1, 2, 3)]
    candidates = [mode, duration, *rounded] if is_common else [duration, *rounded]
    tolerance = MAX_JITTER * mean * series_count / step_count
    return next((step for step in candidates if abs(step - mean) <= tolerance), mean)


def _find_median(times: np.ndarray) -> float:
    """Return the middle one of `times`, which is safer to store than one entity's earliest."""
    return float(np.quantile(times, 0.5, method="lower"))


def _count_exact_steps(times: np.ndarray, step: float) -> int:
    return int((np.diff(times) == step).sum())


def _infer_months(clock: np.ndarray, gaps: np.ndarray, step: float) -> MonthCalendar | None:
    month_count = round(step / MONTH)
    if not month_count or abs(step - month_count * MONTH) > MAX_MONTH_DEVIATION:
        return None
    calendar = MonthCalendar(month_count, int(_find_median(count_months(clock)))).fit_day(clock)
    is_exact = calendar.day and np.array_equal(
        calendar.compute_times(calendar.locate(clock)), clock
    )
    # Otherwise the steps are of 4 or 13 weeks, say.
    return calendar if is_exact or (gaps % step).any() else None


def _infer_slots(
    calendar: FixedCalendar, clock: np.ndarray, is_continued: np.ndarray
) -> FixedCalendar | None:
    """Return the calendar of only those weekdays and times of day that occur, if it is dense."""
    if DAY % calendar.step or calendar.step < 1 or np.ptp(clock) < WEEK:
        return None
    phase = calendar.origin % calendar.step
    origin = calendar.origin - (calendar.origin - FIRST_MONDAY) % WEEK + phase
    calendar = replace(calendar, origin=origin)
    steps_per_day = round(DAY / calendar.step)
    steps = calendar.locate(clock).round().astype(np.int64) % (7 * steps_per_day)
    slots, counts = np.unique(steps, return_counts=True)
    usual_count = np.quantile(counts, 0.75)
    if usual_count >= MIN_SLOT_COUNT:
        slots = slots[counts >= MIN_SLOT_FRACTION * usual_count]
    else:  # A slot may be empty by chance, unlike a whole weekday or time of day.
        days, offsets = np.divmod(slots, steps_per_day)
        slots = np.add.outer(np.unique(days) * steps_per_day, np.unique(offsets)).ravel()
    if len(slots) == 7 * steps_per_day:
        return None
    calendar = replace(calendar, slots=tuple(slots.tolist()))
    distances = np.diff(calendar.locate(clock))[is_continued]
    return calendar if (distances.round() <= 1).mean() >= MIN_SLOT_OCCUPANCY else None
