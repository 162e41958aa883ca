"""Edit, invert and interpolate arrays with a Gaussian model."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from backdrift import gaussian
from backdrift.data.dataset import Values, iterate_chunks
from backdrift.modalities.arrays.codec import ArrayCodec
from backdrift.runtime.errors import InputError, require
from backdrift.runtime.randomness import RandomStream
from backdrift.sampling.pipeline import SamplingPipeline


def edit_examples(pipeline: SamplingPipeline, values: Values, strength: float) -> np.ndarray:
    """Noise examples up to `strength`, from 0 to 1, and denoise them again."""
    codec, process = _get_gaussian_parts(pipeline, "edit")
    config = pipeline.sampler_config
    steps = config.steps
    guidance = 1.0 if config.guidance is None else config.guidance
    if steps is None:
        raise InputError("`steps` must be a number, not None.")

    def edit_batch(rows: slice) -> Tensor:
        x = codec.encode(values[rows]).to(pipeline.device)
        condition = pipeline.select_condition(rows, len(values))
        denoiser = process.create_guided_denoiser(pipeline.network, condition, guidance)
        rng = RandomStream(pipeline.seed, "edit", first=rows.start)
        return gaussian.edit(process, denoiser, x, strength, steps=steps, seed=rng).cpu()

    edited = torch.cat(list(pipeline.map_batches(edit_batch, len(values), "Editing")))
    return _cover_values(codec, values).decode(edited)


def invert_examples(pipeline: SamplingPipeline, values: Values) -> Tensor:
    """Return the x_T from which the pipeline's sampler gives these examples."""
    codec, process = _get_gaussian_parts(pipeline, "invert")
    steps = pipeline.sampler_config.steps
    sampler = pipeline.sampler_config.sampler or "multistep"
    if steps is None or not isinstance(sampler, str):
        raise InputError(
            f"Inversion needs a number of `steps` and a named `sampler`, not {sampler}."
        )

    def invert_batch(rows: slice) -> Tensor:
        x = codec.encode(values[rows]).to(pipeline.device)
        condition = pipeline.select_condition(rows, len(values))
        noise = gaussian.invert(
            process, pipeline.network, x, condition, steps=steps, sampler=sampler
        )
        return noise.cpu()

    return torch.cat(list(pipeline.map_batches(invert_batch, len(values), "Inverting")))


def interpolate_examples(
    pipeline: SamplingPipeline, first: Values, second: Values, count: int
) -> np.ndarray:
    """Return `count` examples from `first` to `second`, by spherical interpolation of their x_T."""
    codec, _ = _get_gaussian_parts(pipeline, "interpolate")
    require(
        len(first) == len(second) == 1,
        f"`first` and `second` must hold one example each, not {len(first)} and {len(second)}.",
    )
    start, end = (invert_examples(pipeline, values)[0] for values in (first, second))
    noise = gaussian.slerp(start, end, torch.linspace(0, 1, count))
    path = replace(pipeline, noise=noise).generate(count)
    return _cover_values(_cover_values(codec, first), second).decode(path)


def _get_gaussian_parts(
    pipeline: SamplingPipeline, operation: str
) -> tuple[ArrayCodec, gaussian.GaussianDiffusion]:
    codec = pipeline.codec
    process = pipeline.process
    if not (isinstance(codec, ArrayCodec) and isinstance(process, gaussian.GaussianDiffusion)):
        raise InputError(f"`{operation}` needs a Gaussian model of images or arrays.")
    return codec, process


def _cover_values(codec: ArrayCodec, values: Values) -> ArrayCodec:
    """Return the codec whose decoded range includes `values`."""
    for chunk in iterate_chunks(values):
        codec = codec.extend_range(chunk, np.zeros(chunk.shape, bool))
    return codec
