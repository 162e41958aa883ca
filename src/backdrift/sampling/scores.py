"""Bound the likelihood of a dataset."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from backdrift.conditioning import NetworkCondition
from backdrift.data.dataset import Dataset, iterate_chunks
from backdrift.data.text.sequence_dataset import SequenceDataset
from backdrift.runtime.escaping import escape_control_characters
from backdrift.runtime.randomness import RandomStream
from backdrift.sampling.pipeline import SamplingPipeline
from backdrift.sampling.score_files import format_scores

MIN_CALLS = 4
MAX_CALLS = 32
WINDOW_CALL_BUDGET = 8192
"""The network calls that all windows of one sequence share. Their noise averages out."""

DIGEST_SIZE = 16
REPORTED_OUTLIER_COUNT = 3
TERM_NAMES = ("prior", "diffusion", "reconstruction")

type EncodingCost = Callable[[np.ndarray, Tensor, NetworkCondition | None], Tensor]
"""Maps a batch's values, their encoding and their condition to nats: float64, shape (batch,)."""


@dataclass(frozen=True, repr=False)
class Score:
    """An upper bound on the negative log-likelihood, in bits for each dimension.

    Attributes:
        bits_per_dim: The bits of all examples over their dimensions.
        stderr: Its standard error: from the spread of the examples, which includes the noise of
            each one's estimate; for one example, from that noise alone.
        per_example: The bits for each dimension of each example, shape (count,). Equal examples
            get equal values. For sequences, their mean is another estimate of `bits_per_dim`.
        per_example_stderr: The noise of each example's estimate.
        terms: The parts of `bits_per_dim`: "prior", "diffusion" and "reconstruction". The last
            includes the cost of a sequence's length, and a density's change of units.
        per_step: The diffusion term by step, least noisy first; noisy unless the score is exact.
        network_calls: For each example.
        is_density: Whether the data is real-valued, so that the figure depends on its units.
        names: The examples' file names or FASTA headers.
    """

    bits_per_dim: float
    stderr: float
    per_example: np.ndarray
    per_example_stderr: np.ndarray
    terms: dict[str, float]
    per_step: np.ndarray
    network_calls: int
    is_density: bool
    names: list[str] | None

    def as_dict(self) -> dict[str, object]:
        """Return the fields as plain values, ready for JSON."""
        return {
            name: value.tolist() if isinstance(value, np.ndarray) else value
            for name, value in vars(self).items()
        }

    def to_columns(self) -> dict[str, list[str]]:
        """Return a table with one row for each example. One without a name gets its number."""
        names = self.names or [""] * len(self.per_example)
        return {
            "name": [name or str(number) for number, name in enumerate(names, 1)],
            "bits_per_dim": format_scores(self.per_example),
            "stderr": format_scores(self.per_example_stderr),
        }

    def __repr__(self) -> str:
        quantity = "density in the data's units" if self.is_density else "probability"
        lines = [
            f"{self.bits_per_dim:.4f} ± {self.stderr:.4f} bits/dim, bounding -log2 {quantity}",
            ", ".join(f"{name} {value:.4f}" for name, value in self.terms.items()),
            f"examples: {len(self.per_example)}, network calls each: {self.network_calls}",
        ]
        if len(self.per_example) > REPORTED_OUTLIER_COUNT:
            outliers = np.argsort(-self.per_example)[:REPORTED_OUTLIER_COUNT]
            lines.append(f"least likely: {', '.join(map(self._describe_example, outliers))}")
        return "\n".join(lines)

    def _describe_example(self, index: int) -> str:
        name = escape_control_characters(self.names[index]) if self.names else f"number {index + 1}"
        return f"{name} ({self.per_example[index]:.2f})"


@dataclass(frozen=True, repr=False)
class RowScore(Score):
    """A score whose examples are rows of a table.

    Attributes:
        keys: The columns that identify each row, such as its entity and its time, as text.
    """

    keys: dict[str, list[str]]

    def as_dict(self) -> dict[str, object]:
        """Return the fields ready for JSON, with None for the score of an empty row."""
        arrays = {"per_example": self.per_example, "per_example_stderr": self.per_example_stderr}
        return super().as_dict() | {
            name: [None if math.isnan(value) else value for value in array.tolist()]
            for name, array in arrays.items()
        }

    def to_columns(self) -> dict[str, list[str]]:
        columns = super().to_columns()
        del columns["name"]
        return self.keys | columns

    def _describe_example(self, index: int) -> str:
        name = escape_control_characters(" ".join(cells[index] for cells in self.keys.values()))
        return f"{name} ({self.per_example[index]:.2f})"


