import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import make_shaded_images, make_vectors

import backdrift
from backdrift.data.arrays.array_files import read_array
from backdrift.data.arrays.layout import Layout
from backdrift.data.dataset import Dataset
from backdrift.data.splits import split_randomly
from backdrift.modalities.arrays.scaled_arrays import ScaledArrayCodec
from backdrift.modalities.arrays.symbol_arrays import SymbolArrayCodec
from backdrift.modalities.registry import fit_modality
from backdrift.runtime.randomness import RandomStream
from backdrift.settings import Settings

shapes = st.lists(st.sampled_from([1, 2, 3, 5, 40]), max_size=3).map(tuple)


@given(shapes, st.sampled_from(["uint8", "int16", "int64", "bool", "float32", "float64"]))
def test_decode_inverts_encode_for_any_shape_and_dtype(shape, dtype):
    values = np.random.default_rng(0).uniform(0, 200, (6, *shape))
    values = (values > 100 if dtype == "bool" else values).astype(dtype)
    codec_classes = [ScaledArrayCodec] + [SymbolArrayCodec] * (values.dtype.kind != "f")
    for codec_class in codec_classes:
        codec = codec_class.fit(values, Layout.from_values(values, axes="TYX"[3 - len(shape) :]))
        decoded = codec.decode(codec.encode(values))
        assert decoded.dtype == values.dtype and decoded.shape == values.shape
        np.testing.assert_allclose(decoded, values, atol=1e-4)


@given(st.floats(-1e9, 1e9), st.floats(1e-3, 1e6))
def test_features_are_standardized_in_any_units(offset, scale):
    values = np.random.default_rng(0).normal(size=(500, 2)) * [scale, 1] + [offset, 0]
    x = ScaledArrayCodec.fit(values, Layout.from_values(values)).encode(values)
    np.testing.assert_allclose(x.mean(0), 0, atol=1e-2)
    np.testing.assert_allclose(x.std(0), 1, atol=1e-2)


@given(st.integers(100, 2000), st.integers(0, 100))
def test_duplicates_stay_on_one_side_of_the_split(count, seed):
    values = np.random.default_rng(seed).integers(0, 2 * count, (count, 1))
    training, validation = split_randomly(Dataset(values), None, 5)
    assert len(training) + len(validation) == count and len(validation) > 0
    assert not np.isin(validation.values, training.values).any()


@pytest.mark.parametrize(
    "names", [("images", "labels"), ("x_train", "y_train"), ("X", "Y"), ("scans", "labels")]
)
def test_archive_example_and_label_keys_are_found(tmp_path, names):
    np.savez(tmp_path / "a.npz", **dict(zip(names, (np.eye(3), [5, 6, 5]), strict=True)))
    dataset = read_array(tmp_path / "a.npz", "train")
    assert np.array_equal(dataset.values, np.eye(3)) and dataset.labels.tolist() == ["5", "6", "5"]


@pytest.mark.parametrize(
    ("count", "expected"), [(4, 0), (5, 1), (10, 2), (19, 2), (20, 2), (50, 5)]
)
@pytest.mark.parametrize("kind", ["vectors", "symbols", "lines"])
def test_small_data_is_validated(kind, count, expected):
    source = {
        "vectors": make_vectors(count),
        "symbols": make_shaded_images(count)[0],
        "lines": [f"line {index}" for index in range(count)],
    }[kind]
    process = "uniform" if kind == "symbols" else None
    modality, dataset = fit_modality(source, Settings(process=process))
    assert len(modality.split(dataset, hold_out=True)[1]) == expected


def test_tuning_on_small_data_is_validated_and_resumes(tmp_path):
    base = backdrift.train(make_vectors(), steps=1)
    backdrift.train(make_vectors(12), tmp_path, base=base, steps=1)
    history = backdrift.train(make_vectors(12), tmp_path, steps=2).history.validation_history
    assert [point.validation_loss is not None for point in history] == [True, True]


def fit_scaled_codec(values):
    return ScaledArrayCodec.fit(values, Layout.from_values(values))


def decode_extremes(codec):
    return codec.decode(torch.tensor([[-1e4], [1e4]]).expand(2, *codec.encoded_shape))


def test_samples_exceed_tails_but_not_natural_limits():
    rng = np.random.default_rng(0)
    columns = [rng.normal(500, 5, 1000), rng.gamma(3, size=1000), rng.beta(3, 3, 1000)]
    values = np.stack([*columns, rng.uniform(3, 5, 1000), np.full(1000, 0.1)], axis=1)
    lowest, highest = decode_extremes(fit_scaled_codec(values))
    assert lowest[0] < values[:, 0].min() - 2 and highest[0] > values[:, 0].max() + 2
    assert lowest[1] == lowest[2] == 0 and highest[2] == 1
    assert (lowest[3], highest[3]) == pytest.approx((3, 5), abs=0.1)
    assert lowest[4] == highest[4] == 0.1


