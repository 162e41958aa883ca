"""Compare the default bound with the entropy of independent draws from known distributions.

Each model trains on 4,000 examples, and scores fresh ones that hold 64,000 values in all.

    python benchmarks/entropy.py [--steps N] [--shapes 1 16 8x8]
"""

import argparse
import math

import numpy as np

import backdrift
from backdrift.runtime.logging import logger

DISTRIBUTIONS = {
    "coins, as 0.0 and 1.0": (lambda rng, shape: rng.integers(0, 2, shape).astype(float), 1.0),
    "six-sided dice": (lambda rng, shape: rng.integers(1, 7, shape), math.log2(6)),
    "100-sided dice": (lambda rng, shape: rng.integers(1, 101, shape), math.log2(100)),
    "standard normal": (
        lambda rng, shape: rng.normal(size=shape),
        math.log2(2 * math.pi * math.e) / 2,
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, help="By default, train's own budget.")
    parser.add_argument("--shapes", nargs="+", default=["1", "16", "8x8"])
    arguments = parser.parse_args()
    logger.setLevel("WARNING")
    print("| Data | Entropy |", " | ".join(arguments.shapes), "|")
    print("|---" * (2 + len(arguments.shapes)) + "|")
    for name, (draw, entropy) in DISTRIBUTIONS.items():
        cells = []
        for shape in (tuple(map(int, text.split("x"))) for text in arguments.shapes):
            rng = np.random.default_rng(0)
            model = backdrift.train(draw(rng, (4000, *shape)), steps=arguments.steps)
            score = model.score(draw(rng, (64_000 // math.prod(shape), *shape)))
            cells.append(f"{score.bits_per_dim:.3f} ± {score.stderr:.3f}")
        print(f"| {name} | {entropy:.3f} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
