"""Running text and sequences as a modality."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Self

from torch import nn

from backdrift.categorical import CategoricalDiffusion
from backdrift.conditioning.encoder import get_labels
from backdrift.data.codec import Samples
from backdrift.data.conditions import ConditionCodec
from backdrift.data.dataset import Dataset
from backdrift.data.sources import Source
from backdrift.data.text import text_output
from backdrift.data.text.vocabulary import Characters, Tokens
from backdrift.evaluation.evaluator import Evaluator
from backdrift.modalities import categorical_design
from backdrift.modalities.base import Modality, TaskOptions
from backdrift.modalities.design import ClassifierDesign, Design, Job
from backdrift.modalities.text import reading
from backdrift.modalities.text.codec import TextCodec
from backdrift.modalities.text.filling import fill_texts
from backdrift.modalities.text.learned_lengths import SequenceObjective, get_length_model
from backdrift.modalities.text.lengths import count_lengths
from backdrift.modalities.text.sampling import sample_texts
from backdrift.modalities.text.splitting import split_running_text
from backdrift.process import Process
from backdrift.runtime.errors import require
from backdrift.runtime.randomness import Device, RandomStream
from backdrift.sampling.pipeline import SamplingPipeline
from backdrift.sampling.scores import Score, score_dataset
from backdrift.serialization.components import Component
from backdrift.settings import Settings
from backdrift.training.objectives import Objective
lazy from backdrift.modalities.text.evaluator import SequenceEvaluator


class TextModality(Modality[TextCodec]):
    """Strings, as characters or tokens."""

    components = (
        Component("text_codec", TextCodec),
        Component("characters", Characters),
        Component("tokens", Tokens),
    )
    kinds = frozenset({"text", "lines"})
    setting_names = frozenset({"column", "tokenizer", "window"})
    option_names = frozenset({"prefix", "length"})

    @classmethod
    def fit(
        cls, source: Source, settings: Settings, validation_source: Source | None
    ) -> tuple[Self, Dataset]:
        require(
            settings.process != "gaussian",
            "Text needs a categorical process, not `process='gaussian'`.",
        )
        codec, dataset = reading.read_for_training(source, settings, validation_source)
        return cls(codec), dataset

    def read(self, source: Source, split: str = "test") -> Dataset:
        return reading.read_dataset(self.codec, source, split)

    def read_for_tuning(self, source: Source, settings: Settings) -> tuple[Self, Dataset]:
        codec, dataset = reading.read_for_tuning(self.codec, source, settings)
        return type(self)(codec), dataset

    def read_for_scoring(self, source: Source, process: Process) -> Dataset:
        if process.can_score_gaps:
            return reading.read_with_context(self.codec, source)
        return self.read(source)

    def split(self, dataset: Dataset, hold_out: bool) -> tuple[Dataset, Dataset]:
        if self.codec.is_running_text:
            return split_running_text(self.codec, dataset, hold_out)
        return super().split(dataset, hold_out)

    def finalize_codec(self, training: Dataset, condition_codec: ConditionCodec) -> TextCodec:
        if self.codec.is_running_text:
            return self.codec
        condition = condition_codec.encode_dataset(replace(training, conditions={}))
        labels = get_labels(condition)
        class_count = len(condition_codec.labels)
        length_counts = count_lengths(training.values, labels, class_count, self.codec.length)
        return replace(self.codec, length_counts=length_counts)

    @property
    def accepts_labels(self) -> bool:
        return not self.codec.is_running_text

    def design_model(self, job: Job) -> Design:
        return categorical_design.design_categorical_model(
            self.codec, job, can_flip=False, has_lengths=not self.codec.is_running_text
        )

    def create_objective(self, network: nn.Module, process: Process) -> Objective:
        if (length_model := get_length_model(self.codec, network)) is None:
            return super().create_objective(network, process)
        return SequenceObjective(network, process, length_model.log_prior)

    def design_classifier(self, process: Process, job: Job) -> ClassifierDesign:
        assert isinstance(process, CategoricalDiffusion)
        return categorical_design.design_categorical_classifier(
            self.codec, process.kernel.states, job
        )

    def sample(
        self, pipeline: SamplingPipeline, count: int, rng: RandomStream, options: TaskOptions
    ) -> list[str]:
        prefix = options.prefix or ""
        return sample_texts(self.codec, pipeline, count, rng, prefix=prefix, length=options.length)

    def score(self, pipeline: SamplingPipeline, dataset: Dataset, exact: bool) -> Score:
        if (length_model := get_length_model(self.codec, pipeline.network)) is None:
            return super().score(pipeline, dataset, exact)
        return score_dataset(pipeline, dataset, exact, length_model.compute_encoding_cost)

    def fill(
        self, pipeline: SamplingPipeline, source: Source, rng: RandomStream, options: TaskOptions
    ) -> Samples:
        return fill_texts(self.codec, pipeline, source)

    def create_evaluator(self, options: TaskOptions, device: Device) -> Evaluator:
        return SequenceEvaluator(self.codec)

    def list_suffixes(self) -> tuple[str, ...]:
        return text_output.list_suffixes(self.codec.form, self.codec.vocabulary.characters)

    def write(self, parts: Iterable[Samples], count: int, path: Path) -> None:
        text_output.write_texts(parts, path, self.codec.is_running_text, self.codec.column)
