"""Write a table with one score for each example."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np

from backdrift.data.sources import Source, list_existing_paths
from backdrift.data.tables.formulas import escape_formula
from backdrift.data.tables.table import format_header
from backdrift.data.tables.table_files import write_cells
from backdrift.runtime.errors import require
from backdrift.serialization.output import validate_output_path, write_atomically

SUFFIXES = (".csv", ".tsv")


@dataclass(frozen=True)
class ScoreFile:
    """A validated output path.

    Attributes:
        permission_source: An input. The file is no more readable than it.
    """

    path: Path
    overwrite: bool
    permission_source: Path | None

    @classmethod
    def from_path(cls, path: str | Path, overwrite: bool, inputs: Sequence[Source]) -> Self:
        """Refuse a path that cannot be written, before any work is spent on it.

        Args:
            path: A .csv or .tsv file.
            overwrite: Whether it may exist already.
            inputs: What is scored. No file among these or within them is ever replaced.
        """
        path = Path(path).expanduser()
        require(
            path.suffix.lower() in SUFFIXES and not path.is_dir(),
            f"Cannot write scores as {path}. Name a file that ends in {' or '.join(SUFFIXES)}.",
        )
        input_paths = list(chain.from_iterable(map(list_existing_paths, inputs)))
        if path.exists():
            related_paths = [path, *path.resolve().parents]
            for input_path in input_paths:
                require(
                    not any(map(input_path.samefile, related_paths)),
                    f"Writing {path} would change the input {input_path}. Choose another path.",
                )
        validate_output_path(path, overwrite)
        return cls(path, overwrite, next(iter(input_paths), None))

    def write(self, columns: Mapping[str, Iterable[str]]) -> None:
        """Write the columns atomically, such that a spreadsheet runs no cell as a formula."""
        cells = {format_header(name): map(escape_formula, cells) for name, cells in columns.items()}
        with write_atomically(
            self.path, overwrite=self.overwrite, permission_source=self.permission_source
        ) as temporary_path:
            write_cells([cells], temporary_path)


def format_scores(scores: np.ndarray) -> list[str]:
    """Return each score with the precision of the float32 network that gave it; NaN is empty."""
    return ["" if math.isnan(score) else f"{score:.7g}" for score in scores.tolist()]
