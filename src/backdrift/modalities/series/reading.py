"""Read a table in any order of rows, and arrange it as series."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from backdrift.data.cache import MAX_IN_MEMORY_BYTES, allocate_memmap, concatenate_to_memmap
from backdrift.data.sources import Source
from backdrift.data.tables.table import Table
from backdrift.data.tables.table_files import PART_CELLS, read_parts, read_table, sample_rows
from backdrift.modalities.series.datasets import SeriesDataset
from backdrift.modalities.series.times import zones
from backdrift.modalities.series.times.calendars import MonthCalendar
from backdrift.modalities.series.times.column import TimeColumn, read_times
from backdrift.modalities.series.times.inference import MAX_JITTER
from backdrift.modalities.tables.codec import TableCodec
from backdrift.modalities.tables.columns.cells import factorize_cells
from backdrift.modalities.tables.columns.types import UNSEEN, CategoryColumn, NumberColumn
from backdrift.modalities.tables.columns.values import read_values
from backdrift.runtime.errors import InputError, require

MAX_STEPS_PER_ROW = 100
MIN_STEP_LIMIT = 2**20
"""Gaps may make the series so long, or `MAX_STEPS_PER_ROW` times their rows if that is more."""

MIN_ROWS_TO_COMPARE_FREQUENCY = 6


@dataclass(frozen=True)
class SourceRows:
    """A table's rows, in their own order.

    Attributes:
        values: Shape (rows, columns), with NaN for a missing cell or an unknown category.
        times: In UTC, if there is a `zone`.
        series: The index of each row's entity, in the order of their names.
        entity_rows: The first row of each entity.
        zone, output_zone: See `TimeColumn`.
    """

    values: np.ndarray
    times: np.ndarray
    series: np.ndarray
    entity_rows: Table
    zone: str | None
    output_zone: str | None


def move_index_to_columns(source: Source, names: Sequence[str | None]) -> Source:
    """Return a DataFrame with the index levels in `names` as columns, and periods as dates.

    An index without a name is called "index". Any other source is returned as it is.
    """
    frame = source.to_frame() if isinstance(source, pd.Series) else source
    if not isinstance(frame, pd.DataFrame):
        return source
    levels = {str(name or "index") for name in frame.index.names}
    if levels.intersection(names).difference(map(str, frame.columns)):
        frame = frame.reset_index()
    for label, dtype in frame.dtypes.items():
        if isinstance(dtype, pd.PeriodDtype) and str(label) in names:
            frame = frame.copy(deep=False)
            frame[label] = frame[label].dt.to_timestamp()
    return frame


def read_rows(
    source: Source | Table, table: TableCodec, column: NumberColumn, zone: str | None = None
) -> SourceRows:
    """Read `source` part by part.

    Args:
        table: Describes every column but the time.
        column: The time column.
        zone: The model's; by default, the times themselves may show one.
    """
    index = _EntityIndex(table.entity_column)
    cells = []
    codes = []

    def iterate_values() -> Iterator[np.ndarray]:
        for part in _iterate_parts(source):
            cells.append(read_times(column, part, table.missing_markers))
            codes.append(index.add_rows(part))
            yield _read_present_values(part, table)

    values = concatenate_to_memmap(iterate_values())
    ranks, entity_rows = index.sort_entities()
    series = ranks[np.concatenate(codes)]
    times = np.concatenate([part.times for part in cells])
    require(
        not np.isnan(times).any(),
        f"Row {np.isnan(times).argmax() + 1:,} of the data has no time in column {column.name!r}.",
    )
    offsets = [part.offsets for part in cells if part.offsets is not None]
    if not offsets:
        zone, times = _resolve_daylight_saving(times, series, zone, column.kind == "date")
        return SourceRows(values, times, series, entity_rows, zone, None)
    require(len(offsets) == len(cells), f"Only some times in column {column.name!r} have a zone.")
    own_zone = zones.find_zone_by_offsets(times, np.concatenate(offsets), cells[0].zone_name)
    return SourceRows(values, times, series, entity_rows, zone or own_zone, own_zone)


def _iterate_parts(source: Source | Table) -> Iterator[Table]:
    if isinstance(source, Table):
        yield source
    elif isinstance(source, pd.DataFrame) and source.size:
        size = 1 + PART_CELLS // source.shape[1]
        yield from (read_table(source.iloc[i : i + size]) for i in range(0, len(source), size))
    else:
        yield from read_parts(source)


def _read_present_values(part: Table, table: TableCodec) -> np.ndarray:
    values = read_values(part, table.modeled_columns, table.missing_markers)
    for column, cells in zip(table.modeled_columns, values.T, strict=True):
        if isinstance(column, CategoryColumn):
            cells[(cells == UNSEEN) | (cells < column.missing_count)] = np.nan
    return values


class _EntityIndex:
    """Numbers the entities of consecutive parts. Without their column, all rows are of one."""

    def __init__(self, name: str | None) -> None:
        self.name = name
        self.codes: dict[str, int] = {}
        self.first_rows: list[Table] = []

    def add_rows(self, part: Table) -> np.ndarray:
        """Return the number of each row's entity."""
        texts = ["series"]
        codes = np.zeros(len(part), np.int32)
        if self.name is not None and part.has_column(self.name):
            texts, codes = factorize_cells(part.cells[part.find_name(self.name)])
            require(
                "" not in texts, f"Column {self.name!r} is empty in a row, so it has no series."
            )
        known_count = len(self.codes)
        numbers = np.array([self.codes.setdefault(t, len(self.codes)) for t in texts], np.int32)
        is_new = (numbers[codes] >= known_count) & ~pd.Index(codes).duplicated()
        if is_new.any():
            self.first_rows.append(part.select_rows(is_new))
        return np.asarray(numbers[codes])

    def sort_entities(self) -> tuple[np.ndarray, Table]:
        """Return the rank of each number by name, and the entities' first rows in that order."""
        names = list(self.codes)
        are_numbers = all(map(str.isdecimal, names))
        keys = [(len(name) if are_numbers else 0, name) for name in names]
        order = np.array(sorted(range(len(names)), key=keys.__getitem__))
        return order.argsort().astype(np.int32), sample_rows(self.first_rows, np.inf).take(order)


