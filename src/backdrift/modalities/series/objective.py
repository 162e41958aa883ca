"""The training loss of a model of series."""

import torch
from torch import Tensor
from torch.nn import functional as F

from backdrift.conditioning import NetworkCondition
from backdrift.modalities.series.codec import SeriesCodec, Targets
from backdrift.modalities.series.residuals import ResidualMap
from backdrift.network_protocol import Network
from backdrift.networks.series import NO_SYMBOL, SeriesInputs, SeriesNetwork
from backdrift.process import Process
from backdrift.runtime.randomness import RandomStream
from backdrift.training.objectives import Batch, DiffusionObjective

SHORT_SPAN_FRACTION = 0.25
OWN_SHIFT_WEIGHT = 5.0
JOINT_SHIFT_WEIGHT = 20.0
SYMBOL_WEIGHT = 10.0
"""The medians and the symbols come first, since the spread is easy to learn and overfits first."""


class SeriesObjective(DiffusionObjective):
    """The loss of the symbols and of the `ResidualMap`, and the denoising loss of its latents.

    In evaluation mode the numbers get their CRPS instead, since a likelihood would select the
    checkpoint by a few outliers.
    """

    network: SeriesNetwork

    def __init__(self, network: SeriesNetwork, process: Process, codec: SeriesCodec) -> None:
        super().__init__(network, process)
        self.field_sizes = list(codec.field_sizes)
        self.horizon = codec.horizon

    def compute_loss(
        self, network: Network, batch: Batch, condition: NetworkCondition | None, rng: RandomStream
    ) -> Tensor:
        fields = torch.split(batch.x, self.field_sizes, dim=2)
        inputs = SeriesInputs(*fields[: len(SeriesInputs._fields)])
        targets = Targets(*fields[len(inputs) :])
        context = self.network.encode(inputs)
        count = (targets.is_target.sum() + (targets.symbols != NO_SYMBOL).sum()).clamp(min=1)
        total = context.new_zeros(())
        if self.network.symbols is not None:
            nll, context = self.network.symbols(context, targets.symbols.long())
            total = nll.sum() * (SYMBOL_WEIGHT if self.network.training else 1)
        if not self.network.channel_count:
            return total / count

        horizon = slice(-self.horizon, None)
        last_inputs = SeriesInputs(*(field[:, horizon] for field in inputs))
        last_targets = Targets(*(field[:, horizon] for field in targets))
        own = self.network.predict_own_corrections(last_inputs)
        if self.network.training:
            alone = self.network.append_tails(own, last_inputs.lead)
            own_map = _create_map(alone, last_targets, last_inputs.lead > 0)
            total = total + own_map.compute_fitting_loss(last_targets.residuals, OWN_SHIFT_WEIGHT)
        joint = self.network.predict_joint_corrections(
            context, inputs.gains, inputs.lead, targets.is_reserved.bool()
        )
        corrections = joint + F.pad(own.detach(), (0, 0, 0, 0, joint.shape[1] - self.horizon, 0))
        corrections = self.network.append_tails(corrections, inputs.lead)
        residual_map = _create_map(corrections, targets, True)
        if not self.network.training:
            return (total + residual_map.compute_crps(targets.residuals).sum()) / count
        total = total + residual_map.compute_fitting_loss(targets.residuals, JOINT_SHIFT_WEIGHT)
        # The denoiser is convolutional, so the last steps teach it enough.
        return total / count + self._compute_denoising_loss(
            network,
            context[:, horizon].detach(),
            corrections[:, horizon].detach(),
            last_targets,
            rng,
        )

    def _compute_denoising_loss(
        self,
        network: Network,
        context: Tensor,
        corrections: Tensor,
        targets: Targets,
        rng: RandomStream,
    ) -> Tensor:
        """Denoise one horizon, or only its first steps, as a short forecast or a score does."""
        fractions = (rng.uniform((len(context), 1, 1)) / SHORT_SPAN_FRACTION).clamp(max=1) ** 3
        steps = torch.arange(self.horizon, device=fractions.device)[:, None]
        is_drawn = targets.is_target.bool() & (steps <= fractions * self.horizon).to(context.device)
        residual_map = ResidualMap.create(corrections, targets.correlations, is_drawn)
        latents, _ = residual_map.encode(targets.residuals)
        condition = self.network.create_condition(context, is_drawn)
        return self.process.loss(network, latents, condition, loss_mask=is_drawn, seed=rng)


def _create_map(corrections: Tensor, targets: Targets, mask: Tensor | bool) -> ResidualMap:
    return ResidualMap.create(corrections, targets.correlations, targets.is_target.bool() & mask)
