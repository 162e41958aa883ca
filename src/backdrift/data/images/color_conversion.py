"""Convert an image to a model's channels, units and size, and generated pixels back."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from backdrift.data.images import color_profiles, palettes
from backdrift.data.images.image_target import ImageTarget
from backdrift.data.images.rasters import COLOR_MODES, MULTICHANNEL, Header, cast_values
from backdrift.data.images.resizing import resize_and_crop, resize_nearest
from backdrift.runtime.errors import InputError, require

MAX_12_BIT_VALUE = 4095
_INTEGER_WHITE_LEVELS = (255, MAX_12_BIT_VALUE, 65535)
_FLOAT_OVERSHOOT = 0.25
"""How far filtering may have pushed a floating-point image past black and white."""
_LUMA_WEIGHTS = np.array([19595, 38470, 7471], np.float32) / 65536
"""ITU-R 601, with Pillow's rounding."""


@dataclass(frozen=True)
class ColorConversion:
    """The pointwise map from one image's pixels to a model's channels and units.

    Attributes:
        gain: The factor from the image's units to the model's.
        uses_indices: Whether palette indices are the values, instead of their colors.
        icc_profile: The profile to convert from, unless the image is sRGB or a label map.
    """

    header: Header
    target: ImageTarget
    gain: float = 1
    uses_indices: bool = False
    icc_profile: bytes | None = None

    @classmethod
    def from_pixels(cls, pixels: np.ndarray, header: Header, target: ImageTarget) -> Self:
        """Choose the conversion for a file's finite pixels, shape (height, width, samples)."""
        is_color = header.mode != MULTICHANNEL and target.is_color
        require(
            is_color or header.sample_count == target.channel_count,
            f"The model takes {target.channel_count} channels, "
            f"but the image has {header.sample_count}.",
        )
        if header.palette is not None and target.is_categorical and target.channel_count == 1:
            # PNG optimizers store gray images with a gray palette, whose indices mean nothing.
            colors = palettes.get_palette_colors(header.palette)[np.unique(pixels), :3]
            if target.palette is not None or np.ptp(colors, axis=1).any():
                return cls(header, target, uses_indices=True)
        profile = None if target.ignores_profiles else header.icc_profile
        color_count = 4 if header.mode == "CMYK" else 3 if header.has_color else 1
        # 16-bit gray and floating-point values are measurements, which a profile would distort.
        has_colors = header.dtype == "uint8" or (header.dtype == "uint16" and header.has_color)
        if profile and not (
            is_color
            and has_colors
            and color_profiles.needs_conversion(profile, color_count)
            and not target.is_label_map(pixels)
        ):
            profile = None
        return cls(header, target, _infer_gain(pixels, header, target), icc_profile=profile)

    def convert_example(self, pixels: np.ndarray) -> np.ndarray:
        """Convert, scale and center-crop (height, width, samples) pixels to the layout's shape."""
        target = self.target
        pixels = self.convert_pixels(pixels)
        size = pixels.shape[:2]
        if size != target.size and target.is_label_map(pixels):
            pixels = resize_nearest(pixels, target.size, scale=min(np.divide(size, target.size)))
        elif size != target.size:
            pixels = resize_and_crop(pixels, target.size, self.header.mode != MULTICHANNEL)
        return target.axes.from_pixels(cast_values(pixels, target.layout.dtype))

    def convert_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Map (height, width, samples) to (height, width, the model's channels)."""
        header = self.header
        target = self.target
        if self.uses_indices:
            return palettes.map_indices(pixels, header.palette, target.palette)
        if target.palette is not None and header.has_color:
            return palettes.find_exact_indices(_expand_colors(pixels, header)[0], target.palette)
        if self.preserves_channels:
            return self._scale_values(pixels)
        color, alpha = _expand_colors(pixels, header)
        if self.icc_profile:
            color = color_profiles.convert_to_srgb(color, self.icc_profile)
        elif header.mode == "CMYK":
            color = _convert_cmyk_to_rgb(color)
        return _convert_channels(
            self._scale_values(color), alpha, target.channel_count, target.white_level
        )

    def restore_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Map (height, width, the model's channels) to the image's samples and dtype."""
        header = self.header
        target = self.target
        if self.uses_indices:
            return palettes.map_indices(
                cast_values(pixels, "uint8"), target.palette, header.palette
            )
        if target.palette is not None and header.has_color:
            pixels = palettes.get_palette_colors(target.palette)[
                cast_values(pixels[..., 0], "uint8")
            ]
        elif self.preserves_channels:
            return cast_values(pixels if self.gain == 1 else pixels / self.gain, header.dtype)
        alpha = None
        if pixels.shape[2] % 2 == 0:
            alpha = pixels[..., -1:] / (target.white_level or _get_opaque_value(pixels.dtype.name))
            pixels = pixels[..., :-1]
        color_count = 3 if header.has_color else 1
        keeps_alpha = header.mode in ("LA", "RGBA", "P")
        converted = _convert_channels(
            cast_values(pixels / self.gain, header.dtype), alpha, color_count + keeps_alpha, None
        )
        color = converted[..., :color_count]
        if self.icc_profile:
            channel_count = 4 if header.mode == "CMYK" else color_count
            color = color_profiles.convert_from_srgb(color, self.icc_profile, channel_count)
        elif header.mode == "CMYK":
            ink = cast_values(_get_opaque_value(header.dtype) - color, header.dtype)
            color = np.pad(ink, ((0, 0), (0, 0), (0, 1)))
        converted = np.dstack([color, converted[..., color_count:]])
        if header.palette is None:
            return converted
        return palettes.find_nearest_indices(converted, header.palette)

    @property
    def preserves_channels(self) -> bool:
        """Whether each sample of the image is one channel of the model."""
        header = self.header
        if header.mode == MULTICHANNEL or not self.target.is_color:
            return True
        # 8-bit colors under zero alpha are arbitrary, so the model gets them as zero.
        is_direct = not header.has_alpha or header.dtype == self.target.layout.dtype != "uint8"
        has_same_mode = header.mode == COLOR_MODES[self.target.channel_count]
        return has_same_mode and is_direct and not self.icc_profile

    def _scale_values(self, values: np.ndarray) -> np.ndarray:
        dtype = self.target.layout.dtype
        if self.gain != 1:
            return cast_values(values * self.gain, dtype)
        return cast_values(values, dtype) if dtype == "uint8" else values


def infer_white_level(low: float, high: float, is_float: bool) -> float | None:
    """Return the smallest usual white level whose range holds [low, high], or None."""
    tolerance = _FLOAT_OVERSHOOT if is_float else 0
    for level in (1, *_INTEGER_WHITE_LEVELS) if is_float else _INTEGER_WHITE_LEVELS:
        if high <= level * (1 + tolerance):
            return level if low >= -level * tolerance else None
    return None


def compute_brightness(pixels: np.ndarray, header: Header) -> np.ndarray:
    """Return the brightest channel of each pixel over black, shape (height, width, 1)."""
    color, alpha = _expand_colors(pixels, header)
    if header.mode == "CMYK":
        color = _convert_cmyk_to_rgb(color)
    brightness = color.max(axis=2, keepdims=True)
    return brightness if alpha is None else brightness * alpha


def _infer_gain(pixels: np.ndarray, header: Header, target: ImageTarget) -> float:
    model_dtype = target.layout.dtype
    if header.dtype == model_dtype:
        return 1
    if header.dtype == "uint8" and model_dtype != "bool":
        if target.is_categorical:
            return 1
        if target.white_level is None:
            raise InputError(
                f"The image is 8-bit, but the model's {model_dtype} data has other units. "
                "Pass an .npy file."
            )
        return target.white_level / 255
    color = pixels[..., :-1] if header.mode in ("LA", "RGBA") else pixels
    low = float(color.min())
    high = float(color.max())
    is_float = pixels.dtype.kind == "f"
    if model_dtype == "bool":
        return 1 / max(high, 1)
    white_level = header.white_level or infer_white_level(low, high, is_float)
    if target.is_categorical and high <= MAX_12_BIT_VALUE and (color == color.round()).all():
        require(
            model_dtype != "uint8" or 0 <= low <= high <= 255,
            f"The model takes labels from 0 to 255, but the image has {low:g} to {high:g}.",
        )
        return 1
    if model_dtype == "uint8":
        if white_level is None:
            raise InputError(
                f"The model takes 8-bit pixels, but the {header.dtype} image has values from "
                f"{low:g} to {high:g}. Rescale it to [0, 1] or [0, 255]."
            )
        return 255 / white_level
    # Other types share their units, unless exactly one side is normalized to [0, 1].
    is_model_float = np.dtype(model_dtype).kind == "f"
    if white_level and target.white_level and is_float != is_model_float:
        return target.white_level / white_level if 1 in (white_level, target.white_level) else 1
    return 1


def _get_opaque_value(dtype: str) -> float:
    return np.iinfo(dtype).max if np.dtype(dtype).kind in "iu" else 1


def _expand_colors(pixels: np.ndarray, header: Header) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the gray, RGB or CMYK channels, and alpha in [0, 1] if the image has it."""
    if header.palette is not None:
        pixels = palettes.get_palette_colors(header.palette)[pixels[..., 0]]
        pixels = pixels if header.has_alpha else pixels[..., :3]
    if not header.has_alpha:
        return pixels, None
    if header.color_key is not None:
        return pixels, (pixels != header.color_key).any(axis=2, keepdims=True).astype(np.float32)
    return pixels[..., :-1], pixels[..., -1:] / np.float32(_get_opaque_value(header.dtype))


def _convert_cmyk_to_rgb(ink: np.ndarray) -> np.ndarray:
    white = np.float32(_get_opaque_value(ink.dtype.name))
    return cast_values((white - ink[..., :3]) * (1 - ink[..., 3:] / white), ink.dtype.name)


def _convert_channels(
    color: np.ndarray, alpha: np.ndarray | None, channel_count: int, white_level: float | None
) -> np.ndarray:
    """Return L, LA, RGB or RGBA pixels in the dtype of `color`. Removed alpha becomes white."""
    dtype = color.dtype.name
    white_level = white_level or _get_opaque_value(dtype)
    keeps_alpha = channel_count % 2 == 0
    if alpha is not None and keeps_alpha:
        color = color * (alpha > 0)
    elif alpha is not None:
        color = cast_values(color * alpha + white_level * (1 - alpha), dtype)
    if color.shape[2] == 3 and channel_count < 3:
        color = cast_values(color @ _LUMA_WEIGHTS[:, None], dtype)
    elif color.shape[2] == 1 and channel_count >= 3:
        color = color.repeat(3, axis=2)
    if not keeps_alpha:
        return color
    alpha = np.ones_like(color[..., :1], np.float32) if alpha is None else alpha
    return np.dstack([color, cast_values(alpha * white_level, dtype)])
