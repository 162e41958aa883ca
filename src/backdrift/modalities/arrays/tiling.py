"""Apply a network that was trained on crops to images of any size."""

from collections.abc import Collection
from itertools import batched, product

import torch
from torch import Tensor
from torch.nn import functional as F

from backdrift.conditioning import Condition, ConditionField, NetworkCondition
from backdrift.data.images.native_images import Size, list_tile_starts
from backdrift.network_protocol import Network, get_capabilities
from backdrift.runtime.errors import require

OVERLAP_FRACTION = 1 / 6
MAX_CPU_BATCH_PIXELS = 2**15
MAX_ACCELERATOR_BATCH_PIXELS = 2**20
MAX_SIZE_MISMATCH = 0.03


class TiledNetwork:
    """Calls a network on overlapping tiles, and blends its outputs (Bar-Tal et al. 2023).

    Every denoising step is blended, and all tiles share the noise, so no seam can form.

    Args:
        tile_size: That of the crops in training.
        alignment: Tiles start at multiples of it, as the crops did.
        image_names: The fields of the condition to cut into tiles too.
    """

    def __init__(
        self, network: Network, tile_size: Size, alignment: int, image_names: Collection[str]
    ) -> None:
        self.network = network
        self.tile_size = tile_size
        self.alignment = alignment
        self.image_names = image_names
        self.timeless = get_capabilities(network).timeless

    def __call__(self, x: Tensor, time: Tensor, condition: NetworkCondition | None) -> Tensor:
        """Return the output for `x`, shape (batch, channels, height, width); logits may follow."""
        rows, row_weights = self._plan_axis(x, axis=2)
        columns, column_weights = self._plan_axis(x, axis=3)
        max_pixels = MAX_CPU_BATCH_PIXELS if x.is_cpu else MAX_ACCELERATOR_BATCH_PIXELS
        tile_count = max(1, max_pixels // (len(x) * self.tile_size[0] * self.tile_size[1]))
        tiles = product(
            zip(rows, row_weights, strict=True), zip(columns, column_weights, strict=True)
        )
        result = None
        for group in batched(tiles, tile_count, strict=False):
            windows = [(row, column) for (row, _), (column, _) in group]
            outputs = self.network(
                _extract_tiles(x, windows),
                time.repeat(len(group)),
                self._extract_condition_tiles(condition, windows),
            ).float()
            if result is None:
                result = outputs.new_zeros(
                    len(x), outputs.shape[1], *x.shape[2:], *outputs.shape[4:]
                )
            for ((row, row_weight), (column, column_weight)), output in zip(
                group, torch.split(outputs, len(x)), strict=True
            ):
                weight = torch.outer(row_weight, column_weight)
                result[:, :, row, column].addcmul_(
                    output, weight.view(*weight.shape, *[1] * (output.ndim - 4))
                )
        assert result is not None
        return result

    def _plan_axis(self, x: Tensor, axis: int) -> tuple[list[slice], list[Tensor]]:
        """Return the tiles along an axis, and their weights, which sum to 1 at each position."""
        length = x.shape[axis]
        tile_length = min(self.tile_size[axis - 2], length)
        stride = round((1 - OVERLAP_FRACTION) * tile_length)
        stride = stride - stride % self.alignment or stride
        windows = [slice(s, s + tile_length) for s in list_tile_starts(length, tile_length, stride)]
        positions = torch.arange(tile_length, device=x.device) + 0.5
        # A network sees least at the edge of its input, so the weight falls to 0 there.
        ramp = torch.minimum(positions, positions.flip(0)) ** 2
        totals = torch.zeros(length, device=x.device)
        for window in windows:
            totals[window] += ramp
        return windows, [ramp / totals[window] for window in windows]

    def _extract_condition_tiles(
        self, condition: NetworkCondition | None, windows: list[tuple[slice, slice]]
    ) -> NetworkCondition | None:
        def repeat_rows(tensor: Tensor) -> Tensor:
            return torch.cat([tensor] * len(windows))

        if not isinstance(condition, Condition):
            return None if condition is None else repeat_rows(condition)
        return Condition(
            {
                name: ConditionField(
                    _extract_tiles(values, windows)
                    if name in self.image_names
                    else repeat_rows(values),
                    repeat_rows(present),
                )
                for name, (values, present) in condition.fields.items()
            }
        )


def find_condition_size(condition: Condition | None, image_names: Collection[str]) -> Size | None:
    """Return the size of the first of these fields that any example has."""
    fields = {} if condition is None else condition.fields
    for name in image_names:
        if name in fields and fields[name].present.any():
            return fields[name].values.shape[2], fields[name].values.shape[3]
    return None


def resize_condition(
    condition: Condition | None, image_names: Collection[str], size: Size
) -> Condition | None:
    """Give these fields exactly `size`, from which rounding may have left them a few pixels."""
    if condition is None:
        return None
    fields = dict(condition.fields)
    for name in fields.keys() & image_names:
        values, present = fields[name]
        if values.shape[2:] == size:
            continue
        mismatch = max(
            abs(own / side - 1) for own, side in zip(values.shape[2:], size, strict=True)
        )
        require(
            mismatch <= MAX_SIZE_MISMATCH or not present.any(),
            f"The condition {name!r} is for an image of {values.shape[2]}×{values.shape[3]}, "
            f"not {size[0]}×{size[1]}.",
        )
        fields[name] = ConditionField(F.interpolate(values, size, mode="bilinear"), present)
    return Condition(fields)


def _extract_tiles(images: Tensor, windows: list[tuple[slice, slice]]) -> Tensor:
    return torch.cat([images[:, :, row, column] for row, column in windows])
