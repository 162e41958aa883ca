"""Decode one image file or PIL image without losing depth, channels or planes."""

import functools
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError
lazy import imagecodecs
lazy import pillow_heif
lazy import tifffile

from backdrift.data.images import tiff_files
from backdrift.data.images.rasters import (
    COLOR_MODES,
    TRANSPOSED_ORIENTATIONS,
    Header,
    Metadata,
    Raster,
    apply_orientation,
)

type ImageItem = str | Image.Image
"""The path of a file, or an image in memory. A string takes far less memory than a Path."""

DECODING_ERRORS = (
    *(OSError, SyntaxError, ValueError, EOFError, RuntimeError, LookupError, ArithmeticError),
    *(TypeError, struct.error, Image.DecompressionBombError),
)
"""The exceptions that the decoders raise for a corrupt file."""

MAX_ANIMATION_PIXELS = 2**31
_ANIMATION_FORMATS = ("GIF", "PNG", "WEBP", "AVIF", "TIFF")
"""The further frames of a JPEG or HEIC file are depth maps and previews."""
_GRAY_DTYPES = frozendict(
    {"I": "int32", "F": "float32"} | dict.fromkeys(("I;16", "I;16B", "I;16L", "I;16N"), "uint16")
)
_DIRECT_MODES = ("L", "LA", "RGB", "RGBA", "P", "CMYK")


def read_header(item: ImageItem, channels_last: bool | None = None) -> Header:
    """Return an image's header without decoding pixels. See `read_raster` for the arguments."""
    with _open_reader(item, channels_last) as reader:
        return reader.read_header()


def read_raster(
    item: ImageItem, channels_last: bool | None = None, min_side: int | None = None
) -> Raster:
    """Decode all planes of an image, and apply its EXIF orientation.

    Args:
        channels_last: Whether a 3-D TIFF array without axis names is YXC. None infers it.
        min_side: If given, a JPEG may be decoded faster at a lower scale, down to this length.
    """
    with _open_reader(item, channels_last) as reader:
        if min_side and isinstance(reader, _PillowReader) and reader.stream is not None:
            reader.image.draft(None, (min_side, min_side))
        return reader.read_raster()


@functools.cache
def _register_heif_opener() -> None:
    pillow_heif.register_heif_opener()


@contextmanager
def _open_reader(
    item: ImageItem, channels_last: bool | None
) -> Iterator[_PillowReader | tiff_files.TiffReader]:
    if isinstance(item, Image.Image):
        yield _PillowReader(item, None)
        return
    _register_heif_opener()
    # Given a path, Pillow memory-maps an uncompressed TIFF, which corrupts a rotated one.
    with Path(item).open("rb") as stream:
        signature = stream.peek(4)
        if not signature:
            raise OSError("the file is empty")
        if signature.startswith(tiff_files.SIGNATURES):
            with tifffile.TiffFile(item) as tiff:
                reader = tiff_files.TiffReader(tiff, channels_last)
                if not reader.needs_pillow:
                    yield reader
                    return
        try:
            image = Image.open(stream)
        except UnidentifiedImageError:
            raise OSError("not a known image format") from None
        with image:
            yield _PillowReader(image, stream)


def _count_frames(image: Image.Image) -> int:
    if image.format in _ANIMATION_FORMATS:
        match image:
            case object(n_frames=int(frame_count)):
                return frame_count
    return 1


