"""The third argument of a table's network: which numbers are observed, and any condition."""

from torch import Tensor

from backdrift.conditioning.condition import Condition, NetworkCondition

OBSERVED = "<observed>"
"""The name of the field that holds the mask, if there are other fields."""


def pack_observed(observed: Tensor, condition: Condition | None) -> NetworkCondition:
    """Return the mask itself if there is no condition, and otherwise as one more field."""
    if condition is None:
        return observed
    return Condition(condition.fields | Condition.from_tensors(**{OBSERVED: observed}).fields)


def unpack_observed(packed: NetworkCondition) -> tuple[Tensor, Condition | None]:
    """Invert `pack_observed`."""
    if not isinstance(packed, Condition):
        return packed, None
    fields = {name: field for name, field in packed.fields.items() if name != OBSERVED}
    return packed.fields[OBSERVED].values, Condition(fields)
