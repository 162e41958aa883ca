"""Compare sampled histories with real ones."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import numpy as np
import pandas as pd
from scipy.stats import ks_2samp
lazy from matplotlib.axes import Axes

from backdrift.data.sources import Source
from backdrift.data.tables.table_files import read_table
from backdrift.evaluation import charts
from backdrift.evaluation.comparison import MIN_SAMPLE_COUNT, EvaluatedModel, validate_sample_count
from backdrift.evaluation.figures import Figure, Findings, ReportPanel
from backdrift.evaluation.report import Report
from backdrift.modalities.events.codec import EventCodec
from backdrift.modalities.events.datasets import EventOrder, read_events
from backdrift.modalities.tables.datasets import TableDataset
from backdrift.modalities.tables.evaluation.quality import compute_shape_error, compute_trend_error
from backdrift.modalities.tables.evaluation.violations import check_rules
from backdrift.modalities.tables.fitting import DEFAULT_MIN_COUNT
from backdrift.modalities.tables.rules.calendars import SECONDS_PER_DAY
from backdrift.runtime.errors import require

DEFAULT_EVENT_COUNT = 30_000
"""By default, about this many events are sampled."""

MIN_DEFAULT_SAMPLE_COUNT = 250
MIN_LONG_HISTORY = 3
"""Histories of this many events rarely match by chance."""

MIN_EXCESS_STDERRS = 3
MAX_SHOWN_ROWS = 16
CHART_PROBABILITIES = np.linspace(0.005, 0.995, 199)


@dataclass(frozen=True)
class HistorySet:
    """Some entities' events, by entity and time.

    Attributes:
        values: As a table's Dataset holds them, shape (events, columns).
        order: Its `rows` are the events' indices in their source.
    """

    codec: EventCodec
    values: np.ndarray
    order: EventOrder

    @classmethod
    def from_dataset(cls, codec: EventCodec, dataset: TableDataset) -> Self:
        order = EventOrder.from_dataset(dataset, codec.time_index)
        return cls(codec, dataset.values[order.rows], order)

    @property
    def event_counts(self) -> np.ndarray:
        return self.order.event_counts

    @cached_property
    def gaps(self) -> np.ndarray:
        """The time since the previous event, in days if times are dates. NaN for a first event."""
        times = self.values[:, self.codec.time_index]
        unit = SECONDS_PER_DAY if self.codec.timeline.is_calendar else 1
        return np.asarray((times - self.order.shift_values(times)) / unit)

    @property
    def present_gaps(self) -> np.ndarray:
        return self.gaps[~np.isnan(self.gaps)]

    def sum_by_entity(self, values: np.ndarray) -> np.ndarray:
        """Return the sum of one value for each event, over each history."""
        return np.add.reduceat(values, self.event_counts.cumsum() - self.event_counts)

    def compute_gap_terms(self) -> np.ndarray:
        """Return a value for each entity, such that they have the gaps' mean and standard error."""
        totals = self.sum_by_entity(np.nan_to_num(self.gaps))
        counts = self.event_counts - 1
        mean = totals.sum() / max(counts.sum(), 1)
        return np.asarray(mean + (totals - mean * counts) / (counts.mean() or 1))

    def compute_hashes(self) -> np.ndarray:
        """Return a uint64 hash of each history's modeled cells, whatever the order of ties."""
        rows = pd.util.hash_pandas_object(pd.DataFrame(self.values), index=False)
        return self.sum_by_entity(rows.to_numpy())


