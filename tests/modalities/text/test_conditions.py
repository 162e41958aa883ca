"""Lengths that follow a prefix or a condition, and prompts."""

from collections import Counter
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from toys import SMALL_TRANSFORMER

import backdrift
from backdrift.modalities.text import prefixes

FAST_SETTINGS = {"network_size": SMALL_TRANSFORMER, "batch_size": 32}
WORDS = ["".join(letters) for size in (2, 3, 4) for letters in product("abc", repeat=size)]
PAIRS = pd.DataFrame({"prompt": WORDS, "response": [word[::-1] for word in WORDS]})
PAIR_COLUMNS = {"column": "response", "condition_columns": ["prompt"]}
ECHOES = [f"{'a' * size}={'A' * size}" for size in (1, 2, 3, 4)]


@pytest.fixture(scope="module")
def pair_model():
    return backdrift.train(PAIRS, steps=150, **PAIR_COLUMNS, **FAST_SETTINGS)


@pytest.fixture(scope="module")
def count_model():
    """The response is as many letters as the number says."""
    counts = np.arange(120) % 3 + 1
    table = pd.DataFrame({"text": ["abc"[:count] for count in counts], "size": counts + 0.5})
    return backdrift.train(
        table, column="text", condition_columns=["size"], steps=80, **FAST_SETTINGS
    )


@pytest.mark.parametrize("process", ["absorbing", "autoregressive", "uniform"])
def test_length_follows_the_prefix(process, monkeypatch):
    model = backdrift.train(ECHOES * 30, process=process, steps=100, **FAST_SETTINGS)
    options = {"seed": 0, "steps": 9}
    for size in (1, 3):
        samples = model.sample(30, prefix="a" * size + "=", **options)
        assert np.mean([len(sample) == 2 * size + 1 for sample in samples]) > 0.85
    # Every line starts with "a", so this prefix must leave the lengths as they are.
    assert min(Counter(map(len, model.sample(200, prefix="a", **options))).values()) > 25
    # Of the lengths 3, 5, 7 and 9, only the first and the last are then scored.
    monkeypatch.setattr(prefixes, "MAX_SCORED_LENGTHS", 2)
    assert Counter(map(len, model.sample(30, prefix="a=", **options))).most_common(1)[0][0] == 3


@pytest.mark.parametrize("guidance", [None, 2])
def test_responses_match_their_prompts(pair_model, guidance):
    samples = pair_model.sample(len(WORDS), prompt=WORDS, guidance=guidance, seed=0)
    assert (PAIRS["response"] == samples).mean() > 0.9


def test_autoregression_follows_prompts():
    settings = PAIR_COLUMNS | FAST_SETTINGS
    model = backdrift.train(PAIRS, process="autoregressive", steps=150, **settings)
    assert (PAIRS["response"] == model.sample(len(WORDS), prompt=WORDS, seed=0)).mean() > 0.8


def test_fill_takes_one_prompt_for_each_string(pair_model):
    strings = ["[MASK]" * 3, "no gap", "c[MASK][MASK]a"]
    filled = pair_model.fill(strings, prompt=["abc", "aa", "abbc"], seed=0)
    assert filled == ["cba", "no gap", "cbba"]


def test_evaluation_reports_exact_matches(pair_model):
    assert pair_model.evaluate(PAIRS, seed=0).figures["exact_match"].value > 0.7


def test_length_follows_a_number_and_guidance(count_model):
    samples = count_model.sample(60, where={"size": 2.5}, seed=0)
    assert Counter(samples)["ab"] > 54
    for options in ({}, {"where": {"size": 2.5}, "guidance": 0}):
        assert set(map(len, count_model.sample(60, seed=0, **options))) == {1, 2, 3}


def test_prefix_and_conditions_combine_for_each_sample(count_model):
    condition = pd.DataFrame({"size": [3.5, 1.5, 3.5, 2.5]})
    assert count_model.sample(4, prefix="a", condition=condition, seed=0) == [
        "abc",
        "a",
        "abc",
        "ab",
    ]


def test_conditional_bounds_of_all_sequences_sum_to_at_most_one(count_model):
    length = count_model.codec.length
    texts = [
        "".join(word)
        for size in range(1, min(length, 3) + 1)
        for word in product("abc", repeat=size)
    ]
    score = count_model.score(pd.DataFrame({"text": texts, "size": 2.5}), exact=True, seed=0)
    probabilities = 2 ** -(score.per_example * list(map(len, texts)))
    # With the counted lengths, no sequence could get more than a third.
    assert probabilities[texts.index("ab")] > 0.8
    assert probabilities.sum() < 1.02


def test_custom_network_falls_back_on_counted_lengths():
    class Constant(nn.Module):
        def __init__(self):
            super().__init__()
            self.logits = nn.Parameter(torch.zeros(3))

        def forward(self, x, time, condition):
            return self.logits.expand(*x.shape, 3)

    model = backdrift.train(PAIRS, network=Constant(), steps=1, **PAIR_COLUMNS)
    assert set(map(len, model.sample(200, prompt="ab", seed=0))) == {2, 3, 4}
