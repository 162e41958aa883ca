"""The process and the default model of an event table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from backdrift.conditioning import Condition
from backdrift.conditioning.encoder import FieldSpec
from backdrift.mixed import TableDiffusion
from backdrift.modalities.design import Design, Job
from backdrift.modalities.events.codec import EventCodec
from backdrift.modalities.tables import design
from backdrift.networks.table_mlp import TableMLP
from backdrift.process import Bound, ScoringInputs
from backdrift.sampler_config import SamplerConfig, SamplingPlan
from backdrift.serialization.components import ComponentConfig

SUMMARY_FIELD = "summary"
PREVIOUS_SYMBOL_FIELD = "previous_{}"

MAX_DESIGN_ROWS = 40_000
"""The network and the batch are at most those of a table of this size: sampling is sequential."""

PREVIEW_STEPS = 5
"""Few, since a preview runs the sampler once for each event of its longest history."""

MIN_EPOCHS = 8
MAX_EPOCHS = 40
MAX_STEPS_FOR_SMALL_DATA = 600
"""A summary identifies its row, so a network memorizes events sooner than a table's rows."""


@dataclass(eq=False)
class EventDiffusion(TableDiffusion):
    """p(event | summary of the earlier events).

    The loss and the bound take a row followed by its summary. Samplers return the row alone, and
    take the result of `create_condition`.
    """

    def create_condition(self, summaries: Tensor) -> Condition:
        """Return the network's fields, given real features followed by the previous symbols."""
        feature_count = summaries.shape[1] - len(self.sizes)
        symbols = summaries[:, feature_count:].long().unbind(1)
        fields = {PREVIOUS_SYMBOL_FIELD.format(i): symbol for i, symbol in enumerate(symbols)}
        return Condition.from_tensors(**{SUMMARY_FIELD: summaries[:, :feature_count]}, **fields)

    def get_preview_step_count(self) -> int:
        return PREVIEW_STEPS

    def plan_sampling(
        self, config: SamplerConfig, shape: Sequence[int], *, is_filling: bool
    ) -> SamplingPlan:
        config.allow_only("steps", "sampler", "temperature", "top_p", context="an event table")
        return super().plan_sampling(config, shape, is_filling=is_filling)

    def _compute_loss(self, inputs: ScoringInputs) -> Tensor:
        return super()._compute_loss(self._separate_summaries(inputs))

    def _compute_bound(self, inputs: ScoringInputs, *, exact: bool, calls: int) -> Bound:
        return super()._compute_bound(self._separate_summaries(inputs), exact=exact, calls=calls)

    def _separate_summaries(self, inputs: ScoringInputs) -> ScoringInputs:
        width = self.numbers + len(self.sizes)
        return ScoringInputs(
            inputs.network,
            inputs.x0[:, :width],
            self.create_condition(inputs.x0[:, width:]),
            inputs.mask,
            inputs.rng,
        )


def design_model(codec: EventCodec, job: Job) -> Design:
    """Give the default model of a table of single events the summary as its condition."""
    row_codec = codec.row_codec
    table_design = design.design_model(row_codec, replace(job, values=job.values[:MAX_DESIGN_ROWS]))
    recipe = replace(
        table_design.recipe,
        epochs=min(max(design.TRAINING_ROW_COUNT // len(job.values), MIN_EPOCHS), MAX_EPOCHS),
        min_steps=min(table_design.recipe.min_steps, MAX_STEPS_FOR_SMALL_DATA),
    )
    assert table_design.network is not None
    sizes = row_codec.category_counts
    fields = {SUMMARY_FIELD: FieldSpec("vector", (codec.summarizer.size - len(sizes),))}
    for index, size in enumerate(sizes):
        fields[PREVIOUS_SYMBOL_FIELD.format(index)] = FieldSpec("category", symbol_count=size + 1)
    return Design(
        EventDiffusion(row_codec.number_count, sizes),
        ComponentConfig(TableMLP, fields=fields, **table_design.network.arguments),
        recipe,
    )
