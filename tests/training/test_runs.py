import errno
import json
import math
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from jobs import patch_before_step
from toys import SMALL_TRANSFORMER, SMALL_UNET, load_final_state, make_shaded_images, make_vectors

import backdrift
from backdrift import InputError, TrainingError
from backdrift.run_config import Recipe
from backdrift.runtime.distributed import DistributedContext
from backdrift.runtime.randomness import RandomStream
from backdrift.serialization import tensor_files
from backdrift.serialization.run_directory import RunDirectory
from backdrift.training import trainer
from backdrift.training.objectives import Batch, Objective
from backdrift.training.train_state import TrainState

JOBS = {
    "images": (
        make_shaded_images()[0],
        {"labels": make_shaded_images()[1], "flip": True, "network_size": SMALL_UNET},
    ),
    "text": (["abc", "de"] * 20, {"network_size": SMALL_TRANSFORMER}),
}


def assert_same_state(first, second):
    torch.testing.assert_close(load_final_state(first), load_final_state(second), rtol=0, atol=0)


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_run_resumes_to_identical_state(tmp_path, monkeypatch, job, stop):
    data, settings = JOBS[job]
    backdrift.train(data, tmp_path / "whole", steps=12, batch_size=8, **settings)
    patch_before_step(monkeypatch, lambda step, _: signal.raise_signal(stop) if step == 5 else None)
    with pytest.raises(KeyboardInterrupt):
        backdrift.train(data, tmp_path / "parts", steps=12, batch_size=8, **settings)
    assert backdrift.load(tmp_path / "parts").history.step == 5
    backdrift.train(data, tmp_path / "parts", steps=12, batch_size=8, **settings)
    assert_same_state(tmp_path / "whole", tmp_path / "parts")


def test_checkpoints_and_previews_preserve_training_state(tmp_path, monkeypatch):
    backdrift.train(make_vectors(), tmp_path / "rarely", steps=10)
    monkeypatch.setattr(trainer, "MIN_VALIDATION_INTERVAL", 1)
    backdrift.train(make_vectors(), tmp_path / "often", steps=10)
    assert_same_state(tmp_path / "rarely", tmp_path / "often")
    assert len(list((tmp_path / "often" / "checkpoints").iterdir())) == 2


def test_truncated_checkpoint_resumes_from_previous_one(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "MIN_VALIDATION_INTERVAL", 1)
    for name in ("whole", "damaged"):
        backdrift.train(make_vectors(), tmp_path / name, steps=10)
    newest = max((tmp_path / "damaged" / "checkpoints").iterdir())
    newest.write_bytes(newest.read_bytes()[:-100])
    backdrift.train(make_vectors(), tmp_path / "damaged", steps=10)
    assert_same_state(tmp_path / "whole", tmp_path / "damaged")


def test_finished_run_extends_but_rejects_other_data_and_settings(tmp_path):
    backdrift.train(make_vectors(), tmp_path, steps=3)
    with pytest.raises(InputError, match="data differs"):
        backdrift.train(make_vectors(seed=1), tmp_path, steps=6)
    with pytest.raises(InputError, match="seed = 0, not 1"):
        backdrift.train(make_vectors(), tmp_path, steps=6, seed=1)
    with RunDirectory(tmp_path).lock(), pytest.raises(InputError, match="Another trainer"):
        backdrift.train(make_vectors(), tmp_path, steps=6)
    assert backdrift.train(make_vectors(), tmp_path, steps=60).history.step > 3


def test_nonempty_directory_is_rejected_as_output(tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(InputError, match="is not a run"):
        backdrift.train(make_vectors(), tmp_path, steps=1, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


def test_nonfinite_steps_are_skipped_then_raise(tmp_path, monkeypatch):
    backdrift.train(make_vectors(), tmp_path, steps=5)
    good = load_final_state(tmp_path)
    patch_before_step(
        monkeypatch, lambda step, b: b._replace(x=b.x * math.nan) if step > 5 else None
    )
    backdrift.train(make_vectors(), tmp_path, steps=6)
    torch.testing.assert_close(load_final_state(tmp_path), good, rtol=0, atol=0)
    with pytest.raises(TrainingError, match="not finite"):
        backdrift.train(make_vectors(), tmp_path, steps=100)
    assert np.isfinite(backdrift.load(tmp_path).sample(2)).all()


def test_ema_is_float32_and_tracks_early_weights(tmp_path):
    data, settings = make_shaded_images()[0], {"network_size": SMALL_UNET, "precision": "bfloat16"}
    backdrift.train(data, tmp_path, steps=4, batch_size=2, **settings)
    averages = [v for name, v in load_final_state(tmp_path).items() if name.startswith("average/")]
    assert {value.dtype for value in averages} == {torch.float32}
    model = backdrift.train(make_vectors(), tmp_path / ".longer", steps=100)
    state, x = (
        load_final_state(tmp_path / ".longer"),
        model.codec.encode(make_vectors(2000, seed=1)),
    )
    averaged = model.process.loss(model.network, x, seed=0)
    live = {k.removeprefix("network/"): v for k, v in state.items() if k.startswith("network/")}
    model.network.load_state_dict(live)
    assert averaged < 1.02 * model.process.loss(model.network, x, seed=0)


def test_overfitted_run_keeps_best_model(tmp_path):
    noise = np.random.default_rng(0).normal(size=(30, 12))
    model = backdrift.train(noise, tmp_path, steps=400, batch_size=32)
    curve = RunDirectory(tmp_path).read_checkpoint().history.validation_history
    assert model.history.step < 400 and model.history.validation_loss < 0.9 * curve[-1][3]


def test_newer_format_is_rejected(tmp_path):
    backdrift.train(make_vectors(), tmp_path, steps=1)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"format_version": 99}))
    with pytest.raises(InputError, match="format version 99"):
        backdrift.load(tmp_path)


