"""Tell identifiers and codes from measures. A header only decides what the values leave open."""

import re
from collections.abc import Sequence

import numpy as np
lazy from scipy.stats import binom

from backdrift.modalities.tables.inference.profile import ColumnProfile
from backdrift.modalities.tables.inference.vocabularies import (
    are_calendar_values,
    has_public_header,
)

MIN_LONG_DIGITS = 7
MAX_UNLABELED_MEASURE_DIGITS = 8
MIN_CODE_DIGITS = 5
MAX_UNIFORM_PROBABILITY = 0.001

# These match `ColumnProfile.header_words`.
_PERSONAL = re.compile(
    r"\b(e ?mail|(tele)?phone|ssn|iban|passport|password)( (no|number|address))?( ?\d)?$"
    r"|(sur|user ?|first ?|last ?|full ?|given ?|^)name$"
)
_IDENTIFYING = re.compile(
    r"(\b(id|uuid|guid|key|name|address|serial|mobile|token|mrn|(tele)?phone|ssn|iban|passport)"
    r"|(customer|client|patient|user|employee|account|person|member|student)( ?id)?"
    r"|beneficiary|borrower|cardholder|doctor|physician|applicant|tenant)"
    r"( (no|nr|num|number))?( ?\d)?$|^id "
)
_KEY_HEADER = re.compile(
    r"\b(id|uuid|guid|key|ssn|iban|mrn|passport|password|pin|ref|reference)\b|\b(no|nr|num|number)$"
    r"|(customer|client|patient|user|employee|account|person|member|student)id\b"
)
_PERSON_HEADER = re.compile(
    r"(customer|client|patient|user|employee|person|member|student) ?(id|name|no|number)?$"
)
_ACCOUNT = re.compile(r"acc(oun)?t|card|phone|tel|fax|policy|licen[cs]e|code|number|serial")
_CODE = re.compile(r"\b(code|zip|zipcode|postcode|postal)\b")
_TIME = re.compile(r"time|date|year|stamp|epoch")
_RATE = re.compile(r"\w per \w")
_MEASURE_PHRASE = re.compile(r"\w (on|of|in|as|since|with) \w")
_MEASURE = re.compile(
    r"\b(age|amount|area|average|avg|balance|budget|bytes|cost|count|days|gdp|hours|income|mean"
    r"|minutes|population|price|profit|revenue|salary|sales|size|spend|total|turnover|views|visits"
    r"|volume|wage|worth)s?\b|\w value$"
)

_GIVEN_NAME_LIST = (
    "aaron adam ahmed aisha alan alex alexander ali alice amanda amy ana andrea andrew angela ann "
    "anna anne anthony antonio ashley barbara ben benjamin betty bob brian carl carlos carol "
    "charles chen chloe chris christopher claire dan daniel dave david deborah diana diego donald "
    "donna edward elena elizabeth emily emma eric eva eve fatima frank gary george giulia grace "
    "hannah hans heather helen henry hiroshi ian ines isabel ivan jack jacob james jan jane jason "
    "jean jeffrey jennifer jessica joe john jonathan jose joseph joshua juan julia julie justin "
    "karen kate kelly kenneth kevin kimberly laura lauren lena leo liam linda lisa lucas lucy "
    "luis margaret maria marie mark mary matthew mei melissa mia michael michelle mike mohammed "
    "nancy nicholas nicole nina noah olga oliver olivia omar oscar patricia patrick paul pedro "
    "peter pierre priya rachel raj rebecca richard robert ronald rosa ruth ryan sam samuel sandra "
    "sara sarah scott sofia sophie stephanie stephen steven susan thomas timothy tom victor wei "
    "william yuki zoe "
)
_SURNAME_LIST = (
    "adams ahmad allen anderson bailey baker becker bernard campbell carter chang choi clark "
    "cohen collins cruz davies davis diaz dubois edwards evans fernandez ferrari fischer flores "
    "garcia gomez gonzalez gupta haddad harris hernandez hoffmann huang hughes ivanov jackson "
    "jansen johnson jones kaur khan kim kobayashi kowalski kumar lee lewis li liu lopez martin "
    "martinez mensah meyer miller mitchell moore morris mueller muller murphy müller nakamura "
    "nelson nguyen novak okafor patel perez petrov phillips ramirez reyes rivera roberts robinson "
    "rodriguez rossi sanchez santos sato schmidt schneider sharma silva singh smith stewart "
    "tanaka taylor thompson torres tran turner wagner walker wang watanabe weber williams wilson "
    "wright wu yang yilmaz zhang zhao "
)
_PERSON_WORDS = frozenset((_GIVEN_NAME_LIST + _SURNAME_LIST + "person patient employee").split())
MIN_NAME_FRACTION = 0.25
MAX_REUSED_WORDS = 30
MAX_WORDS_PER_PHRASE = 0.75
"""Distinct words over distinct phrases. Names have a ratio between 1 and 2."""


def are_person_names(texts: Sequence[str]) -> bool:
    """Return whether many distinct `texts` have a common name, or read like `patient 7`."""
    examples = [re.findall(r"[^\W\d_]+", text.lower()) for text in texts[:1000]]
    count = sum(len(words) <= 4 and not _PERSON_WORDS.isdisjoint(words) for words in examples)
    return count >= max(3, MIN_NAME_FRACTION * len(examples)) and not are_calendar_values(texts)


