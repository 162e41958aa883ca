"""Train each kernel for the same time on Fashion-MNIST at 16 grey levels; score it and draw it.

python benchmarks/image_kernels.py [--minutes 1.5] [--picture kernels.png]
"""

import argparse

import fashion
import numpy as np

import backdrift
from backdrift.data.images.pictures import draw_grid
from backdrift.runtime.logging import logger

KERNELS = "uniform", "absorbing", "ordinal", "embedding"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=1.5)
    parser.add_argument("--picture", default="kernels.png")
    arguments = parser.parse_args()
    logger.setLevel("WARNING")
    train, test = (fashion.read_split(split)[0] // 16 for split in ("train", "test"))
    print("| Kernel | Steps | Bits/pixel |\n|---|---|---|")
    rows = []
    for kernel in KERNELS:
        model = backdrift.train(train, process=kernel, minutes=arguments.minutes)
        score = model.score(test[:200])
        steps = model.history.step
        print(f"| {kernel} | {steps} | {score.bits_per_dim:.2f} ± {score.stderr:.2f} |", flush=True)
        rows.append(17 * model.sample(12, seed=0))
    draw_grid(np.concatenate(rows)[:, None], 12).save(arguments.picture)


if __name__ == "__main__":
    main()
