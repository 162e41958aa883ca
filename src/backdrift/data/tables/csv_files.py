"""Read delimited text, and rewrite single cells of it without changing any other byte."""

import codecs
import csv
import gzip
import math
import re
import zlib
from _csv import Reader
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from io import TextIOWrapper
from itertools import islice
from pathlib import Path
from typing import IO, Literal, Self

lazy import charset_normalizer

from backdrift.data.plain_files import get_suffix
from backdrift.data.tables.table_headers import (
    find_header_index,
    is_units_row,
    score_header,
    validate_header,
)
from backdrift.runtime.errors import InputError, require

MAX_CELL_LENGTH = 2**26
_HEAD_ROW_COUNT = 200
_BLOCK_BYTES = 2**16
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_BYTE_ORDER_MARK = "\ufeff"


@dataclass(frozen=True)
class CsvFile:
    """A delimited file with its dialect and the position of its table.

    Attributes:
        encoding: A codec that leaves a byte-order mark in the text.
        preamble_row_count: The number of non-empty rows above the data: titles, header and units.
        header: The header's cells, with those of empty columns.
        column_indices: The indices in `header` of the columns that have a name or a value.
    """

    path: Path
    encoding: str
    has_byte_order_mark: bool
    separator: str = ","
    is_quoted: bool = True
    skips_initial_space: bool = False
    preamble_row_count: int = 1
    header: tuple[str, ...] = ()
    column_indices: tuple[int, ...] = ()

    @classmethod
    def from_path(cls, path: Path) -> Self:
        """Return the dialect and header of the file at `path`, which may be gzipped."""
        file = cls(path, *_read_encoding(path))._detect_separator()
        rows = file._read_head()
        header_index = find_header_index(rows)
        require(len(rows) > header_index + 1, f"{path} has no rows of data.")
        # Spaces after the header's separators are layout. Otherwise they belong to the cells.
        file = replace(
            file, skips_initial_space=any(cell.startswith(" ") for cell in rows[header_index][1:])
        )
        if file.separator == "\t" and not rows[header_index][0].startswith('"'):
            file = replace(file, is_quoted=file._has_valid_quoting())
        header, *body = file._read_head()[header_index:]
        # R writes no header cell above its row names.
        if all(len(row) == len(header) + 1 for row in body) and any(row[-1] for row in body):
            row_names = {row[0] for row in body}
            header = ["", *header] if len(row_names) == len(body) > 1 else header
        validate_header(header, [row for row in body if row != header], path)
        filled = {index for row in body for index, cell in enumerate(row) if cell}
        indices = tuple(index for index, name in enumerate(header) if name or index in filled)
        has_units = len(body) > 1 and is_units_row(body[0], body[1:])
        return replace(
            file,
            preamble_row_count=header_index + 1 + has_units,
            header=tuple(header),
            column_indices=indices,
        )

    @property
    def output_encoding(self) -> str:
        """The codec with which a new file gets this file's encoding and byte-order mark."""
        if not self.has_byte_order_mark:
            return self.encoding
        return "utf-8-sig" if self.encoding == "utf-8" else "utf-16"

    def read_rows(self) -> Iterator[list[str]]:
        """Yield the cells of each row of data, one for each of `column_indices`."""
        return (row for row in self._classify_records(self._read_lines()) if row is not None)

    def rewrite_cells(self, changes: Mapping[int, Mapping[int, str]], path: Path) -> None:
        """Copy the file to `path` with `changes[row_index][column_index]` in those cells."""
        record_lines: list[str] = []

        def record_read_lines(lines: Iterable[str]) -> Iterator[str]:
            for line in lines:
                record_lines.append(line)
                yield line

        row_index = 0
        with _open_text(path, "wb", self.encoding) as output:
            if self.has_byte_order_mark:
                output.write(_BYTE_ORDER_MARK)
            for row in self._classify_records(record_read_lines(self._read_lines())):
                text = "".join(record_lines)
                record_lines.clear()
                if row is not None:
                    if row_index in changes:
                        text = self._replace_fields(text, changes[row_index])
                    row_index += 1
                output.write(text)

    def _replace_fields(self, record: str, cells: Mapping[int, str]) -> str:
        content = record.rstrip("\r\n")
        fields = self._split_fields(content)
        for column_index, cell in cells.items():
            index = self.column_indices[column_index]
            fields += [""] * (index + 1 - len(fields))
            old = fields[index].lstrip(" ") if self.skips_initial_space else fields[index]
            indent = fields[index].removesuffix(old)
            needs_quotes = any(character in cell for character in f"{self.separator}\r\n")
            if not self.is_quoted:
                require(not needs_quotes, f"{self.path} has no quoting, so cannot hold {cell!r}.")
            elif needs_quotes or '"' in cell or old.startswith('"') or not (cell or fields[1:]):
                cell = '"' + cell.replace('"', '""') + '"'
            fields[index] = indent + cell
        return self.separator.join(fields) + record[len(content) :]

    def _split_fields(self, content: str) -> list[str]:
        """Split a record into fields that keep their quotes."""
        if not self.is_quoted or '"' not in content:
            return content.split(self.separator)
        separator = re.escape(self.separator)
        indent = " *" if self.skips_initial_space else ""
        field = rf'({indent}"(?:[^"]++|"")*+"|[^{separator}]*){separator}'
        return re.findall(field, content + self.separator)

    def _classify_records(self, lines: Iterable[str]) -> Iterator[list[str] | None]:
        """Yield each record's cells, or None for a title, a header or an empty row."""
        header = list(self.header)
        has_empty_columns = len(self.column_indices) < len(header)
        skip_count = self.preamble_row_count
        for line_number, row in self._parse_records(lines, strict=True):
            if not "".join(row).strip():
                yield None
            elif skip_count:
                skip_count -= 1
                yield None
            elif row == header and len(header) > 1:  # Concatenated files repeat their header.
                yield None
            elif len(row) == len(header) and not has_empty_columns:
                yield row
            else:
                yield self._select_cells(row, line_number)

    def _select_cells(self, row: list[str], line_number: int) -> list[str]:
        cells = [row[index] if index < len(row) else "" for index in self.column_indices]
        require(
            sum(map(bool, cells)) == sum(map(bool, row)) and (len(row) > 1 or len(cells) < 3),
            f"Line {line_number} of {self.path} has {len(row)} cells, but the header has "
            f"{len(cells)}.",
        )
        return cells

    def _read_lines(self) -> Iterator[str]:
        with _open_text(self.path, "rb", self.encoding) as file:
            file.read(int(self.has_byte_order_mark))
            for line in file:
                if "\0" in line:
                    raise InputError(f"{self.path} holds a NUL character, so it is not text.")
                yield line

    def _create_reader(self, lines: Iterable[str], strict: bool) -> Reader:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_LENGTH))
        return csv.reader(
            lines,
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.is_quoted else csv.QUOTE_NONE,
            skipinitialspace=self.skips_initial_space,
            strict=strict,
        )

    def _parse_records(self, lines: Iterable[str], strict: bool) -> Iterator[tuple[int, list[str]]]:
        """Yield each record's first line number and cells."""
        reader = self._create_reader(lines, strict)
        line_number = 1
        try:
            for row in reader:
                yield line_number, row
                line_number = reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"Cannot read the row at line {line_number} of {self.path}: {error}. A cell that "
                "starts with a quote must end with one, and double any quote inside."
            ) from error

    def _read_head(self) -> list[list[str]]:
        rows = (row for _, row in self._parse_records(self._read_lines(), strict=False))
        return list(islice((row for row in rows if "".join(row).strip()), _HEAD_ROW_COUNT))

    def _has_valid_quoting(self) -> bool:
        """Return false for IANA's TSV, in which a quote is an ordinary character."""
        try:
            deque(self._create_reader(self._read_lines(), strict=True), maxlen=0)
        except csv.Error:
            return next(self._read_lines()).startswith('"')
        return True

    def _detect_separator(self) -> Self:
        # A comma may be a decimal mark, so it loses ties.
        candidates = [replace(self, separator=separator) for separator in "\t;|,"]
        scores = [candidate._score_separator() for candidate in candidates]
        if max(scores) > 0:
            return candidates[scores.index(max(scores))]
        # One column. Its separator must not be a comma that its cells hold unquoted.
        header, *body = self._read_head() or [[]]
        has_commas = len(header) == 1 and any(len(row) > 1 for row in body)
        is_tsv = get_suffix(self.path) == ".tsv"
        return replace(self, separator="\t" if is_tsv else ";" if has_commas else ",")

    def _score_separator(self) -> float:
        """Return the fraction of the first rows with the usual width; 0 for a single column."""
        rows = self._read_head()
        header, *body = rows[find_header_index(rows) :] or [[]]
        if len(header) < 2:
            return 0
        widths = Counter(map(len, [header, *body]))
        fraction = max(widths.values()) / widths.total()
        if len(rows[0]) > 1:
            return fraction
        # The first row is a title, or else the header of one column such as Action|Drama or 1,5.
        score = score_header(header, body)
        is_table = score > 0 or (score == 0 and len(header) > 2 and self.separator != "|")
        return fraction if is_table and fraction > 0.9 else 0


