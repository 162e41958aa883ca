"""Fit the codec of a series to its training data."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from backdrift.data.dataset import sample_examples
from backdrift.data.sources import Source
from backdrift.modalities.series.codec import SeriesCodec
from backdrift.modalities.series.columns import FittedColumns, fit_columns
from backdrift.modalities.series.datasets import SeriesDataset
from backdrift.modalities.series.layout import ColumnLayout
from backdrift.modalities.series.linear import MIN_WINDOW, validate_window
from backdrift.modalities.series.linear_fitting import (
    fit_linear_model,
    fit_reversion,
    fit_scale_prior,
)
from backdrift.modalities.series.profiles import ProfileGroups, Profiles, Trends
from backdrift.modalities.series.reading import (
    SourceRows,
    arrange_rows,
    move_index_to_columns,
    read_rows,
)
from backdrift.modalities.series.regressors import Regressors
from backdrift.modalities.series.summary import log_summary
from backdrift.modalities.series.times import cycles, zones
from backdrift.modalities.series.times.column import TimeColumn
from backdrift.modalities.series.times.inference import infer_calendar
from backdrift.modalities.tables.columns.marginal import Marginal
from backdrift.runtime.errors import InputError, require
from backdrift.settings import Settings

MIN_ROW_COUNT = 20
DEFAULT_WINDOW = 120
MIN_DEFAULT_WINDOW = 60
MAX_DEFAULT_WINDOW = 256
HORIZONS_PER_WINDOW = 5
MIN_ZERO_FRACTION = 0.05
MAX_FITTED_VALUES = 2**21
MAX_FITTED_WINDOWS = 2048
MIN_FITTED_WINDOWS = 128
MAX_SUMMARIZED_ROWS = 2**17
MAX_DETECTION_STEPS = 5000
MAX_DETECTION_CHANNELS = 16


class NoSeriesError(InputError):
    """The rows are no series, though they may be events."""


def fit_codec(
    source: Source, settings: Settings, hold_out: bool
) -> tuple[SeriesCodec, SeriesDataset]:
    """Read new training data. The model's statistics come from its training split alone."""
    source = move_index_to_columns(source, [settings.time_column, settings.entity_column])
    columns = fit_columns(source, settings)
    if not columns.table.modeled_columns:
        raise NoSeriesError(
            "No column besides the time holds numbers or categories. Declare some with `types`."
        )
    rows = read_rows(source, columns.table, columns.time)
    require(
        len(rows.times) >= MIN_ROW_COUNT,
        f"A series needs {MIN_ROW_COUNT} rows, not {len(rows.times)}.",
    )
    dataset = arrange_rows(rows, _infer_time_column(rows, columns))
    del rows
    # Only now is it certain that the rows are not events, which do take constraints.
    settings.reject(["constraints"], "to a series")
    layout = _assign_roles(dataset, columns)
    dataset = mark_observed_steps(dataset, layout)
    training = dataset.split_latest()[0] if hold_out else dataset
    codec = _fit_statistics(training, layout, columns.time_index, settings.window)
    log_summary(codec, dataset)
    return codec, dataset


def read_dataset(codec: SeriesCodec, source: Source) -> SeriesDataset:
    """Read data as the training data was read."""
    table = codec.layout.table
    source = move_index_to_columns(source, codec.key_names)
    rows = read_rows(source, table, codec.time.column, codec.time.zone)
    return mark_observed_steps(arrange_rows(rows, codec.time), codec.layout)


def mark_observed_steps(dataset: SeriesDataset, layout: ColumnLayout) -> SeriesDataset:
    """Return `dataset` with its `observed_indices`."""
    is_observed = np.zeros(len(dataset), bool)
    for index in layout.channel_indices:
        is_observed |= np.isfinite(dataset.values[:, index])
    require(is_observed.any(), "The series has no value in any channel.")
    return replace(dataset, observed_indices=np.flatnonzero(is_observed))


