"""Read and write TIFF files with any dtype, channel count and number of planes."""

import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image
lazy import tifffile

from backdrift.data.images.rasters import (
    COLOR_MODES,
    MULTICHANNEL,
    TRANSPOSED_ORIENTATIONS,
    EncoderOptions,
    Header,
    Metadata,
    Raster,
    apply_orientation,
)

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MAX_IN_MEMORY_BYTES = 2**28
_PRESERVED_TAGS = (
    *("DocumentName", "Make", "Model", "DateTime", "Artist", "Copyright"),
    *("ModelPixelScaleTag", "ModelTiepointTag", "ModelTransformationTag", "GeoKeyDirectoryTag"),
    *("GeoDoubleParamsTag", "GeoAsciiParamsTag", "GDAL_METADATA", "GDAL_NODATA"),
)
MAX_CLASSIC_TIFF_BYTES = 2**31
MAX_INFERRED_CHANNELS = 16


class TiffReader:
    """The planes of an open TIFF file.

    Args:
        channels_last: Whether a 3-D array without axis names is YXC. None infers it from the shape.
    """

    def __init__(self, tiff: tifffile.TiffFile, channels_last: bool | None) -> None:
        first = tiff.series[0]
        self.tiff = tiff
        self.page = first.keyframe
        self.series = [s for s in tiff.series if (s.shape, s.dtype) == (first.shape, first.dtype)]
        self.shape = tuple(first.shape)
        self.axes = first.axes
        # tifffile.imwrite stores an array of shape (height, width, 5) as pages of width × 5 pixels.
        if self.axes == "QYX":
            if channels_last is None:
                channels_last = self.shape[2] < min(MAX_INFERRED_CHANNELS + 1, *self.shape[:2])
            self.axes = "YXS" if channels_last else self.axes
        if len(self.series) > 1:
            self.shape = (len(self.series), *self.shape)
            self.axes = "I" + self.axes
        if "Y" not in self.axes or "X" not in self.axes or first.dtype.kind not in "biuf":
            raise ValueError(f"axes {self.axes} of {first.dtype} are not an image of real numbers")

        # It stores one of shape (4, height, width) as planar RGBA, although no channel is alpha.
        is_planar_array = first.kind == "shaped" and self.axes.endswith("SYX")
        is_rgb = self.page.photometric == tifffile.PHOTOMETRIC.RGB
        if self.axes.endswith("SYX") and (is_planar_array or not is_rgb):
            self.axes = self.axes.replace("S", "C")
        elif self.axes.endswith(("YXC", "YXQ")):
            self.axes = self.axes[:-1] + "S"
        self.axis_order = sorted(range(len(self.axes)), key=lambda i: "YXS".find(self.axes[i]))
        self.orientation = self.page.tags.valueof("Orientation", 1)
        self.is_transposed = self.orientation in TRANSPOSED_ORIENTATIONS

    @property
    def needs_pillow(self) -> bool:
        """Whether this is a single page in an encoding that only Pillow converts to color."""
        page = self.page
        is_direct = (
            page.photometric in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB)
            and page.bitspersample == 8
            and tifffile.EXTRASAMPLE.ASSOCALPHA not in page.extrasamples
        )
        return page.bitspersample <= 8 and not is_direct and len(self.tiff.pages) == 1

    def read_header(self) -> Header:
        lengths = dict(zip(self.axes, self.shape, strict=True))
        size = (lengths["Y"], lengths["X"])
        if not math.prod(self.shape):
            raise ValueError(f"shape {self.shape} has no pixels")
        if Image.MAX_IMAGE_PIXELS and math.prod(size) > 2 * Image.MAX_IMAGE_PIXELS:
            raise ValueError(f"{size[0]}×{size[1]} exceeds {2 * Image.MAX_IMAGE_PIXELS:,} pixels")
        plane_indices = [i for i in self.axis_order if self.axes[i] not in "YXS"]
        sample_count = lengths.get("S", 1)
        mode = self._get_mode(sample_count)
        dtype = self.series[0].dtype.name
        skipped = [s for s in self.tiff.series if not any(s is kept for kept in self.series)]
        return Header(
            size[::-1] if self.is_transposed else size,
            "uint8" if dtype == "bool" else dtype,
            mode,
            sample_count,
            plane_shape=tuple(self.shape[i] for i in plane_indices),
            plane_axes="".join(self.axes[i] for i in plane_indices),
            palette=self._read_palette() if mode == "P" else None,
            icc_profile=self.page.iccprofile,
            skipped_page_count=sum(len(s) for s in skipped if not s.keyframe.is_reduced),
        )

    def read_raster(self) -> Raster:
        header = self.read_header()
        out = "memmap" if self.series[0].nbytes > MAX_IN_MEMORY_BYTES else None
        arrays = [series.asarray(out=out) for series in self.series]
        pixels = (np.stack(arrays) if len(arrays) > 1 else arrays[0]).transpose(self.axis_order)
        if "S" not in self.axes:
            pixels = pixels[..., None]
        is_inverted = self.page.photometric == tifffile.PHOTOMETRIC.MINISWHITE
        if is_inverted and pixels.dtype.name in ("bool", "uint8"):
            pixels = ~pixels
        if pixels.dtype == bool:
            pixels = pixels * np.uint8(255)
        return Raster(
            header, apply_orientation(pixels, self.orientation), self._read_metadata(header)
        )

    def _get_mode(self, sample_count: int) -> str:
        photometric = tifffile.PHOTOMETRIC
        alpha_types = {tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA}
        alpha_count = int(bool(alpha_types & set(self.page.extrasamples)))
        if sample_count == 1:
            has_palette = self.page.photometric == photometric.PALETTE
            return "P" if has_palette and self.page.dtype == np.uint8 else "L"
        if self.page.photometric == photometric.SEPARATED and sample_count == 4:
            return "CMYK"
        color_count = 3 if self.page.photometric in (photometric.RGB, photometric.YCBCR) else 1
        is_color = sample_count == color_count + alpha_count
        return COLOR_MODES[sample_count] if is_color else MULTICHANNEL

    def _read_palette(self) -> bytes:
        colors = np.asarray(self.page.colormap).T >> 8
        return np.insert(colors, 3, 255, axis=1).astype(np.uint8).tobytes()

    def _read_metadata(self, header: Header) -> Metadata:
        options: EncoderOptions = {}
        if "XResolution" in self.page.tags and all(self.page.resolution):
            options["resolution"] = self.page.resolution
            options["resolutionunit"] = self.page.resolutionunit
        options["extratags"] = []
        for tag in filter(None, map(self.page.tags.get, _PRESERVED_TAGS)):
            # tifffile rejects text that is not ASCII, but accepts its bytes.
            value = tag.value.encode() if isinstance(tag.value, str) else tag.value
            options["extratags"].append((tag.code, tag.dtype, tag.count, value, True))
        # An OME or ImageJ description refers to pages by index, so `write_tiff` must repeat them.
        has_same_pages = (
            len(self.tiff.series) == 1
            and len(self.tiff.pages) == math.prod(header.plane_shape)
            and self.page.shape[:2] == header.size
            and not self.is_transposed
            and not self.series[0].is_multifile
        )
        if has_same_pages and self.page.description:
            options |= {"description": self.page.description.encode(), "metadata": None}
        return Metadata(tiff_options=options)


