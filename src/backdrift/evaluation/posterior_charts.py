"""The pictures of a posterior check, as data URIs."""

import math
import warnings
from collections.abc import Sequence

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure
lazy from scipy import stats

from backdrift.evaluation.charts import encode_data_uri, render_chart

BAND_PROBABILITY = 0.99
BAND_COLOR = "0.88"
TRUTH_COLOR = "tab:red"
MAX_HISTOGRAMS = 12
HISTOGRAM_COLUMNS = 4
RANK_BIN_COUNT = 10
MAX_CORNER_DIMENSIONS = 6
MAX_CORNER_DRAWS = 2000
MAX_LABEL_LENGTH = 16


def plot_coverage(levels: np.ndarray, joint_levels: np.ndarray) -> str:
    """Plot how often a credible region holds the truth, against its nominal probability.

    Args:
        levels: The probability of the smallest central interval that holds each true value, shape
            (pairs, dimensions).
        joint_levels: The same for an ellipsoid over all dimensions, shape (pairs,).
    """
    nominal = np.linspace(0, 1, 51)
    pair_count = len(levels)
    low, high = np.divide(stats.binom.interval(BAND_PROBABILITY, pair_count, nominal), pair_count)

    def draw_curves(axes: Axes) -> None:
        axes.fill_between(nominal, low, high, color=BAND_COLOR, label="exact posterior")
        for label, values in {"central intervals": levels, "joint": joint_levels}.items():
            coverage = np.searchsorted(np.sort(values, axis=None), nominal) / values.size
            axes.plot(nominal, coverage, label=label)
        axes.text(0.97, 0.05, "overconfident", horizontalalignment="right", color="0.4")
        axes.legend(frameon=False, loc="upper left")

    return render_chart(draw_curves, xlabel="nominal probability", ylabel="coverage")


def plot_rank_histograms(ranks: np.ndarray, names: Sequence[str]) -> str:
    """Plot the least uniform columns of `ranks`, which are fractions of shape (pairs, dimensions).

    A gray band shows the counts that an exact posterior gives.
    """
    edges = np.linspace(0, 1, RANK_BIN_COUNT + 1)
    counts = np.array([np.histogram(column, edges)[0] for column in ranks.T])
    indices = np.sort(np.argsort(-counts.var(1), kind="stable")[:MAX_HISTOGRAMS])
    band = stats.binom.interval(BAND_PROBABILITY, len(ranks), 1 / RANK_BIN_COUNT)
    column_count = min(len(indices), HISTOGRAM_COLUMNS)
    row_count = math.ceil(len(indices) / column_count)
    figure = Figure((5, 0.4 + 1.3 * row_count), dpi=110, layout="constrained")
    for position, index in enumerate(indices, start=1):
        axes = figure.add_subplot(row_count, column_count, position)
        axes.axhspan(*band, color=BAND_COLOR)
        axes.stairs(counts[index], edges, linewidth=1.5)
        axes.set(xticks=[], yticks=[], xlim=(0, 1))
        axes.set_title(_shorten_label(names[int(index)]), fontsize="small", parse_math=False)
    figure.supxlabel("flat: calibrated;  U: too narrow;  hump: too wide;  slope: biased", size=9)
    return _encode_figure(figure)


def plot_corner(truth: np.ndarray, draws: np.ndarray, names: Sequence[str]) -> str:
    """Plot the first few dimensions of one posterior, singly and in pairs.

    Args:
        truth: Shape (dimensions,).
        draws: Shape (draws, dimensions).
        names: Of the dimensions.
    """
    size = min(len(names), MAX_CORNER_DIMENSIONS)
    side = max(3.2, 1.1 * size)
    points = draws[:MAX_CORNER_DRAWS]
    figure = Figure((side, side), dpi=110, layout="constrained")
    grid = figure.subplots(size, size, sharex="col", squeeze=False)
    for row, column in np.ndindex(size, size):
        axes = grid[row, column]
        if column > row:
            axes.remove()
            continue
        if column == row:
            axes.hist(draws[:, column], bins="sqrt", histtype="stepfilled")
            axes.axvline(truth[column], color=TRUTH_COLOR)
            axes.set_yticks([])
        else:
            axes.plot(points[:, column], points[:, row], ".", markersize=2, alpha=0.5)
            axes.plot(truth[column], truth[row], "+", color=TRUTH_COLOR, markersize=10)
            axes.set_ylabel(_shorten_label(names[row]), fontsize="small", parse_math=False)
        axes.set_xlabel(_shorten_label(names[column]), fontsize="small", parse_math=False)
        axes.tick_params(labelsize="x-small")
        axes.label_outer()
    return _encode_figure(figure)


def _shorten_label(name: str) -> str:
    label = " ".join(name.split())
    return label if len(label) <= MAX_LABEL_LENGTH else label[: MAX_LABEL_LENGTH - 1] + "…"


def _encode_figure(figure: Figure) -> str:
    with warnings.catch_warnings():
        # A name may have characters that the font lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        return encode_data_uri(figure.savefig)
