"""Read arrays and their labels from any source, and write .npy files."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from torch.utils.data import TensorDataset

from backdrift.data.arrays import named_arrays, numpy_files, parquet_images, torch_datasets
from backdrift.data.arrays.examples import (
    LabeledArray,
    get_rank,
    parse_labels,
    stack_items,
    stack_to_memmap,
    to_numpy,
)
from backdrift.data.dataset import Dataset, iterate_chunks
from backdrift.data.sources import Source, as_path
from backdrift.runtime.errors import InputError, require
from backdrift.runtime.logging import logger

SUFFIXES = (".npy", ".npz")
MAX_TUPLE_PARTS = 3
"""A longer tuple is a sequence of examples."""

MAX_EXACT_FLOAT_INTEGER = 2**53


def read_array(
    source: Source, split: str, *, allow_gaps: bool = False, strict: bool = False
) -> Dataset:
    """Read an array whose first axis counts examples, and check its values.

    Args:
        split: The split to read, if the source has splits.
        allow_gaps: Accept NaN, infinity and masked entries. Masked entries become NaN, for
            which integers are promoted to a floating-point dtype that holds them exactly.
        strict: Reject named arrays that pair with the examples, such as masks, and are not read.
    """
    name = as_path(source) or "The array"
    if type(source) is TensorDataset:
        source = source.tensors[0] if len(source.tensors) == 1 else source.tensors
    if torch_datasets.is_torch_source(source):
        dataset = torch_datasets.read_dataset(source)
    else:
        values, labels = load_numpy(source, split, strict=strict)
        require(
            values.dtype.kind in "biuf",
            f"{name} holds {values.dtype.name} values, not real numbers.",
        )
        require(
            values.ndim and values.size, f"{name} holds no examples: its shape is {values.shape}."
        )
        names = None if labels is None else parse_labels(labels, len(values))
        dataset = Dataset(_replace_masked_entries(values, allow_gaps), names)
    if not allow_gaps and dataset.values.dtype.kind == "f":
        _validate_finite_values(dataset.values, name)
    return dataset


def _validate_finite_values(values: np.ndarray, name: object) -> None:
    first_index = 0
    for chunk in iterate_chunks(values):
        indices = np.argwhere(~np.isfinite(chunk))
        if len(indices):
            value = "NaN" if np.isnan(chunk[tuple(indices[0])]) else "infinity"
            raise InputError(
                f"{name} holds {value}, first in example {first_index + indices[0, 0]}."
            )
        first_index += len(chunk)


def _replace_masked_entries(values: np.ndarray, allow_gaps: bool) -> np.ndarray:
    if not isinstance(values, np.ma.MaskedArray):
        return values
    if not np.ma.is_masked(values):
        return np.ma.getdata(values)
    require(
        allow_gaps,
        f"The array has masked entries, first in example {np.argwhere(values.mask)[0, 0]}. Only "
        "`fill` accepts those. Remove such examples, or give the entries a value with .filled().",
    )
    dtype = values.dtype if values.dtype.kind == "f" else np.promote_types(values.dtype, "float32")
    require(
        values.dtype.kind == "f" or not (abs(values.filled(0)) > MAX_EXACT_FLOAT_INTEGER).any(),
        "A masked array of integers above 2**53 cannot be filled. Pass its .data with `mask`.",
    )
    return values.astype(dtype).filled(np.nan)


def load_numpy(source: Source, split: str = "train", *, strict: bool = False) -> LabeledArray:
    """Return the array that a file or an in-memory source holds, and any labels.

    The arguments are those of `read_array`.
    """
    if path := as_path(source):
        return _load_file(path, split, strict)
    if isinstance(source, Mapping):
        keys = named_arrays.select_keys(list(source), split, "The dict")
        values, _ = load_numpy(source[keys.data])
        shapes = {key: _get_leading_shape(source[key]) for key in keys.unused}
        _report_unused_keys(shapes, keys, values, "The dict", strict)
        return values, None if keys.labels is None else to_numpy(source[keys.labels])
    if is_path_list(source):
        return _load_files(sorted(source) if isinstance(source, set) else list(source))
    if _is_pair(source):
        return _load_pair(source)
    if _is_item_collection(source):
        return stack_items(source)
    return to_numpy(source), None


def _is_item_collection(source: Source) -> bool:
    """Return whether `source` must be converted item by item, rather than as one array."""
    match source:
        case object(dtype=dtype, ndim=1) if dtype == np.dtype(object):
            return True
        case object(__array__=_):
            return False
    return bool(np.iterable(source))


def is_path_list(source: Source) -> bool:
    """Return whether `source` lists files, rather than strings to model."""
    if not isinstance(source, list | tuple | set | pd.Series | np.ndarray) or get_rank(source) != 1:
        return False
    first = next(iter(source), None)
    if not isinstance(first, str):
        return isinstance(first, os.PathLike)
    suffix = Path(first).suffix.lower()
    return suffix in SUFFIXES or (bool(suffix) and os.path.isfile(first))  # noqa: PTH113


def has_validation_split(source: Source) -> bool:
    """Return whether `source` is an .npz file or a dict with an array such as x_val."""
    path = as_path(source)
    if path and path.suffix.lower() == ".npz" and numpy_files.is_archive(path):
        source = numpy_files.read_shapes(path)
    return isinstance(source, Mapping) and named_arrays.has_validation_split(list(source))


def _load_file(path: Path, split: str, strict: bool) -> LabeledArray:
    if parquet_images.find_image_columns(path):
        return parquet_images.read_images(path)
    if not numpy_files.is_archive(path):
        return numpy_files.load_array(path), None
    shapes = numpy_files.read_shapes(path)
    keys = named_arrays.select_keys(list(shapes), split, path, named_arrays.ARCHIVE_LABEL_NAMES)
    values = numpy_files.load_member(path, keys.data)
    _report_unused_keys({key: shapes[key] for key in keys.unused}, keys, values, path, strict)
    return values, None if keys.labels is None else numpy_files.load_member(path, keys.labels)


def _get_leading_shape(value: Source) -> tuple[int, ...]:
    """Return an array-like's length, then 1 for each further axis, without converting it."""
    return (len(value), *[1] * (rank - 1)) if (rank := get_rank(value)) else ()