def _resolve_daylight_saving(
    clock: np.ndarray, series: np.ndarray, zone: str | None, is_date: bool
) -> tuple[str | None, np.ndarray]:
    """Return the zone of times without offsets, if a repeated hour shows one, and them in UTC."""
    if not is_date:
        return None, clock
    order = np.lexsort((clock, series))
    is_repeat = (np.diff(clock[order]) == 0) & (np.diff(series[order]) == 0)
    # In a file that starts with its latest row, the first of two equal times is the later.
    repeats = order[1:][is_repeat] if clock[0] <= clock[-1] else order[:-1][is_repeat]
    zone = zone or zones.find_zone_by_repeats(clock, clock[repeats])
    is_first = np.ones(len(clock), bool)
    is_first[repeats] = False
    return zone, zones.convert_to_utc(clock, zone, is_first)


def arrange_rows(rows: SourceRows, time: TimeColumn) -> SeriesDataset:
    """Put each row at its step. Refuse times that repeat, or that are not on the calendar."""
    time = replace(time, zone=rows.zone, output_zone=rows.output_zone)
    if isinstance(time.calendar, MonthCalendar):
        clock = zones.convert_to_clock(rows.times, rows.zone)
        time = replace(time, calendar=time.calendar.fit_day(clock))
    positions = time.locate(rows.times)
    _validate_alignment(np.isnan(positions), rows, time)
    starts = _find_starts(positions, rows.series)
    positions -= starts[rows.series]
    steps = positions.round().astype(np.int64)
    _validate_alignment(abs(positions - steps) > MAX_JITTER, rows, time)
    lengths = np.zeros(len(starts), np.int64)
    np.maximum.at(lengths, rows.series, steps + 1)
    _validate_length(lengths, rows, time)
    offsets = np.r_[0, lengths.cumsum()]
    row_indices = offsets[rows.series] + steps
    row_counts = np.bincount(row_indices)
    _reject_duplicates(row_counts[row_indices] > 1, rows, time)
    _validate_frequency(row_counts, offsets, time)
    del positions, steps, row_counts
    values = _allocate_grid(offsets[-1], rows.values.shape[1])
    values[row_indices] = rows.values
    return SeriesDataset(
        values,
        time=time,
        offsets=offsets,
        starts=starts,
        row_indices=row_indices,
        row_times=rows.times,
        entity_rows=rows.entity_rows,
    )


