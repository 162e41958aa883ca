"""Fill gaps in ETTh1, against linear interpolation and PyPOTS' SAITS and CSDI.

The protocol is TSI-Bench's: train on the rows below 10,248, and test on disjoint windows of 48 from
row 13,920, with points removed at random. Errors are in training standard deviations. Each peer
picks its size and learning rate on the rows between, in trials whose time is not counted.
"""

import argparse
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from pypots.imputation import CSDI, SAITS
from pypots.optim import Adam
from pypots.utils.logging import logger_creator
from result_table import Result, ResultTable

import backdrift
from backdrift.runtime.logging import logger

TRAINING_END = 10_248
TEST_START = 13_920
WINDOW = 48
RATES = (0.1, 0.5)
EPOCH_WINDOWS = 256
CSDI_DRAWS = 5
MASK_COUNT = 3
"""Each window is filled under so many masks, since one moves the MAE by several percent."""


def create_saits(width: int, learning_rate: float) -> SAITS:
    heads = {"n_heads": 2, "d_k": width // 2, "d_v": width // 2}
    return SAITS(WINDOW, 7, 1, width, d_ffn=2 * width, **heads, **list_options(learning_rate))


def create_csdi(width: int, learning_rate: float) -> CSDI:
    embeddings = {"d_time_embedding": 32, "d_feature_embedding": 16, "d_diffusion_embedding": 32}
    return CSDI(WINDOW, 7, 2, 2, width, **embeddings, **list_options(learning_rate))


def list_options(learning_rate: float) -> dict:
    optimizer = Adam(learning_rate)
    return {
        "batch_size": 16,
        "epochs": 1,
        "optimizer": optimizer,
        "device": "cpu",
        "verbose": False,
    }


PEERS = {
    "SAITS": (create_saits, [(64, 1e-3), (64, 3e-3), (128, 1e-3)]),
    "CSDI": (create_csdi, [(32, 3e-3), (16, 5e-3)]),
}


def measure_errors(
    impute: Callable, values: np.ndarray, mask_count: int = MASK_COUNT
) -> list[float]:
    """Return the MAE at each rate, over the disjoint windows of standardized `values`."""
    windows = values[: len(values) // WINDOW * WINDOW].reshape(-1, WINDOW, values.shape[1])
    windows = np.tile(windows, (mask_count, 1, 1))
    errors = []
    for rate in RATES:
        is_gap = np.random.default_rng(0).random(windows.shape) < rate
        errors.append(abs(impute(np.where(is_gap, np.nan, windows)) - windows)[is_gap].mean())
    return errors


def train_peer(model: SAITS | CSDI, values: np.ndarray, seconds: float) -> float:
    """Train on windows at random offsets, with a cosine decay. Return the time taken."""
    rng = np.random.default_rng(0)
    (group,) = model.optimizer.torch_optimizer.param_groups
    peak = group["lr"]
    start = time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        group["lr"] = peak * (1 + math.cos(math.pi * elapsed / seconds)) / 2
        windows = values[
            rng.integers(len(values) - WINDOW, size=(EPOCH_WINDOWS, 1)) + range(WINDOW)
        ]
        if isinstance(model, SAITS):  # It hides only a fifth of the values itself.
            rates = rng.uniform(-0.4, 0.5, (EPOCH_WINDOWS, 1, 1))
            windows[rng.random(windows.shape) < rates] = np.nan
        model.fit({"X": windows})
    return elapsed


def impute_with_peer(model: SAITS | CSDI, windows: np.ndarray, draw_count: int) -> np.ndarray:
    if isinstance(model, SAITS):
        return model.impute({"X": windows})
    return np.median(model.impute({"X": windows}, n_sampling_times=draw_count), axis=1)


def run_peer(name: str, values: np.ndarray, seconds: float, table: ResultTable) -> Result:
    create, candidates = PEERS[name]

    def validate(candidate: tuple) -> float:
        torch.manual_seed(0)
        model = create(*candidate)
        train_peer(model, values[:TRAINING_END], seconds / 8)
        validation = values[TRAINING_END : TRAINING_END + 24 * WINDOW]
        return sum(measure_errors(lambda x: impute_with_peer(model, x, 1), validation, 1))

    best = min(candidates, key=validate)
    torch.manual_seed(0)
    model = create(*best)
    elapsed = train_peer(model, values[:TRAINING_END], seconds)
    impute = partial(impute_with_peer, model, draw_count=CSDI_DRAWS)
    errors = measure_errors(impute, values[TEST_START:])
    return table.add_row(name, elapsed, errors, f"width {best[0]}, rate {best[1]}")


def run_backdrift(frame: pd.DataFrame, seconds: float, table: ResultTable) -> None:
    """Train with default settings. The time includes reading the data and the linear fit."""
    start = time.perf_counter()
    model = backdrift.train(frame[:TRAINING_END], time_column="date", minutes=seconds / 60)
    elapsed = time.perf_counter() - start

    def impute(windows: np.ndarray) -> np.ndarray:
        results = []
        for index, window in enumerate(windows):
            start = TEST_START + index % (len(windows) // MASK_COUNT) * WINDOW
            rows = frame[start : start + WINDOW].copy()
            rows.iloc[:, 1:] = window
            results.append(model.fill(rows).iloc[:, 1:].to_numpy())
        return np.stack(results)

    errors = measure_errors(impute, frame.iloc[TEST_START:, 1:].to_numpy())
    table.add_row("Backdrift", elapsed, errors, f"step {model.history.step}")


def interpolate_linearly(windows: np.ndarray) -> np.ndarray:
    return np.stack([pd.DataFrame(each).interpolate(limit_direction="both") for each in windows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with ETTh1.csv.gz")
    parser.add_argument("--seconds", type=float, nargs="+", default=[3, 12, 30, 175])
    parser.add_argument("--peer-seconds", type=float, default=180)
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=PEERS)
    arguments = parser.parse_args()
    logger.setLevel("WARNING")
    logger_creator.set_level("error")

    frame = pd.read_csv(arguments.data / "ETTh1.csv.gz", parse_dates=["date"])
    training = frame.iloc[:TRAINING_END, 1:]
    frame.iloc[:, 1:] = (frame.iloc[:, 1:] - training.mean()) / training.std()
    values = frame.iloc[:, 1:].to_numpy(np.float32)
    table = ResultTable("ETTh1", [f"MAE, {rate:.0%} missing" for rate in RATES], "Notes")
    table.add_row("linear", 0, measure_errors(interpolate_linearly, values[TEST_START:]), "")
    peers = {
        name: run_peer(name, values, arguments.peer_seconds, table) for name in arguments.peers
    }
    backdrift.train(frame[:500], time_column="date", steps=1)  # Imports are not timed.
    for seconds in arguments.seconds:
        run_backdrift(frame, seconds, table)
    for name, result in peers.items():
        table.print_speedups("Backdrift", name, result)


if __name__ == "__main__":
    main()
