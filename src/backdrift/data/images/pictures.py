"""Draw 8-bit samples as PIL images, for display."""

import math

import numpy as np
from PIL import Image

MAX_ENLARGED_SIDE = 64
GRID_PADDING = 2


def to_image(pixels: np.ndarray) -> Image.Image:
    """Convert uint8 pixels of shape (channels, height, width) to an L, LA, RGB or RGBA image."""
    return Image.fromarray(pixels[0] if len(pixels) == 1 else np.moveaxis(pixels, 0, 2))


def draw_grid(images: np.ndarray, column_count: int | None = None) -> Image.Image:
    """Tile images on a white background, and enlarge small ones by an integer factor.

    Args:
        images: uint8, shape (count, channels, height, width).
        column_count: By default the grid is about square.
    """
    count, _, height, width = images.shape
    column_count = column_count or math.ceil(math.sqrt(count))
    row_count = math.ceil(count / column_count)
    zoom = max(1, MAX_ENLARGED_SIDE // max(height, width))
    cell_width = zoom * width + GRID_PADDING
    cell_height = zoom * height + GRID_PADDING
    tiles = [to_image(pixels) for pixels in images]
    size = (column_count * cell_width + GRID_PADDING, row_count * cell_height + GRID_PADDING)
    grid = Image.new(tiles[0].mode, size, "white")
    for index, tile in enumerate(tiles):
        row, column = divmod(index, column_count)
        enlarged = tile.resize((zoom * width, zoom * height), Image.Resampling.NEAREST)
        grid.paste(enlarged, (column * cell_width + GRID_PADDING, row * cell_height + GRID_PADDING))
    return grid
