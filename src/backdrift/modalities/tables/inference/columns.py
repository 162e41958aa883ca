"""Decide what each column of a table holds."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from backdrift.data.tables.formulas import unescape_formula
from backdrift.modalities.tables.columns.cells import (
    BOOLEANS,
    fold_case,
    format_type_options,
    parse_category,
)
from backdrift.modalities.tables.columns.date_formats import DateFormat
from backdrift.modalities.tables.columns.duration_formats import DurationFormat
from backdrift.modalities.tables.columns.marginal import Marginal
from backdrift.modalities.tables.columns.number_formats import NumberFormat
from backdrift.modalities.tables.columns.types import (
    CategoryColumn,
    CellFormat,
    Column,
    NumberColumn,
    PlaceholderColumn,
)
from backdrift.modalities.tables.inference import identifiers, markers
from backdrift.modalities.tables.inference.formats import (
    DECIMAL_SEPARATORS,
    MAX_FEW_VALUES,
    choose_format,
    find_decimal_separator,
    find_formats,
    get_declared_kind,
)
from backdrift.modalities.tables.inference.profile import (
    MAX_SAMPLE_CELLS,
    ColumnProfile,
    TableProfile,
)
from backdrift.modalities.tables.inference.vocabularies import is_public_vocabulary
from backdrift.runtime.errors import InputError, require

MAX_INFERRED_CATEGORIES = 1000
MAX_CATEGORIES = 10_000

_PLAIN_INTEGER = re.compile(r"(0|[1-9]\d{0,16})(\.0)?")
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d+)?")


def infer_columns(
    profile: TableProfile, types: Mapping[str, str], declared_markers: Collection[str]
) -> tuple[list[Column], list[str]]:
    """Return the columns, and the cells that mean a missing value in all of them.

    Args:
        types: For some columns, one of `KINDS`, a strptime pattern or an example number.
        declared_markers: Each is "CELL" or "COLUMN=CELL".
    """
    sample = profile.sample
    types = {sample.find_name(name): declared for name, declared in types.items()}
    declared = markers.parse_declared_markers(declared_markers, sample)
    own_markers = {c.name: declared[None] | declared.get(c.name, set()) for c in profile.columns}
    numeric = [c.with_markers(own_markers[c.name] | c.possible_markers) for c in profile.columns]
    formats = {c.name: find_formats(c, types.get(c.name)) for c in numeric}
    marker_rows = markers.find_numeric_marker_rows((c for c in numeric if formats[c.name]), sample)
    table_decimal_separator = find_decimal_separator([(c, formats[c.name]) for c in numeric])
    # A single column has no real semicolons, so it shows no more of its locale than a TSV does.
    separator = "\t" if len(numeric) == 1 and sample.separator == ";" else sample.separator
    columns: list[Column] = []
    for column in numeric:
        name = column.name
        candidates = formats[name]
        if not candidates:
            text_markers = markers.infer_text_markers(column, sample, marker_rows)
            column = column.with_markers(own_markers[name] | text_markers)
        cell_format = choose_format(column, candidates, separator, table_decimal_separator)
        first_format = cell_format or next(iter(candidates), None)
        kind = get_declared_kind(types.get(name)) or _infer_kind(column, first_format)
        extra_markers = (column.markers | own_markers[name]) - declared[None]
        column_markers = tuple(sorted(extra_markers)) or None
        if kind in ("identifier", "text"):
            columns.append(_create_placeholder(column, kind))
        elif kind == "category":
            columns.append(replace(_create_category(column), markers=column_markers))
        else:
            columns.append(replace(_create_number(column, cell_format), markers=column_markers))
    return columns, sorted(declared[None])


def _parse_integers(column: ColumnProfile, cell_format: CellFormat | None) -> np.ndarray | None:
    """Return the value of each text if all are whole numbers; otherwise None."""
    if not isinstance(cell_format, NumberFormat):
        return None
    values = cell_format.parse(column.texts)
    return values if np.isfinite(values).all() and not (values % 1).any() else None


def _infer_kind(column: ColumnProfile, cell_format: CellFormat | None) -> str:
    value_count = len(column.texts)
    row_count = column.counts.sum()
    has_few_values = value_count <= max(1, min(MAX_FEW_VALUES, row_count / 10))
    is_categorical = column.frame_type is not None and column.frame_type.categories is not None
    if isinstance(cell_format, DateFormat):
        return "category" if value_count == 1 else "date"
    if cell_format is not None:
        integers = _parse_integers(column, cell_format)
        is_label = is_categorical
        is_amount = isinstance(cell_format, NumberFormat) and cell_format.is_amount
        if integers is not None and not is_amount:
            if identifiers.is_integer_identifier(column, integers, has_few_values):
                return "identifier"
            is_label |= identifiers.is_code(column, integers)
        if not is_label:
            return "category" if has_few_values else "number"
    elif column.element in ("interval", "period") or _is_closed_vocabulary(column):
        return "category"
    elif identifiers.is_text_identifier(column, has_few_values):
        return "identifier"
    singleton_count = (column.counts == 1).sum()
    is_mostly_unique = singleton_count > 0.3 * row_count and (
        value_count > 10 or singleton_count == row_count > 2
    )
    has_sentences = value_count and np.mean([len(text.split()) for text in column.texts]) >= 5
    if has_sentences and (singleton_count > 2 or is_mostly_unique):
        return "text"
    is_identifier = is_mostly_unique or value_count > MAX_INFERRED_CATEGORIES
    return "identifier" if is_identifier or not column.is_complete else "category"


def _is_closed_vocabulary(column: ColumnProfile) -> bool:
    is_small = column.is_complete and len(column.texts) <= MAX_INFERRED_CATEGORIES
    return is_small and is_public_vocabulary(column.texts)


def _create_placeholder(column: ColumnProfile, kind: str) -> PlaceholderColumn:
    if kind == "text":
        return PlaceholderColumn(column.name, "string", kind)
    placeholder = PlaceholderColumn(
        column.name,
        "string",
        kind,
        missing_rate=float(1 - column.counts.sum() / column.value_counts.total()),
        markers=tuple(sorted(column.markers - {""})) or None,
        missing_text=column.missing_text or None,
    )
    if not column.texts or not all(map(_PLAIN_INTEGER.fullmatch, column.texts)):
        return placeholder
    start = 10 ** max(len(text.removesuffix(".0")) for text in column.texts)
    return replace(placeholder, dtype=_get_integer_dtype(column), start=start)


def _create_category(column: ColumnProfile) -> CategoryColumn:
    require(
        len(column.texts) <= MAX_CATEGORIES and column.is_complete,
        f"Column {column.name!r} is past the limit of {MAX_CATEGORIES:,} categories.",
    )
    texts = column.texts
    is_numeric = bool(texts) and all(map(_PLAIN_NUMBER.fullmatch, texts))
    is_boolean = bool(texts) and all(text.lower() in BOOLEANS for text in texts)
    if column.frame_type is not None and column.element not in ("integer", "float", "boolean"):
        dtype = "string"  # `SourceColumn` converts it.
    elif is_boolean:
        dtype = "bool" if column.missing_text is None else "boolean"
    elif is_numeric:
        dtype = "float64" if any("." in text for text in texts) else _get_integer_dtype(column)
    else:
        dtype = "string"
    missing_texts = [] if column.missing_text is None else [column.missing_text]
    values = (*missing_texts, *_drop_variants(column, is_boolean))
    category = CategoryColumn(column.name, dtype, column.missing_text, values)
    indices = category.find_indices(list(column.value_counts), column.markers).astype(int)
    counts = np.bincount(indices, list(column.value_counts.values()), len(values))
    return replace(category, counts=tuple(map(int, counts)))


def _drop_variants(column: ColumnProfile, is_boolean: bool) -> list[str]:
    """Sort the values, without rare case variants of another. Short codes keep their case."""
    pairs = sorted(zip(column.counts.tolist(), column.texts, strict=True))
    max_counts = {fold_case(text): count for count, text in pairs}
    return sorted(
        {
            parse_category(text) if is_boolean else unescape_formula(text): text
            for count, text in pairs
            if len(text) < 3 or 10 * count > max_counts[fold_case(text)]
        }.values()
    )


def _create_number(column: ColumnProfile, cell_format: CellFormat | None) -> NumberColumn:
    name = column.name
    if cell_format is None:
        example = next(text for text in column.texts if re.search(r"\d[.,]\d", text))
        choices = format_type_options(name, *DECIMAL_SEPARATORS)
        raise InputError(
            f"The numbers in column {name!r}, such as {example}, read as thousands and as "
            f"decimals. Choose the style with {choices}."
        )
    values = cell_format.parse(column.texts)
    order = values.argsort()
    totals = column.counts[order].cumsum()
    ranks = np.linspace(1, totals[-1], min(totals[-1], MAX_SAMPLE_CELLS)).round()
    marginal = Marginal.fit(values[order][totals.searchsorted(ranks)])
    return NumberColumn(
        name, _get_number_dtype(column, cell_format), column.missing_text, cell_format, marginal
    )


def _get_number_dtype(column: ColumnProfile, cell_format: CellFormat) -> str:
    if column.frame_type is not None:
        dtype = _get_native_dtype(column)
        if dtype is None:
            return "string"  # `SourceColumn` converts it.
        if column.missing_text is not None and dtype.kind in "iu":
            return str(pd.Series([], dtype=dtype).convert_dtypes().dtype)
        return str(dtype)
    if isinstance(cell_format, DateFormat):
        if cell_format.is_integer:
            return _get_integer_dtype(column)
        return "string" if cell_format.is_clock else "datetime64[us]"
    if isinstance(cell_format, DurationFormat):
        return "string"
    integers = None if cell_format.decimal_places else _parse_integers(column, cell_format)
    if integers is None or abs(integers).max() > 2**63:
        return "float64"
    return _get_integer_dtype(column)


def _get_integer_dtype(column: ColumnProfile) -> str:
    return "int64" if column.missing_text is None else "Int64"


def _get_native_dtype(column: ColumnProfile) -> np.dtype | None:
    """Return the source's dtype, if float64 values convert to it directly."""
    frame_type = column.frame_type
    if frame_type is None or frame_type.categories is not None:
        return None
    is_native = re.fullmatch(r"(?i:u?int|float)\d+|datetime64\[.*", frame_type.dtype)
    return pd.api.types.pandas_dtype(frame_type.dtype) if is_native else None