class _Estimates(NamedTuple):
    """The bounds of some examples, in nats.

    Attributes:
        terms: One row for each of `TERM_NAMES`, shape (3, count).
        variances: The Monte Carlo variance of each example's total, shape (count,).
        dimension_counts: Shape (count,).
        step_totals: The diffusion term by step, summed over the examples.
        network_calls: The most for any example.
    """

    terms: np.ndarray
    variances: np.ndarray
    dimension_counts: np.ndarray
    step_totals: np.ndarray
    network_calls: int


def score_dataset(
    pipeline: SamplingPipeline,
    dataset: Dataset,
    exact: bool,
    compute_encoding_cost: EncodingCost | None = None,
    calls: int = MAX_CALLS,
) -> Score:
    """Bound the likelihood of `dataset`, given the pipeline's condition.

    The total needs independent noise for each example, which averages out. A comparison of similar
    examples needs common random numbers, which cancel. So `per_example` of a `SequenceDataset`
    comes from a second pass. That of other data comes from the first, averaged over equal examples.

    Args:
        pipeline: Supplies the model, the seed and the batch size.
        dataset: Its windows' context is conditioned on, and not scored twice.
        exact: Sum every step, instead of making an unbiased estimate.
        compute_encoding_cost: Replaces the codec's method of that name, for a cost that depends
            on the condition.
        calls: The most network calls for each example, unless the score is exact.
    """
    estimate = partial(_estimate_bounds, pipeline, dataset, exact, compute_encoding_cost, calls)
    representatives, groups = _group_equal_examples(pipeline, dataset)
    independent = estimate(np.arange(len(dataset)), shares_noise=False)
    network_calls = independent.network_calls
    if isinstance(dataset, SequenceDataset) and len(dataset) > 1 and independent.variances.any():
        shared = estimate(representatives, shares_noise=True)
        group_nats = shared.terms.sum(0)
        group_variances = shared.variances
        network_calls += shared.network_calls
    else:
        group_sizes = np.bincount(groups)
        group_nats = np.bincount(groups, independent.terms.sum(0)) / group_sizes
        # That of one member, so that a sum over members, such as tiles, is not understated.
        group_variances = np.bincount(groups, independent.variances) / group_sizes
    example_divisors = independent.dimension_counts * math.log(2)
    divisor = example_divisors.sum()
    return Score(
        bits_per_dim=float(independent.terms.sum() / divisor),
        stderr=float(_compute_total_stderr(independent) / divisor),
        per_example=group_nats[groups] / example_divisors,
        per_example_stderr=np.sqrt(group_variances[groups]) / example_divisors,
        terms=dict(zip(TERM_NAMES, (independent.terms.sum(1) / divisor).tolist(), strict=True)),
        per_step=independent.step_totals / divisor,
        network_calls=network_calls,
        is_density=pipeline.codec.is_density,
        names=None if dataset.names is None else dataset.names.tolist(),
    )


