"""Find the gaps in strings, files and tables, and splice generated text into them."""

import io
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
import pandas as pd

from backdrift.data.codec import Samples
from backdrift.data.plain_files import get_suffix, read_verbatim
from backdrift.data.sources import Source, as_path
from backdrift.data.tables import table_files
from backdrift.data.tables.formulas import escape_formula
from backdrift.data.tables.frame_types import replace_cells
from backdrift.data.text.text_files import clean_cells, find_text_column, is_table, list_strings
from backdrift.data.text.text_formats import (
    BYTE_ORDER_MARK,
    FastaFormat,
    Record,
    RecordFormat,
    find_format,
    remove_whitespace,
)
from backdrift.data.text.text_output import FilledFile, FilledTable
from backdrift.data.text.vocabulary import Continuation
from backdrift.runtime.errors import import_extra, require

GAP_MARK = "[MASK]"
# A program that wraps FASTA lines or changes their case treats the mark as six residues.
_FASTA_GAP_MARK = re.compile(r"\s*".join(map(re.escape, GAP_MARK)), re.IGNORECASE)
_PLAIN_GAP_MARK = re.compile(re.escape(GAP_MARK))
_LINE_END = re.compile(r"\r\n?|\n")

type Pieces = list[str]
"""The known text of a record, split at its gaps: one piece more than there are gaps."""


class Template(Protocol):
    """Input to `fill`.

    Attributes:
        records: The text that the model sees, split at the gaps.
        reserved: The characters that no gap may receive.
    """

    records: list[Pieces]
    reserved: frozenset[str]

    def render(self, fills: Sequence[Continuation]) -> Samples:
        """Return the input with its gaps, in order, replaced by `fills`."""


def read_template(source: Source, kind: str | None, column: str | None) -> Template:
    """Open the input to `fill`, with the arguments of `read_texts`."""
    if isinstance(source, str) and GAP_MARK in source:
        return StringTemplate([source])
    if is_table(source):
        return TableTemplate(source, column)
    path = as_path(source)
    if path is None:
        return StringTemplate(list_strings(source))
    return FileTemplate(path, find_format(path, kind))


class StringTemplate:
    """Strings in memory, each of which is one record."""

    def __init__(self, strings: list[str]) -> None:
        self.records = [string.split(GAP_MARK) for string in strings]
        self.reserved = frozenset[str]()

    def render(self, fills: Sequence[Continuation]) -> list[str]:
        remaining = iter(fills)
        return [_join_pieces(pieces, remaining) for pieces in self.records]


class FileTemplate:
    """A file of records, or of running text if `record_format` is None."""

    def __init__(self, path: Path, record_format: RecordFormat | None) -> None:
        content = read_verbatim(path)
        self.path = path
        self.text = content.removeprefix(BYTE_ORDER_MARK)
        self.byte_order_mark = BYTE_ORDER_MARK if content.startswith(BYTE_ORDER_MARK) else ""
        self.is_fasta = isinstance(record_format, FastaFormat)
        self.gap_mark = _FASTA_GAP_MARK if self.is_fasta else _PLAIN_GAP_MARK
        if record_format is None:
            self.file_records = [Record(self.text, 0)]
            self.reserved = frozenset[str]()
            normalize = _normalize_line_ends
        else:
            self.file_records = list(record_format.parse(io.StringIO(self.text, newline="")))
            self.reserved = record_format.reserved
            normalize = record_format.normalize
        require(
            self.file_records or not self.is_fasta or GAP_MARK not in self.text,
            f"{path} holds no FASTA record: no line starts with '>'.",
        )
        self.records = [
            list(map(normalize, self.gap_mark.split(record.text))) for record in self.file_records
        ]

    def render(self, fills: Sequence[Continuation]) -> FilledFile:
        remaining = iter(fills)
        strings = [
            _join_pieces(self.gap_mark.split(record.text), remaining)
            for record in self.file_records
        ]
        normalize = remove_whitespace if self.is_fasta else _normalize_line_ends
        return FilledFile(
            map(normalize, strings),
            names=[record.name for record in self.file_records],
            source=self.path,
            content=self.byte_order_mark + self._splice_content(fills),
        )

    def _splice_content(self, fills: Sequence[Continuation]) -> str:
        first_line_end = _LINE_END.search(self.text)
        line_end = first_line_end.group() if first_line_end else "\n"
        marks = (
            (record.offset, match)
            for record in self.file_records
            for match in self.gap_mark.finditer(record.text)
        )
        chunks = []
        cursor = 0
        for (offset, match), fill in zip(marks, fills, strict=True):
            start = offset + match.start()
            converted = fill._replace(text=fill.text.replace("\n", line_end))
            chunks.append(converted.append_to(self.text[cursor:start]))
            # A line end within a wrapped mark is not part of the gap.
            chunks += filter(str.isspace, match.group())
            cursor = offset + match.end()
        return "".join([*chunks, self.text[cursor:]])


