"""The codec for series: from windows of a table's values to the network's inputs, and back."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from backdrift.data.codec import Codec
from backdrift.modalities.series.datasets import Anchors, Windows
from backdrift.modalities.series.features import (
    compute_units,
    list_joint_features,
    list_level_features,
    stack_own_features,
)
from backdrift.modalities.series.layout import ColumnLayout
from backdrift.modalities.series.linear import LinearEstimate, LinearModel, Neighbors
from backdrift.modalities.series.masks import draw_masks
from backdrift.modalities.series.profiles import ProfileGroups
from backdrift.modalities.series.regressors import Regressors
from backdrift.modalities.series.times.column import TimeColumn
from backdrift.modalities.series.times.cycles import compute_waves
from backdrift.networks.series import NO_SYMBOL, SeriesInputs
from backdrift.runtime.errors import InputError
from backdrift.runtime.randomness import RandomStream

NETWORK_HARMONIC_COUNT = 2
MAX_FEATURE = 24.0
MIN_GAIN = 0.5


class Targets(NamedTuple):
    """What training predicts of some windows. Every field is float32: (batch, steps, ...).

    Attributes:
        residuals: The errors of the linear estimate, over its standard deviation.
        correlations: Those of the linear estimate.
        is_target: 1 at the residuals to predict.
        symbols: Those to predict, and `NO_SYMBOL` elsewhere.
        is_reserved: See `Windows`.
    """

    residuals: Tensor
    correlations: Tensor
    is_target: Tensor
    symbols: Tensor
    is_reserved: Tensor


@dataclass(frozen=True, eq=False)
class SeriesCodec(Codec):
    """Windows of a series, each a context and then a horizon.

    Attributes:
        layout: Every column but the time.
        time_index: Where the time stands among the source's columns.
        season: The steps in the shortest cycle; 1 if there is none.
        means, stds: Of each numeric channel in training: float64.
        training_end: The position of the first step that training did not see.
        profiles: None if there are too few entities to protect.
    """

    layout: ColumnLayout
    time: TimeColumn
    time_index: int
    regressors: Regressors
    linear: LinearModel
    season: int
    means: Tensor
    stds: Tensor
    training_end: float = 0.0
    profiles: ProfileGroups | None = None

    @property
    def window_length(self) -> int:
        return self.linear.length

    @property
    def context_length(self) -> int:
        return self.regressors.context_length

    @property
    def horizon(self) -> int:
        """The steps that are drawn together."""
        return self.window_length - self.context_length

    @property
    def key_names(self) -> tuple[str, str | None]:
        """The names of the time column and of any entity column."""
        return self.time.column.name, self.layout.table.entity_column

    @cached_property
    def field_sizes(self) -> tuple[int, ...]:
        """The size of the last axis of each field of `SeriesInputs`, then of `Targets`."""
        values = np.full((1, self.window_length, self.layout.column_count), np.nan)
        windows = Windows(values, np.zeros(values.shape[:2]), np.ones(values.shape[:2], bool))
        return tuple(field.shape[2] for field in self._encode_fields(windows, RandomStream()))

    @property
    def encoded_shape(self) -> tuple[int, ...]:
        return (self.window_length, sum(self.field_sizes))

    @property
    def is_density(self) -> bool:
        return not self.layout.precision.all()

    def describe(self) -> str:
        count = len(self.layout.channel_indices)
        channels = "1 channel" if count == 1 else f"{count} channels"
        frequency = self.time.calendar.describe()
        return f"series of {channels} {frequency}, in windows of {self.window_length}"

    def create_default_anchors(self, count: int) -> Anchors:
        """Return anchors that cover every level of the training data."""
        scale = self.linear.prior.typical.maximum(self.stds / self.linear.spread)
        rows = (self.means, scale, torch.full_like(scale, torch.nan))
        return Anchors(*(row.repeat(count, 1).numpy() for row in rows))

    def estimate_linearly(self, windows: Windows) -> LinearEstimate:
        """Return the linear estimate of the numeric channels."""
        return self.linear.estimate(
            torch.from_numpy(windows.values[..., self.layout.number_indices]),
            self.regressors.compute(windows, self.layout),
            windows.anchors or self.create_default_anchors(len(windows)),
        )

    def prepare_inputs(
        self, windows: Windows, lacks_level: Tensor | bool = False
    ) -> tuple[SeriesInputs, LinearEstimate]:
        """Return what the network is given, for windows in which every target is NaN.

        Args:
            lacks_level: Treat these windows as outside the range of the training data.
        """
        layout = self.layout
        values = torch.from_numpy(windows.values)
        count, length, _ = values.shape
        estimate = self.estimate_linearly(windows)
        symbols = layout.extract_symbols(values)
        is_known = symbols != NO_SYMBOL
        neighbors = Neighbors.find(is_known)
        earlier = neighbors.take_before(symbols).where(neighbors.has_before, NO_SYMBOL)
        later = neighbors.take_after(symbols).where(neighbors.has_after, NO_SYMBOL)
        covariates = layout.spread_static(values)
        standardized = self.regressors.standardize(covariates[..., layout.covariate_number_indices])
        is_start = np.zeros(count, bool) if windows.is_start is None else windows.is_start
        units = compute_units(self.linear, estimate)
        parts = [
            *list_joint_features(self.linear, estimate, units),
            *list_level_features(estimate, self.means, self.stds, lacks_level),
            is_known,
            standardized.nan_to_num(0),
            standardized.isnan(),
            compute_waves(self.regressors.cycles, windows.clock, NETWORK_HARMONIC_COUNT),
            torch.from_numpy(is_start)[:, None, None],
        ]
        features = torch.cat([part.float().expand(count, length, -1) for part in parts], dim=2)
        categories = covariates[..., layout.covariate_category_indices].nan_to_num(NO_SYMBOL).long()
        has_value = values[..., layout.channel_indices].isfinite().any(2, keepdim=True)
        steps = torch.arange(1, length + 1)[:, None]
        own_features = stack_own_features(
            self.linear, estimate, self.season, self.context_length
        ).flatten(2)
        inputs = SeriesInputs(
            features=_compress(features),
            symbols=torch.cat([symbols.where(is_known, earlier), later, categories], dim=2).float(),
            own_features=F.pad(_compress(own_features), (0, 0, self.context_length, 0)),
            gains=(self.linear.noise / estimate.path_std).clamp(min=MIN_GAIN) / units,
            lead=(steps - (steps * has_value).amax(1, keepdim=True)).clamp(min=0).float(),
        )
        return inputs, estimate

    def compute_residuals(
        self, values: Tensor, mean: Tensor, std: Tensor, rng: RandomStream
    ) -> Tensor:
        """Return the standardized errors of dequantized numbers; NaN at a gap or a flagged zero."""
        numbers = values[..., self.layout.number_indices]
        is_flagged = (numbers == 0) & torch.tensor(self.layout.has_zero_flag, dtype=torch.bool)
        numbers = numbers + (rng.uniform(numbers.shape) - 0.5) * self.layout.precision
        return ((numbers - mean) / std).float().masked_fill(is_flagged, torch.nan)

    def encode(self, values: np.ndarray | Windows, rng: RandomStream | None = None) -> Tensor:
        """Hide some values of each window, and return its inputs and its targets, joined."""
        assert isinstance(values, Windows)
        return torch.cat(self._encode_fields(values, rng or RandomStream()), dim=2)

    def decode(self, x: Tensor) -> None:
        raise InputError("A series is drawn window by window, by `sample`, `forecast` or `fill`.")

    def _encode_fields(self, windows: Windows, rng: RandomStream) -> list[Tensor]:
        layout = self.layout
        values = torch.from_numpy(windows.values)
        shape = (len(windows), self.window_length, len(layout.channel_indices))
        masks = draw_masks(shape, self.context_length, rng)
        is_target = torch.zeros_like(values, dtype=torch.bool)
        is_target[..., layout.channel_indices] = masks.is_target
        is_hidden = torch.zeros_like(is_target)
        is_hidden[..., layout.channel_indices] = masks.is_target | masks.is_cropped
        is_hidden[..., layout.known_indices] = masks.lacks_covariates
        visible = values.masked_fill(is_hidden, torch.nan)
        is_empty = visible[..., layout.channel_indices].isnan().all((1, 2)).numpy()
        is_start = None if windows.is_start is None else windows.is_start & is_empty
        inputs, estimate = self.prepare_inputs(
            replace(windows, values=visible.numpy(), is_start=is_start),
            masks.lacks_level[..., : len(layout.number_indices)],
        )
        targets = values.where(
            is_target & torch.from_numpy(windows.is_in_split)[..., None], torch.nan
        )
        residuals = self.compute_residuals(targets, estimate.mean, estimate.std, rng)
        is_reserved = windows.is_in_split if windows.is_reserved is None else windows.is_reserved
        fields = Targets(
            residuals.nan_to_num(0),
            estimate.correlation,
            residuals.isfinite().float(),
            layout.extract_symbols(targets).float(),
            torch.from_numpy(is_reserved).float()[..., None],
        )
        return [*inputs, *fields]


def _compress(features: Tensor) -> Tensor:
    return (features / MAX_FEATURE).tanh_().mul_(MAX_FEATURE)
