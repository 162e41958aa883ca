"""Give results the labels and dtypes of the training data, and write them in its formats."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from backdrift.modalities.series.codec import SeriesCodec
from backdrift.modalities.tables.columns.types import ModeledColumn, NumberColumn
from backdrift.modalities.tables.tasks.completion import get_origin
from backdrift.modalities.tables.tasks.writing import write_frames


def convert_columns(
    codec: SeriesCodec, indices: Sequence[int], values: np.ndarray
) -> dict[str, pd.Series]:
    """Return some modeled columns by name, given their values of shape (rows, len(indices))."""
    table = codec.layout.table
    results = {}
    for index, cells in zip(indices, values.T, strict=True):
        column = table.modeled_columns[index]
        source = table.source_columns.get(column.name)
        if isinstance(column, NumberColumn) and _overflows(column, cells):
            results[column.name] = replace(column, dtype="int64").to_series(cells)
        else:
            series = column.to_series(cells)
            results[column.name] = (
                series if source is None else source.convert_series(series, column)
            )
    return results


def _overflows(column: ModeledColumn, values: np.ndarray) -> bool:
    """Return whether a trend has left the range of a small integer dtype."""
    if not isinstance(column, NumberColumn) or not column.is_integer:
        return False
    limits = np.iinfo(column.dtype.lower())
    return bool((values < limits.min).any() or (values > limits.max).any())


def create_frame(
    codec: SeriesCodec, columns: Mapping[str, pd.Series], names: Sequence[str]
) -> pd.DataFrame:
    """Return those of `names` that are in `columns`, in that order, under the source's labels."""
    sources = {**codec.layout.table.source_columns, codec.time.column.name: codec.time.source}
    labels = {
        name: name if (source := sources.get(name)) is None else source.parse_label(name)
        for name in names
        if name in columns
    }
    return pd.DataFrame({label: columns[name] for name, label in labels.items()})


def insert_first_column(frame: pd.DataFrame, name: str, values: np.ndarray) -> pd.DataFrame:
    """Return `frame` with a new first column, whose name gains underscores until it is unique."""
    while name in frame:
        name += "_"
    frame.insert(0, name, values)
    return frame


def write_series(codec: SeriesCodec, parts: Iterable[pd.DataFrame], path: Path) -> None:
    """Write the results of `sample`, `forecast` or `fill` as one CSV, TSV or Parquet file."""

    def format_times(frame: pd.DataFrame) -> pd.DataFrame:
        origin = get_origin(frame)
        if path.suffix.lower() == ".parquet" or (origin and origin["path"]):
            return frame
        frame = frame.copy(deep=False)
        for label in frame.columns:
            if str(label) == codec.time.column.name:
                frame[label] = codec.time.format_series(frame[label])
        return frame

    write_frames(codec.layout.table, map(format_times, parts), path)
