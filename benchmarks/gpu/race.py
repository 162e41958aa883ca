"""Compare the sample quality of Backdrift and diffusers at equal training times.

    python benchmarks/gpu/race.py cifar10.npz --out build/bench-gpu --parts backdrift

The data is an .npz file with `labels` and either uint8 `images` or the JPEG bytes that
pack_cifar10.py writes. A seeded permutation splits it: 1/6 for testing, 1/12 for validation.
Both sides are unconditional; the labels train only the classifier whose features give the distance.

Parts, each under ten minutes with the default budgets:
    tune-eager, tune-compiled: choose diffusers' learning rate by the distance to validation images.
    eager, compiled, backdrift: train once for each budget, and compare with the test images.

Each run gets a new process and an empty compiler cache. Its time includes set-up and compiling,
but not imports, reading the file or sampling. The output directory keeps the classifier, a grid of
samples for each row, and results.json, to which every call appends.
"""

import argparse
import io
import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from diffusers_baseline import DiffusersTrainer
from frechet_distance import compute_distance, compute_outputs, create_classifier, train_classifier
from markdown_table import print_header, print_row
from PIL import Image

from backdrift import train

DEFAULT_BUDGETS = {
    "tune-eager": [30],
    "tune-compiled": [30],
    "eager": [60, 300],
    "compiled": [300],
    "backdrift": [15, 30, 60, 120],
}
"""In seconds. Tuning spends its budget on each learning rate."""

UNTUNED_LEARNING_RATE = 1e-3
CLASSIFIER_STEPS = 3000
GRID_SIDE = 8
QUICK_IMAGE_COUNT = 16 * 12
QUICK_CLASSIFIER_STEPS = 2
QUICK_BUDGET = 1


