"""Time training steps, sampling and scoring on synthetic data, optionally against another version.

    python benchmarks/gpu/throughput.py --baseline OLD/src --cases images table

Each case runs in its own process, through the public API only. Training gets a budget so long that
no validation, preview or checkpoint is due, and SIGINT stops it. The step time is the slope of wall
time over step in the run's TensorBoard log, from a second after the first step. It includes loading
batches, the optimizer, the EMA and logging; it excludes set-up, compiling and graph capture. "Busy"
is NVML's utilization over the same interval. Sampling and scoring use default options, after one
small warm-up call, and the general solver: an interrupted run has no calibrated one.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, linear_regression

import numpy as np
import pandas as pd
import torch
from markdown_table import print_header, print_row
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import backdrift

BUDGET_MINUTES = 600
WARMUP_REPORT_COUNT = 5
"""Training logs its loss four times a second."""

POLL_SECONDS = 0.25
WARMUP_EXAMPLE_COUNT = 4
QUICK_BATCH_SIZE = 4
QUICK_FRACTION = 0.0005
ADULT_CATEGORY_COUNTS = (9, 16, 7, 15, 6, 5, 2, 42, 2)
ADULT_NUMBER_COUNT = 6


def create_images(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=(count, 32, 32, 3), dtype=np.uint8)


def create_text(count: int) -> str:
    codes = np.random.default_rng(0).integers(ord("0"), ord("0") + 65, count, dtype=np.uint8)
    return codes.tobytes().decode()


def create_table(count: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    columns = {
        f"number_{index}": rng.lognormal(4, 0.5, count).round()
        for index in range(ADULT_NUMBER_COUNT)
    }
    for index, category_count in enumerate(ADULT_CATEGORY_COUNTS):
        names = [f"class_{category}" for category in range(category_count)]
        columns[f"category_{index}"] = rng.choice(names, count)
    return pd.DataFrame(columns)


def create_vectors(count: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((count, 16), dtype=np.float32)


@dataclass(frozen=True)
class Case:
    """A data set with a fixed network and batch size, and how many examples to sample and score."""

    create_data: Callable[[int], object]
    example_count: int
    settings: dict[str, object]
    sample_count: int = 0
    score_count: int = 0


UNET_SIZE = {
    "widths": [32, 64, 128, 128],
    "depths": [1, 2, 2, 1],
    "patch": 1,
    "attention": True,
    "lean": True,
}
TRANSFORMER_SIZE = {"width": 224, "depth": 16, "attention": 2}
CASES = {
    "images": Case(
        create_images,
        20_000,
        {"batch_size": 128, "network_size": UNET_SIZE, "flip": True},
        sample_count=10_000,
        score_count=1000,
    ),
    "text": Case(
        create_text,
        1_000_000,
        {"batch_size": 256, "network_size": TRANSFORMER_SIZE, "kind": "text", "window": 128},
    ),
    "table": Case(
        create_table,
        32_000,
        {"batch_size": 512, "network_size": {"width": 256, "depth": 3}},
        sample_count=100_000,
        score_count=100_000,
    ),
    "vectors": Case(
        create_vectors, 100_000, {"batch_size": 1024, "network_size": {"width": 256, "depth": 4}}
    ),
}


def read_loss_reports(run_directory: Path) -> list:
    """Return the logged training losses, each with its `step` and `wall_time`."""
    with suppress(KeyError, StopIteration):
        log_path = next(run_directory.glob("logs/*tfevents*"))
        return EventAccumulator(str(log_path)).Reload().Scalars("loss/train")
    return []


def read_gpu_utilization() -> float | None:
    """Return the fraction of NVML's last sampling period in which a kernel ran, if it is known."""
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    command = ["nvidia-smi", "-i", gpu, "--query-gpu=utilization.gpu", "--format=csv,noheader"]
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        return float(subprocess.check_output(command, text=True, timeout=5).strip("% \n")) / 100
    return None


