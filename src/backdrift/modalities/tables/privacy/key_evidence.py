"""Judge from one column's header, text and counts whether its values identify people."""

import re
from collections.abc import Callable
from enum import IntEnum

import numpy as np

from backdrift.modalities.tables.columns.date_formats import DateFormat
from backdrift.modalities.tables.columns.number_formats import NumberFormat
from backdrift.modalities.tables.columns.types import Column, NumberColumn
from backdrift.modalities.tables.inference.identifiers import (
    are_composed_phrases,
    are_long_integers,
    are_person_names,
    has_person_header,
    is_code,
)
from backdrift.modalities.tables.inference.profile import ColumnProfile
from backdrift.modalities.tables.inference.vocabularies import (
    has_public_header,
    is_public_vocabulary,
)

MIN_KEY_VALUES = 8
MIN_REPEATED_FRACTION = 0.3
MAX_VALUE_FRACTION = 1 / 3
MAX_SINGLETON_FRACTION = 0.1
MIN_DEPENDENTS_OF_ANY_KEY = 3
MIN_MATCHING_FRACTION = 0.9
MIN_NAME_COUNT = 20
MAX_ROWS_PER_NAME = 30
SECONDS_PER_MONTH = 31 * 86_400
MIN_PERSONAL_NUMBER = 1000
"""Smaller scattered numbers may be a price list, so they need more evidence."""

_LONG_NUMBER = re.compile(r"\d(?:[-. ()/]{0,2}\d){7}|[A-Za-z]\d{6}")
_PHRASE = re.compile(r"[^\W\d]\w*([ ,.'-]+[^\W\d]\w*){1,3}|\d+\w? [^\W\d]+ .+")
_RANGE = re.compile(r"[(\[]-?[\d.]+, -?[\d.]+[)\]]|\d\d? ?(-|–|to) ?\d\d?")
_ABBREVIATION = re.compile(r"[A-Z]{2,3}")


class KeyStrength(IntEnum):
    """How certain it is that a column's values stand for people, from least to most."""

    PUBLIC_IDENTIFIER = 0
    DISTRIBUTION = 1
    IDENTIFIER = 2
    PERSON_IDENTIFIER = 3
    PERSON_NAME = 4


def measure_strength(column: Column, profile: ColumnProfile, texts: list[str]) -> KeyStrength:
    """Return how certain it is that the distinct `texts` of `column` stand for people."""
    if column.kind == "date" or is_public_vocabulary(texts):
        return KeyStrength.DISTRIBUTION
    if are_person_names(texts):
        return KeyStrength.PERSON_NAME
    has_long_numbers = _has_matching_majority(
        _LONG_NUMBER.search, texts
    ) and not NumberFormat.infer_all(texts)
    if column.kind != "identifier" and not (has_long_numbers or are_long_integers(texts)):
        return KeyStrength.DISTRIBUTION
    if has_public_header(profile.header_words):
        return KeyStrength.PUBLIC_IDENTIFIER
    return KeyStrength.PERSON_IDENTIFIER if has_person_header(profile) else KeyStrength.IDENTIFIER


def is_public_category(column: Column, profile: ColumnProfile, texts: list[str]) -> bool:
    """Return whether the header or the words outweigh a distribution like that of people."""
    if column.kind == "date":
        return False
    if has_public_header(profile.header_words) or _has_matching_majority(_RANGE.fullmatch, texts):
        return True
    return is_public_vocabulary(texts) or are_composed_phrases(texts)


def is_public_attribute(column: Column, texts: list[str]) -> bool:
    """Return whether the values could be a product's price, or a country's area or ISO code."""
    is_number = column.kind != "date" and bool(NumberFormat.infer_all(texts))
    return is_number or _has_matching_majority(_ABBREVIATION.fullmatch, texts)


def _has_matching_majority(match: Callable[[str], object], texts: list[str]) -> bool:
    return sum(map(bool, map(match, texts))) > MIN_MATCHING_FRACTION * len(texts)


def count_required_dependents(
    column: Column, profile: ColumnProfile, texts: list[str], counts: np.ndarray
) -> int | None:
    """Return how many dependents make `column` a key, or None if it cannot be one."""
    row_count = counts.sum()
    if column.kind == "identifier":
        return 0
    if 1 - len(counts) / row_count < MIN_REPEATED_FRACTION:
        return None
    if are_person_names(texts):
        return 0
    if len(counts) < MIN_KEY_VALUES or counts.max() > MAX_VALUE_FRACTION * row_count:
        return None
    required_if_scattered = int((counts == 1).mean() > MAX_SINGLETON_FRACTION)
    if isinstance(column, NumberColumn) and column.kind == "date":
        is_personal = _could_be_birth_dates(column.cell_format.parse(texts))
        return required_if_scattered if is_personal else None
    if isinstance(column, NumberColumn):
        numbers = column.cell_format.parse(texts)
    elif formats := NumberFormat.infer_all(texts):
        numbers = formats[0].parse(texts)
    else:
        return _count_required_for_text(texts, counts)
    if are_long_integers(texts):
        return 0 if _is_scattered(numbers) else 1
    if is_code(profile, numbers):
        return MIN_DEPENDENTS_OF_ANY_KEY
    is_large = np.median(abs(numbers)) >= MIN_PERSONAL_NUMBER
    if _is_scattered(numbers):
        return required_if_scattered if is_large else 2
    is_sparse = np.ptp(numbers) > MIN_PERSONAL_NUMBER + 10 * len(numbers)  # Years are not.
    return 1 if is_large and is_sparse else MIN_DEPENDENTS_OF_ANY_KEY


def _count_required_for_text(texts: list[str], counts: np.ndarray) -> int:
    """Compare the counts with those of people: many values, each with a few, similar rows."""
    if _has_matching_majority(_LONG_NUMBER.search, texts):
        return 0
    has_many_values = len(texts) >= MIN_NAME_COUNT
    has_few_rows = bool(counts.mean() <= MAX_ROWS_PER_NAME)
    is_balanced = bool(counts.std() < counts.mean())  # Locations and products have a long tail.
    match_count = sum([has_many_values, has_few_rows, is_balanced])
    if match_count == 3:
        return 0
    if match_count == 2 or (is_balanced and _has_matching_majority(_PHRASE.fullmatch, texts)):
        return 1
    return MIN_DEPENDENTS_OF_ANY_KEY


def _could_be_birth_dates(seconds: np.ndarray) -> bool:
    """Return whether distinct dates are scattered, or months apart on no regular day."""
    is_sparse = np.median(np.diff(np.sort(seconds))) > SECONDS_PER_MONTH
    return _is_scattered(seconds) or bool(
        is_sparse and DateFormat.to_times(seconds).day.nunique() > 4
    )


def _is_scattered(numbers: np.ndarray) -> bool:
    """Return whether distinct numbers are sparse and irregular, as birth dates are.

    On a scale, even a logarithmic one, adjacent gaps are similar. Random ones differ threefold.
    """
    gaps = np.diff(np.unique(numbers[np.isfinite(numbers)]))
    if len(gaps) < 2:
        return False
    return bool(np.median(gaps) >= 3 * gaps.min() and np.median(abs(np.diff(np.log(gaps)))) > 0.4)
