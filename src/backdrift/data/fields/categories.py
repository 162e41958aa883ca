"""Categories as a condition."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch

from backdrift.conditioning import ConditionField
from backdrift.conditioning.encoder import FieldSpec
from backdrift.data.fields.base import Field
from backdrift.runtime.errors import require
from backdrift.runtime.logging import logger

ABSENT = -1
MAX_CATEGORIES = 10_000
MAX_LISTED_CATEGORIES = 20
MIN_FOLDED_LENGTH = 3


@dataclass(frozen=True, eq=False)
class CategoryField(Field):
    """One of a few names. An empty string is absent.

    Attributes:
        counts: How many training examples each of `categories` has.
    """

    categories: tuple[str, ...]
    counts: tuple[int, ...]

    @classmethod
    def fit(cls, name: str, given: np.ndarray) -> Self:
        """Count the distinct strings of `given`, shape (count,)."""
        counts = Counter(filter(None, given.tolist()))
        spellings: dict[str | float, str] = {}
        for text, _ in counts.most_common():  # Short codes, such as "a" and "A", keep their case.
            usual = spellings.setdefault(_normalize(text), text)
            if usual != text and len(text) >= MIN_FOLDED_LENGTH:
                counts[usual] += counts.pop(text)
        require(counts, f"The condition {name!r} has no value.")
        require(
            len(counts) <= MAX_CATEGORIES,
            f"The condition {name!r} is past the limit of {MAX_CATEGORIES:,} categories.",
        )
        categories = tuple(sorted(counts))
        return cls(name, categories, tuple(counts[category] for category in categories))

    @property
    def spec(self) -> FieldSpec:
        return FieldSpec("category", symbol_count=len(self.categories))

    @property
    def cell_type(self) -> str:
        return "category"

    def describe(self) -> str:
        return f"{len(self.categories):,} categories"

    def prepare(self, given: np.ndarray, strict: bool) -> np.ndarray:
        require(
            given.ndim == 1, f"The condition {self.name!r} has shape {given.shape}, not (count,)."
        )
        exact = {category: index for index, category in enumerate(self.categories)}
        normalized = {_normalize(category): index for category, index in exact.items()}
        codes, distinct = pd.factorize(given, use_na_sentinel=False)
        texts = ["" if pd.isna(value) else str(value) for value in distinct]
        indices = [exact.get(text, normalized.get(_normalize(text), ABSENT)) for text in texts]
        if unknown := [t for t, index in zip(texts, indices, strict=True) if t and index == ABSENT]:
            message = f"The condition {self.name!r} has no category {unknown[0]!r}"
            listed = ", ".join(self.categories[:MAX_LISTED_CATEGORIES])
            require(not strict, f"{message}. It has {len(self.categories):,}: {listed}.")
            logger.info(f"{message}, so examples with a new one count as not having the field.")
        return np.asarray(np.array(indices, np.int64)[codes])

    def encode(self, values: np.ndarray) -> ConditionField:
        indices = torch.tensor(values)
        return ConditionField(indices.clamp(min=0), indices != ABSENT)

    def format_values(self, values: np.ndarray) -> list[str]:
        return ["" if index == ABSENT else self.categories[index] for index in values.tolist()]


def _normalize(text: str) -> str | float:
    """Return what the spellings of one category share: "1.0" is 1, and "Red" is "red"."""
    with suppress(ValueError):
        return float(text)
    return text.strip().casefold()
