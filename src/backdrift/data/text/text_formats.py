"""Parsers of files that hold one sequence a record: lines, SMILES, FASTA, A2M and A3M.

Records keep their offsets, so that `fill` can replace a gap and preserve every other byte.
"""

import re
import string
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from backdrift.data.plain_files import get_suffix

type TextForm = Literal["text", "lines", "fasta"]
"""Running text, or whole sequences that came as lines or as FASTA records."""

PROSE_SUFFIXES = (".txt", ".text", ".md")
SMILES_SUFFIX = ".smi"
FASTA_SUFFIXES = (".fasta", ".fa", ".faa", ".fna", ".fas", ".afa", ".mfa", ".ffn")
ALIGNMENT_SUFFIXES = (".a3m", ".a2m")
TEXT_SUFFIXES = (*PROSE_SUFFIXES, SMILES_SUFFIX, *FASTA_SUFFIXES, *ALIGNMENT_SUFFIXES)
BYTE_ORDER_MARK = "\ufeff"

_INSERTIONS = str.maketrans("", "", string.ascii_lowercase + ".")
# HH-suite stores secondary structure and solvent accessibility as records with these names.
_ANNOTATION_NAME = re.compile(r"(ss|sa|aa)_(dssp|pred|conf)\b")


class Record(NamedTuple):
    """One sequence of a file.

    Attributes:
        text: The sequence as the file has it, with any wrapping. Comments within it are spaces.
        offset: The index of the first character of `text` in the file's text.
        name: The FASTA header or the name of the molecule, if any.
    """

    text: str
    offset: int
    name: str = ""


@dataclass(frozen=True)
class LineFormat:
    """A format with one sequence a line.

    Attributes:
        extract_sequence: Returns the part of a line that is its sequence, or "" if it has none.
        reserved: The characters that a sequence cannot hold in this format.
        has_names: Whether the rest of the line, up to a tab, is the sequence's name.
    """

    extract_sequence: Callable[[str], str]
    reserved: frozenset[str]
    has_names: bool = False

    def parse(self, lines: Iterable[str]) -> Iterator[Record]:
        """Yield the records of lines that keep their line ends."""
        offset = 0
        for line in lines:
            if sequence := self.extract_sequence(line):
                start, _, rest = line.partition(sequence)
                name = rest.strip().partition("\t")[0] if self.has_names else ""
                yield Record(sequence, offset + len(start), name)
            offset += len(line)

    def normalize(self, text: str) -> str:
        """Return `text`, all of which a model sees."""
        return text


@dataclass(frozen=True)
class FastaFormat:
    """FASTA, or with `is_alignment` A2M and A3M."""

    is_alignment: bool
    reserved = frozenset("\r\n>;")

    def parse(self, lines: Iterable[str]) -> Iterator[Record]:
        """Yield the records of lines that keep their line ends."""
        for record in _parse_fasta(lines):
            if not (self.is_alignment and _ANNOTATION_NAME.match(record.name)):
                yield record

    def normalize(self, text: str) -> str:
        """Turn any slice of a record's text into the symbols that a model sees."""
        residues = remove_whitespace(text)
        # Lower case marks insertions in an alignment. Elsewhere it marks repeats, which count.
        return residues.translate(_INSERTIONS) if self.is_alignment else residues.upper()


type RecordFormat = LineFormat | FastaFormat


def remove_whitespace(text: str) -> str:
    """Return `text` without any spaces or line ends."""
    return "".join(text.split())


def _strip_line(line: str) -> str:
    # Concatenated files have one byte-order mark each.
    return line.lstrip(BYTE_ORDER_MARK).rstrip()


def _extract_smiles(line: str) -> str:
    """Return the first field, except of a comment or of a header such as `SMILES Name`."""
    fields = line.lstrip(BYTE_ORDER_MARK).split(maxsplit=1)
    if not fields or fields[0].startswith("#") or fields[0].lower().endswith("smiles"):
        return ""
    return fields[0]


def _parse_fasta(lines: Iterable[str]) -> Iterator[Record]:
    name: str | None = None
    body: list[str] = []
    body_offset = 0
    offset = 0
    for line in lines:
        offset += len(line)
        # Concatenated files leave a byte-order mark, or a header, in the middle of a line.
        sequence, marker, header = line.replace(BYTE_ORDER_MARK, " ").partition(">")
        is_preamble = name is None and sequence.strip()
        if is_preamble or sequence.lstrip().startswith(";"):
            body.append(" " * len(line))
            continue
        body.append(sequence)
        if marker:
            if name is not None:
                yield Record("".join(body), body_offset, name)
            name = header.rstrip()
            body = []
            body_offset = offset
    if name is not None:
        yield Record("".join(body), body_offset, name)


LINES_FORMAT = LineFormat(_strip_line, frozenset("\r\n"))
SMILES_FORMAT = LineFormat(_extract_smiles, frozenset(string.whitespace), has_names=True)
FASTA_FORMAT = FastaFormat(is_alignment=False)
ALIGNMENT_FORMAT = FastaFormat(is_alignment=True)


def find_format(path: Path, kind: str | None) -> RecordFormat | None:
    """Return the format of a file that is not a table, or None for running text.

    Args:
        kind: "text" or "lines", or None to decide by the suffix alone.
    """
    suffix = get_suffix(path)
    if suffix in FASTA_SUFFIXES:
        return FASTA_FORMAT
    if suffix in ALIGNMENT_SUFFIXES:
        return ALIGNMENT_FORMAT
    if suffix == SMILES_SUFFIX and kind != "text":
        return SMILES_FORMAT
    return LINES_FORMAT if kind == "lines" else None
