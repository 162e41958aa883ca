"""Fit an event table's codec to its training data."""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd

from backdrift.data.sources import Source
from backdrift.data.tables.table_files import read_parts
from backdrift.modalities.events.codec import EventCodec
from backdrift.modalities.events.datasets import (
    EventOrder,
    extract_examples,
    find_changes,
    require_filled_column,
)
from backdrift.modalities.events.regression import MomentRegression
from backdrift.modalities.events.timeline import GAP, Timeline
from backdrift.modalities.tables import fitting
from backdrift.modalities.tables.codec import TableCodec
from backdrift.modalities.tables.columns.bins import count_subjects
from backdrift.modalities.tables.columns.cells import factorize_cells
from backdrift.modalities.tables.columns.date_formats import DateFormat
from backdrift.modalities.tables.columns.marginal import Marginal
from backdrift.modalities.tables.columns.number_formats import NumberFormat
from backdrift.modalities.tables.columns.types import NumberColumn, PlaceholderColumn
from backdrift.modalities.tables.datasets import TableDataset
from backdrift.modalities.tables.privacy.subjects import hash_keys
from backdrift.modalities.tables.rules.base import Rule
from backdrift.modalities.tables.rules.derivations import fit_derivations
from backdrift.modalities.tables.rules.sums import SumRule
from backdrift.runtime.errors import InputError, require
from backdrift.runtime.logging import logger
from backdrift.runtime.randomness import RandomStream
from backdrift.settings import Settings

MAX_EVENTS_PER_ENTITY = 10_000
"""Sampling takes a round of network calls for each event of the longest history."""

MIN_COMMON_GAP_FRACTION = 0.1
MIN_PERIODIC_FRACTION = 2 / 3
MAX_REGRESSION_ROWS = 2**17


def fit_codec(source: Source, settings: Settings) -> tuple[EventCodec, TableDataset]:
    """Fit the table's columns, then the distributions of its histories, and log the decisions."""
    settings.reject(["condition_columns"], "to an event table")
    settings = _declare_key_types(source, settings)
    table, dataset = fitting.fit_codec(source, settings)
    time_column = _validate_key_columns(table, settings)
    time_index = table.modeled_columns.index(time_column)
    order = EventOrder.from_dataset(dataset, time_index)
    counts = order.event_counts
    require(
        counts.max() <= MAX_EVENTS_PER_ENTITY,
        f"An entity of `entity_column={table.entity_column!r}` has {counts.max():,} events, past "
        f"the limit of {MAX_EVENTS_PER_ENTITY:,}. Divide its history, for example by session.",
    )
    min_count = table.min_count or 1
    subjects = dataset.subjects[order.rows]
    times = dataset.values[order.rows, time_index]
    previous_times = order.shift_values(times)
    timeline = Timeline(time_column, table.rules or ())
    gaps = timeline.split_times(times, previous_times)[1][:, GAP]
    timeline = replace(timeline, common_gaps=_find_common_gaps(gaps, subjects, min_count))
    steps, parts = timeline.split_times(times, previous_times)
    is_later = ~np.isnan(previous_times)
    step_kinds = np.flatnonzero(count_subjects(steps[is_later], subjects[is_later]) >= min_count)
    require(
        len(step_kinds),
        f"Fewer than `min_count={min_count}` entities of `entity_column={table.entity_column!r}` "
        "have a second event. Omit `time_column` to learn the rows as a table.",
    )
    static_columns = _find_static_columns(table, dataset, order, time_column.name)
    static_columns += _find_static_identifiers(table, source, order)
    codec = EventCodec(
        table=_refit_derivations(table, dataset, time_column.name, static_columns),
        time_column=time_column.name,
        static_columns=static_columns,
        event_counts=Marginal.fit(counts.astype(float), min_count=min_count),
        time_parts=tuple(_fit_part(part, subjects, min_count) for part in parts.T),
        common_gaps=timeline.common_gaps,
        step_kinds=tuple(step_kinds.tolist()),
    )
    logger.info(f"Histories: {len(counts):,} entities, with {counts.mean():.3g} events on average.")
    if static_columns:
        logger.info(f"  constant within each entity: {', '.join(static_columns)}")
    return replace(codec, regression=_fit_regression(codec, dataset)), dataset


def _declare_key_types(source: Source, settings: Settings) -> Settings:
    """Declare the entity an identifier, and plain numeric times a number, however few they are."""
    if settings.time_column is None or settings.entity_column is None:
        raise InputError(
            "An event table needs `time_column`, and `entity_column` to say whose history each "
            "row belongs to. Omit `time_column` and `kind` to learn the rows as a table."
        )
    part = next(read_parts(source))
    time_column = part.find_name(settings.time_column)
    entity_column = part.find_name(settings.entity_column)
    require(
        time_column != entity_column, f"`time_column` and `entity_column` are both {time_column!r}."
    )
    types = {entity_column: "identifier"}
    texts = [text for text in factorize_cells(part.cells[time_column])[0] if text]
    if texts and NumberFormat.infer_all(texts):
        types[time_column] = "date" if DateFormat.infer_from_digits(texts, False) else "number"
    types |= {part.find_name(name): declared for name, declared in settings.types.items()}
    return settings.model_copy(update={"types": types, "time_column": time_column})


