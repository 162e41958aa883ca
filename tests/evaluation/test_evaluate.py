import json

import numpy as np
import pytest
import scipy.linalg
from checkpoints import save_vision_model
from toys import SMALL_TRANSFORMER, SMALL_UNET, make_shaded_images

import backdrift
from backdrift.evaluation.distances import (
    compute_coverage,
    compute_frechet_distance,
    compute_kernel_distance,
)
from backdrift.modalities.text.evaluator import compute_ngram_distance

RNG = np.random.default_rng(0)


def test_frechet_distance_matches_the_matrix_root():
    first, second = RNG.normal(size=(2, 200, 5)) @ RNG.normal(size=(2, 5, 5))
    first_cov = np.cov(first.T)
    second_cov = np.cov(second.T)
    root = scipy.linalg.sqrtm(first_cov @ second_cov).real
    expected = np.trace(first_cov + second_cov - 2 * root)
    shift = np.square(first.mean(0) - second.mean(0)).sum()
    assert compute_frechet_distance(first, second) == pytest.approx(expected + shift)


def test_frechet_distance_of_few_wide_vectors_from_themselves_is_zero():
    features = RNG.normal(size=(50, 2048))
    assert compute_frechet_distance(features, features) == pytest.approx(0, abs=1e-8)


def test_kernel_distance_is_unbiased_and_exact_for_two_points():
    draws = [compute_kernel_distance(*RNG.normal(size=(2, 10, 3))) for _ in range(400)]
    assert abs(np.mean(draws)) < 3 * np.std(draws) / 20
    assert compute_kernel_distance(np.ones((4, 2)), np.zeros((4, 2))) == pytest.approx(8 + 1 - 2)


def test_dropped_mode_lowers_recall_but_not_precision():
    real, samples = RNG.normal(size=(2, 400, 2))
    real[200:] += 50
    assert compute_coverage(samples, real) > 0.9 and compute_coverage(
        real, samples
    ) == pytest.approx(0.5, abs=0.05)


def test_ngram_distance_is_total_variation():
    assert compute_ngram_distance(1, ["ab"], ["ba"]) == 0
    assert compute_ngram_distance(2, ["aab"], ["aac"]) == 0.5


@pytest.mark.parametrize("is_copying", [True, False])
def test_copies_of_training_examples_are_flagged(monkeypatch, is_copying):
    data = RNG.normal(size=(1000, 12))
    model = backdrift.train(data, steps=1)
    drawn = data[:300] + 0.01 if is_copying else RNG.normal(size=(300, 12))
    monkeypatch.setattr(model, "sample", lambda *_, **__: drawn)
    report = model.evaluate(data, n=300)
    assert report.memorised == is_copying and report.figures["copies"].floor == 0
    assert is_copying or report.figures["nearer_to_training"].value == pytest.approx(0.5, abs=0.12)


def test_training_improves_the_figures():
    angles = RNG.uniform(0, 2 * np.pi, 2600)
    ring = np.c_[np.cos(angles), np.sin(angles)] + 0.05 * RNG.normal(size=(2600, 2))
    before, after = (
        backdrift.train(ring[600:], steps=steps).evaluate(ring[:600]).figures for steps in (1, 300)
    )
    assert after["precision"].value > before["precision"].value
    assert after["bits_per_dim"].value < before["bits_per_dim"].value


def test_command_writes_a_self_contained_page_and_json(cli, tmp_path):
    save_vision_model(tmp_path / "vision")
    np.save(tmp_path / "a.npy", make_shaded_images()[0])
    backdrift.train(tmp_path / "a.npy", tmp_path / "run", steps=2, network_size=SMALL_UNET)
    options = "--features", tmp_path / "vision", "--steps", 3, "--out", tmp_path / "a.html"
    arguments = "evaluate", tmp_path / "run", tmp_path / "a.npy", *options
    report = json.loads(cli(*arguments, "--json")[1])
    assert report["figures"]["kernel_distance"]["count"] == 32 and "only 32" in report["notes"][-1]
    assert report["settings"]["sampler"] == "multistep sampler, 3 steps"
    page = (tmp_path / "a.html").read_text()
    assert page.count('src="') == page.count('src="data:image/png') == 5
    assert cli(*arguments)[0] == 2


@pytest.mark.parametrize("kind", ["lines", "text"])
def test_page_escapes_html_in_text(kind):
    lines = [f"<script>{index}</script>" * 4 for index in range(80)]
    window = {"window": 40} if kind == "text" else {}
    model = backdrift.train(lines, kind=kind, steps=2, network_size=SMALL_TRANSFORMER, **window)
    page = model.evaluate(lines, n=8, steps=2).html()
    assert "<script" not in page and "&lt;script&gt;" in page
