"""Find the columns that identify the people, or other entities, that rows describe."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from backdrift.data.sources import Source
from backdrift.data.tables.table import Table
from backdrift.modalities.tables.columns.cells import factorize_cells
from backdrift.modalities.tables.columns.types import Column
from backdrift.modalities.tables.inference.columns import infer_columns
from backdrift.modalities.tables.inference.profile import TableProfile, profile_table
from backdrift.modalities.tables.privacy.key_evidence import (
    MIN_KEY_VALUES,
    MIN_NAME_COUNT,
    KeyStrength,
    count_required_dependents,
    is_public_attribute,
    is_public_category,
    measure_strength,
)
from backdrift.modalities.tables.privacy.subjects import read_subjects
from backdrift.runtime.errors import InputError

MIN_COARSER_KEY_VALUES = 5
MIN_EXPECTED_CHANGES = 8
MAX_RELATIVE_CHANGES = 0.02
"""A column is constant within a key if it changes this rarely, relative to shuffled rows."""

MAX_COMPARED_CELLS = 2**18


@dataclass(frozen=True)
class KeyColumn:
    """A column whose values stand for entities that have several rows.

    Attributes:
        dependents: The other columns that are constant within each entity.
        subject_count: The number of values, plus that of rows without one.
    """

    name: str
    dependents: tuple[str, ...] = ()
    subject_count: int = 0
    strength: KeyStrength = KeyStrength.IDENTIFIER


def read_key_columns(source: Source, entity_column: str | None) -> tuple[str, ...] | None:
    """Return the columns that identify a subject of `source`; None if each row is one."""
    profile = profile_table(source)
    if entity_column is not None:
        return (profile.sample.find_name(entity_column),)
    keys: list[KeyColumn] = []
    with suppress(InputError):  # Ambiguous cells need the declarations that only training has.
        keys = find_keys(profile, infer_columns(profile, {}, ())[0])
    return (keys[0].name,) if keys else None


def find_keys(
    profile: TableProfile, columns: Sequence[Column], public_names: Collection[str] = ()
) -> list[KeyColumn]:
    """Return the keys of a table, starting with the one that best identifies its subjects.

    Args:
        columns: The unprotected result of `infer_columns`.
        public_names: Columns declared as categories: neither keys, nor evidence of one.
    """
    table = profile.sample
    profiles = {column_profile.name: column_profile for column_profile in profile.columns}
    columns = [column for column in columns if column.name not in public_names]
    if not columns:
        return []
    factorized = [_factorize_present(table, column) for column in columns]
    all_codes = np.stack([codes for _, codes in factorized], axis=1)
    candidates = []
    public_attributes: set[str] = set()
    for column, (texts, codes) in zip(columns, factorized, strict=True):
        counts = np.bincount(codes[codes >= 0])
        if not 1 < len(counts) < counts.sum():
            continue
        column_profile = profiles[column.name]
        strength = measure_strength(column, column_profile, texts)
        is_uncertain = strength == KeyStrength.DISTRIBUTION
        is_public = is_uncertain and is_public_category(column, column_profile, texts)
        required_count = count_required_dependents(column, column_profile, texts, counts)
        if required_count is None and not is_public:
            continue
        others = (columns[index] for index in _find_dependents(codes, all_codes))
        dependents = tuple(other.name for other in others if other is not column)
        if is_public:
            public_attributes.update(dependents)
        elif len(dependents) >= max(required_count or 0, int(len(counts) < MIN_KEY_VALUES)):
            subject_count = len(counts) + int((codes < 0).sum())
            key = KeyColumn(column.name, dependents, subject_count, strength)
            rank = _rank_key(key, counts)
            could_be_attribute = is_uncertain and is_public_attribute(column, texts)
            candidates.append((rank, key, could_be_attribute))
    candidates.sort(key=lambda candidate: candidate[0], reverse=True)
    return _order_keys(
        [
            key
            for _, key, could_be_attribute in candidates
            if not (could_be_attribute and key.name in public_attributes)
        ]
    )


def assign_subjects(
    source: Source, keys: Sequence[KeyColumn], names: Collection[str], subjects: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the subjects that count for each named column. `subjects` are those of `keys[0]`.

    A column that describes another entity, as a doctor's phone number does in a table of
    patients, is counted by that entity; if it describes several, by the one with fewest values.
    """
    assigned: dict[str, np.ndarray] = {}
    for key in sorted(keys, key=lambda key: key.subject_count):
        described = {key.name, *key.dependents}.intersection(names) - assigned.keys()
        key_subjects = subjects
        if described and key is not keys[0]:
            key_subjects = read_subjects(source, key.name)
        assigned |= dict.fromkeys(described, key_subjects)
    return {name: assigned.get(name, subjects) for name in names}


