"""The cycles that a series may follow, such as the day or the year, as sines and cosines."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from backdrift.modalities.series.times.calendars import DAY, WEEK, YEAR, Calendar, FixedCalendar

MIN_REPEAT_COUNT = 2
"""A cycle that the data holds fewer times cannot be told from a trend."""

MAX_HARMONIC_COUNT = 12
MAX_DETECTED_PERIOD = 400
MIN_DETECTED_REPEAT_COUNT = 4


@dataclass(frozen=True)
class Cycle:
    """A period in units of time, with the multiples of its frequency that are modeled."""

    period: float
    harmonics: tuple[int, ...]


def list_calendar_cycles(calendar: Calendar, duration: float) -> tuple[Cycle, ...]:
    """Return the day, the week and the year, if they suit the steps and this duration of data."""
    periods = [
        p for p in (DAY, WEEK, YEAR) if 2 * calendar.step <= p <= duration / MIN_REPEAT_COUNT
    ]
    cycles = [create_cycle(period, calendar.step) for period in periods]
    if DAY in periods and WEEK in periods:
        # These give weekends another daily pattern. Every seventh is a harmonic of the day.
        count = min(2 * MAX_HARMONIC_COUNT, int(WEEK / calendar.step / 2))
        cycles[1] = Cycle(WEEK, tuple(k for k in range(1, count + 1) if k % 7))
    return tuple(cycles)


def create_cycle(period: float, step: float) -> Cycle:
    """Return the cycle with as many harmonics as steps of this size resolve, up to a limit."""
    count = min(round(period / step) // 2, MAX_HARMONIC_COUNT)
    return Cycle(period, tuple(range(1, count + 1)))


def detect_period(values: np.ndarray) -> int | None:
    """Return the period in steps that best explains the changes of `values`, by the BIC.

    Args:
        values: One series, shape (steps, channels), with NaN at gaps.
    """
    gains: dict[int | None, float] = {None: 0.0}
    for changes in np.diff(values, axis=0).T:
        indices = np.flatnonzero(np.isfinite(changes))
        if len(indices) < 2 or not changes[indices].std():
            continue
        centered = changes[indices] - changes[indices].mean()
        for period in range(2, min(MAX_DETECTED_PERIOD, len(indices) // MIN_DETECTED_REPEAT_COUNT)):
            phases = indices % period
            explained = np.bincount(phases, centered) ** 2 / np.bincount(phases).clip(min=1)
            remainder = max(1 - explained.sum() / np.square(centered).sum(), 1e-9)
            gain = -len(indices) * math.log(remainder) - (period - 1) * math.log(len(indices))
            gains[period] = gains.get(period, 0) + max(gain, 0)
    return max(gains, key=gains.__getitem__)


def count_season_steps(calendar: Calendar, cycles: Sequence[Cycle]) -> int:
    """Return the steps in the shortest cycle; 1 if there is none."""
    if not cycles:
        return 1
    period = cycles[0].period
    if isinstance(calendar, FixedCalendar) and calendar.slots and period <= WEEK:
        first_day = calendar.slots[0] * calendar.step // period
        return sum(slot * calendar.step // period == first_day for slot in calendar.slots)
    return round(period / calendar.step)


def compute_waves(
    cycles: Sequence[Cycle], clock: np.ndarray, max_harmonic: float = math.inf
) -> Tensor:
    """Return the sine and the cosine of each harmonic, shape (*clock.shape, waves)."""
    codes, times = pd.factorize(clock.ravel())
    angles = [torch.empty(len(times), 0)]
    for cycle in cycles:
        phases = torch.from_numpy(times % cycle.period / cycle.period).float()
        harmonics = torch.tensor([k for k in cycle.harmonics if k <= max_harmonic])
        angles.append(2 * math.pi * phases[:, None] * harmonics)
    joined = torch.cat(angles, dim=1)
    waves = torch.cat([joined.sin(), joined.cos()], dim=1)
    return waves.index_select(0, torch.from_numpy(codes)).view(*clock.shape, waves.shape[1])
