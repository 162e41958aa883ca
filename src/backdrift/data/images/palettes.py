"""Convert between colors and palette indices. A palette has four RGBA bytes for each index."""

import numpy as np

from backdrift.data.images.rasters import cast_values
from backdrift.runtime.errors import require

MAX_COLORS_PER_CHUNK = 4096


def get_palette_colors(palette: bytes) -> np.ndarray:
    """Return RGBA colors of shape (256, 4). Indices past the palette's end are black."""
    padding = b"\0\0\0\xff" * (256 - len(palette) // 4)
    return np.frombuffer(palette + padding, np.uint8).reshape(256, 4)


def map_indices(indices: np.ndarray, palette: bytes | None, output: bytes | None) -> np.ndarray:
    """Return the indices of the same colors in the `output` palette."""
    if palette is None or output is None:
        return indices
    colors = get_palette_colors(palette)[:, :3]
    used = np.unique(indices)
    is_listed = used.max() < len(output) // 4
    if is_listed and (colors[used] == get_palette_colors(output)[used, :3]).all():
        return indices
    return find_exact_indices(colors[indices[..., 0]], output)


def find_exact_indices(color: np.ndarray, palette: bytes) -> np.ndarray:
    """Return the palette index of each RGB pixel, or refuse a color that has none."""
    indices = find_nearest_indices(cast_values(color, "uint8"), palette)
    missing = color[(get_palette_colors(palette)[indices[..., 0], :3] != color).any(axis=2)]
    require(
        not len(missing),
        f"The color {missing[:1].tolist()} is not in the palettes of both the model and the image.",
    )
    return indices


def find_nearest_indices(color: np.ndarray, palette: bytes) -> np.ndarray:
    """Return the index of the nearest palette entry for each uint8 RGB or RGBA pixel."""
    channel_count = color.shape[2]
    entries = get_palette_colors(palette)[: len(palette) // 4, :channel_count].astype(np.int32)
    packed = np.zeros((*color.shape[:2], 4), np.uint8)
    packed[..., :channel_count] = color
    codes, inverse = np.unique(packed.view(np.uint32), return_inverse=True)
    distinct = codes.view(np.uint8).reshape(-1, 4)[:, :channel_count]
    nearest = [
        np.square(chunk[:, None] - entries).sum(axis=2).argmin(axis=1)
        for chunk in np.array_split(distinct, 1 + len(distinct) // MAX_COLORS_PER_CHUNK)
    ]
    return np.concatenate(nearest).astype(np.uint8)[inverse]
