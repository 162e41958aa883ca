"""Turn the fields of a condition into inputs for a network."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from backdrift.conditioning.condition import (
    LABEL,
    NO_LABEL,
    Condition,
    ConditionField,
    NetworkCondition,
)
from backdrift.conditioning.embedders import ArrayEmbedder, CategoryEmbedder, TokenEmbedder
from backdrift.runtime.errors import InputError, require

type FieldKind = Literal["vector", "category", "tokens", "array", "channels"]


@dataclass(frozen=True)
class FieldSpec:
    """What a network must know of one field.

    Attributes:
        kind: A "vector" is float, a "category" is an index, and "tokens" are indices with -1 for
            trailing padding. An "array" is a float signal or image. "channels" is one that has the
            positions of the data, and so may have any size.
        shape: Of one value: (size,), (), (max_length,) or (channels, *positions).
        symbol_count: How many categories or tokens there are.
    """

    kind: FieldKind
    shape: tuple[int, ...] = ()
    symbol_count: int = 0

    def validate_shape(self, name: str, values: Tensor, batch_size: int) -> None:
        """Raise an InputError unless `values` is a batch of this field."""
        expected = (batch_size, *self.shape)
        fixed_axis_count = {"tokens": 1, "channels": 2}.get(self.kind, len(expected))
        is_valid = values.shape[:fixed_axis_count] == expected[:fixed_axis_count]
        if not is_valid or values.ndim != len(expected):
            raise InputError(
                f"Condition field {name!r} must have shape {expected}, not {tuple(values.shape)}."
            )


type FieldSpecs = Mapping[str, FieldSpec]


def select_specs(fields: FieldSpecs | None, *kinds: FieldKind) -> dict[str, FieldSpec]:
    """Return the fields of these kinds, sorted so that weights are independent of their order."""
    return {name: spec for name, spec in sorted((fields or {}).items()) if spec.kind in kinds}


def validate_field_names(condition: NetworkCondition | None, known_names: Collection[str]) -> None:
    """Raise an InputError if `condition` is a `Condition` with a field outside `known_names`."""
    if not isinstance(condition, Condition):
        return
    for name in condition.fields:
        if name not in known_names:
            raise InputError(
                f"Unknown condition field {name!r}. The network's fields are {list(known_names)}."
            )


def get_labels(condition: NetworkCondition | None) -> Tensor | None:
    """Return the class indices, shape (batch,), with `NO_LABEL` where absent; None if missing."""
    if not isinstance(condition, Condition):
        return condition
    if LABEL not in condition.fields:
        return None
    values, present = condition.fields[LABEL]
    if values.ndim != 1 or values.is_floating_point():
        raise InputError(
            f"Condition field {LABEL!r} must hold integers of shape (batch,), "
            f"not {values.dtype} of shape {tuple(values.shape)}."
        )
    return values.long().where(present, NO_LABEL)


def get_field(
    condition: NetworkCondition | None, name: str, spec: FieldSpec, like: Tensor
) -> ConditionField:
    """Return a validated field whose absent rows are zeros, or padding if they are tokens.

    Args:
        condition: A field that it lacks is absent in every row.
        like: Gives the batch size and the device; for missing "channels", also the positions.
    """
    is_real = spec.kind in ("vector", "array", "channels")
    filler = -1 if spec.kind == "tokens" else 0
    batch_size = len(like)
    if not isinstance(condition, Condition) or name not in condition.fields:
        shape = (spec.shape[0], *like.shape[2:]) if spec.kind == "channels" else spec.shape
        dtype = torch.float32 if is_real else torch.long
        values = like.new_full((batch_size, *shape), filler, dtype=dtype)
        return ConditionField(values, like.new_zeros(batch_size, dtype=torch.bool))
    values, present = condition.fields[name]
    spec.validate_shape(name, values, batch_size)
    # Masking an encoder's output alone would leave 0 × NaN in its gradients.
    values = values.where(present.view(-1, *[1] * (values.ndim - 1)), filler)
    return ConditionField(values.float() if is_real else values.long(), present)


def count_joined_values(specs: FieldSpecs) -> int:
    """Return the size of axis 1 of `join_fields`."""
    return sum(spec.shape[0] + 1 for spec in specs.values())


def join_fields(condition: NetworkCondition | None, specs: FieldSpecs, like: Tensor) -> Tensor:
    """Concatenate "vector" or "channels" fields on axis 1, each followed by its presence, 0 or 1.

    `get_field` describes the arguments. `specs` must not be empty.
    """
    given = condition.fields if isinstance(condition, Condition) else {}
    if all(spec.shape == (1,) and name in given for name, spec in specs.items()):
        # The many columns of a table take a few operations in all, instead of a few each.
        for name, spec in specs.items():
            spec.validate_shape(name, given[name].values, len(like))
        numbers = torch.cat([given[name].values for name in specs], dim=1).float()
        is_given = torch.stack([given[name].present for name in specs], dim=1)
        return torch.stack([numbers.where(is_given, 0), is_given.float()], dim=2).flatten(1)
    parts = []
    for name, spec in specs.items():
        values, present = get_field(condition, name, spec, like)
        presence = present.view(-1, *[1] * (values.ndim - 1)).expand_as(values[:, :1])
        parts += [values, presence.to(values.dtype)]
    return torch.cat(parts, dim=1)


class FieldEncoder(nn.Module):
    """Add an embedding of each field to one vector for each example. An absent field adds nothing.

    Args:
        fields: With none, there are no parameters. "channels" are left to the network.
        width: Size of the embedding.
    """

    def __init__(self, fields: FieldSpecs, width: int) -> None:
        super().__init__()
        require(LABEL not in fields, f"`fields` cannot include {LABEL!r}, the class index.")
        for name, spec in fields.items():
            require(math.prod(spec.shape) >= 1, f"`fields` gives {name!r} the shape {spec.shape}.")
        self.vector_specs = select_specs(fields, "vector")
        self.other_specs = select_specs(fields, "category", "tokens", "array")
        vector_size = count_joined_values(self.vector_specs)
        self.projection = nn.Linear(vector_size, width, bias=False) if vector_size else None
        # A ModuleDict would reject names such as "a.b" and "values".
        self.embedders = nn.ModuleList(
            _create_embedder(spec, width) for spec in self.other_specs.values()
        )

    def forward(self, embedding: Tensor, condition: NetworkCondition | None) -> Tensor:
        """Return `embedding`, shape (batch, width), plus the terms of the fields.

        Raises:
            InputError: If a field has the wrong shape.
        """
        if self.projection is not None:
            vectors = join_fields(condition, self.vector_specs, embedding)
            embedding = embedding + self.projection(vectors)
        for (name, spec), embedder in zip(self.other_specs.items(), self.embedders, strict=True):
            values, present = get_field(condition, name, spec, embedding)
            embedding = embedding + embedder(values) * present[:, None]
        return embedding


def _create_embedder(spec: FieldSpec, width: int) -> nn.Module:
    match spec.kind:
        case "category":
            return CategoryEmbedder(spec.symbol_count, width)
        case "tokens":
            return TokenEmbedder(spec.symbol_count, spec.shape[0], width)
    return ArrayEmbedder(spec.shape, width)