def evaluate_histories(
    codec: EventCodec, model: EvaluatedModel, data: Source, train: Source | None, n: int | None
) -> Report:
    """Return a report that shows no real row. `Model.evaluate` describes the arguments."""
    validate_sample_count(n)
    dataset = read_events(codec, data)
    real = HistorySet.from_dataset(codec, dataset)
    entity_count = len(real.event_counts)
    require(
        entity_count >= 2 * MIN_SAMPLE_COUNT,
        f"Evaluation needs {2 * MIN_SAMPLE_COUNT} entities, not {entity_count}.",
    )
    default_count = max(DEFAULT_EVENT_COUNT // real.event_counts.mean(), MIN_DEFAULT_SAMPLE_COUNT)
    count = min(n or int(default_count), entity_count // 2)
    ranks = np.random.default_rng(model.seed % 2**64).permutation(entity_count)[dataset.subjects]
    control, reference = (
        HistorySet.from_dataset(codec, dataset[ranks // count == index]) for index in range(2)
    )
    frame = model.sample(dataset[:1], count)
    samples = HistorySet.from_dataset(codec, read_events(codec, frame))

    findings = Findings(
        _compare_means(samples, real) | _compare_shapes(samples, control, reference)
    )
    findings = findings.merge(check_rules(codec.table, samples.values, control.values, real.values))
    training = None
    if train is not None:
        training = HistorySet.from_dataset(codec, read_events(codec, train))
    elif dataset.compute_fingerprint()["values"] == model.training_fingerprint.get("values"):
        training = real
    copies = Findings(
        warnings=["This is not the training data, so copies are not found. Add `train`."]
    )
    if training is not None:
        copies = check_copies(samples, training)
    findings = copies.merge(findings)

    panels = _create_charts(samples, real)
    if model.history.validation_history:
        curves = charts.plot_training_curves(model.history.validation_history)
        panels["Training"] = ReportPanel(curves)
    if not copies.has_leak:
        cells = read_table(frame[:MAX_SHOWN_ROWS]).cells
        rows = np.stack(list(cells.values()), axis=1).tolist()
        panels["Samples"] = ReportPanel(rows=rows, header=list(cells))
    return Report(
        title=f"A model of {model.description}",
        figures=findings.figures,
        memorised=copies.has_leak,
        notes=findings.warnings,
        settings={**model.settings, "samples": count, "sampler": model.describe_sampler(dataset)},
        panels=panels,
    )


def check_copies(samples: HistorySet, training: HistorySet) -> Findings:
    """Count the samples that equal a history which fewer than `min_count` real entities have.

    Short histories match by chance. The floor is how often a real entity matches the others.
    """
    min_count = training.codec.table.min_count
    min_count = DEFAULT_MIN_COUNT if min_count in (None, 1) else min_count
    hashes = training.compute_hashes()
    holder_counts = pd.Series(hashes).value_counts()
    sample_holders = holder_counts.reindex(samples.compute_hashes(), fill_value=0).to_numpy()
    other_holders = holder_counts.reindex(hashes).to_numpy() - 1
    is_copy = (sample_holders > 0) & (sample_holders < min_count)
    is_chance_match = (other_holders > 0) & (other_holders < min_count)
    figures = {
        "copied_histories": Figure.from_mean(
            is_copy,
            is_chance_match,
            f"Fraction of histories that equal one held by 1 to {min_count - 1} training entities.",
        ),
        "copied_long_histories": Figure.from_mean(
            is_copy & (samples.event_counts >= MIN_LONG_HISTORY),
            is_chance_match & (training.event_counts >= MIN_LONG_HISTORY),
            f"The fraction that do so and have {MIN_LONG_HISTORY} events or more.",
        ),
    }
    has_copies = any(
        figure.value - (figure.floor or 0)
        > MIN_EXCESS_STDERRS * np.hypot(figure.stderr, figure.floor_stderr or 0)
        for figure in figures.values()
    )
    warning = "Memorisation: samples equal rare training histories more often than by chance."
    return Findings(figures, [warning] if has_copies else [], has_leak=has_copies)


def _compare_means(samples: HistorySet, real: HistorySet) -> dict[str, Figure]:
    unit = ", in days" if real.codec.timeline.is_calendar else ""
    return {
        "events_per_entity": Figure.from_mean(
            samples.event_counts, real.event_counts, "Mean number of rows in a history."
        ),
        "single_event_fraction": Figure.from_mean(
            samples.event_counts == 1, real.event_counts == 1, "Fraction of entities with one row."
        ),
        "mean_gap": Figure.from_mean(
            samples.compute_gap_terms(),
            real.compute_gap_terms(),
            f"Mean time between an entity's consecutive events{unit}.",
        ),
    }


def _compare_shapes(
    samples: HistorySet, control: HistorySet, reference: HistorySet
) -> dict[str, Figure]:
    """Measure the distance from `reference` of `samples`, and as its floor that of `control`."""
    number_count = reference.codec.table.number_count

    def measure_errors(histories: HistorySet) -> list[float]:
        values = histories.values
        return [
            _compute_distance(histories.event_counts, reference.event_counts),
            _compute_distance(histories.present_gaps, reference.present_gaps),
            compute_shape_error(values, reference.values, number_count),
            compute_trend_error(
                np.column_stack([histories.gaps, values]),
                np.column_stack([reference.gaps, reference.values]),
                number_count + 1,
                related_only=False,
            ),
        ]

    meanings = {
        "event_count_error": "Kolmogorov-Smirnov distance of the number of rows in a history.",
        "gap_error": "Kolmogorov-Smirnov distance of the times between consecutive events.",
        "shape_error": "Mean error of each column's distribution.",
        "trend_error_all_pairs": "Mean error of all pairs among the columns and the gap.",
    }
    results = zip(meanings.items(), measure_errors(samples), measure_errors(control), strict=True)
    return {
        name: Figure(error, 0.0, floor, None, len(samples.event_counts), meaning)
        for (name, meaning), error, floor in results
    }


def _compute_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return the Kolmogorov-Smirnov distance; 1 if only one array is empty."""
    if not len(first) or not len(second):
        return float(len(first) != len(second))
    return float(ks_2samp(first, second, method="asymp").statistic)


def _create_charts(samples: HistorySet, real: HistorySet) -> dict[str, ReportPanel]:
    timeline = real.codec.timeline
    unit = "days" if timeline.is_calendar else "time"
    times = [
        (histories.values[:, real.codec.time_index] - timeline.column.marginal.low)
        / (SECONDS_PER_DAY if timeline.is_calendar else 1)
        for histories in (samples, real)
    ]
    quantities = {
        "Rows in a history": ((samples.event_counts, real.event_counts), "rows", "log"),
        "Gaps": ((samples.present_gaps, real.present_gaps), unit, "symlog"),
        "Times": (times, f"{unit} since the period's start", "linear"),
    }
    return {
        heading: ReportPanel(
            charts.render_chart(
                partial(_draw_distributions, *arrays),
                xlabel=label,
                xscale=scale,
                ylabel="cumulative fraction",
            )
        )
        for heading, (arrays, label, scale) in quantities.items()
    }


def _draw_distributions(samples: np.ndarray, real: np.ndarray, axes: Axes) -> None:
    for values, label, style in (real, "real", "-"), (samples, "samples", "--"):
        quantiles = pd.Series(values).quantile(CHART_PROBABILITIES)
        axes.plot(quantiles, CHART_PROBABILITIES, style, label=label)
    axes.legend(frameon=False)
