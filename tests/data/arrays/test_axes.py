import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter
from sklearn.datasets import load_digits
from toys import SMALL_UNET, make_shaded_images

import backdrift
from backdrift import InputError
from backdrift.data.arrays.layout import Layout


def draw_noise(*shape):
    return np.random.default_rng(0).normal(size=shape)


def draw_smooth_noise(shape, axes):
    return gaussian_filter(draw_noise(100, *shape), 2, axes=[axis + 1 for axis in axes])


def draw_market_windows():
    rng = np.random.default_rng(0)
    prices = 100 + draw_noise(600, 24, 1).cumsum(1) + rng.normal(0, 0.1, (600, 24, 4))
    return np.dstack([prices, rng.random((600, 24)), rng.normal(3e6, 2e5, (600, 24))])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (draw_market_windows(), (6, 24)),
        (draw_market_windows().transpose(0, 2, 1), (6, 24)),
        (draw_market_windows()[:, :6], (6, 6)),
        (draw_smooth_noise((24, 6), [0]), (6, 24)),
        (draw_smooth_noise((21, 96), [1]), (21, 96)),
        (draw_noise(9, 100, 2), (2, 100)),
        (draw_noise(9, 6, 1), (1, 6)),
        (draw_smooth_noise((8, 32), [0, 1]), (1, 8, 32)),
        (load_digits().images / 16, (1, 8, 8)),
        (load_digits().images[:, :, 1:7] / 16, (1, 8, 6)),
        (make_shaded_images(8, (24, 6))[0], (1, 24, 6)),
        (draw_noise(9, 27, 31), (1, 27, 31)),
        (draw_noise(9, 5, 16, 20), (5, 16, 20)),
        (draw_noise(9, 16, 20, 5), (5, 16, 20)),
        (draw_noise(9, 3, 16, 20), (3, 16, 20)),
        (draw_noise(9, 8, 8, 40), (40, 8, 8)),
        (draw_smooth_noise((12, 12, 10), [1, 2]), (12, 12, 10)),
        (draw_smooth_noise((40,), [0]), (1, 40)),
        (draw_noise(100, 40), (40,)),
        (draw_smooth_noise((40,), [0]) * np.where(np.arange(40) < 5, 1e4, 1), (40,)),
    ],
    ids=lambda value: str(getattr(value, "shape", value)),
)
def test_axes_are_inferred_from_shape_and_values(values, expected):
    assert Layout.from_values(values).network_shape == expected


@pytest.mark.parametrize("shape", [(24, 6), (12, 12, 12), (10, 12, 14), (2, 5, 8, 8)])
def test_ambiguous_shape_requires_axes(shape):
    with pytest.raises(InputError, match="`axes`"):
        Layout.from_values(draw_noise(50, *shape))


@pytest.mark.parametrize(
    ("axes", "shape", "expected"),
    [
        ("C", (40,), (40,)),
        ("t", (7,), (1, 7)),
        ("TC", (3, 5), (5, 3)),
        ("ct", (3, 5), (3, 5)),
        ("YX", (100, 2), (1, 100, 2)),
        ("XY", (3, 5), (1, 5, 3)),
        ("HWC", (2, 3, 5), (5, 2, 3)),
        ("NCHW", (5, 3, 2), (5, 3, 2)),
        ("ZYX", (5, 3, 2), (5, 3, 2)),
        ("TYXC", (2, 5, 7, 3), (6, 5, 7)),
    ],
)
def test_explicit_axes_set_the_layout(axes, shape, expected):
    assert Layout.from_values(draw_noise(2, *shape), axes=axes).network_shape == expected


@given(st.permutations("CZYX"))
def test_any_axis_order_maps_to_the_same_network_input_and_back(order):
    canonical = draw_noise(2, 2, 3, 4, 5)
    values = np.einsum(f"nCZYX->n{''.join(order)}", canonical)
    layout = Layout.from_values(values, axes="".join(order))
    planes = layout.to_network(values)
    assert np.array_equal(np.sort(planes, 1), np.sort(canonical.reshape(2, 6, 4, 5), 1))
    assert np.array_equal(layout.from_network(planes), values)
    assert layout.with_size((8, 9)).network_shape == (6, 8, 9)


@pytest.mark.parametrize(
    ("axes", "cause"),
    [("TT", "at most once"), ("AB", "at most once"), ("CYX", "names 3 axes"), ("TZ", "both Y")],
)
def test_invalid_axes_are_rejected(axes, cause):
    with pytest.raises(InputError, match=cause):
        Layout.from_values(draw_noise(2, 3, 5), axes=axes)


def test_windows_keep_channel_units_and_reject_transposed_input():
    windows = draw_market_windows()
    model = backdrift.train(windows, steps=2, network_size=SMALL_UNET)
    ratios = model.sample(8, seed=0, steps=2)[..., 4]
    assert ratios.min() >= 0 and ratios.max() <= 1 and ratios.std() > 0.05
    with pytest.raises(InputError, match="shape"):
        model.score(windows.transpose(0, 2, 1))


def test_explicit_axes_are_saved_with_the_run(cli, tmp_path):
    np.save(tmp_path / "a.npy", draw_noise(8, 2, 4, 4, 3))
    for options in ["--axes", "zyxc", "--steps", 1], ["--steps", 2]:
        assert cli("train", tmp_path / "a.npy", "--out", tmp_path / "run", *options)[0] == 0
    model = backdrift.load(tmp_path / "run")
    assert model.codec.encoded_shape == (6, 4, 4)
    assert model.sample(1, steps=2).shape == (1, 2, 4, 4, 3)
