"""Find samples that copy training examples."""

import math
from dataclasses import dataclass

import numpy as np
lazy from scipy import sparse
lazy from sklearn.metrics import pairwise_distances_argmin_min, pairwise_distances_chunked

from backdrift.data.dataset import Values, iterate_chunks, sample_examples
from backdrift.data.splits import group_duplicates
from backdrift.evaluation.evaluator import Embeddings, Evaluator, RealData
from backdrift.evaluation.figures import Figure, ReportPanel

MAX_COPY_DISTANCE_RATIO = 1 / 3
"""A copy's distance to its original, relative to that of a typical real example."""

DISTANCE_TOLERANCE = 1e-4
MIN_EXCESS_COPY_FRACTION = 0.05
MIN_EXCESS_STDERRS = 2
MAX_NATURAL_COPY_FRACTION = 0.5
SHOWN_PAIR_COUNT = 16


@dataclass(frozen=True)
class MemorizationResult:
    """The result of `check_memorization`.

    Attributes:
        panel: The closest samples, each with its nearest training example.
        closest_distance: To the closest training example; None if nothing is held out.
    """

    figures: dict[str, Figure]
    panel: ReportPanel
    closest_distance: Figure | None

    @property
    def has_copies(self) -> bool:
        """Whether clearly more samples than real examples are near copies."""
        copies = self.figures["copies"]
        margin = MIN_EXCESS_COPY_FRACTION + MIN_EXCESS_STDERRS * copies.stderr
        return copies.value > (copies.floor or 0) + margin

    def add_notes(self, notes: list[str]) -> list[str]:
        """Return `notes`, with any warning before them and any caveat after them."""
        copies = self.figures["copies"]
        if self.has_copies:
            fraction = f"{copies.value:.0%}"
            warning = f"Memorisation: {fraction} of samples are near copies of training examples."
            notes = [warning, *notes]
        if (copies.floor or 0) > MAX_NATURAL_COPY_FRACTION:
            caveat = (
                "Most training examples have duplicates, so copying cannot be told from chance."
            )
            notes = [*notes, caveat]
        return notes


def check_memorization(
    evaluator: Evaluator, samples: np.ndarray, real: RealData, default_distance: float
) -> MemorizationResult:
    """Compare samples with the training values, and with the held-out ones if there are any.

    Args:
        samples: Items of `evaluator`.
        default_distance: The typical distance between real examples, if none is held out.
    """
    has_held_out = len(real.held_out) > 0
    queries = [evaluator.embed_items(samples)]
    if has_held_out:
        held_out = sample_examples(real.held_out, len(samples))
        queries.append(evaluator.embed_items(evaluator.convert_values(held_out)))
    stack = sparse.vstack if sparse.issparse(queries[0]) else np.vstack
    all_distances, indices = find_nearest(evaluator, stack(queries), real.training)
    distances, held_out_distances = np.split(all_distances, [len(samples)])
    figures = {
        "copies": _measure_copies(distances, held_out_distances, real.training, default_distance)
    }
    if has_held_out and not evaluator.has_overlapping_examples:
        distances_to_held_out, _ = find_nearest(evaluator, queries[0], real.held_out)
        figures["nearer_to_training"] = _measure_nearness(distances, distances_to_held_out, real)
    closest = np.argsort(distances, kind="stable")[:SHOWN_PAIR_COUNT]
    originals = evaluator.convert_values(real.training[indices[closest]])
    panel = evaluator.create_pair_panel(samples[closest], originals)
    meaning = "Mean distance to the closest training example. Below the floor suggests copying."
    closest_distance = None
    if has_held_out:
        closest_distance = Figure.from_mean(distances, held_out_distances, meaning)
    return MemorizationResult(figures, panel, closest_distance)


def _measure_copies(
    distances: np.ndarray, held_out_distances: np.ndarray, training: Values, default_distance: float
) -> Figure:
    """Return the fraction of near copies, given distances to the closest training example."""
    has_held_out = len(held_out_distances) > 0
    typical_distance = float(np.median(held_out_distances)) if has_held_out else default_distance
    threshold = MAX_COPY_DISTANCE_RATIO * typical_distance + DISTANCE_TOLERANCE
    # Where examples repeat by nature, as names do, so will a model's. Held-out ones may not.
    groups = group_duplicates(training)
    floor = float((np.bincount(groups)[groups] > 1).mean())
    if has_held_out:
        floor = max(floor, float((held_out_distances <= threshold).mean()))
    meaning = "Fraction that nearly equals a training example."
    return Figure.from_mean(distances <= threshold, floor, meaning)


def _measure_nearness(to_training: np.ndarray, to_held_out: np.ndarray, real: RealData) -> Figure:
    """Return the fraction of samples that are nearer to training data, for sets of equal size."""
    sample_count = len(to_training)
    is_tie = np.isclose(to_training, to_held_out, atol=DISTANCE_TOLERANCE)
    # A pseudocount of 0.25 on each side keeps the odds finite.
    nearer_count = np.where(is_tie, 0.5, to_training < to_held_out).sum() + 0.25
    farther_count = sample_count + 0.5 - nearer_count
    fraction = 1 / (1 + farther_count / nearer_count * len(real.training) / len(real.held_out))
    log_odds_stderr = math.sqrt(1 / nearer_count + 1 / farther_count + 1 / len(real.held_out))
    stderr = fraction * (1 - fraction) * log_odds_stderr
    meaning = "Fraction nearer to training data than to as much held-out data."
    return Figure(fraction, stderr, 0.5, None, sample_count, meaning)


def find_nearest(
    evaluator: Evaluator, queries: Embeddings, values: Values
) -> tuple[np.ndarray, np.ndarray]:
    """Return each query's distance to the closest of a Dataset's `values`, and that one's index."""
    min_distances = np.full(queries.shape[0], np.inf)
    nearest_indices = np.zeros(queries.shape[0], dtype=int)
    start = 0
    for chunk in iterate_chunks(values):
        embeddings = evaluator.embed_items(evaluator.convert_values(chunk))
        indices, distances = _search_chunk(queries, embeddings)
        nearest_indices = np.where(distances < min_distances, start + indices, nearest_indices)
        min_distances = np.minimum(min_distances, distances)
        start += len(chunk)
    return min_distances, nearest_indices


def _search_chunk(queries: Embeddings, embeddings: Embeddings) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each query's nearest embedding, and its distance."""
    if not sparse.issparse(embeddings):
        indices, distances = pairwise_distances_argmin_min(queries, embeddings)
        return indices, distances
    # That function iterates over every sparse pair. A product visits only shared entries.
    blocks = pairwise_distances_chunked(queries, embeddings, working_memory=64)
    indices, distances = zip(*((block.argmin(1), block.min(1)) for block in blocks), strict=True)
    return np.concatenate(indices), np.concatenate(distances)
