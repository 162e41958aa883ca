import numpy as np
import pytest
import torch
import transformers
from checkpoints import ESM_TOKENS, save_esm
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

import backdrift
from backdrift import InputError
from backdrift.pretrained.masked_lm import LOGIT_PENALTY

RESIDUES = "".join(token for token in ESM_TOKENS if len(token) == 1)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("esm")
    save_esm(directory)
    return directory


@pytest.fixture(scope="module")
def model(directory):
    return backdrift.load(directory, device="cpu")


@given(sequence=st.text(RESIDUES, min_size=1))
def test_tokens_match_transformers_and_round_trip(model, sequence):
    (symbols,) = model.codec.vocabulary.encode([sequence])
    assert symbols.tolist() == list(map(ESM_TOKENS.index, sequence))
    assert model.codec.vocabulary.decode(symbols) == sequence


@pytest.mark.parametrize("is_eager_on_cpu", [True, False])
def test_logits_match_transformers_whatever_the_padding(
    model, directory, monkeypatch, is_eager_on_cpu
):
    monkeypatch.setattr("backdrift.pretrained.masked_lm.is_eager_on_cpu", lambda _: is_eager_on_cpu)
    reference = transformers.AutoModelForMaskedLM.from_pretrained(directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    first = reference(**tokenizer("A<mask>SR", return_tensors="pt")).logits[0, 2]
    second = reference(**tokenizer("<mask>G", return_tensors="pt")).logits[0, 1]
    mask = len(ESM_TOKENS)
    x = torch.tensor([[5, mask, 8, 10], [mask, 6, -1, -1]])
    actual = model.network.logits_at(x, torch.zeros(2), None, x == mask)
    is_residue = torch.tensor([len(token) == 1 for token in ESM_TOKENS])
    expected = torch.stack([first, second])
    expected[:, list(map(ESM_TOKENS.index, "XBZ"))] -= LOGIT_PENALTY
    torch.testing.assert_close(actual[:, is_residue], expected[:, is_residue])
    assert (actual[:, ~is_residue] == -torch.inf).all()
    torch.testing.assert_close(model.network(x, torch.zeros(2))[x == mask], actual)


def test_forward_reads_no_values(model):
    with FakeTensorMode(allow_non_fake_inputs=True):
        logits = model.network(torch.zeros(2, 4, dtype=torch.long), torch.zeros(2))
    assert logits.shape == (2, 4, len(ESM_TOKENS))


def test_samples_and_fills_are_residues(model):
    for sample in model.sample(3, prefix="MK", length=9, seed=0):
        assert len(sample) == 9 and sample.startswith("MK") and set(sample) <= set(RESIDUES)
    assert "X" not in "".join(model.sample(20, length=20, seed=0))
    assert np.isfinite(model.score(["MXK"]).bits_per_dim)
    (filled,) = model.fill("MK[MASK][MASK]V", seed=0)
    assert len(filled) == 5 and filled.startswith("MK") and filled.endswith("V")


@pytest.mark.parametrize(
    ("sequence", "cause"), [("MKJ", "no symbol for 'J'"), ("A" * 41, "takes 1 to 40")]
)
def test_sequence_that_the_model_cannot_take_is_refused(model, sequence, cause):
    with pytest.raises(InputError, match=cause):
        model.score([sequence])


def test_tuned_model_exports_with_its_tokenizer(model, directory, tmp_path):
    sequences = ["MKTAYIAK", "MKTAYI"] * 5
    backdrift.train(sequences, tmp_path / "run", base=directory, steps=30, learning_rate=1e-2)
    backdrift.load(tmp_path / "run").export(tmp_path / "tuned")
    tuned = backdrift.load(tmp_path / "tuned")
    assert tuned.score(sequences).bits_per_dim < model.score(sequences).bits_per_dim - 1
    original, exported = map(
        transformers.AutoTokenizer.from_pretrained, (directory, tmp_path / "tuned")
    )
    assert type(exported) is type(original)
    assert exported.special_tokens_map == original.special_tokens_map
    assert exported("MK<mask>V").data == original("MK<mask>V").data
