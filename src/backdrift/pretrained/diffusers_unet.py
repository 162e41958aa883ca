"""diffusers' UNet2DModel checkpoints, with the process that their scheduler describes."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from backdrift.conditioning import NetworkCondition
from backdrift.data.arrays.layout import Layout
from backdrift.data.codec import Codec
from backdrift.data.hub import JsonObject, LibraryObject, fetch_weights, read_json
from backdrift.modalities.arrays.scaled_arrays import ScaledArrayCodec
from backdrift.pretrained.adapter import PretrainedNetwork, create_model_config
from backdrift.pretrained.diffusers_scheduler import (
    build_export_scheduler,
    convert_scheduler,
    require_supported,
)
from backdrift.run_config import ModelConfig, NetworkConfig
from backdrift.runtime.errors import InputError, import_extra, require
from backdrift.serialization.components import Component, ComponentConfig, register_components
from backdrift.serialization.limits import limit_parameter_count, validate_sizes

SOURCE_PATH_KEY = "_name_or_path"
"""Where diffusers records the directory that it loaded from, which reveals the user's name."""

_DEFAULT_CHANNEL_COUNT = 3
_MAX_UNFUSED_POSITIONS = 16 * 16


class _Float32Convolution(nn.Conv2d):
    """A convolution that ignores autocast."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.to(self.weight.dtype))


class _SingleHeadAttention:
    """On a CPU, plain products beat the fused kernel, but they hold a score for every pair."""

    def __init__(self) -> None:
        processors = import_extra("diffusers.models.attention_processor", "pretrained")
        self.unfused: Callable[..., Tensor] = processors.AttnProcessor()
        self.fused: Callable[..., Tensor] = processors.AttnProcessor2_0()

    def __call__(
        self, layer: nn.Module, x: Tensor, temb: Tensor | None = None, **_: object
    ) -> Tensor:
        is_small = x.is_cpu and x.shape[2:].numel() <= _MAX_UNFUSED_POSITIONS
        return (self.unfused if is_small else self.fused)(layer, x, temb=temb)


class DiffusersUNet(PretrainedNetwork):
    """A UNet2DModel as a Backdrift network. Its time is the timestep, counted from 0.

    Args:
        config: The UNet2DModel's own config.
        scheduler: The arguments of the DDPMScheduler that `export` writes.
        unet: A loaded model to wrap, instead of a new one with random weights.
    """

    supports_bfloat16 = True

    def __init__(
        self, config: JsonObject, scheduler: JsonObject, unet: LibraryObject | None = None
    ) -> None:
        super().__init__()
        if unet is None:
            unet = import_extra("diffusers", "pretrained").UNet2DModel.from_config(config)
        self.unet: LibraryObject = unet
        # `from_pretrained` records the source directory, which `save_pretrained` would write.
        self.unet.register_to_config(**{SOURCE_PATH_KEY: ""})
        self.unet.to(memory_format=torch.channels_last)
        self.scheduler = scheduler
        # These two layers do almost none of the work, yet would add most of bfloat16's error.
        self.unet.conv_in.__class__ = _Float32Convolution
        self.unet.conv_out.__class__ = _Float32Convolution
        processors = import_extra("diffusers.models.attention_processor", "pretrained")
        for layer in self.unet.modules():
            if isinstance(layer, processors.Attention) and layer.heads == 1:
                layer.set_processor(_SingleHeadAttention())

    def forward(self, x: Tensor, time: Tensor, condition: NetworkCondition | None = None) -> Tensor:
        """Map x_t, shape (batch, channels, height, width), to the checkpoint's prediction."""
        output: Tensor = self.unet(x.contiguous(memory_format=torch.channels_last), time).sample
        return output

    def export(self, directory: Path, codec: Codec) -> None:
        """Write a directory that diffusers' DDPMPipeline opens."""
        diffusers = import_extra("diffusers", "pretrained")
        scheduler = build_export_scheduler(self.scheduler)
        self.unet.to(memory_format=torch.contiguous_format)  # safetensors needs contiguous tensors
        diffusers.DDPMPipeline(self.unet, scheduler).save_pretrained(directory)
        self.unet.to(memory_format=torch.channels_last)


register_components(Component("diffusers_unet", DiffusersUNet))


def open_checkpoint(name: str, directory: Path) -> tuple[ModelConfig, nn.Module]:
    """Return the config and the network of a checkpoint. Weights are fetched once its configs pass.

    Args:
        name: A local directory, or a Hugging Face `NAME` or `NAME@REVISION`.
        directory: Where its configs have been fetched to.
    """
    index, _ = read_json(directory, "model_index.json")
    others = sorted(part for part in index if part[0] != "_" and part not in ("unet", "scheduler"))
    require(not others, f"{name} has {', '.join(others)}, but only a lone UNet2DModel loads.")
    config, config_path = read_json(directory, "unet/config.json", "config.json")
    scheduler, _ = read_json(directory, "scheduler/scheduler_config.json", "scheduler_config.json")
    require(scheduler, f"{name} has no scheduler_config.json, so its noise schedule is unknown.")
    validate_sizes([config, scheduler])
    require_supported(config, "_class_name", ["UNet2DModel"])
    require_supported(config, "time_embedding_type", [None, "positional"])
    require_supported(config, "num_class_embeds", [None])
    require_supported(config, "class_embed_type", [None])
    require_supported(config, "quantization_config", [None])
    require(config.get("sample_size"), f"{name} has no sample_size, so its image size is unknown.")
    process, scheduler = convert_scheduler(scheduler)
    channel_count = config.get("in_channels", _DEFAULT_CHANNEL_COUNT)
    output_count = 2 * channel_count if process.variance == "learned" else channel_count
    require_supported(
        {"out_channels": _DEFAULT_CHANNEL_COUNT} | config, "out_channels", [output_count]
    )
    unet = _load_unet(name, config_path.parent.relative_to(directory))

    size = config["sample_size"]
    sides = (size, size) if isinstance(size, int) else tuple(size)
    layout = Layout((*sides, channel_count), "uint8", 2, 2)
    config.pop(SOURCE_PATH_KEY, None)
    network = DiffusersUNet(config, scheduler, unet)
    codec = ScaledArrayCodec.from_range(layout, 0, 255)
    network_config: NetworkConfig = ComponentConfig(
        DiffusersUNet, config=config, scheduler=scheduler
    )
    return create_model_config(codec, process, network_config), network


def _load_unet(name: str, subdirectory: Path) -> LibraryObject:
    """Return the UNet2DModel in float32, or refuse weights that do not fit its config."""
    directory, variant = fetch_weights(name, (subdirectory / "diffusion_pytorch_model").as_posix())
    loader = import_extra("diffusers", "pretrained").UNet2DModel
    try:
        with limit_parameter_count(directory):
            unet, report = loader.from_pretrained(
                directory, variant=variant, use_safetensors=True, output_loading_info=True
            )
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"Cannot load the weights of {name}: {error}") from error
    mismatches = [*report["missing_keys"], *report["unexpected_keys"]]
    require(not mismatches, f"The weights of {name} do not fit its config: {mismatches[:5]}.")
    return unet.float()
