"""The default model of a series."""

import math
from dataclasses import replace

from backdrift.gaussian import GaussianDiffusion, Schedule
from backdrift.modalities.design import Design, Job
from backdrift.modalities.series.codec import SeriesCodec
from backdrift.modalities.tables.design import INAPPLICABLE_SETTINGS
from backdrift.networks.layers import ACCELERATOR_SPEEDUP
from backdrift.networks.series import SeriesNetwork
from backdrift.run_config import Recipe
from backdrift.runtime.errors import require
from backdrift.serialization.components import ComponentConfig

_WIDTHS = ((2_000, 16), (20_000, 32), (1_000_000, 48), (math.inf, 64))
"""The encoder's width for up to so many values of training data."""

SCHEDULE_STEPS = 250
MAX_WIDTH = 256
WIDTH_PER_CHANNEL = 3
LARGE_VALUE_COUNT = 1_000_000
BATCH_STEPS = 4096
MAX_BATCH_SIZE = 128
ACCELERATOR_FACTOR = 2
CPU_STEPS_PER_SECOND = 50_000
"""The steps of all windows that two cores train on."""

WEIGHT_DECAY_PER_EPOCH = 0.03
MIN_WEIGHT_DECAY = 0.05
MAX_WEIGHT_DECAY = 0.5
DROPOUT_PER_EPOCH = 0.02
MAX_DROPOUT = 0.2


def design_model(codec: SeriesCodec, job: Job) -> Design:
    """Choose the network and the recipe for the amount of data."""
    job.settings.reject(INAPPLICABLE_SETTINGS, "to a series")
    require(not job.has_custom_network, "A model of series takes no `network` of your own.")
    layout = codec.layout
    channel_count = len(layout.number_indices)
    value_count = len(job.values) * len(layout.channel_indices)
    is_large = value_count > LARGE_VALUE_COUNT
    width = next(width for limit, width in _WIDTHS if value_count <= limit)
    width = max(width, 16 * math.ceil(WIDTH_PER_CHANNEL * layout.column_count / 16))
    width = min(width * (ACCELERATOR_FACTOR if is_large and job.is_accelerated else 1), MAX_WIDTH)
    batch_size = min(max(BATCH_STEPS // codec.window_length, 8), MAX_BATCH_SIZE if is_large else 32)
    recipe = Recipe(batch_size, 1.2e-2, bfloat16_devices=(), epochs=5, min_steps=400)
    epochs = _count_planned_windows(recipe, codec, job) / len(job.values)
    weight_decay = min(max(WEIGHT_DECAY_PER_EPOCH * epochs, MIN_WEIGHT_DECAY), MAX_WEIGHT_DECAY)
    size = {
        "width": width,
        # From the horizon's last step, the blocks must reach back into the context.
        "depth": max(3, codec.horizon.bit_length()),
        "denoiser_width": min(width, 16 * max(math.ceil(channel_count / 4) + is_large, 1)),
        "dropout": min(DROPOUT_PER_EPOCH * math.floor(epochs), MAX_DROPOUT),
    }
    network = ComponentConfig(
        SeriesNetwork,
        feature_count=codec.field_sizes[0],
        own_feature_count=codec.field_sizes[2] // max(channel_count, 1),
        channel_count=channel_count,
        input_sizes=layout.input_sizes,
        symbol_sizes=layout.symbol_sizes,
        **job.override_size(SeriesNetwork, size),
    )
    process = GaussianDiffusion(Schedule.cosine(SCHEDULE_STEPS))
    return Design(process, network, replace(recipe, weight_decay=weight_decay))


def _count_planned_windows(recipe: Recipe, codec: SeriesCodec, job: Job) -> float:
    """Return about how many windows training will see."""
    if job.settings.minutes:
        speedup = ACCELERATOR_SPEEDUP if job.is_accelerated else 1
        return job.seconds * CPU_STEPS_PER_SECOND * speedup / codec.window_length
    steps = job.settings.steps or recipe.compute_default_steps(len(job.values))
    return steps * (job.settings.batch_size or recipe.batch_size)
