"""Tests of the transformer: its dependencies, padding, precision and size."""

import json
from itertools import product
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import Tensor, nn
from torch.nn import functional as F

from backdrift.conditioning import Condition, ConditionField
from backdrift.conditioning.encoder import FieldSpec
from backdrift.networks.transformer import (
    Transformer,
    TransformerClassifier,
    choose_transformer_size,
    split_by_length,
)
from backdrift.training.muon import Muon, parameter_groups

STATES = 5
LENGTH = 12
SIZE = {"length": LENGTH, "width": 16, "depth": 2, "attention": 1}
TIME = torch.tensor([0.2, 0.5, 0.9])


def randomize_parameters(network: nn.Module) -> nn.Module:
    """Overwrite the zero-initialized layers, which would hide every dependency."""
    torch.manual_seed(0)
    for parameter in network.parameters():
        nn.init.normal_(parameter, std=0.2)
    return network


def create_transformer(**options: bool) -> nn.Module:
    return randomize_parameters(Transformer(STATES, 4, 3, **SIZE, **options))


def create_classifier(**options: bool) -> nn.Module:
    return randomize_parameters(TransformerClassifier(STATES, 3, **SIZE, **options))


def create_symbols(lengths: tuple[int, ...] = (LENGTH,) * 3) -> Tensor:
    x = torch.randint(STATES, (len(lengths), LENGTH), generator=torch.Generator().manual_seed(1))
    return x.masked_fill(torch.arange(LENGTH) >= torch.tensor(lengths)[:, None], -1)


def encode_one_hot(x: Tensor) -> Tensor:
    return F.one_hot(x + 1, STATES + 1)[..., 1:].float()


@pytest.mark.parametrize("causal", [False, True])
def test_padding_and_other_examples_have_no_effect(causal):
    network = create_transformer(causal=causal)
    lengths = (1, 7, LENGTH)
    x = create_symbols(lengths)
    batched = network(x, TIME)
    for row, length in enumerate(lengths):
        unbatched = network(x[row, None, :length], TIME[row, None])
        torch.testing.assert_close(batched[row, :length], unbatched[0])


@pytest.mark.parametrize("create_network", [create_transformer, create_classifier])
@pytest.mark.parametrize("causal", [False, True])
def test_has_padding_does_not_change_the_output_for_unpadded_input(create_network, causal):
    x = create_symbols()[:, :9]
    expected = create_network(causal=causal)(x, TIME)
    torch.testing.assert_close(create_network(causal=causal, has_padding=False)(x, TIME), expected)


@pytest.mark.parametrize("has_padding", [False, True])
def test_attention_is_masked_off_the_cpu_only_with_has_padding(monkeypatch, has_padding):
    attention = Mock(wraps=F.scaled_dot_product_attention)
    monkeypatch.setattr(F, "scaled_dot_product_attention", attention)
    network = create_transformer(has_padding=has_padding).to("meta")
    network(create_symbols().to("meta"), TIME.to("meta"))
    _, _, _, attention_mask = attention.call_args.args
    assert (attention_mask is not None) == has_padding


def test_classifier_ignores_padding_and_the_condition():
    network = create_classifier()
    x = create_symbols((3, 7, 5))
    torch.testing.assert_close(network(x, TIME, torch.arange(3)), network(x[:, :7], TIME))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("use_bfloat16", [False, True])
def test_outputs_depend_on_all_positions_or_only_earlier_ones(causal, use_bfloat16):
    network = create_transformer(causal=causal)
    x = create_symbols()[0]
    changed = (x + torch.eye(LENGTH, dtype=torch.long)) % STATES
    with torch.autocast("cpu", enabled=use_bfloat16):
        before = network(x.expand_as(changed), torch.zeros(LENGTH))
        after = network(changed, torch.zeros(LENGTH))
    all_pairs = torch.ones(LENGTH, LENGTH, dtype=torch.bool)
    assert torch.equal((before != after).any(-1), all_pairs.triu(1) if causal else all_pairs)


def test_causal_probabilities_of_all_sequences_sum_to_one():
    network = randomize_parameters(Transformer(3, 3, causal=True, **SIZE)).double()
    x = torch.tensor(list(product(range(3), repeat=4)))
    logits = network(x, torch.zeros(len(x), dtype=torch.float64))
    nll = F.cross_entropy(logits.mT, x, reduction="none").sum(1)
    assert (-nll).exp().sum().item() == pytest.approx(1, abs=1e-12)


@pytest.mark.parametrize("causal", [False, True])
def test_bfloat16_agrees_with_float32_with_an_empty_example(causal):
    network = create_transformer(causal=causal)
    x = create_symbols((0, 4, LENGTH))
    with torch.autocast("cpu"):
        approximate = network(x, TIME).float()
    exact = network(x, TIME)
    torch.testing.assert_close(approximate[x >= 0], exact[x >= 0], atol=0.08, rtol=0)
    (approximate + exact).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


