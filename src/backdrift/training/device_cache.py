"""Keep encoded training examples on a GPU, so that each is read and encoded only once."""

import math

import numpy as np
import torch
from torch import Tensor

from backdrift.data.codec import Codec
from backdrift.data.dataset import Values
from backdrift.runtime.devices import measure_free_memory
from backdrift.runtime.transfers import upload

MAX_MEMORY_FRACTION = 0.25


class DeviceCache:
    """Fills as training first visits each example, so a short run pays for no more than it uses."""

    def __init__(self, codec: Codec, values: Values, device: torch.device) -> None:
        self.codec = codec
        self.values = values
        self.device = device
        dtype = codec.encode(values[:1]).dtype
        self._examples = torch.empty(len(values), *codec.encoded_shape, dtype=dtype, device=device)
        self._is_cached = np.zeros(len(values), bool)

    def gather(self, indices: np.ndarray) -> Tensor:
        """Return these encoded examples, on the device."""
        missing = np.unique(indices[~self._is_cached[indices]])
        if len(missing):
            x = upload(self.codec.encode(self.values[missing]), self.device)
            self._examples.index_copy_(0, upload(torch.from_numpy(missing), self.device), x)
            self._is_cached[missing] = True
        return self._examples.index_select(0, upload(torch.from_numpy(indices), self.device))


def create_device_cache(codec: Codec, values: Values, device: torch.device) -> DeviceCache | None:
    """Return a cache if `device` is CUDA, the encoding is fixed and the data fits."""
    if device.type != "cuda" or not codec.has_fixed_encoding:
        return None
    value_bytes = codec.encode(values[:1]).element_size()
    byte_count = len(values) * math.prod(codec.encoded_shape) * value_bytes
    fits = byte_count <= MAX_MEMORY_FRACTION * measure_free_memory(device)
    return DeviceCache(codec, values, device) if fits else None
