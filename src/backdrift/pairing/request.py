"""The conditions of one call of `sample` or `fill`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional as F

from backdrift.conditioning import Condition, ConditionField, merge_conditions
from backdrift.data.conditions import ConditionCodec
from backdrift.data.dataset import Values
from backdrift.data.images.image_sources import ImageEntry, holds_image_files, list_images
from backdrift.data.sources import Source, list_existing_paths
from backdrift.modalities.arrays.fields import ImageField
from backdrift.modalities.base import AnyModality, Where
from backdrift.pairing.columns import CAPTION_NAMES
from backdrift.pairing.datasets import get_file_names, get_text_column
from backdrift.pairing.matching import find_rows, match_rows, remove_suffix
from backdrift.pairing.selection import GivenFields, select_model_fields
from backdrift.pairing.sources import DEFAULT_NAME, GivenField, find_split
from backdrift.pairing.where import Choice, parse_where
from backdrift.run_config import ModelConfig
from backdrift.runtime.errors import InputError, require
from backdrift.runtime.logging import suppress_logging
from backdrift.runtime.randomness import RandomStream
from backdrift.sampling.pipeline import SamplingPipeline

type Prompt = str | Sequence[str]
"""One text for all samples, or one for each."""


@dataclass(frozen=True)
class Request:
    """Some of a model's fields, with values.

    Attributes:
        columns: Prepared values: in each field, one row for all conditions or one for each.
        choices: The fields whose values are drawn anew for each sample.
        file_stems: A distinct name without a suffix for each condition, if they are image files.
        paths: Those of all image files among the conditions.
        cells: Those of `columns` that a table can show, as the user gave them.
    """

    codec: ConditionCodec
    columns: Mapping[str, Values] = field(default_factory=dict)
    choices: Mapping[str, Choice] = field(default_factory=dict)
    file_stems: Sequence[str] | None = None
    paths: Sequence[str] = ()
    cells: Mapping[str, pd.Series] = field(default_factory=dict)

    @classmethod
    def from_fields(
        cls,
        codec: ConditionCodec,
        fields: GivenFields,
        choices: Mapping[str, Choice],
        example_names: np.ndarray | None,
        lenient_names: Collection[str],
    ) -> Self:
        """Validate the user's values.

        Args:
            example_names: The files to pair the fields with; by default, those of the first field
                that names any.
            lenient_names: The fields in which a value that training never saw counts as absent.
        """
        for name in fields.keys() & choices.keys():
            raise InputError(f"`where` sets {name!r}, which is also given another way.")
        names = example_names
        if names is None:
            names = next((np.array(f.keys) for f in fields.values() if f.keys is not None), None)
        count = max((len(given.values) for given in fields.values()), default=1)
        count = count if names is None else len(names)
        paired = {
            name: given.values if given.is_shared else match_rows(given, count, names)
            for name, given in fields.items()
        }
        columns = {
            name: codec.fields_by_name[name].prepare(values, strict=name not in lenient_names)
            for name, values in paired.items()
        }
        image_names = (
            [entry.name for entry in values]
            for values in paired.values()
            if len(values) == count and all(isinstance(entry, ImageEntry) for entry in values)
        )
        cells = {
            name: _pair_cells(given, count, names)
            for name, given in fields.items()
            if given.cells is not None or (name != DEFAULT_NAME and _holds_numbers(given))
        }
        entries = chain.from_iterable(v for v in paired.values() if v.dtype == object)
        paths = [e.item for e in entries if isinstance(e, ImageEntry) and isinstance(e.item, str)]
        return cls(codec, columns, choices, _create_stems(next(image_names, None)), paths, cells)

    @property
    def count(self) -> int:
        """The number of conditions."""
        return max(map(len, self.columns.values()), default=1)

    @property
    def is_empty(self) -> bool:
        return not self.columns and not self.choices

    def encode(self, indices: np.ndarray, seed: int, first: int = 0) -> Condition | None:
        """Return the conditions with these indices, for the samples that `first` starts."""
        columns = {name: values[indices % len(values)] for name, values in self.columns.items()}
        for name, drawn in self._draw_choices(len(indices), seed, first).items():
            columns[name] = self.choices[name].values.take(drawn, axis=0)
        return self.codec.encode_fields(columns)

    def select_cells(self, indices: np.ndarray, seed: int, first: int) -> dict[str, pd.Series]:
        """Return the user's form of `encode`'s result, in the order of the model's fields."""
        columns = {name: cells.iloc[indices % len(cells)] for name, cells in self.cells.items()}
        for name, drawn in self._draw_choices(len(indices), seed, first).items():
            columns[name] = self.choices[name].cells.iloc[drawn]
        return {name: columns[name] for name in self.codec.fields_by_name if name in columns}

    def _draw_choices(self, count: int, seed: int, first: int) -> dict[str, np.ndarray]:
        return {
            name: choice.draw_indices(
                RandomStream(seed, "where", name, first=first).uniform((count,)).numpy()
            )
            for name, choice in self.choices.items()
        }

    def encode_evenly(self, count: int, shape: Sequence[int]) -> Condition | None:
        """Return `count` of the conditions, with images cropped to the data's encoded `shape`."""
        parts = [
            self.encode(np.array([index * self.count // count]), seed=0) for index in range(count)
        ]
        fields = {}
        for name in self.columns:
            values, present = zip(*(part.fields[name] for part in parts if part), strict=True)
            if self.codec.specs[name].kind == "channels" and len(shape) == 3:
                values = tuple(_crop_center(image, shape[1], shape[2]) for image in values)
            fields[name] = ConditionField(torch.cat(values), torch.cat(present))
        return Condition(fields) if fields else None

    def attach_to(self, pipeline: SamplingPipeline) -> SamplingPipeline:
        """Return the pipeline in which example i has condition i, or the only one."""

        def load_condition(rows: slice, count: int) -> Condition | None:
            require(
                self.count in (1, count),
                f"There are {self.count:,} conditions for {count:,} examples.",
            )
            return self.encode(np.arange(rows.start, rows.stop), pipeline.seed, rows.start)

        # Images of different sizes make no single tensor.
        if any(isinstance(field, ImageField) for field in self.codec.fields):
            return replace(pipeline, load_condition=load_condition)
        fields = load_condition(slice(0, self.count), self.count)
        return replace(pipeline, condition=merge_conditions(pipeline.condition, fields))


def read_request(
    config: ModelConfig,
    modality: AnyModality,
    data: Source,
    *,
    condition: Source,
    prompt: Prompt | None,
    where: Where | None,
) -> tuple[Request, Where]:
    """Return the request that these keywords make, and the part of `where` that names no field.

    Args:
        data: The examples to fill, whose own columns give any other fields; None for `sample`.
    """
    codec = config.conditions
    if isinstance(data, str) and not list_existing_paths(data):  # It is a text with gaps.
        data = None
    choices, remaining_where = (
        parse_where(where, codec) if where and codec.fields else ({}, where or {})
    )
    require(
        not (remaining_where and codec.fields) or "where" in modality.option_names,
        f"`where` has {list(remaining_where)[:1]}, but the conditions are {list(codec.specs)}.",
    )
    explicit = _add_prompt(
        select_model_fields(
            codec, condition, find_split(data, "test"), missing=config.missing_markers
        ),
        codec,
        prompt,
    )
    data_fields = select_model_fields(
        codec, None, "test", data, get_text_column(modality), config.missing_markers
    )
    fields = {name: given for name, given in data_fields.items() if name not in choices} | explicit
    names = None
    if any(given.keys is not None for given in fields.values()) and holds_image_files(data):
        names = get_file_names(data, np.array([entry.name for entry in list_images(data, "test")]))
    return Request.from_fields(
        codec, fields, choices, names, data_fields.keys() - explicit.keys()
    ), remaining_where


def _create_stems(file_names: Sequence[str] | None) -> list[str] | None:
    """Remove the suffixes, and number the names if they would then collide."""
    if file_names is None:
        return None
    stems = list(map(remove_suffix, file_names))
    if len(set(map(str.casefold, stems))) == len(stems):
        return stems
    return [f"{stem}.{index}" for index, stem in enumerate(stems)]


def _holds_numbers(given: GivenField) -> bool:
    return given.values.dtype.kind in "biuf" and given.values[0].size == 1


def _pair_cells(given: GivenField, count: int, names: np.ndarray | None) -> pd.Series:
    """Like `match_rows`, for the cells behind `given`, or else for its numbers."""
    cells = pd.Series(given.values.ravel()) if given.cells is None else given.cells
    if given.is_shared:
        return cells
    with suppress_logging():
        rows = find_rows(given, count, names)
    return cells if rows is None else cells.iloc[rows]


def _add_prompt(fields: GivenFields, codec: ConditionCodec, prompt: Prompt | None) -> GivenFields:
    """Return `fields` with `prompt` as the value of the model's text."""
    if prompt is None:
        return fields
    names = [field.name for field in codec.fields if field.cell_type == "text"]
    require(
        names,
        "This model was trained without text as a condition, so takes no `prompt`. "
        "To continue a text, use `prefix`.",
    )
    names = [name for name in names if name.casefold() in CAPTION_NAMES] or names
    require(len(names) == 1, f"The model has the texts {names}. Set one with `where`.")
    require(names[0] not in fields, f"Both `prompt` and `condition` give {names[0]!r}.")
    texts = [prompt] if isinstance(prompt, str) or not np.iterable(prompt) else list(prompt)
    require(
        texts and all(isinstance(t, str) for t in texts), "`prompt` must be one or more strings."
    )
    return fields | {names[0]: GivenField(np.array([t.strip() for t in texts], object), "`prompt`")}


def _crop_center(images: Tensor, height: int, width: int) -> Tensor:
    """Crop or pad (batch, channels, rows, columns) to that size."""
    rows = height - images.shape[2]
    columns = width - images.shape[3]
    return F.pad(images, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))
