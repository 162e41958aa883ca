"""Find a checkpoint's files, in a directory or on Hugging Face."""

import json
import re
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from backdrift.data.model_names import split_revision
from backdrift.runtime.errors import InputError, import_extra, require
from backdrift.serialization.limits import limit_parameter_count, read_config_bytes
from backdrift.serialization.run_directory import is_run_directory

type LibraryObject = Any
"""An object of diffusers or transformers, which are optional and untyped."""

type JsonObject = dict[str, Any]
"""A parsed config of those libraries."""

WEIGHT_VARIANTS = (None, "fp16", "bf16")


def fetch_files(name: str, *patterns: str) -> Path:
    """Return a directory that holds a checkpoint's files.

    Args:
        name: A local directory, or a Hugging Face `NAME` or `NAME@REVISION`.
        patterns: Glob patterns of the files to download.
    """
    path = Path(name).expanduser()
    if path.exists():
        require(path.is_dir(), f"{name} is a file. Give the model's directory.")
        return path
    repository, revision = split_revision(name)
    require(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", repository), f"{name} does not exist.")
    # The mistyped name of a run must not be sent to the hub.
    require(
        revision or "/" not in repository or not _contains_runs(path.parent),
        f"{name} does not exist. For the Hugging Face model of that name, use {repository}@main.",
    )
    hub = import_extra("huggingface_hub", "pretrained")
    try:
        return Path(
            hub.snapshot_download(repository, revision=revision, allow_patterns=list(patterns))
        )
    except Exception as error:  # The hub's client raises errors of several families.
        reason = summarize_error(error)
        raise InputError(
            f"{name} does not exist as a directory or a Hugging Face model: {reason}"
        ) from error


def fetch_weights(name: str, stem: str) -> tuple[Path, str | None]:
    """Fetch one set of safetensors weights, in one file or in shards. Prefer full precision.

    Args:
        name: As for `fetch_files`.
        stem: The weights' path within the checkpoint, without suffixes, such as "model".

    Returns:
        The directory of the weights, and the `variant` argument of `from_pretrained`.
    """
    subdirectory = PurePosixPath(stem).parent
    for variant in WEIGHT_VARIANTS:
        infix = f".{variant}" if variant else ""
        weights_name = f"{stem}{infix}.safetensors"
        index_name = f"{stem}.safetensors.index{infix}.json"
        # With the config, the patterns always match a file, so the hub's client does not warn.
        root = fetch_files(name, str(subdirectory / "config.json"), weights_name, index_name)
        if (root / index_name).is_file():
            shards = _read_shard_names(root, index_name)
            root = fetch_files(name, *(str(subdirectory / shard) for shard in shards))
            return root / subdirectory, variant
        if (root / weights_name).is_file():
            return root / subdirectory, variant
    raise InputError(
        f"{name} has no safetensors weights ({stem}.safetensors). "
        "Other formats can run code, so are not loaded."
    )


def read_json(directory: Path, *names: str) -> tuple[JsonObject, Path]:
    """Return the first of these files that exists, and its path; without one, an empty dict."""
    for path in (directory / name for name in names):
        if path.is_file():
            try:
                return dict(json.loads(read_config_bytes(path))), path
            except (ValueError, TypeError) as error:
                raise InputError(f"{path} is damaged: {error}") from error
    return {}, directory


def load_transformers_model(
    auto_class: LibraryObject, directory: Path, variant: str | None
) -> tuple[LibraryObject, set[str]]:
    """Load a model in float32, from safetensors and with no remote code.

    Args:
        auto_class: Such as `transformers.AutoModel`.
        directory, variant: The result of `fetch_weights`.

    Returns:
        The model, and the names of the weights that the checkpoint lacks, which are random.
    """
    with limit_parameter_count(directory):
        model, report = auto_class.from_pretrained(
            directory,
            variant=variant,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            dtype=torch.float32,
        )
    return model, set(report["missing_keys"])


def summarize_error(error: Exception) -> str:
    """Return the first line of a library's error message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _contains_runs(directory: Path) -> bool:
    return any(is_run_directory(path.parent) for path in directory.glob("*/config.json"))


def _read_shard_names(root: Path, index_name: str) -> list[str]:
    index, path = read_json(root, index_name)
    weight_map = index.get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise InputError(f"{path} is damaged: it has no weight_map.")
    shards = sorted(set(map(str, weight_map.values())))
    for shard in shards:
        require(
            re.fullmatch(r"[\w.-]+\.safetensors", shard),
            f"{path} lists {shard!r}, which is not a safetensors file in its directory.",
        )
    return shards
