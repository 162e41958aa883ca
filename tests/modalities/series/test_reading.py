"""Files and frames as people have them, and what training may see of them."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from jobs import interrupt_step_5, patch_before_step
from series_data import make_series, make_stores, train_series

import backdrift
from backdrift import InputError

STORES = {"entity_column": "store", "condition_columns": ["promotion"]}


def test_row_order_changes_nothing():
    frame = make_stores()
    shuffled = frame.sample(frac=1, random_state=0)
    model = train_series(frame, **STORES)
    expected = model.forecast(frame, 3, 2, seed=0)
    pd.testing.assert_frame_equal(
        train_series(shuffled, **STORES).forecast(shuffled, 3, 2, seed=0), expected
    )
    np.testing.assert_array_equal(
        model.score(shuffled).per_example, model.score(frame).per_example[shuffled.index]
    )


def test_absent_rows_equal_empty_ones():
    frame = make_series()
    frame.loc[50:70, "load"] = np.nan
    models = map(train_series, (frame, frame.dropna()))
    pd.testing.assert_frame_equal(*(model.forecast(frame[:80], 4, 2, seed=0) for model in models))


def test_european_file_gives_the_same_forecast_in_its_own_format(tmp_path):
    frame = make_series()
    text = frame[::-1].to_csv(sep=";", decimal=",", date_format="%d.%m.%Y", index=False)
    path = tmp_path / "load.csv"
    path.write_text(f"Meter export\n\n{text}\n;\n")
    result = train_series(path, time_column="DATE").forecast(
        path, 2, 3, seed=0, out=tmp_path / "next.csv"
    )
    expected = train_series(frame).forecast(frame, 2, 3, seed=0)
    pd.testing.assert_frame_equal(result, expected)
    load = str(expected.load[0]).replace(".", ",")
    assert (tmp_path / "next.csv").read_text().startswith(f"draw;date;load\n1;23.07.2021;{load}\n")


@pytest.mark.parametrize("convert", [lambda f: f, lambda f: f.to_period("D"), lambda f: f.load])
def test_time_may_be_the_index(convert):
    frame = make_series()
    indexed = convert(frame.set_index("date"))
    result = train_series(indexed).forecast(indexed, 2, 2, seed=0)
    assert result.load.tolist() == train_series(frame).forecast(frame, 2, 2, seed=0).load.tolist()


def test_latest_rows_affect_no_statistic_and_no_weight():
    frame = make_series()
    changed = frame.assign(load=frame.load.where(frame.index < 180, frame.load + 500))
    first, second = (train_series(each, steps=5) for each in (frame, changed))
    assert second.history.validation_loss > first.history.validation_loss
    pd.testing.assert_frame_equal(
        *(model.forecast(frame, 3, 2, seed=0) for model in (first, second))
    )


def test_small_counts_and_rising_totals_are_numbers():
    counts = np.random.default_rng(0).poisson(1, 200)
    frame = make_series().assign(visits=counts, total=(counts + 1).cumsum(), row_id=range(200))
    result = train_series(frame).forecast(frame, 30, 20, seed=0)
    assert list(result) == ["draw", "date", "load", "visits", "total"]
    assert result.visits.min() == 0
    assert result.total[29::30].median() == pytest.approx(frame.total.max() + 60, abs=15)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: pd.concat([f, f[40:41]]), r"2 rows share their time.*2021-02-13 \(row 41\)"),
        (lambda f: pd.concat([f, f]), "`entity_column`"),
        (lambda f: f.assign(date=f.date.mask(f.index == 6)), "Row 7 of the data has no time"),
        (
            lambda f: f.assign(date=f.date + pd.to_timedelta(11 * (f.index == 9), "h")),
            "01-13 11:00",
        ),
        (
            lambda f: f.assign(date=f.date[0] + pd.to_timedelta(f.index**2, "h")),
            "no regular calendar",
        ),
        (lambda f: f.assign(date="soon"), "soon"),
        (lambda f: f.assign(load=1), "No column changes"),
        (lambda f: f[:10], "needs 20 rows"),
        (lambda f: f.rename(columns={"date": "day"}), "no column 'date'"),
    ],
)
def test_bad_data_is_refused_with_its_cause(change, message):
    with pytest.raises(InputError, match=message):
        train_series(change(make_series()))


def test_stray_year_is_refused_before_it_fills_memory():
    frame = make_series(frequency="s")
    frame.loc[0, "date"] = pd.Timestamp("1921-01-04")
    with pytest.raises(InputError, match="runs from 1921"):
        train_series(frame)


@pytest.mark.parametrize(
    "options",
    [
        {"window": 10**5},
        {"process": "absorbing"},
        {"constraints": ["load > 0"]},
        {"condition": np.ones(200)},
    ],
)
def test_inapplicable_setting_is_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        train_series(make_series(), **options)


def test_resumed_run_ends_in_the_same_weights(tmp_path, monkeypatch):
    frame = make_stores()
    expected = train_series(frame, steps=8, **STORES).network.state_dict()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch_before_step(patch, interrupt_step_5)
        train_series(frame, tmp_path, steps=8, **STORES)
    torch.testing.assert_close(
        backdrift.train(frame, tmp_path).network.state_dict(), expected, atol=0, rtol=0
    )


def test_validation_source_and_tuning_move_the_period_and_the_range():
    frame = make_series()
    model = train_series(frame[:150], valid=frame[150:])
    later = make_series(start="2030-01-01").assign(load=frame.load + 500)
    tuned = backdrift.train(later[:150], valid=later[150:], base=model, steps=2)
    assert model.evaluate(frame, horizon=1, n=2).figures["crps"].count == 50
    assert tuned.evaluate(later, horizon=1, n=2).figures["crps"].count == 50
    samples = tuned.sample(1)
    assert samples.date.tolist() == later.date[:150].tolist()
    assert samples.load.mean() == pytest.approx(520, abs=2) and samples.load.std() > 0.5


def test_profiles_reveal_no_extreme_entity_and_no_rare_combination():
    noise = make_series(40)
    frames = [
        noise.assign(store=index, a=f"a{index % 5}", b=f"b{index // 5}", load=noise.load + index)
        for index in range(25)
    ]
    frames[0]["load"] *= 1000
    model = train_series(pd.concat(frames), entity_column="store")
    assert (
        model.codec.profiles.means[:, 2].max() < 50 and model.codec.profiles.stds[:, 2].max() < 15
    )
    assert (model.codec.profiles.categories < 0).all()
    assert len(model.sample(200, length=1, seed=0).groupby(["a", "b"])) == 25


def test_run_and_samples_hold_no_entity_s_own_values(tmp_path):
    frame = make_stores(12)
    is_first = frame.store == "shop-0"
    frame.loc[is_first & (frame.index % 2 == 0), "weather"] = "tornado"
    frame.loc[is_first, "region"] = "atlantis"
    frame["rent"] = np.where(is_first, 987_654, 1000 + frame.store.str[5:].astype(int) * 37)
    frame.loc[3, "sales"] = 54_321
    model = train_series(frame, tmp_path, **STORES)
    samples = model.sample(100, seed=0)
    stored = json.dumps(json.loads((tmp_path / "config.json").read_text()))
    for secret in ("tornado", "atlantis", "987654", "54321", "shop-0", "shop-11"):
        assert secret not in stored
        assert not (samples.astype(str) == secret).any(axis=None)
    assert samples.sales.max() < 50 and samples.rent.max() < 1500
    assert set(model.forecast(frame, 1, 1).store) == set(frame.store)


def test_few_entities_forecast_but_are_not_sampled():
    frame = make_stores(3)
    model = train_series(frame, **STORES)
    assert model.forecast(frame, 2, 5).sales.dtype == frame.sales.dtype
    with pytest.raises(InputError, match="min_count=1"):
        model.sample(1)
    assert train_series(frame, min_count=1, **STORES).sample(2).store.nunique() == 2


@pytest.mark.parametrize(
    ("columns", "options"),
    [(["customer", "date"], {}), (["customer", "date", "amount"], {"constraints": ["amount > 0"]})],
)
def test_irregular_times_of_entities_are_events(columns, options):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"customer": rng.integers(30, size=200), "amount": rng.gamma(9, size=200)})
    frame["date"] = rng.choice(pd.date_range("2024-01-01", "2024-12-31"), 200)
    model = backdrift.train(
        frame[columns], time_column="date", entity_column="customer", steps=1, **options
    )
    assert "histories by customer" in repr(model)