def _validate_key_columns(table: TableCodec, settings: Settings) -> NumberColumn:
    """Return the time column, or refuse columns that cannot identify and order the events."""
    columns = {column.name: column for column in table.columns}
    entity = columns[str(table.entity_column)]
    time = columns[str(settings.time_column)]
    if not isinstance(entity, PlaceholderColumn) or entity.kind != "identifier":
        raise InputError(f"`entity_column={entity.name!r}` must have the type identifier.")
    if not isinstance(time, NumberColumn):
        raise InputError(
            f"`time_column={time.name!r}` must hold several dates or numbers, but its type is "
            f"{time.kind}. Declare its format with `types`."
        )
    require_filled_column(not entity.missing_rate, "entity_column", entity.name)
    require_filled_column(time.missing_text is None, "time_column", time.name)
    return time


def _find_common_gaps(gaps: np.ndarray, subjects: np.ndarray, min_count: int) -> tuple[float, ...]:
    """Return the few values that make up most `gaps`, as billing periods do; otherwise none."""
    is_present = ~np.isnan(gaps)
    values, codes, counts = np.unique(gaps[is_present], return_inverse=True, return_counts=True)
    is_common = counts >= MIN_COMMON_GAP_FRACTION * len(codes)
    is_common &= count_subjects(codes, subjects[is_present]) >= min_count
    is_periodic = counts[is_common].sum() >= MIN_PERIODIC_FRACTION * len(codes)
    return tuple(values[is_common].tolist()) if is_periodic else ()


def _fit_part(values: np.ndarray, subjects: np.ndarray, min_count: int) -> Marginal:
    """Fit one part of the times. If too few entities have it, samples do not use it either."""
    is_present = ~np.isnan(values)
    if len(pd.unique(subjects[is_present])) < min_count:
        return Marginal.fit(np.ones(1))
    return Marginal.fit(values[is_present], subjects[is_present], min_count)


def _fit_regression(codec: EventCodec, dataset: TableDataset) -> MomentRegression:
    """Fit to the events of evenly spaced entities, as a codec without a regression encodes them."""
    stride = math.ceil(len(dataset) / MAX_REGRESSION_ROWS)
    examples = extract_examples(codec, dataset[dataset.subjects % stride == 0]).values[:]
    x = codec.encode(examples, RandomStream("regression")).double().numpy()
    (row_width,) = codec.row_codec.encoded_shape
    part_count = len(codec.time_parts)
    return MomentRegression.fit(
        x[:, row_width : -len(codec.row_codec.category_counts)],
        np.where(np.isnan(examples[:, :part_count]), np.nan, x[:, :part_count]),
    )


def _find_static_columns(
    table: TableCodec, dataset: TableDataset, order: EventOrder, time_column: str
) -> tuple[str, ...]:
    has_changed = np.array([column.name == time_column for column in table.modeled_columns])
    for chunk in order.iterate_chunks(len(table.modeled_columns)):
        values = dataset.values[chunk.rows]
        changes = find_changes(values, chunk.shift_values(values))
        has_changed |= changes[chunk.compute_event_indices() > 0].any(0)
    pairs = zip(table.modeled_columns, has_changed, strict=True)
    return tuple(column.name for column, is_varying in pairs if not is_varying)


def _find_static_identifiers(
    table: TableCodec, source: Source, order: EventOrder
) -> tuple[str, ...]:
    """Return the other identifiers that have one value for each entity, such as an address."""
    names = [column.name for column in table.columns if column.kind == "identifier"]
    names.remove(str(table.entity_column))
    if not names:
        return ()
    parts = [np.stack([hash_keys(p, [name]) for name in names], 1) for p in read_parts(source)]
    hashes = np.concatenate(parts)[order.rows]
    is_static = (hashes[1:] == hashes[:-1])[order.compute_event_indices()[1:] > 0].all(0)
    return tuple(name for name, is_kept in zip(names, is_static, strict=True) if is_kept)


def _refit_derivations(
    table: TableCodec, dataset: TableDataset, time_column: str, static_columns: Collection[str]
) -> TableCodec:
    """Return `table`, in which neither the time nor a static column derives from a varying one."""
    varying_numbers = {column.name for column in table.number_columns} - {*static_columns}
    varying_numbers.remove(time_column)

    def is_usable(rule: Rule) -> bool:
        target = rule.names[0]
        is_fixed = target == time_column or target in static_columns
        return not is_fixed or all(name in static_columns for name in rule.names)

    if all(is_usable(derivation.rule) for derivation in table.derivations):
        return table
    rules: list[Rule] = []
    for rule in (derivation.rule for derivation in table.derivations):
        terms = [name for name in rule.names[1:] if name in varying_numbers]
        if is_usable(rule):
            rules.append(rule)
        elif isinstance(rule, SumRule) and terms:
            rules.append(_solve_sum(rule, terms[0]))
    derivations = fit_derivations(
        rules, table.modeled_columns, dataset.values, dataset.subjects, table.min_count or 1
    )
    return replace(table, derivations=derivations)


def _solve_sum(rule: SumRule, term: str) -> SumRule:
    """Return the sum with `term` as its first column. Only its remainders keep their meaning."""
    weights = dict(zip(rule.names, (-1.0, *rule.weights), strict=True))
    scale = -1 / weights.pop(term)
    return replace(
        rule,
        names=(term, *weights),
        weights=tuple(scale * weight for weight in weights.values()),
        remainders=tuple(sorted(scale * remainder for remainder in rule.remainders)),
    )
