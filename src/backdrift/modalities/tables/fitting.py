"""Fit a table's codec to its training data."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from backdrift.data.sources import Source, as_path
from backdrift.data.tables.table_files import read_parts
from backdrift.modalities.tables.codec import TableCodec
from backdrift.modalities.tables.columns.types import (
    Column,
    ModeledColumn,
    NumberColumn,
    PlaceholderColumn,
)
from backdrift.modalities.tables.columns.values import select_modeled
from backdrift.modalities.tables.datasets import TableDataset, read_dataset
from backdrift.modalities.tables.inference.columns import infer_columns
from backdrift.modalities.tables.inference.profile import ColumnProfile, TableProfile, profile_table
from backdrift.modalities.tables.inference.source_columns import create_schema
from backdrift.modalities.tables.inference.totals import (
    reject_labeled_totals,
    reject_unlabeled_totals,
)
from backdrift.modalities.tables.privacy.field_subjects import assign_field_subjects
from backdrift.modalities.tables.privacy.grids import find_grid_dimensions
from backdrift.modalities.tables.privacy.key_evidence import KeyStrength
from backdrift.modalities.tables.privacy.keys import (
    KeyColumn,
    assign_subjects,
    find_keys,
    read_key_columns,
)
from backdrift.modalities.tables.privacy.protection import (
    fit_identifier,
    protect_column,
    revise_kind,
)
from backdrift.modalities.tables.privacy.subjects import hash_keys, index_subjects
from backdrift.modalities.tables.rules.derivations import fit_derivations
from backdrift.modalities.tables.rules.discovery import (
    discover_rules,
    log_rules,
    parse_constraints,
    select_rules_for_tuning,
)
from backdrift.modalities.tables.summary import log_columns, log_protection, log_uncertain_keys
from backdrift.runtime.errors import require
from backdrift.settings import Settings

DEFAULT_MIN_COUNT = 5


def fit_codec(source: Source, settings: Settings) -> tuple[TableCodec, TableDataset]:
    """Infer and protect each column of `source`, discover its rules, and log the decisions.

    The codec omits the `condition_columns`, which still help to identify the subjects.
    """
    settings, condition_types = _separate_condition_types(source, settings)
    category_names = [name for name, kind in settings.types.items() if kind == "category"]
    profile = profile_table(source, category_names)
    sample = profile.sample
    source_name = str(as_path(source) or "the table")
    reject_labeled_totals(profile, source_name)
    min_count = settings.min_count or DEFAULT_MIN_COUNT
    columns, markers = infer_columns(profile, settings.types, settings.missing)
    entity_column = settings.entity_column
    keys = []
    if entity_column is not None:
        entity_column = sample.find_name(entity_column)
        keys = [KeyColumn(entity_column)]
    elif min_count > 1:
        keys = find_keys(profile, columns, set(map(sample.find_name, category_names)))
    fitter = _ColumnFitter(source, settings, profile, markers, keys, min_count)
    dataset = fitter.read_rows(columns)
    reject_unlabeled_totals(select_modeled(columns), np.asarray(dataset.values), source_name)
    if min_count > 1:
        columns, dataset = fitter.protect_columns(columns, dataset)
    columns = fitter.fit_identifiers(columns)
    given_names = {
        sample.find_name(n) for n in settings.condition_columns or () if sample.has_column(n)
    }
    if given := [column for column in columns if column.name in given_names]:
        columns = [column for column in columns if column.name not in given_names]
        require(columns, "`condition_columns` names every column, so none is left to learn.")
        profile = replace(
            profile, columns=tuple(c for c in profile.columns if c.name not in given_names)
        )
        condition_subjects = assign_field_subjects(source, keys, given, dataset.subjects)
        dataset = replace(fitter.read_rows(columns), condition_subjects=condition_subjects)
    dataset = replace(dataset, condition_types=condition_types)
    codec = TableCodec(
        columns=tuple(columns),
        missing_markers=tuple(markers),
        separator=sample.separator,
        encoding=sample.encoding,
        row_count=len(dataset),
        schema=create_schema(profile, columns),
        min_count=min_count,
        entity_column=entity_column,
        key_columns=fitter.key_columns,
    )
    log_columns(columns, profile.columns)
    log_protection(columns, min_count, codec.key_columns, dataset.subjects)
    log_uncertain_keys([key.name for key in keys if key.strength == KeyStrength.DISTRIBUTION])

    modeled = codec.modeled_columns
    constraints = parse_constraints(settings.constraints, modeled, source, markers)
    rules = (*constraints, *discover_rules(modeled, dataset.values, dataset.subjects, min_count))
    log_rules(rules)
    derivations = fit_derivations(rules, modeled, dataset.values, dataset.subjects, min_count)
    return replace(codec, rules=rules, derivations=derivations), dataset


def adapt_codec(codec: TableCodec, source: Source) -> tuple[TableCodec, TableDataset]:
    """Read data to tune on, and return `codec` with that data's subjects and remaining rules."""
    if codec.min_count is not None:
        codec = replace(codec, key_columns=read_key_columns(source, codec.entity_column))
    columns = codec.modeled_columns
    dataset = read_dataset(source, columns, codec.missing_markers, codec.key_columns)
    if codec.rules:
        rules = select_rules_for_tuning(
            codec.rules, codec.derivations, columns, dataset.values, source, codec.missing_markers
        )
        codec = replace(codec, rules=rules)
    return codec, dataset


