"""The processes that share a job, on `torch.distributed`."""

import atexit
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class DistributedContext:
    """The processes that share a job. By default there is just this one."""

    rank: int = 0
    world_size: int = 1
    device: torch.device | None = None

    @classmethod
    def from_environment(cls, device: str | torch.device | None = None) -> Self:
        """Join the processes that torchrun or accelerate started, if they did.

        Args:
            device: "cpu" keeps the processes off their GPUs.
        """
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return cls()
        own_device = torch.device("cpu")  # MPS has no collective operations.
        if torch.cuda.is_available() and str(device) != "cpu":
            own_device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            torch.cuda.set_device(own_device)
        if not distributed.is_initialized():
            use_nccl = own_device.type == "cuda" and distributed.is_nccl_available()
            distributed.init_process_group("cpu:gloo,cuda:nccl" if use_nccl else "gloo")
            atexit.register(_destroy_process_group)
        return cls(distributed.get_rank(), distributed.get_world_size(), own_device)

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def gather[Value](self, value: Value) -> list[Value]:
        """Return every process's value, in order of rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value)
        return values

    def reduce(self, values: list[float], operation: Literal["SUM", "MAX"]) -> list[float]:
        """Return the elementwise sum or maximum of every process's values."""
        if self.world_size == 1:
            return values
        # On the CPU where possible, so as not to wait for a GPU's queue.
        device = "cpu" if "gloo" in distributed.get_backend_config() else self.device
        tensor = torch.tensor(values, dtype=torch.float64, device=device)
        distributed.all_reduce(tensor, getattr(distributed.ReduceOp, operation))
        return tensor.tolist()

    def sum_in_place(self, tensor: Tensor) -> None:
        """Replace `tensor` by its sum over the processes."""
        if self.world_size > 1:
            distributed.all_reduce(tensor)

    def broadcast_tensors(self, tensors: Sequence[Tensor]) -> None:
        """Give every process the main process's values of these tensors."""
        for tensor in tensors if self.world_size > 1 else ():
            contiguous = tensor.contiguous()
            distributed.broadcast(contiguous, src=0)
            tensor.copy_(contiguous)

    def wait_for_all(self) -> None:
        """Block until every process has made this call."""
        self.gather(None)


def _destroy_process_group() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
