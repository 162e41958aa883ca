"""Properties of `Condition` and of its encoder."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils import _pytree as pytree

from backdrift.conditioning import LABEL, NO_LABEL, Condition, ConditionField, append_unconditional
from backdrift.conditioning.encoder import FieldEncoder, FieldSpec, get_labels, join_fields
from backdrift.networks.layers import ConditionEmbedding
from backdrift.runtime.errors import InputError

CLASS_COUNT = 3
WIDTH = 8
# `nn.ModuleDict` would reject the last two names.
FIELDS = {
    "observation": FieldSpec("vector", (3,)),
    "species": FieldSpec("category", symbol_count=4),
    "prompt": FieldSpec("tokens", (5,), 7),
    "signal": FieldSpec("array", (2, 20)),
    "image": FieldSpec("array", (1, 6, 5)),
    "log.p": FieldSpec("vector", (1,)),
    "values": FieldSpec("vector", (2,)),
}
FIELD_NAMES = [LABEL, *FIELDS]


def masks(size):
    return st.lists(st.booleans(), min_size=size, max_size=size).map(torch.tensor)


@st.composite
def conditions(draw, max_size=5):
    """Draw conditions whose absent rows are invalid: NaN, or a label out of range."""
    size = draw(st.integers(1, max_size))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    fields = {}
    for name in draw(st.lists(st.sampled_from(FIELD_NAMES), min_size=1, unique=True)):
        present = draw(masks(size))
        if name == LABEL:
            values = torch.randint(CLASS_COUNT, (size,), generator=generator).where(present, 99)
        elif symbol_count := FIELDS[name].symbol_count:
            values = torch.randint(symbol_count, (size, *FIELDS[name].shape), generator=generator)
            values[~present] = 99
        else:
            values = torch.randn(size, *FIELDS[name].shape, generator=generator)
            values[~present] = torch.nan
        fields[name] = ConditionField(values, present)
    return Condition(fields)


def assert_conditions_equal(actual, expected):
    assert isinstance(actual, Condition)
    torch.testing.assert_close(actual.fields, expected.fields, rtol=0, atol=0, equal_nan=True)


def create_layer():
    torch.manual_seed(0)
    layer = ConditionEmbedding(WIDTH, CLASS_COUNT, FIELDS)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.2)
    return layer


def embed(condition, batch_size=None):
    return create_layer()(torch.zeros(batch_size or len(condition)), condition)


@given(conditions())
def test_pytree_round_trip(condition):
    leaves, structure = pytree.tree_flatten(condition)
    assert len(leaves) == 2 * len(condition.fields)
    assert_conditions_equal(pytree.tree_unflatten(leaves, structure), condition)


@given(conditions(), st.data())
def test_indexing_selects_the_same_rows_of_every_tensor(condition, data):
    size = len(condition)
    indices = st.lists(st.integers(0, size - 1), min_size=1).map(torch.tensor)
    rows = data.draw(indices | masks(size) | st.builds(slice, st.integers(0, size)))
    assert_conditions_equal(condition[rows], pytree.tree_map(lambda leaf: leaf[rows], condition))
    selected = create_layer()(torch.zeros(size)[rows], condition[rows])
    torch.testing.assert_close(selected, embed(condition)[rows])


@given(conditions(), st.data())
def test_drop_makes_only_the_dropped_rows_unconditional(condition, data):
    is_dropped = data.draw(masks(len(condition)))
    expected = torch.where(is_dropped[:, None], embed(None, len(condition)), embed(condition))
    torch.testing.assert_close(embed(condition.drop(is_dropped)), expected)


@given(conditions(max_size=1), st.integers(1, 5))
def test_broadcast_repeats_a_single_row(condition, count):
    broadcast = condition.broadcast(count)
    assert len(broadcast) == count
    assert_conditions_equal(broadcast, condition.repeat_interleave(count))
    assert_conditions_equal(broadcast.broadcast(count), broadcast)


def test_broadcast_rejects_other_sizes():
    with pytest.raises(InputError, match="observation"):
        Condition.from_tensors(observation=torch.zeros(2, 3)).broadcast(3)


@given(conditions())
def test_append_unconditional_adds_an_unconditional_half(condition):
    expected = torch.cat([embed(condition), embed(None, len(condition))])
    torch.testing.assert_close(embed(append_unconditional(condition)), expected)


def test_append_unconditional_takes_labels_but_no_other_tensor():
    assert append_unconditional(torch.tensor([2, 0])).tolist() == [2, 0, NO_LABEL, NO_LABEL]
    with pytest.raises(InputError, match="float32"):
        append_unconditional(torch.zeros(2, 3))


@given(conditions(), st.data())
def test_absent_field_equals_missing_field(condition, data):
    name = data.draw(st.sampled_from(list(condition.fields)))
    other_fields = dict(condition.fields)
    values, present = other_fields.pop(name)
    absent = Condition(other_fields | {name: ConditionField(values, torch.zeros_like(present))})
    assert torch.equal(embed(absent), embed(Condition(other_fields), len(condition)))


@given(conditions())
def test_exactly_the_rows_with_a_present_field_are_conditional(condition):
    has_field = torch.stack([field.present for field in condition.fields.values()]).any(0)
    assert torch.equal((embed(condition) != embed(None, len(condition))).any(1), has_field)


@given(conditions())
def test_absent_values_reach_neither_outputs_nor_gradients(condition):
    layer = create_layer()
    vectors = [field for field in condition.fields.values() if field.values.is_floating_point()]
    for field in vectors:
        field.values.requires_grad_()
    output = layer(torch.zeros(len(condition)), condition)
    output.sum().backward()
    gradients = [parameter.grad for parameter in layer.parameters() if parameter.grad is not None]
    assert all(tensor.isfinite().all() for tensor in [output, *gradients])
    assert all((field.values.grad[~field.present] == 0).all() for field in vectors)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8])
def test_label_field_equals_label_tensor(dtype):
    field = ConditionField(torch.tensor([2, 1, 0], dtype=dtype), torch.tensor([True, False, True]))
    condition = Condition({LABEL: field})
    labels = torch.tensor([2, NO_LABEL, 0])
    assert torch.equal(get_labels(condition), labels)
    assert torch.equal(embed(condition), embed(labels))


def test_encoder_adds_the_projection_of_a_present_vector():
    encoder = FieldEncoder({"position": FieldSpec("vector", (2,))}, width=1)
    encoder.load_state_dict({"projection.weight": torch.tensor([[1.0, 10.0, 100.0]])})
    values = torch.tensor([[2.0, 3.0], [4.0, 5.0]], dtype=torch.float64)
    condition = Condition({"position": ConditionField(values, torch.tensor([True, False]))})
    assert encoder(torch.full((2, 1), 0.5), condition).tolist() == [[132.5], [0.5]]


@given(masks(3), masks(3))
def test_joined_numbers_are_each_followed_by_their_presence(first, second):
    specs = dict.fromkeys("ab", FieldSpec("vector", (1,)))
    values = torch.tensor([[1.0], [2.0], [3.0]])
    condition = Condition(
        {"a": ConditionField(values, first), "b": ConditionField(-values, second)}
    )
    expected = torch.stack([values[:, 0] * first, first, -values[:, 0] * second, second], dim=1)
    assert torch.equal(join_fields(condition, specs, values), expected)


def test_token_embedding_ignores_padding_but_not_order():
    def embed_prompt(*tokens):
        return embed(Condition.from_tensors(prompt=torch.tensor([tokens])))

    torch.testing.assert_close(embed_prompt(1, 2, -1, -1), embed_prompt(1, 2))
    assert not torch.allclose(embed_prompt(2, 1), embed_prompt(1, 2))


@given(st.permutations(list(FIELDS.items())))
def test_state_dict_is_independent_of_field_order(items):
    torch.manual_seed(0)
    expected = FieldEncoder(FIELDS, WIDTH).state_dict()
    torch.manual_seed(0)
    torch.testing.assert_close(FieldEncoder(dict(items), WIDTH).state_dict(), expected)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("mass", torch.zeros(2, 3), "Unknown condition field 'mass'"),
        ("observation", torch.zeros(2, 4), r"'observation' must have shape \(2, 3\), not \(2, 4\)"),
        ("log.p", torch.zeros(2), r"'log.p' must have shape \(2, 1\), not \(2,\)"),
        (LABEL, torch.zeros(2), "'label' must hold integers"),
    ],
)
def test_invalid_field_is_rejected_by_name(name, values, message):
    with pytest.raises(InputError, match=message):
        embed(Condition.from_tensors(**{name: values}))


@pytest.mark.parametrize(("name", "size"), [(LABEL, 2), ("mass", 0)])
def test_invalid_field_declaration_is_rejected_by_name(name, size):
    with pytest.raises(InputError, match=f"`fields`.*'{name}'"):
        FieldEncoder({name: FieldSpec("vector", (size,))}, WIDTH)
