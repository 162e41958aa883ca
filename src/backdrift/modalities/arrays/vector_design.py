"""The default Gaussian model of vectors."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from backdrift.gaussian import GaussianDiffusion
from backdrift.modalities.arrays.noise_design import (
    DEFAULT_NOISE,
    NoiseDistribution,
    set_timestep_weights,
)
from backdrift.modalities.arrays.scaled_arrays import ScaledArrayCodec
from backdrift.modalities.arrays.value_ranges import TAIL_COUNT
from backdrift.modalities.design import Design, Job
from backdrift.networks.conditional_mlp import ConditionalMLP
from backdrift.networks.mlp import MLP, choose_mlp_size
from backdrift.run_config import Recipe
from backdrift.serialization.components import ComponentConfig

POSTERIOR_NOISE = NoiseDistribution(offset=-2.2, width=2.0)
"""A posterior is far narrower than the prior by which the data is scaled."""

POSTERIOR_SOLVER_STEPS = 40
"""These get the width of a narrow Gaussian right to 1%, where 20 steps add 5%."""

MAX_EDGE_MARGIN = 0.25
"""An end of the range is an edge if its margin is below this many standard deviations."""

MIN_CONDITIONAL_WIDTH = 64
CPU_EXAMPLES_PER_SECOND = 50_000
REFERENCE_EPOCHS = 300
REFERENCE_WEIGHT_DECAY = 0.2
MAX_WEIGHT_DECAY = 1.0
SPARSE_DIMENSION_COUNT = 12
SINGLE_FIELD_DROPOUT = 0.03
MULTIPLE_FIELD_DROPOUT = 0.08
"""With several fields, requests that omit some are common."""


def design_vector_model(
    codec: ScaledArrayCodec,
    process: GaussianDiffusion,
    subset: Tensor,
    job: Job,
    output_count: int,
) -> Design:
    """Choose an MLP, its recipe and its noise levels, given some encoded examples."""
    input_count = subset.shape[1]
    size = choose_mlp_size([input_count], job.seconds, job.is_accelerated)
    arguments = {"inputs": input_count, "outputs": output_count, "classes": job.class_count}
    if not job.conditions.specs:
        network = ComponentConfig(MLP, **arguments, fields={}, **job.override_size(MLP, size))
        batch_size = 1024 if job.is_accelerated else 256
        recipe = Recipe(batch_size, learning_rate=3e-3, bfloat16_devices=())
        return Design(set_timestep_weights(process, subset, DEFAULT_NOISE), network, recipe)
    if 4 * input_count <= MIN_CONDITIONAL_WIDTH:
        size["width"] //= 2
    conditional_network = ComponentConfig(
        ConditionalMLP,
        **arguments,
        fields=job.conditions.specs,
        edges=find_edges(codec),
        **job.override_size(ConditionalMLP, size),
    )
    process = set_timestep_weights(process, subset, POSTERIOR_NOISE)
    process = replace(process, solver_steps=POSTERIOR_SOLVER_STEPS)
    return Design(process, conditional_network, _choose_conditional_recipe(job, input_count))


def find_edges(codec: ScaledArrayCodec) -> Tensor | None:
    """Return the encoded values at which the density ends abruptly, as a uniform prior's does.

    Returns:
        Shape (2, entries): the lower and the upper edge, infinite at a tail. None without any.
    """
    if codec.margins is None or codec.mass_locations is not None:
        return None
    is_edge = (codec.margins < MAX_EDGE_MARGIN * codec.scale) & (codec.low < codec.high)
    if not is_edge.any():
        return None
    # The true edge lies about one or two spacings of the extreme examples beyond the last one.
    gaps = (codec.margins / TAIL_COUNT).where(is_edge, math.inf)
    edges = torch.stack([codec.low - gaps[0], codec.high + gaps[1]])
    return ((edges - codec.mean) / codec.scale).float()


def _choose_conditional_recipe(job: Job, input_count: int) -> Recipe:
    """Raise the weight decay with the epochs, since a condition identifies its example."""
    batch_size = job.settings.batch_size or (1024 if job.is_accelerated else 512)
    steps = job.settings.steps
    example_count = steps * batch_size if steps else job.seconds * CPU_EXAMPLES_PER_SECOND
    epochs = example_count / len(job.values)
    weight_decay = REFERENCE_WEIGHT_DECAY * math.sqrt(epochs / REFERENCE_EPOCHS)
    # In few dimensions the examples lie close together, so there is little to memorize.
    dimension_count = input_count + job.conditions.count_values()
    weight_decay *= min(dimension_count / SPARSE_DIMENSION_COUNT, 1) ** 2
    is_single = len(job.conditions.fields) == 1
    return Recipe(
        batch_size,
        learning_rate=6e-3,
        weight_decay=min(weight_decay, MAX_WEIGHT_DECAY),
        bfloat16_devices=(),
        condition_dropout=SINGLE_FIELD_DROPOUT if is_single else MULTIPLE_FIELD_DROPOUT,
    )
