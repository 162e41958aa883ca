"""A modality with a condition of its own, added from outside the package in this one file.

Its examples are wind directions, given the time of day. A direction in degrees is encoded as a
number of unit variance, and NaN marks a reading that is missing.
"""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import backdrift
from backdrift import GaussianDiffusion, InputError, Schedule
from backdrift.data.codec import Codec
from backdrift.data.dataset import Dataset
from backdrift.modalities.base import Modality
from backdrift.modalities.design import Design
from backdrift.modalities.registry import register_modality
from backdrift.networks.mlp import MLP
from backdrift.run_config import Recipe
from backdrift.serialization.components import Component, ComponentConfig

NOISE_DEGREES = 5.0


@dataclass
class WindLog:
    """Directions at two masts, shape (count, 2), and the hour of each, shape (count, 1)."""

    directions: np.ndarray
    hours: np.ndarray


@dataclass(frozen=True, eq=False)
class WindCodec(Codec):
    mean: float
    scale: float

    encoded_shape = (2,)
    is_density = True

    def describe(self):
        return "wind directions"

    def encode(self, values, rng=None):
        return torch.tensor((values - self.mean) / self.scale).float().nan_to_num()

    def decode(self, x):
        return x.double().numpy() * self.scale + self.mean

    def compute_encoding_cost(self, values, x):
        return torch.full((len(x),), 2 * math.log(self.scale), dtype=torch.float64)

    def compute_loss_mask(self, values):
        return torch.from_numpy(np.isfinite(values))


class WindModality(Modality):
    components = (Component("wind_codec", WindCodec),)

    @classmethod
    def accepts(cls, source, kind):
        return isinstance(source, WindLog)

    @classmethod
    def fit(cls, source, settings, validation_source):
        modality = cls(WindCodec(np.nanmean(source.directions), np.nanstd(source.directions)))
        return modality, modality.read(source)

    def read(self, source, split="test"):
        return Dataset(source.directions, conditions={"hour": source.hours})

    def design_model(self, job):
        process = GaussianDiffusion(Schedule.geometric(200, 0.01, 20), precondition=True)
        fields = job.conditions.specs
        network = ComponentConfig(MLP, inputs=2, outputs=2, fields=fields, width=64, depth=2)
        return Design(process, network, Recipe(256, 1e-2))

    def fill(self, pipeline, source, rng, options):
        gaps = np.isnan(source)
        known = self.codec.encode(source)
        filled = pipeline.generate(len(source), known=known, gaps=torch.from_numpy(gaps))
        return np.where(gaps, self.codec.decode(filled), source)

    def list_suffixes(self):
        return (".npy",)

    def write(self, parts, count, path):
        np.save(path, np.concatenate(list(parts)))


register_modality(WindModality)


def simulate_log(count, seed):
    """The wind turns by 5 degrees an hour, and each mast adds noise of its own."""
    rng = np.random.default_rng(seed)
    hours = rng.uniform(0, 24, (count, 1))
    return WindLog(100 + 5 * hours + rng.normal(0, NOISE_DEGREES, (count, 2)), hours)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    log = simulate_log(4000, seed=0)
    log.directions[::10, 1] = np.nan
    directory = tmp_path_factory.mktemp("wind")
    for steps in (300, 700):
        backdrift.train(log, directory, steps=steps)
    return backdrift.load(directory)


@pytest.mark.parametrize("hour", [4, 20])
def test_samples_follow_the_condition(model, hour):
    samples = model.sample(500, condition={"hour": [[hour]]}, seed=0)
    np.testing.assert_allclose(samples.mean(0), 100 + 5 * hour, atol=2.5)
    np.testing.assert_allclose(samples.std(0), NOISE_DEGREES, rtol=0.35)


def test_samples_without_the_condition_cover_the_day(model):
    assert model.sample(500, seed=0).std() == pytest.approx(5 * 24 / math.sqrt(12), rel=0.15)


def test_guidance_zero_ignores_the_condition(model):
    guided = model.sample(4, condition={"hour": [[4]]}, guidance=0, seed=0)
    np.testing.assert_allclose(guided, model.sample(4, sampler="multistep", seed=0), atol=0.01)


def test_fill_keeps_known_values_and_uses_the_condition(model):
    directions = np.tile([200.0, np.nan], (100, 1))
    filled = model.fill(directions, condition={"hour": [[20]]}, seed=0)
    assert (filled[:, 0] == 200).all()
    assert filled[:, 1].mean() == pytest.approx(200, abs=3)


def test_score_is_near_the_conditional_entropy(model):
    entropy = math.log2(NOISE_DEGREES * math.sqrt(2 * math.pi * math.e))
    log = simulate_log(1000, seed=1)
    assert entropy - 0.1 < model.score(log).bits_per_dim < entropy + 0.4
    shuffled = WindLog(log.directions, log.hours[::-1])
    assert model.score(shuffled).bits_per_dim > entropy + 2


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ({"minute": [[1]]}, "no condition 'minute'"),
        ({"hour": [[1, 2]]}, r"'hour' has shape \(1, 2\)"),
        ({"hour": [[1], [2]]}, "2 values of hour for 3 examples"),
    ],
)
def test_invalid_condition_is_named(model, condition, message):
    with pytest.raises(InputError, match=message):
        model.sample(3, condition=condition)
