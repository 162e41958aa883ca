"""Encode the labels and the other condition fields of a dataset or of a request."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from backdrift.conditioning import LABEL, NO_LABEL, Condition, ConditionField, merge_conditions
from backdrift.conditioning.encoder import FieldSpec
from backdrift.data.dataset import Dataset, Values
from backdrift.data.fields.base import Field
from backdrift.runtime.errors import require, require_choice
from backdrift.runtime.randomness import RandomStream

type Label = str | int | Sequence[str | int] | np.ndarray
"""One class name for all examples, or one for each."""


@dataclass(frozen=True)
class ConditionCodec:
    """The condition fields that a model knows.

    Attributes:
        labels: The class names, sorted.
        label_counts: How many training examples each class has.
        fields: Those besides the label.
    """

    labels: tuple[str, ...] = ()
    label_counts: tuple[int, ...] = ()
    fields: tuple[Field, ...] = ()

    @classmethod
    def fit(cls, dataset: Dataset, labels: Sequence[str], fields: Sequence[Field] = ()) -> Self:
        """Count these classes in the training split."""
        indices = _find_class_indices(dataset.labels, labels)
        counts = () if indices is None else indices.bincount(minlength=len(labels)).tolist()
        return cls(tuple(labels), tuple(counts), tuple(fields))

    @cached_property
    def fields_by_name(self) -> dict[str, Field]:
        return {field.name: field for field in self.fields}

    @property
    def specs(self) -> dict[str, FieldSpec]:
        """The fields besides the label, as a network takes them."""
        return {field.name: field.spec for field in self.fields}

    def count_values(self) -> int:
        """Return how many values the fields of one example have, once encoded."""
        return sum(math.prod(field.spec.shape) for field in self.fields)

    def encode_fields(
        self, columns: Mapping[str, Values], rows: np.ndarray | slice = slice(None)
    ) -> Condition | None:
        """Return the condition that these rows of prepared values give; None without a column."""
        fields = self.fields_by_name
        encoded = {name: fields[name].encode(values[rows]) for name, values in columns.items()}
        return Condition(encoded) if encoded else None

    def encode_class_names(self, names: np.ndarray | None) -> Condition | None:
        """Return the labels of examples. A class that the model lacks is absent."""
        indices = _find_class_indices(names, self.labels)
        if indices is None:
            return None
        return Condition({LABEL: ConditionField(indices.clamp(min=0), indices != NO_LABEL)})

    def encode_dataset(self, dataset: Dataset) -> Condition | None:
        """Return the label and the fields of every example."""
        labels = self.encode_class_names(dataset.labels)
        return merge_conditions(labels, self.encode_fields(dataset.conditions))

    def encode_label(self, label: Label | None) -> Condition | None:
        """Return the classes that a user asks for: one, or one for each sample."""
        if label is None:
            return None
        require(
            self.labels,
            "This model has no classes. Train it with labels, or guide it by a classifier.",
        )
        names = np.atleast_1d(np.asarray(label)).astype(str)
        for name in np.unique(names).tolist():
            require_choice("label", name, self.labels)
        return self.encode_class_names(names)

    def draw_labels(self, count: int, rng: RandomStream) -> Condition | None:
        """Draw `count` classes, each as often as it occurred in training; None without classes."""
        if not self.labels:
            return None
        totals = torch.tensor(self.label_counts).cumsum(0).double()
        return Condition.from_tensors(
            label=torch.searchsorted(totals, rng.uniform((count,)) * totals[-1])
        )


def _find_class_indices(names: np.ndarray | None, labels: Sequence[str]) -> Tensor | None:
    """Return the index of each name in `labels`, or NO_LABEL; None if either is missing."""
    if names is None or not labels:
        return None
    indices = {label: index for index, label in enumerate(labels)}
    return torch.tensor([indices.get(name, NO_LABEL) for name in names.tolist()], dtype=torch.long)