def _infer_time_column(rows: SourceRows, columns: FittedColumns) -> TimeColumn:
    order = np.lexsort((rows.times, rows.series))
    times = rows.times[order]
    clock = zones.convert_to_clock(times, rows.zone)
    is_continued = np.diff(rows.series[order]) == 0
    calendar = infer_calendar(times, clock, is_continued, columns.time.kind == "date")
    if calendar is None:
        raise NoSeriesError(
            f"The times in column {columns.time.name!r} follow no regular calendar. Resample them "
            "to one. To model them as events, give an `entity_column` and leave out `kind`; to "
            "model each row on its own, leave out `time_column`."
        )
    return TimeColumn(columns.time, columns.time_source, calendar)


def _assign_roles(dataset: SeriesDataset, columns: FittedColumns) -> ColumnLayout:
    """Keep as static only the columns that are so in every row."""
    static_names = set(columns.static_names) - set(columns.known_names)
    for column, values in zip(columns.table.modeled_columns, dataset.values.T, strict=True):
        if column.name in static_names:
            lowest = np.fmin.reduceat(values, dataset.offsets[:-1])
            if (lowest < np.fmax.reduceat(values, dataset.offsets[:-1])).any():
                static_names.remove(column.name)
    layout = ColumnLayout(columns.table, columns.known_names, tuple(sorted(static_names)))
    require(layout.channel_indices, "No column changes over time, besides any `condition_columns`.")
    return layout


