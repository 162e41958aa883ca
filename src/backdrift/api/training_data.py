"""Turn the data arguments of `train` into the splits that a session takes."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from backdrift.data.arrays.array_files import is_path_list
from backdrift.data.conditions import ConditionCodec
from backdrift.data.dataset import Dataset
from backdrift.data.detection import find_validation_split, read_labels
from backdrift.data.fields.base import Field
from backdrift.data.sources import Source, as_path, hash_path, list_existing_paths
from backdrift.modalities.base import AnyModality
from backdrift.modalities.registry import get_modality
from backdrift.modalities.text.codec import TextCodec
from backdrift.pairing.datasets import attach_fields, get_text_column, prepare_fields
from backdrift.pairing.selection import GivenFields, select_model_fields
from backdrift.runtime.errors import InputError, require
from backdrift.training.session import TrainingData

MAX_ITERATOR_BYTES = 2**32
MAX_RECORDED_PATHS = 1000
MAX_CLASSES = 10_000


@dataclass(frozen=True)
class DataSources:
    """The arguments of `train` that hold data."""

    data: Source
    validation: Source | None = None
    labels: Source | None = None
    condition: Source | None = None
    validation_condition: Source | None = None


def prepare_training_data(
    modality: AnyModality,
    dataset: Dataset,
    sources: DataSources,
    given: GivenFields | None = None,
    create_fields: Callable[[Dataset], Sequence[Field]] = lambda _: (),
    missing: Sequence[str] = (),
) -> TrainingData:
    """Attach the labels and the conditions, and split off or read the validation data.

    Args:
        modality: Has read `sources.data`.
        dataset: The result of that.
        sources: What the user passed.
        given: The conditions that those sources hold.
        create_fields: Returns the model's fields, given the training split with those conditions.
        missing: The setting of that name.
    """
    if sources.labels is not None:
        dataset = replace(dataset, labels=read_labels(sources.labels, len(dataset), dataset.names))
    require(
        dataset.labels is None or modality.accepts_labels,
        "Running text and tables take no `labels`. Steer them with `prefix` or `where`.",
    )
    labels = [] if dataset.labels is None else np.unique(dataset.labels).tolist()
    require(
        len(labels) <= MAX_CLASSES,
        f"{len(labels):,} classes are past the limit of {MAX_CLASSES:,}.",
    )
    validation_source = sources.validation
    if validation_source is None:
        validation_source = find_validation_split(sources.data)
    require(
        sources.validation_condition is None or validation_source is not None,
        "`valid_condition` needs `valid`, the data that it belongs to.",
    )
    hold_out = validation_source is None
    conditions = ConditionCodec()
    if given or dataset.conditions:
        require(
            not isinstance(modality.codec, TextCodec) or not modality.codec.is_running_text,
            "Running text takes no `condition`. Read it as sequences, with `kind='lines'`.",
        )
        dataset = attach_fields(dataset, sources.data, given or {})
        conditions = ConditionCodec(
            fields=tuple(create_fields(modality.split(dataset, hold_out)[0]))
        )
        dataset = prepare_fields(dataset, conditions)
        modality = get_modality(modality.codec, conditions.fields)
    training, validation = modality.split(dataset, hold_out)
    fingerprint = dataset.compute_fingerprint()
    if validation_source is not None:
        validation = modality.read(validation_source, "valid")
        fingerprint["valid"] = validation.compute_fingerprint()["values"]
        if given:
            fields = _select_validation_fields(
                given, conditions, modality, replace(sources, validation=validation_source), missing
            )
            _reject_shared_rows(given, dataset, fields, validation)
            validation = attach_fields(validation, validation_source, fields)
        validation = prepare_fields(validation, conditions)
    paths = _list_paths([*vars(sources).values(), validation_source])
    return TrainingData(
        modality.codec,
        ConditionCodec.fit(training, labels, conditions.fields),
        modality.extract_windows(training, is_random=True),
        modality.extract_windows(validation),
        fingerprint,
        tuple(map(hash_path, paths)),
        modality.validate_values,
    )


def _select_validation_fields(
    given: GivenFields,
    conditions: ConditionCodec,
    modality: AnyModality,
    sources: DataSources,
    missing: Sequence[str],
) -> GivenFields:
    """Read `valid_condition`; by default `condition`, which must then pair by file name."""
    source = sources.validation_condition
    fields = select_model_fields(
        conditions,
        sources.condition if source is None else source,
        "valid",
        sources.validation,
        get_text_column(modality),
        missing,
    )
    if source is None and sources.condition is not None:
        shared = select_model_fields(conditions, sources.condition, "valid")
        require(
            all(field.keys is not None for field in shared.values()),
            "Give the conditions of the validation data as `valid_condition`.",
        )
    for name in conditions.fields_by_name:
        require(
            name in fields or given[name].is_metadata,
            f"The validation data lacks the condition {name!r}.",
        )
    return fields


def _reject_shared_rows(
    given: GivenFields, training: Dataset, validation_fields: GivenFields, validation: Dataset
) -> None:
    """Refuse to pair one row of a source with a training and a validation file of the same name."""
    if training.names is None or validation.names is None:
        return
    shared_names = np.intersect1d(training.names, validation.names)
    for name, field in validation_fields.items():
        if len(shared_names) and field.keys and field.origin == given[name].origin:
            raise InputError(
                f"The training and the validation data both have {shared_names[0]}, and "
                f"{field.origin} cannot hold the condition of both. Pass `valid_condition`."
            )


def collect_examples(iterator: Iterator[object]) -> list[object]:
    """Exhaust an iterator, or refuse one that appears to be endless."""
    examples = []
    byte_count = 0
    for example in iterator:
        examples.append(example)
        byte_count += _measure_bytes(example)
        if byte_count > MAX_ITERATOR_BYTES:
            raise InputError(
                f"The iterator in `data` is past the limit of {MAX_ITERATOR_BYTES:,} bytes. Pass a "
                "file, or a torch IterableDataset, which may be endless."
            )
    return examples


def _measure_bytes(example: object) -> int:
    match example:
        case dict():
            return sum(map(_measure_bytes, example.values()))
        case tuple():
            return sum(map(_measure_bytes, example))
        case object(nbytes=int(byte_count)):
            return max(byte_count, sys.getsizeof(example))
    return sys.getsizeof(example)


def _list_paths(sources: Sequence[Source]) -> set[Path]:
    """Return the paths that these sources name. Directories stand for a long list of files."""
    paths: set[Path] = set()
    for source in sources:
        if isinstance(source, Mapping):
            paths |= set(list_existing_paths(source))
        elif is_path_list(source):
            files = {Path(item).expanduser() for item in source}
            paths |= files if len(files) <= MAX_RECORDED_PATHS else {file.parent for file in files}
        elif path := as_path(source):
            paths.add(path)
    return paths