def write_tiff(
    path: Path, header: Header, planes: Iterable[np.ndarray], options: EncoderOptions
) -> None:
    """Write a TIFF file with one page for each plane.

    Args:
        planes: Arrays of shape (height, width, sample_count), in the order of `header.plane_shape`.
        options: Further arguments of `tifffile.imwrite`.
    """
    shape = (*header.plane_shape, *header.size)
    axes = header.plane_axes + "YX"
    arguments: EncoderOptions = {"photometric": "minisblack"}
    if header.sample_count > 1:
        shape += (header.sample_count,)
        axes += "S"
        arguments["planarconfig"] = "contig"
    if header.mode in ("RGB", "RGBA"):
        arguments["photometric"] = "rgb"
    if header.mode in ("LA", "RGBA"):
        arguments["extrasamples"] = ["unassalpha"]
    if header.mode == "CMYK":
        arguments["photometric"] = "separated"
    if header.palette is not None:
        colors = np.frombuffer(header.palette.ljust(4 * 256, b"\0"), np.uint8).reshape(256, 4)
        arguments |= {"photometric": "palette", "colormap": colors[:, :3].T * np.uint16(257)}
    arguments |= {"metadata": {"axes": axes}} | options
    tifffile.imwrite(
        path,
        (np.ascontiguousarray(plane) for plane in planes),
        shape=shape,
        dtype=header.dtype,
        bigtiff=math.prod(shape) * np.dtype(header.dtype).itemsize > MAX_CLASSIC_TIFF_BYTES,
        ome=False,
        iccprofile=header.icc_profile,
        **arguments,
    )
