"""Series as a modality."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Self

import pandas as pd
from torch import nn

from backdrift.data.conditions import ConditionCodec
from backdrift.data.dataset import Dataset, Values
from backdrift.data.sources import Source
from backdrift.data.tables.table_files import read_parts
from backdrift.modalities.base import Modality, TaskOptions
from backdrift.modalities.design import Design, Job
from backdrift.modalities.series.codec import SeriesCodec
from backdrift.modalities.series.datasets import SeriesDataset
from backdrift.modalities.series.design import design_model
from backdrift.modalities.series.fitting import fit_codec, fit_profiles, read_dataset, refit_ranges
from backdrift.modalities.series.layout import ColumnLayout
from backdrift.modalities.series.linear import LinearModel, ScalePrior
from backdrift.modalities.series.objective import SeriesObjective
from backdrift.modalities.series.predictor import Predictor, select_solver
from backdrift.modalities.series.profiles import ProfileGroups
from backdrift.modalities.series.regressors import Regressors
from backdrift.modalities.series.tasks.filling import fill_series
from backdrift.modalities.series.tasks.forecasting import Forecast, forecast_history
from backdrift.modalities.series.tasks.frames import write_series
from backdrift.modalities.series.tasks.sampling import MAX_DEFAULT_LENGTH, sample_series
from backdrift.modalities.series.tasks.scoring import score_rows
from backdrift.modalities.series.times.calendars import FixedCalendar, MonthCalendar
from backdrift.modalities.series.times.column import TimeColumn
from backdrift.modalities.series.times.cycles import Cycle
from backdrift.modalities.series.training_windows import TrainingWindows
from backdrift.modalities.tables.modality import TableModality
from backdrift.networks.series import SeriesNetwork
from backdrift.process import Process
from backdrift.runtime.errors import require
from backdrift.runtime.randomness import RandomStream
from backdrift.sampling.pipeline import SamplingPipeline
from backdrift.sampling.scores import Score
from backdrift.serialization.components import Component
from backdrift.settings import Settings
from backdrift.training.objectives import Objective
lazy from backdrift.evaluation.comparison import EvaluatedModel
lazy from backdrift.evaluation.report import Report
lazy from backdrift.modalities.series.tasks.backtest import run_backtest


class SeriesModality(Modality[SeriesCodec]):
    """Rows at regular times, of one series or of many."""

    components = (
        Component("series_codec", SeriesCodec),
        Component("series_layout", ColumnLayout),
        Component("time_column", TimeColumn),
        Component("fixed_calendar", FixedCalendar),
        Component("month_calendar", MonthCalendar),
        Component("cycle", Cycle),
        Component("series_regressors", Regressors),
        Component("scale_prior", ScalePrior),
        Component("linear_model", LinearModel),
        Component("profile_groups", ProfileGroups),
        Component("series_network", SeriesNetwork),
    )
    kinds = frozenset({"series"})
    setting_names = TableModality.setting_names | {"time_column", "window"}
    option_names = frozenset({"length", "draws", "horizon"})
    has_grouped_rows = True
    can_calibrate = False

    @classmethod
    def fit(
        cls, source: Source, settings: Settings, validation_source: Source | None
    ) -> tuple[Self, Dataset]:
        require(settings.time_column is not None, "`kind='series'` needs a `time_column`.")
        codec, dataset = fit_codec(source, settings, hold_out=validation_source is None)
        return cls(codec), dataset

    def read(self, source: Source, split: str = "test") -> SeriesDataset:
        return read_dataset(self.codec, source)

    def read_for_tuning(self, source: Source, settings: Settings) -> tuple[Self, Dataset]:
        settings.reject(["window"], "with `base`: the model fixes it")
        dataset = self.read(source)
        layout = refit_ranges(self.codec.layout, dataset)
        return type(self)(replace(self.codec, layout=layout)), dataset

    def finalize_codec(self, training: Dataset, condition_codec: ConditionCodec) -> SeriesCodec:
        windows: TrainingWindows = training.values
        dataset = windows.dataset
        return replace(
            self.codec,
            training_end=float(dataset.locate(dataset.target_indices).max()) + 1,
            profiles=fit_profiles(dataset, self.codec.layout, windows.trends),
        )

    def may_be_training_data(self, path: Path) -> bool:
        """An earlier forecast, which may be long, has a first column that the data lacks."""
        first_name = next(iter(next(read_parts(path)).cells))
        is_own = any(column.name == first_name for column in self.codec.layout.table.columns)
        return is_own or first_name not in ("draw", "quantile")

    def with_split_rule(self, dataset: Dataset) -> Self:
        return self

    def split(self, dataset: Dataset, hold_out: bool) -> tuple[Dataset, Dataset]:
        assert isinstance(dataset, SeriesDataset)
        if hold_out:
            return dataset.split_latest()
        return dataset, replace(dataset, target_range=(0, 0))

    def extract_windows(self, dataset: Dataset, is_random: bool = False) -> Dataset:
        assert isinstance(dataset, SeriesDataset)
        return Dataset(TrainingWindows(self.codec, dataset, is_random))

    @property
    def accepts_labels(self) -> bool:
        return False

    @property
    def preview_length(self) -> int:
        return self.codec.window_length

    def design_model(self, job: Job) -> Design:
        return design_model(self.codec, job)

    def create_objective(self, network: nn.Module, process: Process) -> Objective:
        assert isinstance(network, SeriesNetwork)
        return SeriesObjective(network, process, self.codec)

    def configure_pipeline(
        self, pipeline: SamplingPipeline, field_names: Iterable[str]
    ) -> SamplingPipeline:
        return select_solver(pipeline)

    def list_sample_shapes(self, columns: Mapping[str, Values]) -> list[tuple[int, ...]]:
        length = 1 if self.codec.profiles is None else self.codec.profiles.max_length
        return [(min(length, MAX_DEFAULT_LENGTH), self.codec.layout.column_count)]

    def sample(
        self, pipeline: SamplingPipeline, count: int, rng: RandomStream, options: TaskOptions
    ) -> pd.DataFrame:
        return sample_series(Predictor(self.codec, pipeline), count, rng, options.length)

    def forecast(
        self, pipeline: SamplingPipeline, history: Source, horizon: int, draw_count: int
    ) -> Forecast:
        """Draw the `horizon` steps after each series of `history`."""
        return forecast_history(Predictor(self.codec, pipeline), history, horizon, draw_count)

    def fill(
        self, pipeline: SamplingPipeline, source: Source, rng: RandomStream, options: TaskOptions
    ) -> pd.DataFrame:
        return fill_series(Predictor(self.codec, pipeline), source, options.draws)

    def score(self, pipeline: SamplingPipeline, dataset: Dataset, exact: bool) -> Score:
        return score_rows(Predictor(self.codec, pipeline), dataset.values.dataset, exact)

    def evaluate(
        self,
        model: EvaluatedModel,
        data: Source,
        train: Source | None,
        n: int | None,
        options: TaskOptions,
    ) -> Report:
        require(train is None, "`train` does not apply to a series: the model knows its last time.")
        predictor = Predictor(self.codec, model.create_pipeline())
        return run_backtest(predictor, model, self.read(data), options.horizon, n)

    def list_suffixes(self) -> tuple[str, ...]:
        return (".csv", ".tsv", ".parquet")

    def write(self, parts: Iterable[pd.DataFrame], count: int, path: Path) -> None:
        write_series(self.codec, parts, path)
