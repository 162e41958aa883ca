"""The base class and the config of a network that another library implements."""

from abc import ABC, abstractmethod
from pathlib import Path

from torch import nn

from backdrift.data.codec import Codec
from backdrift.run_config import ModelConfig, NetworkConfig, ProcessConfig
from backdrift.serialization.format_1 import compute_compatibility_id


class PretrainedNetwork(nn.Module, ABC):
    """Another library's network, called as `network(x, time, condition)`."""

    @abstractmethod
    def export(self, directory: Path, codec: Codec) -> None:
        """Write the files that the other library opens into an existing, empty directory."""


def create_model_config(
    codec: Codec, process: ProcessConfig, network: NetworkConfig
) -> ModelConfig:
    """Return the config of a published checkpoint, which has no record of its training."""
    return ModelConfig(codec, process, network, compute_compatibility_id(codec, process))
