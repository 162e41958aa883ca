"""The interface of a rule, and the training rows that rules are discovered from."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from backdrift.data.dataset import iterate_chunks
from backdrift.modalities.tables.columns.bins import count_subjects
from backdrift.modalities.tables.columns.types import ModeledColumn
from backdrift.runtime.randomness import RandomStream

FALSE_DISCOVERY_RATE = 1e-3
"""The probability that one search finds a rule among independent columns."""

MIN_SUPPORT = 5
"""The fewest subjects that make a value common, whatever `min_count` is."""

MAX_CANDIDATES = 1000
"""How many candidates of one kind are verified on every row."""

MAX_SAMPLE_CELLS = 2**20
MIN_SAMPLE_ROWS = 2048


@dataclass(frozen=True, eq=False)
class Rule(ABC):
    """A condition on one row. Methods take `values` as a Dataset holds them, for `columns`.

    Attributes:
        names: The columns that the rule involves.
    """

    text: str
    names: tuple[str, ...]

    def describe(self) -> str:
        """Return the rule as one line of text."""
        return self.text

    @abstractmethod
    def is_satisfied(self, columns: Sequence[ModeledColumn], values: np.ndarray) -> np.ndarray:
        """Return one boolean for each row of `values`, shape (rows, len(columns))."""

    def adjust_cells(  # noqa: B027 - rejection alone is the default
        self,
        columns: Sequence[ModeledColumn],
        values: np.ndarray,
        free: np.ndarray,
        rng: RandomStream,
    ) -> None:
        """Change cells in place to satisfy the rule, only where the mask `free` is true."""

    def find_indices(self, columns: Sequence[ModeledColumn]) -> list[int]:
        """Return the index in `columns` of each of `names`."""
        return list(map([column.name for column in columns].index, self.names))

    def count_violations(self, columns: Sequence[ModeledColumn], values: np.ndarray) -> int:
        """Return how many rows break the rule, in bounded memory."""
        return sum(
            int((~self.is_satisfied(columns, part)).sum()) for part in iterate_chunks(values)
        )


@dataclass(frozen=True)
class Evidence:
    """The training rows. A search screens `sample`, then verifies on all `values`.

    Attributes:
        subjects: Each row's subject index, from 0; None if every row is its own subject.
        min_count: The fewest subjects that hold a constant of a rule.
    """

    columns: Sequence[ModeledColumn]
    values: np.ndarray
    subjects: np.ndarray | None
    min_count: int

    @property
    def min_support(self) -> int:
        """The fewest subjects that make a value common."""
        return max(self.min_count, MIN_SUPPORT)

    @cached_property
    def sample(self) -> np.ndarray:
        """A fixed random subset of `values`, in their order."""
        size = max(MAX_SAMPLE_CELLS // len(self.columns), MIN_SAMPLE_ROWS)
        return np.asarray(
            self.values[np.sort(np.random.default_rng(0).permutation(len(self.values))[:size])]
        )

    def count_subjects(self, codes: np.ndarray) -> np.ndarray:
        """Return how many subjects hold each code, given one non-negative integer a row."""
        return np.bincount(codes) if self.subjects is None else count_subjects(codes, self.subjects)

    def count_subjects_in(self, mask: np.ndarray) -> int:
        """Return how many subjects have a row where `mask` is true."""
        return int(self.count_subjects(mask.astype(int))[1:].sum())


def compute_threshold(candidate_count: float) -> float:
    """Return the -log p-value that a rule needs, with Bonferroni's correction."""
    return math.log(max(candidate_count, 1) / FALSE_DISCOVERY_RATE)
