"""Time each operation on series, in Python and as a command, and train on ten million rows.

The data is a CSV of daily sales for many stores. Each call loads the model and writes its result.
Training takes 20 steps, so its time is mostly that of reading.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from operations import measure_call, measure_command

import backdrift
from backdrift.runtime.logging import logger

DAY_COUNT = 100
LARGE_SHAPE = (10_000, 1000)
STORES_PER_PART = 500
KEYS = {"time_column": "date", "entity_column": "store"}
KEY_FLAGS = ["--time-column", "date", "--entity-column", "store"]


def write_stores(path: Path, store_count: int, day_count: int) -> Path:
    """Write counts with a weekly cycle, and prices of which a twentieth are missing."""
    rng = np.random.default_rng(0)
    dates = pd.date_range("2020-01-01", periods=day_count).strftime("%Y-%m-%d")
    for first in range(0, store_count, STORES_PER_PART):
        stores = np.arange(first, min(first + STORES_PER_PART, store_count))
        rates = rng.lognormal(1, 1, (len(stores), 1)) * (1 + np.arange(day_count) % 7 / 7)
        prices = 20 * np.exp(rng.normal(0, 0.01, rates.shape).cumsum(1))
        part = {
            "store": stores.repeat(day_count),
            "date": np.tile(dates, len(stores)),
            "sales": rng.poisson(rates).ravel(),
            "price": np.where(rng.random(rates.shape) < 0.05, np.nan, prices.round(2)).ravel(),
        }
        pd.DataFrame(part).to_csv(path, mode="a", header=not first, index=False)
    return path


def measure_operations(store_count: int, directory: Path) -> dict[str, tuple[float, float]]:
    """Return the seconds of each operation in Python and as a command."""
    data = write_stores(directory / "stores.csv", store_count, DAY_COUNT)
    run = directory / "run"
    load = partial(backdrift.load, run)
    out = directory / "out.csv"
    page = directory / "report.html"
    to_out = ["--out", out, "--overwrite"]
    calls = {
        "train": (
            lambda: backdrift.train(data, run, steps=20, **KEYS),
            [data, "--out", directory / "other", "--steps", 20, *KEY_FLAGS],
        ),
        "forecast": (
            lambda: load().forecast(data, 12, out=out, overwrite=True),
            [run, data, "--horizon", 12, *to_out],
        ),
        "fill": (lambda: load().write(load().fill(data), out, True), [run, data, *to_out]),
        "score": (lambda: load().score(data, out=out, overwrite=True), [run, data, *to_out]),
        "sample": (
            lambda: load().sample_to(out, store_count, True),
            [run, "-n", store_count, *to_out],
        ),
        "evaluate": (
            lambda: load().evaluate(data, out=page),
            [run, data, "--out", page, "--overwrite"],
        ),
    }
    return {
        name: (measure_call(call), measure_command(name, *arguments))
        for name, (call, arguments) in calls.items()
    }


def train_on_large_file(directory: Path) -> None:
    data = write_stores(directory / "large.csv", *LARGE_SHAPE)
    arguments = ["train", data, "--out", directory / "large", "--steps", 100, *KEY_FLAGS]
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "backdrift", *map(str, arguments)])
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    seconds = time.perf_counter() - start
    print(f"\nTen million rows: {seconds:.0f} s, {usage.ru_maxrss / 2**20:.2f} GiB, exit {status}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stores", type=int, nargs="*", default=[100, 1000])
    parser.add_argument("--large", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    logger.setLevel("WARNING")
    with tempfile.TemporaryDirectory() as directory:  # Imports are not timed.
        data = write_stores(Path(directory) / "stores.csv", 5, 50)
        backdrift.train(data, Path(directory) / "run", steps=1, **KEYS).evaluate(data, n=2)
    for index, store_count in enumerate(arguments.stores):
        with tempfile.TemporaryDirectory() as directory:
            results = measure_operations(store_count, Path(directory))
        if not index:
            print(f"| Series | Interface | {' | '.join(results)} |\n{'|---' * (len(results) + 2)}|")
        for column, interface in enumerate(("Python", "command")):
            cells = " | ".join(f"{seconds[column]:.1f}" for seconds in results.values())
            print(f"| {store_count:,} | {interface} | {cells} |", flush=True)
    if arguments.large:
        with tempfile.TemporaryDirectory() as directory:
            train_on_large_file(Path(directory))


if __name__ == "__main__":
    main()
