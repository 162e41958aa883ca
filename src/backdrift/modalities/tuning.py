"""The design of a model that trains further on new data."""

import math
from dataclasses import replace

from backdrift.modalities.base import AnyModality
from backdrift.modalities.design import Design, Job
from backdrift.run_config import ModelConfig, Recipe, describe_process
from backdrift.runtime.errors import require

SETTINGS_FIXED_BY_MODEL = frozenset(
    {"preset", "size", "tokenizer", "schedule", "zero_terminal_snr", "variance", "embeddings"}
    | {"reverse", "types", "missing", "min_count", "entity_column", "constraints", "text_encoder"}
    | {"time_column"}
)


def design_tuned_model(base: ModelConfig, modality: AnyModality, job: Job) -> Design:
    """Keep the process and the network of `base`, and choose a recipe with small steps."""
    settings = job.settings
    settings.reject(
        SETTINGS_FIXED_BY_MODEL | {"network_size", "weighting"}, "with `base`: the model fixes it"
    )
    description = describe_process(base.process)
    process_name = description.get("kernel", "gaussian").replace("graph_walk", "embedding")
    for name, requested, own in (
        ("process", settings.process, process_name),
        ("predict", settings.predict, description.get("predict")),
    ):
        require(requested in (None, own), f"The model to tune has {name} = {own}, not {requested}.")
    if base.training:
        recipe = base.training.recipe
        learning_rate = recipe.learning_rate / (3 if recipe.optimizer == "muon" else 1)
        recipe = replace(
            recipe, learning_rate=learning_rate, warmup_steps=20, steps=None, flip=False
        )
    else:
        # Published networks are large and were trained with Adam, so take small steps of it.
        cpu_batch_size = 4 if math.prod(modality.codec.encoded_shape) > 64 else 16
        batch_size = 32 if job.is_accelerated else cpu_batch_size
        recipe = Recipe(batch_size, 5e-5, "adamw", bfloat16_devices=("cuda",))
    return Design(modality.adapt_process(base.process, job), base.network, recipe)
