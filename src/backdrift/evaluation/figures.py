"""Measurements with standard errors, each beside the value that real data gets."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np


@dataclass(frozen=True)
class Figure:
    """A measurement of `count` samples. `floor` is the same measurement of real examples."""

    value: float
    stderr: float
    floor: float | None
    floor_stderr: float | None
    count: int
    meaning: str

    @classmethod
    def from_mean(cls, values: np.ndarray, floor: np.ndarray | float | None, meaning: str) -> Self:
        """Average one value for each sample. `floor` is one for each real example, or a mean."""
        stderr = float(values.std() / np.sqrt(len(values)))
        if floor is None:
            return cls(float(values.mean()), stderr, None, None, len(values), meaning)
        floor_stderr = float(np.std(floor) / np.sqrt(np.size(floor))) if np.ndim(floor) else None
        return cls(
            float(values.mean()), stderr, float(np.mean(floor)), floor_stderr, len(values), meaning
        )

    def format_cells(self) -> tuple[str, str]:
        """Return the value and the floor as text, each with its standard error."""
        return _format_cell(self.value, self.stderr), _format_cell(self.floor, self.floor_stderr)


def _format_cell(value: float | None, stderr: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.4g} ± {stderr:.2g}" if stderr else f"{value:.4g}"


@dataclass(frozen=True)
class ReportPanel:
    """Examples for the page: a picture, as a data URI, or rows of text under a header."""

    picture: str | None = None
    rows: list[list[str]] = field(default_factory=list)
    header: list[str] = field(default_factory=list)
    is_wide: bool = False


@dataclass(frozen=True)
class Findings:
    """The figures of some checks, and a warning for each failure.

    Attributes:
        has_leak: Whether protected values were found; None if no check searched for them.
        panels: Charts and examples, by heading.
    """

    figures: dict[str, Figure] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    has_leak: bool | None = None
    panels: dict[str, ReportPanel] = field(default_factory=dict)

    def merge(self, other: Findings) -> Findings:
        """Return these findings, followed by `other`."""
        has_leak = (
            other.has_leak if self.has_leak is None else bool(self.has_leak or other.has_leak)
        )
        return Findings(
            self.figures | other.figures,
            self.warnings + other.warnings,
            has_leak,
            self.panels | other.panels,
        )
