"""Write one image file losslessly."""

import io
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngInfo
lazy import imagecodecs

from backdrift.data.images import tiff_files
from backdrift.data.images.rasters import COLOR_MODES, EncoderOptions, Header, Metadata, Raster
from backdrift.runtime.errors import require

TIFF_SUFFIXES = (".tif", ".tiff")
_LOSSLESS_MODES = frozendict(
    {
        ".png": (*COLOR_MODES.values(), "P"),
        ".webp": ("RGB", "RGBA"),
        ".gif": ("L", "P"),
        ".bmp": ("L", "RGB", "P"),
        ".pbm": ("L",),
        ".pgm": ("L",),
        ".ppm": ("RGB",),
    }
)
_16_BIT_SUFFIXES = (".png", ".pgm", ".ppm")
_PNG_HEADER_BYTES = 33
_PNG_LENGTH_BYTES = 4
_XMP_ORIENTATION = re.compile(r'(tiff:Orientation(?:="|>))\d')


def can_store(suffix: str, header: Header) -> bool:
    """Return whether a file with this lowercase suffix holds the image without loss."""
    if suffix in TIFF_SUFFIXES:
        return True
    has_depth = header.dtype == "uint8" or (header.dtype == "uint16" and suffix in _16_BIT_SUFFIXES)
    return has_depth and not header.plane_shape and header.mode in _LOSSLESS_MODES.get(suffix, ())


def choose_suffix(header: Header) -> str:
    """Return ".png" if that format holds the image without loss, and otherwise ".tif"."""
    return ".png" if can_store(".png", header) else ".tif"


def write_raster(raster: Raster, path: Path) -> None:
    """Write an image in the format of the path's suffix, or refuse if that would lose data."""
    header = raster.header
    suffix = path.suffix.lower()
    shape = "×".join(map(str, raster.pixels.shape))
    require(
        can_store(suffix, header),
        f"{path.name} cannot hold {header.mode} pixels of shape {shape} ({header.dtype}). "
        "Write a .tif file.",
    )
    if suffix in TIFF_SUFFIXES:
        planes = (raster.pixels[index] for index in np.ndindex(header.plane_shape))
        tiff_files.write_tiff(path, header, planes, raster.metadata.tiff_options)
    elif header.dtype == "uint8":
        _write_8_bit_image(raster, path)
    elif suffix == ".png":
        path.write_bytes(_encode_16_bit_png(raster))
    else:
        height, width = header.size
        magic_number = "P5" if header.mode == "L" else "P6"
        max_value = max(header.white_level or 65535, raster.pixels.max())
        preamble = f"{magic_number}\n{width} {height}\n{max_value}\n".encode()
        path.write_bytes(preamble + raster.pixels.astype(">u2").tobytes())


def write_stack(rasters: Iterator[Raster], count: int, path: Path) -> None:
    """Write `count` images with equal headers as one TIFF file, whose first axis counts them."""
    first = next(rasters)
    header = first.header
    planes = (
        raster.pixels[index]
        for raster in chain([first], rasters)
        for index in np.ndindex(first.header.plane_shape)
    )
    if count > 1:
        shape = (count, *header.plane_shape)
        header = replace(header, plane_shape=shape, plane_axes="I" + header.plane_axes)
    tiff_files.write_tiff(path, header, planes, {})


def _write_8_bit_image(raster: Raster, path: Path) -> None:
    header = raster.header
    image = Image.frombytes(header.mode, header.size[::-1], raster.pixels.tobytes())
    options: EncoderOptions = {"lossless": True, "exact": True, "optimize": False}
    if header.palette is not None:
        palette = np.frombuffer(header.palette, np.uint8).reshape(-1, 4)
        image.putpalette(palette[:, :3].tobytes())
        if header.has_alpha:
            alpha = palette[:, 3]
            is_gif = path.suffix.lower() == ".gif"
            options["transparency"] = int(alpha.argmin()) if is_gif else alpha.tobytes()
    if header.color_key is not None:
        options["transparency"] = header.color_key
    if header.icc_profile:
        options["icc_profile"] = header.icc_profile
    if raster.metadata.is_bilevel:
        image = image.convert("1", dither=Image.Dither.NONE)
    image.save(path, **options, **_create_metadata_options(raster.metadata))


def _create_metadata_options(metadata: Metadata) -> EncoderOptions:
    """Return the arguments of `Image.save` that keep a file's metadata, except its orientation."""
    options: EncoderOptions = {"pnginfo": PngInfo()}
    for key, text in metadata.text.items():
        options["pnginfo"].add_text(key, _XMP_ORIENTATION.sub(r"\g<1>1", text))
    if metadata.dpi:
        options["dpi"] = metadata.dpi
    if metadata.exif:
        options["exif"] = Image.Exif()
        options["exif"].load(metadata.exif)
        options["exif"].pop(ExifTags.Base.Orientation, None)
    return options


def _encode_16_bit_png(raster: Raster) -> bytes:
    header = raster.header
    pixels = np.ascontiguousarray(raster.pixels)
    data = bytes(imagecodecs.png_encode(pixels, iccprofile=header.icc_profile))
    # imagecodecs writes no metadata, so take those chunks from one pixel that Pillow writes.
    options = _create_metadata_options(raster.metadata)
    if header.color_key is not None:
        options["transparency"] = header.color_key
    buffer = io.BytesIO()
    Image.new("I;16" if header.mode == "L" else "RGB", (1, 1)).save(buffer, "PNG", **options)
    template = buffer.getvalue()
    chunks = template[_PNG_HEADER_BYTES : template.rindex(b"IDAT") - _PNG_LENGTH_BYTES]
    return data[:_PNG_HEADER_BYTES] + chunks + data[_PNG_HEADER_BYTES:]
