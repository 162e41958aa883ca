"""Fill the empty cells of series of any length.

A series is cut into tiles, each of which is filled from the window around it. Tiles are filled
together unless one needs the result of another.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from backdrift.data.sources import Source
from backdrift.data.tables.table_files import read_table
from backdrift.modalities.series.anchors import find_anchors
from backdrift.modalities.series.datasets import SeriesDataset
from backdrift.modalities.series.fitting import read_dataset
from backdrift.modalities.series.predictor import Predictor
from backdrift.modalities.series.reading import move_index_to_columns
from backdrift.modalities.series.tasks.paths import MAX_DRAWN_VALUES, MAX_DRAWS
from backdrift.modalities.tables.columns.values import get_placeholder_index, read_values
from backdrift.modalities.tables.tasks.completion import complete_table
from backdrift.runtime.errors import require
from backdrift.runtime.logging import logger
from backdrift.runtime.randomness import RandomStream

MARGINS_PER_WINDOW = 4


def fill_series(predictor: Predictor, source: Source, draws: int | None) -> pd.DataFrame:
    """Return `source` with its channels' gaps filled: `draws` random completions, or medians."""
    codec = predictor.codec
    layout = codec.layout
    require(
        draws is None or 1 <= draws <= MAX_DRAWS,
        f"`draws={draws}` must be from 1 to {MAX_DRAWS:,}.",
    )
    table = read_table(move_index_to_columns(source, codec.key_names))
    dataset = read_dataset(codec, table)
    require(
        (draws or 1) == 1 or (draws or 1) * dataset.values.size <= MAX_DRAWN_VALUES,
        f"`draws={draws}` of this series is past the limit of {MAX_DRAWN_VALUES:,} cells.",
    )
    if absent_count := len(dataset) - len(table):
        logger.info(
            f"{absent_count:,} steps have no row. Add rows with empty cells to fill those too."
        )
    columns = [layout.table.modeled_columns[index] for index in layout.channel_indices]
    gaps = np.isnan(dataset.values[dataset.row_indices][:, layout.channel_indices])
    for channel in range(len(layout.number_indices), len(columns)):
        # A category that the model does not know is no gap.
        cells = read_values(table, [columns[channel]], layout.table.missing_markers)[:, 0]
        gaps[:, channel] = columns[channel].is_gap(cells)
    filled = _fill_tiles(predictor, dataset, dataset.row_indices[gaps.any(1)], draws)
    for channel, column in enumerate(columns):
        cells = filled[..., channel]
        cells[cells == get_placeholder_index(column)] = np.nan if column.missing_text is None else 0
    frame = complete_table(
        table, columns, filled, gaps, layout.table.missing_markers, layout.table.source_columns
    )
    if isinstance(source, pd.DataFrame) and len(frame) == len(source):
        index_count = frame.shape[1] - source.shape[1]
        return frame.iloc[:, index_count:].set_axis(source.index)
    return frame


def _fill_tiles(
    predictor: Predictor, dataset: SeriesDataset, gap_indices: np.ndarray, draws: int | None
) -> np.ndarray:
    """Return the channels of the source's rows, shape (draws, rows, channels)."""
    codec = predictor.codec
    channels = codec.layout.channel_indices
    margin = codec.window_length // MARGINS_PER_WINDOW
    size = codec.window_length - 2 * margin
    gap_series = dataset.find_series(gap_indices)
    tiles = np.unique(gap_indices - (gap_indices - dataset.offsets[gap_series]) % size)
    series = dataset.find_series(tiles)
    anchors = find_anchors(codec, dataset, series, tiles - margin, looks_ahead=True)
    rounds = _assign_rounds(dataset, channels, tiles, margin, size, draws is not None)
    # Each draw is a copy of every series.
    count = draws or 1
    copies = replace(
        dataset,
        values=np.tile(dataset.values, (count, 1)),
        offsets=np.r_[0, np.tile(np.diff(dataset.offsets), count).cumsum()],
        starts=np.tile(dataset.starts, count),
    )

    def fill_round(number: int, members: np.ndarray) -> None:
        items = np.tile(members, count)
        copy_numbers = np.arange(count).repeat(len(members))
        starts = tiles[items] + copy_numbers * len(dataset)

        def draw_batch(rows: slice) -> np.ndarray:
            windows = copies.gather_around(starts[rows], margin, codec.window_length)
            rng = RandomStream(predictor.pipeline.seed, "fill", number, first=rows.start)
            windows = replace(windows, anchors=anchors[items[rows]])
            if draws and number > 1:  # Deep in a gap, a rough draw must not make the next rougher.
                windows = replace(windows, max_scales=anchors.scale[items[rows]])
            return predictor.draw(windows, slice(margin, margin + size), rng if draws else None)

        parts = predictor.map_batches(draw_batch, len(items), codec.window_length, "Filling")
        drawn = np.concatenate(list(parts))
        is_inside = np.arange(size) < (dataset.offsets[series[items] + 1] - tiles[items])[:, None]
        steps = (starts[:, None] + np.arange(size))[is_inside]
        copies.values[steps[:, None], channels] = drawn[is_inside]

    for number, members in sorted(pd.Series(rounds).groupby(rounds).indices.items()):
        fill_round(int(number), members)
    values = copies.values.reshape(count, len(dataset), -1)
    return np.asarray(values[:, dataset.row_indices[:, None], channels])


def _assign_rounds(
    dataset: SeriesDataset,
    channels: list[int],
    tiles: np.ndarray,
    margin: int,
    size: int,
    is_random: bool,
) -> np.ndarray:
    """Return when to fill each tile: after the previous one, if a long gap runs through both.

    Random draws of adjacent tiles must also agree at their border, so those take turns.
    """
    is_adjacent = np.diff(tiles, prepend=-2 * size) == size
    is_adjacent &= ~np.isin(tiles, dataset.offsets)
    is_dependent = np.zeros(len(tiles), bool)
    for index in channels:
        counts = np.r_[0, np.isfinite(dataset.values[:, index]).cumsum()]
        is_dependent |= counts[tiles + 1] == counts[(tiles - margin).clip(min=0)]
    numbers = np.arange(len(tiles))
    depths = numbers - np.maximum.accumulate(np.where(is_dependent & is_adjacent, 0, numbers))
    return np.asarray(2 * depths + numbers % 2 if is_random else depths)
