"""The codec that standardizes arrays for Gaussian diffusion."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from backdrift.data.arrays.layout import Layout
from backdrift.data.dataset import Values, iterate_chunks, sample_examples
from backdrift.gaussian import Levels
from backdrift.modalities.arrays import value_ranges
from backdrift.modalities.arrays.codec import ArrayCodec
from backdrift.modalities.arrays.point_masses import PointMasses
from backdrift.runtime.errors import require
from backdrift.runtime.randomness import RandomStream

MAX_SAMPLED_VALUES = 2**21
MIN_SAMPLED_EXAMPLES = 8
MIN_POSITION_MEAN_EXAMPLES = 20
MIN_MEAN_VARIANCE_RATIO = 3


@dataclass(frozen=True, eq=False)
class ScaledArrayCodec(ArrayCodec):
    """Numbers shifted and scaled to about unit variance, for Gaussian diffusion.

    Attributes:
        mean, scale, low, high: Float64, in the user's units; each broadcasts against an encoded
            example. The training data lies between low and high.
        is_integer: Whether every value is an integer.
        margins: How far samples may lie below low and above high, shape (2, *low.shape).
        mass_locations, mass_gaps, has_density: The fields of `PointMasses`, if there are any.
            `mean` and `scale` apply once those are separated.
    """

    mean: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor
    is_integer: bool
    margins: Tensor | None = None
    mass_locations: Tensor | None = None
    mass_gaps: Tensor | None = None
    has_density: Tensor | None = None

    @classmethod
    def fit(cls, values: Values, layout: Layout) -> Self:
        """Standardize each channel by the data's own statistics."""
        low, high = value_ranges.find_range(values, layout)
        if np.dtype(layout.dtype).kind != "f" or all(
            (chunk == chunk.round()).all() for chunk in iterate_chunks(values)
        ):
            return cls(layout, *_compute_moments(values, layout, None), low, high, is_integer=True)
        count = max(MIN_SAMPLED_EXAMPLES, MAX_SAMPLED_VALUES // math.prod(layout.shape))
        sample = _to_tensor(sample_examples(values, count), layout)
        masses = PointMasses.from_sample(sample)
        margins = value_ranges.estimate_margins(values, layout)
        codec = cls(
            layout,
            *_compute_moments(values, layout, masses),
            low,
            high,
            is_integer=False,
            margins=margins,
        )
        if masses is None:
            return codec
        # A point mass at an end of the range is a limit, such as a sensor's saturation.
        ends = torch.stack([low, high]).reshape(2, -1, 1)
        is_limit = (ends == masses.locations).any(2).reshape(margins.shape)
        codec = replace(
            codec,
            margins=margins.masked_fill(is_limit, 0),
            mass_locations=masses.locations,
            mass_gaps=masses.gaps,
            has_density=masses.has_density,
        )
        return codec._extend_support(values)

    @classmethod
    def from_range(cls, layout: Layout, low: float, high: float, is_integer: bool = True) -> Self:
        """Map [low, high] to [-1, 1], as most published image models do."""
        return cls(
            layout,
            mean=torch.tensor((low + high) / 2, dtype=torch.float64),
            scale=torch.tensor((high - low) / 2 or 1, dtype=torch.float64),
            low=torch.tensor(low, dtype=torch.float64),
            high=torch.tensor(high, dtype=torch.float64),
            is_integer=is_integer,
        )

    def without_position_means(self) -> Self:
        """Return the codec that has one mean for each channel, and so takes images of any size."""
        means = self.mean.flatten(1)
        shape = self.scale.shape
        variance = self.scale**2 + means.var(1, correction=0).view(shape)
        return replace(self, mean=means.mean(1).view(shape), scale=variance.sqrt())

    def extend_range(self, values: np.ndarray, gaps: np.ndarray) -> Self:
        """Return the codec that can decode the observed values, and a gap's values near them.

        Args:
            values: Shape (batch, *layout.shape).
            gaps: True where a value is not observed, of the same shape.
        """
        return self.cover_values(np.where(gaps, np.nan, values), extrapolate=not self.is_integer)

    def cover_values(self, values: np.ndarray, extrapolate: bool) -> Self:
        """Return the codec whose range includes `values`, except any NaN.

        Args:
            values: Shape (batch, *layout.shape).
            extrapolate: Widen the margin at each end where `values` exceed the current range.
        """
        new_low, new_high = value_ranges.find_range(values, self.layout)
        low = torch.fmin(self.low, new_low)
        high = torch.fmax(self.high, new_high)
        margins = self.margins
        if extrapolate:
            # The training data gives no bound on values that are outside its range.
            is_exceeded = torch.stack([low < self.low, high > self.high])
            margins = torch.where(is_exceeded, high - low, 0 if margins is None else margins)
        return replace(self, low=low, high=high, margins=margins)._extend_support(values)

    def _extend_support(self, values: Values) -> Self:
        if (masses := self._point_masses) is None:
            return self
        for chunk in iterate_chunks(values):
            masses = masses.extend_support(_to_tensor(chunk, self.layout))
        return replace(self, has_density=masses.has_density)

    @property
    def _point_masses(self) -> PointMasses | None:
        if self.mass_locations is None or self.mass_gaps is None or self.has_density is None:
            return None
        return PointMasses(self.mass_locations, self.mass_gaps, self.has_density)

    def get_dtype_range(self) -> tuple[float, float]:
        """Return the range of a dtype of up to 16 bits; otherwise an infinite range."""
        dtype = np.dtype(self.layout.dtype)
        if dtype.kind in "iu" and dtype.itemsize <= 2:
            return np.iinfo(dtype).min, np.iinfo(dtype).max
        return (0, 1) if dtype.kind == "b" else (-math.inf, math.inf)

    def get_levels(self) -> Levels | None:
        """Return the encoded values that integer data can take; None for other data."""
        low, high = ((end - self.mean) / self.scale for end in self.get_dtype_range())
        return Levels(1 / self.scale, low, high) if self.is_integer else None

    def get_value_range(self) -> tuple[float, float]:
        return float(self.low.min()), float(self.high.max())

    @property
    def is_density(self) -> bool:
        return not self.is_integer

    @property
    def has_fixed_encoding(self) -> bool:
        return self._point_masses is None

    def validate_values(self, values: np.ndarray) -> None:
        low, high = self.get_dtype_range()
        if self.is_integer and values.dtype.kind == "f":
            require(
                (values == values.round()).all(),
                f"The model takes integers ({self.layout.dtype}), but the data has fractions.",
            )
        require(
            low <= values.min() and values.max() <= high,
            f"The model takes values from {low} to {high}, but the data has others.",
        )

    def encode(self, values: np.ndarray, rng: RandomStream | None = None) -> Tensor:
        x = _to_tensor(values, self.layout)
        if masses := self._point_masses:
            x = masses.separate_values(x, None if rng is None else rng.normal(x))
        return ((x - self.mean) / self.scale).float()

    def decode(self, x: Tensor) -> np.ndarray:
        require(x.isfinite().all(), "The network gave NaN or infinity, so there are no samples.")
        values = x.cpu().double() * self.scale + self.mean
        if masses := self._point_masses:
            values = masses.restore_values(values)
        values = values.clamp(
            *value_ranges.compute_bounds(self.low, self.high, self.margins, self.layout.dtype)
        )
        return self.layout.from_network((values.round() if self.is_integer else values).numpy())

    def compute_encoding_cost(self, values: np.ndarray, x: Tensor) -> Tensor:
        """Return the log-Jacobian of the scaling, plus the log-density of the dequantization."""
        if self.is_integer:
            return super().compute_encoding_cost(values, x)
        cost = self.scale.log().expand(self.encoded_shape).sum().expand(len(x))
        if masses := self._point_masses:
            separated = x.cpu().double() * self.scale + self.mean
            return cost + masses.compute_noise_log_density(
                _to_tensor(values, self.layout), separated
            )
        return cost


def _to_tensor(values: np.ndarray, layout: Layout) -> Tensor:
    return torch.from_numpy(np.array(layout.to_network(values), dtype=np.float64, order="C"))


def _compute_moments(
    values: Values, layout: Layout, masses: PointMasses | None
) -> tuple[Tensor, Tensor]:
    """Return the mean and the scale of each channel, after any point masses are separated."""

    def prepare_chunk(chunk: np.ndarray) -> np.ndarray:
        if masses is None:
            return layout.to_network(chunk)
        return masses.separate_values(_to_tensor(chunk, layout)).numpy()

    origin = prepare_chunk(values[:1]).astype(np.float64)
    total, squares = np.zeros((2, *layout.network_shape))
    for chunk in iterate_chunks(values):
        offsets = prepare_chunk(chunk) - origin  # Sums about one example avoid cancellation.
        total += offsets.sum(0)
        squares += np.square(offsets).sum(0)
    over_positions = {"axis": tuple(range(1, layout.axis_count + 1)), "keepdims": True}
    mean = origin[0] + total / len(values)
    variance = (squares / len(values) - (total / len(values)) ** 2).mean(**over_positions)
    mean_variance = mean.var(**over_positions)
    # A per-position mean is subtracted only if it dominates the variance, as in spectra.
    # Otherwise it would turn a constant background into a pattern that must be learned.
    is_mean_minor = (mean_variance < MIN_MEAN_VARIANCE_RATIO * variance).all()
    if len(values) < MIN_POSITION_MEAN_EXAMPLES or variance.min() <= 0 or is_mean_minor:
        mean = mean.mean(**over_positions)
        variance = variance + mean_variance
    scale = np.where(variance > 0, np.sqrt(variance.clip(0)), 1)
    return torch.from_numpy(mean), torch.from_numpy(scale)