def _fit_statistics(
    training: SeriesDataset, layout: ColumnLayout, time_index: int, window: int | None
) -> SeriesCodec:
    indices = training.target_indices
    require(
        len(indices) >= MIN_ROW_COUNT // 2, f"Only {len(indices)} rows have values to train on."
    )
    rows = training.values[sample_examples(indices, MAX_SUMMARIZED_ROWS)]
    layout = _describe_zeros(layout, training, rows)
    cycle_list = _find_cycles(training, layout)
    season = cycles.count_season_steps(training.time.calendar, cycle_list)
    window = _choose_window(window, season, training, len(layout.number_indices))
    context_length = window - max(1, window // HORIZONS_PER_WINDOW)
    means, stds = _compute_moments(rows[:, layout.covariate_number_indices])
    regressors = Regressors(context_length, cycle_list, means, stds.where(stds > 0, 1))

    # Windows a horizon apart have every step as a target once.
    origins = indices[:: window - context_length]
    count = np.clip(
        MAX_FITTED_VALUES // (window * layout.column_count), MIN_FITTED_WINDOWS, MAX_FITTED_WINDOWS
    )
    origins = np.sort(np.random.default_rng(0).permutation(origins)[:count])
    windows = training.gather_around(origins, context_length, window)
    x = torch.from_numpy(windows.values[..., layout.number_indices])
    inputs = regressors.compute(windows, layout)
    prior = fit_scale_prior(x, inputs, layout.precision)
    row_count = min(len(indices), len(origins) * window)
    linear = fit_linear_model(x, inputs, prior, context_length, season, row_count)
    trends = Trends.fit(training, layout.number_indices, prior)
    series = training.find_series(origins)
    anchors = trends.create_anchors(series, origins - training.offsets[series], np.nan)
    linear = fit_reversion(linear, x, inputs, anchors)

    channel_means, channel_stds = _compute_moments(rows[:, layout.number_indices])
    return SeriesCodec(
        layout=layout,
        time=training.time,
        time_index=time_index,
        regressors=regressors,
        linear=linear,
        season=season,
        means=channel_means,
        stds=channel_stds,
    )


def _compute_moments(rows: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return each column's mean and standard deviation; 0 if it has no value."""
    values = torch.from_numpy(rows)
    means = values.nanmean(0).nan_to_num(0)
    return means, (values - means).square().nanmean(0).sqrt().nan_to_num(0)


def _describe_zeros(
    layout: ColumnLayout, training: SeriesDataset, rows: np.ndarray
) -> ColumnLayout:
    """Find the numeric channels that are never negative, and those with a point mass at zero."""
    has_zero_flag = []
    is_nonnegative = []
    for index in layout.number_indices:
        is_nonnegative.append(not (training.values[training.target_indices, index] < 0).any())
        values, counts = np.unique(rows[np.isfinite(rows[:, index]), index], return_counts=True)
        zero_count = counts[values == 0].sum()
        # Whole degrees of a temperature are zero no more often than they are one.
        is_special = is_nonnegative[-1] or zero_count > 3 * counts[values != 0].max(initial=0)
        has_zero_flag.append(bool(is_special and zero_count > MIN_ZERO_FRACTION * counts.sum()))
    return replace(layout, has_zero_flag=tuple(has_zero_flag), is_nonnegative=tuple(is_nonnegative))


def _find_cycles(training: SeriesDataset, layout: ColumnLayout) -> tuple[cycles.Cycle, ...]:
    """Return the calendar's cycles; for times that are numbers, one that the data shows."""
    calendar = training.time.calendar
    if calendar.is_date:
        positions = training.locate(training.target_indices)
        ends = training.time.compute_clock(np.array([positions.min(), positions.max() + 1]))
        return cycles.list_calendar_cycles(calendar, float(np.ptp(ends)))
    longest = np.diff(training.offsets).argmax(keepdims=True)
    values = training.gather(longest, np.zeros(1, int), MAX_DETECTION_STEPS).values[0]
    period = cycles.detect_period(values[:, layout.channel_indices[:MAX_DETECTION_CHANNELS]])
    return () if period is None else (cycles.create_cycle(period * calendar.step, calendar.step),)


def _choose_window(
    window: int | None, season: int, training: SeriesDataset, channel_count: int
) -> int:
    """Return the user's window; by default five seasons, if those fit."""
    if window is None:
        candidates: Sequence[int] = (HORIZONS_PER_WINDOW * season, 5 * season // 2, DEFAULT_WINDOW)
        window = next(size for size in candidates if size <= MAX_DEFAULT_WINDOW)
        window *= math.ceil(MIN_DEFAULT_WINDOW / window)
        counts = np.bincount(training.find_series(training.target_indices))
        window = max(MIN_WINDOW, min(window, int(counts.max()), int(counts.sum()) // 2))
    validate_window(window, channel_count)
    return window


def fit_profiles(
    training: SeriesDataset, layout: ColumnLayout, trends: Trends
) -> ProfileGroups | None:
    """Summarize the series that have training rows; None if they are too few to protect."""
    min_size = 1 if layout.table.entity_column is None else layout.table.min_count or 1
    series = pd.unique(training.find_series(training.target_indices))
    if len(series) < min_size:
        return None
    static = np.empty((len(series), len(layout.static_indices)))
    for column, index in zip(static.T, layout.static_indices, strict=True):
        column[:] = np.fmax.reduceat(training.values[:, index], training.offsets[:-1])[series]
    is_number = np.array(layout.static_indices, int) < layout.table.number_count
    starts = training.starts[series]
    stops = starts + np.diff(training.offsets)[series]
    profiles = Profiles(starts, stops, trends[series], static[:, is_number], static[:, ~is_number])
    return ProfileGroups.fit(profiles, min_size)


def refit_ranges(layout: ColumnLayout, dataset: SeriesDataset) -> ColumnLayout:
    """Return the layout with the protected range of each number in data to tune on."""
    table = layout.table
    indices = sample_examples(dataset.observed_indices, MAX_SUMMARIZED_ROWS)
    subjects = dataset.find_series(indices) if table.entity_column else np.arange(len(indices))
    columns = {column.name: column for column in table.columns}
    for column, values in zip(table.number_columns, dataset.values[indices].T, strict=False):
        is_present = np.isfinite(values)
        if len(pd.unique(subjects[is_present])) >= (table.min_count or 1):
            marginal = Marginal.fit(values[is_present], subjects[is_present], table.min_count or 1)
            columns[column.name] = replace(column, marginal=marginal)
    return replace(layout, table=replace(table, columns=tuple(columns.values())))
