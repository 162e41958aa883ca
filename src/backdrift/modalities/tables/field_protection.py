"""Remove from the fields of a condition every value that too few subjects hold."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from backdrift.data.dataset import Values, sample_examples
from backdrift.data.fields.base import Field
from backdrift.data.fields.categories import ABSENT, CategoryField
from backdrift.data.fields.embedded_texts import EmbeddedTextField
from backdrift.data.fields.texts import PADDING, TextField
from backdrift.data.fields.vectors import (
    MAX_SAMPLED_VALUES,
    NORMAL_INTERQUARTILE_RANGE,
    QUANTILE_COUNT,
    VectorField,
)
from backdrift.data.tables.table import Table
from backdrift.modalities.tables.columns.bins import count_subjects
from backdrift.modalities.tables.columns.marginal import Marginal
from backdrift.modalities.tables.datasets import TableDataset
from backdrift.modalities.tables.privacy.field_subjects import infer_field_subjects
from backdrift.modalities.tables.privacy.fields import (
    ProtectedCategoryField,
    ProtectedTextField,
    WithheldField,
)
from backdrift.modalities.tables.privacy.protection import RARE_VALUE_TEXT
from backdrift.runtime.logging import logger, suppress_logging


def protect_fields(
    fields: tuple[Field, ...], training: TableDataset, min_count: int
) -> tuple[Field, ...]:
    """Return `fields` without what fewer than `min_count` subjects of `training` hold."""
    subjects = _assign_subjects(fields, training)
    protected = tuple(
        _protect_field(field, training.conditions[field.name], subjects[field.name], min_count)
        for field in fields
    )
    for field in protected:
        if isinstance(field, WithheldField):
            logger.info(
                f"The condition {field.name!r} is ignored: it identifies subjects, or fewer than "
                f"{min_count} share any value. If it is public, use `types` or `min_count=1`."
            )
    return protected


def _assign_subjects(fields: tuple[Field, ...], training: TableDataset) -> dict[str, np.ndarray]:
    """Return the subjects that count for each field. Only single cells can be identifiers."""
    assigned = {field.name: training.subjects for field in fields}
    own_header = Table(dict(training.condition_subjects))
    external = {}
    for field in fields:
        values = training.conditions[field.name]
        if field.spec.kind in ("array", "channels") or values[:1].size > 1:
            continue
        if own_header.has_column(field.name):
            assigned[field.name] = training.condition_subjects[own_header.find_name(field.name)]
        else:
            external[field.name] = values[:].ravel()
    if not external:
        return assigned
    header = Table(external)
    types = {n: kind for n, kind in training.condition_types.items() if header.has_column(n)}
    return assigned | infer_field_subjects(pd.DataFrame(external), training.subjects, types)


def _protect_field(field: Field, values: Values, subjects: np.ndarray, min_count: int) -> Field:
    protected: Field | None = field.round_statistics()
    match field:
        case _ if len(pd.unique(subjects)) < min_count:
            protected = None
        case CategoryField():
            protected = _protect_categories(field, values[:], subjects, min_count)
        case TextField():
            protected = _protect_words(field, values[:], subjects, min_count)
        case VectorField(size=1):
            protected = _protect_number(field, values[:].ravel(), subjects, min_count)
        case VectorField():
            protected = _protect_vector(field, values, subjects, min_count)
        case EmbeddedTextField() if len(pd.unique(subjects[values[:] != ""])) < min_count:
            protected = None  # Otherwise it stores only an average.
    return protected or WithheldField(field.name, field.cell_type)


def _protect_categories(
    field: CategoryField, given: np.ndarray, subjects: np.ndarray, min_count: int
) -> Field | None:
    indices = field.prepare(given, strict=False)
    is_present = indices != ABSENT
    is_common = count_subjects(indices[is_present], subjects[is_present]) >= min_count
    if not is_common.any():
        return None
    counts = {field.categories[index]: field.counts[index] for index in np.flatnonzero(is_common)}
    if rare_row_count := sum(field.counts) - sum(counts.values()):
        counts[RARE_VALUE_TEXT] = counts.get(RARE_VALUE_TEXT, 0) + rare_row_count
    return ProtectedCategoryField(field.name, tuple(counts), tuple(counts.values()))


def _protect_words(
    field: TextField, given: np.ndarray, subjects: np.ndarray, min_count: int
) -> Field | None:
    with suppress_logging():
        tokens = field.prepare(given, strict=False)
    rows, positions = np.nonzero(tokens != PADDING)
    is_common = count_subjects(tokens[rows, positions], subjects[rows]) >= min_count
    common = tuple(field.tokens[index] for index in np.flatnonzero(is_common))
    return ProtectedTextField(field.name, field.unit, common, field.length) if common else None


def _protect_number(
    field: VectorField, given: np.ndarray, subjects: np.ndarray, min_count: int
) -> Field | None:
    """Take the statistics from the binned distribution that a modeled column would store."""
    is_present = np.isfinite(given)
    if len(pd.unique(subjects[is_present])) < min_count:
        return None
    marginal = Marginal.fit(given[is_present].astype(np.float64), subjects[is_present], min_count)
    quantiles = marginal.compute_quantiles((np.arange(QUANTILE_COUNT) + 0.5) / QUANTILE_COUNT)
    lower, median, upper = np.quantile(quantiles, [0.25, 0.5, 0.75])
    scale = (upper - lower) / NORMAL_INTERQUARTILE_RANGE or quantiles.std() or 1.0
    return replace(
        field,
        mean=torch.tensor([median], dtype=torch.float64),
        scale=torch.tensor([scale], dtype=torch.float64),
        quantiles=torch.from_numpy(quantiles),
    )


def _protect_vector(
    field: VectorField, values: Values, subjects: np.ndarray, min_count: int
) -> Field:
    """Round each entry's statistics, and reset those of an entry that too few subjects have."""
    rows = sample_examples(np.arange(len(values)), MAX_SAMPLED_VALUES // field.size)
    is_present = pd.DataFrame(np.isfinite(values[rows].reshape(len(rows), -1)))
    subject_counts = is_present.groupby(subjects[rows]).any().sum()
    is_common = torch.tensor(subject_counts.to_numpy() >= min_count)
    mean = field.mean.where(is_common, 0)
    return replace(field, mean=mean, scale=field.scale.where(is_common, 1)).round_statistics()
