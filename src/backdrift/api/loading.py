"""Open a run directory, a diffusers or transformers directory, or a Hugging Face name."""

from pathlib import Path

import torch
from torch import nn

from backdrift.data import hub
from backdrift.model import Model
from backdrift.pretrained import diffusers_unet, masked_lm
from backdrift.run_config import ClassifierConfig, ModelConfig, load_network
from backdrift.runtime.devices import choose_device
from backdrift.runtime.distributed import DistributedContext
from backdrift.runtime.errors import InputError, require
from backdrift.serialization.run_directory import (
    RunDirectory,
    is_run_directory,
    report_damaged_config,
)


def load(
    model: str | Path,
    *,
    network: nn.Module | None = None,
    device: str | torch.device | None = None,
    distributed: bool = False,
) -> Model:
    """Open a model.

    Args:
        model: A run directory, a diffusers or transformers directory, or a Hugging Face name,
            optionally as `NAME@REVISION`.
        network: For a run that trained a network of your own: an instance to load the weights into.
        device: By default CUDA, else MPS, else the CPU.
        distributed: Under torchrun, divide sampling, filling and scoring among the processes. Each
            must then make the same calls, and gets the whole result.
    """
    context = DistributedContext.from_environment() if distributed else DistributedContext()
    name = str(model)
    directory = hub.fetch_files(name, "*config.json", "model_index.json")
    if is_run_directory(directory):
        loaded = _load_run(name, network)
    else:
        require(network is None, f"{name} is not a run, so it takes no `network` of your own.")
        loaded = _load_pretrained(name, directory)
    needs_float64 = loaded.codec.symbol_count > 0
    loaded.network.to(choose_device(device or context.device, needs_float64)).eval()
    loaded.distributed_context = context
    return loaded


def _load_run(name: str, custom_network: nn.Module | None) -> Model:
    directory = hub.fetch_files(name, "model.safetensors")
    saved = RunDirectory(directory).read_model()
    config = saved.config
    if isinstance(config, ClassifierConfig):
        raise InputError(f"{name} is a classifier: pass it as `classifier`.")
    with report_damaged_config(directory):
        if not isinstance(config, ModelConfig):
            raise TypeError("it describes no model")
        network = load_network(config.network, saved.tensors, directory, custom_network)
        is_local = Path(name).expanduser().exists()
        return Model(config, network, saved.history, directory if is_local else None)


def _load_pretrained(name: str, directory: Path) -> Model:
    config, _ = hub.read_json(directory, "model_index.json", "config.json", "unet/config.json")
    if "_class_name" in config:
        return Model(*diffusers_unet.open_checkpoint(name, directory))
    require(
        "model_type" in config,
        f"{name} is not a model: it has no config of Backdrift, diffusers or transformers.",
    )
    return Model(*masked_lm.open_checkpoint(name))
