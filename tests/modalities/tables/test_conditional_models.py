import numpy as np
import pandas as pd
import pytest
import torch
from jobs import interrupt_step_5, patch_before_step

import backdrift
from backdrift import InputError
from backdrift.conditioning import Condition
from backdrift.modalities.tables.evaluation import posterior
from backdrift.runtime.randomness import RandomStream

SMALL = {"network_size": {"width": 64, "depth": 1}}
COLORS = {"north": "red", "south": "green", "east": "blue"}


def create_orders(count, seed=0):
    """Return rows in which `color` mostly follows `region`, and `net` is about ten times `size`."""
    rng = np.random.default_rng(seed)
    region = pd.Series(rng.choice(list(COLORS), count))
    size = rng.uniform(1, 9, count).round(2)
    net = (10 * size + rng.normal(size=count)).round(2)
    tax = rng.uniform(1, 5, count).round(2)
    color = region.map(COLORS).where(rng.random(count) < 0.9, rng.choice(["red", "blue"], count))
    total = (net + tax).round(2)
    return pd.DataFrame(
        {"region": region, "size": size, "color": color, "net": net, "tax": tax, "total": total}
    )


ORDERS = create_orders(1500)
NEW_ORDERS = create_orders(120, seed=1)
GIVEN = NEW_ORDERS[["region", "size"]]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    run = tmp_path_factory.mktemp("orders") / "run"
    backdrift.train(ORDERS, run, condition_columns=["Region", "size"], steps=300, **SMALL)
    return backdrift.load(run)


def assert_follows_conditions(rows, given):
    assert np.median(abs(rows.net.to_numpy() - 10 * given["size"].to_numpy())) < 3
    assert (rows.color.to_numpy() == given.region.map(COLORS).to_numpy()).mean() > 0.75
    np.testing.assert_allclose(rows.net + rows.tax, rows.total, atol=1e-6)


def test_condition_columns_are_not_modeled(model):
    assert list(model.conditions) == ["region", "size"]
    assert list(model.sample(4, seed=0)) == ["color", "net", "tax", "total"]


@pytest.mark.parametrize(
    "options",
    [{}, {"where": ["tax>4"]}, {"where": {"tax": [2, 3]}}, {"accept": lambda row: row.tax > 4}],
    ids=["rules", "range", "list", "accept"],
)
def test_rejection_keeps_each_row_with_its_condition(model, options):
    given = GIVEN[:30]
    rows = model.sample(condition=given, draws=2, seed=0, steps=8, **options)
    expected = given.loc[given.index.repeat(2)].reset_index(drop=True)
    pd.testing.assert_frame_equal(rows[list(given)], expected)
    assert_follows_conditions(rows, expected)
    if options:
        assert ((rows.tax > 4) | rows.tax.isin([2, 3])).all()


def test_rows_do_not_depend_on_parts_or_batches(model):
    options = {"condition": GIVEN[:30], "where": ["tax>3", "color!=green"], "seed": 0, "steps": 4}
    parts = model.stream(part_size=11, batch_size=50, **options)
    expected = model.sample(**options)
    pd.testing.assert_frame_equal(pd.concat(parts, ignore_index=True), expected, atol=0.011)


def test_where_sets_conditions_and_columns_together(model):
    where = ["region=east", "size>=7", "color=red", "color=blue"]
    rows = model.sample(200, where=where, seed=0)
    assert rows.net.quantile(0.05) > 62
    assert_follows_conditions(rows, rows)
    assert set(rows.color) <= {"red", "blue"}
    assert (rows.color == "blue").mean() > 0.8


def test_guidance_strengthens_the_condition(model):
    def measure_fraction(guidance):
        rows = model.sample(300, where={"region": "south"}, guidance=guidance, seed=0, steps=4)
        return (rows.color == "green").mean()

    assert measure_fraction(0) < 0.5 < measure_fraction(1) < measure_fraction(3)
    with pytest.raises(InputError, match="without a `condition`"):
        model.sample(2, guidance=2)


