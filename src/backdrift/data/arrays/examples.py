"""Convert in-memory examples and labels, in the forms that users hold them, to NumPy arrays."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
import torch
from PIL import Image

from backdrift.data import cache
from backdrift.data.arrays import named_arrays
from backdrift.data.sources import Source
from backdrift.runtime.errors import InputError, require

type Example = tuple[np.ndarray, object]
"""An example's values, and its label or None."""

type LabeledArray = tuple[np.ndarray, np.ndarray | None]
"""Examples along the first axis, and their labels if there are any."""

_DIRECT_IMAGE_MODES = ("1", "L", "LA", "RGB", "RGBA", "I", "I;16", "F")


def to_numpy(value: Source) -> np.ndarray:
    """Return a tensor, a PIL image or any array-like as an array. A masked array keeps its mask."""
    if isinstance(value, torch.Tensor):
        tensor = value.detach().cpu()
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    if isinstance(value, Image.Image) and value.mode not in _DIRECT_IMAGE_MODES:
        value = value.convert("RGBA" if value.has_transparency_data else "RGB")
    if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
        value = list(map(to_numpy, value))
    try:
        return value if isinstance(value, np.ma.MaskedArray) else np.asarray(value)
    except ValueError as error:
        raise InputError(f"The data is not an array of one shape: {error}") from error


def get_rank(value: Source) -> int:
    """Return the number of axes of an array-like, without converting it. A string has none."""
    match value:
        case Image.Image():
            return 2
        case list() | tuple():
            return 1 + (get_rank(value[0]) if value else 0)
        case set():
            return 1
        case object(ndim=int(rank)):
            return rank
    return 0


def parse_item(item: Source) -> Example:
    """Return the example and label of an item `x`, `(x, label)` or `{"image": x, "label": y}`."""
    label = None
    if isinstance(item, Mapping):
        keys = named_arrays.select_keys(list(item), "train", "An item")
        unused_arrays = [key for key in keys.unused if get_rank(item[key])]
        named_arrays.reject_unused_keys(unused_arrays, keys.data, "An item")
        label = None if keys.labels is None else item[keys.labels]
        item = item[keys.data]
    elif isinstance(item, tuple | list) and item and _is_labeled(item):
        require(
            len(item) <= 2 and (len(item) == 1 or to_numpy(item[1]).size == 1),
            "An item must be x or (x, label), where the label is one class. To model x alone, "
            "return only x. To model x and its target together, stack them as channels.",
        )
        label = item[1] if len(item) == 2 else None
        item = item[0]
    values = to_numpy(item)
    require(
        values.dtype.kind in "biuf",
        f"An example must hold real numbers, not {type(item).__name__} ({values.dtype.name}). "
        "Pass strings with `kind='lines'`, and rows of a table as a DataFrame.",
    )
    return values, None if label is None else to_numpy(label).item()


def _is_labeled(item: Sequence[Source]) -> bool:
    """Return whether a sequence wraps an example, rather than being the example itself."""
    if isinstance(item, tuple) and not isinstance(item[0], tuple):
        return get_rank(item[0]) > 0
    return get_rank(item[0]) > get_rank(item[-1])


def stack_items(items: Iterable[Source]) -> LabeledArray:
    """Return the values, shape (count, ...), and any labels of items that `parse_item` takes."""
    items = list(items)
    if not items:
        return np.empty(0), None
    if not (get_rank(items[0]) or isinstance(items[0], Mapping)):
        return to_numpy(items), None
    examples = list(_validate_shapes(map(parse_item, items)))
    arrays = [values for values, _ in examples]
    has_masks = any(map(np.ma.isMaskedArray, arrays))
    stacked = np.ma.stack(arrays) if has_masks else np.stack(arrays)
    return stacked, _collect_labels([label for _, label in examples])


def stack_to_memmap(examples: Iterable[Example]) -> LabeledArray:
    """Stack examples of one shape and dtype, on disk if they are large, and return any labels."""
    labels = []

    def iterate_rows() -> Iterator[np.ndarray]:
        dtypes = set()
        for index, (values, label) in enumerate(_validate_shapes(examples)):
            dtypes.add(values.dtype)
            if len(dtypes) > 1 or np.ma.is_masked(values):
                raise InputError(
                    f"Example {index} ({values.dtype.name}) has masked entries, or another dtype "
                    "than the first example."
                )
            labels.append(label)
            yield np.array(values)[None]  # A copy, because a dataset may reuse its buffer.
        require(labels, "The data holds no examples.")

    return cache.concatenate_to_memmap(iterate_rows()), _collect_labels(labels)


def _validate_shapes(examples: Iterable[Example]) -> Iterator[Example]:
    shape = None
    for index, (values, label) in enumerate(examples):
        shape = values.shape if shape is None else shape
        if values.shape != shape:
            raise InputError(
                f"Example {index} has shape {values.shape}, but example 0 has shape {shape}. "
                "Crop or pad them to one shape. Images of any size can be passed as a directory "
                "or as a list of PIL images."
            )
        yield values, label


def _collect_labels(labels: list[object]) -> np.ndarray | None:
    return None if all(label is None for label in labels) else np.array(labels)


def parse_labels(labels: np.ndarray, count: int) -> np.ndarray:
    """Convert one label for each of `count` examples to class names: strings, shape (count,)."""
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    require(
        labels.shape == (count,),
        f"The {count} examples need one class each, but the labels have shape {labels.shape}.",
    )
    is_missing = np.ma.getmaskarray(labels) | pd.isna(np.asarray(labels))
    require(not is_missing.any(), f"Example {is_missing.argmax()} has no label.")
    if labels.dtype.kind == "f":
        is_integer = np.isfinite(labels) & (labels == labels.round())
        require(
            is_integer.all(),
            f"Labels must be names or integers, not {labels[is_integer.argmin()]}. "
            "To train on a continuous value, pass it as `condition`.",
        )
        labels = labels.astype(np.int64)
    return np.asarray(labels).astype(str)
