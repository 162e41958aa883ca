"""Choose the subjects by which each condition of a table is counted."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd

from backdrift.data.sources import Source
from backdrift.modalities.tables.columns.types import CategoryColumn, Column
from backdrift.modalities.tables.inference.columns import infer_columns
from backdrift.modalities.tables.inference.identifiers import are_person_names
from backdrift.modalities.tables.inference.profile import profile_table
from backdrift.modalities.tables.inference.vocabularies import is_public_vocabulary
from backdrift.modalities.tables.privacy.keys import KeyColumn, assign_subjects, find_keys
from backdrift.modalities.tables.privacy.subjects import read_subjects


def assign_field_subjects(
    source: Source, keys: Sequence[KeyColumn], columns: Sequence[Column], subjects: np.ndarray
) -> dict[str, np.ndarray]:
    """Like `assign_subjects`, but an identifier has a single subject, so no value is common."""
    assigned = assign_subjects(source, keys, [column.name for column in columns], subjects)
    identifiers = (column.name for column in columns if column.kind == "identifier")
    return assigned | dict.fromkeys(identifiers, np.zeros_like(subjects))


def infer_field_subjects(
    frame: pd.DataFrame, subjects: np.ndarray, types: Mapping[str, str]
) -> dict[str, np.ndarray]:
    """Return `assign_field_subjects`'s result for conditions that come from another source.

    Args:
        frame: Those conditions, which may have keys of their own.
        subjects: Those of the table's rows.
        types: The user's declarations for some columns of `frame`.
    """
    public_names = [name for name, kind in types.items() if kind == "category"]
    profile = profile_table(frame, public_names)
    columns, _ = infer_columns(profile, types, ())
    subject_count = len(pd.unique(subjects))
    keys = find_keys(profile, columns, set(map(profile.sample.find_name, public_names)))
    keys = [key for key in keys if key.subject_count < subject_count]
    if subject_count < len(subjects):
        keys.insert(0, KeyColumn("", subject_count=subject_count))  # The table's own key.
    elif keys:
        subjects = read_subjects(frame, keys[0].name)
    assigned = assign_field_subjects(frame, keys, columns, subjects)
    declared_names = set(map(profile.sample.find_name, types))
    names = (column.name for column in columns if _holds_names(column, declared_names))
    return assigned | dict.fromkeys(names, np.zeros_like(subjects))


def _holds_names(column: Column, declared_names: Collection[str]) -> bool:
    if not isinstance(column, CategoryColumn) or column.name in declared_names:
        return False
    texts = list(column.present_values)
    return bool(texts) and not is_public_vocabulary(texts) and are_person_names(texts)
