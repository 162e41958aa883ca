"""`fill` keeps the size, mode and known pixels of its input, whatever the model's size and mode."""

from types import SimpleNamespace
from unittest.mock import Mock

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from toys import SMALL_UNET, make_shaded_images

import backdrift
from backdrift import InputError
from backdrift.data.arrays.layout import Layout
from backdrift.data.images.masks import read_mask
from backdrift.modalities.arrays import filling
from backdrift.modalities.arrays.scaled_arrays import ScaledArrayCodec
from backdrift.modalities.arrays.symbol_arrays import SymbolArrayCodec
from backdrift.modalities.arrays.writing import write_samples

GRAY = ScaledArrayCodec.from_range(Layout((8, 8), "uint8", 2), 0, 255)
RGB = ScaledArrayCodec.from_range(Layout((8, 8, 3), "uint8", 2, 2), 0, 255)
RGBA = ScaledArrayCodec.from_range(Layout((8, 8, 4), "uint8", 2, 2), 0, 255)
UNIT = ScaledArrayCodec.from_range(Layout((8, 8), "float32", 2), 0, 1, is_integer=False)
MASK = np.zeros((32, 80), bool)
MASK[8:24, 60:] = True  # Outside the center crop.
CENTER = (16, 72)


def generate_white(count, known, gaps):
    return known.where(~gaps, 1)


def generate_mean(count, known, gaps):
    """Fill with a function of everything that the model is shown."""
    return known.where(~gaps, known.mean((1, 2, 3), keepdim=True))


def fill_gaps(codec, source, mask=MASK, generate=generate_white):
    pipeline = SimpleNamespace(generate=generate, has_condition_per_example=False)
    return filling.fill_examples(pipeline, codec, source, mask)


def draw_pixels(shape, dtype="uint8", high=200, seed=0):
    return np.random.default_rng(seed).uniform(0, high, shape).astype(dtype)


def fill_file(codec, path, mask=MASK):
    output_path = path.with_stem("filled")
    filled = fill_gaps(codec, path, mask)
    write_samples(codec, [filled], len(filled), output_path)
    return output_path


@pytest.mark.parametrize("codec", [GRAY, RGB, RGBA, UNIT], ids=["L", "RGB", "RGBA", "float"])
@pytest.mark.parametrize(
    ("mode", "suffix"),
    [(mode, ".png") for mode in ("1", "L", "LA", "RGB", "RGBA", "P")]
    + [(mode, ".tif") for mode in ("CMYK", "P", "RGBA")],
)
def test_file_keeps_its_size_mode_and_known_pixels(tmp_path, codec, mode, suffix):
    pixels = draw_pixels((32, 80, 4))
    pixels[:8, :, 3] = 0
    pixels[-1] = 255
    image = Image.fromarray(pixels if "A" in mode else pixels[..., :3]).convert(mode)
    image.save(tmp_path / f"a{suffix}")
    filled = Image.open(fill_file(codec, tmp_path / f"a{suffix}"))
    assert (filled.mode, filled.size) == (mode, image.size)
    assert np.array_equal(np.asarray(filled)[~MASK], np.asarray(image)[~MASK])
    assert np.array_equal(*(np.asarray(i.convert("RGBA"))[~MASK] for i in (filled, image)))
    assert filled.convert("RGBA").getpixel(CENTER[::-1]) == (255, 255, 255, 255)


@pytest.mark.parametrize("channel_shape", [(), (3,), (4,)])
@pytest.mark.parametrize("white", [4095, 65535])
def test_16_bit_file_keeps_its_depth(tmp_path, channel_shape, white):
    pixels = draw_pixels((32, 80, *channel_shape), "uint16", white)
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(pixels))
    filled = imagecodecs.png_decode(fill_file(RGB, tmp_path / "a.png").read_bytes())
    np.testing.assert_array_equal(filled[~MASK], pixels[~MASK], strict=True)
    assert filled[CENTER].min() == white


def test_icc_profile_and_color_key_are_kept(tmp_path):
    profile = imagecodecs.cms_profile("linearrgb")
    image = Image.new("RGB", (80, 32), (128, 128, 128))
    image.save(tmp_path / "a.png", icc_profile=profile, transparency=(1, 2, 3))
    filled = fill_gaps(RGB, tmp_path / "a.png", generate=lambda count, known, gaps: known * 0)
    write_samples(RGB, [filled], 1, tmp_path / "b.png")
    result = Image.open(tmp_path / "b.png")
    assert (result.info["icc_profile"], result.info["transparency"]) == (profile, (1, 2, 3))
    assert result.getpixel(CENTER[::-1]) == (55, 55, 55)  # sRGB 128, in linear light.


