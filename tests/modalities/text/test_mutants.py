import numpy as np
import pytest
import transformers
from checkpoints import ESM_TOKENS, save_esm, save_masked_lm
from hypothesis import given
from hypothesis import strategies as st
from toys import SMALL_TRANSFORMER

import backdrift
from backdrift import InputError
from backdrift.modalities.text.mutants import score_mutants
from backdrift.runtime.distributed import DistributedContext
from backdrift.sampler_config import SamplerConfig
from backdrift.sampling.pipeline import SamplingPipeline

WILD_TYPE = "HPETLVKVKD"
MAX_LENGTH = 12


def score(model, wild_type, mutants, batch_size=None):
    parts = model.codec, model.process, model.network, DistributedContext()
    pipeline = SamplingPipeline(*parts, 0, SamplerConfig(), batch_size)
    return score_mutants(pipeline, wild_type, mutants)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("esm")
    save_esm(directory, MAX_LENGTH)
    return directory


@pytest.fixture(scope="module")
def esm(directory):
    return backdrift.load(directory, device="cpu")


@pytest.fixture(scope="module")
def reference_logits(directory):
    """The logits of each masked position, from a plain transformers loop."""
    model = transformers.AutoModelForMaskedLM.from_pretrained(directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    rows = []
    for index in range(len(WILD_TYPE)):
        inputs = tokenizer(
            f"{WILD_TYPE[:index]}<mask>{WILD_TYPE[index + 1 :]}", return_tensors="pt"
        )
        logits = model(**inputs).logits[0, index + 1].tolist()
        rows.append(dict(zip(ESM_TOKENS, logits, strict=True)))
    return rows


@pytest.fixture(scope="module")
def aligned_model():
    """In its data, the column after the gap is K six times as often as R."""
    rows = ["M-KT"] * 60 + ["M-RT"] * 10 + ["M--T"] * 10
    return backdrift.train(rows, steps=150, batch_size=64, network_size=SMALL_TRANSFORMER)


@given(
    mutants=st.lists(st.dictionaries(st.integers(0, 9), st.sampled_from("ACDKVY"), min_size=1)),
    batch_size=st.integers(1, 4),
)
def test_log_odds_match_a_transformers_loop(esm, reference_logits, mutants, batch_size):
    names = [
        ":".join(f"{WILD_TYPE[index]}{index + 1}{letter}" for index, letter in mutant.items())
        for mutant in mutants
    ]
    expected = [
        sum(
            reference_logits[index][letter] - reference_logits[index][WILD_TYPE[index]]
            for index, letter in mutant.items()
        )
        for mutant in mutants
    ]
    np.testing.assert_allclose(score(esm, WILD_TYPE, names, batch_size), expected, atol=1e-4)


def test_each_distinct_position_takes_one_pass(esm):
    row_counts = []
    mutants = ["H1C", "h1e", "H1E:P2A", "P2C", "D10A", "E3E", "WT"]
    with esm.network.model.register_forward_hook(
        lambda module, arguments, keywords, output: row_counts.append(len(keywords["input_ids"])),
        with_kwargs=True,
    ):
        scores = score(esm, WILD_TYPE.lower(), mutants)
    assert row_counts == [3]
    assert scores[-2:].tolist() == [0, 0]
    assert np.array_equal(scores, score(esm, WILD_TYPE, mutants))


def test_long_wild_type_is_seen_through_a_centered_window(esm):
    sequence = WILD_TYPE * 3
    expected = [
        *score(esm, sequence[:MAX_LENGTH], ["H1C"]),
        *score(esm, sequence[8:20], ["L7A"]),
        *score(esm, sequence[-MAX_LENGTH:], ["D12A"]),
    ]
    np.testing.assert_allclose(score(esm, sequence, ["H1C", "L15A", "D30A"]), expected, atol=1e-5)


def test_unaligned_model_ignores_gaps_and_keeps_insertions(esm, tmp_path):
    (tmp_path / "a.a3m").write_text(">query\n-HPetL-VKVKD\n>other\nAHPLAVKVKD\n")
    assert score(esm, tmp_path / "a.a3m", ["T4A"]) == score(esm, WILD_TYPE, ["T4A"])


@pytest.mark.parametrize(
    ("mutants", "cause"),
    [
        (["H1C", "A2C"], r"Mutant A2C .* position 2 is P, not A\.$"),
        (["H0C"], r"Mutant H0C .* 1 to 10\.$"),
        (["H24C", "E26A:D33A"], "Mutant H24C .* subtract 23 from"),
        (["H0C", "P1A"], "add 1 to"),
        (["H1C", "P2del"], "Mutant 2 is 'P2del'"),
        (["H1C:H1A"], "one position twice"),
        (["H1*"], r"Mutant H1\* has '\*'"),
        (["H1-"], "Mutant H1- has '-'"),
    ],
)
def test_invalid_mutant_is_named(esm, mutants, cause):
    with pytest.raises(InputError, match=cause):
        score(esm, WILD_TYPE, mutants)


def test_own_aligned_run_recovers_the_odds_of_its_data(aligned_model):
    scores = score(aligned_model, "M-KT", ["K2R", "K2-", "T3K"])
    np.testing.assert_allclose(scores[:2], np.log(1 / 6), atol=0.5)
    assert scores[2] < -3


def test_insertions_count_as_positions_but_have_no_column(aligned_model, tmp_path):
    (tmp_path / "a.a2m").write_text(">query\nMa.-KT\n")
    assert score(aligned_model, tmp_path / "a.a2m", ["K3R"]) == score(
        aligned_model, "M-KT", ["K2R"]
    )
    with pytest.raises(InputError, match=r"Mutant A2K .* insertion"):
        score(aligned_model, tmp_path / "a.a2m", ["A2K"])
    with pytest.raises(InputError, match="alignment of 4 columns"):
        score(aligned_model, "MKT", ["K2R"])


@pytest.mark.parametrize("process", ["uniform", "autoregressive"])
def test_model_that_cannot_mask_one_position_is_refused(process):
    model = backdrift.train(["MKT"] * 4, process=process, steps=1, network_size=SMALL_TRANSFORMER)
    with pytest.raises(InputError, match="absorbing"):
        score(model, "MKT", ["K2T"])


def test_tokenizer_that_joins_letters_is_refused(tmp_path):
    save_masked_lm(tmp_path)
    with pytest.raises(InputError, match="one token for each residue"):
        score(backdrift.load(tmp_path), "CAT", ["C1S"])
