"""Images, signals and vectors as a modality."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
from PIL.Image import Image
from torch import nn

from backdrift.categorical import CategoricalDiffusion
from backdrift.data.arrays.layout import Layout
from backdrift.data.codec import Samples
from backdrift.data.dataset import Dataset, Values
from backdrift.data.images import pictures
from backdrift.data.sources import Source
from backdrift.evaluation.evaluator import Evaluator
from backdrift.gaussian import GaussianDiffusion
from backdrift.modalities import categorical_design
from backdrift.modalities.arrays import (
    classifier_design,
    ddpm_preset,
    filling,
    gaussian_design,
    images,
    reading,
    residuals,
    writing,
)
from backdrift.modalities.arrays.codec import ArrayCodec
from backdrift.modalities.arrays.fields import ArrayField, ImageField
from backdrift.modalities.arrays.scaled_arrays import ScaledArrayCodec
from backdrift.modalities.arrays.support import fit_support
from backdrift.modalities.arrays.symbol_arrays import SymbolArrayCodec
from backdrift.modalities.base import Modality, TaskOptions
from backdrift.modalities.design import ClassifierDesign, Design, Job
from backdrift.networks.residual_unet import ResidualUNet
from backdrift.process import Process
from backdrift.run_config import ProcessConfig
from backdrift.runtime.errors import require
from backdrift.runtime.randomness import Device, RandomStream
from backdrift.sampling.pipeline import SamplingPipeline
from backdrift.serialization.components import Component
from backdrift.settings import Settings
from backdrift.training.objectives import Objective
lazy from backdrift.modalities.arrays.evaluator import ArrayEvaluator


def is_categorical(settings: Settings) -> bool:
    """Return whether the settings ask for a model of symbols."""
    return settings.process not in (None, "gaussian") or settings.preset == "d3pm"


def fit_codec(values: Values, layout: Layout, settings: Settings) -> ArrayCodec:
    """Return the codec that suits these examples and the requested process."""
    if is_categorical(settings):
        return SymbolArrayCodec.fit(values, layout)
    if settings.preset == "ddpm":
        return ddpm_preset.fit_codec(values, layout)
    return ScaledArrayCodec.fit(values, layout)


class ArrayModality(Modality[ArrayCodec]):
    """Arrays of one shape: standardized for a Gaussian process, or symbols for a categorical."""

    components = (
        Component("scaled_array_codec", ScaledArrayCodec),
        Component("symbol_array_codec", SymbolArrayCodec),
        Component("layout", Layout),
        Component("residual_unet", ResidualUNet),
        Component("array_field", ArrayField),
        Component("image_field", ImageField),
    )
    kinds = frozenset({"images", "array"})
    setting_names = frozenset({"axes", "size", "flip"})
    option_names = frozenset({"mask", "features"})

    @classmethod
    def fit(
        cls, source: Source, settings: Settings, validation_source: Source | None
    ) -> tuple[Self, Dataset]:
        dataset, layout, palette = reading.read_training_examples(
            source, settings, is_categorical(settings)
        )
        return cls(replace(fit_codec(dataset.values, layout, settings), palette=palette)), dataset

    def read(self, source: Source, split: str = "test") -> Dataset:
        return reading.read_examples(self.codec, source, split)

    def read_for_tuning(self, source: Source, settings: Settings) -> tuple[Self, Dataset]:
        """Keep the scaling that the network knows, and let samples reach the new data's range."""
        dataset = self.read(source, "train")
        if isinstance(self.codec, ScaledArrayCodec):
            return type(self)(self.codec.cover_values(dataset.values, extrapolate=False)), dataset
        return self, dataset

    def validate_values(self, values: np.ndarray) -> None:
        self.codec.validate_values(values)

    @property
    def can_flip(self) -> bool:
        return self.codec.layout.is_image

    def design_model(self, job: Job) -> Design:
        if isinstance(self.codec, ScaledArrayCodec):
            return gaussian_design.design_gaussian_model(self.codec, job)
        return categorical_design.design_categorical_model(self.codec, job, self.can_flip)

    def create_objective(self, network: nn.Module, process: Process) -> Objective:
        if isinstance(network, ResidualUNet):
            return residuals.ResidualObjective(network, process)
        return super().create_objective(network, process)

    def design_classifier(self, process: Process, job: Job) -> ClassifierDesign:
        if isinstance(process, CategoricalDiffusion):
            return categorical_design.design_categorical_classifier(
                self.codec, process.kernel.states, job
            )
        assert isinstance(self.codec, ScaledArrayCodec) and isinstance(process, GaussianDiffusion)
        return classifier_design.design_classifier(self.codec, process, job)

    def adapt_process(self, process: ProcessConfig, job: Job) -> ProcessConfig:
        """Refit any support to the new data, whose values the old support may lack."""
        if not isinstance(process, GaussianDiffusion) or process.support is None:
            return process
        assert isinstance(self.codec, ScaledArrayCodec)
        support, log_prior = fit_support(self.codec, job.values)
        return replace(process, support=support, support_log_prior=log_prior)

    def configure_pipeline(
        self, pipeline: SamplingPipeline, field_names: Collection[str]
    ) -> SamplingPipeline:
        network = pipeline.network
        if not isinstance(network, ResidualUNet) or not network.channel_specs.keys() <= set(
            field_names
        ):
            return pipeline
        assert isinstance(pipeline.process, GaussianDiffusion)
        config = residuals.focus_sampling(
            pipeline.sampler_config, pipeline.process, network.residual_scale
        )
        return replace(pipeline, sampler_config=config)

    def fill(
        self, pipeline: SamplingPipeline, source: Source, rng: RandomStream, options: TaskOptions
    ) -> Samples:
        return filling.fill_examples(pipeline, self.codec, source, options.mask)

    def create_evaluator(self, options: TaskOptions, device: Device) -> Evaluator:
        return ArrayEvaluator(self.codec, options.features, device)

    def list_suffixes(self) -> tuple[str, ...]:
        return writing.list_suffixes(self.codec)

    def write(self, parts: Iterable[Samples], count: int, path: Path) -> None:
        writing.write_samples(self.codec, parts, count, path)

    def draw_samples(self, samples: np.ndarray) -> Image:
        """Draw a result of `sample` or `fill` as a grid of 8-bit images."""
        require(
            images.is_drawable(self.codec),
            f"Only images of 1 to 4 channels can be drawn, not {self.codec.describe()}.",
        )
        return pictures.draw_grid(images.convert_to_8_bit(self.codec, samples))
