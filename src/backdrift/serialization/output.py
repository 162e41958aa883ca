"""The atomic writer through which every file and directory is written."""

import glob
import os
import shutil
import signal
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from backdrift.runtime.errors import require
from backdrift.runtime.signals import capture_stop_signals

_STAGING_SUFFIX = ".backdrift-partial"


def validate_output_path(path: Path, overwrite: bool) -> None:
    """Raise an InputError if `path` holds anything and `overwrite` is false."""
    require(
        overwrite or is_unused(path),
        f"{path} exists. Choose another path, or pass `overwrite=True`.",
    )


def is_unused(path: Path) -> bool:
    """Return whether `path` is absent, or a directory with only a killed writer's staging data."""
    if not path.is_dir():
        return not path.exists()
    return all(child.name.endswith(_STAGING_SUFFIX) for child in path.iterdir())


@contextmanager
def write_atomically(
    path: Path,
    *,
    overwrite: bool = True,
    is_directory: bool = False,
    permission_source: Path | None = None,
) -> Iterator[Path]:
    """Yield a private temporary path, and move it to `path` if the block succeeds.

    An existing directory keeps every file that the block did not write again. A replaced file keeps
    its permissions, and a symbolic link at `path` is followed.

    Args:
        path: The file or directory to write. The temporary path has the same name.
        overwrite: If false, refuse a `path` that is in use before or after the block.
        is_directory: Whether to yield an empty directory rather than the path of a new file.
        permission_source: An input file or directory. Group and others get no permission on a new
            output that they lack on it.
    """
    target = path.resolve()
    validate_output_path(path, overwrite)
    require(
        not target.exists() or target.is_dir() == is_directory,
        f"{path} exists and is not a {'directory' if is_directory else 'file'}.",
    )
    # An existing directory may be a mount point, and a rename cannot cross file systems.
    parent = target if target.is_dir() else target.parent
    parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{target.name[:40]}."
    with tempfile.TemporaryDirectory(_STAGING_SUFFIX, prefix, parent) as staging_directory:
        temporary_path = Path(staging_directory, path.name or target.name)
        if is_directory:
            temporary_path.mkdir()
        yield temporary_path
        if not is_directory:
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        validate_output_path(path, overwrite)
        moves = list(_list_moves(temporary_path, target))
        with capture_stop_signals() as received_signals:
            for source, destination in moves:
                _set_permissions(source, destination, permission_source)
                source.replace(destination)
    for signal_number in received_signals:
        signal.raise_signal(signal_number)


def remove_staging_data(directory: Path, name_prefix: str) -> None:
    """Delete what killed writers left of the outputs whose names start with `name_prefix`.

    The caller must hold a lock that excludes live writers of these outputs.
    """
    for path in directory.glob(f".{glob.escape(name_prefix)}*{_STAGING_SUFFIX}"):
        shutil.rmtree(path)


def _list_moves(source: Path, destination: Path) -> Iterator[tuple[Path, Path]]:
    """Yield the renames that merge `source` into `destination`."""
    require(
        not destination.exists() or source.is_dir() == destination.is_dir(),
        f"Cannot replace {destination}: a file and a directory would have the same name.",
    )
    if destination.is_dir():
        for child in source.iterdir():
            yield from _list_moves(child, destination / child.name)
    else:
        yield source, destination


def _set_permissions(source: Path, destination: Path, permission_source: Path | None) -> None:
    if destination.exists():
        shutil.copymode(destination, source)
    elif permission_source is not None:
        allowed = permission_source.stat().st_mode | stat.S_IRWXU
        # To list a directory takes the execute permission as well as the read permission.
        allowed |= (allowed & (stat.S_IRGRP | stat.S_IROTH)) >> 2
        source.chmod(stat.S_IMODE(source.stat().st_mode & allowed))
