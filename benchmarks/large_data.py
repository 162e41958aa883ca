"""Measure the time and peak private memory of commands on large data, under a cap. Linux only.

`reading` trains for one step on each kind of data, at two sizes. `tables` trains on a long and a
wide table and samples from them, in Python and on the command line. Times include start-up.

    python benchmarks/large_data.py reading [--cap-megabytes 2000]
    python benchmarks/large_data.py tables [--steps 50] [--sample-fraction 0.1]
"""

import argparse
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import synthetic_data

TABLE_SHAPES = (1_000_000, 10), (5000, 500)


def measure_command(command: list[str], directory: str, cap_megabytes: int) -> str:
    """Run Python with these arguments. Return two Markdown cells: seconds and peak megabytes."""
    start = time.perf_counter()
    peak_kilobytes = 0
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            [sys.executable, *command],
            cwd=directory,
            env=os.environ | {"BACKDRIFT_CACHE": directory},
            stdout=log,
            stderr=log,
        ) as process,
    ):
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (cap_megabytes * 10**6,) * 2)
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            if match := re.search(r"RssAnon:\s+(\d+)", status):
                peak_kilobytes = max(peak_kilobytes, int(match[1]))
            time.sleep(0.02)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{command} exited with status {process.returncode}:\n{log.read()}")
    return f"{time.perf_counter() - start:.1f} | {peak_kilobytes / 1000:.0f}"


def measure_reading(arguments: argparse.Namespace) -> None:
    kinds = {
        "1,000 JPEGs of 128×128": (synthetic_data.write_jpegs, 1000),
        "61 MB .npy": (synthetic_data.write_pixels, 20_000),
        "10 MB of text": (synthetic_data.write_text, 10**7),
        "200,000 rows of 10 columns": (synthetic_data.write_table, 200_000),
    }
    print("| Data | Seconds | MB | At 10×, seconds | At 10×, MB |\n|---|---|---|---|---|")
    for name, (write, count) in kinds.items():
        cells = []
        for scale in (1, 10):
            with tempfile.TemporaryDirectory() as directory:
                path = write(Path(directory, "examples"), count * scale)
                command = ["-c", f"import backdrift; backdrift.train({str(path)!r}, steps=1)"]
                cells.append(measure_command(command, directory, arguments.cap_megabytes))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def write_table(path: Path, row_count: int, column_count: int) -> None:
    """Write correlated columns: half are numbers, and half are categories of 7 values."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(row_count, 1)) + rng.normal(size=(row_count, column_count))
    numbers, scores = np.hsplit(values, 2)
    categories = np.array(list("abcdefg"))[scores.round().clip(-3, 3).astype(int)]
    parts = pd.DataFrame(numbers.round(2)), pd.DataFrame(categories)
    pd.concat(parts, axis=1, ignore_index=True).add_prefix("x").to_csv(path, index=False)


def measure_tables(arguments: argparse.Namespace) -> None:
    steps = arguments.steps
    print(f"| Table | Interface | {steps} steps, seconds | MB | Rows sampled | Seconds | MB |")
    print("|---|---|---|---|---|---|---|")
    for row_count, column_count in TABLE_SHAPES:
        count = round(row_count * arguments.sample_fraction)
        interfaces = {
            "Python": (
                ["-c", f"import backdrift; backdrift.train('real.csv', 'a', steps={steps})"],
                ["-c", f"import backdrift; backdrift.load('a').sample_to('a.csv', {count})"],
            ),
            "command line": (
                f"-m backdrift train real.csv --out b --steps {steps}".split(),
                f"-m backdrift sample b -n {count} --out b.csv".split(),
            ),
        }
        with tempfile.TemporaryDirectory() as directory:
            write_table(Path(directory, "real.csv"), row_count, column_count)
            for name, commands in interfaces.items():
                training, sampling = (
                    measure_command(command, directory, arguments.cap_megabytes)
                    for command in commands
                )
                shape = f"{row_count:,} × {column_count}"
                print(f"| {shape} | {name} | {training} | {count:,} | {sampling} |", flush=True)


def main() -> None:
    benchmarks = {"reading": measure_reading, "tables": measure_tables}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--cap-megabytes", type=int, default=2000)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--sample-fraction", type=float, default=0.1)
    arguments = parser.parse_args()
    benchmarks[arguments.benchmark](arguments)


if __name__ == "__main__":
    main()
