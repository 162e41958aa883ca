"""Sample rows that satisfy a table's rules and the conditions of `where`."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from backdrift.modalities.base import Where
from backdrift.modalities.tables.codec import TableCodec
from backdrift.modalities.tables.tasks.conditions import (
    Conditions,
    parse_conditions,
    weigh_combinations,
)
from backdrift.modalities.tables.tasks.paired_sampling import PairedSampler
from backdrift.modalities.tables.tasks.proposals import MAX_BATCH_CELLS, CandidateSampler, Proposal
from backdrift.runtime.errors import InputError, require
from backdrift.runtime.randomness import RandomStream
from backdrift.sampling.pipeline import SamplingPipeline

BLOCK_ROW_COUNT = 2048
BLOCK_STRIDE = 2**32
"""The distance between the first candidate indices of consecutive blocks."""

PILOT_ROW_COUNT = 4096
MIN_ACCEPTANCE = 0.02
"""A proposal is used if this fraction of its pilot rows satisfies the conditions."""

MAX_CANDIDATES_PER_ROW = 200
MAX_INITIAL_CANDIDATES = 16_384
MAX_UNFORCED_CANDIDATES = 8192
"""A block's later candidates are moved to satisfy inequalities, since rejection is too slow."""


def sample_table(
    codec: TableCodec, pipeline: SamplingPipeline, count: int, rng: RandomStream, where: Where
) -> pd.DataFrame:
    """Return the `count` rows from index `rng.first` on, in the user's form."""
    conditions = parse_conditions(where, codec.columns, codec.missing_markers)
    candidates = CandidateSampler(codec, conditions)
    needs_rejection = bool(codec.rules or conditions.intervals)
    require(
        pipeline.noise is None or not needs_rejection,
        "`noise` does not apply to a table with rules, or to a range.",
    )
    if pipeline.condition is None:
        values = RowSampler(candidates, pipeline).sample_rows(count, rng)
    else:
        has_list = any(len(allowed) > 1 for allowed in conditions.allowed.values())
        require(
            pipeline.noise is None or not has_list,
            "`noise` does not apply to a list in `where` beside a `condition`.",
        )
        values = PairedSampler(candidates, pipeline, rng).sample_rows(count)
    return codec.create_frame(values, rng)


@dataclass(frozen=True)
class RowSampler:
    """Draws rows as a Dataset holds them, for a pipeline without a condition."""

    candidates: CandidateSampler
    pipeline: SamplingPipeline

    @property
    def codec(self) -> TableCodec:
        return self.candidates.codec

    @property
    def conditions(self) -> Conditions:
        return self.candidates.conditions

    def sample_rows(self, count: int, rng: RandomStream) -> np.ndarray:
        """Return the `count` rows from index `rng.first` on.

        A block's rows are the first accepted ones of its own sequence of candidates, so a row
        does not depend on the size of a part or of a batch.
        """
        if not self.codec.rules and not self.conditions.intervals:
            proposal = self._propose_values()
            return self.candidates.draw_rows(proposal, self.pipeline.generate, count, rng)[0]
        proposal = self._choose_proposal()
        first_block, offset = divmod(rng.first, BLOCK_ROW_COUNT)
        blocks = []
        for index, start in enumerate(range(0, offset + count, BLOCK_ROW_COUNT)):
            size = min(BLOCK_ROW_COUNT, offset + count - start)
            blocks.append(self._sample_block(proposal, first_block + index, size, rng))
        return np.concatenate(blocks)[offset:]

    def _sample_block(
        self, proposal: Proposal, block_index: int, size: int, rng: RandomStream
    ) -> np.ndarray:
        accepted: list[np.ndarray] = []
        accepted_count = 0
        drawn_count = 0
        while accepted_count < size:
            rate = (accepted_count + 1) / (drawn_count + 1)
            count = size
            if drawn_count:  # A margin over the expected count makes another round unlikely.
                count = math.ceil((size - accepted_count) / rate * 1.2) + 8
            count = min(count, MAX_BATCH_CELLS // len(proposal.is_given), MAX_UNFORCED_CANDIDATES)
            first = block_index * BLOCK_STRIDE + drawn_count
            pipeline = replace(self.pipeline, first=first, call_count=0)
            stream = RandomStream(*rng.key, "candidates", first=first)
            values, gaps = self.candidates.draw_rows(proposal, pipeline.generate, count, stream)
            is_late = drawn_count + np.arange(count) >= MAX_UNFORCED_CANDIDATES
            if is_late.any():
                self.codec.rule_set.force_orders(values, gaps & is_late[:, None])
            accepted.append(values[self.candidates.is_accepted(values, gaps)])
            accepted_count += len(accepted[-1])
            drawn_count += count
            limit = MAX_INITIAL_CANDIDATES + MAX_CANDIDATES_PER_ROW * accepted_count
            if accepted_count < size and drawn_count > limit:
                raise InputError(
                    f"Only {accepted_count:,} of {drawn_count:,} sampled rows satisfy "
                    f"{self.candidates.describe_failure(values, gaps)}. Widen `where`, or train "
                    "for longer."
                )
        return np.concatenate(accepted)[:size]

    def _choose_proposal(self) -> Proposal:
        """Return the first proposal that is efficient. All but the last are exact."""
        given = self._propose_values()
        intervals = self.conditions.intervals
        if not intervals:
            return given
        narrowest = min(intervals, key=lambda index: intervals[index].compute_probability())
        anchored = Proposal(
            given.rows[:1],
            np.ones(1),
            np.zeros_like(given.is_given),
            {narrowest: intervals[narrowest]},
        )
        # The network does not see a derived column, so conditioning on one is approximate.
        derived_names = {derivation.rule.names[0] for derivation in self.codec.derivations}
        is_derived = self.codec.modeled_columns[narrowest].name in derived_names
        for proposal in (given,) if is_derived else (anchored, given):
            if self.candidates.is_accepted(*self._draw_pilot(proposal)).mean() >= MIN_ACCEPTANCE:
                return proposal
        if is_derived and len(intervals) > 1:
            return replace(given, intervals={narrowest: intervals[narrowest]})
        return replace(given, intervals=intervals)

    def _propose_values(self) -> Proposal:
        columns = self.codec.modeled_columns
        allowed = self.conditions.allowed

        def draw_pilot(row: np.ndarray, is_free: np.ndarray) -> np.ndarray:
            return self._draw_pilot(Proposal(row[None], np.ones(1), ~is_free))[0]

        rows, probabilities = weigh_combinations(columns, allowed, draw_pilot)
        return Proposal(rows, probabilities, np.isin(np.arange(len(columns)), list(allowed)))

    def _draw_pilot(self, proposal: Proposal) -> tuple[np.ndarray, np.ndarray]:
        # Every part of a stream must get the same pilot rows, from noise that no sample uses.
        first = -BLOCK_STRIDE if self.codec.rules else 0
        pipeline = replace(self.pipeline, first=first, call_count=1)
        return self.candidates.draw_rows(
            proposal, pipeline.generate, PILOT_ROW_COUNT, RandomStream("pilot")
        )