def test_help_does_not_import_torch():
    code = "import sys, backdrift.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_full_disk_preserves_last_checkpoint(tmp_path, monkeypatch):
    backdrift.train(make_vectors(), tmp_path, steps=5)
    good = load_final_state(tmp_path)

    def fill_up(tensors, path, notes):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tensor_files, "save_file", fill_up)
    with pytest.raises(OSError, match="No space"):
        backdrift.train(make_vectors(), tmp_path, steps=10)
    torch.testing.assert_close(load_final_state(tmp_path), good, rtol=0, atol=0)
    assert backdrift.load(tmp_path).history.step == 5


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"width": 50_000}, "larger network than its weights"),
        ({"width": 2, "depth": 10**6}, "larger network than its weights"),
        ({"width": 10**12}, "past the limit"),
        ({"type": "os.system"}, "Unknown component"),
        ({"width": "wide"}, "damaged"),
    ],
)
def test_untrusted_config_cannot_run_code_or_exhaust_memory(tmp_path, change, cause):
    backdrift.train(make_vectors(), tmp_path, steps=1)
    config = json.loads((tmp_path / "config.json").read_text())
    config["network"] |= change
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=cause):
        backdrift.load(tmp_path)


def test_interrupt_without_run_directory_returns_current_model(monkeypatch):
    patch_before_step(
        monkeypatch, lambda n, _: signal.raise_signal(signal.SIGINT) if n == 3 else None
    )
    assert backdrift.train(make_vectors(), steps=40).history.step == 3


def test_sigterm_without_a_run_directory_ends_the_program(monkeypatch):
    patch_before_step(
        monkeypatch, lambda n, _: signal.raise_signal(signal.SIGTERM) if n == 3 else None
    )
    with pytest.raises(SystemExit, match="143"):
        backdrift.train(make_vectors(), steps=40)


def test_deleted_model_is_restored_from_checkpoint(tmp_path):
    expected = backdrift.train(make_vectors(), tmp_path, steps=3).sample(2, seed=0)
    (tmp_path / "model.safetensors").unlink()
    assert np.array_equal(backdrift.train(make_vectors(), tmp_path).sample(2, seed=0), expected)


class SumObjective(Objective):
    def compute_loss(self, network, batch, condition, rng):
        return self.network(batch.x).sum()


def test_ema_matches_its_closed_form_under_bfloat16():
    network = torch.nn.Linear(1, 1, bias=False)
    network.weight.data.fill_(1.0)
    objective = SumObjective(network)
    objective.prepare(torch.device("cpu"), use_bfloat16=True)
    recipe = Recipe(1, 0.0, "adamw", ema_power=0, ema_max_decay=0.999)
    state = TrainState(objective, recipe, DistributedContext())
    network.weight.data.fill_(1.01)
    batch = Batch(torch.ones(1, 1), None, None, RandomStream().compute_keys(), torch.ones(()))
    for step in range(1, 1001):
        state.run_step([batch], step, 0.0)
    assert state.ema_network.weight.item() == pytest.approx(1.01 - 0.01 * 0.999**1000, abs=1e-4)


class LazyNetwork(torch.nn.Sequential):
    def forward(self, x, time, condition):
        return super().forward(x)


def test_network_with_lazy_parameters_trains():
    network = LazyNetwork(torch.nn.LazyLinear(2))
    model = backdrift.train(make_vectors(), network=network, steps=3)
    assert model.network[0].weight.shape == (2, 2) and np.isfinite(model.sample(2)).all()
