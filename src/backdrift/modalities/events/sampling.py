"""Sample whole histories: in each round, every unfinished one draws a candidate event."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from backdrift.modalities.events.codec import EventCodec
from backdrift.modalities.events.design import EventDiffusion
from backdrift.modalities.events.summaries import Histories
from backdrift.modalities.tables.columns.types import PlaceholderColumn
from backdrift.process import run_to_end
from backdrift.runtime.devices import retain_freed_memory
from backdrift.runtime.errors import require
from backdrift.runtime.logging import create_progress_bar, logger
from backdrift.runtime.randomness import RandomStream
from backdrift.sampler_config import SamplingInputs
from backdrift.sampling.pipeline import SamplingPipeline

MAX_BATCH_SIZE = 2048
MAX_BATCH_LOGITS = 2**25

MAX_FIRST_ATTEMPTS = 1000
MAX_LATER_ATTEMPTS = 16
"""A history ends early after this many candidates in a row break a rule or leave the period."""

MAX_UNREPORTED_SHORTFALL = 0.05


def sample_histories(
    codec: EventCodec, pipeline: SamplingPipeline, count: int, rng: RandomStream
) -> pd.DataFrame:
    """Return the histories of `count` entities from index `rng.first` on, in the user's form."""
    require(pipeline.noise is None, "`noise` does not apply to an event table.")
    event_counts = _draw_event_counts(codec, rng, range(rng.first, rng.first + count))
    sampler = _EventSampler(codec, pipeline)
    with retain_freed_memory():
        values, entities = sampler.sample_events(event_counts, rng.first)
    if not rng.first:
        plan = pipeline.process.plan_sampling(pipeline.sampler_config, (), is_filling=False)
        logger.info(f"Used the {plan.description}, seed {pipeline.seed}.")
    shortfall = 1 - len(values) / event_counts.sum()
    if shortfall > MAX_UNREPORTED_SHORTFALL:
        logger.info(
            f"Histories lack {shortfall:.0%} of their events, whose candidates broke a rule or "
            "left the observed period. Train for longer."
        )
    return _create_frame(codec, values, entities, event_counts, rng)


def _draw_event_counts(codec: EventCodec, rng: RandomStream, entities: range) -> np.ndarray:
    """Draw the lengths of histories, such that any run of entities covers their distribution."""
    stream = RandomStream(*rng.key, "event counts", first=entities.start)
    probabilities = stream.low_discrepancy(len(entities)).numpy()
    return codec.event_counts.compute_quantiles(probabilities).astype(int)


