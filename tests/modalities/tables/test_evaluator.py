import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import backdrift
from backdrift.modalities.tables.evaluation.leaks import check_leaks

TRAINING_OPTIONS = {"steps": 1, "network_size": {"width": 16}}


def create_visits(subject_count=30, seed=0):
    """Return 10 rows for each subject. One row has a rare diagnosis, and one an extreme salary."""
    rng = np.random.default_rng(seed)
    syllables = rng.choice(["ka", "lo", "mi", "ru", "te", "zan", "bo", "wen"], (subject_count, 5))
    birth_days = pd.to_timedelta(rng.integers(20_000, size=subject_count), "D")
    people = {
        "beneficiary": ["".join(parts).title() for parts in syllables],
        "number": [f"{number:_}".replace("_", "-") for number in rng.integers(1e8, 1e9, 99)],
        "born": (pd.Timestamp("1945-01-01") + birth_days).strftime("%Y-%m-%d"),
    }
    visits = pd.DataFrame({name: np.repeat(v[:subject_count], 10) for name, v in people.items()})
    visits["salary"] = rng.integers(20_000, 90_000, len(visits))
    visits["diagnosis"] = rng.choice(["flu", "asthma", "migraine"], len(visits))
    visits.loc[3, "diagnosis"] = "kuru"
    visits.loc[14, "salary"] = 9_876_543
    return visits


def create_trips(row_count=600, seed=0):
    rng = np.random.default_rng(seed)
    start = rng.uniform(0, 100, row_count).round(2)
    end = (start + rng.exponential(10, row_count)).round(2)
    return pd.DataFrame({"start": start, "end": end, "load": rng.normal(size=row_count).round(2)})


def evaluate_samples(model, data, samples, **options):
    model.sample = lambda count, **_: samples[:count]
    return model.evaluate(data, **options)


def get_leaked_columns(figures):
    return {name[len("rare_values[") : -1] for name in figures if name.startswith("rare_values[")}


@pytest.mark.parametrize("min_count", [1, None])
def test_unprotected_model_and_old_run_leak(min_count):
    visits = create_visits()
    types = {"beneficiary": "category", "number": "category"}
    model = backdrift.train(visits, min_count=1, types=types, **TRAINING_OPTIONS)
    codec = replace(model.codec, min_count=min_count, key_columns=None)
    findings = check_leaks(codec, visits, model.sample(150, seed=0, steps=2))
    assert get_leaked_columns(findings.figures) == set(visits)
    for name in ("beneficiary", "number"):
        figure = findings.figures[f"rare_values[{name}]"]
        assert (figure.value, figure.floor) == (1, 0)
    born = findings.figures["rare_values[born]"]
    assert born.value > 0.8 and born.floor < 0.05
    # 30 names, 30 numbers, 1 diagnosis, and both extremes of 2 columns.
    assert findings.figures["stored_rare_values"].value == 65


@pytest.mark.parametrize("min_count", [1, None])
def test_report_shows_no_protected_value(min_count):
    visits = create_visits(60)
    model = backdrift.train(visits, min_count=min_count, **TRAINING_OPTIONS)
    report = model.evaluate(visits, steps=2)
    assert report.leaked is (min_count == 1)
    assert any(note.startswith("Leak") for note in report.notes[:2]) is report.leaked
    assert ("Samples" in report.panels) is not report.leaked
    text = report.html() + json.dumps(report.as_dict())
    protected_values = {*visits.beneficiary, *visits.number, *visits.born, "kuru", "9876543"}
    assert [value for value in protected_values if value in text] == []


def test_real_identifiers_leak_unless_they_are_consecutive():
    trips = create_trips()
    trips["order_id"] = np.random.default_rng(0).integers(10**17, 10**18, len(trips))
    trips["row_id"] = [f"R-{index:04}" for index in range(len(trips))]
    codec = backdrift.train(trips, **TRAINING_OPTIONS).codec
    samples = create_trips(seed=1).assign(order_id=trips.order_id, row_id=trips.row_id)
    figures = check_leaks(codec, trips, samples).figures
    assert get_leaked_columns(figures) == {"order_id"}
    assert (figures["real_identifiers"].value, figures["real_identifiers"].floor) == (1, 0.5)


@pytest.mark.parametrize("frequency", ["D", "B", "MS"])
def test_chance_matches_are_not_leaks(frequency):
    def create_table(seed):
        rng = np.random.default_rng(seed)
        days = pd.date_range("1970-01-01", periods=600, freq=frequency)
        return create_trips(seed=seed).assign(day=days, price=rng.integers(2000, size=600))

    codec = backdrift.train(create_table(0), **TRAINING_OPTIONS).codec
    findings = check_leaks(codec, create_table(0), create_table(1))
    figure = findings.figures["rare_values"]
    assert not findings.warnings
    assert figure.value == pytest.approx(figure.floor, abs=0.02) and figure.value > 0.02


@pytest.mark.parametrize("is_old_run", [False, True])
def test_rule_violations_are_counted(is_old_run):
    trips = create_trips()
    model = backdrift.train(trips, **TRAINING_OPTIONS)
    if is_old_run:
        codec = replace(model.codec, rules=None)
        model = backdrift.Model(replace(model.config, codec=codec), model.network)
    samples = create_trips(300, seed=1)
    assert evaluate_samples(model, trips, samples).figures["rule_violations"].value == 0
    samples.loc[:29, "end"] = samples.start[:30] - 1
    report = evaluate_samples(model, trips, samples)
    violated = [f for name, f in report.figures.items() if name.startswith("rule_") and f.value]
    assert [(figure.value, figure.floor) for figure in violated] == [(0.1, 0), (0.1, 0)]
    assert report.notes[0].startswith("Rule violations: 10.00%")


@pytest.mark.parametrize("is_copying", [False, True])
def test_distance_and_membership_detect_copies(is_copying):
    trips = create_trips(300)
    model = backdrift.train(trips, **TRAINING_OPTIONS)
    samples = trips if is_copying else create_trips(300, seed=1)
    report = evaluate_samples(model, create_trips(seed=2), samples, train=trips, target="end")
    auc = report.figures["membership_auc"]
    distance = report.figures["closest_record_distance"]
    assert auc.value == pytest.approx(1 if is_copying else 0.5, abs=0.07)
    assert distance.value / distance.floor == pytest.approx(0 if is_copying else 1, abs=0.15)
    assert any(note.startswith("Membership") for note in report.notes) is is_copying
    assert report.figures["r2"].floor > 0.7


def test_leaks_are_unknown_without_the_training_data():
    model = backdrift.train(create_trips(), **TRAINING_OPTIONS)
    report = model.evaluate(create_trips(40, seed=1), steps=2)
    assert report.leaked is None and "rare_values" not in report.figures