def _rank_key(key: KeyColumn, counts: np.ndarray) -> tuple[int, ...]:
    """Return a sort key that is largest for the likeliest subject. `counts` are rows by value."""
    return (
        key.strength > KeyStrength.PUBLIC_IDENTIFIER,
        key.strength >= KeyStrength.PERSON_IDENTIFIER or len(counts) >= MIN_NAME_COUNT,
        key.strength >= KeyStrength.IDENTIFIER,
        (1 + len(key.dependents)) * int(counts.sum()),
        key.strength,
    )


def _order_keys(ranked: Sequence[KeyColumn]) -> list[KeyColumn]:
    """Start with the coarsest personal key that contains `ranked[0]`, and drop its subdivisions.

    A patient contains orders, so the patient is the subject, whichever has more dependents.
    """
    if not ranked:
        return []
    subject = ranked[0]
    for key in sorted(ranked, key=lambda key: key.subject_count, reverse=True):
        is_coarser = MIN_COARSER_KEY_VALUES <= key.subject_count < subject.subject_count
        is_person = subject.strength >= KeyStrength.PERSON_IDENTIFIER
        min_strength = subject.strength + 1 if is_person else KeyStrength.DISTRIBUTION
        if is_coarser and key.name in subject.dependents and key.strength >= min_strength:
            subject = key
    others = (
        key
        for key in ranked
        if subject.name not in key.dependents or key.subject_count < subject.subject_count
    )
    return [subject, *(key for key in others if key is not subject)]


def _factorize_present(table: Table, column: Column) -> tuple[list[str], np.ndarray]:
    """Return the column's distinct values, and each row's index among them or -1 if missing."""
    texts, codes = factorize_cells(table.cells[column.name])
    markers = {"", *(column.markers or ()), column.missing_text}
    is_missing = np.array([text in markers for text in texts])
    indices = np.where(is_missing, -1, (~is_missing).cumsum() - 1)
    return [text for text in texts if text not in markers], indices[codes]


def _find_dependents(key_codes: np.ndarray, all_codes: np.ndarray) -> np.ndarray:
    """Return the indices of the columns that are equal in rows with one key, and not by chance.

    Args:
        all_codes: Shape (rows, columns), with -1 for a missing value, as in `key_codes`.
    """
    order = np.argsort(key_codes, kind="stable")
    keys = key_codes[order]
    pairs = np.flatnonzero((keys[1:] == keys[:-1]) & (keys[1:] >= 0))
    rng = np.random.default_rng(0)
    pairs = rng.permutation(pairs)[: MAX_COMPARED_CELLS // all_codes.shape[1]]
    first = all_codes[order[pairs]]
    second = all_codes[order[pairs + 1]]
    expected = _count_changes(first, rng.permutation(second))
    is_constant = _count_changes(first, second) <= MAX_RELATIVE_CHANGES * expected
    return np.flatnonzero(is_constant & (expected >= MIN_EXPECTED_CHANGES))


def _count_changes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.asarray(((first != second) & (first >= 0) & (second >= 0)).sum(0))
