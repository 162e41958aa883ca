"""The column types. Each modeled one converts its cells to one number a row, and back."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from backdrift.data.tables.frame_types import FrameType, get_time_zone, localize_times
from backdrift.data.tables.table import Table
from backdrift.data.tables.table_headers import MISSING_MARKERS
from backdrift.modalities.tables.columns.cells import (
    SOFTWARE_MARKERS,
    could_be_value,
    factorize_cells,
    parse_category,
)
from backdrift.modalities.tables.columns.date_formats import DateFormat
from backdrift.modalities.tables.columns.duration_formats import DurationFormat
from backdrift.modalities.tables.columns.marginal import Marginal
from backdrift.modalities.tables.columns.number_formats import NumberFormat
from backdrift.modalities.tables.columns.patterns import IdentifierPattern
from backdrift.runtime.errors import InputError

UNSEEN = -1
MIN_VALUES_TO_OVERRIDE_FORMAT = 3

type CellFormat = NumberFormat | DateFormat | DurationFormat


@dataclass(frozen=True, eq=False)
class NumberColumn:
    """Numbers, dates or durations. A missing one is NaN.

    Attributes:
        dtype: The pandas type of `to_series`.
        missing_text: How a missing value is written; None if there were none.
        cell_format: The format of the training data's cells.
        markers: Cells that mean a missing value in this column only.
    """

    name: str
    dtype: str
    missing_text: str | None
    cell_format: CellFormat
    marginal: Marginal
    markers: tuple[str, ...] | None = None

    @property
    def kind(self) -> str:
        return "date" if isinstance(self.cell_format, DateFormat) else "number"

    @property
    def is_integer(self) -> bool:
        """Whether the values are numbers of an integer dtype."""
        return isinstance(self.cell_format, NumberFormat) and "int" in self.dtype.lower()

    def read(self, table: Table, missing_markers: Collection[str]) -> np.ndarray:
        """Return this column's float64 values in `table`, with NaN for a missing cell."""
        return self.read_with_format(table, missing_markers)[0]

    def read_with_format(
        self, table: Table, missing_markers: Collection[str]
    ) -> tuple[np.ndarray, CellFormat]:
        """Return the values in `table`, and their format: `cell_format`, if that fits."""
        name = table.find_name(self.name)
        texts, codes = factorize_cells(table.cells[name])
        markers = {*missing_markers, *(self.markers or ())}
        is_present = [text not in markers and text.lower() not in MISSING_MARKERS for text in texts]
        texts = [text for text, present in zip(texts, is_present, strict=True) if present]
        cell_format = self.cell_format
        series = table.get_series(name)
        if isinstance(cell_format, NumberFormat) and series is not None and holds_numbers(series):
            cell_format = NumberFormat(decimal_places=cell_format.decimal_places)
        parsed = cell_format.parse(texts)
        if not np.isfinite(parsed).all():
            cell_format = self._find_format(texts, texts[np.isfinite(parsed).argmin()])
            parsed = cell_format.parse(texts)
        elif series is None and self._is_out_of_range(parsed):
            cell_format = self._find_format(texts, texts[0])
            parsed = cell_format.parse(texts)
        values = np.full(len(is_present), np.nan)
        values[np.array(is_present)] = parsed
        return values[codes], cell_format

    def _is_out_of_range(self, values: np.ndarray) -> bool:
        """Return whether the values suggest that another locale wrote 1.234 or 1,234."""
        if (
            not isinstance(self.cell_format, NumberFormat)
            or len(values) < MIN_VALUES_TO_OVERRIDE_FORMAT
        ):
            return False
        return not ((self.marginal.low <= values) & (values <= self.marginal.high)).any()

    def _find_format(self, texts: Sequence[str], example: str) -> CellFormat:
        found: CellFormat | None
        match self.cell_format:
            case DateFormat(first_year=first_year, pattern=pattern):
                year = first_year if "%y" in pattern else None
                found = DateFormat.infer_from_digits(texts, False) or DateFormat.infer(
                    texts, self.name, year
                )
            case DurationFormat():
                found = DurationFormat.infer(texts)
            case NumberFormat():
                typical = np.log1p(
                    abs(self.marginal.compute_quantiles(np.linspace(0.1, 0.9, 9)))
                ).mean()
                formats = NumberFormat.infer_all(texts) or [self.cell_format]
                found = min(formats, key=lambda f: abs(_compute_mean_log(f.parse(texts)) - typical))
        if found is None or not np.isfinite(found.parse(texts)).all():
            raise InputError(f"{example!r} in column {self.name!r} is not a {self.kind}.")
        return found

    def is_gap(self, values: np.ndarray) -> np.ndarray:
        """Return which values are missing, and so are filled."""
        return np.isnan(values)

    def format(self, values: np.ndarray, cell_format: CellFormat | None = None) -> np.ndarray:
        """Return the cells for `values`, by default in the training data's format."""
        codes, numbers = pd.factorize(values)
        texts = (cell_format or self.cell_format).format(numbers)
        return np.asarray(np.array([*texts, self.missing_text or ""], dtype=object)[codes])

    def to_series(self, values: np.ndarray) -> pd.Series:
        """Return a Dataset's values of this column as a Series of `dtype`."""
        dtype = pd.api.types.pandas_dtype(self.dtype)
        if dtype.kind == "M":
            times = pd.Series(DateFormat.to_times(values).tz_convert(None))
            return localize_times(times, get_time_zone(dtype)).astype(dtype)
        if dtype.kind == "f" and isinstance(self.cell_format, NumberFormat):
            return pd.Series(values).astype(dtype)
        if dtype.kind in "iu" and isinstance(self.cell_format, NumberFormat):
            if not (abs(values) >= 2**53).any():
                return pd.Series(values.round()).astype(dtype)
            return FrameType(self.dtype, "integer").parse(
                replace(self, missing_text=None).format(values, NumberFormat())
            )
        texts = replace(self, missing_text=None).format(values)
        if dtype.kind in "iuf":
            return FrameType(self.dtype, "integer").parse(texts)
        return pd.Series(texts).mask(np.isnan(values)).astype(dtype)


