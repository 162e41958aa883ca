"""The settings of a training run, shared by Python, the command line and TOML files."""

import tomllib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal, Self, TypedDict

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from backdrift.runtime.errors import InputError, require


def _parse_size(size: object) -> object:
    sides = str(size).lower().split("x") if isinstance(size, str | int) else size
    return sides * 2 if isinstance(sides, list) and len(sides) == 1 else sides


Size = Annotated[tuple[PositiveInt, PositiveInt], BeforeValidator(_parse_size)]
Kind = Literal["images", "array", "text", "lines", "table", "series", "events"]
Preset = Literal["ddpm", "d3pm"]
ProcessName = Literal[
    "gaussian", "uniform", "absorbing", "ordinal", "embedding", "autoregressive", "bert"
]
Prediction = Literal["eps", "x0", "score", "v", "mean"]
ScheduleName = Literal["linear", "cosine", "sigmoid"]
Weighting = Literal["simple", "min-snr", "elbo"]
Variance = Literal["small", "large", "learned"]
Reverse = Literal["mixture", "joints"]
Precision = Literal["float32", "bfloat16"]

BUDGET_SETTINGS = frozenset({"steps", "minutes"})
ADJUSTABLE_SETTINGS = BUDGET_SETTINGS | {"device", "precision", "compile", "accumulate"}
"""The settings that may change when a run resumes."""

MODALITY_SETTINGS = frozenset(
    {"axes", "size", "flip", "column", "tokenizer", "window"}
    | {"types", "missing", "min_count", "entity_column", "constraints", "time_column"}
)
"""The settings that apply only to the modalities that list them."""


class TrainOptions(TypedDict, total=False):
    """The fields of `Settings` as keywords. None leaves the default. See docs/training.md."""

    steps: int | None
    minutes: float | None
    seed: int | None
    batch_size: int | None
    learning_rate: float | None
    preset: Preset | None
    label_dropout: float | None
    network_size: Mapping[str, object] | None
    kind: Kind | None
    column: str | None
    condition_columns: Sequence[str] | None
    text_encoder: str | None
    axes: str | None
    size: int | str | tuple[int, int] | None
    flip: bool | None
    tokenizer: str | None
    window: int | None
    types: Mapping[str, str] | None
    missing: Sequence[str] | None
    min_count: int | None
    time_column: str | None
    entity_column: str | None
    constraints: Sequence[str] | None
    process: ProcessName | None
    predict: Prediction | None
    schedule: ScheduleName | Sequence[float] | None
    zero_terminal_snr: bool | None
    weighting: Weighting | None
    variance: Variance | None
    embeddings: str | None
    reverse: Reverse | None
    device: str | None
    precision: Precision | None
    compile: bool | None
    accumulate: int | None


class Settings(BaseModel):
    """What the user asked for. None leaves the choice to the modality."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    steps: PositiveInt | None = None
    minutes: PositiveFloat | None = None
    seed: int = 0
    batch_size: PositiveInt | None = None
    learning_rate: PositiveFloat | None = None
    preset: Preset | None = None
    label_dropout: float = Field(default=0.15, gt=0, lt=1)
    network_size: dict[str, object] = {}

    kind: Kind | None = None
    column: str | None = None
    condition_columns: list[str] | None = None
    text_encoder: str | None = None
    axes: str | None = None
    size: Size | None = None
    flip: bool | None = None
    tokenizer: str | None = None
    window: PositiveInt | None = None
    types: dict[str, str] = {}
    missing: list[str] = []
    min_count: PositiveInt | None = None
    time_column: str | None = None
    entity_column: str | None = None
    constraints: list[str] = []

    process: ProcessName | None = None
    predict: Prediction | None = None
    schedule: ScheduleName | list[float] | None = None
    zero_terminal_snr: bool = False
    weighting: Weighting | None = None
    variance: Variance | None = None
    embeddings: str | None = None
    reverse: Reverse | None = None

    device: str | None = None
    precision: Precision | None = None
    compile: bool | None = None
    accumulate: PositiveInt = 1

    @classmethod
    def parse(cls, config_path: str | Path | None, options: TrainOptions) -> Self:
        """Merge a TOML file with keyword options, which win unless they are None."""
        values = {} if config_path is None else _read_toml(config_path)
        given = {name: value for name, value in options.items() if value is not None}
        require(not given.keys() >= BUDGET_SETTINGS, "Give `steps` or `minutes`, not both.")
        if given.keys() & BUDGET_SETTINGS:
            values |= dict.fromkeys(BUDGET_SETTINGS)
        values |= given
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            details = error.errors()[0]
            is_unknown = details["type"] == "extra_forbidden"
            reason = "there is no such setting" if is_unknown else details["msg"].lower()
            name = str(details["loc"][0])
            raise InputError(f"Cannot use `{name}={values[name]!r}`: {reason}.") from None

    def serialize(self) -> dict[str, object]:
        """Return the values that a run stores: no default, no hardware and no absolute path."""
        excluded = set(ADJUSTABLE_SETTINGS - BUDGET_SETTINGS)
        values = self.model_dump(mode="json", exclude_defaults=True, exclude=excluded)
        for name in values.keys() & {"tokenizer", "embeddings", "text_encoder"}:
            if Path(values[name]).anchor:
                values[name] = Path(values[name]).name
        return values

    def reject(self, names: Iterable[str], context: str) -> None:
        """Raise an InputError if any of these settings is in use: it "does not apply `context`"."""
        for name in sorted(names):
            value = getattr(self, name)
            require(not value, f"`{name}={value!r}` does not apply {context}.")


def _read_toml(path: str | Path) -> dict[str, object]:
    try:
        table = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the settings in {path}: {error}") from error
    return {name.replace("-", "_"): value for name, value in table.items()}
