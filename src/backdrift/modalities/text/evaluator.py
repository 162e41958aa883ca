"""Evaluate text and sequences by their lengths, character n-grams, variety and novelty."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
from scipy.sparse import csr_array
from scipy.stats import ks_2samp
from sklearn.preprocessing import normalize

from backdrift.data.dataset import Values, iterate_chunks
from backdrift.evaluation.evaluator import Embeddings, Evaluator, HeldOutPairs, Metric
from backdrift.evaluation.figures import Figure, Findings, ReportPanel
from backdrift.modalities.text.codec import TextCodec

BUCKET_BITS = 20
SHORT_SEQUENCE_LENGTH = 64
MAX_CHECKED_PAIRS = 500
_FIBONACCI_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def iterate_ngrams(text: str, n: int) -> Iterator[str]:
    """Yield every substring of `n` characters."""
    return (text[start : start + n] for start in range(len(text) - n + 1))


def compute_ngram_distance(n: int, samples: Iterable[str], real: Iterable[str]) -> float:
    """Return the total variation ½ Σ |p(g) - q(g)| between two sets' frequencies of n-grams g."""
    sample_counts = _count_ngrams(samples, n)
    real_counts = _count_ngrams(real, n)
    sample_total = sample_counts.total() or 1
    real_total = real_counts.total() or 1
    differences = (
        abs(sample_counts[ngram] / sample_total - real_counts[ngram] / real_total)
        for ngram in sample_counts | real_counts
    )
    return sum(differences) / 2


def count_hashed_ngrams(texts: Sequence[str], sizes: Sequence[int]) -> csr_array:
    """Count n-grams of these `sizes` by hash, many times faster than HashingVectorizer does.

    Returns:
        The counts of each text, shape (len(texts), 2**BUCKET_BITS).
    """
    code_points = np.frombuffer("".join(texts).encode("utf-32-le"), np.uint32)
    text_indices = np.arange(len(texts), dtype=np.int32).repeat(_list_lengths(texts))
    hashes = np.ones(len(code_points) + 1, np.uint64)
    coordinates = []
    for n in range(1, max(sizes) + 1):
        hashes = (hashes[:-1] + code_points[n - 1 :]) * _FIBONACCI_MULTIPLIER
        if n in sizes:
            rows = text_indices[: len(hashes)]
            buckets = (hashes >> (64 - BUCKET_BITS)).astype(np.int32)
            is_within_text = rows == text_indices[n - 1 :]
            coordinates.append(np.stack([rows, buckets])[:, is_within_text])
    rows, buckets = np.hstack(coordinates)
    return csr_array((np.ones(len(rows)), (rows, buckets)), (len(texts), 2**BUCKET_BITS))


def _count_ngrams(texts: Iterable[str], n: int) -> Counter[str]:
    return Counter(ngram for text in texts for ngram in iterate_ngrams(text, n))


def _list_lengths(texts: Iterable[str]) -> list[int]:
    return [len(text) for text in texts]


def _compute_length_distance(samples: Iterable[str], real: Iterable[str]) -> float:
    return float(ks_2samp(_list_lengths(samples), _list_lengths(real), method="asymp").statistic)


class SequenceEvaluator(Evaluator):
    """Compares strings by their characters, whatever the model's vocabulary."""

    def __init__(self, codec: TextCodec) -> None:
        self.codec = codec
        self.settings = {"n-grams of": "characters"}
        self.default_sample_count = max(100, min(2000, 2**15 // codec.length))
        self.has_overlapping_examples = codec.is_running_text
        self.is_short = codec.length < SHORT_SEQUENCE_LENGTH
        self.panel_row_count = 16 if self.is_short else 6
        self.ngram_sizes = (1, 2, 3) if self.is_short and not codec.is_running_text else (5,)

    def convert_values(self, values: np.ndarray) -> np.ndarray:
        return self.convert_samples(self.codec.decode(self.codec.encode(values)))

    def convert_samples(self, samples: list[str]) -> np.ndarray:
        return np.array(samples, dtype=object)

    def subsample_training(self, training: Values) -> Values:
        is_sliding_view = isinstance(training, np.ndarray) and len(set(training.strides)) == 1
        if is_sliding_view and self.has_overlapping_examples:
            return training[:: max(1, self.codec.length // 8)]
        return training

    def create_metrics(self, training: Values) -> dict[str, Metric]:
        metrics = {
            f"{n}-gram_distance": Metric(
                f"Total variation of the frequencies of {n}-grams.",
                partial(compute_ngram_distance, n),
            )
            for n in (1, 2, 3)
        }
        metrics["unique"] = Metric(
            "Fraction of samples that are distinct.",
            lambda samples, _: len(set(samples)) / len(samples),
        )
        if self.codec.is_running_text:
            return metrics
        counts = Counter(
            text for chunk in iterate_chunks(training) for text in self.convert_values(chunk)
        )
        lengths = list(set(map(len, counts)))
        return metrics | {
            "novel": Metric(
                "Fraction that is not in the training data.",
                lambda samples, _: float(np.mean([text not in counts for text in samples])),
                # The Good-Turing estimate of the unseen mass is the fraction of singletons.
                floor=sum(count == 1 for count in counts.values()) / counts.total(),
            ),
            "valid_length": Metric(
                "Fraction whose length occurs in the training data.",
                lambda samples, _: float(np.isin(_list_lengths(samples), lengths).mean()),
            ),
            "length_distance": Metric(
                "Kolmogorov-Smirnov distance of the lengths.", _compute_length_distance
            ),
        }

    def check_conditions(self, pairs: HeldOutPairs) -> Findings:
        examples = pairs.select_evenly(min(MAX_CHECKED_PAIRS, self.default_sample_count))
        real = self.convert_values(examples.values[:])
        samples = self.convert_samples(pairs.draw(examples, 1))
        is_exact = samples == real
        figure = Figure.from_mean(
            is_exact,
            None,
            "Fraction of samples that equal the real sequence for their condition. "
            "It is low whenever many sequences suit one condition.",
        )
        conditions = pairs.format_conditions(examples[: self.panel_row_count])
        rows = zip(*conditions.values(), samples, real, strict=False)
        panel = ReportPanel(rows=list(map(list, rows)), header=[*conditions, "sample", "real"])
        return Findings({"exact_match": figure}, panels={"Samples for given conditions": panel})

    def embed_items(self, items: np.ndarray) -> Embeddings:
        # Runs of spaces would make all indented text look alike.
        texts = [re.sub(r"\s\s+", " ", f"\0{text}\0") for text in items]
        return normalize(count_hashed_ngrams(texts, self.ngram_sizes))

    def create_panel(self, items: np.ndarray) -> ReportPanel:
        return ReportPanel(rows=[[text] for text in items[: self.panel_row_count]])
