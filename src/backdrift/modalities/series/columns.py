"""Decide what each column of a series holds, and protect it as that of a table is."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from backdrift.data.sources import Source, as_path
from backdrift.modalities.tables.codec import TableCodec
from backdrift.modalities.tables.columns.cells import factorize_cells
from backdrift.modalities.tables.columns.marginal import Marginal
from backdrift.modalities.tables.columns.number_formats import NumberFormat
from backdrift.modalities.tables.columns.schema import SourceColumn
from backdrift.modalities.tables.columns.types import Column, NumberColumn, PlaceholderColumn
from backdrift.modalities.tables.columns.values import read_values, select_modeled
from backdrift.modalities.tables.fitting import DEFAULT_MIN_COUNT
from backdrift.modalities.tables.inference import identifiers
from backdrift.modalities.tables.inference.columns import infer_columns
from backdrift.modalities.tables.inference.profile import (
    MAX_SAMPLE_CELLS,
    ColumnProfile,
    TableProfile,
    profile_table,
)
from backdrift.modalities.tables.inference.source_columns import create_schema
from backdrift.modalities.tables.inference.totals import reject_labeled_totals
from backdrift.modalities.tables.privacy.protection import (
    fit_identifier,
    protect_column,
    revise_kind,
)
from backdrift.modalities.tables.privacy.subjects import hash_keys, index_subjects
from backdrift.runtime.errors import InputError, require
from backdrift.settings import Settings


class FittedColumns(NamedTuple):
    """A source's columns.

    Attributes:
        table: All but the time.
        time_source: The time's form in a source that has types.
        time_index: Where the time stands among all columns.
        static_names: The columns that are constant within each series, in a sample of the rows.
    """

    table: TableCodec
    time: NumberColumn
    time_source: SourceColumn | None
    time_index: int
    known_names: tuple[str, ...]
    static_names: tuple[str, ...]


def fit_columns(source: Source, settings: Settings) -> FittedColumns:
    """Infer the type of each column, and remove the values that too few subjects hold."""
    if isinstance(source, pd.DataFrame) and source.size > MAX_SAMPLE_CELLS:
        source = source.sample(MAX_SAMPLE_CELLS // source.shape[1], random_state=0)
    category_names = [name for name, kind in settings.types.items() if kind == "category"]
    profile = profile_table(source, category_names)
    reject_labeled_totals(profile, str(as_path(source) or "the table"))
    sample = profile.sample
    time_name = sample.find_name(settings.time_column)
    entity_name = settings.entity_column and sample.find_name(settings.entity_column)
    known_names = tuple(map(sample.find_name, settings.condition_columns or ()))
    require(
        time_name != entity_name and not {time_name, entity_name}.intersection(known_names),
        "`time_column`, `entity_column` and `condition_columns` must name different columns.",
    )
    subjects = index_subjects(hash_keys(sample, [entity_name] if entity_name else []))
    fitter = _ColumnFitter(profile, settings, time_name, entity_name, subjects)
    static_names = fitter.find_static_names()
    columns, markers = fitter.infer_columns(static_names)
    time_index = list(sample.cells).index(time_name)
    time = columns[time_index]
    assert isinstance(time, NumberColumn)
    columns = fitter.protect_columns(columns, markers, static_names)
    schema = list(create_schema(profile, columns) or ())
    time_source = schema.pop(time_index) if schema else None
    table = TableCodec(
        columns=tuple(column for column in columns if column.name != time_name),
        missing_markers=tuple(markers),
        separator=sample.separator,
        encoding=sample.encoding,
        row_count=profile.row_count,
        schema=tuple(schema) or None,
        min_count=fitter.min_count,
        entity_column=entity_name,
    )
    for name in known_names:
        require(
            any(column.name == name for column in table.modeled_columns),
            f"The condition column {name!r} must hold numbers or categories. Declare it with "
            "`types`, or lower `min_count`.",
        )
    return FittedColumns(
        table, _drop_distribution(time), time_source, time_index, known_names, static_names
    )


def _drop_distribution(column: NumberColumn) -> NumberColumn:
    """Return `column` with a marginal that holds its precision, and none of its values."""
    own = column.marginal
    offset = round(own.low % own.step, own.decimals) % own.step if own.step else 0.0
    blank = Marginal.fit(np.array([0.0, 1.0]))
    marginal = replace(
        blank, low=offset, high=np.finfo(float).max, step=own.step, decimals=own.decimals
    )
    return replace(column, marginal=marginal)


@dataclass(frozen=True)
class _ColumnFitter:
    """The steps of `fit_columns`.

    Attributes:
        subjects: For each row of the profile's sample: its entity, or else its own index.
    """

    profile: TableProfile
    settings: Settings
    time_name: str
    entity_name: str | None
    subjects: np.ndarray

    @property
    def min_count(self) -> int:
        return self.settings.min_count or DEFAULT_MIN_COUNT

    def find_static_names(self) -> tuple[str, ...]:
        """Return the columns in which no series has two values."""
        series = self.subjects if self.entity_name else np.zeros_like(self.subjects)
        names = []
        for name, cells in self.profile.sample.cells.items():
            texts, codes = factorize_cells(cells)
            is_present = np.array(list(map(bool, texts)))[codes]
            pairs = series[is_present] * len(texts) + codes[is_present]
            if (
                len(pd.unique(pairs)) == len(pd.unique(series[is_present]))
                and name != self.time_name
            ):
                names.append(name)
        return tuple(names)

    def infer_columns(self, static_names: Collection[str]) -> tuple[list[Column], list[str]]:
        """Return the columns and the missing markers, as for a table but with `_revise_kind`."""
        sample = self.profile.sample
        declared = {sample.find_name(name): kind for name, kind in self.settings.types.items()}
        if self.entity_name:
            declared[self.entity_name] = "identifier"
        columns, markers = infer_columns(self.profile, declared, self.settings.missing)
        kinds = {}
        for column, profile in zip(columns, self.profile.columns, strict=True):
            profile = profile.with_markers({*profile.possible_markers, *markers})
            if column.name not in declared and (
                kind := self._revise_kind(column, profile, markers, column.name in static_names)
            ):
                kinds[column.name] = kind
        if kinds:
            columns, markers = infer_columns(self.profile, kinds | declared, self.settings.missing)
        if not any(isinstance(c, NumberColumn) and c.name == self.time_name for c in columns):
            raise InputError(f"`time_column={self.time_name!r}` must hold dates or numbers.")
        return columns, markers

    def _revise_kind(
        self, column: Column, profile: ColumnProfile, markers: Collection[str], is_static: bool
    ) -> str | None:
        """Return a kind that suits the column of a series better than its kind in a table."""
        has_numbers = bool(profile.texts and NumberFormat.infer_all(profile.texts))
        if column.name == self.time_name:
            return None if isinstance(column, NumberColumn) else "number" if has_numbers else "date"
        if not is_static and column.kind == "date":
            return "number" if has_numbers and "date" not in profile.header_words else "text"
        is_categorical = (
            profile.frame_type is not None and profile.frame_type.categories is not None
        )
        # Small counts and rising totals are quantities, though a table's would not be.
        if not is_static and has_numbers and not is_categorical and column.kind != "number":
            is_key = identifiers.has_key_header(profile) or column.name.startswith("Unnamed: ")
            if not is_key and len(profile.texts) > 2:
                return "number"
        if isinstance(column, PlaceholderColumn) or (column.kind == "number" and not is_static):
            return None
        values = read_values(self.profile.sample, [column], markers)[:, 0]
        return revise_kind(column, profile, values, self.subjects, self.min_count)

    def protect_columns(
        self, columns: Sequence[Column], markers: Collection[str], static_names: Collection[str]
    ) -> list[Column]:
        """Return the columns as a run may store them."""
        sample = self.profile.sample
        results: list[Column] = []
        for column, profile in zip(columns, self.profile.columns, strict=True):
            is_static = column.name in static_names
            if isinstance(column, PlaceholderColumn):
                if column.kind == "identifier" and is_static:
                    results.append(
                        fit_identifier(column, profile, sample, self.subjects, self.min_count)
                    )
                else:
                    results.append(PlaceholderColumn(column.name, "string", "text"))
            elif self.min_count == 1 or column.name == self.time_name:
                results.append(column)
            else:
                values = read_values(sample, select_modeled([column]), markers)[:, 0]
                protected = protect_column(column, profile, values, self.subjects, self.min_count)
                # A forecast takes its range from the history, so it needs no stored value.
                if isinstance(column, NumberColumn) and protected.kind == "text" and not is_static:
                    protected = _drop_distribution(column)
                results.append(protected)
        return results