def _report_unused_keys[Key](
    shapes: dict[Key, tuple[int, ...]],
    keys: named_arrays.Keys[Key],
    values: np.ndarray,
    description: object,
    strict: bool,
) -> None:
    if strict:
        paired = [
            key for key, shape in shapes.items() if shape[1:] and shape[:1] == values.shape[:1]
        ]
        named_arrays.reject_unused_keys(paired, keys.data, description)
    if shapes:
        advice = "" if keys.labels else ' Classes must be named "labels".'
        logger.info(f"{description}: reading {keys.data!r}, and not {list(shapes)}.{advice}")


def _load_files(names: list[Source]) -> LabeledArray:
    """Read one example from each .npy file."""
    paths = list(map(as_path, names))
    for name, path in zip(names, paths, strict=True):
        require(
            path and path.suffix.lower() == ".npy",
            f"A list of paths must name only images or only .npy files, not {name}. Pass text or "
            "a table as one file, an .npz file by itself, and images as a list, with `labels`. "
            "To model the names themselves, pass `kind='lines'`.",
        )
    return stack_to_memmap((numpy_files.load_array(path), None) for path in paths if path)


def _is_pair(source: Source) -> bool:
    """Return whether `source` has the form (inputs, targets), rather than of two examples."""
    if not isinstance(source, tuple | list) or len(source) < 2 or not get_rank(source[0]):
        return False
    if isinstance(source, tuple) and len(source) <= MAX_TUPLE_PARTS:
        return not isinstance(source[0], tuple)
    return len(source) == 2 and get_rank(source[0]) > get_rank(source[1]) > 0


def _load_pair(source: Sequence[Source]) -> LabeledArray:
    values, _ = load_numpy(source[0])
    labels = to_numpy(source[-1])
    require(
        len(source) == 2 and labels.shape in ((len(values),), (len(values), 1)),
        f"A tuple must be (examples, labels), with one class for each of the {len(values)} "
        "examples. To model the inputs alone, pass only them. To model inputs and targets "
        "together, stack them as channels. Pass separate examples as a list.",
    )
    return values, labels


def write_array(parts: Iterable[np.ndarray], count: int, path: Path) -> None:
    """Write an .npy file of `count` examples, part by part."""
    with path.open("wb") as file:
        for part in parts:
            if not file.tell():
                header = np.lib.format.header_data_from_array_1_0(np.ascontiguousarray(part))
                np.lib.format.write_array_header_1_0(
                    file, header | {"shape": (count, *part.shape[1:])}
                )
            file.write(part.tobytes())
