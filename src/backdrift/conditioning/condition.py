"""A batch of conditions, as a pytree of tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.utils._pytree import register_dataclass

from backdrift.runtime.errors import require
from backdrift.runtime.randomness import Device

LABEL = "label"
"""The name of the field that holds the class index."""

NO_LABEL = -1
"""In a tensor of labels, the value that asks for the unconditional prediction."""


class ConditionField(NamedTuple):
    """One field of a batch of conditions.

    Attributes:
        values: Shape (batch, ...). A row is ignored where the field is absent.
        present: Whether each example has the field: bool, shape (batch,).
    """

    values: Tensor
    present: Tensor


@dataclass(frozen=True)
class Condition:
    """Named fields for a batch of examples. An absent field is unconditional.

    It has the methods of a tensor that act on the batch axis, so that a process treats it and a
    plain tensor alike.
    """

    fields: dict[str, ConditionField]

    @classmethod
    def from_tensors(cls, **values: Tensor) -> Self:
        """Return the condition in which every example has every field."""
        return cls(
            {
                name: ConditionField(tensor, tensor.new_ones(len(tensor), dtype=torch.bool))
                for name, tensor in values.items()
            }
        )

    def __len__(self) -> int:
        return max(len(present) for _, present in self.fields.values())

    def __getitem__(self, rows: int | slice | Tensor) -> Self:
        return self.map(lambda tensor: tensor[rows])

    def to(self, device: Device, *, non_blocking: bool = False) -> Self:
        """Return the condition on `device`."""
        return self.map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def repeat_interleave(self, repeats: int, dim: int = 0) -> Self:
        """Repeat each example `repeats` times."""
        return self.map(lambda tensor: tensor.repeat_interleave(repeats, dim))

    def broadcast(self, count: int) -> Self:
        """Return `count` examples, given that many or one for all in each field."""
        for name, field in self.fields.items():
            size = len(field.present)
            require(size in (1, count), f"There are {size} values of {name} for {count} examples.")
        return self.map(lambda tensor: tensor.expand(count, *tensor.shape[1:]))

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Apply `function` to every tensor."""
        return type(self)(
            {
                name: ConditionField(function(values), function(present))
                for name, (values, present) in self.fields.items()
            }
        )

    def drop(self, is_dropped: Tensor) -> Self:
        """Make fields absent where `is_dropped`: bool, shape (batch,) or (batch, fields)."""
        masks = is_dropped.view(len(is_dropped), -1).expand(-1, len(self.fields)).unbind(1)
        return type(self)(
            {
                name: ConditionField(values, present & ~mask)
                for (name, (values, present)), mask in zip(self.fields.items(), masks, strict=True)
            }
        )

    def to_network_input(self) -> NetworkCondition:
        """Return a lone class label as indices, with `NO_LABEL` where absent; otherwise self."""
        if list(self.fields) != [LABEL]:
            return self
        values, present = self.fields[LABEL]
        return values.where(present, NO_LABEL)


register_dataclass(Condition)

type NetworkCondition = Tensor | Condition
"""A network's third argument: class labels, a `Condition`, or a tensor for a custom network."""


def merge_conditions(first: Condition | None, second: Condition | None) -> Condition | None:
    """Return the fields of both; None if neither has any."""
    if first is None or second is None:
        return second if first is None else first
    return Condition(first.fields | second.fields)


def append_unconditional(condition: NetworkCondition) -> NetworkCondition:
    """Return a batch of twice the size, whose second half is unconditional.

    Raises:
        InputError: If `condition` is a tensor other than class labels, and so has no null value.
    """
    if isinstance(condition, Condition):
        return Condition(
            {
                name: ConditionField(
                    torch.cat([values, values]), torch.cat([present, torch.zeros_like(present)])
                )
                for name, (values, present) in condition.fields.items()
            }
        )
    is_real_vector = condition.is_floating_point() and condition.ndim > 1
    require(
        condition.dtype.is_signed and not is_real_vector,
        "Classifier-free guidance needs integer labels or a Condition, not "
        f"{condition.dtype} of shape {tuple(condition.shape)}.",
    )
    return torch.cat([condition, torch.full_like(condition, NO_LABEL)])
