"""What users pass as data: a path, or the data itself."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from backdrift.runtime.errors import require

type Source = Any
"""A path, or the data itself: an array, a tensor, strings, a torch dataset or a DataFrame."""


def as_path(source: Source) -> Path | None:
    """Return the existing path that `source` names, or None if it is the data itself."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source).expanduser()
    require(os.path.exists(path), f"{source} does not exist.")  # noqa: PTH110 - never raises
    return path


def hash_path(path: Path) -> str:
    """Return an identifier of a resolved path that a run can store without the path's text."""
    return hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]


def list_existing_paths(source: Source) -> list[Path]:
    """Return the path that `source` names, or those that the values of a mapping do."""
    items = source.values() if isinstance(source, Mapping) else [source]
    paths = (Path(item).expanduser() for item in items if isinstance(item, str | os.PathLike))
    return list(filter(os.path.exists, paths))


def validate_distinct_paths(
    output: str | Path, condition: Source, files: Iterable[str] = ()
) -> None:
    """Refuse an output that would replace, contain or lie within the source of its conditions.

    Args:
        files: The image files that `condition` names, as in a list or a table's column.
    """
    resolved = Path(output).expanduser().resolve()
    for path in map(Path.resolve, [*list_existing_paths(condition), *map(Path, files)]):
        require(
            not resolved.is_relative_to(path) and not path.is_relative_to(resolved),
            f"{output} overlaps `condition`, which the samples would replace. Choose another path.",
        )
