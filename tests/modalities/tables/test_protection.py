import re
import uuid

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import backdrift
from backdrift import InputError
from backdrift.data.tables.table_files import read_table
from backdrift.modalities.tables import fitting
from backdrift.modalities.tables.columns.patterns import fit_patterns
from backdrift.modalities.tables.modality import TableModality
from backdrift.modalities.tables.privacy.keys import read_key_columns
from backdrift.modalities.tables.privacy.subjects import hash_keys, index_subjects
from backdrift.runtime.randomness import RandomStream
from backdrift.settings import Settings

PERSONAL_COLUMNS = ["name", "ssn", "birth", "salary"]


def create_visits(person_count=30, visit_count=10, seed=0):
    """Return shuffled visits, and the index of each row's person."""
    rng = np.random.default_rng(seed)

    def create_word():
        return "".join(rng.choice(list("abcdefghiklmnoprstu"), rng.integers(5, 9))).title()

    days = pd.to_timedelta(rng.choice(18_000, person_count, replace=False), unit="D")
    numbers = map(str, rng.integers(10**8, 10**9, person_count))
    people = pd.DataFrame(
        {
            "name": [f"{create_word()} {create_word()}" for _ in range(person_count)],
            "ssn": [f"{n[:3]}-{n[3:5]}-{n[5:]}" for n in numbers],
            "birth": (pd.Timestamp("1950-01-01") + days).strftime("%Y-%m-%d"),
            "salary": rng.integers(20_000, 99_000, person_count),
            "diagnosis": ["kuru", *np.resize(["flu", "asthma", "gout"], person_count - 1)],
        }
    )
    people.loc[1, "salary"] = 9_876_543
    indices = rng.permutation(np.arange(person_count).repeat(visit_count))
    frame = people.take(indices).reset_index(drop=True)
    frame["ward"] = rng.choice(["east", "west"], len(frame))
    frame["pulse"] = rng.integers(55, 100, len(frame))
    return frame, indices


def fit_codec(source, **settings):
    return fitting.fit_codec(source, Settings(**settings))


def decode_noise(codec, count):
    """Return what an untrained network samples: every column drawn independently."""
    generator = torch.Generator().manual_seed(0)
    symbols = [
        torch.randint(size, (count, 1), generator=generator) for size in codec.category_counts
    ]
    numbers = torch.randn(count, codec.number_count, generator=generator)
    return codec.decode(torch.cat([numbers, *symbols], dim=1))


def read_run(directory):
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())


@pytest.mark.parametrize("visit_count", [10, 13])
@pytest.mark.parametrize(
    "names", [PERSONAL_COLUMNS, ["name"], ["ssn"], ["birth"], ["salary"], ["birth", "salary"]]
)
def test_subjects_are_found_under_any_header(names, visit_count):
    frame, expected = create_visits(visit_count=visit_count, seed=visit_count)
    frame = frame[[*names, "ward", "pulse"]]
    frame.columns = [f"c{index}" for index in range(frame.shape[1])]
    subjects = index_subjects(hash_keys(read_table(frame), read_key_columns(frame, None)))
    np.testing.assert_array_equal(subjects, pd.factorize(expected)[0])
    samples = decode_noise(fit_codec(frame)[0], 2000)
    assert samples.c0.isin(frame.c0).mean() < 0.01


@pytest.mark.parametrize(
    "format_person",
    [
        lambda index: f"{7 * index + 3} Oak Street",
        lambda index: f"patient {index}",
        lambda index: 31_000 + 1237 * index,
        lambda index: 123_456_789 + 7919 * index,
        lambda index: pd.Timestamp("1950-01-03") + pd.Timedelta(days=397 * index),
    ],
)
def test_regularly_spaced_values_identify_subjects(format_person):
    frame, people = create_visits()
    frame = frame[["diagnosis", "pulse"]].assign(a=list(map(format_person, people)))
    codec, _ = fit_codec(frame)
    assert codec.key_columns == ("a",) and "kuru" not in codec.columns[0].values


def test_given_names_are_identifiers_without_other_evidence():
    names = ["Ann Ito", "Omar Diaz", "Priya Rao", "Wen Xu", "Tom Okafor", "Uma Berg"]
    frame = pd.DataFrame({"a": names * 20, "b": np.arange(120) % 7 * 1.5})
    assert fit_codec(frame)[0].columns[0].kind == "identifier"


