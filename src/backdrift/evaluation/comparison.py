"""Draw samples, select as many real examples, and measure both."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from backdrift.data.codec import Samples
from backdrift.data.conditions import ConditionCodec
from backdrift.data.dataset import Dataset, sample_examples
from backdrift.data.sources import Source
from backdrift.evaluation import charts
from backdrift.evaluation.evaluator import CheckInputs, Evaluator, HeldOutPairs, RealData
from backdrift.evaluation.figures import Figure, ReportPanel
from backdrift.evaluation.memorization import check_memorization, find_nearest
from backdrift.evaluation.report import Report
from backdrift.gaussian import GaussianDiffusion
from backdrift.process import Process
from backdrift.runtime.errors import require
from backdrift.sampling.pipeline import SamplingPipeline
from backdrift.sampling.scores import Score
from backdrift.serialization.history import TrainingHistory

MIN_SAMPLE_COUNT = 8
MIN_RELIABLE_SAMPLE_COUNT = 250
MAX_SAMPLE_COUNT = 20_000
MAX_SHOWN_COUNT = 32
SAMPLES_PER_SCORED_EXAMPLE = 8
MIN_PLOTTED_LOG_SNR = -20

_UNKNOWN_TRAINING_NOTE = (
    "This is not the training data, so copies and leaks are not found. Add `train`."
)
_SEEN_IN_TRAINING_NOTE = (
    "The model trained on most of this real data. Held-out data is a stricter test."
)


class DataReader(Protocol):
    """Reads and splits data as training did. Every `Modality` is one."""

    def read(self, source: Source, split: str = "test") -> Dataset: ...

    def split(self, dataset: Dataset, hold_out: bool) -> tuple[Dataset, Dataset]: ...

    def extract_windows(self, dataset: Dataset) -> Dataset: ...


@dataclass(frozen=True)
class EvaluatedModel:
    """What evaluation needs of a model, with the user's options already bound.

    Attributes:
        description: What the examples are, in a few words.
        training_fingerprint: The hashes of the training data; empty for a pretrained model.
        create_evaluator: Called only once the inputs are valid, since it may load a network.
        read_with_conditions: Reads the data to compare with, and any conditions that it has.
        sample: Draws that many samples for each of some examples, given their conditions.
        describe_sampler: Names the sampler that `sample` uses for such examples.
        create_pipeline: Returns a pipeline with the user's sampler, for a report of another kind.
        settings: The sampler's options, for the report.
    """

    description: str
    process: Process
    history: TrainingHistory
    training_fingerprint: Mapping[str, str]
    reader: DataReader
    create_evaluator: Callable[[], Evaluator]
    condition_codec: ConditionCodec
    read_with_conditions: Callable[[Source], Dataset]
    sample: Callable[[Dataset, int], Samples]
    score: Callable[[Dataset], Score]
    describe_sampler: Callable[[Dataset], str]
    create_pipeline: Callable[[], SamplingPipeline]
    settings: Mapping[str, str | int]
    seed: int


def validate_sample_count(n: int | None) -> None:
    """Reject an `n` outside the range that an evaluation accepts."""
    require(
        n is None or MIN_SAMPLE_COUNT <= n <= MAX_SAMPLE_COUNT,
        f"`n={n}` must be from {MIN_SAMPLE_COUNT} to {MAX_SAMPLE_COUNT:,}.",
    )


def compare_with_data(
    model: EvaluatedModel, data: Source, train: Source | None, n: int | None
) -> Report:
    """Compare a model's samples with real data. `Model.evaluate` describes the arguments."""
    validate_sample_count(n)
    examples = model.read_with_conditions(data)
    dataset = model.reader.extract_windows(examples)
    require(
        len(dataset) >= 2 * MIN_SAMPLE_COUNT,
        f"Evaluation needs {2 * MIN_SAMPLE_COUNT} examples, not {len(dataset)}.",
    )
    evaluator = model.create_evaluator()
    training, held_out, training_source, notes = _find_training_split(model, examples, data, train)
    held_out = dataset if held_out is examples else model.reader.extract_windows(held_out)
    training_values = evaluator.subsample_training(model.reader.extract_windows(training).values)
    real = RealData(training_values, held_out.values, training_source)
    test_data = held_out if len(held_out) else dataset
    count = min(n or evaluator.default_sample_count, len(dataset) // 2)
    if dataset.conditions:
        # Given a training example's condition, to reproduce that example is no fault.
        count = min(count, max(len(test_data), MIN_SAMPLE_COUNT))
    if count < MIN_RELIABLE_SAMPLE_COUNT:
        notes.append(f"With only {count} samples the figures are rough. Mind their errors.")
    order = np.random.default_rng(model.seed % 2**64).permutation(len(dataset))
    comparison = _Comparison(
        model,
        evaluator,
        real,
        reference=dataset.values[order[:count]],
        control=dataset.values[order[count : 2 * count]],
        test_data=test_data,
    )
    return comparison.create_report(notes)


class _TrainingSplit(NamedTuple):
    """The examples that the model trained on and the others, as in `RealData`, with any caveat."""

    training: Dataset
    held_out: Dataset
    training_source: Source | None
    notes: list[str]


def _find_training_split(
    model: EvaluatedModel, dataset: Dataset, data: Source, train: Source | None
) -> _TrainingSplit:
    """Divide the real examples. `dataset` is the result of reading `data`."""
    recorded_hash = model.training_fingerprint.get("values")
    data_hash = replace(dataset, conditions={}).compute_fingerprint()["values"]
    source = data if train is None else train
    training = dataset
    training_hash = data_hash
    if train is not None or data_hash != recorded_hash:
        training = model.reader.read(source, "train")
        training_hash = training.compute_fingerprint()["values"]
    if training_hash == recorded_hash:
        hold_out = "valid" not in model.training_fingerprint
        if data_hash == training_hash:
            training = replace(training, conditions=dataset.conditions)
        training, held_out = model.reader.split(training, hold_out)
        if data_hash == training_hash:
            training = replace(training, conditions={})
            return _TrainingSplit(training, held_out, source, [_SEEN_IN_TRAINING_NOTE])
    elif data_hash == training_hash:
        return _TrainingSplit(training, dataset[:0], None, [_UNKNOWN_TRAINING_NOTE])
    return _TrainingSplit(training, dataset, source, [])


@dataclass(frozen=True)
class _Comparison:
    """A model, and the real values that it is compared with.

    Attributes:
        reference: The values that samples are compared with.
        control: As many other values. Compared with `reference`, they give each figure's floor.
        test_data: The examples to score and to take conditions from: held-out ones, if possible.
    """

    model: EvaluatedModel
    evaluator: Evaluator
    real: RealData
    reference: np.ndarray
    control: np.ndarray
    test_data: Dataset

    def create_report(self, notes: list[str]) -> Report:
        """Draw the samples and run every check. `notes` are the caveats so far."""
        evaluator = self.evaluator
        reference = evaluator.convert_values(self.reference)
        control = evaluator.convert_values(self.control)
        indices = np.arange(len(reference)) * len(self.test_data) // len(reference)
        samples = self.model.sample(self.test_data[indices], 1)
        items = evaluator.convert_samples(samples)

        figures = self._compute_metrics(items, control, reference)
        distances, _ = find_nearest(evaluator, evaluator.embed_items(control), self.reference)
        memorization = check_memorization(evaluator, items, self.real, float(np.median(distances)))
        is_memorized = None if self.real.training_source is None else memorization.has_copies
        findings = evaluator.run_checks(
            CheckInputs(
                samples, items, self.real, self.test_data.values, memorization.closest_distance
            )
        )
        if self.test_data.conditions:
            pairs = HeldOutPairs(self.test_data, self.model.condition_codec, self.model.sample)
            findings = findings.merge(evaluator.check_conditions(pairs))
        bounds, bound_panel = self._compute_bounds()

        reveals_real_data = bool(findings.has_leak or is_memorized)
        panels = findings.panels | self._create_example_panels(
            items, reference, memorization.panel, reveals_real_data
        )
        panels["The bound by noise level"] = bound_panel
        history = self.model.history
        if history.validation_history:
            panels["Training"] = ReportPanel(
                charts.plot_training_curves(history.validation_history)
            )
        weights = f"averaged, at step {history.step}" if history.step else "as published"
        return Report(
            title=f"A model of {self.model.description}",
            figures=figures | memorization.figures | findings.figures | bounds,
            memorised=is_memorized,
            notes=findings.warnings + memorization.add_notes(notes),
            settings={
                "weights": weights,
                "sampler": self.model.describe_sampler(self.test_data),
                **self.model.settings,
                **evaluator.settings,
            },
            panels=panels,
            leaked=findings.has_leak,
        )

    def _compute_metrics(
        self, samples: np.ndarray, control: np.ndarray, reference: np.ndarray
    ) -> dict[str, Figure]:
        features = list(map(self.evaluator.compute_features, (samples, control, reference)))
        metrics = self.evaluator.create_metrics(self.real.training)
        return {name: metric.compute_figure(*features) for name, metric in metrics.items()}

    def _compute_bounds(self) -> tuple[dict[str, Figure], ReportPanel]:
        """Return the likelihood bounds of some test values, and a chart by noise level."""
        count = max(len(self.reference) // SAMPLES_PER_SCORED_EXAMPLE, MIN_SAMPLE_COUNT)
        examples = self.test_data[sample_examples(np.arange(len(self.test_data)), count)]
        values = examples.values[:]
        score = self.model.score(Dataset(values, conditions=examples.conditions))
        data_name = "held-out" if len(self.real.held_out) else "the"
        meaning = f"Bound on the negative log-likelihood of {data_name} data."
        figures = {
            "bits_per_dim": Figure(
                score.bits_per_dim, score.stderr, None, None, len(values), meaning
            )
        }
        if examples.conditions:
            plain = self.model.score(Dataset(values))
            meaning = "The same bound without the conditions, on which the model trained far less."
            figures["unconditional_bits_per_dim"] = Figure(
                plain.bits_per_dim, plain.stderr, None, None, len(values), meaning
            )
        sigmas = None
        if isinstance(self.model.process, GaussianDiffusion):
            log_snr = self.model.process.times[2:].clamp(min=MIN_PLOTTED_LOG_SNR)
            sigmas = (-log_snr / 2).exp().numpy()
        return figures, ReportPanel(charts.plot_bound_by_noise(score.per_step, sigmas))

    def _create_example_panels(
        self,
        samples: np.ndarray,
        reference: np.ndarray,
        closest_pairs: ReportPanel,
        reveals_real_data: bool,
    ) -> dict[str, ReportPanel]:
        """Return the panels of examples. `reveals_real_data` says whether `samples` do."""
        panels = {"Samples": self.evaluator.create_panel(samples[:MAX_SHOWN_COUNT])}
        if not self.evaluator.shows_real_data:
            return {} if reveals_real_data else panels
        return panels | {
            "Real data": self.evaluator.create_panel(reference[:MAX_SHOWN_COUNT]),
            "The closest samples, each followed by its nearest training example": closest_pairs,
        }
