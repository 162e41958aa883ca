"""Tables as a modality."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from backdrift.data.dataset import Dataset
from backdrift.data.fields.base import Field
from backdrift.data.sources import Source
from backdrift.data.tables.frame_types import FrameType
from backdrift.data.tables.table import Table
from backdrift.evaluation.evaluator import Evaluator
from backdrift.mixed import TableDiffusion
from backdrift.modalities.base import Modality, TaskOptions
from backdrift.modalities.design import Design, Job
from backdrift.modalities.tables.codec import TableCodec
from backdrift.modalities.tables.columns.date_formats import DateFormat
from backdrift.modalities.tables.columns.duration_formats import DurationFormat
from backdrift.modalities.tables.columns.marginal import Marginal
from backdrift.modalities.tables.columns.number_formats import NumberFormat
from backdrift.modalities.tables.columns.patterns import IdentifierPattern
from backdrift.modalities.tables.columns.schema import SourceColumn
from backdrift.modalities.tables.columns.types import (
    CategoryColumn,
    NumberColumn,
    PlaceholderColumn,
)
from backdrift.modalities.tables.datasets import TableDataset, read_dataset, split_by_subject
from backdrift.modalities.tables.design import design_model
from backdrift.modalities.tables.field_protection import protect_fields
from backdrift.modalities.tables.fitting import adapt_codec, fit_codec
from backdrift.modalities.tables.privacy.fields import (
    ProtectedCategoryField,
    ProtectedTextField,
    WithheldField,
)
from backdrift.modalities.tables.rules.calendars import CalendarRule
from backdrift.modalities.tables.rules.constraints import ConstraintRule
from backdrift.modalities.tables.rules.derivations import Derivation
from backdrift.modalities.tables.rules.lookups import LookupRule
from backdrift.modalities.tables.rules.sums import SumRule
from backdrift.modalities.tables.tasks.filling import fill_table
from backdrift.modalities.tables.tasks.sampling import sample_table
from backdrift.modalities.tables.tasks.writing import write_frames
from backdrift.networks.table_mlp import TableMLP
from backdrift.run_config import FIELD_KEYS
from backdrift.runtime.errors import require
from backdrift.runtime.randomness import Device, RandomStream
from backdrift.sampling.pipeline import SamplingPipeline
from backdrift.serialization.components import Component
from backdrift.settings import Settings
lazy from backdrift.modalities.tables.evaluation.evaluator import TableEvaluator

_SHAPE_KEYS = {"numbers": "number_count", "sizes": "category_counts"}


class TableModality(Modality[TableCodec]):
    """Rows of numbers, dates and categories."""

    components = (
        Component("table_codec", TableCodec),
        Component("category_column", CategoryColumn),
        Component("number_column", NumberColumn),
        Component("placeholder_column", PlaceholderColumn),
        Component("marginal", Marginal, {"cdf": "shares"}),
        Component("number_format", NumberFormat),
        Component("date_format", DateFormat),
        Component("duration_format", DurationFormat),
        Component("frame_type", FrameType),
        Component("source_column", SourceColumn),
        Component("identifier_pattern", IdentifierPattern),
        Component("calendar_rule", CalendarRule),
        Component("constraint_rule", ConstraintRule),
        Component("lookup_rule", LookupRule),
        Component("sum_rule", SumRule),
        Component("derivation", Derivation),
        Component("table_diffusion", TableDiffusion, _SHAPE_KEYS),
        Component("table_mlp", TableMLP, {**_SHAPE_KEYS, **FIELD_KEYS}),
        Component("protected_category_field", ProtectedCategoryField),
        Component("protected_text_field", ProtectedTextField),
        Component("withheld_field", WithheldField),
    )
    kinds = frozenset({"table"})
    setting_names = frozenset({"types", "missing", "min_count", "entity_column", "constraints"})
    option_names = frozenset({"where", "draws", "target"})

    @classmethod
    def fit(
        cls, source: Source, settings: Settings, validation_source: Source | None
    ) -> tuple[Self, Dataset]:
        codec, dataset = fit_codec(source, settings)
        return cls(codec), dataset

    def read(self, source: Source, split: str = "test") -> Dataset:
        codec = self.codec
        return read_dataset(source, codec.modeled_columns, codec.missing_markers, codec.key_columns)

    def read_for_tuning(self, source: Source, settings: Settings) -> tuple[Self, Dataset]:
        codec, dataset = adapt_codec(self.codec, source)
        return type(self)(codec), dataset

    def split(self, dataset: Dataset, hold_out: bool) -> tuple[Dataset, Dataset]:
        if not hold_out:
            return dataset, dataset[:0]
        return split_by_subject(dataset, self.codec.min_count, self.codec.min_split_size)

    def protect_fields(self, fields: tuple[Field, ...], training: Dataset) -> tuple[Field, ...]:
        header = Table({column.name: np.empty(0) for column in self.codec.modeled_columns})
        for field in fields:
            require(
                not header.has_column(field.name),
                f"Both the table and `condition` have a column {field.name!r}. Rename one, or "
                "name the table's in `condition_columns` and remove the other.",
            )
        min_count = self.codec.min_count or 1
        assert isinstance(training, TableDataset)
        return fields if min_count == 1 else protect_fields(fields, training, min_count)

    @property
    def accepts_labels(self) -> bool:
        return False

    def design_model(self, job: Job) -> Design:
        return design_model(self.codec, job)

    def sample(
        self, pipeline: SamplingPipeline, count: int, rng: RandomStream, options: TaskOptions
    ) -> pd.DataFrame:
        return sample_table(self.codec, pipeline, count, rng, options.where or {})

    def join_conditions(
        self, samples: pd.DataFrame, cells: Mapping[str, pd.Series]
    ) -> pd.DataFrame:
        given = pd.DataFrame(
            {name: series.reset_index(drop=True) for name, series in cells.items()}
        )
        # A given identifier replaces the generated one.
        return pd.concat([given, samples.drop(columns=list(cells), errors="ignore")], axis=1)

    def fill(
        self, pipeline: SamplingPipeline, source: Source, rng: RandomStream, options: TaskOptions
    ) -> pd.DataFrame:
        return fill_table(self.codec, pipeline, source, rng, options.draws)

    def create_evaluator(self, options: TaskOptions, device: Device) -> Evaluator:
        return TableEvaluator(self.codec, options.target)

    def list_suffixes(self) -> tuple[str, ...]:
        return (".csv", ".tsv", ".parquet")

    def write(self, parts: Iterable[pd.DataFrame], count: int, path: Path) -> None:
        write_frames(self.codec, parts, path)
