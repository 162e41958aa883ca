"""Column inference: formats, missing-value markers and identifiers."""

from datetime import date

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from table_data import (
    AMOUNTS,
    BIRTHS,
    DAYS,
    INDICES,
    RNG,
    ROW_COUNT,
    THOUSANDS,
    TIMES,
    UNIFORM_LONG,
    fit_codec,
    reconstruct_frame,
)

from backdrift import InputError
from backdrift.data.tables import table_files
from backdrift.modalities.tables.inference import profile
from backdrift.modalities.tables.modality import TableModality


@pytest.fixture
def write_table(tmp_path):
    def write(columns, separator=","):
        frame = pd.DataFrame(columns)
        frame["group"] = np.resize(["a", "b"], len(frame))
        path = tmp_path / ("in.tsv" if separator == "\t" else "in.csv")
        frame.to_csv(path, index=False, sep=separator)
        return path

    return write


def assert_round_trip(path, expected, **settings):
    codec, dataset = fit_codec(path, **settings)
    np.testing.assert_allclose(dataset.values[:, 0], expected)
    output_path = path.with_stem("out")
    TableModality(codec).write([reconstruct_frame(codec, dataset)], len(dataset), output_path)
    assert output_path.read_text().splitlines() == path.read_text().splitlines()


def convert_to_seconds(times):
    return (times - pd.Timestamp(0)).total_seconds()


@pytest.mark.parametrize(
    "format_amount",
    [
        lambda x: f"${x:,.2f}" if x > 0 else f"(${-x:,.2f})",
        lambda x: f"${x:.2f}",
        lambda x: f"₹{x:.2f}" if x > 0 else f"-₹{-x:.2f}",
        lambda x: f"{x:.2f} kr",
        lambda x: f"CHF {x:_.2f}".replace("_", "'"),
        lambda x: f"R$ {x:.2f}".replace(".", ","),
        lambda x: f"{x:.2f}".replace("-", "−"),
        lambda x: f"{x:.2f}" if x > 0 else f"{-x:.2f}-",
        lambda x: f"{x:.2f} kg",
    ],
)
@pytest.mark.parametrize("types", [{}, {"x": "number"}])
def test_formatted_amounts_are_numbers(write_table, format_amount, types):
    assert_round_trip(write_table({"x": map(format_amount, AMOUNTS)}), AMOUNTS, types=types)


def test_indian_grouping_is_kept(write_table):
    path = write_table({"x": ["₹12,34,567", "₹1,23,456", "₹999", "₹1,00,00,000"]})
    assert_round_trip(path, [1234567, 123456, 999, 10**7])


def test_declared_number_accepts_any_affix(write_table):
    path = write_table({"x": [f"ca. {x}pcs" for x in INDICES]})
    assert_round_trip(path, INDICES, types={"x": "number"})


@pytest.mark.parametrize(("separator", "group"), [("\t", ","), (";", "."), (",", ","), (";", ",")])
def test_small_values_identify_the_group_separator(write_table, separator, group):
    cells = [f"{x:_}".replace("_", group) for x in THOUSANDS]
    assert_round_trip(write_table({"x": cells}, separator), THOUSANDS)


@pytest.mark.parametrize(("separator", "mark"), [("\t", ","), (";", ".")])
def test_ambiguous_thousands_need_another_column_or_a_type(write_table, separator, mark):
    values = THOUSANDS[6:]
    cells = [f"{x:_}".replace("_", mark) for x in values]
    path = write_table({"x": cells}, separator)
    with pytest.raises(InputError, match="as thousands and as decimals"):
        fit_codec(path)
    grouped, decimal = ("1,234.5", "1.234,5") if mark == "," else ("1.234,5", "1,234.5")
    assert_round_trip(path, values, types={"x": grouped})
    assert_round_trip(path, values / 1000, types={"x": decimal})
    path = write_table({"x": cells, "y": [f"{x}{mark}5" for x in values]}, separator)
    assert_round_trip(path, values / 1000)


def test_codec_reads_other_locales_and_typed_numbers(write_table):
    codec, _ = fit_codec(write_table({"x": THOUSANDS[6:]}))
    german_path = write_table({"x": ["27.698", "3.750", "12.001"]}, ";")
    assert TableModality(codec).read(german_path).values[:, 0].tolist() == [27698, 3750, 12001]
    codec, _ = fit_codec(write_table({"x": ["1.234,5", "2,25", "7,125"]}, ";"))
    assert (
        TableModality(codec).read(pd.DataFrame({"x": [7.125], "group": "a"})).values[0, 0] == 7.125
    )


