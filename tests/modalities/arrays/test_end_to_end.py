import json
import math

import numpy as np
import pytest
import torch
from PIL import Image
from toys import SMALL_UNET, make_shaded_images, make_vectors, write_image_directory

import backdrift
from backdrift import InputError

NARROW_DDPM = {"width": 32, "multipliers": [1, 1]}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A directory of dark and light images, with a run trained on them."""
    root = tmp_path_factory.mktemp("shades")
    write_image_directory(root / "data", *make_shaded_images())
    backdrift.train(root / "data", root / "run", steps=200, network_size=SMALL_UNET)
    return root


@pytest.fixture(scope="module")
def model(directory):
    return backdrift.load(directory / "run")


def test_subdirectory_name_is_a_label(model):
    assert model.sample(8, label="dark", seed=0).mean((1, 2)).max() < 60
    assert model.sample(8, label="light", guidance=2, seed=0).mean((1, 2)).min() > 190


def test_classifier_guidance_selects_the_class(directory, model):
    classifier = directory / "classifier"
    backdrift.train_classifier(
        model, directory / "data", classifier, steps=150, network_size=SMALL_UNET
    )
    for label, is_light in ("dark", False), ("light", True):
        samples = model.sample(16, label=label, classifier=classifier, guidance=2, seed=0)
        assert ((samples.mean((1, 2)) > 125) == is_light).mean() > 0.85


def test_samples_do_not_depend_on_batch_size(model):
    single, batched = (model.sample(10, seed=3, batch_size=size).astype(int) for size in (10, 4))
    assert batched.shape == (10, 8, 8) and np.abs(single - batched).max() <= 1


def test_fill_keeps_known_pixels_and_matches_them(model):
    images = make_shaded_images(8, seed=1)[0]
    mask = np.arange(64).reshape(8, 8) >= 32
    filled = model.fill(images, mask, seed=0)
    assert np.array_equal(filled[:, ~mask], images[:, ~mask])
    assert np.abs(filled[:, mask].mean(1) - images[:, mask].mean(1)).max() < 30


def test_inversion_editing_and_interpolation_stay_near_their_inputs(model):
    images = make_shaded_images(2, seed=1)[0]
    noise = model.invert(images[:1], label="dark")
    reconstructed = model.sample(1, label="dark", noise=noise, steps=50)
    assert np.abs(reconstructed - images[:1].astype(int)).mean() < 2
    assert np.abs(model.edit(images, 0.3, seed=0) - images.astype(int)).mean() < 15
    path = model.interpolate(images[0], images[1], 3)
    assert np.abs(path[[0, -1]] - images.astype(int)).mean() < 2


def test_score_is_reproducible_and_between_entropy_and_8_bits(model):
    images = make_shaded_images(32, seed=1)[0]
    score = model.score(images)
    assert math.log2(20) < score.bits_per_dim < 8 and score.network_calls <= 32
    assert sum(score.terms.values()) == pytest.approx(score.bits_per_dim)
    assert model.score(images, batch_size=5).bits_per_dim == pytest.approx(score.bits_per_dim, 1e-4)


def test_command_line_samples_fills_scores_and_describes(cli, directory, tmp_path):
    run = directory / "run"
    out = tmp_path / "samples"
    status, stdout, stderr = cli("sample", run, "-n", 3, "--out", out)
    assert (status, stdout.strip()) == (0, str(out)) and "multistep sampler" in stderr
    assert [Image.open(file).size for file in out.iterdir()] == [(8, 8)] * 3
    assert cli("sample", run, "--out", out)[0] == 2
    Image.fromarray(np.eye(8, dtype=bool)).save(tmp_path / "mask.png")
    mask_option = ("--mask", tmp_path / "mask.png")
    assert cli("fill", run, out, *mask_option, "--out", tmp_path / "a.npy")[0] == 0
    assert np.load(tmp_path / "a.npy")[0, 0, 1] == np.asarray(Image.open(out / "00000.png"))[0, 1]
    score = json.loads(cli("score", run, out, "--json")[1])
    assert {"bits_per_dim", "stderr", "per_example", "network_calls", "terms"} <= score.keys()
    assert "dark, light" in cli("info", run)[1]
    assert {path.name for path in run.iterdir()} >= {"logs", "previews", "model.safetensors"}


def test_tuning_starts_from_the_base_model(model):
    tuned = backdrift.train(
        make_shaded_images()[0], base=model, labels=make_shaded_images()[1], steps=2
    )
    assert tuned.sample(4, label="light", seed=0).mean() > 190


def test_vector_model_matches_data_moments_and_entropy():
    model = backdrift.train(make_vectors(4000), steps=300)
    samples = model.sample(2000, seed=0)
    np.testing.assert_allclose(samples.std(0), [50, 1e-3], rtol=0.1)
    assert np.corrcoef(samples.T)[0, 1] == pytest.approx(0.8, abs=0.05)
    entropy = math.log2(2 * math.pi * math.e * 50 * 1e-3 * 0.6) / 2
    score = model.score(make_vectors(2000, seed=1))
    assert score.is_density and -3 * score.stderr < score.bits_per_dim - entropy < 0.25
    filled = model.fill(np.tile([1e4 + 50, np.nan], (200, 1)), seed=0, steps=50)
    assert filled[:, 1].mean() == pytest.approx(0.8e-3, abs=0.2e-3)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((27, 31), "uint8"), ((20, 200, 3), "uint8"), ((9, 9, 6), "float32"), ((100, 2), "int16")],
)
def test_samples_have_the_shape_and_type_of_the_data(shape, dtype):
    data = make_shaded_images(4, shape)[0].astype(dtype)
    samples = backdrift.train(data, steps=2, batch_size=2).sample(2, steps=2)
    assert samples.shape == (2, *shape) and samples.dtype == dtype


@pytest.mark.parametrize(
    "settings",
    [
        *({"predict": name} for name in ("eps", "x0", "score", "mean")),
        {"schedule": "cosine", "zero_terminal_snr": True, "weighting": "min-snr"},
        {"weighting": "elbo", "schedule": "linear"},
        {"variance": "learned", "schedule": "sigmoid"},
        *({"process": name} for name in ("uniform", "absorbing", "ordinal", "embedding", "bert")),
        {"process": "autoregressive"},
        {"process": "absorbing", "preset": "d3pm", "network_size": NARROW_DDPM},
        {"preset": "d3pm", "network_size": NARROW_DDPM},
    ],
    ids=str,
)
def test_saved_run_gives_the_samples_and_score_of_the_trained_model(tmp_path, settings):
    data = make_shaded_images(8, (4, 4))[0] // 32
    trained = backdrift.train(data, tmp_path, steps=3, batch_size=4, **settings)
    loaded = backdrift.load(tmp_path)
    steps = trained.process.get_preview_step_count()
    assert np.array_equal(*(model.sample(2, seed=0, steps=steps) for model in (trained, loaded)))
    assert trained.score(data[:1]).bits_per_dim == loaded.score(data[:1]).bits_per_dim > 0


def test_ddpm_preset_matches_published_network_and_optimizer():
    model = backdrift.train(
        make_shaded_images(2, (32, 32, 3))[0], preset="ddpm", steps=1, batch_size=1
    )
    assert model.info()["parameters"] == 35_746_307  # As in google/ddpm-cifar10-32.
    recipe = model.config.training.recipe
    assert (recipe.learning_rate, recipe.warmup_steps) == (2e-4, 5000)
    torch.testing.assert_close(model.process.schedule.betas[[0, -1]].tolist(), [1e-4, 0.02])


class CustomNetwork(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 2)

    def forward(self, x, time, condition):
        return self.layer(torch.cat([x, time[:, None]], dim=1))


def test_custom_network_trains_and_loads(tmp_path):
    trained = backdrift.train(make_vectors(), tmp_path, network=CustomNetwork(), steps=5)
    with pytest.raises(InputError, match=r"load\(run, network=...\)"):
        backdrift.load(tmp_path)
    loaded = backdrift.load(tmp_path, network=CustomNetwork())
    assert np.array_equal(loaded.sample(3, seed=0), trained.sample(3, seed=0))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing"], "does not exist"),
        (["empty"], "holds no images"),
        (["nan.npy"], "NaN, first in example 1"),
        (["valid.npy", "--steps", "0"], "steps"),
        (["valid.npy", "--predict", "noise"], "predict"),
        (["valid.npy", "--flip"], "Only images"),
        (["valid.npy", "--device", "abacus"], "abacus"),
        (["valid.npy", "--size", "8x8"], "not a stack of images"),
        (["valid.npy", "--process", "uniform"], "integers"),
        (["valid.npy", "--config", "zero.toml", "--predict", "eps"], "zero terminal SNR"),
    ],
)
def test_invalid_input_is_rejected_without_creating_a_run(
    cli, tmp_path, monkeypatch, arguments, cause
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "zero.toml").write_text("zero_terminal_snr = true")
    np.save("nan.npy", [[0, 1], [np.nan, 2]])
    np.save("valid.npy", make_vectors(30))
    status, _, message = cli("train", *arguments, "--out", "run")
    assert status == 2 and cause in message
    assert not (tmp_path / "run").exists()


def test_demo_draws_a_grid_and_an_animation(tmp_path):
    grid, animation = backdrift.demo(tmp_path, steps=3)
    assert Image.open(grid).size == Image.open(animation).size
    assert Image.open(animation).n_frames > 10


@pytest.mark.parametrize(("size", "levels", "patch"), [({}, 4, 1), ({"widths": [16, 16]}, 2, 2)])
def test_only_the_automatic_size_has_a_level_at_full_resolution(size, levels, patch):
    model = backdrift.train(make_shaded_images(8, (20, 20))[0], steps=1, network_size=size)
    network = model.config.network.arguments
    assert (len(network["widths"]), len(network["depths"])) == (levels, levels)
    assert network["patch"] == patch


def test_anchors_stay_at_mode_and_farthest_value(tmp_path):
    images = make_shaded_images(24, (16, 16, 3))[0]
    images[:, :8] = 250, 0, 90
    backdrift.train(images, tmp_path, steps=3)
    model = backdrift.load(tmp_path)
    anchors = model.network.head.anchors.detach().view(2, 3, 1, 1).expand(-1, -1, 16, 16)
    assert model.codec.decode(anchors)[:, 0, 0].tolist() == [[250, 0, 90], [30, 219, 219]]
