"""Time every operation on every kind of data, at one size and at ten times that.

The size is the data's for training, which takes 20 steps, and otherwise the number of examples
to draw, score, fill or compare. Each call includes loading the model and writing the result. It
runs in Python and then as a command, which also has to start Python and import.

    python benchmarks/operations.py [--kinds jpegs signals vectors text lines table] [--scales 1 10]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np
import pandas as pd
import synthetic_data

import backdrift
from backdrift.runtime.logging import logger

SIZES = {
    "jpegs": (1000, 20, partial(synthetic_data.write_jpegs, side=32)),
    "signals": (2000, 50, synthetic_data.write_signals),
    "vectors": (20_000, 100, synthetic_data.write_vectors),
    "text": (500_000, 20, synthetic_data.write_text),
    "lines": (20_000, 200, synthetic_data.write_lines),
    "table": (20_000, 200, synthetic_data.write_table),
}
"""For each kind: the examples to train on, those for other operations, and their writer."""


def write_incomplete_copy(kind: str, path: Path) -> tuple[Path, ...]:
    """Return the arguments of `fill` for a file's examples."""
    incomplete = path.with_stem("incomplete")
    if kind == "jpegs":
        np.save(incomplete.with_suffix(".npy"), np.tri(32, dtype=bool))
        return path, incomplete.with_suffix(".npy")
    if kind == "table":
        rows = pd.read_csv(path, dtype="Int64")
        rows.mask(synthetic_data.RNG.random(rows.shape) < 0.2).to_csv(incomplete, index=False)
    elif path.suffix == ".txt":
        incomplete.write_text(path.read_text().replace("a", "[MASK]"))
    else:
        values = np.load(path)
        values[:, : values.shape[1] // 4] = np.nan
        np.save(incomplete, values)
    return (incomplete,)


def prepare_calls(
    kind: str, scale: int, directory: Path
) -> dict[str, tuple[Callable[[], object], list]]:
    """Return each operation's call in Python, and its arguments as a command."""
    training_count, count, write_data = SIZES[kind]
    count *= scale
    run = directory / "run"
    command_run = directory / "command-run"
    data = write_data(directory / "data", training_count * scale)
    examples = write_data(directory / "examples", count * (128 if kind == "text" else 1))
    incomplete, *mask = write_incomplete_copy(kind, examples)
    load = partial(backdrift.load, run)
    text_kind = "lines" if kind == "lines" else None

    def get_output_path(name: str) -> Path:
        return directory / f"{name}{examples.suffix}"

    def fill_gaps() -> None:
        model = load()
        model.write(model.fill(incomplete, *mask), get_output_path("filled"))

    calls = {
        "train": (
            lambda: backdrift.train(data, run, steps=20, kind=text_kind),
            [
                data,
                "--out",
                command_run,
                "--steps",
                20,
                *(["--kind", text_kind] if text_kind else []),
            ],
        ),
        "sample": (
            lambda: load().sample_to(get_output_path("samples"), count),
            [command_run, "-n", count, "--out", get_output_path("command-samples")],
        ),
        "score": (lambda: load().score(examples), [command_run, examples]),
        "fill": (
            fill_gaps,
            [
                command_run,
                incomplete,
                "--out",
                get_output_path("command-filled"),
                *(["--mask", *mask] if mask else []),
            ],
        ),
        "evaluate": (
            lambda: load().evaluate(data, n=count, out=directory / "report.html"),
            [command_run, data, "-n", count, "--out", directory / "command-report.html"],
        ),
    }
    if kind in ("jpegs", "signals", "vectors"):
        calls["calibrate"] = lambda: load().calibrate(5), [command_run, "--steps", 5]
    if kind not in ("text", "table"):
        np.save(directory / "labels.npy", np.arange(training_count * scale) % 2)
        labels = None if kind == "jpegs" else directory / "labels.npy"
        calls["train-classifier"] = (
            lambda: backdrift.train_classifier(
                run, data, directory / "classifier", labels=labels, steps=20
            ),
            [
                command_run,
                data,
                "--out",
                directory / "command-classifier",
                "--steps",
                20,
                *(["--labels", labels] if labels else []),
            ],
        )
    return calls


def measure_call(call: Callable[[], object]) -> float:
    start = perf_counter()
    call()
    return perf_counter() - start


def measure_command(*command_arguments: object) -> float:
    command = [sys.executable, "-m", "backdrift", *map(str, command_arguments)]
    return measure_call(lambda: subprocess.run(command, check=True, capture_output=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kinds", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    arguments = parser.parse_args()
    logger.setLevel("WARNING")
    backdrift.train(synthetic_data.RNG.random((200, 2)), steps=1).evaluate(
        synthetic_data.RNG.random((200, 2))
    )
    names = ["train", "sample", "score", "fill", "evaluate", "calibrate", "train-classifier"]
    print(f"| Data | Interface | {' | '.join(names)} |\n{'|---' * (len(names) + 2)}|")
    for kind in arguments.kinds:
        times = {interface: {name: [] for name in names} for interface in ("Python", "command")}
        for scale in arguments.scales:
            with tempfile.TemporaryDirectory() as directory:
                for name, (call, command_arguments) in prepare_calls(
                    kind, scale, Path(directory)
                ).items():
                    # Caches of their own, so that neither interface finds the other's work.
                    os.environ["BACKDRIFT_CACHE"] = f"{directory}/python-cache"
                    times["Python"][name].append(f"{measure_call(call):.1f}")
                    os.environ["BACKDRIFT_CACHE"] = f"{directory}/command-cache"
                    times["command"][name].append(
                        f"{measure_command(name, *command_arguments):.1f}"
                    )
        for interface, cells in times.items():
            print(
                f"| {kind} | {interface} | {' | '.join(map(', '.join, cells.values()))} |",
                flush=True,
            )
    print(f"\n--help: {min(measure_command('--help') for _ in range(5)):.2f} s")


if __name__ == "__main__":
    main()
