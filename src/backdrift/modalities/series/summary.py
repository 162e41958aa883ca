"""Log what fitting decided for a series."""

import numpy as np

from backdrift.modalities.series.codec import SeriesCodec
from backdrift.modalities.series.datasets import SeriesDataset
from backdrift.modalities.series.layout import ColumnLayout
from backdrift.modalities.tables.columns.types import CategoryColumn, Column, PlaceholderColumn
from backdrift.runtime.logging import logger

MAX_LISTED_NAMES = 40


def log_summary(codec: SeriesCodec, dataset: SeriesDataset) -> None:
    """Log the calendar, the columns of each role, and what is protected."""
    time = codec.time
    table = codec.layout.table
    zone = "" if time.zone is None else f", in the zone {time.zone}"
    gap_count = len(dataset) - len(dataset.observed_indices)
    logger.info(
        f"Time: {time.column.name}, {time.calendar.describe()}{zone}; "
        f"{dataset.series_count:,} series of up to {np.diff(dataset.offsets).max():,} steps, with "
        f"{gap_count:,} empty in all."
    )
    roles: dict[str, list[str]] = {}
    for column in table.columns:
        roles.setdefault(_describe_role(column, codec.layout), []).append(column.name)
    logger.info("Columns (change one with `types`):")
    for role, names in roles.items():
        more = ", ..." if len(names) > MAX_LISTED_NAMES else ""
        logger.info(f"  {role}: {', '.join(names[:MAX_LISTED_NAMES])}{more}")
    for column in table.columns:
        if isinstance(column, CategoryColumn) and column.rare_count:
            logger.info(
                f"  {column.name}: {column.rare_count:,} rare values are protected "
                "(off: `min_count=1`)"
            )


def _describe_role(column: Column, layout: ColumnLayout) -> str:
    if column.name == layout.table.entity_column:
        return "entity"
    if isinstance(column, PlaceholderColumn):
        return "identifier, text or protected, not modeled"
    if column.name in layout.known_names:
        return f"{column.kind}, known in advance"
    if column.name in layout.static_names:
        return f"{column.kind}, static"
    has_flag = layout.table.modeled_columns.index(column) in layout.flag_indices
    return f"{column.kind}, often zero" if has_flag else column.kind
