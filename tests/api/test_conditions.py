"""Conditions through the Python interface and the command line."""

import json

import checkpoints
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from toys import SMALL_UNET

import backdrift
from backdrift import InputError
from backdrift.conditioning import Condition
from backdrift.data.fields import embedded_texts
from backdrift.runtime.randomness import RandomStream
from backdrift.training.batches import drop_fields

RNG = np.random.default_rng(0)
GIVEN = pd.DataFrame(
    {
        "offset": RNG.uniform(-2, 2, 2000),
        "side": RNG.choice(["left", "right"], 2000),
        "text": RNG.choice(["a high note", "a low note"], 2000),
    }
)
MEANS = np.stack(
    [GIVEN.offset, 2.0 * (GIVEN.side == "right"), 2.0 * (GIVEN.text == "a high note")], 1
)
VECTORS = MEANS + RNG.normal(0, 0.2, MEANS.shape)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    run = tmp_path_factory.mktemp("conditions") / "run"
    backdrift.train(
        VECTORS,
        run,
        condition=GIVEN,
        steps=600,
        batch_size=128,
        network_size={"width": 64, "depth": 2},
    )
    return backdrift.load(run)


def test_each_sample_follows_its_own_row(model):
    samples = model.sample(condition=GIVEN[:20], draws=30, seed=0).reshape(20, 30, 3)
    np.testing.assert_allclose(samples.mean(1), MEANS[:20], atol=0.25)
    assert samples.std(1).mean() == pytest.approx(0.2, abs=0.06)


def test_omitted_fields_are_unconditional(model):
    samples = model.sample(500, prompt="A high note.", where=["offset>=1"], seed=0)
    np.testing.assert_allclose(samples.mean(0), [1.5, 1, 2], atol=0.25)
    assert samples[:, 1].std() > 0.7  # Given the side, it would be 0.2.


def test_conditions_lower_the_bound_by_their_information(model):
    entropy = 3 * np.log2(0.2 * np.sqrt(2 * np.pi * np.e))
    # Each choice of two is one bit, and the offset has about log2(4 / (0.2 √(2πe))) + 0.13.
    information = 4.4
    conditional = 3 * model.score(VECTORS[:500], condition=GIVEN[:500]).bits_per_dim
    assert conditional == pytest.approx(entropy, abs=0.5)
    assert 3 * model.score(VECTORS[:500]).bits_per_dim > entropy + information - 0.5


def test_fill_takes_one_condition_for_each_example(model):
    gaps = np.where([True, False, False], np.nan, VECTORS[:8])
    filled = model.fill(gaps, condition=GIVEN[:8], seed=0, steps=20)
    np.testing.assert_allclose(filled[:, 0], GIVEN.offset[:8], atol=0.7)


@given(st.integers(1, 12))
def test_samples_are_independent_of_parts(model, part_size):
    options = {
        "condition": GIVEN[["side"]][:4],
        "where": ["offset<0"],
        "draws": 3,
        "seed": 1,
        "steps": 3,
    }
    parts = np.concatenate(list(model.stream(part_size=part_size, **options)))
    np.testing.assert_allclose(parts, model.sample(**options), atol=1e-4)


def test_accept_truncates_each_conditional(model):
    condition = {"offset": [-1.0, 1.0], "side": "left"}
    samples = model.sample(condition=condition, draws=100, accept=lambda x: x[2] > 1, seed=0)
    assert len(np.unique(samples, axis=0)) == 200 and samples[:, 2].min() > 1
    np.testing.assert_allclose(samples[:, 0].reshape(2, 100).mean(1), [-1, 1], atol=0.2)


def test_accept_that_never_holds_is_refused(model):
    with pytest.raises(InputError, match="`accept` kept 0 of 1,0"):
        model.sample(1, accept=lambda sample: False, steps=1)


def test_summary_matches_independent_draws(model):
    summary = model.summarize(200, condition=GIVEN[:3], seed=0)
    draws = model.sample(condition=GIVEN[:3], draws=1000, seed=0).reshape(3, 1000, 3)
    np.testing.assert_allclose(summary.mean, draws.mean(1), atol=0.03)
    np.testing.assert_allclose(summary.std, draws.std(1), rtol=0.2)


def test_report_checks_the_posterior(model):
    report = model.evaluate(VECTORS, condition=GIVEN, steps=8)
    assert report.figures["bits_per_dim"].value < report.figures["unconditional_bits_per_dim"].value
    assert "Posterior coverage" in report.html() and not report.memorised


def test_calibration_needs_conditions_and_serves_only_them(model):
    copy = backdrift.Model(model.config, model.network)
    with pytest.raises(InputError, match="Give some as `condition`"):
        copy.calibrate(3)
    assert copy.calibrate(3, condition=GIVEN).is_improvement
    assert "calibrated" in copy.describe_sampler(steps=3, where={"side": "left"})
    assert "calibrated" not in copy.describe_sampler(steps=3)


