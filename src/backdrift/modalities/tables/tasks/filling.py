"""Fill a table's gaps so that the filled cells satisfy its rules."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from backdrift.data.sources import Source
from backdrift.data.tables.table import Table
from backdrift.data.tables.table_files import read_table
from backdrift.modalities.tables.codec import TableCodec
from backdrift.modalities.tables.columns.types import UNSEEN, CategoryColumn, ModeledColumn
from backdrift.modalities.tables.columns.values import (
    add_unseen_numbers,
    get_placeholder_index,
    read_values,
)
from backdrift.modalities.tables.inference.totals import find_totals_row
from backdrift.modalities.tables.rules.constraints import ConstraintRule
from backdrift.modalities.tables.rules.enforcement import RuleSet
from backdrift.modalities.tables.tasks.completion import complete_table
from backdrift.modalities.tables.tasks.imputation import impute_rows
from backdrift.runtime.errors import require
from backdrift.runtime.logging import logger
from backdrift.runtime.randomness import RandomStream
from backdrift.sampling.pipeline import SamplingPipeline

RETRY_DRAW_COUNTS = (2, 8, 32, 128, 256)
"""How many candidates a row that still breaks a rule gets in each round."""

MAX_DRAWS = 10_000
MAX_DRAWN_CELLS = 2**27
MAX_PLACEHOLDER_REDRAWS = 8
MAX_BATCH_CELLS = 2**22

type DrawRows = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""A `Draw` whose first argument is the index of each row, which selects its condition."""


def fill_table(
    codec: TableCodec,
    pipeline: SamplingPipeline,
    source: Source,
    rng: RandomStream,
    draws: int | None,
) -> pd.DataFrame:
    """Return `source` with its gaps filled: `draws` random completions, or else best estimates."""
    require(
        draws is None or 1 <= draws <= MAX_DRAWS,
        f"`draws={draws}` must be from 1 to {MAX_DRAWS:,}.",
    )
    table = read_table(source)
    condition_count = 1 if pipeline.condition is None else len(pipeline.condition)
    require(
        condition_count in (1, len(table)),
        f"There are {condition_count:,} conditions for {len(table):,} rows.",
    )
    copy_count = draws or 1
    require(
        copy_count == 1 or copy_count * len(table) * len(table.cells) <= MAX_DRAWN_CELLS,
        f"`draws={draws}` of this table is past the limit of {MAX_DRAWN_CELLS:,} cells. Use "
        "fewer draws, or fill the table in parts.",
    )
    columns = codec.modeled_columns
    values = read_values(table, columns, codec.missing_markers)
    gaps = _find_gaps(columns, values)
    results = _fill_gaps(codec, pipeline, table, values, gaps, rng, draws)
    return complete_table(
        table, columns, results, gaps, codec.missing_markers, codec.source_columns
    )


def _find_gaps(columns: Sequence[ModeledColumn], values: np.ndarray) -> np.ndarray:
    """Return the mask of the cells to fill. A row of totals has none."""
    pairs = zip(columns, values.T, strict=True)
    gaps = np.stack([column.is_gap(cells) for column, cells in pairs], axis=1)
    if (totals_index := find_totals_row(columns, values)) is not None:
        logger.info(f"The {'last' if totals_index else 'first'} row holds totals: not filled.")
        gaps[totals_index] = False
    if not gaps.any():
        logger.info("No modeled column has a missing cell, so the table is unchanged.")
    return gaps


