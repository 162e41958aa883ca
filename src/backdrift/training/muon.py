"""Muon: momentum whose updates to inner matrices are orthogonalized, with AdamW for the rest.

See Jordan et al. 2024, "Muon: an optimizer for hidden layers in neural networks".
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.optimizer import StateDict

from backdrift.runtime.devices import has_native_bfloat16

# A matrix with a side shorter than this is, in effect, an input or output layer.
MIN_INNER_MATRIX_SIDE = 16

UPDATE_RMS = 0.2
"""The typical size of AdamW's update of one value, for a learning rate of 1."""

type ParameterGroup = dict[str, Any]


def orthogonalize(matrices: Tensor, steps: int = 5) -> Tensor:
    """Move every singular value close to 1 by a quintic Newton-Schulz iteration.

    Args:
        matrices: Shape (count, rows, columns).
        steps: Number of iterations. Each multiplies small singular values by about 3.4.

    Returns:
        Matrices of the same shape, type and singular vectors.
    """
    if matrices.shape[1] > matrices.shape[2]:  # Iterate on the smaller Gram matrix.
        return orthogonalize(matrices.mT, steps).mT
    x: Tensor = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    if has_native_bfloat16(x.device):
        x = x.bfloat16()
    for _ in range(steps):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x.to(matrices.dtype)


def parameter_groups(network: nn.Module) -> list[ParameterGroup]:
    """Split a network's trainable parameters into inner matrices and the rest.

    The rest are vectors, thin matrices, embedding tables and, by a convention on names:

    - the input and output layers, which are the top-level submodules `stem` and `head`;
    - submodules at any depth called `conditioning` or `modulation`. They see only the time and
      label, so their gradients have low rank, and orthogonalizing those amplifies noise.
    """
    outer = {
        parameter
        for name, module in network.named_modules()
        if name in ("stem", "head")
        or name.rpartition(".")[2] in ("conditioning", "modulation")
        or isinstance(module, nn.Embedding)
        for parameter in module.parameters()
    }

    def is_inner(parameter: Tensor) -> bool:
        if parameter.ndim < 2 or parameter in outer:
            return False
        return min(parameter.flatten(1).shape) >= MIN_INNER_MATRIX_SIDE

    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    return [
        {"params": [p for p in trainable if is_inner(p)], "orthogonal": True},
        {"params": [p for p in trainable if not is_inner(p)], "orthogonal": False},
    ]


class Muon(torch.optim.Optimizer):
    """One optimizer for a whole network: Muon for inner matrices, AdamW for the rest.

    Orthogonal updates are scaled to the typical size of AdamW's (Liu et al. 2025, "Muon is
    scalable for LLM training", eq. 4), so that one learning rate serves both.

    Args:
        network: A module, split by `parameter_groups`, or ready-made parameter groups, of which
            those with `"orthogonal": True` get Muon updates.
        lr: Learning rate.
        momentum: Nesterov momentum of the orthogonal updates.
        betas: AdamW's decay rates.
        weight_decay: Decoupled weight decay, for every parameter.
    """

    def __init__(
        self,
        network: nn.Module | Iterable[ParameterGroup],
        lr: float = 5e-3,
        *,
        momentum: float = 0.85,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
    ) -> None:
        groups = parameter_groups(network) if isinstance(network, nn.Module) else network
        defaults = {"lr": lr, "momentum": momentum, "betas": betas, "weight_decay": weight_decay}
        super().__init__(groups, defaults | {"orthogonal": False})
        self._allocate_state()

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """Update every parameter that has a gradient, and return the closure's loss if any."""
        with torch.enable_grad():
            loss = closure() if closure else None
        self.update()
        return loss

    @torch.no_grad()
    def update(self, lr: float | Tensor | None = None, is_skipped: Tensor | None = None) -> None:
        """Take a step. With tensor arguments it reads nothing back, and so can be captured.

        Args:
            lr: Replaces the learning rate of every group.
            is_skipped: A float scalar; 1 leaves the optimizer's state as it is. `lr` must then be
                0, and the gradients finite.
        """
        for group, stacks in zip(self.param_groups, self._momentum_stacks, strict=True):
            group_lr = group["lr"] if lr is None else lr
            for parameters, momenta in stacks:
                self._update_orthogonal(parameters, momenta, group, group_lr, is_skipped)
            if not group["orthogonal"]:
                self._update_adamw(group, group_lr, is_skipped)

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Restore the hyperparameters and the state."""
        super().load_state_dict(state_dict)
        loaded = {parameter: dict(state) for parameter, state in self.state.items()}
        self._allocate_state()
        for parameter, state in loaded.items():
            for name, value in state.items():
                self.state[parameter][name].copy_(value)

    def _allocate_state(self) -> None:
        """Start all state at zero. The momenta of equal shapes are views of one stack."""
        self._momentum_stacks: list[list[tuple[list[Tensor], Tensor]]] = []
        for group in self.param_groups:
            by_shape: defaultdict[torch.Size, list[Tensor]] = defaultdict(list)
            for parameter in group["params"]:
                if group["orthogonal"]:
                    by_shape[parameter.shape].append(parameter)
                elif parameter.requires_grad:
                    self.state[parameter] = {
                        "exp_avg": torch.zeros_like(parameter),
                        "exp_avg_sq": torch.zeros_like(parameter),
                        "step": parameter.new_zeros(()),
                    }
            stacks = [
                (each, each[0].new_zeros(len(each), *shape)) for shape, each in by_shape.items()
            ]
            for parameters, momenta in stacks:
                for parameter, momentum in zip(parameters, momenta, strict=True):
                    self.state[parameter] = {"momentum": momentum}
            self._momentum_stacks.append(stacks)

    def _update_orthogonal(
        self,
        parameters: list[Tensor],
        momenta: Tensor,
        group: ParameterGroup,
        lr: float | Tensor,
        is_skipped: Tensor | None,
    ) -> None:
        """Update matrices of one shape together. A missing gradient counts as zero."""
        if all(parameter.grad is None for parameter in parameters):
            return
        gradients = torch.stack(
            [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        )
        weight = 1 - group["momentum"]
        momenta.lerp_(gradients, weight if is_skipped is None else weight * (1 - is_skipped))
        lookaheads = gradients.lerp(momenta, group["momentum"]).flatten(2)
        step_size = lr * (-UPDATE_RMS * math.sqrt(max(lookaheads.shape[1:])))
        updates = orthogonalize(lookaheads).mul(step_size).contiguous().view_as(momenta)
        if group["weight_decay"]:
            torch._foreach_mul_(parameters, 1 - lr * group["weight_decay"])
        torch._foreach_add_(parameters, updates.unbind())

    def _update_adamw(
        self, group: ParameterGroup, lr: float | Tensor, is_skipped: Tensor | None
    ) -> None:
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        states = [self.state[parameter] for parameter in parameters]
        adamw(
            parameters,
            [parameter.grad for parameter in parameters],
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=True,
            found_inf=is_skipped,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=lr,
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )
