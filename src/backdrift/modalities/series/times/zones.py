"""Convert between UTC and a local clock, and find the zone that a table's times are in."""

from collections.abc import Iterator
from datetime import timedelta, timezone
from zoneinfo import available_timezones

import numpy as np
import pandas as pd

from backdrift.modalities.series.times.calendars import DAY, HOUR, YEAR
from backdrift.modalities.tables.columns.date_formats import DateFormat

_FAMILIAR_ZONES = (
    *("Europe/London", "Europe/Berlin", "Europe/Helsinki", "America/New_York", "America/Chicago"),
    *("America/Denver", "America/Los_Angeles", "Australia/Sydney", "Pacific/Auckland"),
)
"""Of the zones that fit equally, these are named first."""

MAX_COMPARED_TIMES = 1000
LATEST_REPEATED_HOUR = 4


def count_seconds(times: pd.DatetimeIndex) -> np.ndarray:
    """Return the seconds since 1970 of each time, in UTC if it has a zone. NaT gives NaN."""
    naive = times if times.tz is None else times.tz_convert(None)
    return np.asarray((naive.to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "s"))


def convert_to_clock(times: np.ndarray, zone: str | None) -> np.ndarray:
    """Return what the clock of `zone` shows at these UTC times."""
    if zone is None:
        return times
    local = DateFormat.to_times(times.ravel()).tz_convert(zone).tz_localize(None)
    return count_seconds(local).reshape(times.shape)


def convert_to_utc(
    clock: np.ndarray, zone: str | None, is_first: np.ndarray | None = None
) -> np.ndarray:
    """Invert `convert_to_clock`. `is_first` selects the earlier of two times that look alike."""
    if zone is None:
        return clock
    is_first = np.ones(len(clock), bool) if is_first is None else is_first
    return count_seconds(_localize(clock, zone, is_first, "shift_forward"))


def find_zone_by_offsets(times: np.ndarray, offsets: np.ndarray, hint: str) -> str:
    """Return a zone that has these offsets at these UTC times, or else "UTC".

    Args:
        hint: The name of the zone to try first.
    """
    if hint in available_timezones():
        return hint
    if not np.ptp(offsets):
        return str(timezone(timedelta(seconds=offsets[0])))
    order = times.argsort(kind="stable")
    changes = np.flatnonzero(np.diff(offsets[order]))[:MAX_COMPARED_TIMES]
    rows = order[np.r_[0, changes, changes + 1, -1]]
    clock = times[rows] + offsets[rows]
    fitting = (
        z for z in _iterate_zones() if np.array_equal(convert_to_clock(times[rows], z), clock)
    )
    return next(fitting, "UTC")


def find_zone_by_repeats(clock: np.ndarray, repeated: np.ndarray) -> str | None:
    """Return a zone in which daylight saving explains all `repeated` times, if there is one."""
    repeated = np.unique(repeated)
    day_count = len(np.unique(repeated // DAY))
    is_plausible = (
        0 < day_count <= np.ptp(clock) / YEAR + 2
        and (repeated % DAY <= LATEST_REPEATED_HOUR * HOUR).all()
    )
    for zone in _iterate_zones() if is_plausible else ():
        is_ambiguous = _localize(repeated, zone, "NaT", "shift_forward").isna().all()
        if is_ambiguous and not _localize(clock, zone, np.ones(len(clock), bool), "NaT").hasnans:
            return zone
    return None


def _localize(
    clock: np.ndarray, zone: str, ambiguous: np.ndarray | str, nonexistent: str
) -> pd.DatetimeIndex:
    naive = DateFormat.to_times(clock).tz_convert(None)
    return naive.tz_localize(zone, ambiguous=ambiguous, nonexistent=nonexistent)


def _iterate_zones() -> Iterator[str]:
    yield from _FAMILIAR_ZONES
    yield from sorted(zone for zone in available_timezones() if "/" in zone)
