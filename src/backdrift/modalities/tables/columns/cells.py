"""Normalize and compare the text of cells."""

import unicodedata
from collections import Counter
from collections.abc import Collection

import numpy as np
import pandas as pd

from backdrift.data.tables.formulas import unescape_formula

SOFTWARE_MARKERS = frozenset({"#N/A", "<NA>", "NaN", "NaT"})
"""Only software writes these, so they are missing in any column."""

BOOLEANS = frozendict(true=True, false=False)
_ANSWER_WORDS = ("none", "-")
MISSING_ABBREVIATIONS = ("na", "n/a", "nat")


def factorize_cells(cells: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Return the distinct cells without outer spaces or CRLF, and each row's index among them."""
    codes, texts = pd.factorize(cells)
    normalized = np.array([text.strip().replace("\r\n", "\n") for text in texts], dtype=object)
    merged_codes, distinct_texts = pd.factorize(normalized)
    return distinct_texts.tolist(), merged_codes[codes]


def count_cells(cells: np.ndarray) -> Counter[str]:
    """Count the distinct cells, normalized as by `factorize_cells`."""
    texts, codes = factorize_cells(cells)
    return Counter(dict(zip(texts, np.bincount(codes).tolist(), strict=True)))


def could_be_value(marker: str, values: Collection[str]) -> bool:
    """Return whether `marker` is a usual answer, or a code among `values` such as NA beside EU."""
    if marker.lower() in _ANSWER_WORDS:
        return True
    codes = (value for value in values if value != marker and 2 <= len(value) <= 5)
    return marker.lower() in MISSING_ABBREVIATIONS and any(
        code.isupper() and code.lower() not in (*BOOLEANS, "male", "yes", "no") for code in codes
    )


def fold_case(text: str) -> str:
    """Ignore letter case, a final period, Unicode normalization and formula escaping."""
    return unicodedata.normalize("NFKC", unescape_formula(text)).casefold().removesuffix(".")


def parse_category(text: str) -> str | float | int | bool:
    """Return what a value has in common with its other forms: 1,0 is 1, and TRUE is true."""
    try:
        return int(text) if text.removeprefix("-").isdecimal() else float(text.replace(",", "."))
    except ValueError:
        # pandas omits the time of day only if every date in a batch is at midnight.
        folded = fold_case(text).removesuffix(" 00:00:00")
        return BOOLEANS.get(folded, folded)


def format_type_options(name: str, *types: str) -> str:
    """Return the alternative declarations of column `name`, for a message."""
    return " or ".join(f"`types={ {name: declared}!r}`" for declared in types)
