"""What a sample is conditioned on: named fields, each of which may be absent."""

from backdrift.conditioning.condition import (
    LABEL,
    NO_LABEL,
    Condition,
    ConditionField,
    NetworkCondition,
    append_unconditional,
    merge_conditions,
)

__all__ = [
    "LABEL",
    "NO_LABEL",
    "Condition",
    "ConditionField",
    "NetworkCondition",
    "append_unconditional",
    "merge_conditions",
]
