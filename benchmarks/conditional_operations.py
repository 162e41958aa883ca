"""Time training, sampling and scoring with each kind of condition, at two sizes.

The size is the data's for training, which takes 20 steps, and otherwise the number of conditions.
Each call includes loading the model and writing the result. It runs in Python, then as a command.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import synthetic_data
from operations import measure_call, measure_command
from PIL import Image
from synthetic_data import RNG

import backdrift
from backdrift.runtime.logging import logger

WORDS = np.array(["red", "blue", "fox", "small", "bird", "on", "a", "hill"])


def write_posteriors(path: Path, count: int) -> tuple[Path, dict]:
    np.save(path / "parameters.npy", RNG.normal(size=(count, 4)))
    np.save(path / "simulations.npy", RNG.normal(size=(count, 20)))
    return path / "parameters.npy", {"condition": path / "simulations.npy"}


def write_image_pairs(path: Path, count: int) -> tuple[Path, dict]:
    for name in ("sharp", "small"):
        (path / name).mkdir()
    for index in range(count):
        small = Image.fromarray(RNG.integers(256, size=(32, 32, 3), dtype=np.uint8))
        small.save(path / "small" / f"{index}.png")
        small.resize((128, 128), Image.Resampling.LANCZOS).save(path / "sharp" / f"{index}.jpg")
    return path / "sharp", {"condition": path / "small"}


def write_captioned_images(path: Path, count: int) -> tuple[Path, dict]:
    directory = synthetic_data.write_jpegs(path / "images", count, side=16)
    names = [str(file.relative_to(directory)) for file in directory.rglob("*.jpg")]
    texts = [" ".join(RNG.choice(WORDS, 6)) for _ in names]
    pd.DataFrame({"file_name": names, "text": texts}).to_csv(
        directory / "metadata.csv", index=False
    )
    return directory, {"condition": directory / "metadata.csv"}


def write_text_pairs(path: Path, count: int) -> tuple[Path, dict]:
    prompts = list(map("".join, RNG.choice(WORDS, (count, 2))))
    (path / "responses.txt").write_text("\n".join(prompt[::-1] for prompt in prompts))
    pd.DataFrame({"prompt": prompts, "size": RNG.random(count)}).to_csv(
        path / "given.csv", index=False
    )
    return path / "responses.txt", {"condition": path / "given.csv"}


def write_table_pairs(path: Path, count: int) -> tuple[Path, dict]:
    _, options = write_posteriors(path, count)
    pd.DataFrame(RNG.normal(size=(count, 4)), columns=list("abcd")).to_csv(
        path / "rows.csv", index=False
    )
    return path / "rows.csv", options


KINDS = {
    "posteriors": (10_000, 500, write_posteriors, ".npy"),
    "image-pairs": (50, 2, write_image_pairs, ""),
    "prompts": (1000, 10, write_captioned_images, ""),
    "text-pairs": (10_000, 50, write_text_pairs, ".txt"),
    "table": (10_000, 500, write_table_pairs, ".csv"),
}
"""For each kind: the pairs to train on, those for other operations, their writer and the output."""


def measure_operations(kind: str, scale: int, directory: Path) -> dict[str, tuple[float, float]]:
    """Return the seconds of each operation in Python and as a command."""
    training_count, count, write_pairs, suffix = KINDS[kind]
    for name in ("training", "examples"):
        (directory / name).mkdir()
    data, given = write_pairs(directory / "training", training_count * scale)
    examples, example_given = write_pairs(directory / "examples", count * scale)
    run = directory / "run"
    load = partial(backdrift.load, run)
    flags = ["--condition", example_given["condition"]]
    calls = {
        "train": (
            lambda: backdrift.train(data, run, steps=20, **given),
            [data, "--out", directory / "other", "--steps", 20, "--condition", given["condition"]],
        ),
        "sample": (
            lambda: load().sample_to(directory / f"first{suffix}", **example_given),
            [run, *flags, "--out", directory / f"second{suffix}"],
        ),
        "score": (lambda: load().score(examples, **example_given), [run, examples, *flags]),
    }
    return {
        name: (measure_call(call), measure_command(name, *arguments))
        for name, (call, arguments) in calls.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    arguments = parser.parse_args()
    logger.setLevel("WARNING")
    backdrift.train(RNG.random((200, 2)), condition=RNG.random(200), steps=1)
    print("| Data | Interface | train | sample | score |\n|---|---|---|---|---|")
    for kind in arguments.kinds:
        results = []
        for scale in arguments.scales:
            with tempfile.TemporaryDirectory() as directory:
                results.append(list(measure_operations(kind, scale, Path(directory)).values()))
        for interface, seconds in zip(("Python", "command"), np.transpose(results), strict=True):
            cells = (", ".join(f"{value:.1f}" for value in values) for values in seconds)
            print(f"| {kind} | {interface} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
