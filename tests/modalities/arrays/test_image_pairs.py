"""Image to image: crops, tiles, the residual network and the files that come out."""

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from jobs import patch_before_step
from PIL import Image
from torch.nn import functional as F
from toys import SMALL_UNET

import backdrift
from backdrift import InputError
from backdrift.conditioning import Condition, ConditionField
from backdrift.conditioning.encoder import FieldSpec
from backdrift.modalities.arrays.pair_checks import compute_coverage
from backdrift.modalities.arrays.summaries import iterate_moments
from backdrift.modalities.arrays.tiling import TiledNetwork
from backdrift.networks.residual_unet import ResidualUNet

SIZES = [(40 + 4 * index, 72 - 4 * index) for index in range(6)]
OPTIONS = {"size": 16, "batch_size": 8, "network_size": SMALL_UNET}


def make_photograph(size, seed):
    coarse = np.random.default_rng(seed).integers(40, 216, (size[0] // 4, size[1] // 4, 3))
    return Image.fromarray(coarse.astype(np.uint8)).resize(size[::-1], Image.Resampling.BICUBIC)


def write_pairs(root, degrade):
    for name in ("sharp", "given"):
        (root / name).mkdir()
    for index, size in enumerate(SIZES):
        image = make_photograph(size, index)
        image.save(root / "sharp" / f"scene{index}.png")
        degrade(image).save(root / "given" / f"Scene{index}.tif")
    return root / "sharp", root / "given"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("pairs")
    sharp, small = write_pairs(root, lambda image: image.reduce(2))
    backdrift.train(sharp, root / "run", condition=small, steps=10, **OPTIONS)
    return root


@pytest.mark.parametrize("factor", [1, 4])
def test_both_sides_get_the_same_crop_and_flip(tmp_path, monkeypatch, factor):
    sharp, given_images = write_pairs(tmp_path, lambda image: image.reduce(factor))
    batches = []
    patch_before_step(monkeypatch, lambda step, batch: batches.append(batch))
    backdrift.train(sharp, condition=given_images, steps=4, flip=True, **OPTIONS)
    targets = torch.cat([batch.x for batch in batches]).flatten(1)
    conditions = torch.cat([batch.condition.fields["condition"].values for batch in batches])
    assert len(targets.unique(dim=0)) > 24
    assert F.cosine_similarity(targets, conditions.flatten(1)).min() > 0.95


def test_samples_have_the_size_and_name_of_their_condition(root, cli, tmp_path):
    status, _, _ = cli(
        "sample", root / "run", "--condition", root / "given", "--out", tmp_path / "a"
    )
    assert status == 0
    for index, size in enumerate(SIZES):
        sample = np.asarray(Image.open(tmp_path / "a" / f"Scene{index}.png"), float)
        assert np.abs(sample - make_photograph(size, index)).mean() < 5


def test_summary_writes_a_mean_and_an_uncertainty_map(root, tmp_path):
    model = backdrift.load(root / "run")
    options = {"condition": root / "given/Scene1.tif", "seed": 0}
    model.summarize_to(tmp_path / "out", 4, **options)
    expected = model.summarize(4, **options)
    np.testing.assert_allclose(
        Image.open(tmp_path / "out/mean/Scene1.png"), expected.mean[0], atol=0.5
    )
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out/std/Scene1.tif"), expected.std[0])
    assert Image.open(tmp_path / "out/std/Scene1.png").size == SIZES[1][::-1]


def test_fill_works_at_the_size_of_the_image(root):
    image = np.asarray(make_photograph(SIZES[2], 2))
    gaps = np.zeros(SIZES[2], bool)
    gaps[10:40, 5:50] = True
    condition = root / "given/Scene2.tif"
    (filled,) = backdrift.load(root / "run").fill(
        image * ~gaps[..., None], gaps, condition=condition, resamples=1
    )
    np.testing.assert_array_equal(filled[~gaps], image[~gaps])
    assert np.abs(filled[gaps] - image[gaps].astype(float)).mean() < 5


def test_score_has_one_value_for_each_file(root):
    model = backdrift.load(root / "run")
    score = model.score(root / "sharp", condition=root / "given")
    assert score.names == [f"scene{index}.png" for index in range(6)]
    assert (score.per_example < model.score(root / "sharp").per_example - 2).all()


def test_report_measures_held_out_pairs(root):
    report = backdrift.load(root / "run").evaluate(
        root / "sharp", condition=root / "given", features="pixels"
    )
    assert report.figures["error_of_mean"].value < 4
    assert 0.7 < report.figures["coverage_90"].value <= 1


def test_mismatched_pairs_are_named(tmp_path):
    sharp, small = write_pairs(tmp_path, lambda image: image.reduce(2))
    Image.new("RGB", (9, 30)).save(small / "Scene3.tif")
    with pytest.raises(InputError, match=r"scene3\.png is 52×60 and its condition 30×9"):
        backdrift.train(sharp, condition=small, steps=1, **OPTIONS)
    (small / "Scene3.tif").unlink()
    with pytest.raises(InputError, match=r"no condition for scene3\.png"):
        backdrift.train(sharp, condition=small, steps=1, **OPTIONS)


def test_one_source_cannot_serve_two_splits_with_equal_names(root):
    with pytest.raises(InputError, match="`valid_condition`"):
        backdrift.train(root / "sharp", valid=root / "sharp", condition=root / "given", **OPTIONS)


@pytest.mark.parametrize(
    "image", [np.full((9, 9, 3), 0.5), np.full((9, 9, 3), 30_000), np.ones((9, 9, 3), "u2")]
)
def test_condition_in_other_units_is_refused(root, image):
    with pytest.raises(InputError, match="same units"):
        backdrift.load(root / "run").sample(condition=image)


def test_mask_means_the_same_in_any_encoding():
    masks = np.random.default_rng(0).random((20, 8, 8)) < 0.5
    images = np.stack([make_photograph((8, 8), seed) for seed in range(20)])
    model = backdrift.train(
        images, condition=masks * np.uint8(255), steps=1, network_size=SMALL_UNET
    )
    expected = model.sample(condition=masks[0] * np.uint8(255), seed=0)
    for mask in (masks[0], masks[0] * 1.0, masks[0, :, :, None]):
        np.testing.assert_array_equal(model.sample(condition=mask, seed=0), expected)
    with pytest.raises(InputError, match=r"label map of \[0, 255\]"):
        model.sample(condition=masks[0] * 7)


def test_samples_never_replace_listed_conditions(root):
    paths = sorted((root / "given").iterdir())
    with pytest.raises(InputError, match="overlaps `condition`"):
        backdrift.load(root / "run").sample_to(root / "given", overwrite=True, condition=paths)


def test_corrupt_example_is_skipped_and_thumbnail_is_named(tmp_path):
    sharp, same = write_pairs(tmp_path, lambda image: image)
    content = (sharp / "scene2.png").read_bytes()
    (sharp / "scene2.png").write_bytes(content[: len(content) // 2])
    assert backdrift.train(sharp, condition=same, steps=1, **OPTIONS).conditions
    for path in (sharp / "scene0.png", same / "Scene0.tif"):
        Image.new("RGB", (3, 3)).save(path)
    with pytest.raises(InputError, match=r"scene0\.png is 3×3"):
        backdrift.train(sharp, condition=same, steps=1)


def test_arrays_of_several_sizes_and_volumes_are_conditions(root):
    images = [np.zeros((9, 9, 3), "u1"), np.zeros((12, 9, 3), "u1")]
    samples = backdrift.load(root / "run").sample(condition=images, steps=1)
    assert [sample.shape for sample in samples] == [(18, 18, 3), (24, 18, 3)]
    volumes = np.random.default_rng(0).normal(size=(6, 9, 10, 12))
    model = backdrift.train(
        volumes, condition=volumes + 1, axes="ZYX", steps=1, network_size=SMALL_UNET
    )
    np.testing.assert_allclose(model.sample(condition=volumes[0] + 1)[0], volumes[0], atol=0.2)


def test_categorical_model_learns_masks_of_any_size():
    images = np.stack([make_photograph((16, 16), seed).convert("L") for seed in range(64)])
    model = backdrift.train(
        images > 128,
        condition=images,
        process="absorbing",
        steps=120,
        batch_size=8,
        network_size=SMALL_UNET,
    )
    large = np.asarray(make_photograph((40, 28), 99).convert("L"))
    assert (model.sample(condition=large, steps=4, seed=0)[0] == (large > 128)).mean() > 0.8


def test_signal_with_the_same_positions_enters_as_channels():
    rng = np.random.default_rng(0)
    clean = rng.normal(size=(100, 40)).cumsum(1)
    noisy = clean + rng.normal(size=clean.shape)
    model = backdrift.train(clean, condition=noisy, steps=2, network_size=SMALL_UNET)
    assert (model.summarize(2, condition=noisy).mean - clean).std() < 0.8


@given(st.integers(1, 40), st.integers(1, 40), st.integers(4, 16), st.sampled_from([1, 2, 4]))
def test_tiles_reproduce_a_pointwise_network(height, width, side, alignment):
    def call_network(x, time, condition):
        assert max(x.shape[2:]) <= side
        image, offset = (condition.fields[name].values for name in ("image", "offset"))
        return x * time.view(-1, 1, 1, 1) + image + offset.view(-1, 1, 1, 1)

    x, image = torch.randn(2, 2, 3, height, width, generator=torch.Generator().manual_seed(0))
    values = torch.tensor([2.0, 3.0])
    condition = Condition.from_tensors(image=image, offset=values)
    actual = TiledNetwork(call_network, (side, side), alignment, ["image"])(x, values, condition)
    torch.testing.assert_close(actual, (x + 1) * values.view(-1, 1, 1, 1) + image)


@given(st.floats(0.02, 1), st.floats(-12, 12))
def test_untrained_residual_network_is_the_gaussian_posterior_mean(scale, log_snr):
    fields = {"given": FieldSpec("channels", (1, 4, 4))}
    network = ResidualUNet(1, 0, fields, torch.tensor([2.0, 0.5]).view(1, 2, 1, 1), scale)
    xt, image = torch.randn(2, 2, 1, 4, 4, generator=torch.Generator().manual_seed(0))
    condition = Condition({"given": ConditionField(image, torch.tensor([True, False]))})
    time = torch.full((2,), log_snr)
    a = time[0].sigmoid().sqrt()
    b = (-time[0]).sigmoid().sqrt()
    mean = torch.stack([2 * image[0] + 0.5, 0 * image[1]])
    variance = torch.tensor([scale**2, 1]).view(2, 1, 1, 1)
    expected = mean + a * variance / (a**2 * variance + b**2) * (xt - a * mean)
    torch.testing.assert_close(
        a * xt - b * network(xt, time, condition), expected, atol=1e-4, rtol=1e-4
    )


@given(st.integers(2, 5), st.lists(st.integers(0, 60), max_size=4))
def test_moments_are_independent_of_parts(draw_count, boundaries):
    samples = 1e6 + np.random.default_rng(0).normal(size=(60, 2))
    means, stds = zip(
        *iterate_moments(np.split(samples, sorted(boundaries)), draw_count), strict=True
    )
    np.testing.assert_allclose(means, samples.reshape(-1, draw_count, 2).mean(1))
    np.testing.assert_allclose(stds, samples.reshape(-1, draw_count, 2).std(1), atol=1e-8)


@pytest.mark.parametrize("level_count", [1, 3, 1000])
def test_coverage_of_exact_draws_is_nominal_despite_ties(level_count):
    values = np.random.default_rng(0).integers(level_count, size=(20_000, 20))
    assert compute_coverage(values[:, 0], values[:, 1:]).mean() == pytest.approx(0.9, abs=0.01)