def monitor_training(run_directory: Path, seconds: float, utilizations: list[float]) -> None:
    """Wait for the steady state, append to `utilizations` for `seconds`, and stop training."""
    while len(read_loss_reports(run_directory)) < WARMUP_REPORT_COUNT:
        time.sleep(POLL_SECONDS)
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        time.sleep(POLL_SECONDS)
        if (utilization := read_gpu_utilization()) is not None:
            utilizations.append(utilization)
    while len(read_loss_reports(run_directory)) <= WARMUP_REPORT_COUNT:
        time.sleep(POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGINT)


def measure_training(case: Case, run_directory: Path, arguments: argparse.Namespace) -> dict:
    data = case.create_data(case.example_count // 20 if arguments.quick else case.example_count)
    if isinstance(data, str):
        text_path = run_directory.with_name("data.txt")
        text_path.write_text(data)
        data = text_path
    settings = case.settings | {"device": arguments.device, "compile": arguments.compile}
    if arguments.quick:
        settings["batch_size"] = QUICK_BATCH_SIZE
    utilizations = []
    monitor_arguments = (run_directory, arguments.seconds, utilizations)
    threading.Thread(target=monitor_training, args=monitor_arguments, daemon=True).start()
    start_time = time.time()
    with suppress(KeyboardInterrupt):
        backdrift.train(data, run_directory, minutes=BUDGET_MINUTES, **settings)
    reports = read_loss_reports(run_directory)
    steady_reports = reports[WARMUP_REPORT_COUNT - 1 :]
    steps = [report.step for report in steady_reports]
    wall_times = [report.wall_time for report in steady_reports]
    return {
        "step_seconds": linear_regression(steps, wall_times).slope,
        "setup_seconds": reports[0].wall_time - start_time,
        "utilization": fmean(utilizations) if utilizations else None,
    }


def measure_call(function: Callable[[object], object], warmup_input: object, data: object) -> float:
    """Return the seconds of `function(data)`, whose result is on the host and so is complete."""
    function(warmup_input)
    start_time = time.perf_counter()
    function(data)
    return time.perf_counter() - start_time


def run_worker(arguments: argparse.Namespace) -> None:
    """Measure one case, and rewrite the result file after each measurement."""
    case = CASES[arguments.cases[0]]
    run_directory = arguments.result_path.with_name("run")
    result = measure_training(case, run_directory, arguments)
    model = backdrift.load(run_directory, device=arguments.device)
    result["parameter_count"] = model.info()["parameters"]
    arguments.result_path.write_text(json.dumps(result))
    if arguments.compile or not case.sample_count:
        return
    count = max(1, round(arguments.fraction * case.sample_count))
    seconds = measure_call(model.sample, WARMUP_EXAMPLE_COUNT, count)
    result["sample_seconds"] = seconds * case.sample_count / count
    result["sampler"] = model.describe_sampler()
    arguments.result_path.write_text(json.dumps(result))
    count = max(1, round(arguments.fraction * case.score_count))
    warmup_data = case.create_data(WARMUP_EXAMPLE_COUNT)
    seconds = measure_call(model.score, warmup_data, case.create_data(count))
    result["score_seconds"] = seconds * case.score_count / count
    arguments.result_path.write_text(json.dumps(result))


def launch_worker(
    name: str, arguments: argparse.Namespace, is_baseline: bool = False, use_compile: bool = False
) -> dict:
    """Return a worker's measurements. After a failure, return those that it completed."""
    environment = dict(os.environ)
    fraction = arguments.fraction
    if is_baseline:
        search_paths = [str(arguments.baseline.resolve()), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, search_paths))
        fraction *= arguments.baseline_fraction
    with tempfile.TemporaryDirectory() as directory:
        result_path = Path(directory, "result.json")
        command = [sys.executable, __file__, f"--result-path={result_path}", f"--cases={name}"]
        command += [f"--device={arguments.device}", f"--seconds={arguments.seconds}"]
        command += [f"--fraction={fraction}"]
        command += ["--quick"] if arguments.quick else []
        command += ["--compile"] if use_compile else []
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        result = json.loads(result_path.read_text()) if result_path.exists() else {}
    output = process.stdout + process.stderr
    if process.returncode or arguments.verbose:
        print(output, file=sys.stderr, flush=True)
    elif "without a CUDA graph" in " ".join(output.split()):
        print(f"{name} was not fully captured:\n{output}", file=sys.stderr, flush=True)
    return result | {"has_failed": process.returncode != 0}


