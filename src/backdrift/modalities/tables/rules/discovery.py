"""Discover the rules that every row of a table satisfies, and add the user's own."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from backdrift.data.sources import Source
from backdrift.data.tables.table_files import read_parts
from backdrift.modalities.tables.columns.types import ModeledColumn
from backdrift.modalities.tables.columns.values import add_unseen_numbers, read_values
from backdrift.modalities.tables.rules.base import Evidence, Rule
from backdrift.modalities.tables.rules.calendars import discover_calendars
from backdrift.modalities.tables.rules.constraints import ConstraintRule, parse_constraint
from backdrift.modalities.tables.rules.derivations import Derivation
from backdrift.modalities.tables.rules.lookups import discover_lookups
from backdrift.modalities.tables.rules.sums import SumRule, discover_sums
from backdrift.runtime.errors import require
from backdrift.runtime.logging import logger

MAX_LISTED_RULES = 40
MAX_UNLISTED_FRACTION = 0.05


def discover_rules(
    columns: Sequence[ModeledColumn],
    values: np.ndarray,
    subjects: np.ndarray | None = None,
    min_count: int = 1,
) -> tuple[Rule, ...]:
    """Return the rules that hold in every row, and that are too regular to be chance.

    Args:
        values: As a Dataset holds them, shape (rows, len(columns)).
        subjects: Each row's subject index, shape (rows,). By default each row is one subject.
        min_count: A rule stores only constants that this many subjects hold.
    """
    if subjects is not None and len(np.unique(subjects)) == len(subjects):
        subjects = None
    evidence = Evidence(columns, np.asarray(values), subjects, min_count)
    return (*discover_sums(evidence), *discover_calendars(evidence), *discover_lookups(evidence))


def parse_constraints(
    texts: Sequence[str],
    columns: Sequence[ModeledColumn],
    source: Source,
    missing_markers: Collection[str],
) -> tuple[ConstraintRule, ...]:
    """Return the user's rules, each of which must hold in every row of `source`."""
    constraints = tuple(parse_constraint(text, columns) for text in texts)
    counts, row_count = _count_source_violations(constraints, columns, source, missing_markers)
    for constraint, count in counts.items():
        require(
            not count,
            f"{count:,} of {row_count:,} rows break the constraint {constraint.describe()!r}. "
            "Correct or remove those rows, or change the constraint.",
        )
    return constraints


def _count_source_violations[RuleType: Rule](
    rules: Sequence[RuleType],
    columns: Sequence[ModeledColumn],
    source: Source,
    missing_markers: Collection[str],
) -> tuple[dict[RuleType, int], int]:
    """Return how many rows break each rule, protected numbers included, and the rows read."""
    counts = dict.fromkeys(rules, 0)
    row_count = 0
    for table in read_parts(source) if rules else ():
        extended, values = add_unseen_numbers(
            columns, table, read_values(table, columns, missing_markers)
        )
        row_count += len(table)
        for rule in rules:
            counts[rule] += rule.count_violations(extended, values)
    return counts, row_count


def log_rules(rules: Sequence[Rule]) -> None:
    """Log one line for each rule."""
    logger.info("Rules that every row satisfies, as samples will:" if rules else "No rules found.")
    for rule in rules[:MAX_LISTED_RULES]:
        logger.info(f"  {rule.describe()}")
    if len(rules) > MAX_LISTED_RULES:
        logger.info(f"  and {len(rules) - MAX_LISTED_RULES:,} more")


def select_rules_for_tuning(
    rules: Sequence[Rule],
    derivations: Sequence[Derivation],
    columns: Sequence[ModeledColumn],
    values: np.ndarray,
    source: Source,
    missing_markers: Collection[str],
) -> tuple[Rule, ...]:
    """Return the rules that new data satisfies. Refuse data that breaks one that must stay.

    Args:
        values: The rows of `source` as a Dataset holds them.
    """
    constraints: list[Rule] = [rule for rule in rules if isinstance(rule, ConstraintRule)]
    counts, _ = _count_source_violations(constraints, columns, source, missing_markers)
    derived_texts = {derivation.rule.describe() for derivation in derivations}
    kept = []
    for rule in rules:
        count = counts[rule] if rule in counts else rule.count_violations(columns, values)
        if isinstance(rule, SumRule) and rule.remainders:  # Samples use only these remainders.
            unlisted_count = replace(rule, relation="=").count_violations(columns, values)
            if unlisted_count > MAX_UNLISTED_FRACTION * len(values):
                count = unlisted_count
        message = f"{count:,} of {len(values):,} rows break the model's rule {rule.describe()!r}."
        is_fixed = isinstance(rule, ConstraintRule) or rule.describe() in derived_texts
        require(not (count and is_fixed), f"{message} Correct them, or train without `base`.")
        if count:
            logger.info(f"{message} The tuned model drops that rule.")
        else:
            kept.append(rule)
    return tuple(kept)