@contextmanager
def _open_file(path: Path, mode: Literal["rb", "wb"]) -> Iterator[IO[bytes] | gzip.GzipFile]:
    """Open a file that may be gzipped, and turn a failure to read it into an InputError."""
    # A failure to write is not the input's fault.
    read_errors = (OSError, EOFError, zlib.error) if "r" in mode else ()
    try:
        is_gzipped = path.suffix.lower() == ".gz"
        with gzip.open(path, mode) if is_gzipped else path.open(mode) as file:
            yield file
    except read_errors as error:
        raise InputError(f"Cannot read {path}: {error}") from error


@contextmanager
def _open_text(path: Path, mode: Literal["rb", "wb"], encoding: str) -> Iterator[IO[str]]:
    """Like `_open_file`, for text whose line endings stay as they are."""
    try:
        with _open_file(path, mode) as file, TextIOWrapper(file, encoding, newline="") as text:
            yield text
    except UnicodeEncodeError as error:
        raise InputError(f"{error.object[error.start]!r} has no code in {encoding}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} mixes text encodings. Save it as UTF-8.") from error


def _read_encoding(path: Path) -> tuple[str, bool]:
    """Return the file's encoding, and whether it starts with a byte-order mark."""
    with _open_file(path, "rb") as file:
        blocks = iter(lambda: b"".join(file.readlines(_BLOCK_BYTES)), b"")
        block = next((block for block in blocks if not block.isascii()), b"")
    # A line of UTF-16 may end in the middle of a code unit.
    block += b"\0" * (len(block) % 2)
    # Codes and symbols look like noise to the library's language statistics, so those are unused.
    matches = charset_normalizer.from_bytes(block, cp_isolation=_ENCODINGS, threshold=math.inf)
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if match is None:
        raise InputError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8.")
    if match.encoding == "utf_16":
        return "utf-16-le" if block.startswith(codecs.BOM_UTF16_LE) else "utf-16-be", True
    return codecs.lookup(match.encoding).name, match.bom
