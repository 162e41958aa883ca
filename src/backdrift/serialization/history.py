"""The progress of a run, which each of its safetensors files records."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from pydantic import TypeAdapter


class ValidationRecord(NamedTuple):
    """The losses at one validation. `training_loss` is the mean since the previous one."""

    step: int
    seconds: float
    training_loss: float | None
    validation_loss: float | None


@dataclass(frozen=True)
class TrainingHistory:
    """How far a run had come when its weights were saved.

    Attributes:
        seconds: The training time up to `step`.
        validation_loss: That of the saved weights, if there is validation data.
    """

    step: int = 0
    seconds: float = 0.0
    validation_history: tuple[ValidationRecord, ...] = ()
    validation_loss: float | None = None

    @classmethod
    def from_notes(cls, notes: Mapping[str, object]) -> Self:
        """Parse the notes of a safetensors file."""
        values = {name: notes[key] for name, key in _NOTE_KEYS.items() if key in notes}
        return TypeAdapter(cls).validate_python(values)

    def to_notes(self) -> dict[str, object]:
        """Return the notes of a safetensors file."""
        return {key: getattr(self, name) for name, key in _NOTE_KEYS.items()}


_NOTE_KEYS = frozendict(
    step="step", seconds="seconds", validation_history="curve", validation_loss="held_out"
)
