"""Samples keep the labels and dtypes of a typed source."""

import uuid
from datetime import time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from table_data import (
    AMOUNTS,
    DAYS,
    INDICES,
    ROW_COUNT,
    THOUSANDS,
    UNIFORM_LONG,
    fit_codec,
    reconstruct_frame,
)

from backdrift.data.tables import table_files
from backdrift.modalities.tables import fitting
from backdrift.modalities.tables.modality import TableModality
from backdrift.settings import Settings


def create_arrow_series(values, arrow_type):
    return pd.Series(pd.arrays.ArrowExtensionArray(pa.array(values).cast(arrow_type)))


WORDS = np.array(["low", "mid", "high"], dtype=object)[INDICES % 3]
DECIMALS = [Decimal(f"{x:.2f}") for x in AMOUNTS]
ZONED = (DAYS + pd.Timedelta(hours=9)).tz_localize("Europe/Paris")
TYPED_COLUMNS = {
    "dictionary": create_arrow_series(WORDS, pa.dictionary(pa.int8(), pa.string())),
    "arrow_decimal": create_arrow_series(DECIMALS, pa.decimal128(12, 2)),
    "arrow_zoned": create_arrow_series(ZONED, pa.timestamp("ms", "Europe/Paris")),
    "arrow_date": create_arrow_series(DAYS.date, pa.date32()),
    "arrow_integer": create_arrow_series(INDICES, pa.int16()),
    "arrow_float": create_arrow_series(AMOUNTS, pa.float32()),
    "arrow_boolean": create_arrow_series(INDICES > 9, pa.bool_()),
    "arrow_duration": create_arrow_series(THOUSANDS, pa.duration("s")),
    "zoned": pd.Series(ZONED),
    "bins": pd.cut(pd.Series(AMOUNTS), 4),
    "interval": pd.Series(pd.arrays.IntervalArray.from_arrays(INDICES, INDICES + 1)),
    "duration": pd.Series(pd.to_timedelta(THOUSANDS - 5000, unit="s")),
    "month": pd.Series(DAYS.to_period("M")),
    "quarter": pd.Series(DAYS.to_period("Q")),
    "ordered": pd.Series(pd.Categorical(WORDS, ["low", "mid", "high", "top"], ordered=True)),
    "coded": pd.Series(INDICES % 3).astype("category"),
    "coded_days": pd.Series(DAYS[INDICES % 3]).astype("category"),
    "largest": pd.Series(np.where(INDICES % 2, 2**63 - 1, -(2**63) + 1)),
    "sentinel": pd.Series(np.where(INDICES % 5, INDICES, 2**63 - 1)),
    "unsigned": pd.Series(np.where(INDICES % 5, INDICES.astype("uint64"), np.uint64(2**64 - 1))),
    "few_floats": pd.Series(INDICES % 3 / 10, dtype="float32"),
    "few_integers": pd.Series(INDICES % 3, dtype="UInt8"),
    "decimal": pd.Series(DECIMALS),
    "date": pd.Series(DAYS.date),
    "time": pd.Series([time(x % 24, x) for x in INDICES]),
    "timedelta": pd.Series([timedelta(hours=int(x)) for x in INDICES], dtype=object),
    "object_text": pd.Series(WORDS, dtype=object),
    "object_integer": pd.Series(INDICES, dtype=object),
    "digits": pd.Series(INDICES % 3).astype("string"),
    "mixed": pd.Series([(1, "a", 2.5)[x % 3] for x in INDICES]),
    "bytes": pd.Series([word.encode() for word in WORDS]),
    "lists": pd.Series([[int(x % 2), 1] for x in INDICES]),
}


@pytest.mark.parametrize("name", TYPED_COLUMNS)
def test_protection_keeps_the_dtype_of_a_frame(name):
    frame = pd.DataFrame({"x": TYPED_COLUMNS[name], "y": np.resize(["a", "b"], ROW_COUNT)})
    samples = reconstruct_frame(*fitting.fit_codec(frame, Settings()))
    assert samples.x.dtype == frame.x.dtype and samples.x.astype(str).nunique() > 1


@pytest.mark.parametrize("name", TYPED_COLUMNS)
@pytest.mark.parametrize("has_gaps", [False, True])
def test_samples_have_the_dtype_of_a_frame(name, has_gaps):
    series = TYPED_COLUMNS[name]
    if has_gaps:
        series = series.convert_dtypes() if series.dtype in ("int64", "uint64") else series
        series = pd.Series(series.array.take(np.r_[-1, 1:ROW_COUNT], allow_fill=True))
        series = (
            series.astype(object).where(series.notna(), None) if series.dtype == "O" else series
        )
        series = series.astype(TYPED_COLUMNS[name].dtype) if name == "timedelta" else series
    samples = reconstruct_frame(*fit_codec(pd.DataFrame({"x": series}))).x
    assert samples.dtype == series.dtype
    assert samples.isna().tolist() == series.isna().tolist()
    assert samples.dropna().tolist() == series.dropna().tolist()
    assert type(samples[1]) is type(series[1]) or name == "timedelta"


@pytest.mark.parametrize(
    "labels",
    [[0, 1], [2.5, "1"], DAYS[:2], pd.MultiIndex.from_tuples([("a", 1), ("a", 2)])],
    ids=str,
)
def test_samples_have_the_labels_of_a_frame(labels):
    frame = pd.DataFrame({"a": AMOUNTS, "b": WORDS}).set_axis(labels, axis=1)
    assert reconstruct_frame(*fit_codec(frame)).columns.tolist() == frame.columns.tolist()


def test_identifiers_keep_their_dtype_and_store_no_category():
    frame = pd.DataFrame(
        {
            "id": np.arange(ROW_COUNT, dtype="int16"),
            "user_id": 2**62 + UNIFORM_LONG,
            "email": pd.Categorical([f"secret{x}@example.com" for x in INDICES]),
            "token": [uuid.UUID(int=int(x)) for x in UNIFORM_LONG],
            "x": AMOUNTS,
        }
    )
    codec, dataset = fit_codec(frame)
    samples = reconstruct_frame(codec, dataset)
    assert list(map(str, samples.dtypes[:3])) == ["int16", "int64", "category"]
    assert samples.nunique()[:4].tolist() == [ROW_COUNT] * 4 and "secret" not in repr(codec)


def test_parquet_samples_have_the_schema_of_the_input(tmp_path, monkeypatch):
    monkeypatch.setattr(table_files, "PART_CELLS", 900)
    names = [name for name in TYPED_COLUMNS if name.startswith(("arrow", "dict"))]
    columns = {name: pa.array(TYPED_COLUMNS[name]) for name in names}
    columns["optional"] = pa.array([*INDICES[1:], None], pa.int32())
    table = pa.table(columns)
    pq.write_table(table, tmp_path / "in.parquet", row_group_size=70)
    codec, dataset = fit_codec(tmp_path / "in.parquet")
    samples = reconstruct_frame(codec, dataset)
    TableModality(codec).write([samples[:2], samples[2:]], ROW_COUNT, tmp_path / "out.parquet")
    written = pq.read_table(tmp_path / "out.parquet")
    assert written.schema.types == pq.read_schema(tmp_path / "in.parquet").types
    assert written.to_pydict() == table.to_pydict()