def holds_numbers(series: pd.Series) -> bool:
    """Return whether the values of `series` are numbers rather than text."""
    return FrameType.from_series(series).element in ("integer", "float", "decimal")


def _compute_mean_log(values: np.ndarray) -> float:
    return float(np.log1p(abs(values)).mean())


@dataclass(frozen=True, eq=False)
class CategoryColumn:
    """One of a list of values, by its index. If any were missing, that is value 0.

    Attributes:
        markers: Cells that mean a missing value in this column only.
        counts: The number of training rows that have each value.
        placeholder_index: The index of the value that stands for every rare or new one.
        rare_count: How many distinct training values are not stored.
    """

    name: str
    dtype: str
    missing_text: str | None
    values: tuple[str, ...]
    markers: tuple[str, ...] | None = None
    counts: tuple[int, ...] | None = None
    placeholder_index: int | None = None
    rare_count: int = 0
    kind = "category"

    @property
    def missing_count(self) -> int:
        """How many leading `values` stand for a missing cell: 0 or 1."""
        return int(self.missing_text is not None)

    @property
    def present_values(self) -> tuple[str, ...]:
        """The `values` that do not stand for a missing cell."""
        return self.values[self.missing_count :]

    def read(
        self, table: Table, missing_markers: Collection[str], numeric_markers: Collection[str] = ()
    ) -> np.ndarray:
        """Return indices: UNSEEN for a new value, and NaN for a missing one if none was before.

        Args:
            missing_markers: Cells that mean a missing value in any column.
            numeric_markers: Markers among the table's numbers. They may be missing here, if new.
        """
        texts, codes = factorize_cells(table.cells[table.find_name(self.name)])
        return np.asarray(self.find_indices(texts, missing_markers, numeric_markers)[codes])

    def find_indices(
        self,
        texts: Sequence[str],
        missing_markers: Collection[str],
        numeric_markers: Collection[str] = (),
    ) -> np.ndarray:
        """Return `read`'s result for distinct normalized cells."""
        exact = {value: index for index, value in enumerate(self.values)}
        loose = {parse_category(value): index for value, index in reversed(exact.items())}
        markers = {*missing_markers, *(self.markers or ())}
        is_numeric = pd.api.types.pandas_dtype(self.dtype).kind in "iufb"

        def find_index(text: str) -> float:
            if text not in markers and not (is_numeric and text.lower() in MISSING_MARKERS):
                if text in exact:
                    return exact[text]
                keys: list[str | float] = [parse_category(text)]
                if is_numeric and keys[0] not in loose:
                    keys += [f.parse([text])[0] for f in NumberFormat.infer_all([text])]
                if indices := [loose[key] for key in keys if key in loose]:
                    return indices[0]
                is_marker = text in SOFTWARE_MARKERS or text in numeric_markers
                if not is_marker or could_be_value(text, self.values):
                    return UNSEEN
            return np.nan if self.missing_text is None else 0

        return np.array([find_index(text) for text in texts], dtype=np.float64)

    def replace_unseen(self, indices: np.ndarray) -> np.ndarray:
        """Return `indices` with the placeholder, if there is one, for each UNSEEN."""
        if self.placeholder_index is None:
            return indices
        return np.where(indices == UNSEEN, self.placeholder_index, indices)

    def compute_placeholder_cost(self, indices: np.ndarray) -> np.ndarray:
        """Return the nats that select a placeholder's value: one of the rare ones, or a new one."""
        return np.asarray((indices == self.placeholder_index) * np.log1p(self.rare_count))

    def is_gap(self, values: np.ndarray) -> np.ndarray:
        """Return which indices are missing, if the column has any value to fill them with."""
        can_fill = self.missing_text is None or len(self.values) > 1
        return (np.isnan(values) if self.missing_text is None else values == 0) & can_fill

    def format(self, values: np.ndarray) -> np.ndarray:
        """Return the cells for indices; an empty one for UNSEEN or NaN."""
        return np.asarray(
            np.array([*self.values, ""], dtype=object)[np.nan_to_num(values, nan=-1).astype(int)]
        )

    def to_series(self, values: np.ndarray) -> pd.Series:
        """Return a Dataset's values of this column as a Series of `dtype`."""
        dtype = pd.api.types.pandas_dtype(self.dtype)
        texts = self.present_values
        present = map(parse_category, texts) if dtype.kind in "iufb" else texts
        choices = pd.Series([*[None] * self.missing_count, *present], dtype=object).astype(dtype)
        return choices.take(values.astype(int)).reset_index(drop=True)


@dataclass(frozen=True, eq=False)
class PlaceholderColumn:
    """Identifiers or free text, of which the model keeps nothing.

    Attributes:
        kind: An "identifier" gets generated values; "text" stays empty.
        patterns: The formats of identifiers. Without any, they are serial numbers.
        start: For identifiers that are numbers: the first serial number.
        markers: Cells other than the empty one that mean a missing value.
        missing_text: How a missing value is written; None for an empty cell.
    """

    name: str
    dtype: str
    kind: str
    start: int | None = None
    patterns: tuple[IdentifierPattern, ...] | None = None
    missing_rate: float = 0.0
    markers: tuple[str, ...] | None = None
    missing_text: str | None = None


type ModeledColumn = NumberColumn | CategoryColumn
type Column = ModeledColumn | PlaceholderColumn