@pytest.mark.parametrize("options", [{}, {"draws": 2}, {"steps": 8}])
def test_fill_uses_and_returns_the_condition_columns(model, options):
    table = NEW_ORDERS.copy()
    table.loc[::2, ["net", "total"]] = np.nan
    table.loc[::3, "color"] = None
    filled = model.fill(table, seed=0, **options).reset_index(drop=True)
    given = pd.concat([GIVEN] * options.get("draws", 1), ignore_index=True)
    pd.testing.assert_frame_equal(filled[["region", "size"]], given)
    assert_follows_conditions(filled[::6], given[::6])
    assert_follows_conditions(filled[::2], given[::2])


def test_fill_refuses_another_number_of_conditions(model):
    with pytest.raises(InputError, match="3 conditions for 120 rows"):
        model.fill(NEW_ORDERS.drop(columns=list(GIVEN)), condition=GIVEN[:3])


def test_score_pairs_rows_with_conditions(model):
    modeled = NEW_ORDERS.drop(columns=list(GIVEN))
    paired = model.score(NEW_ORDERS).bits_per_dim
    assert model.score(modeled, condition=GIVEN, batch_size=50).bits_per_dim == pytest.approx(
        paired
    )
    unconditional = model.score(modeled).bits_per_dim
    assert paired + 0.5 < unconditional < model.score(modeled, condition=GIVEN[::-1]).bits_per_dim


def test_evaluate_checks_the_posterior_without_a_real_row(model, monkeypatch):
    monkeypatch.setattr(posterior, "DRAW_COUNT", 19)
    report = model.evaluate(NEW_ORDERS, n=16, steps=8)
    assert report.figures["90% interval coverage"].value > 0.75
    assert report.figures["posterior contraction"].value > 0.5
    assert not any("true value in red" in heading for heading in report.panels)


def test_tuning_keeps_the_conditions(model):
    tuned = backdrift.train(ORDERS[:300], base=model, steps=5)
    assert_follows_conditions(tuned.sample(condition=GIVEN, seed=0), GIVEN)


def test_resumed_run_equals_an_uninterrupted_one(tmp_path, monkeypatch):
    options = {"condition": GIVEN, "steps": 8, **SMALL}
    table = NEW_ORDERS[["color", "net"]]
    expected = backdrift.train(table, **options)
    with monkeypatch.context() as patch:
        patch_before_step(patch, interrupt_step_5)
        with pytest.raises(KeyboardInterrupt):
            backdrift.train(table, tmp_path / "run", **options)
    resumed = backdrift.train(table, tmp_path / "run", **options)
    torch.testing.assert_close(resumed.network.state_dict(), expected.network.state_dict())


@pytest.mark.parametrize("shape", [(3,), (100,), (12, 12, 3)])
def test_arrays_are_conditions(shape, tmp_path):
    condition = np.random.default_rng(0).random((len(NEW_ORDERS), *shape))
    backdrift.train(NEW_ORDERS[["color", "net"]], tmp_path / "run", condition=condition, steps=2)
    rows = backdrift.load(tmp_path / "run").sample(condition=condition[:3], draws=2, steps=2)
    assert rows.shape == (6, 2)


def test_a_column_cannot_be_both_given_and_modeled():
    with pytest.raises(InputError, match="have a column 'region'"):
        backdrift.train(NEW_ORDERS, condition=GIVEN)
    with pytest.raises(InputError, match="names every column"):
        backdrift.train(GIVEN, condition_columns=list(GIVEN))


def test_conditional_loss_compiles_as_one_graph(model):
    examples = model.modality.read(NEW_ORDERS[:8])
    x0 = model.codec.encode(examples.values[:])
    condition = Condition.from_tensors(region=torch.arange(8) % 3, size=x0[:, :1])

    def compute_loss(keys):
        return model.process.loss(model.network, x0, condition, seed=RandomStream.from_keys(keys))

    keys = RandomStream(0).compute_keys()
    torch.compiler.reset()
    compiled = torch.compile(compute_loss, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(keys), compute_loss(keys))