def _find_starts(positions: np.ndarray, series: np.ndarray) -> np.ndarray:
    """Return each series' first position, without any jitter that its other rows lack."""
    starts = np.full(series.max() + 1, np.inf)
    np.minimum.at(starts, series, positions)
    deviations = (positions - starts[series] + 0.5) % 1 - 0.5
    if abs(deviations).max() < 1e-9:
        return starts
    return np.asarray(starts + pd.Series(deviations).groupby(series).median().to_numpy())


def _allocate_grid(step_count: int, column_count: int) -> np.ndarray:
    byte_count = 8 * step_count * column_count
    is_large = byte_count > MAX_IN_MEMORY_BYTES
    buffer = allocate_memmap(byte_count) if is_large else np.empty(byte_count, np.uint8)
    grid = buffer.view(np.float64).reshape(step_count, column_count)
    grid.fill(np.nan)
    return grid


def _validate_alignment(is_misaligned: np.ndarray, rows: SourceRows, time: TimeColumn) -> None:
    if is_misaligned.any():
        raise InputError(
            f"The series has a row {time.calendar.describe()}, but {is_misaligned.sum():,} lie "
            f"between those steps: {_list_times(is_misaligned, rows, time)}. Remove or "
            "resample them."
        )


def _validate_length(lengths: np.ndarray, rows: SourceRows, time: TimeColumn) -> None:
    limit = max(MAX_STEPS_PER_ROW * len(rows.times), MIN_STEP_LIMIT)
    if lengths.sum() > limit:
        times = rows.times[rows.series == lengths.argmax()]
        first, last = time.format_times(np.array([times.min(), times.max()]))
        raise InputError(
            f"With a row {time.calendar.describe()}, the times span {lengths.sum():,} steps, past "
            f"the limit of {limit:,} for so few rows. One series runs from {first} to {last}."
        )


def _validate_frequency(row_counts: np.ndarray, offsets: np.ndarray, time: TimeColumn) -> None:
    is_pair = (row_counts[1:] > 0) & (row_counts[:-1] > 0)
    is_pair[offsets[1:-1] - 1] = False
    require(
        is_pair.any() or row_counts.sum() < MIN_ROWS_TO_COMPARE_FREQUENCY * (len(offsets) - 1),
        f"The model has a row {time.calendar.describe()}, but no two of these rows are so close.",
    )


def _reject_duplicates(is_duplicate: np.ndarray, rows: SourceRows, time: TimeColumn) -> None:
    if is_duplicate.any():
        raise InputError(
            f"{is_duplicate.sum():,} rows share their time in column {time.column.name!r} with "
            f"another of their series: {_list_times(is_duplicate, rows, time)}. Remove or merge "
            "them. If they are of different series, train with an `entity_column` that tells those "
            "apart; if they are events, with `kind='events'`."
        )


def _list_times(mask: np.ndarray, rows: SourceRows, time: TimeColumn) -> str:
    """Name the first few times in `mask`, each with a row that has it."""
    times, indices = np.unique(rows.times[mask], return_index=True)
    numbers = np.flatnonzero(mask)[indices[:3]] + 1
    pairs = zip(time.format_times(times[:3]), numbers, strict=True)
    text = ", ".join(f"{cell} (row {number:,})" for cell, number in pairs)
    return text + (", ..." if len(times) > 3 else "")
