"""List the images of a file, a directory or a list, and read them in parallel."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import batched, chain
from pathlib import Path

from PIL import Image

from backdrift.data.images.image_decoding import DECODING_ERRORS, ImageItem, read_header
from backdrift.data.images.rasters import Header
from backdrift.data.sources import Source, as_path
from backdrift.runtime.errors import InputError, require
from backdrift.runtime.logging import create_progress_bar, logger, suppress_logging
from backdrift.serialization.run_directory import is_run_directory

SUFFIXES = frozenset(
    {".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".webp", ".avif", ".bmp", ".gif"}
    | {".tif", ".tiff", ".heic", ".heif", ".hif", ".pbm", ".pgm", ".ppm", ".pnm"}
)
SPLITS = frozendict(
    {"train": "train", "training": "train", "test": "test", "testing": "test"}
    | dict.fromkeys(("valid", "val", "validation"), "valid")
)
MAX_LISTED_NAMES = 3
MIN_THREADED_FILE_BYTES = 10_000
_FILES_PER_BATCH = 64
_SYSTEM_PREFIXES = (".", "__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")


@dataclass(frozen=True, slots=True)
class ImageEntry:
    """An image whose header is readable.

    Attributes:
        name: The path relative to the source, with forward slashes; for a PIL image, its index.
    """

    item: ImageItem
    name: str
    header: Header


def holds_image_files(source: Source) -> bool:
    """Return whether `source` is an image file or directory, a PIL image, or a list of images."""
    if _is_collection(source):
        return len(source) > 0 and all(map(_is_image, source))
    path = as_path(source)
    return _is_image(source) or (path is not None and path.is_dir())


def _is_collection(source: Source) -> bool:
    match source:
        case list() | tuple() | Set() | object(ndim=1):
            return True
    return False


def _is_image(item: object) -> bool:
    if isinstance(item, str | os.PathLike):
        return Path(item).suffix.lower() in SUFFIXES
    return isinstance(item, Image.Image)


def find_split_directories(directory: Path) -> dict[str, Path]:
    """Return the subdirectories that are splits, under the names train, valid and test."""
    children = sorted(directory.iterdir()) if directory.is_dir() else []
    splits = {
        SPLITS[child.name.lower()]: child
        for child in children
        if child.name.lower() in SPLITS and child.is_dir()
    }
    # Beside "bus" and "car", "train" is a class.
    if splits.keys() == {"train"} and any(
        _is_class_directory(child) for child in children if child != splits["train"]
    ):
        return {}
    return splits


def find_split_root(directory: Path, split: str) -> Path:
    """Return a split's subdirectory: for a missing "test", "valid"; or else the whole directory."""
    splits = find_split_directories(directory)
    return splits.get(split) or splits.get("valid" if split == "test" else "") or directory


def _is_class_directory(path: Path) -> bool:
    if path.name.startswith((".", "_")) or not path.is_dir() or is_run_directory(path):
        return False
    with suppress_logging():
        return bool(_list_files(path, set()))


def list_images(source: Source, split: str, channels_last: bool | None = None) -> list[ImageEntry]:
    """Return the readable images of a source, and log what is skipped.

    Args:
        source: An image file, a directory, a PIL image, or a list or tuple of files and PIL images.
        split: The split to list, if a directory has it.
        channels_last: As in `read_raster`.
    """
    path = as_path(source)
    items: Sequence[ImageItem]
    if path is not None and path.is_dir():
        root, items = _list_split(path, split)
        prefix = os.path.join(root, "") if root != Path() else ""  # noqa: PTH118 - keeps the slash
    else:
        collection = source if _is_collection(source) else [source]
        if isinstance(collection, Set):
            collection = sorted(collection, key=str)
        items = [str(file.absolute()) if (file := as_path(item)) else item for item in collection]
        parents = [Path(item).parent for item in items if isinstance(item, str)]
        prefix = os.path.join(os.path.commonpath(parents), "") if parents else ""  # noqa: PTH118
    distinct: dict[Header, Header] = {}
    entries = []
    for index, header in map_readable(items, lambda i: read_header(items[i], channels_last)):
        item = items[index]
        name = item.removeprefix(prefix) if isinstance(item, str) else f"{index:05}"
        shared_header = distinct.setdefault(header, header)
        entries.append(ImageEntry(item, name.replace(os.sep, "/"), shared_header))
    if names := [entry.name for entry in entries if entry.header.skipped_page_count]:
        logger.info(
            f"Skipping pages that differ in shape from the first in {summarize_names(names)}."
        )
    return entries