def format_value(value: float | None, template: str, scale: float = 1) -> str:
    return "n/a" if value is None else template.format(scale * value)


def print_comparison(job: str, key: str, result: dict, baseline: dict, details: str) -> None:
    seconds = result.get(key)
    baseline_seconds = baseline.get(key)
    time_format = ("{:.2f} ms", 1000) if key == "step_seconds" else ("{:.2f} s", 1)
    speedup = baseline_seconds / seconds if seconds and baseline_seconds else None
    print_row(
        job,
        format_value(baseline_seconds, *time_format),
        format_value(seconds, *time_format),
        format_value(speedup, "{:.1f}x"),
        details,
    )


def print_case(name: str, case: Case, result: dict, baseline: dict) -> None:
    def format_sides(key: str, template: str) -> str:
        sides = [baseline, result] if baseline else [result]
        return " → ".join(format_value(side.get(key), template) for side in sides)

    details = (
        f"GPU busy {format_sides('utilization', '{:.0%}')}; "
        f"set-up {format_sides('setup_seconds', '{:.1f} s')}; "
        f"parameters {format_sides('parameter_count', '{:,}')}"
    )
    print_comparison(f"{name}: step", "step_seconds", result, baseline, details)
    if "sample_seconds" in result:
        samplers = " → ".join(side["sampler"] for side in (baseline, result) if "sampler" in side)
        job = f"{name}: sample {case.sample_count:,}"
        print_comparison(job, "sample_seconds", result, baseline, samplers)
    if "score_seconds" in result:
        job = f"{name}: score {case.score_count:,}"
        print_comparison(job, "score_seconds", result, baseline, "")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--baseline", type=Path, help="the src directory of another version")
    parser.add_argument("--compile", action="store_true", help="also time compile=True")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seconds", type=float, help="how long to time the steps of a case")
    parser.add_argument(
        "--fraction", type=float, help="sample and score this fraction, and extrapolate"
    )
    parser.add_argument(
        "--baseline-fraction", type=float, default=0.25, help="a further factor for the baseline"
    )
    parser.add_argument("--quick", action="store_true", help="only check that everything runs")
    parser.add_argument("--verbose", action="store_true", help="print the workers' output")
    parser.add_argument("--result-path", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.baseline and not (arguments.baseline / "backdrift").is_dir():
        parser.error(f"--baseline {arguments.baseline} must contain the package backdrift.")
    arguments.seconds = arguments.seconds or (0.5 if arguments.quick else 6)
    arguments.fraction = arguments.fraction or (QUICK_FRACTION if arguments.quick else 1)
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if arguments.result_path:
        run_worker(arguments)
        return
    is_cuda = arguments.device.startswith("cuda")
    device_name = torch.cuda.get_device_name(arguments.device) if is_cuda else arguments.device
    print(f"{device_name}, torch {torch.__version__}.")
    if arguments.quick:
        print(f"Quick mode: batches of {QUICK_BATCH_SIZE}, so the times mean nothing.")
    if arguments.baseline and arguments.baseline_fraction != 1:
        print(
            "The baseline's sample and score times are extrapolated from "
            f"{arguments.baseline_fraction:.0%} of the examples."
        )
    print_header("Job", "Baseline", "This version", "Speedup", "Details")
    results = []
    for name in arguments.cases:
        baseline = launch_worker(name, arguments, is_baseline=True) if arguments.baseline else {}
        result = launch_worker(name, arguments)
        print_case(name, CASES[name], result, baseline)
        results += [baseline, result]
        if arguments.compile:
            result = launch_worker(name, arguments, use_compile=True)
            print_case(f"{name}, compiled", CASES[name], result, baseline)
            results.append(result)
    sys.exit(any(result.get("has_failed") for result in results))


if __name__ == "__main__":
    main()
