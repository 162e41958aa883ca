import logging

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

import backdrift
from backdrift import InputError
from backdrift.data.fields.categories import CategoryField
from backdrift.modalities.tables.datasets import TableDataset
from backdrift.modalities.tables.field_protection import protect_fields

PATIENT_COUNT = 61
VISIT_COUNT = 7
CONDITION_NAMES = ["patient_id", "email", "illness", "salary", "notes"]


def create_visits():
    """Return seven visits of each patient. Only the first patient has kuru, and its symptom."""
    rng = np.random.default_rng(0)
    indices = np.arange(PATIENT_COUNT)
    patients = pd.DataFrame(
        {
            "patient_id": [f"PX{48_213 + 977 * index}" for index in indices],
            "email": [f"quill{index}@clinic.example" for index in indices],
            "illness": ["kuru", *np.resize(["flu", "cold"], PATIENT_COUNT - 1)],
            "salary": rng.uniform(2e4, 9e4, PATIENT_COUNT).round(2),
        }
    )
    visits = patients.loc[indices.repeat(VISIT_COUNT)].reset_index(drop=True)
    symptoms = np.where(visits.illness == "kuru", "tremors", "fever")
    notes = [f"came in with {text} under ticket zq{index}" for index, text in enumerate(symptoms)]
    return visits.assign(notes=notes, pulse=rng.normal(70, 9, len(visits)).round(1))


VISITS = create_visits()


def read_run(run):
    """Return the bytes of every file, and every number of the stored constants."""
    files = [path for path in run.rglob("*") if path.is_file()]
    tensors = [load_file(path) for path in files if path.suffix == ".safetensors"]
    constants = [v.ravel() for t in tensors for k, v in t.items() if k.startswith("constant:")]
    return b"".join(path.read_bytes() for path in files).lower(), np.concatenate(constants)


@pytest.mark.parametrize(
    "options",
    [
        {"data": VISITS, "condition_columns": CONDITION_NAMES},
        {"data": VISITS, "condition_columns": CONDITION_NAMES, "entity_column": "patient_id"},
        {"data": VISITS[["pulse"]], "condition": VISITS[CONDITION_NAMES]},
        {"data": VISITS[["patient_id", "pulse"]], "condition": VISITS[CONDITION_NAMES[1:]]},
    ],
    ids=["columns", "entity", "key-in-condition", "key-in-table"],
)
def test_run_and_log_hold_no_personal_condition(options, tmp_path, caplog):
    caplog.set_level(logging.INFO, "backdrift")
    backdrift.train(out=tmp_path / "run", steps=2, **options)
    content, numbers = read_run(tmp_path / "run")
    content += caplog.text.lower().encode()
    assert "The condition 'email' is ignored" in caplog.text
    for secret in ["kuru", "tremors", "quill", "ticket zq", '"zq1', *VISITS.patient_id]:
        assert secret.lower().encode() not in content
    assert b'"fever"' in content
    assert b'"flu"' in content
    assert not np.isin(VISITS.salary, numbers).any()
    model = backdrift.load(tmp_path / "run")
    table = options["data"].assign(pulse=np.nan)
    assert model.fill(table, condition=options.get("condition")).pulse.notna().all()


@pytest.mark.parametrize("shape", [(1,), (3,), (100,), (2, 100), (12, 12, 3)])
def test_run_holds_no_value_of_an_array(shape, tmp_path):
    condition = np.random.default_rng(0).normal(size=(101, *shape))
    table = VISITS[["pulse"]][:101]
    options = {"valid": table[:9], "valid_condition": condition[:9], "steps": 2}
    backdrift.train(table, tmp_path / "run", condition=condition, **options)
    assert not np.isin(condition, read_run(tmp_path / "run")[1]).any()


def test_public_conditions_keep_every_category():
    table = VISITS[["patient_id", "illness", "pulse"]]
    model = backdrift.train(table, condition_columns=["illness"], min_count=1, steps=2)
    assert model.config.conditions.fields[0].categories == ("cold", "flu", "kuru")


def test_types_apply_to_a_condition_from_another_table():
    options = {"condition_columns": ["illness"], "types": {"illness": "category"}, "steps": 2}
    model = backdrift.train(VISITS[["pulse"]], condition=VISITS[["illness"]], **options)
    with pytest.raises(InputError, match="no category 'flue'"):
        model.sample(1, where={"illness": "flue"})


@settings(max_examples=30, deadline=None)
@given(st.lists(st.tuples(st.sampled_from("abcd"), st.integers(0, 7)), min_size=1, max_size=40))
def test_stored_categories_are_those_of_enough_subjects(rows):
    texts = np.array([text for text, _ in rows], object)
    subjects = np.array([subject for _, subject in rows])
    dataset = TableDataset(
        subjects, conditions={"x": texts}, subjects=subjects, condition_subjects={"x": subjects}
    )
    (field,) = protect_fields((CategoryField.fit("x", texts),), dataset, min_count=3)
    stored = set(field.categories) if isinstance(field, CategoryField) else set()
    assert stored - {"<rare>"} == {t for t in texts if len(set(subjects[texts == t])) >= 3}