class TableTemplate:
    """One column of a DataFrame or of a table file."""

    def __init__(self, source: Source, column: str | None) -> None:
        self.path = as_path(source)
        self.table = table_files.read_table(source)
        self.column = find_text_column(self.table, column)
        cells = clean_cells(self.table, self.column)
        self.records = [cell.split(GAP_MARK) for cell in cells]
        self.reserved = frozenset[str]()

    def render(self, fills: Sequence[Continuation]) -> pd.DataFrame:
        remaining = iter(fills)
        old_cells = self.table.cells[self.column]
        new_cells = np.array(
            [_join_pieces(cell.split(GAP_MARK), remaining) for cell in old_cells], dtype=object
        )
        is_changed = new_cells != old_cells
        if self.path is not None and get_suffix(self.path) == ".parquet":
            return _replace_parquet_cells(self.path, self.column, new_cells, is_changed)
        if self.table.frame is None:
            return self._render_delimited(new_cells)
        frame = self.table.frame.copy()
        if is_changed.any():
            index = list(self.table.cells).index(self.column)
            series = replace_cells(frame.iloc[:, index], is_changed, new_cells[is_changed])
            frame.isetitem(index, series)
        return frame

    def _render_delimited(self, new_cells: np.ndarray) -> FilledTable:
        # A cell that already was a formula is the user's own.
        escaped_cells = np.array(
            [
                new if new == old or escape_formula(old) != old else escape_formula(new)
                for old, new in zip(self.table.cells[self.column], new_cells, strict=True)
            ],
            dtype=object,
        )
        frame = pd.DataFrame(self.table.cells | {self.column: new_cells})
        write = partial(table_files.rewrite_table, self.table, {self.column: escaped_cells})
        return FilledTable.from_frame(frame, (".csv", ".tsv"), write)


def _replace_parquet_cells(
    path: Path, column: str, cells: np.ndarray, is_changed: np.ndarray
) -> FilledTable:
    """Edit the file's Arrow table, which keeps the index and the types that pandas lacks."""
    arrow = import_extra("pyarrow", "parquet")
    parquet = import_extra("pyarrow.parquet", "parquet")
    table = parquet.read_table(path)
    if is_changed.any():
        index = table.schema.get_field_index(column)
        field = table.field(index)
        values = np.where(is_changed, cells, np.array(table[index].to_pylist(), dtype=object))
        table = table.set_column(index, field, arrow.array(values.tolist(), field.type))
    frame = table.to_pandas(integer_object_nulls=True)
    return FilledTable.from_frame(frame, (".parquet",), partial(parquet.write_table, table))


def _join_pieces(pieces: Pieces, fills: Iterator[Continuation]) -> str:
    """Join pieces with as many of `fills` as there are gaps between them."""
    return "".join([*(next(fills).append_to(piece) for piece in pieces[:-1]), pieces[-1]])


def _normalize_line_ends(text: str) -> str:
    return _LINE_END.sub("\n", text)