def read_dataset(path: Path, max_count: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Return shuffled images, shape (count, height, width, channels), and their class indices."""
    with np.load(path) as arrays:
        _, labels = np.unique(arrays["labels"].ravel(), return_inverse=True)
        order = np.random.default_rng(0).permutation(len(labels))[:max_count]
        if "images" in arrays:
            images = arrays["images"][order]
        else:
            files = np.split(arrays["jpeg_bytes"], arrays["jpeg_sizes"].cumsum()[:-1])
            images = np.stack([Image.open(io.BytesIO(files[index])) for index in order])
    if images.dtype != np.uint8:
        raise ValueError(f"`images` in {path} must be uint8, not {images.dtype}.")
    return images.reshape(*images.shape[:3], -1), labels[order]


def save_grid(images: np.ndarray, path: Path) -> None:
    side = min(GRID_SIDE, int(len(images) ** 0.5))
    rows = [np.hstack(row) for row in np.split(images[: side**2], side)]
    Image.fromarray(np.vstack(rows).squeeze()).save(path)


def run_backdrift(
    images: np.ndarray, budget: float, sample_count: int, arguments: argparse.Namespace
) -> tuple[dict, np.ndarray]:
    start_time = time.perf_counter()
    model = train(images, minutes=budget / 60, flip=arguments.flip, device=arguments.device)
    seconds = time.perf_counter() - start_time
    step_count = model.history.validation_history[-1].step
    result = {
        "seconds": seconds,
        "parameter_count": model.info()["parameters"],
        "image_count": step_count * model.config.training.recipe.batch_size,
        "details": model.describe_sampler(),
    }
    return result, model.sample(sample_count, seed=0).reshape(-1, *images.shape[1:])


def run_diffusers(
    images: np.ndarray,
    budget: float,
    sample_count: int,
    arguments: argparse.Namespace,
    use_compile: bool,
    learning_rates: list[float],
    is_tuning: bool = False,
) -> list[tuple[dict, np.ndarray]]:
    """Train once for each learning rate. Only tuning leaves set-up out of the budget."""
    start_time = time.perf_counter()
    trainer = DiffusersTrainer(images, arguments.device, use_compile, arguments.quick)
    if is_tuning:
        trainer.train(0.0, start_time, arguments.flip)
    runs = []
    for learning_rate in learning_rates:
        if is_tuning:
            start_time = time.perf_counter()
        step_count = trainer.train(learning_rate, start_time + budget, arguments.flip)
        result = {
            "seconds": time.perf_counter() - start_time,
            "parameter_count": trainer.network.num_parameters(),
            "image_count": step_count * trainer.batch_size,
            "learning_rate": learning_rate,
            "details": f"learning rate {learning_rate:g}",
        }
        runs.append((result, trainer.sample(sample_count)))
    return runs


def call_in_new_process(function: Callable, *arguments: object):
    """Call `function` with no CUDA context and no compiled code left from earlier runs."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache_directory:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache_directory
        os.environ["TRITON_CACHE_DIR"] = cache_directory
        with ProcessPoolExecutor(1, context) as executor:
            return executor.submit(function, *arguments).result()


class Benchmark:
    """The data splits, the classifier and the results so far."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        arguments.out.mkdir(parents=True, exist_ok=True)
        self.results_path = arguments.out / "results.json"
        has_results = self.results_path.exists()
        self.results = json.loads(self.results_path.read_text()) if has_results else []
        images, labels = read_dataset(
            arguments.data, QUICK_IMAGE_COUNT if arguments.quick else None
        )
        edges = [len(images) // 6, len(images) // 4]
        self.test_images, self.validation_images, self.training_images = np.split(images, edges)
        self.test_labels, _, self.training_labels = np.split(labels, edges)
        torch.manual_seed(0)
        self.classifier = create_classifier(images.shape[-1], int(labels.max()) + 1)
        self.classifier.to(arguments.device)

    def prepare_classifier(self) -> None:
        """Load the classifier; or train it, and record the distance that real images get."""
        path = self.arguments.out / "classifier.pt"
        if path.exists():
            self.classifier.load_state_dict(torch.load(path, self.arguments.device))
            return
        train_classifier(
            self.classifier,
            self.training_images,
            self.training_labels,
            QUICK_CLASSIFIER_STEPS if self.arguments.quick else CLASSIFIER_STEPS,
            self.arguments.device,
        )
        torch.save(self.classifier.state_dict(), path)
        predictions = compute_outputs(self.classifier, self.test_images).argmax(1).numpy()
        details = (
            f"held-out images; classifier accuracy {(predictions == self.test_labels).mean():.1%}"
        )
        self.record_result({"part": "real", "details": details}, self.validation_images)

    def run_part(self, part: str, budget: float) -> None:
        # The distance is biased by the sample count, so it equals that of the real images' row.
        inputs = (self.training_images, budget, len(self.validation_images), self.arguments)
        use_compile = part.endswith("compiled")
        if part == "backdrift":
            runs = [call_in_new_process(run_backdrift, *inputs)]
        elif part.startswith("tune-"):
            learning_rates = self.arguments.learning_rates
            runs = call_in_new_process(run_diffusers, *inputs, use_compile, learning_rates, True)
        else:
            learning_rate = self.find_tuned_learning_rate(part)
            learning_rates = [learning_rate or UNTUNED_LEARNING_RATE]
            runs = call_in_new_process(run_diffusers, *inputs, use_compile, learning_rates)
            if learning_rate is None:
                runs[0][0]["details"] += ", not tuned"
        for result, samples in runs:
            self.record_result({"part": part, "budget": budget, **result}, samples)

    def find_tuned_learning_rate(self, part: str) -> float | None:
        """Return the best learning rate of this mode's search, or else of the other mode's."""
        trials = [result for result in self.results if result["part"].startswith("tune-")]
        trials = [trial for trial in trials if trial["part"] == f"tune-{part}"] or trials
        return min(trials, key=lambda trial: trial["distance"])["learning_rate"] if trials else None

    def record_result(self, result: dict, samples: np.ndarray) -> None:
        is_tuning = result["part"].startswith("tune-")
        reference = self.validation_images if is_tuning else self.test_images
        result["distance"] = compute_distance(self.classifier, samples, reference)
        name = result["part"] + (f"-{result['budget']:g}s" if "budget" in result else "")
        name += f"-{result['learning_rate']:g}" if is_tuning else ""
        save_grid(samples, self.arguments.out / f"{name}.png")
        self.results.append(result)
        self.results_path.write_text(json.dumps(self.results, indent=1))
        print_result(result)


def print_result(result: dict) -> None:
    templates = {
        "budget": "{:g} s",
        "seconds": "{:.0f} s",
        "parameter_count": "{:,}",
        "image_count": "{:,}",
        "distance": "{:.3f}",
    }
    cells = [text.format(result[key]) if key in result else "" for key, text in templates.items()]
    print_row(result["part"], *cells, result["details"])


def print_speedups(results: list[dict]) -> None:
    """Compare each diffusers run with the shortest Backdrift run that is at least as good."""
    backdrift_runs = [result for result in results if result["part"] == "backdrift"]
    baselines = [result for result in results if result["part"] in ("eager", "compiled")]
    if not backdrift_runs or not baselines:
        return
    print_header("diffusers", "Time", "Backdrift's time to its distance", "Speedup")
    for baseline in baselines:
        times = [
            run["seconds"] for run in backdrift_runs if run["distance"] <= baseline["distance"]
        ]
        cells = ["not reached", ""]
        if times:
            cells = [f"{min(times):.0f} s", f"{baseline['seconds'] / min(times):.1f}x"]
        print_row(baseline["part"], f"{baseline['seconds']:.0f} s", *cells)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="one directory for each data set")
    parser.add_argument("--parts", nargs="*", choices=DEFAULT_BUDGETS, default=[*DEFAULT_BUDGETS])
    parser.add_argument("--budgets", nargs="+", type=float, help="in seconds, for every part given")
    parser.add_argument("--learning-rates", nargs="+", type=float, default=[3e-4, 1e-3, 3e-3])
    parser.add_argument("--flip", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--quick", action="store_true", help="only check that everything runs")
    arguments = parser.parse_args()
    benchmark = Benchmark(arguments)
    print_header("Part", "Budget", "Time", "Parameters", "Images seen", "Distance", "Details")
    for result in benchmark.results:
        print_result(result)
    benchmark.prepare_classifier()
    for part in arguments.parts:
        default_budgets = [QUICK_BUDGET] if arguments.quick else DEFAULT_BUDGETS[part]
        for budget in arguments.budgets or default_budgets:
            benchmark.run_part(part, budget)
    print_speedups(benchmark.results)


if __name__ == "__main__":
    main()
