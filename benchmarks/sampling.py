"""Time calibrated sampling of google/ddpm-cifar10-32 against diffusers' best scheduler setting.

Error is the distance from a 100-step solution of the same ODE in float32, from start noises that
calibration did not see: RMS in pixels that span [-1, 1], and Euclidean in DINOv2 features, each
averaged over images. Nothing clips x̂_0 on the way, since diffusers' multistep schedulers cannot.

diffusers gets the best of its settings for each distance. It runs its own network in float32, and
"tuned" runs Backdrift's fast one, so that only the solvers differ. All get Backdrift's malloc
thresholds. A time is the median of several rounds, interleaved, on one batch.

    python benchmarks/sampling.py [--images 32] [--steps 5 10] [--plot PNG]
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from time import perf_counter

import diffusers
import torch
from result_table import Result, ResultTable
from torch import Tensor

import backdrift
from backdrift.evaluation.vision import load_feature_extractor
from backdrift.gaussian.fitted import ReferenceSolution
from backdrift.modalities.arrays.evaluator import DEFAULT_FEATURE_MODEL
from backdrift.network_protocol import Network, with_precision
from backdrift.runtime.devices import retain_freed_memory
from backdrift.sampling.calibration import Calibrator

MODEL_NAME = "google/ddpm-cifar10-32"
SCHEDULERS = [
    ("UniPC", {}),
    ("UniPC", {"solver_order": 3}),
    ("UniPC", {"use_karras_sigmas": True}),
    ("UniPC", {"use_karras_sigmas": True, "solver_order": 3}),
    ("UniPC", {"use_exponential_sigmas": True}),
    ("UniPC", {"use_exponential_sigmas": True, "solver_order": 3}),
    ("DPMSolver", {"use_karras_sigmas": True}),
    ("DEIS", {"use_karras_sigmas": True, "solver_order": 3}),
]
BATCH_SIZE = 16


@dataclass
class Candidate:
    """A sampler, with its errors in pixels and in features, shape (2, images)."""

    name: str
    steps: int
    sample: Callable[[Tensor], Tensor]
    errors: Tensor
    note: str = ""
    seconds: list[float] = field(default_factory=list)

    def measure_time(self, noise: Tensor) -> None:
        start = perf_counter()
        self.sample(noise).cpu()
        self.seconds.append((perf_counter() - start) / len(noise))

    def add_to_table(self, table: ResultTable) -> Result:
        deviations, means = torch.std_mean(self.errors, dim=1)
        standard_errors = ", ".join(
            f"{error:.2g}" for error in deviations / self.errors.shape[1] ** 0.5
        )
        notes = standard_errors, self.steps, self.note
        return table.add_row(self.name, median(self.seconds), means.tolist(), *notes)


def run_scheduler(
    network: Network, scheduler: diffusers.SchedulerMixin, steps: int, x: Tensor
) -> Tensor:
    scheduler.set_timesteps(steps, x.device)
    for t in scheduler.timesteps:
        x = scheduler.step(network(x, t, None), t, x).prev_sample
    return x


@torch.no_grad()
@retain_freed_memory()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, default=32)
    parser.add_argument("--steps", type=int, nargs="+", default=[5, 6, 10, 12, 14, 16, 18])
    parser.add_argument("--baseline-steps", type=int, nargs="+", default=[10, 20])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    model = backdrift.load(MODEL_NAME)
    pipeline = diffusers.DDPMPipeline.from_pretrained(MODEL_NAME)
    model.process = replace(model.process, clip=False)
    unet = pipeline.unet.to(model.device)
    noise = torch.randn(arguments.images, 3, 32, 32, generator=torch.manual_seed(2028))
    noise = noise.to(model.device)
    extract_features = load_feature_extractor(DEFAULT_FEATURE_MODEL, 224, model.device)
    fast_network = with_precision(model.network, None, model.device)
    reference = ReferenceSolution.solve(
        model.process, model.process.denoiser(model.network), noise, 100
    )
    reference_images = reference.states[-1].clamp(-1, 1)
    reference_features = extract_features(reference_images / 2 + 0.5)

    def compute_errors(sample: Callable[[Tensor], Tensor]) -> Tensor:
        images = torch.cat([*map(sample, noise.split(BATCH_SIZE))]).clamp(-1, 1)
        pixels = (images - reference_images).flatten(1).square().mean(1).sqrt()
        features = (extract_features(images / 2 + 0.5) - reference_features).norm(dim=1)
        return torch.stack([pixels, features]).cpu()

    def create_diffusers_candidate(name: str, network: Network, steps: int) -> Candidate:
        samplers = []
        for kind, options in SCHEDULERS:
            scheduler = getattr(diffusers, f"{kind}MultistepScheduler")
            scheduler = scheduler.from_config(pipeline.scheduler.config, **options)
            samplers.append(partial(run_scheduler, network, scheduler, steps))
        errors = torch.stack([*map(compute_errors, samplers)])
        best_indices = errors.mean(2).argmin(0)
        note = "; ".join(f"{SCHEDULERS[index]}" for index in best_indices.unique())
        return Candidate(name, steps, samplers[best_indices[0]], errors[best_indices, [0, 1]], note)

    def create_backdrift_candidate(
        name: str, steps: int, sampler: object = None, note: str = ""
    ) -> Candidate:
        def sample(x: Tensor) -> Tensor:
            return model.process.sample(
                fast_network, x.shape, noise=x, sampler=sampler, steps=steps
            )

        return Candidate(name, steps, sample, compute_errors(sample), note)

    networks = {"diffusers": lambda x, t, _: unet(x, t).sample, "diffusers, tuned": fast_network}
    candidates = [
        create_diffusers_candidate(*pair, n)
        for pair, n in product(networks.items(), arguments.baseline_steps)
    ]
    candidates += [
        create_backdrift_candidate("Backdrift, general", steps)
        for steps in arguments.baseline_steps
    ]
    start = perf_counter()
    calibrator = Calibrator(model.process, model.network, model.codec.encoded_shape, class_count=0)
    setup_seconds = perf_counter() - start
    for steps in arguments.steps:
        start = perf_counter()
        solver = calibrator.fit(steps).solver
        note = f"calibrated in {setup_seconds + perf_counter() - start:.0f} s"
        candidates.append(create_backdrift_candidate("Backdrift", steps, solver, note))
    for _, candidate in product(range(arguments.rounds), candidates):
        candidate.measure_time(noise[:BATCH_SIZE])

    notes = "Standard errors", "Calls", "Note"
    table = ResultTable(
        MODEL_NAME, ["Pixels", "DINOv2 features"], *notes, time_label="Seconds an image"
    )
    results = [candidate.add_to_table(table) for candidate in candidates]
    for candidate, result in zip(candidates, results, strict=True):
        if candidate.name in networks:
            table.print_speedups(
                "Backdrift", f"{candidate.name} at {candidate.steps} calls", result
            )
    table.save_plot(arguments.plot)


if __name__ == "__main__":
    main()
