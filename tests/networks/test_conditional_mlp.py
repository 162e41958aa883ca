"""The conditional MLP, and its correction at the edges of the data's range."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from backdrift.conditioning import Condition
from backdrift.conditioning.encoder import FieldSpec
from backdrift.networks.conditional_mlp import ConditionalMLP, apply_edges
from backdrift.runtime.errors import InputError

FIELDS = {"reading": FieldSpec("vector", (3,)), "trace": FieldSpec("array", (1, 40))}
EDGES = torch.tensor([[-1.0, -math.inf], [1.0, math.inf]])


def create_case():
    """Return a network with random weights, and arguments whose last row has no condition."""
    torch.manual_seed(0)
    network = ConditionalMLP(2, 4, 2, FIELDS, EDGES, width=8, depth=1, encoder_depth=1)
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    condition = Condition.from_tensors(
        label=torch.tensor([0, 1, 1]), reading=torch.randn(3, 3), trace=torch.randn(3, 1, 40)
    )
    condition = condition.drop(torch.tensor([False, False, True]))
    return network, (torch.randn(3, 2), torch.tensor([-30.0, 0.0, 30.0]), condition)


@settings(max_examples=25)
@given(st.floats(-3, 12), st.floats(-5, 3.9), st.sampled_from([-1, 1]))
def test_estimate_is_the_mean_of_a_truncated_normal(log_snr, score, direction):
    a = math.sqrt(1 / (1 + math.exp(-log_snr)))
    b = math.sqrt(1 / (1 + math.exp(log_snr)))
    edges = torch.tensor([[0.5], [math.inf]] if direction > 0 else [[-math.inf], [0.5]])
    location = 0.5 - direction * score * b
    x = torch.ones(1, 1, dtype=torch.float64)
    velocity = apply_edges((a * x - location) / b, x, x[0] * log_snr, edges)
    limits = (edges[:, 0].double().numpy() - location) / b
    expected = stats.truncnorm.mean(*limits, loc=location, scale=b)
    assert float(a * x - b * velocity) == pytest.approx(expected, abs=1e-6)


def test_condition_changes_only_the_rows_where_it_is_present():
    network, (x, time, condition) = create_case()
    is_changed = network(x, time, condition) != network(x, time)
    assert is_changed.any(1).tolist() == [True, True, False]


def test_compiles_to_one_graph_with_finite_gradients_at_extreme_noise():
    network, arguments = create_case()
    output = torch.compile(network, fullgraph=True, backend="eager")(*arguments)
    torch.testing.assert_close(output, network(*arguments))
    output.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


def test_unknown_field_is_rejected():
    network, (x, time, _) = create_case()
    with pytest.raises(InputError, match="'mass'"):
        network(x, time, Condition.from_tensors(mass=x))