@given(
    st.tuples(st.integers(5, 50), st.integers(5, 50)),
    st.sampled_from(["uint8", "int64", "float32"]),
    st.floats(0.1, 1),
)
def test_masked_values_have_no_effect_on_arrays_of_any_size(size, dtype, gap_fraction):
    mask = draw_pixels(size, "float64", 1, seed=2) < gap_fraction
    mask[0, 0] = True
    pixels = draw_pixels((2, *size, 3)).astype(dtype)
    altered = np.where(mask[..., None], 255 - pixels, pixels)
    filled = fill_gaps(RGB, pixels, mask, generate_mean)
    np.testing.assert_array_equal(filled[:, ~mask], pixels[:, ~mask], strict=True)
    assert np.array_equal(filled, fill_gaps(RGB, altered, mask, generate_mean))


def test_masked_values_do_not_change_the_inferred_range_of_a_file(tmp_path):
    pixels = draw_pixels((32, 80), "float32", 1)
    tifffile.imwrite(tmp_path / "a.tif", pixels)
    tifffile.imwrite(tmp_path / "b.tif", np.where(MASK, -9999, pixels))
    first, second = fill_gaps(GRAY, tmp_path, generate=generate_mean)
    assert np.array_equal(first, second) and 0.2 < first[CENTER] < 0.6


def test_wide_gap_is_filled_by_overlapping_windows():
    generate = Mock(wraps=generate_white)
    mask = np.tile(np.arange(80) >= 8, (16, 1))
    filled = fill_gaps(GRAY, np.zeros((16, 80), np.uint8), mask, generate)[0]
    assert (filled[:, 12:] == 255).all() and not filled[:, :8].any()
    assert all((~call.kwargs["gaps"]).sum() >= 32 for call in generate.call_args_list)


def test_isolated_gaps_take_neighboring_values():
    mask = draw_pixels((64, 72), high=10) == 0
    assert (fill_gaps(GRAY, np.where(mask, 0, 90).astype(np.uint8), mask) == 90).all()


def test_nan_in_a_tiff_is_a_gap_and_ome_metadata_is_kept(tmp_path):
    codec = ScaledArrayCodec.from_range(Layout((2, 8, 8), "float32", 2, 0), 0, 1, is_integer=False)
    stack = draw_pixels((2, 3, 32, 80), "float32", 0.5)
    stack[1, 2, MASK] = np.nan
    metadata = {"axes": "CZYX", "PhysicalSizeX": 0.25}
    tifffile.imwrite(
        tmp_path / "a.tif", stack, photometric="minisblack", ome=True, metadata=metadata
    )
    with tifffile.TiffFile(fill_file(codec, tmp_path / "a.tif", None)) as tiff:
        filled = tiff.asarray()
        assert tiff.series[0].axes == "CZYX" and 'PhysicalSizeX="0.25"' in tiff.ome_metadata
    np.testing.assert_array_equal(filled[~np.isnan(stack)], stack[~np.isnan(stack)], strict=True)
    assert np.isfinite(filled).all() and filled[1, 2][CENTER] == pytest.approx(1)


def test_large_label_map_gets_only_known_labels():
    codec = SymbolArrayCodec(Layout((8, 8), "uint8", 2), torch.tensor([0, 10, 20]))
    filled = fill_gaps(codec, 10 * draw_pixels((32, 80), high=3))[0]
    assert np.unique(filled).tolist() == [0, 10, 20] and filled[CENTER] == 10


@pytest.mark.parametrize("max_bytes", [0, 2**30])
def test_directory_keeps_its_names_and_masks_match_by_name(tmp_path, monkeypatch, max_bytes):
    monkeypatch.setattr(filling, "MAX_IN_MEMORY_BYTES", max_bytes)
    output_names = {
        "a.jpg": "a.jpg.png",
        "a.webp": "a.webp",
        "b.jpg": "b.png",
        "c/d.gif": "c/d.gif",
        "e.bmp": "e.bmp",
        "f.ppm": "f.ppm",
    }
    for directory in ("in/c", "masks/c", "out"):
        (tmp_path / directory).mkdir(parents=True)
    Image.new("L", (3, 3)).save(tmp_path / "masks/0-unused.png")
    for name in output_names:
        size = (20, ord(name[0]) - 70)
        Image.fromarray(draw_pixels((*size, 3))).save(tmp_path / "in" / name)
        mask = Image.fromarray(np.broadcast_to(np.arange(20)[:, None] >= 10, size).copy())
        mask.save((tmp_path / "masks" / name).with_suffix(".png"))
    filled = fill_gaps(GRAY, tmp_path / "in", tmp_path / "masks")
    write_samples(GRAY, [filled], len(filled), tmp_path / "out")
    for name, output_name in output_names.items():
        before = np.asarray(Image.open(tmp_path / "in" / name).convert("RGB"))
        after = np.asarray(Image.open(tmp_path / "out" / output_name).convert("RGB"))
        assert np.array_equal(before[:10], after[:10]) and after[15:].min() > 150
    with pytest.raises(InputError, match="Write to a directory"):
        write_samples(GRAY, [filled], len(filled), tmp_path / "all.npy")


