"""Convert DataFrame columns of any dtype to canonical text, and that text back to the dtype."""

import ast
import base64
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, tzinfo
from decimal import Decimal
from types import UnionType
from typing import Any, Self
from uuid import UUID

import numpy as np
import pandas as pd

from backdrift.runtime.errors import import_extra

CONVERSION_ERRORS = (ValueError, TypeError, ArithmeticError, NotImplementedError)
"""What `FrameType.parse` raises for text that its type cannot hold."""

_ARROW_PREFIX = "arrow:"

type ArrowType = Any
"""A `pyarrow.DataType`. That library is optional, and has no annotations."""

type Dtype = np.dtype | pd.api.extensions.ExtensionDtype


def format_series(series: pd.Series) -> np.ndarray:
    """Return an object array of one string for each value, empty for a missing one."""
    if isinstance(series.dtype, pd.CategoricalDtype):
        texts = np.append(format_series(series.cat.categories.to_series()), "")
        return np.asarray(texts[series.cat.codes.to_numpy()])
    if isinstance(series.dtype, pd.ArrowDtype):
        series = pd.Series(series.array.__arrow_array__().to_pandas(integer_object_nulls=True))
        return format_series(series)
    if isinstance(series.dtype, pd.DatetimeTZDtype):  # Daily patterns follow the local clock.
        series = series.dt.tz_localize(None)
    is_object = series.dtype == object and pd.api.types.infer_dtype(series) != "string"
    if is_object or isinstance(series.dtype, pd.IntervalDtype) or series.dtype.kind == "m":
        texts = np.array([_format_object(value) for value in series.array], dtype=object)
    else:
        texts = series.astype(str).to_numpy(object)
    return np.where(series.isna(), "", texts)


def _format_object(value: object) -> str:
    if isinstance(value, Decimal):
        return format(value, "f")
    return str(value.tolist() if isinstance(value, np.ndarray) else value)


def _parse_literal(text: str) -> object:
    try:
        return ast.literal_eval(text)
    except ValueError, SyntaxError, TypeError, MemoryError, RecursionError:
        return text


def _parse_interval(text: str) -> pd.Interval:
    closed = {"[]": "both", "[)": "left", "(]": "right", "()": "neither"}[text[0] + text[-1]]
    return pd.Interval(*map(_parse_endpoint, text[1:-1].split(", ")), closed=closed)


def _parse_endpoint(text: str) -> object:
    if "days" in text:
        return pd.Timedelta(text)
    if ":" in text:
        return pd.Timestamp(text)
    return int(text) if text.removeprefix("-").isdecimal() else float(text)


def _parse_boolean(text: str) -> bool:
    return text.lower() == "true" if text.lower() in ("true", "false") else bool(float(text))


_PARSERS: frozendict[str, Callable[[str], object]] = frozendict(
    text=str,
    boolean=_parse_boolean,
    integer=lambda text: round(Decimal(text)),
    float=float,
    decimal=Decimal,
    datetime=pd.Timestamp,
    date=lambda text: pd.Timestamp(text).date(),
    time=time.fromisoformat,
    duration=pd.Timedelta,
    period=pd.Period,
    interval=_parse_interval,
    uuid=UUID,
    bytes=lambda text: _parse_literal(text) if text.startswith(("b'", 'b"')) else text.encode(),
    literal=_parse_literal,
)
# In this order, since a bool is an int and a datetime is a date.
_ELEMENT_CLASSES: frozendict[str, type | UnionType] = frozendict(
    text=str,
    boolean=bool | np.bool_,
    integer=int | np.integer,
    float=float | np.floating,
    decimal=Decimal,
    datetime=datetime,
    date=date,
    time=time,
    duration=timedelta,
    period=pd.Period,
    interval=pd.Interval,
    uuid=UUID,
    bytes=bytes,
    literal=object,
)


def get_element(value_class: type) -> str:
    """Return the name of a class of values; see `FrameType.element`."""
    return next(name for name, base in _ELEMENT_CLASSES.items() if issubclass(value_class, base))


def parse_element(element: str, text: str) -> object:
    """Return the value of class `element` that has this canonical text."""
    return _PARSERS[element](text)


def _serialize_dtype(dtype: Dtype) -> str:
    if isinstance(dtype, pd.ArrowDtype):
        return serialize_arrow_type(dtype.pyarrow_dtype)
    if isinstance(dtype, pd.StringDtype) and dtype.na_value is pd.NA:
        return f"string[{dtype.storage}]"
    try:
        pd.api.types.pandas_dtype(str(dtype))
    except TypeError:
        return "object"
    return str(dtype)


