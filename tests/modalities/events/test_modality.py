import numpy as np
import pandas as pd
import pytest
from event_data import CLOSING_HOUR, EVENT_SETTINGS, OPENING_HOUR, make_orders, make_purchases

import backdrift
from backdrift.modalities.events import fitting
from backdrift.modalities.events.datasets import read_events
from backdrift.modalities.events.evaluation import HistorySet, check_copies
from backdrift.modalities.events.timeline import GAP

ORDERS = make_orders()
PURCHASES = make_purchases(300)
SMALL_PURCHASES = make_purchases()


def train_briefly(data, out=None, **settings):
    return backdrift.train(data, out, **{"steps": 2, "batch_size": 8} | EVENT_SETTINGS | settings)


@pytest.fixture(scope="module")
def order_model():
    return train_briefly(ORDERS.sample(frac=1, random_state=0), constraints=["net > 0"])


@pytest.fixture(scope="module")
def purchase_model():
    return backdrift.train(PURCHASES, **EVENT_SETTINGS, steps=200, batch_size=64)


def test_histories_keep_the_structure_of_the_table(order_model):
    samples = order_model.sample(100, seed=0, steps=4)
    histories = samples.groupby("customer", sort=False)
    assert samples.dtypes.equals(ORDERS.dtypes)
    assert histories.ngroup().is_monotonic_increasing
    assert histories.ngroups == samples.email.nunique() == 100 < len(samples)
    assert histories.time.is_monotonic_increasing.all()
    assert (histories[["email", "region", "age"]].nunique(dropna=False) == 1).all(axis=None)
    assert samples.order_id.is_unique
    for name in "customer", "email", "order_id":
        assert not samples[name].isin(ORDERS[name]).any()
    assert samples.time.between(ORDERS.time.min(), ORDERS.time.max()).all()
    assert samples.time.dt.day_of_week.max() == 4
    assert samples.time.dt.hour.between(OPENING_HOUR, CLOSING_HOUR - 1).all()
    assert not samples.time.dt.second.any()
    assert (samples.shipped > samples.time).all()
    np.testing.assert_allclose(samples.total, samples.net + samples.tax)


def test_samples_depend_on_neither_parts_nor_batches(order_model):
    expected = order_model.sample(7, seed=1, steps=2)
    parts = list(order_model.stream(7, part_size=3, batch_size=2, seed=1, steps=2))
    assert [part.customer.nunique() for part in parts] == [3, 3, 1]
    pd.testing.assert_frame_equal(pd.concat(parts, ignore_index=True), expected)


def test_model_learns_lengths_gaps_and_amounts(purchase_model):
    samples = purchase_model.sample(600, seed=0)
    counts, real_counts = (frame.customer.value_counts() for frame in (samples, PURCHASES))
    assert counts.mean() == pytest.approx(real_counts.mean(), rel=0.03)
    assert (counts == 1).mean() == pytest.approx((real_counts == 1).mean(), rel=0.03)
    is_weekly = samples.plan == "weekly"
    gaps = samples.groupby("customer").time.diff().dt.days
    assert (gaps == np.where(is_weekly, 7, 30))[gaps.notna()].mean() > 0.97
    np.testing.assert_allclose(samples.groupby("plan").amount.median(), [40, 10], atol=0.5)
    assert gaps.min() > 0


def test_score_names_the_unusual_event_in_the_order_of_the_rows(purchase_model, tmp_path):
    frame = make_purchases(30, seed=1).iloc[::-1].reset_index(drop=True)
    index = frame.index[frame.customer.duplicated(keep="last")][0]
    frame.loc[index, "time"] += pd.Timedelta(days=45)
    score = purchase_model.score(frame, out=tmp_path / "scores.csv")
    written = pd.read_csv(tmp_path / "scores.csv", parse_dates=["time"])
    assert list(written) == ["customer", "time", "bits_per_dim", "stderr"]
    assert written.customer.equals(frame.customer)
    assert (written.time == frame.time).all()
    is_later = frame.customer.duplicated(keep="last")
    assert pd.Series(score.per_example)[is_later].idxmax() == index


def test_score_is_finite_outside_the_period_and_the_calendar(order_model):
    frame = ORDERS[:40].copy()
    expected = order_model.score(frame).bits_per_dim
    frame[["time", "shipped"]] += pd.Timedelta(days=400)
    assert expected < order_model.score(frame).bits_per_dim < np.inf


def test_report_sets_figures_beside_those_of_real_data(purchase_model, tmp_path):
    report = purchase_model.evaluate(PURCHASES, out=tmp_path / "report.html", steps=8)
    counts = PURCHASES.customer.value_counts()
    gaps = PURCHASES.groupby("customer").time.diff().dt.days
    assert report.figures["events_per_entity"].floor == pytest.approx(counts.mean())
    assert report.figures["single_event_fraction"].floor == pytest.approx((counts == 1).mean())
    assert report.figures["mean_gap"].floor == pytest.approx(gaps.mean())
    assert report.memorised is False
    page = (tmp_path / "report.html").read_text()
    assert not any(customer in page for customer in counts.index)


