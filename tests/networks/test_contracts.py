"""What every built-in network guarantees: no device synchronization, and named conditions."""

import pytest
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from backdrift.conditioning import NO_LABEL, Condition
from backdrift.conditioning.encoder import FieldSpec
from backdrift.networks import mlp, transformer
from backdrift.networks.classifier import LabelLogProbability
from backdrift.networks.ddpm import DDPMUNet
from backdrift.networks.mlp import MLP
from backdrift.networks.symbols import (
    INPUT_FEATURES,
    OUTPUT_FEATURES,
    FlattenedTransformer,
    SymbolUNet,
)
from backdrift.networks.table_mlp import TableMLP
from backdrift.networks.transformer import Transformer, TransformerClassifier
from backdrift.networks.unet import UNet, UNetClassifier
from backdrift.runtime.errors import InputError

BATCH_SIZE = 3
FIELDS = {"observation": FieldSpec("vector", (2,))}
MLP_SIZE = {"width": 8, "depth": 1}
UNET_SIZE = {"widths": [8, 8], "depths": [1, 1], "attention": True}
TRANSFORMER_SIZE = {"length": 6, "width": 8, "depth": 1}

TIME = torch.full((BATCH_SIZE,), 0.5)
LABELS = torch.tensor([1, NO_LABEL, 0])
VECTORS = torch.linspace(-1, 1, 12).view(BATCH_SIZE, 4)
IMAGES = torch.linspace(-1, 1, 90).view(BATCH_SIZE, 1, 5, 6)
SEQUENCES = torch.arange(18).view(BATCH_SIZE, 6) % 4
PADDED_SEQUENCES = SEQUENCES.masked_fill(torch.arange(6) > torch.tensor([[1], [3], [5]]), -1)
SYMBOL_IMAGES = SEQUENCES.view(BATCH_SIZE, 1, 2, 3)
TABLE_ROWS = torch.cat([VECTORS[:, :2], SEQUENCES[:, :1]], dim=1)
CONDITION = Condition.from_tensors(label=LABELS.abs(), observation=VECTORS[:, :2]).drop(LABELS < 0)

# Each case is a constructor, an input and a condition.
CASES = {
    "mlp": (lambda: MLP(4, 4, **MLP_SIZE), VECTORS, None),
    "mlp_fields": (lambda: MLP(4, 4, 2, FIELDS, **MLP_SIZE), VECTORS, CONDITION),
    "table_mlp": (lambda: TableMLP(2, [3], **MLP_SIZE), TABLE_ROWS, VECTORS[:, :2] > 0),
    "unet_fields": (lambda: UNet(1, 2, 2, fields=FIELDS, **UNET_SIZE), IMAGES, CONDITION),
    "unet_signal": (lambda: UNet(1, 1, 2, axes=1, lean=True, **UNET_SIZE), IMAGES[:, :, 0], None),
    "unet_classifier": (
        lambda: LabelLogProbability(UNetClassifier(1, 2, **UNET_SIZE)),
        IMAGES,
        LABELS.abs(),
    ),
    "ddpm_unet": (
        lambda: DDPMUNet(1, 1, 2, width=32, multipliers=[1, 1], attention_level=2),
        IMAGES,
        LABELS,
    ),
    "symbol_unet": (
        lambda: SymbolUNet(UNet(INPUT_FEATURES, OUTPUT_FEATURES, 2, False, **UNET_SIZE), 3, 4, 3),
        SYMBOL_IMAGES,
        LABELS,
    ),
    "transformer": (lambda: Transformer(4, 4, 2, **TRANSFORMER_SIZE), SEQUENCES, LABELS),
    "transformer_fields": (
        lambda: Transformer(4, 4, 2, FIELDS, timeless=True, **TRANSFORMER_SIZE),
        PADDED_SEQUENCES,
        CONDITION,
    ),
    "transformer_classifier": (
        lambda: TransformerClassifier(4, 2, **TRANSFORMER_SIZE),
        PADDED_SEQUENCES,
        None,
    ),
    "flattened_causal": (
        lambda: FlattenedTransformer(
            Transformer(4, 4, has_padding=False, causal=True, **TRANSFORMER_SIZE)
        ),
        SYMBOL_IMAGES,
        None,
    ),
}


