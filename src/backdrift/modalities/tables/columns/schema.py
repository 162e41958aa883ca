"""Give samples the labels and dtypes of the DataFrame or file that trained the model."""

from dataclasses import dataclass

import pandas as pd

from backdrift.data.tables.frame_types import (
    CONVERSION_ERRORS,
    FrameType,
    format_series,
    parse_element,
)
from backdrift.modalities.tables.columns.types import Column, PlaceholderColumn


@dataclass(frozen=True)
class SourceColumn:
    """A column's form in a source that has types.

    Attributes:
        label_element: The class of the column's label; see `FrameType.element`.
        arrow_type: The serialized type in a Parquet source.
    """

    label_element: str
    frame_type: FrameType
    arrow_type: str | None

    def parse_label(self, name: str) -> object:
        """Return the label whose text is `name`."""
        return parse_element(self.label_element, name)

    def convert_series(self, series: pd.Series, column: Column) -> pd.Series:
        """Return the samples of `column` in the source's dtype."""
        if str(series.dtype) == self.frame_type.dtype and self.frame_type.categories is None:
            return series
        try:
            return self.frame_type.parse(format_series(series))
        except CONVERSION_ERRORS:
            if isinstance(
                column, PlaceholderColumn
            ):  # For example, serial numbers that overflow int8.
                return series
            raise
