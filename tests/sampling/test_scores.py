import csv
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import SMALL_TRANSFORMER

import backdrift
from backdrift import InputError
from backdrift.conditioning import Condition
from backdrift.data.dataset import Dataset
from backdrift.runtime.distributed import DistributedContext
from backdrift.sampler_config import SamplerConfig
from backdrift.sampling.pipeline import SamplingPipeline
from backdrift.sampling.score_files import ScoreFile
from backdrift.sampling.scores import score_dataset

WILD_TYPE = "MKTAYIAKQRQISFVKSHFS"
SEQUENCES = [WILD_TYPE, "MKT", WILD_TYPE[::-1], "AYIAKQR"]


@cache
def train_model(process):
    return backdrift.train(
        SEQUENCES * 3, process=process, steps=30, batch_size=16, network_size=SMALL_TRANSFORMER
    )


@cache
def score_alone(process, sequence):
    return train_model(process).score([sequence]).per_example[0]


@pytest.mark.parametrize("process", ["absorbing", "uniform"])
@settings(max_examples=4)
@given(sequences=st.lists(st.sampled_from(SEQUENCES), min_size=2), batch_size=st.integers(2, 5))
def test_sequence_score_is_independent_of_order_and_batch(process, sequences, batch_size):
    scores = train_model(process).score(sequences, batch_size=batch_size).per_example
    expected = [score_alone(process, sequence) for sequence in sequences]
    np.testing.assert_allclose(scores, expected, rtol=1e-4)
    assert len(set(scores)) == len(set(sequences))


def test_shared_noise_cancels_between_mutants():
    mutants = [WILD_TYPE[:9] + letter + WILD_TYPE[10:] for letter in sorted(set(WILD_TYPE))]
    model = train_model("absorbing")

    def measure_noise(data):
        first, second = (model.score(data, seed=seed).per_example for seed in (0, 1))
        return np.std(first - second)

    unshared = Dataset(model.modality.read(mutants).values)
    assert measure_noise(mutants) < measure_noise(unshared) / 2


def test_total_keeps_independent_noise_and_an_honest_stderr():
    model = train_model("absorbing")
    scores = [model.score([WILD_TYPE] * 16, seed=seed) for seed in range(8)]
    spread = np.std([score.bits_per_dim for score in scores], ddof=1)
    assert spread < 2 * scores[0].stderr < scores[0].per_example_stderr[0]
    unshared = model.score(Dataset(model.modality.read([WILD_TYPE] * 16).values))
    assert unshared.bits_per_dim == pytest.approx(scores[0].bits_per_dim)
    assert scores[0].network_calls == 2 * unshared.network_calls


@pytest.mark.parametrize("kind", ["symbols", "numbers", "table"])
def test_equal_rows_of_arrays_and_tables_get_equal_scores(kind):
    rows = np.random.default_rng(0).integers(0, 4, (40, 6))
    indices = [0, 1, 0, 2, 0]
    if kind == "table":
        data = pd.DataFrame({"size": np.sqrt(np.arange(40)), "color": list("rgbb" * 10)})
        score = backdrift.train(data, steps=2).score(data.iloc[indices])
    else:
        process = "absorbing" if kind == "symbols" else "gaussian"
        score = backdrift.train(rows, process=process, steps=2).score(rows[indices])
    assert score.per_example[0] == score.per_example[2] == score.per_example[4]
    assert len(set(score.per_example)) == 3
    assert score.per_example.mean() == pytest.approx(score.bits_per_dim)


def test_each_sequence_keeps_its_own_condition():
    model = backdrift.train(
        ["AAA", "BB"] * 8, labels=["a", "b"] * 8, steps=20, network_size=SMALL_TRANSFORMER
    )

    def score(sequences, labels):
        parts = model.codec, model.process, model.network, DistributedContext()
        condition = Condition.from_tensors(label=torch.tensor(labels))
        pipeline = SamplingPipeline(*parts, 0, SamplerConfig(), condition=condition)
        return score_dataset(pipeline, model.modality.read(sequences), exact=True).per_example

    sequences = ["AAA", "BB", "AAA", "AAA"]
    labels = [0, 1, 1, 0]
    expected = [score([text], [label])[0] for text, label in zip(sequences, labels, strict=True)]
    np.testing.assert_allclose(score(sequences, labels), expected, rtol=1e-4)
    assert expected[0] < expected[2]


def test_equal_examples_with_other_conditions_are_not_averaged():
    x = np.linspace(-1, 1, 40, dtype=np.float32)[:, None]
    model = backdrift.train(x, condition=x, steps=2)
    scores = model.score(x[[0, 0, 0]], condition=x[[5, 30, 5]]).per_example
    assert scores[0] == scores[2] != scores[1]


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        (">a x\nAB\n>b\nABAB\n", ["a x", "b"]),
        (">a\nAB\n", ["a"]),
        (">a\nABABABABA\n>b\nAB\n>c\nAABBA\n", ["a:1-4", "a:5-8", "a:9-9", "b", "c:1-4", "c:5-5"]),
        (">a\nABABABA\n", ["a:1-4", "a:5-6", "a:7-7"]),
    ],
)
def test_running_text_model_names_every_window_of_a_fasta_file(tmp_path, records, expected):
    model = backdrift.train(
        ["AAB" * 40], kind="text", window=4, steps=1, network_size=SMALL_TRANSFORMER
    )
    (tmp_path / "a.fa").write_text(records)
    score = model.score(tmp_path / "a.fa")
    assert score.names == expected
    assert len(score.per_example) == len(expected)


def test_score_file_has_one_inert_row_for_each_example(tmp_path):
    data = tmp_path / "a.fa"
    data.write_text('>=HYPERLINK("x"), y\nMKT\n>\nAYI\n')
    score = train_model("absorbing").score(data)
    ScoreFile.from_path(tmp_path / "scores.csv", False, [data]).write(score.to_columns())
    header, *rows = csv.reader((tmp_path / "scores.csv").read_text().splitlines())
    names, bits, errors = zip(*rows, strict=True)
    assert header == ["name", "bits_per_dim", "stderr"]
    assert names == ('\'=HYPERLINK("x"), y', "2")
    np.testing.assert_allclose(np.float64(bits), score.per_example, rtol=1e-6)
    np.testing.assert_allclose(np.float64(errors), score.per_example_stderr, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "overwrite", "cause"),
    [
        ("old.csv", False, "exists"),
        ("input.csv", True, "would change the input"),
        ("link.csv", True, "would change the input"),
        ("images/metadata.csv", True, "would change the input"),
        ("scores.png", False, r"\.csv or \.tsv"),
    ],
)
def test_score_file_replaces_no_input(tmp_path, name, overwrite, cause):
    (tmp_path / "images").mkdir()
    for existing in ("old.csv", "input.csv", "images/metadata.csv"):
        (tmp_path / existing).write_text("a\n")
    (tmp_path / "link.csv").hardlink_to(tmp_path / "input.csv")
    inputs = [tmp_path / "input.csv", str(tmp_path / "images"), "MKT" * 500, ["H1C"]]
    with pytest.raises(InputError, match=cause):
        ScoreFile.from_path(tmp_path / name, overwrite, inputs)
    ScoreFile.from_path(tmp_path / "old.csv", True, inputs).write({"b": ["1"]})
    assert (tmp_path / "old.csv").read_text() == "b\n1\n"
