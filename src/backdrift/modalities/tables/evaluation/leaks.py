"""Find a table's rare values and identifiers in samples and in the model itself.

The real cells are read again: a Dataset's values hold neither identifiers nor rare categories.
"""

import math
import re
import string
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from backdrift.data.sources import Source
from backdrift.data.tables.table import Table
from backdrift.data.tables.table_files import read_table
from backdrift.evaluation.figures import Figure, Findings
from backdrift.modalities.tables.codec import TableCodec
from backdrift.modalities.tables.columns.cells import factorize_cells, parse_category
from backdrift.modalities.tables.columns.types import (
    CategoryColumn,
    Column,
    NumberColumn,
    PlaceholderColumn,
)
from backdrift.modalities.tables.fitting import DEFAULT_MIN_COUNT
from backdrift.modalities.tables.privacy.grids import find_grid_dimensions
from backdrift.modalities.tables.privacy.keys import read_key_columns
from backdrift.modalities.tables.privacy.subjects import (
    read_with_subjects,
)

MIN_EXCESS_RATE = 0.05
MIN_EXCESS_STDERRS = 3
MAX_CONSECUTIVE_GAP_RATIO = 1.15
"""Relative to a column's smallest gap. It covers months of 28 to 31 days."""
_NEXT_CHARACTER = {
    character: alphabet[(index + 1) % len(alphabet)]
    for alphabet in (string.digits, string.ascii_lowercase, string.ascii_uppercase)
    for index, character in enumerate(alphabet)
}


@dataclass(frozen=True)
class ColumnResult:
    """How one column's rare values reappear.

    Attributes:
        is_match: Whether each sample holds a rare value of the real data.
        chance_rate: The mean of `is_match` that is expected without a leak.
        stored_count: How many rare categories and extremes the model holds.
    """

    is_match: np.ndarray
    chance_rate: float
    stored_count: int


def check_leaks(codec: TableCodec, source: Source, samples: pd.DataFrame) -> Findings:
    """Compare `samples` and `codec` with the raw cells of `source`, the training data."""
    min_count = DEFAULT_MIN_COUNT if codec.min_count in (None, 1) else codec.min_count
    real_keys, subjects = _read_real_keys(codec, source)
    sample_table = read_table(samples)
    keys_by_name = dict(zip((column.name for column in codec.columns), real_keys.T, strict=True))
    has_key = subjects.max() + 1 < len(subjects)
    public_names = set() if has_key else find_grid_dimensions(codec.columns, keys_by_name)
    results = {}
    for column, keys in zip(codec.columns, real_keys.T, strict=True):
        column_min_count = 1 if column.name in public_names else min_count
        results[column] = _check_column(
            column, codec.missing_markers, keys, subjects, sample_table, column_min_count
        )
    holders = f"that fewer than {min_count} subjects have"
    identifiers = [result for column, result in results.items() if column.kind == "identifier"]
    modeled = [
        result for column, result in results.items() if not isinstance(column, PlaceholderColumn)
    ]
    figures = {
        "rare_values": _summarize_results(
            modeled, f"Fraction of cells with a real value {holders}."
        )
    }
    if identifiers:
        meaning = f"Fraction of identifiers that equal a real one {holders}."
        figures["real_identifiers"] = _summarize_results(identifiers, meaning)
    stored_count = sum(result.stored_count for result in modeled)
    meaning = f"Number of categories and extremes in the model {holders}."
    figures["stored_rare_values"] = Figure(stored_count, 0, 0, None, len(subjects), meaning)
    leaked_names = []
    for column, result in results.items():
        meaning = f"As rare_values, in this column. The model stores {result.stored_count} of them."
        figure = _summarize_results([result], meaning)
        # The chance rate has about the same standard error as the figure.
        margin = MIN_EXCESS_RATE + MIN_EXCESS_STDERRS * math.sqrt(2) * figure.stderr
        max_rate = 0 if isinstance(column, CategoryColumn) else result.chance_rate + margin
        if result.stored_count or figure.value > max_rate:
            figures[f"rare_values[{column.name}]"] = figure
            leaked_names.append(column.name)
    note = (
        f"Leak: the samples or the model hold real values {holders}, in: {', '.join(leaked_names)}."
        f" Do not share them or this report. Train again with `min_count={min_count}` and, if a"
        " subject has several rows, `entity_column`."
    )
    return Findings(figures, [note] if leaked_names else [], has_leak=bool(leaked_names))


