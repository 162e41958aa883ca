"""Forecast every series of a history from its last value."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from backdrift.data.sources import Source
from backdrift.modalities.series.codec import SeriesCodec
from backdrift.modalities.series.datasets import SeriesDataset
from backdrift.modalities.series.fitting import read_dataset
from backdrift.modalities.series.predictor import Predictor
from backdrift.modalities.series.tasks import charts
from backdrift.modalities.series.tasks.frames import (
    convert_columns,
    create_frame,
    insert_first_column,
)
from backdrift.modalities.series.tasks.paths import draw_forecasts
from backdrift.runtime.errors import require
from backdrift.runtime.logging import logger


@dataclass(frozen=True)
class Forecast:
    """Joint draws of the steps after each series of a history.

    Attributes:
        origins: Each series' first step after its last value.
        draws: Shape (series, draws, horizon, channels).
    """

    codec: SeriesCodec
    history: SeriesDataset
    origins: np.ndarray
    draws: np.ndarray

    def to_frame(self, quantiles: Sequence[float] | None) -> pd.DataFrame:
        """Return a row for each series, draw or quantile, and step, in that order."""
        codec = self.codec
        values = self.draws if quantiles is None else self._compute_quantiles(quantiles)
        series_count, count, horizon, channel_count = values.shape
        positions = (self.history.starts + self.origins)[:, None] + np.arange(horizon)
        time = self.history.time
        steps = np.arange(positions.size).reshape(series_count, 1, horizon).repeat(count, 1).ravel()
        columns = convert_columns(
            codec, codec.layout.channel_indices, values.reshape(-1, channel_count)
        )
        columns[time.column.name] = time.to_series(
            time.compute_times(positions.ravel())
        ).array.take(steps)
        entity_name = codec.layout.table.entity_column
        names = [time.column.name, *(column.name for column in codec.layout.table.columns)]
        if entity_name and (entities := self.history.list_entities(entity_name)) is not None:
            columns[entity_name] = entities.array.take(steps // horizon)
            names.insert(0, entity_name)
        frame = create_frame(codec, columns, names)
        labels = np.arange(1, count + 1) if quantiles is None else np.array(quantiles, float)
        name = "draw" if quantiles is None else "quantile"
        return insert_first_column(frame, name, np.tile(labels.repeat(horizon), series_count))

    def save_chart(self, path: Path) -> None:
        """Draw the first few series and numeric channels as a fan chart."""
        series = np.arange(len(self.origins))
        chart = charts.plot_forecasts(self.codec, self.history, series, self.origins, self.draws)
        chart.savefig(path, format=path.suffix[1:].lower())

    def _compute_quantiles(self, quantiles: Sequence[float]) -> np.ndarray:
        """Return a value that some draw has for each number, and the mode for each category."""
        results = np.quantile(self.draws, quantiles, axis=1, method="inverted_cdf").swapaxes(0, 1)
        for channel in range(len(self.codec.layout.number_indices), results.shape[3]):
            results[..., channel] = find_modes(self.draws[..., channel])[:, None]
        return results


def find_modes(draws: np.ndarray) -> np.ndarray:
    """Return the most common category along the second axis."""
    categories = np.unique(draws)
    return np.asarray(categories[np.argmax([(draws == c).sum(1) for c in categories], axis=0)])


def forecast_history(
    predictor: Predictor, source: Source, horizon: int, draw_count: int
) -> Forecast:
    """Read a history, and draw its future. Its later rows may give the known columns."""
    codec = predictor.codec
    history = read_dataset(codec, source)
    observed = history.observed_indices
    series = history.find_series(observed)
    origins = np.zeros(history.series_count, np.int64)
    np.maximum.at(origins, series, observed - history.offsets[series] + 1)
    all_series = np.arange(history.series_count)
    draws = draw_forecasts(predictor, history, all_series, origins, horizon, draw_count)
    if codec.layout.known_indices:
        future = history.gather(all_series, origins, horizon).values
        for index in codec.layout.known_indices:
            if count := np.isnan(future[..., index]).sum():
                logger.info(
                    f"Column {codec.layout.table.modeled_columns[index].name!r} is unknown at "
                    f"{count:,} future steps, so those are forecast without it. To give it, add "
                    "their rows to the history, with the other columns empty."
                )
    logger.info(f"Used the {predictor.plan.description}, seed {predictor.pipeline.seed}.")
    return Forecast(codec, history, origins, draws)


def validate_quantiles(quantiles: Sequence[float] | None) -> None:
    """Refuse levels that are not probabilities."""
    require(
        quantiles is None or (len(quantiles) and all(0 <= level <= 1 for level in quantiles)),
        f"`quantiles={quantiles!r}` must list numbers from 0 to 1.",
    )