@pytest.mark.parametrize(
    ("times", "format_time"),
    [
        (TIMES, lambda t: f"{t.month}/{t.day}/{t:%y} {t.hour}:{t:%M}"),
        (TIMES, lambda t: f"{t:%d/%m/%Y} {t.hour}:{t:%M}"),
        (TIMES, lambda t: f"{t.month}/{t.day}/{t:%Y} {int(f'{t:%I}')}:{t:%M %p}"),
        (TIMES, lambda t: f"{t:%Y%m%d%H%M%S}"),
        (DAYS, lambda t: f"{t:%Y%m%d}"),
        (DAYS, lambda t: f"{t:%y-%m-%d}"),
        (DAYS, lambda t: f"{t:%d-%m-%y}"),
        (DAYS, lambda t: f"{t:%d.%m.%y}"),
        (DAYS, lambda t: f"{t.day}-{t:%b-%y}"),
        (DAYS, lambda t: f"{t:%B} {t.day}, {t:%Y}"),
        (BIRTHS, lambda t: f"{t.month}/{t.day}/{t:%y}"),
        (BIRTHS, lambda t: f"{t:%y-%m-%d}"),
    ],
)
def test_date_field_order_and_century_are_inferred(write_table, times, format_time):
    assert_round_trip(write_table({"x": map(format_time, times)}), convert_to_seconds(times))


def test_ambiguous_century_or_order_is_refused(write_table):
    start = date.today().year - 110
    days = pd.date_range(f"{start}-01-13", f"{start + 50}-01-01", freq="97D")
    path = write_table({"x": days.strftime("%m/%d/%y")})
    with pytest.raises(InputError, match=f"%m/%d/%y from {start}"):
        fit_codec(path)
    assert_round_trip(path, convert_to_seconds(days), types={"x": f"%m/%d/%y from {start}"})
    days = pd.date_range("2001-01-01", "2026-01-01", freq="37D")
    with pytest.raises(InputError, match="read both ways"):
        fit_codec(write_table({"x": days.strftime("%y-%m-%d")}))
    with pytest.raises(InputError, match="not a strptime pattern"):
        fit_codec(path, types={"x": "%Q"})


@pytest.mark.parametrize("dtype", ["int64", "int32", "float64", "str"])
def test_integer_dates_in_a_frame_stay_valid(dtype):
    codec, dataset = fit_codec(pd.DataFrame({"x": DAYS.strftime("%Y%m%d").astype(dtype)}))
    samples = codec.decode(codec.encode(dataset.values) * 0.9).x
    assert samples.dtype == dtype
    assert pd.to_datetime(samples.astype(int).astype(str), format="%Y%m%d").notna().all()


def test_durations_in_a_file_are_numbers(write_table):
    cells = [f"{x // 3600}:{x // 60 % 60:02}:{x % 60:02}" for x in THOUSANDS * 3]
    assert_round_trip(write_table({"x": cells}), THOUSANDS * 3)


