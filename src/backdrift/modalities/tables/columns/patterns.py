"""Learn the format of identifiers, and generate values of it that differ from the real ones."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from string import ascii_lowercase, ascii_uppercase, digits
from typing import Self

import numpy as np

MAX_PATTERNS = 8
MIN_MODULUS = 101
MAX_RESIDUES = 1000
MAX_EXAMPLES = 2000
MIN_EXAMPLES_FOR_LITERAL = 5
NEGLIGIBLE_DENSITY = 1e-12
"""If real values are at most this fraction of a pattern's values, none needs excluding."""

_WORD = re.compile(r"([^\W_]+)")


@dataclass(frozen=True)
class IdentifierPattern:
    """A format: the values that take one character from each of `alphabets`.

    Attributes:
        weight: The fraction of identifiers that have the format.
        modulus, residues: A generated value's index has one of `residues`, and no real one's has.
    """

    alphabets: tuple[str, ...]
    weight: float
    modulus: int = 1
    residues: tuple[int, ...] = (0,)

    @property
    def capacity(self) -> int:
        """The number of distinct values that `generate_values` has at this length."""
        return math.prod(map(len, self.alphabets)) // self.modulus * len(self.residues)

    def generate_values(self, indices: np.ndarray, offset: int) -> np.ndarray:
        """Return a distinct string for each distinct index. `offset` selects the permutation."""
        capacity = self.capacity
        multiplier = capacity * 0x9E3779B97F4A7C15**4 // 2**256
        while math.gcd(multiplier, capacity) != 1:
            multiplier += 1
        indices = indices.astype(object)  # Python's integers do not overflow.
        numbers = (indices + offset) * multiplier % capacity
        residues = np.array(self.residues, dtype=object)[(numbers % len(self.residues)).astype(int)]
        numbers = numbers // len(self.residues) * self.modulus + residues
        values = np.array([str(cycle or "") for cycle in indices // capacity], dtype=object)
        for alphabet in reversed(self.alphabets):
            characters = np.array(list(alphabet), dtype=object)
            values = characters[(numbers % len(alphabet)).astype(int)] + values
            numbers //= len(alphabet)
        return values

    def exclude_values(self, texts: Sequence[str], max_value: int | None = None) -> Self:
        """Return a pattern, longer if necessary, with room for as many values and none of them.

        Args:
            max_value: For integers, a limit that values with as many digits stay below.
        """
        if max_value and len(self.alphabets) == len(str(max_value)):
            first = "".join(digit for digit in self.alphabets[0] if digit < str(max_value)[0])
            if first not in ("", self.alphabets[0]):
                return replace(self, alphabets=(first, *self.alphabets[1:])).exclude_values(texts)
        if len(texts) <= NEGLIGIBLE_DENSITY * self.capacity:
            return self
        regex = re.compile("".join(f"[{re.escape(alphabet)}]" for alphabet in self.alphabets))
        matches = list(filter(regex.fullmatch, texts))
        for candidate in self._restrict_alphabet(matches), self._restrict_residue(matches):
            if candidate.capacity >= max(1, self.weight * len(texts)):
                return candidate
        variable = [i for i, alphabet in enumerate(self.alphabets) if len(alphabet) > 1]
        end = variable[-1] + 1 if variable else len(self.alphabets)
        extra = _find_alphabet(self.alphabets[end - 1])
        longer = (*self.alphabets[:end], extra, *self.alphabets[end:])
        return replace(self, alphabets=longer).exclude_values(texts, max_value)

    def _restrict_alphabet(self, matches: Sequence[str]) -> Self:
        """Limit one position to the characters that no match has there."""
        candidates = []
        for index, alphabet in enumerate(self.alphabets):
            unused = "".join(sorted(set(alphabet) - {text[index] for text in matches}))
            alphabets = (*self.alphabets[:index], unused, *self.alphabets[index + 1 :])
            candidates.append(replace(self, alphabets=alphabets))
        return max(candidates, key=lambda pattern: pattern.capacity)

    def _restrict_residue(self, matches: Sequence[str]) -> Self:
        numbers = np.zeros(len(matches), object)
        for index, alphabet in enumerate(self.alphabets):
            ranks = np.array([alphabet.index(text[index]) for text in matches], dtype=object)
            numbers = numbers * len(alphabet) + ranks
        modulus = max(len(matches) // 3, MIN_MODULUS) | 1
        counts = np.bincount((numbers % modulus).astype(int), minlength=modulus)
        # Listing every unused residue would help to test whether a value is real.
        residues = np.flatnonzero(counts == 0)[: min(MAX_RESIDUES, 1 + modulus // 20)]
        return replace(self, modulus=modulus, residues=tuple(residues.tolist()))


def fit_patterns(examples: Sequence[str], min_count: int) -> list[IdentifierPattern]:
    """Return the formats that at least `min_count` of `examples` have, each a different subject's.

    Two values have one format if they have the same punctuation around their words.
    """
    groups = defaultdict(list)
    for text in examples[:: 1 + len(examples) // MAX_EXAMPLES]:
        parts = _WORD.split(text)
        groups[tuple(parts[::2])].append(parts)
    common = [group for group in groups.values() if len(group) >= min_count]
    common = sorted(common, key=len, reverse=True)[:MAX_PATTERNS]
    patterns = []
    for group in common:
        alphabets: list[str] = []
        for index, texts in enumerate(zip(*group, strict=True)):
            alphabets += _fit_word(texts, min_count) if index % 2 else texts[0]
        patterns.append(IdentifierPattern(tuple(alphabets), len(group) / sum(map(len, common))))
    return patterns


def _fit_word(words: Sequence[str], min_count: int) -> list[str]:
    """Return an alphabet for each position of a word of the most common length."""
    length, count = Counter(map(len, words)).most_common(1)[0]
    characters = "".join(words)
    if re.fullmatch("[0-9a-f]*|[0-9A-F]*", characters) and _is_mixed_everywhere(words):
        return ["".join(sorted(set(digits + characters)))] * length
    if count >= min_count:
        words = [word for word in words if len(word) == length]
    alphabets = []
    for index in range(length):
        used = "".join({word[min(index, len(word) - 1)] for word in words})
        is_literal = len(used) == 1 and len(words) >= max(min_count, MIN_EXAMPLES_FOR_LITERAL)
        alphabets.append(used if is_literal and used.isalpha() else _find_alphabet(used))
    if length > 1 and not any(word.startswith("0") for word in words):
        alphabets[0] = alphabets[0].removeprefix("0")
    return alphabets


def _is_mixed_everywhere(words: Sequence[str]) -> bool:
    """Return whether letters and digits alternate as in a hexadecimal number."""
    return any(re.search(r"\d\D", word) for word in words)


def _find_alphabet(characters: str) -> str:
    """Return the union of the ASCII classes of `characters`: digits, upper case and lower case."""
    classes = {
        digits if c.isdigit() else ascii_uppercase if c.isupper() else ascii_lowercase
        for c in characters
    }
    return "".join(sorted(classes))
