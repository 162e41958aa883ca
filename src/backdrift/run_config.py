"""The typed contents of a run's config.json."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor, nn

from backdrift.conditioning.encoder import FieldSpec
from backdrift.data.codec import Codec
from backdrift.data.conditions import ConditionCodec
from backdrift.data.fields.categories import CategoryField
from backdrift.data.fields.embedded_texts import EmbeddedTextField
from backdrift.data.fields.texts import TextField
from backdrift.data.fields.vectors import VectorField
from backdrift.process import Process
from backdrift.runtime.errors import InputError
from backdrift.serialization.components import (
    Component,
    ComponentConfig,
    register_components,
    serialize_config,
)
from backdrift.serialization.limits import limit_parameter_count
from backdrift.serialization.run_directory import report_damaged_config

type ProcessConfig = Process | ComponentConfig[Process]
type NetworkConfig = ComponentConfig[nn.Module]

FIELD_KEYS = frozendict(fields="vector_fields")
"""The stored key of the condition fields, of any kind, of a network or a `ConditionCodec`."""


@dataclass(frozen=True)
class Recipe:
    """How a network is optimized.

    Attributes:
        optimizer: "muon" or "adamw".
        decay_fraction: The last fraction of the budget, in which the learning rate falls to 0.
        ema_power, ema_max_decay: At step n the EMA decays by (1 - 1/n)^power, up to the maximum.
            It thus forgets the start at any length of run (Karras et al. 2024).
        bfloat16_devices: The device types that train in bfloat16, where they have it natively.
        flip: Whether to mirror images at random.
        condition_dropout: The probability of training on an example without its condition.
        steps: The budget when the user gives none; by default, one that suits the data.
        epochs, min_steps: That default budget is whichever of these is longer.
    """

    batch_size: int
    learning_rate: float
    optimizer: str = "muon"
    weight_decay: float = 0.0
    warmup_steps: int = 20
    decay_fraction: float = 0.7
    clip_norm: float = 1.0
    ema_power: float = 13.0
    ema_max_decay: float = 1.0
    bfloat16_devices: tuple[str, ...] = ("cpu", "cuda")
    flip: bool = False
    condition_dropout: float = 0.0
    steps: int | None = None
    epochs: int = 200
    min_steps: int = 4000

    def compute_default_steps(self, example_count: int) -> int:
        """Return the budget that suits a training set of this size."""
        return max(self.min_steps, self.epochs * example_count // self.batch_size)

    def compute_learning_rate(self, step: int, progress: float) -> float:
        """Return the rate of a step, counted from 1, that starts at this fraction of the budget."""
        decay = min(1, (1 - progress) / self.decay_fraction) if self.decay_fraction else 1
        return self.learning_rate * min(1, step / self.warmup_steps) * decay

    def compute_ema_decay(self, step: int) -> float:
        """Return the weight that the EMA gives its previous value at a step, counted from 1."""
        return float(min((1 - 1 / step) ** self.ema_power, self.ema_max_decay))


@dataclass(frozen=True)
class TrainingConfig:
    """What a run needs to resume.

    Attributes:
        settings: The user's settings, as `Settings.serialize` returns them.
        fingerprint: Hashes of the data, to refuse a resume on other data.
        path_hashes: Hashes of the data's paths, to refuse them as an output.
        base: For a tuned run, the last part of the name of the model that it started from.
    """

    recipe: Recipe
    settings: Mapping[str, object]
    fingerprint: Mapping[str, str]
    path_hashes: tuple[str, ...] = ()
    base: str | None = None


@dataclass(frozen=True)
class ModelConfig:
    """Everything of a model but its weights.

    Attributes:
        network: None for a user's own network.
        compatibility_id: Identifies how data is encoded and corrupted; a classifier must match it.
        training: None for a pretrained model.
    """

    codec: Codec
    process: ProcessConfig
    network: NetworkConfig | None
    compatibility_id: str
    conditions: ConditionCodec = field(default_factory=ConditionCodec)
    training: TrainingConfig | None = None

    @property
    def missing_markers(self) -> list[str]:
        """The cells that the user declared to mean a missing value."""
        markers = self.training.settings.get("missing") if self.training else None
        return list(markers) if isinstance(markers, Sequence) else []


@dataclass(frozen=True)
class ClassifierConfig:
    """Everything of a guiding classifier but its weights.

    Attributes:
        compatibility_id: That of the model which it guides.
        guidance: The default scale.
        step_weights: How often training draws each step; by default, as the model's training does.
    """

    network: NetworkConfig
    labels: tuple[str, ...]
    compatibility_id: str
    training: TrainingConfig
    guidance: float = 1.0
    step_weights: Tensor | None = None


type RunConfig = ModelConfig | ClassifierConfig

register_components(
    Component("model", ModelConfig),
    Component("classifier", ClassifierConfig),
    Component("training", TrainingConfig),
    Component("recipe", Recipe),
    Component("condition_codec", ConditionCodec, FIELD_KEYS),
    Component("field_spec", FieldSpec),
    Component("vector_field", VectorField),
    Component("category_field", CategoryField),
    Component("text_field", TextField),
    Component("embedded_text_field", EmbeddedTextField),
)


def describe_process(process: ProcessConfig) -> dict[str, str]:
    """Return the tags of a process and of its kernel, and its options that are words."""
    config = serialize_config(process, {})
    assert isinstance(config, dict)
    description = {}
    for key, value in config.items():
        match key, value:
            case "type", str(tag):
                description["process"] = tag
            case "kernel", {"type": str(tag)}:
                description["kernel"] = tag
            case "variance", dict():
                description["variance"] = "analytic"
            case _, str(word):
                description[key] = word
    return description


def create_network(config: NetworkConfig | None, custom_network: nn.Module | None) -> nn.Module:
    """Return the user's own network, or else a new one from `config`."""
    if custom_network is not None:
        return custom_network
    if config is None:
        raise InputError(
            "This run trained a network of your own. Open it in Python: load(run, network=...)."
        )
    return config.build()


def load_network(
    config: NetworkConfig | None,
    weights: Mapping[str, Tensor],
    directory: Path,
    custom_network: nn.Module | None = None,
) -> nn.Module:
    """Return the network of the run in `directory`, which may be untrusted, with its weights."""
    with report_damaged_config(directory), limit_parameter_count(directory):
        network = create_network(config, custom_network)
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"The saved weights do not fit the network: {error}") from error
    return network
