"""Calendars and zones, against pandas' own ranges."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from series_data import make_series, simulate_noise, train_series

from backdrift import InputError
from backdrift.modalities.series.times.cycles import detect_period
from backdrift.modalities.series.times.inference import infer_calendar
from backdrift.modalities.series.times.zones import count_seconds

FREQUENCIES = [
    *("250ms", "s", "15min", "h", "6h", "D", "2D", "B", "bh", "W-SUN", "4W-MON"),
    *("MS", "ME", "BME", "BMS", "QS", "QE", "QE-JAN", "YS", "YE"),
]


def infer(times):
    return infer_calendar(times, times, np.ones(len(times) - 1, bool), is_date=True)


@pytest.mark.parametrize("frequency", FREQUENCIES)
@given(day=st.integers(0, 20_000), seed=st.integers(0, 99))
def test_calendar_continues_a_range_with_gaps(frequency, day, seed):
    start = pd.Timestamp("1950-01-01") + pd.Timedelta(days=day)
    times = count_seconds(pd.date_range(start, periods=120, freq=frequency))
    calendar = infer(times[:100][np.random.default_rng(seed).random(100) > 0.05])
    first = calendar.locate(times[:1])
    np.testing.assert_array_equal(calendar.compute_times(first + np.arange(120)), times)


def test_stray_weekend_row_is_named_and_not_forecast():
    frame = make_series(300, "B")
    stray = frame[:1].assign(date=pd.Timestamp("2021-06-05"))
    with pytest.raises(InputError, match=r"every business day.*2021-06-05"):
        train_series(pd.concat([frame, stray]))


def test_short_saturdays_keep_their_own_hours():
    times = pd.date_range("2021-01-04", periods=24 * 7 * 12, freq="h")
    closing = np.select([times.day_of_week < 5, times.day_of_week == 5], [18, 13], 0)
    times = count_seconds(times[(times.hour >= 9) & (times.hour < closing)])
    calendar = infer(times[:-60])
    np.testing.assert_array_equal(
        calendar.compute_times(calendar.locate(times[:1]) + np.arange(len(times))), times
    )


@pytest.mark.parametrize(("step", "jitter"), [(60, 1), (0.1, 0.005), (60.02, 5)])
def test_step_of_uneven_times_does_not_drift(step, jitter):
    times = (
        1.7e9 + step * np.arange(10_000) + np.random.default_rng(0).uniform(-jitter, jitter, 10_000)
    )
    assert infer(times).step == pytest.approx(step, abs=2 * jitter / 9999)


def test_each_entity_keeps_its_day_of_the_month():
    months = make_series(40, "MS", "2020-01-01")
    frame = pd.concat(
        months.assign(day=day, date=months.date + pd.Timedelta(days=day - 1)) for day in (5, 20)
    )
    result = train_series(frame, entity_column="day").forecast(frame, 1, 1)
    assert result.date.astype(str).tolist() == ["2023-05-05", "2023-05-20"]


@pytest.mark.parametrize("pattern", ["%Y-%m", "%b %Y", "%Y%m", "%m/%Y"])
def test_months_keep_their_format(pattern, tmp_path):
    path = tmp_path / "months.csv"
    make_series(60, "MS", "2020-01-01").to_csv(path, date_format=pattern, index=False)
    train_series(path).forecast(path, 1, 1, out=tmp_path / "next.csv")
    assert pd.read_csv(tmp_path / "next.csv", dtype=str).date[0] == pd.Timestamp("2025").strftime(
        pattern
    )


def test_poisson_times_have_no_calendar():
    assert infer(np.random.default_rng(0).exponential(600, 500).cumsum().round()) is None


def test_sensor_jitter_is_tolerated():
    frame = make_series(frequency="min")
    expected = frame.date.iloc[-1] + pd.Timedelta(minutes=1)
    frame["date"] += pd.to_timedelta(np.random.default_rng(0).integers(-3, 4, len(frame)), "s")
    (time,) = train_series(frame).forecast(frame, 1, 1).date
    assert abs(time - expected) <= pd.Timedelta(seconds=1)


@pytest.mark.parametrize("frequency", ["h", "D"])
@pytest.mark.parametrize("end", ["2021-03-27", "2021-10-30"])
def test_forecast_crosses_daylight_saving(frequency, end):
    times = pd.date_range(end=end, periods=150, freq=frequency, tz="Europe/Berlin")
    frame = make_series(150).assign(date=times)
    expected = pd.date_range(times[-1], periods=41, freq=frequency)[1:]
    result = train_series(frame).forecast(frame, 40, 1)
    assert result.date.tolist() == expected.tolist()
    assert str(result.date.dt.tz) == "Europe/Berlin"


@pytest.mark.parametrize("zone", ["UTC", "Europe/Berlin"])
def test_steps_of_several_hours_follow_the_clock_that_they_kept(zone):
    times = pd.date_range("2021-03-01", periods=1100, freq="6h").tz_localize(zone)
    frame = make_series(1100).assign(date=times.tz_convert("Europe/Berlin"))
    result = train_series(frame[:200]).forecast(frame[:950], 150, 1)
    assert result.date.tolist() == frame.date[950:].tolist()


@pytest.mark.parametrize("pattern", ["%Y-%m-%dT%H:%M:%S%:z", "%Y-%m-%d %H:%M"])
def test_file_with_a_repeated_hour_matches_the_zoned_frame(pattern, tmp_path):
    frame = make_series(frequency="h", start="2021-10-27", tz="Europe/Berlin")
    path = tmp_path / "load.csv"
    frame.assign(date=[time.to_pydatetime().strftime(pattern) for time in frame.date]).to_csv(
        path, index=False
    )
    result = train_series(path).forecast(path, 3, 2, seed=0, out=tmp_path / "next.csv")
    expected = train_series(frame).forecast(frame, 3, 2, seed=0)
    assert result.load.tolist() == expected.load.tolist()
    first = expected.date[0].to_pydatetime().strftime(pattern)
    assert pd.read_csv(tmp_path / "next.csv").date[0] == first


def test_history_in_another_zone_keeps_its_own():
    frame = make_series(frequency="h", tz="America/New_York")
    model = train_series(frame)
    expected = model.forecast(frame, 5, 2, seed=0)
    result = model.forecast(frame.assign(date=frame.date.dt.tz_convert("UTC")), 5, 2, seed=0)
    pd.testing.assert_frame_equal(result, expected.assign(date=expected.date.dt.tz_convert("UTC")))


def test_history_may_have_another_day_of_the_month():
    model = train_series(make_series(frequency="MS"))
    result = model.forecast(make_series(2, "ME", "2023-12-31"), 2, 1)
    assert result.date.astype(str).tolist() == ["2024-02-29", "2024-03-31"]


@pytest.mark.parametrize("times", [np.arange(1900, 2000), np.arange(100) / 10])
def test_times_may_be_numbers(times):
    frame = make_series(100).assign(date=times)
    result = train_series(frame).forecast(frame[:-3], 3, 1)
    pd.testing.assert_series_equal(result.date, frame.date[-3:].reset_index(drop=True))


@pytest.mark.parametrize(
    ("frequency", "message"), [("2D", "so close"), ("MS", "so close"), ("h", "between those")]
)
def test_history_of_another_frequency_is_refused(frequency, message):
    with pytest.raises(InputError, match=message):
        train_series(make_series()).forecast(make_series(50, frequency), 1)


def test_period_of_numbered_steps_is_detected():
    noise = simulate_noise(600)[:, None]
    assert detect_period(noise + 3 * (np.arange(600)[:, None] % 17 == 0)) == 17
    assert detect_period(noise) is None
