"""Generate the missing cells of a table's rows."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.special import ndtri

from backdrift.mixed import TableDiffusion
from backdrift.modalities.tables.codec import TableCodec
from backdrift.modalities.tables.columns.cells import parse_category
from backdrift.modalities.tables.columns.types import UNSEEN, CategoryColumn
from backdrift.modalities.tables.tasks.paired_sampling import select_conditions
from backdrift.network_protocol import with_precision
from backdrift.runtime.errors import require
from backdrift.runtime.randomness import RandomStream
from backdrift.sampling.pipeline import SamplingPipeline

AVERAGED_DRAWS = 24
MAX_DRAWN_ROWS = 2**16
MAX_PROBABILITIES = 2**22
MIN_RELATIVE_PROBABILITY = 0.1
"""A numeric category is a candidate if it is at least this probable, relative to the mode."""


def _can_estimate(pipeline: SamplingPipeline) -> bool:
    """Return whether the network learned to estimate, and no option asks for a sampler."""
    process = pipeline.process
    is_trained = isinstance(process, TableDiffusion) and process.quantiles is not None
    has_sampler_options = pipeline.sampler_config.list_given() or pipeline.noise is not None
    return is_trained and pipeline.classifier is None and not has_sampler_options


def _predict_cells(
    pipeline: SamplingPipeline, known: Tensor, gaps: Tensor
) -> tuple[Tensor, Tensor]:
    """Run `TableDiffusion.estimate` in batches."""
    process = pipeline.process
    assert isinstance(process, TableDiffusion)
    device = pipeline.device
    network = with_precision(pipeline.network, pipeline.precision, device)

    def estimate_batch(rows: slice) -> tuple[Tensor, Tensor]:
        condition = pipeline.select_condition(rows, len(known))
        return process.estimate(network, known[rows].to(device), gaps[rows].to(device), condition)

    batches = pipeline.map_batches(estimate_batch, len(known), "Filling")
    means, probabilities = zip(*batches, strict=True)
    return torch.cat(means), torch.cat(probabilities)


def impute_rows(
    codec: TableCodec,
    pipeline: SamplingPipeline,
    values: np.ndarray,
    gaps: np.ndarray,
    rng: RandomStream,
    draws: int | None,
    condition_indices: np.ndarray,
) -> np.ndarray:
    """Return `draws` random completions, or one best estimate: shape (copies, rows, columns).

    Args:
        values: Rows as a Dataset holds them, shape (rows, columns).
        gaps: True at the cells to generate. The result is meaningful only there.
        condition_indices: The index of each row's condition in `pipeline`, shape (rows,).
    """
    # Rows that lack only categories go together, and so skip the denoising of numbers.
    rows = np.flatnonzero(gaps.any(1))
    rows = rows[np.argsort(gaps[rows, : codec.number_count].any(1), kind="stable")]
    results = np.repeat(values[None], draws or 1, axis=0)
    if not draws and _can_estimate(pipeline):
        size = max(MAX_PROBABILITIES // (values.shape[1] * codec.symbol_count), 1)
        for start in range(0, len(rows), size):
            part = rows[start : start + size]
            selected = select_conditions(pipeline, condition_indices[part])
            results[0, part] = _estimate_cells(codec, selected, values[part], gaps[part])
        return results
    draw_count = draws or AVERAGED_DRAWS  # For an earlier run, or a sampler that the user chose.
    part_count = min(len(rows), 1 + len(rows) * draw_count // MAX_DRAWN_ROWS)
    for part in np.array_split(rows, part_count) if part_count else ():
        selected = select_conditions(pipeline, condition_indices[part].repeat(draw_count))
        drawn = _draw_cells(codec, selected, values[part], gaps[part], draw_count, rng, not draws)
        pipeline.call_count = selected.call_count  # The next call needs other noise.
        results[:, part] = drawn.swapaxes(0, 1) if draws else _summarize_draws(codec, drawn)
    return results


def _get_hidden_cells(codec: TableCodec, values: np.ndarray, gaps: np.ndarray) -> Tensor:
    """Return where an encoded row is unknown: at gaps, and at categories that are new."""
    hidden = np.pad(gaps, ((0, 0), (0, len(codec.optional_indices))))
    hidden[:, codec.number_count : gaps.shape[1]] |= values[:, codec.number_count :] == UNSEEN
    return torch.from_numpy(hidden)


def _estimate_cells(
    codec: TableCodec, pipeline: SamplingPipeline, values: np.ndarray, gaps: np.ndarray
) -> np.ndarray:
    """Return each number's conditional mean and each category's best value, like `values`."""
    known = codec.encode(np.where(gaps, 0, values))
    means, probabilities = _predict_cells(pipeline, known, _get_hidden_cells(codec, values, gaps))
    is_finite = means.isfinite().all() and probabilities.isfinite().all()
    require(is_finite, "The network gave NaN or infinity, so there are no estimates.")
    estimates = np.empty_like(values)
    for index, column in enumerate(codec.modeled_columns):
        if isinstance(column, CategoryColumn):
            column_probabilities = probabilities[
                :, index - codec.number_count, : len(column.values)
            ]
            estimates[:, index] = _choose_category(column, column_probabilities.numpy())
        else:
            marginal = column.marginal
            mean = marginal.round_to_grid(means[:, index].numpy())
            estimates[:, index] = mean.clip(marginal.low, marginal.high)
    return estimates


def _choose_category(column: CategoryColumn, probabilities: np.ndarray) -> np.ndarray:
    """Return the index of each row's mode or, for numbers, of the value nearest to the mean."""
    if column.placeholder_index is not None:  # It is never a cell's true value.
        is_placeholder = np.arange(len(column.values)) == column.placeholder_index
        return np.asarray(np.where(is_placeholder, np.finfo(float).tiny, probabilities).argmax(1))
    if pd.api.types.pandas_dtype(column.dtype).kind not in "iuf":
        return np.asarray(probabilities.argmax(1))
    numbers = np.zeros(len(column.values))  # A missing value has no number, and probability 0.
    numbers[column.missing_count :] = list(map(parse_category, column.present_values))
    distances = abs(numbers - (probabilities @ numbers)[:, None])
    # The numbers may be codes, and then an improbable one between two modes is no compromise.
    is_candidate = probabilities >= MIN_RELATIVE_PROBABILITY * probabilities.max(1, keepdims=True)
    return np.asarray(np.where(is_candidate, distances, np.inf).argmin(1))


