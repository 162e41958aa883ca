"""The size, channels and units of the images that a model takes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image

from backdrift.data.arrays.layout import Layout
from backdrift.data.images.rasters import COLOR_MODES, Header, ImageAxes, PlaneGrouping
from backdrift.runtime.errors import InputError

MAX_LABEL_COLORS = 256


@dataclass(frozen=True)
class ImageTarget:
    """The images that a model takes.

    Attributes:
        white_level: The model's value for white, or None if its values are not intensities.
        is_categorical: Whether values are symbols, which must not be interpolated.
        palette: Four RGBA bytes for each index, if the model's values are palette indices.
        ignores_profiles: Whether pixels are read without conversion to sRGB.
    """

    layout: Layout
    white_level: float | None = None
    is_categorical: bool = False
    palette: bytes | None = None
    ignores_profiles: bool = False

    @cached_property
    def channel_count(self) -> int:
        return self.layout.network_shape[0]

    @cached_property
    def size(self) -> tuple[int, int]:
        _, height, width = self.layout.network_shape
        return height, width

    @cached_property
    def axes(self) -> ImageAxes:
        return ImageAxes.from_layout(self.layout)

    def group_planes(self, header: Header) -> PlaneGrouping:
        """Use as many of a file's plane axes as channels as the model has channels for."""
        named_count = header.plane_axes.count("C")
        if self.layout.channel_axis != 2 or not self.is_color:
            for axis_count in range(named_count, len(header.plane_axes) + 1):
                grouping = PlaneGrouping(header, axis_count)
                if grouping.example_header.sample_count == self.channel_count:
                    return grouping
        return PlaneGrouping(header, named_count)

    @property
    def is_color(self) -> bool:
        """Whether the channels are gray or RGB with optional alpha, which only comes last."""
        has_alpha = self.channel_count in (2, 4) and self.layout.channel_axis == 2
        return has_alpha or self.channel_count in (1, 3)

    @property
    def channels_last(self) -> bool | None:
        """Whether a 3-D TIFF array without axis names is YXC, or None if its shape decides."""
        if self.layout.channel_axis != 2:
            return False
        return None if self.is_color else True

    def is_label_map(self, pixels: np.ndarray) -> bool:
        """Return whether pixels of shape (height, width, channels) must keep their exact values."""
        if not self.is_categorical or pixels.dtype != np.uint8 or pixels.shape[2] not in (3, 4):
            return self.is_categorical
        return Image.fromarray(pixels).getcolors(MAX_LABEL_COLORS) is not None

    def match_axes(self, shape: tuple[int, ...]) -> ImageAxes | None:
        """Return the likeliest axis order in which `shape` is an image for the model, if any."""
        candidates = [self.axes]
        for channel_count in (self.channel_count, *(COLOR_MODES if self.is_color else ())):
            candidates.append(ImageAxes((0, 1), (channel_count,)))
            if channel_count == self.channel_count:
                candidates.append(ImageAxes((1, 2), (channel_count,)))
        if self.is_color:
            candidates.append(ImageAxes.from_channel_count(1))
        for axes in candidates:
            if len(shape) == 2 + len(axes.channel_shape):
                size = tuple(shape[axis] for axis in axes.position_axes)
                if axes.get_shape(size) == shape:
                    return axes
        return None

    def get_sample_axes(self, samples: np.ndarray) -> ImageAxes:
        """Return the axis order of samples, or of images that `fill` kept at their own shape."""
        axes = self.match_axes(samples.shape[1:])
        if axes is None:
            raise InputError(
                f"`samples` has shape {samples.shape}, so it is not a stack of "
                f"{self.layout.describe()}."
            )
        return axes
