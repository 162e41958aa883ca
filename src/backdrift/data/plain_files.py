"""Read files of text."""

import gzip
import zlib
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from pathlib import Path

from backdrift.runtime.errors import InputError


def get_suffix(path: Path) -> str:
    """Return a file's suffix in lower case, looking past .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_lines(path: Path, max_length: int = -1) -> Iterator[str]:
    """Yield the lines of UTF-8 text, gzipped or not, with every line end as a line feed.

    Args:
        max_length: A longer line is yielded in several pieces. -1 sets no limit.
    """
    return _decode_lines(path, max_length, encoding="utf-8-sig", newline=None)


def read_verbatim(path: Path) -> str:
    """Return a whole UTF-8 file, gzipped or not, with its line ends and byte-order mark."""
    return "".join(_decode_lines(path, -1, encoding="utf-8", newline=""))


def _decode_lines(
    path: Path, max_length: int, *, encoding: str, newline: str | None
) -> Iterator[str]:
    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    with (
        translate_read_errors(path),
        open_file(path, "rt", encoding=encoding, newline=newline) as file,
    ):
        while line := file.readline(max_length):
            if "\0" in line:
                raise InputError(
                    f"{path} holds a NUL byte, so it is binary or UTF-16. Save it as UTF-8 text."
                )
            yield line


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Turn a failure to open, decompress or decode `path` into an InputError with the cause."""
    try:
        yield
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except EOFError as error:
        raise InputError(f"Cannot read {path}: the gzip file is truncated.") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"Cannot read {path}: the gzip data is corrupt ({error}).") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def read_nonblank_lines(path: Path) -> Iterator[str]:
    """Yield the lines that are not blank, without the spaces that editors leave at their ends."""
    return filter(None, map(str.rstrip, read_lines(path)))


def chunk_by_size[Item: Sized](items: Iterable[Item], size: int = 2**18) -> Iterator[list[Item]]:
    """Group items into lists whose lengths add up to about `size`."""
    chunk = []
    chunk_size = 0
    for item in items:
        chunk.append(item)
        chunk_size += len(item)
        if chunk_size >= size:
            yield chunk
            chunk = []
            chunk_size = 0
    if chunk:
        yield chunk
