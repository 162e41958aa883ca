"""The mean and the uncertainty of several draws for each condition."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
lazy from matplotlib import colormaps

from backdrift.data.images.rasters import cast_values
from backdrift.modalities.arrays import writing
from backdrift.modalities.arrays.codec import ArrayCodec
from backdrift.modalities.arrays.filled_images import write_files
from backdrift.modalities.arrays.images import create_image_target
from backdrift.runtime.errors import require

MAP_QUANTILE = 0.995


class Summary(NamedTuple):
    """The mean and the standard deviation of the draws, in the data's units.

    Each has shape (conditions, ...), or is a list if images differ in size.
    """

    mean: np.ndarray | list[np.ndarray]
    std: np.ndarray | list[np.ndarray]


def iterate_moments(
    parts: Iterable[np.ndarray], draw_count: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the mean and the standard deviation of each `draw_count` consecutive samples."""
    seen_count = 0
    for part in parts:
        for sample in np.asarray(part):
            if not seen_count:
                origin = sample.astype(np.promote_types(sample.dtype, np.float32))
                total, squares = np.zeros((2, *origin.shape), origin.dtype)
            offset = sample - origin  # Sums about one draw avoid cancellation.
            total += offset
            squares += offset**2
            seen_count = (seen_count + 1) % draw_count
            if not seen_count:
                variance = squares / draw_count - (total / draw_count) ** 2
                yield origin + total / draw_count, np.sqrt(variance.clip(0))


def write_moments(
    codec: ArrayCodec,
    names: Sequence[str] | None,
    moments: Iterable[tuple[np.ndarray, np.ndarray]],
    path: Path,
) -> None:
    """Write an .npz file of `mean` and `std`; or, to a directory, images in mean/ and std/.

    Each standard deviation is a float32 TIFF file, with a color map of it as a PNG file.

    Args:
        names: A file name without a suffix for each condition, if they have any.
    """
    if not path.is_dir():
        means, stds = zip(*moments, strict=True)
        require(
            len({mean.shape for mean in means}) == 1,
            "An .npz file cannot hold images of several sizes. Write to a directory.",
        )
        with path.open("wb") as file:
            np.savez(file, mean=np.stack(means), std=np.stack(stds))
        return
    axes = create_image_target(codec).axes
    for index, (mean, std) in enumerate(moments):
        stem = f"{index:05}" if names is None else names[index]
        images = {"mean": cast_values(mean, codec.layout.dtype), "std": std.astype(np.float32)}
        for directory, image in images.items():
            write_files(writing.name_images(codec, image[None], [f"{directory}/{stem}"]), path)
        Image.fromarray(color_uncertainty(axes.to_pixels(std))).save(path / "std" / f"{stem}.png")


def color_uncertainty(std: np.ndarray) -> np.ndarray:
    """Map (height, width, channels) to RGB: black at 0, and yellow at this image's largest."""
    magnitude = np.sqrt(np.square(std).mean(2))
    scale = np.quantile(magnitude, MAP_QUANTILE) or 1
    return np.asarray(colormaps["inferno"](magnitude / scale, bytes=True)[..., :3])