def test_logits_at_matches_the_full_output():
    network = create_transformer()
    x = create_symbols((3, 7, LENGTH))
    labels = torch.tensor([0, -1, 2])
    for where in (x > 2, x > STATES):
        selected = network.logits_at(x, TIME, labels, where)
        torch.testing.assert_close(selected, network(x, TIME, labels)[where])


@pytest.mark.parametrize("create_network", [create_transformer, create_classifier])
def test_one_hot_input_matches_symbols_and_has_gradients_at_unpadded_positions(create_network):
    network = create_network()
    x = create_symbols((3, 7, LENGTH))
    rows = encode_one_hot(x).requires_grad_()
    output = network(rows, TIME)
    torch.testing.assert_close(output[:, :3], network(x, TIME)[:, :3])
    output[:, 0].sum().backward()
    assert torch.equal((rows.grad != 0).any(-1), x >= 0)


@pytest.mark.parametrize("timeless", [False, True])
def test_output_depends_on_labels_and_on_time_unless_timeless(timeless):
    network = create_transformer(timeless=timeless)
    x = create_symbols()
    unconditional = network(x, TIME)
    assert torch.equal(unconditional, network(x, TIME, torch.full((3,), -1)))
    assert not torch.allclose(unconditional, network(x, TIME, torch.arange(3)))
    assert torch.equal(unconditional, network(x, 1 - TIME)) == timeless


def test_input_longer_than_length_is_rejected():
    with pytest.raises(ValueError, match="12 positions, not 24"):
        create_transformer()(create_symbols().repeat(1, 2), TIME)


def test_vocabulary_sized_layers_are_not_orthogonalized():
    inner, _ = parameter_groups(Transformer(30_001, 30_000, **SIZE))
    assert inner["params"]
    assert all(max(parameter.shape) < 1000 for parameter in inner["params"])


def test_learns_the_symbol_at_each_position_from_a_fully_masked_input():
    torch.manual_seed(0)
    network = Transformer(2, STATES, length=64, timeless=True, width=32, depth=2, attention=1)
    masks = torch.ones(1, 64, dtype=torch.long)
    target = torch.randint(STATES, (1, 64))
    optimizer = Muon(network, lr=1e-2)
    for _ in range(40):
        optimizer.zero_grad()
        logits = network(masks, torch.ones(1))
        F.cross_entropy(logits.mT, target).backward()
        optimizer.step()
    assert torch.equal(logits.argmax(-1), target)


def test_size_grows_with_the_budget_and_is_json_serializable():
    budgets = [(10, False), (180, False), (1200, False), (1200, True), (100_000, True)]
    counts = []
    for seconds, accelerated in budgets:
        size = json.loads(json.dumps(choose_transformer_size(seconds, accelerated)))
        with torch.device("meta"):
            network = Transformer(STATES, STATES, length=128, **size)
        counts.append(sum(parameter.numel() for parameter in network.parameters()))
    assert counts == sorted(set(counts))


@given(st.lists(st.integers(1, 300), min_size=1, max_size=40))
def test_length_groups_hold_every_row_once(lengths):
    sizes = split_by_length(torch.tensor(sorted(lengths)))
    assert sum(sizes) == len(lengths)
    assert min(sizes) >= 1


@pytest.mark.parametrize("causal", [False, True])
def test_length_groups_and_prompt_padding_have_no_effect(causal):
    fields = {"a": FieldSpec("tokens", (6,), 3), "b": FieldSpec("tokens", (6,), 3)}
    options = {"fields": fields, "causal": causal, "counts_symbols": True}
    network = randomize_parameters(Transformer(STATES, 4, **SIZE, **options))
    lengths = (2, LENGTH, 5, 1) * 16
    assert len(split_by_length(torch.tensor(sorted(lengths)))) > 1
    x = create_symbols(lengths)
    tokens = create_symbols((3, 1, 6, 4) * 16)[:, :6].clamp(max=2)
    present = torch.arange(len(x)) != 3
    condition = Condition(
        {"a": ConditionField(tokens, present), "b": ConditionField(tokens.flip(0), present)}
    )
    batched = network(x, torch.zeros(len(x)), condition)
    for row, length in enumerate(lengths[:4]):
        own_condition = condition[row : row + 1] if present[row] else None
        unbatched = network(x[row, None, :length], torch.zeros(1), own_condition)
        torch.testing.assert_close(batched[row, :length], unbatched[0], atol=1e-4, rtol=1e-4)


def test_symbol_counts_keep_a_network_causal():
    network = create_transformer(causal=True, counts_symbols=True)
    x = create_symbols()
    changed = torch.cat([x[:, :5], (x[:, 5:] + 1) % STATES], dim=1)
    assert torch.equal(network(x, TIME)[:, :6], network(changed, TIME)[:, :6])
