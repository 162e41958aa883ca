"""Event tables as a modality."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from backdrift.data.dataset import Dataset, Values
from backdrift.data.sources import Source
from backdrift.modalities.base import Modality, TaskOptions
from backdrift.modalities.design import Design, Job
from backdrift.modalities.events.codec import EventCodec
from backdrift.modalities.events.datasets import extract_examples, read_events
from backdrift.modalities.events.design import EventDiffusion, design_model
from backdrift.modalities.events.fitting import fit_codec
from backdrift.modalities.events.regression import MomentRegression
from backdrift.modalities.events.sampling import sample_histories
from backdrift.modalities.tables.datasets import TableDataset
from backdrift.modalities.tables.modality import TableModality
from backdrift.process import Process
from backdrift.runtime.errors import InputError
from backdrift.runtime.randomness import RandomStream
from backdrift.sampling.pipeline import SamplingPipeline
from backdrift.sampling.scores import RowScore, Score, score_dataset
from backdrift.serialization.components import Component
from backdrift.settings import Settings
lazy from backdrift.evaluation.comparison import EvaluatedModel
lazy from backdrift.evaluation.report import Report
lazy from backdrift.modalities.events.evaluation import evaluate_histories

LENGTH_QUANTILES = np.linspace(0.005, 0.995, 100)


class EventModality(Modality[EventCodec]):
    """Histories of events. A dataset has a row for each event, and a sample is a whole history."""

    components = (
        Component("event_codec", EventCodec),
        Component("moment_regression", MomentRegression),
        Component(
            "event_diffusion",
            EventDiffusion,
            {"numbers": "number_count", "sizes": "category_counts"},
        ),
    )
    has_grouped_rows = True
    kinds = frozenset({"events"})
    setting_names = TableModality.setting_names | {"time_column"}

    @classmethod
    def fit(
        cls, source: Source, settings: Settings, validation_source: Source | None
    ) -> tuple[Self, Dataset]:
        codec, dataset = fit_codec(source, settings)
        return cls(codec), dataset

    def read(self, source: Source, split: str = "test") -> Dataset:
        return read_events(self.codec, source)

    def read_for_tuning(self, source: Source, settings: Settings) -> tuple[Self, Dataset]:
        raise InputError(
            "A model of an event table is tied to its period and to its histories' lengths, so "
            "it cannot be a `base`. Train a new model."
        )

    def read_for_scoring(self, source: Source, process: Process) -> Dataset:
        return read_events(self.codec, source, has_keys=True)

    def split(self, dataset: Dataset, hold_out: bool) -> tuple[Dataset, Dataset]:
        return self._table_modality.split(dataset, hold_out)

    def extract_windows(self, dataset: Dataset, is_random: bool = False) -> Dataset:
        assert isinstance(dataset, TableDataset)
        return extract_examples(self.codec, dataset)

    @property
    def accepts_labels(self) -> bool:
        return False

    def design_model(self, job: Job) -> Design:
        return design_model(self.codec, job)

    def sample(
        self, pipeline: SamplingPipeline, count: int, rng: RandomStream, options: TaskOptions
    ) -> pd.DataFrame:
        return sample_histories(self.codec, pipeline, count, rng)

    def list_sample_shapes(self, columns: Mapping[str, Values]) -> list[tuple[int, ...]]:
        """Return the mean size of a history and its state, by which parts are sized."""
        mean_length = self.codec.event_counts.compute_quantiles(LENGTH_QUANTILES).mean()
        return [(round(mean_length * len(self.codec.table.columns)) + self.codec.summarizer.size,)]

    def score(self, pipeline: SamplingPipeline, dataset: Dataset, exact: bool) -> Score:
        score = score_dataset(pipeline, replace(dataset, names=None), exact)
        if dataset.names is None:
            return score
        names = str(self.codec.table.entity_column), self.codec.time_column
        return RowScore(**vars(score), keys=dict(zip(names, dataset.names.T.tolist(), strict=True)))

    def fill(
        self, pipeline: SamplingPipeline, source: Source, rng: RandomStream, options: TaskOptions
    ) -> pd.DataFrame:
        raise InputError(
            "A model of an event table does not fill cells. Train one without `time_column`."
        )

    def evaluate(
        self,
        model: EvaluatedModel,
        data: Source,
        train: Source | None,
        n: int | None,
        options: TaskOptions,
    ) -> Report:
        return evaluate_histories(self.codec, model, data, train, n)

    def list_suffixes(self) -> tuple[str, ...]:
        return self._table_modality.list_suffixes()

    def write(self, parts: Iterable[pd.DataFrame], count: int, path: Path) -> None:
        self._table_modality.write(parts, count, path)

    @property
    def _table_modality(self) -> TableModality:
        return TableModality(self.codec.table)
