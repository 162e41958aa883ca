"""The default model of a table."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch.special import ndtr

from backdrift.mixed import NORMAL_GRID, TableDiffusion
from backdrift.modalities.design import Design, Job
from backdrift.modalities.tables.codec import TableCodec
from backdrift.networks.table_mlp import TableMLP
from backdrift.run_config import NetworkConfig, Recipe
from backdrift.serialization.components import ComponentConfig

TRAINING_ROW_COUNT = 800_000
"""How many rows training sees in all, if that takes between 40 and 80 epochs."""

MAX_BATCH_LOGITS = 2**22
INAPPLICABLE_SETTINGS = (
    "process",
    "predict",
    "preset",
    "schedule",
    "weighting",
    "variance",
    "zero_terminal_snr",
    "embeddings",
    "reverse",
)


def design_model(codec: TableCodec, job: Job) -> Design:
    """Choose the process, the network and the recipe for the table's size."""
    job.settings.reject(INAPPLICABLE_SETTINGS, "to a table")
    size, recipe = _choose_size_and_recipe(codec, len(job.values))
    # A batch's logits are its largest tensor.
    logit_count = codec.encoded_shape[0] * codec.symbol_count
    batch_size = max(min(recipe.batch_size, MAX_BATCH_LOGITS // logit_count), 16)
    fields = {"fields": job.conditions.specs} if job.conditions.fields else {}
    network: NetworkConfig = ComponentConfig(
        TableMLP,
        numbers=codec.number_count,
        sizes=codec.category_counts,
        **fields,
        **job.override_size(TableMLP, size),
    )
    return Design(_create_process(codec), network, replace(recipe, batch_size=batch_size))


def _choose_size_and_recipe(codec: TableCodec, row_count: int) -> tuple[dict[str, int], Recipe]:
    (column_count,) = codec.encoded_shape
    if row_count < 1000 and column_count <= 32:  # A larger network would memorize so few rows.
        recipe = Recipe(256, 2e-2, weight_decay=0.5, epochs=40, min_steps=200)
        return {"width": 64, "depth": 1, "waves": 0}, recipe
    # Many categories need a wide network for their joint distribution; numbers gain little from it.
    is_simple = row_count < 2000 or (row_count < 50_000 and sum(codec.category_counts) <= 32)
    width = 256 if column_count <= 128 else 512
    learning_rate = 4e-3
    if is_simple and column_count <= 32:
        width = 128
        learning_rate = 8e-3
    batch_size = min(2 ** round(math.log2(3 * row_count**0.5)), 1024)
    epochs = min(max(TRAINING_ROW_COUNT // row_count, 40), 80)
    recipe = Recipe(batch_size, learning_rate, weight_decay=0.05, epochs=epochs, min_steps=1000)
    return {"width": width, "depth": 3}, recipe


def _create_process(codec: TableCodec) -> TableDiffusion:
    probabilities = ndtr(NORMAL_GRID).numpy()
    quantiles = np.array(
        [c.marginal.compute_quantiles(probabilities) for c in codec.number_columns]
    )
    categories = enumerate(codec.modeled_columns[codec.number_count :])
    return TableDiffusion(
        codec.number_count,
        codec.category_counts,
        torch.from_numpy(quantiles).view(codec.number_count, len(NORMAL_GRID)),
        tuple(codec.optional_indices),
        tuple(
            i
            for i, column in categories
            if column.missing_text is not None and codec.category_counts[i] > 1
        ),
    )
