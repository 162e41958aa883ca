"""Read the columns of a table as numbers, strings or images."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from backdrift.data.images.image_sources import holds_image_files, list_images
from backdrift.data.tables.table import Table
from backdrift.data.text.text_files import clean_cells
from backdrift.modalities.tables.columns.cells import count_cells, factorize_cells
from backdrift.modalities.tables.columns.types import CellFormat
from backdrift.modalities.tables.inference import formats, markers
from backdrift.modalities.tables.inference.profile import ColumnProfile
from backdrift.runtime.errors import InputError, require

STRING_TYPES = ("category", "text")
MIN_NUMBER_FRACTION = 0.8
CAPTION_NAMES = ("text", "caption", "prompt")


def parse_columns(
    table: Table,
    names: Iterable[str],
    cell_types: Mapping[str, str],
    missing: Collection[str],
    directory: Path,
) -> dict[str, np.ndarray]:
    """Return each column as floats with NaN, strings with "", or `ImageEntry` objects with None.

    Args:
        names: The table's own names of the columns to read.
        cell_types: For some of them, a `Field.cell_type` or a value of the setting `types`.
        missing: Further cells that mean a missing value, as in the setting of that name.
        directory: What the paths of images are relative to.
    """
    declared_markers = markers.parse_declared_markers(missing, table)
    parsed = {}
    numeric = []
    for name in names:
        cell_type = cell_types.get(name)
        if cell_type not in STRING_TYPES and (values := _get_typed_values(table, name)) is not None:
            parsed[name] = values
            continue
        column = ColumnProfile(name, count_cells(table.cells[name]), True, None)
        own_markers = declared_markers[None] | declared_markers.get(name, set())
        values_only = column.with_markers(own_markers | column.possible_markers)
        if cell_type in (None, "image") and holds_image_files(values_only.texts):
            parsed[name] = _list_image_cells(table, values_only, directory)
        elif cell_type in ("number", "image") and not values_only.texts:
            parsed[name] = np.full(len(table), np.nan if cell_type == "number" else None)
        elif candidates := _find_number_formats(values_only, cell_type):
            parsed[name] = np.empty(0)  # Keeps the order of the columns.
            numeric.append((values_only, candidates))
        else:
            parsed[name] = _parse_strings(table, column, own_markers, cell_type)
    decimal_separator = formats.find_decimal_separator(numeric)
    for column, candidates in numeric:
        cell_format = formats.choose_format(column, candidates, table.separator, decimal_separator)
        if cell_format is None:
            raise InputError(
                f"The numbers in column {column.name!r} read as thousands and as decimals. "
                "Write them without a separator of thousands."
            )
        numbers = dict(zip(column.texts, cell_format.parse(column.texts), strict=True))
        texts, codes = factorize_cells(table.cells[column.name])
        parsed[column.name] = np.array([numbers.get(text, np.nan) for text in texts], float)[codes]
    return parsed


def _get_typed_values(table: Table, name: str) -> np.ndarray | None:
    """Return a column whose source holds numbers or lists, of which captions give their first."""
    series = table.get_series(name)
    if series is None:
        return None
    if series.dtype.kind in "iuf":
        return np.asarray(series.to_numpy(float, na_value=np.nan))
    is_given = series.notna().to_numpy()
    if not is_given.any() or not isinstance(series[is_given].iloc[0], list | np.ndarray):
        return None
    if name.lower() in CAPTION_NAMES and isinstance(next(iter(series[is_given].iloc[0]), 0), str):
        return np.array(
            [
                next(iter(cell), "") if is_list else ""
                for cell, is_list in zip(series, is_given, strict=True)
            ],
            object,
        )
    try:
        rows = np.array(series[is_given].tolist(), float)
    except ValueError, TypeError:
        raise InputError(f"The lists in column {name!r} are not numbers of one length.") from None
    values = np.full((len(series), *rows.shape[1:]), np.nan)
    values[is_given] = rows
    return values


def _find_number_formats(column: ColumnProfile, cell_type: str | None) -> list[CellFormat]:
    if cell_type in STRING_TYPES or (cell_type is None and column.name.lower() in CAPTION_NAMES):
        return []
    require(cell_type != "image", f"Column {column.name!r} must hold the paths of images.")
    if cell_type is None and not (
        _has_mostly_decimals(column) or formats.find_formats(column, None)
    ):
        return []
    # As a "number", 20230415 reads alike in a file and in a DataFrame.
    return formats.find_formats(column, cell_type or "number")


def _has_mostly_decimals(column: ColumnProfile) -> bool:
    """Return whether other cells would be mistakes in a column of numbers, not categories."""
    numbers = pd.to_numeric(pd.Series(column.texts), errors="coerce")
    return bool(numbers.notna().mean() >= MIN_NUMBER_FRACTION and (numbers % 1 > 0).any())


def _parse_strings(
    table: Table, column: ColumnProfile, own_markers: set[str], cell_type: str | None
) -> np.ndarray:
    if cell_type != "text":
        text_markers = markers.infer_text_markers(column.with_markers(own_markers), table, {})
        own_markers = own_markers | text_markers
    cells = clean_cells(table, column.name)
    return np.array(["" if cell in own_markers else cell for cell in cells], object)


def _list_image_cells(table: Table, column: ColumnProfile, directory: Path) -> np.ndarray:
    paths = {text: str((directory / text.replace("\\", "/")).absolute()) for text in column.texts}
    entries = {entry.item: entry for entry in list_images(list(paths.values()), "test")}
    for path in paths.values():
        require(path in entries, f"Cannot read {path}, which column {column.name!r} names.")
    cells = pd.Series(table.cells[column.name]).str.strip()
    return np.fromiter((entries[paths[cell]] if cell in paths else None for cell in cells), object)