def test_commands_take_conditions(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", VECTORS[:40])
    np.save("signal.npy", RNG.normal(size=(40, 64)).cumsum(1))
    GIVEN[:40].to_csv("given.csv", index=False)
    sources = ["--condition", "given.csv", "--condition", "signal.npy"]
    assert cli("train", "x.npy", "--out", "run", "--steps", 2, *sources)[0] == 0
    assert cli("sample", "run", *sources, "--steps", 2, "--out", "a.npy")[0] == 0
    assert np.load("a.npy").shape == (40, 3)
    flags = ["--prompt", "low", "--where", "side=left", "--steps", 2, "--accept", "numpy:any"]
    assert cli("sample", "run", *flags, "--summary", "--out", "b.npz")[0] == 0
    assert np.load("b.npz")["std"].shape == (1, 3)
    assert cli("score", "run", "x.npy", "--condition", "signal=signal.npy")[0] == 0
    assert "side (2 categories)" in cli("info", "run")[1]
    for arguments, message in [
        (["train", "x.npy", "--out", "run", "--steps", 3], "takes the condition 'signal'"),
        (["sample", "run", "--condition", "signal=x.npy", "--out", "c.npy"], "shape (40, 3)"),
        (["sample", "run", "--where", "colour=red", "--out", "c.npy"], "colour"),
        (["sample", "run", *sources, "-n", 7, "--out", "c.npy"], "with --draws"),
        (
            [
                "sample",
                "run",
                "--condition",
                "signal=signal.npy",
                "--out",
                "signal.npy",
                "--overwrite",
            ],
            "overlaps",
        ),
    ]:
        status, _, error = cli(*arguments)
        assert status == 2 and message in error


def test_resuming_is_exact_and_refuses_other_conditions(tmp_path):
    options = {"condition": GIVEN[:50], "steps": 2}
    first = backdrift.train(VECTORS[:50], tmp_path / "run", **options)
    again = backdrift.train(VECTORS[:50], tmp_path / "run", **options)
    torch.testing.assert_close(first.network.state_dict(), again.network.state_dict())
    with pytest.raises(InputError, match="The data differs"):
        backdrift.train(VECTORS[:50], tmp_path / "run", condition=GIVEN[50:100], steps=4)


def test_validation_data_needs_its_own_conditions():
    options = {"valid": VECTORS[50:100], "condition": GIVEN[:50], "steps": 1}
    with pytest.raises(InputError, match="`valid_condition`"):
        backdrift.train(VECTORS[:50], **options)
    assert backdrift.train(VECTORS[:50], valid_condition=GIVEN[50:100], **options).conditions


def test_every_subset_of_fields_occurs_in_training():
    condition = Condition.from_tensors(**dict.fromkeys("abc", torch.zeros(20_000)))
    dropped = drop_fields(condition, 0.1, RandomStream(0))
    field_counts = sum(field.present.long() for field in dropped.fields.values())
    # A fifth of the 90% that are kept have a uniform count of fields.
    expected = [0.1 + 0.045, 0.045, 0.045, 0.72 + 0.045]
    np.testing.assert_allclose(field_counts.bincount() / 20_000, expected, atol=0.01)


def test_label_beside_a_field_is_often_absent():
    condition = Condition.from_tensors(label=torch.zeros(20_000).long(), text=torch.zeros(20_000))
    fields = drop_fields(condition, 0.2, RandomStream(0)).fields
    cases = 2 * fields["label"].present + fields["text"].present
    np.testing.assert_allclose(cases.bincount() / 20_000, [0.1, 0.4, 0.1, 0.4], atol=0.01)


@pytest.fixture
def captioned_directory(tmp_path):
    directory = tmp_path / "photos"
    for index in range(80):
        name = f"{'ab'[index % 2]}/{index}.png"
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 3 * index).save(directory / name)
        with (directory / "metadata.jsonl").open("a") as file:
            print(json.dumps({"file_name": name, "text": f"the cat {index}"}), file=file)
    return directory


def test_prompt_gets_no_random_label(captioned_directory):
    model = backdrift.train(captioned_directory, steps=1, network_size=SMALL_UNET)
    received = []
    model.network.register_forward_pre_hook(lambda _, inputs: received.append(inputs[2]))
    model.sample(2, prompt="the cat", steps=1)
    assert model.labels == ["a", "b"] and list(received[0].fields) == ["text"]


def test_pretrained_embeddings_are_cached(captioned_directory, tmp_path, monkeypatch):
    checkpoints.save_masked_lm(tmp_path / "encoder")
    options = {"text_encoder": str(tmp_path / "encoder"), "network_size": SMALL_UNET}
    backdrift.train(captioned_directory, tmp_path / "run", steps=1, **options)
    model = backdrift.load(tmp_path / "run")
    (field,) = model.config.conditions.fields
    embeddings = field.prepare(np.array(["the cat", "", "the cat a a a a"], object), True)[:]
    alone = field.prepare(np.array(["the cat"], object), True)[:]
    np.testing.assert_allclose(embeddings[:1], alone, atol=1e-5)
    assert field.encode(embeddings).present.tolist() == [True, False, True]
    monkeypatch.setattr(embedded_texts, "_load_encoder", None)
    backdrift.train(captioned_directory, tmp_path / "run", steps=2)
