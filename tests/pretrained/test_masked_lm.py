from pathlib import Path

import pytest
import torch
import transformers
from checkpoints import TOKENS, save_masked_lm
from torch._subclasses import FakeTensorMode

import backdrift

FAMILIES = ["bert", "distilbert", "roberta", "albert"]


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers_with_boundary_tokens(tmp_path, family):
    model = save_masked_lm(tmp_path, family)
    mask = len(TOKENS)
    x = torch.tensor([[5, mask, 8, 10], [mask, 6, -1, -1]])
    network = backdrift.load(tmp_path, device="cpu").network
    actual = network.logits_at(x, torch.zeros(2), None, x == mask)
    first = model(torch.tensor([[2, 5, 4, 8, 10, 3]])).logits[0, 2]
    second = model(torch.tensor([[2, 4, 6, 3]])).logits[0, 1]
    torch.testing.assert_close(actual[:, 5:], torch.stack([first, second])[:, 5:])
    assert (actual[:, :5] == -torch.inf).all()
    torch.testing.assert_close(network(x, torch.zeros(2))[x == mask], actual)


@pytest.mark.parametrize("family", FAMILIES)
def test_forward_reads_no_values(tmp_path, family):
    save_masked_lm(tmp_path, family)
    network = backdrift.load(tmp_path, device="cpu").network
    # Fake tensors raise on any read-back or data-dependent shape.
    with FakeTensorMode(allow_non_fake_inputs=True):
        logits = network(torch.zeros(2, 4, dtype=torch.long), torch.zeros(2))
    assert logits.shape == (2, 4, len(TOKENS))


def test_fill_preserves_case_and_whitespace(tmp_path):
    save_masked_lm(tmp_path)
    (filled,) = backdrift.load(tmp_path).fill("The  [MASK] SAT.", seed=0)
    assert filled.startswith("The  ") and filled.endswith(" SAT.") and "[" not in filled


def test_tuning_lowers_the_bound_after_export(tmp_path):
    save_masked_lm(tmp_path / "base")
    lines = ["the cat sat.", "the dogs sat."] * 5
    settings = {"base": tmp_path / "base", "steps": 40, "learning_rate": 1e-2}
    backdrift.train(lines, tmp_path / "run", **settings)
    backdrift.load(tmp_path / "run").export(tmp_path / "tuned")
    base, tuned = (backdrift.load(tmp_path / name).score(lines) for name in ("base", "tuned"))
    assert tuned.bits_per_dim < base.bits_per_dim - 1


def test_new_model_trains_with_pretrained_tokenizer_and_embeddings(tmp_path):
    save_masked_lm(tmp_path)
    names = {"tokenizer": str(tmp_path), "embeddings": str(tmp_path)}
    model = backdrift.train(["the cat sat."] * 9, process="embedding", steps=60, **names)
    assert model.sample(8, seed=0, steps=20).count("the cat sat.") >= 6


def test_exported_tokenizer_equals_the_original(tmp_path):
    save_masked_lm(tmp_path / "base")
    original = transformers.BertTokenizer(
        {token: index for index, token in enumerate(TOKENS)},
        do_lower_case=False,
        model_max_length=17,
        truncation_side="left",
        bos_token="[CLS]",
    )
    original.save_pretrained(tmp_path / "base")
    backdrift.load(tmp_path / "base").save(tmp_path / "run")
    backdrift.load(tmp_path / "run").export(tmp_path / "exported")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "exported")
    assert type(exported) is type(original)
    assert exported.model_max_length == 17
    assert exported.special_tokens_map == original.special_tokens_map
    texts = ["The dogs", "the cat sat. " * 9]
    options = {"truncation": True, "padding": True}
    assert exported(texts, **options).data == original(texts, **options).data


def test_run_without_tokenizer_config_exports_special_tokens_and_max_length(tmp_path):
    run = Path(__file__).parents[1] / "fixtures/version-1-resumable/runs/tuned-masked-lm"
    backdrift.load(run).export(tmp_path / "exported")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "exported")
    assert set(exported.special_tokens_map.values()) == set(TOKENS[:5])
    assert exported.model_max_length == 18


def test_unused_tokens_are_banned_unless_the_tokenizer_produces_them(tmp_path):
    tokens = [*TOKENS, "[unused0]", "[unused1]"]
    save_masked_lm(tmp_path, tokens=tokens)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.add_tokens(["[unused1]"])
    tokenizer.save_pretrained(tmp_path)
    network = backdrift.load(tmp_path, device="cpu").network
    logits = network(torch.tensor([[len(tokens)]]), torch.zeros(1))[0, 0]
    banned = [token for token, logit in zip(tokens, logits, strict=True) if logit == -torch.inf]
    assert banned == [*TOKENS[:5], "[unused0]"]


# Dynamo reads .grad of intermediate tensors after a graph break.
@pytest.mark.filterwarnings("ignore:The .grad attribute:UserWarning")
def test_compiled_logits_follow_the_positions_of_each_call(tmp_path):
    save_masked_lm(tmp_path)
    network = backdrift.load(tmp_path, device="cpu").network
    compiled = torch.compile(network.logits_at, backend="eager")
    x = torch.tensor([[5, 6, 8, 10]])
    for where in (x < 8, x >= 8, x > 5):
        arguments = (x, torch.zeros(1), None, where)
        torch.testing.assert_close(compiled(*arguments), network.logits_at(*arguments))
