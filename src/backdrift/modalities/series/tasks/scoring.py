"""Bound the likelihood of each row of a series, given the rows before it."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from backdrift.gaussian import GaussianDiffusion
from backdrift.gaussian.likelihood import with_standard_normal_variance
from backdrift.modalities.series.anchors import find_anchors
from backdrift.modalities.series.datasets import SeriesDataset
from backdrift.modalities.series.predictor import Predictor
from backdrift.process import Bound
from backdrift.runtime.randomness import RandomStream
from backdrift.sampling.scores import MAX_CALLS, TERM_NAMES, RowScore

STEPS_PER_SCORED_ROW = 16
REPEAT_COUNT = 2
"""Independent estimates of each bound, whose difference gives its standard error."""


def score_rows(predictor: Predictor, dataset: SeriesDataset, exact: bool) -> RowScore:
    """Return the bits for each value of each row, in the source's order. An empty row gets NaN.

    The rows' bounds add up to one on the whole series. Each is that of white-noise latents, which
    has a closed form, plus the denoiser's difference from it, which is estimated with shared noise.
    """
    codec = predictor.codec
    assert isinstance(predictor.pipeline.process, GaussianDiffusion)
    process = with_standard_normal_variance(predictor.pipeline.process)
    network = predictor.pipeline.prepare_network("float32")
    seed = predictor.pipeline.seed
    indices = dataset.observed_indices
    starts = indices - codec.context_length
    anchors = find_anchors(codec, dataset, dataset.find_series(indices), starts, looks_ahead=False)

    def prepare_rows(first: int, stop: int) -> tuple[Tensor, ...]:
        windows = dataset.gather_around(
            indices[first:stop], codec.context_length, codec.window_length
        )
        is_known = np.isfinite(
            windows.values[:, codec.context_length, codec.layout.channel_indices]
        )
        rng = RandomStream(seed, "dequantization", first=first)
        return torch.from_numpy(is_known.sum(1)), *predictor.prepare_scoring(
            replace(windows, anchors=anchors[first:stop]), rng
        )

    def score_batch(rows: slice) -> tuple[Tensor, Tensor, int]:
        # The denoiser sees one step of each window, so it takes larger batches than the encoder.
        size = predictor.choose_batch_size(codec.window_length)
        parts = (
            prepare_rows(i, min(i + size, rows.stop)) for i in range(rows.start, rows.stop, size)
        )
        counts, latents, condition, nats = map(torch.cat, zip(*parts, strict=True))

        def compute_bound(repeat: int, is_white: bool) -> Bound:
            return process.bound(
                _predict_white_noise if is_white else network,
                latents,
                condition,
                exact=exact,
                calls=MAX_CALLS // REPEAT_COUNT,
                seed=RandomStream(seed, "score", repeat, first=rows.start),
            )

        differences = torch.zeros(len(nats), REPEAT_COUNT, dtype=torch.float64)
        step_totals = torch.zeros(process.schedule.steps - 1, dtype=torch.float64)
        call_count = 1
        for repeat in range(REPEAT_COUNT if codec.layout.number_indices else 0):
            own = compute_bound(repeat, is_white=False)
            white = compute_bound(repeat, is_white=True)
            differences[:, repeat] = own.total - white.total
            step_totals += (own.steps.sum(0) - white.steps.sum(0)) / REPEAT_COUNT
            call_count += own.calls
        columns = [nats, differences.mean(1), differences.var(1) / REPEAT_COUNT]
        return torch.stack([*columns, counts], dim=1), step_totals, call_count

    batches = predictor.map_batches(score_batch, len(indices), STEPS_PER_SCORED_ROW, "Scoring")
    columns, step_totals, call_counts = zip(*batches, strict=True)
    closed_form, difference, variance, counts = torch.cat(columns).numpy().T
    nats = closed_form + difference
    divisors = counts * math.log(2)
    total = divisors.sum()

    def spread_to_rows(values: np.ndarray) -> np.ndarray:
        steps = np.full(len(dataset), np.nan)
        steps[indices] = values / divisors
        return np.asarray(steps[dataset.row_indices])

    deviations = nats - divisors * nats.sum() / total
    terms = (0.0, float(difference.sum() / total), float(closed_form.sum() / total))
    return RowScore(
        bits_per_dim=float(nats.sum() / total),
        stderr=math.sqrt(max(np.square(deviations).sum(), variance.sum())) / float(total),
        per_example=spread_to_rows(nats),
        per_example_stderr=spread_to_rows(np.sqrt(variance)),
        terms=dict(zip(TERM_NAMES, terms, strict=True)),
        per_step=torch.stack(step_totals).sum(0).numpy() / total,
        network_calls=max(call_counts),
        is_density=codec.is_density,
        names=None,
        keys=_list_keys(dataset, codec.layout.table.entity_column),
    )


def _predict_white_noise(x: Tensor, time: Tensor, condition: Tensor) -> Tensor:
    """Return the exact velocity of standard normal data."""
    return torch.zeros_like(x)


def _list_keys(dataset: SeriesDataset, entity_name: str | None) -> dict[str, list[str]]:
    keys = {}
    if entity_name and (entities := dataset.list_entities(entity_name)) is not None:
        series = dataset.find_series(dataset.row_indices)
        keys[entity_name] = entities.astype(str).to_numpy(object)[series].tolist()
    return keys | {dataset.time.column.name: dataset.time.format_times(dataset.row_times)}