def map_readable[Result](
    items: Sequence[ImageItem], read: Callable[[int], Result]
) -> Iterator[tuple[int, Result]]:
    """Yield each index of `items` with `read(index)`, and log the files that are corrupt.

    An InputError from `read` stops the iteration, and gains the file's name.
    """

    def describe_item(index: int) -> str:
        return item if isinstance(item := items[index], str) else f"image {index}"

    def try_read_item(index: int) -> Result | Exception:
        try:
            return read(index)
        except InputError as error:
            raise InputError(f"Cannot use {describe_item(index)}. {error}") from error
        except DECODING_ERRORS as error:
            return error.with_traceback(None)

    # Decoders release the GIL, but threads are faster only on large files.
    first = Path(items[0]) if isinstance(items[0], str) else None
    is_threaded = first and first.exists() and first.stat().st_size > MIN_THREADED_FILE_BYTES
    is_threaded = is_threaded and all(isinstance(item, str) for item in items)
    failures = []
    with ThreadPoolExecutor(os.cpu_count()) as pool, create_progress_bar() as bar:
        # Batches bound the number of results in memory.
        batches = batched(range(len(items)), _FILES_PER_BATCH, strict=False)
        results = chain.from_iterable(
            pool.map(try_read_item, batch) if is_threaded else map(try_read_item, batch)
            for batch in batches
        )
        for index, result in enumerate(bar.track(results, len(items), description="Reading")):
            if isinstance(result, Exception):
                failures.append(f"{describe_item(index)} ({result})")
            else:
                yield index, result
    require(len(failures) < len(items), f"No image could be read: {summarize_names(failures)}.")
    if failures:
        logger.info(f"Skipping the unreadable {summarize_names(failures)}.")


def summarize_names(names: Sequence[str]) -> str:
    """Join the first few names, and count the others."""
    listed = ", ".join(names[:MAX_LISTED_NAMES])
    other_count = len(names) - MAX_LISTED_NAMES
    return f"{listed} and {other_count:,} more" if other_count > 0 else listed


def _list_split(directory: Path, split: str) -> tuple[Path, list[str]]:
    splits = find_split_directories(directory)
    root = find_split_root(directory, split)
    if root != directory:
        logger.info(f"Reading {root}.")
    elif splits and split == "train":
        logger.info(f"Excluding {' and '.join(map(str, splits.values()))}.")
    files = _list_files(root, set(splits.values()) if split == "train" else set())
    require(files, f"{root} holds no images ({', '.join(sorted(SUFFIXES))}).")
    return root, files


def _list_files(root: Path, excluded: set[Path]) -> list[str]:
    files = []
    runs: list[str] = []
    other_suffixes: Counter[str] = Counter()
    for directory_name, children, names in os.walk(root, followlinks=True):
        directory = Path(directory_name)
        run_names = [name for name in children if is_run_directory(directory / name)]
        runs += (str(directory / name) for name in run_names)
        children[:] = (
            name
            for name in sorted(children, key=_get_numeric_sort_key)
            if not name.startswith(_SYSTEM_PREFIXES)
            and name not in run_names
            and directory / name not in excluded
            and not directory.resolve().is_relative_to((directory / name).resolve())
        )
        for name in sorted(names, key=_get_numeric_sort_key):
            if name.startswith(_SYSTEM_PREFIXES):
                continue
            file = directory / name
            if file.suffix.lower() in SUFFIXES:
                files.append(str(file))
            elif not name.lower().startswith("metadata."):
                other_suffixes[file.suffix.lower() or "without a suffix"] += 1
    if runs:
        logger.info(f"Skipping the Backdrift runs in {root}: {summarize_names(runs)}.")
    if other_suffixes:
        counts = [f"{count:,} {suffix}" for suffix, count in other_suffixes.most_common()]
        logger.info(f"Skipping files of other types in {root}: {summarize_names(counts)}.")
    return files


def _get_numeric_sort_key(name: str) -> tuple[list[str | int], str]:
    """Return a key that sorts 2.png before 10.png."""
    pieces = re.split(r"(\d+)", name)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name
