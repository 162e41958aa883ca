import numpy as np
import pandas as pd
import pytest

import backdrift
from backdrift import InputError
from backdrift.modalities.tables.tasks import sampling

SMALL_NETWORK = {"network_size": {"width": 32, "depth": 1}}


def create_trips(row_count, seed=0):
    rng = np.random.default_rng(seed)
    distance = rng.uniform(1, 10, row_count).round(2)
    days = rng.choice(pd.bdate_range("2020", periods=500), row_count)
    pickup = days + pd.to_timedelta(rng.integers(9 * 3600, 17 * 3600, row_count), "s")
    seconds = (200 * distance + rng.uniform(0, 200, row_count)).round()
    is_cash = rng.random(row_count) < 0.4
    zone = rng.integers(6, size=row_count)
    trips = pd.DataFrame(
        {
            "pickup": pickup,
            "dropoff": pickup + pd.to_timedelta(seconds, "s"),
            "distance": distance,
            "fare": (10 + 4 * distance + rng.normal(size=row_count)).round(2),
            "tip": np.where(is_cash, 0, rng.uniform(1, 9, row_count).round(2)),
            "rating": np.where(is_cash, np.nan, rng.uniform(50, 99, row_count).round(1)),
            "payment": np.where(is_cash, "cash", "card"),
            "zone": np.array(list("abcdef"))[zone],
            "borough": np.where(zone < 4, "north", "south"),
        }
    )
    return trips.assign(total=(trips.fare + trips.tip + rng.choice([0.5, 3], row_count)).round(2))


def assert_rules_hold(trips):
    cash = trips[trips.payment == "cash"]
    assert (trips.dropoff >= trips.pickup).all()
    assert (trips.total - trips.fare - trips.tip).round(2).isin([0.5, 3]).all()
    assert (cash.tip == 0).all() and cash.rating.isna().all()
    assert ((trips.zone < "e") == (trips.borough == "north")).all()
    assert (trips.pickup.dt.day_of_week < 5).all() and trips.pickup.dt.hour.between(9, 16).all()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("trips") / "run"
    backdrift.train(create_trips(2000), run_directory, steps=300, **SMALL_NETWORK)
    return backdrift.load(run_directory)


def test_samples_satisfy_the_rules_and_duration_follows_distance(model):
    trips = model.sample(1000, seed=0)
    assert_rules_hold(trips)
    assert (trips.dropoff - trips.pickup).dt.total_seconds().corr(trips.distance) > 0.85
    weekdays = trips.pickup.dt.day_of_week.value_counts(normalize=True)
    assert weekdays.to_numpy() == pytest.approx(0.2, abs=0.05)


@pytest.mark.parametrize("where", [None, ["fare>30"]])
def test_rows_do_not_depend_on_the_part_or_batch_size(model, where, monkeypatch):
    monkeypatch.setattr(sampling, "BLOCK_ROW_COUNT", 16)
    monkeypatch.setattr(sampling, "PILOT_ROW_COUNT", 64)
    options = {"seed": 1, "where": where, "steps": 4}
    parts = pd.concat(model.stream(40, part_size=13, batch_size=7, **options), ignore_index=True)
    whole = model.sample(40, **options)
    # A batch's size changes float32 rounding, which over two years is a few seconds.
    times = ["pickup", "dropoff"]
    assert ((parts[times] - whole[times]).abs() < pd.Timedelta("1min")).all(axis=None)
    pd.testing.assert_frame_equal(parts.drop(columns=times), whole.drop(columns=times), atol=0.11)
    assert not whole.duplicated().any()


@pytest.mark.parametrize("draws", [None, 2])
def test_filled_cells_satisfy_the_rules(model, draws):
    trips = create_trips(60, seed=1)
    gaps = np.arange(60)[:, None] % 10 == np.arange(10)
    masked = trips.mask(gaps)
    filled = model.fill(masked, draws=draws, seed=0).filter(trips.columns)
    assert_rules_hold(filled)
    assert filled.drop(columns="rating").notna().all(axis=None)
    pd.testing.assert_frame_equal(filled[:60].mask(masked.isna()), masked)
    assert (filled.fare[:60] - trips.fare).abs().max() < 2.51


