"""Keep prepared data on disk and map it into memory, so that it may be larger than memory."""

import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Iterable
from io import BufferedRandom
from pathlib import Path

import numpy as np
from filelock import FileLock
from platformdirs import user_cache_path

from backdrift.runtime.logging import logger
from backdrift.serialization.output import remove_staging_data, write_atomically

MAX_IN_MEMORY_BYTES = 2**24
"""Data up to this size stays in memory."""

MAX_CACHED_FILES = 4

READER_VERSION = 2
"""Part of every cache key. Increment it when a reader's result for an unchanged file changes."""

_CACHE_FILE_PATTERN = re.compile(r"[0-9a-f]{32}(-\d+)?\.bin")


def get_cache_directory() -> Path:
    """Return $BACKDRIFT_CACHE, or else the user's cache directory."""
    return Path(os.environ.get("BACKDRIFT_CACHE") or user_cache_path("backdrift"))


def _create_data_directory() -> Path:
    """Return the directory for copies of a user's data, which only that user can open."""
    directory = get_cache_directory() / "data"
    directory.mkdir(0o700, parents=True, exist_ok=True)
    return directory


def allocate_memmap(byte_count: int) -> np.ndarray:
    """Return a writable uint8 array that an anonymous temporary file backs."""
    with _open_temporary_file() as file:
        return np.memmap(file, np.uint8, "w+", shape=byte_count).view(np.ndarray)


def _open_temporary_file() -> BufferedRandom:
    # The system's temporary directory is often in memory itself.
    return tempfile.TemporaryFile(dir=_create_data_directory())


def concatenate_to_memmap(chunks: Iterable[np.ndarray]) -> np.ndarray:
    """Join one or more arrays along their first axis; in a temporary file, if they are large."""
    chunks = iter(chunks)
    buffered = []
    byte_count = 0
    for chunk in chunks:
        buffered.append(chunk)
        byte_count += chunk.nbytes
        if byte_count > MAX_IN_MEMORY_BYTES:
            break
    else:
        return np.concatenate(buffered)
    with _open_temporary_file() as file:
        while buffered:
            file.write(buffered.pop(0).tobytes())
        file.writelines(remaining.tobytes() for remaining in chunks)
        file.flush()
        return np.memmap(file, chunk.dtype, "r").reshape(-1, *chunk.shape[1:]).view(np.ndarray)


def compute_cache_key(files: Iterable[str | Path], details: object) -> str:
    """Return a key that changes with any of `files`, and with the `repr` of `details`."""
    digest = hashlib.sha256(repr((READER_VERSION, details)).encode())
    for file in files:
        status = Path(file).stat()
        # st_ctime is the creation time on Windows, and a copy can preserve st_mtime.
        times = status.st_mtime_ns, status.st_ctime_ns
        digest.update(ascii((str(file), status.st_ino, status.st_size, times)).encode())
    return digest.hexdigest()[:32]


def get_or_create_file(key: str, write: Callable[[Path], None]) -> Path:
    """Return a cached file. Writing one evicts the least recently used beyond MAX_CACHED_FILES.

    A file's name includes its size, so a truncated file is written again.

    Args:
        key: From `compute_cache_key`.
        write: Writes the contents to a temporary path, on a cache miss.
    """
    directory = _create_data_directory()
    with FileLock(directory / "lock"):
        for path in directory.glob(f"{key}-*.bin"):
            if path.name == f"{key}-{path.stat().st_size}.bin":
                path.touch()
                return path
            path.unlink()
        logger.info(f"Preparing the data once, in {directory}.")
        remove_staging_data(directory, "")
        paths = (path for path in directory.iterdir() if _CACHE_FILE_PATTERN.fullmatch(path.name))
        for path in sorted(paths, key=lambda path: path.stat().st_mtime)[: 1 - MAX_CACHED_FILES]:
            path.unlink()
        path = directory / f"{key}.bin"
        with write_atomically(path) as temporary_path:
            write(temporary_path)
        return path.replace(directory / f"{key}-{path.stat().st_size}.bin")