def _separate_condition_types(
    source: Source, settings: Settings
) -> tuple[Settings, dict[str, str]]:
    """Return `settings` without the `types` of `condition_columns` outside `source`, and those."""
    names = [name for name in settings.condition_columns or () if name in settings.types]
    if not names:
        return settings, {}
    first_part = next(read_parts(source))
    external = {name: settings.types[name] for name in names if not first_part.has_column(name)}
    own = {name: kind for name, kind in settings.types.items() if name not in external}
    return settings.model_copy(update={"types": own}), external


@dataclass(frozen=True)
class _ColumnFitter:
    """The steps that refine inferred columns once the subjects are known.

    Attributes:
        keys: From `find_keys`: the first one identifies the subjects.
    """

    source: Source
    settings: Settings
    profile: TableProfile
    missing_markers: Collection[str]
    keys: Sequence[KeyColumn]
    min_count: int

    @property
    def key_columns(self) -> tuple[str, ...] | None:
        return (self.keys[0].name,) if self.keys else None

    def read_rows(self, columns: Sequence[Column]) -> TableDataset:
        """Read all of `source` through `columns`."""
        modeled = select_modeled(columns)
        require(
            modeled,
            "No column is left to learn: all are identifiers, free text or protected. Declare "
            "some with `types`, lower `min_count`, or use `column`.",
        )
        return read_dataset(self.source, modeled, self.missing_markers, self.key_columns)

    def protect_columns(
        self, columns: list[Column], dataset: TableDataset
    ) -> tuple[list[Column], TableDataset]:
        """Return the columns without their rare values, and the rows as those columns read them."""
        self._validate_subject_count(dataset.subjects)
        modeled_names = [column.name for column in select_modeled(columns)]
        subjects = {column.name: dataset.subjects for column in columns}
        subjects |= assign_subjects(self.source, self.keys, modeled_names, dataset.subjects)
        if (revised := self._revise_kinds(columns, dataset, subjects)) is not None:
            columns = revised
            dataset = self.read_rows(columns)
        protected = self._visit_columns(protect_column, columns, dataset, subjects)
        if not self.keys:
            values = dict(zip(protected, dataset.values.T, strict=True))
            for name in find_grid_dimensions(columns, values):
                del protected[name]
        results = [protected.get(column.name, column) for column in columns]
        has_new_indices = any(
            result is not column and not isinstance(result, NumberColumn)
            for result, column in zip(results, columns, strict=True)
        )
        return results, self.read_rows(results) if has_new_indices else dataset

    def fit_identifiers(self, columns: Sequence[Column]) -> list[Column]:
        """Return `columns`, in which each identifier has the formats of its real values."""
        sample = self.profile.sample
        subjects = index_subjects(hash_keys(sample, self.key_columns or ()))
        return [
            fit_identifier(column, profile, sample, subjects, self.min_count)
            if isinstance(column, PlaceholderColumn) and column.kind == "identifier"
            else column
            for column, profile in zip(columns, self.profile.columns, strict=True)
        ]

    def _validate_subject_count(self, subjects: np.ndarray) -> None:
        count = subjects.max() + 1
        origin = f"subjects in column {self.keys[0].name!r}" if self.keys else "rows"
        require(
            count >= self.min_count,
            f"The number of {origin} is {count}, below `min_count={self.min_count}`, so every "
            "value is protected. If the data is public, use `min_count=1`.",
        )

    def _revise_kinds(
        self, columns: Sequence[Column], dataset: TableDataset, subjects: Mapping[str, np.ndarray]
    ) -> list[Column] | None:
        """Return the columns inferred again, or None if no undeclared kind changes."""
        find_name = self.profile.sample.find_name
        revised = self._visit_columns(revise_kind, columns, dataset, subjects)
        kinds = {name: kind for name, kind in revised.items() if kind}
        if self.settings.entity_column is not None:
            name = self.keys[0].name
            if any(column.name == name and column.kind != "date" for column in columns):
                kinds[name] = "identifier"
        declared = {find_name(name): kind for name, kind in self.settings.types.items()}
        if kinds.keys() <= declared.keys():
            return None
        return infer_columns(self.profile, kinds | declared, self.settings.missing)[0]

    def _visit_columns[Result](
        self,
        function: Callable[[ModeledColumn, ColumnProfile, np.ndarray, np.ndarray, int], Result],
        columns: Sequence[Column],
        dataset: TableDataset,
        subjects: Mapping[str, np.ndarray],
    ) -> dict[str, Result]:
        """Return the result of `function` by name, for the modeled columns in their order."""
        profiles = {profile.name: profile for profile in self.profile.columns}
        results = {}
        for column, values in zip(select_modeled(columns), dataset.values.T, strict=True):
            name = column.name
            profile = profiles[name].with_markers(
                {"", column.missing_text or "", *(column.markers or ())}
            )
            results[name] = function(column, profile, values, subjects[name], self.min_count)
        return results
