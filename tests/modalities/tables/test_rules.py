import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from backdrift import InputError
from backdrift.modalities.tables import fitting
from backdrift.modalities.tables.rules import base
from backdrift.modalities.tables.rules.constraints import parse_constraint
from backdrift.modalities.tables.rules.discovery import discover_rules
from backdrift.modalities.tables.tasks.conditions import parse_conditions
from backdrift.runtime.randomness import RandomStream
from backdrift.settings import Settings

RNG = np.random.default_rng(0)
ROW_COUNT = 400


def fit_codec(columns, **settings):
    codec, dataset = fitting.fit_codec(pd.DataFrame(columns), Settings(**settings))
    return codec, dataset.values


def list_rules(columns, **settings):
    return [rule.describe() for rule in fit_codec(columns, **settings)[0].rules]


def draw_amounts(scale, row_count=ROW_COUNT):
    return (scale * RNG.uniform(0.1, 1, row_count)).round(2)


def test_sums_are_found_with_a_constant_or_few_valued_remainder():
    net = draw_amounts(100)
    tax = draw_amounts(30)
    parts = {"net": net, "tax": tax}
    assert list_rules(parts | {"total": net + tax})[0] == "total = net + tax"
    assert list_rules(parts | {"total": net + tax + 2.5})[0] == "total = net + tax + 2.5"
    total = (net + tax + RNG.choice([-1, 0, 3], ROW_COUNT)).round(2)
    assert list_rules(parts | {"total": total})[0] == "total = net + tax + one of 3 amounts"
    net, tax = RNG.normal(100, 10, (2, ROW_COUNT)) * [[1], [0.5]]
    assert "total = net + tax" in list_rules({"net": net, "tax": tax, "total": net + tax})


def test_orders_omit_disjoint_ranges_and_transitive_pairs():
    start = draw_amounts(1000)
    middle = (start + draw_amounts(50)).round(2)
    columns = {"a": start, "b": middle, "c": (middle + draw_amounts(50)).round(2)}
    assert sorted(list_rules(columns | {"small": draw_amounts(1)})) == ["b >= a", "c >= b"]


def test_one_exception_outside_the_screening_sample_removes_a_rule(monkeypatch):
    monkeypatch.setattr(base, "MAX_SAMPLE_CELLS", 1)
    monkeypatch.setattr(base, "MIN_SAMPLE_ROWS", 200)
    start = draw_amounts(1000)
    is_cash = RNG.random(ROW_COUNT) < 0.4
    columns = {"start": start, "end": (start + draw_amounts(50)).round(2)}
    columns |= {"tip": draw_amounts(9) * ~is_cash, "payment": np.where(is_cash, "cash", "card")}
    codec, values = fit_codec(columns)
    assert {"end >= start", "if payment = cash then tip = 0.0"} <= {r.text for r in codec.rules}
    unscreened = np.random.default_rng(0).permutation(ROW_COUNT)[200:]
    values[unscreened[is_cash[unscreened]][0], [1, 2]] = 0, 1
    assert {r.text for r in discover_rules(codec.modeled_columns, values)} <= {
        "if tip = 0.0 then payment = cash"
    }


@pytest.mark.parametrize("row_count", [8, 30, 200])
def test_independent_columns_have_no_rules(row_count):
    rng = np.random.default_rng(row_count)
    columns = {f"x{i}": rng.normal(i, 1, row_count).round(1) for i in range(5)}
    columns |= {f"n{i}": rng.poisson(1 + 2 * i, row_count) for i in range(3)}
    columns |= {f"c{i}": rng.choice(list("aaaabbcd"[: 5 + i]), row_count) for i in range(4)}
    columns["day"] = pd.Timestamp("2020") + pd.to_timedelta(rng.integers(900, size=row_count), "D")
    codec, values = fit_codec(columns, min_count=1)
    found = [
        discover_rules(codec.modeled_columns, rng.permuted(values, axis=0)) for _ in range(100)
    ]
    assert sum(map(bool, found)) <= 1


