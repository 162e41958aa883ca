"""Parse the `axes` setting, or infer the channel axis of examples from their shape and values."""

import numpy as np

from backdrift.data.dataset import sample_examples
from backdrift.runtime.errors import InputError, require

MAX_COLOR_CHANNELS = 4
MAX_NARROW_SIDE = 16
MIN_SIGNAL_ASPECT = 8
MIN_AMBIGUOUS_ASPECT = 3
MIN_SIGNAL_LENGTH = 32
MAX_INSPECTED_VALUES = 2**20
MIN_INSPECTED_EXAMPLES = 8

MIN_CORRELATION = 0.3
"""Adjacent entries that correlate at least this much make an axis smooth."""

MIN_STD_RATIO = 30
MIN_MEAN_DISTANCE = 10
"""Adjacent slices differ in units past this ratio of stds, or this many stds between means."""

_SYNONYMS = str.maketrans("HWDL", "YXZT")
_LETTERS = "CSTZYX"


def parse_axes(axes: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the indices of an example's position axes. All other axes are channels.

    Args:
        axes: One letter for each axis, such as TC or zyx, optionally after N for the examples.
        shape: The shape of one example.
    """
    letters = axes.strip().upper().translate(_SYNONYMS)
    letters = letters[1:] if letters.startswith(("N", "B")) else letters
    require(
        set(letters) <= set(_LETTERS) and len(set(letters)) == len(letters),
        f"`axes={axes!r}` must use each of C, T, Z, Y (or H) and X (or W) at most once.",
    )
    require(
        len(letters) == len(shape),
        f"`axes={axes!r}` names {len(letters)} axes, but one example has shape {shape}.",
    )
    if {"Y", "X"} <= set(letters):
        return letters.index("Y"), letters.index("X")
    positions = tuple(index for index, letter in enumerate(letters) if letter not in "CS")
    require(
        len(positions) == 1 or len(shape) <= 1,
        f"`axes={axes!r}` must name both Y and X for images, or one axis besides C for signals.",
    )
    return positions


def infer_position_axes(values: np.ndarray, is_image: bool) -> tuple[int, ...]:
    """Return the indices of an example's position axes, or ask for `axes` if they are ambiguous.

    Args:
        values: Shape (examples, ...).
        is_image: Whether the examples are known to be images.
    """
    shape = values.shape[1:]
    require(
        len(shape) >= 2 or not is_image,
        f"An array of shape {values.shape} is not a stack of images (NHW or NHWC).",
    )
    match len(shape):
        case 0:
            return ()
        case 1:
            return (0,) if shape[0] >= MIN_SIGNAL_LENGTH and _is_signal(values) else ()
        case 2:
            channel_axis = None if is_image else _infer_signal_channel_axis(values)
        case 3:
            channel_axis = _infer_image_channel_axis(values)
        case _:
            raise _create_ambiguity_error(shape, "such as CZYX or TYXC")
    return tuple(axis for axis in range(len(shape)) if axis != channel_axis)


def _is_signal(values: np.ndarray) -> bool:
    sample = _sample_examples(values)
    # Without the mean, because the peaks of a spectrum are no change of units.
    centered = sample - sample.mean(0)
    return _correlate_neighbors(sample, 0) > MIN_CORRELATION and not _changes_units(centered, 0)


def _infer_signal_channel_axis(values: np.ndarray) -> int | None:
    """Return the channel axis of two-dimensional examples, or None if they are images."""
    shape = values.shape[1:]
    is_narrow = min(shape) <= MAX_NARROW_SIDE
    aspect = max(shape) / min(shape)
    if is_narrow and (aspect >= MIN_SIGNAL_ASPECT or min(shape) == 1):
        return int(np.argmin(shape))
    if values.dtype.name in ("uint8", "bool"):
        return None
    sample = _sample_examples(values)
    if (axis := _find_axis_of_units(sample)) is not None:
        return axis
    if aspect == 1:
        return None
    if (axis := _find_uncorrelated_axis(sample)) is not None:
        return axis
    lower, higher = sorted(_correlate_neighbors(sample, axis) for axis in range(2))
    if not is_narrow or aspect < MIN_AMBIGUOUS_ASPECT or lower > max(MIN_CORRELATION, higher / 2):
        return None
    raise _create_ambiguity_error(shape, "TC or CT for signals, or YX for images")


def _infer_image_channel_axis(values: np.ndarray) -> int:
    shape = values.shape[1:]
    first, middle, last = shape
    if last <= MAX_COLOR_CHANNELS:
        return 2
    if first <= MAX_COLOR_CHANNELS:
        return 0
    sample = _sample_examples(values)
    for find_axis in (_find_axis_of_units, _find_uncorrelated_axis):
        if (axis := find_axis(sample)) in (0, 2):
            return axis
    if middle == last != first:
        return 0
    if first == middle != last or last < min(first, middle):
        return 2
    if 2 * first <= min(middle, last):
        return 0
    raise _create_ambiguity_error(shape, "YXC, CYX or ZYX")


def _create_ambiguity_error(shape: tuple[int, ...], choices: str) -> InputError:
    return InputError(
        f"Cannot infer which axes of examples of shape {shape} are channels. "
        f"Name them with `axes`: {choices}."
    )


def _sample_examples(values: np.ndarray) -> np.ndarray:
    count = max(MIN_INSPECTED_EXAMPLES, MAX_INSPECTED_VALUES // values[0].size)
    return sample_examples(values, count).astype(np.float64)


def _find_axis_of_units(sample: np.ndarray) -> int | None:
    """Return the only axis along which the units change, if there is exactly one."""
    axes = [axis for axis in range(sample.ndim - 1) if _changes_units(sample, axis)]
    return axes[0] if len(axes) == 1 else None


def _find_uncorrelated_axis(sample: np.ndarray) -> int | None:
    """Return any axis whose adjacent entries correlate far less than those of all others."""
    correlations = [_correlate_neighbors(sample, axis) for axis in range(sample.ndim - 1)]
    lowest, second, *_ = sorted(correlations)
    is_clear = second > MIN_CORRELATION and lowest < second / 3
    return correlations.index(lowest) if is_clear else None


def _changes_units(sample: np.ndarray, axis: int) -> bool:
    """Return whether two adjacent slices along an example's axis have unrelated scales."""
    slices = np.moveaxis(sample, axis + 1, 0).reshape(sample.shape[axis + 1], -1)
    # A slice that mostly holds one value is a background or a boundary, and shows no scale.
    lower, upper = np.quantile(slices, [0.25, 0.75], axis=1)
    slices = slices[upper > lower]
    stds = slices.std(1)
    larger = np.maximum(stds[1:], stds[:-1])
    differs_in_std = larger > MIN_STD_RATIO * np.minimum(stds[1:], stds[:-1])
    differs_in_mean = np.abs(np.diff(slices.mean(1))) > MIN_MEAN_DISTANCE * larger
    return bool((differs_in_std | differs_in_mean).any())


def _correlate_neighbors(sample: np.ndarray, axis: int) -> float:
    """Return the mean correlation, over examples, of adjacent entries along an example's axis."""
    centered = np.moveaxis(sample - sample.mean(0), axis + 1, 1)
    stds = centered.std(0)
    covariances = (centered[:, 1:] * centered[:, :-1]).mean(0)
    products = stds[1:] * stds[:-1]
    varies = products > 0
    return float((covariances[varies] / products[varies]).mean()) if varies.any() else 0.0
