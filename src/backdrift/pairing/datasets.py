"""Attach conditions to the examples of a dataset."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from backdrift.data.arrays.array_files import is_path_list
from backdrift.data.conditions import ConditionCodec
from backdrift.data.dataset import Dataset
from backdrift.data.sources import Source, as_path
from backdrift.modalities.base import AnyModality
from backdrift.modalities.text.codec import TextCodec
from backdrift.pairing.matching import match_rows
from backdrift.pairing.selection import select_model_fields
from backdrift.pairing.sources import GivenField
from backdrift.run_config import ModelConfig
from backdrift.runtime.errors import require
from backdrift.runtime.logging import logger


def get_text_column(modality: AnyModality) -> str | None:
    """Return the column of a table that the modality reads as its text, if it does."""
    return modality.codec.column if isinstance(modality.codec, TextCodec) else None


def get_file_names(data: Source, names: np.ndarray | None) -> np.ndarray | None:
    """Return `names` if they are those of files, rather than indices of images in memory."""
    return names if as_path(data) or is_path_list(data) else None


def attach_fields(dataset: Dataset, data: Source, fields: Mapping[str, GivenField]) -> Dataset:
    """Return `dataset`, the result of reading `data`, with each example's values of `fields`."""
    require(
        not (fields and dataset.source and dataset.source.is_iterable),
        "An iterable dataset has no fixed order, so cannot be paired with a `condition`.",
    )
    names = get_file_names(data, dataset.names)
    columns = {name: match_rows(given, len(dataset), names) for name, given in fields.items()}
    return replace(dataset, conditions={**dataset.conditions, **columns})


def prepare_fields(dataset: Dataset, codec: ConditionCodec) -> Dataset:
    """Convert the user's own values of each field to the compact form that `codec` encodes."""
    columns = {
        name: codec.fields_by_name[name].prepare(values[:], strict=False)
        for name, values in dataset.conditions.items()
    }
    return replace(dataset, conditions=columns)


def read_conditions(
    config: ModelConfig, modality: AnyModality, dataset: Dataset, data: Source, condition: Source
) -> Dataset:
    """Return `dataset` with the model's fields that `condition` or `data`, its source, gives."""
    column = get_text_column(modality)
    fields = select_model_fields(
        config.conditions, condition, "test", data, column, config.missing_markers
    )
    if omitted := list(config.conditions.specs.keys() - fields.keys() - dataset.conditions.keys()):
        logger.info(f"No `condition` gives {sorted(omitted)[:5]}, so the result is without them.")
    for name, given in fields.items():
        if given.is_shared:
            fields[name] = replace(
                given, values=np.broadcast_to(given.values, (len(dataset), *given.values.shape[1:]))
            )
    return prepare_fields(attach_fields(dataset, data, fields), config.conditions)
