"""Text as a condition, for an encoder that is learned with the model."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import pandas as pd
import torch

from backdrift.conditioning import ConditionField
from backdrift.conditioning.encoder import FieldSpec
from backdrift.data.fields.base import Field
from backdrift.runtime.errors import require
from backdrift.runtime.logging import logger

type TextUnit = Literal["words", "characters"]

PADDING = -1
MAX_LENGTHS = frozendict(words=128, characters=2048)
MAX_TOKEN_COUNT = 20_000
MAX_LISTED_TOKENS = 5

_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_IDEOGRAPHS}]|[^\W{_IDEOGRAPHS}]+|[^\w\s.,;:!?\"']")
"""Scripts that have no spaces are split into characters. Symbols count, but not punctuation."""


@dataclass(frozen=True, eq=False)
class TextField(Field):
    """Text as lower-case words, or as its exact characters. An empty string is absent.

    Attributes:
        tokens: The vocabulary.
        length: The most tokens in one text.
    """

    unit: TextUnit
    tokens: tuple[str, ...]
    length: int

    @classmethod
    def fit(cls, name: str, given: np.ndarray, unit: TextUnit) -> Self:
        """Build the vocabulary of the strings in `given`, shape (count,)."""
        counts: Counter[str] = Counter()
        longest = 0
        for text in pd.unique(given):
            tokens = _split_text(text, unit)
            counts.update(tokens)
            longest = max(longest, len(tokens))
        require(counts, f"The condition {name!r} has no text.")
        # Later prompts may be longer than any here.
        length = min(2 * longest + 2, MAX_LENGTHS[unit])
        common = sorted(token for token, _ in counts.most_common(MAX_TOKEN_COUNT))
        return cls(name, unit, tuple(common), length)

    @property
    def spec(self) -> FieldSpec:
        return FieldSpec("tokens", (self.length,), len(self.tokens))

    @property
    def cell_type(self) -> str:
        return "text"

    def describe(self) -> str:
        return f"text, {len(self.tokens):,} distinct {self.unit}"

    def prepare(self, given: np.ndarray, strict: bool) -> np.ndarray:
        codes, texts = factorize_texts(self.name, given)
        indices = {token: index for index, token in enumerate(self.tokens)}
        unknown: dict[str, None] = {}
        rows = []
        for text in texts:
            tokens = _split_text(text, self.unit)
            unknown |= dict.fromkeys(token for token in tokens if token not in indices)
            rows.append([indices[token] for token in tokens if token in indices])
            require(
                rows[-1] or not text or not strict,
                f"Training saw none of the {self.unit} in the {self.name} {text[:80]!r}.",
            )
        longest = max(map(len, rows))
        if unknown:
            message = f"Training never saw {list(unknown)[:MAX_LISTED_TOKENS]} in {self.name!r}"
            require(self.unit == "words" or not strict, f"{message}.")
            logger.info(f"{message}, so such {self.unit} are ignored.")
        if longest > self.length:
            message = f"The condition {self.name!r} takes {self.length:,} {self.unit}"
            require(self.unit == "words", f"{message}, not {longest:,}.")
            logger.info(f"{message}, so longer texts are truncated.")
        padded = np.full((len(rows), min(max(longest, 1), self.length)), PADDING, np.int16)
        for index, row in enumerate(rows):
            padded[index, : len(row)] = row[: self.length]
        return padded.take(codes, axis=0)

    def encode(self, values: np.ndarray) -> ConditionField:
        tokens = torch.tensor(values).long()
        return ConditionField(tokens, tokens[:, 0] != PADDING)

    def format_values(self, values: np.ndarray) -> list[str]:
        separator = " " if self.unit == "words" else ""
        return [separator.join(self.tokens[i] for i in row[row != PADDING]) for row in values]


def factorize_texts(name: str, given: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Return each row's index among the distinct strings of the field `name`, and those strings."""
    require(
        given.ndim == 1 and all(isinstance(text, str) for text in given),
        f"The condition {name!r} takes one string for each example.",
    )
    codes, texts = pd.factorize(given)
    return codes, texts.tolist()


def _split_text(text: str, unit: TextUnit) -> list[str]:
    if unit == "characters":
        return list(text)
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())
