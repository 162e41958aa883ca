"""Record the labels and dtypes of a typed source, without its personal categories."""

from collections.abc import Sequence
from dataclasses import replace

from backdrift.data.tables.frame_types import get_element, serialize_arrow_type
from backdrift.data.tables.table import Table
from backdrift.modalities.tables.columns.schema import SourceColumn
from backdrift.modalities.tables.columns.types import CategoryColumn, Column, PlaceholderColumn
from backdrift.modalities.tables.inference.identifiers import (
    are_person_names,
    has_identifying_header,
)
from backdrift.modalities.tables.inference.profile import ColumnProfile, TableProfile

MAX_UNUSED_TEXT_CATEGORIES = 20


def create_schema(
    profile: TableProfile, columns: Sequence[Column]
) -> tuple[SourceColumn, ...] | None:
    """Describe the source of each of `columns`; None if that source has no types."""
    if profile.sample.frame is None:
        return None
    pairs = zip(profile.columns, columns, strict=True)
    return tuple(_create_source_column(*pair, profile.sample) for pair in pairs)


def _create_source_column(profile: ColumnProfile, column: Column, sample: Table) -> SourceColumn:
    """Describe a column of `sample.frame`, given the model's `column` for it."""
    assert sample.frame is not None and profile.frame_type is not None
    frame_type = profile.frame_type
    if frame_type.categories is not None:
        frame_type = replace(frame_type, categories=_select_categories(profile, column))
    label = sample.frame.columns[list(sample.cells).index(profile.name)]
    arrow_type = (sample.arrow_types or {}).get(profile.name)
    if isinstance(column, PlaceholderColumn):  # Placeholders need not fit the type.
        arrow_type = None
    serialized = None if arrow_type is None else serialize_arrow_type(arrow_type)
    return SourceColumn(get_element(type(label)), frame_type, serialized)


def _select_categories(profile: ColumnProfile, column: Column) -> tuple[str, ...]:
    """Return the categories that the run may store. A filtered frame keeps its dropped names."""
    if not isinstance(column, CategoryColumn) or profile.frame_type is None:
        return ()
    categories = profile.frame_type.categories or ()
    if column.rare_count:
        indices = column.find_indices([text.strip() for text in categories], ())
        kept = [text for text, index in zip(categories, indices, strict=True) if index >= 0]
        if column.placeholder_index is not None:
            kept.append(column.values[column.placeholder_index])
        return tuple(dict.fromkeys(kept))
    used = tuple(text for text in categories if text.strip() in profile.value_counts)
    unused = [text for text in categories if text.strip() not in profile.value_counts]
    could_be_personal = (
        len(unused) > MAX_UNUSED_TEXT_CATEGORIES
        or has_identifying_header(profile, has_few_values=False)
        or are_person_names(unused)
        or any("@" in text for text in unused)
    )
    return used if could_be_personal and profile.element != "interval" else categories
