"""The default model for symbols, and the `d3pm` preset of Austin et al. 2021."""

import math
from collections.abc import Mapping
from dataclasses import replace

from backdrift.categorical import CategoricalDiffusion
from backdrift.conditioning.encoder import select_specs
from backdrift.data.codec import Codec
from backdrift.modalities.design import ClassifierDesign, Design, Job
from backdrift.modalities.kernel_design import KernelConfig, design_kernel, validate_prior_reached
from backdrift.modalities.unet_design import (
    choose_ddpm_unet_size,
    choose_default_unet_size,
    choose_unet_recipe,
)
from backdrift.networks import symbols
from backdrift.networks.ddpm import DDPMUNet
from backdrift.networks.transformer import (
    Transformer,
    TransformerClassifier,
    choose_transformer_size,
)
from backdrift.networks.unet import UNet, UNetClassifier
from backdrift.run_config import NetworkConfig, ProcessConfig, Recipe
from backdrift.runtime.errors import require
from backdrift.serialization.components import ComponentConfig

D3PM_TRANSFORMER_SIZE = frozendict(width=768, depth=12, attention=12)
DEFAULT_STEP_COUNT = 1000
CLASSIFIER_GUIDANCE = 4.0
MAX_SHORT_LENGTH = 64
SHORT_BUDGET_FRACTION = 1 / 6
MAX_COUNTED_SYMBOLS = 128
MAX_EXAMPLE_LOGITS = 2**28
MAX_CPU_IMAGE_BATCH_LOGITS = 2**26
MAX_CPU_SEQUENCE_BATCH_LOGITS = 2**25
MAX_ACCELERATOR_BATCH_LOGITS = 2**29


def design_categorical_model(
    codec: Codec, job: Job, can_flip: bool, has_lengths: bool = False
) -> Design:
    """Choose a kernel, with a U-Net for arrays of symbols or a transformer for sequences.

    Args:
        codec: Encodes examples as int64 symbols.
        job: The training job.
        can_flip: Whether the examples are two-dimensional images.
        has_lengths: Whether they are whole sequences, each with a length of its own.
    """
    settings = job.settings
    _validate_job(codec, job)
    is_preset = settings.preset == "d3pm"
    is_spatial = len(codec.encoded_shape) > 1
    is_short = has_lengths and codec.encoded_shape[0] <= MAX_SHORT_LENGTH and not is_preset
    name = settings.process or ("ordinal" if is_spatial else "absorbing")
    kernel = design_kernel(name, codec, job)
    has_mask = name in ("absorbing", "autoregressive", "bert") and "state" not in kernel.arguments
    is_logistic = is_spatial and name == "ordinal"
    is_timeless = has_mask and not is_preset
    if settings.schedule is not None and not is_timeless:  # Continuous time has no last step.
        validate_prior_reached(kernel)
    arguments = {
        "states": codec.symbol_count + has_mask,
        "outputs": 2 if is_logistic else codec.symbol_count,
        "timeless": is_timeless,
    }
    if is_spatial and name != "autoregressive":
        if is_preset and can_flip:
            step_count = 1 if name == "bert" else kernel.arguments.get("steps", DEFAULT_STEP_COUNT)
            network = _design_symbol_unet(codec, job, arguments | {"step_count": step_count})
        else:
            network = _design_symbol_unet(codec, job, arguments)
        recipe = _choose_spatial_recipe(codec, job)
    else:
        arguments["causal"] = name == "autoregressive"
        arguments["has_length_head"] = has_lengths and bool(job.conditions.specs)
        network = _design_transformer(codec, job, arguments, is_short)
        recipe = _choose_sequence_recipe(codec, job)
    process = _design_process(name, kernel, codec, job, is_logistic, is_short)
    return Design(process, network, _choose_d3pm_recipe(can_flip) if is_preset else recipe)


def design_categorical_classifier(codec: Codec, state_count: int, job: Job) -> ClassifierDesign:
    """Choose a classifier of noisy symbols, of which there are `state_count` with any mask."""
    shape = codec.encoded_shape
    network: NetworkConfig
    if len(shape) == 1:
        size = choose_transformer_size(job.seconds, job.is_accelerated)
        network = ComponentConfig(
            TransformerClassifier,
            states=state_count,
            classes=job.class_count,
            length=shape[0],
            **job.override_size(Transformer, size),
        )
        return ClassifierDesign(network, _choose_sequence_recipe(codec, job), CLASSIFIER_GUIDANCE)
    inner = ComponentConfig(
        UNetClassifier,
        channels=shape[0] * symbols.INPUT_FEATURES,
        classes=job.class_count,
        **job.override_size(UNetClassifier, choose_default_unet_size(shape, job)),
    )
    network = ComponentConfig(
        symbols.SymbolUNet,
        inner=inner,
        symbols=codec.symbol_count,
        states=state_count,
        outputs=None,
    )
    return ClassifierDesign(network, choose_unet_recipe(shape, job), CLASSIFIER_GUIDANCE)


def _validate_job(codec: Codec, job: Job) -> None:
    settings = job.settings
    settings.reject(
        ["predict", "weighting", "variance", "zero_terminal_snr"], "to a categorical process"
    )
    require(settings.preset != "ddpm", "The ddpm preset needs numbers and the gaussian process.")
    require(settings.process != "gaussian", "The d3pm preset needs a categorical process.")
    require(codec.symbol_count >= 2, "The data has only one symbol, so there is nothing to learn.")
    value_count = math.prod(codec.encoded_shape)
    logit_count = value_count * codec.symbol_count
    require(
        len(codec.encoded_shape) == 1 or logit_count <= MAX_EXAMPLE_LOGITS,
        f"An example of {value_count:,} values with {codec.symbol_count:,} symbols needs "
        f"{logit_count:,} logits, and the limit is {MAX_EXAMPLE_LOGITS:,}. "
        "Use smaller examples, fewer distinct values, or the gaussian process.",
    )


