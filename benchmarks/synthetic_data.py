"""Write random data of each kind, for benchmarks of time and memory that need no real data."""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

RNG = np.random.default_rng(0)
LETTERS = np.frombuffer(b"abcdefghijklmnopqrstuvwxyz", np.uint8)


def write_jpegs(path: Path, count: int, side: int = 128) -> Path:
    """Write images in two classes."""
    for index in range(count):
        class_directory = path / f"class_{index % 2}"
        class_directory.mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(RNG.integers(0, 256, (8, 8, 3), np.uint8))
        coarse.resize((side, side)).save(class_directory / f"{index}.jpg")
    return path


def write_pixels(path: Path, count: int) -> Path:
    return _save_array(path, RNG.integers(0, 256, (count, 32, 32, 3), np.uint8))


def write_signals(path: Path, count: int) -> Path:
    return _save_array(path, RNG.normal(size=(count, 256)).cumsum(1).astype(np.float32))


def write_vectors(path: Path, count: int) -> Path:
    return _save_array(path, RNG.normal(size=(count, 8)))


def write_text(path: Path, count: int) -> Path:
    symbols = RNG.choice(np.append(LETTERS, list(b"    \n")).astype(np.uint8), count)
    path.with_suffix(".txt").write_bytes(symbols.tobytes())
    return path.with_suffix(".txt")


def write_lines(path: Path, count: int) -> Path:
    words = (RNG.choice(LETTERS, size).tobytes() for size in RNG.integers(3, 12, count))
    path.with_suffix(".txt").write_bytes(b"\n".join(words))
    return path.with_suffix(".txt")


def write_table(path: Path, count: int) -> Path:
    rows = pd.DataFrame(RNG.integers(0, 500, (count, 10), np.int16), columns=list("abcdefghij"))
    rows[list("fghij")] %= 7
    rows.to_csv(path.with_suffix(".csv"), index=False)
    return path.with_suffix(".csv")


def _save_array(path: Path, values: np.ndarray) -> Path:
    np.save(path.with_suffix(".npy"), values)
    return path.with_suffix(".npy")
