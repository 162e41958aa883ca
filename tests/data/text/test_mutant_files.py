import gzip

import pandas as pd
import pytest

from backdrift import InputError
from backdrift.data.text.mutant_files import parse_mutant, read_mutants, read_wild_type

MUTANTS = ["H1C", "H1E:P2A"]


@pytest.mark.parametrize("name", ["H1E:P2A", "h1e,p2a", "H1E; P2A", "H1E/P2A", "H1E+P2A"])
def test_substitutions_take_any_usual_separator(name):
    assert parse_mutant(name) == [("H", 1, "E"), ("P", 2, "A")]


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("a.txt", "H1C\r\n\r\n H1E:P2A ", "utf-8-sig"),
        ("a.txt", "mutant\nH1C\nH1E:P2A\n", "utf-8"),
        ("a.txt", "fitness\tname\n1\tH1C\n2\tH1E:P2A\n", "utf-16"),
        ("a.csv", '"H1C",\n"H1E:P2A",\n,\n', "utf-8"),
        ("a.csv", "Scan of 2015\n\nMutant;Fitness\nH1C;0,5\n;\nH1E:P2A;-1,5\n", "cp1252"),
        ("a.tsv", "well\tMutation\nA1B\tH1C\nA2B\tH1E:P2A\n", "utf-8"),
        ("a.csv.gz", "mutant,fitness\nH1C,1\nH1E:P2A,2\n", "utf-8"),
    ],
)
def test_mutant_files_are_read_as_people_save_them(tmp_path, name, text, encoding):
    content = text.encode(encoding)
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    assert read_mutants(tmp_path / name).names == MUTANTS


def test_mutants_in_memory_are_read():
    frame = pd.DataFrame({"log_odds": [1, 2], "mutant": MUTANTS})
    assert read_mutants(frame).names == read_mutants(frame["mutant"]).names == MUTANTS
    assert read_mutants("H1C").names == ["H1C"]
    assert list(read_mutants(frame).add_scores([])) == ["log_odds", "mutant", "log_odds_2"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("H1C,0.5\nH1E,0.7\nP2A,0.1\n", "Add a header"),
        ("H1C,good\nH1E,bad\n", "Add a header"),
        ("sequence,fitness\nMKT,1\n", "no column of mutants"),
    ],
)
def test_table_without_a_named_column_of_mutants_is_refused(tmp_path, text, cause):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_mutants(tmp_path / "a.csv")


@pytest.mark.parametrize("text", ["MKTAY", "MKT\r\nAY\r\n", ">a/1-5 b.c\nMKT\nAY*\n"])
def test_wild_type_is_a_string_or_a_file(tmp_path, text):
    (tmp_path / "a.fa").write_text(text)
    assert read_wild_type(text).text == read_wild_type(str(tmp_path / "a.fa")).text == "MKTAY"


@pytest.mark.parametrize(
    ("source", "cause"),
    [("absent.fa", "does not exist"), (">a\nMK\n>b\nMT\n", "2 records"), (">a\n", "no sequence")],
)
def test_doubtful_wild_type_is_refused(source, cause):
    with pytest.raises(InputError, match=cause):
        read_wild_type(source)
