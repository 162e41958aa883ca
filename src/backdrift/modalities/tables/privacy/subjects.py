"""Assign each row its subject: the person, or other entity, that it describes."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pandas as pd

from backdrift.data.cache import concatenate_to_memmap
from backdrift.data.sources import Source
from backdrift.data.tables.table import Table
from backdrift.data.tables.table_files import read_parts
from backdrift.modalities.tables.columns.cells import factorize_cells

NO_KEY = 0
_HASH_MULTIPLIER = np.uint64(1_000_003)


def hash_keys(table: Table, key_columns: Sequence[str]) -> np.ndarray:
    """Return a uint64 hash of each row's key; `NO_KEY` if its cells are empty or absent."""
    hashes = np.full(len(table), NO_KEY, np.uint64)
    for name in filter(table.has_column, key_columns):
        texts, codes = factorize_cells(table.cells[table.find_name(name)])
        cells = np.array(texts, dtype=object)
        cell_hashes = pd.util.hash_array(cells) * (cells != "")
        hashes = hashes * _HASH_MULTIPLIER + cell_hashes[codes]
    return hashes


def index_subjects(hashes: np.ndarray) -> np.ndarray:
    """Number the keys from 0, in order of appearance. Each `NO_KEY` row is its own subject."""
    codes = pd.factorize(hashes)[0]
    return np.asarray(
        pd.factorize(np.where(hashes == NO_KEY, -1 - np.arange(len(codes)), codes))[0]
    )


def read_subjects(source: Source, key_column: str) -> np.ndarray:
    """Return each row's subject index. Rows that are equal in `key_column` share one."""
    hashes = [hash_keys(part, [key_column]) for part in read_parts(source)]
    return index_subjects(np.concatenate(hashes))


def read_with_subjects(
    source: Source, key_columns: Sequence[str] | None, convert: Callable[[Table], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return `convert`'s result for all rows of `source`, and each row's subject index.

    Args:
        key_columns: Rows that are equal in these share a subject. With None, each row is one.
        convert: Maps a part of the table to an array with one entry for each row.
    """
    hashes = []

    def read_arrays() -> Iterator[np.ndarray]:
        for table in read_parts(source):
            hashes.append(hash_keys(table, key_columns or ()))
            yield convert(table)

    values = concatenate_to_memmap(read_arrays())
    return values, index_subjects(np.concatenate(hashes))
