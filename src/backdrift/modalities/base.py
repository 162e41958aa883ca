"""What a kind of data supplies: reading, a default model, tasks, writing and metrics."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor, nn
lazy import pandas as pd

from backdrift.data.codec import Codec, Samples
from backdrift.data.conditions import ConditionCodec
from backdrift.data.dataset import Dataset, Values
from backdrift.data.fields.base import Field
from backdrift.data.sources import Source
from backdrift.data.splits import MIN_SPLIT_SIZE, has_natural_duplicates, split_randomly
from backdrift.evaluation.evaluator import Evaluator
from backdrift.modalities.design import ClassifierDesign, Design, Job
from backdrift.process import Process
from backdrift.run_config import ProcessConfig
from backdrift.runtime.errors import InputError, require
from backdrift.runtime.randomness import Device, RandomStream
from backdrift.sampling.pipeline import SamplingPipeline
from backdrift.sampling.scores import Score, score_dataset
from backdrift.serialization.components import Component
from backdrift.settings import Settings
from backdrift.training.objectives import DiffusionObjective, Objective
lazy from backdrift.evaluation.comparison import EvaluatedModel, compare_with_data
lazy from backdrift.evaluation.report import Report

type Where = Mapping[object, object] | Sequence[str]
"""Values under column labels, or conditions as text."""

type FeatureExtractor = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class TaskOptions:
    """The keywords of `sample`, `fill` and `evaluate` that apply only to some modalities."""

    prefix: str | None = None
    length: int | None = None
    where: Where | None = None
    mask: Source | None = None
    draws: int | None = None
    features: str | FeatureExtractor | None = None
    target: str | None = None
    horizon: int | None = None


class Modality[CodecType: Codec](ABC):
    """One kind of data, bound to a fitted codec. `registry.register_modality` adds one.

    Attributes:
        components: The classes of its own that a run's config may name, its codecs among them.
        kinds: The values of the setting `kind`, or of `detect_kind`, that it reads.
        setting_names: Those of `MODALITY_SETTINGS` that apply to it.
        option_names: Those of `TaskOptions` that apply to it.
        has_grouped_rows: Whether one sample is several rows of a table.
        can_calibrate: Whether a Gaussian process denoises whole examples of one shape.
    """

    components: ClassVar[tuple[Component, ...]]
    kinds: ClassVar[frozenset[str]] = frozenset()
    setting_names: ClassVar[frozenset[str]] = frozenset()
    option_names: ClassVar[frozenset[str]] = frozenset()
    has_grouped_rows: ClassVar[bool] = False
    can_calibrate: ClassVar[bool] = True

    def __init__(self, codec: CodecType) -> None:
        self.codec = codec

    # Reading

    @classmethod
    def accepts(cls, source: Source, kind: str | None) -> bool:
        """Return whether this modality reads `source`, whose given or detected kind is `kind`."""
        return kind in cls.kinds

    @classmethod
    @abstractmethod
    def fit(
        cls, source: Source, settings: Settings, validation_source: Source | None
    ) -> tuple[Self, Dataset]:
        """Read new training data, and return it with the modality of a codec that suits it."""

    @abstractmethod
    def read(self, source: Source, split: str = "test") -> Dataset:
        """Read data as the training data was read; of a source with splits, this `split`."""

    def read_for_tuning(self, source: Source, settings: Settings) -> tuple[Self, Dataset]:
        """Like `fit`, but keep the encoding that a trained network knows."""
        return self, self.read(source, "train")

    def read_for_scoring(self, source: Source, process: Process) -> Dataset:
        """Read data to score, perhaps as overlapping windows."""
        return self.read(source)

    def may_be_training_data(self, path: Path) -> bool:
        """Return False if an existing output plainly is no copy of the training data."""
        return True

    def validate_values(self, values: np.ndarray) -> None:  # noqa: B027
        """Refuse a batch of a Dataset's values to which the model gives no probability."""

    def with_split_rule(self, dataset: Dataset) -> Self:
        """Return the modality whose codec records how a new run splits `dataset`."""
        splits_duplicates = has_natural_duplicates(dataset.values)
        codec = replace(
            self.codec, min_split_size=MIN_SPLIT_SIZE, splits_duplicates=splits_duplicates
        )
        return type(self)(codec)

    def split(self, dataset: Dataset, hold_out: bool) -> tuple[Dataset, Dataset]:
        """Return the examples to train on, and those to validate on: none unless `hold_out`."""
        if not hold_out:
            return dataset[:], dataset[:0]
        groups = np.arange(len(dataset)) if self.codec.splits_duplicates else None
        return split_randomly(dataset, groups, self.codec.min_split_size)

    def extract_windows(self, dataset: Dataset, is_random: bool = False) -> Dataset:
        """Return a split as the network takes it. Only for training may windows be random."""
        return dataset

    def protect_fields(self, fields: tuple[Field, ...], training: Dataset) -> tuple[Field, ...]:
        """Return new condition fields without whatever a run must not store of `training`."""
        return fields

    def finalize_codec(self, training: Dataset, condition_codec: ConditionCodec) -> CodecType:
        """Return the codec with whatever it learns from the training split alone."""
        return self.codec

    # The default model

    @property
    def accepts_labels(self) -> bool:
        return True

    @property
    def has_character_prompts(self) -> bool:
        """Whether a text that is a condition is split into characters, rather than words."""
        return self.codec.padding_value is not None

    @property
    def can_flip(self) -> bool:
        """Whether examples are images, whose last axis may be mirrored."""
        return False

    @property
    def preview_length(self) -> int | None:
        """The `length` of the samples shown during training; None leaves the default."""
        return None

    @abstractmethod
    def design_model(self, job: Job) -> Design:
        """Choose the process, the network and the recipe of a new model."""

    def create_objective(self, network: nn.Module, process: Process) -> Objective:
        """Return the loss that trains `network`."""
        return DiffusionObjective(network, process)

    def design_classifier(self, process: Process, job: Job) -> ClassifierDesign:
        """Choose the network and the recipe of a classifier of noisy examples."""
        raise InputError(f"A model of {self.codec.describe()} takes no classifier.")

    def adapt_process(self, process: ProcessConfig, job: Job) -> ProcessConfig:
        """Return a trained model's process, refitted to the data that it is tuned on."""
        return process

    # Tasks

    def parse_options(self, options: TaskOptions) -> TaskOptions:
        """Return `options`, or refuse one that does not apply."""
        for field in fields(options):
            require(
                getattr(options, field.name) is None or field.name in self.option_names,
                f"`{field.name}` does not apply to {self.codec.describe()}.",
            )
        return options

    def sample(
        self, pipeline: SamplingPipeline, count: int, rng: RandomStream, options: TaskOptions
    ) -> Samples:
        """Draw `count` new examples. `rng` is for any draws besides the pipeline's own."""
        return self.codec.decode(pipeline.generate(count))

    def configure_pipeline(
        self, pipeline: SamplingPipeline, field_names: Collection[str]
    ) -> SamplingPipeline:
        """Return the pipeline with the defaults that suit sampling given these condition fields."""
        return pipeline

    def list_sample_shapes(self, columns: Mapping[str, Values]) -> list[tuple[int, ...]]:
        """Return the encoded shape of the samples for each of these conditions, or one for all."""
        return [self.codec.encoded_shape]

    def join_conditions(self, samples: Samples, cells: Mapping[str, pd.Series]) -> Samples:
        """Return `samples` with the values that the user gave each, if they can hold those."""
        return samples

    def name_samples(self, samples: Samples, stems: Sequence[str]) -> Samples:
        """Record, for `write`, a file name without a suffix for each sample."""
        return samples

    def score(self, pipeline: SamplingPipeline, dataset: Dataset, exact: bool) -> Score:
        """Bound the likelihood of `dataset`, given the pipeline's condition."""
        return score_dataset(pipeline, dataset, exact)

    @abstractmethod
    def fill(
        self, pipeline: SamplingPipeline, source: Source, rng: RandomStream, options: TaskOptions
    ) -> Samples:
        """Generate the gaps in these examples, and leave the rest as it was."""

    def evaluate(
        self,
        model: EvaluatedModel,
        data: Source,
        train: Source | None,
        n: int | None,
        options: TaskOptions,
    ) -> Report:
        """Return the report of `Model.evaluate`: by default, from `create_evaluator`'s metrics."""
        return compare_with_data(model, data, train, n)

    def create_evaluator(self, options: TaskOptions, device: Device) -> Evaluator:
        """Return the metrics by which `evaluate` compares samples with real data."""
        raise InputError(f"There is no evaluation for {self.codec.describe()}.")

    # Writing

    @abstractmethod
    def list_suffixes(self) -> tuple[str, ...]:
        """Return the formats that `write` makes, first that of previews. "" is a directory."""

    @abstractmethod
    def write(self, parts: Iterable[Samples], count: int, path: Path) -> None:
        """Save `count` samples, part by part, in the format that the path's suffix names.

        The path is a temporary one from `write_atomically`: a new file, or an empty directory.
        """


type AnyModality = Modality[Any]
