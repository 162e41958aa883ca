"""Fan charts of forecasts."""

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
lazy from matplotlib.figure import Figure

from backdrift.modalities.series.codec import SeriesCodec
from backdrift.modalities.series.datasets import SeriesDataset
from backdrift.modalities.series.times.zones import convert_to_clock
from backdrift.modalities.tables.columns.date_formats import DateFormat
from backdrift.runtime.errors import require

MAX_SERIES = 4
MAX_CHANNELS = 8
INTERVALS = (0.9, 0.5)
COLOR = "tab:blue"


def plot_forecasts(
    codec: SeriesCodec,
    dataset: SeriesDataset,
    series: np.ndarray,
    origins: np.ndarray,
    draws: np.ndarray,
) -> Figure:
    """Plot a few forecasts over the real values, with a row for each numeric channel.

    Args:
        series, origins, draws: As for `draw_forecasts`.
    """
    indices = codec.layout.number_indices[:MAX_CHANNELS]
    require(indices, "A fan chart needs a channel of numbers.")
    count = min(len(series), MAX_SERIES)
    horizon = draws.shape[2]
    lead = max(min(codec.context_length, 4 * horizon), horizon)
    size = (max(8, 4 * count), 0.8 + max(1.5 * len(indices), 2.2))
    figure = Figure(size, dpi=100, layout="constrained")
    grid = figure.subplots(len(indices), count, sharex="col", squeeze=False)
    values = dataset.gather(series[:count], origins[:count] - lead, lead + horizon).values
    entities = dataset.list_entities(codec.layout.table.entity_column)
    for item in range(count):
        positions = dataset.starts[series[item]] + origins[item] + np.arange(-lead, horizon)
        times = convert_to_clock(dataset.time.compute_times(positions), dataset.time.zone)
        if dataset.time.calendar.is_date:
            times = DateFormat.to_times(times).tz_convert(None).to_numpy()
            locator = AutoDateLocator(minticks=3, maxticks=7)  # type: ignore[no-untyped-call]
            formatter = ConciseDateFormatter(locator)  # type: ignore[no-untyped-call]
            grid[-1, item].xaxis.set(major_locator=locator, major_formatter=formatter)
        if entities is not None:
            grid[0, item].set_title(str(entities.iloc[series[item]]), parse_math=False)
        for channel, index in enumerate(indices):
            _draw_fan(
                grid[channel, item], times, values[item, :, index], draws[item, :, :, channel]
            )
            grid[channel, 0].set_ylabel(codec.layout.get_number(index).name, parse_math=False)
    figure.legend(
        *grid[0, 0].get_legend_handles_labels(), loc="outside upper right", ncols=4, frameon=False
    )
    return figure


def _draw_fan(axes: Axes, times: np.ndarray, real: np.ndarray, draws: np.ndarray) -> None:
    future = times[-draws.shape[1] :]
    axes.plot(times, real, color="0.2", linewidth=1, label="data")
    axes.plot(future, np.median(draws, axis=0), color=COLOR, linewidth=1.5, label="median")
    for mass, opacity in zip(INTERVALS, (0.15, 0.3), strict=True):
        low, high = np.quantile(draws, [0.5 - mass / 2, 0.5 + mass / 2], axis=0)
        axes.fill_between(
            future, low, high, color=COLOR, alpha=opacity, linewidth=0, label=f"{mass:.0%}"
        )
    axes.spines[["top", "right"]].set_visible(False)
