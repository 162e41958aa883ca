"""Fit few-step solvers to a Gaussian model."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from backdrift.conditioning import Condition, NetworkCondition
from backdrift.gaussian import Estimate, GaussianDiffusion
from backdrift.gaussian.bands import MAX_SIDE
from backdrift.gaussian.fitted import FittedSolver, ReferenceSolution, fit_solver, fit_weights
from backdrift.network_protocol import Network, get_device, with_precision
from backdrift.process import Denoiser, Process
from backdrift.runtime.devices import retain_freed_memory
from backdrift.runtime.errors import require
from backdrift.runtime.randomness import RandomStream
from backdrift.sampler_config import Sampler

MIN_STEPS = 2
MAX_STEPS = 20
MAX_VALUES = 2**18
REFERENCE_STEPS = 36
AUTOMATIC_STEPS = 10, 14
TRAINING_EXAMPLES_PER_PATH = 50
"""How many training examples take as long as the calibration of one path."""


@dataclass(frozen=True)
class Calibration:
    """A fitted solver and how it does on start noises that the fit did not see.

    Each error is the RMS distance from a fine solution of the same ODE, in encoded units.

    Attributes:
        general_error: That of the general solver in as many steps.
        default_error: That of the general solver in its default steps.
        bfloat16: Whether the fit saw that rounding. If not, its weights might amplify it.
        float32_weights: Those to use without that rounding, whose bias the solver's own undo.
    """

    solver: FittedSolver
    guidance: float
    error: float
    general_error: float
    default_error: float
    bfloat16: bool = False
    float32_weights: Tensor | None = None

    @property
    def steps(self) -> int:
        return len(self.solver.times)

    @property
    def is_improvement(self) -> bool:
        """Whether it beats the general solver in as many steps."""
        return self.error < self.general_error

    @property
    def is_default(self) -> bool:
        """Whether it can replace the default sampler."""
        return self.error <= self.default_error

    def __repr__(self) -> str:
        outcome = "sample uses it" if self.is_improvement else "it is not kept"
        return (
            f"At {self.steps} steps the fitted solver's error is {self.error:.4f} and the general "
            f"one's {self.general_error:.4f}, so {outcome}."
        )


class Calibrator:
    """Solves a model's ODE finely once, and fits solvers of any length to the result.

    Args:
        process: The model's process.
        network: The model's network.
        shape: That of one encoded example.
        class_count: The paths cover this many labels evenly; 0 for none.
        guidance: The scale that the solvers will sample with.
        seed: Fixes the start noises.
        load_condition: Returns the model's other fields for a number of paths.
    """

    @retain_freed_memory()
    def __init__(
        self,
        process: GaussianDiffusion,
        network: nn.Module,
        shape: tuple[int, ...],
        class_count: int,
        guidance: float = 1.0,
        seed: int = 0,
        load_condition: Callable[[int], Condition | None] | None = None,
    ) -> None:
        require(_is_small(shape), f"Calibration takes examples of up to {MAX_VALUES:,} values.")
        require(math.isfinite(guidance), f"`guidance={guidance}` must be a finite number.")
        device = get_device(network)
        path_count = _count_paths(shape)
        self.process = process
        self.guidance = guidance
        self.float32_network = network
        self.network = with_precision(network, None, device)
        self.training_rows = slice(path_count * 3 // 4)
        self.validation_rows = slice(path_count * 3 // 4, None)
        rng = RandomStream(seed, "calibrate")
        noise = rng.normal(torch.empty(path_count, *shape, device=device))
        labels = (rng.low_discrepancy(path_count) * class_count).long().to(device)
        self.condition = None if load_condition is None else load_condition(path_count)
        if self.condition is not None:
            self.condition = self.condition.to(device)
        elif class_count:
            self.condition = Condition.from_tensors(label=labels)
        # In float32, so that the fit can undo bfloat16's bias, which shifts a sample's color.
        denoiser = self._create_denoiser(network, slice(None))
        self.paths = ReferenceSolution.solve(process, denoiser, noise, REFERENCE_STEPS)
        self.default_error = self._measure_error("multistep", None)

    @retain_freed_memory()
    def fit(self, steps: int) -> Calibration:
        """Return a solver of `steps` network calls, with its errors."""
        paths = self.paths[self.training_rows]
        solver = fit_solver(self._create_denoiser(self.network, self.training_rows), paths, steps)
        float32_weights = None
        if self.network is not self.float32_network:
            denoiser = self._create_denoiser(self.float32_network, self.training_rows)
            float32_weights = fit_weights(denoiser, paths, solver.times)[0].weights
        return Calibration(
            solver,
            self.guidance,
            error=self._measure_error(solver, steps),
            general_error=self._measure_error("multistep", steps),
            default_error=self.default_error,
            bfloat16=float32_weights is not None,
            float32_weights=float32_weights,
        )

    def _get_condition(self, rows: slice) -> NetworkCondition | None:
        return None if self.condition is None else self.condition[rows].to_network_input()

    def _create_denoiser(self, network: Network, rows: slice) -> Denoiser[Estimate]:
        return self.process.create_guided_denoiser(
            network, self._get_condition(rows), self.guidance
        )

    def _measure_error(self, sampler: str | Sampler, steps: int | None) -> float:
        paths = self.paths[self.validation_rows]
        noise = paths.states[0]
        samples = self.process.sample(
            self.network,
            noise.shape,
            sampler=sampler,
            steps=steps,
            noise=noise,
            condition=self._get_condition(self.validation_rows),
            guidance=self.guidance,
            seed=0,
        )
        return paths.compute_error(samples)


def validate_step_count(process: GaussianDiffusion, steps: int) -> None:
    """Refuse a solver length that calibration cannot fit."""
    max_steps = min(MAX_STEPS, process.schedule.steps - 1)
    require(
        MIN_STEPS <= steps <= max_steps,
        f"Calibration takes {MIN_STEPS} to {max_steps} steps, not {steps}.",
    )


def estimate_calibration_cost(process: Process, shape: tuple[int, ...]) -> int:
    """Return how many training examples take as long as a calibration; 0 if none is possible."""
    is_possible = isinstance(process, GaussianDiffusion) and process.schedule.steps > MAX_STEPS
    # No short solver matches a default that is finer than the reference solution.
    if isinstance(process, GaussianDiffusion) and (process.solver_steps or 0) > REFERENCE_STEPS:
        return 0
    return (
        TRAINING_EXAMPLES_PER_PATH * _count_paths(shape) if is_possible and _is_small(shape) else 0
    )


def _count_paths(shape: tuple[int, ...]) -> int:
    """Small examples hold few coefficients, so the fit needs more of them."""
    return 4 * min(max(round(450 / math.sqrt(math.prod(shape))), 2), 128)


def _is_small(shape: tuple[int, ...]) -> bool:
    return math.prod(shape) <= MAX_VALUES and max(shape) <= MAX_SIDE