@dataclass(frozen=True)
class _EventSampler:
    codec: EventCodec
    pipeline: SamplingPipeline

    def sample_events(self, event_counts: np.ndarray, first: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the table's values by entity and time, and each row's index in `event_counts`.

        Noise depends on the round and on `first` plus that index, and so not on other entities.
        """
        codec = self.codec
        histories = codec.summarizer.create_histories(event_counts)
        starts = event_counts.cumsum() - event_counts
        values = np.zeros((event_counts.sum(), len(codec.is_static)))
        entities = np.full(len(values), -1)
        attempt_counts = np.zeros(len(event_counts), int)
        pending = np.arange(len(event_counts))
        round_index = 0
        with create_progress_bar() as bar:
            task = bar.add_task("Sampling", total=len(values))
            while len(pending):
                state = histories.select(pending)
                rows = self._draw_rows(state, first + pending, round_index)
                rng = self._create_stream(first + pending, round_index, "rules")
                candidates, is_valid = self._complete_rows(
                    rows, state, values[starts[pending]], rng
                )
                accepted = pending[is_valid]
                targets = starts[accepted] + histories.event_indices[accepted]
                values[targets] = candidates[is_valid]
                entities[targets] = accepted
                self._append_events(histories, accepted, candidates[is_valid])
                attempt_counts[pending] = np.where(is_valid, 0, attempt_counts[pending] + 1)
                require(
                    attempt_counts[pending].max() < MAX_FIRST_ATTEMPTS,
                    f"None of {MAX_FIRST_ATTEMPTS:,} candidates for a first event satisfies the "
                    "table's rules. Train for longer.",
                )
                indices = histories.event_indices[pending]
                has_attempts = (indices == 0) | (attempt_counts[pending] < MAX_LATER_ATTEMPTS)
                pending = pending[has_attempts & (indices < event_counts[pending])]
                round_index += 1
                bar.advance(task, len(accepted))
        return values[entities >= 0], entities[entities >= 0]

    def _create_stream(self, entities: np.ndarray, round_index: int, purpose: str) -> RandomStream:
        indices = torch.from_numpy(entities)
        return RandomStream(self.pipeline.seed, purpose, round_index, indices=indices)

    def _draw_rows(self, state: Histories, entities: np.ndarray, round_index: int) -> np.ndarray:
        """Return one row of values of `row_codec` for each history."""
        pipeline = self.pipeline
        process = pipeline.process
        assert isinstance(process, EventDiffusion)
        row_codec = self.codec.row_codec
        shape = row_codec.encoded_shape
        plan = process.plan_sampling(pipeline.sampler_config, shape, is_filling=False)
        network = pipeline.prepare_network(pipeline.precision)
        summaries = torch.from_numpy(self.codec.summarizer.summarize_histories(state)).float()
        size = pipeline.batch_size
        if size is None:
            size = min(MAX_BATCH_SIZE, MAX_BATCH_LOGITS // (shape[0] * row_codec.symbol_count) or 1)
        require(size >= 1, f"`batch_size={size}` must be at least 1.")
        batches = []
        for start in range(0, len(entities), size):
            batch = summaries[start : start + size].to(pipeline.device)
            inputs = SamplingInputs(
                shape=(len(batch), *shape),
                rng=self._create_stream(entities[start : start + size], round_index, "sample"),
                device=pipeline.device,
                condition=process.create_condition(batch),
                classifier=pipeline.classifier,
            )
            batches.append(run_to_end(plan.run(network, inputs)).cpu())
        return self.codec.decode_rows(torch.cat(batches), summaries, state.previous_times)

    def _complete_rows(
        self, rows: np.ndarray, state: Histories, first_values: np.ndarray, rng: RandomStream
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the table's values for `rows`, and whether each event satisfies every rule.

        Args:
            first_values: The first event of each history that has one.
        """
        codec = self.codec
        rule_set = codec.table.rule_set
        drawn = codec.restore_times(rows, state.previous_times)
        is_copied = codec.is_static & (state.event_indices[:, None] > 0)
        gaps = ~is_copied
        gaps[:, codec.time_index] = False
        given = np.where(is_copied, first_values, drawn)
        values = rule_set.complete_rows(lambda *_: drawn, given, gaps, rng)
        is_valid = ~rule_set.find_violations(values, np.ones_like(gaps)).any(1)
        is_valid &= rule_set.is_in_range(values, gaps) & ~np.isnan(values[:, codec.time_index])
        return values, is_valid

    def _append_events(self, histories: Histories, indices: np.ndarray, values: np.ndarray) -> None:
        """Advance the histories at `indices` in place, each by its row of `values`."""
        rows = self.codec.create_rows(values, histories.previous_times[indices])
        encoded, terms = self.codec.summarizer.encode_rows(rows)
        histories.event_indices[indices] += 1
        histories.previous_times[indices] = values[:, self.codec.time_index]
        histories.previous_rows[indices] = encoded
        histories.totals[indices] += terms


def _create_frame(
    codec: EventCodec,
    values: np.ndarray,
    entities: np.ndarray,
    event_counts: np.ndarray,
    rng: RandomStream,
) -> pd.DataFrame:
    """Return the events with an identifier for each entity and, in other columns, each event."""
    table = codec.table
    entity_names = {table.entity_column, *codec.static_columns}
    starts = entities.searchsorted(np.arange(len(event_counts)))
    first_events = table.create_frame(values[starts], rng)
    if any(c.kind == "identifier" and c.name not in entity_names for c in table.columns):
        # A history that ends early leaves its remaining identifiers unused, whatever the part.
        slots = np.arange(len(values)) - starts[entities]
        slots += (event_counts.cumsum() - event_counts)[entities]
        padded = values[slots.searchsorted(np.arange(event_counts.sum()), "right") - 1]
        first = int(_draw_event_counts(codec, rng, range(rng.first)).sum())
        frame = table.create_frame(padded, RandomStream(*rng.key, first=first))
        frame = frame.take(slots).reset_index(drop=True)
    else:
        frame = table.create_frame(values, rng)
    for index, column in enumerate(table.columns):
        if isinstance(column, PlaceholderColumn) and column.name in entity_names:
            frame.isetitem(index, first_events.iloc[entities, index].reset_index(drop=True))
    return frame
