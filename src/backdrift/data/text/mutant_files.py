"""Read a wild type, and mutants such as `H1C` and `H1E:P2A` from a list or a file."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import NamedTuple

from backdrift.data.plain_files import read_lines, read_nonblank_lines
from backdrift.data.sources import Source, as_path
from backdrift.data.tables import table_files
from backdrift.data.text.text_files import is_table
from backdrift.data.text.text_formats import (
    ALIGNMENT_FORMAT,
    FASTA_FORMAT,
    find_format,
    remove_whitespace,
)
from backdrift.runtime.errors import InputError, require

ALIGNMENT_GAP = "-"
STOP = "*"
MUTANT_COLUMN = "mutant"
SCORE_COLUMN = "log_odds"

_SUBSTITUTION = re.compile(r"([A-Za-z])([0-9]{1,9})([A-Za-z*-])")
_SEPARATOR = re.compile(r"[\s:,;/+_]+")
_WILD_TYPE_NAME = re.compile(r"_?(wt|wild[ _-]?type)", re.IGNORECASE)
_MUTANT_HEADER = re.compile(r"mutant|mutation|variant", re.IGNORECASE)
_FILE_NAME = re.compile(r"[/\\]|\.[A-Za-z][A-Za-z0-9]{1,6}$")
_INSPECTED_ROW_COUNT = 200


class Substitution(NamedTuple):
    """One changed residue, in upper case. Its position counts from 1."""

    original: str
    position: int
    replacement: str


class WildType(NamedTuple):
    """A sequence, which may be a row of an alignment.

    Attributes:
        text: Its residues and any `ALIGNMENT_GAP`.
        has_insertions: Whether lower case marks residues outside the alignment's columns.
    """

    text: str
    has_insertions: bool


@dataclass(frozen=True)
class MutantTable:
    """Mutants, and the columns of the table that lists them."""

    names: list[str]
    columns: Mapping[str, Iterable[str]]

    def add_scores(self, scores: Iterable[str]) -> dict[str, Iterable[str]]:
        """Return the columns and one more, whose name is `SCORE_COLUMN` unless that is in use."""
        names = (f"{SCORE_COLUMN}_{number}" if number > 1 else SCORE_COLUMN for number in count(1))
        return {**self.columns, next(name for name in names if name not in self.columns): scores}


def parse_mutant(name: str) -> list[Substitution] | None:
    """Return the substitutions that `name` lists, or None if it is not a mutant. `WT` has none."""
    if _WILD_TYPE_NAME.fullmatch(name):
        return []
    substitutions = []
    for part in _SEPARATOR.split(name):
        match = _SUBSTITUTION.fullmatch(part)
        if match is None:
            return None
        substitutions.append(Substitution(match[1].upper(), int(match[2]), match[3].upper()))
    return substitutions


def read_mutants(source: Source) -> MutantTable:
    """Read one mutant, strings, a file of lines, or a table with a column of mutants."""
    if isinstance(source, str) and _is_mutant(source):
        source = [source]
    path = as_path(source)
    if path is not None and _starts_with_mutant(path):
        source = filter(None, map(_strip_line, read_nonblank_lines(path)))
    elif path is not None or is_table(source):
        return _read_mutant_table(source)
    require(
        isinstance(source, Iterable),
        f"`mutants` must be a list of strings or a file, not {type(source).__name__}.",
    )
    names = [str(name).strip() for name in source]
    return MutantTable(names, {MUTANT_COLUMN: names})


def read_wild_type(source: str | Path) -> WildType:
    """Read a sequence, the only record of a FASTA file, or the first record of an alignment."""
    require(
        isinstance(source, str | os.PathLike),
        f"`wild_type` must be a string or a path, not {type(source).__name__}.",
    )
    path = as_path(source) if _is_file_name(source) else None
    lines = list(read_lines(path)) if path else str(source).splitlines(keepends=True)
    is_alignment = path is not None and find_format(path, None) is ALIGNMENT_FORMAT
    record_format = ALIGNMENT_FORMAT if is_alignment else FASTA_FORMAT
    records = [record.text for record in record_format.parse(lines)] or ["".join(lines)]
    require(
        is_alignment or len(records) == 1,
        f"{path or '`wild_type`'} has {len(records):,} records. Keep only the wild type.",
    )
    text = remove_whitespace(records[0]).replace(".", "").removesuffix(STOP)
    require(text.strip(ALIGNMENT_GAP), f"{path or '`wild_type`'} holds no sequence.")
    return WildType(text, is_alignment)


def _is_file_name(source: str | Path) -> bool:
    if not isinstance(source, str):
        return True
    if source.lstrip().startswith(">"):
        return False
    return bool(_FILE_NAME.search(source)) or os.path.isfile(source)  # noqa: PTH113 - never raises


def _is_mutant(name: str) -> bool:
    return parse_mutant(name.strip()) is not None


def _strip_line(line: str) -> str:
    """Remove the quotes and the empty cells that a spreadsheet saves around a single column."""
    return line.strip('\ufeff \t",;')


def _starts_with_mutant(path: Path) -> bool:
    # The table reader takes more encodings and formats, and has its own messages.
    with suppress(InputError):
        return _is_mutant(next(filter(None, map(_strip_line, read_nonblank_lines(path))), ""))
    return False


def _read_mutant_table(source: Source) -> MutantTable:
    table = table_files.read_table(source)
    description = as_path(source) or "The table"
    mutant_counts = {
        name: sum(bool(parse_mutant(cell.strip())) for cell in cells[:_INSPECTED_ROW_COUNT])
        for name, cells in table.cells.items()
    }
    candidates = [name for name, mutant_count in mutant_counts.items() if mutant_count]
    require(
        candidates,
        f"{description} has no column of mutants such as H1C or H1E:P2A, only: "
        f"{', '.join(table.cells)[:500]}.",
    )
    column = max(
        candidates, key=lambda name: (bool(_MUTANT_HEADER.match(name)), mutant_counts[name])
    )
    require(
        not _is_mutant(column),
        f"{description} starts with a row of data. Add a header that names the columns.",
    )
    return MutantTable([cell.strip() for cell in table.cells[column]], table.cells)