@dataclass(frozen=True)
class FrameType:
    """The type of a DataFrame's column, in plain values that a run can save.

    Attributes:
        dtype: A pandas dtype's name, or a serialized Arrow type. For a categorical column, that
            of its categories.
        element: The class of the values, as a key of `_PARSERS`.
        categories: The canonical text of a categorical column's categories; otherwise None.
    """

    dtype: str
    element: str
    categories: tuple[str, ...] | None = None
    ordered: bool = False

    @classmethod
    def from_series(cls, series: pd.Series) -> Self:
        """Return the type of `series`."""
        dtype = series.dtype
        if isinstance(dtype, pd.CategoricalDtype):
            categories = dtype.categories.to_series()
            inner = cls.from_series(categories)
            return cls(inner.dtype, inner.element, tuple(format_series(categories)), dtype.ordered)
        present = series.dropna()
        examples = present if dtype == np.dtype(object) else present.iloc[:1]
        elements = set(map(get_element, set(map(type, examples))))
        element = "literal" if len(elements) > 1 else next(iter(elements), "text")
        return cls(_serialize_dtype(dtype), element)

    def parse(self, texts: Iterable[str]) -> pd.Series:
        """Return a Series of this type, given canonical text. An empty string is missing."""
        codes, unique_texts = pd.factorize(np.array([*(self.categories or ()), *texts], object))
        if self.categories is None:
            return self._parse_values(unique_texts).take(codes).reset_index(drop=True)
        # Two texts, such as 1 and 1.0, may be one category.
        merged_codes, categories = pd.factorize(self._parse_values(unique_texts))
        categories = pd.Index(categories)
        if self.element == "integer" and not self.dtype.startswith(_ARROW_PREFIX):
            categories = categories.astype(self.dtype)
        codes = merged_codes[codes[len(self.categories) :]]
        return pd.Series(pd.Categorical.from_codes(codes, categories, self.ordered))

    def _parse_values(self, texts: np.ndarray) -> pd.Series:
        parsed = [parse_element(self.element, text) if text else None for text in texts]
        values = pd.Series(parsed, dtype=object)
        if self.dtype.startswith(_ARROW_PREFIX):
            return _convert_to_arrow(values, deserialize_arrow_type(self.dtype))
        dtype = pd.api.types.pandas_dtype(self.dtype)
        if dtype.kind == "M":
            return localize_times(pd.to_datetime(values), get_time_zone(dtype)).astype(dtype)
        if dtype.kind in "iub" and isinstance(dtype, np.dtype) and values.hasnans:
            dtype = pd.Series([], dtype=dtype).convert_dtypes().dtype
        return _clip_integers(values, dtype).astype(dtype)


def _clip_integers(values: pd.Series, dtype: Dtype) -> pd.Series:
    """Undo overflow from float64, which rounds 2**63 - 1 up."""
    if dtype.kind not in "iu" or isinstance(dtype, pd.SparseDtype) or dtype.itemsize < 8:
        return values
    limits = np.iinfo(f"{dtype.kind}{dtype.itemsize}")
    clipped = [v if v is None else min(max(v, limits.min), limits.max) for v in values]
    return pd.Series(clipped, dtype=object)


def _convert_to_arrow(values: pd.Series, arrow_type: ArrowType) -> pd.Series:
    arrow = import_extra("pyarrow", "parquet")
    value_type = arrow_type.value_type if arrow.types.is_dictionary(arrow_type) else arrow_type
    if arrow.types.is_timestamp(value_type):
        values = localize_times(pd.to_datetime(values), value_type.tz)
    values = _clip_integers(values, pd.ArrowDtype(value_type))
    array = arrow.array(values, value_type, from_pandas=True)
    if value_type is not arrow_type:
        array = array.dictionary_encode().cast(arrow_type)
    return pd.Series(pd.arrays.ArrowExtensionArray(array))


def get_time_zone(dtype: Dtype) -> tzinfo | None:
    """Return the zone of a datetime dtype; None if it is naive."""
    zone: tzinfo | None = dtype.tz if isinstance(dtype, pd.DatetimeTZDtype) else None
    return zone


def localize_times(times: pd.Series, zone: tzinfo | str | None) -> pd.Series:
    """Return local clock times in `zone`, or unchanged if it is None."""
    return times.dt.tz_localize(zone, ambiguous=False, nonexistent="shift_forward")


def replace_cells(series: pd.Series, mask: np.ndarray, texts: Iterable[str]) -> pd.Series:
    """Return a copy of `series` with canonical `texts` where `mask` is true.

    The dtype stays if it can hold the new values. Otherwise it becomes object.
    """
    texts = list(texts)
    if not texts:
        return series.copy()
    try:
        values = FrameType.from_series(series).parse(texts)
    except CONVERSION_ERRORS:
        values = pd.Series(texts, dtype=object)
    dtype = values.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        added = dtype.categories.difference(series.cat.categories, sort=False)
        dtype = series.cat.add_categories(added).dtype if len(added) else series.dtype
    order = np.r_[np.flatnonzero(~mask), np.flatnonzero(mask)].argsort()
    joined = pd.concat([series[~mask].astype(dtype), values.astype(dtype)])
    return joined.take(order).set_axis(series.index)


def serialize_arrow_type(arrow_type: ArrowType) -> str:
    """Return text for an Arrow type. Arrow cannot parse the names of parameterized types."""
    schema = import_extra("pyarrow", "parquet").schema([("", arrow_type)])
    return _ARROW_PREFIX + base64.b64encode(schema.serialize()).decode()


def deserialize_arrow_type(text: str) -> ArrowType:
    """Invert `serialize_arrow_type`."""
    arrow = import_extra("pyarrow", "parquet")
    buffer = arrow.py_buffer(base64.b64decode(text.removeprefix(_ARROW_PREFIX)))
    return arrow.ipc.read_schema(buffer).types[0]
