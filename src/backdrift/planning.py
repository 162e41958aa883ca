"""Parse the keywords of `sample` and `fill` into a pipeline, a request and a generation."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from backdrift.data.conditions import Label
from backdrift.data.dataset import Values
from backdrift.data.sources import Source
from backdrift.gaussian import GaussianDiffusion
from backdrift.generation import Accept, Generation, count_samples
from backdrift.modalities.base import AnyModality, TaskOptions, Where
from backdrift.network_protocol import Network
from backdrift.pairing.request import Prompt, Request, read_request
from backdrift.process import Process
from backdrift.run_config import ModelConfig
from backdrift.runtime.distributed import DistributedContext
from backdrift.runtime.errors import require
from backdrift.runtime.randomness import draw_seed
from backdrift.sampler_config import SamplerConfig, SamplerOptions
from backdrift.sampling.guidance import with_classifier
from backdrift.sampling.pipeline import SamplingPipeline
from backdrift.sampling.solver_store import SolverStore
from backdrift.settings import Precision


class GenerationOptions(SamplerOptions, total=False):
    """The keywords of `sample` and `fill`, besides those of `SamplerOptions`.

    Attributes:
        seed: The same seed gives the same samples, in parts and batches of any size.
        label: A class for all samples, or one for each. By default `sample` draws classes as often
            as they occurred in training.
        condition: In any form that `train` takes, with one row for all samples or one for each.
        prompt: The model's text: one for all samples, or one for each.
        where: Values of conditions, or of a table's columns: a value or a list of alternatives
            under each name, or texts such as `["sex=Female", "age>=30"]`.
        classifier: A directory from `train_classifier`, or a function `log_prob(x, time, labels)`
            of noisy encoded data, shape (batch,), to guide by.
        noise: For real values: x_T of each sample, instead of a fresh draw.
        batch_size: The most examples in one network call.
        precision: By default the fastest that is safe.
    """

    seed: int | None
    label: Label | None
    condition: Source | None
    prompt: Prompt | None
    where: Where | None
    classifier: str | Path | Network | None
    noise: Tensor | np.ndarray | None
    batch_size: int | None
    precision: Precision | None


class SampleOptions(GenerationOptions, total=False):
    """The keywords of `sample`, besides those of `GenerationOptions`.

    Attributes:
        prefix: For text: how each sample starts.
        length: For text: each sample's length in symbols.
        accept: Called with each sample. One that it rejects is drawn again.
    """

    prefix: str | None
    length: int | None
    accept: Accept | None


@dataclass(frozen=True)
class Planner:
    """The parts of a model that a call needs, under the names that `Model` gives them."""

    config: ModelConfig
    modality: AnyModality
    process: Process
    network: nn.Module
    directory: Path | None
    distributed_context: DistributedContext

    def create_pipeline(self, options: GenerationOptions) -> SamplingPipeline:
        """Parse the keywords of a request."""
        for name in options:
            require(name in GenerationOptions.__annotations__, f"There is no option `{name}` here.")
        sampler_options = {field.name: options.get(field.name) for field in fields(SamplerConfig)}
        seed = options.get("seed")
        noise = options.get("noise")
        pipeline = SamplingPipeline(
            self.config.codec,
            self.process,
            self.network,
            self.distributed_context,
            seed=self.distributed_context.gather(draw_seed())[0] if seed is None else seed,
            sampler_config=SamplerConfig(**sampler_options),  # type: ignore[arg-type]
            batch_size=options.get("batch_size"),
            precision=options.get("precision"),
            condition_size=self.config.conditions.count_values(),
            noise=None if noise is None else torch.as_tensor(noise).float(),
        )
        label = options.get("label")
        if (classifier := options.get("classifier")) is not None:
            return with_classifier(pipeline, self.config, classifier, label)
        return replace(pipeline, condition=self.config.conditions.encode_label(label))

    def plan_generation(
        self,
        n: int | None,
        draws: int | None,
        options: SampleOptions,
        columns: Mapping[str, Values] | None = None,
    ) -> Generation:
        """Parse the keywords of `sample`. `columns` are prepared values of condition fields."""
        request, where = self.read_request(options)
        request = replace(request, columns=columns) if columns else request
        task_options = TaskOptions(
            options.pop("prefix", None), options.pop("length", None), where or None
        )
        accept = options.pop("accept", None)
        require(
            accept is None or not self.modality.has_grouped_rows,
            "`accept` does not apply to samples of several rows. Filter the result instead.",
        )
        pipeline = self.create_pipeline(options)
        # The solvers of a model with conditions were fitted to conditional paths.
        if not (self.config.conditions.fields and request.is_empty):
            pipeline = self._select_solver(pipeline)
        pipeline = self.modality.configure_pipeline(pipeline, request.columns)
        has_source = options.get("condition") is not None
        count = count_samples(n, draws, pipeline, request, has_source)
        task_options = self.modality.parse_options(task_options)
        return Generation(self.modality, pipeline, request, task_options, count, accept)

    def read_request(
        self, options: GenerationOptions, data: Source = None
    ) -> tuple[Request, Where]:
        """Return the conditions in `options` and in `data`, and the rest of `where`."""
        request, where = read_request(
            self.config,
            self.modality,
            data,
            condition=options.get("condition"),
            prompt=options.get("prompt"),
            where=options.get("where"),
        )
        require(
            request.is_empty or options.get("classifier") is None,
            "`condition`, `prompt` and `where` do not apply with a `classifier`.",
        )
        return request, where

    def _select_solver(self, pipeline: SamplingPipeline) -> SamplingPipeline:
        if not isinstance(self.process, GaussianDiffusion):
            return pipeline
        return SolverStore(self.process, self.network, self.directory).apply_to(pipeline)
