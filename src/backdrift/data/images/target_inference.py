"""Choose the size, dtype and channels of a new model's images from the headers of its files."""

import math
import statistics

import numpy as np

from backdrift.data.arrays.layout import Layout
from backdrift.data.images.image_sources import ImageEntry
from backdrift.data.images.image_target import ImageTarget
from backdrift.data.images.rasters import COLOR_MODES, MULTICHANNEL, Header, PlaneGrouping
from backdrift.runtime.errors import require
from backdrift.runtime.logging import logger

MAX_UNSCALED_PIXELS = 128 * 128
DEFAULT_PIXELS = 64 * 64
MAX_INFERRED_CHANNEL_PLANES = 64


def group_training_planes(
    entries: list[ImageEntry], axes: str | None
) -> dict[Header, PlaneGrouping]:
    """Decide for each distinct header which plane axes are channels.

    Args:
        entries: The training files.
        axes: Uppercase letters for the axes of one example, such as ZYX. None infers them.
    """
    names = {entry.header: entry.name for entry in entries}
    groupings = {header: PlaneGrouping(header, header.plane_axes.count("C")) for header in names}
    if axes is not None:
        for header, name in names.items():
            has_sample_axis = header.sample_count > 1 and ("C" in axes or "S" in axes)
            axis_count = len(axes) - 2 - has_sample_axis
            file_axes = header.plane_axes + ("YXC" if header.sample_count > 1 else "YX")
            require(
                groupings[header].channel_axis_count <= axis_count <= len(header.plane_axes),
                f"`axes={axes!r}` does not fit {name}, whose axes are {file_axes}.",
            )
            groupings[header] = PlaneGrouping(header, axis_count)
        return groupings
    if all(grouping.example_count == 1 for grouping in groupings.values()):
        return groupings
    plane_counts = {math.prod(header.plane_shape) for header in names}
    if (
        len(entries) > 1
        and len(plane_counts) == 1
        and max(plane_counts) <= MAX_INFERRED_CHANNEL_PLANES
        and all(header.mode == "L" and not header.is_animation for header in names)
    ):
        logger.info(
            f"Each file's {max(plane_counts)} planes are the channels of one example. "
            "With `axes='YX'` or `axes='CYX'`, planes are separate examples."
        )
        return {header: PlaneGrouping(header, len(header.plane_axes)) for header in names}
    logger.info("Each frame or page is one example. With `axes='ZYX'`, they are channels.")
    return groupings


def choose_target(
    groupings: list[PlaneGrouping], size: tuple[int, int] | None, is_categorical: bool
) -> ImageTarget:
    """Choose the size, dtype and channels that suit the files.

    Args:
        groupings: One for each file.
        size: The height and width. None chooses them from the files' median area and aspect ratio.
        is_categorical: Whether the model treats pixel values as symbols.
    """
    size = size or _choose_size([grouping.header.size for grouping in groupings])
    distinct = set(groupings)
    headers = {grouping.example_header for grouping in distinct}
    dtypes = {header.dtype for header in headers}
    require(
        len({np.dtype(dtype).kind == "f" for dtype in dtypes}) == 1,
        "The images mix floating-point and integer values, which have no common scale.",
    )
    dtype = "uint8" if "uint8" in dtypes and not is_categorical else np.result_type(*dtypes).name
    palette = _find_shared_palette(headers) if is_categorical else None
    channel_axis = 2
    if palette is not None:
        channel_count = 1
    elif any(header.mode == MULTICHANNEL for header in headers):
        channel_counts = sorted({header.sample_count for header in headers})
        require(
            len(channel_counts) == 1,
            f"The images have different numbers of channels: {channel_counts}.",
        )
        channel_count = channel_counts[0]
        if any(grouping.channel_plane_count > 1 for grouping in distinct):
            channel_axis = 0
    else:
        has_alpha = all(header.has_alpha for header in headers)
        channel_count = (3 if any(header.has_color for header in headers) else 1) + has_alpha
        if len({(header.dtype, header.has_color, header.has_alpha) for header in headers}) > 1:
            mode = f"{8 * np.dtype(dtype).itemsize}-bit {COLOR_MODES[channel_count]}"
            rule = "" if has_alpha else " Transparent parts become white."
            logger.info(f"The images differ in mode, so all become {mode}.{rule}")
    if channel_count == 1:
        layout = Layout(size, dtype, 2)
    else:
        shape = (channel_count, *size) if channel_axis == 0 else (*size, channel_count)
        layout = Layout(shape, dtype, 2, channel_axis)
    return ImageTarget(layout, 255 if dtype == "uint8" else None, is_categorical, palette)


def _choose_size(sizes: list[tuple[int, int]]) -> tuple[int, int]:
    aspect = statistics.median_low(width / height for height, width in sizes)
    height = math.sqrt(statistics.median_low(map(math.prod, sizes)) / aspect)
    width = aspect * height
    scale = (DEFAULT_PIXELS / (height * width)) ** 0.5
    if scale >= 1 or (len(set(sizes)) == 1 and math.prod(sizes[0]) <= MAX_UNSCALED_PIXELS):
        scale = 1
    return max(1, round(height * scale)), max(1, round(width * scale))


def _find_shared_palette(headers: set[Header]) -> bytes | None:
    """Return the palette in which an index has one color for all images, if there is one."""
    palettes = [header.palette for header in headers if header.palette is not None]
    if not palettes or any(header.mode not in ("P", "L") for header in headers):
        return None
    longest = max(palettes, key=lambda palette: (len(palette), palette))
    # Beside a gray palette, the values of a gray image are intensities and not indices.
    is_gray = longest[0::4] == longest[1::4] == longest[2::4]
    if is_gray and len(palettes) < len(headers):
        return None
    return longest if all(map(longest.startswith, palettes)) else None
