"""Satisfy a sum or an order by construction: the network models a column's remainder instead.

`dropoff` becomes `dropoff - pickup`. The change of variables is invertible for every row, so a
likelihood bound on the remainders is one on the table, whether or not a row satisfies the rule.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from backdrift.data.dataset import iterate_chunks, sample_examples
from backdrift.modalities.tables.columns.marginal import Marginal
from backdrift.modalities.tables.columns.types import ModeledColumn, NumberColumn
from backdrift.modalities.tables.rules.base import MIN_SAMPLE_ROWS, Rule
from backdrift.modalities.tables.rules.calendars import MONTH_END, CalendarRule
from backdrift.modalities.tables.rules.constraints import ConstraintRule
from backdrift.modalities.tables.rules.sums import MAX_REMAINDER_SPREAD, SumRule, count_decimals

NEWTON_STEPS = 6
FLOAT_CELL_WIDTH = 2e-11
"""The relative width of a value's cell in a `Marginal` that has no step."""


@dataclass(frozen=True, eq=False)
class Derivation:
    """Computes the first column of `rule` from its other columns and a remainder.

    Attributes:
        marginal: The distribution of the remainder.
    """

    rule: SumRule | ConstraintRule
    marginal: Marginal

    def compute_remainders(
        self, columns: Sequence[ModeledColumn], values: np.ndarray
    ) -> np.ndarray:
        """Return each row's remainder, which is missing only where the derived column is."""
        index, column = find_target(self.rule, columns)
        remainders = values[:, index] - self._get_base(columns, values)
        if column.marginal.step or self.rule.remainders:
            return np.asarray(np.round(remainders, self._count_decimals(columns)))
        return np.asarray(remainders)

    def compute_totals(
        self, columns: Sequence[ModeledColumn], values: np.ndarray, remainders: np.ndarray
    ) -> np.ndarray:
        """Return the derived column, given the other columns in `values`."""
        _, column = find_target(self.rule, columns)
        has_terms = ~np.isnan(self.rule.compute_base(columns, values))
        totals = self._get_base(columns, values)
        totals += np.where(has_terms, self.snap_remainders(remainders), remainders)
        if self.rule.remainders and column.marginal.step:
            return np.asarray(np.round(totals, self._count_decimals(columns)))
        return column.marginal.round_to_grid(totals)

    def snap_remainders(self, remainders: np.ndarray) -> np.ndarray:
        """Return the nearest of the rule's remainders, if it lists any."""
        listed = np.array(self.rule.remainders)
        if not len(listed):
            return remainders
        nearest = listed[((listed[1:] + listed[:-1]) / 2).searchsorted(remainders)]
        return np.asarray(np.where(np.isnan(remainders), np.nan, nearest))

    def compute_cost(
        self, columns: Sequence[ModeledColumn], values: np.ndarray, row_count: int
    ) -> np.ndarray:
        """Return the nats that locate a value within a remainder's cell, if that is coarser."""
        index, column = find_target(self.rule, columns)
        remainders = values[:, index] - self._get_base(columns, values)
        width = _get_cell_width(column.marginal, values[:, index])
        cost = np.log(_get_cell_width(self.marginal, remainders)) - np.log(width)
        if self.marginal.step:
            # Nearly all of the cell's probability goes to the point on its grid.
            is_on_grid = abs(self.marginal.round_to_grid(remainders) - remainders) < width / 2
            cost = np.where(is_on_grid, 0, cost + np.log(row_count)) + np.log1p(1 / row_count)
        return np.asarray(np.nan_to_num(cost).clip(0))

    def _count_decimals(self, columns: Sequence[ModeledColumn]) -> int:
        return count_decimals([columns[index] for index in self.rule.find_indices(columns)])

    def _get_base(self, columns: Sequence[ModeledColumn], values: np.ndarray) -> np.ndarray:
        """Return the rule's base, or the derived column's median where a term is missing."""
        median = find_target(self.rule, columns)[1].marginal.compute_quantiles(np.array([0.5]))
        base = self.rule.compute_base(columns, values)
        return np.where(np.isnan(base), median, base)


