import csv
import gzip
import tempfile
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from checkpoints import TOKENS, save_masked_lm
from hypothesis import given
from hypothesis import strategies as st

from backdrift import InputError
from backdrift.data.text.vocabulary import Characters, Tokens
from backdrift.modalities.base import TaskOptions
from backdrift.modalities.text.codec import TextCodec
from backdrift.modalities.text.modality import TextModality
from backdrift.runtime.randomness import RandomStream

MARK = "[MASK]"
ALPHABET = "\n\r =>ACGTXabc"


class StubPipeline:
    """Fills every gap of call i with symbols[i], repeating the last, and records its inputs."""

    has_condition_per_example = False

    def __init__(self, *symbols):
        self.symbols = symbols
        self.inputs = []

    def generate(self, count, known, gaps):
        assert len(known) == count
        symbol = self.symbols[min(len(self.inputs), len(self.symbols) - 1)]
        self.inputs.append(known.masked_fill(gaps, ALPHABET.index("X")))
        return known.masked_fill(gaps, symbol)


def make_codec(form="lines", length=32, column=None):
    return TextCodec(Characters(ALPHABET), form, length, column=column)


def make_pipeline(characters="X"):
    return StubPipeline(*map(ALPHABET.index, characters))


def fill_source(codec, source, pipeline=None):
    return TextModality(codec).fill(
        pipeline or make_pipeline(), source, RandomStream(0), TaskOptions()
    )


def fill_file(codec, name, content, pipeline=None, output_name=None):
    """Return the bytes that result from filling a file and writing it."""
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory, name)
        output = Path(directory, output_name or f"filled-{name}")
        source.write_bytes(content)
        filled = fill_source(codec, source, pipeline)
        TextModality(codec).write([filled], len(filled), output)
        return output.read_bytes()


def join_choices(*choices):
    return st.lists(st.sampled_from(choices), max_size=6).map("".join)


def join_lines(lines):
    terminated = st.tuples(lines, st.sampled_from(["\n", "\r\n", "\r"])).map("".join)
    return st.tuples(st.lists(terminated, max_size=5).map("".join), lines).map("".join)


byte_order_marks = st.sampled_from(["", "\ufeff"])
plain_lines = join_choices("a", "b", " ", MARK) | st.text("é\u2028\x0c\t[]z", max_size=50)
fasta_lines = join_choices("A", "c", " ", MARK) | st.sampled_from([">b é ", "; note", "T>c"])


@given(byte_order_marks, join_lines(plain_lines), st.sampled_from(["lines", "text"]))
def test_plain_files_change_only_at_gaps(byte_order_mark, text, form):
    content = byte_order_mark + text
    codec = make_codec(form, length=6)
    assert fill_file(codec, "a.txt", content.encode()) == content.replace(MARK, "X").encode()


@given(byte_order_marks, join_lines(fasta_lines), st.sampled_from(["a.fasta", "a.a3m"]))
def test_fasta_files_change_only_at_gaps(byte_order_mark, text, name):
    content = f"{byte_order_mark}>a\n{text}"
    codec = make_codec("fasta", length=64)
    assert fill_file(codec, name, content.encode()) == content.replace(MARK, "X").encode()


@given(st.lists(plain_lines), st.sampled_from(["lines", "text"]))
def test_lists_keep_their_length_and_order(strings, form):
    expected = [string.replace(MARK, "X") for string in strings]
    assert fill_source(make_codec(form), strings) == expected


@pytest.mark.parametrize(
    ("name", "content", "expected", "context"),
    [
        ("a.fa", ">[MASK]\nAC\n;[MASK]\ng[MASK]t", ">[MASK]\nAC\n;[MASK]\ngXt", "ACGXT"),
        ("a.fa", ">a\r\nAC[MA\r\nSK]g[mask]\r\n", ">a\r\nACX\r\ngX\r\n", "ACXGX"),
        ("a.a3m", ">a\nAgg.[MASK]T\n", ">a\nAgg.XT\n", "AXT"),
        ("a.smi", "C[MASK]c\tno. [MASK]\n", "CXc\tno. [MASK]\n", "CXc"),
        ("a.txt", "a[MASK] \t\r\n", "aX \t\r\n", "aX"),
    ],
)
def test_model_sees_only_the_sequence(name, content, expected, context):
    codec = make_codec()
    pipeline = make_pipeline()
    assert fill_file(codec, name, content.encode(), pipeline) == expected.encode()
    assert codec.decode(torch.cat(pipeline.inputs)) == [context]


