import numpy as np
import pytest
import tifffile

from backdrift import InputError
from backdrift.data.arrays.layout import Layout
from backdrift.modalities.arrays.modality import ArrayModality
from backdrift.modalities.arrays.scaled_arrays import ScaledArrayCodec


@pytest.mark.parametrize(
    ("layout", "suffix"),
    [
        (Layout((6, 7), "uint8", 2), ".png"),
        (Layout((6, 7, 3), "uint16", 2, 2), ".png"),
        (Layout((6, 7), "float32", 2), ".tif"),
        (Layout((6, 7), "int16", 2), ".tif"),
        (Layout((6, 7, 2), "float32", 2, 2), ".tif"),
        (Layout((6, 7, 5), "uint8", 2, 2), ".tif"),
        (Layout((4, 6, 7), "uint8", 2, 0), ".tif"),
        (Layout((3, 6, 7), "float64", 2, 0), ".tif"),
    ],
    ids=str,
)
def test_written_samples_keep_their_dtype_and_channels(tmp_path, layout, suffix):
    values = np.random.default_rng(0).integers(0, 4096, (3, *layout.shape)).astype(layout.dtype)
    modality = ArrayModality(ScaledArrayCodec.fit(values, layout))
    (tmp_path / "samples").mkdir()
    for name in ("samples", "stack.tif"):
        modality.write([values[:2], values[2:]], 3, tmp_path / name)
        np.testing.assert_array_equal(modality.read(tmp_path / name).values, values, strict=True)
    assert {path.suffix for path in (tmp_path / "samples").iterdir()} == {suffix}
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "stack.tif"), values, strict=True)


@pytest.mark.parametrize("layout", [Layout((6,), "uint8", 0), Layout((6, 7, 5), "uint8", 2, 2)])
def test_only_gray_and_color_images_are_drawn(layout):
    modality = ArrayModality(ScaledArrayCodec.from_range(layout, 0, 255))
    with pytest.raises(InputError, match="Only images"):
        modality.draw_samples(np.zeros((2, *layout.shape), np.uint8))
