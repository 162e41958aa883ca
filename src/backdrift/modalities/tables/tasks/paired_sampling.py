"""Sample one row for each condition. A rejected row is drawn again, given the same condition."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from backdrift.modalities.tables.tasks.conditions import weigh_combinations
from backdrift.modalities.tables.tasks.proposals import (
    MAX_BATCH_CELLS,
    CandidateSampler,
    Generate,
    Proposal,
)
from backdrift.process import run_to_end
from backdrift.runtime.errors import InputError
from backdrift.runtime.randomness import RandomStream
from backdrift.sampler_config import SamplingInputs
from backdrift.sampling.pipeline import SamplingPipeline

MAX_BATCH_CANDIDATES = 16_384


class Round(NamedTuple):
    """One attempt at the rows that have no accepted candidate yet.

    Attributes:
        candidate_count: For each row.
        is_exact: Whether lists and ranges are met by rejection. Otherwise their values are drawn
            from the marginal, which ignores the row's condition.
        is_forced: Whether candidates are moved to satisfy inequalities.
    """

    candidate_count: int
    is_exact: bool = True
    is_forced: bool = False


ROUNDS = (
    *map(Round, (1, 1, 2, 4, 8, 16, 32)),
    *(Round(count, is_exact=False) for count in (1, 8, 64)),
    *(Round(count, is_exact=False, is_forced=True) for count in (8, 64, 1024)),
)


def select_conditions(pipeline: SamplingPipeline, indices: np.ndarray) -> SamplingPipeline:
    """Return a pipeline in which example i has the condition at `indices[i]`."""
    condition = pipeline.condition
    if condition is None or not pipeline.has_condition_per_example:
        return pipeline
    selected = torch.from_numpy(indices)
    # Repeated conditions may be large, so each batch gathers its own.
    return replace(
        pipeline, condition=None, load_condition=lambda rows, _: condition[selected[rows]]
    )


@dataclass(frozen=True)
class PairedSampler:
    """Draws row i given condition i of `pipeline`. `rng` is for any other draws.

    A candidate's noise depends only on its row's index, its round and its number in that round,
    so a row does not depend on the size of a part or of a batch.
    """

    candidates: CandidateSampler
    pipeline: SamplingPipeline
    rng: RandomStream

    def sample_rows(self, count: int) -> np.ndarray:
        """Return the `count` rows from index `rng.first` on, as a Dataset holds them."""
        values, gaps = self.candidates.draw_rows(
            self._exact_proposal, self.pipeline.generate, count, self.rng
        )
        self._redraw_rows(values, np.flatnonzero(~self.candidates.is_accepted(values, gaps)), 1)
        return values

    def _redraw_rows(self, results: np.ndarray, pending: np.ndarray, round_index: int) -> None:
        """Replace the `pending` rows of `results`. Depth first, so that a failure comes early."""
        candidate_count = ROUNDS[round_index].candidate_count
        max_count = min(MAX_BATCH_CANDIDATES, MAX_BATCH_CELLS // results.shape[1])
        size = max(max_count // candidate_count, 1)
        for start in range(0, len(pending), size):
            rows = pending[start : start + size]
            values, gaps = self._draw_round(rows, round_index)
            is_accepted = self.candidates.is_accepted(values, gaps).reshape(len(rows), -1)
            results[rows] = values[np.arange(len(rows)) * candidate_count + is_accepted.argmax(1)]
            rejected = rows[~is_accepted.any(1)]
            if round_index + 1 < len(ROUNDS):
                self._redraw_rows(results, rejected, round_index + 1)
            elif len(rejected):
                raise InputError(
                    f"No candidate for sample {self.rng.first + rejected[0] + 1:,} satisfies "
                    f"{self.candidates.describe_failure(values, gaps)}. Check its `condition`, "
                    "widen `where`, or train for longer."
                )

    def _draw_round(self, rows: np.ndarray, round_index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return consecutive candidates for each of `rows`, and their generated cells."""
        candidate_count, is_exact, is_forced = ROUNDS[round_index]
        first_indices = (self.rng.first + rows) * candidate_count
        indices = torch.from_numpy(np.add.outer(first_indices, np.arange(candidate_count)).ravel())
        pipeline = select_conditions(self.pipeline, rows.repeat(candidate_count))
        values, gaps = self.candidates.draw_rows(
            self._exact_proposal if is_exact else self._marginal_proposal,
            _bind_noise(pipeline, round_index, indices),
            len(indices),
            RandomStream(*self.rng.key, "redraw", round_index, indices=indices),
        )
        if is_forced:
            self.candidates.codec.rule_set.force_orders(values, gaps)
        return values, gaps

    @cached_property
    def _exact_proposal(self) -> Proposal:
        allowed = self.candidates.conditions.allowed
        return self._propose_values({i: v for i, v in allowed.items() if len(v) == 1})

    @cached_property
    def _marginal_proposal(self) -> Proposal:
        conditions = self.candidates.conditions
        return replace(self._propose_values(conditions.allowed), intervals=conditions.intervals)

    def _propose_values(self, allowed: Mapping[int, np.ndarray]) -> Proposal:
        columns = self.candidates.codec.modeled_columns
        no_pilot_rows = np.empty((0, len(columns)))
        rows, probabilities = weigh_combinations(columns, allowed, lambda *_: no_pilot_rows)
        return Proposal(rows, probabilities, np.isin(np.arange(len(columns)), list(allowed)))


def _bind_noise(pipeline: SamplingPipeline, round_index: int, indices: Tensor) -> Generate:
    """Return `pipeline.generate` for examples whose noise has these `indices`, in any order."""
    shape = pipeline.codec.encoded_shape
    device = pipeline.device
    network = pipeline.prepare_network(pipeline.precision)
    plan = pipeline.process.plan_sampling(pipeline.sampler_config, shape, is_filling=True)
    call_indices = itertools.count()

    def generate_rows(
        count: int, known: Tensor | None = None, gaps: Tensor | None = None
    ) -> Tensor:
        key = (pipeline.seed, "redraw", round_index, next(call_indices))

        def sample_batch(rows: slice) -> Tensor:
            inputs = SamplingInputs(
                shape=(rows.stop - rows.start, *shape),
                rng=RandomStream(*key, indices=indices[rows]),
                device=device,
                condition=pipeline.select_condition(rows, count),
                known=None if known is None else known[rows].to(device),
                gaps=None if gaps is None else gaps[rows].to(device),
            )
            return run_to_end(plan.run(network, inputs)).cpu()

        return torch.cat(list(pipeline.map_batches(sample_batch, count, "Sampling")))

    return generate_rows
