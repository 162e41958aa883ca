"""Write sampled strings and the results of `fill`."""

import gzip
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, repeat
from pathlib import Path
from typing import Self

import pandas as pd

from backdrift.data.codec import Samples
from backdrift.data.plain_files import get_suffix
from backdrift.data.tables import table_files
from backdrift.data.tables.formulas import escape_formula
from backdrift.data.text.text_files import find_text_column
from backdrift.data.text.text_formats import (
    FASTA_FORMAT,
    LINES_FORMAT,
    TEXT_SUFFIXES,
    FastaFormat,
    RecordFormat,
    TextForm,
    find_format,
)
from backdrift.runtime.errors import InputError, import_extra, require

_COMPRESSIBLE_SUFFIXES = (*TEXT_SUFFIXES, ".csv", ".tsv")
_SUFFIXES = (*_COMPRESSIBLE_SUFFIXES, ".parquet", ".gz")


class FilledFile(list[str]):
    """The filled records of a file.

    Attributes:
        names: The name of each record, which is empty if it has none.
        source: The path of the input file.
        content: The whole text of that file, with only its gaps replaced.
    """

    def __init__(
        self, strings: Iterable[str], names: list[str], source: Path, content: str
    ) -> None:
        super().__init__(strings)
        self.names = names
        self.source = source
        self.content = content
        self._original_strings = list(self)

    def can_write_verbatim(self, path: Path) -> bool:
        """Return whether `path` has the input's format, and the caller has edited no record."""
        if get_suffix(path) in table_files.SUFFIXES:
            return False
        is_same_format = find_format(path, "text") is find_format(self.source, "text")
        return is_same_format and self == self._original_strings


class FilledTable(pd.DataFrame):  # type: ignore[misc]  # pandas is untyped.
    """A filled CSV, TSV or Parquet file. Frames derived from it are plain DataFrames."""

    _metadata = ["_suffixes", "write_verbatim", "_original_frame"]  # noqa: RUF012

    @classmethod
    def from_frame(
        cls, frame: pd.DataFrame, suffixes: tuple[str, ...], write_verbatim: Callable[[Path], None]
    ) -> Self:
        """Wrap `frame`, with a function that copies its file to a path with one of `suffixes`."""
        filled = cls(frame.copy())
        filled._suffixes = suffixes
        filled.write_verbatim = write_verbatim
        filled._original_frame = frame
        return filled

    def can_write_verbatim(self, path: Path) -> bool:
        """Return whether `path` has the input's format, and the caller has edited no cell."""
        return get_suffix(path) in self._suffixes and self._original_frame.equals(self)


def list_suffixes(form: TextForm, characters: frozenset[str]) -> tuple[str, ...]:
    """Return the formats that `write_texts` makes, first one that holds any of these characters."""
    if form == "fasta" and characters.isdisjoint(FASTA_FORMAT.reserved):
        first = ".fasta"
    elif form == "text" or characters.isdisjoint(LINES_FORMAT.reserved):
        first = ".txt"
    else:
        first = ".csv"
    return (first, *(suffix for suffix in _SUFFIXES if suffix != first))


def write_texts(
    parts: Iterable[Samples], path: Path, is_running_text: bool, column: str | None
) -> None:
    """Write lists of strings, or one result of `fill`, in the format of the path's suffix.

    Args:
        is_running_text: Whether a plain file separates the strings by blank lines, not line ends.
        column: The name of the text's column in a table.
    """
    if path.suffix.lower() != ".gz":
        _write_uncompressed(parts, path, is_running_text, column)
        return
    require(
        get_suffix(path) in _COMPRESSIBLE_SUFFIXES,
        f"Cannot write {path.name}. Put one of {', '.join(_COMPRESSIBLE_SUFFIXES)} before .gz.",
    )
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        uncompressed_path = Path(directory, path.stem)
        _write_uncompressed(parts, uncompressed_path, is_running_text, column)
        with uncompressed_path.open("rb") as source, gzip.open(path, "wb") as destination:
            shutil.copyfileobj(source, destination)


def _write_uncompressed(
    parts: Iterable[Samples], path: Path, is_running_text: bool, column: str | None
) -> None:
    remaining = iter(parts)
    first = next(remaining)
    parts = chain([first], remaining)
    if isinstance(first, FilledFile) and first.can_write_verbatim(path):
        path.write_text(first.content, encoding="utf-8", newline="")
    elif isinstance(first, FilledTable) and first.can_write_verbatim(path):
        first.write_verbatim(path)
    elif isinstance(first, pd.DataFrame) and get_suffix(path) == ".parquet":
        import_extra("pyarrow", "parquet")
        first.to_parquet(path)  # Unlike `write_parquet`, this keeps the index.
    elif get_suffix(path) in table_files.SUFFIXES:
        _write_table(parts, path, column or "text")
    else:
        record_format = find_format(path, None if is_running_text else "lines")
        with path.open("w", encoding="utf-8", newline="") as file:
            file.writelines(_format_records(_pair_with_names(parts, column), record_format, path))


def _write_table(parts: Iterable[Samples], path: Path, column: str) -> None:
    frames = (
        part if isinstance(part, pd.DataFrame) else pd.DataFrame({column: part}, dtype=str)
        for part in parts
    )
    if get_suffix(path) == ".parquet":
        table_files.write_parquet(frames, path)
    else:
        table_files.write_cells(map(_escape_formulas, frames), path)


def _escape_formulas(frame: pd.DataFrame) -> dict[str, Iterable[str]]:
    cells = table_files.read_table(frame).cells
    return {escape_formula(name): map(escape_formula, values) for name, values in cells.items()}


def _pair_with_names(parts: Iterable[Samples], column: str | None) -> Iterator[tuple[str, str]]:
    """Yield each string with its FASTA header, which is empty if it has none."""
    for part in parts:
        if isinstance(part, pd.DataFrame):
            table = table_files.read_table(part)
            yield from zip(table.cells[find_text_column(table, column)], repeat(""))
        elif isinstance(part, FilledFile) and len(part) == len(part.names):
            yield from zip(part, part.names, strict=True)
        else:
            yield from zip(part, repeat(""))


def _format_records(
    records: Iterable[tuple[str, str]], record_format: RecordFormat | None, path: Path
) -> Iterator[str]:
    for index, (string, name) in enumerate(records):
        if record_format is None:
            yield f"\n\n{string}" if index else string
            continue
        if reserved := record_format.reserved.intersection(string):
            raise InputError(
                f"Sequence {index + 1} holds {min(reserved)!r}, which would split its record in "
                f"{path.name}. Write a .csv or .parquet file."
            )
        if isinstance(record_format, FastaFormat):
            yield f">{name or f'sample_{index}'}\n"
        yield f"{string}\n"
