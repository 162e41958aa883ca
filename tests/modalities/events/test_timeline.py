from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from backdrift.modalities.events.timeline import GAP, LATER_TICK, SAME_TICK, SAME_TIME, Timeline
from backdrift.modalities.tables.columns.date_formats import DateFormat
from backdrift.modalities.tables.columns.marginal import Marginal
from backdrift.modalities.tables.columns.number_formats import NumberFormat
from backdrift.modalities.tables.columns.types import NumberColumn
from backdrift.modalities.tables.rules.calendars import BUSINESS_DAYS, MONTH_END, CalendarRule

BUSINESS_RULE = CalendarRule("", ("time",), "day_of_week", BUSINESS_DAYS)
MONTH_END_RULE = CalendarRule("", ("time",), MONTH_END, (1,))


def convert_to_seconds(times):
    return pd.DatetimeIndex(times).as_unit("ms").astype("int64").to_numpy() / 1000


def create_timeline(times, *rules, cell_format=None):
    cell_format = cell_format or DateFormat("ISO8601")
    return Timeline(NumberColumn("time", "float64", None, cell_format, Marginal.fit(times)), rules)


BUSINESS_TIMES = convert_to_seconds(pd.bdate_range("1969-12-01", periods=200))
GRIDS = {
    "business days": (BUSINESS_TIMES, [BUSINESS_RULE], None),
    "days at noon": (BUSINESS_TIMES + 43_200, [], None),
    "month ends": (
        convert_to_seconds(pd.date_range("2020-01-31", periods=200, freq="ME")),
        [MONTH_END_RULE],
        None,
    ),
    "milliseconds": (
        convert_to_seconds(
            pd.date_range("2024-01-01", periods=200, freq="9000001ms").append(
                pd.DatetimeIndex(["2024-02-01"])
            )
        ),
        [],
        None,
    ),
    "tenths": ((np.arange(200) / 10 - 3).round(1), [], NumberFormat()),
}


@pytest.mark.parametrize("name", GRIDS)
@given(indices=st.lists(st.integers(0, 199), min_size=1, max_size=12), is_periodic=st.booleans())
def test_join_times_inverts_split_times(name, indices, is_periodic):
    grid, rules, cell_format = GRIDS[name]
    timeline = create_timeline(grid, *rules, cell_format=cell_format)
    timeline = replace(timeline, common_gaps=(1.0, 0.3, 7.0) if is_periodic else ())
    times = grid[sorted(indices)]
    previous_times = np.r_[np.nan, times[:-1]]
    steps, parts = timeline.split_times(times, previous_times)
    np.testing.assert_array_equal(timeline.join_times(steps, parts, previous_times), times)


@given(first=st.integers(0, 199), second=st.integers(0, 199))
def test_gap_counts_business_days(first, second):
    start, stop = BUSINESS_TIMES[sorted([first, second])]
    timeline = create_timeline(BUSINESS_TIMES, BUSINESS_RULE)
    _, parts = timeline.split_times(np.array([stop]), np.array([start]))
    days = (np.array([start, stop]) // 86_400).astype(int).astype("M8[D]")
    assert np.nan_to_num(parts[0, GAP]) == np.busday_count(*days)


def test_times_past_the_period_or_the_day_are_nan():
    times = convert_to_seconds(pd.date_range("2024-01-01 09:00", "2024-01-03 12:00", freq="h"))
    steps = np.array([LATER_TICK, LATER_TICK, SAME_TICK, SAME_TICK, SAME_TIME])
    parts = np.zeros((5, 4))
    parts[:2, 1:3] = [2, 13 * 3600], [3, 0]
    parts[2:, 3] = 15 * 3600, 14 * 3600, 99 * 3600
    joined = create_timeline(times).join_times(steps, parts, times[:1].repeat(5))
    np.testing.assert_array_equal(joined, [np.nan, np.nan, np.nan, times[14], times[0]])
