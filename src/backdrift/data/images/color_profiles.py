"""Convert pixels between an embedded ICC profile and sRGB."""

import functools

import numpy as np
lazy import imagecodecs

_COLOR_SPACES = frozendict({1: "gray", 3: "rgb", 4: "cmyk"})
_SRGB_TOLERANCE = 2
"""The largest difference in 8-bit levels between the many profiles that describe sRGB."""


@functools.lru_cache(maxsize=64)
def needs_conversion(profile: bytes, channel_count: int) -> bool:
    """Return whether `profile` is valid for `channel_count` color channels and is not sRGB."""
    levels = np.arange(0, 256, 51, dtype=np.uint8)
    probe = np.stack(np.meshgrid(*[levels] * channel_count), axis=-1).reshape(1, -1, channel_count)
    try:
        converted = convert_to_srgb(probe, profile)
    except imagecodecs.CmsError, ValueError:
        return False  # Image viewers also ignore an invalid profile.
    return channel_count == 4 or np.abs(converted - probe.astype(int)).max() > _SRGB_TOLERANCE


def convert_to_srgb(color: np.ndarray, profile: bytes) -> np.ndarray:
    """Convert uint8 or uint16 gray, RGB or CMYK, shape (height, width, channels), to sRGB."""
    channel_count = color.shape[2]
    srgb_profile = _get_srgb_profile(channel_count)
    return _transform_colors(color, profile, srgb_profile, min(channel_count, 3))


def convert_from_srgb(color: np.ndarray, profile: bytes, channel_count: int) -> np.ndarray:
    """Invert `convert_to_srgb`, for a profile of `channel_count` channels."""
    return _transform_colors(color, _get_srgb_profile(channel_count), profile, channel_count)


def _get_srgb_profile(channel_count: int) -> bytes:
    return imagecodecs.cms_profile("sgray" if channel_count == 1 else "srgb")


def _transform_colors(
    color: np.ndarray, profile: bytes, output_profile: bytes, output_channel_count: int
) -> np.ndarray:
    converted = imagecodecs.cms_transform(
        np.ascontiguousarray(color[..., 0] if color.shape[2] == 1 else color),
        profile,
        output_profile,
        colorspace=_COLOR_SPACES[color.shape[2]],
        outcolorspace=_COLOR_SPACES[output_channel_count],
        planar=False,
    )
    return converted.reshape(*color.shape[:2], output_channel_count)