def _summarize_results(results: Sequence[ColumnResult], meaning: str) -> Figure:
    rates = np.mean([result.is_match for result in results], axis=0)
    return Figure.from_mean(rates, float(np.mean([r.chance_rate for r in results])), meaning)


def _read_real_keys(codec: TableCodec, source: Source) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's key, shape (rows, columns), and each row's subject index."""
    is_protected = codec.min_count not in (None, 1)
    key_columns = (
        codec.key_columns if is_protected else read_key_columns(source, codec.entity_column)
    )

    def read_row_keys(table: Table) -> np.ndarray:
        keys = [_read_keys(column, codec.missing_markers, table) for column in codec.columns]
        return np.stack(keys, axis=1)

    return read_with_subjects(source, key_columns, read_row_keys)


def _read_keys(
    column: Column, missing_markers: Sequence[str], table: Table, as_decoys: bool = False
) -> np.ndarray:
    """Return a float64 for each cell: its number, a hash of its text, or NaN if it is missing.

    Args:
        as_decoys: Change each value to the next one, which matches real data only by chance.
    """
    if isinstance(column, NumberColumn):
        values = column.read(table, missing_markers)
        return column.marginal.round_to_grid(values + column.marginal.step) if as_decoys else values
    if not table.has_column(column.name):
        return np.full(len(table), np.nan)
    texts, codes = factorize_cells(table.cells[table.find_name(column.name)])
    if as_decoys:
        texts = [re.sub(r"[0-9a-zA-Z](?=\W*$)", lambda m: _NEXT_CHARACTER[m[0]], t) for t in texts]
    return np.asarray(_hash_texts(texts, missing_markers)[codes])


def _hash_texts(texts: Sequence[str], missing_markers: Sequence[str]) -> np.ndarray:
    # A tuple's hash mixes bits, so long consecutive integers stay distinct in float64.
    hashes = [
        hash((parse_category(t),)) if t and t not in missing_markers else np.nan for t in texts
    ]
    return np.array(hashes, dtype=np.float64)


def _check_column(
    column: Column,
    missing_markers: Sequence[str],
    real_keys: np.ndarray,
    subjects: np.ndarray,
    samples: Table,
    min_count: int,
) -> ColumnResult:
    cells = pd.DataFrame({"key": real_keys, "subject": subjects}).dropna()
    subject_counts = cells.groupby("key").subject.nunique()
    if isinstance(column, NumberColumn):
        subject_counts = subject_counts[~_is_consecutive(subject_counts.index.to_numpy())]
    rare_keys = subject_counts.index[subject_counts < min_count]
    is_match = np.isin(_read_keys(column, missing_markers, samples), rare_keys)
    if isinstance(column, CategoryColumn):
        # A model draws only the categories that it stores, so none matches by chance.
        stored_keys = _hash_texts(column.present_values, missing_markers)
        return ColumnResult(is_match, 0.0, int(np.isin(stored_keys, rare_keys).sum()))
    decoy_rate = np.isin(
        _read_keys(column, missing_markers, samples, as_decoys=True), rare_keys
    ).mean()
    if isinstance(column, PlaceholderColumn):
        return ColumnResult(is_match, decoy_rate, 0)
    # Hold out each subject in turn: its value matches if 1 to min_count - 1 others have it.
    shared_keys = subject_counts.index[subject_counts.between(2, min_count)]
    holdout_rate = np.isin(real_keys, shared_keys).mean()
    low = column.marginal.low
    high = column.marginal.high
    tails = {low: cells[cells.key <= low], high: cells[cells.key >= high]}
    stored_count = sum(
        bound in tail.key.to_numpy() and tail.subject.nunique() < min_count
        for bound, tail in tails.items()
    )
    return ColumnResult(is_match, max(decoy_rate, holdout_rate), stored_count)


def _is_consecutive(sorted_values: np.ndarray) -> np.ndarray:
    """Return which values have an adjacent one. Such values, like a row a day, are predictable."""
    gaps = np.diff(sorted_values, prepend=-np.inf, append=np.inf)
    return np.asarray(np.minimum(gaps[:-1], gaps[1:]) < MAX_CONSECUTIVE_GAP_RATIO * gaps.min())
