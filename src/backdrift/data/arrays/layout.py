"""How the axes of the user's examples map to the channels-first form that networks take."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from backdrift.data.arrays.axes import infer_position_axes, parse_axes
from backdrift.runtime.errors import require

MAX_VALUES = 2**22
"""The maximum value count of one example: a 1024×1024 image with four channels."""


@dataclass(frozen=True)
class Layout:
    """The shape and dtype of one example.

    Attributes:
        axis_count: How many axes are positions: 2 for an image, 1 for a signal, 0 for a vector.
        channel_axis: Which axis of the example counts channels, if any does.
        position_axes: The position axes in the network's order, where `channel_axis` cannot
            describe the example. All other axes are then merged into channels.
    """

    shape: tuple[int, ...]
    dtype: str
    axis_count: int
    channel_axis: int | None = None
    position_axes: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        require(
            0 < math.prod(self.shape) <= MAX_VALUES,
            f"An example must hold 1 to {MAX_VALUES:,} values, but these have shape "
            f"{self.shape}. Large images can be scaled down with `size`.",
        )

    @classmethod
    def from_values(
        cls, values: np.ndarray, is_image: bool = False, axes: str | None = None
    ) -> Self:
        """Return the layout of an array's examples.

        Args:
            values: Shape (examples, ...).
            is_image: Whether the examples are known to be images.
            axes: One letter for each axis of an example; by default inferred from `values`.
        """
        shape = values.shape[1:]
        dtype = values.dtype.name
        positions = (
            infer_position_axes(values, is_image) if axes is None else parse_axes(axes, shape)
        )
        require(
            len(positions) == 2 or not is_image,
            f"`axes={axes!r}` does not describe images, which `size` and `kind='images'` require.",
        )
        return cls.from_positions(shape, dtype, positions)

    @classmethod
    def from_positions(
        cls, shape: tuple[int, ...], dtype: str, positions: tuple[int, ...], side: int | None = None
    ) -> Self:
        """Return the layout with these position axes; with `side`, each has that length."""
        shape = tuple(side if side and i in positions else size for i, size in enumerate(shape))
        channels = [axis for axis in range(len(shape)) if axis not in positions]
        if len(channels) > 1 or list(positions) != sorted(positions):
            return cls(shape, dtype, len(positions), position_axes=positions)
        return cls(shape, dtype, len(positions), channels[0] if channels and positions else None)

    @property
    def is_image(self) -> bool:
        return self.axis_count == 2

    @property
    def network_shape(self) -> tuple[int, ...]:
        """The shape (channels, *positions). Each entry of a vector is a channel."""
        sides = [self.shape[axis] for axis in self.get_position_axes()]
        return math.prod(self.shape) // math.prod(sides), *sides

    def get_position_axes(self) -> tuple[int, ...]:
        """Return an example's axes that are positions, in the network's order."""
        return tuple(self._axis_order[len(self.shape) - self.axis_count :])

    @property
    def _axis_order(self) -> list[int]:
        """An example's axes with the channels first."""
        indices = range(len(self.shape))
        if self.channel_axis is not None:
            return sorted(indices, key=lambda axis: axis != self.channel_axis)
        positions = self.position_axes or ()
        return [*(axis for axis in indices if axis not in positions), *positions]

    def with_size(self, size: tuple[int, int]) -> Layout:
        """Return the layout of the same images at another height and width."""
        sides = dict(zip(self._axis_order[-2:], size, strict=True))
        return replace(self, shape=tuple(sides.get(i, side) for i, side in enumerate(self.shape)))

    def to_network(self, values: np.ndarray) -> np.ndarray:
        """Convert (batch, *shape) to (batch, channels, *positions). Images may have any size."""
        moved = values.transpose(0, *(axis + 1 for axis in self._axis_order))
        split = moved.ndim - self.axis_count
        return moved.reshape(len(moved), math.prod(moved.shape[1:split]), *moved.shape[split:])

    def from_network(self, values: np.ndarray) -> np.ndarray:
        """Invert `to_network`, and return the user's dtype."""
        order = self._axis_order
        channel_shape = [self.shape[axis] for axis in order[: len(order) - self.axis_count]]
        moved = values.reshape(len(values), *channel_shape, *values.shape[2:])
        return np.ascontiguousarray(moved.transpose(0, *np.argsort(order) + 1), dtype=self.dtype)

    def describe(self) -> str:
        """Return a phrase such as "images of shape 8×8 (uint8)"."""
        kind = ("vectors", "signals", "images")[self.axis_count]
        return f"{kind} of shape {'×'.join(map(str, self.shape or (1,)))} ({self.dtype})"
