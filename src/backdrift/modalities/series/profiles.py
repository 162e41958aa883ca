"""Summaries of whole series, from which synthetic ones start."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from backdrift.modalities.series.datasets import Anchors, SeriesDataset
from backdrift.modalities.series.linear import ScalePrior
from backdrift.runtime.randomness import RandomStream

MAX_GROUP_COUNT = 512
POSITION_COUNT = 2
ANY_CATEGORY = -1.0


@dataclass(frozen=True)
class Trends:
    """A line and a scale for each series and channel. Every field has shape (series, channels).

    Attributes:
        level: The line's value at the first step.
    """

    level: np.ndarray
    slope: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, dataset: SeriesDataset, column_indices: list[int], prior: ScalePrior) -> Self:
        """Fit to a split's steps. Where a series has none, the others' mean applies."""
        lines = np.empty((3, dataset.series_count, len(column_indices)))
        for channel, index in enumerate(column_indices):
            lines[..., channel] = _fit_lines(dataset, index)
        level, slope, scale = lines
        mean_level = np.nan_to_num(pd.DataFrame(level).mean().to_numpy())
        scale = np.where(np.isnan(scale), prior.typical.numpy(), scale)
        return cls(
            np.where(np.isnan(level), mean_level, level),
            np.nan_to_num(slope),
            np.maximum(scale, prior.minimum.numpy()),
        )

    def __getitem__(self, series: np.ndarray) -> Trends:
        return Trends(self.level[series], self.slope[series], self.scale[series])

    def create_anchors(self, series: np.ndarray, steps: np.ndarray, distance: float) -> Anchors:
        """Return the anchors at these steps, counted from the start of each one's series."""
        level = self.level[series] + self.slope[series] * steps[:, None]
        return Anchors(level, self.scale[series], np.full_like(level, distance))


def _fit_lines(dataset: SeriesDataset, column_index: int) -> np.ndarray:
    """Return the fields of `Trends` for one channel, with NaN where undefined: (3, series)."""
    indices = dataset.target_indices
    values = dataset.values[indices, column_index]
    indices = indices[np.isfinite(values)]
    values = values[np.isfinite(values)]
    series = dataset.find_series(indices)
    steps = (indices - dataset.offsets[series]).astype(float)

    def average(terms: np.ndarray, groups: np.ndarray = series) -> np.ndarray:
        counts = np.bincount(groups, minlength=dataset.series_count)
        sums = np.bincount(groups, terms, dataset.series_count)
        return np.asarray(sums / np.where(counts, counts, np.nan))

    is_change = np.diff(series) == 0
    changes = abs(np.diff(values)[is_change]) / np.sqrt(np.diff(steps)[is_change])
    scale = average(changes, series[1:][is_change])
    mean_step = average(steps)
    steps -= mean_step[series]
    slope = average(steps * values) / np.maximum(average(steps**2), 1e-9)
    return np.stack([average(values) - slope * mean_step, slope, scale])


@dataclass(frozen=True)
class Profiles:
    """What describes some series as a whole.

    Attributes:
        starts, stops: The position of each one's first step, and the one after its last.
        numbers, categories: The static columns, shape (series, columns), with NaN if missing.
    """

    starts: np.ndarray
    stops: np.ndarray
    trends: Trends
    numbers: np.ndarray
    categories: np.ndarray


@dataclass(frozen=True, eq=False)
class ProfileGroups:
    """A distribution of `Profiles` that holds only averages over groups of similar series.

    Attributes:
        sizes: The series in each group.
        means, stds: Of the start, the stop, each channel's mean, rise and log scale, and the
            static numbers: shape (groups, features).
        categories: The most common static categories, shape (groups, columns); `ANY_CATEGORY`
            if too few series have that combination.
    """

    sizes: Tensor
    means: Tensor
    stds: Tensor
    categories: Tensor
    channel_count: int

    @classmethod
    def fit(cls, profiles: Profiles, min_size: int) -> Self:
        """Sort the series by their categories and scale, and cut them into groups of `min_size`."""
        trends = profiles.trends
        rises = trends.slope * (profiles.stops - profiles.starts)[:, None]
        columns = [profiles.starts, profiles.stops, trends.level + rises / 2, rises]
        features = pd.DataFrame(np.column_stack([*columns, np.log(trends.scale), profiles.numbers]))
        count = len(features)
        # No group's average may reveal one of the few most extreme series.
        ranks = (features.count() + 1).floordiv(2).clip(1, min_size)
        features = features.apply(lambda column: _winsorize(column, ranks[column.name]))
        order = np.lexsort([np.log(trends.scale).sum(1), *profiles.categories.T])
        group_count = min(count // min_size, MAX_GROUP_COUNT)
        groups = order.argsort() * group_count // count
        grouped = features.groupby(groups)
        means = grouped.mean().where(grouped.count() >= min_size)
        stds = grouped.std(ddof=0).where(means.notna())
        # A quantity that is positive in a whole group stays so in its draws.
        is_positive = (grouped.min() > 0) & (np.arange(features.shape[1]) >= POSITION_COUNT)
        return cls(
            sizes=torch.from_numpy(np.bincount(groups)),
            means=torch.tensor(means.to_numpy()),
            stds=torch.tensor(stds.mask(is_positive, np.minimum(stds, means / 2)).to_numpy()),
            categories=torch.tensor(_find_common_categories(profiles.categories, groups, min_size)),
            channel_count=trends.level.shape[1],
        )

    @property
    def max_length(self) -> int:
        """The mean length of the group with the longest series."""
        return math.ceil((self.means[:, 1] - self.means[:, 0]).max())

    def draw(self, count: int, rng: RandomStream) -> Profiles:
        """Draw a group for each series, and its features around that group's means."""
        totals = self.sizes.cumsum(0).double()
        groups = torch.searchsorted(totals, rng.uniform((count,)) * totals[-1])
        means = self.means[groups]
        features = (
            means + self.stds[groups] * math.sqrt(12) * (rng.uniform(means.shape) - 0.5)
        ).numpy()
        first = math.floor(self.means[:, 0].min())
        last = math.ceil(self.means[:, 1].max())
        stops = features[:, 1].round().clip(first + 2, last)
        starts = features[:, 0].round().clip(first, stops - 2)
        edges = self.channel_count * np.arange(1, 4)
        middle, rises, log_scale, numbers = np.split(features[:, POSITION_COUNT:], edges, axis=1)
        trends = Trends(middle - rises / 2, rises / (stops - starts)[:, None], np.exp(log_scale))
        return Profiles(starts, stops, trends, numbers, self.categories[groups].numpy())


def _winsorize(column: pd.Series, rank: int) -> pd.Series:
    """Limit a column to the range from its `rank`th smallest to its `rank`th largest value."""
    return column.clip(column.nsmallest(rank).max(), column.nlargest(rank).min())


def _find_common_categories(
    categories: np.ndarray, groups: np.ndarray, min_size: int
) -> np.ndarray:
    rows, codes, counts = np.unique(
        np.nan_to_num(categories), axis=0, return_inverse=True, return_counts=True
    )
    modes = pd.Series(codes).groupby(groups).agg(lambda members: members.mode()[0]).to_numpy()
    return np.asarray(np.where(counts[modes, None] >= min_size, rows[modes], ANY_CATEGORY))