def test_categories_that_determine_others_are_not_subjects():
    rng = np.random.default_rng(0)
    zones = rng.integers(0, 40, 2000)
    levels = rng.integers(1, 17, 2000)
    ages = rng.integers(18, 70, 2000)
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 90, 2000), unit="D")
    frame = pd.DataFrame(
        {
            "zone": [f"Zone {zone}" for zone in zones],
            "borough": np.array(list("ABCDE"))[zones % 5],
            "education": np.array(list("abcdefghijklmnopq"))[levels],
            "years": levels,
            "zip": rng.choice(np.arange(10_000, 99_999), 40, replace=False)[zones],
            "age": ages,
            "log_age": np.log(ages),
            "day": days,
            "weekday": days.day_name(),
            "month": days.month,
            "week": days.isocalendar().week.to_numpy(int),
        }
    )
    codec, _ = fit_codec(frame)
    assert codec.key_columns is None
    assert set(decode_noise(codec, 2000).zone) == set(frame.zone)


def test_subjects_with_a_missing_key_are_protected():
    frame, people = create_visits()
    frame["ssn"] = frame.ssn.mask(people % 5 < 2)
    samples = decode_noise(fit_codec(frame)[0], 2000)
    assert samples.ssn.isna().mean() == pytest.approx(0.4, abs=0.04)
    assert not samples.name.isin(frame.name).any()
    assert samples.birth.isin(frame.birth).mean() < 0.01


def test_person_is_counted_once_over_several_orders():
    frame, people = create_visits(visit_count=20)
    frame["order_id"] = 5000 + people * 10 + frame.groupby("name").cumcount() // 2
    samples = decode_noise(fit_codec(frame[["order_id", "birth", "pulse"]])[0], 2000)
    assert samples.birth.isin(frame.birth).mean() < 0.01


def test_entity_column_names_the_subjects():
    frame, people = create_visits()
    frame = frame[["diagnosis", "pulse"]].assign(Who=people)
    assert "kuru" in fit_codec(frame)[0].columns[0].values
    codec, _ = fit_codec(frame, entity_column="who")
    assert codec.columns[0].values == ("asthma", "flu", "gout", "<rare>")
    assert (codec.entity_column, codec.columns[2].kind) == ("Who", "identifier")
    with pytest.raises(InputError, match="no column 'whom'"):
        fit_codec(frame, entity_column="whom")


def test_held_out_rows_are_whole_subjects():
    frame, people = create_visits()
    codec, _ = fit_codec(frame)
    training, held_out = (
        part.values.index
        for part in TableModality(codec).split(TableModality(codec).read(frame), hold_out=True)
    )
    assert len(held_out) == 30 and len(training) == 270
    assert not set(people[training]) & set(people[held_out])


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_protected_values_are_absent_from_samples_run_and_log(cli, tmp_path, suffix):
    frame, _ = create_visits()
    frame = frame.astype({"name": "category", "diagnosis": "category"})
    frame.columns = list("abcdefg")
    path = tmp_path / f"visits{suffix}"
    frame.to_csv(path, index=False) if suffix == ".csv" else frame.to_parquet(path)
    status, *output = cli("train", path, "--out", tmp_path / "run", "--steps", 3)
    assert status == 0 and "--min-count 1" in "".join(output) and "30 subjects" in "".join(output)
    model = backdrift.load(tmp_path / "run")
    samples = model.sample(200, seed=0)
    text = read_run(tmp_path / "run") + "".join(output).encode()
    seconds = pd.to_datetime(frame.c).astype("datetime64[s]").astype(int)
    protected = {*frame.a, *frame.b, *frame.c, *seconds.astype(str), "kuru", "9876543"}
    assert not [value for value in protected if value.encode() in text]
    assert set(samples.e) == {"flu", "asthma", "gout", "<rare>"} and samples.d.max() < 99_000
    assert samples.b.str.fullmatch(r"\d{3}-\d\d-\d{4}").all() and samples.b.is_unique
    assert not {*samples.a, *samples.b} & protected
    model.write(samples, tmp_path / f"samples{suffix}")


def test_tuning_stays_protected_and_fill_returns_every_given_cell(tmp_path):
    base = backdrift.train(create_visits()[0], steps=2)
    frame, _ = create_visits(seed=1)
    frame["diagnosis"] = frame.diagnosis.replace("kuru", "yaws")
    model = backdrift.train(frame, tmp_path / "run", base=base, steps=2)
    text = read_run(tmp_path / "run")
    assert not [value for value in {"yaws", *frame.name, *frame.ssn} if value.encode() in text]
    filled = model.fill(frame.assign(ward=frame.ward.mask(frame.index < 5)), seed=0)
    pd.testing.assert_frame_equal(filled.drop(columns="ward"), frame.drop(columns="ward"))
    assert filled.ward.notna().all()


def test_min_count_1_keeps_every_value():
    frame, _ = create_visits()
    frame = frame.drop(columns=["name", "ssn"])
    codec, dataset = fit_codec(frame, min_count=1)
    pd.testing.assert_frame_equal(codec.decode(codec.encode(dataset.values)), frame)


