import csv
import math
import re
from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import backdrift
from backdrift import InputError


def create_pets(count, seed=0):
    """Return a table in which dogs are heavier than cats, and a tenth of the weights is missing."""
    rng = np.random.default_rng(seed)
    is_dog = rng.random(count) < 0.3
    weight = np.round(4 + 16 * is_dog + rng.normal(size=count), 1)
    return pd.DataFrame(
        {
            "id": 70_000 + np.arange(count),
            "owner": [f"user{index}@example.com" for index in range(count)],
            "kind": np.where(is_dog, "dog", "cat"),
            "sound": np.where(is_dog, "=woof", "miaow"),
            "weight": np.where(rng.random(count) < 0.1, np.nan, weight),
            "food": np.round(10 * weight + rng.normal(size=count)).astype(int),
            "notes": [f"a secret note on visit {index}" for index in range(count)],
        }
    )


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("pets")
    create_pets(3000).to_csv(root / "pets.csv", index=False)
    backdrift.train(root / "pets.csv", root / "run", steps=700, network_size={"width": 64})
    return root


@pytest.fixture(scope="module")
def model(directory):
    return backdrift.load(directory / "run")


def test_samples_keep_dependencies_and_missing_rate(model):
    rows = model.sample(3000, seed=0)
    is_dog = rows.kind == "dog"
    assert list(rows) == list(create_pets(1)) and rows.food.dtype == "int64"
    assert is_dog.mean() == pytest.approx(0.3, abs=0.04)
    assert rows.weight.isna().mean() == pytest.approx(0.1, abs=0.03)
    assert (is_dog == (rows.sound == "=woof")).mean() > 0.99
    assert (is_dog == (rows.food > 120)).mean() > 0.97
    assert (rows.food - 10 * rows.weight).abs().median() < 3


def test_identifiers_and_text_are_absent_from_samples_and_run(directory, model):
    rows = model.sample(50, seed=0)
    assert rows.id.is_unique and not rows.id.isin(create_pets(3000).id).any()
    assert "secret" not in rows.to_csv() and not rows.owner.isin(create_pets(3000).owner).any()
    files = (path for path in (directory / "run").rglob("*") if path.is_file())
    text = b"".join(path.read_bytes() for path in files).decode("latin-1")
    assert "secret" not in text
    assert not create_pets(3000).owner.isin(re.findall(r"user\d+@example.com", text)).any()


def test_rows_do_not_depend_on_the_batch_size(model):
    whole, parts = (model.sample(100, seed=1, batch_size=size) for size in (100, 7))
    assert ((whole.kind == parts.kind) & (whole.food == parts.food)).mean() >= 0.99


def test_fixed_columns_condition_the_others(cli, directory, model, tmp_path):
    heavy = model.sample(100, where={"weight": 20.5}, seed=0)
    assert (heavy.weight == 20.5).all() and (heavy.kind == "dog").mean() > 0.95
    arguments = "sample", directory / "run", "--where", "Kind=dog", "--seed", 0, "--out"
    assert cli(*arguments, tmp_path / "a.csv")[0] == 0
    written = pd.read_csv(tmp_path / "a.csv")
    assert written.food.median() > 150 and set(written.sound) == {"'=woof"}
    with pytest.raises(InputError, match="It has: cat, dog"):
        model.sample(where={"kind": "emu"})


def test_fill_changes_only_missing_cells(cli, directory, tmp_path):
    lines = ["food;kind;sound;weight;extra", "200;;=woof;;=A1", "040;cat;;4,10;", "41;emu;miaow;;x"]
    (tmp_path / "a.csv").write_text("\n".join(lines))
    arguments = "fill", directory / "run", tmp_path / "a.csv", "--seed", 0, "--out"
    assert cli(*arguments, tmp_path / "b.csv")[0] == 0
    _, dog, cat, emu = csv.reader((tmp_path / "b.csv").read_text().splitlines(), delimiter=";")
    assert [*dog[:3], dog[4]] == ["200", "dog", "=woof", "=A1"] and emu[1] == "emu"
    assert float(dog[3].replace(",", ".")) == pytest.approx(20, abs=1.5) and "." not in dog[3]
    assert cat == ["040", "cat", "miaow", "4,10", ""]
    assert cli(*arguments, tmp_path / "c.csv", "--draws", 4)[0] == 0
    assert pd.read_csv(tmp_path / "c.csv", sep=";").draw.tolist() == sorted([1, 2, 3, 4] * 3)


