"""Convert times to positions, which count steps, and back."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

HOUR = 3600.0
DAY = 24 * HOUR
WEEK = 7 * DAY
YEAR = 365.2425 * DAY
MONTH = YEAR / 12
FIRST_MONDAY = 4 * DAY
LAST_DAY = 31
"""As a day of the month, it stands for the last one."""

MIN_SHARED_DAY_FRACTION = 0.8
_DAY_FRACTION = 0.2 / LAST_DAY
_UNITS = frozendict(week=WEEK, day=DAY, hour=HOUR, minute=60.0, second=1.0)


@dataclass(frozen=True)
class FixedCalendar:
    """Steps of one duration, or of one difference between numbers.

    Attributes:
        origin: The time of position 0. With `slots`, it lies in the first step of a Monday.
        is_local: Whether steps follow the local clock, rather than UTC.
        slots: The steps of each week that exist, such as business days; None for all.
    """

    step: float
    origin: float
    is_date: bool
    is_local: bool = True
    slots: tuple[int, ...] | None = None

    def locate(self, times: np.ndarray) -> np.ndarray:
        """Return the position of each time: fractional between steps, and NaN outside `slots`."""
        positions = (times - self.origin) / self.step
        if self.slots is None:
            return np.asarray(positions)
        steps = positions.round()
        weeks, slots = np.divmod(steps, round(WEEK / self.step))
        ranks = np.where(np.isin(slots, self.slots), np.searchsorted(self.slots, slots), np.nan)
        return np.asarray(weeks * len(self.slots) + ranks + positions - steps)

    def compute_times(self, positions: np.ndarray) -> np.ndarray:
        """Invert `locate`."""
        if self.slots is not None:
            steps = positions.round()
            weeks, ranks = np.divmod(steps.astype(np.int64), len(self.slots))
            slots = weeks * round(WEEK / self.step) + np.take(self.slots, ranks)
            positions = slots + positions - steps
        return np.asarray(np.round(self.origin + positions * self.step, 6 if self.is_date else 9))

    def describe(self) -> str:
        """Say how far apart the steps are."""
        if not self.is_date:
            return f"every {self.step:g}"
        if self.step == DAY and self.slots == tuple(range(5)):
            return "every business day"
        unit = next((name for name, size in _UNITS.items() if not self.step % size), "second")
        text = _describe_count(self.step / _UNITS[unit], unit)
        return text if self.slots is None else f"{text}, {len(self.slots)} times a week"


@dataclass(frozen=True)
class MonthCalendar:
    """Steps of whole months: 1, 3 for quarters, or 12 for years.

    Attributes:
        origin: The month of position 0, counted from January 1970.
        day: The day of the month, from 1 to `LAST_DAY`. With None, each series has its own, which
            its positions hold as a small fraction.
        roll: Where a day on a weekend moves: "forward" or "backward"; None if it stays.
        time_of_day: In seconds.
    """

    month_count: int
    origin: int
    day: int | None = 1
    roll: str | None = None
    time_of_day: float = 0.0
    is_date = True
    is_local = True

    @property
    def step(self) -> float:
        """The mean duration of a step."""
        return self.month_count * MONTH

    def locate(self, times: np.ndarray) -> np.ndarray:
        """Return the position of each time."""
        months = count_months(times) - self.origin
        fractions = (_find_days(times) - 1) * _DAY_FRACTION if self.day is None else 0
        return np.asarray((months + fractions) / self.month_count)

    def compute_times(self, positions: np.ndarray) -> np.ndarray:
        """Return the time that the calendar has in the month of each position."""
        counts = self.origin + positions * self.month_count
        months = counts.round().astype(np.int64).astype("datetime64[M]")
        offsets = (counts - counts.round()) / _DAY_FRACTION if self.day is None else self.day - 1
        last_days = (months + np.timedelta64(1, "M")) - np.timedelta64(1, "D")
        days = months + np.round(offsets).astype(np.int64).astype("timedelta64[D]")
        days = np.minimum(days, last_days)
        if self.roll is not None:
            days = np.busday_offset(days, 0, "forward" if self.roll == "forward" else "backward")
        return np.asarray(days.astype(np.int64) * DAY + self.time_of_day)

    def fit_day(self, times: np.ndarray) -> Self:
        """Return the calendar with the day of the month that these times share, if any."""
        times = np.unique(times)
        usual_day = int(np.bincount(_find_days(times)).argmax())
        time_of_day = float(np.median(times % DAY))
        rules = [(self.day or usual_day, self.roll), (LAST_DAY, None), (usual_day, None)]
        rules += [(LAST_DAY, "backward"), (1, "forward")]

        def count_matches(calendar: Self) -> int:
            return int(
                (calendar.compute_times(calendar.locate(times)) // DAY == times // DAY).sum()
            )

        candidates = (replace(self, day=d, roll=roll, time_of_day=time_of_day) for d, roll in rules)
        best = max(candidates, key=count_matches)
        is_shared = count_matches(best) >= MIN_SHARED_DAY_FRACTION * len(times)
        return best if is_shared else replace(best, day=None, roll=None)

    def describe(self) -> str:
        """Say how far apart the steps are."""
        if not self.month_count % 12:
            return _describe_count(self.month_count / 12, "year")
        return (
            "every quarter" if self.month_count == 3 else _describe_count(self.month_count, "month")
        )


type Calendar = FixedCalendar | MonthCalendar


def count_months(times: np.ndarray) -> np.ndarray:
    """Return the month of each time, counted from January 1970."""
    days = (times // DAY).astype(np.int64).astype("datetime64[D]")
    return np.asarray(days.astype("datetime64[M]").astype(np.int64))


def _find_days(times: np.ndarray) -> np.ndarray:
    """Return the day of the month of each time."""
    days = (times // DAY).astype(np.int64).astype("datetime64[D]")
    return np.asarray((days - days.astype("datetime64[M]")).astype(np.int64) + 1)


def _describe_count(count: float, unit: str) -> str:
    return f"every {unit}" if count == 1 else f"every {count:g} {unit}s"
