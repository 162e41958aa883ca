"""Which columns identify people, and which are public categories."""

import calendar
from itertools import product

import numpy as np
import pandas as pd
import pytest

import backdrift
from backdrift import InputError
from backdrift.modalities.tables import fitting
from backdrift.modalities.tables.columns.types import CategoryColumn
from backdrift.modalities.tables.evaluation.leaks import check_leaks
from backdrift.settings import Settings

PEOPLE = np.random.default_rng(0).permutation(np.arange(30).repeat(10))
WORDS = [f"{a}{b}ari" for a, b in product(["Ka", "Lu", "Mo", "Ne", "Ti", "Vo"], "bdgrz")]
SURNAMES = ["Smith", "Okafor", "Nguyen", "Garcia", "Patel", "Kim", "Rossi", "Novak", *WORDS[8:]]
NAMES = {
    "surnames": SURNAMES,
    "unlisted_surnames": WORDS,
    "usernames": [f"{word.lower()}_{index}" for index, word in enumerate(WORDS)],
    "cjk": ["".join(pair) for pair in product("王李张刘陈杨", "伟芳娜敏静")],
    "cjk_with_space": [
        " ".join(p)
        for p in product(
            ["佐藤", "鈴木", "高橋", "田中", "伊藤", "山本"],
            ["太郎", "花子", "一郎", "健太", "美咲"],
        )
    ],
    "record_numbers": [f"MR{935686 - 7919 * index}" for index in range(30)],
    "insurance_numbers": [f"AB{123456 + 7919 * index}C" for index in range(30)],
    "lower_case": [f"{word} {word[::-1]}".lower() for word in WORDS],
    "surname_first": [f"{word}, {word[::-1]}".upper() for word in WORDS],
}
COUNTRIES = [
    *("South Africa", "New Zealand", "Costa Rica", "Sri Lanka", "United Kingdom", "South Korea"),
    *("Saudi Arabia", "United States", "France", "Japan", "Kenya", "Peru"),
]
ISO_CODES = ["ZAF", "NZL", "CRI", "LKA", "GBR", "KOR", "SAU", "USA", "FRA", "JPN", "KEN", "PER"]
PRODUCTS = [
    f"{material} {item}"
    for material in ("Oak", "Pine", "Steel", "Glass", "Walnut")
    for item in ("Desk", "Chair", "Shelf", "Table", "Lamp")
]
PRICES = [499, 549, 799, 999, 1099, 1499, 1599, 2499, 2999, 3199, 4999, 5999]
MONTHS = list(calendar.month_name)[1:]


def fit_codec(frame, **settings):
    return fitting.fit_codec(frame, Settings(**settings))[0]


def add_amounts(frame):
    return frame.assign(amt=np.random.default_rng(1).normal(100, 20, len(frame)).round(2))


def list_stored_values(codec):
    return {value for c in codec.columns if isinstance(c, CategoryColumn) for value in c.values}


def create_holders(names):
    diagnoses = np.array(["Huntington", *np.resize(["flu", "gout", "asthma"], 29)])
    return add_amounts(pd.DataFrame({"holder": np.take(names, PEOPLE), "dx": diagnoses[PEOPLE]}))


@pytest.mark.parametrize("columns", [["holder", "dx", "amt"], ["holder", "amt"]])
@pytest.mark.parametrize("style", NAMES)
def test_names_in_any_style_identify_subjects(style, columns):
    codec = fit_codec(create_holders(NAMES[style])[columns])
    assert codec.key_columns == ("holder",)
    assert not list_stored_values(codec) & {"Huntington", *NAMES[style]}


@pytest.mark.parametrize("header", ["product", "country", "price"])
@pytest.mark.parametrize("style", ["surnames", "record_numbers", "insurance_numbers"])
def test_public_header_does_not_exempt_names_or_personal_numbers(style, header):
    codec = fit_codec(create_holders(NAMES[style]).rename(columns={"holder": header}))
    assert not list_stored_values(codec) & {"Huntington", *NAMES[style]}


def test_uncertain_key_prints_its_override(cli, tmp_path):
    frame = create_holders(WORDS)
    frame.to_csv(tmp_path / "holders.csv", index=False)
    _, *output = cli("train", tmp_path / "holders.csv", "--out", tmp_path / "run", "--steps", 2)
    assert "--type 'holder=category'" in "".join(output)
    assert set(WORDS) <= list_stored_values(fit_codec(frame, types={"holder": "category"}))


def test_leak_check_counts_by_surname():
    frame = create_holders(WORDS)
    findings = check_leaks(fit_codec(frame, min_count=1), frame, frame)
    assert {"rare_values[holder]", "rare_values[dx]"} <= findings.figures.keys()


@pytest.mark.parametrize("header", ["patient_name", "holder"])
@pytest.mark.parametrize("style", ["surnames", "usernames"])
def test_person_outranks_order(style, header):
    rng = np.random.default_rng(0)
    orders = np.arange(150).repeat(2)
    people = orders // 5
    frame = pd.DataFrame(
        {
            header: np.take(NAMES[style], people),
            "order_id": 5000 + orders,
            "day": rng.integers(1, 29, 150)[orders],
            "channel": rng.choice(["web", "phone", "shop"], 150)[orders],
            "drug": np.where(people, rng.choice(["aspirin", "statin"], 150)[orders], "Truvada"),
            "amt": np.where(people, rng.integers(10, 500, 150)[orders], 9_876_543),
        }
    )
    codec, dataset = fitting.fit_codec(frame, Settings())
    np.testing.assert_array_equal(dataset.subjects, people)
    assert "Truvada" not in list_stored_values(codec)
    assert codec.columns[-1].marginal.high < 500


