"""Save fitted solvers, and find the one that suits a request."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import BaseModel
from torch import nn

from backdrift.data.cache import get_cache_directory
from backdrift.gaussian import GaussianDiffusion
from backdrift.gaussian.fitted import FittedSolver
from backdrift.network_protocol import with_precision
from backdrift.sampling.calibration import Calibration
from backdrift.sampling.pipeline import SamplingPipeline
from backdrift.serialization.format_1 import compute_calibration_key
from backdrift.serialization.tensor_files import DamagedFileError, load_tensors, save_tensors


class _Notes(BaseModel):
    """The stored keys of a calibration file's notes."""

    guidance: float
    error: float
    general_error: float
    default_error: float
    bfloat16: bool = False


@dataclass(frozen=True)
class SolverStore:
    """The solvers of one model: in its run directory if that is writable, or else in the cache."""

    process: GaussianDiffusion
    network: nn.Module
    run_directory: Path | None

    def save(self, calibration: Calibration) -> None:
        """Store a solver under the hash of the network's current weights."""
        solver = calibration.solver
        tensors = {"times": solver.times, "weights": solver.weights, "mean": solver.mean}
        if calibration.float32_weights is not None:
            tensors["float32_weights"] = calibration.float32_weights
        notes = _Notes.model_validate(calibration, from_attributes=True).model_dump()
        name = f"{self._compute_key()}-{calibration.guidance:g}-{calibration.steps:02}.safetensors"
        save_tensors(self._list_directories()[-1] / name, tensors, notes)

    def load_all(self, guidance: float) -> Iterator[Calibration]:
        """Yield the solvers that were fitted to these weights at `guidance`, shortest first."""
        pattern = f"*-{guidance:g}-??.safetensors"
        paths = [path for directory in self._list_directories() for path in directory.glob(pattern)]
        prefix = f"{self._compute_key()}-{guidance:g}-" if paths else ""
        for path in sorted(paths, key=lambda path: path.name):
            if path.name.startswith(prefix):
                with suppress(DamagedFileError):  # The general solver replaces a damaged one.
                    tensors, notes = load_tensors(path)
                    yield Calibration(
                        FittedSolver(tensors["times"], tensors["weights"], tensors["mean"]),
                        float32_weights=tensors.get("float32_weights"),
                        **_Notes.model_validate(notes).model_dump(),
                    )

    def apply_to(self, pipeline: SamplingPipeline) -> SamplingPipeline:
        """Return the pipeline with a fitted solver, or unchanged if none fits its request."""
        config = pipeline.sampler_config
        if pipeline.classifier is not None or set(config.list_given()) - {"steps", "guidance"}:
            return pipeline
        precision = pipeline.get_precision(has_noise=pipeline.noise is not None)
        for calibration in self.load_all(1.0 if config.guidance is None else config.guidance):
            is_requested = calibration.steps == config.steps
            if not (is_requested or (config.steps is None and calibration.is_default)):
                continue
            if not calibration.bfloat16:
                if precision == "bfloat16":
                    continue
                precision = precision or "float32"
            solver = calibration.solver
            is_float32 = with_precision(self.network, precision, pipeline.device) is self.network
            if is_float32 and calibration.float32_weights is not None:
                solver = replace(solver, weights=calibration.float32_weights)
            config = replace(config, sampler=solver, steps=calibration.steps)
            return replace(pipeline, sampler_config=config, precision=precision)
        return pipeline

    def _compute_key(self) -> str:
        return compute_calibration_key(self.process, self.network.state_dict())

    def _list_directories(self) -> list[Path]:
        """Return the directories to read. The last is the one to write."""
        roots = [] if self.run_directory is None else [self.run_directory]
        if not roots or not os.access(roots[0], os.W_OK | os.X_OK):
            roots.append(get_cache_directory())
        return [root / "calibrations" for root in roots]