def test_fill_imputes_a_frame_accurately(model):
    expected = create_pets(200, seed=1).dropna().set_index("owner", drop=False)
    incomplete = expected.assign(weight=expected.weight.mask(expected.id % 2 == 0))
    filled = model.fill(incomplete, seed=0)
    pd.testing.assert_frame_equal(filled.drop(columns="weight"), expected.drop(columns="weight"))
    assert (filled.weight - expected.weight).abs().median() < 0.3 and filled.weight.notna().all()


def test_bound_is_near_the_entropy_and_ranks_outliers(model):
    def compute_binary_entropy(p):
        return -p * math.log2(p) - (1 - p) * math.log2(1 - p)

    normal = math.log2(2 * math.pi * math.e) / 2
    entropy = (
        compute_binary_entropy(0.3) + compute_binary_entropy(0.1) + math.log2(10) + 1.9 * normal
    ) / 4
    rows = create_pets(1000, seed=1)
    score = model.score(rows)
    assert -3 * score.stderr < score.bits_per_dim - entropy < 0.6
    rows.loc[0, ["kind", "sound", "weight", "food"]] = ["cat", "=woof", 20.0, 40]
    rows.loc[1, "food"] = 10**6
    assert {0, 1} <= set(np.argsort(-model.score(rows).per_example)[:10])


def test_figures_are_near_their_floors(directory, model):
    report = model.evaluate(directory / "pets.csv", n=400, target="kind")
    for name in ("shape_error", "trend_error", "accuracy"):
        assert report.figures[name].value == pytest.approx(report.figures[name].floor, abs=0.06)
    assert not report.memorised and "secret" not in report.html()


@pytest.mark.parametrize("columns", [["kind", "sound"], ["food"], ["weight"]])
def test_single_column_type_supports_every_task(tmp_path, columns):
    create_pets(100)[columns].to_parquet(tmp_path / "a.parquet")
    model = backdrift.train(tmp_path / "a.parquet", steps=3)
    model.write(model.sample(5), tmp_path / "b.parquet")
    assert pd.read_parquet(tmp_path / "b.parquet").shape == (5, len(columns))
    assert math.isfinite(model.evaluate(tmp_path / "a.parquet").figures["bits_per_dim"].value)
    assert (
        model.fill(create_pets(2)[columns].mask(np.eye(2, len(columns), dtype=bool)))
        .notna()
        .all(axis=None)
    )


def test_fill_keeps_the_types_of_a_parquet_file(tmp_path):
    def create_column(values):
        return pd.Series(np.resize(values, 60), dtype=object).mask(np.arange(60) % 7 == 0, None)

    frame = pd.DataFrame(
        {
            "flag": create_column([True, False]),
            "day": create_column([date(2020, 1, day) for day in range(1, 29)]),
            "price": create_column([Decimal(f"{cents}.25") for cents in range(30)]),
            "grade": create_column([1, 2, 3]).astype("category"),
            "id": create_column([1234567890123456789 + i for i in range(60)]),
        }
    ).set_index(pd.Index([f"p{i}" for i in range(60)], name="patient"))
    frame.to_parquet(tmp_path / "a.parquet")
    model = backdrift.train(tmp_path / "a.parquet", steps=2)
    model.write(model.fill(tmp_path / "a.parquet"), tmp_path / "b.parquet")
    before, after = (
        pq.read_table(tmp_path / name).to_pydict() for name in ("a.parquet", "b.parquet")
    )
    assert (after["id"], after["patient"]) == (before["id"], before["patient"])
    for name in ("flag", "day", "price", "grade"):
        assert {type(cell) for cell in after[name]} == {type(before[name][1])}
        assert after[name][1:7] == before[name][1:7]
    assert model.fill(frame).grade.dtype == frame.grade.dtype


def test_fill_of_a_file_changes_no_other_byte(model, tmp_path):
    template = (
        'Café;;;\r\n\r\nfood;kind;sound;weight\r\n"200";{};=woof;20,0\r\n;;;\r\n40;"c\r\nt";x;4'
    )
    (tmp_path / "a.csv").write_bytes(template.format("").encode("cp1252"))
    model.write(model.fill(tmp_path / "a.csv", seed=0), tmp_path / "a.csv", overwrite=True)
    assert (tmp_path / "a.csv").read_bytes() == template.format("dog").encode("cp1252")


def test_fill_returns_a_table_without_gaps_unchanged(model, tmp_path):
    frame = create_pets(20).dropna()
    pd.testing.assert_frame_equal(model.fill(frame), frame)
    assert model.fill(frame, draws=2).draw.tolist() == [1] * len(frame) + [2] * len(frame)
    frame.to_csv(tmp_path / "a.csv", quoting=csv.QUOTE_ALL)
    model.write(model.fill(tmp_path / "a.csv"), tmp_path / "b.csv")
    assert (tmp_path / "b.csv").read_bytes() == (tmp_path / "a.csv").read_bytes()


