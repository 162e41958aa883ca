"""Read and write safetensors files with JSON notes and a checksum."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from backdrift.runtime.errors import InputError
from backdrift.serialization.output import write_atomically


class DamagedFileError(InputError):
    """A safetensors file is truncated or fails its checksum."""


def save_tensors(path: Path, tensors: Mapping[str, Tensor], notes: Mapping[str, object]) -> None:
    """Write tensors and JSON notes atomically, with a checksum of both."""
    # Copies, because safetensors refuses tensors that share memory.
    copies = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    metadata = {"notes": json.dumps(notes)}
    metadata["crc32"] = _compute_checksum(copies, metadata["notes"])
    try:
        with write_atomically(path) as temporary_path:
            save_file(copies, temporary_path, metadata)
    except SafetensorError as error:
        raise OSError(f"Cannot write {path}: {error}") from error


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, object]]:
    """Return a file's tensors and notes, or raise a DamagedFileError."""
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata() or {}
        notes = json.loads(metadata["notes"])
    except (SafetensorError, KeyError, ValueError) as error:
        raise DamagedFileError(f"{path} is damaged: {error}") from error
    # The checksum is optional in format 1.
    if "crc32" in metadata and metadata["crc32"] != _compute_checksum(tensors, metadata["notes"]):
        raise DamagedFileError(f"{path} is damaged: its contents do not match their checksum.")
    return tensors, notes


def _compute_checksum(tensors: Mapping[str, Tensor], notes: str) -> str:
    checksum = zlib.crc32(notes.encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(name.encode(), checksum)
        checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"
