"""Draw candidate rows from a proposal, and test them against the rules and `where`."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from backdrift.modalities.tables.codec import TableCodec
from backdrift.modalities.tables.tasks.conditions import Conditions, Interval
from backdrift.runtime.randomness import RandomStream

MAX_BATCH_CELLS = 2**22

type Generate = Callable[..., Tensor]
"""Called as `SamplingPipeline.generate` is, with a count and perhaps `known` and `gaps`."""


@dataclass(frozen=True)
class Proposal:
    """The cells that the network is conditioned on. Rejection enforces every other condition.

    Attributes:
        rows, probabilities: From `weigh_combinations`.
        is_given: For each column, whether `rows` holds its value.
        intervals: By column index; each value is drawn from the marginal within the interval.
    """

    rows: np.ndarray
    probabilities: np.ndarray
    is_given: np.ndarray
    intervals: dict[int, Interval] = field(default_factory=dict)


@dataclass(frozen=True)
class CandidateSampler:
    """Draws and tests rows as a Dataset holds them."""

    codec: TableCodec
    conditions: Conditions

    def draw_rows(
        self, proposal: Proposal, generate: Generate, count: int, rng: RandomStream
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `count` candidate rows, and the mask of their generated cells."""
        codec = self.codec.remainder_codec
        choices = np.zeros(count, int)
        if len(proposal.rows) > 1:
            choices = proposal.probabilities.cumsum()[:-1].searchsorted(
                rng.uniform((count,)).numpy()
            )
        rows = proposal.rows[choices]
        gaps = np.tile(~proposal.is_given, (count, 1))
        for index, interval in proposal.intervals.items():
            rows[:, index] = interval.compute_quantiles(rng.uniform((count,)).numpy())
            gaps[:, index] = False

        def draw_gaps(network_rows: np.ndarray, hidden: np.ndarray) -> np.ndarray:
            if gaps.all():
                return codec.decode_values(generate(count))
            is_flag_hidden = (hidden & gaps)[:, codec.optional_indices]
            mask = torch.from_numpy(np.c_[hidden, is_flag_hidden])
            drawn = generate(count, known=codec.encode(network_rows, rng), gaps=mask)
            return np.where(hidden, codec.decode_values(drawn), network_rows)

        return self.codec.rule_set.complete_rows(draw_gaps, rows, gaps, rng), gaps

    def is_accepted(self, values: np.ndarray, gaps: np.ndarray) -> np.ndarray:
        """Return one boolean for each row of a result of `draw_rows`."""
        rule_set = self.codec.rule_set
        is_valid = ~rule_set.find_violations(values, np.ones_like(gaps)).any(1)
        return np.asarray(
            is_valid & rule_set.is_in_range(values, gaps) & self.conditions.is_satisfied(values)
        )

    def describe_failure(self, values: np.ndarray, gaps: np.ndarray) -> str:
        """Name what rejects most rows of a result of `draw_rows`."""
        rule_set = self.codec.rule_set
        rates = rule_set.find_violations(values, np.ones_like(gaps)).mean(0)
        if rates.any() and rates.max() >= 1 - self.conditions.is_satisfied(values).mean():
            return f"the rule {rule_set.rules[rates.argmax()].describe()!r}"
        return "the conditions"
