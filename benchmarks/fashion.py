"""Read Fashion-MNIST (Xiao et al. 2017, MIT licence), and write it as a directory of PNGs.

The source is a directory of the four original .gz files, such as Debian's dataset-fashion-mnist.

    python benchmarks/fashion.py OUTPUT_DIRECTORY [--source DIRECTORY]
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
from PIL import Image

DEFAULT_SOURCE = Path("/usr/share/datasets/fashion-mnist")
CLASSES = "t-shirt trouser pullover dress coat sandal shirt sneaker bag boot"


def read_split(split: str, source: Path = DEFAULT_SOURCE) -> tuple[np.ndarray, np.ndarray]:
    """Return the images and class names of the "train" or the "test" split."""
    prefix = {"train": "train", "test": "t10k"}[split]

    def read_bytes(name: str, header_size: int) -> np.ndarray:
        content = gzip.decompress((source / f"{prefix}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_size).copy()

    names = np.array(CLASSES.split())
    return read_bytes("images-idx3", 16).reshape(-1, 28, 28), names[read_bytes("labels-idx1", 8)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--source", type=Path, default=DEFAULT_SOURCE)
    arguments = parser.parse_args()
    for split in ("train", "test"):
        for index, (image, name) in enumerate(
            zip(*read_split(split, arguments.source), strict=True)
        ):
            directory = arguments.output_directory / split / name
            directory.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(directory / f"{index:05}.png")


if __name__ == "__main__":
    main()
