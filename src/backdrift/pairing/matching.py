"""Find the row of a field that belongs to each example."""

from collections.abc import Callable, Sequence
from pathlib import PurePosixPath

import numpy as np

from backdrift.data.images.image_sources import summarize_names
from backdrift.pairing.sources import GivenField
from backdrift.runtime.errors import require
from backdrift.runtime.logging import logger

_ABSENT_ROW = -1


def remove_suffix(name: str) -> str:
    """Return a relative path without its file's suffix."""
    return name.removesuffix(PurePosixPath(name).suffix)


_KEY_FUNCTIONS: tuple[Callable[[str], str], ...] = (
    str,
    lambda name: remove_suffix(name).casefold(),
    lambda name: PurePosixPath(name).stem.casefold(),
)
"""Names match in full, else without their suffix and letter case, else without their directory."""


def match_rows(given: GivenField, count: int, names: np.ndarray | None) -> np.ndarray:
    """Return the values for `count` examples, as `find_rows` pairs them."""
    rows = find_rows(given, count, names)
    if rows is None:
        return given.values
    values: np.ndarray = given.values.take(rows, axis=0)
    if given.is_metadata:
        is_string = isinstance(given.values[0], str)
        values[rows == _ABSENT_ROW] = (
            "" if is_string else None if values.dtype == object else np.nan
        )
    return values


def find_rows(given: GivenField, count: int, names: np.ndarray | None) -> np.ndarray | None:
    """Return each example's row, by file name if both sides have names; None to pair by order.

    Raises:
        InputError: If an example has no row, or several.
    """
    if given.keys is not None and names is not None:
        if list(given.keys) == names.tolist():
            return None
        matches = _find_matches(names.tolist(), given.keys)
        if any(matches.values()) or not given.is_list:
            _validate_matches(matches, given, given.keys)
            return np.array([(matches[name] or [_ABSENT_ROW])[0] for name in names.tolist()])
    require(
        len(given.values) == count,
        f"There are {count:,} examples, but {given.origin} has {len(given.values):,} conditions. "
        "It needs one for each example, in the same order.",
    )
    if names is not None and count > 1:
        logger.info(
            f"Pairing {given.origin} with {summarize_names(names.tolist())} by their order."
        )
    return None


def _find_matches(names: Sequence[str], keys: Sequence[str]) -> dict[str, list[int]]:
    """Return the indices of each name's keys, by the comparison under which most names have any."""
    distinct_names = list(dict.fromkeys(names))
    candidates = []
    for make_key in _KEY_FUNCTIONS:
        if len(set(map(make_key, distinct_names))) < len(distinct_names):
            break
        indices: dict[str, list[int]] = {}
        for index, key in enumerate(keys):
            indices.setdefault(make_key(key), []).append(index)
        matches = {
            name: [i for i in indices.get(make_key(name), ()) if _has_same_parent(name, keys[i])]
            for name in distinct_names
        }
        if all(matches.values()):
            return matches
        candidates.append(matches)
    return max(candidates, key=lambda matches: sum(map(bool, matches.values())))


def _has_same_parent(first: str, second: str) -> bool:
    """Return whether two relative paths agree in all the innermost directories that both have."""
    parents = (reversed(path.casefold().split("/")[:-1]) for path in (first, second))
    return all(one == other for one, other in zip(*parents, strict=False))


def _validate_matches(
    matches: dict[str, list[int]], given: GivenField, keys: Sequence[str]
) -> None:
    problems = []
    if unpaired := [name for name, indices in matches.items() if not indices]:
        problems.append(f"{given.origin} has no condition for {summarize_names(unpaired)}")
    if repeated := [name for name, indices in matches.items() if len(indices) > 1]:
        problems.append(f"{given.origin} has several conditions for {summarize_names(repeated)}")
    for problem in problems:
        require(given.is_metadata, f"{problem}.")
        logger.info(f"{problem}. Each image gets its first, if it has any.")
    used = {index for indices in matches.values() for index in indices}
    if unused := [key for index, key in enumerate(keys) if index not in used]:
        logger.info(f"No example pairs with {summarize_names(unused)} in {given.origin}.")
