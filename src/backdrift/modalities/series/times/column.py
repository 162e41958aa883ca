"""The time column: how its cells are read, located on the calendar, and written."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from backdrift.data.tables.table import Table
from backdrift.data.tables.table_files import read_table
from backdrift.modalities.series.times import zones
from backdrift.modalities.series.times.calendars import Calendar, MonthCalendar
from backdrift.modalities.tables.columns.cells import factorize_cells
from backdrift.modalities.tables.columns.date_formats import DateFormat
from backdrift.modalities.tables.columns.schema import SourceColumn
from backdrift.modalities.tables.columns.types import NumberColumn
from backdrift.runtime.errors import require

_OFFSET = re.compile(r":\d\d(?:\.\d+)? ?(?:Z|UTC|([-+])(\d\d):?(\d\d)?)$")


class TimeCells(NamedTuple):
    """The times of some rows.

    Attributes:
        times: In UTC if they have `offsets`, and otherwise as written. An empty cell is NaN.
        offsets: The seconds by which each local clock is ahead of UTC.
        zone_name: That of a DataFrame's dtype; empty for text.
    """

    times: np.ndarray
    offsets: np.ndarray | None = None
    zone_name: str = ""


def read_times(column: NumberColumn, table: Table, missing_markers: Collection[str]) -> TimeCells:
    """Read a time column, with any offsets from UTC."""
    name = table.find_name(column.name)
    series = table.get_series(name)
    if series is not None and series.dtype.kind == "M":
        require(column.kind == "date", f"Column {name!r} holds dates, but the model's has numbers.")
        index = pd.DatetimeIndex(series)
        times = zones.count_seconds(index)
        if index.tz is None:
            return TimeCells(times)
        return TimeCells(times, zones.count_seconds(index.tz_localize(None)) - times, str(index.tz))
    times, cell_format = column.read_with_format(table, missing_markers)
    if not isinstance(cell_format, DateFormat) or not _OFFSET.search(table.cells[name][0].strip()):
        return TimeCells(times)
    texts, codes = factorize_cells(table.cells[name])
    offsets = np.array(list(map(_parse_offset, texts)))[codes]
    # A format with one offset throughout treats it as text.
    is_utc = "%z" in cell_format.pattern or cell_format.pattern == "ISO8601"
    return TimeCells(times if is_utc else times - offsets, offsets)


def _parse_offset(text: str) -> float:
    match = _OFFSET.search(text)
    if match is None:
        require(not text, f"The time {text!r} has no offset from UTC, but others have.")
        return 0
    sign, hours, minutes = match.groups("0")
    return float(f"{sign}{3600 * int(hours) + 60 * int(minutes)}")


@dataclass(frozen=True, eq=False)
class TimeColumn:
    """Times with their calendar. With a zone, they are held in UTC.

    Attributes:
        column: The name, the format and the dtype.
        source: The form in a source that has types.
        zone: That of the local clock, which daily and weekly patterns follow.
        output_zone: The zone that results show; None if they show the local clock alone.
    """

    column: NumberColumn
    source: SourceColumn | None
    calendar: Calendar
    zone: str | None = None
    output_zone: str | None = None

    def locate(self, times: np.ndarray) -> np.ndarray:
        """Return the position of each time on the calendar."""
        zone = self.zone if self.calendar.is_local else None
        return self.calendar.locate(zones.convert_to_clock(times, zone))

    def compute_times(self, positions: np.ndarray) -> np.ndarray:
        """Invert `locate`."""
        zone = self.zone if self.calendar.is_local else None
        return zones.convert_to_utc(self.calendar.compute_times(positions), zone)

    def compute_clock(self, positions: np.ndarray) -> np.ndarray:
        """Return the local times that cycles follow. Months have equal lengths there."""
        calendar = self.calendar
        if isinstance(calendar, MonthCalendar):
            return np.asarray((positions + calendar.origin / calendar.month_count) * calendar.step)
        zone = None if calendar.is_local else self.zone
        return zones.convert_to_clock(calendar.compute_times(positions), zone)

    def to_series(self, times: np.ndarray) -> pd.Series:
        """Return times in the user's form."""
        codes, distinct = pd.factorize(times)
        if self.output_zone is not None:
            series = pd.Series(DateFormat.to_times(distinct).tz_convert(self.output_zone))
        else:
            series = self.column.to_series(zones.convert_to_clock(distinct, self.zone))
            if self.source is not None:
                series = self.source.convert_series(series, self.column)
        return series.take(codes).reset_index(drop=True)

    def format_series(self, series: pd.Series) -> np.ndarray:
        """Return the cells of delimited text for the result of `to_series`."""
        codes, distinct = pd.factorize(series)
        if not isinstance(series.dtype, pd.DatetimeTZDtype):
            table = read_table(pd.DataFrame({self.column.name: distinct}))
            return np.asarray(self.column.format(read_times(self.column, table, ()).times)[codes])
        texts = distinct.astype(str)
        assert isinstance(self.column.cell_format, DateFormat)
        if "T" in self.column.cell_format.pattern:
            texts = texts.str.replace(" ", "T")
        if self.column.cell_format.pattern.endswith("Z"):
            texts = texts.str.replace("+00:00", "Z")
        return np.asarray(texts.to_numpy(object)[codes])

    def format_times(self, times: np.ndarray) -> list[str]:
        """Return times as text."""
        return list(self.format_series(self.to_series(times)))
