import json

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from toys import make_shaded_images, write_image_directory

from backdrift import InputError
from backdrift.data.images.image_files import read_training_images
from backdrift.data.images.image_sources import holds_image_files
from backdrift.data.images.rasters import Header, PlaneGrouping
from backdrift.modalities.registry import fit_modality
from backdrift.settings import Settings

PHOTO = np.random.default_rng(0).integers(0, 256, (12, 16, 3), dtype=np.uint8)


def read_dataset(source, axes=None):
    return read_training_images(source, axes=axes)[0]


def create_modality(source):
    return fit_modality(source, Settings())[0]


def draw_values(shape, dtype="uint16", high=4096):
    return np.random.default_rng(0).integers(0, high, shape).astype(dtype)


def test_mixed_modes_convert_to_rgb_over_white(tmp_path, capsys):
    Image.new("L", (4, 4), 10).save(tmp_path / "a.PNG")
    Image.new("RGB", (4, 4), (1, 2, 3)).save(tmp_path / "b.bmp")
    Image.new("RGBA", (4, 4), (9, 9, 9, 0)).save(tmp_path / "c.png")
    Image.new("RGB", (4, 4), (255, 0, 0)).convert("P").save(tmp_path / "d.gif")
    Image.new("CMYK", (4, 4), (255, 0, 0, 0)).save(tmp_path / "e.tif")
    Image.fromarray(np.full((4, 4), 257 * 40, np.uint16)).save(tmp_path / "f.png")
    colors = read_dataset(tmp_path).values[:, 0, 0].tolist()
    assert colors == [[10] * 3, [1, 2, 3], [255] * 3, [255, 0, 0], [0, 255, 255], [40] * 3]
    assert "8-bit RGB. Transparent parts become white" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_exif_orientation_is_applied_before_cropping(tmp_path, suffix):
    upright = np.zeros((32, 16), np.uint8)
    upright[:16] = 255
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / f"a{suffix}", exif=exif)
    pixels = read_dataset(tmp_path).values[0]
    assert pixels.shape[:2] == (32, 16)
    assert pixels[:12].min() > 230 and pixels[20:].max() < 25


def test_sixteen_bit_images_keep_every_value(tmp_path):
    values = np.arange(0, 64000, 1000, dtype=np.uint16).reshape(8, 8) + 1
    Image.fromarray(values).save(tmp_path / "a.png")
    assert np.array_equal(read_dataset(tmp_path).values[0], values)


def test_inferred_size_of_large_images_is_logged(tmp_path, capsys):
    for index, size in enumerate([(640, 480), (800, 600), (480, 640)]):
        Image.new("RGB", size, "red").save(tmp_path / f"{index}.jpg")
    assert read_dataset(tmp_path).values.shape == (3, 55, 74, 3)
    assert "55×74" in capsys.readouterr().err


def test_corrupt_files_are_logged_and_other_files_ignored(tmp_path, capsys):
    for name in ("good.png", "cut.png", ".hidden.png"):
        Image.fromarray(PHOTO).save(tmp_path / name)
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:200])
    (tmp_path / "notes.txt").write_text("no image")
    assert read_dataset(tmp_path).names.tolist() == ["good.png"]
    assert "cut.png" in capsys.readouterr().err


def test_subdirectories_are_splits_then_labels(tmp_path):
    for name in ("Train/кот/values/a.png", "Train/dog/b.png", "test/dog/c.png"):
        (tmp_path / name).parent.mkdir(parents=True)
        Image.fromarray(PHOTO).save(tmp_path / name)
    assert read_dataset(tmp_path).labels.tolist() == ["dog", "кот"]
    assert create_modality(tmp_path).read(tmp_path, "test").names.tolist() == ["dog/c.png"]


def test_image_files_sort_numerically(tmp_path):
    write_image_directory(tmp_path, make_shaded_images(11)[0], ["bus"] * 11)
    assert read_dataset(tmp_path).names.tolist() == [f"bus/{index}.png" for index in range(11)]


def test_lone_train_directory_is_a_class(tmp_path):
    write_image_directory(tmp_path, make_shaded_images(2)[0], ["bus", "train"])
    assert read_dataset(tmp_path).names.tolist() == ["bus/0.png", "train/1.png"]


def test_directory_without_images_is_rejected(tmp_path):
    with pytest.raises(InputError, match="holds no images"):
        read_dataset(tmp_path)