def test_returned_records_keep_their_case_and_can_be_edited(tmp_path):
    (tmp_path / "a.fa").write_text(">a\nAC\ngt\n>b\nA[MASK]\n")
    codec = make_codec("fasta")
    filled = fill_source(codec, tmp_path / "a.fa")
    assert filled == ["ACgt", "AX"]
    filled[1] = "TT"
    TextModality(codec).write([filled], 2, tmp_path / "b.fa")
    assert (tmp_path / "b.fa").read_text() == ">a\nACgt\n>b\nTT\n"


def test_gzip_round_trips():
    filled = fill_file(make_codec(), "a.fa.gz", gzip.compress(b">a\r\nAc[MASK]"))
    assert gzip.decompress(filled) == b">a\r\nAcX"


def test_output_in_another_format_has_the_records():
    filled = fill_file(make_codec(), "a.txt", b"a[MASK]\r\n\r\nb", output_name="b.fa")
    assert filled == b">sample_0\naX\n>sample_1\nb\n"


def test_running_text_keeps_the_context_between_unknown_lines():
    codec = make_codec("text")
    pipeline = make_pipeline()
    assert fill_source(codec, "é\nab\nc[MASK]\nz\nb", pipeline) == ["é\nab\ncX\nz\nb"]
    assert codec.decode(pipeline.inputs[0]) == ["\nab\ncX\n"]


def test_generated_line_break_follows_the_file():
    filled = fill_file(make_codec("text"), "a.txt", b"a[MASK]b\r\n", make_pipeline("\n"))
    assert filled == b"a\r\nb\r\n"


@pytest.mark.parametrize(("name", "reserved"), [("a.txt", "\n"), ("a.fa", ">"), ("a.smi", " ")])
def test_gap_that_would_split_its_record_is_drawn_again(name, reserved):
    content = b">a\nA[MASK]C\n"
    assert fill_file(make_codec(), name, content, make_pipeline(reserved + "G")) == b">a\nAGC\n"
    with pytest.raises(InputError, match="fills gap 1 with"):
        fill_file(make_codec(), name, content, make_pipeline(reserved))


@pytest.mark.parametrize(
    ("form", "strings", "message"),
    [
        ("lines", ["a", "aaaa[MASK]"], "Sequence 2 has 5 characters"),
        ("lines", ["z[MASK]"], "no symbol for 'z'"),
        ("text", ["a\n[MASK]z"], "no symbol for 'z'"),
    ],
)
def test_invalid_line_with_a_gap_is_refused(form, strings, message):
    with pytest.raises(InputError, match=message):
        fill_source(make_codec(form, length=4), strings)


def test_distant_gaps_share_one_call():
    pipeline = make_pipeline()
    text = ("abc" * 10 + MARK) * 500
    assert fill_source(make_codec("text", 8), text, pipeline) == [text.replace(MARK, "X")]
    assert [tuple(known.shape) for known in pipeline.inputs] == [(500, 8)]


def test_finished_rows_leave_the_batch():
    pipeline = make_pipeline()
    strings = [MARK * 400] + ["a" + MARK] * 100 + ["ab"] * 100
    filled = fill_source(make_codec("text", 8), strings, pipeline)
    assert filled == [string.replace(MARK, "X") for string in strings]
    assert [len(known) for known in pipeline.inputs] == [101] + [1] * 98


@pytest.mark.parametrize(
    ("form", "count", "length"), [("text", 1, 10**12), ("lines", 1, 10**12), ("text", 10**4, 10**7)]
)
def test_excessive_length_is_refused(form, count, length):
    options = TaskOptions(length=length)
    with pytest.raises(InputError, match="past the limit"):
        TextModality(make_codec(form)).sample(make_pipeline(), count, RandomStream(0), options)


@pytest.mark.parametrize("dtype", [object, "str", "string", pd.ArrowDtype(pa.string())], ids=str)
def test_dataframe_changes_only_at_gaps(dtype):
    def make_frame(last_cell):
        frame = pd.DataFrame({7: pd.array([1, None, 3, 4], dtype="Int8"), "note": MARK})
        frame["Name"] = pd.Series(["é", None, "", last_cell], dtype=dtype)
        return frame.set_axis(pd.Index([5, 5, 2, 0], name="key"))

    frame = make_frame(" a[MASK] ")
    filled = fill_source(make_codec(column="name"), frame)
    pd.testing.assert_frame_equal(filled, make_frame(" aX "))
    pd.testing.assert_frame_equal(frame, make_frame(" a[MASK] "))