def test_surnames_outrank_an_identifier_with_few_values():
    frame = create_holders(WORDS).assign(b=[f"w{index % 16}@example.com" for index in range(300)])
    assert fit_codec(frame).key_columns == ("holder",)


@pytest.mark.parametrize("header", ["product_id", "store_id"])
def test_public_identifier_does_not_outrank_customer(header):
    indices = PEOPLE % 10 if header == "store_id" else np.arange(300) % 10
    frame = pd.DataFrame({header: 700 + indices, "size": indices % 3, "customer_id": PEOPLE})
    assert fit_codec(add_amounts(frame)).key_columns == ("customer_id",)


@pytest.mark.parametrize(
    ("attributes", "repeat_count"),
    [
        ({"a": PRODUCTS}, 16),
        ({"product_name": WORDS}, 10),
        ({"a": PRODUCTS[:10], "b": PRICES[:10]}, 20),
        ({"a": COUNTRIES[:8], "b": list("NSEWNSEW")}, 20),
        ({"a": COUNTRIES, "b": [price**2 for price in PRICES]}, 14),
        ({"a": COUNTRIES, "b": ISO_CODES, "c": ISO_CODES[::-1], "d": list("NSEW") * 3}, 14),
        ({"a": [f"{year}-{year + 1}" for year in range(2012, 2024)]}, 14),
        ({"a": [f"{age}-{age + 4}" for age in range(0, 100, 5)]}, 10),
        ({"list_price": PRICES}, 25),
    ],
)
def test_public_categories_are_not_subjects(attributes, repeat_count):
    entities = pd.DataFrame(attributes)
    codec = fit_codec(add_amounts(pd.concat([entities] * repeat_count, ignore_index=True)))
    assert codec.key_columns is None
    assert set(entities.iloc[:, 0].astype(str)) <= list_stored_values(codec)
    assert "identifier" not in {column.kind for column in codec.columns}


@pytest.mark.parametrize("frequency", ["MS", "QS", "YS"])
@pytest.mark.parametrize("pattern", ["%b %Y", "%B %Y", "%b-%Y"])
def test_month_and_year_is_a_date(pattern, frequency):
    texts = pd.date_range("2010-01-01", periods=12, freq=frequency).strftime(pattern)
    codec = fit_codec(add_amounts(pd.DataFrame({"a": texts.repeat(10)})))
    assert codec.key_columns is None
    assert codec.columns[0].cell_format.pattern == pattern


def test_date_with_unpadded_hour_and_two_digit_year():
    texts = ["10/28/20 9:44", "1/5/21 14:03", "12/31/20 0:00"]
    codec, dataset = fitting.fit_codec(pd.DataFrame({"a": texts}), Settings(min_count=1))
    assert dataset.values[0, 0] == pd.Timestamp("2020-10-28 09:44").timestamp()
    assert codec.columns[0].format(dataset.values[:, 0]).tolist() == texts


@pytest.mark.parametrize(
    "dimensions",
    [(MONTHS, COUNTRIES[:4]), (MONTHS, [2021, 2022, 2023]), (COUNTRIES, [1, 2, 3, 4])],
)
def test_complete_grid_keeps_its_public_dimension(dimensions):
    frame = add_amounts(pd.DataFrame(product(*dimensions), columns=["a", "b"]))
    codec = fit_codec(frame)
    assert set(codec.columns[0].values) == set(dimensions[0])
    assert "rare_values[a]" not in check_leaks(codec, frame, frame).figures


@pytest.mark.parametrize("countries", [["France", "Japan"] * 20 + ["Peru"], COUNTRIES * 2])
def test_rare_country_of_a_customer_is_protected(countries):
    codec = fit_codec(add_amounts(pd.DataFrame({"country": countries})))
    assert "Peru" not in list_stored_values(codec)


def test_constraint_counts_rows_with_protected_numbers():
    frame = add_amounts(pd.DataFrame({"a": [*np.resize([1, 2, 3], 398), 8, 9]}))
    with pytest.raises(InputError, match="2 of 400 rows break"):
        fit_codec(frame, constraints=["a < 5"])
    with pytest.raises(InputError, match="2 of 400 rows break"):
        fitting.adapt_codec(fit_codec(frame[:398], constraints=["a < 5"]), frame)


def test_fill_never_draws_the_placeholder():
    frame = add_amounts(pd.DataFrame({"a": ["x", "y"] * 30 + WORDS[:15] * 2}))
    model = backdrift.train(frame, steps=2)
    assert "<rare>" in model.codec.columns[0].values
    filled = model.fill(frame[:20].assign(a=None), draws=4, seed=0)
    assert set(filled.a) == {"x", "y"}


def test_missing_identifiers_are_written_in_the_source_marker(tmp_path):
    identifiers = [str(7000 + index) if index % 3 else "NA" for index in range(90)]
    add_amounts(pd.DataFrame({"id": identifiers})).to_csv(tmp_path / "real.csv", index=False)
    model = backdrift.train(tmp_path / "real.csv", steps=2)
    model.write(model.sample(30, seed=0), tmp_path / "samples.csv")
    written = pd.read_csv(tmp_path / "samples.csv", dtype=str, keep_default_na=False).id
    assert {text for text in written if not text.isdecimal()} == {"NA"}
