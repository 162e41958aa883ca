"""Open .npy and .npz files, without pickle and without loading large arrays into memory."""

import shutil
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from backdrift.data import cache
from backdrift.runtime.errors import InputError, require


def is_archive(path: Path) -> bool:
    """Return whether a file is an .npz archive, or reject it if it is not an .npy file either."""
    with _translate_errors(path), path.open("rb") as file:
        start = file.read(len(npy_format.MAGIC_PREFIX))
    require(
        start == npy_format.MAGIC_PREFIX or start.startswith(b"PK"),
        f"{path} is not an .npy or .npz file. Save the array with numpy.save; "
        "a CSV or Parquet file is read as a table, without `kind='array'`.",
    )
    return start != npy_format.MAGIC_PREFIX


def load_array(path: Path) -> np.ndarray:
    """Map an .npy file into memory."""
    with _translate_errors(path), path.open("rb") as file:
        _reject_object_dtype(file, path)
        return npy_format.open_memmap(path, "r")


def read_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """Return the name and shape of each array in an .npz file."""
    shapes = {}
    with _translate_errors(path), zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if name.endswith(".npy"):
                with archive.open(name) as file:
                    shapes[name.removesuffix(".npy")] = _read_header(file)[0]
    require(shapes, f"{path} is a zip file without .npy arrays. Save the array with numpy.save.")
    return shapes


def load_member(path: Path, name: str) -> np.ndarray:
    """Return an array of an .npz file. A large one is unpacked once, so that it can be mapped."""
    with _translate_errors(path), zipfile.ZipFile(path) as archive:
        entry = archive.getinfo(f"{name}.npy")
        with archive.open(entry) as file:
            _reject_object_dtype(file, f"{name!r} in {path}")
            file.seek(0)
            if entry.file_size <= cache.MAX_IN_MEMORY_BYTES:
                return npy_format.read_array(file)

            def unpack_member(temporary_path: Path) -> None:
                with temporary_path.open("wb") as target:
                    shutil.copyfileobj(file, target)

            # The checksum shows a rewrite that leaves the file's size and timestamps as they were.
            key = cache.compute_cache_key([path], (name, entry.CRC))
            return npy_format.open_memmap(cache.get_or_create_file(key, unpack_member), "r")


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    if npy_format.read_magic(file) == (1, 0):
        return npy_format.read_array_header_1_0(file)
    return npy_format.read_array_header_2_0(file)


def _reject_object_dtype(file: IO[bytes], description: object) -> None:
    require(
        not _read_header(file)[2].hasobject,
        f"{description} has dtype object, which is not read. Save numbers of one shape "
        "with .astype(float), and class names with .astype(str).",
    )


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (
        OSError,
        ValueError,
        EOFError,
        zipfile.BadZipFile,
        zlib.error,
        tokenize.TokenError,
    ) as error:
        raise InputError(f"Cannot read {path} as an array of numbers: {error}") from error
