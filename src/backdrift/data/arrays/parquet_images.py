"""Read a Parquet file with a column of encoded images, as Hugging Face datasets stores them."""

import io
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from backdrift.data.arrays import named_arrays
from backdrift.data.arrays.examples import Example, LabeledArray, stack_to_memmap, to_numpy
from backdrift.data.sources import Source
from backdrift.runtime.errors import InputError, import_extra, require
from backdrift.runtime.logging import logger

BATCH_ROWS = 256


def find_image_columns(path: Path) -> list[str]:
    """Return the columns of encoded images; none for a file that is not readable Parquet."""
    if path.suffix.lower() != ".parquet":
        return []
    try:
        schema = import_extra("pyarrow.parquet", "parquet").read_schema(path)
    except OSError, ValueError:
        return []
    is_struct = import_extra("pyarrow", "parquet").types.is_struct
    return [
        field.name
        for field in schema
        if is_struct(field.type) and {child.name for child in field.type} == {"bytes", "path"}
    ]


def read_images(path: Path) -> LabeledArray:
    """Return the images of a file that `find_image_columns` accepts, and any labels."""
    image_column, *others = find_image_columns(path)
    named_arrays.reject_unused_keys(others, image_column, path)
    with import_extra("pyarrow.parquet", "parquet").ParquetFile(path) as file:
        schema = file.schema_arrow
        label_columns = (name for name in schema.names if name.lower() in named_arrays.LABEL_NAMES)
        label_column = next(label_columns, None)
        columns = [image_column] if label_column is None else [image_column, label_column]
        if unused := [name for name in schema.names if name not in columns]:
            logger.info(f"Not using the columns {unused} of {path}.")
        metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        feature = metadata.get("info", {}).get("features", {}).get(label_column, {})
        class_names = dict(enumerate(feature.get("names", ())))
        examples = (
            _decode_row(row, image_column, label_column, class_names)
            for batch in file.iter_batches(BATCH_ROWS, columns=columns)
            for row in batch.to_pylist()
        )
        try:
            return stack_to_memmap(examples)
        except (OSError, Image.DecompressionBombError) as error:
            raise InputError(f"Cannot read an image of {path}: {error}") from error


def _decode_row(
    row: Source, image_column: str, label_column: str | None, class_names: Mapping[int, str]
) -> Example:
    encoded = row[image_column] and row[image_column]["bytes"]
    require(encoded, f"Column {image_column!r} has a row without the image's bytes.")
    with Image.open(io.BytesIO(encoded)) as image:
        pixels = to_numpy(ImageOps.exif_transpose(image))
    label = row.get(label_column)
    require(np.ndim(label) == 0, f"Column {label_column!r} must hold one class in each row.")
    # Hugging Face marks an unlabeled row with -1, which is no class's index.
    return pixels, class_names.get(label) if class_names else label
