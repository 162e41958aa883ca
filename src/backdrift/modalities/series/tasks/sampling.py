"""Draw whole synthetic series."""

import numpy as np
import pandas as pd

from backdrift.modalities.series.codec import SeriesCodec
from backdrift.modalities.series.datasets import Windows
from backdrift.modalities.series.predictor import Predictor
from backdrift.modalities.series.profiles import ANY_CATEGORY, Profiles
from backdrift.modalities.series.tasks.frames import (
    convert_columns,
    create_frame,
    insert_first_column,
)
from backdrift.modalities.series.tasks.paths import MAX_DRAWN_VALUES, continue_paths
from backdrift.modalities.tables.columns.placeholders import add_placeholder_columns
from backdrift.modalities.tables.columns.types import PlaceholderColumn
from backdrift.runtime.errors import InputError, require
from backdrift.runtime.logging import logger
from backdrift.runtime.randomness import RandomStream

MAX_DEFAULT_LENGTH = 100_000


def sample_series(
    predictor: Predictor, count: int, rng: RandomStream, length: int | None
) -> pd.DataFrame:
    """Return `count` series in long format, within the protected range of each column."""
    codec = predictor.codec
    layout = codec.layout
    if codec.profiles is None:
        raise InputError(
            f"The model trained on fewer than `min_count={layout.table.min_count}` entities, so a "
            "synthetic one would reveal them. If the data is public, train with `min_count=1`."
        )
    require(length is None or length >= 1, f"`length={length}` must be at least 1.")
    profiles = codec.profiles.draw(count, rng)
    lengths = (profiles.stops - profiles.starts).astype(np.int64).clip(max=MAX_DEFAULT_LENGTH)
    require(
        count * (length or int(lengths.max())) * layout.column_count <= MAX_DRAWN_VALUES,
        f"{count:,} series are past the limit of {MAX_DRAWN_VALUES:,} values at a time. Lower `n` "
        "or `length`.",
    )
    lengths = lengths if length is None else np.full(count, length)
    static = _draw_static_values(codec, profiles, rng)

    def draw_batch(rows: slice) -> np.ndarray:
        step_count = int(lengths[rows].max())
        steps = np.arange(-codec.context_length, step_count + codec.horizon)
        clock = codec.time.compute_clock(profiles.starts[rows, None] + steps)
        values = np.full((*clock.shape, layout.column_count), np.nan)
        values[..., layout.static_indices] = static[rows, None]
        is_start = np.full(len(values), layout.table.entity_column is not None)
        series = np.arange(rows.start, rows.stop)
        drawn = continue_paths(
            predictor,
            Windows(values, clock, np.ones(clock.shape, bool), is_start=is_start),
            step_count,
            rng.first + rows.start,
            create_anchors=lambda step: profiles.trends.create_anchors(
                series, np.full(len(series), step), 0
            ),
        )
        return np.asarray(drawn[np.arange(step_count) < lengths[rows, None]])

    parts = predictor.map_batches(draw_batch, count, codec.window_length, "Sampling")
    channels = np.concatenate(list(parts))
    if not rng.first:
        logger.info(f"Used the {predictor.plan.description}, seed {predictor.pipeline.seed}.")
    return _create_long_frame(codec, profiles.starts, lengths, static, channels, rng)


def _draw_static_values(codec: SeriesCodec, profiles: Profiles, rng: RandomStream) -> np.ndarray:
    """Return the static columns, shape (series, columns), as the training data could hold them."""
    numbers = profiles.numbers.copy()
    for values, index in zip(numbers.T, codec.layout.static_indices, strict=False):
        marginal = codec.layout.get_number(index).marginal
        values[:] = marginal.round_to_grid(values).clip(marginal.low, marginal.high)
    categories = profiles.categories.copy()
    for values, index in zip(
        categories.T, codec.layout.static_indices[numbers.shape[1] :], strict=True
    ):
        totals = np.cumsum(codec.layout.get_category(index).counts or ())
        drawn = totals.searchsorted(rng.uniform((len(values),)).numpy() * totals[-1])
        values[:] = np.where(values == ANY_CATEGORY, drawn, values)
    return np.column_stack([numbers, categories])


def _create_long_frame(
    codec: SeriesCodec,
    starts: np.ndarray,
    lengths: np.ndarray,
    static: np.ndarray,
    channels: np.ndarray,
    rng: RandomStream,
) -> pd.DataFrame:
    layout = codec.layout
    table = layout.table
    series = np.arange(len(lengths)).repeat(lengths)
    steps = np.arange(len(series)) - (lengths.cumsum() - lengths)[series]
    constant = convert_columns(codec, layout.static_indices, static)
    placeholders = [column for column in table.columns if isinstance(column, PlaceholderColumn)]
    generated = add_placeholder_columns(placeholders, {"": pd.Series(lengths)}, rng)
    for column in placeholders:
        source = table.source_columns.get(column.name)
        cells = generated[column.name]
        constant[column.name] = cells if source is None else source.convert_series(cells, column)
    columns = {name: cells.take(series).reset_index(drop=True) for name, cells in constant.items()}
    columns |= convert_columns(codec, layout.channel_indices, channels)
    columns[codec.time.column.name] = codec.time.to_series(
        codec.time.compute_times(starts[series] + steps)
    )
    names = [column.name for column in table.columns]
    names.insert(codec.time_index, codec.time.column.name)
    frame = create_frame(codec, columns, names)
    return (
        frame if table.entity_column else insert_first_column(frame, "draw", rng.first + series + 1)
    )
