import math
import re
from collections import Counter

import numpy as np
import pytest
import torch
from toys import SMALL_TRANSFORMER

import backdrift
from backdrift import InputError

WORDS = ["abab"] * 150 + ["cdcdcd"] * 50
LABELS = ["short"] * 150 + ["long"] * 50
ENTROPY = -(0.75 * math.log2(0.75) + 0.25 * math.log2(0.25)) / 4.5
FAST_SETTINGS = {"network_size": SMALL_TRANSFORMER, "batch_size": 32}


@pytest.fixture(scope="module")
def word_model():
    return backdrift.train(WORDS, labels=LABELS, steps=250, **FAST_SETTINGS)


@pytest.fixture(scope="module")
def text_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("text")
    (root / "a.txt").write_text("abcd " * 400)
    backdrift.train(root / "a.txt", root / "run", window=12, steps=250, **FAST_SETTINGS)
    return root / "run"


def test_samples_match_word_frequencies_and_labels(word_model):
    counts = Counter(word_model.sample(400, seed=0))
    assert counts["abab"] == pytest.approx(300, abs=30)
    assert counts["cdcdcd"] == pytest.approx(100, abs=30)
    assert set(word_model.sample(8, label="long", guidance=2, seed=0)) == {"cdcdcd"}


def test_bound_includes_length_cost_and_excludes_padding(word_model):
    assert ENTROPY <= word_model.score(WORDS, exact=True).bits_per_dim < ENTROPY + 0.05


def test_fill_keeps_the_template_and_leaves_no_mask(word_model):
    filled = word_model.fill(["a[MASK]a[MASK]", "cd[MASK]dcd", "abab"], seed=0)
    assert filled == ["abab", "cdcdcd", "abab"]


def test_fill_takes_one_label_for_each_string(word_model):
    strings = ["", "[MASK]" * 6, "no gap", "[MASK]" * 4]
    filled = word_model.fill(strings, label=["short", "long", "long", "short"], seed=0)
    assert filled == ["", "cdcdcd", "no gap", "abab"]


def test_fill_command_keeps_the_other_columns(cli, tmp_path):
    (tmp_path / "data.csv").write_text("id,word\n" + "1,ab\n" * 4)
    backdrift.train(
        tmp_path / "data.csv", tmp_path / "run", column="word", steps=1, **FAST_SETTINGS
    )
    (tmp_path / "gaps.csv").write_bytes(b"id;word\r\n01;a[MASK]\r\n02;\r\n03;zebra")
    assert cli("fill", tmp_path / "run", tmp_path / "gaps.csv", "--out", tmp_path / "a.csv")[0] == 0
    expected = rb"id;word\r\n01;a[ab]\r\n02;\r\n03;zebra"
    assert re.fullmatch(expected, (tmp_path / "a.csv").read_bytes())


def test_prefix_continues_past_the_window(text_run):
    (text,) = backdrift.load(text_run).sample(1, prefix="cd a", length=53, seed=0)
    assert text == "cd " + "abcd " * 10


def test_cli_samples_fills_and_scores_text(cli, text_run, tmp_path):
    (tmp_path / "gaps.txt").write_text("abcd abcd abcd ab[MASK]d abcd")
    assert cli("fill", text_run, tmp_path / "gaps.txt", "--out", tmp_path / "a.txt")[0] == 0
    assert (tmp_path / "a.txt").read_text() == "abcd abcd abcd abcd abcd"
    options = "--top-p", 0.9, "--temperature", 0.8, "--sampler", "confidence"
    assert cli("sample", text_run, *options, "--out", tmp_path / "b.txt")[0] == 0
    assert set((tmp_path / "b.txt").read_text()) == set("abcd \n")
    (tmp_path / "short.txt").write_text("abc")
    assert "bits/dim" in cli("score", text_run, tmp_path / "short.txt")[1]
    (tmp_path / "unknown.txt").write_text("abz")
    assert "no symbol for 'z'" in cli("score", text_run, tmp_path / "unknown.txt")[2]


@pytest.mark.parametrize("process", ["uniform", "ordinal", "embedding", "autoregressive"])
def test_every_process_learns_the_words(process):
    model = backdrift.train(WORDS, process=process, steps=150, **FAST_SETTINGS)
    samples = model.sample(40, seed=0, steps=model.process.get_preview_step_count())
    assert np.isin(samples, WORDS).mean() > 0.9
    score = model.score(WORDS)
    assert ENTROPY - 3 * score.stderr < score.bits_per_dim < 1


def test_classifier_guidance_selects_the_label(tmp_path):
    data = ["aaaa", "bbbb"] * 50
    labels = ["a", "b"] * 50
    model = backdrift.train(data, steps=100, **FAST_SETTINGS)
    backdrift.train_classifier(model, data, tmp_path, labels=labels, steps=100, **FAST_SETTINGS)
    samples = model.sample(40, label="b", classifier=tmp_path, guidance=5, seed=0)
    assert samples.count("bbbb") > 32


def test_text_refuses_the_gaussian_process():
    with pytest.raises(InputError, match="categorical process"):
        backdrift.train(WORDS, process="gaussian")


@pytest.mark.parametrize("process", ["absorbing", "autoregressive"])
@pytest.mark.parametrize("length", [5, 8])
def test_sliding_scores_cover_each_symbol_once_and_are_probabilities(process, length):
    model = backdrift.train(
        ["aab" * 40], kind="text", window=4, process=process, steps=1, **FAST_SETTINGS
    )
    torch.nn.init.zeros_(model.network.head.weight)
    model.network.head.bias.data = torch.tensor([0.75, 0.25]).log()
    text = "abbabaab"[:length]
    bits = -text.count("a") * math.log2(0.75) - text.count("b") * math.log2(0.25)
    score = model.score([text], exact=True)
    assert len(score.per_example) == math.ceil(length / 2) - 1
    assert score.bits_per_dim == pytest.approx(bits / length, abs=1e-5 + 4 * score.stderr)


def test_overlapping_windows_score_lower_than_disjoint_windows(text_run):
    model = backdrift.load(text_run)
    text = "abcd " * 48
    disjoint = model.score([text[start : start + 11] for start in range(0, 231, 11)])
    assert model.score([text]).bits_per_dim < 0.5 * disjoint.bits_per_dim