def _get_cell_width(marginal: Marginal, values: np.ndarray) -> np.ndarray:
    return np.asarray(
        marginal.step + (0 if marginal.step else FLOAT_CELL_WIDTH) * abs(values) + 1e-300
    )


def find_target(rule: Rule, columns: Sequence[ModeledColumn]) -> tuple[int, NumberColumn]:
    """Return the index and the column that a derivation by `rule` computes."""
    index = rule.find_indices(columns)[0]
    column = columns[index]
    assert isinstance(column, NumberColumn)
    return index, column


def solve_for_term(
    rule: SumRule | ConstraintRule,
    columns: Sequence[ModeledColumn],
    values: np.ndarray,
    free: np.ndarray,
    bases: np.ndarray,
) -> None:
    """Set each row's widest free term so that the rule's base is `bases`, and clear its `free`.

    Args:
        bases: Shape (rows,). A row with NaN is unchanged.
    """
    terms = {
        i: c for i in rule.find_indices(columns)[1:] if isinstance(c := columns[i], NumberColumn)
    }
    is_pending = ~np.isnan(bases)
    for index in sorted(terms, key=lambda i: terms[i].marginal.low - terms[i].marginal.high):
        rows = np.flatnonzero(is_pending & free[:, index])
        marginal = terms[index].marginal
        trial = values[rows]
        for _ in range(NEWTON_STEPS):
            base = rule.compute_base(columns, trial)
            delta = 0.1 * abs(trial[:, index]) + (marginal.step or 1e-6)
            trial[:, index] += delta
            slope = (rule.compute_base(columns, trial) - base) / delta
            trial[:, index] += (bases[rows] - base) / np.where(slope == 0, np.nan, slope) - delta
        solved = marginal.round_to_grid(trial[:, index]).clip(0 if marginal.low >= 0 else None)
        rows = rows[np.isfinite(solved)]
        values[rows, index] = solved[np.isfinite(solved)]
        free[rows, index] = False
        is_pending[rows] = False


def fit_derivations(
    rules: Sequence[Rule],
    columns: Sequence[ModeledColumn],
    values: np.ndarray,
    subjects: np.ndarray,
    min_count: int,
) -> tuple[Derivation, ...]:
    """Return at most one derivation for each column, each after those of its terms."""
    ancestors = {column.name: {column.name} for column in columns}
    # A remainder in seconds would rarely lead to the right day of a month.
    monthly = (r for r in rules if isinstance(r, CalendarRule) and r.field in ("day", MONTH_END))
    excluded = {rule.names[0] for rule in monthly}
    derivations = []
    for rule in rules:
        if not isinstance(rule, SumRule | ConstraintRule) or not _is_derivable(
            rule, columns, values
        ):
            continue
        target, *terms = rule.names
        inherited = set().union(*(ancestors[term] for term in terms))
        if target in excluded or target in inherited:
            continue
        excluded.add(target)
        for names in ancestors.values():
            if target in names:
                names |= inherited
        derivation = Derivation(rule, find_target(rule, columns)[1].marginal)
        remainders = np.concatenate(
            [derivation.compute_remainders(columns, v) for v in iterate_chunks(values)]
        )
        is_present = ~np.isnan(remainders)
        marginal = Marginal.fit(remainders[is_present], subjects[is_present], min_count)
        derivations.append(replace(derivation, marginal=marginal))
    return tuple(sorted(derivations, key=lambda derived: len(ancestors[derived.rule.names[0]])))


def _is_derivable(
    rule: SumRule | ConstraintRule, columns: Sequence[ModeledColumn], values: np.ndarray
) -> bool:
    """Return whether `rule` is too tight for rejection, which keeps the column's own marginal."""
    if isinstance(rule, ConstraintRule):
        return rule.is_definition
    index = rule.find_indices(columns)[0]
    if not isinstance(columns[index], NumberColumn):
        return False
    sample = sample_examples(values, MIN_SAMPLE_ROWS)
    remainders = rule.compute_remainder(columns, sample)
    rows = ~np.isnan(remainders)
    is_tight = (
        rows.any() and remainders[rows].std() < MAX_REMAINDER_SPREAD * sample[rows, index].std()
    )
    return bool(rule.remainders or is_tight)
