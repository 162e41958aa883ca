import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from table_data import fit_codec, reconstruct_frame

from backdrift import InputError
from backdrift.modalities.tables.columns.number_formats import NumberFormat
from backdrift.modalities.tables.modality import TableModality

RNG = np.random.default_rng(0)
ROW_COUNT = 300
DAYS = pd.Timestamp("2020-01-01") + pd.to_timedelta(RNG.integers(0, 900, ROW_COUNT), unit="D")
PEOPLE = pd.DataFrame(
    {
        "age": RNG.integers(18, 90, ROW_COUNT),
        "pay": [f"{x:.2f}" for x in RNG.lognormal(7, 1, ROW_COUNT)],
        "height": np.where(RNG.random(ROW_COUNT) < 0.1, "NA", RNG.integers(150, 199, ROW_COUNT)),
        "zip": RNG.choice(["01234", "90210", "00501"], ROW_COUNT),
        "joined": DAYS.strftime("%d/%m/%Y"),
        "member": RNG.choice(["TRUE", "FALSE"], ROW_COUNT),
        "stars": RNG.integers(1, 6, ROW_COUNT),
        "planet": "Earth",
        "pet": RNG.choice(["cat", "dog", "NA"], ROW_COUNT),
    }
)


@pytest.fixture
def people_path(tmp_path):
    PEOPLE.to_csv(tmp_path / "people.csv", index=False)
    return tmp_path / "people.csv"


def test_types_are_inferred_and_can_be_overridden(people_path):
    kinds = "number number number category date category category category category"
    assert [column.kind for column in fit_codec(people_path)[0].columns] == kinds.split()
    columns = fit_codec(people_path, types={"Stars": "number", "age": "category"})[0].columns
    assert (columns[0].kind, columns[6].kind) == ("category", "number")


def test_csv_round_trip_keeps_cell_formats(people_path, tmp_path):
    german = PEOPLE.assign(
        pay=[f"{float(x):_.0f},50 €".replace("_", ".") for x in PEOPLE.pay],
        joined=[f"{day.day}.{day.month}.{day.year}" for day in DAYS],
    )
    german.to_csv(tmp_path / "german.csv", index=False, sep=";")
    for path in people_path, tmp_path / "german.csv":
        codec, dataset = fit_codec(path)
        TableModality(codec).write(
            [reconstruct_frame(codec, dataset)], ROW_COUNT, tmp_path / "again.csv"
        )
        assert (tmp_path / "again.csv").read_text() == path.read_text()


def test_frame_round_trip_keeps_dtypes():
    frame = pd.DataFrame(
        {
            "small": RNG.integers(0, 99, ROW_COUNT).astype("int8"),
            "single": RNG.normal(size=ROW_COUNT).round(2).astype("float32"),
            "tiny": 1e-20 * RNG.random(ROW_COUNT),
            "optional": pd.array(
                np.where(RNG.random(ROW_COUNT) < 0.2, None, np.arange(ROW_COUNT) // 2)
            ),
            "flag": RNG.random(ROW_COUNT) < 0.5,
            "halves": RNG.choice([0.5, 1.0, np.nan], ROW_COUNT),
            "when": DAYS.tz_localize("Europe/Paris"),
            "kind": pd.Categorical(RNG.choice(["a", "b", None], ROW_COUNT)),
        }
    ).astype({"optional": "Int64"})
    pd.testing.assert_frame_equal(reconstruct_frame(*fit_codec(frame)), frame, atol=1e-25)


@pytest.mark.parametrize(
    "change_dialect",
    [
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: text.replace(",", "\t").replace("dog", "Dog", 1),
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "Our people,,,,,,,,\n\n" + text.replace("\n", "\n,,,,,,,,\n", 3),
        lambda text: "Exported 1 May, 9:00\n" + text.replace(",", ", "),
        lambda text: text.replace("\n", ",\n").replace("TRUE", "True").replace("FALSE", "False"),
    ],
)
def test_csv_dialect_does_not_change_values(people_path, tmp_path, change_dialect):
    (tmp_path / "saved.CSV").write_bytes(change_dialect(people_path.read_text()).encode())
    codec, clean = fit_codec(people_path)
    np.testing.assert_array_equal(fit_codec(tmp_path / "saved.CSV")[1].values, clean.values)
    np.testing.assert_array_equal(
        TableModality(codec).read(tmp_path / "saved.CSV").values, clean.values
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("day,x\n01/02/2024,1\n03/04/2024,2\n", "read both ways"),
        ("a,b\n1,2\n1,2\n3,4,5\n", "Line 4"),
        ("a,a\n1,2\n", "2 columns named 'a'"),
        ("1.5,2\n3,4\n", "Add a header"),
        ("a,b\n", "no rows"),
        ("Ann,20,A\nBob,31,B\n", "Add a header"),
        ("a,b\n1,x\n2,x\n3,Total\n", "'Total' row"),
        ("x;y\n" + "".join(f"{i},5 €;a\n" for i in range(40)) + "tbc;a\n", "'tbc' in column"),
        ("x\n" + "".join(f"{i}.5\n" for i in range(40)) + "lots\n", "'lots' in column 'x'"),
    ],
)
def test_ambiguous_file_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        fit_codec(tmp_path / "a.csv")


