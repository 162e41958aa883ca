"""Read named fields from whatever users pass as `condition`, and from the data's own columns."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd
from PIL import Image
from torch.utils.data import Dataset as TorchDataset

from backdrift.data.arrays import array_files, numpy_files
from backdrift.data.arrays.examples import get_rank, to_numpy
from backdrift.data.images import image_sources
from backdrift.data.plain_files import get_suffix, read_nonblank_lines
from backdrift.data.sources import Source, as_path
from backdrift.data.tables.table import Table
from backdrift.data.tables.table_files import SUFFIXES, read_table
from backdrift.data.text.text_files import clean_cells, is_table
from backdrift.pairing.columns import STRING_TYPES, parse_columns
from backdrift.runtime.errors import require
from backdrift.runtime.logging import logger

DEFAULT_NAME = "condition"
"""The name of a field whose source gives it none."""

FILE_NAME_COLUMNS = ("file_name", "filename", "file")


@dataclass(frozen=True)
class GivenField:
    """One field as the user gave it.

    Attributes:
        values: One row for each condition: numbers, strings, or `ImageEntry` objects.
        origin: Where the values came from, for messages.
        keys: The file name that each row belongs to; None if rows pair by their order.
        cells: The column of a table that `values` were parsed from.
        is_list: Whether the user listed files, which pair by order if none of their names match.
        is_metadata: Whether it is from a directory's metadata, which may omit or repeat a file.
    """

    values: np.ndarray
    origin: str
    keys: Sequence[str] | None = None
    cells: pd.Series | None = None
    is_list: bool = False
    is_metadata: bool = False

    @property
    def is_shared(self) -> bool:
        """Whether it is one value that serves any number of examples."""
        return len(self.values) == 1 and self.keys is None

    @property
    def may_hold_images(self) -> bool:
        return self.values.ndim >= 3 or (
            self.values.dtype == object and not isinstance(self.values[0], str)
        )


@dataclass(frozen=True)
class OpenTable:
    """A table of conditions, without the column that names its files.

    Attributes:
        origin, keys, is_metadata: As in `GivenField`.
        directory: What the paths of images are relative to.
    """

    table: Table
    origin: str
    directory: Path
    keys: Sequence[str] | None = None
    is_metadata: bool = False

    @property
    def column_names(self) -> list[str]:
        """The columns that may be fields: all but the file names and an unnamed index."""
        names = self.table.cells
        reserved = [self.table.find_name(n) for n in FILE_NAME_COLUMNS if self.table.has_column(n)]
        return [name for name in names if name not in reserved and not name.startswith("Unnamed: ")]


@dataclass(frozen=True)
class SourceReader:
    """Reads sources of conditions.

    Attributes:
        split: The split to read, of a source that has splits.
        cell_types, missing: As `parse_columns` takes them, under the names of fields.
    """

    split: str
    cell_types: Mapping[str, str] = field(default_factory=dict)
    missing: Collection[str] = ()

    def open_sources(self, condition: Source) -> tuple[dict[str, GivenField], list[OpenTable]]:
        """Return the fields that `condition` gives directly, and its tables."""
        fields: dict[str, GivenField] = {}
        tables = []
        for name, source in self._iterate_sources(condition):
            if isinstance(source, pd.Series) and _has_file_index(source):
                fields |= self.read_columns(self.open_table(source.rename(name)), [name])
            elif not self._is_literal(name, source) and is_table(source):
                tables.append(self.open_table(source))
            else:
                fields[name] = self._read_field(name, source)
        return fields, tables

    def open_table(self, source: Source) -> OpenTable:
        """Read a table. Of file names such as train/a.png, only this split's are kept."""
        if isinstance(source, pd.DataFrame | pd.Series) and _has_file_index(source):
            source = source.rename_axis(FILE_NAME_COLUMNS[0]).reset_index()
        table = read_table(source)
        path = as_path(source)
        opened = OpenTable(table, str(path or "the table"), path.parent if path else Path())
        key_column = next(filter(table.has_column, FILE_NAME_COLUMNS), None)
        if key_column is None:
            return opened
        cells = clean_cells(table, table.find_name(key_column))
        paths = [PurePosixPath(cell.replace("\\", "/")) for cell in cells]
        splits = [image_sources.SPLITS.get(str(p).partition("/")[0].lower()) for p in paths]
        split = self.split if self.split in splits else "valid"
        if not all(splits) or split not in splits:
            return replace(opened, keys=list(map(str, paths)))
        is_selected = np.array(splits) == split
        keys = [str(paths[index]).partition("/")[2] for index in np.flatnonzero(is_selected)]
        origin = f"{opened.origin} ({split})"
        return OpenTable(table.select_rows(is_selected), origin, opened.directory, keys)

    def open_own_table(self, data: Source, text_column: str | None) -> OpenTable | None:
        """Return the data itself if it is a table, or an image directory's metadata file.

        Args:
            text_column: The column that is modeled as text. Its empty cells are not examples.
        """
        path = as_path(data)
        if path is not None and path.is_dir():
            metadata = _find_metadata(
                image_sources.find_split_root(path, self.split)
            ) or _find_metadata(path)
            if metadata is None:
                return None
            opened = self.open_table(metadata)
            if opened.keys is None:
                logger.info(f"Skipping {metadata}, which has no column named file_name.")
                return None
            return replace(opened, is_metadata=True)
        if not is_table(data) or (isinstance(data, Mapping) and not _has_flat_columns(data)):
            return None
        table = read_table(data)
        if text_column is not None:
            cells = clean_cells(table, table.find_name(text_column))
            table = table.select_rows(np.fromiter(map(bool, cells), bool))
        return OpenTable(table, str(path or "the table"), path.parent if path else Path())

    def read_columns(self, opened: OpenTable, names: Sequence[str]) -> dict[str, GivenField]:
        """Return these columns of a table, under these names, whatever their letter case there."""
        own_names = {opened.table.find_name(name): name for name in names}
        cell_types = {
            opened.table.find_name(name): cell_type
            for name, cell_type in self.cell_types.items()
            if opened.table.has_column(name)
        }
        columns = parse_columns(opened.table, own_names, cell_types, self.missing, opened.directory)
        keys = opened.keys
        if keys is None:  # A column of image names that is not a field can only name the examples.
            others = (cells for name, cells in opened.table.cells.items() if name not in own_names)
            keys = next(
                (list(cells) for cells in others if image_sources.holds_image_files(cells)), None
            )
        return {
            own_names[name]: GivenField(
                values,
                opened.origin,
                keys,
                _get_cells(opened.table, name),
                is_metadata=opened.is_metadata,
            )
            for name, values in columns.items()
        }

    def _iterate_sources(self, condition: Source) -> Iterator[tuple[str, Source]]:
        path = as_path(condition)
        if path is not None and path.suffix.lower() == ".npz" and numpy_files.is_archive(path):
            for name in numpy_files.read_shapes(path):
                yield name, numpy_files.load_member(path, name)
        elif isinstance(condition, Mapping) and not set(FILE_NAME_COLUMNS) & set(condition):
            yield from ((str(name), source) for name, source in condition.items())
        elif condition is not None:
            yield DEFAULT_NAME, path or condition

    def _is_literal(self, name: str, source: Source) -> bool:
        """Return whether `source` is one value of a field of strings, and so not a path."""
        return isinstance(source, str) and self.cell_types.get(name) in STRING_TYPES

    def _read_field(self, name: str, source: Source) -> GivenField:
        if self._is_literal(name, source):
            source = [source]
        path = as_path(source)
        origin = str(path or f"the condition {name!r}")
        require(
            not isinstance(source, TorchDataset | Iterator),
            f"{origin} must be an array, a list, a table or a path, not a {type(source).__name__}.",
        )
        if _holds_unequal_arrays(source):
            require(
                all(item.dtype == np.uint8 for item in source),
                f"{origin} has arrays of several shapes. Give such images as uint8 or as files.",
            )
            source = list(map(Image.fromarray, source))
        if image_sources.holds_image_files(source):
            return self._read_images(source, origin)
        if path is not None and path.suffix.lower() not in array_files.SUFFIXES:
            require(
                get_suffix(path) == ".txt",
                f"Cannot read {path} as a condition. Give an image directory, or a file with one "
                f"of the suffixes {', '.join((*array_files.SUFFIXES, '.txt', *SUFFIXES))}.",
            )
            source = [line.strip() for line in read_nonblank_lines(path)]
        elif path is not None:
            source, _ = array_files.load_numpy(path)
        values = np.atleast_1d(to_numpy(source))
        require(values.size, f"{origin} is empty.")
        if values.dtype.kind in "biuf" and self.cell_types.get(name) not in STRING_TYPES:
            is_masked = isinstance(values, np.ma.MaskedArray)
            return GivenField(np.ma.filled(values * 1.0, np.nan) if is_masked else values, origin)
        require(values.ndim == 1, f"{origin} has shape {values.shape}, but strings take (count,).")
        table = OpenTable(read_table(pd.DataFrame({name: values}).infer_objects()), origin, Path())
        return self.read_columns(table, [name])[name]

    def _read_images(self, source: Source, origin: str) -> GivenField:
        entries = image_sources.list_images(source, self.split)
        values = np.fromiter(entries, object)
        path = as_path(source)
        if path is None:
            require(
                not isinstance(source, Sized) or len(entries) == len(source),
                f"{origin} lists a file that cannot be read.",
            )
            has_names = len(entries) > 1 and all(isinstance(entry.item, str) for entry in entries)
            return GivenField(
                values, origin, [e.name for e in entries] if has_names else None, is_list=True
            )
        if not path.is_dir():
            return GivenField(values, origin)
        root = str(entries[0].item)[: -len(entries[0].name)].rstrip(os.sep)
        return GivenField(values, root, [entry.name for entry in entries])


def _get_cells(table: Table, name: str) -> pd.Series:
    series = table.get_series(name)
    return pd.Series(list(clean_cells(table, name)), dtype=object) if series is None else series


def _find_metadata(directory: Path) -> Path | None:
    paths = sorted(directory.glob("metadata.*", case_sensitive=False))
    return next((path for path in paths if get_suffix(path) in SUFFIXES), None)


def _has_flat_columns(source: Mapping[object, Source]) -> bool:
    return all(get_rank(column) == 1 for column in source.values())


def _has_file_index(source: pd.DataFrame | pd.Series) -> bool:
    return source.index.name in FILE_NAME_COLUMNS or image_sources.holds_image_files(source.index)


def _holds_unequal_arrays(source: Source) -> bool:
    is_list = isinstance(source, list) and all(isinstance(item, np.ndarray) for item in source)
    return is_list and len({item.shape for item in source}) > 1


def find_split(data: Source, default: str) -> str:
    """Return the split that the directory of `data` is named for, or else `default`."""
    path = as_path(data)
    directory = path if path is None or path.is_dir() else path.parent
    return image_sources.SPLITS.get(directory.name.lower(), default) if directory else default
