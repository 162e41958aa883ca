"""Rules by which a value of one column implies a value of another."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from backdrift.modalities.tables.columns.types import UNSEEN, CategoryColumn, ModeledColumn
from backdrift.modalities.tables.columns.values import get_placeholder_index
from backdrift.modalities.tables.rules.base import MAX_CANDIDATES, Evidence, Rule, compute_threshold
from backdrift.runtime.randomness import RandomStream

MAX_LISTED_KEYS = 3
MAX_CACHED_COLUMNS = 16
MIN_COVERAGE = 0.5
"""A column determines another only if its common values make up this fraction of the rows."""

RARE_KEY_FRACTION = 0.03
RARE_KEY_PENALTY = 3
"""Multiplies the threshold: between correlated columns, rare keys often lack exceptions."""


@dataclass(frozen=True, eq=False)
class LookupRule(Rule):
    """Where the first column holds one of `keys`, the second holds that key's result.

    Attributes:
        keys, results: Values as in a Dataset, so a missing number is NaN. Shape (keys,).
        is_function: Whether every common value of the first column is a key.
    """

    keys: Tensor
    results: Tensor
    is_function: bool

    def find_results(self, source_values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return whether each value is a key, and if so its result."""
        indices = pd.Index(self.keys.numpy()).get_indexer(source_values)
        return indices >= 0, self.results.numpy()[indices]

    def is_satisfied(self, columns: Sequence[ModeledColumn], values: np.ndarray) -> np.ndarray:
        source, target = self.find_indices(columns)
        is_key, expected = self.find_results(values[:, source])
        actual = values[:, target]
        if isinstance(columns[target], CategoryColumn):
            is_key &= (actual > UNSEEN) & (actual != get_placeholder_index(columns[target]))
        return np.asarray(~is_key | (actual == expected) | (np.isnan(actual) & np.isnan(expected)))

    def adjust_cells(
        self,
        columns: Sequence[ModeledColumn],
        values: np.ndarray,
        free: np.ndarray,
        rng: RandomStream,
    ) -> None:
        source, target = self.find_indices(columns)
        is_key, expected = self.find_results(values[:, source])
        rows = is_key & free[:, target]
        values[rows, target] = expected[rows]
        free[rows, target] = False


def discover_lookups(evidence: Evidence) -> list[LookupRule]:
    """Return determinations and implications, in an order in which they can be applied."""
    codes = np.stack([pd.factorize(v, use_na_sentinel=False)[0] for v in evidence.sample.T], axis=1)
    counts = [np.bincount(column) for column in codes.T]
    key_count = sum(int((count >= evidence.min_support).sum()) for count in counts)
    threshold = compute_threshold(key_count * len(counts))
    candidates = sorted(_screen_pairs(codes.astype(np.int32), counts, threshold), reverse=True)
    pairs = [(source, target) for _, source, target in candidates[:MAX_CANDIDATES]]
    # A category precedes a number, and a city precedes the state that it determines.
    is_number = [not isinstance(column, CategoryColumn) for column in evidence.columns]
    pairs.sort(key=lambda pair: (is_number[pair[0]], -len(counts[pair[0]]), pair))

    @lru_cache(MAX_CACHED_COLUMNS)
    def factorize_column(index: int) -> tuple[np.ndarray, np.ndarray]:
        value_codes, distinct = pd.factorize(evidence.values[:, index], use_na_sentinel=False)
        return value_codes, distinct

    rules = [
        rule
        for pair in pairs
        if (rule := _fit_lookup(evidence, factorize_column, *pair, threshold))
    ]
    return sorted(rules, key=lambda rule: not rule.is_function)


def _screen_pairs(
    codes: np.ndarray, counts: list[np.ndarray], threshold: float
) -> Iterator[tuple[float, int, int]]:
    """Yield (evidence, source, target) where some source values have one target value each."""
    frequencies = [count[column] for count, column in zip(counts, codes.T, strict=True)]
    information = -np.log(np.stack(frequencies, axis=1) / len(codes))
    for source, count in enumerate(counts):
        rows = np.flatnonzero(count[codes[:, source]] > 1)
        if not len(rows):
            continue
        rows = rows[np.argsort(codes[rows, source], kind="stable")]
        sizes = count[count > 1]
        starts = sizes.cumsum() - sizes
        differs = codes[rows] != codes[rows[starts]].repeat(sizes, axis=0)
        is_pure = ~np.logical_or.reduceat(differs, starts)
        scores = is_pure * information[rows[starts]] * (sizes[:, None] - 1)
        scores = np.where(is_pure.all(0), scores.sum(0), scores.max(0))
        for target in np.flatnonzero(scores > threshold / 2):
            if target != source:
                yield scores[target], source, int(target)


def _fit_lookup(
    evidence: Evidence,
    factorize: Callable[[int], tuple[np.ndarray, np.ndarray]],
    source: int,
    target: int,
    threshold: float,
) -> LookupRule | None:
    columns = evidence.columns[source], evidence.columns[target]
    key_codes, keys = factorize(source)
    result_codes, results = factorize(target)
    expected = np.empty(len(keys), int)
    expected[key_codes] = result_codes
    is_pure = np.bincount(key_codes, result_codes != expected[key_codes]) == 0
    support = evidence.count_subjects(key_codes)
    is_known = keys != get_placeholder_index(columns[0])
    is_usable = is_known & is_pure & (support >= evidence.min_count)
    is_usable &= results[expected] != get_placeholder_index(columns[1])
    is_common = is_usable & (support >= evidence.min_support)
    # The -log probability that a key's other subjects match its first one by chance.
    scores = (support - 1) * -np.log(np.bincount(result_codes) / len(key_codes))[expected]
    is_function = is_pure[is_known].all() and is_common[key_codes].mean() >= MIN_COVERAGE
    is_function = is_function and scores[is_common].sum() > threshold
    is_rare = np.bincount(key_codes) < RARE_KEY_FRACTION * len(key_codes)
    is_rare &= ~columns[0].is_gap(keys) & ~columns[1].is_gap(results[expected])
    penalty = RARE_KEY_PENALTY if isinstance(columns[0], CategoryColumn) else np.inf
    is_evident = is_common & (scores > threshold * np.where(is_rare, penalty, 1))
    is_kept = is_usable if is_function else is_evident
    if not is_kept.any():
        return None
    keys = keys[is_kept]
    results = results[expected[is_kept]]
    text = f"{columns[0].name} determines {columns[1].name}"
    if not is_function:
        text = _describe_implication(columns, keys, results)
    names = tuple(column.name for column in columns)
    return LookupRule(text, names, torch.tensor(keys), torch.tensor(results), bool(is_function))


def _describe_implication(
    columns: Sequence[ModeledColumn], keys: np.ndarray, results: np.ndarray
) -> str:
    source, target = columns
    if len(keys) > MAX_LISTED_KEYS:
        return f"{len(keys):,} values of {source.name} each imply one value of {target.name}"
    pairs = zip(_describe_cells(source, keys), _describe_cells(target, results), strict=True)
    return "; ".join(f"if {key} then {result}" for key, result in pairs)


def _describe_cells(column: ModeledColumn, values: np.ndarray) -> list[str]:
    cells = zip(column.is_gap(values), column.format(values), strict=True)
    return [f"{column.name} {'is missing' if is_gap else f'= {text}'}" for is_gap, text in cells]
