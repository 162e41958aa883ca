import csv
import gzip

import pytest
import transformers
from checkpoints import TOKENS, save_masked_lm

from backdrift import InputError
from backdrift.data.text.text_files import read_texts
from backdrift.data.text.text_output import list_suffixes, write_texts
from backdrift.data.text.vocabulary import Tokens


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_line_ends_and_byte_order_marks_are_normalized(tmp_path, end, encoding):
    (tmp_path / "a.txt").write_bytes(end.join(["zoë ", "", "ann", ""]).encode(encoding))
    assert read_texts(tmp_path / "a.txt", "lines", None).read_all() == ["zoë", "ann"]
    fasta = end.join([">one", "MK", "l-", "", ">two", "AA"]).encode(encoding)
    (tmp_path / "a.FA.gz").write_bytes(gzip.compress(fasta))
    assert read_texts(tmp_path / "a.FA.gz", None, None).read_all() == ["MKL-", "AA"]


@pytest.mark.parametrize("separator", ",;\t")
def test_column_is_found_under_a_title_with_any_separator(tmp_path, separator):
    rows = ["Our pets", "", "id,Name", "1,NA", ",", "2,007"]
    (tmp_path / "a.csv").write_text("\n".join(rows).replace(",", separator))
    assert read_texts(tmp_path / "a.csv", None, "name").read_all() == ["NA", "007"]


def test_formulas_are_escaped_and_round_trip(tmp_path):
    write_texts([["=1+1"], ["a,b"]], tmp_path / "a.csv", False, "name")
    with (tmp_path / "a.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [["name"], ["'=1+1"], ["a,b"]]
    assert read_texts(tmp_path / "a.csv", None, "name").read_all() == ["=1+1", "a,b"]


def test_dict_of_columns_is_a_table():
    assert read_texts({"id": [1, 2], "name": ["a", "b"]}, None, "name").read_all() == ["a", "b"]


def read_strings(path, content, kind=None):
    path.write_bytes(content.encode())
    return read_texts(path, kind, None).read_all()


@pytest.mark.parametrize("separator", ["", "\ufeff", "\n\ufeff", "\n"])
def test_concatenated_fasta_files_keep_their_records(tmp_path, separator):
    content = f"# from -> to\n>a x>y\nAC\n; c>d\nGT{separator}>b desc\nTT"
    assert read_strings(tmp_path / "a.fa", content) == ["ACGT", "TT"]
    assert list(read_texts(tmp_path / "a.fa", None, None).iterate_names()) == ["a x>y", "b desc"]


@pytest.mark.parametrize("name", ["a.a3m", "a.A2M"])
def test_alignments_drop_insertions_and_annotations(tmp_path, name):
    content = "#4\t1\n>ss_pred PSIPRED\nCCHH\n>query\nMK..LV\n>hit\nM-ag\nLVq\n"
    assert read_strings(tmp_path / name, content) == ["MKLV", "M-LV"]


@pytest.mark.parametrize("kind", [None, "lines"])
def test_smiles_files_drop_names_comments_and_the_header(tmp_path, kind):
    content = "SMILES Name\n# note\nCCO ethyl alcohol\nc1ccccc1\tbenzene\n\n C#N\n"
    assert read_strings(tmp_path / "a.smi", content, kind) == ["CCO", "c1ccccc1", "C#N"]
    assert read_strings(tmp_path / "a.smi", content, "text") == [content]


def test_concatenated_line_files_drop_their_byte_order_marks(tmp_path):
    assert read_strings(tmp_path / "a.txt", "\ufeffa\n\ufeffb\n", "lines") == ["a", "b"]


def test_nul_byte_is_named(tmp_path):
    with pytest.raises(InputError, match="NUL byte"):
        read_strings(tmp_path / "a.txt", "a\0b")


def test_fasta_record_without_a_sequence_is_named(tmp_path):
    with pytest.raises(InputError, match=r"'b' .* has no sequence"):
        read_strings(tmp_path / "a.fa", ">a\nAC\n>b\n")


COMPRESSED = gzip.compress(b">a\nACGT\n" * 100)


@pytest.mark.parametrize("name", ["a.txt.gz", "a.fa.gz"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (COMPRESSED[:-12], "truncated"),
        (COMPRESSED[:10] + b"\xff" * 20, "corrupt .*invalid block type"),
        (COMPRESSED[:-8] + bytes(8), "corrupt .*CRC"),
        (b">a\nACGT\n", "corrupt .*Not a gzipped file"),
    ],
    ids=["truncated", "deflate", "checksum", "uncompressed"],
)
def test_damaged_gzip_names_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_texts(tmp_path / name, None, None).read_all()


@pytest.mark.parametrize(
    ("name", "sample"), [("a.txt", "a\nb"), ("a.fa", "a\nb"), ("a.fa", "a>b"), ("a.smi", "a b")]
)
def test_sample_that_would_split_its_record_is_refused(tmp_path, name, sample):
    with pytest.raises(InputError, match=r"Sequence 2 holds .* \.csv"):
        write_texts([["ab", sample]], tmp_path / name, False, None)


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.parquet", "a.csv.gz"])
def test_tables_keep_samples_with_line_breaks(tmp_path, name):
    write_texts([["a\nb", 'c,"d"'], ["e"]], tmp_path / name, False, None)
    assert read_texts(tmp_path / name, None, None).read_all() == ["a\nb", 'c,"d"', "e"]


@pytest.mark.parametrize(
    ("form", "sample", "expected"),
    [("lines", "a", ".txt"), ("lines", "a\nb", ".csv"), ("fasta", "A", ".fasta")],
)
def test_preview_format_holds_any_sample(form, sample, expected):
    assert list_suffixes(form, frozenset(sample))[0] == expected


def test_tokenizer_name_takes_a_revision(tmp_path, monkeypatch):
    save_masked_lm(tmp_path)
    tokenizers = {("owner/model", "v2"): transformers.AutoTokenizer.from_pretrained(tmp_path)}
    monkeypatch.setattr(
        transformers.AutoTokenizer,
        "from_pretrained",
        lambda name, revision, **options: tokenizers[name, revision],
    )
    assert len(Tokens.from_pretrained("owner/model@v2")) == len(TOKENS)
