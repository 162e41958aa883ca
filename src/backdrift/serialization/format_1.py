"""Migrate format 1, whose configs name Python classes, and compute the hashes that it defined.

Only config.json differs between formats 1 and 2. Every function here maps JSON to JSON.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from backdrift.serialization.components import (
    CONSTANT_PREFIX,
    Json,
    compute_digest,
    serialize_config,
)

type RawObject = dict[str, Any]

_TAGS = frozendict(
    Absorbing="absorbing",
    Autoregressive="autoregressive",
    Bert="bert",
    Calendar="calendar_rule",
    CategoricalDiffusion="categorical_diffusion",
    Category="category_column",
    Characters="characters",
    Constraint="constraint_rule",
    DDPMUNet="ddpm_unet",
    Dates="date_format",
    Derivation="derivation",
    DiffusersUNet="diffusers_unet",
    Durations="duration_format",
    Flattened="flatten_adapter",
    FrameType="frame_type",
    Fresh="placeholder_column",
    GaussianDiffusion="gaussian_diffusion",
    GraphWalk="graph_walk",
    LabelProbability="label_log_probability",
    Layout="layout",
    Levels="levels",
    Lookup="lookup_rule",
    MLP="mlp",
    Marginal="marginal",
    MaskedLM="masked_lm",
    Number="number_column",
    Numerals="number_format",
    Ordinal="ordinal",
    Pattern="identifier_pattern",
    Recipe="recipe",
    ScaledArrays="scaled_array_codec",
    Schedule="schedule",
    SourceColumn="source_column",
    Sum="sum_rule",
    SymbolArrays="symbol_array_codec",
    SymbolUNet="symbol_unet",
    TableCodec="table_codec",
    TableDiffusion="table_diffusion",
    TableMLP="table_mlp",
    TextCodec="text_codec",
    Tokens="tokens",
    Transformer="transformer",
    TransformerClassifier="transformer_classifier",
    UNet="unet",
    UNetClassifier="unet_classifier",
    Uniform="uniform",
)
_CLASS_NAMES = frozendict({tag: name for name, tag in _TAGS.items()})

# No key on the path to a tensor is renamed, since that path names it in the safetensors files.
_RENAMED_KEYS: Mapping[str, Mapping[str, str]] = frozendict(
    Category={"blank": "missing_text"},
    Dates={"padded": "is_padded", "digits": "fraction_digits", "unpadded": "unpadded_fields"},
    Fresh={"blank": "missing_text"},
    Layout={"axes": "axis_count"},
    Number={"blank": "missing_text", "spelling": "cell_format"},
    Numerals={
        "point": "decimal_separator",
        "group": "group_separator",
        "places": "decimal_places",
        "negative": "negative_affixes",
    },
    Recipe={
        "optimiser": "optimizer",
        "decay": "decay_fraction",
        "average_power": "ema_power",
        "average_limit": "ema_max_decay",
        "bfloat16": "bfloat16_devices",
        "label_dropout": "condition_dropout",
        "fewest_steps": "min_steps",
    },
    ScaledArrays={"whole": "is_integer"},
    TableCodec={"missing": "missing_markers", "rows": "row_count"},
    TableDiffusion={"numbers": "number_count", "sizes": "category_counts"},
    TableMLP={"numbers": "number_count", "sizes": "category_counts"},
    TextCodec={"longest": "max_length"},
)

_OPTIONAL_KEYS = frozenset(
    {"margins", "mass_locations", "mass_gaps", "has_density", "palette", "position_axes"}
    | {"splits_duplicates", "support", "support_log_prior", "solver_steps"}
)
"""The keys of array codecs and Gaussian processes that format 1 omits when null or false."""

_DEFAULT_MIN_SPLIT_SIZE = 20
_DEFAULT_KERNEL_STEPS = 1000


def is_config(config: object) -> bool:
    """Return whether a parsed config.json is of format 1, in which `generator` is optional."""
    match config:
        case {
            "format_version": 1,
            "codec": {"type": str()},
            "process": {"type": str()},
            "network": _,
        }:
            return True
        case {"format_version": 1, "classifies": str(), "recipe": {"type": "Recipe"}}:
            return True
    return False


def migrate_config(config: RawObject, tensors: Mapping[str, Tensor]) -> RawObject:
    """Return a config of format 1 in format 2, without its header keys.

    Args:
        config: The parsed config.json.
        tensors: The tensors that it refers to, by name.
    """
    migrated: RawObject = {
        "network": _map_components(config["network"], _upgrade_component),
        "training": _migrate_training(config) if "recipe" in config else None,
    }
    if "classifies" in config:
        kept = {key: config[key] for key in ("labels", "guidance", "step_weights") if key in config}
        return {"type": "classifier", "compatibility_id": config["classifies"]} | kept | migrated
    codec = {"min_split_size": _DEFAULT_MIN_SPLIT_SIZE} | config["codec"]
    # Releases that wrote no generator read images without their color profiles.
    if "generator" not in config and "layout" in codec:
        codec["ignores_profiles"] = True
    return migrated | {
        "type": "model",
        "codec": _map_components(codec, _upgrade_component),
        "process": _map_components(config["process"], _upgrade_component),
        "conditions": {
            "type": "condition_codec",
            "labels": config.get("labels", []),
            "label_counts": config.get("label_counts", []),
        },
        "compatibility_id": _hash_encoding(config["codec"], config["process"], tensors),
    }


def compute_compatibility_id(codec: object, process: object) -> str:
    """Hash how a new or pretrained model encodes and corrupts data, as its classifiers must."""
    tensors: dict[str, Tensor] = {}
    codec_config = _downgrade(serialize_config(codec, tensors, "/codec"))
    codec_config.pop("min_split_size", None)
    process_config = _downgrade(serialize_config(process, tensors, "/process"))
    return _hash_encoding(codec_config, process_config, tensors)


def compute_calibration_key(process: object, weights: Mapping[str, Tensor]) -> str:
    """Hash what a fitted solver depends on. Its file is named by this, in every format."""
    tensors: dict[str, Tensor] = {}
    process_config = _downgrade(serialize_config(process, tensors, "/process"))
    del process_config["edge_weight"]  # It plays no part in sampling.
    weights_config = serialize_config(weights, tensors, "/weights")
    return compute_digest({"process": process_config, "weights": weights_config}, tensors)[:32]


def _migrate_training(config: RawObject) -> RawObject:
    settings = dict(config["settings"])
    for name in ("tokenizer", "embeddings"):  # An absolute path reveals the user's name.
        if Path(settings.get(name) or "").anchor:
            settings[name] = Path(settings[name]).name
    return {
        "type": "training",
        "recipe": _map_components(config["recipe"], _upgrade_component),
        "settings": serialize_config(settings, {}),
        "fingerprint": config["data"],
        "path_hashes": config.get("data_paths", []),
        "base": config.get("base"),
    }


def _map_components(value: Any, convert: Callable[[RawObject], RawObject]) -> Any:
    """Apply `convert` to every object with a `type`, innermost first."""
    if isinstance(value, list):
        return [_map_components(item, convert) for item in value]
    if isinstance(value, dict) and "type" in value:
        return convert({key: _map_components(item, convert) for key, item in value.items()})
    return value


def _upgrade_component(component: RawObject) -> RawObject:
    class_name = component["type"]
    if class_name == "DiffusersUNet":
        for key in ("config", "scheduler"):
            component[key] = {k: v for k, v in component[key].items() if k != "_name_or_path"}
    renamed = _RENAMED_KEYS.get(class_name, {})
    upgraded = {renamed.get(key, key): value for key, value in component.items()}
    return upgraded | {"type": _TAGS.get(class_name, class_name)}


def _downgrade(config: Json) -> RawObject:
    def downgrade_component(component: RawObject) -> RawObject:
        class_name = _CLASS_NAMES.get(component["type"]) or component["type"]
        original = {new: old for old, new in _RENAMED_KEYS.get(class_name, {}).items()}
        return {
            original.get(key, key): value
            for key, value in component.items()
            if value or key not in _OPTIONAL_KEYS
        } | {"type": class_name}

    return dict(_map_components(config, downgrade_component))


def _hash_encoding(codec: RawObject, process: RawObject, tensors: Mapping[str, Tensor]) -> str:
    codec = {key: value for key, value in codec.items() if key != "ignores_profiles"}
    prefix = f"{CONSTANT_PREFIX}/codec/"
    constants = {name: tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    return compute_digest({"codec": codec, "ends": _describe_noise(process, tensors)}, constants)


def _describe_noise(process: RawObject, tensors: Mapping[str, Tensor]) -> list[Json]:
    """Return the network's first and last time, rounded, then any kernel and its state count."""
    match process:
        case {"type": "GaussianDiffusion", "schedule": {"times": {"tensor": name}}}:
            times = tensors[name]
            if process.get("clock") == "timestep":
                return [0.0, len(times) - 2.0]
            return list(times[[1, -1]].clamp(-30, 30).to(torch.float32).round().tolist())
        case {"kernel": {"type": "GraphWalk"} as kernel}:
            step_count = len(tensors[kernel["durations"]["tensor"]])
            state_count = len(tensors[kernel["graph"]["tensor"]])
        case {"kernel": {"type": kind} as kernel}:
            step_count = kernel.get("steps", kernel.get("length", _DEFAULT_KERNEL_STEPS))
            step_count = 1 if kind == "Bert" else step_count
            has_mask = kind in ("Absorbing", "Autoregressive", "Bert")
            state_count = kernel.get("symbols", 0) + (has_mask and kernel.get("state") is None)
        case _:
            return []
    return [float(step_count == 1), 1.0, kernel["type"], state_count]
