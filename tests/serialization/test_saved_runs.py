"""Run directories of each released format must open, resume and reproduce their saved results.

The files in fixtures/ are never rewritten, and a new format version adds its own. Commit 8b641bc
wrote those in version-1-resumable. A directory of runs has their samples and scores in expected/.
"""

import inspect
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import backdrift
import backdrift.api.loading
from backdrift.serialization.components import list_components, serialize_config
from backdrift.serialization.format_1 import compute_compatibility_id
from backdrift.serialization.run_directory import RunDirectory

FIXTURES = Path(__file__).parents[1] / "fixtures"
WEIGHTS_ONLY_RUNS = sorted((FIXTURES / "version-1").iterdir())
RESUMABLE = FIXTURES / "version-1-resumable"
EXPECTED = {
    path: json.loads(path.read_text()) for path in sorted(FIXTURES.glob("*/expected/*.json"))
}


def get_test_id(path):
    return f"{path.parents[1].name}/{path.stem}"


def get_condition(path):
    name = EXPECTED[path].get("condition")
    return name and path.parents[1] / "data" / name


def assert_samples_equal(samples, expected):
    if isinstance(samples, pd.DataFrame):
        assert samples.to_csv(index=False, lineterminator="\n") == expected
    elif isinstance(samples, list):
        assert samples == expected
    elif samples.dtype.kind == "f":
        np.testing.assert_allclose(samples, expected, rtol=1e-3, atol=1e-5)
    else:
        np.testing.assert_allclose(samples.astype(float), expected, atol=1)
        assert (samples == expected).mean() > 0.95


@pytest.mark.parametrize("run", WEIGHTS_ONLY_RUNS, ids=lambda run: run.name)
def test_weights_only_run_reproduces_samples_and_score(run):
    expected = json.loads((run / "expected.json").read_text())
    model = backdrift.load(run, device="cpu")
    samples = model.sample(4, seed=0, precision="float32", **expected["options"])
    if isinstance(samples, np.ndarray):
        np.testing.assert_allclose(samples.astype(float), expected["samples"], atol=1, rtol=1e-3)
        samples = np.array(expected["samples"], samples.dtype)
    else:
        assert np.array(samples).tolist() == expected["samples"]
    assert model.score(samples).bits_per_dim == pytest.approx(expected["bits"], rel=1e-3)


@pytest.mark.parametrize("path", EXPECTED, ids=get_test_id)
def test_run_reproduces_samples_and_score(path):
    expected = EXPECTED[path]
    root = path.parents[1]
    model = backdrift.load(root / "runs" / path.stem, device="cpu")
    for draw in expected["draws"]:
        options = dict(draw["options"])
        if "classifier" in options:
            options["classifier"] = root / "runs" / options["classifier"]
        assert_samples_equal(model.sample(2, **options), draw["samples"])
    score = model.score(root / "data" / expected["data"], condition=get_condition(path))
    assert score.bits_per_dim == pytest.approx(expected["bits_per_dim"], rel=1e-4)


@pytest.mark.parametrize("path", [p for p in EXPECTED if "resumed" in EXPECTED[p]], ids=get_test_id)
def test_run_resumes_to_recorded_loss_and_score(path, tmp_path):
    expected = EXPECTED[path]["resumed"]
    root = path.parents[1]
    data = root / "data" / EXPECTED[path]["data"]
    run = shutil.copytree(root / "runs" / path.stem, tmp_path / "run")
    condition = get_condition(path)
    backdrift.train(
        data, run, condition=condition, steps=expected["steps"], precision="float32", device="cpu"
    )
    model = backdrift.load(run, device="cpu")
    step, _, training_loss, _ = model.history.validation_history[-1]
    assert step == expected["steps"]
    # Muon iterates in bfloat16, whose rounding differs between processors.
    assert training_loss == pytest.approx(expected["training_loss"], rel=2e-3)
    score = model.score(data, condition=condition)
    assert score.bits_per_dim == pytest.approx(expected["bits_per_dim"], rel=2e-3)


def test_classifier_resumes(tmp_path):
    run = shutil.copytree(RESUMABLE / "runs" / "images-classifier", tmp_path / "classifier")
    model, data = RESUMABLE / "runs" / "images", RESUMABLE / "data" / "images"
    classifier = backdrift.train_classifier(model, data, run, steps=24, device="cpu")
    assert classifier.labels == ["dark", "light"]
    assert max(run.glob("checkpoints/*")).name == "step-000000024.safetensors"


def test_saved_calibration_is_selected():
    model = backdrift.load(RESUMABLE / "runs" / "images", device="cpu")
    assert model.describe_sampler(steps=4) == "calibrated sampler, 4 steps"


def test_resaved_run_is_format_2_and_keeps_its_calibration_and_classifier(tmp_path):
    original = backdrift.load(RESUMABLE / "runs/images", device="cpu")
    original.save(tmp_path / "run")
    shutil.copytree(RESUMABLE / "runs/images/calibrations", tmp_path / "run/calibrations")
    assert json.loads((tmp_path / "run/config.json").read_text())["format_version"] == 2
    model = backdrift.load(tmp_path / "run", device="cpu")
    assert model.describe_sampler(steps=4) == "calibrated sampler, 4 steps"
    options = {"label": "dark", "classifier": RESUMABLE / "runs/images-classifier", "seed": 0}
    assert np.array_equal(model.sample(2, **options), original.sample(2, **options))


def test_format_1_files_open_under_the_config_that_resuming_writes(tmp_path):
    """A run may be killed after its config.json is migrated, and before any other file is."""
    for path in EXPECTED:
        run = shutil.copytree(path.parents[1] / "runs" / path.stem, tmp_path / get_test_id(path))
        directory = RunDirectory(run)
        before = directory.read_model()
        directory.write_config(before.config)
        after = directory.read_model()
        assert serialize_config(after.config, {}) == serialize_config(before.config, {})


@pytest.mark.parametrize("name", ["images", "vectors", "lines-absorbing"])
def test_compatibility_id_of_a_new_model_matches_the_format_1_hash(name):
    """Pretrained models get their id this way, and their format-1 classifiers must accept it."""
    config = backdrift.load(RESUMABLE / "runs" / name, device="cpu").config
    stored = json.loads((RESUMABLE / "runs" / f"{name}-classifier/config.json").read_text())
    assert compute_compatibility_id(config.codec, config.process) == stored["classifies"]


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("*/schema.json")), ids=lambda p: p.parent.name
)
def test_stored_keys_of_every_component_are_unchanged(path):
    """To rename a parameter, map it to its old key in the `stored_keys` of its Component."""
    schema = json.loads(path.read_text())
    components = {component.tag: component for component in list_components()}
    for tag, expected_keys in schema.items():
        names = inspect.signature(components[tag].constructor).parameters
        keys = {components[tag].stored_keys.get(name, name) for name in names}
        assert keys >= set(expected_keys), tag
