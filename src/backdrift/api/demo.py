"""Train on scikit-learn's handwritten digits, and draw the result."""

from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits

from backdrift.api.training import train
from backdrift.serialization.output import write_atomically


def demo(
    out: str | Path = "backdrift-demo", *, steps: int = 1500, device: str | None = None
) -> list[Path]:
    """Train a small model in `out`; return the paths of a sample grid and a denoising animation."""
    digits = load_digits()
    images = digits.images.astype(np.uint8)
    model = train(images, out, labels=digits.target, steps=steps, device=device)
    rows = torch.arange(10, device=model.device).repeat_interleave(10)
    shape = (len(rows), *model.codec.encoded_shape)
    states = model.process.trajectory(model.network, shape, condition=rows, steps=40, seed=0)
    frames = [model.picture(model.codec.decode(state)) for state in states]
    grid, animation = (Path(out).expanduser() / name for name in ("samples.png", "denoising.gif"))
    with write_atomically(grid) as temporary_path:
        frames[-1].save(temporary_path)
    durations = [100] * (len(frames) - 1) + [2000]
    with write_atomically(animation) as temporary_path:
        frames[0].save(temporary_path, append_images=frames[1:], duration=durations, loop=0)
    return [grid, animation]
