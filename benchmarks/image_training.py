"""Compare image training with diffusers and EDM, by the kernel distance of samples.

The distance is between DINOv2 features of samples and of held-out images, as `evaluate` gives it.
Every model gets the same start noises and the same samplers: the default ODE solver with 20 steps,
and 30 stochastic steps. diffusers gets the spacing of steps that suits it best.

A spacing also sets the last noise level, and stopping early smooths away a weak network's grain,
which this distance rewards. So in a third metric each model gets the best of four last levels.
Every choice is made on other start noises.

Backdrift's time is its whole `train` call, with default settings. It gets the baselines' longest
budget divided by each of `--speedups`, until it has matched them.

    python benchmarks/image_training.py fashion|glyphs [--seconds 75 600] [--speedups 10 5 2.5]
"""

import argparse
from itertools import product
from pathlib import Path
from time import perf_counter

import fashion
import glyphs
import image_baselines
import numpy as np
import torch
from result_table import Result, ResultTable

import backdrift
from backdrift import Model
from backdrift.data.images import pictures
from backdrift.evaluation.distances import compute_kernel_distance
from backdrift.modalities.arrays.evaluator import ArrayEvaluator
from backdrift.modalities.arrays.images import convert_to_8_bit
from backdrift.runtime.logging import logger

READERS = {"fashion": lambda split: fashion.read_split(split)[0], "glyphs": glyphs.read_split}
SAMPLERS = {
    "Kernel distance, ODE": {"sampler": "multistep"},
    "Kernel distance, stochastic": {"sampler": "ddim", "eta": 1, "steps": 30, "spacing": "karras"},
}
EARLY_STOP_METRIC = "Kernel distance, best last level"
FIRST_LEVEL = 10_000
LAST_LEVELS = (6, 12, 24, 48)
"""Standard deviations of the noise, in grey levels."""

BASELINES = {
    "diffusers": (image_baselines.DiffusersBaseline, 6e-3),
    "EDM on azula": (image_baselines.AzulaBaseline, 4e-3),
}
"""Each with its learning rate."""


def create_early_stop_options(model: Model, level: float) -> dict:
    """Return the options of the default ODE solver, with its last call at this noise level."""
    levels = torch.linspace(FIRST_LEVEL ** (1 / 7), level ** (1 / 7), 20, dtype=torch.float64) ** 7
    schedule = model.process.schedule
    sigmas = levels / model.codec.scale.mean()
    steps = schedule.compute_step(-2 * sigmas.log()).round().long()
    steps[0] = schedule.steps
    return {"sampler": "multistep", "timesteps": steps.unique_consecutive() - 1}


class SampleScorer:
    """Scores models against held-out images, and keeps a row of each one's samples."""

    def __init__(self, template: Model, test: np.ndarray, count: int) -> None:
        self.evaluator = ArrayEvaluator(template.codec, None, template.device)
        self.count = count
        self.test_features = self.evaluator.compute_features(test[:1000])
        self.rows = [test[:16]]

    def score_model(self, model: Model, **options: object) -> float:
        samples = model.sample(self.count, seed=2027, **options)
        self.rows.append(samples[:16])
        return self.compute_distance(samples)

    def compute_distance(self, images: np.ndarray) -> float:
        return compute_kernel_distance(self.evaluator.compute_features(images), self.test_features)

    def choose_options(self, model: Model, choices: list[dict]) -> int:
        """Return the index of the sampling options that suit a model."""
        count = self.count * 2 // 5
        trials = (
            self.compute_distance(model.sample(count, seed=1, **options)) for options in choices
        )
        return int(np.argmin(list(trials))) if len(choices) > 1 else 0

    def save_grid(self, path: Path, stride: int = 1) -> None:
        images = convert_to_8_bit(self.evaluator.codec, np.concatenate(self.rows[::stride]))
        pictures.draw_grid(images, 16).save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", choices=READERS)
    parser.add_argument("--seconds", type=float, nargs="+", default=[75, 600], help="for baselines")
    parser.add_argument("--speedups", type=float, nargs="+", default=[10, 5, 2.5])
    parser.add_argument("--baselines", nargs="*", choices=BASELINES, default=list(BASELINES))
    parser.add_argument("--samples", type=int, default=500)
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--picture", type=Path, help="real images, then each row's last samples")
    arguments = parser.parse_args()
    logger.setLevel("WARNING")
    train, test = map(READERS[arguments.data], ("train", "test"))
    # This first call imports what training needs, as the baselines' imports are not timed either.
    scorer = SampleScorer(backdrift.train(train[:100], steps=1), test, arguments.samples)
    table = ResultTable(
        arguments.data, [*SAMPLERS, EARLY_STOP_METRIC], "Parameters", "Steps", "Last level"
    )

    def evaluate_model(name: str, model: Model, seconds: float) -> Result:
        parameter_count = model.info()["parameters"]
        metrics = []
        spacings = getattr(model.network, "spacings", ["karras"])
        groups = [
            [options | {"spacing": spacing} for spacing in spacings]
            for options in SAMPLERS.values()
        ]
        for choices in [
            *groups,
            [create_early_stop_options(model, level) for level in LAST_LEVELS],
        ]:
            chosen = scorer.choose_options(model, choices)
            metrics.append(scorer.score_model(model, **choices[chosen]))
        notes = f"{parameter_count / 1e6:.2f}M", model.history.step, LAST_LEVELS[chosen]
        return table.add_row(name, seconds, metrics, *notes)

    baselines = {}
    for name, seconds in product(arguments.baselines, sorted(arguments.seconds)):
        network_class, learning_rate = BASELINES[name]
        model = image_baselines.train_baseline(network_class, train, seconds, learning_rate)
        baselines[name] = evaluate_model(name, model, seconds)
    for speedup in arguments.speedups:
        start = perf_counter()
        model = backdrift.train(train, minutes=max(arguments.seconds) / speedup * 0.95 / 60)
        metrics = evaluate_model("Backdrift", model, perf_counter() - start).metrics
        if baselines and all(
            np.less_equal(metrics, baseline.metrics).all() for baseline in baselines.values()
        ):
            break
    floor = scorer.compute_distance(train[: arguments.samples])
    print(f"\nTraining images score {floor:.2f}.")
    for name, baseline in baselines.items():
        table.print_speedups("Backdrift", name, baseline)
    table.save_plot(arguments.plot)
    if arguments.picture:
        scorer.save_grid(arguments.picture, stride=len(table.metric_names))


if __name__ == "__main__":
    main()
