"""The windows of a split, cut on demand."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from backdrift.modalities.series.codec import SeriesCodec
from backdrift.modalities.series.datasets import SeriesDataset, Windows
from backdrift.modalities.series.profiles import Trends

RESERVED_QUANTILES = (0.4, 0.5, 0.9)
"""The rows between the first two, and those after the last, are reserved."""


class TrainingWindows:
    """One window for each step that has a value, with that step first in its horizon.

    A window without context is anchored to its own series, as one that starts a sample is.
    """

    def __init__(self, codec: SeriesCodec, dataset: SeriesDataset, is_training: bool) -> None:
        self.codec = codec
        self.dataset = dataset
        self.is_training = is_training

    @cached_property
    def trends(self) -> Trends:
        return Trends.fit(self.dataset, self.codec.layout.number_indices, self.codec.linear.prior)

    def __len__(self) -> int:
        return len(self.dataset.target_indices)

    def __getitem__(self, rows: np.ndarray | slice) -> Windows:
        codec = self.codec
        indices = self.dataset.target_indices[rows]
        series = self.dataset.find_series(indices)
        steps = indices - self.dataset.offsets[series]
        return replace(
            self.dataset.gather(series, steps - codec.context_length, codec.window_length),
            anchors=self.trends.create_anchors(series, steps, np.nan),
            is_start=(steps == 0) & (codec.layout.table.entity_column is not None),
            is_reserved=self._find_reserved_steps(indices) if self.is_training else None,
        )

    @cached_property
    def _block_edges(self) -> np.ndarray:
        """The positions at which reserved rows start and end."""
        positions = self.dataset.locate(self.dataset.target_indices)
        return np.quantile(positions, RESERVED_QUANTILES)

    def _find_reserved_steps(self, indices: np.ndarray) -> np.ndarray:
        steps = np.arange(-self.codec.context_length, self.codec.horizon)
        blocks = self._block_edges.searchsorted(self.dataset.locate(indices)[:, None] + steps)
        return np.asarray(blocks % 2 == 1)
