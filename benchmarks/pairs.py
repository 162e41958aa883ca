"""Train on pairs of strings with default settings, and count exact answers to held-out prompts.

"copy" and "reverse" take a name as the prompt. "prefix" trains on lines `name=NAME`, with no
condition, and continues `name=`. "dates" rewrites the times of taxis.csv in words.

    python benchmarks/pairs.py DATA_DIRECTORY
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd

import backdrift

TEST_SIZE = 500
TASKS = {"copy": TEST_SIZE, "reverse": TEST_SIZE, "prefix": 50, "dates": 100}
"""How many held-out pairs each task samples."""
SHOWN_ERROR_COUNT = 3


def read_pairs(task: str, directory: Path) -> pd.DataFrame:
    """Return shuffled rows of `prompt` and `response`, with distinct prompts."""
    if task == "dates":
        times = pd.to_datetime(pd.read_csv(directory / "taxis.csv")["pickup"])
        prompts = times.dt.strftime("%Y-%m-%d %H:%M")
        responses = times.dt.strftime("%A %d %B, %I.%M %p")
    else:
        prompts = pd.Series((directory / "names.txt").read_text().split())
        responses = {
            "copy": prompts,
            "reverse": prompts.str[::-1],
            "prefix": prompts + "=" + prompts.str.upper(),
        }[task]
    pairs = pd.DataFrame({"prompt": prompts, "response": responses})
    return pairs.drop_duplicates("prompt").sample(frac=1, random_state=0)


def run_task(task: str, directory: Path, minutes: float) -> None:
    """Train on all but `TEST_SIZE` pairs, and print a row of the table."""
    pairs = read_pairs(task, directory)
    training = pairs[TEST_SIZE:]
    test = pairs[: TASKS[task]]
    if task == "prefix":
        model = backdrift.train(training["response"].tolist(), minutes=minutes)
        start = time.perf_counter()
        samples = [model.sample(1, prefix=f"{name}=", seed=0)[0] for name in test["prompt"]]
    else:
        model = backdrift.train(
            training, column="response", condition_columns=["prompt"], minutes=minutes
        )
        start = time.perf_counter()
        samples = model.sample(len(test), prompt=test["prompt"].tolist(), seed=0)
    seconds = time.perf_counter() - start
    is_exact = np.array(samples) == test["response"].to_numpy()
    errors = test.assign(sample=samples)[~is_exact][:SHOWN_ERROR_COUNT]
    shown = "; ".join(errors["prompt"] + " → " + errors["sample"])
    print(
        f"| {task} | {is_exact.mean():.1%} of {len(test)} | {seconds:.1f} | {shown} |", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="holds names.txt and taxis.csv")
    parser.add_argument("--minutes", type=float, default=1, help="of training for each task")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    arguments = parser.parse_args()
    print("| Task | Exact | Seconds to sample | First errors |\n|---|---|---|---|")
    for task in arguments.tasks:
        run_task(task, arguments.directory, arguments.minutes)


if __name__ == "__main__":
    main()
