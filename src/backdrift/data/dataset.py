"""Examples in compact form, with their named fields."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from torch.utils.data import IterableDataset

from backdrift.runtime.errors import require

MAX_CHUNK_VALUES = 2**20


@dataclass(frozen=True, eq=False)
class TorchSource:
    """A torch dataset, and what its first pass showed.

    Attributes:
        labels: The class names of the first pass, if items have labels.
        is_reproducible: Whether a second pass with the same seeds gave the same items.
        is_complete: Whether the first pass reached the end.
    """

    dataset: Any
    labels: np.ndarray | None
    is_reproducible: bool
    is_complete: bool

    @property
    def is_iterable(self) -> bool:
        return isinstance(self.dataset, IterableDataset)


class Values(Protocol):
    """Examples along a first axis: an array, or an object that makes arrays of some on demand."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: np.ndarray | slice | int, /) -> np.ndarray: ...


@dataclass(frozen=True)
class Rows:
    """Some rows of an array that may be too large to copy.

    Attributes:
        source: The torch dataset of which `base` is one pass, and which training reads again.
    """

    base: Values
    index: np.ndarray
    source: TorchSource | None = None

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: np.ndarray | slice | int) -> np.ndarray:
        return self.base[self.index[rows]]


@dataclass(frozen=True)
class Dataset:
    """Examples along the first axis of every field.

    Attributes:
        values: The modeled data, as a codec takes it: an array, or `Rows` of one.
        labels: Each example's class name.
        names: Each example's file name or FASTA header.
        source: The torch dataset of which `values` is one pass.
        conditions: Further fields that the model is given, by name.
        context_length: How many leading values of each window repeat the previous window's end.
    """

    values: Any
    labels: np.ndarray | None = None
    names: np.ndarray | None = None
    source: TorchSource | None = None
    conditions: Mapping[str, Values] = field(default_factory=dict)
    context_length: int = 0

    def __post_init__(self) -> None:
        if self.source and self.labels is not self.source.labels:
            require(
                self.source.labels is None and not self.source.is_iterable,
                "`labels` applies only to a map-style dataset whose items have none. "
                "Return (x, label) from the dataset instead.",
            )

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: np.ndarray | slice) -> Dataset:
        rows = np.arange(len(self))[index]
        return Dataset(
            Rows(self.values, rows, self.source),
            labels=None if self.labels is None else self.labels[index],
            names=None if self.names is None else self.names[index],
            conditions={name: Rows(values, rows) for name, values in self.conditions.items()},
        )

    def compute_fingerprint(self) -> dict[str, str]:
        """Return a hash of the values, one of the labels, and one of each condition."""
        if self.source and not self.source.is_reproducible:
            # Values and labels differ at each reading, so only their form identifies the data.
            form = repr((self.values.shape, self.values.dtype.name)).encode()
            return {"values": hashlib.sha256(form).hexdigest()}
        labels = "\n".join(() if self.labels is None else self.labels).encode(errors="replace")
        return {
            "values": hash_values(self.values),
            "labels": hashlib.sha256(labels).hexdigest(),
            **{f"condition/{name}": hash_values(rows) for name, rows in self.conditions.items()},
        }


def iterate_chunks(values: Values) -> Iterator[np.ndarray]:
    """Yield runs of consecutive examples that are small enough to copy."""
    row_count = max(1, MAX_CHUNK_VALUES // max(1, values[:1].size))
    for start in range(0, len(values), row_count):
        yield np.ascontiguousarray(values[start : start + row_count])


def sample_examples(values: Values, count: int) -> np.ndarray:
    """Return at most `count` examples, evenly spaced."""
    return values[np.linspace(0, len(values) - 1, min(count, len(values))).astype(int)]


def hash_values(values: Values) -> str:
    """Return the SHA-256 of numbers, or of an object array of images in which None is absent."""
    digest = hashlib.sha256()
    for chunk in iterate_chunks(values):
        for item in chunk if chunk.dtype == object else [chunk]:
            digest.update(b"" if item is None else item[:].tobytes())
    return digest.hexdigest()
