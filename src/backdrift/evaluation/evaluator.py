"""What evaluation needs to know about a kind of data."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
lazy from scipy.sparse import csr_array

from backdrift.data.codec import Samples
from backdrift.data.conditions import ConditionCodec
from backdrift.data.dataset import Dataset, Values
from backdrift.data.sources import Source
from backdrift.evaluation.figures import Figure, Findings, ReportPanel

JACKKNIFE_GROUP_COUNT = 8

type Embeddings = np.ndarray | csr_array
"""Shape (items, dimensions). The Euclidean distance of two rows is small for a near copy."""


@dataclass(frozen=True)
class Metric:
    """`measure(samples, real)` compares two sets of features.

    Attributes:
        floor: A fixed floor, if the available real examples cannot substitute for new ones.
    """

    meaning: str
    measure: Callable[[np.ndarray, np.ndarray], float]
    floor: float | None = None

    def compute_figure(
        self, samples: np.ndarray, control: np.ndarray, reference: np.ndarray
    ) -> Figure:
        """Compare the features of `samples` with `reference`; real `control` gives the floor."""
        value, stderr = self._estimate_with_jackknife(samples, reference)
        if self.floor is not None:
            return Figure(value, stderr, self.floor, None, len(reference), self.meaning)
        floor, floor_stderr = self._estimate_with_jackknife(control, reference)
        return Figure(value, stderr, floor, floor_stderr, len(reference), self.meaning)

    def _estimate_with_jackknife(
        self, first: np.ndarray, second: np.ndarray
    ) -> tuple[float, float]:
        """Return the metric, and its standard error from omitting each group of both sets."""
        groups = np.arange(len(first)) % JACKKNIFE_GROUP_COUNT
        masks = (groups != group for group in range(JACKKNIFE_GROUP_COUNT))
        deviation = np.std([self.measure(first[mask], second[mask]) for mask in masks])
        stderr = deviation * math.sqrt(JACKKNIFE_GROUP_COUNT - 1)
        return float(self.measure(first, second)), float(stderr)


@dataclass(frozen=True)
class RealData:
    """The real examples, divided by whether the model trained on them.

    Attributes:
        training: The training values or, if those are unknown, all the given ones.
        held_out: Values that the model did not train on; may be empty.
        training_source: The training data as the user gave it; None if it is unknown.
    """

    training: Values
    held_out: Values
    training_source: Source | None


@dataclass(frozen=True)
class CheckInputs:
    """The input of `Evaluator.run_checks`.

    Attributes:
        samples: As `Model.sample` returned them.
        sample_items: The same, after `Evaluator.convert_samples`.
        test_values: The held-out values if there are any, and otherwise all the given ones.
        closest_distance: From a sample to the closest training example; None with no held-out data.
    """

    samples: Samples
    sample_items: np.ndarray
    real: RealData
    test_values: Values
    closest_distance: Figure | None


@dataclass(frozen=True)
class HeldOutPairs:
    """Examples with their conditions: held-out ones, if there are any.

    Attributes:
        draw: Given some of `dataset` and a count, returns that many consecutive samples for each.
    """

    dataset: Dataset
    condition_codec: ConditionCodec
    draw: Callable[[Dataset, int], Samples]

    def select_evenly(self, max_count: int) -> Dataset:
        """Return at most `max_count` examples."""
        count = min(max_count, len(self.dataset))
        return self.dataset[np.arange(count) * len(self.dataset) // count]

    def format_conditions(self, examples: Dataset) -> dict[str, list[str]]:
        """Return each field's values for `examples`, as text."""
        fields = self.condition_codec.fields_by_name
        return {n: fields[n].format_values(values[:]) for n, values in examples.conditions.items()}


class Evaluator(ABC):
    """The metrics of one modality. They take "items": an array with one example at each index.

    Attributes:
        default_sample_count: The default of `n`.
        has_overlapping_examples: Whether training examples overlap, as windows of one text do.
        shows_real_data: Whether the report may show real examples, or samples that reveal them.
        settings: What the figures depend on, for the report.
    """

    default_sample_count = 1000
    has_overlapping_examples = False
    shows_real_data = True
    settings: dict[str, str]

    def convert_values(self, values: np.ndarray) -> np.ndarray:
        """Return the items of a Dataset's values."""
        return values

    @abstractmethod
    def convert_samples(self, samples: Samples) -> np.ndarray:
        """Return the items of what `Model.sample` returned."""

    def subsample_training(self, training: Values) -> Values:
        """Drop the training values that mostly repeat their neighbors."""
        return training

    def compute_features(self, items: np.ndarray) -> np.ndarray:
        """Return what each `Metric` measures, with one entry for each item."""
        return items

    @abstractmethod
    def create_metrics(self, training: Values) -> dict[str, Metric]:
        """Return the metrics by name, given the training values."""

    @abstractmethod
    def embed_items(self, items: np.ndarray) -> Embeddings:
        """Return the vectors among which the memorization check finds nearest neighbors."""

    def run_checks(self, inputs: CheckInputs) -> Findings:
        """Return the results of any checks that only this modality has."""
        return Findings()

    def check_conditions(self, pairs: HeldOutPairs) -> Findings:
        """Return how well samples follow their conditions."""
        return Findings()

    @abstractmethod
    def create_panel(self, items: np.ndarray) -> ReportPanel:
        """Lay out some items."""

    def create_pair_panel(self, first: np.ndarray, second: np.ndarray) -> ReportPanel:
        """Lay out each item of `first`, followed by the item of `second` at the same index."""
        return self.create_panel(np.stack([first, second], axis=1).reshape(-1, *first.shape[1:]))
