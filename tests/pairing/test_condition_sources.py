"""Reading conditions from files as people save them, and pairing them with examples."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from backdrift.data.conditions import ConditionCodec
from backdrift.data.fields.categories import CategoryField
from backdrift.data.fields.texts import TextField
from backdrift.data.fields.vectors import VectorField
from backdrift.pairing.matching import match_rows
from backdrift.pairing.selection import select_model_fields, select_training_fields
from backdrift.pairing.sources import GivenField
from backdrift.pairing.where import parse_where
from backdrift.runtime.errors import InputError
from backdrift.settings import Settings

CLEAN = "mass,kind,text\n1.5,cat,a red fox\n,dog,\n2500.25,,two birds\n"
CODEC = ConditionCodec(
    fields=(
        VectorField.fit("mass", np.arange(1000.0)),
        CategoryField.fit("kind", np.array(["cat", "cat", "cat", "dog", "eel"], object)),
        TextField.fit("text", np.array(["a red fox", "two birds"], object), "words"),
    )
)


def read_values(condition, data=None, **settings):
    fields = select_training_fields(data, condition, Settings(**settings))
    return {name: field.values.tolist() for name, field in fields.items()}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "mass;kind;text\r\n1,5;cat;a red fox\r\nNA;dog;\r\n2500,25;;two birds\r\n",
        '\ufeffSurvey\n\nmass,kind,text\n1.5, cat ,a red fox\n\n,dog,\n"2,500.25",,two birds\n,,\n',
        ",mass,kind,text\n0,1.5,cat,a red fox\n1,,dog,\n2,2500.25,,two birds\n",
    ],
)
def test_saved_table_gives_the_clean_values(tmp_path, content):
    (tmp_path / "given.csv").write_text(content, "utf-8", newline="")
    expected = {
        "mass": [1.5, np.nan, 2500.25],
        "kind": ["cat", "dog", ""],
        "text": ["a red fox", "", "two birds"],
    }
    np.testing.assert_equal(read_values(tmp_path / "given.csv"), expected)


def test_stray_word_among_decimals_is_named():
    with pytest.raises(InputError, match="'about 2' in column 'mass'"):
        read_values(pd.DataFrame({"mass": ["1.5", "about 2", "2.5", "3", "4.25"]}))


def test_category_has_one_spelling_unless_it_is_a_short_code():
    given = np.array(["cat", "Cat", "cat", "a", "A"], object)
    field = CategoryField.fit("kind", given)
    assert field.format_values(field.prepare(given, strict=True)) == [*["cat"] * 3, "a", "A"]


def test_json_lists_are_vectors(tmp_path):
    rows = [{"spectrum": [1, 2]}, {"spectrum": None}, {"spectrum": [3, 4.5]}]
    (tmp_path / "given.jsonl").write_text("\n".join(map(json.dumps, rows)))
    expected = {"spectrum": [[1, 2], [np.nan, np.nan], [3, 4.5]]}
    np.testing.assert_equal(read_values(tmp_path / "given.jsonl"), expected)


def test_rows_without_text_have_no_condition():
    table = pd.DataFrame({"smiles": ["CC", "", "CO"], "LogP": [1.0, 2.0, 3.0]})
    assert read_values(None, table, column="smiles", condition_columns=["logp"]) == {"LogP": [1, 3]}


def test_metadata_gives_only_its_caption_by_default(tmp_path):
    (tmp_path / "Metadata.CSV").write_text("file_name,width,Caption\na.png,8,a fox\nb.png,9,7\n")
    assert read_values(None, tmp_path) == {"Caption": ["a fox", "7"]}
    assert read_values(None, tmp_path, condition_columns=["width"]) == {"width": [8, 9]}
    assert read_values(None, tmp_path, condition_columns=[]) == {}


def test_metadata_beside_splits_gives_the_rows_of_one(tmp_path):
    for split in ("train", "test"):
        (tmp_path / split).mkdir()
    (tmp_path / "metadata.csv").write_text("file_name,text\ntest/a.png,dog\ntrain\\a.png,fox\n")
    (field,) = select_training_fields(tmp_path, None, Settings()).values()
    assert match_rows(field, 1, np.array(["a.png"])).tolist() == ["fox"]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("metadata.csv", "", None),
        ("metadata.jsonl", "{", None),
        ("metadata.csv", "file_name,text\na.png,\nb.png,\n", None),
        ("metadata.csv", "file_name,text\nb.png,fox\nb.png,dog\n", ["", "fox"]),
        ("metadata.jsonl", '{"file_name": "a.png", "text": ["fox", "dog"]}', ["fox", ""]),
    ],
)
def test_imperfect_metadata_does_not_stop_training(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    field = select_training_fields(tmp_path, None, Settings()).get("text")
    assert (field and match_rows(field, 2, np.array(["a.png", "b.png"])).tolist()) == expected


@pytest.mark.parametrize("form", ["index", "series", "column", "list"])
def test_file_names_in_any_form_pair_by_name(tmp_path, form):
    names = [f"{index}.png" for index in (0, 1, 10, 2)]
    for name in names:
        Image.new("L", (3, 2)).save(tmp_path / name)
    table = pd.DataFrame({"image": names, "condition": [0, 1, 10, 2]})
    condition = {
        "index": table.set_index("image"),
        "series": table.set_index("image").condition,
        "column": table,
        "list": [tmp_path / name for name in names],
    }[form]
    settings = Settings(condition_columns=["condition"])
    (field,) = select_training_fields(None, condition, settings).values()
    values = match_rows(field, 4, np.array(["0.jpg", "1.jpg", "2.jpg", "10.jpg"]))
    assert [int(v.name[:-4]) if form == "list" else v for v in values] == [0, 1, 2, 10]


def test_directory_of_one_split_gets_that_split_of_the_condition(tmp_path):
    for name, side in {"x/test": 1, "given/train": 2, "given/test": 3}.items():
        (tmp_path / name).mkdir(parents=True)
        Image.new("L", (side, side)).save(tmp_path / name / "a.png")
    (entry,) = read_values(tmp_path / "given", tmp_path / "x/test")["condition"]
    assert entry.header.size == (3, 3)


def test_column_of_paths_is_an_image_field(tmp_path):
    Image.new("L", (3, 2)).save(tmp_path / "edges.png")
    (tmp_path / "given.csv").write_text("file_name,edges\na.png,edges.png\nb.png,\n")
    present, absent = read_values(tmp_path / "given.csv")["edges"]
    assert present.header.size == (2, 3) and absent is None


@given(st.permutations(range(6)), st.sampled_from(["{}.png", "{}.JPG", "low/{}.tif", "{}"]))
def test_files_pair_by_name_in_any_order(order, pattern):
    field = GivenField(np.array(order), "low", [pattern.format(f"Scene{index}") for index in order])
    names = np.array([f"scene{index}.png" for index in range(6)])
    assert match_rows(field, 6, names).tolist() == list(range(6))


@pytest.mark.parametrize(
    ("keys", "names", "message"),
    [
        (["a.png", "c.png"], ["a.png", "b.png"], "low has no condition for b.png"),
        (["a.jpg", "a.tif"], ["a.png"], "several conditions for a.png"),
        (["a.png", "b.png"], ["cats/a.png", "dogs/a.png"], "no condition for cats/a.png"),
        (["b/1.png", "b/2.png"], ["a/1.png", "a/2.png"], "no condition for a/1.png"),
        (None, ["a.png"], "1 examples, but low has 2"),
    ],
)
def test_unpaired_example_is_named(keys, names, message):
    with pytest.raises(InputError, match=message):
        match_rows(GivenField(np.arange(2), "low", keys), len(names), np.array(names))


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ({"weight": 1}, "no condition 'weight'"),
        (pd.DataFrame({"mas": [1.0], "kind": ["cat"]}), r"no condition \['mas'\]"),
        (pd.DataFrame({"mass": ["heavy"]}), "'heavy' in column 'mass'"),
        (np.zeros((2, 5)), r"shape \(2, 5\), names none"),
    ],
)
def test_invalid_field_is_named(condition, message):
    with pytest.raises(InputError, match=message):
        select_model_fields(CODEC, condition)


def test_extra_columns_beside_every_field_are_ignored():
    table = pd.DataFrame({"id": [7], "MASS": [1.0], "kind": ["cat"], "text": ["fox"]})
    assert list(select_model_fields(CODEC, table)) == ["mass", "kind", "text"]


@given(st.integers(5, 900), st.integers(10, 90))
def test_where_draws_uniformly_from_the_training_values_in_range(low, width):
    choices, rest = parse_where([f"mass>={low}", f"MASS < {low + width}", "other=1"], CODEC)
    values = choices["mass"].values[choices["mass"].draw_indices(np.linspace(0, 0.999, 500))]
    assert rest == ["other=1"] and low <= values.min() and values.max() < low + width
    assert values.mean() == pytest.approx(low + width / 2, abs=5)


def test_where_draws_categories_at_their_frequencies():
    choices, _ = parse_where(["kind!=EEL"], CODEC)
    assert np.bincount(
        choices["kind"].values[choices["kind"].draw_indices(np.arange(400) / 400)]
    ).tolist() == [300, 100]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"kind": "cow"}, "no category 'cow'"),
        (["mass>5000"], "No value of 'mass'"),
        ({"mass": "heavy"}, "'heavy', not a number"),
        (["kind>cat"], "only = and !="),
        ({"text": "zebra"}, "none of the words"),
    ],
)
def test_impossible_where_is_named(where, message):
    with pytest.raises(InputError, match=message):
        parse_where(where, CODEC)


@given(
    st.lists(st.floats(-1e12, 1e12) | st.just(np.nan), min_size=2).filter(
        lambda v: not np.isnan(v).all()
    )
)
def test_number_encoding_is_finite_and_keeps_order(numbers):
    values = np.sort(numbers)
    field = VectorField.fit("x", values)
    encoded, present = field.encode(field.prepare(values, strict=True))
    assert present.tolist() == np.isfinite(values).tolist()
    assert encoded.isfinite().all() and (encoded[present].diff(dim=0) >= 0).all()


def test_partly_missing_vector_needs_such_training_rows():
    rows = np.array([[1.0, np.nan], [2.0, 3.0], [4.0, 5.0]])
    assert VectorField.fit("x", rows).encode(rows).values[:, 2:].tolist() == [
        [0, 1],
        [0, 0],
        [0, 0],
    ]
    with pytest.raises(InputError, match="partly NaN"):
        VectorField.fit("x", rows[1:]).prepare(rows, strict=True)


def test_words_ignore_case_punctuation_and_unknown_ones():
    field = CODEC.fields_by_name["text"]
    prepared = field.prepare(np.array(["A RED fox!", "two blue birds", ""], object), strict=True)
    assert field.format_values(prepared) == ["a red fox", "two birds", ""]
    assert field.encode(prepared).present.tolist() == [True, True, False]