def test_given_cells_that_break_a_rule_are_kept_and_score_worse(model):
    trips = create_trips(20, seed=2)
    broken = trips.assign(dropoff=trips.pickup - pd.Timedelta("1h"), total=trips.total + 0.01)
    filled = model.fill(broken.assign(distance=np.nan), seed=0)
    assert filled[["dropoff", "total"]].equals(broken[["dropoff", "total"]])
    assert filled.distance.notna().all()
    scores = np.asarray(model.score(broken).per_example)
    assert np.isfinite(scores).all() and (scores > np.asarray(model.score(trips).per_example)).all()


@pytest.mark.parametrize(
    ("column", "low", "high"), [("fare", 20, 30), ("fare", 45, 45.1), ("total", 25, 25.1)]
)
def test_range_gives_the_conditional_distribution(model, column, low, high):
    trips = model.sample(300, where=[f"{column}>={low}", f"{column}<={high}"], seed=0, steps=8)
    population = create_trips(100_000)
    expected = population[population[column].between(low, high)]
    assert_rules_hold(trips)
    assert trips[column].between(low, high).all() and trips[column].nunique() > 5
    assert trips.distance.mean() == pytest.approx(expected.distance.mean(), abs=0.7)


def test_conditions_that_contradict_a_rule_are_refused(model):
    with pytest.raises(InputError, match=r"Only 0 of .* 'zone determines borough'"):
        model.sample(5, where={"zone": "a", "borough": "south"}, steps=2)


def test_tuning_drops_a_broken_rule_or_refuses_the_data(model, capsys):
    trips = create_trips(300, seed=3)
    tuned = backdrift.train(trips.assign(borough="south"), base=model, steps=2)
    assert "zone determines borough" not in [rule.describe() for rule in tuned.codec.rules]
    with pytest.raises(InputError, match="300 of 300 rows break the model's rule 'dropoff >"):
        backdrift.train(
            trips.assign(dropoff=trips.pickup - pd.Timedelta("1h")),
            base=model,
            steps=2,
        )


def test_many_orders_hold_even_with_an_untrained_network():
    rng = np.random.default_rng(0)
    pairs = np.sort(rng.uniform(0, 100, (300, 30, 2)).round(2))
    model = backdrift.train(pd.DataFrame(pairs.reshape(300, 60)), steps=1, **SMALL_NETWORK)
    assert len(model.codec.rules) == 30 and not model.codec.derivations
    samples = model.sample(50, seed=0, steps=2).to_numpy()
    assert (samples[:, 1::2] >= samples[:, ::2]).all()


def test_filled_total_includes_a_category_value_that_training_never_saw():
    rng = np.random.default_rng(0)
    trips = pd.DataFrame({"fare": rng.uniform(5, 50, 200), "toll": rng.choice([0, 5.5], 200)})
    trips = trips.round(2).eval("total = fare + toll").round(2)
    model = backdrift.train(trips, steps=1, types={"toll": "category"}, **SMALL_NETWORK)
    filled = model.fill(pd.DataFrame({"fare": [10.0], "toll": [12.25], "total": [np.nan]}))
    assert filled.to_numpy().tolist() == [[10, 12.25, 22.25]]


def test_constraint_defines_a_product(tmp_path, cli):
    rng = np.random.default_rng(0)
    sales = pd.DataFrame({"price": rng.uniform(5, 50, 200), "weight": rng.uniform(1, 9, 200)})
    sales = sales.round(2).eval("cost = price * weight").round(2)
    sales.to_csv(tmp_path / "sales.csv", index=False)
    options = "--steps", 2, "--constraint", "price * weight = cost"
    status, _, log = cli("train", tmp_path / "sales.csv", "--out", tmp_path / "run", *options)
    assert status == 0 and "price * weight = cost" in log
    model = backdrift.load(tmp_path / "run")
    filled = model.fill(sales[:20].mask(np.arange(20)[:, None] % 3 == np.arange(3)), seed=0)
    assert filled.to_numpy() == pytest.approx(sales[:20].to_numpy(), abs=0.011)
    samples = model.sample(100, seed=0)
    assert (samples.price * samples.weight - samples.cost).abs().max() < 0.00501
    with pytest.raises(InputError, match="first row 1, leave no completion"):
        model.fill(pd.DataFrame({"price": [0.0], "weight": [np.nan], "cost": [20.0]}))