def _fill_gaps(
    codec: TableCodec,
    pipeline: SamplingPipeline,
    table: Table,
    values: np.ndarray,
    gaps: np.ndarray,
    rng: RandomStream,
    draws: int | None,
) -> np.ndarray:
    """Return `impute_rows`'s result under the codec's rules. A rule can leave a gap missing."""
    if not codec.rules:
        return _impute_common_values(
            codec, pipeline, values, gaps, rng, draws, np.arange(len(values))
        )
    columns, values = add_unseen_numbers(codec.modeled_columns, table, values)
    rule_set = replace(codec.rule_set, columns=columns)
    limits = [
        len(c.values) if isinstance(c, CategoryColumn) else np.inf for c in codec.modeled_columns
    ]

    def draw_gaps(
        count: int | None, rows: np.ndarray, network_rows: np.ndarray, hidden: np.ndarray
    ) -> np.ndarray:
        known = np.where(network_rows >= limits, UNSEEN, network_rows)
        imputed = _impute_common_values(
            codec.remainder_codec, pipeline, known, hidden, rng, count, rows % len(values)
        )
        return np.where(hidden, imputed[0], network_rows)

    results = np.tile(values, (draws or 1, 1))
    all_gaps = np.tile(gaps, (draws or 1, 1))
    needs_solving = (rule_set.hide_remainders(all_gaps) != all_gaps).any(1)
    unsatisfied = []
    for is_member in (all_gaps.any(1) & ~needs_solving, needs_solving):
        for rows in _split_rows(np.flatnonzero(is_member), values.shape[1]):
            first_draw = partial(draw_gaps, 1 if draws else None, rows)
            filled = rule_set.complete_rows(first_draw, results[rows], all_gaps[rows], rng)
            if not draws:  # The boundary is closer to the best estimate than a random draw is.
                rule_set.force_orders(filled, all_gaps[rows])
            pending = _retry_rows(
                rule_set, partial(draw_gaps, 1), rows, filled, all_gaps[rows], rng
            )
            unsatisfied += rows[pending].tolist()
            results[rows] = filled
    violations = rule_set.find_violations(results[unsatisfied], all_gaps[unsatisfied])
    _report_violations(rule_set, violations, np.array(unsatisfied, int) % len(values))
    return np.where(results >= limits, UNSEEN, results).reshape(-1, *values.shape)


def _report_violations(rule_set: RuleSet, violations: np.ndarray, row_indices: np.ndarray) -> None:
    """Raise an InputError for a broken constraint, and log each broken discovered rule.

    Args:
        violations: Shape (len(row_indices), len(rule_set.rules)).
    """
    for rule, is_broken in zip(rule_set.rules, violations.T, strict=True):
        rows = np.unique(row_indices[is_broken])
        if len(rows):
            message = (
                f"The given cells of {len(rows):,} rows, first row {rows[0] + 1}, leave no "
                f"completion that satisfies {rule.describe()!r}."
            )
            # New data can contradict a discovered rule, but never the user's own.
            require(not isinstance(rule, ConstraintRule), message)
            logger.info(f"{message} They are filled without that rule.")


def _impute_common_values(
    codec: TableCodec,
    pipeline: SamplingPipeline,
    values: np.ndarray,
    gaps: np.ndarray,
    rng: RandomStream,
    draws: int | None,
    condition_indices: np.ndarray,
) -> np.ndarray:
    """Like `impute_rows`, but redraw each drawn placeholder or, failing that, estimate it."""
    results = impute_rows(codec, pipeline, values, gaps, rng, draws, condition_indices)
    if not draws:
        return results
    placeholders = np.array([get_placeholder_index(column) for column in codec.modeled_columns])
    rows = np.where(gaps, results, values).reshape(-1, values.shape[1])
    pending = np.tile(gaps, (draws, 1))
    tiled_indices = np.tile(condition_indices, draws)
    for count in [*[1] * MAX_PLACEHOLDER_REDRAWS, None]:
        pending &= rows == placeholders
        if not pending.any():
            break
        redrawn = impute_rows(codec, pipeline, rows, pending, rng, count, tiled_indices)
        rows[pending] = redrawn[0][pending]
    return rows.reshape(results.shape)


def _split_rows(rows: np.ndarray, cells_per_row: int) -> list[np.ndarray]:
    size = max(MAX_BATCH_CELLS // cells_per_row, 1)
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _retry_rows(
    rule_set: RuleSet,
    draw_rows: DrawRows,
    row_indices: np.ndarray,
    filled: np.ndarray,
    gaps: np.ndarray,
    rng: RandomStream,
) -> np.ndarray:
    """Redraw in place the rows of `filled` that break a rule, and return those that still do.

    Args:
        row_indices: What `draw_rows` takes for each row of `filled`.
    """
    is_invalid = rule_set.find_violations(filled, gaps).any(1)
    for count in RETRY_DRAW_COUNTS:
        for rows in _split_rows(np.flatnonzero(is_invalid), count * filled.shape[1]):
            repeated = rows.repeat(count)
            draw = partial(draw_rows, row_indices[repeated])
            candidates = rule_set.complete_rows(draw, filled[repeated], gaps[repeated], rng)
            if count == RETRY_DRAW_COUNTS[-1]:
                rule_set.force_orders(candidates, gaps[repeated])
            valid = np.flatnonzero(~rule_set.find_violations(candidates, gaps[repeated]).any(1))
            repaired, first_indices = np.unique(repeated[valid], return_index=True)
            filled[repaired] = candidates[valid[first_indices]]
            is_invalid[repaired] = False
    return np.flatnonzero(is_invalid)
