"""The typed keywords of the public functions match the configs that they are parsed into."""

from dataclasses import fields
from functools import partial

import numpy as np
import pytest
import torch
from toys import make_vectors

import backdrift
from backdrift import InputError
from backdrift.cli.commands import app
from backdrift.cli.flags import replace_parameters_with_flags
from backdrift.sampler_config import SamplerConfig, SamplerOptions
from backdrift.settings import Settings, TrainOptions


def test_train_options_match_settings():
    assert list(TrainOptions.__annotations__) == list(Settings.model_fields)


def test_sampler_options_match_sampler_config():
    assert list(SamplerOptions.__annotations__) == [field.name for field in fields(SamplerConfig)]


@pytest.mark.parametrize(
    "options", [{"stepz": 3}, {"prefix": "a"}, {"temperature": 0.5}, {"eta": 0.5}, {"resamples": 2}]
)
def test_inapplicable_sampling_option_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        backdrift.train(make_vectors(), steps=1).sample(1, **options)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("`batch_size=4` is small.", "--batch-size 4 is small."),
        ("`types={'a b': 'number'}`", "--type 'a b=number'"),
        ("`missing=['a=NA', '?']`", "--missing 'a=NA' --missing '?'"),
        ("Pass `overwrite=True` or `base`.", "Pass --overwrite or --from."),
        ("Use `types`, not `zero_terminal_snr`.", "Use --type, not `zero_terminal_snr`."),
    ],
)
def test_command_line_names_flags(message, expected):
    assert replace_parameters_with_flags(message, app) == expected


def test_partial_is_a_sampler():
    def jump_to_mean(process, denoiser, x, times, rng, scale):
        yield scale * denoiser(x, times[0].expand(len(x))).x0

    model = backdrift.train(make_vectors(), steps=1)
    samples = model.sample(2, sampler=partial(jump_to_mean, scale=0))
    np.testing.assert_allclose(samples, model.codec.decode(torch.zeros(2, 2)))


def test_classifier_function_may_declare_labels_and_guidance():
    def log_prob(x, time, labels):
        return x[:, 0] * (2 * labels - 1)

    model = backdrift.train(make_vectors(), steps=1)
    expected = model.sample(2, classifier=log_prob, label=1, guidance=3, seed=0)
    log_prob.labels = ["left", "right"]
    log_prob.guidance = 3
    assert np.array_equal(model.sample(2, classifier=log_prob, label="right", seed=0), expected)


def test_unconditional_model_rejects_a_condition():
    with pytest.raises(InputError, match="trained without a `condition`"):
        backdrift.train(make_vectors(), steps=1).sample(1, condition=np.zeros((1, 2)))
