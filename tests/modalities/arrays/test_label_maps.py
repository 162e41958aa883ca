"""A categorical model keeps the exact values and the palette of label maps."""

import numpy as np
import pytest
from PIL import Image

from backdrift.modalities.registry import fit_modality
from backdrift.settings import Settings

PALETTE = [0, 0, 0, 128, 0, 0, 0, 128, 0]


def draw_labels(shape, dtype):
    return np.random.default_rng(0).integers(0, 3, shape).astype(dtype)


def save_palette_image(path, indices, palette=PALETTE):
    image = Image.fromarray(indices)
    image.putpalette(palette)
    image.save(path)


@pytest.mark.parametrize(("dtype", "step"), [("uint8", 10), ("uint16", 1000)])
def test_label_maps_are_resized_without_new_values(tmp_path, dtype, step):
    labels = step * draw_labels((256, 256), dtype)
    Image.fromarray(labels).save(tmp_path / "a.png")
    settings = Settings(process="uniform", size=(64, 64))
    modality, dataset = fit_modality(tmp_path, settings)
    assert modality.codec.symbols.tolist() == [0, step, 2 * step]
    from_array = fit_modality(labels[None], settings)[1]
    for other in (dataset, modality.read(tmp_path), modality.read(labels[None]), from_array):
        assert np.array_equal(other.values[0], labels[2::4, 2::4])


def test_palette_indices_and_colors_round_trip(tmp_path):
    indices = draw_labels((8, 8), "uint8")
    save_palette_image(tmp_path / "a.png", indices)
    modality, dataset = fit_modality(tmp_path, Settings(process="absorbing"))
    assert np.array_equal(dataset.values[0], indices)
    assert np.array_equal(modality.read(tmp_path).values[0], indices)
    save_palette_image(tmp_path / "b.png", 2 - indices, PALETTE[6:] + PALETTE[3:6] + PALETTE[:3])
    Image.open(tmp_path / "a.png").convert("RGB").save(tmp_path / "c.png")
    assert np.array_equal(modality.read(tmp_path).values, [indices] * 3)
    modality.write([dataset.values], 1, tmp_path / "sample.png")
    sample = Image.open(tmp_path / "sample.png")
    assert np.array_equal(sample, indices) and sample.getpalette() == PALETTE
    assert (128, 0, 0) in {color for _, color in modality.draw_samples(dataset.values).getcolors()}


def test_conflicting_palettes_are_read_as_colors(tmp_path):
    save_palette_image(tmp_path / "a.png", np.zeros((4, 4), np.uint8), [9, 0, 0])
    save_palette_image(tmp_path / "b.png", np.zeros((4, 4), np.uint8), [0, 9, 0])
    _, dataset = fit_modality(tmp_path, Settings(process="uniform"))
    assert dataset.values[:, 0, 0].tolist() == [[9, 0, 0], [0, 9, 0]]