def test_lists_of_paths_and_of_pil_images_are_image_data(tmp_path):
    images = [Image.fromarray(PHOTO), Image.fromarray(PHOTO[::-1])]
    paths = [tmp_path / "b.png", str(tmp_path / "a.png")]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    for source in (images, paths, tuple(paths)):
        assert holds_image_files(source)
        assert np.array_equal(read_dataset(source).values, [PHOTO, PHOTO[::-1]])
    assert not any(map(holds_image_files, ([], ["a.png", "a sentence"], [PHOTO])))


def test_run_directories_and_unreadable_files_are_skipped_and_logged(tmp_path, capsys):
    for name in ("cat/a.png", "cat/checkpoints/b.png", "dog/c.png", "run/previews/d.png"):
        (tmp_path / name).parent.mkdir(parents=True)
        Image.fromarray(PHOTO).save(tmp_path / name)
    config = {"format_version": 1, "generator": "backdrift"}
    (tmp_path / "run/config.json").write_text(json.dumps(config))
    (tmp_path / "dog/config.json").write_text('{"format_version": 1}')
    for index in range(20):
        (tmp_path / f"dog/{index}.cr2").touch()
        (tmp_path / f"dog/{index}.tif").write_bytes(b"II*\0")
    assert read_dataset(tmp_path).labels.tolist() == ["cat", "cat", "dog"]
    log = capsys.readouterr().err
    assert "20 .cr2" in log and str(tmp_path / "run") in log
    assert "0.tif" in log and "and 17 more" in log and len(log.splitlines()) == 3


@pytest.mark.parametrize("name", ["a.HEIC", "misnamed.jpg"])
def test_heic_is_read(tmp_path, name):
    pillow_heif.from_pillow(Image.new("RGB", (64, 64), (200, 90, 30))).save(tmp_path / name)
    np.testing.assert_allclose(read_dataset(tmp_path).values[0, 9, 9], [200, 90, 30], atol=3)


@pytest.mark.parametrize(
    ("profile", "expected"), [("linearrgb", 188), ("srgb", 128), (None, 128)], ids=str
)
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_icc_profile_is_converted_to_srgb(tmp_path, profile, expected, suffix):
    data = imagecodecs.cms_profile(profile) if profile else b"not a profile"
    Image.new("RGB", (4, 4), (128, 128, 128)).save(tmp_path / f"a{suffix}", icc_profile=data)
    assert (read_dataset(tmp_path).values == expected).all()


@pytest.mark.parametrize("channel_shape", [(), (2,), (3,), (4,)])
def test_16_bit_png_keeps_its_values(tmp_path, channel_shape):
    values = draw_values((6, 7, *channel_shape))
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(values))
    np.testing.assert_array_equal(read_dataset(tmp_path).values[0], values, strict=True)


def test_16_bit_png_with_a_color_key_keeps_its_values(tmp_path):
    values = draw_values((6, 7))
    Image.fromarray(values).save(tmp_path / "a.png", transparency=int(values[0, 0]))
    np.testing.assert_array_equal(read_dataset(tmp_path).values[0], values, strict=True)


@pytest.mark.parametrize("max_value", [4095, 65535])
@pytest.mark.parametrize("magic_number", ["P2", "P3", "P5", "P6"])
def test_16_bit_netpbm_keeps_its_values(tmp_path, magic_number, max_value):
    values = draw_values((6, 7, 3) if magic_number in ("P3", "P6") else (6, 7))
    is_text = magic_number in ("P2", "P3")
    body = " ".join(map(str, values.flat)).encode() if is_text else values.astype(">u2").tobytes()
    (tmp_path / "a.pnm").write_bytes(f"{magic_number}\n# note\n7 6\n{max_value}\n".encode() + body)
    np.testing.assert_array_equal(read_dataset(tmp_path).values[0], values, strict=True)


@pytest.mark.parametrize(
    ("dtype", "white"), [("float32", 1), ("float64", 255), ("uint16", 4095), ("uint16", 65535)]
)
def test_values_images_are_scaled_for_an_8_bit_model(tmp_path, dtype, white):
    modality = create_modality(PHOTO[None])
    tifffile.imwrite(tmp_path / "a.tif", (PHOTO * (white / 255)).astype(dtype), photometric="rgb")
    np.testing.assert_array_equal(modality.read(tmp_path).values[0], PHOTO)