def test_float16_samples_stay_finite():
    values = np.random.default_rng(0).uniform(3e4, 6.5e4, (12, 1)).astype(np.float16)
    assert np.isfinite(decode_extremes(fit_scaled_codec(values))).all()


@pytest.mark.parametrize("has_margins", [True, False])
def test_fill_is_not_clamped_below_observed_values(has_margins):
    codec = fit_scaled_codec(np.random.default_rng(0).uniform(1, 46, (50, 40, 1)))
    if not has_margins:
        codec = ScaledArrayCodec.from_range(codec.layout, 1, 46, is_integer=False)
    expected = np.linspace(56.95, 53.93, 40).reshape(1, 40, 1)
    expected[0, 10:12, 0] = 58, -5
    observed = expected.copy()
    observed[0, 10:12] = np.nan
    extended = codec.extend_range(np.nan_to_num(observed), np.isnan(observed))
    gap = extended.decode(codec.encode(expected))[0, 10:12, 0]
    assert gap == pytest.approx([58, 1], abs=1e-4)


def draw_censored_values(count, seed=0):
    """Return channels with point masses at the minimum, at both ends, inside, and nowhere."""
    normal = np.random.default_rng(seed).normal(size=(4, count))
    rain = np.maximum(normal[0] - 0.553, 0)
    trades = np.where(np.abs(normal[2]) < 0.5, 0, normal[2] - 0.5 * np.sign(normal[2]))
    return np.stack([rain, normal[1].clip(-1.1, 0.7), trades, normal[3]], axis=1)


@given(st.integers(0, 100), st.sampled_from(["float32", "float64"]))
def test_point_masses_decode_exactly_after_dequantization(seed, dtype):
    values = draw_censored_values(400, seed).astype(dtype)
    codec = fit_scaled_codec(values)
    decoded = codec.decode(codec.encode(values, RandomStream(seed)))
    is_mass = np.isin(values, np.array([0, -1.1, 0.7], dtype))
    assert np.array_equal(decoded[is_mass], values[is_mass])
    np.testing.assert_allclose(decoded, values, atol=1e-5)


def test_rounded_measurements_are_not_point_masses():
    values = np.random.default_rng(0).normal(size=(5000, 2)).round(1)
    assert fit_scaled_codec(values).mass_locations is None


def test_discrete_channel_decodes_to_its_own_values_only():
    values = np.c_[np.tile([0.5, 1.5, 4.0], 100), make_vectors(300)]
    decoded = fit_scaled_codec(values).decode(torch.linspace(-3, 3, 200)[:, None].expand(-1, 3))
    assert set(decoded[:, 0]) == {0.5, 1.5, 4.0}


def test_encoding_cost_makes_the_score_of_a_point_mass_a_bound():
    # A standard normal model of encoded values gives the point mass a known probability.
    codec = fit_scaled_codec(draw_censored_values(2000)[:, :1])
    zeros = np.zeros((20_000, 1))
    x = codec.encode(zeros, RandomStream(0))
    nats = codec.compute_encoding_cost(zeros, x) - torch.distributions.Normal(0, 1).log_prob(
        x[:, 0]
    )
    grid = codec.encode(zeros[:1]) + torch.linspace(-1, 1, 20_001)[:, None]
    center = grid.mean()
    half_width = grid[codec.decode(grid) == 0].max() - center
    probability = torch.special.ndtr(center + half_width) - torch.special.ndtr(center - half_width)
    assert -probability.log() < nats.mean() < -probability.log() + 1.1


def test_point_masses_keep_their_rate_in_a_saved_run(tmp_path):
    values = draw_censored_values(3000)
    backdrift.train(values, tmp_path, steps=300)
    samples = backdrift.load(tmp_path).sample(3000, seed=0)
    for channel, mass in (0, 0), (1, -1.1), (1, 0.7), (2, 0), (3, 0):
        expected = (values[:, channel] == mass).mean()
        assert (samples[:, channel] == mass).mean() == pytest.approx(expected, abs=0.06)
    assert samples[:, 0].min() == 0


def test_encoding_is_fixed_unless_it_dequantizes_point_masses():
    images = make_shaded_images(8)[0]
    codecs_and_values = [(SymbolArrayCodec.fit(images, Layout.from_values(images)), images)]
    for values in (images, make_vectors(), draw_censored_values(400)):
        codecs_and_values.append((fit_scaled_codec(values), values))
    for codec, values in codecs_and_values:
        is_fixed = torch.equal(codec.encode(values), codec.encode(values, RandomStream(0)))
        assert codec.has_fixed_encoding == is_fixed
    assert not is_fixed