def test_copies_of_rare_histories_are_flagged(purchase_model):
    codec = purchase_model.codec
    common = PURCHASES[:1].loc[[0] * 300].assign(customer=np.arange(300), amount=11.111)
    training, copied, shared, fresh = (
        HistorySet.from_dataset(codec, read_events(codec, frame))
        for frame in (pd.concat([PURCHASES, common]), PURCHASES, common, make_purchases(300, 1))
    )
    findings = check_copies(copied, training)
    assert findings.has_leak
    assert findings.figures["copied_histories"].value == 1
    assert check_copies(shared, training).figures["copied_histories"].value == 0
    assert not check_copies(fresh, training).has_leak


def test_run_stores_no_outlier_of_one_entity():
    outlier = SMALL_PURCHASES[:1].loc[[0] * 90].assign(customer="C99999")
    outlier["time"] += pd.to_timedelta(np.arange(90) * 211, unit="D")
    codec = train_briefly(pd.concat([SMALL_PURCHASES, outlier])).codec
    assert codec.event_counts.high <= 6
    assert max([codec.time_parts[GAP].high, *codec.common_gaps]) <= 30
    assert codec.timeline.end <= SMALL_PURCHASES.time.max().timestamp()


def test_validation_holds_out_whole_entities(order_model):
    training, validation = order_model.modality.split(order_model.modality.read(ORDERS), True)
    assert len(validation)
    assert not np.isin(validation.subjects, training.subjects).any()


@pytest.mark.parametrize(
    "convert",
    [
        lambda times: times.dt.month,
        lambda times: times.dt.day_of_year / 7.3,
        lambda times: times.dt.tz_localize("Europe/Paris"),
        lambda times: times.dt.date,
    ],
    ids=["few integers", "floats", "time zone", "date objects"],
)
def test_times_keep_their_type_and_range(convert):
    frame = SMALL_PURCHASES.assign(time=convert(SMALL_PURCHASES.time))[["customer", "time"]]
    samples = train_briefly(frame).sample(20, seed=0, steps=2)
    assert samples.dtypes.equals(frame.dtypes)
    assert samples.time.between(frame.time.min(), frame.time.max()).all()
    assert samples.groupby("customer").time.is_monotonic_increasing.all()


def test_command_line_resumes_and_keeps_the_file_format(tmp_path, cli):
    path = tmp_path / "events.csv"
    SMALL_PURCHASES.to_csv(path, sep=";", decimal=",", date_format="%d.%m.%Y", index=False)
    run = tmp_path / "run"
    flags = ["--kind", "events", "--time-column", "Time", "--entity-column", "CUSTOMER"]
    assert cli("train", path, "--out", run, *flags, "--steps", 2)[0] == 0
    assert "Resuming at step 2" in cli("train", path, "--out", run, "--steps", 3)[2]
    assert cli("sample", run, "-n", 5, "--steps", 2, "--out", tmp_path / "samples.csv")[0] == 0
    header, *rows = (tmp_path / "samples.csv").read_text().splitlines()
    assert header == "customer;time;plan;amount"
    assert pd.Series(rows).str.fullmatch(r"C\d+;\d\d\.\d\d\.2024;(week|month)ly;\d+(,\d+)?").all()
    assert "histories by customer" in cli("info", run)[1]


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({}, {"entity_column": None}, "`entity_column` to say whose history"),
        ({}, {"entity_column": "time"}, "are both 'time'"),
        ({}, {"time_column": "date"}, "There is no column 'date'"),
        ({}, {"time_column": "plan"}, "`time_column='plan'` must hold several dates"),
        ({}, {"types": {"customer": "category"}}, "must have the type identifier"),
        ({}, {"condition_columns": ["plan"]}, "does not apply to an event table"),
        ({"customer": np.arange(len(SMALL_PURCHASES))}, {}, "have a second event"),
        ({"time": SMALL_PURCHASES.time.shift()}, {}, "no value in `time_column='time'`"),
        ({"customer": SMALL_PURCHASES.customer.shift()}, {}, "no value in `entity_column="),
    ],
)
def test_unusable_data_is_refused(changes, settings, message):
    with pytest.raises(backdrift.InputError, match=message):
        train_briefly(SMALL_PURCHASES.assign(**changes), **settings)


def test_history_past_the_length_limit_is_refused(monkeypatch):
    monkeypatch.setattr(fitting, "MAX_EVENTS_PER_ENTITY", 5)
    with pytest.raises(backdrift.InputError, match="has 6 events, past the limit of 5"):
        train_briefly(SMALL_PURCHASES)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.fill(PURCHASES), "does not fill"),
        (lambda model: model.sample(2, where={"plan": "weekly"}), "`where`"),
        (lambda model: model.sample(2, guidance=2), "`guidance=2` does not apply"),
        (lambda model: model.score(PURCHASES.drop(columns="customer")), "no column 'customer'"),
        (lambda model: backdrift.train(PURCHASES, base=model, steps=1), "cannot be a `base`"),
    ],
)
def test_inapplicable_request_is_refused(purchase_model, call, message):
    with pytest.raises(backdrift.InputError, match=message):
        call(purchase_model)
