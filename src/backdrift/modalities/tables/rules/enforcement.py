"""Turn what the network draws into rows that satisfy a table's rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from backdrift.modalities.tables.columns.types import ModeledColumn, NumberColumn
from backdrift.modalities.tables.rules.base import Rule
from backdrift.modalities.tables.rules.derivations import Derivation, find_target, solve_for_term
from backdrift.modalities.tables.rules.sums import SumRule
from backdrift.runtime.randomness import RandomStream

REFINEMENT_PASSES = 2

type Draw = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Given rows with remainders and a mask of gaps, returns rows with the gaps generated."""


@dataclass(frozen=True)
class RuleSet:
    """A table's rules. Arrays have shape (rows, len(columns)), and `gaps` marks generated cells."""

    columns: Sequence[ModeledColumn]
    rules: Sequence[Rule]
    derivations: Sequence[Derivation]

    def substitute_remainders(self, values: np.ndarray) -> np.ndarray:
        """Return the rows that the network models: each derived column holds its remainder."""
        network_rows = values.copy() if self.derivations else values
        for derivation in self.derivations:
            index, _ = find_target(derivation.rule, self.columns)
            network_rows[:, index] = derivation.compute_remainders(self.columns, values)
        return network_rows

    def restore_derived_cells(
        self, values: np.ndarray, network_rows: np.ndarray, free: np.ndarray
    ) -> None:
        """Compute the `free` derived cells of `values` in place, from their remainders."""
        for derivation in self.derivations:
            index, _ = find_target(derivation.rule, self.columns)
            totals = derivation.compute_totals(self.columns, values, network_rows[:, index])
            values[:, index] = np.where(free[:, index], totals, values[:, index])

    def hide_remainders(self, gaps: np.ndarray) -> np.ndarray:
        """Return `gaps`, and the remainders that are unknown because a term is a gap."""
        hidden = gaps.copy()
        for derivation in self.derivations:
            indices = derivation.rule.find_indices(self.columns)
            hidden[:, indices[0]] = gaps[:, indices].any(1)
        return hidden

    def complete_rows(
        self, draw: Draw, values: np.ndarray, gaps: np.ndarray, rng: RandomStream
    ) -> np.ndarray:
        """Return `values` with its gaps generated and adjusted. Rows may still break a rule."""
        hidden = self.hide_remainders(gaps)
        # The network cannot see a given total whose term is a gap. It sees the solved term instead.
        pass_count = 1 + (REFINEMENT_PASSES if (hidden != gaps).any() else 0)
        is_solved = np.zeros_like(gaps)
        completed = values
        for _ in range(pass_count):
            network_rows = draw(self.substitute_remainders(completed), hidden & ~is_solved)
            completed = np.where(gaps, network_rows, values)
            free = gaps.copy()
            self.restore_derived_cells(completed, network_rows, free)
            for rule in self.rules:
                rule.adjust_cells(self.columns, completed, free, rng)
            is_solved = self._solve_given_totals(completed, network_rows, gaps, free)
            self.restore_derived_cells(completed, network_rows, free)
        return completed

    def _solve_given_totals(
        self, values: np.ndarray, network_rows: np.ndarray, gaps: np.ndarray, free: np.ndarray
    ) -> np.ndarray:
        """Solve for one term of each given derived cell, and return the mask of solved cells."""
        was_free = free.copy()
        for derivation in reversed(self.derivations):
            index, _ = find_target(derivation.rule, self.columns)
            is_given = ~gaps[:, index] | (was_free & ~free)[:, index]
            bases = np.where(
                is_given,
                values[:, index] - derivation.snap_remainders(network_rows[:, index]),
                np.nan,
            )
            solve_for_term(derivation.rule, self.columns, values, free, bases)
        return was_free & ~free

    def force_orders(self, values: np.ndarray, gaps: np.ndarray) -> None:
        """Move gaps in place to the boundary of each inequality that they break."""
        for rule in self.rules:
            if not isinstance(rule, SumRule) or rule.relation == "=":
                continue
            index = rule.find_indices(self.columns)[0]
            column = self.columns[index]
            if isinstance(column, NumberColumn):
                margin = column.marginal.step if rule.relation == ">" else 0
                rows = ~rule.is_satisfied(self.columns, values) & gaps[:, index]
                values[rows, index] = rule.compute_base(self.columns, values[rows]) + margin
                is_satisfied = rule.is_satisfied(self.columns, values)
                bases = np.where(is_satisfied, np.nan, values[:, index] - margin)
                solve_for_term(rule, self.columns, values, gaps.copy(), bases)

    def find_violations(self, values: np.ndarray, gaps: np.ndarray) -> np.ndarray:
        """Return where a generated cell takes part in a broken rule: shape (rows, len(rules))."""
        violations = np.empty((len(values), len(self.rules)), bool)
        for index, rule in enumerate(self.rules):
            has_gap = gaps[:, rule.find_indices(self.columns)].any(1)
            violations[:, index] = has_gap & ~rule.is_satisfied(self.columns, values)
        return violations

    def is_in_range(self, values: np.ndarray, gaps: np.ndarray) -> np.ndarray:
        """Return whether a row's generated numbers lie within their columns' ranges."""
        is_checked = gaps.copy()
        for derivation in self.derivations:  # The latest given start has its end past the range.
            indices = derivation.rule.find_indices(self.columns)
            is_checked[:, indices[0]] = gaps[:, indices].all(1)
        is_outside = np.zeros(len(values), bool)
        for index, column in enumerate(self.columns):
            if isinstance(column, NumberColumn):
                low = column.marginal.low
                high = column.marginal.high
                cells = values[:, index]
                is_outside |= is_checked[:, index] & ((cells < low) | (cells > high))
        return ~is_outside
