"""Resolve a request's labels and classifier."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from backdrift.conditioning import Condition
from backdrift.data.conditions import ConditionCodec, Label
from backdrift.network_protocol import Network
from backdrift.run_config import ClassifierConfig, ModelConfig, load_network
from backdrift.runtime.errors import InputError, require
from backdrift.sampling.pipeline import SamplingPipeline
from backdrift.serialization.run_directory import RunDirectory


class TrainedClassifier(nn.Module):
    """Returns log p(label | x_t), shape (batch,), when called as `(x, time, labels)`.

    Attributes:
        labels: The names of its classes.
        guidance: Its default scale.
    """

    def __init__(self, network: nn.Module, config: ClassifierConfig) -> None:
        super().__init__()
        self.network: Network = network.eval()
        self.labels = list(config.labels)
        self.guidance = config.guidance

    def forward(self, x: Tensor, time: Tensor, labels: Tensor) -> Tensor:
        return self.network(x, time, labels)


def with_classifier(
    pipeline: SamplingPipeline,
    config: ModelConfig,
    classifier: str | Path | Network,
    label: Label | None,
) -> SamplingPipeline:
    """Return the pipeline that `classifier`, a run directory or a function, guides to `label`."""
    if isinstance(classifier, str | Path):
        loaded = _load_classifier(Path(classifier).expanduser(), config)
        classifier = loaded.to(pipeline.device).requires_grad_(False)
    sampler_config = pipeline.sampler_config
    # A user's own function may declare the two attributes of a `TrainedClassifier`.
    if sampler_config.guidance is None:
        sampler_config = replace(sampler_config, guidance=getattr(classifier, "guidance", None))
    if class_names := tuple(getattr(classifier, "labels", ())):
        require(label is not None, f"A classifier needs a `label`: {', '.join(class_names)}.")
        condition = ConditionCodec(class_names).encode_label(label)
    elif label is None or np.asarray(label).dtype.kind in "UO":
        condition = config.conditions.encode_label(label)
    else:  # The function defines the class indices.
        condition = Condition.from_tensors(label=torch.as_tensor(np.atleast_1d(label)))
    return replace(
        pipeline, sampler_config=sampler_config, condition=condition, classifier=classifier
    )


def _load_classifier(directory: Path, model_config: ModelConfig) -> TrainedClassifier:
    saved = RunDirectory(directory).read_model()
    config = saved.config
    if (
        not isinstance(config, ClassifierConfig)
        or config.compatibility_id != model_config.compatibility_id
    ):
        raise InputError(f"{directory} is not a classifier for this model. Train one for it.")
    return TrainedClassifier(load_network(config.network, saved.tensors, directory), config)