def test_values_of_one_bin_encode_identically():
    frame, _ = create_visits()
    codec, dataset = fit_codec(frame[["salary"]])
    encoded = codec.encode(dataset.values)[:, 0].numpy()
    assert frame.salary.groupby(encoded).nunique().min() >= 5


def test_placeholder_cost_is_log_of_its_value_count():
    frame = pd.DataFrame({"a": ["x", "y"] * 50 + list("pqrstuv")})
    codec, dataset = fit_codec(frame)
    costs = codec.compute_encoding_cost(
        dataset.values, codec.encode(dataset.values, RandomStream(0))
    )
    assert float(costs[-1] - costs[0]) == pytest.approx(np.log(8))
    assert codec.columns[0].counts == (50, 50, 7)


def test_rare_values_of_other_dtypes_are_omitted():
    days = pd.period_range("2020-01", periods=3, freq="M")
    frame = pd.DataFrame(
        {
            "count": [1, 2] * 99 + [2, 77],
            "flag": [False] * 199 + [True],
            "month": days[[0, 1] * 99 + [1, 2]],
            "grade": pd.Categorical([3, 4] * 99 + [4, 9], ordered=True),
        }
    )
    samples = backdrift.train(frame, steps=2).sample(200, seed=0)
    assert [set(samples[name]) for name in frame] == [{1, 2}, {False}, set(days[:2]), {3, 4}]
    assert samples.dtypes[:3].tolist() == frame.dtypes[:3].tolist()
    assert samples.grade.cat.categories.tolist() == [3, 4]


def test_too_few_subjects_raise_input_error():
    frame = pd.DataFrame({"a": [1.5, 2.5, 9.0], "b": ["x", "x", "y"]})
    with pytest.raises(InputError, match=r"rows is 3, below `min_count=5`.*`min_count=1`"):
        fit_codec(frame)
    assert len(fit_codec(frame, min_count=1)[1]) == 3


def test_number_that_too_few_subjects_have_is_left_empty():
    frame = pd.DataFrame({"a": [1.5, 2.25, 9.0] + [np.nan] * 47, "b": ["x", "y"] * 25})
    samples = decode_noise(fit_codec(frame)[0], 20)
    assert samples.a.isna().all() and samples.a.dtype == "float64"


RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([f"CUST-{index:04}" for index in range(300)], r"CUST-\d{4}"),
        (list(range(70_000, 70_300)), r"[1-9]\d{4}"),
        (list(range(1, 1000)), r"[1-9]\d{3}"),
        (RNG.choice(900_000, 3000, replace=False) + 100_000, r"[1-9]\d{5}"),
        ([f"user{index}@example.com" for index in range(100, 400)], r"user\d{3}@example\.com"),
        (
            [str(uuid.UUID(bytes=RNG.bytes(16))) for _ in range(50)],
            r"([\da-f]{4,12}-){4}[\da-f]{12}",
        ),
        (np.arange(2**31 - 300, 2**31, dtype=np.int32), r"1\d{9}"),
        (np.arange(2**63 - 300, 2**63, dtype=np.int64), r"[1-8]\d{18}"),
    ],
)
def test_identifiers_keep_their_format_and_are_new_and_unique(values, expected):
    frame = pd.DataFrame({"id": values, "x": np.resize(["a", "b"], len(values))})
    samples = decode_noise(fit_codec(frame)[0], len(values)).id
    assert samples.dtype == frame.id.dtype and samples.is_unique
    assert not samples.isin(frame.id).any()
    assert all(re.fullmatch(expected, str(value)) for value in samples)


def test_rare_format_is_not_stored():
    examples = [f"A-{index:03}" for index in range(50)] + ["Smith/Jones"] * 4
    assert [pattern.alphabets[:2] for pattern in fit_patterns(examples, 5)] == [("A", "-")]


@given(st.lists(st.text("ab01-É", min_size=1, max_size=3), min_size=1, unique=True))
def test_generated_identifiers_never_equal_real_ones(texts):
    for pattern in fit_patterns(texts, 1):
        pattern = pattern.exclude_values(texts)
        values = pattern.generate_values(np.arange(min(pattern.capacity, 50)), 7)
        assert len(set(values)) == len(values) and not set(values) & set(texts)


def test_identifiers_do_not_depend_on_the_part_size():
    model = backdrift.train(create_visits()[0], steps=2)
    parts = pd.concat(model.stream(40, seed=0, part_size=15))
    assert parts.ssn.tolist() == model.sample(40, seed=0).ssn.tolist()
    assert parts.ssn.tolist() != model.sample(40, seed=1).ssn.tolist()