SKEWED_LONG = np.unique((2e6 * RNG.lognormal(0.2, 0.25, ROW_COUNT)).astype(int))
COUNTS = RNG.integers(0, 500, ROW_COUNT)


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("revenue_per_customer", THOUSANDS, "number"),
        ("visits_per_patient", INDICES, "number"),
        ("hours_on_phone", INDICES, "number"),
        ("lines_of_code", THOUSANDS, "number"),
        ("age_patient", INDICES + 18, "number"),
        ("logins_user", RNG.geometric(0.05, ROW_COUNT), "number"),
        ("price", UNIFORM_LONG, "number"),
        ("x", SKEWED_LONG, "number"),
        ("x", [f"${x}" for x in UNIFORM_LONG], "number"),
        ("x", UNIFORM_LONG, "identifier"),
        ("acct", SKEWED_LONG, "identifier"),
        ("account", UNIFORM_LONG[INDICES], "identifier"),
        ("sales_phone", UNIFORM_LONG[INDICES], "identifier"),
        ("number_of_account", UNIFORM_LONG[INDICES], "identifier"),
        ("x", [f"555 {x // 10**4} {x % 1000:03}" for x in UNIFORM_LONG], "identifier"),
        ("x", [f"({x // 10**4}) 555-{x % 10**4:04}" for x in UNIFORM_LONG], "identifier"),
        ("customer", COUNTS, "identifier"),
        ("id_of_customer", COUNTS, "identifier"),
        ("order_id", DAYS.strftime("%Y%m%d"), "identifier"),
        ("name_of_patient", [f"Ann Lee{x}" for x in INDICES], "identifier"),
        ("zip_code", 10_000 + INDICES * 701, "category"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_values_distinguish_measures_from_identifiers(write_table, name, cells, kind):
    assert fit_codec(write_table({name: cells}))[0].columns[0].kind == kind


@pytest.mark.parametrize(
    "values", [("NA", "EU", "APAC"), ("NA", "Europe", "Asia"), ("None", "aspirin", "statin")]
)
def test_numeric_marker_stays_a_value_in_text(write_table, values):
    cells = np.resize(values, ROW_COUNT)
    path = write_table({"x": [values[0], *AMOUNTS[1:]], "label": cells})
    samples = reconstruct_frame(*fit_codec(path))
    assert samples.label.tolist() == cells.tolist() and samples.x.isna().sum() == 1
    samples = reconstruct_frame(*fit_codec(path, missing=[f"label={values[0]}"]))
    assert samples.label.isna().sum() == ROW_COUNT // 3


def test_text_marker_that_cooccurs_with_missing_numbers_is_missing(write_table):
    sexes = np.r_[["NA"] * 9, np.resize(["Male", "Female"], ROW_COUNT - 9)]
    path = write_table({"x": ["NA", "NA", *AMOUNTS[2:]], "sex": sexes})
    assert reconstruct_frame(*fit_codec(path)).sex.isna().sum() == 9


@pytest.mark.parametrize("values", [abs(AMOUNTS), INDICES % 4])
@pytest.mark.parametrize("position", ["first", "last"])
def test_unlabeled_totals_row_is_refused(write_table, values, position):
    cells = np.insert(values, 0 if position == "first" else ROW_COUNT, values.sum().round(2))
    with pytest.raises(InputError, match=f"{position} row .* holds the totals"):
        fit_codec(write_table({"x": cells, "y": np.r_[INDICES, 30]}))


def test_escaped_categories_round_trip(write_table, tmp_path):
    codec, dataset = fit_codec(write_table({"+/-": np.resize(["+ve", "-ve", "-ve"], ROW_COUNT)}))
    TableModality(codec).write([reconstruct_frame(codec, dataset)], ROW_COUNT, tmp_path / "out.csv")
    assert set(pd.read_csv(tmp_path / "out.csv")["'+/-"]) == {"'+ve", "'-ve"}
    np.testing.assert_array_equal(
        TableModality(codec).read(tmp_path / "out.csv").values, dataset.values
    )


def test_rare_categories_and_markers_are_counted_in_a_full_pass(write_table, monkeypatch):
    monkeypatch.setattr(table_files, "PART_CELLS", 90)
    monkeypatch.setattr(profile, "MAX_SAMPLE_CELLS", 150)
    monkeypatch.setattr(profile, "MIN_COUNTED_VALUES", 30)
    labels = np.array(["common"] * ROW_COUNT, dtype=object)
    labels[::15] = [f"rare{index}" for index in range(20)]
    codec, _ = fit_codec(write_table({"x": [*AMOUNTS[1:], "NA"], "label": labels}))
    number, category, _ = codec.columns
    assert dict(zip(category.values, category.counts, strict=True)) == dict(
        pd.Series(labels).value_counts()
    )
    assert number.missing_text == "NA" and codec.row_count == ROW_COUNT


def test_fitting_logs_each_decision(write_table, capsys):
    cells = [f"{x:,}" for x in THOUSANDS]
    fit_codec(write_table({"x": cells, "region": np.resize(["NA", "EU"], ROW_COUNT), "id": COUNTS}))
    lines = capsys.readouterr().err.splitlines()
    example, value = lines[1].removeprefix("  x: number, median ").split(" = ")
    assert example == f"{int(value):,}"
    assert lines[2] == "  region: category of 2; 'NA' is a value, unless `missing=['region=NA']`"
    assert lines[3].startswith("  id: identifier")


def test_spreadsheet_errors_are_missing_numbers(write_table):
    _, dataset = fit_codec(write_table({"x": [1.5, "#DIV/0!", 2.5, "#VALUE!", 4]}))
    np.testing.assert_array_equal(dataset.values[:, 0], [1.5, np.nan, 2.5, np.nan, 4])


FRAGMENTS = st.sampled_from(
    [*"-+.,:/()$% eT'²٣", "1", "02", "13", "2020", "999", "NA", "May", "PM"]
)


@given(st.lists(st.lists(FRAGMENTS, max_size=7).map("".join), min_size=1, max_size=3))
def test_arbitrary_cells_raise_input_error_or_round_trip(tmp_path_factory, cells):
    path = tmp_path_factory.mktemp("cells") / "a.csv"
    frame = pd.DataFrame({"x": cells * 2})
    try:
        codec, dataset = fit_codec(frame)
    except InputError:
        return
    samples = reconstruct_frame(codec, dataset).assign(key=1)
    TableModality(codec).write([samples], len(dataset), path)
    np.testing.assert_allclose(TableModality(codec).read(path).values, dataset.values, rtol=1e-5)


def test_commas_in_a_single_column_are_ambiguous(tmp_path):
    (tmp_path / "a.csv").write_text("x\n34,051\n2,500\n18,999\n")
    with pytest.raises(InputError, match="as thousands and as decimals"):
        fit_codec(tmp_path / "a.csv")


def test_declared_identifier_gets_serial_numbers_beyond_its_dtype():
    frame = pd.DataFrame({"flag": INDICES > 9, "x": AMOUNTS})
    assert reconstruct_frame(*fit_codec(frame, types={"flag": "identifier"})).flag.is_unique