def _estimate_bounds(
    pipeline: SamplingPipeline,
    dataset: Dataset,
    exact: bool,
    compute_encoding_cost: EncodingCost | None,
    calls: int,
    indices: np.ndarray,
    shares_noise: bool,
) -> _Estimates:
    """Score the examples at `indices`. With `shares_noise`, all get the noise of example 0."""
    codec = pipeline.codec
    device = pipeline.device
    network = pipeline.prepare_network("float32")
    if dataset.context_length:
        calls = min(max(WINDOW_CALL_BUDGET // len(dataset), MIN_CALLS), calls)
    order = _order_examples(pipeline, dataset, indices)

    def score_batch(rows: slice) -> tuple[Tensor, Tensor, int]:
        values = dataset.values[order[rows]]
        batch_indices = torch.from_numpy(order[rows])
        noise_indices = torch.zeros_like(batch_indices) if shares_noise else batch_indices
        rng = RandomStream(pipeline.seed, "score", indices=noise_indices)
        x = codec.encode(values, rng)
        context_lengths = dataset.context_length * (batch_indices > 0)
        is_scored = None
        if dataset.context_length:
            is_scored = (torch.arange(x.shape[1]) >= context_lengths[:, None]).to(device)
        condition = pipeline.select_condition(rows, len(order))
        bound = pipeline.process.bound(
            network,
            x.to(device),
            condition,
            exact=exact,
            calls=calls,
            seed=rng,
            gaps=is_scored,
        )
        if compute_encoding_cost is None:
            encoding_cost = codec.compute_encoding_cost(values, x)
        else:
            encoding_cost = compute_encoding_cost(values, x, condition)
        terms = bound.prior, bound.diffusion, bound.reconstruction + encoding_cost
        dimension_counts = codec.count_dimensions(x) - context_lengths
        columns = torch.stack([*terms, bound.variance, dimension_counts.double()], dim=1)
        return columns, bound.steps.sum(0), bound.calls

    batches = pipeline.map_batches(score_batch, len(order), "Scoring")
    columns, step_totals, call_counts = zip(*batches, strict=True)
    result_rows = np.empty(len(dataset), np.int64)
    result_rows[order] = np.arange(len(order))
    *terms, variances, dimension_counts = torch.cat(columns).numpy()[result_rows[indices]].T
    step_total = torch.nn.utils.rnn.pad_sequence(list(step_totals)).sum(1).numpy()
    return _Estimates(np.stack(terms), variances, dimension_counts, step_total, max(call_counts))


def _order_examples(
    pipeline: SamplingPipeline, dataset: Dataset, indices: np.ndarray
) -> np.ndarray:
    """Return indices that include `indices`, in the order in which to batch them."""
    # A pipeline loads the conditions of consecutive examples only.
    if pipeline.select_condition(slice(0, 1), len(dataset)) is not None:
        return np.arange(len(dataset))
    if not isinstance(dataset, SequenceDataset):
        return indices
    # Sequences of similar length share a batch, which then has little padding.
    padding = pipeline.codec.padding_value
    lengths = np.concatenate(
        [(chunk != padding).sum(1) for chunk in iterate_chunks(dataset.values)]
    )
    return np.asarray(indices[lengths[indices].argsort(kind="stable")])


def _group_equal_examples(
    pipeline: SamplingPipeline, dataset: Dataset
) -> tuple[np.ndarray, np.ndarray]:
    """Group the examples that have the same values and the same condition.

    Returns:
        The index of each group's first example, and the group of each example.
    """
    fields = {} if pipeline.condition is None else pipeline.condition.fields
    tensors = (tensor for field in fields.values() for tensor in field if len(tensor) > 1)
    columns = [dataset.values, *dataset.conditions.values(), *(t.cpu().numpy() for t in tensors)]
    # Windows differ in their context, and an object array holds references to images.
    if dataset.context_length or any(column[:1].dtype == object for column in columns):
        return np.arange(len(dataset)), np.arange(len(dataset))
    rows = zip(*(chain.from_iterable(iterate_chunks(column)) for column in columns), strict=True)
    contents = (b"".join(item.tobytes() for item in row) for row in rows)
    digests = np.fromiter(
        (hashlib.blake2b(content, digest_size=DIGEST_SIZE).digest() for content in contents),
        dtype=f"V{DIGEST_SIZE}",
    )
    _, representatives, groups = np.unique(digests, return_index=True, return_inverse=True)
    return representatives, groups


def _compute_total_stderr(estimates: _Estimates) -> float:
    """Return the standard error of the sum of independent estimates, in nats."""
    nats = estimates.terms.sum(0)
    dimension_counts = estimates.dimension_counts
    # The variance of a ratio of sums, to first order.
    residuals = nats - dimension_counts * nats.sum() / dimension_counts.sum()
    sample_variance = len(nats) * residuals.var(ddof=1) if len(nats) > 1 else 0
    return math.sqrt(max(sample_variance, estimates.variances.sum()))
