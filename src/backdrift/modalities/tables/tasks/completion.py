"""Put drawn values into the user's own table, in its own dtypes and formats."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import TypedDict

import numpy as np
import pandas as pd

from backdrift.data.tables.formulas import escape_formula
from backdrift.data.tables.frame_types import replace_cells, serialize_arrow_type
from backdrift.data.tables.table import Table
from backdrift.modalities.tables.columns.cells import count_cells, parse_category
from backdrift.modalities.tables.columns.schema import SourceColumn
from backdrift.modalities.tables.columns.types import (
    CategoryColumn,
    ModeledColumn,
    holds_numbers,
)

_ORIGIN_KEY = "backdrift_origin"


class Origin(TypedDict):
    """The file behind a completed table. It holds only JSON values, as `DataFrame.attrs` must.

    Attributes:
        path: Of delimited text; None for Parquet.
        arrow_types: The serialized types of a Parquet file's columns.
    """

    path: str | None
    separator: str
    encoding: str
    arrow_types: dict[str, str | None]


def get_origin(frame: pd.DataFrame) -> Origin | None:
    """Return the origin of a frame that `complete_table` made from a file."""
    origin: Origin | None = frame.attrs.get(_ORIGIN_KEY)
    return origin


def complete_table(
    table: Table,
    columns: Sequence[ModeledColumn],
    values: np.ndarray,
    gaps: np.ndarray,
    missing_markers: Collection[str],
    sources: Mapping[str, SourceColumn],
) -> pd.DataFrame:
    """Return `table` with its gaps filled. The cells of delimited text stay strings.

    Args:
        values: Shape (draws, rows, len(columns)). Several draws are numbered in a first column.
        gaps: Boolean, shape (rows, len(columns)). A gap whose value is missing is unchanged.
        sources: The training data's form of each column, by name, if it had types.
    """
    draw_count = len(values)
    repeated = table.repeat_rows(draw_count)
    is_text = repeated.frame is None
    frame = pd.DataFrame(repeated.cells, dtype=object) if repeated.frame is None else repeated.frame
    frame = frame.copy()
    arrow_types = dict(table.arrow_types or {})
    for index, column in enumerate(columns):
        drawn = values[:, :, index].ravel()
        mask = np.tile(gaps[:, index], draw_count) & ~column.is_gap(drawn)
        if not mask.any():
            continue
        name = table.find_name(column.name)
        frame_index = list(table.cells).index(name)
        series = frame.iloc[:, frame_index]
        drawn = drawn[mask]
        if mask.all() and not is_text:  # An empty column's dtype says nothing about its values.
            filled = column.to_series(drawn)
            if column.name in sources:
                filled = sources[column.name].convert_series(filled, column)
            filled = _restore_dtype(filled, series.dtype).set_axis(frame.index)
        else:
            filled = replace_cells(
                series, mask, _format_cells(column, drawn, table, missing_markers)
            )
        if mask.all() or filled.dtype != series.dtype:
            arrow_types.pop(name, None)
        frame.isetitem(frame_index, filled)
    if draw_count > 1:
        name = "draw"
        while name in table.cells:
            name += "_"
        numbers = np.arange(1, draw_count + 1, dtype=np.int64)
        numbers = numbers.astype(str).astype(object) if is_text else numbers
        frame.insert(0, name, numbers.repeat(len(table)))
    if table.csv_file or table.arrow_types:
        frame.attrs[_ORIGIN_KEY] = Origin(
            path=str(table.csv_file.path.resolve()) if table.csv_file else None,
            separator=table.separator,
            encoding=table.encoding,
            arrow_types={name: serialize_arrow_type(t) for name, t in arrow_types.items()},
        )
    return frame


def _restore_dtype(series: pd.Series, dtype: np.dtype) -> pd.Series:
    if isinstance(dtype, pd.CategoricalDtype):
        return series.astype(dtype if set(series) <= set(dtype.categories) else "category")
    is_same_kind = dtype.kind == series.dtype.kind or (dtype.kind, series.dtype.kind) == ("f", "i")
    with suppress(TypeError, ValueError):
        return series.astype(dtype) if is_same_kind else series
    return series


def _format_cells(
    column: ModeledColumn, values: np.ndarray, table: Table, missing_markers: Collection[str]
) -> np.ndarray:
    """Return cells for `values` that look like the column's other cells in `table`."""
    if isinstance(column, CategoryColumn):
        return np.asarray(_list_category_cells(column, table, missing_markers)[values.astype(int)])
    cells = column.format(values, column.read_with_format(table, missing_markers)[1])
    return np.array(list(map(escape_formula, cells)), object) if table.frame is None else cells


def _list_category_cells(
    column: CategoryColumn, table: Table, missing_markers: Collection[str]
) -> np.ndarray:
    """Return one cell for each category: the table's most common form of it, if it has one."""
    name = table.find_name(column.name)
    series = table.get_series(name)
    cells = list(column.values)
    if series is None:
        cells = list(map(escape_formula, cells))
    elif holds_numbers(series):
        keys = map(parse_category, cells)
        pairs = zip(cells, keys, strict=True)
        cells = [text if isinstance(key, str) else str(key) for text, key in pairs]
    texts = [text for text, _ in reversed(count_cells(table.cells[name]).most_common())]
    for text, index in zip(texts, column.find_indices(texts, missing_markers), strict=True):
        if index >= 0:
            cells[int(index)] = text
    return np.array(cells, dtype=object)
