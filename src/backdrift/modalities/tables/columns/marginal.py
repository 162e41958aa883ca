"""A column's own distribution, which maps its numbers to standard normal ones and back."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from backdrift.modalities.tables.columns.bins import (
    count_subjects,
    find_bin_starts,
    find_lower_bound,
)

MIN_SPIKE_COUNT = 5
MAX_SPIKES = 2000


@dataclass(frozen=True, eq=False)
class Marginal:
    """A piecewise linear distribution function. A value stands for the cell that rounds to it.

    Common values are point masses ("spikes"). Rare ones are smoothed together, so that samples
    do not repeat one subject's value. Heavy tails give any outlier a finite score.

    Attributes:
        edges: The ascending knots of the function, shape (knots,).
        cdf: The probability below each of `edges`.
        low, high: The range of samples.
        step: The distance between the values that occur; 0 for full floating-point precision.
        is_binned: Whether the network sees only which two edges a value lies between.
    """

    edges: Tensor
    cdf: Tensor
    low: float
    high: float
    step: float
    decimals: int
    is_binned: bool = False

    @classmethod
    def fit(
        cls, values: np.ndarray, subjects: np.ndarray | None = None, min_count: int = 1
    ) -> Self:
        """Fit to finite `values`, storing none that fewer than `min_count` subjects hold.

        Args:
            subjects: The subject index of each value; by default, each has its own.
        """
        if min_count > 1:
            subjects = np.arange(len(values)) if subjects is None else subjects
            order = values.argsort(kind="stable")
            return cls._fit_bins(values[order], subjects[order], min_count)
        return cls._fit_unprotected(np.sort(values))

    @classmethod
    def _fit_unprotected(cls, sorted_values: np.ndarray) -> Self:
        count = len(sorted_values)
        distinct, repeats = np.unique(sorted_values, return_counts=True)
        step, decimals = _find_precision(distinct)
        common = np.argsort(-repeats, kind="stable")[:MAX_SPIKES]
        spikes = distinct[common[repeats[common] >= MIN_SPIKE_COUNT]]
        ranks = np.r_[np.arange(count - 1, 0, -max(10, count // 500)), 2, count - 3, count - 6]
        upper = np.r_[sorted_values[ranks.clip(0, count - 1)], spikes]
        edges = _create_edges(np.r_[sorted_values[0], spikes], upper, step)
        cdf = _accumulate_counts(np.histogram(sorted_values, edges)[0])
        return cls(
            torch.from_numpy(edges),
            cdf,
            float(sorted_values[0]),
            float(sorted_values[-1]),
            step,
            decimals,
        )

    @classmethod
    def _fit_bins(cls, sorted_values: np.ndarray, subjects: np.ndarray, min_count: int) -> Self:
        distinct, codes, repeats = np.unique(sorted_values, return_inverse=True, return_counts=True)
        is_rare = count_subjects(codes, subjects) < min_count
        step, decimals = _find_precision(distinct)
        grid = cls(torch.empty(0), torch.empty(0), distinct[0], distinct[-1], step, decimals, True)
        rare = distinct[is_rare]
        low = find_lower_bound(sorted_values, subjects, rare, min_count, step)
        high = -find_lower_bound(-sorted_values[::-1], subjects[::-1], -rare, min_count, step)
        low, high = grid.round_to_grid(np.sort([low, high]))
        is_spike = ~is_rare & (repeats >= MIN_SPIKE_COUNT)
        is_spike &= (low <= distinct) & (distinct <= high)
        is_spike[np.argsort(-repeats * is_spike, kind="stable")[MAX_SPIKES:]] = False
        spikes = distinct[is_spike]

        clipped = sorted_values.clip(low, high)
        is_smooth = ~np.isin(clipped, spikes)
        smooth = clipped[is_smooth]
        starts = find_bin_starts(smooth, subjects[is_smooth], min_count)
        # A cut lies halfway between two bins' values, so that it reveals neither.
        cuts = grid.round_to_grid(smooth[starts - 1] / 2 + smooth[starts] / 2 - step / 4)
        edges = _create_edges(np.r_[low, spikes], np.r_[cuts, high, spikes], step)

        # Spikes divide a bin into intervals, which split its mass by width and not by content.
        spike_indices = edges.searchsorted(spikes) - 1
        widths = np.diff(edges)
        widths[spike_indices] = 0
        bins = (cuts + _compute_half_width(cuts, step)).searchsorted(edges[:-1] / 2 + edges[1:] / 2)
        fractions = widths / np.where(widths, np.bincount(bins, widths)[bins], 1)
        masses = np.diff(np.r_[0, starts, len(smooth)])[bins] * fractions
        masses[spike_indices] = np.histogram(clipped, edges)[0][spike_indices]
        fitted = replace(grid, edges=torch.from_numpy(edges), cdf=_accumulate_counts(masses))
        return replace(fitted, low=float(low), high=float(high))

    def locate_cells(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the probability below each value's cell, and within it. NaN spans everything."""
        values = self.round_to_grid(values)
        start, end = self._compute_cdf(
            values + [[-1], [1]] * _compute_half_width(values, self.step)
        )
        is_missing = np.isnan(start)
        return np.where(is_missing, 0, start), np.where(
            is_missing, 1, np.maximum(end - start, 1e-17)
        )

    def locate_bins(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `locate_cells`'s result for the interval that the network sees for each value."""
        if not self.is_binned:
            return self.locate_cells(values)
        indices = self.edges.numpy()[1:-1].searchsorted(self.round_to_grid(values))
        bounds = np.r_[0, self.cdf.numpy()[1:-1], 1]  # The outer bins include the tails.
        is_missing = np.isnan(values)
        return np.where(is_missing, 0, bounds[indices]), np.where(
            is_missing, 1, np.diff(bounds)[indices]
        )

    def compute_quantiles(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the inverse distribution function, on the grid and from `low` to `high`."""
        values = np.interp(probabilities, self.cdf.numpy(), self.edges.numpy())
        return self.round_to_grid(values).clip(self.low, self.high)

    def round_to_grid(self, values: np.ndarray) -> np.ndarray:
        """Return the nearest values that differ from `low` by a multiple of `step`."""
        if not self.step:
            return values
        steps = np.round((values - self.low) / self.step)
        return np.asarray(np.round(self.low + steps * self.step, self.decimals))

    def _compute_cdf(self, values: np.ndarray) -> np.ndarray:
        edges = self.edges.numpy()
        tail = float(self.cdf[0])
        beyond = (values - values.clip(edges[0], edges[-1])) / (0.1 * (edges[-1] - edges[0]))
        return np.asarray(
            np.interp(values, edges, self.cdf.numpy()) + tail * beyond / (1 + abs(beyond))
        )


def _create_edges(lower: np.ndarray, upper: np.ndarray, step: float) -> np.ndarray:
    """Return the distinct starts of the cells of `lower`, and ends of the cells of `upper`."""
    edges = np.unique(
        np.r_[lower - _compute_half_width(lower, step), upper + _compute_half_width(upper, step)]
    )
    return np.asarray(edges[np.asarray(np.r_[True, np.diff(edges) > step / 4])])


def _accumulate_counts(counts: np.ndarray) -> Tensor:
    """Return `cdf` for the rows between each two edges. Half a row goes to each tail."""
    masses = counts + 0.01
    return torch.from_numpy((0.5 + np.r_[0, masses.cumsum()]) / (masses.sum() + 1))


def _compute_half_width(values: np.ndarray, step: float) -> np.ndarray:
    return np.full_like(values, step / 2) if step else abs(values) * 1e-11 + 1e-300


def _find_precision(distinct: np.ndarray) -> tuple[float, int]:
    """Return `Marginal.step` and the decimal places of sorted, distinct values."""
    for decimals in range(16):
        if abs(distinct).max() * 10**decimals > 1e14:
            break
        if (np.round(distinct, decimals) == distinct).all():
            units = np.round(distinct * 10**decimals).astype(np.int64)
            # A handful of values may share a factor by chance.
            factor = np.gcd.reduce(np.diff(units) if len(units) >= 8 else units)
            return max(int(factor), 1) / 10**decimals, decimals
    return 0.0, 0
