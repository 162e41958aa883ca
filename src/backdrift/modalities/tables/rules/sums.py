"""Rules that compare a column with a sum of others. An order is a sum with one term."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from backdrift.data.dataset import iterate_chunks
from backdrift.modalities.tables.columns.types import ModeledColumn, NumberColumn
from backdrift.modalities.tables.columns.values import convert_to_numbers, is_numeric
from backdrift.modalities.tables.rules.base import MAX_CANDIDATES, Evidence, Rule, compute_threshold

MAX_REMAINDERS = 32
MIN_COMMON_FRACTION = 0.98
"""A remainder is few-valued if its common values cover this fraction of the rows."""

MAX_REMAINDER_SPREAD = 0.3
"""The largest standard deviation of a remainder, relative to that of the total."""

MIN_SPARE_ROWS = 10
"""A regression needs this many more complete rows than columns."""

MIN_T_STATISTIC = 4
SIGNIFICANT_DIGITS = 10
SCREENING_ROW_COUNT = 64


@dataclass(frozen=True, eq=False)
class SumRule(Rule):
    """The first column equals a weighted sum of the others plus a remainder.

    A row in which one of the columns is missing satisfies the rule.

    Attributes:
        relation: "=" if the remainder is one of `remainders`; else ">=" or ">", against zero.
        remainders: The remainder's common values, ascending, if it has few. Samples use these.
    """

    weights: tuple[float, ...]
    relation: str = ">="
    remainders: tuple[float, ...] = ()

    def compute_base(self, columns: Sequence[ModeledColumn], values: np.ndarray) -> np.ndarray:
        """Return the weighted sum for each row."""
        terms = zip(self.weights, self.find_indices(columns)[1:], strict=True)
        return np.sum([w * convert_to_numbers(columns[i], values[:, i]) for w, i in terms], axis=0)

    def compute_remainder(self, columns: Sequence[ModeledColumn], values: np.ndarray) -> np.ndarray:
        """Return the remainder for each row, without floating-point error."""
        indices = self.find_indices(columns)
        total = convert_to_numbers(columns[indices[0]], values[:, indices[0]])
        decimals = count_decimals([columns[index] for index in indices])
        return np.asarray(np.round(total - self.compute_base(columns, values), decimals) + 0.0)

    def is_satisfied(self, columns: Sequence[ModeledColumn], values: np.ndarray) -> np.ndarray:
        remainder = self.compute_remainder(columns, values)
        if self.relation == "=":
            return np.isnan(remainder) | np.isin(remainder, self.remainders)
        return ~(remainder <= 0 if self.relation == ">" else remainder < 0)


def count_decimals(columns: Sequence[ModeledColumn]) -> int:
    """Return the decimal places to which a sum of these columns is exact."""
    marginals = [column.marginal for column in columns if isinstance(column, NumberColumn)]
    magnitude = max((max(-m.low, m.high) for m in marginals), default=1) or 1
    decimals = SIGNIFICANT_DIGITS - math.ceil(math.log10(magnitude))
    return max([decimals, *(m.decimals for m in marginals if all(m.step for m in marginals))])


def compute_violation_rate(high: np.ndarray, low: np.ndarray) -> float:
    """Return the probability of `high < low` if the two were independent."""
    is_present = ~np.isnan(high + low)
    smaller_counts = np.sort(high[is_present]).searchsorted(low[is_present])
    return float(smaller_counts.sum() / max(is_present.sum(), 1) ** 2)


def discover_sums(evidence: Evidence) -> list[SumRule]:
    """Return sums, then the orders that do not follow from a sum or from other orders."""
    indices = [index for index, column in enumerate(evidence.columns) if is_numeric(column)]
    if len(indices) < 2:
        return []
    columns = [evidence.columns[index] for index in indices]
    numbers = np.stack(
        [convert_to_numbers(evidence.columns[i], evidence.sample[:, i]) for i in indices], 1
    )
    sums = list(_discover_totals(evidence, columns, numbers))
    return sums + _discover_orders(evidence, columns, numbers, sums)


def _discover_totals(
    evidence: Evidence, columns: list[ModeledColumn], numbers: np.ndarray
) -> Iterator[SumRule]:
    """Regress each column on those of smaller magnitude, and try the rounded coefficients."""
    is_complete = np.ones(len(numbers), bool)
    indices: list[int] = []
    for index in np.argsort(np.isnan(numbers).sum(0), kind="stable"):
        remaining = is_complete & ~np.isnan(numbers[:, index])
        if remaining.sum() >= len(indices) + MIN_SPARE_ROWS and np.ptp(numbers[remaining, index]):
            is_complete = remaining
            indices.append(index)
    if len(indices) < 2:
        return
    numbers = numbers[is_complete]
    indices.sort(key=lambda index: abs(numbers[:, index]).mean())
    numbers = numbers[:, indices]
    scales = numbers.std(0)
    correlations = np.corrcoef(numbers.T) + 1e-12 * np.eye(len(indices))
    terms = [0]
    for total in range(1, len(indices)):
        inverse = np.linalg.inv(correlations[np.ix_(terms, terms)])
        slopes = inverse @ correlations[terms, total]
        variance = abs(1 - slopes @ correlations[terms, total]) / len(numbers)
        is_significant = slopes**2 > MIN_T_STATISTIC**2 * variance * inverse.diagonal()
        rounded = np.round(slopes * scales[total] / scales[terms]) * is_significant
        rule = None
        for weights in np.unique([rounded * (abs(rounded) == 1), rounded], axis=0):
            used = np.array(terms)[weights != 0]
            remainder = numbers[:, total] - numbers[:, used] @ weights[weights != 0]
            if not rule and remainder.std() < MAX_REMAINDER_SPREAD * scales[total]:
                names = tuple(columns[indices[index]].name for index in (total, *used[::-1]))
                rule = _fit_sum(
                    evidence, SumRule("", names, tuple(weights[weights != 0][::-1].tolist()))
                )
        if rule:
            yield rule
        if not rule or len(rule.remainders) != 1:  # An exact total would make the terms collinear.
            terms.append(total)


def _fit_sum(evidence: Evidence, rule: SumRule) -> SumRule | None:
    """Return the candidate `rule` with its relation and remainders, if it holds in every row."""
    screened = rule.compute_remainder(evidence.columns, evidence.sample)
    if (screened < 0).any() and len(np.unique(screened)) > MAX_REMAINDERS + 1:
        return None
    remainder = _compute_all_remainders(evidence, rule)
    distinct, codes = np.unique(remainder, return_inverse=True)
    is_present = ~np.isnan(distinct)
    is_common = is_present & (evidence.count_subjects(codes) >= evidence.min_support)
    coverage = is_common[codes].sum() / is_present[codes].sum()
    is_few = is_common.sum() <= MAX_REMAINDERS and coverage >= MIN_COMMON_FRACTION
    remainders = tuple(distinct[is_common].tolist()) if is_few else ()
    # The p-value: each subject's remainder falls in so narrow a range by chance.
    score = evidence.count_subjects_in(is_present[codes]) * -math.log(MAX_REMAINDER_SPREAD)
    if score < compute_threshold(len(evidence.columns) ** len(rule.weights[:3]) * 8):
        return None
    is_exact = is_few and coverage == 1
    if not (is_exact and len(remainders) == 1) and len(rule.weights) == 1 and rule.weights != (1,):
        return None
    if not is_exact and (distinct[0] < 0 or len(rule.weights) == 1):
        return None
    return _add_description(
        replace(rule, relation="=" if is_exact else ">=", remainders=remainders)
    )


def _compute_all_remainders(evidence: Evidence, rule: SumRule) -> np.ndarray:
    indices = rule.find_indices(evidence.columns)
    columns = [evidence.columns[index] for index in indices]
    if len(indices) == 2:
        return rule.compute_remainder(columns, evidence.values[:, indices])
    parts = iterate_chunks(evidence.values)
    return np.concatenate([rule.compute_remainder(columns, part[:, indices]) for part in parts])


def _discover_orders(
    evidence: Evidence, columns: list[ModeledColumn], numbers: np.ndarray, sums: list[SumRule]
) -> list[SumRule]:
    threshold = compute_threshold(len(columns) ** 2)
    # reaches[a, b]: the rules so far imply a >= b.
    reaches = np.eye(len(columns), dtype=bool)

    def add_order(high: int, low: int) -> None:
        reaches[reaches[:, high]] |= reaches[low]

    names = [column.name for column in columns]
    for rule in sums:
        total, *terms = map(names.index, rule.names)
        is_positive = min(rule.weights) > 0 and not (numbers[:, terms] < 0).any()
        if is_positive and min(rule.remainders, default=0) >= 0:
            for term in terms:
                add_order(total, term)
    orders = []
    budget = MAX_CANDIDATES
    for high, low in _screen_orders(numbers):
        if reaches[high, low] or reaches[low, high]:
            continue
        if (columns[high].kind == "date") != (columns[low].kind == "date"):
            continue
        rate = compute_violation_rate(numbers[:, high], numbers[:, low])
        information = -math.log1p(-min(rate, 0.5))
        if len(evidence.values) * information < threshold:
            continue
        if (budget := budget - 1) < 0:
            break
        rule = SumRule("", (names[high], names[low]), (1.0,))
        remainder = _compute_all_remainders(evidence, rule)
        score = evidence.count_subjects_in(~np.isnan(remainder)) * information
        if score > threshold and (min_remainder := np.nanmin(remainder)) >= 0:
            is_strict = (
                min_remainder
                and evidence.count_subjects_in(remainder == min_remainder) >= evidence.min_support
            )
            orders.append(_add_description(replace(rule, relation=">" if is_strict else ">=")))
            add_order(high, low)
    return orders


def _screen_orders(numbers: np.ndarray) -> list[tuple[int, int]]:
    """Return the (high, low) pairs of overlapping columns in order, closest first."""
    frame = pd.DataFrame(numbers)
    overlaps = frame.min().to_numpy()[:, None] < frame.max().to_numpy()
    head = numbers[:SCREENING_ROW_COUNT]
    pairs = []
    for high in range(numbers.shape[1]):
        lows = np.flatnonzero(overlaps[high] & ~(head[:, [high]] < head).any(0))
        differences = numbers[:, [high]] - numbers[:, lows]
        means = np.nansum(differences, axis=0) / (~np.isnan(differences)).sum(0).clip(1)
        is_ordered = ~(differences < 0).any(0) & (means > 0)
        pairs += [(means[i], high, int(lows[i])) for i in np.flatnonzero(is_ordered)]
    return [(high, low) for _, high, low in sorted(pairs)]


def _add_description(rule: SumRule) -> SumRule:
    terms = [
        f"{'-' if weight < 0 else '+'} {'' if abs(weight) == 1 else f'{abs(weight):g} * '}{name}"
        for weight, name in zip(rule.weights, rule.names[1:], strict=True)
    ]
    text = f"{rule.names[0]} {rule.relation} {' '.join(terms).removeprefix('+ ')}"
    if len(rule.remainders) > 1 or (rule.remainders and rule.relation != "="):
        amounts = f"one of {len(rule.remainders)} amounts"
        text += f" + {amounts}" if rule.relation == "=" else f", usually by {amounts}"
    elif any(rule.remainders):
        text += f" + {rule.remainders[0]:.12g}".replace("+ -", "- ")
    return replace(rule, text=text)