def _design_process(
    name: str, kernel: KernelConfig, codec: Codec, job: Job, is_logistic: bool, is_short: bool
) -> ProcessConfig:
    options: dict[str, object] = {"output": "logistic" if is_logistic else "logits"}
    if job.settings.preset == "d3pm" and name not in ("autoregressive", "bert"):
        is_spatial = len(codec.encoded_shape) > 1
        hybrid_weights = {"absorbing": 0.001 if is_spatial else 0.01, "ordinal": 0.001}
        options |= {
            "reverse": "joints",
            "hybrid": hybrid_weights.get(name, 0.0),
            "continuous": False,
            "single_term": True,
            # The released code measures bits for each pixel, or nats for each whole sequence.
            "loss_scale": 1 / math.log(2) if is_spatial else float(math.prod(codec.encoded_shape)),
        }
    if is_short and name == "absorbing":
        options["default_sampler"] = "gibbs"
    if job.settings.reverse:
        options["reverse"] = job.settings.reverse
    return ComponentConfig(CategoricalDiffusion, kernel=kernel, **options)


def _design_symbol_unet(codec: Codec, job: Job, arguments: Mapping[str, object]) -> NetworkConfig:
    """Wrap our U-Net or, if `arguments` has a `step_count`, that of Ho et al."""
    channel_count, *sides = codec.encoded_shape
    inner_arguments = {
        "channels": channel_count * symbols.INPUT_FEATURES,
        "out_channels": channel_count * symbols.OUTPUT_FEATURES,
        "classes": job.class_count,
    }
    inner: NetworkConfig
    if "step_count" in arguments:
        size = job.override_size(DDPMUNet, choose_ddpm_unet_size(sides))
        inner = ComponentConfig(DDPMUNet, **inner_arguments, **size)
    else:
        size = job.override_size(UNet, choose_default_unet_size(codec.encoded_shape, job))
        inner = ComponentConfig(
            UNet,
            **inner_arguments,
            anchored=False,
            fields=job.conditions.specs,
            **size,
        )
    return ComponentConfig(symbols.SymbolUNet, inner=inner, symbols=codec.symbol_count, **arguments)


def _design_transformer(
    codec: Codec, job: Job, arguments: Mapping[str, object], is_short: bool
) -> NetworkConfig:
    length = math.prod(codec.encoded_shape)
    size: Mapping[str, object] = choose_transformer_size(job.seconds, job.is_accelerated)
    if job.settings.preset == "d3pm":
        size = D3PM_TRANSFORMER_SIZE
    elif is_short:
        size = _choose_short_sequence_size(codec, job)
    network = ComponentConfig(
        Transformer,
        classes=job.class_count,
        fields=job.conditions.specs,
        has_padding=codec.padding_value is not None,
        length=length,
        **arguments,
        **job.override_size(Transformer, size),
    )
    is_spatial = len(codec.encoded_shape) > 1
    return ComponentConfig(symbols.FlattenedTransformer, inner=network) if is_spatial else network


def _choose_short_sequence_size(codec: Codec, job: Job) -> dict[str, object]:
    """Return a smaller network, since short sequences gain more from steps than from size."""
    size = choose_transformer_size(job.seconds * SHORT_BUDGET_FRACTION, job.is_accelerated)
    return {
        **size,
        "attention": max(1, size["depth"] // 5),
        "counts_symbols": codec.symbol_count <= MAX_COUNTED_SYMBOLS,
    }


def _choose_spatial_recipe(codec: Codec, job: Job) -> Recipe:
    """Reduce a U-Net's batch size until its logits, the largest tensor of a step, fit the limit."""
    recipe = choose_unet_recipe(codec.encoded_shape, job)
    limit = MAX_ACCELERATOR_BATCH_LOGITS if job.is_accelerated else MAX_CPU_IMAGE_BATCH_LOGITS
    max_batch_size = limit // (math.prod(codec.encoded_shape) * codec.symbol_count)
    return replace(recipe, batch_size=min(recipe.batch_size, max(1, max_batch_size)))


def _choose_sequence_recipe(codec: Codec, job: Job) -> Recipe:
    """Return the recipe for a transformer, whose batches hold a set number of tokens."""
    sample = job.values[:: max(1, len(job.values) // 256)]
    mean_length = float(codec.count_dimensions(codec.encode(sample)).double().mean())
    if job.is_accelerated:
        token_count = min(32768, MAX_ACCELERATOR_BATCH_LOGITS // codec.symbol_count)
        max_batch_size = 1024
    else:
        token_count = min(2048, MAX_CPU_SEQUENCE_BATCH_LOGITS // codec.symbol_count)
        # A prompt leaves little noise in the gradient, so more steps beat a larger batch.
        max_batch_size = 48 if select_specs(job.conditions.specs, "tokens") else 256
    batch_size = min(max(round(token_count / mean_length), 2), max_batch_size)
    return Recipe(batch_size, learning_rate=5e-3, weight_decay=0.12)


def _choose_d3pm_recipe(is_image: bool) -> Recipe:
    """Return the optimizer of Austin et al. 2021, as their released code sets it."""
    recipe = Recipe(
        batch_size=128,
        learning_rate=2e-4,
        optimizer="adamw",
        decay_fraction=0,
        ema_power=9,
        ema_max_decay=0.9999,
        bfloat16_devices=(),
    )
    if is_image:
        return replace(recipe, warmup_steps=1, flip=True, steps=1_500_000)
    return replace(recipe, batch_size=512, warmup_steps=5000, clip_norm=0.25, steps=1_000_000)
