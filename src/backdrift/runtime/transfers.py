"""Copy tensors between the host and a device without waiting for the device's queue."""

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`. To CUDA it goes through pinned memory, behind queued work."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class PendingScalar:
    """A scalar on its way to the host. Reading it waits for no work that was queued later."""

    def __init__(self, scalar: Tensor) -> None:
        self._event = None
        if scalar.is_cuda:
            stream = torch.cuda.current_stream(scalar.device)
            scalar = scalar.to("cpu", non_blocking=True)
            self._event = stream.record_event()
        self._scalar = scalar

    def read(self) -> float:
        """Return the value, once it has arrived."""
        if self._event is not None:
            self._event.synchronize()
        return self._scalar.item()
