"""Values, metadata and small data sets pass through the commands without loss or copying."""

import shutil
from pathlib import Path

import imagecodecs
import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from scipy.spatial.distance import cdist
from toys import SMALL_UNET, make_shaded_images

import backdrift


@pytest.fixture(scope="module")
def model():
    return backdrift.train(make_shaded_images()[0], steps=2, network_size=SMALL_UNET)


def fill_in_place(model, path):
    model.write(model.fill(path, np.eye(8, dtype=bool), steps=2, seed=0), path, overwrite=True)


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_fill_keeps_png_text_exif_and_resolution(model, tmp_path, dtype):
    text = PngInfo()
    exif = Image.Exif()
    text.add_text("Author", "Zoë")
    exif[271] = "Camera"
    image = Image.fromarray(np.full((8, 8), 200, dtype))
    image.save(tmp_path / "a.png", pnginfo=text, exif=exif, dpi=(254, 254))
    fill_in_place(model, tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as filled:
        assert (filled.text, filled.getexif()[271]) == ({"Author": "Zoë"}, "Camera")
        assert (filled.mode, filled.info["dpi"]) == (image.mode, (254, 254))


def test_fill_keeps_geotiff_tags(model, tmp_path):
    tags = [(33550, "d", 3, (30.0, 30.0, 0.0)), (34735, "H", 4, (1, 1, 0, 0))]
    tags += [(34737, "s", 0, "WGS 84|"), (315, "s", 0, "Zoë".encode())]
    tifffile.imwrite(tmp_path / "a.tif", make_shaded_images(1)[0][0], extratags=tags)
    fill_in_place(model, tmp_path / "a.tif")
    with tifffile.TiffFile(tmp_path / "a.tif") as file:
        values = [file.pages[0].tags[code].value for code, *_ in tags]
    assert values == [(30.0, 30.0, 0.0), (1, 1, 0, 0), "WGS 84|", "Zoë"]


@pytest.mark.parametrize("collection", [set, pd.Series, np.array])
def test_collection_of_image_paths_is_read_as_images(tmp_path, collection):
    paths = [str(tmp_path / f"{index}.png") for index in range(4)]
    for path, image in zip(paths, make_shaded_images(4)[0], strict=True):
        Image.fromarray(image).save(path)
    model = backdrift.train(collection(paths), steps=1, network_size=SMALL_UNET)
    assert model.sample(1, steps=1).shape == (1, 8, 8)


def test_run_trained_without_color_management_resumes(tmp_path):
    fixtures = Path(__file__).parents[2] / "fixtures/version-1-resumable"
    photos = shutil.copytree(fixtures / "data/images", tmp_path / "photos")
    old_run = shutil.copytree(fixtures / "runs/images", tmp_path / "old")
    backdrift.train(photos, tmp_path / "new", steps=1, network_size=SMALL_UNET)
    for path in photos.rglob("*.png"):
        Image.open(path).save(path, icc_profile=imagecodecs.cms_profile("adobergb"))
    with pytest.raises(backdrift.InputError, match="data differs"):
        backdrift.train(photos, tmp_path / "new", steps=2)
    for steps in (9, 10):
        resumed = backdrift.train(photos, old_run, steps=steps)
        assert resumed.history.validation_history[-1].step == steps


def test_edit_keeps_values_outside_the_training_range():
    data = np.random.default_rng(0).normal(50, 1, (100, 3))
    edited = backdrift.train(data, steps=2).edit(data[:2] + 45, strength=0)
    np.testing.assert_allclose(edited, data[:2] + 45, rtol=1e-5)


def test_model_of_19_examples_does_not_copy_them():
    data = np.random.default_rng(0).normal(size=(19, 12))
    samples = backdrift.train(data, steps=400, batch_size=64).sample(200, seed=0)
    spacing = np.median(np.sort(cdist(data, data))[:, 1])
    assert (cdist(samples, data).min(1) < spacing / 3).mean() < 0.03
