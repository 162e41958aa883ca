"""Forecasting, filling, scoring, sampling and the backtest."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from series_data import make_series, make_stores, simulate_noise, train_series

import backdrift
from backdrift import InputError

FRAME = make_series(400)
STORES = make_stores(12, 120)


@pytest.fixture(scope="module")
def model():
    return train_series(FRAME, window=20)


@pytest.fixture(scope="module")
def store_model():
    options = {"entity_column": "store", "condition_columns": ["promotion"], "window": 20}
    return train_series(STORES, steps=200, batch_size=16, **options)


@given(length=st.integers(1, 60), horizon=st.integers(1, 13))
def test_forecast_follows_any_history_for_any_horizon(model, length, horizon):
    result = model.forecast(FRAME[:length], horizon, 3, seed=0)
    assert list(result) == ["draw", "date", "load"]
    assert result.draw.tolist() == np.repeat([1, 2, 3], horizon).tolist()
    assert result.date.tolist() == FRAME.date[length : length + horizon].tolist() * 3
    assert result.load.between(0, 60).all()


@given(shift=st.integers(-(10**9), 10**9))
def test_forecast_moves_with_the_level_of_its_history(model, shift):
    result = model.forecast(FRAME.assign(load=FRAME.load + 1000 * shift), 9, 2, seed=0)
    expected = model.forecast(FRAME, 9, 2, seed=0).load + 1000 * shift
    np.testing.assert_allclose(result.load, expected, atol=0.05, rtol=0)


def test_trend_outgrows_a_small_integer_dtype():
    frame = make_series(120).assign(load=np.arange(120, dtype=np.int8) + (np.arange(120) % 3 == 0))
    assert train_series(frame).forecast(frame, 30, quantiles=[0.5]).load.iloc[-1] == pytest.approx(
        149, abs=4
    )


@pytest.mark.parametrize("horizon", [3, 9])
def test_draws_do_not_depend_on_the_batch(store_model, horizon):
    results = (
        store_model.forecast(STORES, horizon, 2, seed=1, batch_size=size) for size in (5, None)
    )
    pd.testing.assert_frame_equal(*results)


def test_quantiles_are_those_of_the_draws(store_model):
    draws = store_model.forecast(STORES, 2, 21, seed=0).groupby(["store", "date"])
    result = store_model.forecast(STORES, 2, 21, seed=0, quantiles=[0.5]).set_index(
        ["store", "date"]
    )
    assert result.sales.to_dict() == draws.sales.median().to_dict()
    assert result.weather.to_dict() == draws.weather.agg(lambda cells: cells.mode()[0]).to_dict()


def test_known_column_conditions_the_forecast(store_model):
    history = STORES[STORES.store == "shop-3"]
    dates = pd.date_range(history.date.max(), periods=5)[1:]
    future = pd.DataFrame({"store": "shop-3", "date": dates, "promotion": [0, 1, 0, 1]})
    draws = store_model.forecast(pd.concat([history, future]), 4, 400, seed=0)
    means = draws.groupby("date").sales.mean().to_numpy()
    assert means[1::2].min() - means[::2].max() > 4
    assert draws.sales.min() == 0
    assert (draws.sales == 0).mean() == pytest.approx(0.2, abs=0.1)


def test_large_and_rare_effect_is_forecast_in_full():
    frame = make_series(1000).assign(sale=(np.arange(1000) % 120 == 119).astype(int))
    frame["load"] += 100 * frame.sale
    model = train_series(frame, condition_columns=["sale"])
    history = frame[:961].assign(load=frame.load[:958])
    medians = model.forecast(history, 3, quantiles=[0.5]).load
    np.testing.assert_allclose(medians, [20, 120, 20], rtol=0.2)


def test_channel_that_is_empty_in_the_window_keeps_its_own_series_range():
    noise = make_series(200)
    frame = pd.concat(
        (noise.assign(size=size, load=noise.load * size, other=noise.load) for size in (1, 1000)),
        ignore_index=True,
    )
    model = train_series(frame, entity_column="size", window=20)
    small = frame[:200].assign(load=noise.load.mask((noise.index < 50) | (noise.index > 150)))
    assert model.forecast(small, 8, 20, seed=0).load.between(5, 35).all()
    assert model.fill(small, draws=5, seed=0).load.between(0, 40).all()


def test_channel_without_consecutive_values_has_its_trend():
    frame = make_series(300).assign(total=np.where(np.arange(300) % 3, np.nan, np.arange(300.0)))
    result = train_series(frame).forecast(frame, 12, quantiles=[0.5])
    assert result.total.iloc[-1] == pytest.approx(311, abs=3)


def test_categories_persist_within_a_draw(store_model):
    weather = store_model.forecast(STORES, 8, 30, seed=0).weather.to_numpy().reshape(-1, 8)
    real = STORES.weather.to_numpy()
    expected = (real[1:] == real[:-1]).mean()
    assert (weather[:, 1:] == weather[:, :-1]).mean() == pytest.approx(expected, abs=0.08)


def test_series_of_categories_alone():
    frame = make_series(300).assign(load=["a", "a", "b"] * 100)
    model = train_series(frame, steps=150, window=15)
    assert model.forecast(frame, 3, quantiles=[0.5]).load.tolist() == ["a", "a", "b"]
    assert np.median(model.score(frame).per_example) < 0.3
    assert model.evaluate(frame).figures["accuracy"].value > 0.9


@given(length=st.integers(2, 90), rate=st.floats(0, 1), draws=st.sampled_from([None, 2]))
def test_fill_changes_every_gap_and_nothing_else(store_model, length, rate, draws):
    frame = STORES[100 : 100 + length].sample(frac=1, random_state=0).astype({"sales": float})
    is_gap = np.random.default_rng(length).random((length, 2)) < rate
    is_gap[0] = False
    frame[["sales", "weather"]] = frame[["sales", "weather"]].mask(is_gap)
    result = store_model.fill(frame, draws=draws, seed=0)[frame.columns]
    assert result.notna().all(axis=None)
    for part in (result[:length], result[-length:]):
        pd.testing.assert_frame_equal(part.mask(frame.isna().to_numpy()), frame, check_dtype=False)


def test_fill_keeps_a_time_index(model):
    frame = FRAME.set_index("date")
    result = model.fill(frame.mask(frame > 22))
    pd.testing.assert_frame_equal(result.mask(frame > 22), frame.mask(frame > 22))
    assert result.load.notna().all()


@pytest.mark.parametrize("draws", [None, 1])
def test_long_gap_joins_both_of_its_ends(draws):
    frame = make_series(600).assign(load=simulate_noise(600, 1.0))
    model = train_series(frame, window=20)
    frame["load"] += 60 * (frame.index >= 300)
    frame.loc[200:399, "load"] = np.nan
    result = model.fill(frame, draws=draws, seed=0).load
    assert result.diff().abs().max() < 6
    assert result[300] == pytest.approx((result[199] + result[400]) / 2, abs=20)


def test_anomaly_has_the_highest_score(model):
    frame = FRAME.copy()
    frame.loc[123, "load"] += 8
    frame.loc[50, "load"] = np.nan
    score = model.score(frame)
    assert np.nanargmax(score.per_example) == 123
    assert "least likely: 2021-05-07" in repr(score)
    assert json.loads(json.dumps(score.as_dict(), allow_nan=False))["per_example"][50] is None


def test_score_sees_no_later_row(model):
    np.testing.assert_allclose(
        model.score(FRAME[:99]).per_example, model.score(FRAME).per_example[:99], atol=1e-4
    )


def test_long_sample_keeps_the_level_spread_and_autocorrelation(model):
    samples = model.sample(8, seed=0)
    assert samples.date.tolist() == FRAME.date.tolist() * 8
    assert samples.load.mean() == pytest.approx(FRAME.load.mean(), abs=0.4)
    assert samples.load.std() == pytest.approx(FRAME.load.std(), rel=0.25)
    assert samples.load.autocorr() == pytest.approx(0.7, abs=0.12)


def test_draws_that_are_too_rough_do_not_compound():
    model = train_series(FRAME, window=20)
    model.network.shared_second.bias.data[1] = 0.5
    roughness = FRAME.load.diff().abs().mean()
    filled = model.fill(FRAME.assign(load=FRAME.load[:40]), draws=4, seed=0)
    for paths in (model.forecast(FRAME, 400, 4, seed=0), model.sample(4, seed=0), filled):
        assert paths.groupby("draw").load.diff().abs().mean() < 3 * roughness


def test_synthetic_entities_have_their_own_names_lengths_and_static_values(store_model):
    samples = store_model.sample(30, seed=0)
    assert samples.dtypes.to_dict() == STORES.drop(columns="promotion").dtypes.to_dict()
    assert set(samples.store).isdisjoint(STORES.store)
    groups = samples.groupby("store")
    assert groups.ngroups == 30 and groups.size().nunique() > 5 and groups.size().max() <= 120
    assert (groups.region.nunique() == 1).all() and set(samples.region) == {"a", "b"}
    parts = pd.concat(store_model.stream(30, part_size=7, seed=0), ignore_index=True)
    pd.testing.assert_frame_equal(parts, samples)


def test_backtest_uses_only_rows_after_training(model):
    report = model.evaluate(FRAME, horizon=2)
    assert report.figures["crps"].count == 39
    assert report.figures["crps"].value < report.figures["crps"].floor
    assert report.figures["coverage_90"].value == pytest.approx(0.9, abs=0.1)
    assert "No row is later" in model.evaluate(FRAME[:100]).notes[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.forecast(FRAME, 0), "horizon=0"),
        (lambda model: model.forecast(FRAME, 10**9), "past the limit"),
        (lambda model: model.forecast(FRAME, 1, quantiles=[95]), "from 0 to 1"),
        (lambda model: model.forecast(FRAME[["date"]], 1), "no column 'load'"),
        (lambda model: model.sample(guidance=2), "guidance"),
        (lambda model: model.sample(accept=bool), "accept"),
        (lambda model: model.sample(length=10**9), "past the limit"),
        (lambda model: model.calibrate(4), "images or arrays"),
        (lambda model: model.edit(FRAME), "images or arrays"),
        (lambda model: backdrift.train_classifier(model, FRAME, "unused"), "no classifier"),
        (lambda _: backdrift.train(FRAME, steps=1).forecast(FRAME, 1), "`time_column`"),
    ],
)
def test_bad_request_is_refused(model, call, message):
    with pytest.raises(InputError, match=message):
        call(model)


def test_forecast_replaces_an_earlier_one_but_no_copy_of_the_training_data(model, tmp_path):
    path = tmp_path / "next.csv"
    for horizon in (2, 3):
        model.forecast(FRAME, horizon, 1, out=path, overwrite=True)
    assert len(pd.read_csv(path)) == 3
    FRAME.to_csv(path, index=False)
    with pytest.raises(InputError, match="training data"):
        model.forecast(FRAME, 1, out=path, overwrite=True)


def test_commands_keep_the_users_text_as_text(store_model, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store_model.save("run")
    frame = STORES[:230].replace({"shop-0": "=SUM(A1)$\\frac$<b>"})
    text = frame.to_csv(index=False).replace("-01-09,", "-01-09, ").replace(",dry,", ",,", 3)
    (tmp_path / "data.csv").write_text(text)
    assert (
        cli(
            "forecast", "run", "data.csv", "--horizon", 2, "--out", "next.csv", "--plot", "fan.png"
        )[0]
        == 0
    )
    assert cli("score", "run", "data.csv", "--out", "scores.csv")[0] == 0
    assert cli("fill", "run", "data.csv", "--out", "full.csv")[0] == 0
    assert cli("evaluate", "run", "data.csv", "--out", "report.html", "-n", 4)[0] == 0
    for name in ("next.csv", "scores.csv"):
        assert pd.read_csv(name).store[0] == "'=SUM(A1)$\\frac$<b>"
    pairs = zip(text.splitlines(), (tmp_path / "full.csv").read_text().splitlines(), strict=True)
    assert sum(old != new for old, new in pairs) == 3
    status, _, message = cli(
        "forecast", "run", "data.csv", "--horizon", 2, "--out", "data.csv", "--overwrite"
    )
    assert status == 2 and "replace the history" in message