def are_composed_phrases(texts: Sequence[str]) -> bool:
    """Return whether distinct `texts` combine a few words, none a name, as `Oak Desk` does."""
    words = {word for text in texts for word in re.findall(r"[^\W_]+", text.lower())}
    is_reused = len(words) <= min(MAX_REUSED_WORDS, MAX_WORDS_PER_PHRASE * len(texts))
    # The lists of names cover only the Latin script, so other words may be names.
    is_latin = all(re.fullmatch("[a-z]{2,}", word) for word in words)
    return is_reused and is_latin and _PERSON_WORDS.isdisjoint(words)


def has_person_header(column: ColumnProfile) -> bool:
    """Return whether the header says that the values stand for people, as in `patient_id`."""
    return bool(_PERSON_HEADER.search(column.header_words))


def are_long_integers(texts: Sequence[str]) -> bool:
    """Return whether all `texts` have more digits than a measure usually does."""
    return all(len(text) > MAX_UNLABELED_MEASURE_DIGITS and text.isdecimal() for text in texts)


def has_key_header(column: ColumnProfile) -> bool:
    """Return whether the header says outright that the values are keys, as in `order_id`."""
    return bool(_KEY_HEADER.search(column.header_words))


def has_identifying_header(column: ColumnProfile, has_few_values: bool) -> bool:
    """Return whether the header suggests personal data or keys."""
    words = column.header_words
    is_personal = _PERSONAL.search(words) and len(column.texts) > 2
    return bool(is_personal or (_IDENTIFYING.search(words) and not has_few_values))


def is_text_identifier(column: ColumnProfile, has_few_values: bool) -> bool:
    """Return whether text is names, e-mail addresses or keys, however often they repeat."""
    email_count = sum("@" in text and "." in text for text in column.texts)
    if email_count > len(column.texts) / 2:
        return True
    is_public = has_public_header(column.header_words) and not has_key_header(column)
    return has_identifying_header(column, has_few_values) and not is_public


def is_integer_identifier(column: ColumnProfile, values: np.ndarray, has_few_values: bool) -> bool:
    """Return whether whole numbers are keys or personal numbers. `values` matches `texts`."""
    words = column.header_words
    if has_identifying_header(column, has_few_values):
        is_skewed = " " in words and not _is_fixed_width(values) and _has_upper_tail(column, values)
        return not (_is_measure(column, values) or (is_skewed and not has_key_header(column)))
    is_unique = len(values) == column.counts.sum() >= 10
    if not is_unique or _TIME.search(words) or is_code(column, values):
        return False
    if (_MEASURE.search(words) or _RATE.search(words)) and not has_key_header(column):
        return False
    if np.ptp(values) < 1.1 * len(values):
        return True
    widths = set(map(len, column.texts))
    if len(widths) > 1 or min(widths) < MIN_LONG_DIGITS:
        return False
    if has_key_header(column) or _ACCOUNT.search(words):
        return True
    is_short = abs(values).max() < 10**MAX_UNLABELED_MEASURE_DIGITS
    return not (is_short and (not (values % 100).any() or _has_upper_tail(column, values)))


def is_code(column: ColumnProfile, values: np.ndarray) -> bool:
    """Return whether whole numbers are labels with no order, such as postal codes."""
    has_leading_zero = any(re.match(r"0\d", text) for text in column.texts)
    has_code_header = _CODE.search(column.header_words) and not _is_measure(column, values)
    return bool(has_leading_zero or has_code_header)


def _is_measure(column: ColumnProfile, values: np.ndarray) -> bool:
    """Return whether a header such as `hours_on_phone` names a quantity, and the values agree."""
    words = column.header_words
    if has_key_header(column):
        return False
    if _RATE.search(words):
        return True
    is_long = np.median(abs(values)) >= 10 ** (MIN_LONG_DIGITS - 1)
    is_quantity = _MEASURE_PHRASE.search(words) or _MEASURE.search(words)
    return bool(is_quantity) and not is_long and not _is_fixed_width(values)


def _is_fixed_width(values: np.ndarray) -> bool:
    """Return whether the numbers have at least `MIN_CODE_DIGITS` digits, and the same count."""
    low, high = np.floor(np.log10(np.quantile(abs(values), [0.05, 1]).clip(1))) + 1
    return bool(low >= MIN_LONG_DIGITS or low == high >= MIN_CODE_DIGITS)


def _has_upper_tail(column: ColumnProfile, values: np.ndarray) -> bool:
    """Return whether the density decays smoothly. Keys are uniform within blocks."""
    low, high = np.quantile(values, [0.02, 0.98], weights=column.counts, method="inverted_cdf")
    inside = (low <= values) & (values <= high)
    if inside.sum() < 10 or np.diff(np.sort(values[inside])).max() > 0.2 * (high - low):
        return False
    counts = column.counts[inside]
    upper_fraction = counts[values[inside] > high - (high - low) / 4].sum() / counts.sum()
    trial_count = min(counts.sum(), 1000)
    probability = binom.cdf(upper_fraction * trial_count, trial_count, 0.22)
    return bool(probability < MAX_UNIFORM_PROBABILITY)
