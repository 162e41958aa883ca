"""p(length | condition), from the length head of a transformer: to train, sample and score."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from backdrift.categorical import PAD
from backdrift.categorical.tensors import gather_last
from backdrift.conditioning import Condition, NetworkCondition, append_unconditional
from backdrift.modalities.text.codec import TextCodec
from backdrift.network_protocol import Network, evaluation_mode
from backdrift.networks.length_head import LengthHead
from backdrift.networks.transformer import Transformer
from backdrift.process import Process
from backdrift.runtime.randomness import RandomStream
from backdrift.sampling.pipeline import SamplingPipeline
from backdrift.training.objectives import Batch, DiffusionObjective


@dataclass(frozen=True)
class LengthModel:
    """p(n | condition) ∝ p(n) exp(head(condition)[n]), for the lengths n from 1.

    Attributes:
        log_prior: log p(n) from the training data's counts, shape (length,).
    """

    head: LengthHead
    log_prior: Tensor

    def compute_log_probabilities(self, condition: NetworkCondition) -> Tensor:
        """Return log p(n | condition), shape (batch, length), on the device of `log_prior`."""
        terms: Tensor = self.head(condition)[:, : len(self.log_prior)]
        return (terms.to(self.log_prior.device) + self.log_prior).log_softmax(1)

    def compute_nll(self, x: Tensor, condition: NetworkCondition | None) -> Tensor:
        """Return -log p(n | condition) for the length n of each padded row, shape (batch,)."""
        indices = (x != PAD).sum(1) - 1
        if condition is None:
            return -self.log_prior[indices]
        return -gather_last(self.compute_log_probabilities(condition), indices)

    @torch.no_grad()
    def compute_encoding_cost(
        self, values: np.ndarray, x: Tensor, condition: NetworkCondition | None
    ) -> Tensor:
        """Return the nats that the bound pays for the lengths, as `score_dataset` takes them."""
        with evaluation_mode(self.head):
            return self.compute_nll(x, condition)

    @torch.no_grad()
    def predict_guided(self, pipeline: SamplingPipeline, condition: Condition) -> Tensor:
        """Return p(n | condition)^γ p(n)^(1-γ), normalized, for the pipeline's guidance γ."""
        guidance = pipeline.sampler_config.guidance

        def predict_batch(rows: slice) -> Tensor:
            paired = append_unconditional(condition[rows].to(pipeline.device))
            conditional, unconditional = self.compute_log_probabilities(paired).chunk(2)
            return unconditional.lerp(conditional, 1 if guidance is None else guidance).softmax(1)

        with evaluation_mode(self.head):
            batches = pipeline.map_batches(predict_batch, len(condition), "Predicting lengths")
            return torch.cat(list(batches))


class SequenceObjective(DiffusionObjective):
    """The denoising loss plus -log p(length | condition), in nats for each token.

    Args:
        network: A transformer with a length head.
        log_prior: As for `LengthModel`.
    """

    def __init__(self, network: nn.Module, process: Process, log_prior: Tensor) -> None:
        super().__init__(network, process)
        self.log_prior = log_prior.float()

    def prepare(self, device: torch.device, use_bfloat16: bool) -> None:
        super().prepare(device, use_bfloat16)
        self.log_prior = self.log_prior.to(device)

    def compute_loss(
        self, network: Network, batch: Batch, condition: NetworkCondition | None, rng: RandomStream
    ) -> Tensor:
        head = _get_length_head(self.network)
        assert head is not None
        length_nll = LengthModel(head, self.log_prior).compute_nll(batch.x, condition)
        denoising_loss = super().compute_loss(network, batch, condition, rng)
        return denoising_loss + length_nll.sum() / (batch.x != PAD).sum()


def get_length_model(codec: TextCodec, network: nn.Module) -> LengthModel | None:
    """Return the learned model of lengths; None if the network has none, so counts must serve."""
    head = _get_length_head(network)
    if head is None or codec.length_counts is None:
        return None
    return LengthModel(head, codec.compute_length_log_prior())


def _get_length_head(network: nn.Module) -> LengthHead | None:
    return network.length_head if isinstance(network, Transformer) else None
