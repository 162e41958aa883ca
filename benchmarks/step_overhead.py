"""Measure the fraction of training that is not the network, the loss or the optimizer.

The optimizer includes clipping and the EMA. Validation, previews and checkpoints are no part of a
step, so they are counted apart. Their number is fixed, so their fraction falls as runs get longer.

    python benchmarks/step_overhead.py [--seconds 15]
"""

import argparse
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from unittest.mock import patch

import synthetic_data
import torch

import backdrift
from backdrift.runtime.logging import logger
from backdrift.training.trainer import Trainer

DATASETS = {
    "jpegs": (synthetic_data.write_jpegs, 2000),
    "pixels": (synthetic_data.write_pixels, 20_000),
    "text": (synthetic_data.write_text, 10**6),
    "vectors": (synthetic_data.write_vectors, 10**5),
    "table": (synthetic_data.write_table, 10**5),
}


def read_clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return perf_counter()


def measure_fractions(data: Path, budget_seconds: float) -> tuple[float, float]:
    """Return the overhead's fraction of a step, and validation's fraction of the run."""
    seconds = Counter[str]()
    original_run = Trainer.run

    def add_timer(category: str, function: Callable[..., object]) -> Callable[..., object]:
        def call_function(*arguments: object, **keywords: object) -> object:
            start = read_clock()
            result = function(*arguments, **keywords)
            seconds[category] += read_clock() - start
            return result

        return call_function

    def run_with_timers(trainer: Trainer) -> object:
        state = trainer.state
        gradient_timer = add_timer("compute", state.gradient_step)
        update_timer = add_timer("compute", state.update_step)
        trainer._run_validation = add_timer("validation", trainer._run_validation)
        trainer._save_checkpoint = add_timer("validation", trainer._save_checkpoint)
        with patch.multiple(state, gradient_step=gradient_timer, update_step=update_timer):
            return add_timer("total", original_run)(trainer)

    with patch.object(Trainer, "run", run_with_timers):
        backdrift.train(data, minutes=budget_seconds / 60)
    step_seconds = seconds["total"] - seconds["validation"]
    return 1 - seconds["compute"] / step_seconds, seconds["validation"] / seconds["total"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=15)
    seconds = parser.parse_args().seconds
    logger.setLevel("WARNING")
    print("| Data | Overhead of a step | Validation and checkpoints |\n|---|---|---|")
    for kind, (write_data, count) in DATASETS.items():
        with tempfile.TemporaryDirectory() as directory:
            data = write_data(Path(directory, kind), count)
            overhead, validation = measure_fractions(data, seconds)
        print(f"| {kind} | {overhead:.1%} | {validation:.0%} |", flush=True)


if __name__ == "__main__":
    main()
