"""Everything that a training step changes, and the step itself."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from backdrift.run_config import Recipe
from backdrift.runtime.cuda_graphs import CapturedFunction
from backdrift.runtime.devices import is_asynchronous, use_deterministic_algorithms
from backdrift.runtime.distributed import DistributedContext
from backdrift.runtime.transfers import upload
from backdrift.serialization.run_directory import EMA_PREFIX
from backdrift.training.gradients import GradientBuffer
from backdrift.training.muon import Muon
from backdrift.training.objectives import Batch, Objective

NETWORK_PREFIX = "network/"
EAGER_VALIDATION_BATCHES = 4


class TrainState:
    """A network with its optimizer and its exponential moving average (EMA), all in float32.

    A step has two halves, and on CUDA each is a graph: `_accumulate_gradients` for each
    microbatch, then `_update_weights`. Between them, distributed processes sum their gradients.

    Args:
        objective: Already prepared for its device.
        recipe: The optimizer's settings.
        distributed_context: The processes that train together.
        use_compile: Whether to pass the objective through `torch.compile`.
        is_deterministic: Whether to select deterministic kernels.

    Attributes:
        ema_network: A copy of the network with the averaged weights, in evaluation mode.
    """

    def __init__(
        self,
        objective: Objective,
        recipe: Recipe,
        distributed_context: DistributedContext,
        *,
        use_compile: bool = False,
        is_deterministic: bool = False,
    ) -> None:
        self.objective = objective
        self.network = objective.network.train()
        self.recipe = recipe
        self.distributed_context = distributed_context
        self.is_deterministic = is_deterministic
        # A user's network may be initialized differently in each process.
        distributed_context.broadcast_tensors(list(self.network.state_dict().values()))
        self.ema_network = copy.deepcopy(self.network).eval().requires_grad_(False)
        self.optimizer = _create_optimizer(self.network, recipe)
        self._parameters: list[Tensor] = list(self.network.parameters())
        self._ema_parameters: list[Tensor] = list(self.ema_network.parameters())
        self._gradients = GradientBuffer(self._parameters)
        self.device = self._parameters[0].device
        # Kernels for static shapes do not depend on which length came first, so resuming is exact.
        dynamic = False if is_asynchronous(self.device) else None
        self._compute_loss = torch.compile(objective, dynamic=dynamic) if use_compile else objective
        self.gradient_step = CapturedFunction(
            self._accumulate_gradients,
            self.device,
            "the forward and backward pass",
            state=[self._gradients.flat, *self.network.buffers()],
        )
        self.update_step = CapturedFunction(
            self._update_weights,
            self.device,
            "the optimizer",
            state=[self._gradients.flat, *self.state_dict().values()],
        )
        self._validation_step = CapturedFunction(
            objective.with_network(self.ema_network),
            self.device,
            "validation",
            eager_call_count=EAGER_VALIDATION_BATCHES,
        )

    def run_step(self, batches: Sequence[Batch], step: int, progress: float) -> Tensor:
        """Learn from this process's microbatches, without waiting for the device.

        Args:
            batches: Their gradients are averaged by their weights.
            step: Counted from 1.
            progress: The fraction of the budget that is spent.

        Returns:
            The loss, a scalar on the device; NaN if the gradient was not finite and so was ignored.
        """
        for batch in batches:
            self.gradient_step(batch)
        self.distributed_context.sum_in_place(self._gradients.flat)
        learning_rate = self.recipe.compute_learning_rate(step, progress)
        rates = torch.tensor([learning_rate, 1 - self.recipe.compute_ema_decay(step)])
        return self.update_step(upload(rates, self.device))

    @torch.no_grad()
    def compute_validation_loss(self, batches: Iterable[Batch]) -> float | None:
        """Return the EMA network's mean loss, or None without batches."""
        for average, live in zip(self.ema_network.buffers(), self.network.buffers(), strict=True):
            average.copy_(live)
        losses = [self._validation_step(batch) for batch in batches]
        return float(torch.stack(losses).cpu().double().mean()) if losses else None

    def release(self) -> None:
        """Free the graphs and the gradients, without waiting for the garbage collector."""
        for function in (self.gradient_step, self.update_step, self._validation_step):
            function.release()
        self.network.zero_grad()

    def state_dict(self) -> dict[str, Tensor]:
        """Return the live tensors of a checkpoint. Optimizer state is named by parameter index."""
        parts = {
            NETWORK_PREFIX: self.network.state_dict(),
            EMA_PREFIX: self.ema_network.state_dict(),
        }
        parts |= {
            f"{index}/": state for index, state in self.optimizer.state_dict()["state"].items()
        }
        return {prefix + name: t for prefix, part in parts.items() for name, t in part.items()}

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        """Restore the result of `state_dict`, in place."""
        parts: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            prefix, separator, name = key.partition("/")
            parts[prefix + separator][name] = tensor
        self.network.load_state_dict(parts.pop(NETWORK_PREFIX))
        self.ema_network.load_state_dict(parts.pop(EMA_PREFIX))
        optimizer_state = self.optimizer.state_dict()["state"]
        for prefix, values in parts.items():
            for name, value in values.items():
                optimizer_state[int(prefix[:-1])][name].copy_(value)

    def _accumulate_gradients(self, batch: Batch) -> Tensor:
        with use_deterministic_algorithms() if self.is_deterministic else nullcontext():
            loss: Tensor = self._compute_loss(batch)
            self._gradients.accumulate(loss, batch.weight)
        return loss.detach()

    @torch.no_grad()
    def _update_weights(self, rates: Tensor) -> Tensor:
        """Move the weights and their EMA by `rates`: the learning rate and 1 - the EMA's decay."""
        loss, is_finite = self._gradients.average_and_clip(self.recipe.clip_norm)
        if is_asynchronous(self.device):
            learning_rate, ema_weight = (rates * is_finite).unbind()
            self._gradients.flat.nan_to_num_(0, 0, 0)
            self.optimizer.update(learning_rate, is_skipped=(~is_finite).float())
            differences = torch._foreach_sub(self._parameters, self._ema_parameters)
            torch._foreach_mul_(differences, ema_weight)
            torch._foreach_add_(self._ema_parameters, differences)
        elif is_finite:
            self.optimizer.update(float(rates[0]))
            torch._foreach_lerp_(self._ema_parameters, self._parameters, float(rates[1]))
        self._gradients.flat.zero_()
        return loss.where(is_finite, math.nan)


def _create_optimizer(network: nn.Module, recipe: Recipe) -> Muon:
    if recipe.optimizer == "muon":
        return Muon(network, recipe.learning_rate, weight_decay=recipe.weight_decay)
    # With no orthogonal group, this is AdamW.
    groups = [{"params": list(network.parameters())}]
    return Muon(groups, recipe.learning_rate, betas=(0.9, 0.999), weight_decay=recipe.weight_decay)