@given(
    st.lists(st.integers(-(10**9), 10**9), min_size=1, max_size=5),
    st.sampled_from([(".", ""), (",", ""), (".", ","), (",", "."), (",", " ")]),
    st.sampled_from([("", ""), ("$", ""), ("", " %")]),
)
def test_number_format_round_trips(cents, marks, affixes):
    values = np.array(cents) / 100
    texts = NumberFormat(*marks, *affixes, decimal_places=2).format(values)
    (found,) = NumberFormat.infer_all(texts)
    assert np.array_equal(found.parse(texts), values) and found.format(values) == texts


def fit_one_column(tmp_path, name, cells):
    frame = pd.DataFrame({name: cells, "k": np.resize(["a", "b"], len(cells))})
    frame.to_csv(tmp_path / "a.csv", index=False, sep=";")
    return fit_codec(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("phone", [f"+1201916{i * 37:04}" for i in range(120)], "identifier"),
        ("ssn", [f"{123456789 + i * 7919}.0" for i in range(120)], "identifier"),
        ("customer", [f"Ann Lee{i % 40}" for i in range(120)], "identifier"),
        ("patientid", [500 + i // 5 * 13 for i in range(120)], "identifier"),
        ("phone_calls", [i % 40 for i in range(120)], "number"),
        ("token_count", [i % 40 for i in range(120)], "number"),
    ],
)
def test_identifiers_are_distinguished_from_counts(tmp_path, name, cells, kind):
    assert fit_one_column(tmp_path, name, cells)[0].columns[0].kind == kind


@pytest.mark.parametrize(
    "cells",
    [
        [f"-{i},07 €" for i in range(40)],
        [f"{i % 12 + 1}/{i % 28 + 1}/05" for i in range(40)],
        [f"{i % 24:02}:{i:02}" for i in range(40)],
        [f"2020-01-13T09:00:{i:02}.{i + 100}+09:00" for i in range(40)],
    ],
)
def test_cells_keep_their_format(tmp_path, cells):
    codec, dataset = fit_one_column(tmp_path, "x", cells)
    TableModality(codec).write([reconstruct_frame(codec, dataset)], len(cells), tmp_path / "b.csv")
    assert (tmp_path / "b.csv").read_text() == (tmp_path / "a.csv").read_text()


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (",city\n0,Rome\n1,Oslo\n2,Rome\n3,Oslo\n", ["Unnamed: 0", "city"]),
        ("Exported,2024-05-01,\nage,pay,city\n1,2,Rome\n3,4,Rome\n", ["age", "pay", "city"]),
        ("length\n1,5\n2,25\n3\n", ["length"]),
        ("land,2019,2020\nx,1.5,2\nx,3,4\n", ["land", "2019", "2020"]),
    ],
)
def test_header_is_found(tmp_path, text, names):
    (tmp_path / "a.csv").write_text(text)
    assert [column.name for column in fit_codec(tmp_path / "a.csv")[0].columns] == names


def test_declared_marker_is_missing_among_integers_and_floats():
    values = np.where(np.arange(100) % 10, np.arange(100) // 2, -999)
    frame = pd.DataFrame({"whole": values, "real": values + (values > 0) / 2})
    assert reconstruct_frame(*fit_codec(frame, missing=["-999"])).isna().sum().tolist() == [10, 10]
