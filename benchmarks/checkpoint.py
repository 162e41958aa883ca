"""Check scores and samples of google/ddpm-cifar10-32 against the full sum and against diffusers.

python benchmarks/checkpoint.py CIFAR10_TEST_IMAGES.npz
"""

import argparse
from time import perf_counter

import numpy as np
import torch
from diffusers import DDIMPipeline, DDPMPipeline
from torch import Tensor

import backdrift
from backdrift import Model
from backdrift.runtime.randomness import RandomStream

MODEL_NAME = "google/ddpm-cifar10-32"
STEPS = 20
REPEATS = 16


class TorchNoise(RandomStream):
    """Draws what a diffusers pipeline draws from the same seed."""

    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)

    def normal(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self.generator).to(like)


def compare_samples(model: Model) -> None:
    ddpm = DDPMPipeline.from_pretrained(MODEL_NAME, use_safetensors=True)
    ddim = DDIMPipeline(ddpm.unet, ddpm.scheduler)
    # Like ours, this recomputes ε from the clipped x̂_0.
    pipelines = {"ancestral": (ddpm, {}), "ddim": (ddim, {"use_clipped_model_output": True})}
    for sampler, (pipeline, options) in pipelines.items():
        pipeline.set_progress_bar_config(disable=True)
        generator = torch.Generator().manual_seed(0)
        expected = pipeline(
            4, generator, num_inference_steps=STEPS, output_type="np", **options
        ).images
        shared_options = {"timesteps": pipeline.scheduler.timesteps, "seed": TorchNoise(0)}
        actual = model.process.sample(
            model.network, (4, 3, 32, 32), sampler=sampler, **shared_options
        )
        difference = np.abs(model.codec.decode(actual) - (255 * expected).round()).max()
        print(f"{sampler}, {STEPS} steps: at most {difference:.0f} grey levels from diffusers")


def compare_scores(model: Model, images: np.ndarray) -> None:
    start = perf_counter()
    exact = model.score(images[:2], exact=True)
    print(f"Exact: {(perf_counter() - start) / 2:.1f} s an image")
    for index, (bits, error) in enumerate(
        zip(exact.per_example, exact.per_example_stderr, strict=True)
    ):
        scores = [model.score(images[[index]], seed=seed) for seed in range(REPEATS)]
        estimates = np.array([score.bits_per_dim for score in scores])
        spread = estimates.std(ddof=1)
        print(
            f"Image {index}: exact {bits:.3f} ± {error:.3f}; {REPEATS} estimates average "
            f"{estimates.mean():.3f} ± {spread / REPEATS**0.5:.3f}, spread by {spread:.3f} and "
            f"report {np.mean([score.stderr for score in scores]):.3f}"
        )
    start = perf_counter()
    score = model.score(images)
    print(score, f"{(perf_counter() - start) / len(images):.2f} s an image", sep="\n")
    errors = score.per_example_stderr
    print(f"One image's standard error: mean {errors.mean():.3f}, largest {errors.max():.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("images")
    model = backdrift.load(MODEL_NAME)
    images = model.modality.read(parser.parse_args().images).values
    compare_samples(model)
    compare_scores(model, images)


if __name__ == "__main__":
    main()
