"""Find the format of a column's numbers, dates or durations."""

from contextlib import suppress

import numpy as np

from backdrift.modalities.tables.columns.date_formats import DateFormat
from backdrift.modalities.tables.columns.duration_formats import DurationFormat
from backdrift.modalities.tables.columns.number_formats import NumberFormat, resolve_grouping
from backdrift.modalities.tables.columns.types import CellFormat
from backdrift.modalities.tables.inference import identifiers
from backdrift.modalities.tables.inference.profile import ColumnProfile
from backdrift.runtime.errors import InputError, require, require_choice

KINDS = ("number", "category", "date", "identifier", "text")
MAX_FEW_VALUES = 20
DECIMAL_SEPARATORS = frozendict({"1,234.5": ".", "1.234,5": ","})
"""The declared types that resolve an ambiguous number, with the decimal mark of each."""


def get_declared_kind(declared: str | None) -> str | None:
    """Return the one of `KINDS` that a value of `types` implies."""
    if declared is None:
        return None
    kind = "date" if "%" in declared else "number" if declared in DECIMAL_SEPARATORS else declared
    require_choice("column type", kind, KINDS)
    return kind


def find_formats(column: ColumnProfile, declared: str | None) -> list[CellFormat]:
    """Return the formats that fit every value: none for text, and two for an ambiguous number."""
    texts = column.texts
    kind = get_declared_kind(declared)
    must_fit = kind in ("number", "date")
    if not texts:
        require(not must_fit, f"Column {column.name!r} has no value, so cannot be a {kind}.")
        return []
    formats: list[CellFormat] = []
    if declared and "%" in declared:
        formats = [DateFormat.from_declaration(declared, texts, column.name)]
    elif kind is None or must_fit:
        formats = _list_formats(column, kind)
    else:
        return list(NumberFormat.infer_all(texts))
    if declared in DECIMAL_SEPARATORS and len(formats) > 1:
        point = DECIMAL_SEPARATORS[declared]
        formats = [
            f for f in formats if isinstance(f, NumberFormat) and f.decimal_separator == point
        ]
    if not formats and not must_fit and (len(texts) <= MAX_FEW_VALUES or _is_object(column)):
        return []
    is_readable = np.isfinite((formats or [_find_usual_format(texts)])[0].parse(texts))
    if formats and is_readable.all():
        return formats
    example = texts[is_readable.argmin()]
    require(
        not must_fit and (is_readable.mean() <= 0.9 or len(texts) <= MAX_FEW_VALUES),
        f"Cannot read {example!r} in column {column.name!r} like the other cells. Correct it, "
        f"declare it with `missing={[example]!r}`, or give the column another type with `types`.",
    )
    return []


def _is_object(column: ColumnProfile) -> bool:
    return column.element in ("interval", "period", "uuid", "bytes")


def _list_formats(column: ColumnProfile, kind: str | None) -> list[CellFormat]:
    texts = column.texts
    if numerals := NumberFormat.infer_all(texts):
        may_be_date = kind == "date" or (kind is None and not identifiers.has_key_header(column))
        dates = DateFormat.infer_from_digits(texts, kind == "date") if may_be_date else None
        # Declared dates that are other numbers count days or seconds, and stay numbers.
        return [dates] if dates else list(numerals)
    if found := DateFormat.infer(texts, column.name) or DurationFormat.infer(texts):
        return [found]
    return list(NumberFormat.infer_all(texts, allow_any_affix=True)) if kind == "number" else []


def _find_usual_format(texts: list[str]) -> CellFormat:
    """Return the format of most `texts`, if there is one."""
    for start in range(min(3, len(texts))):
        examples = texts[start :: max(1, len(texts) // 10)]
        with suppress(InputError):
            if formats := NumberFormat.infer_all(examples):
                return formats[-1]
            if dates := DateFormat.infer(examples, ""):
                return dates
    return NumberFormat()


def find_decimal_separator(columns: list[tuple[ColumnProfile, list[CellFormat]]]) -> str | None:
    """Return the decimal mark of the unambiguous columns, if they agree."""
    points = {
        formats[0].decimal_separator
        for column, formats in columns
        if len(formats) == 1 and isinstance(formats[0], NumberFormat)
        if formats[0].group_separator in (".", ",")
        or any(formats[0].decimal_separator in text for text in column.texts)
    }
    return points.pop() if len(points) == 1 else None


def choose_format(
    column: ColumnProfile,
    formats: list[CellFormat],
    separator: str,
    table_decimal_separator: str | None,
) -> CellFormat | None:
    """Return one of `formats`; None if there is none, or the choice is ambiguous."""
    if len(formats) < 2 or column.element != "text":
        return next(iter(formats), None)
    numerals = [f for f in formats if isinstance(f, NumberFormat)]
    return resolve_grouping(numerals, column.texts, separator, table_decimal_separator)