def _draw_cells(
    codec: TableCodec,
    pipeline: SamplingPipeline,
    values: np.ndarray,
    gaps: np.ndarray,
    draw_count: int,
    rng: RandomStream,
    is_stratified: bool,
) -> np.ndarray:
    """Return values for the gaps, none of them missing: shape (rows, draw_count, columns)."""
    hidden = _get_hidden_cells(codec, values, gaps).repeat_interleave(draw_count, dim=0)
    known = codec.encode(np.where(gaps, 0, values).repeat(draw_count, axis=0), rng)
    missing_indices = [
        0 if c.missing_text is not None else -1 for c in codec.modeled_columns[codec.number_count :]
    ]
    avoid = torch.tensor([*missing_indices, *[-1] * len(codec.optional_indices)], dtype=torch.long)
    avoid = avoid.where(hidden[:, codec.number_count :], -1)
    noise = None
    if is_stratified:  # Evenly spread noise lowers the variance of the mean.
        shape = (len(values), draw_count, known.shape[1])
        probabilities = (rng.uniform(shape).argsort(1) + rng.uniform(shape)) / draw_count
        noise = ndtri(probabilities).flatten(0, 1).float()
    x = pipeline.generate(len(known), known=known, gaps=hidden, avoid=avoid, noise=noise)
    return codec.decode_values(x).reshape(len(values), draw_count, -1)


def _summarize_draws(codec: TableCodec, drawn: np.ndarray) -> np.ndarray:
    """Return the mean of each number's draws, and the mode of each category's."""
    typical = torch.from_numpy(drawn).mode(1).values.numpy()
    for index, column in enumerate(codec.number_columns):
        typical[:, index] = column.marginal.round_to_grid(drawn[:, :, index].mean(1))
    return typical
