"""Draw, estimate and score the unknown values of windows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from backdrift.modalities.series.codec import SeriesCodec
from backdrift.modalities.series.datasets import Windows
from backdrift.modalities.series.residuals import ResidualMap
from backdrift.modalities.series.solver import VelocitySolver
from backdrift.network_protocol import evaluation_mode
from backdrift.networks.series import NO_SYMBOL, SeriesInputs, SeriesNetwork
from backdrift.process import run_to_end
from backdrift.runtime.errors import require
from backdrift.runtime.randomness import RandomStream
from backdrift.sampler_config import SamplingInputs
from backdrift.sampling.pipeline import SamplingPipeline

BATCH_STEPS = 2**15
"""The steps of all windows in one batch on a CPU, for up to `BATCH_CHANNELS` channels."""

BATCH_CHANNELS = 16
ACCELERATOR_BATCH_FACTOR = 16


class _Encoding(NamedTuple):
    """What all draws from a span of some windows share. `mean` and `std` stay on the CPU."""

    context: Tensor
    own_corrections: Tensor
    gains: Tensor
    lead: Tensor
    correlation: Tensor
    mean: Tensor
    std: Tensor


def select_solver(pipeline: SamplingPipeline) -> SamplingPipeline:
    """Return the pipeline with the default sampler of series, unless it names another."""
    config = pipeline.sampler_config
    return replace(
        pipeline, sampler_config=replace(config, sampler=config.sampler or VelocitySolver())
    )


class Predictor:
    """A model of series, with the options of one request."""

    def __init__(self, codec: SeriesCodec, pipeline: SamplingPipeline) -> None:
        assert isinstance(pipeline.network, SeriesNetwork)
        config = pipeline.sampler_config
        require(
            config.guidance is None and pipeline.classifier is None and pipeline.noise is None,
            "`guidance`, `classifier` and `noise` do not apply to a series.",
        )
        self.codec = codec
        self.pipeline = pipeline
        self.network = pipeline.network
        self.device = pipeline.device
        config = select_solver(pipeline).sampler_config
        self.plan = pipeline.process.plan_sampling(config, (), is_filling=False)

    def choose_batch_size(self, step_count: int) -> int:
        """Return the user's `batch_size`, or else one for items of `step_count` steps."""
        if self.pipeline.batch_size is not None:
            return self.pipeline.batch_size
        size = BATCH_STEPS * BATCH_CHANNELS // max(self.codec.layout.column_count, BATCH_CHANNELS)
        if torch.device(self.device).type != "cpu":
            size *= ACCELERATOR_BATCH_FACTOR
        return max(1, size // step_count)

    def map_batches[Result](
        self, function: Callable[[slice], Result], count: int, step_count: int, description: str
    ) -> Iterator[Result]:
        """Yield `function(rows)` for batches of `count` items, each of `step_count` steps."""
        pipeline = replace(self.pipeline, batch_size=self.choose_batch_size(step_count))
        return pipeline.map_batches(function, count, description)

    @torch.no_grad()
    def draw(
        self, windows: Windows, span: slice, rng: RandomStream | None, draw_count: int = 1
    ) -> np.ndarray:
        """Return the channels in `span`, with every NaN replaced.

        Args:
            rng: Has one row for each draw. With None, a number gets its median and a symbol its
                likeliest value.
            draw_count: The consecutive draws for each window.

        Returns:
            Shape (len(windows) · draw_count, steps, channels).
        """
        layout = self.codec.layout

        def repeat_rows(tensor: Tensor) -> Tensor:
            return tensor.repeat_interleave(draw_count, dim=0)

        encoding = _Encoding(*map(repeat_rows, self._encode(windows, span)))
        context = encoding.context
        values = torch.from_numpy(windows.values)
        has_negatives = repeat_rows((values[..., layout.number_indices] < 0).any(1, keepdim=True))
        values = repeat_rows(values[:, span])
        symbols = layout.extract_symbols(values)
        if self.network.symbols is not None:
            is_unknown = (symbols == NO_SYMBOL).to(self.device)
            quantiles = None if rng is None else rng.uniform(symbols.shape).float().to(self.device)
            drawn, context = self.network.symbols.draw(context, is_unknown, quantiles)
            symbols = drawn.cpu()
        is_target = values[..., layout.number_indices].isnan()
        has_flag = torch.tensor(layout.has_zero_flag, dtype=torch.bool)
        is_target[..., has_flag] &= symbols[..., len(layout.category_indices) :] == 0
        residual_map = self._create_map(encoding, context, is_target)
        residuals = residual_map.shift
        if rng is not None and is_target.any():
            condition = self.network.create_condition(context, residual_map.is_target)
            inputs = SamplingInputs(tuple(is_target.shape), rng, self.device, condition)
            network = self.pipeline.prepare_network(self.pipeline.precision)
            residuals = residual_map.decode(run_to_end(self.plan.run(network, inputs)))
        numbers = encoding.mean + encoding.std * residuals.cpu()
        require(
            numbers.isfinite().all(), "The network gave NaN or infinity, so there are no samples."
        )
        known = values[..., layout.channel_indices].numpy()
        return np.where(np.isnan(known), layout.join_values(numbers, symbols, has_negatives), known)

    @torch.no_grad()
    def prepare_scoring(self, windows: Windows, rng: RandomStream) -> tuple[Tensor, Tensor, Tensor]:
        """Predict the first step of each window's horizon from the steps before it.

        Returns:
            That step's latents, their condition, and its nats if those latents were white noise.
        """
        layout = self.codec.layout
        origin = self.codec.context_length
        span = slice(origin, origin + 1)
        targets = torch.from_numpy(windows.values[:, span].copy())
        windows.values[:, origin:, layout.channel_indices] = np.nan
        encoding = self._encode(windows, span)
        context = encoding.context
        nats = torch.zeros(len(windows), dtype=torch.float64)
        if self.network.symbols is not None:
            nll, context = self.network.symbols(
                context, layout.extract_symbols(targets).to(self.device)
            )
            nats += nll[:, 0].cpu()
        residuals = self.codec.compute_residuals(targets, encoding.mean, encoding.std, rng)
        is_target = residuals.isfinite()
        residual_map = self._create_map(encoding, context, is_target)
        latents, log_jacobian = residual_map.encode(residuals.nan_to_num(0).to(self.device))
        log_units = encoding.std.log() - layout.precision.where(layout.precision > 0, 1).log()
        terms = (latents.square() + math.log(2 * math.pi)) / 2 + log_jacobian
        nats += (terms.cpu() + log_units).where(is_target, 0).sum((1, 2))
        return latents, self.network.create_condition(context, residual_map.is_target), nats

    def _encode(self, windows: Windows, span: slice) -> _Encoding:
        inputs, estimate = self.codec.prepare_inputs(windows)
        inputs = SeriesInputs(*(field.to(self.device) for field in inputs))
        with evaluation_mode(self.network):
            context = self.network.encode(inputs, span.start)
        inputs = SeriesInputs(*(field[:, span] for field in inputs))
        std = estimate.std[:, span]
        if windows.max_scales is not None:
            limits = torch.from_numpy(windows.max_scales)[:, None]
            std = std * (limits / estimate.scale).clamp(max=1)
        return _Encoding(
            context[:, : span.stop - span.start],
            self.network.predict_own_corrections(inputs),
            inputs.gains,
            inputs.lead,
            estimate.correlation[:, span].to(self.device),
            estimate.mean[:, span],
            std,
        )

    def _create_map(self, encoding: _Encoding, context: Tensor, is_target: Tensor) -> ResidualMap:
        joint = self.network.predict_joint_corrections(context, encoding.gains, encoding.lead)
        corrections = self.network.append_tails(encoding.own_corrections + joint, encoding.lead)
        return ResidualMap.create(corrections, encoding.correlation, is_target.to(self.device))