def test_categorical_column_gains_the_filled_values():
    frame = pd.DataFrame({"name": pd.Categorical(["b", "a[MASK]", None], ordered=True)})
    expected = pd.Categorical(["b", "aX", None], ["a[MASK]", "b", "aX"], ordered=True)
    filled = fill_source(make_codec(column="name"), frame)
    pd.testing.assert_frame_equal(filled, pd.DataFrame({"name": expected}))


@pytest.mark.parametrize("dtype", ["str", "category"])
def test_parquet_keeps_its_schema_and_index(tmp_path, dtype):
    def make_table(last_cell):
        frame = pd.DataFrame({"name": [None, "", last_cell]}, index=[9, 4, 6], dtype=dtype)
        return pa.Table.from_pandas(frame).append_column("n", pa.array([2**62 + 1, None, 3]))

    pq.write_table(make_table("a[MASK]"), tmp_path / "a.parquet")
    codec = make_codec(column="name")
    filled = fill_source(codec, tmp_path / "a.parquet")
    assert filled.index.tolist() == [9, 4, 6]
    TextModality(codec).write([filled], 3, tmp_path / "b.parquet")
    assert pq.read_schema(tmp_path / "b.parquet") == pq.read_schema(tmp_path / "a.parquet")
    assert pq.read_table(tmp_path / "b.parquet").to_pylist() == make_table("aX").to_pylist()
    assert pd.read_parquet(tmp_path / "b.parquet").index.tolist() == [9, 4, 6]


@pytest.mark.parametrize(
    "content",
    [
        '\ufeffid,name,note\r\n007,"a\r\n[MASK]","x\r\ny"\r\n\r\n2,,=A1\r\n3, b[MASK] ,"q"',
        'Our pets\n\nid;name\n1,50;"a[MASK]"\n;\n2;é\n',
        "id, name\n1,   a[MASK]\n2,   b\n",
        "id,name\n1,'=[MASK]\n2,=[MASK]\n",
        "id,name\r\n1,no gap\r\n",
    ],
    ids=["quoted", "title", "padded", "formula", "complete"],
)
def test_csv_changes_only_at_gaps(content):
    filled = fill_file(make_codec(column="name"), "a.csv", content.encode())
    assert filled == content.replace(MARK, "X").encode()


@pytest.mark.parametrize(("character", "expected"), [("=", "'=a"), ("\n", "\na")])
def test_filled_cell_stays_one_cell_of_text(character, expected):
    codec = make_codec(column="name")
    filled = fill_file(codec, "a.csv", b"id,name\n1,[MASK]a\n", make_pipeline(character))
    rows = list(csv.reader(filled.decode().splitlines(keepends=True)))
    assert rows == [["id", "name"], ["1", expected]]


def test_edited_table_is_written_with_its_edits(tmp_path):
    (tmp_path / "a.csv").write_text("id,name\n1,a[MASK]\n2,\n")
    codec = make_codec(column="name")
    filled = fill_source(codec, tmp_path / "a.csv")
    filled.loc[1, "name"] = "b"
    TextModality(codec).write([filled], 2, tmp_path / "b.csv")
    assert (tmp_path / "b.csv").read_text() == "id,name\n1,aX\n2,b\n"


@pytest.fixture(scope="module")
def wordpiece_codec(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bert")
    save_masked_lm(directory)
    return TextCodec(Tokens.from_pretrained(str(directory)), "text", 16)


@pytest.mark.parametrize(
    ("template", "draws", "expected"),
    [
        ("the Cat[MASK] sat", ["##s"], "the Cats sat"),
        ("the Cat [MASK] sat", ["##s"], "the Cats sat"),
        ("the Cat [MASK]", ["##s", "sat"], "the Cat sat"),
        ("the Cat [MASK]", ["."], "the Cat ."),
        ("the [MASK][MASK]", ["cat"], "the cat cat"),
        ("[MASK] cat", ["##s"], "s cat"),
    ],
)
def test_wordpiece_continues_a_word(wordpiece_codec, template, draws, expected):
    pipeline = StubPipeline(*map(TOKENS.index, draws))
    assert fill_source(wordpiece_codec, template, pipeline) == [expected]


def test_wordpiece_continues_a_prefix(wordpiece_codec):
    pipeline = StubPipeline(TOKENS.index("##s"))
    options = TaskOptions(prefix="cat ", length=2)
    assert TextModality(wordpiece_codec).sample(pipeline, 1, RandomStream(0), options) == ["cats"]
