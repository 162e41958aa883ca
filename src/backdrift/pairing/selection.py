"""Choose which of the given values are a model's fields."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from backdrift.data.conditions import ConditionCodec
from backdrift.data.fields.base import Field
from backdrift.data.fields.vectors import VectorField
from backdrift.data.sources import Source, as_path
from backdrift.pairing.columns import CAPTION_NAMES
from backdrift.pairing.sources import DEFAULT_NAME, GivenField, OpenTable, SourceReader, find_split
from backdrift.runtime.errors import InputError, require
from backdrift.runtime.logging import logger
from backdrift.settings import Settings

type GivenFields = dict[str, GivenField]


def select_training_fields(data: Source, condition: Source, settings: Settings) -> GivenFields:
    """Return the fields of a new model.

    They are all that `condition` holds, the `condition_columns` of any table, and by default the
    captions of an image directory.
    """
    reader = SourceReader(find_split(data, "train"), settings.types, settings.missing)
    fields, tables = reader.open_sources(condition)
    requested = settings.condition_columns
    remaining = [name for name in requested or () if name not in fields]
    if fields and len(remaining) < len(requested or ()):
        fields = {name: given for name, given in fields.items() if name in (requested or ())}
    path = as_path(data)
    if requested is None and path is not None and path.is_dir():
        origins = [table.origin for table in tables]
        fields = _merge_fields(fields, _read_captions(reader, path, origins))
    elif remaining and (data_table := reader.open_own_table(data, settings.column)):
        found = _find_columns(data_table, remaining)
        require(
            settings.column is None or data_table.table.find_name(settings.column) not in found,
            f"`column={settings.column!r}` is what the model generates, so cannot be a condition.",
        )
        names = [name for name in data_table.column_names if name in found]
        fields = _merge_fields(fields, reader.read_columns(data_table, names))
        remaining = [name for name in remaining if not data_table.table.has_column(name)]
        if remaining and not tables:
            data_table.table.find_name(remaining[0])  # Raises an error that lists the columns.
    for table in tables:
        names = _find_columns(table, remaining) or table.column_names
        fields = _merge_fields(fields, reader.read_columns(table, names))
        remaining = [name for name in remaining if not table.table.has_column(name)]
    require(
        not remaining,
        f"`condition_columns` names {remaining[:1]}, which is in neither data nor `condition`.",
    )
    return fields


def select_model_fields(
    codec: ConditionCodec,
    condition: Source,
    split: str = "test",
    data: Source = None,
    text_column: str | None = None,
    missing: Sequence[str] = (),
) -> GivenFields:
    """Return the values that `condition`, or else the data's own columns, give a model's fields.

    Args:
        split: The split to read, of a source that has splits.
        data, text_column: As `SourceReader.open_own_table` takes them.
        missing: As in the setting of that name.
    """
    known = codec.fields_by_name
    if not known:
        require(condition is None, "This model was trained without a `condition`, so takes none.")
        return {}
    cell_types = {name: field.cell_type for name, field in known.items()}
    if len(known) == 1:
        cell_types.setdefault(DEFAULT_NAME, codec.fields[0].cell_type)
    reader = SourceReader(find_split(data, split), cell_types, missing)
    fields, tables = reader.open_sources(condition)
    if DEFAULT_NAME in fields and DEFAULT_NAME not in known:
        fields |= _name_array(fields.pop(DEFAULT_NAME), codec.fields)
    for name in fields:
        require(name in known, f"The model has no condition {name!r}, only {list(known)}.")
    unused_columns: list[str] = []
    for table in tables:
        names = [name for name in known if table.table.has_column(name)]
        if names:
            unused_columns += set(table.column_names) - set(map(table.table.find_name, names))
        columns = reader.read_columns(table, names) if names else _read_vector(reader, table, codec)
        fields = _merge_fields(fields, columns)
    omitted = [name for name in known if name not in fields]
    if omitted and data is not None and (data_table := reader.open_own_table(data, text_column)):
        fields |= reader.read_columns(
            data_table, list(filter(data_table.table.has_column, omitted))
        )
    # Beside an omitted field, an unknown column is likely to be that field, misspelled.
    require(
        not unused_columns or fields.keys() == known.keys(),
        f"The model has no condition {sorted(unused_columns)[:5]}, only {list(known)}.",
    )
    return {
        name: replace(given, values=known[name].add_batch_axis(given.values))
        for name, given in fields.items()
    }


def _find_columns(table: OpenTable, names: Sequence[str]) -> list[str]:
    return [table.table.find_name(name) for name in names if table.table.has_column(name)]


def _read_captions(
    reader: SourceReader, directory: Path, used_origins: Sequence[str]
) -> GivenFields:
    """Return the captions in a directory's metadata. Nobody asked for them, so none is an error."""
    try:
        table = reader.open_own_table(directory, None)
        if table is None or table.origin in used_origins:
            return {}
        names = _find_columns(table, CAPTION_NAMES)[:1]
        fields = reader.read_columns(table, names)
    except InputError as error:
        logger.info(f"Skipping the metadata of {directory}, so there are no prompts. {error}")
        return {}
    if unused := [name for name in table.column_names if name not in names]:
        logger.info(f"{table.origin} also has {unused[:10]}. `condition_columns` would use them.")
    return {name: given for name, given in fields.items() if given.values.astype(bool).any()}


def _merge_fields(first: GivenFields, second: GivenFields) -> GivenFields:
    for name in first.keys() & second.keys():
        raise InputError(f"Both {first[name].origin} and {second[name].origin} give {name!r}.")
    return first | second


def _name_array(given: GivenField, fields: Sequence[Field]) -> GivenFields:
    """Assign unnamed values to the one field that can take them, or to all numbers in order."""
    if len(fields) == 1:
        return {fields[0].name: given}
    if given.values.dtype == object and not isinstance(given.values[0], str):
        candidates = [field for field in fields if field.cell_type == "image"]
    else:
        candidates = [field for field in fields if field.spec.kind in ("array", "channels")]
    if len(candidates) == 1:
        return {candidates[0].name: given}
    values = np.atleast_2d(given.values)
    are_numbers = all(isinstance(field, VectorField) and field.size == 1 for field in fields)
    require(
        are_numbers and values.shape[1:] == (len(fields),),
        f"The model has the conditions {[field.name for field in fields]}, and {given.origin}, of "
        f"shape {given.values.shape}, names none. Give `condition` as a table, or by name.",
    )
    return {
        field.name: GivenField(values[:, i], given.origin, given.keys)
        for i, field in enumerate(fields)
    }


def _read_vector(reader: SourceReader, table: OpenTable, codec: ConditionCodec) -> GivenFields:
    """Read the columns of a table, in order, as the model's unnamed vector."""
    field = codec.fields_by_name.get(DEFAULT_NAME)
    names = table.column_names
    require(
        isinstance(field, VectorField) and field.size == len(names),
        f"The model has no condition {names[:10]}, only {list(codec.fields_by_name)}.",
    )
    columns = replace(reader, cell_types=dict.fromkeys(names, "number")).read_columns(table, names)
    values = np.stack([given.values for given in columns.values()], axis=1)
    return {DEFAULT_NAME: GivenField(values, table.origin, table.keys)}
