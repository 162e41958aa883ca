"""Remove from a table's columns every value that too few subjects hold."""

from dataclasses import replace

import numpy as np
import pandas as pd

from backdrift.data.tables.table import Table
from backdrift.modalities.tables.columns.bins import count_subjects
from backdrift.modalities.tables.columns.cells import factorize_cells
from backdrift.modalities.tables.columns.marginal import Marginal
from backdrift.modalities.tables.columns.number_formats import NumberFormat
from backdrift.modalities.tables.columns.patterns import fit_patterns
from backdrift.modalities.tables.columns.types import (
    CategoryColumn,
    Column,
    ModeledColumn,
    NumberColumn,
    PlaceholderColumn,
)
from backdrift.modalities.tables.inference.identifiers import (
    are_long_integers,
    are_person_names,
    is_code,
)
from backdrift.modalities.tables.inference.profile import ColumnProfile
from backdrift.modalities.tables.inference.vocabularies import is_public_vocabulary

RARE_VALUE_TEXT = "<rare>"
MAX_OMITTED_FRACTION = 0.05
"""Numbers are no category if rare ones fill a larger fraction of the rows."""

MIN_VALUES_PER_SUBJECT = 0.8
"""With this many values for each subject, a column names its subjects."""


def revise_kind(
    column: ModeledColumn,
    profile: ColumnProfile,
    values: np.ndarray,
    subjects: np.ndarray,
    min_count: int,
) -> str | None:
    """Return the kind that suits `column` better once its subjects are known, or None.

    Args:
        values: The column in a Dataset, with each row's subject in `subjects`.
    """
    is_present = ~column.is_gap(values)
    if not profile.texts or is_public_vocabulary(profile.texts):
        return None
    subject_count = len(pd.unique(subjects[is_present]))
    is_per_subject = len(profile.texts) >= MIN_VALUES_PER_SUBJECT * subject_count
    if isinstance(column, NumberColumn):
        is_repeated = is_per_subject and len(profile.texts) <= subject_count < is_present.sum()
        is_key = is_repeated and column.kind == "number" and are_long_integers(profile.texts)
        return "identifier" if is_key else None
    if are_person_names(profile.texts):
        return "identifier"
    is_rare = _find_rare_values(column, values, subjects, min_count)
    rare_fraction = is_rare[values[is_present].astype(int)].mean()
    if rare_fraction <= MAX_OMITTED_FRACTION:
        return None
    if formats := NumberFormat.infer_all(profile.texts):
        if are_long_integers(profile.texts):
            return "identifier"
        if not is_code(profile, formats[0].parse(profile.texts)):
            return "number"
    is_name = is_per_subject and subject_count >= min_count
    return "identifier" if is_name and rare_fraction > 0.5 else None


def protect_column(
    column: ModeledColumn,
    profile: ColumnProfile,
    values: np.ndarray,
    subjects: np.ndarray,
    min_count: int,
) -> Column:
    """Return `column` without the values that fewer than `min_count` subjects hold.

    The arguments are those of `revise_kind`. A column with nothing to keep is left empty.
    """
    empty = PlaceholderColumn(column.name, "string", "text")
    if isinstance(column, NumberColumn):
        is_present = np.isfinite(values)
        if len(pd.unique(subjects[is_present])) < min_count:
            return empty
        marginal = Marginal.fit(values[is_present], subjects[is_present], min_count)
        return replace(column, marginal=marginal)
    is_rare = _find_rare_values(column, values, subjects, min_count)
    if not is_rare.any():
        return column
    counts = np.bincount(values.astype(int), minlength=len(column.values))
    kept = {column.values[index]: int(counts[index]) for index in np.flatnonzero(~is_rare)}
    placeholder_index = None
    # Other dtypes cannot hold the placeholder. Their rare cells read as UNSEEN, and are skipped.
    if column.dtype == "string" and profile.element == "text":
        kept[RARE_VALUE_TEXT] = kept.get(RARE_VALUE_TEXT, 0) + int(counts[is_rare].sum())
        placeholder_index = list(kept).index(RARE_VALUE_TEXT)
    elif len(kept) == column.missing_count:
        return empty
    return replace(
        column,
        values=tuple(kept),
        counts=tuple(kept.values()),
        placeholder_index=placeholder_index,
        rare_count=int(is_rare.sum()),
    )


def _find_rare_values(
    column: CategoryColumn, indices: np.ndarray, subjects: np.ndarray, min_count: int
) -> np.ndarray:
    """Return a mask of the `column.values` that need protection. A missing value does not."""
    is_rare = count_subjects(indices, subjects, len(column.values)) < min_count
    is_rare[: column.missing_count] = False
    return is_rare


def fit_identifier(
    column: PlaceholderColumn,
    profile: ColumnProfile,
    sample: Table,
    subjects: np.ndarray,
    min_count: int,
) -> PlaceholderColumn:
    """Return `column` with the formats that `min_count` subjects share.

    Args:
        subjects: The subject of each row of `sample`.
    """
    if profile.element in ("bytes", "literal"):
        return column
    profile = profile.with_markers({"", *(column.markers or ())})
    texts, codes = factorize_cells(sample.cells[column.name])
    is_present = np.array([text not in profile.markers and text != "" for text in texts])[codes]
    rows = pd.DataFrame({"code": codes, "subject": subjects})[is_present]
    example_codes = rows.drop_duplicates("subject").code.unique()
    # A column of floats writes the identifier 7 as 7.0.
    suffix = "" if column.dtype == "string" else ".0"
    real = [text.removesuffix(suffix) for text in profile.texts]
    patterns = fit_patterns([texts[code].removesuffix(suffix) for code in example_codes], min_count)
    max_value = _get_max_integer(column, profile)
    return replace(
        column, patterns=tuple(p.exclude_values(real, max_value) for p in patterns) or None
    )


def _get_max_integer(column: PlaceholderColumn, profile: ColumnProfile) -> int | None:
    """Return the largest identifier that the dtype of the samples holds exactly."""
    if profile.element == "float":
        return 2**53
    if profile.frame_type is None or profile.element != "integer":
        return None if column.dtype == "string" else 2**63 - 1
    name = profile.frame_type.dtype.lower()
    return int(np.iinfo(name).max) if name.startswith(("int", "uint")) else 2**63 - 1
