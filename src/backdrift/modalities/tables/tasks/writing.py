"""Write samples in the training data's formats, and filled tables in their own."""

from collections.abc import Collection, Iterable
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd

from backdrift.data.tables.formulas import escape_formula
from backdrift.data.tables.frame_types import deserialize_arrow_type
from backdrift.data.tables.table import Table, format_header
from backdrift.data.tables.table_files import read_table, rewrite_table, write_cells, write_parquet
from backdrift.modalities.tables.codec import TableCodec
from backdrift.modalities.tables.columns.number_formats import NumberFormat
from backdrift.modalities.tables.columns.types import Column, NumberColumn, PlaceholderColumn
from backdrift.modalities.tables.tasks.completion import Origin, get_origin
from backdrift.runtime.errors import InputError


def write_frames(codec: TableCodec, parts: Iterable[pd.DataFrame], path: Path) -> None:
    """Write the results of `sample` or `fill` as one CSV, TSV or Parquet file."""
    remaining = iter(parts)
    first = next(remaining)
    frames = chain([first], remaining)
    origin = get_origin(first)
    if path.suffix.lower() == ".parquet":
        types = {name: source.arrow_type for name, source in codec.source_columns.items()}
        types = origin["arrow_types"] if origin else types
        arrow_types = {name: deserialize_arrow_type(text) for name, text in types.items() if text}
        write_parquet(frames, path, arrow_types)
    elif origin and origin["path"]:
        _write_completed(pd.concat(frames), origin, path)
    else:
        cells = (_format_frame(codec, frame) for frame in frames)
        write_cells(cells, path, codec.separator, codec.encoding)


def _format_frame(codec: TableCodec, frame: pd.DataFrame) -> dict[str, Iterable[str]]:
    """Return the cells of delimited text, in the training data's formats."""
    table = read_table(frame)
    cells = dict(table.cells)
    for column in codec.columns:
        if column.name in cells:
            cells[column.name] = _format_column(column, table, codec.missing_markers)
    header = list(map(format_header, cells))
    if header.count("") > 1:  # Columns need distinct names.
        header = list(map(escape_formula, cells))
    pairs = zip(header, cells.values(), strict=True)
    return {name: _escape_cells(texts) for name, texts in pairs}


def _escape_cells(cells: np.ndarray) -> list[str]:
    codes, texts = pd.factorize(cells)
    return list(np.array(list(map(escape_formula, texts)), object)[codes])


def _format_column(column: Column, table: Table, missing_markers: Collection[str]) -> np.ndarray:
    cells = table.cells[column.name]
    if isinstance(column, PlaceholderColumn):
        return np.where(cells == "", column.missing_text, cells) if column.missing_text else cells
    texts = column.format(column.read(table, missing_markers))
    is_kept = texts == ""
    if (
        isinstance(column, NumberColumn)
        and column.is_integer
        and column.cell_format == NumberFormat()
    ):
        is_kept |= cells != ""  # float64 would round long integers.
    return np.where(is_kept, cells, texts)


def _write_completed(frame: pd.DataFrame, origin: Origin, path: Path) -> None:
    """Write completed delimited text. If its file has the same shape, only changed cells differ."""
    cells = read_table(frame).cells
    try:
        table = read_table(origin["path"])
    except InputError:  # The file was moved or deleted after `fill`.
        table = None
    if table is not None and list(table.cells) == list(cells) and len(table) == len(frame):
        rewrite_table(table, cells, path)
    else:
        write_cells([cells], path, origin["separator"], origin["encoding"])