def create_case(name):
    """Return a network with random weights, in evaluation mode, and its arguments."""
    create_network, x, condition = CASES[name]
    torch.manual_seed(0)
    network = create_network().eval()
    for parameter in network.parameters():
        nn.init.normal_(parameter, std=0.2)
    return network, (x, TIME, condition)


def compute_output_and_gradients(network, arguments):
    output = network(*arguments)
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    return output, torch.autograd.grad(output.square().mean(), parameters)


class ForbidCpuTensors(TorchDispatchMode):
    """Fail on any operator that reads or returns a CPU tensor."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **(kwargs or {}))
        leaves = pytree.tree_leaves((args, kwargs, output))
        assert not any(isinstance(leaf, Tensor) and leaf.is_cpu for leaf in leaves), operator
        return output


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("is_training", [False, True])
def test_runs_on_the_meta_device_without_cpu_tensors(name, is_training):
    network, arguments = create_case(name)
    expected_shape = network(*arguments).shape
    network.to("meta").train(is_training)
    arguments = pytree.tree_map_only(Tensor, lambda tensor: tensor.to("meta"), arguments)
    with ForbidCpuTensors():
        output, _ = compute_output_and_gradients(network, arguments)
    assert output.shape == expected_shape


@pytest.mark.parametrize("name", CASES)
def test_compiles_to_one_graph_that_matches_eager(name):
    network, arguments = create_case(name)
    torch.compiler.reset()
    compiled = torch.compile(network, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        compute_output_and_gradients(compiled, arguments),
        compute_output_and_gradients(network, arguments),
    )


@pytest.mark.parametrize(
    ("module", "name"), [(mlp, "mlp"), (mlp, "table_mlp"), (transformer, "transformer")]
)
def test_cpu_shortcuts_match_the_general_path(monkeypatch, module, name):
    monkeypatch.setattr(mlp, "MAX_CPU_CHUNK_ELEMENTS", 2 * MLP_SIZE["width"])
    network, arguments = create_case(name)
    actual = compute_output_and_gradients(network, arguments)
    monkeypatch.setattr(module, "is_eager_on_cpu", lambda _: False)
    torch.testing.assert_close(actual, compute_output_and_gradients(network, arguments))


@pytest.mark.parametrize("name", ["mlp_fields", "unet_fields", "transformer_fields"])
def test_vector_field_changes_only_the_rows_where_it_is_present(name):
    network, (x, time, condition) = create_case(name)
    is_changed = network(x, time, condition) != network(x, time, LABELS)
    assert torch.equal(is_changed.flatten(1).any(1), LABELS != NO_LABEL)


@pytest.mark.parametrize("name", ["ddpm_unet", "symbol_unet", "transformer"])
def test_label_field_equals_label_tensor(name):
    network, (x, time, labels) = create_case(name)
    condition = Condition.from_tensors(label=labels.abs()).drop(labels == NO_LABEL)
    assert torch.equal(network(x, time, condition), network(x, time, labels))


@pytest.mark.parametrize("name", ["mlp", "unet_fields", "ddpm_unet", "transformer"])
def test_unknown_field_is_rejected(name):
    network, (x, time, _) = create_case(name)
    with pytest.raises(InputError, match="'mass'"):
        network(x, time, Condition.from_tensors(mass=VECTORS))


def test_transformer_without_conditioning_rejects_fields():
    network = Transformer(4, 4, timeless=True, **TRANSFORMER_SIZE)
    with pytest.raises(InputError, match="'mass'"):
        network(SEQUENCES, TIME, Condition.from_tensors(mass=VECTORS))
