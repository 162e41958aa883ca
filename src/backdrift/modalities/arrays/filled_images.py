"""The result of filling image files, which is written under the inputs' names and formats."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePosixPath

import numpy as np

from backdrift.data.codec import Samples
from backdrift.data.images import image_encoding
from backdrift.data.images.image_sources import summarize_names
from backdrift.data.images.image_target import ImageTarget
from backdrift.data.images.rasters import ImageAxes, Metadata, PlaneGrouping, Raster
from backdrift.runtime.errors import require
from backdrift.runtime.logging import logger


@dataclass(frozen=True)
class FileFormat:
    """The name, plane order and metadata with which a filled file is written again."""

    name: str
    grouping: PlaneGrouping
    axes: ImageAxes
    metadata: Metadata

    def has_model_values(self, target: ImageTarget) -> bool:
        """Return whether the values mean the same in the file and in the model's samples."""
        header = self.grouping.example_header
        actual = (header.sample_count, header.dtype, header.palette)
        expected = (target.channel_count, target.layout.dtype, target.palette)
        return actual == expected and header.mode != "CMYK"


class FilledArray(np.ndarray):
    """Filled images of one shape and dtype. An array derived from it has no `files`."""

    files: tuple[FileFormat, ...] = ()

    def __array_wrap__(
        self, array: np.ndarray, context: object = None, return_scalar: bool = False
    ) -> Samples:
        return array[()] if return_scalar else array.view(np.ndarray)

    def __repr__(self) -> str:
        return repr(self.view(np.ndarray))


class FilledList(list[np.ndarray]):
    """Filled images that differ in shape or dtype."""

    files: tuple[FileFormat, ...] = ()


def write_files(filled: FilledArray | FilledList, path: Path) -> None:
    """Write filled images to one file, or under its input names to a directory."""
    if not path.is_dir():
        image_encoding.write_raster(next(_assemble_rasters(filled)), path)
        return
    input_names = {file.name.lower() for file in filled.files}
    stem_counts = Counter(PurePosixPath(file.name.lower()).with_suffix("") for file in filled.files)
    renamed = []
    for file, raster in zip(filled.files, _assemble_rasters(filled), strict=True):
        name = PurePosixPath(file.name)
        if not image_encoding.can_store(name.suffix.lower(), raster.header):
            suffix = image_encoding.choose_suffix(raster.header)
            is_unique = stem_counts[PurePosixPath(file.name.lower()).with_suffix("")] == 1
            name = name.with_suffix(suffix if is_unique else name.suffix + suffix)
            while str(name).lower() in input_names:
                name = name.with_suffix(name.suffix + suffix)
            if PurePosixPath(file.name).suffix:
                renamed.append(f"{file.name} as {name}")
        require(
            not (path / name).exists() and ".." not in name.parts,
            f"Cannot write {name} into the output directory: list each input once, without '..'.",
        )
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        image_encoding.write_raster(raster, path / name)
    if renamed:
        logger.info(f"To keep every pixel exact, writing {summarize_names(renamed)}.")


def widen_booleans(values: np.ndarray) -> np.ndarray:
    """Return booleans as 8-bit black and white, and any other values as they are."""
    return values * np.uint8(255) if values.dtype == bool else values


def _assemble_rasters(filled: FilledArray | FilledList) -> Iterator[Raster]:
    examples = iter(filled)
    for file in filled.files:
        file_examples = islice(examples, file.grouping.example_count)
        pixels = [file.axes.to_pixels(widen_booleans(np.asarray(e))) for e in file_examples]
        yield Raster(file.grouping.header, file.grouping.merge_examples(pixels), file.metadata)