@pytest.mark.parametrize(
    "mask",
    [
        Image.fromarray(MASK),
        Image.fromarray(MASK * np.uint8(2)),
        Image.fromarray(MASK * np.uint16(1)),
        Image.fromarray(MASK * np.uint16(65535)),
        Image.fromarray(MASK * np.float32(1)),
        Image.fromarray(MASK[..., None] * np.uint8([128, 0, 0])).quantize(),
        Image.fromarray(np.dstack([np.full_like(MASK, 255, np.uint8), MASK * np.uint8(255)])),
        Image.fromarray(MASK[::4, ::4]),
    ],
    ids=lambda mask: mask.mode,
)
def test_masks_in_any_mode_select_the_same_pixels(mask):
    assert np.array_equal(fill_gaps(GRAY, np.zeros((32, 80), np.uint8), mask)[0] > 0, MASK)


@pytest.mark.parametrize("channel_axis", [0, -1])
@pytest.mark.parametrize("positions", [(6,), (6, 7)])
def test_array_mask_may_omit_its_example_and_channel_axes(positions, channel_axis):
    mask = draw_pixels(positions) > 100
    expected = np.stack([mask] * 3, axis=channel_axis)
    layout = Layout(expected.shape, "float32", len(positions), channel_axis % expected.ndim)
    for given_mask in (mask, [mask] * 2, expected, [expected] * 2):
        assert np.array_equal(read_mask(given_mask, layout, 2), [expected] * 2)


@pytest.mark.parametrize(
    ("source", "mask", "cause"),
    [
        (np.zeros((32, 80)), Image.new("L", (32, 32), 255), "aspect ratio"),
        (np.zeros((32, 80)), np.ones((8, 8)), "does not fit"),
        (np.zeros((32, 80)), np.zeros((32, 80)), "nothing to fill"),
        (np.full((32, 80), 0.5), MASK, "fractions"),
        (np.full((5, 64), np.nan), None, "has shape"),
        (np.full((5, 5000), np.nan), None, "too elongated"),
    ],
)
def test_invalid_input_is_rejected(source, mask, cause):
    with pytest.raises(InputError, match=cause):
        fill_gaps(GRAY, source, mask)


def test_trained_model_fills_in_place_and_with_one_label_for_each_image(cli, tmp_path):
    images, labels = make_shaded_images(8)
    run = tmp_path / "run"
    model = backdrift.train(images, run, labels=labels, steps=2, network_size=SMALL_UNET)
    photo = tmp_path / "photo.png"
    pixels = draw_pixels((32, 80, 3))
    Image.fromarray(pixels).save(photo)
    Image.fromarray(MASK).save(tmp_path / "mask.png")
    command = ("fill", run, photo, "--mask", tmp_path / "mask.png", "--steps", 2, "--overwrite")
    status, _, message = cli(*command, "--out", tmp_path / "a.jpg")
    assert status == 2 and ".png" in message
    assert cli(*command, "--out", photo)[0] == 0
    assert np.array_equal((np.asarray(Image.open(photo)) != pixels).any(axis=2), MASK)

    options = {"label": ["dark", "light"], "steps": 2, "seed": 0}
    masks = [np.eye(8), np.ones((32, 80))]
    filled = model.fill([Image.fromarray(images[0]), photo], masks, **options)
    assert [image.shape for image in filled] == [(8, 8), (32, 80, 3)]
    from_files = model.fill(list(map(Image.fromarray, images[:2])), np.eye(8), **options)
    assert np.array_equal(from_files, model.fill(images[:2], np.eye(8), **options))
    assert type(from_files + 1) is np.ndarray and np.isscalar(from_files.mean())


def test_masked_array_with_several_channel_axes_is_filled_at_its_size():
    layout = Layout((2, 3, 8, 8), "float32", 2, position_axes=(2, 3))
    codec = ScaledArrayCodec.from_range(layout, 0, 1, is_integer=False)
    values = draw_pixels((2, 3, 32, 80), "float32", 0.5)
    masked = np.ma.masked_array(values, np.broadcast_to(MASK, values.shape))
    filled = fill_gaps(codec, masked, None)[0]
    np.testing.assert_array_equal(filled[..., ~MASK], values[..., ~MASK], strict=True)
    np.testing.assert_allclose(filled[:, :, *CENTER], 1, atol=1e-6)


def test_run_on_palette_maps_resumes_samples_and_fills_with_their_palette(tmp_path):
    palette = [0, 0, 0, 128, 0, 0, 0, 128, 0]
    maps = tmp_path / "maps"
    maps.mkdir()
    for seed in range(4):
        image = Image.fromarray(draw_pixels((32, 80), high=3, seed=seed))
        image.putpalette(palette)
        image.save(maps / f"{seed}.png")
    for steps in (1, 2):
        backdrift.train(maps, tmp_path / "run", steps=steps, process="absorbing", size=8)
    model = backdrift.load(tmp_path / "run")
    model.write(model.sample(1, steps=2), tmp_path / "out")
    model.write(model.fill(maps, MASK, steps=2), tmp_path / "out", overwrite=True)
    for name in ("00000.png", "3.png"):
        result = Image.open(tmp_path / "out" / name)
        assert result.getpalette() == palette and np.max(result) <= 2
    assert np.array_equal(np.asarray(result)[~MASK], np.asarray(image)[~MASK])
