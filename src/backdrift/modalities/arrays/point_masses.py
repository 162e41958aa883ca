"""Find the values that real-valued data takes exactly, and separate them from its other values.

A Gaussian model puts no probability on one exact value. Each point mass therefore gets an empty
gap on both sides, and a sample within the gap decodes to it. The gap is as wide as a normal
distribution needs to give the right rate, so that the rate does not depend on fine detail.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.special import ndtr

from backdrift.data.dataset import sample_examples

MAX_POINT_MASSES = 16
"""The limit for each channel. With no more distinct values, any common value is a point mass."""

MIN_RATE = 0.01
MIN_COUNT = 10

MIN_PROMINENCE = 3
NEIGHBOR_COUNT = 4
"""A point mass is this many times as common as its neighbors, unlike a value of a rounded grid."""

MIN_GAP_STDS = 0.02
MAX_GAP_STDS = 4
GAP_ITERATIONS = 40
QUANTILE_COUNT = 1024

RADIUS_GAPS = 0.9
"""The fraction of a gap that decodes to its point mass. The rest is a margin for other values."""

NOISE_GAPS = RADIUS_GAPS / 6
"""The std of the dequantization noise, in gaps. The noise stays within the radius."""


@dataclass(frozen=True, eq=False)
class PointMasses:
    """An invertible shift of each channel's values. Methods take float64 (batch, channels, ...).

    Attributes:
        locations: Shape (channels, count), ascending and padded with infinity.
        gaps: The width on each side of each location, of the same shape.
        has_density: Whether other values occur below, between and above the locations:
            bool, shape (channels, count + 1).
    """

    locations: Tensor
    gaps: Tensor
    has_density: Tensor

    @classmethod
    def from_sample(cls, sample: Tensor) -> Self | None:
        """Return the point masses of a sample of the data, or None if it has none."""
        rows = np.sort(_to_rows(sample).numpy())
        min_count = max(MIN_COUNT, math.ceil(MIN_RATE * rows.shape[1]))
        has_repeats = (rows[:, min_count - 1 :] == rows[:, : 1 - min_count]).any(1)
        locations = np.full((len(rows), MAX_POINT_MASSES), np.inf)
        for channel in np.flatnonzero(has_repeats):
            channel_locations = _find_locations(rows[channel], min_count)
            locations[channel, : len(channel_locations)] = channel_locations
        count = int(np.isfinite(locations).sum(1).max())
        if not count:
            return None
        stds = np.where(rows[:, :1] < rows[:, -1:], rows.std(1, keepdims=True), 1)
        masses = cls(
            torch.from_numpy(locations[:, :count].copy()),
            torch.from_numpy(stds.repeat(count, axis=1)),
            torch.zeros(len(rows), count + 1, dtype=torch.bool),
        )
        quantiles = torch.from_numpy(sample_examples(rows.T, QUANTILE_COUNT))
        return masses.extend_support(sample)._fit_gaps(quantiles)

    def _fit_gaps(self, sample: Tensor) -> Self:
        """Scale gaps of one std until a normal fit gives each point mass its rate in `sample`."""
        rates = (sample[..., None] == self.locations).double().mean(0)
        masses = self
        for _ in range(GAP_ITERATIONS):
            std, mean = torch.std_mean(masses.separate_values(sample)[..., None], 0)
            centers = masses._compute_centers()
            # Where no other values lie, everything up to the next point mass's half is its own.
            midpoints = masses._compute_midpoints()
            lower = F.pad(midpoints, (1, 0), value=-math.inf)
            upper = F.pad(midpoints, (0, 1), value=math.inf)
            lower = torch.where(self.has_density[:, :-1], centers - masses.gaps, lower)
            upper = torch.where(self.has_density[:, 1:], centers + masses.gaps, upper)
            fitted_rates = ndtr((upper - mean) / std) - ndtr((lower - mean) / std)
            gaps = masses.gaps * (rates / fitted_rates).nan_to_num(1).clamp(0.5, 2)
            gaps = gaps.clamp(MIN_GAP_STDS * self.gaps, MAX_GAP_STDS * self.gaps)
            masses = replace(masses, gaps=gaps)
        return replace(masses, gaps=masses.gaps / RADIUS_GAPS)

    def extend_support(self, values: Tensor) -> Self:
        """Return the point masses whose `has_density` also covers `values`, except any NaN."""
        rows = _to_rows(values)
        below, at_or_below = self._rank_values(rows)
        is_other = (below == at_or_below) & ~rows.isnan()
        counts = torch.zeros(self.has_density.shape).scatter_add(1, below, is_other.float())
        return replace(self, has_density=self.has_density | (counts > 0))

    def separate_values(self, values: Tensor, noise: Tensor | None = None) -> Tensor:
        """Open the gaps, and dequantize the point masses with standard normal `noise`."""
        rows = _to_rows(values)
        below, at_or_below = self._rank_values(rows)
        # A value moves past both gaps of each lower point mass, and past one of its own.
        totals = F.pad(self.gaps.cumsum(1), (1, 0))
        shifts = totals.gather(1, below) + totals.gather(1, at_or_below)
        if noise is not None:
            shifts += self._get_noise_stds(rows) * _to_rows(noise)
        return _from_rows(rows + shifts, values.shape)

    def restore_values(self, separated: Tensor) -> Tensor:
        """Invert `separate_values`. A gap's outer part is reflected onto the values beyond it."""
        rows = _to_rows(separated)
        centers = self._compute_centers()
        nearest = torch.searchsorted(self._compute_midpoints(), rows)
        offsets = rows - centers.gather(1, nearest)
        gaps = self.gaps.gather(1, nearest)
        is_other = offsets.abs() > RADIUS_GAPS * gaps
        is_other &= self.has_density.gather(1, nearest + (offsets > 0))
        distances = torch.where(is_other, (offsets.abs() - gaps).abs(), 0)
        restored = self.locations.gather(1, nearest) + offsets.sign() * distances
        rows = torch.where(self.locations[:, :1].isfinite(), restored, rows)
        return _from_rows(rows, separated.shape)

    def compute_noise_log_density(self, values: Tensor, separated: Tensor) -> Tensor:
        """Return log q(separated | values) of the dequantization, shape (batch,)."""
        stds = self._get_noise_stds(_to_rows(values))
        noise = _to_rows(separated - self.separate_values(values)) / stds
        log_density = -(noise.square() + math.log(2 * math.pi)) / 2 - stds.log()
        return _from_rows(torch.where(stds > 0, log_density, 0), values.shape).flatten(1).sum(1)

    def _compute_centers(self) -> Tensor:
        """Return the separated locations."""
        return self.locations + 2 * self.gaps.cumsum(1) - self.gaps

    def _compute_midpoints(self) -> Tensor:
        """Return the separated values that lie halfway between adjacent locations."""
        halfway = (self.locations[:, 1:] + self.locations[:, :-1]) / 2
        return halfway + 2 * self.gaps.cumsum(1)[:, :-1]

    def _get_noise_stds(self, rows: Tensor) -> Tensor:
        """Return each value's dequantization std, which is 0 unless it is a point mass."""
        below, at_or_below = self._rank_values(rows)
        return NOISE_GAPS * F.pad(self.gaps, (0, 1)).gather(1, below) * (at_or_below - below)

    def _rank_values(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Count the locations below each value, and those at or below it."""
        below = torch.searchsorted(self.locations, rows)
        return below, torch.searchsorted(self.locations, rows, right=True)


def _find_locations(values: np.ndarray, min_count: int) -> np.ndarray:
    distinct, counts = np.unique(values, return_counts=True)

    def is_prominent(index: int) -> bool:
        before = counts[max(0, index - NEIGHBOR_COUNT) : index]
        after = counts[index + 1 : index + 1 + NEIGHBOR_COUNT]
        return bool(counts[index] >= MIN_PROMINENCE * np.median(np.r_[before, after]))

    indices = np.flatnonzero(counts >= min_count).tolist()
    if len(distinct) > MAX_POINT_MASSES:
        indices = sorted(filter(is_prominent, indices), key=lambda index: -counts[index])
    return distinct[sorted(indices[:MAX_POINT_MASSES])]


def _to_rows(values: Tensor) -> Tensor:
    return values.transpose(0, 1).flatten(1).contiguous()


def _from_rows(rows: Tensor, shape: torch.Size) -> Tensor:
    return rows.reshape(shape[1], shape[0], *shape[2:]).transpose(0, 1).contiguous()