def test_evidence_and_constants_are_counted_by_subject():
    kinds = np.repeat(list("aabbcc"), 50)
    codec, values = fit_codec({"kind": kinds, "group": np.where(kinds == "a", "x", "y")})
    assert "kind determines group" in [rule.text for rule in codec.rules]
    assert discover_rules(codec.modeled_columns, values, np.arange(300) // 50) == ()
    net = draw_amounts(100)
    tax = draw_amounts(30)
    fees = np.r_[7.77, 7.77, RNG.choice([0, 1], ROW_COUNT - 2)]
    codec, _ = fit_codec({"net": net, "tax": tax, "total": (net + tax + fees).round(2)})
    assert codec.rules[0].remainders == (0, 1)


@pytest.mark.parametrize(
    ("frequency", "zone", "expected"),
    [
        ("B", None, ["the day of week of t is Mon to Fri"]),
        ("MS", None, ["the day of t is 1"]),
        ("ME", None, ["t is the last day of a month"]),
        ("QE", None, ["t is the last day of a month", "the month of t is 3 or 6 or 9 or 12"]),
        ("bh", None, ["the day of week of t is Mon to Fri", "the hour of t is 9 to 16"]),
        ("B", "Asia/Tokyo", ["the day of week of t is Mon to Fri"]),
        ("D", "Europe/Paris", []),
    ],
)
def test_calendar_rules_are_discovered_and_enforced(frequency, zone, expected):
    times = pd.date_range(
        "1950" if "Q" in frequency else "1990", periods=300, freq=frequency, tz=zone
    )
    codec, values = fit_codec({"t": times}, min_count=1)
    assert [rule.text for rule in codec.rules] == expected
    drawn = codec.modeled_columns[0].marginal.compute_quantiles(np.linspace(0.1, 0.9, 2000))[
        :, None
    ]
    for rule in codec.rules:
        rule.adjust_cells(
            codec.modeled_columns, drawn, np.ones_like(drawn, bool), RandomStream(rule.text)
        )
    assert np.isin(drawn, values).all()


@pytest.mark.parametrize("remainder_step", [0, 0.5])
def test_encoded_probabilities_of_a_total_sum_to_at_most_one(remainder_step):
    net = draw_amounts(100)
    tax = draw_amounts(30)
    total = (net + tax + remainder_step * RNG.integers(3, size=ROW_COUNT)).round(2)
    codec, values = fit_codec({"net": net, "tax": tax, "total": total})
    rows = np.tile(values[0], (4001, 1))
    rows[:, 2] = (rows[:, 2] + np.arange(-2000, 2001) / 100).round(2)
    x = codec.encode(rows)
    # With a standard normal model, the bound is the cost less the normal log-density.
    log_normal = torch.distributions.Normal(0, 1).log_prob(x.double()).sum(1)
    probabilities = (log_normal - codec.compute_encoding_cost(rows, x)).exp().numpy()
    terms = zip(codec.modeled_columns[:2], rows[:1].T, strict=False)
    probabilities /= np.prod([column.marginal.locate_cells(cells)[1] for column, cells in terms])
    assert probabilities.min() > 0
    assert 0.98 < probabilities.sum() <= 1


@pytest.fixture(scope="module")
def orders():
    frame = pd.DataFrame(
        {
            "unit price": draw_amounts(50),
            "item-count": RNG.integers(1, 5, ROW_COUNT),
            "tip": np.where(RNG.random(ROW_COUNT) < 0.2, np.nan, draw_amounts(9)),
            "kind": RNG.choice(["<=50K", "cash", "tip"], ROW_COUNT),
            "other": RNG.choice(["cash", "card"], ROW_COUNT),
            "day": pd.Timestamp("2020") + pd.to_timedelta(RNG.integers(90, size=ROW_COUNT), "D"),
        }
    )
    return frame, *fit_codec(frame)


@pytest.mark.parametrize(
    ("text", "query"),
    [
        ("`unit price` * item-count > 60", "`unit price` * `item-count` > 60"),
        ('10 <= "unit price" < 20 OR kind = cash', "10 <= `unit price` < 20 or kind == 'cash'"),
        ("if kind = 'tip' then tip > 4", "kind != 'tip' or tip > 4 or tip != tip"),
        ("not (tip > 4)", "not tip > 4"),
        ("tip is not missing and kind <> other", "tip == tip and kind != other"),
        ("kind not in ('<=50K', 'tip')", "kind == 'cash'"),
        (
            "item-count in (1, 3) and day >= 2020-02-01",
            "`item-count` % 2 == 1 and day >= '2020-02'",
        ),
        ("day < '2020-01-10' or -tip / 2 < -4", "day < '2020-01-10' or not tip <= 8"),
    ],
)
def test_constraint_agrees_with_pandas(orders, text, query):
    frame, codec, values = orders
    actual = parse_constraint(text, codec.modeled_columns).is_satisfied(
        codec.modeled_columns, values
    )
    assert np.array_equal(actual, frame.eval(query, engine="python"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tip > 4", r"\d+ of 400 rows break the constraint 'tip > 4'"),
        ("tips > 0", "no column 'tips'"),
        ("print(tip)", "no column 'print'"),
        ("tip.tip > 0", "not a condition"),
        ("tip(tip) > 0", "not a condition"),
        ("tip ** 2 > 0", "not a condition"),
        ("tip + 1", "not a condition"),
        ("if tip > 0", "not a condition"),
        ("", "names no column"),
        ("kind = 'emu'", "no common value 'emu'"),
        ("kind > other", "orders the text"),
        ("kind = tip", "compares text with a number"),
        ("tip" + " + 1" * 200, "past the limit"),
    ],
)
def test_invalid_constraint_is_refused(orders, text, message):
    with pytest.raises(InputError, match=message):
        fit_codec(orders[0], constraints=[text])


TOKENS = "tip kind day 'cash' 1 = < - * ( ) [ ] , not in is if"


@given(st.lists(st.sampled_from(TOKENS.split())))
def test_any_token_sequence_evaluates_or_raises_input_error(orders, tokens):
    _, codec, values = orders
    try:
        rule = parse_constraint(" ".join(tokens), codec.modeled_columns)
        result = rule.is_satisfied(codec.modeled_columns, values)
    except InputError:
        return
    assert result.shape == (ROW_COUNT,)


@pytest.mark.parametrize(
    ("where", "query"),
    [
        (["tip > 2.005", "tip<=5", "tip<7"], "2.005 < tip <= 5"),
        (["kind=<=50K", "item-count>2"], "kind == '<=50K' and `item-count` > 2"),
        (
            ["kind!=cash", "day>2020-02-01", "day<2020-03-01"],
            "kind != 'cash' and '2020-02' < day < '2020-03'",
        ),
    ],
)
def test_conditions_agree_with_pandas(orders, where, query):
    frame, codec, values = orders
    actual = parse_conditions(where, codec.columns, codec.missing_markers).is_satisfied(values)
    assert np.array_equal(actual, frame.eval(query, engine="python"))


@pytest.mark.parametrize(
    ("where", "message"),
    [
        (["tip"], "must have the form"),
        (["tip>="], "not a bound"),
        (["tip>many"], "not a number"),
        (["kind>1"], "needs numbers or dates"),
        (["tip>5000"], "outside the data"),
        (["tip>5", "tip<5"], "range is empty"),
        (["item-count>9"], "No value of column"),
    ],
)
def test_invalid_condition_is_refused(orders, where, message):
    with pytest.raises(InputError, match=message):
        parse_conditions(where, orders[1].columns, orders[1].missing_markers)