def test_float_values_without_a_known_range_are_rejected_by_an_8_bit_model(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.linspace(-1, 1, 192).reshape(12, 16))
    with pytest.raises(InputError, match=r"a\.tif.*from -1 to 1"):
        create_modality(PHOTO[None]).read(tmp_path)


def test_nan_in_training_images_is_rejected_by_file_name(tmp_path):
    tifffile.imwrite(tmp_path / "good.tif", np.ones((4, 4), np.float32))
    tifffile.imwrite(tmp_path / "bad.tif", np.full((4, 4), np.nan, np.float32))
    with pytest.raises(InputError, match=r"bad\.tif.*NaN"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("shape", "options", "axes", "file_count", "expected_shape"),
    [
        ((5, 20, 24), {}, None, 2, (2, 5, 20, 24)),
        ((5, 20, 24), {}, None, 1, (5, 20, 24)),
        ((5, 20, 24), {}, "ZYX", 1, (1, 5, 20, 24)),
        ((5, 20, 24), {}, "YX", 2, (10, 20, 24)),
        ((20, 24, 5), {}, None, 2, (2, 20, 24, 5)),
        ((20, 24, 31), {}, "YXC", 2, (2, 20, 24, 31)),
        ((20, 24, 2), {"planarconfig": "contig"}, None, 1, (1, 20, 24, 2)),
        ((4, 20, 24), {"planarconfig": "separate"}, None, 1, (1, 4, 20, 24)),
        ((4, 20, 24), {"ome": True, "metadata": {"axes": "CYX"}}, None, 1, (1, 4, 20, 24)),
        ((3, 2, 20, 24), {"ome": True, "metadata": {"axes": "TCYX"}}, None, 1, (3, 2, 20, 24)),
        ((3, 2, 20, 24), {"imagej": True}, None, 2, (2, 6, 20, 24)),
        ((3, 2, 20, 24), {"imagej": True}, "CYX", 2, (6, 2, 20, 24)),
        ((2, 20, 24, 3), {"photometric": "rgb"}, None, 2, (4, 20, 24, 3)),
    ],
)
def test_every_tiff_plane_is_read_in_training_and_later(
    tmp_path, shape, options, axes, file_count, expected_shape
):
    values = draw_values((file_count, *shape))
    for index, stack in enumerate(values):
        tifffile.imwrite(
            tmp_path / f"{index}.tif", stack, **{"photometric": "minisblack"} | options
        )
    modality, dataset = fit_modality(tmp_path, Settings(axes=axes))
    np.testing.assert_array_equal(dataset.values, values.reshape(expected_shape), strict=True)
    assert modality.read(tmp_path, "train").compute_fingerprint() == dataset.compute_fingerprint()


def test_tiff_pages_of_another_size_are_logged(tmp_path, capsys):
    page = Image.fromarray(PHOTO)
    page.save(tmp_path / "a.tif", save_all=True, append_images=[page, page.resize((4, 4))])
    assert np.array_equal(read_dataset(tmp_path).values, [PHOTO, PHOTO])
    assert "differ in shape from the first in a.tif" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", [".gif", ".webp", ".png"])
def test_every_frame_of_an_animation_is_an_example(tmp_path, suffix):
    colors = [[255, 0, 0], [0, 200, 0], [0, 0, 90]]
    first, *others = (Image.new("RGB", (6, 4), tuple(color)) for color in colors)
    first.save(tmp_path / f"a{suffix}", save_all=True, append_images=others, lossless=True)
    assert read_dataset(tmp_path).values[:, 0, 0].tolist() == colors
    assert read_dataset(tmp_path, axes="TYX").values.shape == (1, 9, 4, 6)


@given(st.permutations("TZC"), st.integers(0, 3), st.integers(1, 3))
def test_merging_examples_inverts_splitting(axes, channel_axis_count, sample_count):
    pixels = draw_values((2, 3, 4, 5, 6, sample_count))
    header = Header((5, 6), "uint16", "L", sample_count, (2, 3, 4), "".join(axes))
    grouping = PlaneGrouping(header, channel_axis_count)
    examples = list(grouping.split_examples(pixels))
    assert len(examples) == grouping.example_count
    assert np.array_equal(grouping.merge_examples(examples), pixels)


def test_torch_dataset_of_another_size_is_rejected_for_training():
    images = torch.from_numpy(draw_values((4, 24, 32, 3), "uint8"))
    with pytest.raises(InputError, match="dataset's transform"):
        create_modality(PHOTO[None]).read(torch.utils.data.Subset(images, range(4)), "train")
