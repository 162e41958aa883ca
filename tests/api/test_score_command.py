import json

import numpy as np
import pandas as pd
import pytest
from checkpoints import save_esm

import backdrift

MUTANTS = "Note;Mutant;Fitness\n=1+1;H1C;-0,5\nb;H1E:P2A;007\n"


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_esm(tmp_path / "esm")
    (tmp_path / "wild.fa").write_text(">wild\nHPETL\n")
    (tmp_path / "mutants.csv").write_text(MUTANTS)
    return tmp_path


def test_mutant_scores_are_added_to_the_input_columns(cli, working_directory):
    command = "score", "esm", "mutants.csv", "--wild-type", "wild.fa"
    assert cli(*command, "--out", "scores.csv")[:2] == (0, "scores.csv\n")
    table = pd.read_csv("scores.csv", dtype=str)
    expected = backdrift.load("esm").score_mutants("HPETL", ["H1C", "H1E:P2A"])
    np.testing.assert_allclose(table.pop("log_odds").astype(float), expected, rtol=1e-6)
    assert table.to_numpy().tolist() == [["'=1+1", "H1C", "-0,5"], ["b", "H1E:P2A", "007"]]
    assert json.loads(cli(*command, "--json")[1]) == expected.tolist()
    assert "--overwrite" in cli(*command, "--out", "scores.csv")[2]
    assert cli(*command, "--out", "mutants.csv", "--overwrite")[0] == 2
    assert (working_directory / "mutants.csv").read_text() == MUTANTS


def test_example_scores_are_written_by_name(cli, working_directory):
    assert cli("score", "esm", "wild.fa", "--out", "scores.csv")[0] == 0
    (row,) = pd.read_csv("scores.csv").itertuples()
    assert row.name == "wild"
    assert row.bits_per_dim == pytest.approx(backdrift.load("esm").score(["HPETL"]).bits_per_dim)
