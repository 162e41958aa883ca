"""Classifier guidance with no scale given."""

import numpy as np
import pytest
from toys import SMALL_TRANSFORMER, SMALL_UNET, make_shaded_images

import backdrift


def test_default_guidance_separates_dark_from_light_images(cli, tmp_path):
    images, labels = make_shaded_images()
    run, classifier, output = tmp_path / "run", tmp_path / "classifier", tmp_path / "a.npy"
    settings = {"steps": 150, "network_size": SMALL_UNET}
    backdrift.train(images, run, **settings)
    backdrift.train_classifier(run, images, classifier, labels=labels, **settings)
    for label in ("dark", "light"):
        options = "--classifier", classifier, "--label", label, "--seed", 0, "--overwrite"
        assert cli("sample", run, "-n", 64, "--out", output, *options)[0] == 0
        assert ((np.load(output).mean((1, 2)) > 125) == (label == "light")).all()


def test_default_guidance_keeps_the_distribution_of_overlapping_classes(tmp_path):
    labels = np.arange(2000) % 2
    data = np.random.default_rng(0).normal(size=(2000, 2)) + np.outer(2 * labels - 1, [1, 0])
    model = backdrift.train(data, steps=100)
    classifier = backdrift.train_classifier(model, data, tmp_path, labels=labels, steps=150)
    samples = model.sample(1000, label=1, classifier=classifier, seed=0)
    assert samples.mean(0) == pytest.approx([1, 0], abs=0.25)
    assert samples.std(0) == pytest.approx([1, 1], abs=0.15)


def test_default_guidance_selects_the_alphabet_of_a_class(tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(1000) % 2
    words = ["".join(rng.choice(list("abcd" if label else "cdef"), 6)) for label in labels]
    settings = {"steps": 150, "batch_size": 64, "network_size": SMALL_TRANSFORMER}
    model = backdrift.train(words, **settings)
    backdrift.train_classifier(model, words, tmp_path, labels=labels, **settings)
    samples = model.sample(200, label=1, classifier=tmp_path, seed=0)
    assert np.mean([set(word) <= set("abcd") for word in samples]) > 0.85
    assert len(set(samples)) > 150
