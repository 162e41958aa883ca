"""Log what fitting decided for each column."""

from collections.abc import Sequence

import numpy as np

from backdrift.modalities.tables.columns.cells import format_type_options
from backdrift.modalities.tables.columns.date_formats import DateFormat
from backdrift.modalities.tables.columns.number_formats import NumberFormat
from backdrift.modalities.tables.columns.types import (
    CategoryColumn,
    Column,
    NumberColumn,
    PlaceholderColumn,
)
from backdrift.modalities.tables.inference.profile import ColumnProfile
from backdrift.runtime.logging import logger

MAX_LISTED_COLUMNS = 60


def log_columns(columns: Sequence[Column], profiles: Sequence[ColumnProfile]) -> None:
    """Log one line for each column, or for a wide table one for each kind."""
    logger.info("Columns (change one with `types`):")
    if len(columns) > MAX_LISTED_COLUMNS:
        for kind in dict.fromkeys(column.kind for column in columns):
            logger.info(f"  {kind}: {', '.join(c.name for c in columns if c.kind == kind)}")
        return
    for column, profile in zip(columns, profiles, strict=True):
        logger.info(f"  {column.name}: {_describe_column(column, profile)}")


def log_protection(
    columns: Sequence[Column],
    min_count: int,
    key_columns: Sequence[str] | None,
    subjects: np.ndarray,
) -> None:
    """Log who the subjects are, and how many values of each column are protected."""
    if min_count == 1:
        logger.info("Protection is off: samples and the run may hold any subject's values.")
        return
    logger.info(
        f"Protecting values that fewer than {min_count} subjects hold (off: `min_count=1`):"
    )
    origin = f"by {', '.join(key_columns)}" if key_columns else "one for each row"
    logger.info(f"  {subjects.max() + 1:,} subjects, {origin} (change with `entity_column`)")
    if any(isinstance(column, NumberColumn) for column in columns):
        logger.info("  numbers and dates: extremes clipped, rare values smoothed")
    for column in columns:
        if isinstance(column, CategoryColumn) and column.rare_count:
            index = column.placeholder_index
            action = "omitted" if index is None else f"replaced by {column.values[index]}"
            logger.info(f"  {column.name}: {column.rare_count:,} rare, {action}")


def log_uncertain_keys(names: Sequence[str]) -> None:
    """Log the override for each column that only its distribution marks as personal."""
    for name in names:
        option = format_type_options(name, "category")
        logger.info(f"  {name}: may identify people (if it is public: {option})")


def _describe_column(column: Column, profile: ColumnProfile) -> str:
    if isinstance(column, PlaceholderColumn):
        return "text, left empty" if column.kind == "text" else "identifier, replaced"
    notes = []
    if column.missing_text is not None:
        notes.append(f"missing if {repr(column.missing_text) if column.missing_text else 'empty'}")
    if isinstance(column, CategoryColumn):
        values = column.present_values
        for marker in sorted(profile.possible_markers.intersection(values)):
            notes.append(f"{marker!r} is a value, unless `missing={[f'{column.name}={marker}']!r}`")
        return "; ".join([f"category of {len(values):,}", *notes])
    median = column.marginal.compute_quantiles(np.array([0.5]))
    example = column.format(median)[0]
    if isinstance(column.cell_format, DateFormat):
        year = (
            f" in {DateFormat.to_times(median).year[0]}"
            if "%y" in column.cell_format.pattern
            else ""
        )
        return "; ".join([f"date as {column.cell_format.pattern}, median {example}{year}", *notes])
    plain = NumberFormat().format(median)[0]
    reading = "" if example.startswith(plain) else f" = {plain}"
    return "; ".join([f"number, median {example}{reading}", *notes])
