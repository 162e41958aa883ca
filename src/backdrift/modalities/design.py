"""The input and the result of a modality's choice of a default model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import get_type_hints

from pydantic import TypeAdapter, ValidationError
from torch import Tensor, nn

from backdrift.data.conditions import ConditionCodec
from backdrift.data.dataset import Values
from backdrift.run_config import NetworkConfig, ProcessConfig, Recipe
from backdrift.runtime.errors import InputError, require, require_choice
from backdrift.settings import Settings

MAX_NETWORK_SIZE = 2**14
POSITIVE_SIZES = ("width", "widths", "multipliers", "patch", "axes")


@dataclass(frozen=True)
class Job:
    """A training job.

    Attributes:
        values: The training examples, as the codec takes them.
        conditions: The fields that the network must take.
        seconds: About how long training will last.
        device_type: Such as "cpu" or "cuda".
        has_custom_network: Whether the user's own network replaces the designed one.
        condition_values: Each field's values for those examples.
        embeddings: Those that the setting of that name refers to, shape (symbols, features).
    """

    settings: Settings
    values: Values
    conditions: ConditionCodec
    seconds: float
    device_type: str
    has_custom_network: bool = False
    condition_values: Mapping[str, Values] = frozendict()
    embeddings: Tensor | None = None

    @property
    def is_accelerated(self) -> bool:
        return self.device_type != "cpu"

    @property
    def class_count(self) -> int:
        return len(self.conditions.labels)

    def override_size(
        self, network: type[nn.Module], size: Mapping[str, object]
    ) -> dict[str, object]:
        """Return the size arguments of `network`, with the user's `network_size` on top.

        A network's size arguments are its keyword-only ones.
        """
        hints = get_type_hints(network.__init__)
        names = network.__init__.__kwdefaults__ or {}
        for name, value in self.settings.network_size.items():
            require_choice(f"network_size of {network.__name__}", name, names)
            _validate_size(name, value, TypeAdapter(hints[name]))
        return {**size, **self.settings.network_size}


@dataclass(frozen=True)
class Design:
    """A model that is yet to be built. `network` is None for a user's own."""

    process: ProcessConfig
    network: NetworkConfig | None
    recipe: Recipe


@dataclass(frozen=True)
class ClassifierDesign:
    """A classifier that is yet to be built.

    Attributes:
        network: Returns class logits.
        guidance, step_weights: See `ClassifierConfig`.
    """

    network: NetworkConfig
    recipe: Recipe
    guidance: float
    step_weights: Tensor | None = None


def _validate_size(name: str, value: object, adapter: TypeAdapter[object]) -> None:
    problem = f"Cannot use network_size.{name} = {value!r}"
    try:
        adapter.validate_python(value, strict=True)
    except ValidationError as error:
        raise InputError(f"{problem}: {error.errors()[0]['msg'].lower()}.") from None
    numbers = value if isinstance(value, Sequence) else [value]
    minimum = 1 if name in POSITIVE_SIZES else 0
    maximum = 1 if name == "dropout" else MAX_NETWORK_SIZE
    require(
        numbers and all(isinstance(n, int | float) and minimum <= n <= maximum for n in numbers),
        f"{problem}: it takes values from {minimum} to {maximum:,}.",
    )
