"""With default settings, the bound lies just above the entropy of data whose entropy is known."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from toys import SMALL_UNET

import backdrift

DISTRIBUTIONS = {
    "coins": (lambda rng, shape: rng.integers(0, 2, shape).astype(float), 1.0),
    "dice": (lambda rng, shape: rng.integers(1, 7, shape), math.log2(6)),
    "mask": (
        lambda rng, shape: (255 * (rng.random(shape) < 0.25)).astype(np.uint8),
        2 - 0.75 * math.log2(3),
    ),
    "normal": (lambda rng, shape: rng.normal(size=shape), math.log2(2 * math.pi * math.e) / 2),
}


@pytest.mark.parametrize("shape", [(), (16,), (6, 6)], ids=str)
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_bound_is_within_0_15_bits_of_the_entropy(name, shape):
    draw, entropy = DISTRIBUTIONS[name]
    rng = np.random.default_rng(0)
    kind = "images" if len(shape) == 2 else None
    model = backdrift.train(draw(rng, (2000, *shape)), steps=20, kind=kind)
    score = model.score(draw(rng, (2000 if shape == () else 300, *shape)))
    assert -2.5 * score.stderr < score.bits_per_dim - entropy < 0.15


@pytest.mark.parametrize("distribution", [stats.poisson(4), stats.geom(0.3), stats.randint(0, 100)])
def test_bound_on_counts_includes_their_rare_values(distribution):
    counts = distribution.rvs(6000, random_state=0)
    model = backdrift.train(counts[:4000], steps=20)
    score = model.score(counts[4000:])
    assert -2.5 * score.stderr < score.bits_per_dim - distribution.entropy() / math.log(2) < 0.15


def test_dependence_between_dice_is_learned():
    rolls = np.random.default_rng(0).integers(1, 7, (3000, 1)).repeat(2, axis=1)
    model = backdrift.train(rolls[:2000], steps=200)
    score = model.score(rolls[2000:])
    assert -2.5 * score.stderr < score.bits_per_dim - math.log2(6) / 2 < 0.15
    samples = model.sample(500, seed=0)
    assert (samples[:, 0] == samples[:, 1]).mean() > 0.9


def test_each_column_has_its_own_support():
    rng = np.random.default_rng(0)
    wide = rng.normal(0, 1000, (3000, 1)).round()
    data = np.c_[rng.integers(0, 2, (3000, 3)), rng.integers(0, 40, (3000, 1)), wide]
    entropy = (3 + math.log2(40) + math.log2(2 * math.pi * math.e * 1e6) / 2) / 5
    score = backdrift.train(data[:2000], steps=20).score(data[2000:])
    assert -2.5 * score.stderr < score.bits_per_dim - entropy < 0.15


def test_value_outside_the_support_costs_tens_of_bits():
    masks = np.random.default_rng(0).choice(np.array([0, 255], np.uint8), (300, 4, 4))
    model = backdrift.train(masks, steps=2, network_size=SMALL_UNET)
    outliers = masks[:50].copy()
    outliers[:, 0, 0] = 128
    extra_bits = 16 * (model.score(outliers).bits_per_dim - model.score(masks[:50]).bits_per_dim)
    # Good-Turing gives any other value 12 bits, and a standard normal density 8 more for this one.
    assert 15 < extra_bits < 30
    assert np.isin(model.sample(100, seed=0), [0, 255]).mean() > 0.995


def test_tuning_refits_the_support():
    rolls = np.random.default_rng(0).integers(1, 7, (1000, 2))
    tuned = backdrift.train(rolls + 2, base=backdrift.train(rolls, steps=2), steps=2)
    frequencies = np.bincount(tuned.sample(1000, seed=0).ravel()) / 2000
    np.testing.assert_allclose(frequencies, [0] * 3 + [1 / 6] * 6, atol=0.05)


def test_measured_variance_is_saved_once_and_a_named_one_is_kept(tmp_path):
    data = np.random.default_rng(0).normal(size=(500, 1)).repeat(2, axis=1)
    trained = backdrift.train(data, tmp_path / "default", steps=100)
    negative_log_snr, log_error = backdrift.load(tmp_path / "default").process.variance
    assert torch.equal(log_error, trained.process.variance[1])
    # Two noisy copies of a standard normal value leave an error of 1 / (1 + 2 SNR).
    middle = negative_log_snr.abs() < 2
    expected = -torch.log1p(2 * torch.exp(-negative_log_snr))
    torch.testing.assert_close(log_error[middle], expected[middle], atol=0.25, rtol=0)
    saved = (tmp_path / "default" / "model.safetensors").stat().st_ino
    backdrift.train(data, tmp_path / "default")
    assert (tmp_path / "default" / "model.safetensors").stat().st_ino == saved
    assert backdrift.train(data, steps=1, variance="small").process.variance == "small"
