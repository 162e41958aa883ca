"""Read running text, lines, FASTA, SMILES and one column of a table."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

from backdrift.data.plain_files import chunk_by_size, get_suffix, read_lines
from backdrift.data.sources import Source, as_path
from backdrift.data.tables import table_files
from backdrift.data.tables.formulas import unescape_formula
from backdrift.data.tables.table import Table
from backdrift.data.text.text_formats import LineFormat, RecordFormat, TextForm, find_format
from backdrift.runtime.errors import InputError, require

_MAX_PIECE_LENGTH = 2**20


@runtime_checkable
class _Frame(Protocol):
    """A DataFrame of any library."""

    columns: object


@dataclass(frozen=True)
class Texts:
    """Strings that can be read repeatedly, and need not fit in memory.

    Attributes:
        iterate_strings: Starts a new pass over the strings.
        iterate_names: Starts a new pass over their names, if the format has any.
        is_one_text: Whether the strings are the pieces of a single text.
    """

    form: TextForm
    iterate_strings: Callable[[], Iterable[str]]
    iterate_names: Callable[[], Iterable[str]] | None = None
    is_one_text: bool = False

    def iterate_chunks(self) -> Iterator[list[str]]:
        """Yield lists of strings of bounded total length; of a single text, one piece in each."""
        chunks = chunk_by_size(self.iterate_strings())
        return (["".join(chunk)] for chunk in chunks) if self.is_one_text else chunks

    def read_all(self) -> list[str]:
        """Return every string; of a single text, the whole text."""
        strings = self.iterate_strings()
        return ["".join(strings)] if self.is_one_text else list(strings)


def read_texts(source: Source, kind: str | None, column: str | None) -> Texts:
    """Open a file, strings or a DataFrame. Empty strings and cells are skipped.

    Args:
        kind: "text" or "lines". By default a plain file is running text, and strings are lines.
        column: For a table, the column to read; None if it has only one.
    """
    path = as_path(source)
    if is_table(source):
        texts = Texts("lines", lambda: _read_cells(source, column))
    elif path is None:
        strings = list_strings(source)
        texts = Texts("text" if kind == "text" else "lines", lambda: filter(None, strings))
    elif record_format := find_format(path, kind):
        texts = _open_records(path, record_format)
    else:
        texts = Texts("text", lambda: read_lines(path, _MAX_PIECE_LENGTH), is_one_text=True)
    missing = "FASTA record: no line starts with '>'" if texts.form == "fasta" else "text"
    require(any(texts.iterate_strings()), f"{path or 'The data'} holds no {missing}.")
    return texts


def is_table(source: Source) -> bool:
    """Return whether a source is a DataFrame, a dict of columns or a file of a table."""
    if path := as_path(source):
        return get_suffix(path) in table_files.SUFFIXES
    return isinstance(source, _Frame | Mapping)


def list_strings(source: Source) -> list[str]:
    """Return an iterable of strings as a list, and refuse any other source."""
    message = f"Text is a file or a list of strings, which this {type(source).__name__} is not."
    require(isinstance(source, Iterable), message)
    strings = list(source)
    require(all(isinstance(string, str) for string in strings), message)
    return strings


def find_text_column(table: Table, column: str | None) -> str:
    """Return the table's own name for `column`; for None, that of its only column."""
    names = list(table.cells)
    require(
        column or len(names) == 1,
        f"Name a column of text with `column`: {', '.join(names)[:500]}.",
    )
    return table.find_name(column) if column else names[0]


def clean_cells(table: Table, column: str) -> Iterator[str]:
    """Yield a column's cells without padding, or the apostrophe that disables a formula."""
    cells: Iterable[str] = table.cells[column]
    if table.csv_file is not None:
        cells = map(unescape_formula, cells)
    return map(str.strip, cells)


def _open_records(path: Path, record_format: RecordFormat) -> Texts:
    def read_names() -> Iterator[str]:
        return (record.name for record in record_format.parse(read_lines(path)))

    if isinstance(record_format, LineFormat):
        extract_sequence = record_format.extract_sequence
        return Texts(
            "lines",
            lambda: filter(None, map(extract_sequence, read_lines(path))),
            read_names if record_format.has_names else None,
        )

    def read_sequences() -> Iterator[str]:
        for record in record_format.parse(read_lines(path)):
            sequence = record_format.normalize(record.text)
            if not sequence:
                raise InputError(f"The record {record.name!r} in {path} has no sequence.")
            yield sequence

    return Texts("fasta", read_sequences, read_names)


def _read_cells(source: Source, column: str | None) -> Iterator[str]:
    for table in table_files.read_parts(source):
        yield from filter(None, clean_cells(table, find_text_column(table, column)))