def test_fill_uses_one_format_for_a_category(model, tmp_path):
    path = tmp_path / "a.csv"
    for own_cell, expected in ("=woof", "=woof"), ("'=woof", "'=woof"), ("miaow", "'=woof"):
        path.write_text(f"kind,sound,weight,food\ndog,{own_cell},20,200\ndog,,20,200\n")
        assert model.fill(path, seed=0).sound.tolist() == [own_cell, expected]


def test_fill_skips_a_totals_row(model):
    frame = create_pets(30).dropna()
    frame.loc[99] = frame[["weight", "food"]].sum()
    assert model.fill(frame).kind.isna().tolist() == frame.kind.isna().tolist()


@pytest.mark.parametrize(("row_count", "draws"), [(3, 1_000_000), (3000, 10_000), (3, 0)])
def test_too_many_draws_are_refused(model, row_count, draws):
    with pytest.raises(InputError, match="draws"):
        model.fill(create_pets(row_count), draws=draws)


def test_where_alternatives_follow_data_frequencies(model):
    rows = model.sample(1000, where={"kind": ["dog", "cat", "dog"]}, seed=0)
    is_dog = rows.kind == "dog"
    assert is_dog.mean() == pytest.approx(0.3, abs=0.05)
    assert (is_dog == (rows.food > 120)).mean() > 0.97
    where = {"kind": ["dog", "cat"], "weight": 20}
    assert (model.sample(100, where=where, seed=0).kind == "dog").mean() > 0.9


def test_alternatives_do_not_depend_on_the_part_size(model):
    where = {"kind": ["dog", "cat"], "sound": ["=woof", "miaow"]}
    whole = model.sample(60, where=where, seed=0)
    parts = pd.concat(model.stream(60, where=where, seed=0, part_size=30))
    assert whole.kind.tolist() == parts.kind.tolist() and whole.kind.nunique() == 2


@pytest.mark.parametrize(
    ("where", "cause"),
    [
        ({"weight": 5000}, "outside the data, which runs from"),
        ({"food": ["40", "-5000"]}, "outside the data"),
        ({"food": 40.5}, "whole numbers"),
        ({"food": None}, "never has"),
        ({"kind": ["cat", "emu"]}, "It has: cat, dog"),
        ({"kind": []}, "no value"),
        ({"owner": "x"}, "identifier column"),
    ],
)
def test_condition_outside_the_data_is_refused(model, where, cause):
    with pytest.raises(InputError, match=cause):
        model.sample(1, where=where)


def test_saved_run_keeps_labels_and_dtypes_in_every_task(tmp_path):
    numbers = np.arange(90) % 45
    days = pd.date_range("2020-03-01 09:00", periods=45, tz="Europe/Paris")[numbers]
    columns = [
        pd.Series(days).astype(pd.ArrowDtype(pa.timestamp("us", "Europe/Paris"))),
        pd.Series([Decimal(f"{x}.25") for x in numbers], dtype=pd.ArrowDtype(pa.decimal128(6, 2))),
        pd.Series(["a", "b"] * 45, dtype=pd.ArrowDtype(pa.dictionary(pa.int8(), pa.string()))),
        pd.Series(pd.to_timedelta(numbers, unit="min")),
        pd.cut(pd.Series(numbers), 3),
        pd.Series(days.strftime("%Y%m%d").astype(int), dtype="Int64"),
        pd.Series(numbers % 2, dtype="float32"),
    ]
    frame = pd.concat(columns, axis=1)
    backdrift.train(frame, tmp_path / "run", steps=2)
    model = backdrift.load(tmp_path / "run")
    samples = model.sample(20, where={0: days[30], 4: frame[4][0]})
    pd.testing.assert_series_equal(samples.dtypes, frame.dtypes, check_index_type=False)
    assert (samples[0] == days[30]).all() and (samples[4] == frame[4][0]).all()
    model.write(samples, tmp_path / "a.csv")
    expected = model.score(samples).per_example
    np.testing.assert_allclose(model.score(tmp_path / "a.csv").per_example, expected)
    indices = np.r_[-1, 1:9]
    incomplete = pd.DataFrame({i: frame[i].array.take(indices, allow_fill=True) for i in frame})
    for rows in incomplete, incomplete[:1]:
        filled = model.fill(rows, draws=1)
        assert filled.dtypes.tolist() == frame.dtypes.tolist() and filled.notna().all(axis=None)
        assert filled[1:].to_numpy().tolist() == rows[1:].to_numpy().tolist()
