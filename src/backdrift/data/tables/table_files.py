"""Read tables of any format as cells of text, and write them."""

import csv
import json
import math
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np
import pandas as pd

from backdrift.data.plain_files import chunk_by_size, get_suffix, read_nonblank_lines
from backdrift.data.sources import Source, as_path
from backdrift.data.tables.csv_files import CsvFile
from backdrift.data.tables.formulas import escape_formula
from backdrift.data.tables.frame_types import ArrowType, format_series, replace_cells
from backdrift.data.tables.table import Table, name_column
from backdrift.data.tables.table_headers import (
    MAX_TITLE_ROWS,
    find_header_index,
    is_units_row,
    validate_header,
)
from backdrift.runtime.errors import InputError, import_extra, require

SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", ".jsonl", ".ndjson")
MAX_COLUMNS = 2000
PART_CELLS = 2**18


@runtime_checkable
class _PandasConvertible(Protocol):
    """A table of another library, such as Arrow or Polars."""

    def to_pandas(self) -> pd.DataFrame: ...


def read_parts(source: Source) -> Iterator[Table]:
    """Yield consecutive rows of a file with one of `SUFFIXES`, a DataFrame or a dict of columns."""
    path = as_path(source)
    if path is None:
        yield _convert_to_table(_convert_to_frame(source), "The table")
    elif get_suffix(path) == ".parquet":
        yield from _read_parquet(path)
    elif get_suffix(path) == ".xlsx":
        yield _read_workbook(path)
    elif get_suffix(path) in (".jsonl", ".ndjson"):
        yield from _read_json_lines(path)
    else:
        yield from _read_csv(path)


def read_table(source: Source, max_cells: float = math.inf) -> Table:
    """Read a whole table, or from a larger one a uniform sample of at most `max_cells` cells."""
    return sample_rows(read_parts(source), max_cells)


def sample_rows(parts: Iterable[Table], max_cells: float) -> Table:
    """Concatenate `parts`, or a uniform sample of their rows with at most `max_cells` cells."""
    tables: list[Table] = []
    row_keys: list[np.ndarray] = []
    rng = np.random.default_rng(0)
    fraction = 1.0
    for part in parts:
        keys = rng.random(len(part))
        tables.append(part.select_rows(keys < fraction))
        row_keys.append(keys[keys < fraction])
        while sum(map(len, row_keys)) * len(part.cells) > max_cells:
            fraction *= 0.8
            pairs = zip(tables, row_keys, strict=True)
            tables = [table.select_rows(keys < fraction) for table, keys in pairs]
            row_keys = [keys[keys < fraction] for keys in row_keys]
    if len(tables) == 1:
        return tables[0]
    cells = {name: np.concatenate([table.cells[name] for table in tables]) for name in part.cells}
    frame = None if part.frame is None else _concatenate_frames([t.frame for t in tables])
    return replace(part, cells=cells, frame=frame)


def _concatenate_frames(frames: list[pd.DataFrame]) -> pd.DataFrame:
    joined = pd.concat(frames, ignore_index=True)
    for name, dtype in frames[0].dtypes.items():
        # Each row group of a Parquet file has its own dictionary.
        if isinstance(dtype, pd.CategoricalDtype) and joined[name].dtype != dtype:
            joined[name] = joined[name].astype(pd.CategoricalDtype(ordered=dtype.ordered))
    return joined


def _convert_to_frame(source: Source) -> pd.DataFrame:
    if isinstance(source, pd.DataFrame):
        return source
    if isinstance(source, _PandasConvertible):
        return source.to_pandas()
    require(
        isinstance(source, Mapping),
        f"A table is a DataFrame, a dict of columns or a file: {', '.join(SUFFIXES)}.",
    )
    try:
        return pd.DataFrame(dict(source))
    except ValueError as error:
        raise InputError(f"The columns must be 1-D and of equal length: {error}") from error


