"""Read a table as one number for each cell and one subject for each row, and split it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from backdrift.data.dataset import Dataset
from backdrift.data.sources import Source
from backdrift.data.splits import MIN_SPLIT_SIZE, compute_validation_size, split_randomly
from backdrift.modalities.tables.columns.types import (
    ModeledColumn,
)
from backdrift.modalities.tables.columns.values import read_values
from backdrift.modalities.tables.privacy.subjects import (
    read_with_subjects,
)


@dataclass(frozen=True)
class TableDataset(Dataset):
    """A table's values, with the index of each row's subject in `subjects`.

    Attributes:
        condition_subjects: The subjects by which each of the table's condition columns counts.
        condition_types: The setting `types`, for the conditions that come from another source.
    """

    subjects: np.ndarray = field(kw_only=True)
    condition_subjects: Mapping[str, np.ndarray] = field(default_factory=dict, kw_only=True)
    condition_types: Mapping[str, str] = field(default_factory=dict, kw_only=True)

    def __getitem__(self, index: np.ndarray | slice) -> TableDataset:
        return TableDataset(
            **vars(super().__getitem__(index)),
            subjects=self.subjects[index],
            condition_subjects={n: rows[index] for n, rows in self.condition_subjects.items()},
            condition_types=self.condition_types,
        )


def read_dataset(
    source: Source,
    columns: Sequence[ModeledColumn],
    missing_markers: Collection[str],
    key_columns: Sequence[str] | None,
) -> TableDataset:
    """Apply `read_values` to all of `source`. Rows equal in `key_columns` share a subject."""
    convert = partial(read_values, columns=columns, missing_markers=missing_markers)
    values, subjects = read_with_subjects(source, key_columns, convert)
    return TableDataset(values, subjects=subjects)


def split_by_subject(
    dataset: Dataset, min_count: int | None, min_size: int
) -> tuple[Dataset, Dataset]:
    """Return the training and held-out rows. `min_count` is the codec's."""
    if min_count is None or not isinstance(dataset, TableDataset):
        # Equal rows are usually different people. Holding them all out would erase their kind.
        return split_randomly(dataset, np.arange(len(dataset)), min_size)
    sizes = np.bincount(dataset.subjects)
    if len(sizes) < MIN_SPLIT_SIZE:
        return split_randomly(dataset, np.arange(len(dataset)), MIN_SPLIT_SIZE)
    budget = max(compute_validation_size(len(dataset), MIN_SPLIT_SIZE), int(sizes.min()))
    order = np.random.default_rng(0).permutation(len(sizes))
    order = order[sizes[order] <= budget]
    count = min(len(sizes) // 5, (sizes[order].cumsum() <= budget).sum())
    is_held_out = np.isin(dataset.subjects, order[:count])
    return dataset[~is_held_out], dataset[is_held_out]
