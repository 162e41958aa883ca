"""Draw the samples of a request part by part, each with its condition."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch
lazy import pandas as pd

from backdrift.conditioning import LABEL, merge_conditions
from backdrift.data.codec import Samples
from backdrift.modalities.base import AnyModality, TaskOptions
from backdrift.pairing.request import Request
from backdrift.runtime.errors import InputError, require
from backdrift.runtime.logging import logger
from backdrift.runtime.randomness import RandomStream
from backdrift.sampling.pipeline import SamplingPipeline

DEFAULT_SAMPLE_COUNT = 16
MAX_PART_SIZE = 2**16
MAX_PART_VALUES = 2**22
MIN_CANDIDATES = 256
"""A redraw may have this many candidates, so parts draw from streams at least as far apart."""

MAX_ATTEMPTS = 1000
"""`accept` may reject this many candidates in a row for one sample."""

type Accept = Callable[[Samples], object]
"""Returns whether to keep one sample: a string, an array, or a table's row as a Series."""


@dataclass(frozen=True)
class Generation:
    """A number of samples, in which the draws for one condition are consecutive.

    Attributes:
        pipeline: Its condition holds the labels, if the user gave any.
        count: The number of samples, a multiple of that of the conditions.
    """

    modality: AnyModality
    pipeline: SamplingPipeline
    request: Request
    task_options: TaskOptions
    count: int
    accept: Accept | None = None

    @property
    def draw_count(self) -> int:
        """The number of samples for each condition."""
        return self.count // _count_conditions(self.pipeline, self.request)

    def describe_sampler(self) -> str:
        """Name the sampler and its step count."""
        pipeline = self.pipeline
        shape = pipeline.codec.encoded_shape
        return pipeline.process.plan_sampling(
            pipeline.sampler_config, shape, is_filling=False
        ).description

    def draw_all(self) -> Samples:
        """Return all samples at once."""
        samples = join_samples(list(self.iterate_parts(self.count)))
        return self._name_samples(samples, np.arange(self.count))

    def iterate_parts(self, part_size: int | None) -> Iterator[Samples]:
        """Yield the samples, at most `part_size` at a time. By default a part takes megabytes."""
        noise = self.pipeline.noise
        require(
            noise is None or len(noise) == self.count, f"`noise` must hold {self.count} examples."
        )
        require(noise is None or self.accept is None, "`accept` cannot redraw a given `noise`.")
        # What `accept` draws depends on the part, which must therefore not depend on the caller.
        for rows in self._split_rows(part_size if self.accept is None else None):
            indices = np.arange(rows.start, rows.stop)
            if self.accept is None:
                samples = self._draw_samples(indices, rows.start)
            else:
                samples = self._draw_accepted(indices, self.accept)
            yield self._name_samples(samples, indices)

    def _split_rows(self, part_size: int | None) -> Iterator[range]:
        """Yield runs of samples that have one shape."""
        shapes = self.modality.list_sample_shapes(self.request.columns)
        draw_count = self.count // len(shapes)
        start = 0
        for index, shape in enumerate(shapes, 1):
            if index < len(shapes) and shapes[index] == shape:
                continue
            value_count = math.prod(shape) + self.request.codec.count_values()
            size = max(1, min(MAX_PART_SIZE, MAX_PART_VALUES // value_count))
            # Conditions are encoded a part at a time, and may be far larger than their samples.
            size = (
                part_size if part_size and self.request.is_empty else min(size, part_size or size)
            )
            stop = index * draw_count
            yield from (range(i, min(i + size, stop)) for i in range(start, stop, size))
            start = stop

    def _draw_samples(self, indices: np.ndarray, first: int, attempt: int = 0) -> Samples:
        """Draw the samples with these indices, from the noise of those that `first` starts."""
        pipeline = self.pipeline
        seed = pipeline.seed + attempt * 2**32
        condition_indices = indices // self.draw_count
        labels = pipeline.condition
        if labels is not None:
            labels = labels[torch.from_numpy(condition_indices % len(labels))]
        elif pipeline.classifier is None and self.request.is_empty:
            label_rng = RandomStream(seed, "labels", first=first)
            labels = self.request.codec.draw_labels(len(indices), label_rng)
        part = replace(
            pipeline,
            seed=seed,
            condition=merge_conditions(labels, self.request.encode(condition_indices, seed, first)),
            noise=None if pipeline.noise is None else pipeline.noise[first : first + len(indices)],
            first=first,
            call_count=min(attempt, 1),
        )
        rng = RandomStream(seed, "codec", first=first)
        samples = self.modality.sample(part, len(indices), rng, self.task_options)
        cells = self.request.select_cells(condition_indices, seed, first)
        return self.modality.join_conditions(samples, cells) if cells else samples

    def _draw_accepted(self, indices: np.ndarray, accept: Accept) -> Samples:
        """Draw candidates for each sample until one is accepted."""
        pending = np.arange(len(indices))
        parts = []
        positions = []
        attempt_count = 0
        candidate_count = 0
        while len(pending):
            if attempt_count >= MAX_ATTEMPTS or (
                len(pending) == len(indices) and candidate_count >= 10 * MAX_ATTEMPTS
            ):
                raise InputError(
                    f"`accept` kept {len(indices) - len(pending):,} of {candidate_count:,} "
                    f"candidates, and none of {attempt_count:,} for sample {indices[pending[0]]}."
                )
            # Several candidates for each sample at once, since small batches are slow.
            repeat_count = max(
                1, min(attempt_count, max(len(indices), MIN_CANDIDATES) // len(pending))
            )
            owners = pending.repeat(repeat_count)
            candidates = self._draw_samples(
                indices[owners], int(indices[0]) * MIN_CANDIDATES, attempt_count
            )
            is_pending = np.isin(np.arange(len(indices)), pending)
            kept = []
            for row, candidate in enumerate(_iterate_samples(candidates)):
                if is_pending[owners[row]]:
                    candidate_count += 1
                    if accept(candidate):
                        is_pending[owners[row]] = False
                        kept.append(row)
            parts.append(_select_samples(candidates, kept))
            positions.append(owners[kept])
            pending = np.flatnonzero(is_pending)
            attempt_count += repeat_count
        logger.info(f"Accepted {len(indices):,} of {candidate_count:,} candidates.")
        return _select_samples(join_samples(parts), np.concatenate(positions).argsort().tolist())

    def _name_samples(self, samples: Samples, indices: np.ndarray) -> Samples:
        """Let the modality name samples after their conditions' files, numbering several draws."""
        names = self.request.file_stems
        if names is None:
            return samples
        draw_count = self.count // len(names)
        stems = [names[index] for index in indices // draw_count]
        if draw_count > 1:
            numbers = indices % draw_count + 1
            stems = [f"{stem}-{number}" for stem, number in zip(stems, numbers, strict=True)]
        return self.modality.name_samples(samples, stems)


def _count_conditions(pipeline: SamplingPipeline, request: Request) -> int:
    """Return the number of conditions, in which the labels and the other fields must agree."""
    label_count = 1 if pipeline.condition is None else len(pipeline.condition)
    require(
        1 in (label_count, request.count) or label_count == request.count,
        f"There are {label_count:,} values of `label` for {request.count:,} conditions.",
    )
    return max(label_count, request.count)


def count_samples(
    n: int | None, draws: int | None, pipeline: SamplingPipeline, request: Request, has_source: bool
) -> int:
    """Return how many samples to draw. `has_source` says whether the user gave a `condition`."""
    require(draws is None or draws >= 1, f"`draws={draws}` must be at least 1.")
    condition_count = _count_conditions(pipeline, request)
    if n is None:
        is_default = draws is None and condition_count == 1 and not has_source
        return DEFAULT_SAMPLE_COUNT if is_default else condition_count * (draws or 1)
    require(n >= 1, f"The number of samples must be 1 or more, not {n}.")
    name = next((name for name, values in request.columns.items() if len(values) > 1), LABEL)
    require(
        n == condition_count * (draws or 1) or (condition_count == 1 and draws is None),
        f"There are {condition_count:,} values of {name} for {n:,} examples. "
        "Omit `n`, and set the number of samples for each with `draws`.",
    )
    return n


def join_samples(parts: Sequence[Samples]) -> Samples:
    """Concatenate parts: to a list if they are lists, or arrays that differ in shape."""
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], np.ndarray) and len({part.shape[1:] for part in parts}) == 1:
        return np.concatenate(parts)
    if isinstance(parts[0], np.ndarray | list):
        return list(chain.from_iterable(parts))
    return pd.concat(parts, ignore_index=True)


def _iterate_samples(samples: Samples) -> Iterator[Samples]:
    if isinstance(samples, np.ndarray | list):
        return iter(samples)
    return (row for _, row in samples.iterrows())


def _select_samples(samples: Samples, indices: list[int]) -> Samples:
    if isinstance(samples, list):
        return [samples[index] for index in indices]
    if isinstance(samples, np.ndarray):
        return samples[indices]
    return samples.iloc[indices].reset_index(drop=True)