def _convert_to_table(frame: pd.DataFrame, source: object) -> Table:
    names = [str(label) for label in frame.columns]
    _validate_shape(names, len(frame), source)
    return Table({name: format_series(frame.iloc[:, i]) for i, name in enumerate(names)}, frame)


def _validate_shape(names: list[str], row_count: int, source: object) -> None:
    require(names and row_count, f"{source} has no rows of data.")
    require(len(names) <= MAX_COLUMNS, f"{source} is past the limit of {MAX_COLUMNS:,} columns.")
    name, count = Counter(names).most_common(1)[0]
    require(count == 1, f"{source} has {count} columns named {name!r}. Give each its own name.")


def _read_csv(path: Path) -> Iterator[Table]:
    file = CsvFile.from_path(path)
    names = [name_column(file.header[index], index) for index in file.column_indices]
    parts = chunk_by_size(file.read_rows(), PART_CELLS)
    first = next(parts, [])
    _validate_shape(names, len(first), path)
    for rows in chain([first], parts):
        yield Table(dict(zip(names, np.array(rows, dtype=object).T, strict=True)), csv_file=file)


def _read_parquet(path: Path) -> Iterator[Table]:
    arrow = import_extra("pyarrow", "parquet")
    try:
        file = import_extra("pyarrow.parquet", "parquet").ParquetFile(path)
        require(file.metadata.num_rows, f"{path} has no rows of data.")
        types = {field.name: field.type for field in file.schema_arrow}
        for batch in file.iter_batches(1 + PART_CELLS // file.metadata.num_columns):
            frame = _reset_index(batch.to_pandas(integer_object_nulls=True))
            for name, arrow_type in types.items():
                if arrow.types.is_integer(arrow_type) and frame.dtypes.get(name) == np.dtype("O"):
                    nullable = str(arrow_type).title().replace("Uint", "UInt")
                    frame[name] = frame[name].astype(nullable)
            yield replace(_convert_to_table(frame, path), arrow_types=types)
    except (OSError, arrow.ArrowException) as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def _reset_index(frame: pd.DataFrame) -> pd.DataFrame:
    """Turn a named index into columns, and drop any other."""
    is_data = all(name is not None and name not in frame for name in frame.index.names)
    return frame.reset_index(drop=not is_data)


def _read_workbook(path: Path) -> Table:
    try:
        sheet = pd.read_excel(path, header=None, dtype=object, na_filter=False, engine="openpyxl")
    except (OSError, ValueError, KeyError, SyntaxError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read {path} as a workbook: {error}") from error
    sheet = sheet.mask(sheet == "").dropna(how="all").dropna(axis=1, how="all")
    rows = [list(format_series(row)) for _, row in sheet.head(5 * MAX_TITLE_ROWS).iterrows()]
    index = find_header_index(rows)
    require(len(rows) > index + 1, f"The first sheet of {path} has no rows of data.")
    validate_header(rows[index], rows[index + 1 :], path)
    has_units = len(rows) > index + 2 and is_units_row(rows[index + 1], rows[index + 2 :])
    frame = sheet.iloc[index + 1 + has_units :].infer_objects().reset_index(drop=True)
    frame.columns = list(map(name_column, rows[index], sheet.columns, strict=True))
    return _convert_to_table(frame, path)


def _read_json_lines(path: Path) -> Iterator[Table]:
    def read_records() -> Iterator[dict[str, object]]:
        for number, line in enumerate(read_nonblank_lines(path), 1):
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise InputError(f"Record {number} of {path} is not JSON: {error}") from error
            require(isinstance(record, dict), f"Record {number} of {path} is not a JSON object.")
            yield record

    # A record may omit keys, so only a full pass gives the columns.
    names = list(dict.fromkeys(chain.from_iterable(read_records())))
    _validate_shape(names, len(names), path)
    for records in chunk_by_size(read_records(), PART_CELLS):
        frame = pd.DataFrame(records, columns=names, dtype=object)
        for name in names:
            if pd.api.types.infer_dtype(frame[name]) == "integer" and frame[name].hasnans:
                frame[name] = frame[name].convert_dtypes()  # float64 would round long integers.
        yield _convert_to_table(frame.infer_objects(), path)


def rewrite_table(table: Table, new_cells: Mapping[str, np.ndarray], path: Path) -> None:
    """Write a whole table from `read_table`, with only the cells that differ replaced.

    From CSV or TSV to the same format, every other byte stays. From a DataFrame or Parquet file
    to Parquet, labels and dtypes stay.

    Args:
        new_cells: For some columns, one string for each row. In delimited text they are written
            as given if the source is too, so pass generated ones through `escape_formula`.
        path: A file other than the source. Its suffix names the format.
    """
    columns = {
        table.find_name(name): np.asarray(cells, object) for name, cells in new_cells.items()
    }
    masks = {name: cells != table.cells[name] for name, cells in columns.items()}
    indices = {name: index for index, name in enumerate(table.cells)}
    file = table.csv_file
    if file is not None and _is_same_format(file, path):
        changes: dict[int, dict[int, str]] = defaultdict(dict)
        for name, mask in masks.items():
            for row_index in np.flatnonzero(mask).tolist():
                changes[row_index][indices[name]] = columns[name][row_index]
        file.rewrite_cells(changes, path)
    elif get_suffix(path) != ".parquet":
        cells: Mapping[str, Iterable[str]] = table.cells | columns
        if file is None:
            cells = {
                escape_formula(name): map(escape_formula, texts) for name, texts in cells.items()
            }
        write_cells([cells], path, table.separator, table.encoding)
    elif table.frame is None:
        write_parquet([pd.DataFrame(table.cells | columns)], path)
    else:
        frame = table.frame.copy()
        for name, mask in masks.items():
            series = replace_cells(table.get_series(name), mask, columns[name][mask])
            frame.isetitem(indices[name], series)
        write_parquet([frame], path, table.arrow_types)


def _is_same_format(file: CsvFile, path: Path) -> bool:
    suffix = get_suffix(path)
    return suffix in (get_suffix(file.path), ".tsv" if file.separator == "\t" else ".csv")


def write_cells(
    parts: Iterable[Mapping[str, Iterable[str]]],
    path: Path,
    separator: str = ",",
    encoding: str = "utf-8",
) -> None:
    """Write columns of strings, exactly as they are, to a CSV or TSV file."""
    is_tsv = path.suffix.lower() == ".tsv"
    separator = "\t" if is_tsv else "," if separator == "\t" else separator
    with path.open("w", encoding=encoding, newline="") as file:
        writer = csv.writer(file, delimiter=separator, lineterminator="\n")
        for index, cells in enumerate(parts):
            if not index:
                writer.writerow(cells)
            writer.writerows(zip(*cells.values(), strict=True))


def write_parquet(
    frames: Iterable[pd.DataFrame], path: Path, arrow_types: Mapping[str, ArrowType] | None = None
) -> None:
    """Write `frames` as one file. The columns that `arrow_types` names get those types."""
    arrow = import_extra("pyarrow", "parquet")
    parquet = import_extra("pyarrow.parquet", "parquet")

    try:
        tables = (arrow.Table.from_pandas(_drop_metadata(f), preserve_index=False) for f in frames)
        first = next(tables)
        fields = [f.with_type((arrow_types or {}).get(f.name, f.type)) for f in first.schema]
        schema = arrow.schema(fields, first.schema.metadata)
        with parquet.ParquetWriter(path, schema) as writer:
            for table in chain([first], tables):
                writer.write_table(table.cast(schema))
    except arrow.ArrowException as error:
        raise InputError(f"Cannot write the table as Parquet: {error}") from error


def _drop_metadata(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with a default index and no `attrs`, which Parquet would store."""
    frame = _reset_index(frame)
    frame.attrs = {}
    return frame
