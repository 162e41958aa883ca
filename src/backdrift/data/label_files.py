"""Read class names from a text file: one on each line, or rows of an example's name and class."""

import csv
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path, PurePosixPath

from backdrift.data.plain_files import get_suffix, read_nonblank_lines
from backdrift.runtime.errors import InputError, require

DELIMITERS = ("\t", ",", ";")
HEADERS = frozenset({"label", "labels", "class", "category", "target", "y"})
MAX_DECIMAL_CLASSES = 20

type Row = list[str]


def read_label_file(path: Path, count: int, names: Sequence[str] | None) -> list[str]:
    """Return the class of each example.

    Args:
        count: The number of examples.
        names: Each example's file name or FASTA header, if examples have names.
    """
    rows = _read_rows(path)
    if rows and len(rows[0]) > 1:
        labels = _read_columns(rows, count, names, path)
    else:
        labels = [label for (label,) in rows]
        if len(labels) == count + 1 and labels[0].lower() in HEADERS:
            del labels[0]
    require(
        len(labels) == count,
        f"{path} has {len(labels):,} labels for {count:,} examples. It needs one class on each "
        'line, or rows of name and class, and no title other than a header such as "label".',
    )
    if not all(labels):
        raise InputError(f"{path} has no label for example {labels.index('')}.")
    decimal_count = sum(map(_has_fraction, set(labels)))
    require(
        decimal_count <= min(MAX_DECIMAL_CLASSES, count // 2),
        f"{path} holds {decimal_count:,} different decimal numbers, which are not classes. "
        "To train on a continuous value, pass it as `condition`.",
    )
    return labels


def _read_rows(path: Path) -> list[Row]:
    """Return rows of equal length. In a plain text file, a class name may contain a delimiter."""
    lines = list(read_nonblank_lines(path))
    is_table = get_suffix(path) in (".csv", ".tsv")
    # A repeated line is a class, whereas each example has its own name.
    if is_table or len(set(lines)) == len(lines):
        for delimiter in DELIMITERS:
            rows = _parse_lines(lines, delimiter, path)
            split_count = sum(len(row) > 1 for row in rows)
            if split_count > (len(rows) / 2 if is_table else max(len(rows) - 1, 0)):
                columns = filter(any, zip_longest(*rows, fillvalue=""))
                return list(map(list, zip(*columns, strict=True)))
    return _parse_lines(lines, "\0", path) if is_table else [[line.strip()] for line in lines]


def _parse_lines(lines: list[str], delimiter: str, path: Path) -> list[Row]:
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
    try:
        return [[cell.strip() for cell in row] for row in reader if "".join(row).strip(" ,;")]
    except csv.Error as error:
        raise InputError(f"Cannot read the labels in {path}: {error}") from error


def _read_columns(
    rows: list[Row], count: int, names: Sequence[str] | None, path: Path
) -> list[str]:
    """Match rows to examples by name, by a column of row numbers, or else by order."""
    column_count = len(rows[0])
    label_columns = [index for index, cell in enumerate(rows[0]) if cell.lower() in HEADERS]
    require(
        column_count == 2 or len(label_columns) == 1,
        f'{path} has {column_count} columns. Name the one with the classes "label".',
    )
    key_variants = [] if names is None else _list_name_variants(names)
    if len(rows) <= count + 1:
        first_number = 0 if any(row[0] == "0" for row in rows) else 1
        key_variants.append([str(first_number + index) for index in range(count)])
    for keys in key_variants:
        for key_column in range(column_count):
            row_keys = [row[key_column].replace("\\", "/") for row in rows]
            if len(set(keys)) == count and set(keys) <= set(row_keys):
                label_column = 1 - key_column if column_count == 2 else label_columns[0]
                labels: dict[str, str] = {}
                for key, row in zip(row_keys, rows, strict=True):
                    if labels.setdefault(key, row[label_column]) != row[label_column]:
                        raise InputError(f"{path} gives {key!r} two different labels.")
                return [labels[key] for key in keys]
    if names is not None:
        cells = {cell for row in rows for cell in row}
        unlisted = next((name for name in names if name not in cells), names[0])
        raise InputError(
            f"{path} has several columns, but none names every example, such as {unlisted!r}."
        )
    require(
        len(label_columns) == 1,
        f"{path} has several columns, but the examples have no names to match. Put the rows in "
        'the order of the examples, and name the column with the classes "label".',
    )
    return [row[label_columns[0]] for row in rows[1:]]


def _list_name_variants(names: Sequence[str]) -> list[list[str]]:
    """Return the names in full, as file names, without a suffix, and as FASTA identifiers."""
    paths = list(map(PurePosixPath, names))
    identifiers = [name.partition(" ")[0] for name in names]
    file_names = [path.name for path in paths]
    stems = [path.stem for path in paths]
    return [list(names), file_names, stems, identifiers]


def _has_fraction(label: str) -> bool:
    try:
        return float(label) % 1 > 0
    except ValueError:
        return False