class _PillowReader:
    """An image that Pillow has opened. `stream` is None if the image belongs to the caller."""

    def __init__(self, image: Image.Image, stream: IO[bytes] | None) -> None:
        self.image = image
        self.stream = stream
        frame_count = _count_frames(image)
        # An APNG's default image is not a frame of the animation.
        self.frames = range(int(image.info.get("default_image", False)), frame_count)
        # Pillow reduces 16-bit color to 8 bits, and rescales PGM values.
        self.raw_mode = ""
        self.max_value = 255
        if stream is not None and image.format in ("PNG", "PPM"):
            assert isinstance(image, ImageFile.ImageFile)
            self.tile = image.tile[0]
            arguments = self.tile.args
            self.raw_mode = arguments if isinstance(arguments, str) else ""
            if self.raw_mode.endswith(";16B"):
                self.max_value = 65535
            elif image.format == "PPM" and not self.raw_mode and image.mode != "F":
                assert isinstance(arguments, tuple)
                self.max_value = arguments[-1]

    def read_header(self) -> Header:
        image = self.image
        # `getexif` decodes a whole PNG if no EXIF chunk precedes the pixels.
        exif = {} if image.format == "PNG" and "exif" not in image.info else image.getexif()
        is_transposed = exif.get(ExifTags.Base.Orientation) in TRANSPOSED_ORIENTATIONS
        size = image.size if is_transposed and image.format != "TIFF" else image.size[::-1]
        is_animation = len(self.frames) > 1
        if is_animation and len(self.frames) * size[0] * size[1] > MAX_ANIMATION_PIXELS:
            raise ValueError(f"its frames exceed {MAX_ANIMATION_PIXELS:,} pixels")
        mode = self._get_mode()
        is_16_bit = self.max_value > 255
        return Header(
            (size[0], size[1]),
            "uint16" if is_16_bit else _GRAY_DTYPES.get(image.mode, "uint8"),
            mode,
            Image.getmodebands(mode),
            plane_shape=(len(self.frames),) if is_animation else (),
            plane_axes="T" if is_animation else "",
            palette=self._read_palette() if mode == "P" else None,
            color_key=image.info.get("transparency") if mode in ("L", "RGB") else None,
            icc_profile=image.info.get("icc_profile") or None,
            white_level=self.max_value if 255 < self.max_value < 65535 else None,
            is_animation=is_animation,
        )

    def read_raster(self) -> Raster:
        header = self.read_header()
        if self.max_value > 255:
            pixels = self._decode_16_bit_pixels(header)
        elif header.is_animation:
            position = self.image.tell()
            frames = []
            for index in self.frames:
                self.image.seek(index)
                frames.append(self._decode_frame(header))
            self.image.seek(position)
            pixels = np.stack(frames)
        else:
            pixels = self._decode_frame(header)
        if header.size != pixels.shape[-3:-1]:
            header = replace(header, size=(pixels.shape[-3], pixels.shape[-2]))
        return Raster(header, pixels, self._read_metadata())

    def _read_metadata(self) -> Metadata:
        info = self.image.info
        text = {}
        if self.image.format == "PNG":
            text = {str(key): value for key, value in info.items() if isinstance(value, str)}
        return Metadata(self.image.mode == "1", info.get("dpi"), info.get("exif"), text)

    def _get_mode(self) -> str:
        image = self.image
        if self.raw_mode == "LA;16B":
            return "LA"
        if image.mode in _GRAY_DTYPES or image.mode == "1":
            return "L"
        # Each frame of an animation may have its own palette.
        if image.mode in _DIRECT_MODES and not (image.mode == "P" and len(self.frames) > 1):
            return image.mode
        return COLOR_MODES[4 if image.has_transparency_data else 3]

    def _read_palette(self) -> bytes:
        # `getpalette` decodes the pixels of an image that is not loaded yet.
        assert self.image.palette is not None
        probe = Image.frombytes("P", (256, 1), bytes(range(256)))
        raw_mode, colors = self.image.palette.getdata()
        probe.putpalette(colors, raw_mode)
        if "transparency" in self.image.info:
            probe.info["transparency"] = self.image.info["transparency"]
        return probe.convert("RGBA").tobytes()[: 4 * (len(probe.getpalette() or ()) // 3 or 256)]

    def _decode_frame(self, header: Header) -> np.ndarray:
        frame = self.image
        if self.stream is None or header.is_animation:
            frame = ImageOps.exif_transpose(frame)
        else:
            ImageOps.exif_transpose(frame, in_place=True)
        if header.dtype == "uint8" and frame.mode != header.mode:
            frame = frame.convert(header.mode)
        return np.asarray(frame, header.dtype).reshape(frame.height, frame.width, -1)

    def _decode_16_bit_pixels(self, header: Header) -> np.ndarray:
        assert self.stream is not None
        shape = (self.image.height, self.image.width)
        if self.image.format == "PPM":
            self.stream.seek(self.tile.offset)
            data = self.stream.read()
            value_count = shape[0] * shape[1] * header.sample_count
            if self.tile.codec_name == "ppm_plain":
                values = np.array(data.split()[:value_count], np.uint16)
            else:
                values = np.frombuffer(data, ">u2", value_count).astype(np.uint16)
            return values.reshape(*shape, header.sample_count)
        self.stream.seek(0)
        if header.is_animation:
            pixels = imagecodecs.apng_decode(self.stream.read())[self.frames.start :]
        else:
            pixels = imagecodecs.png_decode(self.stream.read())
        # libpng expands a color key to an alpha channel.
        pixels = pixels.reshape(*header.plane_shape, *shape, -1)[..., : header.sample_count]
        if "exif" not in self.image.info:
            return pixels
        return apply_orientation(pixels, self.image.getexif().get(ExifTags.Base.Orientation, 1))
