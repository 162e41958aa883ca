import csv
import gzip
import io
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from backdrift import InputError
from backdrift.data.tables.table_files import read_table, rewrite_table


def read_columns(tmp_path, content, name="a.csv"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return {key: cells.tolist() for key, cells in read_table(tmp_path / name).cells.items()}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-be"])
def test_rewrite_keeps_every_other_byte(tmp_path, encoding):
    template = (
        'Café report;;\r\n\r\nname;"note";n\r\n"Zoë";"a\r\nb";{}\r\n;;\r\n{};"say ""x""";2\nBo;{}'
    )
    template = "\ufeff" + template if encoding == "utf-16-be" else template
    (tmp_path / "a.csv").write_bytes(template.format("", '""', "c").encode(encoding))
    table = read_table(tmp_path / "a.csv")
    assert table.cells["note"].tolist() == ["a\r\nb", 'say "x"', "c"]
    new_cells = {"name": np.array(["Zoë", "Al", "Bo"]), "N": np.array(["1", "2", "3;4"])}
    rewrite_table(table, new_cells, tmp_path / "b.csv")
    expected = template.format("1", '"Al"', 'c;"3;4"').encode(encoding)
    assert (tmp_path / "b.csv").read_bytes() == expected


CELLS = st.text('ab ,"\r\né', max_size=4)


@given(st.lists(st.tuples(CELLS, CELLS, CELLS), min_size=1, max_size=4), st.booleans())
def test_rewritten_cells_round_trip(tmp_path_factory, rows, quote_all):
    directory = tmp_path_factory.mktemp("rewrite")
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL)
    writer.writerows([("left", "right", "key"), *((left, right, 1) for left, right, _ in rows)])
    (directory / "a.csv").write_bytes(text.getvalue().encode())
    new_cells = {"right": np.array([row[2] for row in rows], object)}
    rewrite_table(read_table(directory / "a.csv"), new_cells, directory / "b.csv")
    cells = read_table(directory / "b.csv").cells
    assert list(zip(cells["left"], cells["right"], strict=True)) == [row[::2] for row in rows]


def test_rewrite_keeps_the_dtypes_of_a_frame(tmp_path):
    frame = pd.DataFrame(
        {"text": pd.Categorical(["x", None]), "n": pd.array([2**60 + 1, None], "Int64")}
    )
    frame.to_parquet(tmp_path / "a.parquet")
    expected = frame.assign(text=pd.Categorical(["x", "y"]))
    for source in frame, tmp_path / "a.parquet":
        rewrite_table(read_table(source), {"text": np.array(["x", "y"])}, tmp_path / "b.parquet")
        pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "b.parquet"), expected)


@pytest.mark.parametrize(
    "text",
    [
        "sex,,town\nf,x,Rome\nm,y,Oslo\nf,y,Rome\n",
        "sex,,town\nf,x,Rome\nm,y,Oslo\n",
        "sex,,,,town\n" + "f,x,a,b,Rome\nm,y,c,d,Oslo\n" * 3,
        "genres\n" + "Action|Drama\nComedy|Drama\nWar|Drama\n" * 9,
        "genres\nNoir|Western\n" + "Action|Drama\nComedy\n" * 9,
        "id,genres\n1,Action|Drama\n2,Comedy|Drama\n",
        "country,2024,2023\nPeru,2100,2050\nChad,1800,1900\n",
        "kind,400.5,401.5\na,0.1,0.3\nb,0.2,0.5\n",
        "kind,400.5,401.5\n" + "a,400.1,400.3\nb,402.2,402.5\n" * 3,
        "text,n\n" + "x" * 200_000 + ",1\n",
    ],
    ids=lambda text: text[:30],
)
def test_cells_equal_pandas_read_csv(tmp_path, text):
    expected = pd.read_csv(io.StringIO(text), dtype=str).to_dict("list")
    assert read_columns(tmp_path, text) == expected


def test_quote_is_an_ordinary_character_in_unquoted_tsv(tmp_path):
    columns = read_columns(tmp_path, 'a\tb\n1\t"so\n2\t"Hi" she said\n3\t"x"\n', "a.tsv")
    assert columns["b"] == ['"so', '"Hi" she said', '"x"']
    assert read_columns(tmp_path, 'a\tb\n1\t"x\ty"\n', "a.tsv")["b"] == ["x\ty"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("cell", ["Zoë", "5 €", "±3 °C", "São Tomé", "½", "×", "“x” – y"])
@pytest.mark.parametrize("ascii_row_count", [0, 20_000])
def test_encodings_are_read(tmp_path, encoding, cell, ascii_row_count):
    text = "name,n\n" + "Ann,1\n" * ascii_row_count + f"{cell},2\n"
    assert read_columns(tmp_path, text.encode(encoding))["name"][-1] == cell


def test_workbooks_and_json_lines_are_read(tmp_path):
    frame = pd.DataFrame({"region": ["NA", "EU"], "n": [1, 2], "x": [0.5, np.nan]})
    frame.to_excel(tmp_path / "a.xlsx", index=False, startrow=2, startcol=1)
    records = [{"region": "NA", "n": 1, "x": 0.5}, {"n": 2, "region": "EU"}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    for source in tmp_path / "a.xlsx", tmp_path / "a.jsonl", frame.to_dict("list"):
        pd.testing.assert_frame_equal(read_table(source).frame, frame)


COMPRESSED = gzip.compress(b"a,b\n" + b"".join(b"%d,x\n" % i for i in range(5000)))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv.gz", COMPRESSED[:200], "Cannot read"),
        ("a.csv.gz", COMPRESSED[:20] + b"\xff" * 200 + COMPRESSED[220:], "Cannot read"),
        ("a.csv.gz", b"a,b\n1,2\n", "Cannot read"),
        ("a.xlsx", b"a,b\n1,2\n", "as a workbook"),
        ("a.parquet", b"a,b\n1,2\n", "Cannot read"),
        ("a.jsonl", b'{"a": 1}\n{"a"\n', "Record 2"),
        ("a.csv", b'a,b\n1,x\n2,"open\n3,y\n', "line 3"),
        ("a.csv", bytes(range(256)), "not .*text"),
        ("a.csv", b"", "no rows"),
    ],
    ids=range(9),
)
def test_corrupt_file_is_refused(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read_columns(tmp_path, content, name)


@pytest.mark.parametrize("extra_row", [",kg,m^2", ",-,-", "kind,mass,area"])
def test_units_and_repeated_headers_are_not_data(tmp_path, extra_row):
    columns = read_columns(tmp_path, f"kind,mass,area\n{extra_row}\na,1,2\nb,3,4\n")
    assert columns == {"kind": ["a", "b"], "mass": ["1", "3"], "area": ["2", "4"]}


def test_first_row_of_missing_values_is_data(tmp_path):
    assert read_columns(tmp_path, "mass,area\nNA,NA\n1,2\n3,4\n")["mass"] == ["NA", "1", "3"]
