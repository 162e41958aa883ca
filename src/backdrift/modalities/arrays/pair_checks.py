"""Compare draws for held-out conditions with the arrays that those conditions came with."""

import numpy as np

from backdrift.data.dataset import Dataset
from backdrift.data.images import pictures
from backdrift.evaluation import charts
from backdrift.evaluation.evaluator import HeldOutPairs
from backdrift.evaluation.figures import Figure, Findings, ReportPanel
from backdrift.evaluation.posterior import check_posterior
from backdrift.modalities.arrays.codec import ArrayCodec
from backdrift.modalities.arrays.fields import ArrayField
from backdrift.modalities.arrays.images import convert_to_8_bit, is_drawable
from backdrift.modalities.arrays.summaries import color_uncertainty

MAX_POSTERIOR_DIMENSIONS = 256
MAX_POSTERIOR_PAIRS = 250
POSTERIOR_DRAW_COUNT = 199
MAX_POINTWISE_VALUES = 2**17
MAX_POINTWISE_PAIRS = 32
MAX_SHOWN_PAIRS = 8
POINTWISE_DRAW_COUNT = 19
"""The range of so many draws is a 90% interval."""


def check_pairs(codec: ArrayCodec, pairs: HeldOutPairs) -> Findings:
    """Test the posterior of a vector, or else the accuracy and the intervals of each value."""
    value_count = pairs.dataset.values[0].size
    if not codec.layout.axis_count and value_count <= MAX_POSTERIOR_DIMENSIONS:
        examples = pairs.select_evenly(MAX_POSTERIOR_PAIRS)
        draws = pairs.draw(examples, POSTERIOR_DRAW_COUNT).reshape(len(examples), -1, value_count)
        names = [f"entry {index}" for index in range(value_count)]
        return check_posterior(examples.values[:].reshape(-1, value_count), draws, names)
    examples = pairs.select_evenly(
        min(max(MAX_POINTWISE_VALUES // value_count, 2), MAX_POINTWISE_PAIRS)
    )
    truth = examples.values[:]
    draws = pairs.draw(examples, POINTWISE_DRAW_COUNT).reshape(len(truth), -1, *truth.shape[1:])
    panels = {}
    if is_drawable(codec):
        heading = "Any given image, the real one, two draws, the mean and the uncertainty"
        panels[heading] = _create_panel(codec, pairs, examples, draws)
    return Findings(_measure_values(codec, truth, draws), panels=panels)


def compute_coverage(truth: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Return the probability that each true value is within the range of its draws.

    Args:
        truth: Shape (pairs, ...).
        draws: Shape (pairs, draws, ...). The true value ranks at random among those equal to it.
    """
    below = (draws < truth[:, None]).sum(1)
    above = (draws > truth[:, None]).sum(1)
    rank_count = draws.shape[1] - below - above + 1
    return np.asarray(1 - ((below == 0).astype(int) + (above == 0)) / rank_count)


def _measure_values(codec: ArrayCodec, truth: np.ndarray, draws: np.ndarray) -> dict[str, Figure]:
    def average_positions(values: np.ndarray) -> np.ndarray:
        return np.asarray(values.reshape(len(values), -1).mean(1))

    coverage = average_positions(compute_coverage(truth, draws))
    figures = {
        "coverage_90": Figure.from_mean(
            coverage, 0.9, "Fraction of real values inside the 90% interval."
        )
    }
    if codec.symbol_count:
        matches = average_positions(draws == truth[:, None])
        figures["accuracy"] = Figure.from_mean(
            matches, None, "Fraction of drawn values that equal the real one."
        )
    else:
        errors = average_positions((draws.mean(1) - truth) ** 2) ** 0.5
        meaning = (
            f"Root-mean-square error of the mean of {draws.shape[1]} draws, in the data's units."
        )
        figures["error_of_mean"] = Figure.from_mean(errors, None, meaning)
    return figures


def _create_panel(
    codec: ArrayCodec, pairs: HeldOutPairs, examples: Dataset, draws: np.ndarray
) -> ReportPanel:
    shown = slice(MAX_SHOWN_PAIRS)
    draws = draws[shown]
    columns = [
        convert_to_8_bit(field.codec, np.nan_to_num(examples.conditions[field.name][shown]))
        for field in pairs.condition_codec.fields
        if isinstance(field, ArrayField) and field.name in examples.conditions
        if field.is_aligned and is_drawable(field.codec)
    ]
    for images in (examples.values[shown], draws[:, 0], draws[:, 1], draws.mean(1)):
        columns.append(convert_to_8_bit(codec, images))
    deviations = np.moveaxis(codec.layout.to_network(draws.std(1)), 1, 3)
    columns.append(np.moveaxis(np.stack(list(map(color_uncertainty, deviations))), 3, 1))
    cells = [_convert_to_rgb(image) for row in zip(*columns, strict=True) for image in row]
    return ReportPanel(
        charts.encode_data_uri(pictures.draw_grid(np.stack(cells), len(columns)).save)
    )


def _convert_to_rgb(image: np.ndarray) -> np.ndarray:
    return np.moveaxis(np.asarray(pictures.to_image(image).convert("RGB")), 2, 0)
