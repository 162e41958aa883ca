"""Detect what kind of data a source holds, and find its labels and its validation split."""

from collections.abc import Mapping

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from backdrift.data.arrays import array_files, named_arrays, parquet_images
from backdrift.data.arrays.examples import get_rank, parse_labels, to_numpy
from backdrift.data.images.image_sources import find_split_directories, holds_image_files
from backdrift.data.label_files import read_label_file
from backdrift.data.plain_files import get_suffix
from backdrift.data.sources import Source, as_path
from backdrift.data.tables import table_files
from backdrift.data.text.text_formats import TEXT_SUFFIXES
from backdrift.runtime.errors import require


def detect_kind(source: Source, has_text_column: bool) -> str | None:
    """Return "text", "table" or "array"; None for a file of an unknown format."""
    if holds_image_files(source):
        return "array"
    table_kind = "text" if has_text_column else "table"
    path = as_path(source)
    if path is None:
        if _is_data_frame(source) or _is_column_dict(source):
            return table_kind
        return "text" if _holds_strings(source) else "array"
    suffix = get_suffix(path)
    if not has_text_column and parquet_images.find_image_columns(path):
        return "array"
    if suffix in table_files.SUFFIXES:
        return table_kind
    if suffix in TEXT_SUFFIXES:
        return "text"
    return "array" if path.suffix.lower() in array_files.SUFFIXES else None


def _is_data_frame(source: Source) -> bool:
    """Return whether `source` is a table of pandas, Polars, Arrow or a similar library."""
    match source:
        case object(columns=_):
            return True
    return False


def _is_column_dict(source: Source) -> bool:
    """Return whether `source` maps names to one-dimensional columns of one length."""
    if not isinstance(source, Mapping) or isinstance(source, np.lib.npyio.NpzFile):
        return False
    columns = [source[key] for key in source]
    if not all(get_rank(column) == 1 or isinstance(column, range) for column in columns):
        return False
    for key, column in source.items():
        # As a table, it would be a model of file names.
        is_file_list = holds_image_files(column) or array_files.is_path_list(column)
        require(
            str(key).lower() not in named_arrays.DATA_NAMES or not is_file_list,
            f"`data[{key!r}]` lists files. Pass that list as `data`, and any classes as `labels`.",
        )
    is_flat = not any(get_rank(next(iter(column), None)) for column in columns)
    return is_flat and len(set(map(len, columns))) == 1


def _holds_strings(source: Source) -> bool:
    if isinstance(source, Mapping | DataLoader | IterableDataset):
        return False  # Reading a stream's first item could consume it.
    if not np.iterable(source) or array_files.is_path_list(source):
        return False
    return isinstance(next(iter(source), None), str)


def find_validation_split(source: Source) -> Source | None:
    """Return the source's own validation split, if it has one."""
    if array_files.has_validation_split(source) and not _is_column_dict(source):
        return source
    path = as_path(source)
    return find_split_directories(path).get("valid") if path else None


def read_labels(source: Source, count: int, names: np.ndarray | None = None) -> np.ndarray:
    """Read one class name for each of `count` examples, from an array or a text file.

    Args:
        names: Each example's file name or FASTA header, by which a file's rows are matched.
    """
    path = as_path(source)
    if path is None:
        return parse_labels(to_numpy(source), count)
    if path.suffix.lower() in array_files.SUFFIXES:
        values, labels = array_files.load_numpy(source)
        return parse_labels(values if labels is None else labels, count)
    return np.array(read_label_file(path, count, None if names is None else names.tolist()))
